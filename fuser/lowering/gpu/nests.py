"""Nests on a GPU: threads join their states, one of them stores, and rows wait in shared memory."""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace

from fuser.analysis.indexing import Access, aligned
from fuser.ir.nodes import Scan
from fuser.ir.sizes import product, value_of
from fuser.kernel.expressions import Address, Expr, Memory
from fuser.kernel.primitives import TRUE, both, eq, lt, select
from fuser.kernel.statements import Declare, Effect, If, Statement
from fuser.lowering.accumulators import Accumulator, Reduction, Scanner
from fuser.lowering.frame import Frame
from fuser.lowering.gpu.accumulators import RowAccumulator, ShiftedAccumulator
from fuser.lowering.gpu.holding import Holding, builtin
from fuser.lowering.gpu.loops import ThreadLoops
from fuser.lowering.nests import NestLowering, position_of
from fuser.lowering.points import Point
from fuser.lowering.values import AtHand, Values, origin_of, store
from fuser.ops.reducers import State
from fuser.ops.values import from_parts, parts
from fuser.scheduling.gpu.sketch import threads_of
from fuser.scheduling.loop_domain import Parallel
from fuser.scheduling.schedule import Nest, Role, Schedule, Sink
from fuser.segmentation.storage import Storage


class ThreadNestLowering(NestLowering):
    _loops: ThreadLoops

    def __init__(
        self,
        nest: Nest,
        schedule: Schedule,
        storage: Storage,
        frame: Frame,
        loops: ThreadLoops,
        sources: AtHand,
        holding: Holding,
    ) -> None:
        self._holding, self._threads = holding, threads_of(nest)
        super().__init__(nest, schedule, storage, frame, loops, sources)
        # The threads that work on one turn of the outer loops together.
        self._team = next(filter(None, map(threads_of, schedule.nests)), [])

    def _reserve(self, frame: Frame) -> None:
        self._held: dict[Sink, list[Memory]] = {}
        for sink in () if self._schedule.held else self._sinks(Role.KEEP):
            if sink.tile:
                self._rows[sink.tensor] = self._reserve_tile(sink, frame)
            else:
                self._holding.reserve_row(sink, self._nest.domain)
        for sink in self._sinks(Role.KEEP) if self._schedule.held else ():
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

    def _tile_memory(self, sink: Sink, frame: Frame) -> tuple[Memory, ...]:
        """A tile that threads do not share is each one's own."""
        if self._threads:
            return super()._tile_memory(sink, frame)
        dtype, length = sink.tensor.dtype, value_of(product(sink.rooms))
        names = ["real", "imag"] if dtype.is_complex else ["tile"]
        return tuple(frame.local(f"{sink.tensor}_{n}", dtype.real.compute, length) for n in names)

    def statements(self, point: Point) -> list[Statement]:
        self._loops.rows = frozenset(point.bound)
        self._is_live, self._loops.is_live = self._loops.is_live, None
        self._endings: list[Statement] = []
        kept = {sink.tensor for sink in self._sinks(Role.KEEP)}
        self._holding.written -= kept
        body = super().statements(point)
        self._loops.is_live = self._is_live
        self._holding.written |= kept
        if self._threads and any(sink.tile for nest in self._schedule.nests for sink in nest.sinks):
            # The tile is whole, or has been read.
            return [*body, Effect("barrier")]
        if self._axes:
            # Threads with no turn take part in the joins too, with the state that they start from.
            declared = list(itertools.takewhile(lambda each: isinstance(each, Declare), body))
            return [*declared, *self._where_zero([], body[len(declared) :]), *self._endings]
        # Of the threads and blocks on a row, the first stores what the row has one of.
        firsts = [builtin(kind.value) for kind in self._team]
        if self._schedule.cluster:
            firsts.append(builtin("cluster_rank"))
        if self._schedule.chunk in self._schedule.outer.root:
            firsts.append(point.expression(point.known[self._schedule.chunk]))
        return self._where_zero(firsts, body)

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
        return Scanner(sink.tensor, lanes, bool(self._threads), blocked=False, start=start)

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
        self._endings += self._ending(sink, accumulator, point)
        return []

    def _ending(self, sink: Sink, accumulator: Accumulator, point: Point) -> list[Statement]:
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
            firsts = [builtin(kind.value) for kind in self._threads]
            return statements + lets + self._where_zero(firsts, stores)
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
        if not self._threads:
            return state
        if self._schedule.lockstep:
            along = "along_x" if self._threads == [Parallel.THREAD_X] else "along_y"
            return reduction.between_threads("across_block" if self._threads[1:] else along, state)
        along_row = "across_cluster" if self._schedule.cluster else "across_row"
        op = along_row if self._threads == [Parallel.THREAD_X] else "down_column"
        return reduction.between_threads(op, state)

    def _accumulators(self, sink: Sink, point: Point) -> list[Address]:
        if sink in self._held:
            return [self._holding.address(memory) for memory in self._held[sink]]
        return self._in_chunk(self._schedule.spilled[sink.tensor], sink, point)

    def _padded(self, point: Point, address: Address) -> Point:
        return point

    def _write(self, sink: Sink, point: Point, values: Values) -> list[Statement]:
        if sink.role is not Role.KEEP or sink.tile:
            return super()._write(sink, point, values)
        access = Access(sink.tensor, position_of(sink, point))
        if not self._schedule.held:
            pairs = zip(self._holding.in_row(point, access), parts(values.of(access)), strict=True)
            return [store(point, *pair, origin_of(sink.tensor)) for pair in pairs]
        if point.vector is None:
            return []
        pairs = zip(self._accumulators(sink, point), parts(values.of(access)), strict=True)
        stores: list[Statement] = [store(point, *pair, origin_of(sink.tensor)) for pair in pairs]
        self._holding.kept[access] = self._held[sink]
        return stores

    def _where_zero(self, indices: list[Expr], body: list[Statement]) -> list[Statement]:
        """And only in a thread that has a turn of the outer loops."""
        condition = functools.reduce(both, (eq(i, 0) for i in indices), self._is_live or TRUE)
        return body if condition is TRUE else [If(condition, tuple(body))]
