"""Open the loops of a loop domain, and replay its transforms to get the root indices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from fuser.analysis import algebra
from fuser.analysis.algebra import Index, Var
from fuser.analysis.indexing import replay
from fuser.ir.domains import IterDomain, Merge, Split, Transform
from fuser.ir.sizes import known, value_of
from fuser.kernel.expressions import Expr, Symbol
from fuser.kernel.primitives import TRUE, add, const, div, eq, lt, prim, sub
from fuser.kernel.statements import If, Let, Loop, Statement
from fuser.lowering.frame import INDEX, Frame
from fuser.lowering.pairs import interleaved
from fuser.lowering.points import Point, RunCuts, Span, VectorTurn
from fuser.lowering.staging import Staging
from fuser.lowering.unrolling import ONE, unrolled
from fuser.lowering.vector_loops import Body, VectorLoop
from fuser.scheduling.loop_domain import LoopAxis, LoopDomain, Parallel, has_spare_turns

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
    runs: RunCuts | None
    point: Point
    body: Body


class _Piece(NamedTuple):
    """The part of an axis that is left by the loops around it."""

    whole: IterDomain
    start: Index
    stop: Expr
    # The end of the next larger piece. A GPU's spare threads have pieces that lie past it.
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
        is_plain = loop == LoopAxis(loop.axis, Parallel.SERIAL)
        if split and (not is_plain or split.inner in point.known or has_spare_turns(split)):
            split = None
        # Such starts would be places in a piece, whose own place a later loop fixes.
        if split and self._piece(split.source, point).whole in self._by_inner:
            split = None
        piece = self._piece(split.source if split else loop.axis, point)
        step = point.algebra.extent(split.inner.extent) if split else algebra.ONE
        extent = point.algebra.extent(piece.whole.extent)
        # Variables are made from the outside in, and a run holds the loop that walks it.
        runs = RunCuts(Var(extent)) if loop.lanes > 1 else None
        variable = self._variable(point, extent)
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
            return [*decoding, *self._only_if(in_range, lambda: staged(inside))]

        def staged(inside: Point) -> list[Statement]:
            block = self.open(inner, inside, body)
            before, after = self.staging.take(None if loop.parallel is Parallel.TASK else variable)
            return [*before, *block, *after]

        return self._write(Opened(loop, index, span, piece.limit, piece.turns, runs, point, rest))

    def _only_if(self, condition: Expr, block: Callable[[], list[Statement]]) -> list[Statement]:
        return block() if condition is TRUE else [If(condition, tuple(block()))]

    def _write_out(self, axis: IterDomain, point: Point, body: Body) -> list[Statement]:
        turns = []
        for number in range(value_of(axis.extent)):
            indices = point.known | {axis: Index.of(number)}
            replay(point.algebra, self._transforms, indices)
            turns.append(body(replace(point, known=indices)))
        return interleaved(*turns) if len(turns) == 2 else [s for turn in turns for s in turn]

    def _variable(self, point: Point, extent: Index) -> Var:
        return Var(extent)

    def _write(self, opened: Opened) -> list[Statement]:
        loop, index, span, _, length, runs, point, rest = opened
        if span.step == algebra.ONE:
            point.frame.name(span.start, f"{index.name}_start")
            point.frame.name(span.stop, f"{index.name}_stop")
        if runs:
            vector = VectorTurn(span, loop.lanes, runs)
            return VectorLoop(index, point, vector, loop, rest).statements(length)
        if loop.parallel is Parallel.ABREAST:
            turn = Symbol(INDEX, 1, "u")
            row, last = add(span.start, turn), sub(span.stop, 1)
            point.frame.name(last, "last")
            head = Let(index, row if length else prim("min", row, last))
            return unrolled(turn, value_of(span.length), rest(replace(point, turn=turn)), [head])
        body, turns = tuple(rest(point)), known(span.length)
        if loop.parallel is Parallel.UNROLLED:
            turn, count = Symbol(INDEX, 1, "u"), const(value_of(span.length), INDEX)
            body = body if length else (If(lt(index, span.stop), body),)
            body = (Let(index, add(span.start, turn)), *body)
            if span.start is const(0, INDEX) and length:
                turn, body = index, body[1:]
            return [Loop(turn, const(0, INDEX), count, ONE, body, unroll=True)]
        if loop.copies == 1 or not point.vector or turns is None or length is not None:
            return [Loop(index, *span.range, point.expression(span.step), body, copies=loop.copies)]
        if point.vector.count:
            return [Loop(index, *span.range, ONE, body)]
        # Whole vectors take only whole pieces of this axis, whose turns need no counting.
        point.vector.runs.whole = eq(sub(span.stop, span.start), turns)
        turn = Symbol(INDEX, 1, "u")
        return unrolled(turn, turns, body, [Let(index, add(span.start, turn))])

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
            return _Piece(around.whole, start, stop, around.stop, size.constant, starts)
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
                if part is merge.inner or part not in self._task_merges:
                    symbol = Symbol(INDEX, 1, self._name(part, point))
                    variable = self._variable(point, point.algebra.extent(part.extent))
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
