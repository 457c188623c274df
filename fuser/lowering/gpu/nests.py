"""Nests on a GPU: threads join their states, one of them stores, and rows wait in shared memory."""

from __future__ import annotations

import functools
from dataclasses import replace

from fuser.analysis.indexing import Access, aligned
from fuser.ir.nodes import Scan
from fuser.kernel.expressions import Address, Expr, Memory
from fuser.kernel.primitives import both, eq, lt, select
from fuser.kernel.statements import If, Statement
from fuser.lowering.accumulators import Accumulator, Reduction, Scanner
from fuser.lowering.frame import Frame
from fuser.lowering.gpu.accumulators import RowAccumulator, ShiftedAccumulator
from fuser.lowering.gpu.holding import Holding
from fuser.lowering.gpu.loops import ThreadLoops, builtin
from fuser.lowering.nests import NestLowering, position_of
from fuser.lowering.points import Point
from fuser.lowering.values import Sources, Values, origin_of, store
from fuser.ops.reducers import State
from fuser.ops.values import from_parts, parts
from fuser.scheduling.gpu.tuning import WARP
from fuser.scheduling.loop_domain import Parallel
from fuser.scheduling.schedule import JOINING, Nest, Role, Schedule, Sink
from fuser.segmentation.storage import Storage


def _threads_of(nest: Nest) -> Parallel | None:
    return next((axis.threads for axis in nest.domain.loops() if axis.threads), None)


def join_bytes(schedule: Schedule) -> int:
    """The start of shared memory, through which threads exchange their states."""
    needed = [0]
    for nest in schedule.nests:
        if threads := _threads_of(nest):
            places = WARP if threads is Parallel.THREAD_X else schedule.max_threads * schedule.lanes
            joined = (sink.tensor for sink in nest.sinks if sink.role in JOINING)
            needed += (8 * places * len(Reduction(tensor).identity) for tensor in joined)
    return max(needed)


