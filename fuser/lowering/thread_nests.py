"""Nests on a GPU: threads join their states, one of them stores, and rows stay in registers."""

from __future__ import annotations

from collections.abc import Sequence

from fuser.analysis.algebra import ONE, Index
from fuser.analysis.indexing import Access
from fuser.dtypes import DataType
from fuser.ir.scalars import integer
from fuser.ir.sizes import value_of
from fuser.kernel.expressions import Address, Element, Expr, Load, Memory, Symbol, Variable
from fuser.kernel.primitives import const, convert, eq, splat
from fuser.kernel.statements import Assign, Declare, If, Let, Statement
from fuser.lowering.accumulators import Reduction
from fuser.lowering.frame import Frame
from fuser.lowering.loops import Loops
from fuser.lowering.nests import NestLowering, position_of
from fuser.lowering.points import Point
from fuser.lowering.thread_loops import builtin
from fuser.lowering.values import Sources, Values
from fuser.ops.reducers import State
from fuser.ops.values import Value, from_parts, parts
from fuser.scheduling.loop_domain import Parallel
from fuser.scheduling.schedule import Nest, Role, Schedule, Sink
from fuser.segmentation.storage import Storage

_WARP = 32


def _element(array: Variable, point: Point) -> Element:
    assert point.vector and point.vector.slot
    return Element(array.dtype, array.lanes, array, point.vector.slot)


def _assign(arrays: Sequence[Variable], values: Sequence[Expr], point: Point) -> Statement:
    targets = tuple(_element(array, point) for array in arrays)
    return Assign(targets, tuple(splat(value, point.lanes) for value in values))


def _declare(array: Variable) -> Statement:
    return Declare(array, const(0, array.dtype))


class RowRegisters:
    """The part of a row that one thread holds: inputs as they are in memory, and costly values.

    An element that it does not hold is read or computed again, so none has to be here.
    """

    def __init__(self, sources: Sources, slots: int) -> None:
        self.kept: dict[Access, tuple[Variable, ...]] = {}
        # The inputs that the current nest is the first to read.
        self.unread: list[tuple[Variable, Memory, Index]] = []
        # Names for what the current turn takes from the registers.
        self.lets: dict[Variable, Let] = {}
        self._inputs: dict[tuple[Memory, Index], Variable] = {}
        self._sources, self._slots = sources, slots
        sources.held = self._find

    def _find(self, point: Point, access: Access) -> Value | None:
        if point.vector is None or point.vector.slot is None:
            return None
        tensor = access.tensor
        arrays = self.kept.get(Access(tensor, access.position)) or self._input(point, access)
        for array in arrays:
            if array not in self.lets:
                symbol = Symbol(tensor.dtype.real.compute, array.lanes, f"t{tensor.name}")
                self.lets[array] = Let(symbol, convert(_element(array, point), symbol.dtype))
        return from_parts([self.lets[array].symbol for array in arrays]) if arrays else None

    def _input(self, point: Point, access: Access) -> tuple[Variable, ...]:
        """Inputs that are the same for every row stay in the caches instead."""
        tensor, location = access.tensor, self._sources.stored.get(access.tensor)
        if location is None or tensor.dtype.is_complex or point.vector is None:
            return ()
        memory = point.frame.memory(location.allocation)
        offset = location.layout.address(point.algebra, access.position)
        linear = offset.linear_in(point.vector.variable)
        if linear is None or linear[0] != ONE or not linear[1].variables or memory.written:
            return ()
        if (memory, offset) not in self._inputs:
            dtype = DataType.UInt8 if tensor.dtype is DataType.Bool else tensor.dtype
            array = Variable(dtype, point.lanes, f"{tensor}_row", self._slots)
            self._inputs[memory, offset] = array
            self.unread.append((array, memory, offset))
        return (self._inputs[memory, offset],)


