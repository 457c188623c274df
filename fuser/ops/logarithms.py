"""Logarithms, and the functions made from them."""

from __future__ import annotations

import math
from collections.abc import Callable

from fuser.dtypes import DataType
from fuser.ops import coefficients
from fuser.ops.arithmetic import maximum, with_sign
from fuser.ops.exponentials import LN2, LOG2_E, exp_nonpositive
from fuser.ops.formats import FORMATS
from fuser.ops.terms import Term, branch, fma, helper, polynomial, select, sqrt

# log10(2) in two parts. The first is short, so that its product with an exponent is exact.
_LOG10_2_PARTS = (0.301025390625, 4.605038981195214e-06)
# Past this, x^2 + 1 and x^2 - 1 round to x^2.
_HUGE = 2.0**28


def normalized_bits(x: Term) -> Term:
    """The bits of x. A subnormal gets those that it would have if exponents went lower."""
    fraction_bits, bias = FORMATS[x.dtype]
    unit = 1 << fraction_bits
    lifted = (x * unit).bits - fraction_bits * unit
    return select(x < 2.0 ** (1 - bias), lifted, x.bits).named("normalized")


def decompose(bits: Term) -> tuple[Term, Term]:
    """n and m, for the float 2^n m that has these bits, with m within a factor sqrt 2 of 1."""
    dtype = DataType.Float if bits.dtype is DataType.Int32 else DataType.Double
    fraction_bits = FORMATS[dtype].fraction_bits
    lowest = int(math.sqrt(2) * 2**fraction_bits) + (FORMATS[dtype].bias - 2 << fraction_bits)
    offset = (bits - lowest).named("offset")
    if dtype is DataType.Float:
        n = (offset >> fraction_bits).to(dtype)
    else:
        # Before AVX-512, x86 can neither convert 64-bit lanes nor shift in their sign.
        magic = bits.view(dtype).like(2.0**52 + 2048)
        n = ((offset.unsigned >> fraction_bits) ^ magic.bits.unsigned).view(dtype) - magic
    return n.named("n"), (bits - (offset & -(1 << fraction_bits))).view(dtype).named("m")


def _log_near_one(f: Term, above: Term) -> Term:
    """log(m) = 2 atanh(s), from f = m - 1 and `above` = m + 1."""
    s = (f.named("f") / above).named("s")
    square = (s * s).named("square")
    series = polynomial(square, coefficients.LOG[f.dtype]).named("series")
    # 2 s = f - s f leaves the exact f as the leading term.
    return fma(s, fma(square, series, -f), f).named("log_m")


def _split(bits: Term) -> tuple[Term, Term]:
    """n and log(m), as `decompose` has them."""
    n, m = decompose(bits)
    return n, _log_near_one(m - 1, m + 1)


@helper
def _log_of_bits(bits: Term) -> Term:
    """log(2^n m) = n ln 2 + 2 atanh(s), where s = (m - 1) / (m + 1)."""
    n, log_m = _split(bits)
    return fma(n, LN2, log_m)


@helper
def _log2_of_bits(bits: Term) -> Term:
    """log2(2^n m) = n + 2 atanh(s) / ln 2, where s = (m - 1) / (m + 1)."""
    n, log_m = _split(bits)
    return fma(log_m, LOG2_E, n)


@helper
def _log10_of_bits(bits: Term) -> Term:
    """log10(2^n m) = n log10(2) + 2 atanh(s) / ln 10, where s = (m - 1) / (m + 1)."""
    n, log_m = _split(bits)
    high, low = _LOG10_2_PARTS
    return fma(n, high, fma(log_m, math.log10(math.e), n * low))


def _logarithm(x: Term, of_bits: Callable[[Term], Term]) -> Term:
    unit = 1 << FORMATS[x.dtype].fraction_bits
    special = select(x.eq(0), -math.inf, select(x < 0, math.nan, x)).named("special")
    general = select((x > 0) & (x < math.inf), of_bits(normalized_bits(x)), special)
    # The sum wraps for infinity and NaN, so one comparison finds all but the positive normals.
    return branch(x.bits + unit < 2 * unit, general, of_bits(x.bits))


@helper
def log(x: Term) -> Term:
    """The natural logarithm. Positive normal numbers take the short path."""
    return _logarithm(x, _log_of_bits)


@helper
def log2(x: Term) -> Term:
    """The logarithm to base 2. Positive normal numbers take the short path."""
    return _logarithm(x, _log2_of_bits)


@helper
def log10(x: Term) -> Term:
    """The logarithm to base 10. Positive normal numbers take the short path."""
    return _logarithm(x, _log10_of_bits)


@helper
def log1p(x: Term) -> Term:
    """log(1 + x) = n ln 2 + log(1 + f), where f = (1 + x) / 2^n - 1 keeps the digits of x."""
    total = (1 + x).named("total")
    n, m = decompose(total.bits)
    scale = (x.like(1).bits - (total.bits - m.bits)).view(x.dtype).named("scale")
    f = fma(x, scale, scale - 1)
    # The result has the sign of x, but the sums lose that of -0.
    usual = with_sign(fma(n, LN2, _log_near_one(f, f + 2)), x).named("usual")
    inside = ((total > 0) & (total < 2.0 ** (FORMATS[x.dtype].bias - 2))).named("inside")
    return branch(~inside, select(inside, usual, log(total)), usual)


@helper
def logaddexp(a: Term, b: Term) -> Term:
    """log(exp(a) + exp(b)), without overflow."""
    gap = select(a.eq(b), 0, abs(a - b)).named("gap")
    return maximum(a, b) + log1p(exp_nonpositive(-gap))


def _log_of_sum(x: Term, excess: Term) -> Term:
    """log(1 + excess), where 1 + excess tends to 2x and may have overflowed."""
    huge = (x > _HUGE).named("huge")
    logarithm = log1p(select(huge, x - 1, excess.named("excess"))).named("logarithm")
    return select(huge, logarithm + LN2, logarithm)


@helper
def asinh(x: Term) -> Term:
    """asinh(x) = log(x + sqrt(x^2 + 1))"""
    size, square = abs(x).named("size"), (x * x).named("square")
    return with_sign(_log_of_sum(size, size + square / (1 + sqrt(square + 1))).named("result"), x)


@helper
def acosh(x: Term) -> Term:
    """acosh(x) = log(x + sqrt(x^2 - 1))"""
    above = (x - 1).named("above")
    return select(x < 1, math.nan, _log_of_sum(x, above + sqrt(above * (x + 1))))


@helper
def atanh(x: Term) -> Term:
    """atanh(x) = log((1 + x) / (1 - x)) / 2"""
    size = abs(x).named("size")
    return with_sign((0.5 * log1p((size + size) / (1 - size))).named("result"), x)
