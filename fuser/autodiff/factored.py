"""A gradient is kept as a product until something needs its value.

That lets a factor move out of a sum along which it is constant, lets terms share their factors, and
finds the products that the program has computed already.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fuser.autodiff.draft import Draft, axes_like
from fuser.dtypes import DataType
from fuser.ir import nodes, views
from fuser.ir.domains import AxisKind, IterDomain
from fuser.ir.nodes import TensorView, Value
from fuser.ir.scalars import Constant, variables_of

_MOST_FACTORS, _MOST_FACTORED_TERMS = 6, 8
# Constants are gathered only while no dtype could overflow for it.
_MODEST = 2.0**40


class Factor(NamedTuple):
    """A scalar, or a tensor of rank 0 or of the product's rank."""

    value: Value
    divides: bool = False

    @property
    def width(self) -> frozenset[int]:
        return frozenset(d for d, axis in enumerate(axes_like(self.value)) if not axis.is_broadcast)


def of(b: Draft, value: Value) -> Factored:
    """Narrow floats are widened."""
    value = b.cast(value, value.dtype.widened)
    is_number = isinstance(value, Constant) and value.dtype.is_float
    if isinstance(value, Constant) and is_number and 1 / _MODEST < abs(value.value) < _MODEST:
        return Factored(b, value.dtype, value.value.real)
    return Factored(b, value.dtype, 1.0, (Factor(value),))


