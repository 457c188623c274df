"""Row reductions on a GPU. A row that is passed over twice waits in shared memory."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from fuser.ir.nodes import TensorView
from fuser.ir.scalars import ONE, TRUE, ZERO, Scalar, apply, fold, integer
from fuser.ir.sizes import all_of, any_of, ceil_div, compute, times
from fuser.scheduling.accesses import Survey
from fuser.scheduling.choices import at_least_one, merged, share
from fuser.scheduling.gpu import presets
from fuser.scheduling.gpu.columns import combine_columns
from fuser.scheduling.gpu.mapper import Mapper, among_threads, carried, distribute
from fuser.scheduling.gpu.shapes import holds, power_of_two, row_block, settled, variants
from fuser.scheduling.gpu.sketch import GpuSketch, held_bytes
from fuser.scheduling.gpu.stages import are_few_and_long, rows_in_chunks
from fuser.scheduling.loop_domain import Parallel
from fuser.scheduling.nesting import points, worth_keeping
from fuser.scheduling.schedule import Sink
from fuser.segmentation.recomputation import cost_of


class _Form(NamedTuple):
    """A schedule whose outer loops are yet to be mapped, and the shape of its blocks."""

    sketch: GpuSketch
    block: tuple[Scalar, Scalar]
    shared_bytes: Scalar = ZERO


def schedule_rows(mapper: Mapper) -> list[GpuSketch]:
    streamed, vectors = _streamed(mapper)
    rows = points(streamed.sketch.outer)
    is_reread = len(streamed.sketch.passes) > 1 or bool(mapper.group.finishers)
    held = _held(mapper) if is_reread else None
    if mapper.group.finishers:
        return _beside_rows(mapper, streamed, held)
    mapper.rows_over_grid(*(held or streamed)[:2], mapper.row_threads)
    if held is None:
        if not is_reread:
            streamed.sketch.launch(aligned=True)
        few = are_few_and_long(mapper, rows, vectors, mapper.row_threads)
        return variants(few, rows_in_chunks(mapper), [streamed.sketch])
    blocks = times(rows, held.sketch.schedule.cluster or ONE)
    is_worthwhile = any_of(
        holds(("le", held.shared_bytes, presets.HELD_BY_BLOCK)),
        holds(("le", mapper.gpu.multiprocessors // 2, blocks)),
    )
    return variants(
        all_of(_fits(mapper, held), is_worthwhile), [held.sketch], rows_in_chunks(mapper)
    )


def _streamed(mapper: Mapper) -> tuple[_Form, Scalar]:
    """Each pass reads the row from memory. Also gives the vectors of the longest pass."""
    sketch = mapper.plan("rows")
    accesses = mapper.survey(sketch)
    nests = sketch.passes
    if mapper.group.finishers:
        axes = [mapper.vectorize(sketch, nest.domain, None) for nest in nests]
    else:
        leads = {nest: mapper.lead(sketch, accesses, nest) for nest in nests}
        axes = [
            mapper.streaming_vectors(sketch, accesses, *pair, peel=True) for pair in leads.items()
        ]
    vectors = fold("maximum", dict.fromkeys(axis.extent for axis in axes), ONE)
    steps = mapper.steps(sketch, vectors, presets.ROW_STEPS)
    block = row_block(vectors, steps, mapper.row_threads)
    for nest, axis in zip(nests, axes, strict=True):
        among_threads(sketch, nest, axis, block[0], mapper.row_threads)
    return _Form(sketch, block), vectors


def _held(mapper: Mapper) -> _Form | None:
    """A thread copies its vectors to shared memory once. A cluster's blocks share a long row.

    None if the passes differ in shape, so that a thread would not meet the same elements in each.
    """
    sketch = mapper.plan("rows_held", keep=_costly_rows(mapper))
    nests = sketch.passes
    if len({tuple(axis.extent for axis in nest.domain.root) for nest in nests}) > 1:
        return None
    accesses = mapper.survey(sketch, alike=True)
    inputs, others = _input_bytes(mapper, sketch, accesses), held_bytes(nests)
    vector_bytes = (inputs + others) * mapper.lanes
    if not vector_bytes:
        return None
    # Columns that are accumulated must stay with their threads from row to row.
    is_free = not mapper.group.finishers
    leads = _leads(mapper, sketch, accesses) if is_free else [None] * len(nests)
    axes = [
        mapper.vectorize(sketch, nest.domain, lead, peel=is_free)
        for nest, lead in zip(nests, leads, strict=True)
    ]
    parts = _cluster(mapper, points(sketch.outer), axes[0].extent, vector_bytes)
    room = settled(ceil_div(axes[0].extent, parts))
    steps = mapper.steps(sketch, axes[0].extent, _share(mapper, accesses, vector_bytes, parts))
    threads, rows = row_block(room, steps, mapper.row_threads)
    if parts is not ONE:
        alone = apply("eq", parts, 1)
        threads = settled(apply("where", alone, threads, apply("maximum", threads, presets.WARP)))
        rows = settled(apply("where", alone, rows, 1))
    for axis in axes:
        if parts is not ONE:
            part, axis = sketch.split(axis, room, "part")
            sketch.parallelize(part, Parallel.CLUSTER)
        distribute(sketch, axis, threads, Parallel.THREAD_X)
    rows = rows if sketch.outer.leaves else ONE
    length = times(times(room, rows), integer(mapper.lanes))
    sketch.hold(inputs)
    sketch.launch(aligned=True, cluster=None if parts is ONE else parts)
    return _Form(sketch, (threads, rows), times(length, integer(inputs + others)))


def _share(mapper: Mapper, accesses: Survey, vector_bytes: int, parts: Scalar) -> Scalar:
    """The most vectors for a thread. Its joins cost the same whatever its share, so it takes more
    where they leave least time: with 16-bit data, with costly ops, and across a cluster."""
    is_costly = sum(nest.cost for nest in accesses.nests) >= presets.COSTLY_ROW
    wanted = max(mapper.lanes, 8) if is_costly else mapper.lanes
    most = max(2, presets.HELD_BY_THREAD // vector_bytes)
    return settled(apply("where", apply("eq", parts, 1), min(wanted, most), min(2 * wanted, most)))


def _costly_rows(mapper: Mapper) -> list[TensorView]:
    """Shared memory is scarcer than arithmetic."""
    costs = {anchor.tensor: sum(map(cost_of, anchor.ops)) for anchor in mapper.segment.anchors}
    return [t for t in worth_keeping(mapper.segment, mapper.early) if costs[t] >= presets.KEEP_COST]


def _input_bytes(mapper: Mapper, sketch: GpuSketch, accesses: Survey) -> int:
    """What shared memory holds of inputs, for each element of a row."""
    inputs: Counter[TensorView] = Counter()
    for nest in sketch.passes:
        inputs |= mapper.streams(sketch, accesses, nest, nest.domain.leaves[-1])
    return sum(t.dtype.itemsize for t in inputs.elements() if not t.dtype.is_complex)


def _leads(mapper: Mapper, sketch: GpuSketch, accesses: Survey) -> list[Sink | None]:
    """One array for all the passes to align their vectors in, along the axes of each."""
    nests = sketch.passes
    for found in reversed(nests):
        if lead := mapper.lead(sketch, accesses, found):
            return [carried(lead, found.domain.root, nest.domain.root) for nest in nests]
    return [None] * len(nests)


def _cluster(mapper: Mapper, rows: Scalar, vectors: Scalar, vector_bytes: int) -> Scalar:
    """The blocks on a row: enough to hold it, and more while multiprocessors would idle."""
    most = min(mapper.gpu.max_cluster, 1 << mapper.max_blocks.bit_length() - 1)
    room = min(presets.HELD_BY_BLOCK, mapper.gpu.shared_bytes - presets.SPARE_SHARED_BYTES)
    needed = ceil_div(vectors, integer(max(1, room // vector_bytes)))
    if compute("le", vectors, presets.FEWEST_IN_PART) is TRUE and needed is ONE:
        return ONE
    idle = apply("div", mapper.gpu.multiprocessors, at_least_one(rows))
    useful = apply("minimum", idle, apply("div", vectors, presets.FEWEST_IN_PART))
    return power_of_two(apply("maximum", needed, useful), most)


def _fits(mapper: Mapper, form: _Form) -> Scalar:
    return holds(("le", form.shared_bytes, mapper.gpu.shared_bytes - presets.SPARE_SHARED_BYTES))


def _beside_rows(mapper: Mapper, streamed: _Form, held: _Form | None) -> list[GpuSketch]:
    """A row's threads stay for a chunk of rows, and accumulate its columns."""
    # As many blocks as stay resident together, if each thread has 64 registers.
    best = held or streamed
    blocks = apply("div", presets.RESIDENT_THREADS // 2, times(*best.block))
    if held:
        room = apply("add", held.shared_bytes, presets.SPARE_SHARED_BYTES // 2)
        blocks = apply("minimum", blocks, apply("div", mapper.gpu.shared_bytes, room))
    teams = times(times(at_least_one(blocks), best.block[1]), integer(mapper.gpu.multiprocessors))
    teams = at_least_one(apply("div", teams, best.sketch.schedule.cluster or ONE))
    size = settled(share(points(best.sketch.outer), teams, integer(presets.MOST_AHEAD)))
    for sketch, block, _ in filter(None, (streamed, held)):
        chunk, in_chunk = sketch.split(merged(sketch, *sketch.outer.leaves), size, "chunk")
        sketch.split(in_chunk, presets.BLOCK_STEPS)
        sketch.rfactor(chunk)
        distribute(sketch, chunk, block[1], Parallel.THREAD_Y, over_tasks=True)
        sketch.launch(most_threads=mapper.row_threads)
    firsts = [streamed.sketch]
    if held:
        firsts = variants(_fits(mapper, held), [held.sketch], firsts)
    finishers = range(len(mapper.group.finishers))
    return firsts + [combine_columns(mapper, f"combine_{n}", n) for n in finishers]
