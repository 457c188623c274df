"""CPU schedules for reductions and scans along memory."""

from __future__ import annotations

from fuser.ir.domains import IterDomain
from fuser.ir.scalars import FALSE, TRUE, Scalar, integer
from fuser.ir.sizes import all_of, compute, product
from fuser.scheduling.accesses import Accesses, NestAccesses
from fuser.scheduling.choices import (
    adds_floats,
    at_most,
    first_that_holds,
    is_multiple,
    make_tasks,
    only_if,
    opposite,
    reduce_in_blocks,
    round_up,
    share,
    transposed_axis,
)
from fuser.scheduling.cpu import tuning
from fuser.scheduling.cpu.mapper import Mapper, lay_side_by_side
from fuser.scheduling.cpu.prefetch import prefetch_next_row
from fuser.scheduling.loop_domain import LoopDomain, Parallel
from fuser.scheduling.nests import allocate_partials, points, reducing_nests, row_width
from fuser.scheduling.schedule import Nest, Role, Schedule, reducer_of
from fuser.segmentation import groups


def rows(mapper: Mapper) -> list[Schedule]:
    """Lanes along one row, along a band of shorter ones, or across the shortest."""
    schedule, accesses = mapper.plan("rows")
    if not schedule.outer.leaves:
        return [_along(mapper, schedule, accesses)]
    first, *later = schedule.nests
    one_pass = first.has(Role.REDUCE) and not any(nest.domain.root for nest in later)
    width = row_width(schedule)
    # A few long rows make too few tasks.
    few = compute("lt", points(schedule.outer), tuning.FEW_ROWS)
    shared = all_of(few, compute("le", groups.LONG_ROW, width)) if one_pass else FALSE
    if shared is TRUE:
        return in_chunks(mapper)
    limit = tuning.SHORT_SUM if one_pass and not _searches(first) else tuning.SHORT_ROW
    limit, suits_bands = _band_limits(mapper, schedule, accesses, limit)
    schedules = first_that_holds(
        (compute("le", width, limit), lambda: _across(mapper)),
        (suits_bands, lambda: _in_bands(mapper)),
        (TRUE, lambda: _along(mapper, schedule, accesses)),
    )
    if shared is FALSE:
        return schedules
    return only_if(opposite(shared), schedules) + only_if(shared, in_chunks(mapper))


def _along(mapper: Mapper, schedule: Schedule, accesses: Accesses) -> Schedule:
    outer, tasks = schedule.outer, list(schedule.outer.leaves)
    if across := _transposed_rows(schedule, accesses):
        tasks.remove(across)
        tasks.append(_transpose_in_bands(outer, across, row_width(schedule)))
    make_tasks(outer, *tasks)
    _vectorize_nests(schedule, accesses)
    return schedule


def _transposed_rows(schedule: Schedule, accesses: Accesses) -> IterDomain | None:
    found = (
        transposed_axis(schedule.outer.leaves, nest.domain.leaves[-1], accesses, number)
        for number, nest in enumerate(schedule.nests)
        if nest.domain.leaves
    )
    return next(filter(None, found), None)


def _can_run_abreast(nest: Nest, accessed: NestAccesses) -> bool:
    is_plain = not nest.has(Role.SCAN) and not _searches(nest)
    return is_plain and len(nest.domain.leaves) < 2 and tuning.copies(accessed) > 1


def _band_limits(
    mapper: Mapper, schedule: Schedule, accesses: Accesses, short: int
) -> tuple[int, Scalar]:
    """The longest row to transpose, which is `short` if none runs abreast, and when one does.

    A row of a few vectors spends its time on loops and on joining lanes, unless others share them.
    """
    passes, has_columns = len(list(reducing_nests(schedule))), bool(mapper.group.finishers)
    transposed, longest = tuning.band_widths(passes, has_columns, mapper.lanes)
    nests = zip(schedule.nests, accesses.nests, strict=True)
    if (
        longest <= transposed
        or _transposed_rows(schedule, accesses)
        or not all(_can_run_abreast(*nest) for nest in nests)
    ):
        return short, FALSE
    *others, rows = (axis.extent for axis in schedule.outer.leaves)
    # A band past the end repeats the last row. That would count twice in a column's sum, and
    # would be most of the work for many short runs of rows.
    if has_columns:
        fills = is_multiple(rows, tuning.ROWS_AT_ONCE)
    else:
        fills = compute("le", tuning.ROWS_AT_ONCE, rows) if others else TRUE
    return transposed, all_of(compute("le", row_width(schedule), longest), fills)


def _in_bands(mapper: Mapper) -> Schedule:
    schedule, _ = mapper.plan("row_bands")
    *others, last = schedule.outer.leaves
    make_tasks(schedule.outer, *others, _run_abreast(schedule, last))
    return schedule


