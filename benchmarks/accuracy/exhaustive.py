"""Measure the error of the vector math over all 2^32 float32 inputs.

    python -m benchmarks.accuracy.exhaustive [--step N] [function ...]

It checks this CPU's best instruction set and, on x86, SSE2 too, which has no FMA. The exit status
is 1 if any error is above 4 ULP.
"""

from __future__ import annotations

import argparse
import ctypes
import sys
from pathlib import Path

import numpy as np

from benchmarks.accuracy.kernels import ElementwiseLoop, build_library
from fuser.dtypes import DataType
from fuser.ops.lower import lower_op
from fuser.runtime.building.toolchain import host_cpu
from fuser.targets import Cpu

BOUND = 4
MAIN = ("exp", "log", "tanh", "erf", "sigmoid", "sin", "cos")
ODD = ("tanh", "erf", "sin", "tan", "sinh", "asin", "atan", "asinh", "atanh")
EVEN = ("cos", "cosh")
NEITHER = (
    "exp",
    "log",
    "sigmoid",
    "exp2",
    "expm1",
    "log2",
    "log10",
    "log1p",
    "acos",
    "acosh",
    "erfc",
)
PARITY = dict.fromkeys(ODD, -1) | dict.fromkeys(EVEN, 1) | dict.fromkeys(NEITHER, 0)


def checked_cpus() -> list[Cpu]:
    host = host_cpu()
    return [host, Cpu("sse2")] if host.isa.startswith("avx") else [host]


def measure(name: str, cpus: list[Cpu], step: int) -> list[tuple[float, float]]:
    """For each CPU, the greatest error in ULP and the input that has it."""
    single = DataType.Float
    loops = [
        ElementwiseLoop(lambda x: [(lower_op(name, [x], [single], single), single)], [single], cpu)
        for cpu in cpus
    ]
    library = build_library(Path(__file__).with_suffix(".c").read_text(), cpus[0])
    addresses = [ctypes.cast(loop.function, ctypes.c_void_p) for loop in loops]
    kernels = (ctypes.c_void_p * len(loops))(*addresses)
    worst = np.zeros((len(loops), 2))
    library.measure(kernels, worst.ctypes, len(loops), library[name], PARITY[name], step)
    return [(ulps, x) for ulps, x in worst.tolist()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("functions", nargs="*", default=MAIN, help=", ".join(PARITY))
    parser.add_argument("--step", type=int, default=1, help="try only one input in STEP")
    options = parser.parse_args()
    if options.step < 1 or not set(options.functions) <= set(PARITY):
        parser.error(f"the step must be positive, and the functions among {', '.join(PARITY)}")
    cpus = checked_cpus()
    failed = False
    for name in options.functions:
        results = measure(name, cpus, options.step)
        cells = (
            f"{c.isa} {u:.2f} ULP at {x:<16.9g}" for c, (u, x) in zip(cpus, results, strict=True)
        )
        print(f"{name:8}", *cells, flush=True)
        failed |= any(ulps > BOUND for ulps, _ in results)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
