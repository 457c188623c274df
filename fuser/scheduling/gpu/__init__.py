"""Map a segment's nests to a GPU's blocks, threads and vector lanes.

Launch shapes are scalars of the run-time sizes, so a few variants serve every size. Nothing adds
with atomics, so the order of a sum depends on the sizes and the device alone.
"""

from __future__ import annotations

import functools

from fuser.ir.domains import IterDomain
from fuser.ir.nodes import Scatter
from fuser.ir.scalars import FALSE, ONE, Scalar, apply, integer
from fuser.ir.sizes import ceil_div, compute, product, times
from fuser.scheduling.accesses import Accesses
from fuser.scheduling.choices import (
    adds_floats,
    at_least_one,
    fused_or_staged,
    make_tasks,
    reduce_in_blocks,
    share,
    transposed_axis,
)
from fuser.scheduling.gpu.shapes import (
    BLOCK,
    LINE_THREADS,
    WARP,
    lanes_for,
    power_of_two,
    register_slots,
    row_block,
    settled,
    variants,
)
from fuser.scheduling.loop_domain import LoopDomain, Parallel
from fuser.scheduling.nests import (
    allocate_partials,
    first_stage,
    per_chunk,
    plan_nests,
    plan_scatter,
    points,
    row_width,
    second_stage,
)
from fuser.scheduling.schedule import Nest, Role, Schedule
from fuser.segmentation.groups import Group, Kind
from fuser.segmentation.segments import Segment
from fuser.segmentation.storage import Storage
from fuser.targets import Gpu

# The most threads on one row. Each may then have 128 registers.
ROW_THREADS = 512
# A grid's stride then stays below 2^30 elements.
MAX_BLOCKS = 2**18
# The threads that keep one multiprocessor's loads in flight.
BUSY_THREADS = 2048
# A thread takes about this many vectors of a row, and at least this many turns of a chunk.
STEPS = 4
# An accumulator takes this many plain additions before they go into a compensated total.
BLOCK_STEPS = 32
# Up to this many rows, one thread reduces a column.
FEW_ROWS = 16
TILE = 32


def schedule_for_gpu(segment: Segment, storage: Storage, gpu: Gpu) -> list[Schedule]:
    """The launches of a segment, in order. Each runs if its `when` holds."""
    scheduler, group = _Scheduler(segment, storage, gpu), segment.group
    lead = next(iter(group.outer))
    match group.kind:
        case Kind.POINTWISE:
            schedules = scheduler.elements("elements")
        case Kind.ROWS:
            schedules = scheduler.rows()
        case Kind.COLUMNS if segment.stages:
            fused = scheduler.thread_per_vector("columns")
            few = compute("le", row_width(fused), FEW_ROWS)
            staged = functools.partial(schedule_for_gpu, storage=storage, gpu=gpu)
            schedules = fused_or_staged(segment, few, lambda: fused, staged)
        case Kind.COLUMNS:
            schedules = scheduler.columns() if group.rank else scheduler.chunks_of_rows()
        case Kind.SCAN if lead.order[-1] in group.outer[lead]:
            schedules = [scheduler.thread_per_vector("columns")]
        case Kind.SCAN:
            schedules = [scheduler.scan()]
        case _:
            schedules = [*scheduler.elements("base"), scheduler.scatter()]
    for schedule in schedules:
        schedule.max_blocks = min(MAX_BLOCKS, gpu.max_grid)
    return [schedule for schedule in schedules if schedule.when is not FALSE]


