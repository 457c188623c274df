"""NumPy versions of the ops that NumPy lacks. They share nothing with the lowered ones."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fuser.dtypes import DataType

Array = np.ndarray[Any, np.dtype[Any]]


def _each(function: Callable[[float], float]) -> Callable[[Array], Any]:
    return lambda x: np.vectorize(function, otypes=[np.float64])(x.astype(np.float64))


def _lgamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):
        return math.inf


def _erfcinv(y: float) -> float:
    from statistics import NormalDist  # slow to import

    if not 0 < y < 2:
        return math.inf if y == 0 else -math.inf if y == 2 else math.nan
    if y > 1e-307:
        return 0.0 - NormalDist().inv_cdf(y / 2) / math.sqrt(2)
    x = 27.0  # y / 2 would round, so solve erfc's asymptotic series for x
    for _ in range(6):
        series = sum(math.prod(range(1, 2 * k, 2)) * (-2 * x * x) ** -k for k in range(7))
        x = math.sqrt(math.log(series / (x * math.sqrt(math.pi))) - math.log(y))
    return x


def _erfinv(y: float) -> float:
    x = _erfcinv(1 - abs(y))
    if abs(y) < 0.5:  # Newton's step restores the digits that 1 - y lost
        x -= (math.erf(x) - abs(y)) * math.exp(x * x) * (math.sqrt(math.pi) / 2)
    return math.copysign(x, y)


erf, erfc, erfinv, erfcinv, lgamma = map(_each, (math.erf, math.erfc, _erfinv, _erfcinv, _lgamma))


def sigmoid(x: Array) -> Any:
    negative = x.real < 0
    small = np.exp(np.where(negative, x, -x))
    return np.where(negative, small, 1) / (1 + small)


def sign(x: Array) -> Any:
    return np.sign(x) if x.dtype.kind == "c" else (x > 0).astype(np.int8) - (x < 0)


def whole(rounding: Callable[[Array], Any]) -> Callable[[Array], Any]:
    """`rounding`, without a trip through floats for integers."""
    return lambda x: rounding(x) if x.dtype.kind == "f" else x


def div(a: Array, b: Array) -> Any:
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


def ceildiv(a: Array, b: Array) -> Any:
    return a // b + (a % b != 0)


def power(a: Array, b: Array) -> Any:
    if a.dtype.kind != "i":
        # NumPy takes a square root for a single exponent of 0.5, which differs at -inf and -0.
        return np.power(*(np.array(x, ndmin=1) for x in np.broadcast_arrays(a, b))).reshape(
            np.broadcast_shapes(a.shape, b.shape)
        )
    inverse = np.where(np.abs(a) == 1, np.power(a, b & 1), 0)
    return np.where(b < 0, inverse, np.power(a, np.maximum(b, 0)))


def logical_right_shift(a: Array, b: Array) -> Any:
    unsigned = f"u{a.dtype.itemsize}"
    return a.astype(unsigned) >> b.astype(unsigned)


def make_complex(real: Array, imag: Array) -> Array:
    result = np.empty(np.broadcast_shapes(real.shape, imag.shape), np.result_type(real, "c8"))
    result.real, result.imag = real, imag
    return result


def cast(x: Array, dtype: DataType) -> Any:
    if not dtype.is_complex:
        x = x.real
    if not dtype.is_in_numpy:
        # ml_dtypes goes through float32, and so rounds twice.
        import ml_dtypes

        wide, info = x.astype(np.longdouble), ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call]
        unit = np.maximum(np.frexp(wide)[1] - 1, info.minexp) - info.nmant
        x = np.ldexp(np.rint(np.ldexp(wide, -unit)), unit).astype(np.float32)
    return x.astype(dtype.numpy)


def philox(seed: Array, offset: Array, index: Array) -> list[Array]:
    """Philox 4x32-10, with `seed` as the key and (index, offset) as the counter."""
    mask = np.uint64(0xFFFFFFFF)
    words = [x.astype(np.uint64) for x in np.broadcast_arrays(seed, index, offset)]
    k0, k1, c0, c1, c2, c3 = (half for word in words for half in (word & mask, word >> 32))
    for _ in range(10):
        p, q = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = (q >> 32) ^ c1 ^ k0, q & mask, (p >> 32) ^ c3 ^ k1, p & mask
        k0, k1 = (k0 + 0x9E3779B9) & mask, (k1 + 0xBB67AE85) & mask
    return [c0, c1, c2, c3]


def _fraction(high: Array, low: Array, dtype: DataType) -> Any:
    digits = 53 if dtype is DataType.Double else 24
    return ((high << 32 | low) >> (64 - digits)) / 2.0**digits


def random_uniform(seed: Array, offset: Array, index: Array, dtype: DataType) -> Any:
    high, low, _, _ = philox(seed, offset, index)
    return _fraction(high, low, dtype)


def random_normal(seed: Array, offset: Array, index: Array, dtype: DataType) -> Any:
    a, b, c, d = philox(seed, offset, index)
    radius = np.sqrt(-2 * np.log(1 - _fraction(a, b, dtype)))
    return radius * np.sin(np.pi * (_fraction(c, d, dtype) - 0.5))
