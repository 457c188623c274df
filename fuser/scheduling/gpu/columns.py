"""Reductions across rows on a GPU: a thread stays with one vector of columns."""

from __future__ import annotations

from fuser.ir.domains import IterDomain
from fuser.ir.scalars import Scalar, apply, integer
from fuser.ir.sizes import ceil_div, product, times
from fuser.scheduling.accesses import Survey
from fuser.scheduling.choices import (
    adds_floats,
    first_stage,
    make_tasks,
    merged,
    reduce_in_blocks,
    share,
    take_turns,
)
from fuser.scheduling.gpu import presets
from fuser.scheduling.gpu.mapper import Mapper, alone, distribute
from fuser.scheduling.gpu.shapes import power_of_two, settled, variants
from fuser.scheduling.gpu.sketch import GpuSketch
from fuser.scheduling.loop_domain import Parallel
from fuser.scheduling.nesting import points, reducing_nests
from fuser.scheduling.schedule import Nest


def schedule_columns(mapper: Mapper) -> list[GpuSketch]:
    direct = thread_per_column(mapper)
    nest = first_stage(sketch := mapper.plan("chunks"))
    rows = points(nest.domain)
    read_ahead(mapper, sketch, mapper.survey(sketch))
    tiles, height = _tile_columns(mapper, sketch, integer(presets.WARP))
    wanted = mapper.chunks_for(product([axis.extent for axis in tiles]))
    size = settled(share(rows, wanted, times(height, integer(presets.CHUNK_STEPS))))
    chunk, in_chunk = sketch.split(merged(sketch, *nest.domain.leaves), size, "chunk")
    sketch.rfactor(chunk)
    make_tasks(sketch, *tiles[:-1], chunk, tiles[-1])
    _down_columns(sketch, nest, in_chunk, height)
    sketch.launch(aligned=True, most_threads=presets.BLOCK)
    staged = [sketch, combine_columns(mapper, "combine")]

    plenty = apply("le", mapper.resident_threads * mapper.lanes // 2, points(direct.outer))
    few = apply("le", rows, presets.FEW_ROWS)
    return variants(apply("logical_or", few, plenty), [direct], staged)


def thread_per_column(mapper: Mapper) -> GpuSketch:
    """Each thread takes one vector of the outer axes, and runs its nests alone."""
    sketch = mapper.plan("columns")
    accesses = mapper.survey(sketch)
    # With several passes this is only for a few rows.
    if len(sketch.passes) == 1:
        read_ahead(mapper, sketch, accesses)
    mapper.over_grid(sketch, mapper.vectorize(sketch, sketch.outer, None))
    for nest in sketch.passes:
        alone(sketch, nest, nest.domain.leaves[-1])
    return sketch


def read_ahead(mapper: Mapper, sketch: GpuSketch, accesses: Survey) -> None:
    """Let the last pass take a few rows at once."""
    nest, last = sketch.passes[-1], sketch.outer.leaves[-1]
    turns = mapper.turns_ahead(sketch, accesses, nest, last, presets.LOOP_BYTES_AHEAD)
    take_turns(sketch, nest.domain.leaves[-1], turns)


def combine_columns(mapper: Mapper, name: str, finisher: int | None = None) -> GpuSketch:
    sketch = mapper.plan(name, finisher=finisher)
    chunk = sketch.combine(*reducing_nests(sketch.nests))
    mapper.survey(sketch)
    # Many chunks make narrow tiles, since only the tiles give blocks here.
    needed = ceil_div(chunk.extent, integer(presets.MOST_AHEAD))
    tallest = power_of_two(needed, presets.BLOCK // presets.FEWEST_ON_ROW)
    tiles, height = _tile_columns(mapper, sketch, ceil_div(integer(presets.BLOCK), tallest))
    make_tasks(sketch, *tiles)
    _down_columns(sketch, sketch.passes[0], chunk, height)
    sketch.launch(most_threads=presets.BLOCK)
    return sketch


def _tile_columns(
    mapper: Mapper, sketch: GpuSketch, widest: Scalar
) -> tuple[list[IterDomain], Scalar]:
    """Threads along x take neighbouring vectors. Gives the axes of the tiles, and those along y."""
    (*batch, last), width = sketch.outer.leaves, integer(mapper.lanes)
    threads = settled(
        apply("minimum", power_of_two(ceil_div(last.extent, width), presets.BLOCK), widest)
    )
    tiles, columns = sketch.split(last, times(threads, width), "tile")
    sketch.parallelize(sketch.vectorize(columns)[0], Parallel.THREAD_X)
    return [*batch, tiles], ceil_div(integer(presets.BLOCK), threads)


def _down_columns(sketch: GpuSketch, nest: Nest, rows: IterDomain, threads: Scalar) -> None:
    if adds_floats(nest):
        rows = reduce_in_blocks(sketch, rows, presets.BLOCK_STEPS * presets.BLOCK // presets.WARP)
    distribute(sketch, rows, threads, Parallel.THREAD_Y)
