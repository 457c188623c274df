"""Reductions across rows on a GPU: a thread stays with one vector of columns."""

from __future__ import annotations

from fuser.ir.domains import IterDomain
from fuser.ir.scalars import Scalar, apply, integer
from fuser.ir.sizes import ceil_div, product, times
from fuser.scheduling.accesses import Accesses
from fuser.scheduling.choices import adds_floats, make_tasks, reduce_in_blocks, share
from fuser.scheduling.gpu import tuning
from fuser.scheduling.gpu.mapper import Mapper, alone, passes
from fuser.scheduling.gpu.shapes import power_of_two, settled, variants
from fuser.scheduling.loop_domain import Parallel
from fuser.scheduling.nests import allocate_partials, first_stage, points, second_stage
from fuser.scheduling.schedule import Nest, Role, Schedule
from fuser.segmentation.groups import Group


def schedule_columns(mapper: Mapper) -> list[Schedule]:
    direct = thread_per_column(mapper)
    schedule = mapper.plan("chunks")
    nest = first_stage(schedule, Role.PARTIAL)
    rows = points(nest.domain)
    read_ahead(mapper, schedule, mapper.survey(schedule))
    outer, domain = schedule.outer, nest.domain
    tiles = _tile_columns(mapper, schedule, integer(tuning.WARP))
    wanted = mapper.chunks_for(product([axis.extent for axis in tiles]))
    size = settled(share(rows, wanted, times(schedule.block[1], integer(tuning.CHUNK_STEPS))))
    chunk, in_chunk = domain.split(domain.merge(*domain.leaves), size, "chunk")
    domain.hand_over(chunk, outer)
    make_tasks(outer, *tiles[:-1], chunk, tiles[-1])
    _down_columns(schedule, nest, in_chunk)
    schedule.if_aligned = True
    allocate_partials(schedule, chunk, mapper.storage)
    staged = [schedule, combine_columns(mapper, "combine", mapper.group, schedule)]

    plenty = apply("le", mapper.resident_threads * mapper.lanes // 2, points(direct.outer))
    few = apply("le", rows, tuning.FEW_ROWS)
    return variants(apply("logical_or", few, plenty), [direct], staged)


def thread_per_column(mapper: Mapper) -> Schedule:
    """Each thread takes one vector of the outer axes, and runs its nests alone."""
    schedule = mapper.plan("columns")
    accesses = mapper.survey(schedule)
    # With several passes this is only for a few rows.
    if len(passes(schedule)) == 1:
        read_ahead(mapper, schedule, accesses)
    mapper.over_grid(schedule, mapper.vectorize(schedule, schedule.outer, None))
    for nest in passes(schedule):
        alone(nest, nest.domain.leaves[-1])
    return schedule


def read_ahead(mapper: Mapper, schedule: Schedule, accesses: Accesses) -> None:
    """Let the last pass take a few rows at once."""
    nest, last = passes(schedule)[-1], schedule.outer.leaves[-1]
    nest.domain.copies = mapper.turns_ahead(schedule, accesses, nest, last, tuning.LOOP_BYTES_AHEAD)


def combine_columns(mapper: Mapper, name: str, group: Group, first: Schedule) -> Schedule:
    schedule = second_stage(name, mapper.segment, group, first)
    mapper.survey(schedule)
    assert first.chunk
    # Many chunks make narrow tiles, since only the tiles give blocks here.
    needed = ceil_div(first.chunk.extent, integer(tuning.MOST_AHEAD))
    tallest = power_of_two(needed, tuning.BLOCK // tuning.FEWEST_ON_ROW)
    make_tasks(
        schedule.outer, *_tile_columns(mapper, schedule, ceil_div(integer(tuning.BLOCK), tallest))
    )
    for nest in passes(schedule):
        _down_columns(schedule, nest, nest.domain.leaves[0])
    return schedule


def _tile_columns(mapper: Mapper, schedule: Schedule, widest: Scalar) -> list[IterDomain]:
    """Threads along x take neighbouring vectors of columns. Gives the axes of the tiles."""
    outer, width = schedule.outer, integer(mapper.lanes)
    *batch, last = outer.leaves
    threads = settled(
        apply("minimum", power_of_two(ceil_div(last.extent, width), tuning.BLOCK), widest)
    )
    tiles, columns = outer.split(last, times(threads, width), "tile")
    vectors, lanes = outer.split(columns, width, "vector")
    outer.parallelize(vectors, Parallel.THREAD_X)
    outer.parallelize(lanes, Parallel.VECTOR)
    outer.lockstep = True
    schedule.block = (threads, ceil_div(integer(tuning.BLOCK), threads))
    schedule.max_threads = tuning.BLOCK
    return [*batch, tiles]


def _down_columns(schedule: Schedule, nest: Nest, rows: IterDomain) -> None:
    if adds_floats(nest):
        rows = reduce_in_blocks(nest, rows, tuning.BLOCK_STEPS * tuning.BLOCK // tuning.WARP)
    nest.domain.distribute(rows, schedule.block[1], Parallel.THREAD_Y)
