"""CPU schedules for reductions and scans across memory."""

from __future__ import annotations

from fuser.ir.domains import IterDomain
from fuser.ir.scalars import FALSE, TRUE, Scalar, integer
from fuser.ir.sizes import any_of, ceil_div, compute, product, times
from fuser.scheduling.choices import (
    adds_floats,
    at_least_one,
    first_that_holds,
    fused_or_staged,
    make_tasks,
    merged,
    reduce_in_blocks,
    round_up,
    take_turns,
)
from fuser.scheduling.cpu import presets
from fuser.scheduling.cpu.elements import pointwise
from fuser.scheduling.cpu.mapper import (
    Mapper,
    chunks_of_blocks,
    gains_from_order,
    lay_side_by_side,
    vectorize_outer,
    vectors_abreast,
)
from fuser.scheduling.cpu.sketch import CpuSketch
from fuser.scheduling.loop_domain import Parallel
from fuser.scheduling.nesting import row_width
from fuser.segmentation.groups import Kind


def columns(mapper: Mapper) -> list[CpuSketch]:
    """Walk down each column if the cache allows, and otherwise along the rows."""
    segment, direct = mapper.segment, mapper.plan("columns")
    rows, width = row_width(direct.nests), direct.outer.leaves[-1].extent
    few = compute("le", rows, presets.FEW_ROWS_IN_PASSES if segment.stages else presets.FEW_ROWS)
    fits = any_of(few, compute("le", times(rows, width), presets.SMALL_MATRIX))

    def staged(stage: int | None) -> list[CpuSketch]:
        own = Mapper(segment, mapper.storage, mapper.cpu, stage)
        return pointwise(own) if own.group.kind is Kind.POINTWISE else _in_chunks(own)

    return fused_or_staged(segment, fits, lambda: down_columns(direct), staged)


def down_columns(sketch: CpuSketch) -> CpuSketch:
    for nest in sketch.nests:
        if adds_floats(nest):
            reduce_in_blocks(sketch, nest.domain.leaves[-1], presets.BLOCK_STEPS)
        elif len(nest.domain.leaves) == 1 and gains_from_order(nest):
            sketch.in_blocks(nest.domain.leaves[0])
    vectorize_outer(sketch, integer(presets.TASK_COLUMNS), abreast=True)
    return sketch


def _in_chunks(mapper: Mapper) -> list[CpuSketch]:
    """Walk the rows in memory order, and add each to a tile of accumulators."""
    sketch = mapper.plan_first_stage("chunks", in_memory=True)
    *batch, last = sketch.outer.leaves
    rows = sketch.nests[0].domain.leaves
    tiles = ceil_div(last.extent, integer(presets.COLUMN_TILE))
    other_tasks = product([*(axis.extent for axis in batch), tiles])
    most = ceil_div(integer(presets.MAX_CHUNKS), at_least_one(other_tasks))
    size = presets.chunk_rows(product([axis.extent for axis in rows]), last.extent, most)
    size = round_up(size, presets.ROWS_AT_ONCE)
    # Lanes cannot run across rows that take a division to find.
    narrow = mapper.is_narrow(last) if len(rows) == 1 else FALSE
    firsts = first_that_holds(
        (narrow, lambda: _narrow(mapper, size)), (TRUE, lambda: _wide(sketch, size))
    )
    return firsts + mapper.second_stages()


def _wide(sketch: CpuSketch, size: Scalar) -> CpuSketch:
    *batch, last = sketch.outer.leaves
    tiles, in_tile = sketch.split(last, presets.COLUMN_TILE, "tile")
    rows = _swap_rows_and_columns(sketch, in_tile)
    chunk, in_block = chunks_of_blocks(sketch, rows, size, presets.BLOCK_STEPS)
    make_tasks(sketch, *batch, chunk, tiles)
    _, in_band = sketch.split(in_block, presets.ROWS_AT_ONCE, "band")
    sketch.move(in_band, sketch.nests[0])
    sketch.parallelize(in_band, Parallel.TILE)
    sketch.vectorize(in_tile)
    take_turns(sketch, in_band, presets.copies(sketch.accesses.nests[0]))
    return sketch


def _narrow(mapper: Mapper, size: Scalar) -> CpuSketch:
    sketch = mapper.plan_first_stage("short_rows", in_memory=True)
    *batch, last = sketch.outer.leaves
    rows = _swap_rows_and_columns(sketch, last)
    chunk, in_block = chunks_of_blocks(sketch, rows, size, presets.BLOCK_STEPS * mapper.lanes)
    make_tasks(sketch, *batch, chunk)
    lay_side_by_side(sketch)
    vectors_abreast(sketch, in_block)
    return sketch


def _swap_rows_and_columns(sketch: CpuSketch, last: IterDomain) -> IterDomain:
    """Make the rows an outer loop, and the `last` outer loop the nest's. Gives the rows."""
    (nest,) = sketch.nests
    sketch.move(rows := merged(sketch, *nest.domain.leaves))
    sketch.move(last, nest)
    return rows
