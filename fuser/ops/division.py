"""Whole quotients and remainders. On integers, a zero divisor gives 0, as in NumPy."""

from __future__ import annotations

from fuser.dtypes import DataType
from fuser.ops.arithmetic import abs_, copysign, floor, trunc
from fuser.ops.terms import Term, branch, helper, libm, primitive, select


def fmod(a: Term, b: Term) -> Term:
    if a.dtype is DataType.Float:
        return _fmod(a, b)
    return libm("fmod", a, b) if a.dtype.is_float else primitive("mod", a, b)


mod = fmod


@helper
def _fmod(a: Term, b: Term) -> Term:
    """C's fmod. In double, the quotient and the product are exact for a quotient below 2^28."""
    wide_a, wide_b = a.to(DataType.Double), b.to(DataType.Double)
    quotient = trunc(wide_a / wide_b).named("quotient")
    rest = (wide_a - quotient * wide_b).named("rest")
    exact = (abs(quotient) < 2**28) & rest.eq(rest)
    return branch(~exact, libm("fmod", a, b), copysign(rest.to(a.dtype), a))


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
    return fmod(a, b) if a.dtype.is_unsigned else _remainder(a, b)


@helper
def _remainder(a: Term, b: Term) -> Term:
    """Python's a % b, which has the sign of b."""
    rest = fmod(a, b).named("rest")
    result = select(_overshoots(rest, b), rest + b, rest)
    return copysign(result, b) if a.dtype.is_float else result


def floor_divide(a: Term, b: Term) -> Term:
    if (k := _log2(b)) is not None:
        return a >> k
    return a / b if a.dtype.is_unsigned else _floor_divide(a, b)


@helper
def _floor_divide(a: Term, b: Term) -> Term:
    """Python's a // b, the quotient that goes with a % b."""
    rest = fmod(a, b).named("rest")
    excess = _overshoots(rest, b).to(a.dtype).named("excess")
    if not a.dtype.is_float:
        return a / b - excess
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
