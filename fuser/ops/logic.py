"""Comparisons, predicates, and operations on bits."""

from __future__ import annotations

import math
import operator

from fuser.dtypes import DataType
from fuser.kernel.primitives import FALSE, TRUE
from fuser.ops.terms import Term, at_most, select

eq, ne = Term.eq, Term.ne
lt, le, gt, ge = operator.lt, operator.le, operator.gt, operator.ge
logical_not = bitwise_not = operator.invert
logical_and = bitwise_and = operator.and_
logical_or = bitwise_or = operator.or_
logical_xor = bitwise_xor = operator.xor


def isfinite(x: Term) -> Term:
    return abs(x) < math.inf if x.dtype.is_float else Term(TRUE)


def isinf(x: Term) -> Term:
    return abs(x).eq(math.inf) if x.dtype.is_float else Term(FALSE)


def isnan(x: Term) -> Term:
    return x.ne(x) if x.dtype.is_float else Term(FALSE)


def isneginf(x: Term) -> Term:
    return x.eq(-math.inf) if x.dtype.is_float else Term(FALSE)


def isposinf(x: Term) -> Term:
    return x.eq(math.inf) if x.dtype.is_float else Term(FALSE)


def isreal(x: Term) -> Term:
    return Term(TRUE)


def signbit(x: Term) -> Term:
    if x.dtype is DataType.Bool or x.dtype.is_unsigned:
        return Term(FALSE)
    return (x.bits if x.dtype.is_float else x) < 0


def _shift_in_zeros(a: Term, count: Term, *, left: bool) -> Term:
    """Gives 0 for a count that is negative or not below the width, as NumPy does."""
    shift = Term.__lshift__ if left else Term.__rshift__
    width = 8 * a.dtype.itemsize
    if count.known is not None:
        return shift(a, count.known) if 0 <= count.known < width else a.like(0)
    return select(count.unsigned < width, shift(a, count.to(a.dtype) & (width - 1)), 0)


def bitwise_left_shift(a: Term, count: Term) -> Term:
    return _shift_in_zeros(a, count, left=True)


def bitwise_right_shift(a: Term, count: Term) -> Term:
    if a.dtype.is_unsigned:
        return _shift_in_zeros(a, count, left=False)
    last = 8 * a.dtype.itemsize - 1
    if count.known is not None:
        return a >> (count if 0 <= count.known < last else last)
    return a >> at_most(count.unsigned, last).to(a.dtype)


def logical_right_shift(a: Term, count: Term, dtype: DataType) -> Term:
    own_bits = a if dtype.compute is dtype else a & ((1 << 8 * dtype.itemsize) - 1)
    return _shift_in_zeros(own_bits.unsigned, count, left=False).to(a.dtype)
