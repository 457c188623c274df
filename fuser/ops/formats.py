"""Which numbers each real dtype holds."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from fuser.dtypes import DataType
from fuser.ops import references


class Format(NamedTuple):
    """A binary floating-point format."""

    fraction_bits: int
    # Also the largest exponent.
    bias: int

    @property
    def rounder(self) -> float:
        """Added to a smaller number of either sign, this leaves a whole one in the low bits."""
        return 1.5 * 2.0**self.fraction_bits


FORMATS = {
    # It has no infinity, and uses that exponent for numbers.
    DataType.Float8_e4m3fn: Format(3, 7),
    DataType.Float8_e5m2: Format(2, 15),
    DataType.Half: Format(10, 15),
    DataType.BFloat16: Format(7, 127),
    DataType.Float: Format(23, 127),
    DataType.Double: Format(52, 1023),
}


def limits(dtype: DataType) -> tuple[float, float]:
    """The lowest and the highest value of a real type."""
    if dtype.is_float:
        return -math.inf, math.inf
    if dtype is DataType.Bool:
        return False, True
    count = 1 << 8 * dtype.itemsize
    return (0, count - 1) if dtype.is_unsigned else (-count // 2, count // 2 - 1)


def held(number: float, dtype: DataType) -> float:
    """A number cast to a real type. Floats round to even, and integers truncate and wrap."""
    if dtype.is_float8:
        with np.errstate(all="ignore"):
            return float(references.cast(np.asarray(float(number)), dtype))
    if dtype.is_float:
        return _rounded(number, FORMATS[dtype])
    if dtype is DataType.Bool:
        return bool(number)
    low, high = map(int, limits(dtype))
    return (int(number) - low) % (high - low + 1) + low if math.isfinite(number) else low


def _rounded(number: float, to: Format) -> float:
    """In integers, since a long one would be rounded twice by way of a Python float."""
    if not number or not math.isfinite(number):
        return float(number)
    exponent = max(math.frexp(number)[1] - 1, 1 - to.bias) - to.fraction_bits
    top, bottom = abs(number).as_integer_ratio()
    top, bottom = top << max(-exponent, 0), bottom << max(exponent, 0)
    units, rest = divmod(top, bottom)
    units += 2 * rest + units % 2 > bottom
    overflows = units.bit_length() + exponent > to.bias + 1
    return math.copysign(math.inf if overflows else math.ldexp(units, exponent), number)
