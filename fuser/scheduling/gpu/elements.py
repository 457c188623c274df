"""Pointwise segments on a GPU: vectors over a grid, or tiles where an input is transposed."""

from __future__ import annotations

from fuser.ir.scalars import apply, integer
from fuser.scheduling.choices import make_tasks, transposed_axis
from fuser.scheduling.gpu import tuning
from fuser.scheduling.gpu.mapper import Mapper
from fuser.scheduling.gpu.shapes import variants
from fuser.scheduling.loop_domain import Parallel
from fuser.scheduling.schedule import Schedule


def schedule_elements(mapper: Mapper, name: str) -> list[Schedule]:
    plain = _over_vectors(mapper, name)
    tiled = mapper.plan(f"{name}_tiled")
    accesses = mapper.survey(tiled)
    outer = tiled.outer
    if len(outer.leaves) < 2:
        return [plain]
    *others, last = outer.leaves
    transposed = transposed_axis(others, last, accesses)
    if transposed is None:
        return [plain]
    others.remove(transposed)
    row_tiles, rows = outer.split(transposed, tuning.TILE, "row_tile")
    tiles, columns = outer.split(last, tuning.TILE, "column_tile")
    make_tasks(outer, *others, row_tiles, tiles)
    outer.parallelize(rows, Parallel.TILE)
    tiled.lanes = 4
    vectors, lanes = outer.split(columns, tiled.lanes, "vector")
    outer.parallelize(vectors, Parallel.THREAD_X)
    outer.parallelize(lanes, Parallel.VECTOR)
    tiled.block = (integer(tuning.TILE // tiled.lanes), integer(tuning.TILE))
    tiled.max_threads = tuning.TILE * tuning.TILE // tiled.lanes
    tiled.tiles = mapper.gpu.shared_bytes // (8 * (tuning.TILE + 2) ** 2)
    # Most of a narrow tile's threads would idle.
    narrowest = apply("minimum", transposed.extent, last.extent)
    plain.if_aligned = False
    return variants(apply("le", tuning.TILE // 4, narrowest), [tiled], [plain])


def _over_vectors(mapper: Mapper, name: str) -> Schedule:
    schedule = mapper.plan(name)
    accesses = mapper.survey(schedule)
    outer, vectors = schedule.outer, None
    if outer.leaves:
        nest, wanted = schedule.nests[0], tuning.ELEMENT_BYTES_AHEAD
        outer.copies = mapper.turns_ahead(schedule, accesses, nest, outer.leaves[-1], wanted)
        vectors = mapper.vectorize(schedule, outer, mapper.lead(schedule, accesses, nest))
        schedule.if_aligned = True
    mapper.over_grid(schedule, vectors)
    return schedule
