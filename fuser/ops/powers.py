"""Powers and roots."""

from __future__ import annotations

import math

from fuser.dtypes import DataType
from fuser.ops.arithmetic import trunc, with_sign
from fuser.ops.exponentials import exp
from fuser.ops.logarithms import log
from fuser.ops.terms import Term, at_least, branch, fma, helper, libm, select, sqrt
from fuser.ops.values import FORMATS


def pow_(x: Term, y: Term) -> Term:
    if not x.dtype.is_float:
        return _power(x, int(y.known)) if y.known is not None and y.known >= 0 else _ipow(x, y)
    # Longer chains of products could be off by more than 4 ULP.
    if y.known in (0, 1, 2, 3, 4):
        return _power(x, int(y.known))
    if y.known in (-1, -2):
        return _power(1 / x, -int(y.known))
    if y.known in (0.5, 1.5, 2.5):
        return _power(abs(x), int(y.known)) * _pow_half(x) if y.known > 1 else _pow_half(x)
    if y.known in (-0.5, -1.5):
        return (1 / abs(x) if y.known < -1 else 1) / _pow_half(x)
    if x.dtype is DataType.Double:
        return libm("pow", x, y)
    if y.known is not None and y.known in range(-32, 33):
        wide = x.to(DataType.Double)
        return _power(wide if y.known > 0 else 1 / wide, abs(int(y.known))).to(x.dtype)
    return _pow(x, y)


def _power(x: Term, exponent: int) -> Term:
    """Square and multiply."""
    result = x if exponent else x.like(1)
    for bit in f"{exponent:b}"[1:]:
        result = result * result * x if bit == "1" else result * result
    return result


@helper
def _pow_half(x: Term) -> Term:
    """pow(x, 0.5), which is positive even at -0 and -infinity."""
    return select(x.eq(-math.inf), math.inf, abs(sqrt(x)))


@helper
def _pow(x: Term, y: Term) -> Term:
    """pow(x, y) = exp(y log|x|), in double since y magnifies the logarithm's error."""
    size = abs(x).named("size")
    product = (y.to(DataType.Double) * log(size.to(DataType.Double))).named("product")
    power = select(size.eq(1) | y.eq(0), 1, exp(product).to(x.dtype)).named("power")
    whole = trunc(y).eq(y).named("whole")
    odd = (whole & trunc(0.5 * y).ne(0.5 * y)).named("odd")
    undefined = ((x < 0) & (x > -math.inf) & ~whole).named("undefined")
    return select(undefined, math.nan, select(odd, with_sign(power, x), power))


@helper
def _pow_byte(x: Term, y: Term) -> Term:
    """x to the power of y's lowest byte."""
    result = select((y & 1).eq(0), 1, x)
    for k in range(1, 8):
        x = (x * x).named(f"x{1 << k}")
        result = select((y & 1 << k).eq(0), result, result * x).named(f"product{k}")
    return result


@helper
def _pow_any(x: Term, y: Term) -> Term:
    """x^y, a byte of y at a time. A negative power is 0, except that of 1 or -1."""
    base, result = x, _pow_byte(x, y)
    for k in range(1, x.dtype.itemsize):
        base = (_pow_byte(base, y.like(255)) * base).named(f"base{k}")
        result = (result * _pow_byte(base, y >> 8 * k)).named(f"product{k}")
    return result if x.dtype.is_unsigned else select((y < 0) & x.ne(1) & x.ne(-1), 0, result)


@helper
def _ipow(x: Term, y: Term) -> Term:
    """x^y, wrapping."""
    return branch(y.unsigned > 255, _pow_any(x, y), _pow_byte(x, y))


@helper
def hypot(x: Term, y: Term) -> Term:
    """sqrt(x^2 + y^2), scaled so that the squares neither overflow nor vanish."""
    bias = FORMATS[x.dtype].bias
    limit, step = 2.0 ** (bias // 2 - 14), 2.0 ** (3 * bias // 4)
    larger = at_least(abs(x), abs(y)).named("larger")
    lift = select(larger < 1 / limit, step, x.like(1))
    scale = select(larger > limit, 1 / step, lift).named("scale")
    a, b = (x * scale).named("a"), (y * scale).named("b")
    infinite = (abs(x).eq(math.inf) | abs(y).eq(math.inf)).named("infinite")
    return select(infinite, math.inf, sqrt(fma(a, a, b * b)) / scale)


def cbrt(x: Term) -> Term:
    return libm("cbrt", x)
