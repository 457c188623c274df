"""CPU schedules for reductions and scans along memory."""

from __future__ import annotations

from fuser.ir.domains import IterDomain
from fuser.ir.scalars import FALSE, TRUE, Scalar, integer
from fuser.ir.sizes import all_of, compute, product
from fuser.scheduling.accesses import NestAccesses
from fuser.scheduling.choices import (
    adds_floats,
    at_most,
    first_that_holds,
    is_multiple,
    make_tasks,
    merged,
    only_if,
    opposite,
    reduce_in_blocks,
    round_up,
    searches,
    share,
    take_turns,
    transposed_axis,
)
from fuser.scheduling.cpu import presets
from fuser.scheduling.cpu.mapper import (
    Mapper,
    chunks_of_blocks,
    lay_side_by_side,
    short_axes,
    vectorize_outer,
    vectors_abreast,
)
from fuser.scheduling.cpu.prefetch import prefetch_next_row
from fuser.scheduling.cpu.sketch import CpuSketch
from fuser.scheduling.loop_domain import Parallel
from fuser.scheduling.nesting import points, reducing_nests, row_width
from fuser.scheduling.schedule import Nest, Role
from fuser.segmentation import groups


def rows(mapper: Mapper) -> list[CpuSketch]:
    """Lanes along one row, along a band of shorter ones, or across the shortest."""
    sketch = mapper.plan("rows")
    if not sketch.outer.leaves:
        return [_along(sketch)]
    first, *later = sketch.nests
    one_pass = first.has(Role.REDUCE) and not any(nest.domain.root for nest in later)
    width = row_width(sketch.nests)
    # A few long rows make too few tasks.
    few = compute("lt", points(sketch.outer), presets.FEW_ROWS)
    shared = all_of(few, compute("le", groups.LONG_ROW, width)) if one_pass else FALSE
    if shared is TRUE:
        return in_chunks(mapper)
    limit = presets.SHORT_SUM if one_pass and not searches(first) else presets.SHORT_ROW
    limit, suits_bands = _band_limits(mapper, sketch, limit)
    sketches = first_that_holds(
        (compute("le", width, limit), lambda: _across(mapper)),
        (suits_bands, lambda: _in_bands(mapper)),
        (TRUE, lambda: _along(sketch)),
    )
    if shared is FALSE:
        return sketches
    return only_if(opposite(shared), sketches) + only_if(shared, in_chunks(mapper))


def _along(sketch: CpuSketch) -> CpuSketch:
    tasks = list(sketch.outer.leaves)
    if across := _transposed_rows(sketch):
        tasks.remove(across)
        tasks.append(_transpose_in_bands(sketch, across, row_width(sketch.nests)))
    make_tasks(sketch, *tasks)
    _vectorize_nests(sketch)
    return sketch


def _transposed_rows(sketch: CpuSketch) -> IterDomain | None:
    found = (
        transposed_axis(sketch.outer.leaves, nest.domain.leaves[-1], sketch.accesses, number)
        for number, nest in enumerate(sketch.nests)
        if nest.domain.leaves
    )
    return next(filter(None, found), None)


def _can_run_abreast(nest: Nest, accessed: NestAccesses) -> bool:
    is_plain = not nest.has(Role.SCAN) and not searches(nest)
    return is_plain and len(nest.domain.leaves) < 2 and presets.copies(accessed) > 1


def _band_limits(mapper: Mapper, sketch: CpuSketch, short: int) -> tuple[int, Scalar]:
    """The longest row to transpose, which is `short` if none runs abreast, and when one does.

    A row of a few vectors spends its time on loops and on joining lanes, unless others share them.
    """
    passes, has_columns = len(list(reducing_nests(sketch.nests))), bool(mapper.group.finishers)
    transposed, longest = presets.band_widths(passes, has_columns, mapper.lanes)
    nests = zip(sketch.nests, sketch.accesses.nests, strict=True)
    if (
        longest <= transposed
        or _transposed_rows(sketch)
        or not all(_can_run_abreast(*nest) for nest in nests)
    ):
        return short, FALSE
    *others, rows = (axis.extent for axis in sketch.outer.leaves)
    # A band past the end repeats the last row. That would count twice in a column's sum, and
    # would be most of the work for many short runs of rows.
    if has_columns:
        fills = is_multiple(rows, presets.ROWS_AT_ONCE)
    else:
        fills = compute("le", presets.ROWS_AT_ONCE, rows) if others else TRUE
    return transposed, all_of(compute("le", row_width(sketch.nests), longest), fills)


def _plan_bands(mapper: Mapper) -> CpuSketch:
    # Several rows would leave as many cache lines half streamed.
    return mapper.plan("row_bands", streams=False)


def _in_bands(mapper: Mapper) -> CpuSketch:
    sketch = _plan_bands(mapper)
    *others, last = sketch.outer.leaves
    make_tasks(sketch, *others, _run_abreast(sketch, last))
    return sketch


