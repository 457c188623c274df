"""Map a segment's nests to threads and vector lanes.

No choice here depends on the number of threads, so results do not either.
"""

from __future__ import annotations

from fuser.ir.nodes import Scatter
from fuser.ir.scalars import FALSE, ONE, ZERO, Scalar, apply, fold, integer
from fuser.ir.sizes import all_of, ceil_div, compute, product, times
from fuser.scheduling.accesses import Accesses, NestAccesses
from fuser.scheduling.choices import (
    adds_floats,
    at_least_one,
    at_most,
    either,
    make_tasks,
    share,
    transposed_axis,
)
from fuser.scheduling.loop_domain import LoopDomain, Parallel
from fuser.scheduling.nests import (
    allocate_partials,
    first_stage,
    plan_nests,
    plan_scatter,
    points,
    reducing_nests,
    second_stage,
)
from fuser.scheduling.reuse import keep_inputs, prefetch_in_tile, prefetch_next_row
from fuser.scheduling.schedule import Nest, Role, Schedule
from fuser.segmentation.groups import Group, Kind
from fuser.segmentation.recomputation import cost_of
from fuser.segmentation.segments import Segment
from fuser.segmentation.storage import Storage
from fuser.targets import Cpu

# Elements in one task of a pointwise loop, and the fewest in one chunk of a reduction.
TASK_ELEMENTS = 4096
CHUNK_ELEMENTS = 16384
# A two-stage reduction has at most this many chunks, which bounds its partial results.
MAX_CHUNKS = 64
MIN_CHUNK_BLOCKS = 2
# An accumulator takes this many plain additions before they go into a compensated total.
BLOCK_STEPS = 32
# Up to this many rows, a column reduction reads them all side by side, in one stage.
FEW_ROWS = 16
# From this length, each of that few rows is reduced in chunks.
LONG_ROW_ELEMENTS = 4 * CHUNK_ELEMENTS
# Columns that accumulate at once, so that their accumulators stay in the first cache.
COLUMN_TILE = 2048
# Rows that are added to a vector of those before it goes back to memory.
ROWS_AT_ONCE = 8
TRANSPOSE_TILE = 64
# Rows of up to this many vectors are reduced side by side, one in each lane.
SHORT_ROW_VECTORS = 3
# Results larger than this would only push the inputs out of the caches.
STREAMING_BYTES = 16 << 20
# A loop that costs less than this waits on its accumulator, unless it has several.
LATENCY_BOUND_COST = 12
ACCUMULATORS = 4
# A loop that costs less than this is unrolled, or its counting would show.
TIGHT_COST = 14
COPIES = 4
# A reduction that costs less than this still gains from two turns in flight.
PAIRED_COST = 48
# Rough speeds of one core, in picoseconds for each element.
PICOSECONDS_PER_OP = 25
PICOSECONDS_PER_BYTE = 20


def schedule_for_cpu(segment: Segment, storage: Storage, cpu: Cpu) -> list[Schedule]:
    """The launches of a segment, in order. Each runs if its `when` holds."""
    scheduler = _Scheduler(segment, storage, cpu)
    match segment.group.kind:
        case Kind.COLUMNS:
            return scheduler.columns()
        case Kind.SCATTER:
            return scheduler.scatter()
        case Kind.POINTWISE:
            return scheduler.elements()
    lead = next(iter(segment.group.outer))
    scans_down = segment.group.kind is Kind.SCAN and lead.order[-1] in segment.group.outer[lead]
    return scheduler.elements() if scans_down else scheduler.rows()


def _lane_bytes(segment: Segment) -> int:
    """8 if most of the segment's work is 64 bits wide, else 4."""
    balance = 0
    for tensor in (*segment.inputs, *(op for anchor in segment.anchors for op in anchor.ops)):
        dtype = tensor.dtype.real
        if tensor.ndim and dtype.is_float:
            balance += (1 if dtype.itemsize == 8 else -1) * 4 * (1 + cost_of(tensor))
        elif tensor.ndim and dtype.is_integer:
            balance += 1 if dtype.itemsize == 8 else -1
    return 8 if balance > 0 else 4


