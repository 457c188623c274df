"""The least and the greatest value of an index over the turns of the loops around it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence

from fuser.analysis.algebra import MAX_TERMS, Algebra, Atom, Fixed, Index
from fuser.analysis.prover import DIVISIONS, is_op
from fuser.dtypes import DataType
from fuser.graphs import postorder
from fuser.ir import flow
from fuser.ir.nodes import TensorView
from fuser.ir.scalars import (
    ONE,
    ZERO,
    Opaque,
    Scalar,
    ScalarOp,
    Size,
    Variable,
    apply,
    fold,
    integer,
    operands_of,
    variables_of,
)
from fuser.ir.sizes import all_of, known

# Each minimum, maximum or product may double the work.
_MOST_STEPS = 200
# A sum of `MAX_TERMS` terms that are all below this cannot wrap.
_LARGEST_TERM = 2**58
_SUMS = ("add", "sub", "mul", "neg")


class Ranges:
    """Limits are exact in integers that never wrap. `unwrapped` gives the condition for that.

    A limit holds in the turns that there are, and means nothing for a loop that has none.
    """

    def __init__(self, program: flow.Flow, rule: Callable[[Scalar], Scalar] = lambda s: s) -> None:
        self._rule, self._algebra = rule, Algebra()
        self._polynomials: dict[Scalar, Index] = {}
        self._loops: dict[Scalar, flow.Loop] = {}
        # The variables that are extents, and those that are always one of some other scalars.
        self._extents: dict[Scalar, flow.Carry] = {}
        self._choices: dict[Scalar, tuple[Scalar, ...]] = {}
        self._largest: dict[Scalar, int] = {}
        self._steps = 0
        for s in flow.statements(program):
            if isinstance(s, flow.Loop):
                self._note_loop(s)
            for final, *arms in s.choices if isinstance(s, flow.Branch) else ():
                if isinstance(final, Scalar):
                    self._choices[final] = tuple(arm for arm in arms if isinstance(arm, Scalar))

    def _note_loop(self, loop: flow.Loop) -> None:
        if loop.counter:
            self._loops[loop.counter] = loop
        tensors = (carry.inner for carry in loop.carries if isinstance(carry.inner, TensorView))
        extents = {extent for tensor in tensors for extent in tensor.shape}
        for carry in loop.carries:
            if isinstance(carry.inner, Scalar) and carry.inner in extents:
                assert isinstance(carry.final, Scalar)
                self._extents[carry.inner], self._choices[carry.final] = carry, (carry.inner,)

    def polynomial(self, scalar: Scalar) -> Index:
        done = self._polynomials

        def terms(node: Scalar) -> list[Scalar]:
            opens = is_op(node, *_SUMS) and node.dtype is DataType.Int
            return [operand for operand in operands_of(node) if opens and operand not in done]

        for node in postorder([scalar], terms) if scalar not in done else ():
            index = None
            if isinstance(node, Opaque):
                index = self.polynomial(node.value)
            elif isinstance(node, ScalarOp) and node.op in _SUMS and node.dtype is DataType.Int:
                a, b = done[node.operands[0]], done[node.operands[-1]]
                index = {"add": a.__add__, "sub": a.__sub__, "mul": a.__mul__}.get(
                    node.op, Index.__neg__
                )(b)
            is_long = index is not None and sum(1 for _ in index.atoms) > MAX_TERMS
            done[node] = Index.of(Fixed(node)) if is_long else index or self._algebra.scalar(node)
        return done[scalar]

    def lowest(self, index: Index, since: int = 0) -> Index | None:
        """Over all values of the variables from the one of this name on. None if unknown."""
        self._steps = 0
        return self._lowest(index, since)

    def highest(self, index: Index, since: int = 0) -> Index | None:
        lowest = self.lowest(-index, since)
        return lowest and -lowest

    def most(self, scalar: Scalar) -> Scalar | None:
        """A bound on a size that the call's arguments settle."""
        if not variables_of(scalar):
            return scalar
        highest = self.highest(self.polynomial(scalar))
        return apply("maximum", as_scalar(highest), ZERO) if highest else None

    def unwrapped(self) -> Scalar:
        """Holds if nothing wrapped on the way to the limits since this was last asked."""
        largest, self._largest = self._largest, {}
        return all_of(
            *(apply("lt", scalar, most) for scalar, most in largest.items()),
            *(apply("lt", -most, s) for s, most in largest.items() if not isinstance(s, Size)),
        )

    def _lowest(self, index: Index, since: int) -> Index | None:
        self._steps += 1
        atoms = {atom: max(variables_of(_scalar(atom)), default=-1) for atom in index.atoms}
        if self._steps > _MOST_STEPS or not self._note_magnitudes(index):
            return None
        if max(atoms.values(), default=-1) < since:
            return index
        # Inner variables go first, since their limits may hold outer ones.
        atom = max(atoms, key=lambda a: (atoms[a], isinstance(_scalar(a), ScalarOp), a.serial))
        slope, rest = index.divided((atom,))
        if atom in slope.atoms:
            return None
        sign = 1 if slope.is_nonnegative() else -1 if (-slope).is_nonnegative() else 0

        def at(values: Sequence[Index | None], are_enough: bool = False) -> Index | None:
            """The least over these values of the atom. If they `are_enough`, each alone will do."""
            modest = [value if value and self._note_magnitudes(value) else None for value in values]
            found = [value and self._lowest(rest + slope * value, since) for value in modest]
            if are_enough:
                return self._extreme("maximum", filter(None, found)) if any(found) else None
            return self._extreme("minimum", filter(None, found)) if all(found) else None

        scalar = _scalar(atom)
        if is_op(scalar, "minimum", "maximum", "where") or scalar in self._choices:
            options = self._choices.get(scalar) or operands_of(scalar)[-2:]
            either = sign != 0 and is_op(scalar, "maximum" if sign > 0 else "minimum")
            return at([self.polynomial(self._rule(option)) for option in options], either)
        return at(
            [self._end(scalar, upper, since) for upper in (False, True) if sign != 2 * upper - 1]
        )

    def _end(self, scalar: Scalar, upper: bool, since: int) -> Index | None:
        if loop := self._loops.get(scalar):
            end = self.polynomial(self._rule(loop.stop if upper else loop.start))
            return end - upper if self._note_magnitudes(end) else None
        if scalar in self._extents:
            return self._first_if_shrinking(scalar) if upper else Index.of(0)
        if not is_op(scalar, *DIVISIONS, "remainder") or scalar.dtype is not DataType.Int:
            return None
        assert isinstance(scalar, ScalarOp)
        dividend, divisor = scalar.operands
        if scalar.op == "remainder":
            side = (
                ("maximum", apply("sub", divisor, 1))
                if upper
                else ("minimum", apply("add", divisor, 1))
            )
            return self.polynomial(apply(*side, ZERO))
        sign = -1 if upper else 1
        least = self._lowest(self.polynomial(dividend) * sign, since)
        if least is None or (known(divisor) or 0) <= 0:
            return None
        return self.polynomial(apply(scalar.op, as_scalar(least * sign), divisor))

    def _first_if_shrinking(self, extent: Scalar) -> Index | None:
        _, initial, following, _ = self._extents[extent]
        assert isinstance(extent, Variable) and isinstance(initial, Scalar)
        assert isinstance(following, Scalar)
        loss = self._lowest(self.polynomial(extent) - self.polynomial(following), extent.name)
        return self.polynomial(initial) if loss and loss.is_nonnegative() else None

    def _extreme(self, op: str, indices: Iterable[Index]) -> Index:
        def pick(a: Index, b: Index) -> Index:
            for low, high in ((a, b), (b, a)):
                if (high - low).is_nonnegative():
                    return low if op == "minimum" else high
            return self.polynomial(apply(op, as_scalar(a), as_scalar(b)))

        return functools.reduce(pick, indices)

    def _note_magnitudes(self, index: Index) -> bool:
        for monomial, factor in index.terms.items():
            if abs(factor) >= _LARGEST_TERM:
                return False
            for scalar in map(_scalar, monomial):
                # No loop over an axis as long as this would end.
                is_modest = isinstance(scalar, Size) and len(monomial) == 1 and abs(factor) <= 1024
                if not variables_of(scalar) and not is_modest:
                    most = 2 ** (((_LARGEST_TERM // abs(factor)).bit_length() - 1) // len(monomial))
                    self._largest[scalar] = min(most, self._largest.get(scalar, most))
        return True


def _scalar(atom: Atom) -> Scalar:
    assert isinstance(atom, Fixed)
    return atom.scalar


def as_scalar(index: Index) -> Scalar:
    total = None
    for monomial, factor in sorted(index.terms.items(), key=lambda term: term[1] < 0):
        size = abs(factor) if total else factor
        factors = [*map(_scalar, monomial), *([] if size == 1 else [integer(size)])]
        term = fold("mul", factors, ONE)
        total = apply("add" if factor > 0 else "sub", total, term) if total else term
    return total or ZERO