class ThreadNestLowering(NestLowering):
    def __init__(
        self,
        nest: Nest,
        schedule: Schedule,
        storage: Storage,
        frame: Frame,
        loops: Loops,
        sources: Sources,
        registers: RowRegisters,
    ) -> None:
        self._registers = registers
        super().__init__(nest, schedule, storage, frame, loops, sources)
        # The threads that work on one turn of the outer loops together.
        axes = (axis for each in schedule.nests for axis in each.domain.loops())
        self._team = next((axis.threads for axis in axes if axis.threads), None)

    def _reserve(self, frame: Frame) -> None:
        lanes, slots = self._schedule.lanes, self._schedule.slots
        self._arrays: dict[Sink, tuple[Variable, ...]] = {}
        for sink in self._sinks(Role.KEEP):
            dtype = sink.tensor.dtype
            self._arrays[sink] = tuple(
                Variable(dtype.real.compute, lanes, f"{sink.tensor}_{name}", slots)
                for name in (["real", "imag"] if dtype.is_complex else ["row"])
            )
        for sink in self._sinks(Role.ACCUMULATE) if slots else ():
            self._arrays[sink] = Reduction(sink.tensor).variables("acc", lanes, slots)
        joined = self._sinks(Role.SCAN, Role.REDUCE, Role.PARTIAL, Role.COMBINE)
        if self._threads and joined:
            places = _WARP if self._threads is Parallel.THREAD_X else self._schedule.max_threads
            needed = (8 * places * len(Reduction(sink.tensor).identity) for sink in joined)
            frame.scratch_bytes = integer(max(value_of(frame.scratch_bytes), *needed))

    def statements(self, point: Point) -> list[Statement]:
        body = super().statements(point)
        if self._threads is None:
            return self._by_one_thread(body)
        kept = [array for sink in self._sinks(Role.KEEP) for array in self._arrays[sink]]
        return [*self._read_inputs(point), *map(_declare, kept), *body]

    def start_chunk(self, point: Point) -> list[Statement]:
        if not self._schedule.slots:
            return super().start_chunk(point)
        sinks = self._sinks(Role.ACCUMULATE)
        return [s for sink in sinks for s in Reduction(sink.tensor).declare(self._arrays[sink])]

    def _read_inputs(self, point: Point) -> list[Statement]:
        """A loop of its own, so that every load is under way before the first is needed."""
        unread, self._registers.unread = self._registers.unread, []

        def turn(point: Point) -> list[Statement]:
            assert point.vector
            within = (point.bound[point.vector.variable][1],)
            return [
                _assign([a], [Load(a.dtype, a.lanes, point.address(memory, offset), within)], point)
                for a, memory, offset in unread
            ]

        declared = [_declare(array) for array, _, _ in unread]
        return declared + self._loops.open(self._axes, point, turn) if unread else []

    def _by_one_thread(self, body: list[Statement]) -> list[Statement]:
        return [If(eq(builtin(self._team.value), 0), tuple(body))] if self._team else body

    def _turn(self, body: list[Statement]) -> list[Statement]:
        lets, self._registers.lets = self._registers.lets, {}
        return [*lets.values(), *body]

    def _joined(self, reduction: Reduction, state: State, point: Point) -> State:
        if self._threads is None:
            return state
        op = "across_row" if self._threads is Parallel.THREAD_X else "down_column"
        return reduction.between_threads(op, state)

    def _store_partial(self, sink: Sink, state: State, point: Point) -> list[Statement]:
        lets, state = Reduction(sink.tensor).bind(state)
        return lets + self._by_one_thread(super()._store_partial(sink, state, point))

    def _accumulators(self, sink: Sink, point: Point) -> list[Address]:
        return self._in_chunk(self._schedule.spilled[sink.tensor], sink, point)

    def _padded(self, point: Point) -> Point:
        return point

    def _read_columns(self, sink: Sink, point: Point) -> State:
        if sink not in self._arrays:
            return super()._read_columns(sink, point)
        return tuple(_element(array, point) for array in self._arrays[sink])

    def _write_columns(self, sink: Sink, state: State, point: Point) -> list[Statement]:
        if sink not in self._arrays:
            return super()._write_columns(sink, state, point)
        return [_assign(self._arrays[sink], state, point)]

    def _write(self, sink: Sink, point: Point, values: Values) -> list[Statement]:
        if sink.role is not Role.KEEP:
            return super()._write(sink, point, values)
        access = Access(sink.tensor, position_of(sink, point))
        statement = _assign(self._arrays[sink], parts(values.of(access)), point)
        self._registers.kept[access] = self._arrays[sink]
        return [statement]