class _Scheduler:
    def __init__(self, segment: Segment, storage: Storage, cpu: Cpu) -> None:
        self.segment, self.storage = segment, storage
        self.lane_bytes = _lane_bytes(segment)
        self.lanes = cpu.vector_bytes // self.lane_bytes

    def elements(self) -> list[Schedule]:
        """Lanes along the innermost axis or, where that is very short, across the next."""
        schedule, accesses = self._plan("elements")
        axes = list(schedule.outer.leaves)
        if not any(nest.domain.leaves for nest in schedule.nests):
            _unroll_if_tight(schedule.outer, accesses.nests[0])
        if len(axes) < 2 or any(nest.domain.leaves for nest in schedule.nests):
            self._vectorize_outer(schedule)
            return [schedule]
        *others, last = axes
        narrow, _ = self._plan("short_rows")
        narrow.outer.hand_over(narrow.outer.leaves[-1], narrow.nests[0].domain)
        self._vectorize_outer(narrow)
        self._vectorize_outer(schedule)
        schedules = either(last.extent, self.lanes // 2, narrow, schedule)
        transposed = transposed_axis(others, last, accesses)
        if transposed is None or schedule not in schedules:
            return schedules
        # A tile thinner than a vector has no registers to transpose.
        roomy = all_of(schedule.when, compute("le", self.lanes, transposed.extent))
        if roomy is FALSE:
            return schedules
        tiles = self._transposing_tiles(others.index(transposed))
        tiles.when = roomy
        schedule.when = all_of(schedule.when, compute("lt", transposed.extent, self.lanes))
        return [tiles, *(each for each in schedules if each.when is not FALSE)]

    def _transposing_tiles(self, rows_at: int) -> Schedule:
        schedule, accesses = self._plan("tiles")
        outer = schedule.outer
        *others, last = outer.leaves
        transposed = others.pop(rows_at)
        prefetch_in_tile(schedule, accesses, transposed, last)
        bands, rows = outer.split(transposed, TRANSPOSE_TILE, "band")
        tiles, columns = outer.split(last, TRANSPOSE_TILE, "tile")
        make_tasks(outer, *others, bands, tiles)
        outer.parallelize(rows, Parallel.TILE)
        _unroll_if_tight(outer, accesses.nests[0])
        outer.vectorize(columns, self.lanes)
        return schedule

    def rows(self) -> list[Schedule]:
        """Lanes along each row or, where rows are short, across them."""
        group = self.segment.group
        schedule, accesses = self._plan("rows")
        width = fold("maximum", {points(n.domain): 0 for n in schedule.nests if n.domain.root}, ONE)
        prefetch_next_row(schedule, accesses)
        for nest, accessed in zip(schedule.nests, accesses.nests, strict=True):
            self._vectorize_nest(nest, accessed)
        outer = schedule.outer
        if group.finishers:
            blocks, _ = outer.split(outer.merge(*outer.leaves), BLOCK_STEPS)
            size = share(blocks.extent, integer(MAX_CHUNKS), integer(MIN_CHUNK_BLOCKS))
            chunk, _ = outer.split(blocks, size, "chunk")
            make_tasks(outer, chunk)
            allocate_partials(schedule, chunk, self.storage)
            finishers = enumerate(group.finishers)
            return [schedule, *(self._combine(g, schedule, f"combine_{n}") for n, g in finishers)]
        if not outer.leaves:
            return [schedule]
        make_tasks(outer, *outer.leaves)
        narrow, accesses = self._plan("short_rows")
        keep_inputs(narrow, accesses)
        self._vectorize_outer(narrow)
        schedules = either(width, SHORT_ROW_VECTORS * self.lanes, narrow, schedule)
        one_pass = not any(nest.domain.root for nest in schedule.nests[1:])
        if group.kind is Kind.ROWS and one_pass and schedule.nests[0].has(Role.REDUCE):
            return schedules + self._long_rows(schedule, width)
        return schedules

    def _long_rows(self, whole: Schedule, width: Scalar) -> list[Schedule]:
        """A few long rows make too few tasks, so reduce each in chunks."""
        few = compute("lt", points(whole.outer), FEW_ROWS)
        when = all_of(few, compute("le", LONG_ROW_ELEMENTS, width))
        if when is FALSE:
            return []
        chunked = self._reduce_in_chunks()
        chunked.when, whole.when = when, all_of(whole.when, apply("logical_not", when))
        return [chunked, self._combine(self.segment.group, chunked)]

    def columns(self) -> list[Schedule]:
        group = self.segment.group
        if not group.rank:
            chunked = self._reduce_in_chunks()
            return [chunked, self._combine(group, chunked)]
        direct, _ = self._plan("few_rows")
        self._vectorize_outer(direct)
        rows = points(next(reducing_nests(direct)).domain)
        schedules = either(rows, FEW_ROWS, direct, self._accumulate_columns())
        return schedules + [self._combine(group, each) for each in schedules if each is not direct]

    def scatter(self) -> list[Schedule]:
        base, _ = self._plan("base")
        self._vectorize_outer(base)
        (tensor,) = self.segment.outputs
        assert isinstance(tensor.op, Scatter)
        updates = plan_scatter("updates", tensor)
        updates.lanes, updates.lane_bytes = self.lanes, self.lane_bytes
        updates.work = times(product(tensor.producers[1].shape), integer(40 * PICOSECONDS_PER_OP))
        make_tasks(updates.outer, *updates.outer.leaves)
        inner = updates.nests[0].domain
        # Lanes along `dim` could hit one element.
        if len(inner.leaves) > 1:
            inner.vectorize(inner.leaves[-1], self.lanes)
        return [base, updates]

    def _plan(self, name: str) -> tuple[Schedule, Accesses]:
        schedule = plan_nests(name, self.segment, self.segment.group)
        return schedule, self._prepare(schedule)

    def _prepare(self, schedule: Schedule) -> Accesses:
        accesses = Accesses(schedule, self.segment, self.storage)
        schedule.lanes, schedule.lane_bytes = self.lanes, self.lane_bytes
        per_row = [
            times(points(nest.domain), integer(_picoseconds(accessed)))
            for nest, accessed in zip(schedule.nests, accesses.nests, strict=True)
        ]
        per_row_bytes = [
            times(points(nest.domain), integer(sum(t.dtype.itemsize for t, _ in accessed.stores)))
            for nest, accessed in zip(schedule.nests, accesses.nests, strict=True)
            if accessed.stores
        ]
        schedule.work = times(points(schedule.outer), fold("add", per_row, ZERO))
        moved = fold("add", per_row_bytes, ZERO)
        total = times(points(schedule.outer), moved)
        schedule.streaming = apply("lt", STREAMING_BYTES, total)
        accesses.merge_contiguous()
        return accesses

    def _vectorize_outer(self, schedule: Schedule) -> None:
        """Lanes run along the innermost outer axis; tasks are tiles of about equal size."""
        outer = schedule.outer
        if not outer.leaves:
            return
        *others, columns = outer.leaves
        inner = any(nest.domain.leaves for nest in schedule.nests)
        size = TASK_ELEMENTS // 16 if inner else TASK_ELEMENTS
        if others:
            rows_per_task = ceil_div(integer(size), at_least_one(columns.extent))
            others[-1], _ = outer.split(others[-1], rows_per_task, "band")
        if not (others and at_most(columns.extent, size)):
            tiles, columns = outer.split(columns, size, "tile")
            others.append(tiles)
        make_tasks(outer, *others)
        outer.vectorize(columns, self.lanes)

    def _vectorize_nest(self, nest: Nest, accessed: NestAccesses) -> None:
        domain = nest.domain
        if not domain.leaves:
            return
        last = domain.leaves[-1]
        reductions = [sink for sink in nest.sinks if sink.role in (Role.REDUCE, Role.PARTIAL)]
        unroll = 1
        if reductions and accessed.cost < LATENCY_BOUND_COST:
            unroll = max(1, ACCUMULATORS // len(reductions))
        if at_most(last.extent, unroll * self.lanes):
            unroll = 1
        if adds_floats(nest):
            block = BLOCK_STEPS * self.lanes * unroll
            if not at_most(last.extent, block):
                _, last = domain.split(last, block)
            nest.block_loops = len(domain.leaves) - 1
        domain.vectorize(last, self.lanes, unroll)
        if reductions and not accessed.stores and accessed.cost < PAIRED_COST:
            domain.copies = 2
        if not nest.has(Role.SCAN):
            _unroll_if_tight(domain, accessed)

    def _reduce_in_chunks(self) -> Schedule:
        schedule = plan_nests("chunks", self.segment, self.segment.group)
        nest = first_stage(schedule, Role.PARTIAL)
        accesses = self._prepare(schedule)
        domain = nest.domain
        first, *rest = domain.leaves
        width = at_least_one(product([axis.extent for axis in rest]))
        fewest = ceil_div(integer(CHUNK_ELEMENTS), width)
        size = share(first.extent, integer(MAX_CHUNKS), fewest)
        if not rest:
            size = times(ceil_div(size, integer(TASK_ELEMENTS)), integer(TASK_ELEMENTS))
        chunk, _ = domain.split(first, size, "chunk")
        domain.hand_over(chunk, schedule.outer)
        make_tasks(schedule.outer, *schedule.outer.leaves[1:], chunk)
        self._vectorize_nest(nest, accesses.nests[0])
        allocate_partials(schedule, chunk, self.storage)
        return schedule

    def _accumulate_columns(self) -> Schedule:
        """Walk the rows in memory order, and add each to a tile of accumulators."""
        schedule = plan_nests("chunks", self.segment, self.segment.group)
        nest = first_stage(schedule, Role.ACCUMULATE)
        outer, inner = schedule.outer, nest.domain
        _unroll_if_tight(inner, self._prepare(schedule).nests[0])
        *batch, last = outer.leaves
        tiles, columns = outer.split(last, COLUMN_TILE, "tile")
        rows = inner.merge(*inner.leaves)
        inner.hand_over(rows, outer)
        inner.root.clear()
        outer.hand_over(columns, inner)

        blocks, in_block = outer.split(rows, BLOCK_STEPS)
        other_tasks = at_least_one(product([axis.extent for axis in (*batch, tiles)]))
        fewest = ceil_div(integer(CHUNK_ELEMENTS // BLOCK_STEPS), at_least_one(last.extent))
        wanted = ceil_div(integer(MAX_CHUNKS), other_tasks)
        chunk, in_chunk = outer.split(
            blocks,
            share(blocks.extent, wanted, apply("maximum", fewest, MIN_CHUNK_BLOCKS)),
            "chunk",
        )
        bands, in_band = outer.split(in_block, ROWS_AT_ONCE, "band")
        outer.reorder(in_chunk, bands)
        outer.leaves.remove(in_band)
        inner.leaves.append(in_band)
        make_tasks(outer, *batch, chunk, tiles)
        inner.vectorize(columns, self.lanes)
        allocate_partials(schedule, chunk, self.storage)
        return schedule

    def _combine(self, group: Group, first: Schedule, name: str = "combine") -> Schedule:
        schedule = second_stage(name, self.segment, group, first)
        self._prepare(schedule)
        self._vectorize_outer(schedule)
        for nest in schedule.nests:
            if adds_floats(nest):
                nest.domain.split(nest.domain.leaves[0], 8)
                nest.block_loops = 1
        return schedule


def _unroll_if_tight(domain: LoopDomain, accessed: NestAccesses) -> None:
    if accessed.cost < TIGHT_COST:
        domain.copies = COPIES


def _picoseconds(accessed: NestAccesses) -> int:
    return (1 + accessed.cost) * PICOSECONDS_PER_OP + accessed.bytes * PICOSECONDS_PER_BYTE
