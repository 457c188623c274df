"""Python takes over on the way out of a `for`, and a handler sends it round again."""

import contextlib

import numpy as np
import pytest

import fuser

pytestmark = pytest.mark.filterwarnings("ignore::fuser.errors.SlowLoopWarning")


def raises(x, limit):
    for i in range(3):
        try:
            x = x * 2 + i
            assert limit > 9
        except AssertionError:
            x = x - 1
    return x


def retries(x, limit):
    for i in range(3):
        x = x * 2 + i
        if limit > 9:
            continue
        try:
            x = x + int("xx3"[i])
            break
        except ValueError:
            x = x - 1
    return x


def suppresses(x, limit):
    for i in range(3):
        x = x * 2 + i
        with contextlib.suppress(KeyError):
            if limit < 9:
                raise KeyError
    return x


def leaves_the_inner_loop(x, limit):
    for i in range(3):
        try:
            for j in range(2):
                x = x * 2 + i - j
                if limit < 9:
                    raise KeyError
        except KeyError:
            x = x - 1
    return x


@pytest.mark.parametrize("limit", [1, 10.0, 1.0])
@pytest.mark.parametrize("function", [raises, retries, suppresses, leaves_the_inner_loop])
def test_the_loop_goes_on_with_its_own_iterator(function, limit):
    x = np.arange(50.0)
    np.testing.assert_array_equal(fuser.jit(function)(x, limit), function(x, limit))
