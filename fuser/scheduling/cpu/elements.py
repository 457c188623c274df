"""CPU schedules with no reduction."""

from __future__ import annotations

from fuser.ir.nodes import Cat, Scatter
from fuser.ir.scalars import FALSE, TRUE, integer
from fuser.ir.sizes import all_of, any_of, compute, product, times
from fuser.scheduling.accesses import Accesses
from fuser.scheduling.choices import at_most, first_that_holds, make_tasks, transposed_axis
from fuser.scheduling.cpu import tuning
from fuser.scheduling.cpu.mapper import Mapper
from fuser.scheduling.loop_domain import Parallel
from fuser.scheduling.nests import plan_scatter, scatters_in_place
from fuser.scheduling.schedule import Schedule
from fuser.segmentation.recomputation import MAX_INLINED_PIECES


def pointwise(mapper: Mapper) -> list[Schedule]:
    """Lanes along the innermost axis or, where that is very short, across the next."""
    schedule, accesses = mapper.plan("elements")
    leaves = schedule.outer.leaves
    narrow = mapper.is_narrow(leaves[-1]) if len(leaves) > 1 else FALSE
    if len(leaves) > 1 and accesses.nests[0].cost >= tuning.HEAVY_COST:
        longest = min(tuning.HEAVY_NARROW_ROW, 3 * mapper.lanes - 1)
        is_tall = compute("le", tuning.COPIES * mapper.lanes, leaves[-2].extent)
        narrow = any_of(narrow, all_of(compute("le", leaves[-1].extent, longest), is_tall))
    return first_that_holds(
        (narrow, lambda: _across(mapper)), (TRUE, lambda: _along(mapper, schedule, accesses))
    )


def _along(mapper: Mapper, schedule: Schedule, accesses: Accesses) -> Schedule:
    outer = schedule.outer
    outer.copies = tuning.copies(accesses.nests[0])
    others = outer.leaves[:-1]
    outer.masked = not others and outer.copies > 1
    if not others or not (across := transposed_axis(others, outer.leaves[-1], accesses)):
        mapper.vectorize_outer(schedule, integer(tuning.TASK_ELEMENTS))
        return schedule
    schedule.name = "tiles"
    others.remove(across)
    tiles, columns = outer.split(outer.leaves[-1], tuning.TILE_COLUMNS, "tile")
    bands, rows = outer.split(across, tuning.TILE_ROWS, "band")
    make_tasks(outer, *others, bands, tiles)
    outer.parallelize(rows, Parallel.TILE)
    outer.vectorize(columns, mapper.lanes)
    return schedule


def _across(mapper: Mapper) -> Schedule:
    schedule, accesses = mapper.plan("short_rows")
    outer, last = schedule.outer, schedule.outer.leaves.pop()
    mapper.vectorize_long_axis(schedule, integer(4 * tuning.TILE_COLUMNS))
    has_pieces = any(isinstance(tensor.op, Cat) for tensor in accesses.nests[0].ops)
    if has_pieces and at_most(last.extent, MAX_INLINED_PIECES):
        outer.leaves.append(last)
        outer.parallelize(last, Parallel.WRITTEN_OUT)
        return schedule
    outer.leaves.insert(-2, last)
    # Bytes are transposed in blocks of 16, too many for so thin a tile.
    if any(tensor.dtype.itemsize > 1 for tensor in mapper.segment.outputs):
        outer.parallelize(last, Parallel.TILE)
    outer.copies, outer.masked = tuning.copies(accesses.nests[0]), True
    return schedule


def scatter(mapper: Mapper) -> list[Schedule]:
    base, _ = mapper.plan("base")
    mapper.vectorize_outer(base, integer(tuning.TASK_ELEMENTS))
    (tensor,) = mapper.segment.outputs
    assert isinstance(tensor.op, Scatter)
    updates = plan_scatter("updates", tensor)
    updates.lanes, updates.lane_bytes = base.lanes, base.lane_bytes
    each = integer(tuning.SCATTER_OPS * tuning.PICOSECONDS_PER_OP)
    updates.work = times(product(tensor.producers[1].shape), each)
    make_tasks(updates.outer, *updates.outer.leaves)
    inner = updates.nests[0].domain
    # Lanes along `dim` could hit one element.
    if len(inner.leaves) > 1:
        inner.vectorize(inner.leaves[-1], mapper.lanes)
    return [updates] if scatters_in_place(mapper.segment, mapper.storage) else [base, updates]