class ThreadNestLowering(NestLowering):
    _loops: ThreadLoops

    def __init__(
        self,
        nest: Nest,
        schedule: Schedule,
        storage: Storage,
        frame: Frame,
        loops: ThreadLoops,
        sources: Sources,
        holding: Holding,
    ) -> None:
        self._holding, self._threads = holding, _threads_of(nest)
        super().__init__(nest, schedule, storage, frame, loops, sources)
        # The threads that work on one turn of the outer loops together.
        self._team = next(filter(None, map(_threads_of, schedule.nests)), None)

    def _reserve(self, frame: Frame) -> None:
        self._held: dict[Sink, list[Memory]] = {}
        for sink in self._sinks(Role.KEEP):
            dtype = sink.tensor.dtype
            self._held[sink] = [
                self._holding.reserve(f"{sink.tensor}_{name}", dtype.real.compute)
                for name in (["real", "imag"] if dtype.is_complex else ["row"])
            ]
        for sink in self._sinks(Role.ACCUMULATE) if self._schedule.held else ():
            self._held[sink] = [
                self._holding.reserve(f"{sink.tensor}_acc", part.dtype, volatile=True)
                for part in Reduction(sink.tensor).identity
            ]

    def statements(self, point: Point) -> list[Statement]:
        self._loops.rows = frozenset(point.bound)
        body = super().statements(point)
        if self._axes:
            return body
        # Of the threads and blocks on a row, the first stores what the row has one of.
        firsts = [builtin(self._team.value)] if self._team else []
        if self._schedule.cluster:
            firsts.append(builtin("cluster_rank"))
        if self._schedule.chunk in self._schedule.outer.root:
            firsts.append(point.expression(point.known[self._schedule.chunk]))
        return _where_zero(firsts, body)

    def _turn(self, body: list[Statement]) -> list[Statement]:
        return [*self._holding.take(), *body]

    def _accumulator(self, sink: Sink, point: Point, lanes: int) -> Accumulator:
        blocked = self._nest.block_loops > 0
        if form := self._schedule.shifted.get(sink.tensor):
            return ShiftedAccumulator(sink.tensor, form, blocked)
        if point.vector is None:
            return RowAccumulator(sink.tensor, blocked)
        return super()._accumulator(sink, point, lanes)

    def _scanner(self, sink: Sink, lanes: int) -> Scanner:
        before = self._sources.reduced.pop(sink.tensor, None)
        start = () if before is None else parts(before)
        return Scanner(sink.tensor, lanes, self._threads is not None, blocked=False, start=start)

    def _element(self, sink: Sink, point: Point, values: Values) -> State:
        form = self._schedule.shifted.get(sink.tensor)
        if form and sink.role is not Role.COMBINE:
            position = aligned(form.values, position_of(sink, point))
            return parts(values.of(Access(form.values, position)))
        state = super()._element(sink, point, values)
        if sink.role is Role.COMBINE and isinstance(sink.tensor.op, Scan):
            assert self._schedule.chunk
            chunks = (self._nest.domain.root[0], self._schedule.chunk)
            is_before = lt(*(point.expression(point.known[chunk]) for chunk in chunks))
            pairs = zip(state, Reduction(sink.tensor).identity, strict=True)
            return tuple(select(is_before, *pair) for pair in pairs)
        return state

    def _conclude(self, sink: Sink, accumulator: Accumulator, point: Point) -> list[Statement]:
        reduction = accumulator.reduction
        statements: list[Statement] = []
        reference: State = ()
        if not isinstance(accumulator, ShiftedAccumulator):
            state = accumulator.result(across_lanes=False)
        elif sink.role is Role.PARTIAL:
            largest = self._joined(accumulator.maximum, (accumulator.reference,))
            statements, reference = reduction.bind(largest, "_shift")
            state = accumulator.shifted_by(*reference)
        else:
            shift = self._schedule.shifted[sink.tensor].shift
            position = aligned(shift, position_of(self._of_row(sink), point))
            value = Values(point, self._sources).of(Access(shift, position))
            state = accumulator.shifted_by(*parts(value))
        state = self._joined(reduction, state)
        if sink.role is Role.PARTIAL:
            lets, state = reduction.bind(state)
            stores = self._deliver(self._of_row(sink), state + reference, point)
            firsts = [builtin(self._threads.value)] if self._threads else []
            return statements + lets + _where_zero(firsts, stores)
        if isinstance(sink.tensor.op, Scan):
            lets, state = reduction.bind(state, "_start")
            self._sources.reduced[sink.tensor] = from_parts(state)
            return lets
        return self._deliver(sink, state, point)

    def _of_row(self, sink: Sink) -> Sink:
        """The sink at the start of this nest's axes."""
        own = self._nest.domain.root
        return replace(sink, axes=tuple(None if axis in own else axis for axis in sink.axes))

    def _joined(self, reduction: Reduction, state: State) -> State:
        """The state of the whole nest, given this thread's."""
        if self._threads is None:
            return state
        along_row = "across_cluster" if self._schedule.cluster else "across_row"
        op = along_row if self._threads is Parallel.THREAD_X else "down_column"
        return reduction.between_threads(op, state)

    def _accumulators(self, sink: Sink, point: Point) -> list[Address]:
        if sink in self._held:
            return [self._holding.address(memory) for memory in self._held[sink]]
        return self._in_chunk(self._schedule.spilled[sink.tensor], sink, point)

    def _padded(self, point: Point) -> Point:
        return point

    def _write(self, sink: Sink, point: Point, values: Values) -> list[Statement]:
        if sink.role is not Role.KEEP:
            return super()._write(sink, point, values)
        if point.vector is None:
            return []
        access = Access(sink.tensor, position_of(sink, point))
        pairs = zip(self._accumulators(sink, point), parts(values.of(access)), strict=True)
        stores: list[Statement] = [store(point, *pair, origin_of(sink.tensor)) for pair in pairs]
        self._holding.kept[access] = self._held[sink]
        return stores


def _where_zero(indices: list[Expr], body: list[Statement]) -> list[Statement]:
    if not indices:
        return body
    return [If(functools.reduce(both, (eq(index, 0) for index in indices)), tuple(body))]
