"""The forms of a CPU's vector loop: its runs, its whole vectors and its ragged end."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce

from fuser.kernel import statements
from fuser.kernel.expressions import Address, Expr, Symbol
from fuser.kernel.primitives import TRUE, add, const, lt, prim, select, sub
from fuser.kernel.statements import Let, Loop, Statement
from fuser.kernel.uses import used_by
from fuser.lowering.frame import INDEX
from fuser.lowering.narrow_lanes import in_narrow_lanes, narrow_sizes
from fuser.lowering.points import Point, RunCuts, VectorTurn
from fuser.lowering.unrolling import ONE, turn_index, unrolled
from fuser.scheduling.loop_domain import LoopAxis

Body = Callable[[Point], list[Statement]]


def end_of_run(runs: RunCuts, run: Expr, stop: Expr) -> Expr:
    stops = [stop, *(select(lt(run, at), at, stop) for at in runs.thresholds.values())]
    # A quotient by 0 never steps, and must not stall the loop.
    stops += [prim("max", at, add(run, 1)) for at in runs.steps.values()]
    return reduce(lambda a, b: prim("min", a, b), stops)


def _gathers(body: Sequence[Statement]) -> bool:
    """Whether a mask would make it move its lanes one by one."""
    addresses = (used for used in used_by(body) if isinstance(used, Address))
    return any(address.count and address.stride is not ONE for address in addresses)


class VectorLoop:
    """Whole vectors and then a partial one, for each run of the loop."""

    def __init__(
        self, index: Symbol, point: Point, vector: VectorTurn, loop: LoopAxis, body: Body
    ) -> None:
        self._index, self._vector, self._loop, self._body = index, vector, loop, body
        self._run = Symbol(INDEX, 1, "run")
        # A tile is staged in whole vectors of the usual lanes.
        self._may_narrow = point.frame.has_narrow_lanes and point.tile is None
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
            before = self._loops(start, middle, RunCuts(runs.start, {condition: False}))
            after = self._loops(middle, stop, RunCuts(runs.start, {condition: True}))
            return before + after

        run, end = self._run, Symbol(INDEX, 1, "run_end")
        body = (Let(end, end_of_run(runs, run, stop)), *self._loops(run, end, runs))
        return [statements.Runs(run, start, stop, end, body)]

    def _loops(
        self, start: Expr, stop: Expr, runs: RunCuts, length: int | None = None
    ) -> list[Statement]:
        index, lanes, loop = self._index, self._vector.lanes, self._loop
        first_slot = const(0, INDEX) if loop.unroll > 1 else None

        def lower(at: Expr, count: Expr | None, slot: Expr | None) -> tuple[Statement, ...]:
            vector = replace(self._vector, runs=runs, count=count, slot=slot)
            point = self._point.binding(vector.variable, at, index)
            return tuple(self._body(replace(point, vector=vector)))

        def whole(turns: int, first: Expr | None) -> Loop:
            step = turns * lanes
            if turns > 1:
                slot = Symbol(INDEX, 1, "u")
                turn = lower(turn_index(index, slot, lanes), None, slot)
                body = tuple(unrolled(slot, turns, turn))
                register = lanes * self._point.lane_type.itemsize
                if (
                    self._may_narrow
                    and narrow_sizes(turn)
                    and (narrow := in_narrow_lanes(lower(index, None, first_slot), register))
                ):
                    body, step = narrow.stores, narrow.lanes
                    self._point.frame.stand_ins |= narrow.vectors
            else:
                body = lower(index, None, first_slot)
            end = select(runs.whole, stop, start)
            self._point.frame.name(end, "whole_stop")
            return Loop(index, first, end, const(step, INDEX), body, reach=step)

        def partial(count: Expr, first: Expr | None, once: bool) -> Loop:
            self._point.frame.name(count, "count")
            body = lower(index, count, first_slot)
            return Loop(index, first, stop, const(lanes, INDEX), body, once=once)

        loops: list[Statement] = []
        # How many elements the loops so far leave, if that is known.
        left, at_most_one = length, prim("min", sub(stop, index), lanes)
        for turns in dict.fromkeys((max(loop.unroll, loop.copies), 1)):
            first = None if loops else start
            if turns == 1 and loop.masked and (left is None or left % lanes):
                rest = partial(at_most_one, first, once=False)
                if not _gathers(rest.body):
                    return [*loops, rest]
            if left is None or left >= turns * lanes:
                loops.append(made := whole(turns, first))
                left = left and left % made.reach
        first = None if loops else start
        if runs.whole is not TRUE:
            return [*loops, partial(at_most_one, first, once=False)]
        if left == 0:
            return loops
        count = sub(stop, index) if left is None else const(left, INDEX)
        return [*loops, partial(count, first, once=True)]
