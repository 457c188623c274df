"""Scans on a GPU. A long one first reduces its chunks, so that each can start from those before."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from fuser.ir.nodes import Scan, TensorView
from fuser.ir.scalars import Scalar, apply, integer
from fuser.ir.sizes import ceil_div
from fuser.scheduling.choices import at_least_one, share
from fuser.scheduling.gpu import tuning
from fuser.scheduling.gpu.columns import read_ahead, thread_per_column
from fuser.scheduling.gpu.mapper import Mapper, alone, among_threads, carried, passes
from fuser.scheduling.gpu.shapes import holds, row_block, settled, variants
from fuser.scheduling.gpu.stages import Partials, are_few_and_long, block_per_chunk, cut_chunks
from fuser.scheduling.nests import combine_chunks, points
from fuser.scheduling.schedule import Nest, Role, Schedule


def along_rows(mapper: Mapper) -> list[Schedule]:
    schedule = mapper.plan("rows")
    accesses = mapper.survey(schedule)
    (nest,) = passes(schedule)
    rows = points(schedule.outer)
    lead, roots = mapper.lead(schedule, accesses, nest), schedule.outer.root + nest.domain.root
    vectors = mapper.streaming_vectors(schedule, accesses, nest, lead, peel=False)
    steps = mapper.steps(schedule, vectors.extent, tuning.SCAN_STEPS)
    block = row_block(vectors.extent, steps, tuning.BLOCK)
    among_threads(nest, vectors, block[0], tuning.BLOCK)
    mapper.rows_over_grid(schedule, block, tuning.BLOCK)
    schedule.if_aligned = True
    staged = []
    for stage, own in _stages(mapper):
        # Every stage must end a chunk at the same element.
        same = carried(lead, roots, stage.outer.root + own.domain.root)
        axis = mapper.streaming_vectors(stage, mapper.survey(stage), own, same, peel=False)
        block_per_chunk(mapper, stage, own, axis)
        staged.append(stage)
    few = are_few_and_long(mapper, rows, vectors.extent, tuning.BLOCK)
    return variants(few, staged, [schedule])


def down_columns(mapper: Mapper) -> list[Schedule]:
    direct = thread_per_column(mapper)
    rows = points(passes(direct)[0].domain)
    vectors = at_least_one(ceil_div(points(direct.outer), integer(mapper.lanes)))
    wanted = at_least_one(apply("div", mapper.resident_threads, vectors))
    chunks = apply("minimum", wanted, tuning.MOST_COLUMN_CHUNKS)
    size = settled(share(rows, chunks, integer(2 * tuning.BLOCK_STEPS)))
    staged = []
    for stage, own in _stages(mapper):
        read_ahead(mapper, stage, mapper.survey(stage))
        alone(own, cut_chunks(mapper, stage, own, own.domain.leaves[0], size)[1])
        for nest in passes(stage)[:-1]:
            alone(nest, nest.domain.leaves[0])
        mapper.over_grid(stage, mapper.vectorize(stage, stage.outer, None))
        staged.append(stage)
    few = holds(("le", tuning.CHUNK_STEPS, wanted), ("le", tuning.LONG_COLUMN, rows))
    return variants(few, staged, [direct])


def _stages(mapper: Mapper) -> Iterator[tuple[Schedule, Nest]]:
    """Each schedule, and the nest that its caller is to cut into chunks.

    A scan of a scan's results takes one more stage, since its chunks' totals need those.
    """
    depths = _depths(mapper)
    last = max(depths.values()) + 1
    partials: Partials = {}
    for number in range(1, last + 1):
        name = "scan_chunks" if number == last else "chunks" + f"_{number}" * (number > 1)
        schedule = mapper.plan(name)
        (nest,) = passes(schedule)
        if number < last:
            nest.sinks = [
                sink if depths[sink.tensor] < number else replace(sink, role=Role.PARTIAL)
                for sink in nest.sinks
                if sink.role is Role.SCAN and depths[sink.tensor] <= number
            ]
            nest.sinks.sort(key=lambda sink: sink.role is Role.PARTIAL)
            schedule.nests = [nest]
        if scanned := [sink for sink in nest.sinks if sink.role is Role.SCAN]:
            before = Nest(nest.domain.beside(), scanned)
            combine_chunks(before, _chunks(partials), Role.SCAN)
            schedule.nests.insert(0, before)
        schedule.partials = partials
        yield schedule, nest


def _chunks(partials: Partials) -> Scalar:
    return next(iter(partials.values()))[0].shape[0]


def _depths(mapper: Mapper) -> dict[TensorView, int]:
    """For each anchor, the most scans on a way to it."""
    depths: dict[TensorView, int] = {}
    for anchor in mapper.segment.anchors:
        op = anchor.tensor.op
        behind = max((depths.get(read.tensor, 0) for read in anchor.reads), default=0)
        depths[anchor.tensor] = behind + (isinstance(op, Scan) and op.dim in anchor.order)
    return depths
