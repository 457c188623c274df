"""Arithmetic, ordering and rounding of real numbers."""

from __future__ import annotations

import math

from fuser.dtypes import DataType
from fuser.ops.formats import FORMATS
from fuser.ops.terms import Term, at_least, at_most, helper, libm, primitive, select
from fuser.ops.terms import sqrt as sqrt


def set_(x: Term) -> Term:
    return x


segment_set = stop_gradient = real = conj = set_
where = select


def neg(x: Term) -> Term:
    return -x


def add(a: Term, b: Term) -> Term:
    return a | b if a.dtype is DataType.Bool else a + b


def sub(a: Term, b: Term) -> Term:
    return a - b


def mul(a: Term, b: Term) -> Term:
    return a & b if a.dtype is DataType.Bool else a * b


def masked_mul(a: Term, b: Term) -> Term:
    return select(a.eq(0), a, a * b)


def div(a: Term, b: Term) -> Term:
    return a / b


truediv = div


def reciprocal(x: Term) -> Term:
    return 1 / x


def rsqrt(x: Term) -> Term:
    return 1 / sqrt(x)


def broadcast_size(a: Term, b: Term) -> Term:
    return select(a.eq(1), b, a)


def _is_number(x: Term) -> bool:
    return not x.dtype.is_float or (x.known is not None and not math.isnan(x.known))


def _extreme(op: str, a: Term, b: Term) -> Term:
    """Propagates NaN. Of 0 and -0 it gives `b`, as NumPy does on x86."""
    if a.dtype is DataType.Bool:
        return a | b if op == "max" else a & b
    if _is_number(a):
        return primitive(op, a, b)
    if b.known == 0:
        return select(a <= b if op == "max" else a >= b, b, a)
    if _is_number(b):
        return primitive(op, b, a)
    return select(a.ne(a), a, primitive(op, a, b))


def maximum(a: Term, b: Term) -> Term:
    return _extreme("max", a, b)


def minimum(a: Term, b: Term) -> Term:
    return _extreme("min", a, b)


clamp_min, clamp_max = maximum, minimum


def fmax(a: Term, b: Term) -> Term:
    return select(b.ne(b), a, at_least(b, a)) if a.dtype.is_float else maximum(a, b)


def fmin(a: Term, b: Term) -> Term:
    return select(b.ne(b), a, at_most(b, a)) if a.dtype.is_float else minimum(a, b)


def is_signed(x: Term) -> bool:
    return x.dtype is not DataType.Bool and not x.dtype.is_unsigned


def relu(x: Term) -> Term:
    return at_least(x, 0) if is_signed(x) else x


def abs_(x: Term) -> Term:
    if x.dtype.is_float:
        return abs(x)
    return at_least(x, -x) if is_signed(x) else x


def sign(x: Term) -> Term:
    if is_signed(x):
        return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)
    return x.ne(0).to(x.dtype)


def with_sign(size: Term, x: Term) -> Term:
    """`copysign`, for a `size` whose sign bit is clear or is that of `x`."""
    return (size.bits | (x.bits ^ abs(x).bits)).view(x.dtype)


def leading(x: Term, digits: int) -> Term:
    """`x` cut to its first binary digits, so that a product with it can be exact."""
    return (x.bits & -(2 << FORMATS[x.dtype].fraction_bits - digits)).view(x.dtype)


@helper
def copysign(x: Term, y: Term) -> Term:
    """The size of x with the sign of y."""
    return with_sign(abs(x), y)


def nextafter(a: Term, b: Term) -> Term:
    return libm("nextafter", a, b)


def ceil(x: Term) -> Term:
    return primitive("ceil", x) if x.dtype.is_float else x


def floor(x: Term) -> Term:
    return primitive("floor", x) if x.dtype.is_float else x


def round_(x: Term) -> Term:
    return primitive("rint", x) if x.dtype.is_float else x


def trunc(x: Term) -> Term:
    return primitive("trunc", x) if x.dtype.is_float else x


def frac(x: Term) -> Term:
    return x - trunc(x)
