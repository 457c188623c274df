"""On random programs, the passes change no bit of any result, and miss no bad call."""

import dataclasses
import random

import numpy as np
import pytest

from fuser.analysis.exact_map import pairings
from fuser.errors import InputError
from fuser.frontends.dsl.definition import fusion_of
from fuser.ir.fingerprint import fingerprint
from fuser.ir.reference import evaluate
from fuser.passes.sizes import replace_sizes
from tests.fuzz.arrays import array, clones
from tests.fuzz.error_bounds import Ball, mismatches
from tests.fuzz.generate import generate
from tests.fuzz.programs import Array
from tests.passes.support import optimized, serves, stages

# It changes the order of a sum, so tests/fuzz holds it to a bound instead.
INEXACT = frozenset({"products"})
OPTIONAL = ["replace_sizes", "simplify", "common_subexpressions", "dead_code", "move_reshapes"]


def effects(fusion, inputs):
    """The results and then the inputs, as a call leaves them; None if it is refused."""
    inputs = clones(inputs)
    try:
        results = evaluate(fusion, inputs)
    except InputError:
        return None
    return [*results, *(argument for argument in inputs if isinstance(argument, np.ndarray))]


def assert_same(actual, expected):
    assert (actual is None) == (expected is None)
    for ours, theirs in zip(actual or (), expected or (), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert not mismatches(ours, Ball(theirs, np.zeros(theirs.shape))).any()


@pytest.mark.parametrize("seed", range(60))
def test_replace_sizes_changes_no_result_and_is_idempotent(seed):
    program, representative = generate(seed), ("simplest", "name")[seed % 2]
    fd = program.define()
    for call in (0, 1):
        inputs = program.inputs(call)
        seen = stages(fd, inputs, representative=representative, disabled_passes=INEXACT)
        once = seen["replace_sizes"]
        assert_same(effects(once, inputs), effects(fusion_of(fd), inputs))
        assert fingerprint(replace_sizes(once, representative)) == fingerprint(once)
        for first, second, *_ in pairings(seen["move_reshapes"]):
            assert first.axis.extent is second.axis.extent


@pytest.mark.parametrize("seed", range(60, 120))
def test_a_variant_is_right_for_every_call_that_its_guards_admit(seed):
    program, rng = generate(seed), random.Random(seed)
    fd = program.define()
    disabled = frozenset(rng.sample(OPTIONAL, rng.choice([0, 0, 1, 2]))) | INEXACT
    calls = [program.inputs(call) for call in (0, 1)]
    calls += [disturbed(program.arguments(call), rng) for call in (0, 0, 1, 1)]
    variants = []
    for inputs in calls:
        if not any(serves(variant, inputs) for variant in variants):
            variants.append(optimized(fd, inputs, disabled_passes=disabled))
            assert serves(variants[-1], inputs)
        expected = effects(fusion_of(fd), inputs)
        for variant in variants:
            if serves(variant, inputs):
                assert_same(effects(variant, inputs), expected)


def disturbed(arguments, rng):
    """One size changed, which most often makes the call a bad one."""
    place = rng.randrange(len(arguments))
    victim, arguments = arguments[place], list(arguments)
    if isinstance(victim, Array) and victim.shape:
        shape = list(victim.shape)
        shape[rng.randrange(len(shape))] = rng.choice([0, 1, 1, 2, 6])
        arguments[place] = dataclasses.replace(victim, shape=tuple(shape))
    elif type(victim) is int:
        arguments[place] = rng.choice([0, 1, 2])
    return [array(a.dtype, a.shape, **a.options) if isinstance(a, Array) else a for a in arguments]
