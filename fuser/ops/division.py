"""Whole quotients and remainders. On integers, a zero divisor gives 0, as in NumPy."""

from __future__ import annotations

import math

from fuser.dtypes import DataType
from fuser.ops.arithmetic import abs_, copysign, floor, leading, trunc, with_sign
from fuser.ops.terms import Term, branch, fma, helper, libm, primitive, select


def fmod(a: Term, b: Term) -> Term:
    if not a.dtype.is_float:
        return primitive("mod", a, b)
    return _fmod_float(a, b) if a.dtype is DataType.Float else _fmod_double(a, b)


mod = fmod


@helper
def _fmod_float(a: Term, b: Term) -> Term:
    """C's fmod. In double, the quotient and the product are exact for a quotient below 2^28."""
    wide_a, wide_b = a.to(DataType.Double), b.to(DataType.Double)
    quotient = trunc(wide_a / wide_b).named("quotient")
    rest = (wide_a - quotient * wide_b).named("rest")
    exact = (abs(quotient) < 2**28) & rest.eq(rest)
    return branch(~exact, libm("fmod", a, b), copysign(rest.to(a.dtype), a))


@helper
def _fmod_double(a: Term, b: Term) -> Term:
    """C's fmod. A quotient below 2^26 has exact products with the halves of the divisor."""
    size, divisor = abs(a).named("size"), abs(b).named("divisor")
    quotient, high = trunc(size / divisor).named("quotient"), leading(divisor, 26).named("high")
    rest = fma(-quotient, divisor - high, fma(-quotient, high, size)).named("rest")
    exact = (quotient < 2**26) & (abs(rest) < math.inf)
    # The quotient may have rounded up to a whole number.
    result = with_sign(rest + select(rest < 0, divisor, 0), a)
    return branch(~exact, libm("fmod", a, b), result)


def _overshoots(rest: Term, b: Term) -> Term:
    """Whether the truncated quotient that left `rest` is above the true one."""
    return rest.ne(0) & (rest < 0).ne(b < 0)


def _log2(b: Term) -> int | None:
    """k, if `b` is the integer constant 2^k."""
    if isinstance(b.known, int) and b.known > 0 and b.known.bit_count() == 1:
        return b.known.bit_length() - 1
    return None


def remainder(a: Term, b: Term) -> Term:
    if (k := _log2(b)) is not None:
        return a & ((1 << k) - 1)
    if a.dtype.is_unsigned:
        return fmod(a, b)
    if isinstance(b.known, int) and b.known > 0:
        return select((rest := fmod(a, b)) < 0, rest + b, rest)
    return _remainder(a, b)


@helper
def _remainder(a: Term, b: Term) -> Term:
    """Python's a % b, which has the sign of b."""
    rest = fmod(a, b).named("rest")
    result = select(_overshoots(rest, b), rest + b, rest)
    return copysign(result, b) if a.dtype.is_float else result


def floor_divide(a: Term, b: Term) -> Term:
    if (k := _log2(b)) is not None:
        return a >> k
    if a.dtype.is_unsigned:
        return a / b
    if isinstance(b.known, int) and b.known > 0:
        return select(fmod(a, b) < 0, a / b - 1, a / b)
    return _floor_divide(a, b)


@helper
def _floor_divide(a: Term, b: Term) -> Term:
    """Python's a // b, the quotient that goes with a % b."""
    if not a.dtype.is_float:
        quotient = (a / b).named("quotient")
        return quotient - (_overshoots((a - quotient * b).named("rest"), b) & b.ne(0)).to(a.dtype)
    rest = fmod(a, b).named("rest")
    excess = _overshoots(rest, b).to(a.dtype).named("excess")
    # Not floor(a / b): that quotient may round up to a whole number.
    nearly = ((a - rest) / b - excess).named("nearly")
    below = floor(nearly).named("below")
    whole = select(nearly - below > 0.5, below + 1, below).named("whole")
    ratio = (a / b).named("ratio")
    return select(b.eq(0), ratio, copysign(whole, ratio))


@helper
def ceildiv(a: Term, b: Term) -> Term:
    """a / b, rounded up."""
    rest = fmod(a, b).named("rest")
    short = rest.ne(0) if a.dtype.is_unsigned else rest.ne(0) & (rest < 0).eq(b < 0)
    return a / b + short.to(a.dtype)


def gcd(a: Term, b: Term) -> Term:
    return primitive("gcd", abs_(a).unsigned, abs_(b).unsigned).to(a.dtype)
