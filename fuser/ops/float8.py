"""Between float32 and the bits of a float8, which a kernel holds as an integer."""

from __future__ import annotations

import math

from fuser.dtypes import DataType
from fuser.ops.formats import FORMATS
from fuser.ops.terms import Term, at_most, helper, select

_NAN, _INFINITY = 0x7F, 0x7C


def _encode(x: Term, dtype: DataType, overflow: int) -> Term:
    fraction_bits, bias = FORMATS[dtype]
    size, shift = abs(x).named("size"), 23 - fraction_bits
    odd = (size.bits >> shift) & 1
    normal = (size.bits - (((127 - bias) << 23) - (1 << shift - 1) + 1) + odd) >> shift
    # Adding this rounds a subnormal in place.
    rounder = size.like(2.0 ** (shift + 1 - bias))
    subnormal = (size + rounder).bits - ((127 + shift + 1 - bias) << 23)
    finite = select(size < 2.0 ** (1 - bias), subnormal.named("subnormal"), normal.named("normal"))
    return select(x.ne(x), _NAN, at_most(finite, overflow)) | ((x.bits >> 24) & 0x80)


def _decode(bits: Term, dtype: DataType) -> Term:
    fraction_bits, bias = FORMATS[dtype]
    size = (bits & 0x7F).named("size")
    normal = ((size << 23 - fraction_bits) + ((127 - bias) << 23)).view(DataType.Float)
    subnormal = size.to(DataType.Float) * 2.0 ** (1 - bias - fraction_bits)
    value = select(size < 1 << fraction_bits, subnormal.named("subnormal"), normal.named("normal"))
    if dtype is DataType.Float8_e5m2:
        value = select(size > _INFINITY, math.nan, select(size.eq(_INFINITY), math.inf, value))
    else:
        value = select(size.eq(_NAN), math.nan, value)
    return (value.bits | ((bits & 0x80) << 24)).view(DataType.Float)


@helper
def _to_e4m3fn(x: Term) -> Term:
    """Round to nearest even. With no infinity, what overflows is NaN."""
    return _encode(x, DataType.Float8_e4m3fn, _NAN)


@helper
def _to_e5m2(x: Term) -> Term:
    """Round to nearest even."""
    return _encode(x, DataType.Float8_e5m2, _INFINITY)


@helper
def _from_e4m3fn(bits: Term) -> Term:
    return _decode(bits, DataType.Float8_e4m3fn)


@helper
def _from_e5m2(bits: Term) -> Term:
    return _decode(bits, DataType.Float8_e5m2)


ENCODERS = {DataType.Float8_e4m3fn: _to_e4m3fn, DataType.Float8_e5m2: _to_e5m2}
DECODERS = {DataType.Float8_e4m3fn: _from_e4m3fn, DataType.Float8_e5m2: _from_e5m2}
