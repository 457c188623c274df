"""Rows and vectors that share their inner loops, and the stores that bypass the caches."""

from unittest import mock

import numpy as np
import pytest
from compiling import assert_close, compiled, define, numpy_softmax, randn, softmax

import fuser
from fuser.executable import describe
from fuser.ir.evaluate_scalars import evaluator
from fuser.scheduling.cpu import presets

# On both sides of each width at which bands start or stop, with every remainder of rows.
SHAPES = [(3, 40), (4, 15), (5, 16), (6, 17), (7, 25), (8, 96), (9, 97), (131, 192), (132, 193)]
SHAPES += [(1028, 40), (1031, 56), (31, 12), (32, 12), (700, 20), (700, 21)]


def picked(fd, *inputs):
    value = evaluator(describe(inputs))
    schedules = (each for kernel in compiled(fd, *inputs).kernels for each in kernel.schedules)
    return [each for each in schedules if value(each.when)]


def causal_softmax(x):
    return numpy_softmax(np.where(np.tri(*x.shape, dtype=bool), x, -np.inf))


def rotated_sum(x):
    half = x.shape[1] // 2
    return (np.concatenate([x[:, half:], -x[:, :half]], axis=1) * x).sum(1)


def with_column_sums(x):
    centred = x - x.mean(1, keepdims=True)
    return centred, (centred * x).sum(0)


def biased_tanh(x):
    return np.tanh(x + x[:1])


def looked_up(x):
    return (x[x[:, 0].argsort()] * x).max(1)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "function",
    [numpy_softmax, causal_softmax, rotated_sum, with_column_sums, biased_tanh, looked_up],
)
def test_rows_abreast_are_right_at_every_remainder(function, dtype):
    jitted = fuser.jit(function)
    for shape in SHAPES:
        x = randn(*shape, dtype=dtype)
        actual, expected = jitted(x), function(x.astype("f8"))
        if not isinstance(expected, tuple):
            actual, expected = [actual], [expected]
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair)


def test_a_row_is_updated_in_place_only_once():
    @fuser.jit
    def centre(x):
        x -= x.sum(1, keepdims=True)

    for shape in SHAPES:
        x = randn(*shape)
        expected = x - x.sum(1, "f8", keepdims=True)
        centre(x)
        assert_close(x, expected)


def test_a_row_has_the_same_bits_wherever_it_is_in_a_band():
    x = np.tile(randn(1, 70), (11, 1))
    fd = define(softmax, x)
    assert [each.name for each in picked(fd, x)] == ["row_bands"]
    (y,) = fd.execute([x])
    np.testing.assert_array_equal(y, np.tile(y[0], (11, 1)))
    np.testing.assert_array_equal(fd.execute([x[:2]])[0], y[:2])


@pytest.mark.parametrize(
    ("width", "streams"), [(40, True), (17, False), (100, False), (1027, True)]
)
def test_only_rows_that_fill_their_cache_lines_are_streamed(width, streams):
    x, bias = randn(9, width), randn(width)
    with mock.patch.object(presets, "STREAMING_BYTES", 64):
        fd = define(lambda ops, x, bias: (ops.tanh(x + bias), x * bias), x, bias)
        (schedule,) = picked(fd, x, bias)
        tanh, product = fd.execute([x, bias])
    assert evaluator(describe([x, bias]))(schedule.streaming) == streams
    assert_close(tanh, np.tanh((x + bias).astype("f8")))
    np.testing.assert_array_equal(product, x * bias)


@pytest.mark.parametrize("view", [slice(None), slice(None, None, -1), slice(None, None, 2)])
def test_a_result_that_waits_to_be_stored_sees_the_old_contents_of_a_written_input(view):
    @fuser.jit
    def replace(x, z):
        y = x + z
        x[...] = z * 2
        return y

    x = randn(200)[view]
    z, old = randn(*x.shape, seed=1), x.copy()
    np.testing.assert_array_equal(replace(x, z), old + z)
    np.testing.assert_array_equal(x, z * 2)


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16", "float32", "float64", "complex64"])
@pytest.mark.parametrize("shift", [0, 1])
def test_streamed_vectors_land_in_order_at_any_alignment(dtype, shift):
    def mixed(target, x, factor):
        target[...] = x * factor
        return np.stack([factor, -factor], -1)

    x, factor = (randn(1000) * 3).astype(dtype), np.arange(1000, dtype="f4") % 3
    actual, expected = (np.zeros(1001, dtype)[shift:][:1000] for _ in range(2))
    with mock.patch.object(presets, "STREAMING_BYTES", 64):
        pairs = fuser.jit(mixed)(actual, x, factor)
    np.testing.assert_array_equal(pairs, mixed(expected, x, factor))
    np.testing.assert_array_equal(actual, expected)
