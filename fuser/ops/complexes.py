"""Complex arithmetic and functions, from real ones. Branch cuts follow the sign of zero."""

from __future__ import annotations

import math
from dataclasses import dataclass

from fuser.dtypes import DataType
from fuser.ops import arithmetic, casts, exponentials, logarithms, logic, trigonometry
from fuser.ops.arithmetic import copysign
from fuser.ops.powers import hypot
from fuser.ops.terms import Term, at_most, clamp, helper, select
from fuser.ops.trigonometry import atan2


@dataclass(frozen=True)
class Pair:
    real: Term
    imag: Term

    def scaled(self, factor: float) -> Pair:
        return Pair(self.real * factor, self.imag * factor)

    def plus(self, number: float) -> Pair:
        return Pair(self.real + number, self.imag)

    def like(self, number: float) -> Pair:
        return Pair(self.real.like(number), self.real.like(0))

    @property
    def swapped(self) -> Pair:
        """i conj(z), which turns an odd circular function into its hyperbolic twin, and back."""
        return Pair(self.imag, self.real)


complex_ = Pair


def set_(z: Pair) -> Pair:
    return z


segment_set = set_


def cast(z: Pair, dtype: DataType) -> Term | Pair:
    if dtype.is_complex:
        return Pair(z.real.to(dtype.real), z.imag.to(dtype.real))
    return casts.cast(z.real, dtype)


def real(z: Pair) -> Term:
    return z.real


def imag(z: Pair) -> Term:
    return z.imag


def conj(z: Pair) -> Pair:
    return Pair(z.real, -z.imag)


def where(condition: Term, a: Pair, b: Pair) -> Pair:
    return Pair(select(condition, a.real, b.real), select(condition, a.imag, b.imag))


def eq(a: Pair, b: Pair) -> Term:
    return a.real.eq(b.real) & a.imag.eq(b.imag)


def ne(a: Pair, b: Pair) -> Term:
    return a.real.ne(b.real) | a.imag.ne(b.imag)


def isfinite(z: Pair) -> Term:
    return logic.isfinite(z.real) & logic.isfinite(z.imag)


def isinf(z: Pair) -> Term:
    return logic.isinf(z.real) | logic.isinf(z.imag)


def isnan(z: Pair) -> Term:
    return ne(z, z)


def isreal(z: Pair) -> Term:
    return z.imag.eq(0)


def neg(z: Pair) -> Pair:
    return Pair(-z.real, -z.imag)


def add(a: Pair, b: Pair) -> Pair:
    return Pair(a.real + b.real, a.imag + b.imag)


def sub(a: Pair, b: Pair) -> Pair:
    return Pair(a.real - b.real, a.imag - b.imag)


