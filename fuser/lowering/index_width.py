"""Whether a kernel's indices fit in 32 bits, which a GPU computes with much faster than with 64.

Every Index is a scalar of the call, a sum of terms over loop variables, or one of those plus
another or a loop's step. Terms may cancel, so the guard bounds their magnitudes and not the sum.
It does so in doubles, which cannot wrap.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fuser.analysis.algebra import Atom, Fixed, Index, Quotient, Sealed, Var
from fuser.dtypes import DataType
from fuser.ir.nodes import Guard
from fuser.ir.scalars import (
    TRUE,
    Constant,
    Number,
    Scalar,
    ScalarOp,
    Size,
    apply,
    fold,
    variables_of,
)
from fuser.lowering.frame import Frame

LIMIT = 2**30


def _number(value: float) -> Scalar:
    return Constant(DataType.Double, float(value))


_ONE = _number(1)


def choose_index_bits(
    frames: Sequence[Frame], evaluate: Callable[[Scalar], Number] | None
) -> tuple[int, Guard]:
    """The width for this call, and the guard that admits the calls that it is right for.

    Without `evaluate`, that is every call.
    """
    if evaluate is None:
        return 64, Guard(TRUE, "")
    bounds: list[Scalar] = []
    for frame in frames:
        bounds += [*map(_magnitude, frame.indices), *map(_Bounds(frame).of, frame.sums)]
    tests = (
        apply("lt", bound, _number(LIMIT))
        for bound in dict.fromkeys(bounds)
        if not (isinstance(bound, Constant) and abs(bound.value) < LIMIT)
    )
    fits = fold("logical_and", tests, TRUE)
    if variables_of(fits):
        return 64, Guard(TRUE, "")
    if evaluate(fits):
        return 32, Guard(fits, "a kernel's indices fit in 32 bits")
    return 64, Guard(apply("logical_not", fits), "a kernel's indices need 64 bits")


def _magnitude(scalar: Scalar) -> Scalar:
    if isinstance(scalar, Constant):
        return _number(abs(scalar.value))
    value = ScalarOp(DataType.Double, "cast", (scalar,))
    return value if isinstance(scalar, Size) else apply("abs", value)


class _Bounds:
    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        self._atoms: dict[Atom, Scalar] = {}

    def of(self, index: Index) -> Scalar:
        for atom in index.nested_atoms():
            if atom not in self._atoms:
                self._atoms[atom] = self._atom(atom)
        return self._sum(index)

    def _sum(self, index: Index) -> Scalar:
        terms = []
        for monomial, factor in index.terms.items():
            factors = [_number(abs(factor)), *(self._atoms[atom] for atom in monomial)]
            terms.append(fold("mul", (each for each in factors if each is not _ONE), _ONE))
        return fold("add", terms, _number(0))

    def _atom(self, atom: Atom) -> Scalar:
        if isinstance(atom, Fixed):
            return _magnitude(atom.scalar)
        if isinstance(atom, Var):
            return self.of(atom.extent)
        if isinstance(atom, Sealed):
            return self._sum(atom.index)
        if not isinstance(atom, Quotient):
            return _magnitude(self._frame.limits[atom])
        numerator, denominator = atom.parts
        if len(denominator.terms) > 1 or not all(isinstance(a, Fixed) for a in denominator.atoms):
            return self._sum(numerator)
        # The bound of one term of scalars is its exact magnitude.
        divisor = apply("maximum", self._sum(denominator), _ONE)
        return apply("add", apply("truediv", self._sum(numerator), divisor), _ONE)
