"""Rows that many blocks share: one launch for each pass, with partial results between them."""

from __future__ import annotations

from dataclasses import replace

from fuser.ir.domains import IterDomain
from fuser.ir.nodes import Scan, TensorView
from fuser.ir.scalars import ONE, Scalar, integer
from fuser.ir.sizes import ceil_div, times
from fuser.scheduling.choices import at_least_one, make_tasks, share
from fuser.scheduling.gpu import tuning
from fuser.scheduling.gpu.mapper import Mapper, among_threads, passes
from fuser.scheduling.gpu.shapes import holds, row_block, settled
from fuser.scheduling.loop_domain import Parallel
from fuser.scheduling.nests import combine_chunks, per_chunk, points
from fuser.scheduling.schedule import Nest, Role, Schedule
from fuser.segmentation.storage import Location, allocate

Partials = dict[TensorView, tuple[Location, ...]]


def are_few_and_long(mapper: Mapper, rows: Scalar, vectors: Scalar, threads: int) -> Scalar:
    """Whether a block of these threads for each row would leave multiprocessors idle."""
    return holds(
        ("lt", rows, 2 * mapper.gpu.multiprocessors),
        ("lt", tuning.LONG_ROW_STEPS * threads, vectors),
    )


def rows_in_chunks(mapper: Mapper) -> list[Schedule]:
    """Each block first combines the chunks of the earlier passes, and then takes its own chunk."""
    count = len(passes(mapper.plan("")))
    schedules: list[Schedule] = []
    partials: Partials = {}
    chunks: list[Scalar] = []
    for number in range(count + 1):
        name = f"pass{number + 1}_chunks" if count > 1 else "chunks"
        schedule = mapper.plan(name if number < count else "combine")
        every = passes(schedule)
        own = every[number] if number < count else None
        is_last = own is None or (number == count - 1 and not own.has(Role.REDUCE))
        earlier = [(n, c) for n, c in zip(every, chunks, strict=False) if n.has(Role.REDUCE)]
        kept = [own, *(nest for nest, _ in earlier)]
        schedule.nests = [
            nest for nest in schedule.nests if nest in kept or (is_last and nest not in every)
        ]
        for nest, extent in earlier:
            combine_chunks(nest, extent)
        schedule.partials = partials
        if own is None:
            _combine(mapper, schedule, chunks[-1])
        else:
            own.sinks = [
                replace(s, role=Role.PARTIAL) if s.role is Role.REDUCE else s for s in own.sinks
            ]
            accesses = mapper.survey(schedule)
            lead = mapper.lead(schedule, accesses, own)
            vectors = mapper.streaming_vectors(schedule, accesses, own, lead, peel=True)
            chunks.append(block_per_chunk(mapper, schedule, own, vectors))
        schedules.append(schedule)
        if is_last:
            break
    return schedules


def block_per_chunk(mapper: Mapper, schedule: Schedule, nest: Nest, vectors: IterDomain) -> Scalar:
    """Cut the nest's row into chunks, and give their number. The other passes combine chunks."""
    outer, threads = schedule.outer, integer(tuning.BLOCK)
    steps = share(
        ceil_div(vectors.extent, threads),
        mapper.chunks_for(points(outer)),
        integer(tuning.CHUNK_STEPS),
    )
    chunk, in_chunk = cut_chunks(mapper, schedule, nest, vectors, settled(times(steps, threads)))
    make_tasks(outer, *outer.leaves[1:], chunk)
    among_threads(nest, in_chunk, threads, tuning.BLOCK)
    for other in passes(schedule):
        if other is not nest:
            other.domain.distribute(other.domain.leaves[0], threads, Parallel.THREAD_X)
    schedule.block, schedule.max_threads = (threads, ONE), tuning.BLOCK
    return chunk.extent


def cut_chunks(
    mapper: Mapper, schedule: Schedule, nest: Nest, axis: IterDomain, size: Scalar
) -> tuple[IterDomain, IterDomain]:
    """Hand the chunks of an axis to the outer loops, and allocate the nest's partial results."""
    chunk, in_chunk = nest.domain.split(axis, size, "chunk", reach=at_least_one(axis.extent))
    nest.domain.hand_over(chunk, schedule.outer)
    schedule.chunk = chunk
    for tensor in (sink.tensor for sink in nest.sinks if sink.role is Role.PARTIAL):
        arrays = per_chunk(tensor, chunk.extent, mapper.storage)
        if tensor in schedule.shifted:
            arrays += per_chunk(tensor, chunk.extent, mapper.storage, "reference")
        if isinstance(tensor.op, Scan):
            arrays = tuple(_without_axis(array, 1 + tensor.op.dim) for array in arrays)
        schedule.partials[tensor] = arrays
    return chunk, in_chunk


def _without_axis(array: Location, axis: int) -> Location:
    shape = (*array.shape[:axis], ONE, *array.shape[axis + 1 :])
    memory = array.allocation
    return allocate(memory.name, "temporary", memory.dtype, shape, array.layout.order)


def _combine(mapper: Mapper, schedule: Schedule, chunks: Scalar) -> None:
    mapper.survey(schedule)
    block = row_block(chunks, integer(tuning.MOST_AHEAD), tuning.BLOCK)
    for nest in passes(schedule):
        nest.domain.distribute(nest.domain.leaves[0], block[0], Parallel.THREAD_X)
    mapper.rows_over_grid(schedule, block, tuning.BLOCK)
