"""How many planted miscompiles diff-bench's default suite catches.

    python -m benchmarks.diffbench_mutations [--whole] [NAME ...]

Each bug goes into a copy of the compiler, which is head. To save time, diff-bench gets only those
of the default suite's fusions whose plans change, a few at a time, unless `--whole` is given. A bug
that it passes goes to the fuzzer, to learn whether it changes any result.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.mutations import MUTATIONS

ROOT = Path(__file__).parents[1]
_AT_A_TIME = 3
_FUZZED = 300
_PLANS = """
import hashlib, json, re
from fuser import settings
from fuser.pipeline import compile_fusion
from fuser.runtime.building.toolchain import host_cpu
from fuser.tools.diffbench.suites import DEFAULT, workloads_named
from fuser.tools.diffbench.worker import call_of

digests = {}
for name, workload in workloads_named(DEFAULT).items():
    executable, call = call_of(name, workload, "M")
    plan = compile_fusion(executable.fusion, call.arguments, host_cpu(), settings.options()).plan
    steps = [getattr(step, "function", "") for step in plan.steps]
    text = repr((plan.program, steps, [source.key for source in plan.sources]))
    digests[name] = hashlib.sha256(text.encode()).hexdigest()
print(json.dumps(digests))
"""


def copy_compiler(folder: Path, name: str | None = None) -> Path:
    shutil.copytree(ROOT / "fuser", folder / "fuser")
    shutil.copytree(ROOT / "codegen_templates", folder / "fuser/codegen_templates")
    if name:
        file, old, new = MUTATIONS[name]
        text = (folder / file).read_text()
        if text.count(old) != 1:
            raise SystemExit(f"{name} no longer fits {file}.")
        (folder / file).write_text(text.replace(old, new))
    return folder


def python(folder: Path, *words: str) -> subprocess.CompletedProcess[str]:
    """Run it with the compiler in this folder, outside any repository."""
    variables = os.environ | {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}"}
    command = [sys.executable, *words]
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)


def plans(folder: Path) -> dict[str, str]:
    done = python(folder, "-c", _PLANS)
    if done.returncode:
        raise SystemExit(f"The compiler in {folder} does not work:\n{done.stderr}")
    digests: dict[str, str] = json.loads(done.stdout)
    return digests


def catch(base: Path, head: Path, suite: list[str]) -> str | None:
    words = ["-m", "fuser", "diff-bench", ".", "--head-env", f"PYTHONPATH={head}", "--code-only"]
    done = python(base, *words, *(["--suite", *suite] if suite else []), "--json")
    if done.returncode not in (0, 1):
        raise SystemExit(done.stderr)
    report = json.loads(done.stdout)
    for fusion in report["fusions"]:
        if fusion["results"] and fusion["results"]["verdict"] == "different":
            return f"{fusion['name']}: {fusion['results']['detail']}"
    return next(iter(report["regressions"]), None)


def judge(base: Path, head: Path, before: dict[str, str] | None) -> tuple[str, str]:
    suites: list[list[str]] = [[]]
    if before:
        changed = [name for name, digest in plans(head).items() if digest != before[name]]
        suites = [changed[n : n + _AT_A_TIME] for n in range(0, len(changed), _AT_A_TIME)]
    for suite in suites:
        if found := catch(base, head, suite):
            return "caught", found
    fuzzed = python(head, "-m", "tests.fuzz", "--programs", str(_FUZZED), "--shrink-seconds", "0")
    return "missed" if fuzzed.returncode else "harmless", fuzzed.stdout.partition("\n")[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MUTATIONS))
    parser.add_argument("--whole", action="store_true", help="run the whole suite for each")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(MUTATIONS):
        parser.error(f"There is no bug named {min(unknown)}.")
    verdicts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as path:
        base = copy_compiler(Path(path, "base"))
        before = None if arguments.whole else plans(base)
        for name in arguments.names or MUTATIONS:
            verdict, detail = judge(base, copy_compiler(Path(path, name), name), before)
            verdicts[verdict] += 1
            print(f"{name:22} {verdict:8} {detail}", flush=True)
    changing = verdicts["caught"] + verdicts["missed"]
    print(f"Of {verdicts.total()} bugs, {changing} change a result. Caught: {verdicts['caught']}.")
    return int(bool(verdicts["missed"]))


if __name__ == "__main__":
    sys.exit(main())
