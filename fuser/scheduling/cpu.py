"""Map a segment's nests to threads and vector lanes."""

from __future__ import annotations

from fuser.ir.domains import IterDomain
from fuser.ir.nodes import Cat, Scatter
from fuser.ir.scalars import FALSE, TRUE, ZERO, Scalar, apply, fold, integer
from fuser.ir.sizes import all_of, any_of, ceil_div, compute, product, times
from fuser.scheduling import cpu_tuning as tuning
from fuser.scheduling.accesses import Accesses, NestAccesses
from fuser.scheduling.choices import (
    adds_floats,
    at_least_one,
    at_most,
    either,
    fused_or_staged,
    make_tasks,
    opposite,
    round_up,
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
    row_width,
    second_stage,
)
from fuser.scheduling.prefetch import prefetch_next_row
from fuser.scheduling.schedule import Nest, Role, Schedule, reducer_of
from fuser.segmentation import groups
from fuser.segmentation.groups import Group, Kind
from fuser.segmentation.recomputation import MAX_INLINED_PIECES
from fuser.segmentation.segments import Segment
from fuser.segmentation.storage import Storage
from fuser.targets import Cpu


def schedule_for_cpu(segment: Segment, storage: Storage, cpu: Cpu) -> list[Schedule]:
    """The launches of a segment, in order. Each runs if its `when` holds."""
    scheduler, group = _Scheduler(segment, storage, cpu), segment.group
    lead = next(iter(group.outer))
    match group.kind:
        case Kind.POINTWISE:
            return scheduler.elements()
        case Kind.ROWS if group.finishers:
            return scheduler.rows_and_columns()
        case Kind.COLUMNS:
            return scheduler.columns() if group.rank else scheduler.chunks_of_rows()
        case Kind.SCAN if lead.order[-1] in group.outer[lead]:
            return [scheduler.down_columns(scheduler.plan("columns")[0])]
        case Kind.SCATTER:
            return scheduler.scatter()
    return scheduler.rows()


