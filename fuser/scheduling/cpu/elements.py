"""CPU schedules with no reduction."""

from __future__ import annotations

from fuser.ir.nodes import Cat
from fuser.ir.scalars import FALSE, TRUE, integer
from fuser.ir.sizes import all_of, any_of, compute, known
from fuser.scheduling.choices import (
    first_that_holds,
    make_tasks,
    take_turns,
    transposed_axis,
)
from fuser.scheduling.cpu import presets
from fuser.scheduling.cpu.mapper import Mapper, short_axes, vectorize_outer
from fuser.scheduling.cpu.sketch import CpuSketch
from fuser.scheduling.loop_domain import Parallel
from fuser.scheduling.nesting import scatters_in_place
from fuser.scheduling.schedule import Role
from fuser.segmentation.recomputation import MAX_INLINED_PIECES


def pointwise(mapper: Mapper) -> list[CpuSketch]:
    """Lanes along the innermost axis or, where that is very short, across the next."""
    sketch = mapper.plan("elements")
    leaves = sketch.outer.leaves
    narrow = mapper.is_narrow(leaves[-1]) if len(leaves) > 1 else FALSE
    if len(leaves) > 1 and sketch.accesses.nests[0].cost >= presets.HEAVY_COST:
        longest = min(presets.HEAVY_NARROW_ROW, 3 * mapper.lanes - 1)
        is_tall = compute("le", presets.COPIES * mapper.lanes, leaves[-2].extent)
        narrow = any_of(narrow, all_of(compute("le", leaves[-1].extent, longest), is_tall))
    return first_that_holds(
        (narrow, lambda: _across(mapper)), (TRUE, lambda: _along(mapper, sketch))
    )


def _along(mapper: Mapper, sketch: CpuSketch) -> CpuSketch:
    leaves, copies = sketch.outer.leaves, presets.pointwise_copies(sketch.accesses.nests[0])
    if leaves[1:] and (across := transposed_axis(leaves[:-1], leaves[-1], sketch.accesses)):
        return _in_tiles(mapper.plan("tiles"), leaves.index(across), copies)
    masked = len(leaves) == 1 and copies > 1
    if vectors := vectorize_outer(sketch, integer(presets.TASK_ELEMENTS), masked=masked):
        take_turns(sketch, vectors, copies)
    return sketch


def _in_tiles(sketch: CpuSketch, across: int, copies: int) -> CpuSketch:
    *others, last = sketch.outer.leaves
    tiles, columns = sketch.split(last, presets.TILE_COLUMNS, "tile")
    bands, rows = sketch.split(others.pop(across), presets.TILE_ROWS, "band")
    make_tasks(sketch, *others, bands, tiles)
    sketch.parallelize(rows, Parallel.TILE)
    take_turns(sketch, sketch.vectorize(columns)[0], copies)
    return sketch


def _across(mapper: Mapper) -> CpuSketch:
    sketch = mapper.plan("short_rows")
    *others, last = sketch.outer.leaves
    has_pieces = any(isinstance(tensor.op, Cat) for tensor in sketch.accesses.nests[0].ops)
    writes_out = has_pieces and 0 < (known(last.extent) or 0) <= MAX_INLINED_PIECES
    tile, inside = integer(4 * presets.TILE_COLUMNS), [*short_axes(sketch, others), last]
    vectorize_outer(sketch, tile, abreast=not writes_out, inside=inside)
    if writes_out:
        sketch.reorder(*(leaf for leaf in sketch.outer.leaves if leaf is not last))
        sketch.unroll(last)
    # Bytes are transposed in blocks of 16, too many for so thin a tile.
    elif any(tensor.dtype.itemsize > 1 for tensor in mapper.segment.outputs):
        sketch.parallelize(last, Parallel.TILE)
    return sketch


def scatter(mapper: Mapper) -> list[CpuSketch]:
    updates = mapper.start("updates", step=Role.SCATTER)
    make_tasks(updates, *updates.outer.leaves)
    # Lanes along `dim` could hit one element.
    if len(leaves := updates.nests[0].domain.leaves) > 1:
        updates.vectorize(leaves[-1])
    if scatters_in_place(mapper.segment, mapper.storage):
        return [updates]
    vectorize_outer(base := mapper.plan("base"), integer(presets.TASK_ELEMENTS))
    return [base, updates]
