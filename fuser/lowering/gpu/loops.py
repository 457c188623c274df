"""Loops on a GPU, whose turns are shared among blocks and threads.

A line is cut into vectors by its offset in an array, never by its address. So which thread adds
which elements does not depend on where the array lies.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from fuser.analysis import algebra
from fuser.analysis.algebra import Index, Var
from fuser.ir.domains import IterDomain
from fuser.kernel import statements
from fuser.kernel.expressions import Expr, Symbol
from fuser.kernel.primitives import TRUE, add, both, const, eq, le, lt, mul, neg, prim, select, sub
from fuser.kernel.statements import Break, Declare, Effect, If, Let, Loop, Statement
from fuser.lowering.frame import INDEX, since
from fuser.lowering.gpu.alignment import Alignment
from fuser.lowering.gpu.holding import (
    Ahead,
    Holding,
    InShared,
    arrays_of,
    builtin,
    requests_and_rest,
)
from fuser.lowering.loops import Loops, Opened
from fuser.lowering.points import Point, RunCuts, VectorTurn
from fuser.lowering.staging import Staging
from fuser.lowering.unrolling import ONE
from fuser.lowering.vector_loops import end_of_run
from fuser.scheduling.loop_domain import Parallel
from fuser.scheduling.schedule import Schedule
from fuser.segmentation.storage import Storage

_ZERO = const(0, INDEX)


def _scaled(value: Expr, lanes: int) -> Expr:
    return value if lanes == 1 else mul(value, lanes)


def _from(start: Expr, offset: Expr) -> Expr:
    return offset if start is _ZERO else add(start, offset)


class ThreadLoops(Loops):
    def __init__(
        self,
        schedule: Schedule,
        storage: Storage,
        staging: Staging,
        holding: Holding,
        alignment: Alignment | None,
    ) -> None:
        domains = [schedule.outer, *(nest.domain for nest in schedule.nests)]
        by_clusters = schedule.cluster is not None
        first = builtin("cluster_index" if by_clusters else "blockIdx.x")
        super().__init__(domains, first, builtin("cluster_count" if by_clusters else "gridDim.x"))
        self.staging = staging
        self._schedule, self._storage = schedule, storage
        self._holding, self._alignment = holding, alignment
        kinds = {leaf: kind for domain in domains for leaf, kind in domain.parallel.items()}
        self._peeled = {
            split.outer: split
            for leaf, split in self._by_inner.items()
            if kinds.get(leaf) is Parallel.PEELED
        }
        self._variables: dict[tuple[int, Index], Var] = {}
        # Along a peeled row: where its whole vectors start, or else the element at one of its ends.
        self._head: Expr = _ZERO
        self._at_end: Expr | None = None
        # The variables of the loops around the nest that is being lowered.
        self.rows: frozenset[Var] = frozenset()
        # In lockstep, whether this thread's turn of the outer loops exists. None inside a nest.
        self.is_live: Expr | None = TRUE if schedule.lockstep else None

    def _only_if(self, condition: Expr, block: Callable[[], list[Statement]]) -> list[Statement]:
        if (before := self.is_live) is None:
            return super()._only_if(condition, block)
        self.is_live = both(before, condition)
        body, self.is_live = block(), before
        return body

    def _variable(self, point: Point, extent: Index) -> Var:
        if not self._schedule.held:
            return Var(extent)
        # Every pass over a row gives a thread the same elements, so that they compare equal.
        return self._variables.setdefault((len(point.bound), extent), Var(extent))

    def _write(self, opened: Opened) -> list[Statement]:
        loop, index, point = opened.axis, opened.symbol, opened.point
        start, stop = opened.span.range
        if loop.threads:
            return self._shared(opened, loop.threads)
        match loop.parallel:
            case Parallel.TASK:
                tasks = point.expression(opened.span.variable.extent)
                return [Loop(index, start, tasks, stop, tuple(opened.body(point)))]
            case Parallel.CLUSTER:
                return opened.body(
                    point.binding(opened.span.variable, builtin("cluster_rank"), index)
                )
            case Parallel.TILE:
                row = Let(index, add(start, builtin("threadIdx.y")))
                return [row, If(lt(index, stop), tuple(opened.body(point)))]
            case Parallel.PEELED if self._at_end:
                return [Let(index, self._at_end), *opened.body(point)]
            case Parallel.PEELED:
                return [Let(index, _from(self._head, start)), *self._vector(opened, None)]
            case Parallel.SHIFTED:
                return self._shifted(opened)
        if loop.lanes > 1:
            return [Let(index, start), *self._turn(opened)]
        if loop.copies > 1:
            return self._stepping(opened, start, stop, ONE)
        return super()._write(opened)

    def _shared(self, opened: Opened, along: Parallel) -> list[Statement]:
        loop, index, (start, stop) = opened.axis, opened.symbol, opened.span.range
        thread = builtin(along.value)
        threads = builtin(along.value.replace("threadIdx", "blockDim"))
        if loop.steps is Parallel.TASK:
            task, tasks = self._tasks
            thread, threads = add(mul(task, threads), thread), mul(tasks, threads)
        own, step = _scaled(thread, loop.lanes), _scaled(threads, loop.lanes)
        if self.is_live is not None and loop.steps:
            return self._only_if(
                lt(index, stop), lambda: self._stepping(opened, start, stop, step, own)
            )
        if self.is_live is not None:
            body = self._only_if(lt(index, opened.limit), lambda: self._turn(opened))
            return [Let(index, _from(start, own)), *body]
        if loop.steps is None:
            first, turn = Let(index, _from(start, own)), tuple(self._turn(opened))
            is_whole = start is _ZERO and loop.lanes == 1 and opened.span.whole is loop.axis.extent
            return (
                [first, *turn]
                if loop.lockstep or is_whole
                else [first, If(lt(index, opened.limit), turn)]
            )
        if loop.lockstep:
            return self._stepping(opened, start, stop, step, own)

        ends: list[Statement] = []
        if (vectors := self._whole_axis(loop.axis)) in self._peeled and not self._alignment:
            count, ends = self._peel(opened, vectors, own, step)
            stop = count if loop.axis is vectors else prim("min", stop, count)
            opened.point.frame.name(stop, "vector_stop")
        if self._schedule.held and along is Parallel.THREAD_X:
            return self._along_held_row(opened, _from(start, own), stop, step, ends)
        return [*ends, *self._stepping(opened, _from(start, own), stop, step)]

    def _along_held_row(
        self, opened: Opened, first: Expr, stop: Expr, step: Expr, ends: list[Statement]
    ) -> list[Statement]:
        """The row's ends come from global memory, while its fetches are under way."""
        index, start, frame = opened.symbol, opened.span.start, opened.point.frame
        assert self._schedule.held
        origin = since(
            mul(builtin("threadIdx.y"), frame.extent(self._schedule.held.vectors)), start
        )
        place = mul(add(origin, index), self._schedule.lanes)
        for value, name in ((place, "place"), (start, "part_start"), (origin, "origin")):
            frame.name(value, name)
        with self._in(InShared(place, self.rows)):
            fetches, rest = requests_and_rest(self._turn(opened))
        using = Loop(index, first, stop, step, rest)
        if not fetches:
            return [*ends, using]
        return [Loop(index, first, stop, step, fetches), *ends, Effect("await"), using]

    def _stepping(
        self, opened: Opened, start: Expr, stop: Expr, step: Expr, own: Expr | None = None
    ) -> list[Statement]:
        """With `own`, the threads take each step together, at that distance from its start."""
        index, turns = opened.symbol, opened.axis.copies
        base, turn = Symbol(INDEX, 1, "base"), Symbol(INDEX, 1, "u")
        with self._in(Ahead(turn, turns) if turns > 1 else self._holding.turn):
            body = tuple(self._turn(opened))
        requests, rest = requests_and_rest(body, turn) if turns > 1 else ((), body)
        if not requests:
            if own is None:
                return [Loop(index, start, stop, step, body)]
            return [Loop(base, start, stop, step, (Let(index, add(base, own)), *body))]

        at = add(base, turn if step is ONE else mul(turn, step))
        head, first = Let(index, at if own is None else add(at, own)), index if own is None else at

        def each(*part: Statement) -> Loop:
            return Loop(turn, _ZERO, const(turns, INDEX), ONE, (head, *part), unroll=True)

        # No branch is around the rest, or what is the same in each turn would stay inside it.
        loops = each(If(lt(first, stop), requests)), each(If(le(stop, first), (Break(),)), *rest)
        stride = const(turns, INDEX) if step is ONE else mul(step, turns)
        body = (*map(Declare, arrays_of(requests)), *loops)
        return [Loop(base, start, stop, stride, body)]

    @contextmanager
    def _in(self, turn: InShared | Ahead | None) -> Iterator[None]:
        outer, self._holding.turn = self._holding.turn, turn
        yield
        self._holding.turn = outer

    def _whole_axis(self, axis: IterDomain) -> IterDomain:
        while axis in self._by_inner:
            axis = self._by_inner[axis].source
        return axis

    def _shift(
        self,
        point: Point,
        vectors: IterDomain,
        of: Callable[[Expr], Expr],
        along: Var | None = None,
    ) -> Expr:
        """The low bits of `of` the offset at which a line starts in the lead array."""
        shift = self._schedule.shifts.get(vectors)
        if shift and self._alignment:
            # Or else the line has a spare vector.
            self._alignment.assume_whole(shift.most)
        if shift is None or self._alignment:
            return _ZERO
        indices = (point.known.get(axis) if axis else None for axis in shift.lead.axes)
        position = tuple(i if i and along not in i.variables else algebra.ZERO for i in indices)
        _, offset = point.element(self._storage.locations[shift.lead.tensor], position)
        return prim("and", of(point.expression(offset)), point.frame.extent(shift.most))

    def _peel(
        self, opened: Opened, vectors: IterDomain, own: Expr, step: Expr
    ) -> tuple[Expr, list[Statement]]:
        """How many whole vectors a row has, and the loop over the elements around them."""
        point, frame, lanes = opened.point, opened.point.frame, self._schedule.lanes
        length = frame.extent(self._peeled[vectors].source.extent)
        head = self._shift(point, vectors, neg)
        self._head = head = head if head is _ZERO else prim("min", head, length)
        count = prim("shr", since(length, head), lanes.bit_length() - 1)
        inside, end = mul(count, lanes), Symbol(INDEX, 1, "end")
        # They go with the first of the row's parts, chunks or blocks of turns.
        ends = sub(length, inside)
        if opened.span.start is not _ZERO:
            ends = select(eq(opened.span.start, 0), ends, 0)
        for value, name in ((head, "head"), (count, "whole_vectors"), (ends, "ends")):
            frame.name(value, name)
        tail = add(end, inside)
        self._at_end = tail if head is _ZERO else select(lt(end, head), end, tail)
        body = opened.body(point.binding(opened.span.variable, _ZERO, opened.symbol))
        self._at_end = None
        return count, [Loop(end, own, ends, step, tuple(body))]

    def _shifted(self, opened: Opened) -> list[Statement]:
        index, start, lanes = opened.symbol, opened.span.start, opened.axis.lanes
        vectors = self._by_inner[opened.axis.axis].outer
        shift = self._shift(opened.point, vectors, lambda offset: offset, opened.span.variable)
        if shift is _ZERO:
            return [Let(index, start), *self._turn(opened)]
        first = sub(start, shift)
        opened.point.frame.name(shift, "shift")
        count = sub(prim("min", add(first, lanes), opened.limit), index)
        turn = tuple(self._vector(opened, count))
        head = Let(index, prim("max", first, 0))
        return [head, *turn] if self._in_lockstep(opened) else [head, If(lt(0, count), turn)]

    def _in_lockstep(self, opened: Opened) -> bool:
        domains = (self._schedule.outer, *(nest.domain for nest in self._schedule.nests))
        return opened.axis.lockstep or any(
            d.lockstep and opened.axis.axis in d.leaves for d in domains
        )

    def _turn(self, opened: Opened) -> list[Statement]:
        """One turn, at the loop's index."""
        if opened.runs is None:
            return opened.body(opened.point)
        lanes = opened.axis.lanes
        whole = self._alignment or (opened.length is not None and opened.length % lanes == 0)
        if whole and not self._in_lockstep(opened):
            return self._vector(opened, None)
        return self._vector(opened, prim("min", sub(opened.limit, opened.symbol), lanes))

    def _vector(self, opened: Opened, count: Expr | None) -> list[Statement]:
        """The body for one vector, of which `count` lanes are in range."""
        index, lanes, runs = opened.symbol, opened.axis.lanes, opened.runs
        assert runs is not None

        def lower(at: Symbol, vector: VectorTurn) -> list[Statement]:
            point = opened.point.binding(runs.start, at, at).binding(opened.span.variable, at, at)
            point.frame.name(vector.count, "count")
            return opened.body(replace(point, vector=vector))

        if self._alignment:
            self._alignment.assume_whole(opened.span.whole)
        runs.allowed = not self._schedule.held and not self._in_lockstep(opened)
        vector = VectorTurn(opened.span, lanes, runs, count)
        plain = lower(index, vector)
        if not runs.steps and not runs.thresholds:
            return plain
        if self._alignment and self._alignment.assume_uncut(vector):
            return plain
        run, end, cuts = Symbol(INDEX, 1, "run"), Symbol(INDEX, 1, "run_end"), RunCuts(runs.start)
        with self._in(None):
            body = lower(run, VectorTurn(opened.span, lanes, cuts, sub(end, run)))
        last = add(index, count or lanes)
        return [
            statements.Runs(run, index, last, end, (Let(end, end_of_run(cuts, run, last)), *body))
        ]