class _Scheduler:
    def __init__(self, segment: Segment, storage: Storage, gpu: Gpu) -> None:
        self.segment, self.group, self.storage, self.gpu = segment, segment.group, storage, gpu
        self.lanes = lanes_for(segment)
        self.row_threads = min(ROW_THREADS, gpu.max_block)
        self.busy_threads = gpu.multiprocessors * BUSY_THREADS

    def elements(self, name: str) -> list[Schedule]:
        plain = self.thread_per_vector(name)
        tiled = self._plan(f"{name}_tiled")
        accesses = self._prepare(tiled)
        outer = tiled.outer
        if len(outer.leaves) < 2:
            return [plain]
        *others, last = outer.leaves
        transposed = transposed_axis(others, last, accesses)
        if transposed is None:
            return [plain]
        others.remove(transposed)
        row_tiles, rows = outer.split(transposed, TILE, "row_tile")
        tiles, columns = outer.split(last, TILE, "column_tile")
        make_tasks(outer, *others, row_tiles, tiles)
        outer.parallelize(rows, Parallel.TILE)
        tiled.lanes = 4
        outer.parallelize(_vectors(outer, columns, tiled.lanes), Parallel.THREAD_X)
        tiled.block = (integer(TILE // tiled.lanes), integer(TILE))
        tiled.max_threads = TILE * TILE // tiled.lanes
        tiled.tiles = self.gpu.shared_bytes // (8 * (TILE + 2) ** 2)
        # Most of a narrow tile's threads would idle.
        narrowest = apply("minimum", transposed.extent, last.extent)
        return variants(apply("le", TILE // 4, narrowest), [tiled], [plain])

    def thread_per_vector(self, name: str) -> Schedule:
        """Each thread takes one vector of the outer axes, and runs its nests alone."""
        schedule = self._plan(name)
        self._prepare(schedule)
        outer = schedule.outer
        _over_grid(schedule, _flatten(outer, self.lanes) if outer.leaves else None)
        for nest in schedule.nests:
            if adds_floats(nest) and not nest.has(Role.SCAN):
                reduce_in_blocks(nest, nest.domain.leaves[-1], BLOCK_STEPS)
        return schedule

    def rows(self) -> list[Schedule]:
        streamed = self._plan("rows")
        self._prepare(streamed)
        passes = _passes(streamed)
        vectors = [self._vector_count(nest) for nest in passes]
        held = self._plan("rows_in_registers", keep_rows=True)
        accesses = self._prepare(held)
        if len(passes) > 1 or self.group.finishers:
            held.slots = register_slots(held, accesses, STEPS)
        longest = vectors[0]
        for count in vectors[1:]:
            longest = longest if count is longest else apply("maximum", longest, count)
        block = row_block(longest, held.slots or STEPS, self.row_threads)

        schedules = [streamed]
        for nest in passes:
            self._stream(nest, _flatten(nest.domain, self.lanes), block[0], self.row_threads)
        if held.slots:
            for nest in _passes(held):
                steps = _flatten(nest.domain, self.lanes)
                nest.domain.distribute(steps, block[0], Parallel.THREAD_X, Parallel.SLOT)
            capacity = held.slots * self.row_threads * self.lanes
            schedules = variants(apply("le", points(passes[0].domain), capacity), [held], schedules)
        if self.group.finishers:
            return self._beside_rows(schedules, block)
        for schedule in schedules:
            _rows_over_grid(schedule, block, self.row_threads)
        if len(passes) > 1:
            return schedules
        # A few long rows would leave most multiprocessors idle.
        few = apply("lt", points(streamed.outer), self.gpu.multiprocessors)
        long = apply("lt", 4 * STEPS * self.row_threads * self.lanes, points(passes[0].domain))
        return variants(apply("logical_and", few, long), self.chunks_of_rows(), schedules)

    def _beside_rows(self, schedules: list[Schedule], block: tuple[Scalar, ...]) -> list[Schedule]:
        """A row's threads stay for a chunk of rows, and accumulate its columns."""
        first = schedules[0]
        # Accumulators take so many registers that only a part of the threads are resident.
        teams = ceil_div(integer(self.busy_threads // 4), block[0])
        size = settled(share(points(first.outer), teams, integer(STEPS)))
        for schedule in schedules:
            outer = schedule.outer
            rows = outer.merge(*outer.leaves)
            chunk, in_chunk = outer.split(rows, size, "chunk")
            outer.split(in_chunk, BLOCK_STEPS)
            outer.distribute(chunk, block[1], Parallel.THREAD_Y, Parallel.TASK)
            schedule.block, schedule.max_threads = block, self.row_threads
            schedule.passed |= {size: "chunk_size", chunk.extent: "chunks"}
            allocate_partials(schedule, chunk, self.storage)
            schedule.partials = first.partials
            for tensor in () if schedule.slots else schedule.partials:
                schedule.spilled[tensor] = per_chunk(tensor, chunk.extent, self.storage, "acc")
        finishers = enumerate(self.group.finishers)
        second = [self._combine_columns(f"combine_{n}", group, first) for n, group in finishers]
        return schedules + second

    def chunks_of_rows(self) -> list[Schedule]:
        """Each block reduces a chunk of a row, and then a block combines the row's chunks."""
        schedule = self._plan("chunks")
        nest = first_stage(schedule, Role.PARTIAL)
        self._prepare(schedule)
        outer, domain = schedule.outer, nest.domain
        vectors = _flatten(domain, self.lanes)
        wanted = self._chunks_for(points(outer))
        steps = settled(share(ceil_div(vectors.extent, integer(BLOCK)), wanted, integer(STEPS)))
        chunk, in_chunk = domain.split(vectors, times(steps, integer(BLOCK)), "chunk")
        domain.hand_over(chunk, outer)
        make_tasks(outer, *outer.leaves[1:], chunk)
        self._stream(nest, in_chunk, integer(BLOCK), BLOCK)
        schedule.block, schedule.max_threads = (integer(BLOCK), ONE), BLOCK
        schedule.passed |= {steps: "chunk_steps", chunk.extent: "chunks"}
        allocate_partials(schedule, chunk, self.storage)

        group = Group(Kind.COLUMNS, self.group.outer)
        combine = second_stage("combine", self.segment, group, schedule)
        self._prepare(combine)
        block = row_block(chunk.extent, STEPS, BLOCK)
        for nest in _passes(combine):
            nest.domain.distribute(nest.domain.leaves[0], block[0], Parallel.THREAD_X)
        _rows_over_grid(combine, block, BLOCK)
        combine.passed = schedule.passed
        return [schedule, combine]

    def columns(self) -> list[Schedule]:
        direct = self.thread_per_vector("columns")
        schedule = self._plan("chunks")
        nest = first_stage(schedule, Role.PARTIAL)
        rows = points(nest.domain)
        self._prepare(schedule)
        outer, domain = schedule.outer, nest.domain
        tiles = self._tile_columns(schedule, integer(WARP))
        wanted = self._chunks_for(product([axis.extent for axis in tiles]))
        size = settled(share(rows, wanted, times(schedule.block[1], integer(STEPS))))
        chunk, in_chunk = domain.split(domain.merge(*domain.leaves), size, "chunk")
        domain.hand_over(chunk, outer)
        make_tasks(outer, *tiles[:-1], chunk, tiles[-1])
        self._down_columns(schedule, nest, in_chunk)
        schedule.passed |= {size: "chunk_size", chunk.extent: "chunks"}
        allocate_partials(schedule, chunk, self.storage)
        staged = [schedule, self._combine_columns("combine", self.group, schedule)]

        plenty = apply("le", self.busy_threads * self.lanes // 2, points(direct.outer))
        return variants(apply("logical_or", apply("le", rows, FEW_ROWS), plenty), [direct], staged)

    def _combine_columns(self, name: str, group: Group, first: Schedule) -> Schedule:
        schedule = second_stage(name, self.segment, group, first)
        self._prepare(schedule)
        assert first.chunk
        # Many chunks make narrow tiles, since only the tiles give blocks here.
        tallest = power_of_two(ceil_div(first.chunk.extent, integer(STEPS)), BLOCK // LINE_THREADS)
        make_tasks(schedule.outer, *self._tile_columns(schedule, ceil_div(integer(BLOCK), tallest)))
        for nest in _passes(schedule):
            self._down_columns(schedule, nest, nest.domain.leaves[0])
        return schedule

    def _tile_columns(self, schedule: Schedule, widest: Scalar) -> list[IterDomain]:
        """Threads along x take neighbouring vectors of columns. Gives the axes of the tiles."""
        outer = schedule.outer
        *batch, last = outer.leaves
        needed = power_of_two(ceil_div(last.extent, integer(self.lanes)), BLOCK)
        threads = settled(apply("minimum", needed, widest))
        tiles, columns = outer.split(last, times(threads, integer(self.lanes)), "tile")
        outer.parallelize(_vectors(outer, columns, self.lanes), Parallel.THREAD_X)
        outer.lockstep = True
        schedule.block = (threads, ceil_div(integer(BLOCK), threads))
        schedule.max_threads = BLOCK
        schedule.passed |= {threads: "tile_vectors", tiles.extent: "tiles"}
        return [*batch, tiles]

    def _down_columns(self, schedule: Schedule, nest: Nest, rows: IterDomain) -> None:
        if adds_floats(nest):
            rows = reduce_in_blocks(nest, rows, BLOCK_STEPS * BLOCK // WARP)
        nest.domain.distribute(rows, schedule.block[1], Parallel.THREAD_Y)

    def scan(self) -> Schedule:
        schedule = self._plan("rows")
        self._prepare(schedule)
        passes = _passes(schedule)
        block = row_block(self._vector_count(passes[0]), STEPS, BLOCK)
        for nest in passes:
            nest.domain.distribute(_flatten(nest.domain, self.lanes), block[0], Parallel.THREAD_X)
            nest.domain.lockstep = True
        _rows_over_grid(schedule, block, BLOCK)
        return schedule

    def scatter(self) -> Schedule:
        """One thread walks along `dim`, so that updates of one element keep their order."""
        (tensor,) = self.segment.outputs
        assert isinstance(tensor.op, Scatter)
        schedule = plan_scatter("updates", tensor)
        outer, inner = schedule.outer, schedule.nests[0].domain
        outer.root += inner.root[1:]
        outer.leaves += inner.leaves[1:]
        del inner.root[1:], inner.leaves[1:]
        _over_grid(schedule, outer.merge(*outer.leaves) if outer.leaves else None)
        return schedule

    def _plan(self, name: str, keep_rows: bool = False) -> Schedule:
        return plan_nests(name, self.segment, self.group, keep_rows=keep_rows)

    def _prepare(self, schedule: Schedule) -> Accesses:
        accesses = Accesses(schedule, self.segment, self.storage)
        schedule.lanes = self.lanes
        accesses.merge_contiguous()
        return accesses

    def _vector_count(self, nest: Nest) -> Scalar:
        *others, last = (leaf.extent for leaf in nest.domain.leaves)
        return product([*others, ceil_div(last, integer(self.lanes))])

    def _stream(self, nest: Nest, vectors: IterDomain, threads: Scalar, most: int) -> None:
        if adds_floats(nest):
            vectors = reduce_in_blocks(nest, vectors, BLOCK_STEPS * most)
        nest.domain.distribute(vectors, threads, Parallel.THREAD_X)

    def _chunks_for(self, tasks: Scalar) -> Scalar:
        """How many chunks of each of these tasks fill the device once."""
        return at_least_one(apply("div", self.busy_threads // BLOCK, at_least_one(tasks)))


def _passes(schedule: Schedule) -> list[Nest]:
    return [nest for nest in schedule.nests if nest.domain.leaves]


def _vectors(domain: LoopDomain, axis: IterDomain, lanes: int) -> IterDomain:
    """Vectorize an axis, and give the one that counts its vectors."""
    vectors, vector = domain.split(axis, lanes, "vector")
    domain.parallelize(vector, Parallel.VECTOR)
    return vectors


def _flatten(domain: LoopDomain, lanes: int) -> IterDomain:
    """Vectorize the last leaf, and give one axis that counts all the domain's vectors."""
    *others, last = domain.leaves
    vectors = domain.merge(*others, _vectors(domain, last, lanes))
    if others:
        domain.labels[vectors] = "item"
    return vectors


def _over_grid(schedule: Schedule, axis: IterDomain | None) -> None:
    schedule.max_threads = BLOCK if axis else 1
    schedule.block = (integer(schedule.max_threads), ONE)
    if axis:
        schedule.outer.distribute(axis, schedule.block[0], Parallel.THREAD_X, Parallel.TASK)


def _rows_over_grid(schedule: Schedule, block: tuple[Scalar, ...], most: int) -> None:
    outer = schedule.outer
    if outer.leaves:
        outer.distribute(outer.merge(*outer.leaves), block[1], Parallel.THREAD_Y, Parallel.TASK)
    schedule.block, schedule.max_threads = block if outer.leaves else (block[0], ONE), most
