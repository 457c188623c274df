"""The exponential, and the functions made from it."""

from __future__ import annotations

import math

from fuser.dtypes import DataType
from fuser.ops import coefficients
from fuser.ops.arithmetic import round_, with_sign
from fuser.ops.terms import (
    Term,
    at_most,
    clamp,
    fma,
    helper,
    odd_series,
    polynomial,
    primitive,
    select,
)
from fuser.ops.values import FORMATS

LN2 = math.log(2)
LOG2_E = 1 / LN2
# ln 2 in two parts. The first is short, so that its product with an exponent is exact.
_LN2_PARTS = {
    DataType.Float: (0.693145751953125, 1.4286068203094173e-06),
    DataType.Double: (0.6931471803691238, 1.9082149292705877e-10),
}


def nearest_whole(x: Term, factor: float, offset: int = 0) -> tuple[Term, Term]:
    """n = round(x * factor), and an integer whose low bits are n + offset.

    Adding a number so large that its last place is 1 does the rounding.
    """
    magic = 1.5 * 2 ** FORMATS[x.dtype].fraction_bits + offset
    shifted = fma(x, factor, magic).named("shifted")
    return (shifted - magic).named("n"), shifted.bits


def _reduce(x: Term, offset: int = 0) -> tuple[Term, Term, Term]:
    """n and r with x = n ln 2 + r and |r| <= ln 2 / 2, and n + offset as `nearest_whole` has it."""
    n, whole = nearest_whole(x.named("clamped"), LOG2_E, offset)
    high, low = _LN2_PARTS[x.dtype]
    return n, fma(n, -low, fma(n, -high, x)).named("r"), whole


def _power_of_two(biased: Term, dtype: DataType) -> Term:
    """The float whose exponent field is the low bits of `biased`. A field of 0 gives 0."""
    return (biased << FORMATS[dtype].fraction_bits).view(dtype)


def _expm1_near_zero(r: Term) -> Term:
    series = polynomial(r, coefficients.EXPM1[r.dtype]).named("series")
    return fma(r * r, series, r).named("expm1_r")


@helper
def exp(x: Term) -> Term:
    """exp(x) = 2^n exp(r), where x = n ln 2 + r."""
    # 2^n comes as two factors, since the result may be subnormal. At the lower clamp both are 0:
    # a product that underflows is slow, and a masked softmax would have many.
    bias = FORMATS[x.dtype].bias
    _, r, whole = _reduce(clamp(x, -2 * bias * LN2, (bias + 3) * LN2), 2 * bias)
    exp_r = fma(polynomial(r, coefficients.EXP[x.dtype]), r, 1).named("exp_r")
    whole = whole.unsigned.named("exponent")
    half = (whole >> 1).named("half")
    first, second = _power_of_two(half, x.dtype), _power_of_two(whole - half, x.dtype)
    return exp_r * first.named("first") * second.named("second")


@helper
def exp2(x: Term) -> Term:
    """2^x = 2^n 2^r, where x = n + r."""
    limit = 3 * FORMATS[x.dtype].bias // 2
    x = clamp(x, -limit, limit).named("clamped")
    n = round_(x).named("n")
    r = (x - n).named("r")
    exp2_r = fma(polynomial(r, coefficients.EXP2[x.dtype]), r, 1).named("exp2_r")
    return primitive("ldexp", exp2_r, n)


@helper
def expm1(x: Term) -> Term:
    """exp(x) - 1 = 2^n expm1(r) + (2^n - 1), where x = n ln 2 + r."""
    fraction_bits, bias = FORMATS[x.dtype]
    # Halves, since 2^n may overflow where the result does not.
    _, r, whole = _reduce(clamp(x, -40, (bias + 1.25) * LN2), bias - 1)
    half = _power_of_two(whole, x.dtype).named("half_scale")
    result = 2 * fma(half, _expm1_near_zero(r), half - 0.5)
    return select(abs(x) < 2.0 ** -(fraction_bits + 1), x, result)


@helper
def sigmoid(x: Term) -> Term:
    """1 / (1 + exp(-x)) = 2^n / (2^n + exp(-r)), where x = n ln 2 + r."""
    # Both sides are scaled by 2^64, so the division alone makes a subnormal result. At the lower
    # clamp the exponent field is 0, and so is the result.
    offset = FORMATS[x.dtype].bias + 64
    _, r, whole = _reduce(clamp(x, -offset * LN2, 40), offset)
    scale = _power_of_two(whole, x.dtype).named("scale")
    mirrored = [(-1) ** k * 2.0**64 * c for k, c in enumerate(coefficients.EXP[x.dtype], 1)]
    return scale / (scale + fma(polynomial(r, mirrored), r, 2.0**64).named("exp_minus_r"))


def silu(x: Term) -> Term:
    return x * sigmoid(x)


@helper
def tanh(x: Term) -> Term:
    """tanh(x) = (e - 1) / (e + 1), where e = 2^n exp(2r) and exp(2r) = w / (w - r)."""
    size = at_most(abs(x), 20).named("size")
    n, whole = nearest_whole(size, 2 * LOG2_E, FORMATS[x.dtype].bias)
    # One step will do: tanh flattens faster than the error in n ln 2 grows.
    r = fma(n, -LN2 / 2, size).named("r")
    scale = _power_of_two(whole, x.dtype).named("scale")
    # w = (r coth(r) + r) / 2
    series = polynomial((r * r).named("square"), [c / 2 for c in coefficients.COTH[x.dtype]])
    w = fma(fma(series, r, 0.5), r, 0.5).named("w")
    # The divisor shares the dividend's rounding errors, so they cancel as tanh nears 1.
    top = fma(scale - 1, w, r).named("top")
    return with_sign((top / fma(w - r, 2, top)).named("ratio"), x)


@helper
def _half_exp(x: Term) -> Term:
    """exp(x) / 2 for x >= 0, which is finite for longer than exp(x) is."""
    n, r, _ = _reduce(at_most(x, FORMATS[x.dtype].bias))
    return primitive("ldexp", 1 + _expm1_near_zero(r), n - 1)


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