def _run_abreast(sketch: CpuSketch, rows: IterDomain) -> IterDomain:
    """Give the bands. Their rows are too short for a sum to need blocks."""
    bands, in_band = sketch.split(rows, presets.ROWS_AT_ONCE, "band")
    sketch.unroll(in_band)
    for nest in sketch.nests:
        if nest.domain.leaves:
            sketch.vectorize(nest.domain.leaves[-1])
    return bands


def _across(mapper: Mapper) -> CpuSketch:
    lay_side_by_side(sketch := mapper.plan("short_rows"))
    tile = presets.short_rows_in_tile(row_width(sketch.nests))
    vectorize_outer(sketch, tile, abreast=True, inside=short_axes(sketch, sketch.outer.leaves))
    return sketch


def with_columns(mapper: Mapper) -> list[CpuSketch]:
    """Each chunk of rows adds up its own columns, and a second stage joins the chunks."""
    sketch = mapper.plan("rows")
    width = row_width(sketch.nests)
    size = presets.chunk_rows(points(sketch.outer), width, integer(presets.MAX_CHUNKS))
    size = round_up(size, presets.ROWS_AT_ONCE)

    def split(sketch: CpuSketch, block: int) -> IterDomain:
        chunk, in_block = chunks_of_blocks(
            sketch, merged(sketch, *sketch.outer.leaves), size, block
        )
        make_tasks(sketch, chunk)
        return in_block

    def along() -> CpuSketch:
        split(sketch, presets.BLOCK_STEPS)
        _vectorize_nests(sketch)
        return sketch

    def in_bands() -> CpuSketch:
        banded = _plan_bands(mapper)
        _run_abreast(banded, split(banded, presets.BLOCK_STEPS))
        return banded

    def across() -> CpuSketch:
        lay_side_by_side(short := mapper.plan("short_rows"))
        vectors_abreast(short, split(short, presets.BLOCK_STEPS * mapper.lanes))
        return short

    # Lanes cannot run across rows that take a division to find.
    one_axis = len(sketch.outer.leaves) == 1
    limit, suits_bands = _band_limits(mapper, sketch, presets.SHORT_SUM)
    is_short = compute("le", width, limit) if one_axis else FALSE
    firsts = first_that_holds((is_short, across), (suits_bands, in_bands), (TRUE, along))
    return firsts + mapper.second_stages()


def in_chunks(mapper: Mapper) -> list[CpuSketch]:
    """A task reduces a chunk of a row, and a second stage joins the row's chunks."""
    sketch = mapper.plan_first_stage("chunks")
    (nest,) = sketch.nests
    first, *rest = nest.domain.leaves
    width = product([axis.extent for axis in rest])
    across = rest and transposed_axis([first], rest[-1], sketch.accesses)
    fewest = presets.band_rows(width) if across else presets.rows_in(presets.CHUNK_ELEMENTS, width)
    size = share(first.extent, integer(presets.MAX_CHUNKS), fewest)
    size = size if rest else round_up(size, presets.TASK_ELEMENTS)
    chunk, in_chunk = sketch.split(first, size, "chunk")
    sketch.rfactor(chunk)
    if across:
        _transpose_in_bands(sketch, in_chunk, width)
    make_tasks(sketch, *sketch.outer.leaves[1:], chunk)
    _vectorize(sketch, nest, sketch.accesses.nests[0])
    return [sketch, *mapper.second_stages()]


def _vectorize_nests(sketch: CpuSketch) -> None:
    prefetch_next_row(sketch)
    for nest, accessed in zip(sketch.nests, sketch.accesses.nests, strict=True):
        if nest.domain.leaves:
            _vectorize(sketch, nest, accessed)


def _vectorize(sketch: CpuSketch, nest: Nest, accessed: NestAccesses) -> None:
    (*others, axis), lanes = nest.domain.leaves, sketch.schedule.lanes
    reductions = sum(sink.role in (Role.REDUCE, Role.PARTIAL) for sink in nest.sinks)
    accumulators = 1
    if reductions and accessed.cost < presets.LATENCY_BOUND_COST:
        accumulators = max(1, presets.ACCUMULATORS // (reductions + bool(searches(nest))))
    if at_most(axis.extent, accumulators * lanes):
        accumulators = 1
    # Shorter rows run abreast, so these have little left over after their whole turns.
    masked = _can_run_abreast(nest, accessed)
    if adds_floats(nest):
        axis = reduce_in_blocks(sketch, axis, presets.BLOCK_STEPS * lanes * accumulators)
    elif not others and searches(nest):
        axis = reduce_in_blocks(sketch, axis, presets.SEARCH_BLOCK)
    vectors, _ = sketch.vectorize(axis, masked=masked)
    if accumulators > 1:
        sketch.unroll(sketch.split(vectors, accumulators)[1])
    elif not nest.has(Role.SCAN):
        take_turns(sketch, vectors, presets.copies(accessed))


def _transpose_in_bands(sketch: CpuSketch, axis: IterDomain, width: Scalar) -> IterDomain:
    """Take whole rows a band at a time, for the arrays that lie across them. Gives the bands."""
    bands, in_band = sketch.split(axis, presets.band_rows(width), "band")
    sketch.parallelize(in_band, Parallel.TILE)
    return bands
