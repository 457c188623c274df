"""Loops on a GPU, whose turns are shared among blocks and threads.

A thread takes one vector at a time, with a count of the lanes that are in range, so one body
serves whole vectors and ragged ends.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fuser.analysis.algebra import Index, Var
from fuser.kernel import statements
from fuser.kernel.expressions import Const, Expr, Prim, Symbol
from fuser.kernel.primitives import add, const, le, lt, mul, prim, sub
from fuser.kernel.statements import Break, If, Let, Loop, Statement
from fuser.lowering.frame import INDEX
from fuser.lowering.loops import Loops, Opened
from fuser.lowering.points import Runs, Vector
from fuser.lowering.staging import SharedStaging
from fuser.lowering.vector_loops import end_of_run
from fuser.scheduling.loop_domain import LoopAxis, LoopDomain, Parallel
from fuser.scheduling.schedule import Schedule


def builtin(name: str) -> Expr:
    return Prim(INDEX, 1, "builtin", (), name)


def _threads(along: Parallel) -> tuple[Expr, Expr]:
    """This thread's place in its block, and the block's size."""
    return builtin(along.value), builtin(along.value.replace("threadIdx", "blockDim"))


def _scaled(value: Expr, lanes: int) -> Expr:
    return value if lanes == 1 else mul(value, lanes)


def _from(start: Expr, offset: Expr) -> Expr:
    return offset if isinstance(start, Const) and start.value == 0 else add(start, offset)


class ThreadLoops(Loops):
    def __init__(self, domains: Sequence[LoopDomain], schedule: Schedule) -> None:
        super().__init__(domains, builtin("blockIdx.x"), builtin("gridDim.x"))
        self._schedule = schedule
        self.staging = SharedStaging(schedule.tiles)
        self._along_row: Var | None = None

    def _variable(self, loop: LoopAxis, extent: Index) -> Var:
        if loop.steps is not Parallel.SLOT:
            return Var(extent)
        # Every pass over a row gives a thread the same elements, so that they compare equal.
        self._along_row = self._along_row or Var(extent)
        return self._along_row

    def _write(self, opened: Opened) -> list[Statement]:
        loop, index, (start, stop) = opened.axis, opened.symbol, opened.span.range
        if loop.parallel is Parallel.TASK:
            tasks = opened.point.expression(opened.span.variable.extent)
            return [Loop(index, start, tasks, stop, tuple(opened.body(opened.point)))]
        if loop.parallel is Parallel.TILE:
            return self._tile(opened)
        if loop.threads:
            return self._shared(opened, loop.threads)
        if loop.lanes > 1:
            return [Let(index, start), *self._turn(opened)]
        return super()._write(opened)

    def _tile(self, opened: Opened) -> list[Statement]:
        index, (top, bottom) = opened.symbol, opened.span.range
        row = Let(index, add(top, builtin("threadIdx.y")))
        return [row, If(lt(index, bottom), tuple(opened.body(opened.point)))]

    def _shared(self, opened: Opened, along: Parallel) -> list[Statement]:
        loop, index, (start, stop) = opened.axis, opened.symbol, opened.span.range
        thread, threads = _threads(along)
        if loop.steps is Parallel.TASK:
            thread = add(mul(builtin("blockIdx.x"), threads), thread)
            threads = mul(builtin("gridDim.x"), threads)
        own, step = _scaled(thread, loop.lanes), _scaled(threads, loop.lanes)

        if loop.steps is Parallel.SLOT:
            slot = Symbol(INDEX, 1, "slot")
            first = Let(index, _scaled(add(mul(slot, threads), thread), loop.lanes))
            body = (first, If(le(stop, index), (Break(),)), *self._turn(opened, slot))
            zero, slots, one = (const(number, INDEX) for number in (0, self._schedule.slots, 1))
            return [Loop(slot, zero, slots, one, body, unroll=True)]
        turn = tuple(self._turn(opened))
        if loop.steps is None:
            first = Let(index, _from(start, own))
            return [first, *turn] if loop.lockstep else [first, If(lt(index, opened.limit), turn)]
        if loop.lockstep:
            base = Symbol(INDEX, 1, "base")
            return [Loop(base, start, stop, step, (Let(index, add(base, own)), *turn))]
        return [Loop(index, _from(start, own), stop, step, turn)]

    def _turn(self, opened: Opened, slot: Expr | None = None) -> list[Statement]:
        """One turn, at the loop's index."""
        loop, index, runs = opened.axis, opened.symbol, opened.runs
        if runs is None:
            return opened.body(opened.point)

        def lower(at: Symbol, count: Expr | None, runs: Runs) -> list[Statement]:
            vector = Vector(opened.span, loop.lanes, runs, count, slot)
            point = opened.point.binding(runs.start, at, at).binding(opened.span.variable, at, at)
            point.frame.name(count, "count")
            return opened.body(replace(point, vector=vector))

        count = prim("min", sub(opened.limit, index), loop.lanes)
        whole = opened.length is not None and opened.length % loop.lanes == 0 and not loop.lockstep
        runs.allowed = slot is None and not loop.lockstep
        plain = lower(index, None if whole else count, runs)
        if not runs.steps and not runs.thresholds:
            return plain
        run, end, cuts = Symbol(INDEX, 1, "run"), Symbol(INDEX, 1, "run_end"), Runs(runs.start)
        body = lower(run, sub(end, run), cuts)
        last = add(index, loop.lanes if whole else count)
        return [
            statements.Runs(run, index, last, end, (Let(end, end_of_run(cuts, run, last)), *body))
        ]
