"""The running states of reductions and scans, and the statements that update them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from fuser.dtypes import DataType
from fuser.ir.nodes import Reduce, Scan, TensorView
from fuser.kernel.expressions import Apply, Element, Expr, Function, Join, Prim, Symbol, Variable
from fuser.kernel.primitives import add, const, convert, eq, extract, lane, prim, select, splat, sub
from fuser.kernel.statements import Assign, Declare, Let, Statement
from fuser.lowering.frame import INDEX, recast, since
from fuser.lowering.points import Point
from fuser.lowering.values import origin_of
from fuser.ops.reducers import REDUCERS, Reducer, State
from fuser.ops.terms import Term, helper
from fuser.ops.values import Value, parts
from fuser.scheduling.schedule import is_float_sum, reducer_of


@helper
def _lost_in_sum(total: Term, part: Term) -> Term:
    """What rounding takes from `part` in `total + part`; 0 if that is not finite."""
    lost = sub(part.expr, sub(add(total.expr, part.expr), total.expr))
    return Term(select(eq(sub(lost, lost), 0), lost, 0))


class Reduction:
    """The arithmetic of one reduction or scan."""

    def __init__(self, tensor: TensorView) -> None:
        self.tensor, self.origin = tensor, origin_of(tensor)
        self.reducer = reducer_of(tensor)
        self.dtype = tensor.producers[0].dtype
        self.identity = self.reducer.identity(self.dtype)
        self.compensated = is_float_sum(tensor)
        if self.compensated and isinstance(tensor.op, Scan):
            # A scan's first element is its operand's, and only -0 leaves a -0 as it is.
            self.identity = tuple(const(-0.0, part.dtype) for part in self.identity)

    def combine(self, a: Sequence[Expr], b: Sequence[Expr]) -> State:
        return self.reducer.combine(tuple(a), tuple(b), self.dtype)

    def masked(self, point: Point, state: State) -> State:
        """The state with the identity in the lanes that are out of range."""
        return tuple(select(point.active, *pair) for pair in zip(state, self.identity, strict=True))

    def flushed(self, total: Sequence[Expr], part: Sequence[Expr]) -> tuple[State, State]:
        """The total with a block's `part` added, and what the next block starts from.

        A sum starts from what rounding lost, which is Kahan's compensation.
        """
        if not self.compensated:
            return self.combine(total, part), self.identity
        lost = (_lost_in_sum(Term(t), Term(p)).expr for t, p in zip(total, part, strict=True))
        return self.combine(total, part), tuple(lost)

    def across_lanes(self, state: State) -> State:
        if len(state) > 1:
            return _across_lanes(self.reducer, self.dtype, state)
        assert isinstance(self.tensor.op, Reduce)
        fold = lanes_function(self.tensor.op.name, self.dtype, state[0].lanes)
        return (Apply(fold.body.dtype, 1, fold, state),)

    def variables(self, role: str, lanes: int, length: int | None = None) -> tuple[Variable, ...]:
        name = f"t{self.tensor.name}_{role}"
        return tuple(Variable(part.dtype, lanes, name, length) for part in self.identity)

    def declare(self, variables: Sequence[Variable]) -> list[Statement]:
        return [Declare(*pair) for pair in zip(variables, self.identity, strict=True)]

    def bind(self, values: Sequence[Expr], suffix: str = "") -> tuple[list[Statement], State]:
        symbols = tuple(Symbol(v.dtype, v.lanes, f"t{self.tensor.name}{suffix}") for v in values)
        return [Let(*pair, self.origin) for pair in zip(symbols, values, strict=True)], symbols

    def between_threads(self, op: str, state: State) -> State:
        """One of the primitives that join the states of a GPU's threads."""
        assert isinstance(self.tensor.op, Reduce | Scan)
        name = self.tensor.op.name
        functions = join_functions(name, self.dtype)
        return tuple(
            Prim(part.dtype, part.lanes, op, state, Join(name, functions, self.identity, number))
            for number, part in enumerate(state)
        )


