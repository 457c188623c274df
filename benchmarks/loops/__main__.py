"""Time loops in the DSL against their peers, and print the tables of docs/loops.md."""

import multiprocessing
import statistics
import sys
import timeit
import warnings
from concurrent.futures import ProcessPoolExecutor

import numba
import numpy as np

import fuser
from benchmarks.loops.first_call import first_call
from benchmarks.loops.programs import PROGRAMS, Program
from benchmarks.loops.slices import SLICES
from benchmarks.racing import race
from benchmarks.tables import duration, table


def _times(fd, inputs, *peers):
    calls = [lambda: fd.execute(inputs), *(lambda peer=peer: peer(*inputs) for peer in peers)]
    return race(dict(enumerate(calls))).values()


def against_numba(name, program):
    inputs = program.inputs(np.random.default_rng(0), program.size)
    fd = program.define(inputs)
    peers = {"njit": numba.njit(program.plain)}
    if program.is_parallel:
        peers["prange"] = numba.njit(program.plain, parallel=True)
    for peer in peers.values():
        np.testing.assert_allclose(fd.execute(inputs)[0], peer(*inputs), rtol=1e-12)
    ours, *theirs = _times(fd, inputs, *peers.values())
    ratios = (f"{time / ours:.2f}× `{peer}`" for time, peer in zip(theirs, peers, strict=True))
    return name, duration(ours), ", ".join(ratios)


def over_slices(name, program):
    inputs = program.inputs(np.random.default_rng(0), program.size)
    fd, peer = program.define(inputs), numba.njit(program.plain)
    np.testing.assert_allclose(fd.execute(inputs)[0], peer(*inputs), rtol=1e-9, atol=1e-11)
    in_numpy = min(timeit.repeat(lambda: program.plain(*inputs), number=1, repeat=3))
    ours, theirs = _times(fd, inputs, peer)
    return name, duration(ours), f"{theirs / ours:.2f}×", f"{in_numpy / ours:.1f}×"


def first_calls():
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        times = list(pool.map(first_call, [10, 10**6] * 3))
    few, many = statistics.median(times[::2]), statistics.median(times[1::2])
    return "first call of 10⁶ Jacobi steps", duration(many), f"{duration(few)} for 10 steps"


def small_turn():
    """The array is just too long for the loop to be one kernel, so the executor repeats two."""

    def program(ops, x, turns):
        return ops.for_loop(0, turns, lambda _, x: x.at[1:].set(0.5 * (x[1:] + x[:-1])), x)

    inputs = [np.ones(600, np.float32), 100_000]
    fd = Program(program, None, None, 0).define(inputs)
    report = fd.inspect(inputs)
    assert report.loops[0].kernel is None and len(report.kernels) == 3
    fd.execute(inputs)
    (seconds,) = _times(fd, inputs)
    return "a kernel on 600 floats, in a turn", duration(seconds / inputs[1] / 2), ""


def scatter():
    inputs = [np.ones(30_000_000), np.arange(5) * 5_000_000, np.ones(5)]
    with fuser.FusionDefinition() as fd:
        x, index, values = (
            fd.define_tensor([-1], dtype=fuser.DataType(a.dtype.name)) for a in inputs
        )
        fd.add_output(x.at[index].add(values), x)

    def in_numpy(x, index, values):
        x[index] += values

    fd.execute(inputs)
    ours, theirs = _times(fd, inputs, in_numpy)
    return "`x[index] += v`, 5 of 3 × 10⁷ elements", duration(ours), f"{theirs / ours:.2f}× NumPy"


if __name__ == "__main__":
    if sys.argv[1:] == ["slices"]:
        warnings.simplefilter("ignore", numba.NumbaPerformanceWarning)
        rows = [over_slices(*each) for each in SLICES.items()]
        print(table(["Program", "fuser", "Over `njit`", "Over NumPy"], rows))
    else:
        rows = [against_numba(*each) for each in PROGRAMS.items()]
        rows += [first_calls(), small_turn(), scatter()]
        print(table(["Program", "fuser", "Speed"], rows))