def mul(a: Pair, b: Pair) -> Pair:
    return Pair(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


@helper
def _quotient_real(a: Term, b: Term, c: Term, d: Term) -> Term:
    """The real part of (a + bi) / (c + di), by Smith's method, which squares nothing."""
    flat = (abs(c) >= abs(d)).named("flat")
    large, small = select(flat, c, d).named("large"), select(flat, d, c).named("small")
    ratio = (small / large).named("ratio")
    top = select(flat, a + b * ratio, a * ratio + b).named("top")
    return select(c.eq(0) & d.eq(0), a * math.inf, top / (large + small * ratio))


def div(a: Pair, b: Pair) -> Pair:
    return Pair(
        _quotient_real(a.real, a.imag, b.real, b.imag),
        _quotient_real(a.imag, -a.real, b.real, b.imag),
    )


truediv = div


def reciprocal(z: Pair) -> Pair:
    return div(z.like(1), z)


def abs_(z: Pair) -> Term:
    return hypot(z.real, z.imag)


def sign(z: Pair) -> Pair:
    size = abs_(z)
    return where(size.eq(0), z.like(0), Pair(z.real / size, z.imag / size))


@helper
def _root_larger(x: Term, y: Term) -> Term:
    """The size of the larger part of sqrt(x + yi)."""
    # Scaled, so that the sum does not overflow and a subnormal keeps its digits.
    scale = select(abs(x) + abs(y) > 1, 0.5, x.like(2.0**30)).named("scale")
    x, y = (x * scale * scale).named("a"), (y * scale * scale).named("b")
    return arithmetic.sqrt(0.5 * (abs(x) + hypot(x, y))) / scale


def sqrt(z: Pair) -> Pair:
    larger = _root_larger(z.real, z.imag)
    height = abs(z.imag)
    smaller = select(larger.eq(0) | height.eq(math.inf), height, height / (larger + larger))
    left = z.real < 0
    return Pair(select(left, smaller, larger), copysign(select(left, larger, smaller), z.imag))


def rsqrt(z: Pair) -> Pair:
    return reciprocal(sqrt(z))


def _times(size: Term, factor: Term) -> Term:
    """A product that stays zero when `size` has overflowed."""
    return select(factor.eq(0) & logic.isinf(size), copysign(factor.like(1), size), size) * factor


def _polar(size: Term, angle: Term) -> Pair:
    return Pair(size * trigonometry.cos(angle), _times(size, trigonometry.sin(angle)))


def exp(z: Pair) -> Pair:
    return _polar(exponentials.exp(z.real), z.imag)


def exp2(z: Pair) -> Pair:
    return _polar(exponentials.exp2(z.real), z.imag * exponentials.LN2)


def expm1(z: Pair) -> Pair:
    half_sine = trigonometry.sin(0.5 * z.imag)
    growth = exponentials.expm1(z.real) * trigonometry.cos(z.imag)
    return Pair(growth - 2 * half_sine * half_sine, exp(z).imag)


def sigmoid(z: Pair) -> Pair:
    left = z.real < 0
    small = exp(where(left, z, neg(z)))
    return div(where(left, small, z.like(1)), small.plus(1))


@helper
def _log_size(x: Term, y: Term, x_less_one: Term) -> Term:
    """log|x + yi|. Near 1 it is taken from |z|^2 - 1, which keeps the small digits."""
    size = hypot(x, y).named("size")
    excess = (x_less_one * (x + 1) + y * y).named("excess")
    return select(abs(size - 1) < 0.5, 0.5 * logarithms.log1p(excess), logarithms.log(size))


def log(z: Pair) -> Pair:
    return Pair(_log_size(z.real, z.imag, z.real - 1), atan2(z.imag, z.real))


def log1p(z: Pair) -> Pair:
    return Pair(_log_size(z.real + 1, z.imag, z.real), atan2(z.imag, z.real + 1))


def log2(z: Pair) -> Pair:
    return log(z).scaled(exponentials.LOG2_E)


def log10(z: Pair) -> Pair:
    return log(z).scaled(math.log10(math.e))


def pow_(a: Pair, b: Pair) -> Pair:
    if b.imag.known == 0 and b.real.known in (2, 3):
        return mul(a, a) if b.real.known == 2 else mul(mul(a, a), a)
    power = where(eq(a, a.like(0)) & (b.real > 0), a.like(0), exp(mul(b, log(a))))
    return where(eq(b, b.like(0)), a.like(1), power)


def sinh(z: Pair) -> Pair:
    return Pair(
        exponentials.sinh(z.real) * trigonometry.cos(z.imag),
        _times(exponentials.cosh(z.real), trigonometry.sin(z.imag)),
    )


def cosh(z: Pair) -> Pair:
    return Pair(
        exponentials.cosh(z.real) * trigonometry.cos(z.imag),
        _times(exponentials.sinh(z.real), trigonometry.sin(z.imag)),
    )


def tanh(z: Pair) -> Pair:
    # Past the clamp the real part is 1, and the imaginary part decays as exp(-2|x|).
    sinh_x = exponentials.sinh(clamp(z.real, -20, 20))
    decay = exponentials.exp(at_most(40 - 2 * abs(z.real), 0))
    sin_y, cos_y = trigonometry.sin(z.imag), trigonometry.cos(z.imag)
    divisor = sinh_x * sinh_x + cos_y * cos_y
    cosh_x = arithmetic.sqrt(1 + sinh_x * sinh_x)
    return Pair(sinh_x * cosh_x / divisor, sin_y * cos_y / divisor * decay)


def sin(z: Pair) -> Pair:
    return sinh(z.swapped).swapped


def cos(z: Pair) -> Pair:
    return conj(cosh(z.swapped))


def tan(z: Pair) -> Pair:
    return tanh(z.swapped).swapped


# The inverses multiply the roots of 1 - z and 1 + z, which cannot cancel as 1 - z^2 does.


def asin(z: Pair) -> Pair:
    a, b = sqrt(neg(z).plus(1)), sqrt(z.plus(1))
    return Pair(atan2(z.real, mul(a, b).real), logarithms.asinh(mul(conj(a), b).imag))


def acos(z: Pair) -> Pair:
    a, b = sqrt(neg(z).plus(1)), sqrt(z.plus(1))
    return Pair(2 * atan2(a.real, b.real), logarithms.asinh(mul(conj(b), a).imag))


def acosh(z: Pair) -> Pair:
    a, b = sqrt(z.plus(-1)), sqrt(z.plus(1))
    return Pair(logarithms.asinh(mul(conj(a), b).real), 2 * atan2(a.imag, b.real))


def asinh(z: Pair) -> Pair:
    return asin(z.swapped).swapped


def atanh(z: Pair) -> Pair:
    x, y = abs(z.real), z.imag
    distance = hypot(1 - x, y)
    ratio = 4 * (x / distance) / distance
    # Next to the pole the ratio may overflow.
    near = 0.5 * (logarithms.log(hypot(1 + x, y)) - logarithms.log(distance))
    size = select(distance < 0.5, near, 0.25 * logarithms.log1p(ratio))
    return Pair(copysign(size, z.real), 0.5 * (atan2(y, 1 + x) + atan2(y, 1 - x)))


def atan(z: Pair) -> Pair:
    return atanh(z.swapped).swapped
