"""Map a segment's nests to threads and vector lanes.

No choice here depends on the number of threads, so results do not either.
"""

from __future__ import annotations

from fuser.analysis import algebra
from fuser.analysis.layout import product, times
from fuser.ir.domains import IterDomain
from fuser.ir.nodes import Scatter
from fuser.ir.scalars import ONE, ZERO, Constant, Scalar, apply, fold, integer
from fuser.scheduling.accesses import Accesses, NestAccesses
from fuser.scheduling.loop_domain import LoopDomain, Parallel, ceil_div, constant
from fuser.scheduling.nests import (
    allocate_partials,
    first_stage,
    plan_nests,
    plan_scatter,
    points,
    reducing_nests,
    second_stage,
)
from fuser.scheduling.schedule import Nest, Role, Schedule, is_float_sum
from fuser.segmentation.anchors import cost_of
from fuser.segmentation.groups import Group, Kind
from fuser.segmentation.segments import Segment
from fuser.segmentation.storage import Storage
from fuser.targets import Cpu

# Elements in one task of a pointwise loop, and the fewest in one chunk of a reduction.
TASK_ELEMENTS = 4096
CHUNK_ELEMENTS = 16384
# A two-stage reduction has at most this many chunks, which bounds its partial results.
MAX_CHUNKS = 64
# An accumulator takes this many plain additions before they go into a compensated total.
BLOCK_STEPS = 32
# Up to this many rows, a column reduction reads them all side by side, in one stage.
FEW_ROWS = 16
# Columns that accumulate at once, so that their accumulators stay in the first cache.
COLUMN_TILE = 2048
TRANSPOSE_TILE = 64
# A loop that costs less than this waits on its accumulator, unless it has several.
LATENCY_BOUND_COST = 12
ACCUMULATORS = 4
# Rough speeds of one core, in picoseconds for each element.
PICOSECONDS_PER_OP = 25
PICOSECONDS_PER_BYTE = 20


def schedule_for_cpu(segment: Segment, storage: Storage, cpu: Cpu) -> list[Schedule]:
    """The launches of a segment, in order. Each runs if its `when` holds."""
    scheduler = _Scheduler(segment, storage, cpu)
    match segment.group.kind:
        case Kind.COLUMNS:
            return scheduler.columns()
        case Kind.SCATTER:
            return scheduler.scatter()
        case _:
            return scheduler.rows()


def _lane_bytes(segment: Segment) -> int:
    """8 if most of the segment's work is 64 bits wide, else 4."""
    balance = 0
    for tensor in (*segment.inputs, *(op for anchor in segment.anchors for op in anchor.ops)):
        dtype = tensor.dtype.real
        if tensor.ndim and dtype.is_float:
            balance += (1 if dtype.itemsize == 8 else -1) * 4 * (1 + cost_of(tensor))
        elif tensor.ndim and dtype.is_integer:
            balance += 1 if dtype.itemsize == 8 else -1
    return 8 if balance > 0 else 4