class Accumulator:
    """A reduction in registers: one state for each lane and unrolled turn."""

    def __init__(self, tensor: TensorView, lanes: int, unroll: int, blocked: bool) -> None:
        self.reduction = reduction = Reduction(tensor)
        self._unroll = unroll
        self._parts = reduction.variables("acc", lanes, unroll if unroll > 1 else None)
        blocked = blocked and reduction.compensated
        self._totals = reduction.variables("total", lanes) if blocked else ()

    def declare(self) -> list[Statement]:
        totals = self.reduction.declare(self._totals) if self._totals else []
        return [*totals, *self.reduction.declare(self._parts)]

    def update(self, point: Point, state: State, across_lanes: bool) -> Statement:
        slot = self._slot(point.vector.slot if point.vector and self._unroll > 1 else None)
        state = self.reduction.masked(point, state) if across_lanes else state
        return self._assign(slot, self.reduction.combine(slot, state))

    def end_block(self) -> list[Statement]:
        if not self._totals:
            return []
        total, carried = self.reduction.flushed(self._totals, self._joined())
        first, *others = self._slots()
        statements = [self._assign((*self._totals, *first), (*total, *carried))]
        return statements + [self._assign(slot, self.reduction.identity) for slot in others]

    def result(self, across_lanes: bool) -> State:
        state = self._joined()
        if self._totals:
            state = self.reduction.combine(self._totals, state)
        return self.reduction.across_lanes(state) if across_lanes else state

    def _slot(self, slot: Expr | None) -> tuple[Variable | Element, ...]:
        if slot is None:
            return self._parts
        return tuple(Element(part.dtype, part.lanes, part, slot) for part in self._parts)

    def _slots(self) -> list[tuple[Variable | Element, ...]]:
        if self._unroll == 1:
            return [self._parts]
        return [self._slot(const(number, INDEX)) for number in range(self._unroll)]

    def _joined(self) -> State:
        states: list[State] = list(self._slots())
        while len(states) > 1:
            states = [*states[2:], self.reduction.combine(states[0], states[1])]
        return states[0]

    def _assign(self, targets: Sequence[Variable | Element], values: Sequence[Expr]) -> Statement:
        wide = (splat(value, target.lanes) for target, value in zip(targets, values, strict=True))
        return Assign(tuple(targets), tuple(wide), self.reduction.origin)


class Search(Accumulator):
    """An argmax or argmin whose lanes meet their elements in order, so that ties need no test.

    A position is no wider than a lane. Along lanes it counts from the start of its block; with
    lanes across rows, the rows are short.
    """

    def __init__(self, tensor: TensorView, point: Point, lanes: int, unroll: int) -> None:
        super().__init__(tensor, lanes, unroll, blocked=False)
        *values, position = self._parts
        self._parts = (*values, replace(position, dtype=point.lane_type))
        self._first = (*self.reduction.identity[:-1], const(0, point.lane_type))
        if lanes > point.lanes:
            self._totals = self.reduction.variables("total", point.lanes)
        self._start = const(0, INDEX)

    def declare(self) -> list[Statement]:
        totals = self.reduction.declare(self._totals) if self._totals else []
        return [*totals, *(Declare(*pair) for pair in zip(self._parts, self._first, strict=True))]

    def update(self, point: Point, state: State, across_lanes: bool) -> Statement:
        assert point.span is not None
        if across_lanes:
            self._start = point.span.start
        width = point.lane_type
        position = convert(since(point.bound[point.span.variable][0], self._start), width)
        if across_lanes:
            position = add(position, lane(width, point.lanes))
            state = self.reduction.masked(point, state)
        slot = self._slot(point.vector.slot if point.vector and self._unroll > 1 else None)
        reduction = self.reduction
        later = reduction.reducer.append(slot, (*state[:-1], position), reduction.dtype)
        return self._assign(slot, later)

    def end_block(self) -> list[Statement]:
        if not self._totals:
            return []
        reduction = self.reduction
        *best, position = reduction.across_lanes(self._joined())
        found = (*best, add(recast(self._start, DataType.Int), convert(position, DataType.Int)))
        total = reduction.reducer.append(self._totals, found, reduction.dtype)
        resets = [self._assign(slot, self._first) for slot in self._slots()]
        return [self._assign(self._totals, total), *resets]

    def result(self, across_lanes: bool) -> State:
        *best, position = self._totals or self._parts
        return (*best, convert(position, DataType.Int))


