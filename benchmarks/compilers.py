"""Compare C compilers on the core set: the first call with an empty cache, and a warm one.

python -m benchmarks.compilers gcc "python -m ziglang cc"
"""

import statistics
import sys
import tempfile
import time
import timeit

import fuser
from benchmarks.tables import duration, table
from fuser.runtime.building import backlog
from fuser.tools.workloads import CORE


def first_call(workload, inputs, compiler):
    with tempfile.TemporaryDirectory() as folder:
        fuser.configure(cc=compiler, cache_dir=folder)
        fd, start = workload.define(), time.perf_counter()
        fd.execute(inputs)
        seconds = time.perf_counter() - start
        backlog.finish()
    return fd, seconds


def measure(workload, compilers):
    """For each compiler, its first call and its best warm one."""
    inputs = workload.make_inputs(workload.medium)
    definitions, firsts = zip(*(first_call(workload, inputs, cc) for cc in compilers), strict=True)
    rounds = [
        [timeit.timeit(lambda fd=fd: fd.execute(inputs), number=5) / 5 for fd in definitions]
        for _ in range(30)
    ]
    return list(zip(firsts, map(min, zip(*rounds, strict=True)), strict=True))


if __name__ == "__main__":
    compilers = sys.argv[1:]
    measure(next(iter(CORE.values())), compilers)  # imports, and whatever a compiler does once
    results = zip(*(measure(workload, compilers) for workload in CORE.values()), strict=True)
    means = ([*map(statistics.geometric_mean, zip(*each, strict=True))] for each in results)
    rows = [(f"`{cc}`", *map(duration, each)) for cc, each in zip(compilers, means, strict=True)]
    print(table(["Compiler", "First call", "Warm call"], rows))