class _Scheduler:
    def __init__(self, segment: Segment, storage: Storage, cpu: Cpu) -> None:
        self.segment, self.storage = segment, storage
        self.lane_bytes = _lane_bytes(segment)
        self.lanes = cpu.vector_bytes // self.lane_bytes

    def rows(self) -> list[Schedule]:
        group = self.segment.group
        lead = next(iter(group.outer))
        across = group.kind is Kind.POINTWISE or (
            group.kind is Kind.SCAN and lead.order[-1] in group.outer[lead]
        )
        schedule = plan_nests("rows" if group.inner(lead) else "elements", self.segment, group)
        accesses = self._prepare(schedule)
        if across:
            self._vectorize_outer(schedule, accesses)
            return [schedule]

        for nest, accessed in zip(schedule.nests, accesses.nests, strict=True):
            self._vectorize_nest(nest, accessed)
        outer = schedule.outer
        if not group.finishers:
            _make_tasks(outer, *outer.leaves)
            return [schedule]
        blocks, _ = outer.split(outer.merge(*outer.leaves), BLOCK_STEPS)
        chunk, _ = outer.split(blocks, _share(blocks.extent, integer(MAX_CHUNKS), ONE))
        _make_tasks(outer, chunk)
        allocate_partials(schedule, chunk, self.storage)
        finishers = enumerate(group.finishers)
        return [schedule, *(self._combine(g, schedule, f"combine_{n}") for n, g in finishers)]

    def columns(self) -> list[Schedule]:
        group = self.segment.group
        if not group.rank:
            chunked = self._reduce_everything()
            return [chunked, self._combine(group, chunked)]
        direct = plan_nests("few_rows", self.segment, group)
        self._vectorize_outer(direct, self._prepare(direct))
        rows = points(next(reducing_nests(direct)).domain)
        if _at_most(rows, FEW_ROWS):
            return [direct]
        chunked = self._accumulate_columns()
        if isinstance(rows, Constant):
            return [chunked, self._combine(group, chunked)]
        direct.when, chunked.when = apply("le", rows, FEW_ROWS), apply("lt", FEW_ROWS, rows)
        return [direct, chunked, self._combine(group, chunked)]

    def scatter(self) -> list[Schedule]:
        base = plan_nests("base", self.segment, self.segment.group)
        self._vectorize_outer(base, self._prepare(base))
        (tensor,) = self.segment.outputs
        assert isinstance(tensor.op, Scatter)
        updates = plan_scatter("updates", tensor)
        updates.lanes, updates.lane_bytes = self.lanes, self.lane_bytes
        updates.work = times(product(tensor.producers[1].shape), integer(40 * PICOSECONDS_PER_OP))
        _make_tasks(updates.outer, *updates.outer.leaves)
        inner = updates.nests[0].domain
        # Lanes along `dim` could hit one element.
        if len(inner.leaves) > 1:
            inner.vectorize(inner.leaves[-1], self.lanes)
        return [base, updates]

    def _prepare(self, schedule: Schedule) -> Accesses:
        accesses = Accesses(schedule, self.segment, self.storage)
        schedule.lanes, schedule.lane_bytes = self.lanes, self.lane_bytes
        per_row = [
            times(points(nest.domain), integer(_picoseconds(accessed)))
            for nest, accessed in zip(schedule.nests, accesses.nests, strict=True)
        ]
        schedule.work = times(points(schedule.outer), fold("add", per_row, ZERO))
        accesses.merge_contiguous()
        return accesses

    def _vectorize_outer(self, schedule: Schedule, accesses: Accesses) -> None:
        """Lanes run along the innermost outer axis; tasks are tiles of about equal size."""
        outer = schedule.outer
        if not outer.leaves:
            return
        *others, last = outer.leaves
        transposed = _transposed_axis(others, last, accesses) if len(schedule.nests) == 1 else None
        if transposed and not schedule.nests[0].domain.leaves:
            others.remove(transposed)
            row_tiles, rows = outer.split(transposed, TRANSPOSE_TILE)
            tiles, columns = outer.split(last, TRANSPOSE_TILE)
            _make_tasks(outer, *others, row_tiles, tiles)
            outer.parallelize(rows, Parallel.TILE)
        else:
            inner = any(nest.domain.leaves for nest in schedule.nests)
            size = TASK_ELEMENTS // 16 if inner else TASK_ELEMENTS
            if others:
                rows_per_task = ceil_div(integer(size), _at_least_one(last.extent))
                others[-1], _ = outer.split(others[-1], rows_per_task)
            columns = last
            if not (others and _at_most(last.extent, size)):
                tiles, columns = outer.split(last, size)
                others.append(tiles)
            _make_tasks(outer, *others)
        outer.vectorize(columns, self.lanes)

    def _vectorize_nest(self, nest: Nest, accessed: NestAccesses) -> None:
        domain = nest.domain
        if not domain.leaves:
            return
        last = domain.leaves[-1]
        reductions = [sink for sink in nest.sinks if sink.role in (Role.REDUCE, Role.PARTIAL)]
        unroll = 1
        if reductions and accessed.cost < LATENCY_BOUND_COST:
            unroll = max(1, ACCUMULATORS // len(reductions))
        if _at_most(last.extent, unroll * self.lanes):
            unroll = 1
        if _adds_floats(nest):
            block = BLOCK_STEPS * self.lanes * unroll
            if not _at_most(last.extent, block):
                _, last = domain.split(last, block)
            nest.block_loops = len(domain.leaves) - 1
        domain.vectorize(last, self.lanes, unroll)

    def _reduce_everything(self) -> Schedule:
        schedule = plan_nests("chunks", self.segment, self.segment.group)
        nest = first_stage(schedule, Role.PARTIAL)
        accesses = self._prepare(schedule)
        domain = nest.domain
        first, *rest = domain.leaves
        width = _at_least_one(product([axis.extent for axis in rest]))
        fewest = ceil_div(integer(CHUNK_ELEMENTS), width)
        size = _share(first.extent, integer(MAX_CHUNKS), fewest)
        if not rest:
            size = times(ceil_div(size, integer(TASK_ELEMENTS)), integer(TASK_ELEMENTS))
        chunk, _ = domain.split(first, size)
        domain.hand_over(chunk, schedule.outer)
        _make_tasks(schedule.outer, chunk)
        self._vectorize_nest(nest, accesses.nests[0])
        allocate_partials(schedule, chunk, self.storage)
        return schedule

    def _accumulate_columns(self) -> Schedule:
        """Walk the rows in memory order, and add each to a tile of accumulators."""
        schedule = plan_nests("chunks", self.segment, self.segment.group)
        nest = first_stage(schedule, Role.ACCUMULATE)
        self._prepare(schedule)
        outer, inner = schedule.outer, nest.domain
        *batch, last = outer.leaves
        tiles, columns = outer.split(last, COLUMN_TILE)
        rows = inner.merge(*inner.leaves)
        inner.hand_over(rows, outer)
        inner.root.clear()
        outer.hand_over(columns, inner)

        blocks, in_block = outer.split(rows, BLOCK_STEPS)
        other_tasks = _at_least_one(product([axis.extent for axis in (*batch, tiles)]))
        fewest = ceil_div(integer(CHUNK_ELEMENTS // BLOCK_STEPS), _at_least_one(last.extent))
        wanted = ceil_div(integer(MAX_CHUNKS), other_tasks)
        chunk, in_chunk = outer.split(
            blocks, _share(blocks.extent, wanted, apply("maximum", fewest, 2))
        )
        outer.reorder(in_chunk, in_block)
        _make_tasks(outer, *batch, chunk, tiles)
        inner.vectorize(columns, self.lanes)
        allocate_partials(schedule, chunk, self.storage)
        return schedule

    def _combine(self, group: Group, first: Schedule, name: str = "combine") -> Schedule:
        schedule = second_stage(name, self.segment, group, first)
        self._vectorize_outer(schedule, self._prepare(schedule))
        for nest in schedule.nests:
            if _adds_floats(nest):
                nest.domain.split(nest.domain.leaves[0], 8)
                nest.block_loops = 1
        return schedule


def _at_most(extent: Scalar, limit: int) -> bool:
    return isinstance(extent, Constant) and constant(extent) <= limit


def _picoseconds(accessed: NestAccesses) -> int:
    return (1 + accessed.cost) * PICOSECONDS_PER_OP + accessed.bytes * PICOSECONDS_PER_BYTE


def _adds_floats(nest: Nest) -> bool:
    return any(
        sink.role in (Role.REDUCE, Role.PARTIAL, Role.COMBINE) and is_float_sum(sink.tensor)
        for sink in nest.sinks
    )


def _at_least_one(extent: Scalar) -> Scalar:
    if isinstance(extent, Constant):
        return integer(max(1, constant(extent)))
    return apply("maximum", extent, 1)


def _share(extent: Scalar, parts: Scalar, fewest: Scalar) -> Scalar:
    """The size of one of at most `parts` parts, but no less than `fewest`."""
    return apply("maximum", ceil_div(extent, parts), fewest)


def _make_tasks(domain: LoopDomain, *axes: IterDomain) -> None:
    if axes:
        domain.reorder(*axes)
        domain.parallelize(domain.merge(*axes), Parallel.TASK)


def _transposed_axis(
    others: list[IterDomain], last: IterDomain, accesses: Accesses
) -> IterDomain | None:
    """The axis along which an input is contiguous, if that input is strided along the lanes."""
    for _, address in accesses.nests[0].loads:
        stride = accesses.stride(address, last)
        if stride is not None and (stride.constant is None or abs(stride.constant) > 4):
            for axis in others:
                if accesses.stride(address, axis) == algebra.ONE:
                    return axis
    return None
