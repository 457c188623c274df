"""Run a function through fuser.jit and through NumPy, and compare all that a caller can see."""

import contextlib
import copy
import itertools
from unittest import mock

import numpy as np

import fuser
from fuser.executable import Executable
from fuser.frontends.jit import tracing
from fuser.ir import reference


class _Interpreted(Executable):
    """It runs its fusion in the reference evaluator."""

    def __init__(self, fusion):
        self.fusion, self.variants = fusion, []

    def launch(self, inputs):
        inputs = [x.item() if isinstance(x, np.generic) else x for x in inputs]
        with np.errstate(all="ignore"):
            arrays = reference.evaluate(self.fusion, inputs)
        return [
            _laid_out(x, r.stride_order) for x, r in zip(arrays, self.fusion.results, strict=True)
        ]


def _laid_out(x, ranks):
    if ranks is None:
        return x
    order = np.argsort(ranks)[::-1]
    return np.ascontiguousarray(x.transpose(order)).transpose(np.argsort(order))


def interpreted():
    return mock.patch.object(tracing, "Executable", _Interpreted)


def leaves(value):
    if isinstance(value, dict):
        return [leaf for part in value.values() for leaf in leaves(part)]
    if isinstance(value, tuple | list):
        return [leaf for part in value for leaf in leaves(part)]
    return [value]


def assert_same(actual, expected, where="result"):
    assert type(actual) is type(expected), where
    if isinstance(expected, dict):
        assert list(actual) == list(expected), where
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, tuple | list):
        assert len(actual) == len(expected), where
        for number, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{where}[{number}]")
    elif isinstance(expected, np.ndarray | np.generic) and expected.dtype.kind in "fc":
        tolerance = 32 * float(np.finfo(expected.dtype).eps)
        np.testing.assert_allclose(
            actual, expected, tolerance, tolerance, err_msg=where, strict=True
        )
    else:
        np.testing.assert_array_equal(actual, expected, err_msg=where, strict=True)


def _sharing(values):
    arrays = [x for x in leaves(values) if isinstance(x, np.ndarray)]
    return [np.shares_memory(a, b) for a, b in itertools.combinations(arrays, 2)]


def in_python(jitted):
    return [note.cause for note in jitted.tracer.program.notes.found.values()]


def check(function, *args, compiled=True, jitted=None, whole=True, **keywords):
    """Compare results, what becomes of the arguments, and which of all those share memory.

    Python would give the right answer too, so unless `whole` is False it must have had no part.
    """
    jitted = jitted or fuser.jit(function)
    ours, theirs = (copy.deepcopy((args, keywords)) for _ in range(2))
    with np.errstate(all="ignore"):
        expected = function(*theirs[0], **theirs[1])
    with contextlib.nullcontext() if compiled else interpreted():
        actual = jitted(*ours[0], **ours[1])
    assert_same(actual, expected)
    assert_same(ours, theirs, "arguments")
    assert _sharing([actual, ours]) == _sharing([expected, theirs])
    assert not whole or not in_python(jitted), in_python(jitted)
    return jitted


def random(*shape, dtype=np.float64, seed=0):
    values = np.random.default_rng([seed, *shape]).uniform(-2, 2, shape)
    return np.asarray(values * 20 if np.dtype(dtype).kind == "i" else values).astype(dtype)
