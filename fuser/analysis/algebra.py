"""Loop indices, as polynomials over loop variables, sizes and floor quotients.

There is no modulo: `x % n` is `x - n * (x // n)`. So `(x // n) * n + x % n` becomes `x` by plain
cancellation, and a reshape of contiguous memory leaves no division behind.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from fuser.graphs import postorder
from fuser.ir.scalars import Constant, Scalar, ScalarOp, Size

# Past this many terms an index is sealed, or chains of reshapes would grow it without end.
MAX_TERMS = 12

_serials = itertools.count()


@dataclass(eq=False)
class Atom:
    """A factor of a term. Atoms sort by age, which is the same in every process."""

    serial: int = field(init=False, default_factory=lambda: next(_serials))
    variables: frozenset[Var] = field(init=False, default=frozenset())
    nonnegative: bool = field(init=False, default=False)
    # An exclusive upper bound that is free of loop variables, if one is known.
    bound: Index | None = field(init=False, default=None)

    @property
    def parts(self) -> tuple[Index, ...]:
        return ()


@dataclass(eq=False)
class Var(Atom):
    """A loop variable in [0, extent)."""

    extent: Index

    def __post_init__(self) -> None:
        self.variables, self.nonnegative, self.bound = frozenset([self]), True, self.extent


@dataclass(eq=False)
class Fixed(Atom):
    """A scalar that is fixed for the whole call."""

    scalar: Scalar


@dataclass(eq=False)
class Datum(Atom):
    """An index that is read from a tensor."""

    value: Hashable


@dataclass(eq=False)
class Quotient(Atom):
    numerator: Index
    denominator: Index

    @property
    def parts(self) -> tuple[Index, ...]:
        return (self.numerator, self.denominator)


@dataclass(eq=False)
class Sealed(Atom):
    """A long index, which arithmetic no longer looks into."""

    index: Index

    @property
    def parts(self) -> tuple[Index, ...]:
        return (self.index,)


Monomial = tuple[Atom, ...]
_ONE_TERM: dict[Monomial, int] = {(): 1}
_age = operator.attrgetter("serial")


class Index:
    """An immutable polynomial with integer coefficients."""

    __slots__ = ("_hash", "_variables", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        if 0 in terms.values():
            terms = {monomial: factor for monomial, factor in terms.items() if factor}
        self.terms = terms
        self._hash: int | None = None
        self._variables: frozenset[Var] | None = None

    @staticmethod
    def of(value: Index | Atom | int) -> Index:
        if isinstance(value, Index):
            return value
        return Index({(): value} if isinstance(value, int) else {(value,): 1})

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.terms.items()))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.terms == other.terms

    def __add__(self, other: Index | int) -> Index:
        other = Index.of(other)
        if not self.terms or not other.terms:
            return self if self.terms else other
        terms = dict(self.terms)
        for monomial, factor in other.terms.items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return Index(terms)

    def __neg__(self) -> Index:
        return Index({monomial: -factor for monomial, factor in self.terms.items()})

    def __sub__(self, other: Index | int) -> Index:
        return self + -other

    def __mul__(self, other: Index | int) -> Index:
        other = Index.of(other)
        if other.terms == _ONE_TERM:
            return self
        terms: dict[Monomial, int] = {}
        for theirs, b in other.terms.items():
            for ours, a in self.terms.items():
                monomial = ours + theirs
                if ours and theirs:
                    monomial = tuple(sorted(monomial, key=_age))
                terms[monomial] = terms.get(monomial, 0) + a * b
        return Index(terms)

    @property
    def constant(self) -> int | None:
        return self.terms.get((), 0) if not any(self.terms) else None

    @property
    def atom(self) -> Atom | None:
        """The atom that this is, if it is nothing more."""
        if len(self.terms) == 1:
            ((monomial, factor),) = self.terms.items()
            if factor == 1 and len(monomial) == 1:
                return monomial[0]
        return None

    @property
    def atoms(self) -> Iterator[Atom]:
        return itertools.chain.from_iterable(self.terms)

    @property
    def variables(self) -> frozenset[Var]:
        if self._variables is None:
            self._variables = frozenset().union(*[atom.variables for atom in self.atoms])
        return self._variables

    def nested_atoms(self) -> list[Atom]:
        """Every atom at any depth, inner ones first."""
        if not any(atom.parts for atom in self.atoms):
            return list(dict.fromkeys(self.atoms))
        return postorder(self.atoms, lambda atom: [a for part in atom.parts for a in part.atoms])

    def divided(self, monomial: Monomial, factor: int = 1) -> tuple[Index, Index]:
        """(q, r) such that this is `factor * monomial * q + r`, and that divides no term of r."""
        quotient, rest = {}, {}
        for ours, coefficient in self.terms.items():
            remaining = list(ours)
            for atom in monomial:
                if atom in remaining:
                    remaining.remove(atom)
            if coefficient % factor == 0 and len(remaining) == len(ours) - len(monomial):
                quotient[tuple(remaining)] = coefficient // factor
            else:
                rest[ours] = coefficient
        return Index(quotient), Index(rest)

    def linear_in(self, variable: Var) -> tuple[Index, Index] | None:
        """(slope, rest), neither of which depends on `variable`, if there are such."""
        slope, rest = self.divided((variable,))
        return None if variable in slope.variables | rest.variables else (slope, rest)

    def replacing(self, replace: Callable[[Atom], Index]) -> Index:
        total = ZERO
        for monomial, factor in self.terms.items():
            term = Index.of(factor)
            for atom in monomial:
                term *= replace(atom)
            total += term
        return total

    def highest(self) -> Index | None:
        """An upper bound that is free of loop variables."""
        if not self.variables:
            return self
        total = ZERO
        for monomial, factor in self.terms.items():
            term = Index({monomial: factor})
            if any(atom.variables for atom in monomial):
                if not all(atom.nonnegative for atom in monomial):
                    return None
                if factor < 0:
                    continue
                if any(atom.variables and atom.bound is None for atom in monomial):
                    return None
                term = term.replacing(lambda a: Index.of(a) if a.bound is None else a.bound - 1)
            total += term
        return total

    def is_nonnegative(self) -> bool:
        """Whether this is provably at least 0 wherever its variables are in range."""
        negated = (-self).highest()
        if negated is None:
            return False
        return all(f < 0 for f in negated.terms.values()) and all(
            atom.nonnegative for atom in negated.atoms
        )

    def is_within(self, extent: Index) -> bool:
        return self.is_nonnegative() and (extent - 1 - self).is_nonnegative()


ZERO = Index({})
ONE = Index.of(1)


class Algebra:
    """Makes atoms, each once. Indices of different algebras do not mix."""

    def __init__(self) -> None:
        self._scalars: dict[Scalar, Index] = {}
        self._atoms: dict[Hashable, Atom] = {}

    def scalar(self, scalar: Scalar) -> Index:
        """Products open up, so that strides are single terms. Anything else is a leaf."""
        if scalar not in self._scalars:
            for node in postorder([scalar], self._unseen_factors):
                if isinstance(node, Constant):
                    assert isinstance(node.value, int)
                    index = Index.of(int(node.value))
                elif isinstance(node, ScalarOp) and node.op == "mul":
                    index = self._scalars[node.operands[0]] * self._scalars[node.operands[1]]
                    if sum(1 for _ in index.atoms) > 4 * MAX_TERMS:
                        index = Index.of(Fixed(node))
                else:
                    leaf = Fixed(node)
                    leaf.nonnegative = isinstance(node, Size)
                    index = Index.of(leaf)
                self._scalars[node] = index
        return self._scalars[scalar]

    def _unseen_factors(self, scalar: Scalar) -> list[Scalar]:
        if isinstance(scalar, ScalarOp) and scalar.op == "mul":
            return [operand for operand in scalar.operands if operand not in self._scalars]
        return []

    def extent(self, scalar: Scalar) -> Index:
        index = self.scalar(scalar)
        if index.atom is not None:
            index.atom.nonnegative = True
        return index

    def datum(self, value: Hashable, depends_on: Iterable[Index]) -> Index:
        variables = frozenset().union(*(index.variables for index in depends_on))
        key = (Datum, value, variables)
        if key not in self._atoms:
            self._atoms[key] = Datum(value)
            self._atoms[key].variables = variables
        return Index.of(self._atoms[key])

    def sealed(self, index: Index) -> Index:
        if len(index.terms) <= MAX_TERMS:
            return index
        if index not in self._atoms:
            atom = self._atoms[index] = Sealed(index)
            atom.variables = index.variables
        return Index.of(self._atoms[index])

    def divide(self, numerator: Index, extent: Index) -> Index:
        """The floor of `numerator / extent`. No element exists where the extent is 0."""
        if extent == ZERO:
            return ZERO
        # One division, whose result changes less often than that of the first of two.
        if isinstance(inner := numerator.atom, Quotient):
            whole = self._simplify(numerator, extent, may_split=False)
            return whole or self._quotient(inner.numerator, inner.denominator * extent)
        # Terms that cancel each other can be huge, so a part of such a sum may overflow alone.
        may_split = not any(atom.parts for atom in numerator.atoms)
        return self._simplify(numerator, extent, may_split) or self._quotient(numerator, extent)

    def _simplify(self, numerator: Index, extent: Index, may_split: bool) -> Index | None:
        if len(extent.terms) != 1:
            return None
        ((monomial, factor),) = extent.terms.items()
        whole, rest = numerator.divided(monomial, factor)
        if rest == ZERO or rest.is_within(extent):
            return whole
        if rest.constant is not None and not monomial:
            return whole + rest.constant // factor
        # (a * f + b) // (f * g) is a // g when 0 <= b < f.
        divisors = [((atom,), 1) for atom in monomial]
        shared = {math.gcd(factor, coefficient) for coefficient in rest.terms.values()}
        candidates = [*divisors, *(((), f) for f in sorted(shared, reverse=True) if f > 1)]
        for atoms, number in candidates:
            high, low = rest.divided(atoms, number)
            if high != ZERO and low.is_within(Index({atoms: number})):
                inner = self._simplify(high, extent.divided(atoms, number)[0], may_split)
                return inner and whole + inner
        known = may_split or (rest, extent) in self._atoms
        return whole + self._quotient(rest, extent) if known else None

    def _quotient(self, numerator: Index, extent: Index) -> Index:
        if (numerator, extent) not in self._atoms:
            atom = self._atoms[numerator, extent] = Quotient(numerator, extent)
            atom.variables = numerator.variables
            atom.nonnegative = numerator.is_nonnegative()
            highest = numerator.highest()
            if atom.variables and highest is not None and len(extent.terms) == 1:
                bound, rest = (highest + 1).divided(*next(iter(extent.terms.items())))
                atom.bound = bound if rest == ZERO else None
        return Index.of(self._atoms[numerator, extent])
