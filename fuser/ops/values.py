"""An element inside a kernel: one expression, or two for a complex number."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fuser.dtypes import DataType
from fuser.kernel.expressions import Expr
from fuser.kernel.primitives import const
from fuser.ops.formats import held

Number = bool | int | float | complex


class Complex(NamedTuple):
    real: Expr
    imag: Expr


Value = Expr | Complex


def parts(value: Value) -> tuple[Expr, ...]:
    return tuple(value) if isinstance(value, Complex) else (value,)


def from_parts(parts: Sequence[Expr]) -> Value:
    return parts[0] if len(parts) == 1 else Complex(*parts)


def real_constant(number: float, dtype: DataType) -> Expr:
    if dtype.is_float8:
        return const(
            np.asarray(held(number, dtype), dtype.numpy).view(np.uint8).item(), dtype.compute
        )
    return const(held(number, dtype), dtype.compute)


def constant(number: Number, dtype: DataType) -> Value:
    """`number` cast to `dtype`, in the compute type."""
    real = real_constant(number.real, dtype.real)
    return Complex(real, real_constant(number.imag, dtype.real)) if dtype.is_complex else real
