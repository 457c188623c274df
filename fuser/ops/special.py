"""The error function and its relatives."""

from __future__ import annotations

import math

from fuser.dtypes import DataType
from fuser.ops import coefficients
from fuser.ops.arithmetic import with_sign
from fuser.ops.exponentials import exp, exp_nonpositive
from fuser.ops.logarithms import log
from fuser.ops.terms import (
    Term,
    at_most,
    clamp,
    fma,
    helper,
    libm,
    odd_series,
    polynomial,
    select,
    sqrt,
)

DOUBLE = DataType.Double


@helper
def erf(x: Term) -> Term:
    """erf(x) = y / sqrt(y^2 + pi / 4), for a polynomial y. Errors in y fade as erf nears 1."""
    y = odd_series(clamp(x, -7, 7).named("clamped"), coefficients.ERF).named("y")
    return y / sqrt(fma(y, y, math.pi / 4))


def erfc(x: Term) -> Term:
    return _erfc(x) if x.dtype is DataType.Float else libm("erfc", x)


@helper
def _erfc(x: Term) -> Term:
    """erfc(x) = exp(-x^2) p / q, in double so that x^2 is exact."""
    size = at_most(abs(x), 10.1).to(DOUBLE).named("size")
    p = polynomial(size, coefficients.ERFC_P[DOUBLE]).named("p")
    q = polynomial(size, coefficients.ERFC_Q[DOUBLE]).named("q")
    tail = (exp_nonpositive(-size * size) * p / q).to(x.dtype).named("tail")
    return select(x < 0, 2 - tail, tail)


@helper
def _erf_root(y: Term, rest: Term) -> Term:
    """The x >= 0 with erf(x) = y and erfc(x) = rest, to float accuracy."""
    s = sqrt(-log(at_most(rest * (1 + y), 1))).named("s")
    p = polynomial(s, coefficients.ERFINV_P[DOUBLE]).named("p")
    q = polynomial(s, coefficients.ERFINV_Q[DOUBLE]).named("q")
    return select(rest.eq(0), math.inf, y * (p / q))


@helper
def _erf_root_refined(y: Term, rest: Term) -> Term:
    """The x >= 0 with erf(x) = y and erfc(x) = rest, after one step of Halley's method."""
    x = _erf_root(y, rest).named("x")
    miss = select(y < 0.5, libm("erf", x) - y, rest - libm("erfc", x)).named("miss")
    root = exp(0.5 * x * x).named("root")  # exp(x^2) itself may overflow
    step = (miss * root * root * (math.sqrt(math.pi) / 2)).named("step")
    return select(rest.eq(0), x, x - step / (1 + x * step))


def _inverse(y: Term, rest: Term, dtype: DataType) -> Term:
    """Of `y` and `rest` = 1 - y, the smaller must be exact."""
    return (_erf_root_refined if dtype is DOUBLE else _erf_root)(y, rest).to(dtype).named("size")


@helper
def erfinv(y: Term) -> Term:
    """The inverse of erf."""
    wide = abs(y).to(DOUBLE).named("wide")
    return with_sign(_inverse(wide, 1 - wide, y.dtype), y)


@helper
def erfcinv(y: Term) -> Term:
    """The inverse of erfc."""
    wide = y.to(DOUBLE).named("wide")
    return with_sign(_inverse(abs(1 - wide), at_most(wide, 2 - wide), y.dtype), 1 - y)


def lgamma(x: Term) -> Term:
    return libm("lgamma", x)