@dataclass(frozen=True, eq=False)
class Factored:
    """The rules of `ops/derivatives.py` compute with these."""

    b: Draft
    dtype: DataType
    coefficient: float = 1.0
    factors: tuple[Factor, ...] = ()

    def _lifted(self, other: Factored | float) -> Factored:
        if isinstance(other, Factored):
            return other
        return of(self.b, self.b.constant(other, self.dtype))

    def __mul__(self, other: Factored | float) -> Factored:
        left, right = self, self._lifted(other)
        is_modest = 1 / _MODEST < abs(left.coefficient * right.coefficient) < _MODEST
        if not is_modest or len(left.factors) + len(right.factors) > _MOST_FACTORS:
            left, right = (Factored(x.b, x.dtype, 1.0, (Factor(x.value),)) for x in (left, right))
        coefficient = left.coefficient * right.coefficient
        return replace(self, coefficient=coefficient, factors=left.factors + right.factors)

    def __truediv__(self, other: Factored | float) -> Factored:
        divisor = self._lifted(other)
        factors = tuple(Factor(value, not divides) for value, divides in divisor.factors)
        return self * replace(divisor, coefficient=1 / divisor.coefficient, factors=factors)

    def __rtruediv__(self, other: float) -> Factored:
        return self._lifted(other) / self

    def __neg__(self) -> Factored:
        return replace(self, coefficient=-self.coefficient)

    def __add__(self, other: Factored | float) -> Factored:
        return self.op("add", other)

    def __sub__(self, other: Factored | float) -> Factored:
        return self.op("sub", other)

    def __rsub__(self, other: float) -> Factored:
        return self._lifted(other) - self

    __radd__, __rmul__ = __add__, __mul__

    def op(self, name: str, *others: Factored | float) -> Factored:
        if name == "set":
            return of(self.b, self.value)
        operands = (each.value if isinstance(each, Factored) else each for each in others)
        return of(self.b, self.b.pointwise(name, self.value, *operands))

    def only(self, condition: Factored) -> Factored:
        chosen = self.b.pointwise("where", condition.value, self.value, 0)
        self.b.masked.add(chosen)
        return of(self.b, chosen)

    @property
    def known(self) -> float | None:
        if not self.factors:
            return self.coefficient
        return self.value.value.real if isinstance(self.value, Constant) else None

    @property
    def width(self) -> frozenset[int]:
        return frozenset().union(*(factor.width for factor in self.factors))

    @property
    def value(self) -> Value:
        b, factors = self.b, _reusing(self.b, list(self.factors))
        guards = [f for f in factors if not f.divides and f.value in b.masked]
        if not guards:
            guards = [f for f in factors if f.value in b.sums and f.width == self.width]
        if guards and not guards[0].divides and len(factors) > 1:
            narrow = tuple(f for f in factors if f.width <= guards[0].width)
            if wide := tuple(f for f in factors if f not in narrow):
                guard, rest = (
                    replace(self, factors=narrow).value,
                    Factored(b, self.dtype, 1.0, wide),
                )
            else:
                factors.remove(guards[0])
                guard, rest = guards[0].value, replace(self, factors=tuple(factors))
            value = b.pointwise("masked_mul", guard, rest.value)
        else:
            value = self._multiplied(factors)
        if guards and guards[0].value in b.masked:
            b.masked.add(value)
        return value

    def _multiplied(self, factors: list[Factor]) -> Value:
        """Factors that are constant along some axis meet each other first."""
        b = self.b
        wide = [factor for factor in factors if factor.width == self.width]
        narrow = sorted((f for f in factors if f not in wide), key=lambda f: len(f.width))
        if abs(self.coefficient) != 1 or not factors:
            narrow.insert(0, Factor(b.constant(self.coefficient, self.dtype)))
        elif self.coefficient < 0:
            return b.pointwise("neg", (-self)._multiplied(factors))

        def chained(chain: list[Factor]) -> Value:
            first = next((factor for factor in chain if not factor.divides), chain[0])
            chain.remove(first)
            value = b.pointwise("reciprocal", first.value) if first.divides else first.value
            for other, divides in chain:
                value = b.pointwise("truediv" if divides else "mul", value, other)
            return value

        return chained([*wide, Factor(chained(narrow))] if narrow else wide)

    def map(self, change: Callable[[TensorView], TensorView]) -> Factored:
        """Change the axes of each factor that has any."""
        factors = (
            Factor(change(value), divides) if axes_like(value) else Factor(value, divides)  # type: ignore[arg-type]
            for value, divides in self.factors
        )
        return replace(self, factors=tuple(factors))

    def with_axes(self, dims: Sequence[int]) -> Factored:
        return self.map(lambda x: views.unsqueeze(self.b, x, dims))

    def without_axes(self, dims: Collection[int]) -> Factored:
        def squeezed(x: TensorView) -> TensorView:
            new = {dim for dim, axis in enumerate(x.logical) if axis not in x.root}
            if x.op == nodes.View("broadcast") and new == set(dims):
                return x.producers[0]
            return views.squeeze(self.b, x, dims)

        return self.map(squeezed)

    def summed_to(self, axes: Sequence[IterDomain], operand: Value) -> Factored:
        """The gradient of an operand that was stretched to these axes."""
        own = axes_like(operand)
        summed = [
            dim
            for dim, axis in enumerate(axes)
            if not axis.is_broadcast and (not own or own[dim].is_broadcast)
        ]
        doubtful = {
            dim: axis
            for dim, axis in enumerate(own)
            if axis.kind is AxisKind.SYMBOLIC and axis.extent is not axes[dim].extent
            if not variables_of(axis.extent) and not axes[dim].is_broadcast
        }
        total = self._summed(axes, summed, doubtful) if summed or doubtful else self
        return total if own else total.without_axes(range(len(axes)))

    def _summed(
        self, axes: Sequence[IterDomain], summed: list[int], doubtful: dict[int, IterDomain]
    ) -> Factored:
        b = self.b

        def is_constant(factor: Factor) -> bool:
            own = axes_like(factor.value)
            return all(
                dim in doubtful and own[dim].extent is doubtful[dim].extent
                for dim in factor.width & {*summed, *doubtful}
            )

        def opened(factor: Factor) -> Sequence[Factor]:
            x = factor.value
            if isinstance(x, TensorView) and x.op == nodes.Pointwise("mul") and summed:
                parts = [Factor(operand, factor.divides) for operand in x.operands]
                if x not in b.masked and sum(map(is_constant, parts)) == 1:
                    return [each for part in parts for each in opened(part)]
            return [factor]

        factors = [each for factor in self.factors for each in opened(factor)]
        inside = Factored(b, self.dtype, 1.0, tuple(f for f in factors if not is_constant(f)))
        total = b.stretch(inside.value, len(axes), {d: axes[d] for d in (*summed, *doubtful)})
        if summed:
            b.sums.add(total := b.reduce("sum", total, summed))
            b.sums.add(total := views.unsqueeze(b, total, summed))
        if doubtful:
            root = b.like(total.logical)
            logical = b.like(doubtful.get(dim, axis) for dim, axis in enumerate(root))
            total = b.tensor(nodes.Collapse(), total.dtype, [total], root, (), logical)
        return replace(self, factors=(Factor(total), *filter(is_constant, factors)))


