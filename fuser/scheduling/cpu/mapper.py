"""The steps that every CPU schedule of a segment is made of."""

from __future__ import annotations

from fuser.ir.domains import IterDomain
from fuser.ir.scalars import FALSE, TRUE, ZERO, Scalar, fold, integer
from fuser.ir.sizes import compute, times
from fuser.scheduling.accesses import Accesses
from fuser.scheduling.choices import adds_floats, at_most, make_tasks, reduce_in_blocks
from fuser.scheduling.cpu import tuning
from fuser.scheduling.loop_domain import Parallel
from fuser.scheduling.nests import (
    allocate_partials,
    first_stage,
    plan_nests,
    points,
    row_width,
    second_stage,
)
from fuser.scheduling.schedule import Role, Schedule
from fuser.segmentation.groups import Group
from fuser.segmentation.segments import Segment
from fuser.segmentation.storage import Storage
from fuser.targets import Cpu


class Mapper:
    def __init__(self, segment: Segment, storage: Storage, cpu: Cpu) -> None:
        self.segment, self.group, self.storage, self.cpu = segment, segment.group, storage, cpu
        self._lane_bytes = tuning.lane_bytes(segment)
        self.lanes = cpu.vector_bytes // self._lane_bytes

    def plan(self, name: str, first_role: Role | None = None) -> tuple[Schedule, Accesses]:
        """An untransformed schedule or, with a role for its reductions, its first stage."""
        schedule = plan_nests(name, self.segment, self.group)
        if first_role:
            first_stage(schedule, first_role)
        return schedule, self._prepare(schedule)

    def is_narrow(self, axis: IterDomain) -> Scalar:
        return compute("le", axis.extent, min(tuning.NARROW_ROW, self.lanes - 1))

    def vectorize_outer(self, schedule: Schedule, tile: Scalar) -> None:
        """Lanes run along the innermost outer axis; tasks are tiles of about equal size."""
        outer = schedule.outer
        if not outer.leaves:
            return
        *others, columns = outer.leaves
        if others:
            rows = tuning.rows_in(tuning.TASK_ELEMENTS, times(columns.extent, row_width(schedule)))
            others[-1], _ = outer.split(others[-1], rows, "band")
        if not others or compute("le", columns.extent, tile) is not TRUE:
            tiles, columns = outer.split(columns, tile, "tile")
            others.append(tiles)
        make_tasks(outer, *others)
        outer.vectorize(columns, self.lanes)

    def vectorize_long_axis(self, schedule: Schedule, tile: Scalar) -> None:
        """The same, but lanes that are strided anyway pass over axes known to be short."""
        leaves, short = schedule.outer.leaves, []
        while len(leaves) > 1 and at_most(leaves[-1].extent, self.lanes // 2):
            short.append(leaves.pop())
        self.vectorize_outer(schedule, tile)
        schedule.outer.leaves[-2:-2] = reversed(short)

    def chunks_of_blocks(
        self, schedule: Schedule, rows: IterDomain, size: Scalar, block: int
    ) -> tuple[IterDomain, IterDomain]:
        """Split the rows of a column sum. Gives the chunks, and the rows of one block."""
        chunk, in_chunk = schedule.outer.split(rows, size, "chunk")
        allocate_partials(schedule, chunk, self.storage)
        return chunk, schedule.outer.split(in_chunk, block)[1]

    def with_second_stages(self, firsts: list[Schedule], groups: list[Group]) -> list[Schedule]:
        """`firsts` are forms of one first stage, with the same chunks."""
        for other in firsts[1:]:
            other.partials = firsts[0].partials
        names = ["combine"] if len(groups) == 1 else [f"combine_{n}" for n in range(len(groups))]
        return firsts + [
            self._combine(*each, firsts[0]) for each in zip(names, groups, strict=True)
        ]

    def _combine(self, name: str, group: Group, first: Schedule) -> Schedule:
        schedule = second_stage(name, self.segment, group, first)
        accesses = self._prepare(schedule)
        self.vectorize_outer(schedule, integer(tuning.TASK_COLUMNS))
        run_vectors_abreast(schedule, accesses)
        schedule.streaming = FALSE
        for nest in filter(adds_floats, schedule.nests):
            reduce_in_blocks(nest, nest.domain.leaves[-1], tuning.FEWEST_CHUNKS)
        return schedule

    def _prepare(self, schedule: Schedule) -> Accesses:
        accesses = Accesses(schedule, self.segment, self.storage)
        schedule.lanes, schedule.lane_bytes = self.lanes, self._lane_bytes
        turns = [(points(n.domain), a) for n, a in zip(schedule.nests, accesses.nests, strict=True)]
        work = [times(count, integer(tuning.picoseconds(each))) for count, each in turns]
        stored = [times(count, integer(each.stored_bytes)) for count, each in turns if each.stores]
        rows = points(schedule.outer)
        schedule.work = times(rows, fold("add", work, ZERO))
        stored_bytes = times(rows, fold("add", stored, ZERO))
        schedule.streaming = compute("lt", tuning.STREAMING_BYTES, stored_bytes)
        accesses.merge_contiguous()
        return accesses


def run_vectors_abreast(schedule: Schedule, accesses: Accesses) -> None:
    """With the nests inside the vector loop, several vectors share each nest's loops."""
    schedule.outer.copies = min(map(tuning.copies, accesses.nests))
    schedule.outer.masked = True


def lay_side_by_side(schedule: Schedule, accesses: Accesses) -> None:
    """With lanes across short rows, tiles turn the rows into columns."""
    for nest in schedule.nests:
        if nest.domain.leaves:
            nest.domain.parallelize(nest.domain.leaves[-1], Parallel.TILE)
            nest.in_order = len(nest.domain.leaves) == 1
    run_vectors_abreast(schedule, accesses)
