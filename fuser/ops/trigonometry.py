"""The circular functions and their inverses."""

from __future__ import annotations

import functools
import math
from fractions import Fraction

from fuser.dtypes import DataType
from fuser.ops import coefficients
from fuser.ops.arithmetic import maximum, minimum, with_sign
from fuser.ops.exponentials import nearest_whole
from fuser.ops.formats import FORMATS
from fuser.ops.logic import signbit
from fuser.ops.terms import (
    Term,
    branch,
    fma,
    helper,
    libm,
    odd_series,
    polynomial,
    select,
    sqrt,
)

_HALF_PI = Fraction("1.5707963267948966192313216916397514420985846996875529")
# Up to 2^this quarter turns, the reduction is our own. Larger arguments go to libm.
_TURN_BITS = {DataType.Float: 15, DataType.Double: 26}


@functools.cache
def _half_pi_parts(dtype: DataType) -> tuple[float, ...]:
    """pi / 2 in four parts. Three are so short that products with a count of turns are exact."""
    digits = FORMATS[dtype].fraction_bits + 1 - _TURN_BITS[dtype]
    parts: list[float] = []
    rest = _HALF_PI
    for _ in range(3):
        unit = Fraction(2) ** (math.frexp(rest)[1] - digits)
        parts.append(float(round(rest / unit) * unit))
        rest -= Fraction(parts[-1])
    return (*parts, float(rest))


def _reduce(x: Term) -> tuple[Term, Term, Term]:
    """sin(r), cos(r) and n, where |x| = n pi / 2 + r."""
    r = abs(x).named("size")
    n, shifted = nearest_whole(r, 2 / math.pi)
    for k, part in enumerate(_half_pi_parts(x.dtype)):
        r = fma(n, -part, r).named("r" if k == 3 else f"r{k}")
    cosine = fma(polynomial(r * r, coefficients.COS[x.dtype]), r * r, 1)
    return odd_series(r, coefficients.SIN).named("sin_r"), cosine.named("cos_r"), shifted.bits


def _sine(sin_r: Term, cos_r: Term, quadrant: Term) -> Term:
    quadrant = quadrant.named("quadrant")
    value = select((quadrant & 1).eq(0), sin_r, cos_r).named("value")
    return (value.bits ^ (quadrant & 2) << 8 * value.dtype.itemsize - 2).view(value.dtype)


def _odd(result: Term, x: Term) -> Term:
    """f(x) for an odd f, from f(|x|)."""
    return (result.named("result").bits ^ (x.bits ^ abs(x).bits)).view(x.dtype)


def _or_libm(name: str, x: Term, reduced: Term) -> Term:
    huge = (abs(x) > 1.5 * 2 ** _TURN_BITS[x.dtype]).named("huge")
    return branch(huge, select(huge, libm(name, x), reduced), reduced)


@helper
def sin(x: Term) -> Term:
    """sin(x) is sin(r) or cos(r) up to sign, where |x| = n pi / 2 + r."""
    return _or_libm("sin", x, _odd(_sine(*_reduce(x)), x).named("reduced"))


@helper
def cos(x: Term) -> Term:
    """cos(x) is cos(r) or sin(r) up to sign, where |x| = n pi / 2 + r."""
    sin_r, cos_r, quadrant = _reduce(x)
    return _or_libm("cos", x, _sine(sin_r, cos_r, quadrant + 1).named("reduced"))


@helper
def tan(x: Term) -> Term:
    """tan(x) is tan(r) or -cot(r), where |x| = n pi / 2 + r."""
    sin_r, cos_r, quadrant = _reduce(x)
    even = (quadrant & 1).eq(0).named("even")
    ratio = select(even, sin_r, -cos_r) / select(even, cos_r, sin_r)
    return _or_libm("tan", x, _odd(ratio, x).named("reduced"))


def _arcsine(x: Term) -> tuple[Term, Term]:
    """Whether |x| <= 1/2, and asin(|x|) if so, or else acos(|x|) / 2."""
    size = abs(x).named("size")
    small = (size <= 0.5).named("small")
    s = select(small, size, sqrt(fma(size, -0.5, 0.5))).named("s")
    return small, odd_series(s, coefficients.ASIN).named("angle")


@helper
def asin(x: Term) -> Term:
    """A series up to 1/2, then asin(x) = pi / 2 - 2 asin(sqrt((1 - x) / 2))."""
    small, angle = _arcsine(x)
    return with_sign(select(small, angle, fma(angle, -2, math.pi / 2)).named("result"), x)


@helper
def acos(x: Term) -> Term:
    """pi / 2 - asin(x) up to 1/2, then acos(x) = 2 asin(sqrt((1 - x) / 2))."""
    small, angle = _arcsine(x)
    outer = select(x < 0, fma(angle, -2, math.pi), angle + angle).named("outer")
    return select(small, math.pi / 2 - with_sign(angle, x), outer)


def _arctangent(t: Term, steep: Term) -> Term:
    """atan(t) for t in [0, 1], or atan(1 / t) where `steep`."""
    angle = odd_series(t.named("t"), coefficients.ATAN).named("angle")
    return select(steep, math.pi / 2 - angle, angle).named("acute")


@helper
def atan(x: Term) -> Term:
    """A series up to 1, then atan(x) = pi / 2 - atan(1 / x)."""
    size = abs(x).named("size")
    steep = (size > 1).named("steep")
    return with_sign(_arctangent(select(steep, 1 / size, size), steep), x)


@helper
def atan2(y: Term, x: Term) -> Term:
    """The angle of the point (x, y), from that of its image in the first octant."""
    rise, run = abs(y).named("rise"), abs(x).named("run")
    ratio = (minimum(rise, run) / maximum(rise, run)).named("ratio")
    # Two zeros lie on the axis, and two infinities on the diagonal.
    acute = _arctangent(select(rise.eq(run), rise.ne(0).to(x.dtype), ratio), rise > run)
    return with_sign(select(signbit(x), math.pi - acute, acute).named("result"), y)
