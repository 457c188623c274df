"""The derivative of each elementwise op, under its name. At ties and kinks it is PyTorch's.

A rule takes the gradient `g` of the result `y`, and then the operands. It gives the gradient of
each operand, or None for one that the result does not follow. Rules use only ops that have rules.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Protocol, Self


class X(Protocol):
    """A value of the IR. Comparisons give conditions."""

    def __add__(self, other: Self | float) -> Self: ...
    def __radd__(self, other: float) -> Self: ...
    def __sub__(self, other: Self | float) -> Self: ...
    def __rsub__(self, other: float) -> Self: ...
    def __mul__(self, other: Self | float) -> Self: ...
    def __rmul__(self, other: float) -> Self: ...
    def __truediv__(self, other: Self | float) -> Self: ...
    def __rtruediv__(self, other: float) -> Self: ...
    def __neg__(self) -> Self: ...

    def op(self, name: str, *others: Self | float) -> Self:
        """A row of the table, with this as its first operand."""

    def only(self, condition: Self) -> Self:
        """This where the condition holds. Elsewhere it is a zero that no NaN can spoil."""

    @property
    def known(self) -> float | None:
        """Its value, if it is a constant."""


Pair = tuple[X | None, X | None]
_ERF_SLOPE = 2 / math.sqrt(math.pi)


def set_(g: X, y: X, x: X) -> X:
    return g


segment_set = cast = real = conj = frac = set_


def where(g: X, y: X, condition: X, a: X, b: X) -> tuple[None, X, X]:
    return None, g.only(condition), g.only(condition.op("logical_not"))


def neg(g: X, y: X, x: X) -> X:
    return -g


def add(g: X, y: X, a: X, b: X) -> Pair:
    return g, g


def sub(g: X, y: X, a: X, b: X) -> Pair:
    return g, -g


def mul(g: X, y: X, a: X, b: X) -> Pair:
    return g * b, g * a


masked_mul = mul


def div(g: X, y: X, a: X, b: X) -> Pair:
    return g / b, -g / b * y


truediv = div


def reciprocal(g: X, y: X, x: X) -> X:
    return -g * y * y


def sqrt(g: X, y: X, x: X) -> X:
    return 0.5 * g / y


def rsqrt(g: X, y: X, x: X) -> X:
    return -0.5 * g * y * y * y


def cbrt(g: X, y: X, x: X) -> X:
    return g / y / y / 3


def fmod(g: X, y: X, a: X, b: X) -> Pair:
    # `a / b` may round up to a whole number that the true quotient falls short of.
    return g, -g * ((a - y) / b).op("round")


mod = remainder = fmod


def pow_(g: X, y: X, x: X, p: X) -> Pair:
    is_flat = x.op("eq", 0).op("logical_and", p.op("ge", 0))
    of_exponent = (g * y * x.op("log")).only(is_flat.op("logical_not"))
    if p.known is not None:
        return g * p * x.op("pow", p.known - 1) if p.known else None, None
    # x ** 0 is 1 everywhere, even where x ** -1 is not finite.
    is_one = p.op("eq", 0).op("logical_and", x.op("reciprocal").op("isfinite").op("logical_not"))
    return g * p * is_one.op("where", 1, x).op("pow", p - 1), of_exponent


def _extreme(loses: str) -> Callable[[X, X, X, X], Pair]:
    """A tie is shared, and a NaN gives all to both."""

    def rule(g: X, y: X, a: X, b: X) -> Pair:
        share = a.op("eq", b).op("where", 0.5 * g, g)
        first, second = (u.op(loses, v).op("logical_not") for u, v in ((a, b), (b, a)))
        return share.only(first), share.only(second)

    return rule


maximum, minimum = _extreme("lt"), _extreme("gt")


def _either(g: X, is_first: X) -> Pair:
    return g.only(is_first), g.only(is_first.op("logical_not"))


def clamp_min(g: X, y: X, x: X, low: X) -> Pair:
    return g.only(x.op("ge", low)), g.only(x.op("lt", low))


def clamp_max(g: X, y: X, x: X, high: X) -> Pair:
    return g.only(x.op("le", high)), g.only(x.op("gt", high))


def fmax(g: X, y: X, a: X, b: X) -> Pair:
    return _either(g, a.op("ge", b).op("logical_or", b.op("isnan")))


def fmin(g: X, y: X, a: X, b: X) -> Pair:
    return _either(g, a.op("le", b).op("logical_or", b.op("isnan")))


def relu(g: X, y: X, x: X) -> X:
    return g.only(y.op("le", 0).op("logical_not"))


def abs_(g: X, y: X, x: X) -> X:
    return g * x.op("sign")


def copysign(g: X, y: X, a: X, b: X) -> Pair:
    return g * a.op("sign") * y.op("sign"), None


def nextafter(g: X, y: X, a: X, b: X) -> Pair:
    return g, None


def exp(g: X, y: X, x: X) -> X:
    return g * y


def exp2(g: X, y: X, x: X) -> X:
    return g * y * math.log(2)


def expm1(g: X, y: X, x: X) -> X:
    return g * (y + 1)


def sigmoid(g: X, y: X, x: X) -> X:
    return g * y * (1 - y)


def silu(g: X, y: X, x: X) -> X:
    s = x.op("sigmoid")
    return g * s * (1 + x * (1 - s))


def sinh(g: X, y: X, x: X) -> X:
    return g * x.op("cosh")


def cosh(g: X, y: X, x: X) -> X:
    return g * x.op("sinh")


def tanh(g: X, y: X, x: X) -> X:
    return g * (1 - y * y)


def log(g: X, y: X, x: X) -> X:
    return g / x


def log2(g: X, y: X, x: X) -> X:
    return g / x / math.log(2)


def log10(g: X, y: X, x: X) -> X:
    return g / x / math.log(10)


def log1p(g: X, y: X, x: X) -> X:
    return g / (x + 1)


def logaddexp(g: X, y: X, a: X, b: X) -> Pair:
    return g * (a - b).op("sigmoid"), g * (b - a).op("sigmoid")


def asinh(g: X, y: X, x: X) -> X:
    return g / x.op("hypot", 1)


def acosh(g: X, y: X, x: X) -> X:
    return g / ((x - 1) * (x + 1)).op("sqrt")


def atanh(g: X, y: X, x: X) -> X:
    return g / ((1 - x) * (1 + x)).op("set")


def sin(g: X, y: X, x: X) -> X:
    return g * x.op("cos")


def cos(g: X, y: X, x: X) -> X:
    return -g * x.op("sin")


def tan(g: X, y: X, x: X) -> X:
    return g * (1 + y * y)


def asin(g: X, y: X, x: X) -> X:
    return g / ((1 - x) * (1 + x)).op("sqrt")


def acos(g: X, y: X, x: X) -> X:
    return -asin(g, y, x)


def atan(g: X, y: X, x: X) -> X:
    return g / (1 + x * x)


def atan2(g: X, y: X, a: X, b: X) -> Pair:
    squares = a * a + b * b
    scaled = (g / squares).only(squares.op("ne", 0))
    return scaled * b, -scaled * a


def hypot(g: X, y: X, a: X, b: X) -> Pair:
    return g * (a / y).op("set"), g * (b / y).op("set")


def erf(g: X, y: X, x: X) -> X:
    return g * (-x * x).op("exp") * _ERF_SLOPE


def erfc(g: X, y: X, x: X) -> X:
    return -erf(g, y, x)


def erfinv(g: X, y: X, x: X) -> X:
    return g * (y * y).op("exp") / _ERF_SLOPE


def erfcinv(g: X, y: X, x: X) -> X:
    return -erfinv(g, y, x)


# B(2k) / 2k, for the Bernoulli numbers B. From 10 on, the series is as exact as a double.
_DIGAMMA_SERIES = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12)
_DIGAMMA_SHIFT = 10


def lgamma(g: X, y: X, x: X) -> X:
    """The digamma function, by reflection, recurrence and its asymptotic series."""
    is_left = x.op("lt", 0)
    z = is_left.op("where", 1 - x, x)
    far = z + _DIGAMMA_SHIFT
    r = (1 / far).op("set")
    series = r * r * _DIGAMMA_SERIES[-1]
    for coefficient in _DIGAMMA_SERIES[-2::-1]:
        series = (r * r).op("set") * (series + coefficient)
    digamma = far.op("log") - 0.5 * r - series
    for k in reversed(range(_DIGAMMA_SHIFT)):
        digamma = digamma - 1 / (z + k)
    angle = math.pi * (x - x.op("round"))
    return g * is_left.op("where", digamma - math.pi / angle.op("tan"), digamma)
