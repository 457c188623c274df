"""Scans on a GPU. A long one first reduces its chunks, so that each can start from those before."""

from __future__ import annotations

from collections.abc import Iterator

from fuser.ir.nodes import Scan, TensorView
from fuser.ir.scalars import apply, integer
from fuser.ir.sizes import ceil_div
from fuser.scheduling.choices import at_least_one, keep_only, share
from fuser.scheduling.gpu import presets
from fuser.scheduling.gpu.columns import read_ahead, thread_per_column
from fuser.scheduling.gpu.mapper import Mapper, alone, among_threads, carried
from fuser.scheduling.gpu.shapes import holds, row_block, settled, variants
from fuser.scheduling.gpu.sketch import GpuSketch
from fuser.scheduling.gpu.stages import are_few_and_long, block_per_chunk, cut_chunks
from fuser.scheduling.nesting import points
from fuser.scheduling.schedule import Nest, Role


def along_rows(mapper: Mapper) -> list[GpuSketch]:
    sketch = mapper.plan("rows")
    accesses = mapper.survey(sketch)
    (nest,) = sketch.passes
    rows = points(sketch.outer)
    lead, roots = mapper.lead(sketch, accesses, nest), sketch.outer.root + nest.domain.root
    vectors = mapper.streaming_vectors(sketch, accesses, nest, lead, peel=False)
    steps = mapper.steps(sketch, vectors.extent, presets.SCAN_STEPS)
    block = row_block(vectors.extent, steps, presets.BLOCK)
    among_threads(sketch, nest, vectors, block[0], presets.BLOCK)
    mapper.rows_over_grid(sketch, block, presets.BLOCK)
    sketch.launch(aligned=True)
    staged = []
    for stage, own in _stages(mapper):
        # Every stage must end a chunk at the same element.
        same = carried(lead, roots, stage.outer.root + own.domain.root)
        axis = mapper.streaming_vectors(stage, mapper.survey(stage), own, same, peel=False)
        block_per_chunk(mapper, stage, own, axis)
        staged.append(stage)
    few = are_few_and_long(mapper, rows, vectors.extent, presets.BLOCK)
    return variants(few, staged, [sketch])


def down_columns(mapper: Mapper) -> list[GpuSketch]:
    direct = thread_per_column(mapper)
    rows = points(direct.passes[0].domain)
    vectors = at_least_one(ceil_div(points(direct.outer), integer(mapper.lanes)))
    wanted = at_least_one(apply("div", mapper.resident_threads, vectors))
    chunks = apply("minimum", wanted, presets.MOST_COLUMN_CHUNKS)
    size = settled(share(rows, chunks, integer(2 * presets.BLOCK_STEPS)))
    staged = []
    for stage, own in _stages(mapper):
        read_ahead(mapper, stage, mapper.survey(stage))
        alone(stage, own, cut_chunks(stage, own.domain.leaves[0], size)[1])
        for nest in stage.passes[:-1]:
            alone(stage, nest, nest.domain.leaves[0])
        mapper.over_grid(stage, mapper.vectorize(stage, stage.outer, None))
        staged.append(stage)
    few = holds(("le", presets.CHUNK_STEPS, wanted), ("le", presets.LONG_COLUMN, rows))
    return variants(few, staged, [direct])


def _stages(mapper: Mapper) -> Iterator[tuple[GpuSketch, Nest]]:
    """Each launch, and the nest that its caller is to cut into chunks.

    A scan of a scan's results takes one more stage, since its chunks' totals need those.
    """
    last = max(_depths(mapper).values()) + 1
    for number in range(1, last + 1):
        name = "scan_chunks" if number == last else "chunks" + f"_{number}" * (number > 1)
        sketch = mapper.plan(name)
        (nest,) = sketch.passes
        if number < last:
            keep_only(sketch, [nest])
            sketch.defer(nest)
        if nest.has(Role.SCAN):
            sketch.combine(nest)
        yield sketch, nest


def _depths(mapper: Mapper) -> dict[TensorView, int]:
    """For each anchor, the most scans on a way to it."""
    depths: dict[TensorView, int] = {}
    for anchor in mapper.segment.anchors:
        op = anchor.tensor.op
        behind = max((depths.get(read.tensor, 0) for read in anchor.reads), default=0)
        depths[anchor.tensor] = behind + (isinstance(op, Scan) and op.dim in anchor.order)
    return depths
