"""Row reductions on a GPU. A row that is passed over twice waits in shared memory."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from fuser.ir.nodes import TensorView
from fuser.ir.scalars import ONE, TRUE, Scalar, apply, fold, integer
from fuser.ir.sizes import all_of, any_of, ceil_div, compute, times
from fuser.scheduling.accesses import Accesses
from fuser.scheduling.choices import at_least_one, share
from fuser.scheduling.gpu import tuning
from fuser.scheduling.gpu.columns import combine_columns
from fuser.scheduling.gpu.mapper import Mapper, among_threads, carried, passes
from fuser.scheduling.gpu.shapes import holds, power_of_two, row_block, settled, variants
from fuser.scheduling.gpu.stages import are_few_and_long, rows_in_chunks
from fuser.scheduling.loop_domain import Parallel
from fuser.scheduling.nests import allocate_partials, per_chunk, points
from fuser.scheduling.schedule import Held, Role, Schedule, Sink, reducer_of
from fuser.segmentation.recomputation import cost_of


class _Form(NamedTuple):
    """A schedule whose outer loops are yet to be mapped, and the shape of its blocks."""

    schedule: Schedule
    block: tuple[Scalar, Scalar]


def schedule_rows(mapper: Mapper) -> list[Schedule]:
    streamed, vectors = _streamed(mapper)
    rows = points(streamed.schedule.outer)
    is_reread = len(passes(streamed.schedule)) > 1 or bool(mapper.group.finishers)
    held = _held(mapper) if is_reread else None
    if mapper.group.finishers:
        return _beside_rows(mapper, streamed, held)
    mapper.rows_over_grid(*(held or streamed), mapper.row_threads)
    if held is None:
        streamed.schedule.if_aligned = not is_reread
        few = are_few_and_long(mapper, rows, vectors, mapper.row_threads)
        return variants(few, rows_in_chunks(mapper), [streamed.schedule])
    blocks = times(rows, held.schedule.cluster or ONE)
    is_worthwhile = any_of(
        holds(("le", _block_bytes(held), tuning.HELD_BY_BLOCK)),
        holds(("le", mapper.gpu.multiprocessors // 2, blocks)),
    )
    return variants(
        all_of(_fits(mapper, held), is_worthwhile), [held.schedule], rows_in_chunks(mapper)
    )


def _streamed(mapper: Mapper) -> tuple[_Form, Scalar]:
    """Each pass reads the row from memory. Also gives the vectors of the longest pass."""
    schedule = mapper.plan("rows")
    accesses = mapper.survey(schedule)
    nests = passes(schedule)
    if mapper.group.finishers:
        axes = [mapper.vectorize(schedule, nest.domain, None) for nest in nests]
    else:
        leads = {nest: mapper.lead(schedule, accesses, nest) for nest in nests}
        axes = [
            mapper.streaming_vectors(schedule, accesses, *pair, peel=True) for pair in leads.items()
        ]
    vectors = fold("maximum", dict.fromkeys(axis.extent for axis in axes), ONE)
    steps = mapper.steps(schedule, vectors, tuning.ROW_STEPS)
    block = row_block(vectors, steps, mapper.row_threads)
    for nest, axis in zip(nests, axes, strict=True):
        among_threads(nest, axis, block[0], mapper.row_threads)
    return _Form(schedule, block), vectors


def _held(mapper: Mapper) -> _Form | None:
    """A thread copies its vectors to shared memory once. A cluster's blocks share a long row.

    None if the passes differ in shape, so that a thread would not meet the same elements in each.
    """
    schedule = mapper.plan("rows_held", keep_rows=True)
    _keep_only_costly(mapper, schedule)
    nests = passes(schedule)
    if len({tuple(axis.extent for axis in nest.domain.root) for nest in nests}) > 1:
        return None
    accesses = mapper.survey(schedule, alike=True)
    inputs, others = _element_bytes(mapper, schedule, accesses)
    vector_bytes = (inputs + others) * mapper.lanes
    if not vector_bytes:
        return None
    # Columns that are accumulated must stay with their threads from row to row.
    is_free = not mapper.group.finishers
    leads = _leads(mapper, schedule, accesses) if is_free else [None] * len(nests)
    axes = [
        mapper.vectorize(schedule, nest.domain, lead, peel=is_free)
        for nest, lead in zip(nests, leads, strict=True)
    ]
    parts = _cluster(mapper, points(schedule.outer), axes[0].extent, vector_bytes)
    room = settled(ceil_div(axes[0].extent, parts))
    steps = mapper.steps(schedule, axes[0].extent, _share(mapper, accesses, vector_bytes, parts))
    threads, rows = row_block(room, steps, mapper.row_threads)
    if parts is not ONE:
        alone = apply("eq", parts, 1)
        threads = settled(apply("where", alone, threads, apply("maximum", threads, tuning.WARP)))
        rows = settled(apply("where", alone, rows, 1))
        schedule.cluster = parts
    for nest, axis in zip(nests, axes, strict=True):
        if parts is not ONE:
            part, axis = nest.domain.split(axis, room, "part")
            nest.domain.parallelize(part, Parallel.CLUSTER)
        nest.domain.distribute(axis, threads, Parallel.THREAD_X)
    rows = rows if schedule.outer.leaves else ONE
    length = times(times(room, rows), integer(mapper.lanes))
    schedule.held, schedule.if_aligned = Held(room, length, inputs, inputs + others), True
    schedule.passed |= {room: "part_size", length: "held_size"}
    return _Form(schedule, (threads, rows))


def _share(mapper: Mapper, accesses: Accesses, vector_bytes: int, parts: Scalar) -> Scalar:
    """The most vectors for a thread. Its joins cost the same whatever its share, so it takes more
    where they leave least time: with 16-bit data, with costly ops, and across a cluster."""
    is_costly = sum(nest.cost for nest in accesses.nests) >= tuning.COSTLY_ROW
    wanted = max(mapper.lanes, 8) if is_costly else mapper.lanes
    most = max(2, tuning.HELD_BY_THREAD // vector_bytes)
    return settled(apply("where", apply("eq", parts, 1), min(wanted, most), min(2 * wanted, most)))


def _keep_only_costly(mapper: Mapper, schedule: Schedule) -> None:
    """Shared memory is scarcer than arithmetic."""
    costs = {anchor.tensor: sum(map(cost_of, anchor.ops)) for anchor in mapper.segment.anchors}
    for nest in schedule.nests:
        nest.sinks = [
            s for s in nest.sinks if s.role is not Role.KEEP or costs[s.tensor] >= tuning.KEEP_COST
        ]
    schedule.nests = [nest for nest in schedule.nests if nest.sinks]


def _element_bytes(mapper: Mapper, schedule: Schedule, accesses: Accesses) -> tuple[int, int]:
    """What shared memory holds for each element of a row: of inputs, and of values and sums."""
    inputs: Counter[TensorView] = Counter()
    others = 0
    for nest in passes(schedule):
        inputs |= mapper.streams(schedule, accesses, nest, nest.domain.leaves[-1])
        for sink in nest.sinks:
            dtype = sink.tensor.dtype
            if sink.role is Role.KEEP:
                others += dtype.compute.itemsize
            elif sink.role is Role.ACCUMULATE:
                state = reducer_of(sink.tensor).identity(sink.tensor.producers[0].dtype)
                others += sum(part.dtype.itemsize for part in state)
    return sum(t.dtype.itemsize for t in inputs.elements() if not t.dtype.is_complex), others


def _leads(mapper: Mapper, schedule: Schedule, accesses: Accesses) -> list[Sink | None]:
    """One array for all the passes to align their vectors in, along the axes of each."""
    nests = passes(schedule)
    for found in reversed(nests):
        if lead := mapper.lead(schedule, accesses, found):
            return [carried(lead, found.domain.root, nest.domain.root) for nest in nests]
    return [None] * len(nests)


def _cluster(mapper: Mapper, rows: Scalar, vectors: Scalar, vector_bytes: int) -> Scalar:
    """The blocks on a row: enough to hold it, and more while multiprocessors would idle."""
    most = min(mapper.gpu.max_cluster, 1 << mapper.max_blocks.bit_length() - 1)
    room = min(tuning.HELD_BY_BLOCK, mapper.gpu.shared_bytes - tuning.SPARE_SHARED_BYTES)
    needed = ceil_div(vectors, integer(max(1, room // vector_bytes)))
    if compute("le", vectors, tuning.FEWEST_IN_PART) is TRUE and needed is ONE:
        return ONE
    idle = apply("div", mapper.gpu.multiprocessors, at_least_one(rows))
    useful = apply("minimum", idle, apply("div", vectors, tuning.FEWEST_IN_PART))
    return power_of_two(apply("maximum", needed, useful), most)


def _block_bytes(form: _Form) -> Scalar:
    assert form.schedule.held
    return times(form.schedule.held.length, integer(form.schedule.held.element_bytes))


def _fits(mapper: Mapper, form: _Form) -> Scalar:
    return holds(("le", _block_bytes(form), mapper.gpu.shared_bytes - tuning.SPARE_SHARED_BYTES))


def _beside_rows(mapper: Mapper, streamed: _Form, held: _Form | None) -> list[Schedule]:
    """A row's threads stay for a chunk of rows, and accumulate its columns."""
    # As many blocks as stay resident together, if each thread has 64 registers.
    best = held or streamed
    blocks = apply("div", tuning.RESIDENT_THREADS // 2, times(*best.block))
    if held:
        room = apply("add", _block_bytes(held), tuning.SPARE_SHARED_BYTES // 2)
        blocks = apply("minimum", blocks, apply("div", mapper.gpu.shared_bytes, room))
    teams = times(times(at_least_one(blocks), best.block[1]), integer(mapper.gpu.multiprocessors))
    teams = at_least_one(apply("div", teams, best.schedule.cluster or ONE))
    size = settled(share(points(best.schedule.outer), teams, integer(tuning.MOST_AHEAD)))
    first = streamed.schedule
    for schedule, block in filter(None, (streamed, held)):
        outer = schedule.outer
        chunk, in_chunk = outer.split(outer.merge(*outer.leaves), size, "chunk")
        outer.split(in_chunk, tuning.BLOCK_STEPS)
        outer.distribute(chunk, block[1], Parallel.THREAD_Y, Parallel.TASK)
        schedule.block, schedule.max_threads = block, mapper.row_threads
        allocate_partials(schedule, chunk, mapper.storage)
        schedule.partials = first.partials
        for tensor in () if schedule.held else schedule.partials:
            schedule.spilled[tensor] = per_chunk(tensor, chunk.extent, mapper.storage, "acc")
    schedules = variants(_fits(mapper, held), [held.schedule], [first]) if held else [first]
    finishers = enumerate(mapper.group.finishers)
    return schedules + [combine_columns(mapper, f"combine_{n}", g, first) for n, g in finishers]