def _run_abreast(schedule: Schedule, rows: IterDomain) -> IterDomain:
    """Give the bands. Their rows are too short for a sum to need blocks."""
    bands, in_band = schedule.outer.split(rows, tuning.ROWS_AT_ONCE, "band")
    schedule.outer.parallelize(in_band, Parallel.ABREAST)
    for nest in schedule.nests:
        if nest.domain.leaves:
            nest.domain.vectorize(nest.domain.leaves[-1], schedule.lanes)
    # Several rows would leave as many cache lines half streamed.
    schedule.streaming = FALSE
    return bands


def _across(mapper: Mapper) -> Schedule:
    schedule, accesses = mapper.plan("short_rows")
    lay_side_by_side(schedule, accesses)
    mapper.vectorize_long_axis(schedule, tuning.short_rows_in_tile(row_width(schedule)))
    return schedule


def with_columns(mapper: Mapper) -> list[Schedule]:
    """Each chunk of rows adds up its own columns, and a second stage joins the chunks."""
    schedule, accesses = mapper.plan("rows")
    width = row_width(schedule)
    size = tuning.chunk_rows(points(schedule.outer), width, integer(tuning.MAX_CHUNKS))
    size = round_up(size, tuning.ROWS_AT_ONCE)

    def split(schedule: Schedule, block: int) -> IterDomain:
        merged = schedule.outer.merge(*schedule.outer.leaves)
        chunk, in_block = mapper.chunks_of_blocks(schedule, merged, size, block)
        make_tasks(schedule.outer, chunk)
        return in_block

    def along() -> Schedule:
        split(schedule, tuning.BLOCK_STEPS)
        _vectorize_nests(schedule, accesses)
        return schedule

    def in_bands() -> Schedule:
        banded, _ = mapper.plan("row_bands")
        _run_abreast(banded, split(banded, tuning.BLOCK_STEPS))
        return banded

    def across() -> Schedule:
        short, surveyed = mapper.plan("short_rows")
        lay_side_by_side(short, surveyed)
        short.outer.vectorize(split(short, tuning.BLOCK_STEPS * mapper.lanes), mapper.lanes)
        return short

    # Lanes cannot run across rows that take a division to find.
    one_axis = len(schedule.outer.leaves) == 1
    limit, suits_bands = _band_limits(mapper, schedule, accesses, tuning.SHORT_SUM)
    is_short = compute("le", width, limit) if one_axis else FALSE
    firsts = first_that_holds((is_short, across), (suits_bands, in_bands), (TRUE, along))
    return mapper.with_second_stages(firsts, mapper.group.finishers)


def in_chunks(mapper: Mapper) -> list[Schedule]:
    """A task reduces a chunk of a row, and a second stage joins the row's chunks."""
    schedule, accesses = mapper.plan("chunks", Role.PARTIAL)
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
    _vectorize(nest, accesses.nests[0], mapper.lanes)
    allocate_partials(schedule, chunk, mapper.storage)
    return mapper.with_second_stages([schedule], [mapper.group])


def _vectorize_nests(schedule: Schedule, accesses: Accesses) -> None:
    prefetch_next_row(schedule, accesses)
    for nest, accessed in zip(schedule.nests, accesses.nests, strict=True):
        if nest.domain.leaves:
            _vectorize(nest, accessed, schedule.lanes)


def _vectorize(nest: Nest, accessed: NestAccesses, lanes: int) -> None:
    domain = nest.domain
    reductions = sum(sink.role in (Role.REDUCE, Role.PARTIAL) for sink in nest.sinks)
    unroll = 1
    if reductions and accessed.cost < tuning.LATENCY_BOUND_COST:
        unroll = max(1, tuning.ACCUMULATORS // (reductions + _searches(nest)))
    if at_most(domain.leaves[-1].extent, unroll * lanes):
        unroll = 1
    nest.in_order = len(domain.leaves) == 1
    # Shorter rows run abreast, so these have little left over after their whole turns.
    domain.masked = _can_run_abreast(nest, accessed)
    if adds_floats(nest):
        reduce_in_blocks(nest, domain.leaves[-1], tuning.BLOCK_STEPS * lanes * unroll)
    elif nest.in_order and _searches(nest):
        reduce_in_blocks(nest, domain.leaves[-1], tuning.SEARCH_BLOCK)
    domain.vectorize(domain.leaves[-1], lanes, unroll)
    if unroll == 1 and not nest.has(Role.SCAN):
        domain.copies = tuning.copies(accessed)


def _searches(nest: Nest) -> bool:
    reduced = (sink.tensor for sink in nest.sinks if sink.role in (Role.REDUCE, Role.PARTIAL))
    return any(reducer_of(tensor).positional for tensor in reduced)


def _transpose_in_bands(domain: LoopDomain, axis: IterDomain, width: Scalar) -> IterDomain:
    """Take whole rows a band at a time, for the arrays that lie across them. Gives the bands."""
    bands, in_band = domain.split(axis, tuning.band_rows(width), "band")
    domain.parallelize(in_band, Parallel.TILE)
    return bands
