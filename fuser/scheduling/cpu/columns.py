"""CPU schedules for reductions and scans across memory."""

from __future__ import annotations

from fuser.ir.domains import IterDomain
from fuser.ir.scalars import FALSE, TRUE, Scalar, integer
from fuser.ir.sizes import any_of, ceil_div, compute, product, times
from fuser.scheduling.accesses import Accesses
from fuser.scheduling.choices import (
    adds_floats,
    at_least_one,
    first_that_holds,
    fused_or_staged,
    make_tasks,
    reduce_in_blocks,
    round_up,
)
from fuser.scheduling.cpu import tuning
from fuser.scheduling.cpu.elements import pointwise
from fuser.scheduling.cpu.mapper import Mapper, lay_side_by_side, run_vectors_abreast
from fuser.scheduling.loop_domain import Parallel
from fuser.scheduling.nests import row_width
from fuser.scheduling.schedule import Role, Schedule
from fuser.segmentation.groups import Kind
from fuser.segmentation.segments import Segment


def columns(mapper: Mapper) -> list[Schedule]:
    """Walk down each column if the cache allows, and otherwise along the rows."""
    segment, (direct, accesses) = mapper.segment, mapper.plan("columns")
    rows, width = row_width(direct), direct.outer.leaves[-1].extent
    few = compute("le", rows, tuning.FEW_ROWS_IN_PASSES if segment.stages else tuning.FEW_ROWS)
    fits = any_of(few, compute("le", times(rows, width), tuning.SMALL_MATRIX))

    def staged(stage: Segment) -> list[Schedule]:
        schedule = pointwise if stage.group.kind is Kind.POINTWISE else _in_chunks
        return schedule(Mapper(stage, mapper.storage, mapper.cpu))

    return fused_or_staged(segment, fits, lambda: down_columns(mapper, direct, accesses), staged)


def down_columns(mapper: Mapper, schedule: Schedule, accesses: Accesses) -> Schedule:
    for nest in schedule.nests:
        nest.in_order = len(nest.domain.leaves) == 1
        if adds_floats(nest):
            reduce_in_blocks(nest, nest.domain.leaves[-1], tuning.BLOCK_STEPS)
    mapper.vectorize_outer(schedule, integer(tuning.TASK_COLUMNS))
    run_vectors_abreast(schedule, accesses)
    return schedule


def _in_chunks(mapper: Mapper) -> list[Schedule]:
    """Walk the rows in memory order, and add each to a tile of accumulators."""
    schedule, accesses = mapper.plan("chunks", Role.ACCUMULATE)
    *batch, last = schedule.outer.leaves
    rows = schedule.nests[0].domain.leaves
    tiles = ceil_div(last.extent, integer(tuning.COLUMN_TILE))
    other_tasks = product([*(axis.extent for axis in batch), tiles])
    most = ceil_div(integer(tuning.MAX_CHUNKS), at_least_one(other_tasks))
    size = tuning.chunk_rows(product([axis.extent for axis in rows]), last.extent, most)
    size = round_up(size, tuning.ROWS_AT_ONCE)
    # Lanes cannot run across rows that take a division to find.
    narrow = mapper.is_narrow(last) if len(rows) == 1 else FALSE
    schedules = first_that_holds(
        (narrow, lambda: _narrow(mapper, size)),
        (TRUE, lambda: _wide(mapper, schedule, accesses, size)),
    )
    return mapper.with_second_stages(schedules, [mapper.group])


def _wide(mapper: Mapper, schedule: Schedule, accesses: Accesses, size: Scalar) -> Schedule:
    outer, inner = schedule.outer, schedule.nests[0].domain
    *batch, last = outer.leaves
    tiles, in_tile = outer.split(last, tuning.COLUMN_TILE, "tile")
    rows = _swap_rows_and_columns(schedule, in_tile)
    chunk, in_block = mapper.chunks_of_blocks(schedule, rows, size, tuning.BLOCK_STEPS)
    make_tasks(outer, *batch, chunk, tiles)
    _, in_band = outer.split(in_block, tuning.ROWS_AT_ONCE, "band")
    outer.leaves.remove(in_band)
    inner.leaves.append(in_band)
    inner.parallelize(in_band, Parallel.TILE)
    inner.vectorize(in_tile, mapper.lanes)
    inner.copies = tuning.copies(accesses.nests[0])
    return schedule


def _narrow(mapper: Mapper, size: Scalar) -> Schedule:
    schedule, accesses = mapper.plan("short_rows", Role.ACCUMULATE)
    *batch, last = schedule.outer.leaves
    rows = _swap_rows_and_columns(schedule, last)
    block = tuning.BLOCK_STEPS * mapper.lanes
    chunk, in_block = mapper.chunks_of_blocks(schedule, rows, size, block)
    make_tasks(schedule.outer, *batch, chunk)
    lay_side_by_side(schedule, accesses)
    schedule.outer.vectorize(in_block, mapper.lanes)
    return schedule


def _swap_rows_and_columns(schedule: Schedule, last: IterDomain) -> IterDomain:
    """Make the rows an outer loop, and the `last` outer loop the nest's. Gives the rows."""
    inner = schedule.nests[0].domain
    rows = inner.merge(*inner.leaves)
    inner.hand_over(rows, schedule.outer)
    inner.root.clear()
    schedule.outer.hand_over(last, inner)
    return rows
