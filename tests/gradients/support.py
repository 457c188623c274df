"""Finite differences of plain NumPy functions."""

import contextlib
import copy

import numpy as np

import fuser
from tests.jit.against_numpy import interpreted


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).uniform(0.5, 1.5, shape)


def differences(function, args, number):
    def moved(index, step):
        values = copy.deepcopy(list(args))
        x = np.array(values[number], float)
        x[index] += step
        values[number] = x if isinstance(args[number], np.ndarray) else float(x)
        return function(*values)

    shape = np.shape(args[number])
    slopes = [(moved(index, 1e-6) - moved(index, -1e-6)) / 2e-6 for index in np.ndindex(shape)]
    return np.reshape(slopes, shape)


def check(function, *args, compiled=False):
    """By each float argument, which the call must leave as it was."""
    numbers = [n for n, x in enumerate(args) if np.asarray(x).dtype == float]
    given = copy.deepcopy(args)
    with contextlib.nullcontext() if compiled else interpreted():
        value, found = fuser.value_and_grad(function, numbers)(*given)
    np.testing.assert_allclose(value, function(*copy.deepcopy(args)), 1e-12)
    for number, actual in zip(numbers, found, strict=True):
        np.testing.assert_array_equal(given[number], args[number])
        expected = differences(function, args, number)
        assert np.any(expected), "the check would prove little"
        np.testing.assert_allclose(
            actual, expected, 1e-6, 1e-7 * np.abs(expected).max(), strict=True
        )


def gradient(function, *args, **options):
    with interpreted():
        return fuser.grad(function, **options)(*args)