class _Scheduler:
    def __init__(self, segment: Segment, storage: Storage, cpu: Cpu) -> None:
        self.segment, self.group, self.storage = segment, segment.group, storage
        self.cpu = cpu
        self.lane_bytes = tuning.lane_bytes(segment)
        self.lanes = cpu.vector_bytes // self.lane_bytes

    def plan(self, name: str) -> tuple[Schedule, Accesses]:
        schedule = plan_nests(name, self.segment, self.group)
        return schedule, self._prepare(schedule)

    def elements(self) -> list[Schedule]:
        """Lanes along the innermost axis or, where that is very short, across the next."""
        schedule, accesses = self.plan("elements")
        if len(schedule.outer.leaves) < 2:
            return [self._along_elements(schedule, accesses)]
        narrow = self._is_narrow(schedule.outer.leaves[-1])
        return either(
            narrow, self._narrow_elements, lambda: self._along_elements(schedule, accesses)
        )

    def _along_elements(self, schedule: Schedule, accesses: Accesses) -> Schedule:
        outer = schedule.outer
        outer.copies = tuning.copies(accesses.nests[0])
        others = outer.leaves[:-1]
        if not others or not (across := transposed_axis(others, outer.leaves[-1], accesses)):
            self._vectorize_outer(schedule, integer(tuning.TASK_ELEMENTS))
            return schedule
        schedule.name = "tiles"
        others.remove(across)
        tiles, columns = outer.split(outer.leaves[-1], tuning.TILE_COLUMNS, "tile")
        bands, rows = outer.split(across, tuning.TILE_ROWS, "band")
        make_tasks(outer, *others, bands, tiles)
        outer.parallelize(rows, Parallel.TILE)
        outer.vectorize(columns, self.lanes)
        return schedule

    def _narrow_elements(self) -> Schedule:
        schedule, accesses = self.plan("short_rows")
        outer, last = schedule.outer, schedule.outer.leaves.pop()
        self._vectorize_long_axis(schedule, integer(tuning.TILE_COLUMNS))
        has_pieces = any(isinstance(tensor.op, Cat) for tensor in accesses.nests[0].ops)
        if has_pieces and at_most(last.extent, MAX_INLINED_PIECES):
            outer.leaves.append(last)
            outer.parallelize(last, Parallel.WRITTEN_OUT)
        else:
            outer.leaves.insert(-2, last)
            # Bytes are transposed in blocks of 16, too many for so thin a tile.
            if any(tensor.dtype.itemsize > 1 for tensor in self.segment.outputs):
                outer.parallelize(last, Parallel.TILE)
            outer.masked = True
        return schedule

    def rows(self) -> list[Schedule]:
        """Lanes along each row or, where rows are short, across them."""
        schedule, accesses = self.plan("rows")
        if not schedule.outer.leaves:
            return [self._along_rows(schedule, accesses)]
        first, *later = schedule.nests
        one_pass = first.has(Role.REDUCE) and not any(nest.domain.root for nest in later)
        width = row_width(schedule)
        limit = tuning.SHORT_SUM if one_pass and not _searches(first) else tuning.SHORT_ROW
        # A few long rows make too few tasks, so reduce each in chunks.
        few = compute("lt", points(schedule.outer), tuning.FEW_ROWS)
        is_long = compute("le", groups.LONG_ROW, width)
        in_chunks = all_of(few, is_long) if one_pass else FALSE
        if in_chunks is TRUE:
            return self.chunks_of_rows()
        short = compute("le", width, limit)
        schedules = either(short, self._across_rows, lambda: self._along_rows(schedule, accesses))
        if in_chunks is FALSE:
            return schedules
        schedule.when = all_of(schedule.when, apply("logical_not", in_chunks))
        return schedules + self.chunks_of_rows(in_chunks)

    def _along_rows(self, schedule: Schedule, accesses: Accesses) -> Schedule:
        outer, tasks = schedule.outer, list(schedule.outer.leaves)
        found = (
            transposed_axis(tasks, nest.domain.leaves[-1], accesses, number)
            for number, nest in enumerate(schedule.nests)
            if nest.domain.leaves
        )
        if across := next(filter(None, found), None):
            tasks.remove(across)
            tasks.append(_transpose_in_bands(outer, across, row_width(schedule)))
        make_tasks(outer, *tasks)
        self._vectorize_nests(schedule, accesses)
        return schedule

    def _across_rows(self) -> Schedule:
        schedule, _ = self.plan("short_rows")
        _lay_side_by_side(schedule)
        self._vectorize_long_axis(schedule, tuning.short_rows_in_tile(row_width(schedule)))
        return schedule

    def rows_and_columns(self) -> list[Schedule]:
        """Each chunk of rows adds up its own columns, and a second stage joins the chunks."""
        schedule, accesses = self.plan("rows")
        width = row_width(schedule)
        size = tuning.chunk_rows(points(schedule.outer), width, integer(tuning.MAX_CHUNKS))

        def in_chunks(schedule: Schedule, block: int) -> IterDomain:
            rows = schedule.outer.merge(*schedule.outer.leaves)
            chunk, in_block = self._in_chunks(schedule, rows, size, block)
            make_tasks(schedule.outer, chunk)
            return in_block

        def along() -> Schedule:
            in_chunks(schedule, tuning.BLOCK_STEPS)
            self._vectorize_nests(schedule, accesses)
            return schedule

        def across() -> Schedule:
            short, _ = self.plan("short_rows")
            _lay_side_by_side(short)
            short.outer.vectorize(in_chunks(short, tuning.BLOCK_STEPS * self.lanes), self.lanes)
            return short

        # Lanes cannot run across rows that take a division to find.
        is_short = (
            compute("le", width, tuning.SHORT_SUM) if len(schedule.outer.leaves) == 1 else FALSE
        )
        return self._with_second_stages(either(is_short, across, along), self.group.finishers)

    def chunks_of_rows(self, when: Scalar = TRUE) -> list[Schedule]:
        schedule, accesses = self._plan_chunks("chunks", Role.PARTIAL)
        (nest,) = schedule.nests
        outer, domain = schedule.outer, nest.domain
        first, *rest = domain.leaves
        width = product([axis.extent for axis in rest])
        across = rest and transposed_axis([first], rest[-1], accesses)
        fewest = tuning.band_rows(width) if across else tuning.rows_in(tuning.CHUNK_ELEMENTS, width)
        size = share(first.extent, integer(tuning.MAX_CHUNKS), fewest)
        size = size if rest else round_up(size, tuning.TASK_ELEMENTS)
        chunk, in_chunk = domain.split(first, size, "chunk")
        domain.hand_over(chunk, outer)
        if across:
            _transpose_in_bands(domain, in_chunk, width)
        make_tasks(outer, *outer.leaves[1:], chunk)
        self._vectorize_nest(nest, accesses.nests[0])
        allocate_partials(schedule, chunk, self.storage)
        combine = self._combine(self.group, schedule)
        schedule.when = combine.when = when
        return [schedule, combine]

    def columns(self) -> list[Schedule]:
        """Walk down each column if the cache allows, and otherwise along the rows."""
        direct, _ = self.plan("columns")
        rows, width = row_width(direct), direct.outer.leaves[-1].extent
        small = compute("le", times(rows, width), tuning.SMALL_MATRIX)
        few = tuning.FEW_ROWS_IN_PASSES if self.segment.stages else tuning.FEW_ROWS
        fits = any_of(compute("le", rows, few), small)
        if self.segment.stages:
            return fused_or_staged(
                self.segment, fits, lambda: self.down_columns(direct), self._stage
            )
        if fits is TRUE:
            return [self.down_columns(direct)]
        schedules = self._chunks_of_columns()
        if fits is FALSE:
            return schedules
        for schedule in schedules:
            schedule.when = all_of(opposite(fits), schedule.when)
        direct.when = fits
        return [*schedules, self.down_columns(direct)]

    def _stage(self, stage: Segment) -> list[Schedule]:
        scheduler = _Scheduler(stage, self.storage, self.cpu)
        is_pointwise = stage.group.kind is Kind.POINTWISE
        return scheduler.elements() if is_pointwise else scheduler._chunks_of_columns()

    def down_columns(self, schedule: Schedule) -> Schedule:
        for nest in schedule.nests:
            domain = nest.domain
            nest.in_order = len(domain.leaves) == 1
            if adds_floats(nest):
                _add_in_blocks(nest, tuning.BLOCK_STEPS)
        self._vectorize_outer(schedule, integer(tuning.TASK_COLUMNS))
        return schedule

    def _chunks_of_columns(self) -> list[Schedule]:
        """Walk the rows in memory order, and add each to a tile of accumulators."""
        schedule, accesses = self._plan_chunks("chunks")
        *batch, last = schedule.outer.leaves
        rows = schedule.nests[0].domain.leaves
        tiles = ceil_div(last.extent, integer(tuning.COLUMN_TILE))
        other_tasks = product([*(axis.extent for axis in batch), tiles])
        most = ceil_div(integer(tuning.MAX_CHUNKS), at_least_one(other_tasks))
        size = tuning.chunk_rows(product([axis.extent for axis in rows]), last.extent, most)
        size = round_up(size, tuning.ROWS_AT_ONCE)
        # Lanes cannot run across rows that take a division to find.
        narrow = self._is_narrow(last) if len(rows) == 1 else FALSE
        schedules = either(
            narrow,
            lambda: self._narrow_columns(size),
            lambda: self._wide_columns(schedule, accesses, size),
        )
        return self._with_second_stages(schedules, [self.group])

    def _wide_columns(self, schedule: Schedule, accesses: Accesses, size: Scalar) -> Schedule:
        outer, inner = schedule.outer, schedule.nests[0].domain
        *batch, last = outer.leaves
        tiles, columns = outer.split(last, tuning.COLUMN_TILE, "tile")
        rows = _swap_rows_and_columns(schedule, columns)
        chunk, in_block = self._in_chunks(schedule, rows, size, tuning.BLOCK_STEPS)
        make_tasks(outer, *batch, chunk, tiles)
        _, in_band = outer.split(in_block, tuning.ROWS_AT_ONCE, "band")
        outer.leaves.remove(in_band)
        inner.leaves.append(in_band)
        inner.parallelize(in_band, Parallel.TILE)
        inner.vectorize(columns, self.lanes)
        inner.copies = tuning.copies(accesses.nests[0])
        return schedule

    def _narrow_columns(self, size: Scalar) -> Schedule:
        schedule, _ = self._plan_chunks("short_rows")
        *batch, last = schedule.outer.leaves
        rows = _swap_rows_and_columns(schedule, last)
        chunk, in_block = self._in_chunks(schedule, rows, size, tuning.BLOCK_STEPS * self.lanes)
        make_tasks(schedule.outer, *batch, chunk)
        _lay_side_by_side(schedule)
        schedule.outer.vectorize(in_block, self.lanes)
        return schedule

    def _plan_chunks(self, name: str, role: Role = Role.ACCUMULATE) -> tuple[Schedule, Accesses]:
        schedule = plan_nests(name, self.segment, self.group)
        first_stage(schedule, role)
        return schedule, self._prepare(schedule)

    def _in_chunks(
        self, schedule: Schedule, rows: IterDomain, size: Scalar, block: int
    ) -> tuple[IterDomain, IterDomain]:
        """Split the rows into chunks of blocks. Gives the chunks, and the rows of a block."""
        chunk, in_chunk = schedule.outer.split(rows, size, "chunk")
        allocate_partials(schedule, chunk, self.storage)
        return chunk, schedule.outer.split(in_chunk, block)[1]

    def _with_second_stages(self, firsts: list[Schedule], groups: list[Group]) -> list[Schedule]:
        """`firsts` are forms of one first stage, with the same chunks."""
        for other in firsts[1:]:
            other.partials = firsts[0].partials
        names = ["combine"] if len(groups) == 1 else [f"combine_{n}" for n in range(len(groups))]
        return firsts + [self._combine(g, firsts[0], n) for g, n in zip(groups, names, strict=True)]

    def _is_narrow(self, axis: IterDomain) -> Scalar:
        return compute("le", axis.extent, min(tuning.NARROW_ROW, self.lanes - 1))

    def _combine(self, group: Group, first: Schedule, name: str = "combine") -> Schedule:
        schedule = second_stage(name, self.segment, group, first)
        self._prepare(schedule)
        self._vectorize_outer(schedule, integer(tuning.TASK_COLUMNS))
        schedule.outer.masked = True
        for nest in filter(adds_floats, schedule.nests):
            _add_in_blocks(nest, tuning.FEWEST_CHUNKS)
        return schedule

    def scatter(self) -> list[Schedule]:
        base, _ = self.plan("base")
        self._vectorize_outer(base, integer(tuning.TASK_ELEMENTS))
        (tensor,) = self.segment.outputs
        assert isinstance(tensor.op, Scatter)
        updates = plan_scatter("updates", tensor)
        updates.lanes, updates.lane_bytes = self.lanes, self.lane_bytes
        each = integer(tuning.SCATTER_OPS * tuning.PICOSECONDS_PER_OP)
        updates.work = times(product(tensor.producers[1].shape), each)
        make_tasks(updates.outer, *updates.outer.leaves)
        inner = updates.nests[0].domain
        # Lanes along `dim` could hit one element.
        if len(inner.leaves) > 1:
            inner.vectorize(inner.leaves[-1], self.lanes)
        return [base, updates]

    def _prepare(self, schedule: Schedule) -> Accesses:
        accesses = Accesses(schedule, self.segment, self.storage)
        schedule.lanes, schedule.lane_bytes = self.lanes, self.lane_bytes
        turns = [(points(n.domain), a) for n, a in zip(schedule.nests, accesses.nests, strict=True)]
        work = [times(count, integer(tuning.picoseconds(each))) for count, each in turns]
        stored = [times(count, integer(each.stored_bytes)) for count, each in turns if each.stores]
        rows = points(schedule.outer)
        schedule.work = times(rows, fold("add", work, ZERO))
        schedule.streaming = apply(
            "lt", tuning.STREAMING_BYTES, times(rows, fold("add", stored, ZERO))
        )
        accesses.merge_contiguous()
        return accesses

    def _vectorize_outer(self, schedule: Schedule, tile: Scalar) -> None:
        """Lanes run along the innermost outer axis; tasks are tiles of about equal size."""
        outer = schedule.outer
        if not outer.leaves:
            return
        *others, columns = outer.leaves
        if others:
            rows = tuning.rows_in(tuning.TASK_ELEMENTS, times(columns.extent, row_width(schedule)))
            others[-1], _ = outer.split(others[-1], rows, "band")
        if not others or compute("le", columns.extent, tile) is not TRUE:
            tiles, columns = outer.split(columns, tile, "tile")
            others.append(tiles)
        make_tasks(outer, *others)
        outer.vectorize(columns, self.lanes)

    def _vectorize_long_axis(self, schedule: Schedule, tile: Scalar) -> None:
        """The same, but lanes that are strided anyway pass over axes known to be short."""
        leaves, short = schedule.outer.leaves, []
        while len(leaves) > 1 and at_most(leaves[-1].extent, self.lanes // 2):
            short.append(leaves.pop())
        self._vectorize_outer(schedule, tile)
        schedule.outer.leaves[-2:-2] = reversed(short)

    def _vectorize_nests(self, schedule: Schedule, accesses: Accesses) -> None:
        prefetch_next_row(schedule, accesses)
        for nest, accessed in zip(schedule.nests, accesses.nests, strict=True):
            if nest.domain.leaves:
                self._vectorize_nest(nest, accessed)

    def _vectorize_nest(self, nest: Nest, accessed: NestAccesses) -> None:
        domain = nest.domain
        reductions = sum(sink.role in (Role.REDUCE, Role.PARTIAL) for sink in nest.sinks)
        unroll = 1
        if reductions and accessed.cost < tuning.LATENCY_BOUND_COST:
            unroll = max(1, tuning.ACCUMULATORS // (reductions + _searches(nest)))
        if at_most(domain.leaves[-1].extent, unroll * self.lanes):
            unroll = 1
        nest.in_order = len(domain.leaves) == 1
        if adds_floats(nest):
            _add_in_blocks(nest, tuning.BLOCK_STEPS * self.lanes * unroll)
        elif nest.in_order and _searches(nest):
            _add_in_blocks(nest, tuning.SEARCH_BLOCK)
        domain.vectorize(domain.leaves[-1], self.lanes, unroll)
        if reductions and not accessed.stores and accessed.cost < tuning.PAIRED_COST:
            domain.copies = 2
        if not nest.has(Role.SCAN):
            domain.copies = max(domain.copies, tuning.copies(accessed))


def _searches(nest: Nest) -> bool:
    reduced = (sink.tensor for sink in nest.sinks if sink.role in (Role.REDUCE, Role.PARTIAL))
    return any(reducer_of(tensor).positional for tensor in reduced)


def _add_in_blocks(nest: Nest, size: int) -> None:
    domain = nest.domain
    if not at_most(domain.leaves[-1].extent, size):
        domain.split(domain.leaves[-1], size)
    nest.block_loops = len(domain.leaves) - 1


def _swap_rows_and_columns(schedule: Schedule, columns: IterDomain) -> IterDomain:
    """Make a column reduction's rows its last outer loop, and give them."""
    inner = schedule.nests[0].domain
    rows = inner.merge(*inner.leaves)
    inner.hand_over(rows, schedule.outer)
    inner.root.clear()
    schedule.outer.hand_over(columns, inner)
    return rows


def _lay_side_by_side(schedule: Schedule) -> None:
    """With lanes across short rows, tiles turn the rows into columns."""
    for nest in schedule.nests:
        if nest.domain.leaves:
            nest.domain.parallelize(nest.domain.leaves[-1], Parallel.TILE)
            nest.in_order = len(nest.domain.leaves) == 1
    schedule.outer.masked = True


def _transpose_in_bands(domain: LoopDomain, axis: IterDomain, width: Scalar) -> IterDomain:
    """Take whole rows a band at a time, for the arrays that lie across them. Gives the bands."""
    bands, rows = domain.split(axis, tuning.band_rows(width), "band")
    domain.parallelize(rows, Parallel.TILE)
    return bands
