"""The forms of a CPU's vector loop: its runs, its whole vectors and its ragged end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

from fuser.kernel import statements
from fuser.kernel.expressions import Address, Expr, Symbol
from fuser.kernel.primitives import TRUE, add, const, lt, mul, prim, select, sub
from fuser.kernel.statements import Let, Loop, Prefetch, Statement, Store
from fuser.kernel.uses import used_by
from fuser.lowering.frame import INDEX
from fuser.lowering.points import Point, Runs, Vector
from fuser.scheduling.loop_domain import LoopAxis

Body = Callable[[Point], list[Statement]]

ONE = const(1, INDEX)


def end_of_run(runs: Runs, run: Expr, stop: Expr) -> Expr:
    stops = [stop, *(select(lt(run, at), at, stop) for at in runs.thresholds.values())]
    # A quotient by 0 never steps, and must not stall the loop.
    stops += [prim("max", at, add(run, 1)) for at in runs.steps.values()]
    return reduce(lambda a, b: prim("min", a, b), stops)


def _streaming_condition(body: Sequence[Statement]) -> Expr | None:
    for statement in body:
        if isinstance(statement, Store) and statement.stream and statement.address.stride is ONE:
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
    return any(address.count and address.stride is not ONE for address in addresses)


class VectorLoop:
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
                zero, turns = const(0, INDEX), const(unroll, INDEX)
                body: tuple[Statement, ...] = (Loop(slot, zero, turns, ONE, turn, unroll=True),)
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