class Scanner:
    """A scan: what came before this turn, and the prefix within a vector."""

    def __init__(
        self, tensor: TensorView, lanes: int, threaded: bool, blocked: bool, start: State = ()
    ) -> None:
        self._reduction = reduction = Reduction(tensor)
        self._start = start or reduction.identity
        self._threaded, self._blocked = threaded, blocked
        self._total = reduction.variables("total", lanes)
        # A sum's part of this block, which starts from what rounding has lost so far.
        self._part = reduction.variables("acc", lanes) if reduction.compensated else ()

    def declare(self) -> list[Statement]:
        part = self._reduction.declare(self._part) if self._part else []
        return [*map(Declare, self._total, self._start), *part]

    def step(self, point: Point, value: Value, across_lanes: bool) -> tuple[list[Statement], Value]:
        reduction, lanes = self._reduction, point.lanes
        prefix = reduction.masked(point, parts(value)) if across_lanes else parts(value)
        prefix = last = tuple(splat(part, lanes) for part in prefix)
        if across_lanes:
            nothing = [splat(part, lanes) for part in reduction.identity]
            # Sklansky's scan: only its last steps cross the halves of a register, which is slow.
            for size in (1 << power for power in range(lanes.bit_length() - 1)):
                picks = tuple(n // size * size - 1 if n & size else lanes + n for n in range(lanes))
                earlier = [_shuffle(*pair, picks) for pair in zip(prefix, nothing, strict=True)]
                prefix = reduction.combine(earlier, prefix)
            last = tuple(_shuffle(part, part, (lanes - 1,) * lanes) for part in prefix)
        statements: list[Statement] = []
        if self._threaded:
            own = tuple(extract(part, lanes - 1) for part in prefix)
            statements, before = reduction.bind(
                reduction.between_threads("before_in_row", own), "_before"
            )
            lets, last = reduction.bind(reduction.between_threads("across_row", own), "_step")
            statements += lets
            prefix = reduction.combine(before, prefix)
        if self._part:
            prefix, last = (reduction.combine(self._part, each) for each in (prefix, last))
        lets, result = reduction.bind(reduction.combine(self._total, prefix))
        kept = Assign(self._part, last, reduction.origin)
        statements += [*lets, kept if self._part and self._blocked else self._flush(last)]
        return statements, reduction.reducer.finish(result, reduction.dtype)

    def end_block(self) -> list[Statement]:
        return [self._flush(self._part)] if self._part else []

    def _flush(self, part: State) -> Statement:
        total, lost = self._reduction.flushed(self._total, part)
        values = (*total, *(lost if self._part else ()))
        return Assign((*self._total, *self._part), values, self._reduction.origin)


def _across_lanes(reducer: Reducer, dtype: DataType, state: State) -> State:
    lanes = state[0].lanes
    distance = lanes // 2
    while distance:
        partners = tuple(lane ^ distance for lane in range(lanes))
        swapped = tuple(_shuffle(part, part, partners) for part in state)
        state, distance = reducer.combine(state, swapped, dtype), distance // 2
    return tuple(extract(part, 0) for part in state)


@functools.cache
def lanes_function(name: str, dtype: DataType, lanes: int) -> Function:
    vector = Symbol(dtype.compute, lanes, "x")
    (body,) = _across_lanes(REDUCERS[name], dtype, (vector,))
    return Function(
        f"{name}_of_lanes", (vector,), body, f"The {name} of the lanes, taken in pairs."
    )


@functools.cache
def join_functions(name: str, dtype: DataType) -> tuple[Function, ...]:
    reducer = REDUCERS[name]
    identity = reducer.identity(dtype)
    a, b = (tuple(Symbol(part.dtype, 1, side) for part in identity) for side in "ab")
    return tuple(Function(f"join_{name}", a + b, part, "") for part in reducer.combine(a, b, dtype))


def _shuffle(a: Expr, b: Expr, picks: tuple[int, ...]) -> Expr:
    return prim("shuffle", a, b, detail=picks)
