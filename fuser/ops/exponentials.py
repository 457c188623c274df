"""The exponential, and the functions made from it."""

from __future__ import annotations

import math

from fuser.dtypes import DataType
from fuser.ops import coefficients
from fuser.ops.arithmetic import with_sign
from fuser.ops.formats import FORMATS
from fuser.ops.terms import (
    Term,
    at_least,
    at_most,
    clamp,
    fma,
    helper,
    odd_series,
    polynomial,
    primitive,
    select,
)

LN2 = math.log(2)
LOG2_E = 1 / LN2
# ln 2 in two parts. The first is short, so that its product with an exponent is exact.
LN2_PARTS = {
    DataType.Float: (0.693145751953125, 1.4286068203094173e-06),
    DataType.Double: (0.6931471803691238, 1.9082149292705877e-10),
}


def nearest_whole(x: Term, factor: float, offset: int = 0) -> tuple[Term, Term]:
    """n = round(x * factor), and n shifted: a float whose low bits are n + offset.

    Adding a number so large that its last place is 1 does the rounding.
    """
    magic = FORMATS[x.dtype].rounder + offset
    shifted = (x + magic if factor == 1 else fma(x, factor, magic)).named("shifted")
    return (shifted - magic).named("n"), shifted


def _reduce(x: Term, offset: int) -> tuple[Term, Term]:
    """r and the shifted n, with x = n ln 2 + r and |r| <= ln 2 / 2."""
    n, shifted = nearest_whole(x.named("clamped"), LOG2_E, offset)
    high, low = LN2_PARTS[x.dtype]
    return fma(n, -low, fma(n, -high, x)).named("r"), shifted


def power_of_two(shifted: Term) -> Term:
    """The float whose exponent field is the low bits of `shifted`. A field of 0 gives 0."""
    return (shifted.bits << FORMATS[shifted.dtype].fraction_bits).view(shifted.dtype)


def _expm1_near_zero(r: Term) -> Term:
    series = polynomial(r, coefficients.EXPM1[r.dtype]).named("series")
    return fma(r * r, series, r).named("expm1_r")


def ldexp(x: Term, shifted: Term) -> Term:
    """x 2^n, where `nearest_whole` has shifted n with an offset of twice the bias."""
    return primitive("ldexp", x, shifted)


def within_exp_range(x: Term) -> Term:
    """Clamped so low that `ldexp` multiplies by 0, since a product that underflows is slow."""
    bias = FORMATS[x.dtype].bias
    return clamp(x, -2 * bias * LN2, (bias + 3) * LN2)


@helper
def exp(x: Term) -> Term:
    """exp(x) = 2^n exp(r), where x = n ln 2 + r."""
    r, shifted = _reduce(within_exp_range(x), 2 * FORMATS[x.dtype].bias)
    return ldexp(fma(polynomial(r, coefficients.EXP[x.dtype]), r, 1).named("exp_r"), shifted)


@helper
def exp_nonpositive(x: Term) -> Term:
    """exp(x) = 2^(n + 63) exp(r) / 2^63 for x <= 0, where x = n ln 2 + r."""
    # One factor reaches all the subnormals. The offset is even, as that of `exp` is, so that ties
    # round alike and the two give the same bits.
    offset = FORMATS[x.dtype].bias + 63
    r, shifted = _reduce(at_least(x, -offset * LN2), offset)
    lowered = [2.0**-63 * c for c in coefficients.EXP[x.dtype]]
    exp_r = fma(polynomial(r, lowered), r, 2.0**-63).named("exp_r")
    return exp_r * power_of_two(shifted).named("scale")


@helper
def exp2(x: Term) -> Term:
    """2^x = 2^n 2^r, where x = n + r."""
    limit = 2 * FORMATS[x.dtype].bias
    x = clamp(x, -limit, limit).named("clamped")
    n, shifted = nearest_whole(x, 1, limit)
    r = (x - n).named("r")
    return ldexp(fma(polynomial(r, coefficients.EXP2[x.dtype]), r, 1).named("exp2_r"), shifted)


@helper
def expm1(x: Term) -> Term:
    """exp(x) - 1 = 2^n expm1(r) + (2^n - 1), where x = n ln 2 + r."""
    fraction_bits, bias = FORMATS[x.dtype]
    # Halves, since 2^n may overflow where the result does not.
    r, shifted = _reduce(clamp(x, -40, (bias + 1.25) * LN2), bias - 1)
    half = power_of_two(shifted).named("half_scale")
    result = 2 * fma(half, _expm1_near_zero(r), half - 0.5)
    return select(abs(x) < 2.0 ** -(fraction_bits + 1), x, result)


@helper
def sigmoid(x: Term) -> Term:
    """1 / (1 + exp(-x)) = 2^n / (2^n + exp(-r)), where x = n ln 2 + r."""
    # Both sides are scaled by 2^64, so the division alone makes a subnormal result. At the lower
    # clamp the exponent field is 0, and so is the result.
    offset = FORMATS[x.dtype].bias + 64
    r, shifted = _reduce(clamp(x, -offset * LN2, 40), offset)
    scale = power_of_two(shifted).named("scale")
    mirrored = [(-1) ** k * 2.0**64 * c for k, c in enumerate(coefficients.EXP[x.dtype], 1)]
    return scale / (scale + fma(polynomial(r, mirrored), r, 2.0**64).named("exp_minus_r"))


def silu(x: Term) -> Term:
    return x * sigmoid(x)


@helper
def tanh(x: Term) -> Term:
    """tanh(a + r) by the addition formula, where tanh(a) = (2^n - 1) / (2^n + 1)."""
    x = clamp(x, -20, 20).named("clamped")
    n, shifted = nearest_whole(x, 2 * LOG2_E, FORMATS[x.dtype].bias)
    # One step will do: tanh flattens faster than the error in n ln 2 grows.
    r = fma(n, -LN2 / 2, x).named("r")
    square = (r * r).named("square")
    tanh_r = (r * polynomial(square, (1, *coefficients.TANH[x.dtype]))).named("tanh_r")
    scale = power_of_two(shifted).named("scale")
    # Not scale - 1: adding that 0 would lose the sign of -0.
    below, above = (1 - scale).named("below"), (1 + scale).named("above")
    return fma(above, tanh_r, -below) / fma(below, -tanh_r, above)


@helper
def _half_exp(x: Term) -> Term:
    """exp(x) / 2 for x >= 0, which is finite for longer than exp(x) is."""
    bias = FORMATS[x.dtype].bias
    r, shifted = _reduce(at_most(x, bias), 2 * bias - 1)
    return ldexp(1 + _expm1_near_zero(r), shifted)


@helper
def sinh(x: Term) -> Term:
    """sinh(x) = (exp(x) - exp(-x)) / 2, or a series where that would cancel."""
    size = abs(x).named("size")
    half = _half_exp(size).named("half_exp")
    result = select(size < 1, odd_series(size, coefficients.SINH), half - 0.25 / half)
    return with_sign(result.named("result"), x)


@helper
def cosh(x: Term) -> Term:
    """cosh(x) = (exp(x) + exp(-x)) / 2"""
    half = _half_exp(abs(x)).named("half_exp")
    return half + 0.25 / half
