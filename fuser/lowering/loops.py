"""Open the loops of a loop domain, and replay its transforms to get the root indices."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from fuser.analysis import algebra
from fuser.analysis.algebra import Index, Var
from fuser.analysis.indexing import replay
from fuser.ir.domains import IterDomain, Merge, Split, Transform
from fuser.ir.sizes import known, value_of
from fuser.kernel import statements
from fuser.kernel.expressions import Address, Expr, Symbol
from fuser.kernel.primitives import TRUE, add, const, div, eq, lt, mul, prim, select, sub
from fuser.kernel.statements import If, Let, Loop, Prefetch, Statement, Store
from fuser.kernel.uses import used_by
from fuser.lowering.frame import INDEX, Frame
from fuser.lowering.pairs import interleaved
from fuser.lowering.points import Point, Runs, Span, Vector
from fuser.lowering.staging import Staging
from fuser.scheduling.loop_domain import LoopAxis, LoopDomain, Parallel

Body = Callable[[Point], list[Statement]]

_ONE = const(1, INDEX)
_ELEMENT_NAMES = "ijklmn"


class Opened(NamedTuple):
    """A loop whose index is bound in `point`, and which is yet to be written."""

    axis: LoopAxis
    symbol: Symbol
    span: Span
    # The end of the axis, or the piece of one, that the span is a part of.
    limit: Expr
    # The number of turns, if it is fixed.
    length: int | None
    runs: Runs | None
    point: Point
    body: Body


class _Piece(NamedTuple):
    """The part of an axis that is left by the loops around it."""

    whole: IterDomain
    start: Index
    stop: Expr
    # The end of the next larger piece, if that may cut this one short.
    limit: Expr
    # Its length, if that is fixed.
    turns: int | None
    # Where it and each larger piece start.
    starts: dict[IterDomain, Index]


class Loops:
    def __init__(self, domains: Sequence[LoopDomain], begin: Expr, end: Expr) -> None:
        self._transforms = sorted((t for d in domains for t in d.transforms), key=_age)
        self._by_inner = {t.inner: t for t in self._transforms if isinstance(t, Split)}
        self._by_outer = {split.outer: split for split in self._by_inner.values()}
        self._labels = {axis: label for d in domains for axis, label in d.labels.items()}
        # Merges that only number the tasks. No address runs along one.
        self._task_merges: dict[IterDomain, Merge] = {}
        for merge in self._transforms:
            if isinstance(merge, Merge) and (
                merge.outer in self._labels or merge.inner in self._labels
            ):
                self._task_merges[merge.result] = merge
                self._labels.setdefault(merge.result, "task")
        self._tasks = (begin, end)
        self.staging = Staging()

    def name_extents(self, frame: Frame) -> None:
        for split in self._by_inner.values():
            label = self._labels[split.outer]
            frame.name(frame.extent(split.inner.extent, f"{label}_size"), f"{label}_size")
            frame.name(frame.extent(split.outer.extent, f"{label}s"), f"{label}s")

    def open(self, loops: Sequence[LoopAxis], point: Point, body: Body) -> list[Statement]:
        """Nest `body` in these loops. It is lowered once for each form of a vector loop."""
        if not loops:
            return body(point)
        loop, *inner = loops
        if loop.parallel is Parallel.WRITTEN_OUT:
            return self._write_out(loop.axis, point, body)
        # The outer part of a split goes by where each inner part starts: `for (...; block += 32)`.
        split = self._by_outer.get(loop.axis)
        if split and (loop != LoopAxis(loop.axis, Parallel.SERIAL) or split.inner in point.known):
            split = None
        piece = self._piece(split.source if split else loop.axis, point)
        step = point.algebra.extent(split.inner.extent) if split else algebra.ONE
        extent = point.algebra.extent(piece.whole.extent)
        # Variables are made from the outside in, and a run holds the loop that walks it.
        runs = Runs(Var(extent)) if loop.lanes > 1 else None
        variable = self._variable(loop, extent)
        index = Symbol(INDEX, 1, self._name(loop.axis if split else piece.whole, point))
        ends = (point.expression(piece.start), piece.stop)
        span = Span(
            variable,
            *(self._tasks if loop.parallel is Parallel.TASK else ends),
            step,
            loop.axis.extent,
            piece.whole.extent,
            piece.start.variables,
        )
        if split:
            turn = point.algebra.divide(Index.of(variable) - piece.start, step)
            indices, starts = {loop.axis: turn}, {split.inner: Index.of(variable)}
        else:
            indices, starts = {a: Index.of(variable) - by for a, by in piece.starts.items()}, {}
        tile = span if loop.parallel is Parallel.TILE else point.tile
        point = replace(
            point, known=point.known | indices, starts=point.starts | starts, span=span, tile=tile
        ).binding(variable, index, index)
        decoding: list[Statement] = []
        if split:
            point.frame.name(point.expression(Index.of(variable) + step), f"next_{index.name}")
        elif not runs:
            decoding, point = self._decode(piece.whole, index, point)
        overruns = tuple(
            point.algebra.extent(split.source.extent) - 1 - point.known[split.source]
            for split in replay(point.algebra, self._transforms, point.known)
        )

        def rest(inside: Point) -> list[Statement]:
            in_range = inside.holds(overruns)
            assert in_range.lanes == 1, "a vector loop needs the outer part of its split outside it"
            block = self.open(inner, inside, body)
            before, after = self.staging.take(None if loop.parallel is Parallel.TASK else variable)
            block = [*before, *block, *after]
            return [*decoding, *(block if in_range is TRUE else [If(in_range, tuple(block))])]

        return self._write(Opened(loop, index, span, piece.limit, piece.turns, runs, point, rest))

    def _write_out(self, axis: IterDomain, point: Point, body: Body) -> list[Statement]:
        turns = []
        for number in range(value_of(axis.extent)):
            indices = point.known | {axis: Index.of(number)}
            replay(point.algebra, self._transforms, indices)
            turns.append(body(replace(point, known=indices)))
        return interleaved(*turns) if len(turns) == 2 else [s for turn in turns for s in turn]

    def _variable(self, loop: LoopAxis, extent: Index) -> Var:
        return Var(extent)

    def _write(self, opened: Opened) -> list[Statement]:
        loop, index, span, _, length, runs, point, rest = opened
        if span.step == algebra.ONE:
            point.frame.name(span.start, f"{index.name}_start")
            point.frame.name(span.stop, f"{index.name}_stop")
        if runs:
            vector = Vector(span, loop.lanes, runs)
            return _VectorLoop(index, point, vector, loop, rest).statements(length)
        body, turns = tuple(rest(point)), known(span.length)
        if loop.copies == 1 or not point.vector or turns is None or length is not None:
            return [Loop(index, *span.range, point.expression(span.step), body, copies=loop.copies)]
        if point.vector.count:
            return [Loop(index, *span.range, _ONE, body)]
        # Whole vectors take only whole pieces of this axis, whose turns need no counting.
        point.vector.runs.whole = eq(sub(span.stop, span.start), turns)
        turn = Symbol(INDEX, 1, "u")
        body = (Let(index, add(span.start, turn)), *body)
        return [Loop(turn, const(0, INDEX), const(turns, INDEX), _ONE, body, unroll=True)]

    def _piece(self, axis: IterDomain, point: Point) -> _Piece:
        """A part of a split is walked by the index of the whole: `for (i = 32 * tile; ...)`."""
        size, split = point.algebra.extent(axis.extent), self._by_inner.get(axis)
        if split is None or split.outer not in point.known:
            stop = point.expression(size)
            return _Piece(axis, algebra.ZERO, stop, stop, size.constant, {axis: algebra.ZERO})
        around = self._piece(split.source, point)
        if around.whole is not split.source:
            label = self._labels[self._by_inner[split.source].outer]
            point.frame.name(point.expression(around.start), f"{label}_start")
            point.frame.name(around.stop, f"{label}_stop")
        start = point.starts.get(axis) or around.start + point.known[split.outer] * size
        starts, stop = around.starts | {axis: start}, point.expression(start + size)
        if around.turns and size.constant and around.turns % size.constant == 0:
            return _Piece(around.whole, start, stop, stop, size.constant, starts)
        return _Piece(
            around.whole, start, prim("min", stop, around.stop), around.stop, None, starts
        )

    def _decode(self, axis: IterDomain, index: Expr, point: Point) -> tuple[list[Statement], Point]:
        """Take a task's number apart into the indices that were merged into it."""
        lets: list[Statement] = []
        while merge := self._task_merges.get(axis):
            extent = point.frame.extent(merge.inner.extent)
            parts = {merge.inner: prim("mod", index, extent), merge.outer: div(index, extent)}
            axis, index = merge.outer, parts[merge.outer]
            for part, value in parts.items():
                if part not in self._task_merges:
                    symbol = Symbol(INDEX, 1, self._name(part, point))
                    variable = Var(point.algebra.extent(part.extent))
                    lets.insert(0, Let(symbol, value))
                    point = point.binding(variable, symbol, symbol)
                    point.known[part] = Index.of(variable)
        return lets, point

    def _name(self, top: IterDomain, point: Point) -> str:
        if top in self._labels:
            return self._labels[top]
        taken = {symbol.name for _, symbol in point.bound.values()}
        return next((name for name in _ELEMENT_NAMES if name not in taken), "i")


