"""Run one call, and hold all that it does against the reference."""

import itertools
from collections import Counter

import numpy as np

from fuser import configure, manual_seed
from fuser.errors import InputError
from fuser.frontends.dsl.definition import fusion_of
from fuser.ir import nodes
from tests.fuzz.arrays import clones
from tests.fuzz.error_bounds import Ball, bounded, mismatches

RANDOM_SEED = 0x1234_5678_9ABC
# On a real GPU, one would stop the device for the programs that follow.
RUNS_BAD_INDICES = True


class Mismatch(AssertionError):
    pass


def check(fd, inputs, execute=None):
    """Raise `Mismatch` unless the call is right. Count its elements, by how closely they are held.

    `execute` stands in for `fd.execute`. The inputs come from `array`, and are left as they are.
    """
    fusion, execute = fusion_of(fd), execute or fd.execute
    # Random ops that were given no seed and offset take two more inputs.
    state = [RANDOM_SEED, 0][: len(fusion.inputs) - len(inputs)]
    execute = _seeded(execute) if state else execute
    given = clones(inputs)
    try:
        balls = bounded(fusion, [*inputs, *state])
    except InputError as error:
        if not RUNS_BAD_INDICES and "out of range" in str(error):
            return Counter(refused=1)
        try:
            execute(given)
        except InputError:
            return Counter(refused=1)
        raise Mismatch(f"The call ran, but the reference refuses it: {error}") from None

    results = execute(given)
    compared = [
        (f"result {number}", actual, balls[result.tensor])
        for number, (actual, result) in enumerate(zip(results, fusion.results, strict=True))
    ]
    written = {write.target.op.position: write.tensor for write in fusion.writes}
    compared += [(f"argument {n}", given[n], balls[tensor]) for n, tensor in written.items()]
    counts = Counter()
    for name, actual, ball in compared:
        _check_values(name, actual, ball)
        # By share, so that a few large arrays do not hide what happens to the many small ones.
        if actual.size:
            exact, free = (ball.radius == 0).mean(), np.isinf(ball.radius).mean()
            counts.update(exact=exact, bounded=1 - exact - free, free=free)
    _check_sharing(fusion, results, given)
    for number, (actual, result) in enumerate(zip(results, fusion.results, strict=True)):
        if result.stride_order and result.tensor not in written.values():
            outermost_first = np.argsort(result.stride_order)[::-1]
            if not actual.transpose(outermost_first).flags.c_contiguous:
                raise Mismatch(f"Wrong strides: result {number} has {actual.strides}.")
    if not any(isinstance(tensor.op, nodes.Call) for tensor in fusion.tensors()):
        _check_repeatable(results, execute, inputs)
    for position in written:
        given[position][...] = inputs[position]
    for position, (before, after) in enumerate(zip(inputs, given, strict=True)):
        if isinstance(before, np.ndarray) and before.base.tobytes() != after.base.tobytes():
            raise Mismatch(f"The call wrote where it must not, in or around argument {position}.")
    return counts


def _seeded(execute):
    def seeded(inputs):
        manual_seed(RANDOM_SEED)
        return execute(inputs)

    return seeded


def _check_values(name, actual, ball):
    if (actual.dtype, actual.shape) != (ball.value.dtype, ball.value.shape):
        raise Mismatch(
            f"Wrong type: {name} is {actual.dtype}{list(actual.shape)}, "
            f"not {ball.value.dtype}{list(ball.value.shape)}."
        )
    wrong = mismatches(actual, ball)
    if wrong.any():
        first = tuple(map(int, np.argwhere(wrong)[0]))
        raise Mismatch(
            f"Wrong values: {wrong.sum()} of {wrong.size} in {name}. At {first} it is "
            f"{actual[first]!r}, not {ball.value[first]!r} within {ball.radius[first]:.3g}."
        )


def _check_repeatable(results, execute, inputs):
    configure(num_threads=1)
    try:
        again = execute(clones(inputs, shift=1))
    finally:
        configure(num_threads=None)
    for number, (first, second) in enumerate(zip(results, again, strict=True)):
        if mismatches(second, Ball(first, np.zeros(first.shape))).any():
            raise Mismatch(f"Not repeatable: result {number} depends on threads or alignment.")


def _check_sharing(fusion, results, given):
    written = {write.tensor for write in fusion.writes}
    fresh = {}
    for number, (actual, result) in enumerate(zip(results, fusion.results, strict=True)):
        source = result.tensor
        while isinstance(source.op, nodes.View | nodes.Expand) and source.producers:
            (source,) = source.producers
        if result.tensor not in written and not isinstance(source.op, nodes.Input):
            fresh.setdefault(result.tensor, (number, actual))
    arrays = [(None, argument) for argument in given if isinstance(argument, np.ndarray)]
    pairs = [*itertools.combinations(fresh.values(), 2), *itertools.product(fresh.values(), arrays)]
    for (number, a), (_, b) in pairs:
        if np.may_share_memory(a, b):
            raise Mismatch(f"Shared memory: result {number} overlaps an input or another result.")
