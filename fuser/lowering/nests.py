"""Lower one nest: its loops, and what each of its sinks does inside and around them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from fuser.analysis.algebra import ZERO
from fuser.analysis.indexing import Access, Position, aligned, replaced, row_major
from fuser.dtypes import DataType
from fuser.ir.domains import IterDomain
from fuser.ir.nodes import Scatter, TensorView
from fuser.ir.scalars import FALSE, Scalar, apply, integer
from fuser.ir.sizes import product, times
from fuser.kernel.expressions import Address, Expr, Load, Memory
from fuser.kernel.primitives import eq, lane, select, splat
from fuser.kernel.statements import If, Prefetch, Statement, Store
from fuser.lowering.accumulators import Accumulator, Reduction, Scanner, Search
from fuser.lowering.frame import Frame, recast
from fuser.lowering.loops import Loops
from fuser.lowering.pairs import interleaved
from fuser.lowering.points import Point
from fuser.lowering.tiles import Kept
from fuser.lowering.unrolling import ONE
from fuser.lowering.values import (
    AtHand,
    Values,
    load,
    origin_of,
    part_offsets,
    store,
)
from fuser.ops.lower import lower_op
from fuser.ops.reducers import State
from fuser.ops.values import from_parts, parts
from fuser.scheduling.choices import round_up
from fuser.scheduling.loop_domain import Parallel
from fuser.scheduling.nesting import points
from fuser.scheduling.schedule import Nest, Role, Schedule, Sink, reducer_of
from fuser.segmentation.storage import Location, Storage

_IN_REGISTERS = (Role.REDUCE, Role.PARTIAL, Role.COMBINE)


def position_of(sink: Sink, point: Point) -> Position:
    return tuple(point.known[axis] if axis else ZERO for axis in sink.axes)


def _scratch(tensor: TensorView, kind: str, length: Scalar, frame: Frame) -> tuple[Memory, ...]:
    names = ["real", "imag"] if tensor.dtype.is_complex else [kind]
    return tuple(frame.reserve(f"{tensor}_{n}", tensor.dtype.real.compute, length) for n in names)


class NestLowering:
    def __init__(
        self,
        nest: Nest,
        schedule: Schedule,
        storage: Storage,
        frame: Frame,
        loops: Loops,
        sources: AtHand,
    ) -> None:
        self._nest, self._schedule, self._storage = nest, schedule, storage
        self._loops, self._sources = loops, sources
        self._axes = nest.domain.loops()
        self._own_lanes = max((axis.lanes for axis in self._axes), default=1)
        # With lanes across rows, each element of a row in scratch is a whole vector.
        self._row_lanes = max((axis.lanes for axis in schedule.outer.loops()), default=1)
        self._rows: dict[TensorView, Kept] = {}
        self._reserve(frame)
        self.children: list[NestLowering] = []

    @property
    def _padded_length(self) -> Scalar:
        """Of a row in scratch, whose last vector is then stored with no mask."""
        length = times(points(self._nest.domain), integer(self._row_lanes))
        return apply("add", length, self._schedule.lanes - 1)

    def _reserve(self, frame: Frame) -> None:
        for sink in self._sinks(Role.KEEP, Role.CONTRACT):
            self._rows[sink.tensor] = (self._reserve_tile if sink.tile else self._reserve_row)(
                sink, frame
            )
        length = self._padded_length
        self._columns = {
            sink.tensor: [
                frame.reserve(f"{sink.tensor}_acc", part.dtype, length, volatile=True)
                for part in Reduction(sink.tensor).identity
            ]
            for sink in self._sinks(Role.ACCUMULATE)
        }

    def _take_tiles(self) -> None:
        if self._nest.tiles is not None:
            self._sources.kept = dict(map(self._sources.tiles.__getitem__, self._nest.tiles))

    def statements(self, point: Point) -> list[Statement]:
        self._take_tiles()
        across = self._own_lanes > 1
        lanes = max(point.lanes, self._own_lanes)
        blocks = self._nest.block_loops
        accumulators = {s: self._accumulator(s, point, lanes) for s in self._sinks(*_IN_REGISTERS)}
        searches = any(isinstance(each, Search) for each in accumulators.values())
        scanners = {sink: self._scanner(sink, lanes) for sink in self._sinks(Role.SCAN)}

        def turn(point: Point) -> list[Statement]:
            values = Values(point, self._sources)
            body = self._run_children(point)
            for sink in self._nest.sinks:
                if sink in scanners:
                    value = values.operand(sink.tensor, position_of(sink, point))
                    steps, values.scanned[sink.tensor] = scanners[sink].step(point, value, across)
                    body += steps
                elif sink in accumulators:
                    state = self._element(sink, point, values)
                    body.append(accumulators[sink].update(point, state, across))
                elif sink.role is Role.PREFETCH:
                    body += self._prefetch(sink, point)
                else:
                    body += self._write(sink, point, values)
            return self._turn(body)

        def block(point: Point) -> list[Statement]:
            body = self._loops.open(self._axes[blocks:], point, turn)
            ends = [s for each in accumulators.values() for s in each.end_block()]
            ends += [s for each in scanners.values() if blocks for s in each.end_block()]
            if blocks == 1 and ends and not searches:
                # Most rows are one block, and a result takes in what its last block leaves.
                ends = [If(point.has_next_turn, tuple(ends))]
            return body + ends

        statements = [s for each in accumulators.values() for s in each.declare()]
        statements += [s for each in scanners.values() for s in each.declare()]
        statements += self._loops.open(self._axes[:blocks], point, block)
        for sink, accumulator in accumulators.items():
            statements += self._conclude(sink, accumulator, point)
        self._sources.kept.update(self._rows)
        return statements

    def _run_children(self, point: Point) -> list[Statement]:
        """What they leave in registers lasts for this turn."""
        body = [statement for child in self.children for statement in child.statements(point)]
        for sink in (sink for child in self._nest.children for sink in child.sinks):
            self._sources.reduced.pop(sink.tensor, None)
        return body

    def _accumulator(self, sink: Sink, point: Point, lanes: int) -> Accumulator:
        unroll = max((axis.unroll for axis in self._axes), default=1)
        if self._nest.in_order and reducer_of(sink.tensor).positional:
            return Search(sink.tensor, point, lanes, unroll)
        return Accumulator(sink.tensor, lanes, unroll, blocked=self._nest.block_loops > 0)

    def _scanner(self, sink: Sink, lanes: int) -> Scanner:
        return Scanner(sink.tensor, lanes, threaded=False, blocked=self._nest.in_order)

    def _conclude(self, sink: Sink, accumulator: Accumulator, point: Point) -> list[Statement]:
        return self._deliver(sink, accumulator.result(self._own_lanes > 1), point)

    def _deliver(self, sink: Sink, state: State, point: Point) -> list[Statement]:
        """Store the state of a whole nest, or make its result known to those that follow."""
        reduction = Reduction(sink.tensor)
        if sink.role is Role.PARTIAL:
            pairs = zip(self._partials(sink, point), state, strict=True)
            return [store(point, *pair, reduction.origin) for pair in pairs]
        lets, result = reduction.bind(parts(reduction.reducer.finish(state, reduction.dtype)))
        self._sources.reduced[sink.tensor] = from_parts(result)
        return lets

    def _turn(self, body: list[Statement]) -> list[Statement]:
        """One turn of the innermost loop, given what its sinks do."""
        return body

    def start_chunk(self, point: Point) -> list[Statement]:
        """Clear the accumulators of the column reductions."""

        def clear(sink: Sink, point: Point) -> list[Statement]:
            padded = self._padded(point, self._accumulators(sink, point)[0])
            return self._write_columns(sink, Reduction(sink.tensor).identity, padded)

        return self._over_columns(point, clear, padded=True)

    def end_block(self, point: Point) -> list[Statement]:
        """Move the accumulators of the column reductions into the chunk's partial results."""
        # A chunk's first block finds nothing there, and is often the only one.
        is_first = point.is_first_turn
        point.frame.name(is_first, "is_first")

        def flush(sink: Sink, point: Point) -> list[Statement]:
            reduction, partials = Reduction(sink.tensor), self._partials(sink, point)
            pairs = zip(partials, reduction.identity, strict=True)
            lets, before = reduction.bind([select(is_first, i, load(point, a)) for a, i in pairs])
            total, carried = reduction.flushed(before, self._read_columns(sink, point))
            stores = (
                store(point, *pair, reduction.origin) for pair in zip(partials, total, strict=True)
            )
            return [*lets, *stores, *self._write_columns(sink, carried, point)]

        return self._over_columns(point, flush, padded=False)

    def _over_columns(
        self, point: Point, each: Callable[[Sink, Point], list[Statement]], padded: bool
    ) -> list[Statement]:
        """A `padded` row has no ragged end to give a loop of its own."""

        def turn(point: Point) -> list[Statement]:
            return [s for sink in self._sinks(Role.ACCUMULATE) for s in each(sink, point)]

        plain = [axis._replace(unroll=1, copies=1, masked=padded) for axis in self._axes]
        # A loop inside the vector loop walks rows, which have no accumulators of their own.
        while self._own_lanes > 1 and plain[-1].lanes == 1:
            plain.pop()
        return self._loops.open(plain, point, turn) if self._nest.has(Role.ACCUMULATE) else []

    def _sinks(self, *roles: Role) -> list[Sink]:
        return [sink for sink in self._nest.sinks if sink.role in roles]

    def _reserve_row(self, sink: Sink, frame: Frame) -> Kept:
        length, axes = self._padded_length, map(sink.axes.index, self._nest.domain.root)
        layout: list[tuple[int | IterDomain, Scalar]] = [(n, sink.tensor.shape[n]) for n in axes]
        abreast = None
        for loop in self._schedule.outer.loops():
            if loop.parallel is Parallel.ABREAST:
                room = round_up(length, self._schedule.lanes)
                abreast, length = (loop.axis, room), times(room, loop.axis.extent)
        vectors = self._schedule.outer.copies if self._row_lanes > 1 else 0
        length = times(length, integer(vectors or 1))
        return Kept(_scratch(sink.tensor, "row", length, frame), layout, vectors, abreast=abreast)

    def _reserve_tile(self, sink: Sink, frame: Frame) -> Kept:
        tensor, tile, tiles = sink.tensor, sink.tile, self._sources.tiles
        assert tile
        rooms, over = sink.rooms, tile.over and tiles[tile.over][1].memories
        memories = over or self._tile_memory(sink, frame)
        axes = enumerate(sink.result.axes)
        parts = [(n, axis) for n, axis in axes if axis and n not in tile.layout]
        kept = Kept(memories, [*zip(tile.layout, rooms, strict=True)], parts=parts)
        tiles[tile] = tensor, kept
        return kept

    def _tile_memory(self, sink: Sink, frame: Frame) -> tuple[Memory, ...]:
        return _scratch(sink.tensor, "tile", product(sink.rooms), frame)

    def _element(self, sink: Sink, point: Point, values: Values) -> State:
        """What one turn adds to a reduction."""
        if sink.role is Role.COMBINE:
            return tuple(load(point, address) for address in self._partials(sink, point))
        tensor, position = sink.tensor, position_of(sink, point)
        reduction = Reduction(tensor)
        place = None
        if reduction.reducer.positional:
            pairs = [
                pair for pair in zip(tensor.root, position, strict=True) if pair[0].is_reduction
            ]
            flat = row_major(point.algebra, *zip(*pairs, strict=True))
            place = recast(point.expression(flat), DataType.Int)
        return reduction.reducer.start(values.operand(tensor, position), place, reduction.dtype)

    def _partials(self, sink: Sink, point: Point) -> list[Address]:
        return self._in_chunk(self._schedule.partials[sink.tensor], sink, point)

    def _chunk(self, sink: Sink) -> IterDomain | None:
        return self._nest.domain.root[0] if sink.role is Role.COMBINE else self._schedule.chunk

    def _in_chunk(self, arrays: tuple[Location, ...], sink: Sink, point: Point) -> list[Address]:
        chunk = self._chunk(sink)
        assert chunk is not None
        position = (point.known[chunk], *position_of(sink.result, point))
        return [point.address(*point.element(array, position)) for array in arrays]

    def _accumulators(self, sink: Sink, point: Point) -> list[Address]:
        root = self._nest.domain.root
        offset = row_major(point.algebra, root, (point.known[axis] for axis in root))
        return [point.address(memory, offset) for memory in self._columns[sink.tensor]]

    def _padded(self, point: Point, address: Address) -> Point:
        """For whole vectors of a row in scratch. The spare lanes may be those of the next row.

        A row's padding has room only for lanes that are side by side.
        """
        if point.vector is None or address.stride is not ONE:
            return point
        return replace(point, vector=replace(point.vector, count=None))

    def _read_columns(self, sink: Sink, point: Point) -> State:
        return tuple(load(point, address) for address in self._accumulators(sink, point))

    def _write_columns(self, sink: Sink, state: State, point: Point) -> list[Statement]:
        pairs = zip(self._accumulators(sink, point), state, strict=True)
        return [store(point, *pair, origin_of(sink.tensor)) for pair in pairs]

    def _write(self, sink: Sink, point: Point, values: Values) -> list[Statement]:
        tensor, position = sink.tensor, position_of(sink, point)
        stream = None
        if sink.role is Role.SCATTER:
            addresses, stored = self._scatter(tensor, position, point, values)
        elif sink.role is Role.ACCUMULATE:
            reduction = Reduction(tensor)
            element = reduction.masked(point, self._element(sink, point, values))
            padded = self._padded(point, self._accumulators(sink, point)[0])
            state = reduction.combine(self._read_columns(sink, padded), element)
            return self._write_columns(sink, state, padded)
        else:
            stored = parts(values.of(Access(tensor, position)))
            if sink.role is Role.KEEP:
                addresses = self._rows[tensor].addresses(point, position)
                # Out of order, the spare lanes would spoil a row that is written already.
                if not sink.tile and self._nest.is_row_major:
                    padded = self._padded(point, addresses[0])
                    addresses = self._rows[tensor].addresses(padded, position)
            elif staged := self._staged(tensor, position, point):
                addresses = [staged]
            else:
                addresses = self._addresses(tensor, position, point)
                stream = self._streaming(point)
        pairs = zip(addresses, stored, strict=True)
        stores: list[Statement] = [store(point, *pair, origin_of(tensor), stream) for pair in pairs]
        return interleaved(stores[:1], stores[1:]) if tensor.dtype.is_complex else stores

    def _prefetch(self, sink: Sink, point: Point) -> list[Statement]:
        if point.vector is None or point.vector.count is not None:
            return []
        rows = self._schedule.outer.root[-1]
        pairs = zip(sink.axes, position_of(sink, point), strict=True)
        next_row = tuple(index + int(axis is rows) for axis, index in pairs)
        address = self._addresses(sink.tensor, next_row, point)[0]
        return [Prefetch(address.memory, address.offset)] if address.offset.lanes == 1 else []

    def _streaming(self, point: Point) -> Expr | None:
        condition = self._schedule.streaming
        whole = point.vector is not None and point.vector.count is None
        if condition is FALSE or not whole:
            return None
        stream = point.frame.real(condition)
        point.frame.name(stream, "stream")
        return stream

    def _staged(self, tensor: TensorView, position: Position, point: Point) -> Address | None:
        if point.tile is None or tensor.dtype.is_complex:
            return None
        memory, offset = point.element(self._storage.locations[tensor], position)
        return self._sources.staging.address(point, memory, offset, position, stored=True)

    def _addresses(self, tensor: TensorView, position: Position, point: Point) -> list[Address]:
        memory, offset = point.element(self._storage.locations[tensor], position)
        return [point.address(memory, part) for part in part_offsets(offset, tensor.dtype)]

    def _target(self, tensor: TensorView, position: Position, values: Values) -> Position:
        """Of a scatter's update."""
        assert isinstance(tensor.op, Scatter)
        dim, indices = tensor.op.dim, tensor.producers[1]
        at = Access(indices, aligned(indices, position))
        index = values.checked_index(tensor, values.of(at), at, tensor.shape[dim])
        return replaced(position, dim, index)

    def _scatter(
        self, tensor: TensorView, position: Position, point: Point, values: Values
    ) -> tuple[list[Address], tuple[Expr, ...]]:
        assert isinstance(tensor.op, Scatter)
        addresses = self._addresses(tensor, self._target(tensor, position, values), point)
        value = values.operand(tensor, position, 2)
        if tensor.op.accumulate:
            old = from_parts([load(point, address) for address in addresses])
            value = lower_op("add", [old, value], [tensor.dtype] * 2, tensor.dtype)
        return addresses, parts(value)


class SideBySideLowering(NestLowering):
    """With lanes across rows, each column has a vector of accumulators, which a flush folds."""

    def _accumulators(self, sink: Sink, point: Point) -> list[Address]:
        root = self._nest.domain.root
        column = row_major(point.algebra, root, (point.known[axis] for axis in root))
        offset, step = point.expression(column * self._row_lanes), ONE
        return [Address(memory, offset, step, None, None) for memory in self._columns[sink.tensor]]

    def _read_columns(self, sink: Sink, point: Point) -> State:
        addresses = self._accumulators(sink, point)
        state = tuple(Load(a.memory.dtype, self._row_lanes, a, ()) for a in addresses)
        return state if point.vector else Reduction(sink.tensor).across_lanes(state)

    def _write_columns(self, sink: Sink, state: State, point: Point) -> list[Statement]:
        reduction, lanes = Reduction(sink.tensor), self._row_lanes
        if not point.vector:
            is_first = eq(lane(point.lane_type, lanes), 0)
            state = tuple(select(is_first, *p) for p in zip(state, reduction.identity, strict=True))
        pairs = zip(self._accumulators(sink, point), state, strict=True)
        return [Store(address, splat(part, lanes), reduction.origin) for address, part in pairs]
