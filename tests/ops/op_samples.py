"""Inputs for the ops' tests, and the distance between floats."""

import itertools

import numpy as np

from fuser.dtypes import DataType
from fuser.ops.formats import FORMATS

DTYPES = [d for d in DataType if d not in (DataType.Index, DataType.Null) and not d.is_float8]


def special_values(dtype):
    if dtype is DataType.Bool:
        return np.array([False, True])
    if dtype.is_integer:
        info = np.iinfo(dtype.numpy)
        values = [0, 1, 2, 3, 7, 8, 15, 16, 31, 32, 63, 64, 100, info.max - 1, info.max]
        values += [] if dtype.is_unsigned else [-1, -2, -3, -100, info.min + 1, info.min]
        return np.array(values, dtype.numpy)
    if dtype.is_complex:
        sizes = [0.0, -0.0, 0.5, 1, -1, 2.5, -3]
        return np.array([complex(a, b) for a in sizes for b in sizes], dtype.numpy)
    fraction_bits, bias = FORMATS[dtype]
    tiny, largest = 2.0 ** (1 - bias), (2 - 2.0**-fraction_bits) * 2.0**bias
    sizes = [0, tiny * 2.0**-fraction_bits, tiny, 1e-7, 0.5, 1, 1.5, 2, 2.5, 3, 100, largest]
    return np.array([s * v for v in [*sizes, np.inf] for s in (1.0, -1.0)] + [np.nan], dtype.numpy)


def random_values(dtype, count, rng):
    """Half of them everyday sizes, and half from the type's whole range."""
    if dtype is DataType.Bool:
        return rng.random(count) < 0.5
    if dtype.is_complex:
        parts = rng.standard_normal((2, count)) * 10 ** rng.uniform(-4, 1, (2, count))
        return (parts[0] + 1j * parts[1]).astype(dtype.numpy)
    anything = np.frombuffer(rng.bytes(count * dtype.itemsize), dtype.numpy)
    if dtype.is_integer:
        everyday = rng.integers(-70, 70, count).astype(dtype.numpy)
    else:
        everyday = (rng.standard_normal(count) * 10 ** rng.uniform(-1, 2, count)).astype(
            dtype.numpy
        )
        with np.errstate(invalid="ignore"):  # no signalling NaN, which libm treats differently
            anything = np.where(np.isnan(anything), everyday, anything)
    return np.where(rng.random(count) < 0.5, everyday, anything)


def operand_pairs(dtype, count=4000):
    """Every pair of special values, then random ones."""
    rng = np.random.default_rng(0)
    special = special_values(dtype)
    picks = np.array(list(itertools.product(range(len(special)), repeat=2))).T
    return [np.concatenate([special[p], random_values(dtype, count, rng)]) for p in picks]


def ulps(found, exact, dtype):
    """Errors in units of the last place. A wrong NaN, infinity or sign of zero is infinite."""
    fraction_bits, bias = FORMATS[dtype]
    with np.errstate(all="ignore"):
        nearest = exact.astype(dtype.numpy).astype(np.longdouble)
        found, exact = found.astype(np.float64).astype(np.longdouble), exact.astype(np.longdouble)
        exponent = np.where(exact == 0, 1 - bias, np.maximum(np.frexp(exact)[1] - 1, 1 - bias))
        error = np.ldexp(abs(found - exact), fraction_bits - exponent)
        error[(np.isinf(found) & (found == nearest)) | (np.isnan(found) & np.isnan(exact))] = 0
        error[(found == 0) & (exact == 0) & (np.signbit(found) != np.signbit(exact))] = np.inf
    return np.where(np.isnan(error), np.inf, error)


def same_bits(a, b):
    """Equal to the bit, except that one NaN is as good as another."""
    raw = [np.ascontiguousarray(x).view(np.uint8).reshape(len(x), -1) for x in (a, b)]
    with np.errstate(invalid="ignore"):
        return (raw[0] == raw[1]).all(axis=1) | ((a != a) & (b != b))
