"""The GPU's own arithmetic: which ops may be coarse, and the bounds on what is stored."""

import ml_dtypes
import numpy as np
import pytest

from fuser import DataType
from tests.compiler.compiling import define, numpy_softmax, randn, softmax
from tests.cuda.emulation import emulated
from tests.cuda.emulator import Module
from tests.cuda.test_emulator import span

BF16, HALF = DataType.BFloat16, DataType.Half


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def assert_rounded_from_near(stored, exact, error):
    """Rounding is monotonic, so what is stored lies between the roundings of the two ends."""
    limits = ml_dtypes.finfo(stored.dtype)
    steps = np.maximum(np.floor(np.log2(abs(exact) + 1e-300)), limits.minexp)
    unit = np.exp2(steps) * float(limits.eps)
    low, high = (np.rint(abs(exact) * (1 + e) / unit) * unit for e in (-error, error))
    low, high = (np.where(end > float(limits.max), np.inf, end) for end in (low, high))
    size = stored.astype(float) * np.where(exact < 0, -1, 1)
    wrong = ~((low <= size) & (size <= high))
    assert not wrong.any(), (stored[wrong][:5], exact[wrong][:5])


@pytest.mark.parametrize("dtype", [BF16, HALF])
def test_a_coarse_function_is_within_its_bound_over_its_range(dtype):
    def program(ops, x, scale):
        results = ops.exp(x), ops.exp2(x), ops.sigmoid(x), ops.silu(x)
        return tuple(ops.cast(y * scale, dtype) for y in results)

    x = np.linspace(-87, 87, 40001, dtype=np.float32)
    # The scale brings each part of the range into that of float16.
    scale = np.where(x < 0, np.exp2(-np.rint(x * 1.4)), 1).astype(np.float32)
    scale[x > 0] = np.exp2(-np.rint(x[x > 0] * 1.4)) ** (np.arange(20000) % 2)
    with emulated() as device:
        results = define(program, x, scale).execute([x, scale])
    wide = x.astype(float)
    exact = np.exp(wide), np.exp2(wide), sigmoid(wide), wide * sigmoid(wide)
    for stored, expected in zip(results, exact, strict=True):
        assert_rounded_from_near(stored, expected * scale, 2**-17)
    assert "expf" not in "".join(device.sources.values())


def test_coarse_functions_reach_subnormals_and_infinities():
    def program(ops, x):
        return ops.cast(ops.exp(x), BF16), ops.cast(ops.sigmoid(x), BF16)

    x = np.array([-np.inf, -3e38, -200, -92, -90, -88, 0, 88.5, 89, 3e38, np.inf, np.nan], "f4")
    with emulated(), np.errstate(over="ignore"):
        results = define(program, x).execute([x])
        for stored, function in zip(results, (np.exp, sigmoid), strict=True):
            expected = function(x.astype(float)).astype(BF16.numpy)
            np.testing.assert_array_equal(stored.astype(float), expected.astype(float))


def test_a_16_bit_softmax_and_a_divisor_of_any_size():
    def program(ops, x, divisor):
        return ops.cast(softmax(ops, x), BF16), ops.cast(ops.exp2(x - 40) / divisor, BF16)

    x = np.round(randn(6, 1001) * 128) / 16
    divisor = np.array([[3], [-7], [3e-41], [1e-38], [3e19], [0.1]], np.float32)
    with emulated():
        y, quotient = define(program, x, divisor).execute([x, divisor])
    assert_rounded_from_near(y, numpy_softmax(x.astype(float)), 2**-14)
    assert_rounded_from_near(quotient, np.exp2(x.astype(float) - 40) / divisor, 2**-14)


def to_16_bits(body):
    return lambda ops, x: ops.cast(body(ops, x, ops.exp(x)), BF16)


def squared(value, times):
    for _ in range(times):
        value = value * value
    return value