def _reusing(b: Draft, factors: list[Factor]) -> list[Factor]:
    """With a quotient that the program has in the place of its two parts."""
    for above in (f for f in factors if not f.divides and f.value not in b.masked):
        for below in (f for f in factors if f.divides):
            parts = above.value, below.value
            if quotient := b.offered("truediv", *parts) or b.offered("div", *parts):
                factors[factors.index(above)] = Factor(quotient)
                factors.remove(below)
                return _reusing(b, factors)
    return factors


def total(terms: Sequence[Factored]) -> Factored:
    """Their sum, with each factor that several have taken out of those."""
    first, *others = terms
    if not others:
        return first
    counts = Counter(factor for term in terms for factor in dict.fromkeys(term.factors))
    shared = max(counts, key=lambda factor: (counts[factor], len(factor.width)), default=None)
    if shared is None or counts[shared] < 2 or len(terms) > _MOST_FACTORED_TERMS:
        return _added(terms)

    def without(term: Factored) -> Factored:
        place = term.factors.index(shared)
        return replace(term, factors=term.factors[:place] + term.factors[place + 1 :])

    common = Factored(first.b, first.dtype, 1.0, (shared,))
    joined = common * total([without(term) for term in terms if shared in term.factors])
    return total([joined, *(term for term in terms if shared not in term.factors)])


def _addends(term: Factored, width: frozenset[int]) -> Sequence[Factored]:
    """A sum with one narrow part is taken apart, so that it can join the other narrow ones."""
    match term.factors:
        case [Factor(TensorView(op=nodes.Pointwise("add")) as x, False)]:
            parts = [replace(term, factors=(Factor(operand),)) for operand in x.operands]
            keeps_masks = x not in term.b.masked or term.b.masked.issuperset(x.operands)
            if keeps_masks and sum(part.width == width for part in parts) == 1:
                return parts
    return [term]


def _added(terms: Sequence[Factored]) -> Factored:
    b, dtype = terms[0].b, terms[0].dtype
    if not any(term.factors for term in terms):
        return of(b, b.constant(sum(term.coefficient for term in terms), dtype))
    width = frozenset().union(*(term.width for term in terms))
    if any(term.width != width for term in terms):
        terms = [each for term in terms for each in _addends(term, width)]
    terms = sorted(terms, key=lambda term: len(term.width))
    scale = terms[0].coefficient
    if any(abs(term.coefficient) != abs(scale) for term in terms):
        scale = 1.0 if scale > 0 else -1.0
    signs = [term.coefficient * scale > 0 for term in terms]
    values = [replace(term, coefficient=abs(term.coefficient / scale)).value for term in terms]
    value = functools.reduce(
        lambda so_far, each: b.pointwise("add" if each[0] else "sub", so_far, each[1]),
        zip(signs[1:], values[1:], strict=True),
        values[0],
    )
    if b.masked.issuperset(values):
        b.masked.add(value)
    return Factored(b, dtype, scale, (Factor(value),))
