"""The time of each core workload from a bundle, against the same kernels in this process.

    python -m benchmarks.export_speed [--large] [--only NAME ...]

"bundle" is the C function with its memory at hand, as a C program calls it. It is reached through
ctypes and runs on the same threads. "loaded" is `fuser.load(...)[name].execute`.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import fuser
from fuser.tools.workloads import CORE

_ROUNDS = 25
_SAMPLE_SECONDS = 0.02


def _sample(call: Callable[[], object], repeats: int) -> float:
    call()  # the contender before this one has displaced its memory
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) / repeats


def _rounds(fd: Any, loaded: Any, inputs: Sequence[Any]) -> Iterator[list[float]]:
    """The calls take turns, so that drift touches them alike.

    Where an output lies moves a kernel's time by up to a tenth, so each round has new memory.
    """
    repeats = max(1, round(_SAMPLE_SECONDS / _sample(lambda: fd.execute(inputs), 2)))
    held: deque[object] = deque(maxlen=5)
    for _ in range(_ROUNDS):
        prepared = loaded._prepare(inputs)
        contenders = (fd.execute, inputs), (loaded._run, prepared[0]), (loaded.execute, inputs)
        yield [_sample(functools.partial(*contender), repeats) for contender in contenders]
        held.append((prepared, fd.execute(inputs)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--large", action="store_true", help="sizes that leave the caches")
    parser.add_argument("--only", nargs="+", choices=CORE, metavar="NAME")
    arguments = parser.parse_args()
    fusions = {name: CORE[name].define() for name in arguments.only or CORE}
    with tempfile.TemporaryDirectory() as folder:
        fuser.export(fusions, folder)
        build = Path(folder, "build")
        for command in (["-S", folder, "-B", build], ["--build", build]):
            subprocess.run(["cmake", *command], check=True, stdout=subprocess.DEVNULL)
        bundle = fuser.load(build)

    print("| Workload | In process, µs | Bundle, µs | Ratio | Loaded, µs |\n|---|--:|--:|--:|--:|")
    ratios = []
    for name, fd in fusions.items():
        workload, loaded = CORE[name], bundle[name]
        inputs = workload.make_inputs(workload.large if arguments.large else workload.medium)
        call, results, _memory = loaded._prepare(inputs)
        assert loaded._run(call) == 0
        for ours, theirs in zip(results, fd.execute(inputs), strict=True):
            assert ours.tobytes() == theirs.tobytes(), f"{name} gives other bits from a bundle"
        rounds = list(_rounds(fd, loaded, inputs))
        own, exported, whole = (1e6 * statistics.median(t) for t in zip(*rounds, strict=True))
        ratios.append(statistics.median(times[1] / times[0] for times in rounds))
        print(f"| {name} | {own:.1f} | {exported:.1f} | {ratios[-1]:.2f} | {whole:.1f} |")
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.3f}, worst {max(ratios):.2f}")


if __name__ == "__main__":
    main()
