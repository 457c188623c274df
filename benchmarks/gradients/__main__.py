"""`python -m benchmarks.gradients [PART [SIZE]]` prints the tables of docs/gradients.md."""

import dataclasses
import functools
import statistics
import sys

import numpy as np

import fuser
from benchmarks.gradients import programs, with_jax
from benchmarks.numpy_set import NUMPY_SET
from benchmarks.racing import race
from benchmarks.tables import duration, table
from fuser.runtime.building import backlog
from fuser.tools.workloads import WORKLOADS
from fuser.tools.workloads import programs as definitions

SIZES = ("medium", "large")
# For each hand-written backward: its forward's workload, and the program if that is not its own.
BACKWARDS = {
    "softmax_backward": ("softmax", None),
    "gelu_backward": ("bias_gelu", None),
    "layer_norm_backward": ("layer_norm", None),
    "rms_norm_backward": ("bias_gelu", definitions.rms_norm),
    "batch_norm_backward_first": ("batch_norm_first", None),
    "batch_norm_backward_last": ("batch_norm_last", None),
}


def _timed(calls):
    for call in calls.values():
        call()
    backlog.finish()
    return race(calls)


def by_hand(size):
    for name, (source, program) in BACKWARDS.items():
        theirs, workload = WORKLOADS[name], WORKLOADS[source]

        def first_output(*args, program=program or workload.program):
            outputs = program(*args)
            return outputs[0] if isinstance(outputs, tuple) else outputs

        forward, backward = dataclasses.replace(workload, program=first_output).define().vjp()
        shape = getattr(theirs, size)
        given, inputs = theirs.make_inputs(shape), workload.make_inputs(shape, seed=1)
        _, *saved = forward.execute(inputs)
        times = _timed(
            {
                "fuser": functools.partial(backward.execute, [*inputs, *saved, given[0]]),
                "peer": functools.partial(theirs.define().execute, given),
            }
        )
        yield theirs.title, times["fuser"], times["peer"]


def _against_jax(loss, rewrites, args):
    ours = functools.partial(fuser.grad(loss), *args)
    peers = {n: with_jax.prepared(each, args) for n, each in enumerate(rewrites)}
    for peer in peers.values():
        for actual, expected in zip(ours(), peer(), strict=True):
            error = np.finfo(actual.dtype).eps ** 0.5 * np.abs(expected).max()
            np.testing.assert_allclose(actual, expected, 0, error)
    times = _timed({"fuser": ours, **peers})
    return times["fuser"], min(map(times.get, peers))


def numpy_set(size):
    for name, problem in NUMPY_SET.items():
        formula, args = programs.of_numpy_set(name, size)
        losses = [programs.weighted(each) for each in (formula, with_jax.formula_of(name))]
        yield problem.title, *_against_jax(losses[0], losses[1:], args)


def loops(_):
    for title, (loss, make) in programs.LOOPS.items():
        yield title, *_against_jax(loss, with_jax.REWRITES[loss], make(np.random.default_rng(0)))


PARTS = {"by_hand": (by_hand, "by hand"), "numpy_set": (numpy_set, "JAX"), "loops": (loops, "JAX")}


def main(parts, sizes):
    for part in parts:
        measure, peer = PARTS[part]
        for size in sizes[:1] if part == "loops" else sizes:
            found = list(measure(size))
            rows = [
                (title, duration(ours), f"{theirs / ours:.2f}×") for title, ours, theirs in found
            ]
            mean = statistics.geometric_mean(theirs / ours for _, ours, theirs in found)
            rows.append(("geometric mean", "", f"{mean:.2f}×"))
            print(table([f"{part}, {size}", "fuser", f"Over {peer}"], rows), end="\n\n", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:2] or PARTS, sys.argv[2:3] or SIZES)
