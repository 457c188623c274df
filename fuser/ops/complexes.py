"""Complex arithmetic and functions, from real ones. Branch cuts follow the sign of zero.

An infinite or NaN part gives what Annex G of C99 says.
"""

from __future__ import annotations

import math
from collections.abc import Callable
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


segment_set = stop_gradient = set_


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
    # One infinite part points along its axis. Two give NaN.
    along_real, along_imag = logic.isinf(z.real), logic.isinf(z.imag)
    z = where(along_real & ~along_imag, Pair(copysign(z.real.like(1), z.real), z.like(0).imag), z)
    z = where(along_imag & ~along_real, Pair(z.like(0).real, copysign(z.imag.like(1), z.imag)), z)
    z = where(_is_far(z), z.scaled(0.5), z)
    size = abs_(z)
    return where(size.eq(0), z.like(0), Pair(z.real / size, z.imag / size))


def _is_far(z: Pair) -> Term:
    """Whether 1 is lost beside the square of its modulus."""
    return (abs(z.real) > 2.0**30) | (abs(z.imag) > 2.0**30)


@helper
def _root_larger(x: Term, y: Term) -> Term:
    """The size of the larger part of sqrt(x + yi)."""
    # Scaled, so that the sum does not overflow and a subnormal keeps its digits.
    scale = select(abs(x) + abs(y) <= 1, 2.0**30, x.like(0.5)).named("scale")
    x, y = (x * scale * scale).named("a"), (y * scale * scale).named("b")
    return arithmetic.sqrt(0.5 * (abs(x) + hypot(x, y))) / scale


def sqrt(z: Pair) -> Pair:
    height = abs(z.imag)
    larger = select(height.eq(math.inf), height, _root_larger(z.real, z.imag))
    smaller = select(larger.eq(0) | height.eq(math.inf), height, height / (larger + larger))
    left = z.real < 0
    return Pair(select(left, smaller, larger), copysign(select(left, larger, smaller), z.imag))


def rsqrt(z: Pair) -> Pair:
    return reciprocal(sqrt(z))


def _unless_aimless(part: Term, z: Pair, limit: Term | float) -> Term:
    """`part`, or `limit` if the real part of `z` is infinite and the other gives no angle."""
    return select(logic.isinf(z.real) & ~logic.isfinite(z.imag), limit, part)


def _halved(x: Term) -> tuple[Term, Term]:
    """Whether exp(x) might overflow before a sine shrinks it, and then x / 2 in place of x."""
    large = abs(x) > 64
    return large, select(large, 0.5 * x, x)


def _exponential(power: Callable[[Term], Term], z: Pair) -> Pair:
    large, x = _halved(z.real)
    size = power(x)
    rest = select(large, size, 1)
    real, imag = (size * f(z.imag) * rest for f in (trigonometry.cos, trigonometry.sin))
    imag = select(z.imag.eq(0), z.imag, imag)
    no_angle = select(z.real < 0, copysign(size, z.imag), math.nan)
    return Pair(_unless_aimless(real, z, size), _unless_aimless(imag, z, no_angle))


def exp(z: Pair) -> Pair:
    return _exponential(exponentials.exp, z)


def exp2(z: Pair) -> Pair:
    return _exponential(exponentials.exp2, Pair(z.real, z.imag * exponentials.LN2))


def expm1(z: Pair) -> Pair:
    half_sine, whole = trigonometry.sin(0.5 * z.imag), exp(z)
    growth = exponentials.expm1(z.real) * trigonometry.cos(z.imag)
    near = growth - 2 * half_sine * half_sine
    return Pair(select(abs(z.real) > 64, whole.real - 1, near), whole.imag)


def sigmoid(z: Pair) -> Pair:
    left = z.real < 0
    small = exp(where(left, z, neg(z)))
    return div(where(left, small, z.like(1)), add(z.like(1), small))


@helper
def _log_size(x: Term, y: Term, x_less_one: Term) -> Term:
    """log|x + yi|. Near 1 it is taken from |z|^2 - 1, which keeps the small digits."""
    # Scaled, so that the modulus does not overflow and a subnormal one keeps its digits.
    both = (abs(x) + abs(y)).named("both")
    huge, tiny = both > 2.0**100, both < 2.0**-100
    scale = select(huge, 2.0**-60, select(tiny, 2.0**60, x.like(1))).named("scale")
    size = hypot(x * scale, y * scale).named("size")
    shift = select(huge, 60, select(tiny, -60, x.like(0))) * exponentials.LN2
    excess = (x_less_one * (x + 1) + y * y).named("excess")
    return select(abs(size - 1) < 0.5, 0.5 * logarithms.log1p(excess), logarithms.log(size) + shift)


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


