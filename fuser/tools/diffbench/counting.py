"""Counts the instructions of warm calls with valgrind, which no other program can disturb.

valgrind runs this module, which loads plans and kernels that are compiled already.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fuser.errors import InternalError, ToolchainError
from fuser.plan import Plan
from fuser.runtime._native import Launcher
from fuser.runtime.building import backlog, plan_json
from fuser.runtime.building.toolchain import find_toolchain, host_cpu
from fuser.runtime.loading import loader
from fuser.tools.diffbench.values import Value, ValueFolder

# callgrind writes its count, and starts anew, at each call of this. Nothing else makes one.
_MARK = "getppid"


def countable_isa() -> str:
    """valgrind has no AVX-512."""
    if not shutil.which("valgrind"):
        raise ToolchainError("Counting instructions needs valgrind.")
    return "avx2" if host_cpu().isa == "avx512" else host_cpu().isa


def count(calls: Sequence[tuple[Plan, list[Value]]], store: ValueFolder, cache: str) -> list[int]:
    """Each plan has been linked for its inputs, with this cache and `countable_isa`."""
    with tempfile.TemporaryDirectory() as name:
        job = Path(name, "job")
        job.write_text(json.dumps([(plan_json.dumps(p).decode(), x) for p, x in calls]))
        command = ["valgrind", "-q", "--tool=callgrind", "--instr-atstart=no"]
        command += [f"--dump-before={_MARK}", "--callgrind-out-file=counts"]
        command += [sys.executable, "-P", "-m", __name__, str(job), str(store.folder)]
        variables = {"FUSER_CACHE_DIR": cache, "FUSER_ISA": countable_isa(), "PYTHONHASHSEED": "0"}
        variables |= dict.fromkeys(("FUSER_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
        done = subprocess.run(
            command, cwd=name, env=os.environ | variables, capture_output=True, text=True
        )
        dumps = [Path(name, f"counts.{2 * number + 2}") for number in range(len(calls))]
        if done.returncode or not all(dump.exists() for dump in dumps):
            raise ToolchainError(f"valgrind failed: {done.stderr[-300:]}")
        return [int(re.findall(r"^totals: (\d+)", d.read_text(), re.MULTILINE)[0]) for d in dumps]


def _main(job: Path, store: ValueFolder) -> None:
    calls: list[tuple[Launcher, list[Any]]] = []
    for text, values in json.loads(job.read_text()):
        plan, inputs = plan_json.loads(text.encode()), list(map(store.load, values))
        variant, launch = loader.load(plan), Launcher(_miss)
        loader.link(variant, plan, find_toolchain(), inputs)
        backlog.abandon()  # the routines that this call does not need
        launch.add(variant)
        launch(inputs)
        calls.append((launch, list(map(store.load, values))))
    subprocess.run(["vgdb", f"--pid={os.getpid()}", "instrumentation", "on"], check=True)
    for launch, inputs in calls:
        os.getppid()
        launch(inputs)
        os.getppid()
    os._exit(0)  # Python's own end is slow to count


def _miss(*_: object) -> None:
    raise InternalError("A plan does not serve the inputs that it was compiled for.")


if __name__ == "__main__":
    _main(Path(sys.argv[1]), ValueFolder(Path(sys.argv[2])))
