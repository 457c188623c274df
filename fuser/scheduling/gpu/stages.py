"""Rows that many blocks share: one launch for each pass, with partial results between them."""

from __future__ import annotations

from fuser.ir.domains import IterDomain
from fuser.ir.scalars import Scalar, integer
from fuser.ir.sizes import ceil_div, times
from fuser.scheduling.choices import keep_only, make_tasks, share
from fuser.scheduling.gpu import presets
from fuser.scheduling.gpu.mapper import Mapper, among_threads, distribute
from fuser.scheduling.gpu.shapes import holds, row_block, settled
from fuser.scheduling.gpu.sketch import GpuSketch
from fuser.scheduling.loop_domain import Parallel
from fuser.scheduling.nesting import points, reducing_nests
from fuser.scheduling.schedule import Nest, Role


def are_few_and_long(mapper: Mapper, rows: Scalar, vectors: Scalar, threads: int) -> Scalar:
    """Whether a block of these threads for each row would leave multiprocessors idle."""
    return holds(
        ("lt", rows, 2 * mapper.gpu.multiprocessors),
        ("lt", presets.LONG_ROW_STEPS * threads, vectors),
    )


def rows_in_chunks(mapper: Mapper) -> list[GpuSketch]:
    """Each block first combines the chunks of the earlier passes, and then takes its own chunk."""
    count = len(mapper.plan("rows").passes)
    sketches: list[GpuSketch] = []
    chunks: list[Scalar] = []
    for number in range(count + 1):
        name = f"pass{number + 1}_chunks" if count > 1 else "chunks"
        sketch = mapper.plan(name if number < count else "combine")
        every = sketch.passes
        own = every[number] if number < count else None
        is_last = own is None or (number == count - 1 and not own.has(Role.REDUCE))
        earlier = list(reducing_nests(every[:number]))
        keep_only(sketch, [own, *earlier, *(n for n in sketch.nests if is_last and n not in every)])
        for nest in earlier:
            sketch.combine(nest)
        if own is None:
            combine_rows(mapper, sketch, chunks[-1])
        else:
            if own.has(Role.REDUCE):
                sketch.defer(own)
            accesses = mapper.survey(sketch)
            lead = mapper.lead(sketch, accesses, own)
            vectors = mapper.streaming_vectors(sketch, accesses, own, lead, peel=True)
            chunks.append(block_per_chunk(mapper, sketch, own, vectors))
        sketches.append(sketch)
        if is_last:
            break
    return sketches


def block_per_chunk(mapper: Mapper, sketch: GpuSketch, nest: Nest, vectors: IterDomain) -> Scalar:
    """Cut the nest's row into chunks, and give their number. The other passes combine chunks."""
    outer, threads = sketch.outer, integer(presets.BLOCK)
    steps = share(
        ceil_div(vectors.extent, threads),
        mapper.chunks_for(points(outer)),
        integer(presets.CHUNK_STEPS),
    )
    chunk, in_chunk = cut_chunks(sketch, vectors, settled(times(steps, threads)))
    make_tasks(sketch, *outer.leaves[1:], chunk)
    among_threads(sketch, nest, in_chunk, threads, presets.BLOCK)
    for other in sketch.passes:
        if other is not nest:
            distribute(sketch, other.domain.leaves[0], threads, Parallel.THREAD_X)
    return chunk.extent


def cut_chunks(sketch: GpuSketch, axis: IterDomain, size: Scalar) -> tuple[IterDomain, IterDomain]:
    chunk, in_chunk = sketch.split(axis, size, "chunk", nonempty=True)
    sketch.rfactor(chunk)
    return chunk, in_chunk


def combine_rows(mapper: Mapper, sketch: GpuSketch, chunks: Scalar) -> None:
    mapper.survey(sketch)
    block = row_block(chunks, integer(presets.MOST_AHEAD), presets.BLOCK)
    for nest in sketch.passes:
        distribute(sketch, nest.domain.leaves[0], block[0], Parallel.THREAD_X)
    mapper.rows_over_grid(sketch, block, presets.BLOCK)
