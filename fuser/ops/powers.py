"""Powers and roots."""

from __future__ import annotations

import math

from fuser.dtypes import DataType
from fuser.ops import coefficients
from fuser.ops.arithmetic import leading, trunc, with_sign
from fuser.ops.exponentials import (
    LN2_PARTS,
    LOG2_E,
    ldexp,
    nearest_whole,
    power_of_two,
    within_exp_range,
)
from fuser.ops.formats import FORMATS
from fuser.ops.logarithms import decompose, normalized_bits
from fuser.ops.terms import (
    Term,
    at_least,
    branch,
    clamp,
    fma,
    helper,
    libm,
    polynomial,
    primitive,
    select,
    sqrt,
)

DOUBLE = DataType.Double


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
    if x.dtype is not DOUBLE and y.known is not None and y.known in range(-32, 33):
        wide = x.to(DOUBLE)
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
    """x^y, to better than 1 ULP, so an exact power comes out exact."""
    size = abs(x).named("size")
    n, m = decompose(normalized_bits(size))
    power = (_pow_double if x.dtype is DOUBLE else _pow_float)(n, m, y).named("power")

    edge = select(y.ne(y), y, select(y < 0, 1 / size, size)).named("edge")
    general = select((size > 0) & (size < math.inf), power, edge)
    general = select(size.eq(1) | y.eq(0), 1, general).named("general")
    whole = trunc(y).eq(y).named("whole")
    odd = (whole & trunc(0.5 * y).ne(0.5 * y)).named("odd")
    undefined = ((x < 0) & (x > -math.inf) & ~whole).named("undefined")
    general = select(undefined, math.nan, select(odd, with_sign(general, x), general))
    usual = ((x > 0) & (x < math.inf) & (abs(y) < math.inf)).named("usual")
    return branch(~usual, general, power)


@helper
def _pow_float(n: Term, m: Term, y: Term) -> Term:
    """(2^n m)^y = 2^(y (n + log2(m))), in double since y magnifies the logarithm's error."""
    wide = m.to(DOUBLE).named("wide")
    s = ((wide - 1) / (wide + 1)).named("s")
    series = polynomial((s * s).named("square"), coefficients.FLOAT_POW_LOG2[DOUBLE])
    product = y.to(DOUBLE) * fma(s, series.named("series"), n.to(DOUBLE)).named("log2_x")
    product = clamp(product, -160, 160).named("product")
    k, shifted = nearest_whole(product, 1, FORMATS[DOUBLE].bias)
    r = (product - k.named("k")).named("r")
    exp2_r = fma(polynomial(r, coefficients.FLOAT_POW_EXP2[DOUBLE]), r, 1).named("exp2_r")
    return (exp2_r * power_of_two(shifted).named("scale")).to(m.dtype)


@helper
def _pow_double(n: Term, m: Term, y: Term) -> Term:
    """(2^n m)^y = exp(2/3 y L), where L = 3/2 (n ln 2 + log(m)) is worked out to 63 bits."""
    # log(m) = 2 atanh(s) + 2 atanh(t), for an s so short that its cube is exact, and a tiny t.
    f, above = (m - 1).named("f"), (m + 1).named("above")
    s, f_high = leading(f / above, 17).named("s"), leading(f, 26).named("f_high")
    excess = fma(-s, f - f_high, fma(-s, f_high, fma(s, -2, f))).named("excess")
    t = (excess / fma(-s, f, above)).named("t")
    square = (s * s).named("square")
    cube = (square * s).named("cube")
    series = polynomial(square, coefficients.DOUBLE_POW_LOG[DOUBLE]).named("series")
    ln2_high, ln2_low = LN2_PARTS[DOUBLE]
    tail = fma(cube * square, series, fma(t, fma(t, t, 3), n * (1.5 * ln2_low))).named("tail")
    whole = (n * (1.5 * ln2_high)).named("whole")
    log_high = leading(fma(s, 3, whole) + cube + tail, 26).named("log_high")
    log_low = (fma(s, 3, whole - log_high) + cube + tail).named("log_low")

    factor = (y * (2 / 3)).named("factor")
    factor_high = leading(factor, 26).named("factor_high")
    factor_low = (fma(factor_high, -1.5, y) * (2 / 3)).named("factor_low")
    return _exp_of_sum(factor_high * log_high, fma(factor, log_low, factor_low * log_high))


@helper
def _exp_of_sum(high: Term, low: Term) -> Term:
    """exp(high + low), where `low` is tiny unless `high` is out of range."""
    x = within_exp_range(high).named("clamped")
    n, shifted = nearest_whole(x, LOG2_E, 2 * FORMATS[x.dtype].bias)
    # These operands' order drops the NaN that comes with an infinite `high`.
    low = primitive("min", primitive("max", low, -1e-4), 1e-4).named("tiny")
    ln2_high, ln2_low = LN2_PARTS[x.dtype]
    r_high, r_low = fma(n, -ln2_high, x).named("r_high"), fma(n, -ln2_low, low).named("r_low")
    r, head = (r_high + r_low).named("r"), (1 + r_high).named("head")
    series = polynomial(r, coefficients.EXPM1[x.dtype]).named("series")
    tail = fma(r * r, series, (1 - head) + r_high + r_low).named("tail")
    return ldexp(head + tail, shifted)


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