def _age(transform: Transform) -> int:
    """Axes are numbered as they are made, also when one domain hands an axis to another."""
    return (transform.inner if isinstance(transform, Split) else transform.result).name


def _least(values: Iterable[Expr]) -> Expr:
    return reduce(lambda a, b: prim("min", a, b), values)


def end_of_run(runs: Runs, run: Expr, stop: Expr) -> Expr:
    stops = [stop, *(select(lt(run, at), at, stop) for at in runs.thresholds.values())]
    # A quotient by 0 never steps, and must not stall the loop.
    stops += [prim("max", at, add(run, 1)) for at in runs.steps.values()]
    return _least(stops)


def _streaming_condition(body: Sequence[Statement]) -> Expr | None:
    for statement in body:
        if isinstance(statement, Store) and statement.stream and statement.address.stride is _ONE:
            return statement.stream
        if isinstance(statement, Loop) and (inner := _streaming_condition(statement.body)):
            return inner
    return None


def _streamed(body: Sequence[Statement], streaming: bool) -> tuple[Statement, ...]:
    """The body for data that is far larger than the caches, or for data that is not."""
    kept: list[Statement] = []
    for statement in body:
        if isinstance(statement, Store) and statement.stream:
            statement = replace(statement, stream=TRUE if streaming else None)
        elif isinstance(statement, Loop):
            statement = replace(statement, body=_streamed(statement.body, streaming))
        if streaming or not isinstance(statement, Prefetch):
            kept.append(statement)
    return tuple(kept)