def _hyperbolic(z: Pair, odd: bool) -> Pair:
    """sinh(z) if `odd`, and otherwise cosh(z)."""
    large, x = _halved(z.real)
    sinh_x, cosh_x = exponentials.sinh(x), exponentials.cosh(x)
    rest = select(large, 2 * cosh_x, 1)
    first, second = (sinh_x, cosh_x) if odd else (cosh_x, sinh_x)
    real = _times(first, trigonometry.cos(z.imag)) * select(first.eq(0), 1, rest)
    imag = _times(second, trigonometry.sin(z.imag)) * select(z.imag.eq(0), 1, rest)
    return Pair(_unless_aimless(real, z, math.inf), imag)


def _times(a: Term, b: Term) -> Term:
    """A product in which 0 wins over infinity and NaN."""
    zero = copysign(a.like(0), a) * copysign(b.like(1), b)
    return select(a.eq(0) | b.eq(0), zero, a * b)


def sinh(z: Pair) -> Pair:
    return _hyperbolic(z, odd=True)


def cosh(z: Pair) -> Pair:
    return _hyperbolic(z, odd=False)


def tanh(z: Pair) -> Pair:
    # Past the clamp the real part is 1, and the imaginary part decays as exp(-2|x|).
    sinh_x = exponentials.sinh(clamp(z.real, -20, 20))
    decay = exponentials.exp(at_most(40 - 2 * abs(z.real), 0))
    sin_y, cos_y = trigonometry.sin(z.imag), trigonometry.cos(z.imag)
    divisor = sinh_x * sinh_x + cos_y * cos_y
    cosh_x = arithmetic.sqrt(1 + sinh_x * sinh_x)
    real = select(z.real.eq(0), z.real, sinh_x * cosh_x / divisor)
    imag = select(z.imag.eq(0), z.imag, sin_y * cos_y / divisor * decay)
    one, zero = copysign(real.like(1), z.real), copysign(imag.like(0), z.imag)
    return Pair(_unless_aimless(real, z, one), _unless_aimless(imag, z, zero))


def sin(z: Pair) -> Pair:
    return sinh(z.swapped).swapped


def cos(z: Pair) -> Pair:
    return conj(cosh(z.swapped))


def tan(z: Pair) -> Pair:
    return tanh(z.swapped).swapped


# The inverses multiply the roots of 1 - z and 1 + z, which cannot cancel as 1 - z^2 does. Far out,
# where that product may overflow, they follow from log(2z).


def _far_height(z: Pair) -> Term:
    return log(z).real + exponentials.LN2


def asin(z: Pair) -> Pair:
    a, b, far = sqrt(neg(z).plus(1)), sqrt(z.plus(1)), _is_far(z)
    real = atan2(z.real, select(far, abs(z.imag), mul(a, b).real))
    imag = select(far, copysign(_far_height(z), z.imag), logarithms.asinh(mul(conj(a), b).imag))
    return Pair(select(z.real.eq(0), z.real, real), imag)


def acos(z: Pair) -> Pair:
    a, b, far = sqrt(neg(z).plus(1)), sqrt(z.plus(1)), _is_far(z)
    real = select(far, atan2(abs(z.imag), z.real), 2 * atan2(a.real, b.real))
    imag = select(far, copysign(_far_height(z), -z.imag), logarithms.asinh(mul(conj(b), a).imag))
    return Pair(select(z.real.eq(0), math.pi / 2, real), imag)


def acosh(z: Pair) -> Pair:
    turned = acos(z)
    return Pair(abs(turned.imag), copysign(turned.real, z.imag))


def asinh(z: Pair) -> Pair:
    return asin(z.swapped).swapped


def atanh(z: Pair) -> Pair:
    x, y = abs(z.real), z.imag
    distance = hypot(1 - x, y)
    ratio = 4 * (x / distance) / distance
    # Next to the pole the ratio may overflow.
    near = 0.5 * (logarithms.log(hypot(1 + x, y)) - logarithms.log(distance))
    size = select(distance < 0.5, near, 0.25 * logarithms.log1p(ratio))
    size = select(x.eq(0) | isinf(z), 0, size)
    angle = 0.5 * (atan2(y, 1 + x) + atan2(y, 1 - x))
    angle = select(logic.isinf(y), copysign(y.like(math.pi / 2), y), angle)
    return Pair(copysign(size, z.real), angle)


def atan(z: Pair) -> Pair:
    return atanh(z.swapped).swapped
