"""An element inside a kernel: one expression, or two for a complex number."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from fuser.dtypes import DataType
from fuser.kernel.expressions import Expr
from fuser.kernel.primitives import const

Number = bool | int | float | complex


class Complex(NamedTuple):
    real: Expr
    imag: Expr


Value = Expr | Complex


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
    DataType.Half: Format(10, 15),
    DataType.BFloat16: Format(7, 127),
    DataType.Float: Format(23, 127),
    DataType.Double: Format(52, 1023),
}


def parts(value: Value) -> tuple[Expr, ...]:
    return tuple(value) if isinstance(value, Complex) else (value,)


def from_parts(parts: Sequence[Expr]) -> Value:
    return parts[0] if len(parts) == 1 else Complex(*parts)


def limits(dtype: DataType) -> tuple[float, float]:
    """The lowest and the highest value of a real type."""
    if dtype.is_float:
        return -math.inf, math.inf
    if dtype is DataType.Bool:
        return False, True
    count = 1 << 8 * dtype.itemsize
    return (0, count - 1) if dtype.is_unsigned else (-count // 2, count // 2 - 1)


def rounded(number: float, dtype: DataType) -> float:
    """The nearest value of a floating type, ties to even."""
    if not number or not math.isfinite(number):
        return float(number)
    fraction_bits, bias = FORMATS[dtype]
    unit = Fraction(2) ** (max(math.frexp(number)[1] - 1, 1 - bias) - fraction_bits)
    size = round(abs(Fraction(number)) / unit) * unit
    return math.copysign(size if size < 2 ** (bias + 1) else math.inf, number)


def real_constant(number: float, dtype: DataType) -> Expr:
    if dtype.is_float:
        number = rounded(number, dtype)
    elif dtype.is_integer:
        low, high = map(int, limits(dtype))
        number = (int(number) - low) % (high - low + 1) + low if math.isfinite(number) else low
    return const(number, dtype.compute)


def constant(number: Number, dtype: DataType) -> Value:
    """`number` cast to `dtype`, in the compute type."""
    real = real_constant(number.real, dtype.real)
    return Complex(real, real_constant(number.imag, dtype.real)) if dtype.is_complex else real