def _gathers(body: Sequence[Statement]) -> bool:
    """Whether a mask would make it move its lanes one by one."""
    addresses = (used for used in used_by(body) if isinstance(used, Address))
    return any(address.count and address.stride is not _ONE for address in addresses)


class _VectorLoop:
    """Whole vectors and then a partial one, for each run of the loop."""

    def __init__(
        self, index: Symbol, point: Point, vector: Vector, loop: LoopAxis, body: Body
    ) -> None:
        self._index, self._vector, self._loop, self._body = index, vector, loop, body
        self._run = Symbol(INDEX, 1, "run")
        self._point = point.binding(vector.runs.start, self._run, self._run)

    def statements(self, length: int | None) -> list[Statement]:
        start, stop = self._vector.span.range
        runs = self._vector.runs
        plain = self._loops(start, stop, runs, length)
        if not runs.steps and not runs.thresholds:
            return plain
        if not runs.steps and len(runs.thresholds) == 1:
            ((condition, threshold),) = runs.thresholds.items()
            middle = prim("min", prim("max", threshold, start), stop)
            self._point.frame.name(middle, "middle")
            before = self._loops(start, middle, Runs(runs.start, {condition: False}))
            after = self._loops(middle, stop, Runs(runs.start, {condition: True}))
            return before + after

        run, end = self._run, Symbol(INDEX, 1, "run_end")
        body = (Let(end, end_of_run(runs, run, stop)), *self._loops(run, end, runs))
        return [statements.Runs(run, start, stop, end, body)]

    def _tight(self, loop: Loop, start: Expr) -> list[Loop]:
        """A short body cannot afford to test whether to stream, so each answer gets a loop."""
        copies = self._loop.copies if self._loop.unroll == 1 else 1
        streaming = _streaming_condition(loop.body)
        if streaming is None:
            return [replace(loop, copies=copies)]
        stop = select(streaming, start, loop.stop)
        self._point.frame.name(stop, "cached_stop")
        return [
            replace(loop, stop=stop, body=_streamed(loop.body, False), copies=copies),
            replace(loop, start=None, body=_streamed(loop.body, True)),
        ]

    def _loops(
        self, start: Expr, stop: Expr, runs: Runs, length: int | None = None
    ) -> list[Statement]:
        index, lanes, unroll = self._index, self._vector.lanes, self._loop.unroll
        width = lanes * unroll
        first_slot = const(0, INDEX) if unroll > 1 else None

        def lower(at: Expr, count: Expr | None, slot: Expr | None) -> tuple[Statement, ...]:
            vector = replace(self._vector, runs=runs, count=count, slot=slot)
            point = self._point.binding(vector.variable, at, index)
            return tuple(self._body(replace(point, vector=vector)))

        if self._loop.masked and (length is None or length % lanes):
            count: Expr | None = prim("min", sub(stop, index), lanes)
            self._point.frame.name(count, "count")
            if not _gathers(turn := lower(index, count, None)):
                return [Loop(index, start, stop, const(lanes, INDEX), turn)]

        loops: list[Statement] = []
        if length is None or length >= width:
            if unroll > 1:
                slot = Symbol(INDEX, 1, "u")
                turn = lower(add(index, mul(slot, lanes)), None, slot)
                zero, turns, one = (const(number, INDEX) for number in (0, unroll, 1))
                body: tuple[Statement, ...] = (Loop(slot, zero, turns, one, turn, unroll=True),)
            else:
                body = lower(index, None, None)
            end = select(runs.whole, stop, start)
            self._point.frame.name(end, "whole_stop")
            whole = Loop(index, start, end, const(width, INDEX), body, reach=width)
            loops += self._tight(whole, start) if self._loop.copies > 1 else [whole]
        once = unroll == 1 and runs.whole is TRUE
        if length is None or length % width or runs.whole is not TRUE:
            count = sub(stop, index)
            if length is not None and length % lanes == 0 and runs.whole is TRUE:
                count = None
            elif not once:
                count = prim("min", sub(stop, index), lanes)
            elif length is not None:
                count = const(length % lanes, INDEX)
            self._point.frame.name(count, "count")
            tail = lower(index, count, first_slot)
            step = const(lanes, INDEX)
            loops.append(Loop(index, None if loops else start, stop, step, tail, once=once))
        return loops