COARSE = {
    "a product": lambda ops, x, e: -e * x,
    "a choice": lambda ops, x, e: ops.where(x > 0, e, x),
    "a sum of positives": lambda ops, x, e: x / (1 + e),
    "a row's sum": lambda ops, x, e: ops.sum(e, [1]),
    "eight errors": lambda ops, x, e: squared(e, 3),
}
PRECISE = {
    "a difference": lambda ops, x, e: e - 1,
    "a sum with a negative": lambda ops, x, e: e + -1,
    "a sum with any sign": lambda ops, x, e: e + x,
    "a row's sum of any signs": lambda ops, x, e: ops.sum(e * x, [1]),
    "a comparison": lambda ops, x, e: ops.where(e > 2, e, x),
    "a logarithm": lambda ops, x, e: ops.log(e),
    "a floor": lambda ops, x, e: ops.floor(e),
    "a wider type": lambda ops, x, e: ops.cast(e, DataType.Double) - 1,
    "sixteen errors": lambda ops, x, e: squared(e, 4),
}


def is_coarse(program):
    x = randn(4, 8)
    return "coarse_exp" in define(program, x).inspect([x], "cuda").kernels[0].source


@pytest.mark.parametrize("name", COARSE | PRECISE)
def test_an_op_is_coarse_only_where_its_error_stays_small(name):
    assert is_coarse(to_16_bits((COARSE | PRECISE)[name])) == (name in COARSE)


def test_a_value_that_is_also_stored_in_float32_is_precise():
    assert not is_coarse(lambda ops, x: (e := ops.exp(x), ops.cast(e, BF16)))


def test_a_quotient_by_one_divisor_has_the_bits_of_ieee():
    rng = np.random.default_rng(0)
    divisor = rng.uniform(1, 2, (600, 1)).astype(np.float32)
    divisor[:4, 0] = 2 - 2.0**-23, 1 + 2.0**-23, 1, 3
    # Quotients next to the midpoints between floats are the hardest to round.
    midpoints = (rng.integers(2**23, 2**24, (600, 64)) + 0.5) * 2.0**-23
    x = (midpoints * divisor).astype(np.float32)
    x[300:] *= np.exp2(rng.integers(-149, 125, (300, 16)).repeat(4, 1)).astype(np.float32)
    divisor[400:] *= np.exp2(rng.integers(-149, 127, (200, 1))).astype(np.float32)
    x[::7, :8] = 0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan, 0
    divisor[10:15, 0] = 0, -0.0, np.inf, np.nan, -3
    with emulated(), np.errstate(all="ignore"):
        fd = define(lambda ops, x, d: (x / d, ops.cast(x / d, BF16)), x, divisor)
        (y, narrow), expected = fd.execute([x, divisor]), x / divisor
        rounded = expected.astype(BF16.numpy)
    numbers = ~np.isnan(expected)
    assert np.isnan(y[~numbers]).all()
    assert y[numbers].tobytes() == expected[numbers].tobytes()
    assert narrow[numbers].tobytes() == rounded[numbers].tobytes()


@pytest.mark.parametrize("dtype", [BF16, HALF])
def test_a_gpu_before_sm_80_takes_the_plain_forms(dtype):
    x = randn(2, 16) * 100
    x[1, 3] = np.nan
    fd = define(lambda ops, x: ops.cast(x - ops.max(x, [1], keepdim=True), dtype), x)
    source = fd.inspect([x], "cuda").kernels[0].source
    y = np.zeros(x.shape, dtype.numpy)
    declared = source.partition(" rows_held(")[2].partition(")")[0].split(",")
    sizes = {"i0": 2, "i1": 16, "vectors": 2, "part_size": 2}
    arguments = [x.ctypes.data, y.ctypes.data, *(sizes[each.split()[-1]] for each in declared[2:])]
    Module(source, 75).launch("rows_held", 1, (2, 2), 1024, arguments, [span(x), span(y)])
    expected = (x - x.max(1, keepdims=True)).astype(dtype.numpy)
    np.testing.assert_array_equal(y.astype(float), expected.astype(float))
