"""Conversions between dtypes, each rounded once."""

from __future__ import annotations

from fuser.dtypes import DataType
from fuser.ops import float8
from fuser.ops.terms import Term, helper, narrow, select


def cast(x: Term, dtype: DataType) -> Term:
    if dtype.is_float8:
        x = _round_to_odd(x) if x.dtype is DataType.Double else x.to(DataType.Float)
        return float8.ENCODERS[dtype](x)
    if dtype is DataType.BFloat16 and x.dtype.is_integer:
        # Half needs no such care: an integer that Float has to round overflows it.
        x = _exact_double(x) if x.dtype.itemsize == 8 else x.to(DataType.Double)
    if dtype in (DataType.Half, DataType.BFloat16) and x.dtype is DataType.Double:
        x = _round_to_odd(x)
    return narrow(x.to(dtype.compute), dtype)


def _sticky(bits: Term, count: int) -> Term:
    """Clear the lowest bits, and set the next if any was set. Later rounding is not misled."""
    low = (1 << count) - 1
    return (bits | ((bits & low) + low)) & ~low


@helper
def _round_to_odd(x: Term) -> Term:
    """A float that rounds to the same narrow value as x does."""
    return _sticky(x.bits.named("bits"), 40).view(DataType.Double).to(DataType.Float)


@helper
def _exact_double(x: Term) -> Term:
    """A double that rounds to the same 16-bit value as x does."""
    fits = x < 2**53 if x.dtype.is_unsigned else (x < 2**53) & (x > -(2**53))
    return select(fits.named("fits"), x, _sticky(x, 11)).to(DataType.Double)
