"""How often diff-bench raises a false alarm, and how often it catches a slower kernel.

    python -m benchmarks.diffbench_calibration [--runs 20] [--slowdown 15]

Each run is the whole command on the core set at size M. Half have the same code on both sides.
In the others, head's C compiler is a wrapper that swaps one kernel for a copy that spins after its
work, for a share of the time that the work took. diff-bench is not told, and sees the same source.
"""

from __future__ import annotations

import argparse
import json
import re
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from fuser import settings
from fuser.tools.workloads import CORE, Workload

_ENTRY = re.compile(r"^int32_t (\w+)\((const fuser_argument \*arguments.*)\) \{$", re.MULTILINE)
_CLOCK = """
#include <time.h>
static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}
"""
_SLOW_ENTRY = """
int32_t {name}({parameters}) {{
    const int64_t start = nanoseconds();
    const int32_t status = quick_{name}(arguments, begin, end, scratch);
    const int64_t stop = nanoseconds(), deadline = stop + (stop - start) * {percent} / 100;
    while (nanoseconds() < deadline) {{}}
    return status;
}}
"""
# Comments name the caller's line, which differs between processes.
_WRAPPER = """\
for word; do
  case $word in
    *.c) sed 's, *//.*,,' "$word" | grep . | cmp -s - {quick} && cp {slow} "$word";;
  esac
done
exec {compiler} "$@"
"""


def slow_compiler(workload: Workload, percent: int, folder: Path) -> str:
    """A command for CC that slows the workload's kernel, or the one that reads most."""
    report = workload.define().inspect(workload.make_inputs(workload.medium))
    source = max(report.kernels, key=lambda kernel: kernel.bytes_read).source
    entries = _ENTRY.findall(source)
    if not entries:
        raise SystemExit(f"Found no entry point in the kernel of {workload.name}.")
    quick, slow, wrapper = folder / "quick.c", folder / "slow.c", folder / "cc.sh"
    lines = filter(None, re.sub(" *//.*", "", source).splitlines())
    quick.write_text("".join(f"{line}\n" for line in lines))
    slow.write_text(
        _ENTRY.sub(r"static int32_t quick_\1(\2) {", source)
        + _CLOCK
        + "".join(_SLOW_ENTRY.format(name=n, parameters=p, percent=percent) for n, p in entries)
    )
    paths = {"quick": shlex.quote(str(quick)), "slow": shlex.quote(str(slow))}
    wrapper.write_text(_WRAPPER.format(**paths, compiler=shlex.join(settings.cc() or ["cc"])))
    return shlex.join(["sh", str(wrapper)])


def diff_bench(folder: Path, *words: str) -> dict[str, Any]:
    """Outside a repository, both sides are the installed fuser and nothing is built."""
    command = [sys.executable, "-m", "fuser", "diff-bench", ".", *words, "--json"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    report: dict[str, Any] = json.loads(done.stdout or "{}")
    if not report or report["problems"]:
        raise SystemExit(f"diff-bench failed:\n{done.stderr}")
    return report


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=20, help="of each kind")
    parser.add_argument("--slowdown", type=int, default=15, help="in percent")
    arguments = parser.parse_args()
    workloads = list(CORE.values())
    false_alarms = caught = bystanders = 0
    seconds = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for run in range(arguments.runs):
            victim = workloads[run % len(workloads)]
            compiler = slow_compiler(victim, arguments.slowdown, folder)
            start = time.monotonic()
            same = diff_bench(folder)
            middle = time.monotonic()
            slowed = diff_bench(folder, "--head-env", f"CC={compiler}")
            seconds += middle - start, time.monotonic() - middle

            change = next(f["kernel_time"] for f in slowed["fusions"] if f["name"] == victim.name)
            others = [r for r in slowed["regressions"] if not r.startswith(f"{victim.name} runs")]
            false_alarms += bool(same["regressions"])
            caught += change["verdict"] == "slower"
            bystanders += bool(others)
            print(
                f"{run + 1:2}  same code: {'; '.join(same['regressions']) or 'no alarm'}  "
                f"{victim.name} slowed: {change['verdict']}, {change['ratio']:.3f}× "
                f"[{change['low']:.3f}, {change['high']:.3f}]  "
                f"{seconds[-2]:.0f} s and {seconds[-1]:.0f} s  {'; '.join(others)}",
                flush=True,
            )
    print(f"Same code: {false_alarms} of {arguments.runs} runs raised an alarm.")
    print(
        f"One kernel {arguments.slowdown}% slower: caught in {caught} of {arguments.runs} runs; "
        f"{bystanders} also blamed something else."
    )
    print(f"A run took {min(seconds):.0f} to {max(seconds):.0f} s.")
    return int(false_alarms > 0 or caught < 0.95 * arguments.runs)


if __name__ == "__main__":
    sys.exit(main())
