"""A point in a loop nest, and how its indices become kernel expressions.

A quotient or a condition that depends on the vector loop's variable would differ from lane to
lane. Where it changes at known places, the loop is cut there into runs, within which it is fixed.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fuser.analysis.algebra import Algebra, Atom, Datum, Fixed, Index, Quotient, Sealed, Var
from fuser.analysis.indexing import Conditions, Position
from fuser.dtypes import DataType
from fuser.ir.domains import IterDomain
from fuser.ir.scalars import Scalar
from fuser.kernel.expressions import Address, Expr, Memory, Symbol
from fuser.kernel.primitives import (
    FALSE,
    TRUE,
    add,
    both,
    const,
    convert,
    div,
    eq,
    lane,
    le,
    lt,
    mul,
    neg,
    prim,
    select,
    sub,
)
from fuser.lowering.frame import INDEX, Frame, recast
from fuser.segmentation.storage import Location


@dataclass
class RunCuts:
    """Collects the places where the vector loop must be cut, while its body is lowered."""

    # Where the current run starts.
    start: Var
    # Conditions that are taken as decided, in place of a cut.
    assumed: dict[Index, bool] = field(default_factory=dict)
    # For each condition that rises along the loop, the first turn at which it holds.
    thresholds: dict[Index, Expr] = field(default_factory=dict)
    # For each quotient, the first turn at which it is larger than at the start.
    steps: dict[Atom, Expr] = field(default_factory=dict)
    # False where lanes must keep their places, so that each works out its own index.
    allowed: bool = True
    # What the body for whole vectors takes for granted. Otherwise the masked one runs.
    whole: Expr = TRUE


class Span(NamedTuple):
    """The turns of a loop, which may be a piece of an axis."""

    variable: Var
    start: Expr
    stop: Expr
    step: Index
    # The most turns that it has, and the extent of the whole axis.
    length: Scalar
    whole: Scalar
    # The variables that its ends depend on.
    needs: frozenset[Var]

    @property
    def range(self) -> tuple[Expr, Expr]:
        return self.start, self.stop


@dataclass(frozen=True)
class VectorTurn:
    """The vector loop around a point."""

    span: Span
    lanes: int
    runs: RunCuts
    # How many lanes are in range, if not all.
    count: Expr | None = None
    # Which of the unrolled accumulators this turn uses.
    slot: Expr | None = None

    @property
    def variable(self) -> Var:
        return self.span.variable


@dataclass(frozen=True)
class Point:
    frame: Frame
    algebra: Algebra
    # The type of an integer as wide as a lane.
    lane_type: DataType
    known: dict[IterDomain, Index] = field(default_factory=dict)
    # Where the inner part of a split starts, if a loop steps from one to the next.
    starts: dict[IterDomain, Index] = field(default_factory=dict)
    # The value of each variable at lane 0, and the loop index that it follows.
    bound: dict[Var, tuple[Expr, Symbol]] = field(default_factory=dict)
    vector: VectorTurn | None = None
    # The innermost loop, and the innermost of those that are marked as a tile's.
    span: Span | None = None
    tile: Span | None = None
    # Which of the rows that run abreast this is.
    turn: Expr | None = None
    _atoms: dict[Atom, Expr] = field(init=False, default_factory=dict)
    _settled: dict[Atom, Index] = field(init=False, default_factory=dict)
    _conditions: dict[Index, Expr] = field(init=False, default_factory=dict)

    def binding(self, variable: Var, value: Expr, symbol: Symbol) -> Point:
        return replace(self, bound=self.bound | {variable: (value, symbol)})

    @property
    def is_first_turn(self) -> Expr:
        """Of the innermost loop."""
        assert self.span is not None
        return eq(self.bound[self.span.variable][0], self.span.start)

    @property
    def has_next_turn(self) -> Expr:
        assert self.span is not None
        following = self.expression(Index.of(self.span.variable) + self.span.step)
        return lt(following, self.span.stop)

    @property
    def lanes(self) -> int:
        return self.vector.lanes if self.vector else 1

    @property
    def active(self) -> Expr:
        """Which lanes are in range."""
        if self.vector is None or self.vector.count is None:
            return TRUE
        mask = lt(lane(self.lane_type, self.lanes), convert(self.vector.count, self.lane_type))
        self.frame.name(mask, "in_range")
        return mask

    def expression(self, index: Index) -> Expr:
        """An Index scalar, or an Int vector if the lanes differ."""
        return self._sum(self._settle(index))

    def holds(self, conditions: Conditions) -> Expr:
        result = TRUE
        for condition in conditions:
            if condition not in self._conditions:
                self._conditions[condition] = self._holds(self._settle(condition))
            result = both(result, self._conditions[condition])
        return result

    def element(self, location: Location, position: Position) -> tuple[Memory, Index]:
        """The array that holds an element, and its offset there."""
        memory = self.frame.memory(location.allocation)
        return memory, location.layout.address(self.algebra, position)

    def address(self, memory: Memory, offset: Index, guard: Expr = TRUE) -> Address:
        offset = self._settle(offset)
        condition = None if guard is TRUE else guard
        if self.vector is None:
            return Address(memory, self._sum(offset), None, None, condition)
        stride, rest = offset.divided((self.vector.variable,))
        if self._varies(stride) or self._varies(rest):
            return Address(memory, self._sum(offset), None, self.vector.count, condition)
        if not stride.terms and guard.lanes == 1:
            return Address(memory, self._sum(offset), None, None, condition)
        if rest.variables:
            self.frame.name(self._sum(rest), "row")
        first = self._sum(offset, first_lane=True)
        return Address(memory, first, self._sum(stride), self.vector.count, condition)

    def loops_of(self, offset: Index, indices: tuple[Index, ...]) -> tuple[Symbol, ...]:
        """The loops outside which an element need not exist, given its position and conditions."""
        variables = set().union(*(index.variables for index in indices))
        if self.vector and self.vector.runs.start in self._settle(offset).variables:
            variables.discard(self.vector.variable)
        return tuple(self.bound[v][1] for v in sorted(variables, key=lambda v: v.serial))

    def _varies(self, index: Index) -> bool:
        return any(self._atom(atom).lanes > 1 for atom in index.atoms)

    def _along_lanes(self, index: Index) -> tuple[int, Index] | None:
        """(slope, rest), if the index is linear in the lanes and known before their loop starts."""
        if self.vector is None or self.vector.variable not in index.variables:
            return None
        variable = self.vector.variable
        if not self.vector.runs.allowed or any(
            other.serial > variable.serial for other in index.variables
        ):
            return None
        linear = index.linear_in(variable)
        if linear is None or any(isinstance(atom, Datum) for atom in index.nested_atoms()):
            return None
        slope = linear[0].constant
        return (slope, linear[1]) if slope else None

    def _settle(self, index: Index) -> Index:
        """Replace each quotient that is fixed within a run by its value at the run's start."""
        if self.vector is None or not any(atom.parts for atom in index.atoms):
            return index
        for atom in index.nested_atoms():
            if atom not in self._settled:
                self._settled[atom] = self._settle_atom(atom, self.vector)
        return index.replacing(self._settled.__getitem__)

    def _settle_atom(self, atom: Atom, vector: VectorTurn) -> Index:
        if not isinstance(atom, Quotient) or vector.variable not in atom.variables:
            return Index.of(atom)
        numerator = atom.numerator.replacing(self._settled.__getitem__)
        if vector.variable not in numerator.variables:
            return self.algebra.divide(numerator, atom.denominator)
        linear = self._along_lanes(numerator)
        if linear is None or linear[0] < 0:
            return Index.of(atom)
        slope, rest = linear
        at_start = rest + Index.of(vector.runs.start) * slope
        quotient = self.algebra.divide(at_start, atom.denominator)
        vector.runs.steps[atom] = self._turns((quotient + 1) * atom.denominator - rest, slope)
        return quotient

    def _turns(self, distance: Index, slope: int) -> Expr:
        total = self._sum(distance)
        return total if slope == 1 else prim("ceil_div", total, slope)

    def _holds(self, condition: Index) -> Expr:
        if condition.is_nonnegative():
            return TRUE
        if (-condition - 1).is_nonnegative():
            return FALSE
        if self.vector and (linear := self._along_lanes(condition)):
            slope, rest = linear
            runs = self.vector.runs
            rising = condition if slope > 0 else -condition - 1
            if rising in runs.assumed:
                return TRUE if runs.assumed[rising] == (slope > 0) else FALSE
            runs.thresholds[rising] = self._turns(-rest if slope > 0 else rest + 1, abs(slope))
            condition = rest + Index.of(runs.start) * slope
        strict = condition.terms.get(()) == -1
        terms = (condition + 1 if strict else condition).terms
        small = self._sum(Index({m: -factor for m, factor in terms.items() if factor < 0}))
        large = self._sum(Index({m: factor for m, factor in terms.items() if factor > 0}))
        return (lt if strict else le)(*_alike(small, large))

    def _sum(self, index: Index, first_lane: bool = False) -> Expr:
        """Terms go from the outer loops to the inner, so that each prefix can be hoisted."""

        def depth(atoms: tuple[Atom, ...]) -> int:
            return max((v.serial for atom in atoms for v in atom.variables), default=-1)

        def place(term: tuple[tuple[Atom, ...], int]) -> tuple[bool, int, bool, list[int]]:
            monomial, factor = term
            return not monomial, depth(monomial), factor < 0, [atom.serial for atom in monomial]

        self.frame.sums[index] = None
        terms = sorted(index.terms.items(), key=place)
        if leader := next((term for term in terms if term[1] > 0), None):
            terms.remove(leader)
            terms.insert(0, leader)
        total: Expr | None = None
        for monomial, factor in terms:
            term: Expr | None = None
            for atom in sorted(monomial, key=lambda atom: depth((atom,))):
                value = self.bound[atom][0] if first_lane and isinstance(atom, Var) else None
                value = value or self._atom(atom)
                term = value if term is None else mul(*_alike(*_by_depth(value, term, atom)))
            if term is None:
                term = const(abs(factor) if total else factor, INDEX)
            elif abs(factor) != 1:
                term = mul(term, abs(factor))
            if total is None:
                total = neg(term) if factor < 0 and monomial else term
            else:
                total = (add if factor > 0 else sub)(*_alike(total, term))
        return total or const(0, INDEX)

    def _atom(self, atom: Atom) -> Expr:
        if atom not in self._atoms:
            for inner in Index.of(atom).nested_atoms():
                if inner not in self._atoms:
                    self._atoms[inner] = self._lower_atom(inner)
        return self._atoms[atom]

    def _lower_atom(self, atom: Atom) -> Expr:
        if isinstance(atom, Fixed):
            return self.frame.extent(atom.scalar)
        if isinstance(atom, Var):
            value = self.bound[atom][0]
            if self.vector and atom is self.vector.variable:
                return add(recast(value, DataType.Int), lane(DataType.Int, self.lanes))
            return value
        if isinstance(atom, Datum):
            assert isinstance(atom.value, Expr)
            return atom.value if atom.value.lanes > 1 else recast(atom.value, INDEX)
        if isinstance(atom, Sealed):
            return self._sum(atom.index)
        assert isinstance(atom, Quotient)
        numerator, denominator = _alike(*map(self._sum, atom.parts))
        if numerator.lanes == 1:
            return prim("floor_div", numerator, denominator)
        truncated = div(numerator, denominator)
        if atom.nonnegative:
            return truncated
        return select(lt(numerator, mul(truncated, denominator)), sub(truncated, 1), truncated)


def _by_depth(value: Expr, product: Expr, atom: Atom) -> tuple[Expr, Expr]:
    """People write `row * width`, and `height * width`."""
    return (value, product) if atom.variables else (product, value)


def _alike(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    return (a, b) if a.dtype is b.dtype else (recast(a, DataType.Int), recast(b, DataType.Int))
