"""The steps that every CPU schedule of a segment is made of."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fuser.ir.domains import IterDomain
from fuser.ir.nodes import TensorView
from fuser.ir.scalars import FALSE, TRUE, ZERO, Scalar, fold, integer
from fuser.ir.sizes import compute, times
from fuser.scheduling.choices import (
    adds_floats,
    at_most,
    first_stage,
    make_tasks,
    merge_contiguous,
    put_first,
    reduce_in_blocks,
    searches,
    take_turns,
)
from fuser.scheduling.cpu import presets
from fuser.scheduling.cpu.sketch import CpuSketch
from fuser.scheduling.language.base import Partials
from fuser.scheduling.loop_domain import Parallel
from fuser.scheduling.nesting import points, reducing_nests, row_width, worth_keeping
from fuser.scheduling.schedule import Nest, Role
from fuser.segmentation.segments import Segment
from fuser.segmentation.storage import Storage
from fuser.targets import Cpu


class Mapper:
    """Plans the launches of a segment, or of one of its stages."""

    def __init__(self, whole: Segment, storage: Storage, cpu: Cpu, stage: int | None = None):
        self.segment = segment = whole.stages[stage - 1] if stage else whole
        self.group, self.storage, self.cpu = segment.group, storage, cpu
        self._whole, self._stage = whole, stage
        self.partials: dict[TensorView, Partials] = {}
        self.may_stream = True
        self._keep = worth_keeping(segment, {})
        self._lane_bytes = presets.lane_bytes(segment)
        self.lanes = cpu.vector_bytes // self._lane_bytes

    def start(self, name: str, **options: Any) -> CpuSketch:
        widths = self.cpu.vector_bytes, self._lane_bytes
        sketch = CpuSketch(self._whole, self.storage, self.partials, *widths)
        sketch.plan(
            f"pass{self._stage}_{name}" if self._stage else name, stage=self._stage, **options
        )
        return sketch

    def plan(self, name: str, streams: bool = True) -> CpuSketch:
        """With one loop for each run of axes that are one in memory."""
        return _prepared(self.start(name, keep=self._keep), streams and self.may_stream)

    def plan_first_stage(self, name: str, in_memory: bool = False) -> CpuSketch:
        first_stage(sketch := self.start(name), in_memory)
        return _prepared(sketch, streams=True)

    def is_narrow(self, axis: IterDomain) -> Scalar:
        return compute("le", axis.extent, min(presets.NARROW_ROW, self.lanes - 1))

    def second_stages(self) -> list[CpuSketch]:
        count = len(self.group.finishers)
        if count < 2:
            return [self._combine("combine", 0 if count else None)]
        return [self._combine(f"combine_{number}", number) for number in range(count)]

    def _combine(self, name: str, finisher: int | None) -> CpuSketch:
        sketch = self.start(name, finisher=finisher)
        sketch.combine(*reducing_nests(sketch.nests))
        vectorize_outer(
            _prepared(sketch, streams=False), integer(presets.TASK_COLUMNS), abreast=True
        )
        for nest in filter(adds_floats, sketch.nests):
            reduce_in_blocks(sketch, nest.domain.leaves[-1], presets.FEWEST_CHUNKS)
        return sketch


def _prepared(sketch: CpuSketch, streams: bool) -> CpuSketch:
    turns = zip(sketch.nests, sketch.accesses.nests, strict=True)
    stored = [times(points(n.domain), integer(a.stored_bytes)) for n, a in turns if a.stores]
    stored_bytes = times(points(sketch.outer), fold("add", stored, ZERO))
    if streams and (is_large := compute("lt", presets.STREAMING_BYTES, stored_bytes)) is not FALSE:
        sketch.launch(stream=is_large)
    merge_contiguous(sketch, sketch.accesses)
    return sketch


def vectorize_outer(
    sketch: CpuSketch,
    tile: Scalar,
    abreast: bool = False,
    masked: bool = False,
    inside: Sequence[IterDomain] = (),
) -> IterDomain | None:
    """Lanes run along the last outer axis but for those `inside`; tasks are tiles of equal size.

    Gives the loop over the vectors.
    """
    leaves = [leaf for leaf in sketch.outer.leaves if leaf not in inside]
    if not leaves:
        return None
    *others, columns = leaves
    if others:
        rows = presets.rows_in(
            presets.TASK_ELEMENTS, times(columns.extent, row_width(sketch.nests))
        )
        others[-1], _ = sketch.split(others[-1], rows, "band")
    if not others or compute("le", columns.extent, tile) is not TRUE:
        tiles, columns = sketch.split(columns, tile, "tile")
        others.append(tiles)
    make_tasks(sketch, *others)
    put_first(sketch, *(leaf for leaf in sketch.outer.leaves if leaf is not columns))
    return (
        vectors_abreast(sketch, columns) if abreast else sketch.vectorize(columns, masked=masked)[0]
    )


def short_axes(sketch: CpuSketch, leaves: Sequence[IterDomain]) -> list[IterDomain]:
    """The last of the leaves, while they are known to be short. Strided lanes pass over those."""
    count = len(leaves)
    while count > 1 and at_most(leaves[count - 1].extent, sketch.schedule.lanes // 2):
        count -= 1
    return list(leaves[count:])


def vectors_abreast(sketch: CpuSketch, axis: IterDomain) -> IterDomain:
    """With the nests inside the vector loop, several vectors share each nest's loops."""
    vectors, _ = sketch.vectorize(axis, masked=True)
    take_turns(sketch, vectors, min(map(presets.copies, sketch.accesses.nests)))
    return vectors


def chunks_of_blocks(
    sketch: CpuSketch, rows: IterDomain, size: Scalar, block: int
) -> tuple[IterDomain, IterDomain]:
    """Split the rows of a column sum. Gives the chunks, and the rows of one block."""
    chunk, in_chunk = sketch.split(rows, size, "chunk")
    sketch.rfactor(chunk)
    return chunk, sketch.split(in_chunk, block)[1]


def lay_side_by_side(sketch: CpuSketch) -> None:
    """With lanes across short rows, tiles turn the rows into columns."""
    for nest in sketch.nests:
        if leaves := nest.domain.leaves:
            sketch.parallelize(leaves[-1], Parallel.TILE)
            if len(leaves) == 1 and gains_from_order(nest):
                sketch.in_blocks(leaves[0])


def gains_from_order(nest: Nest) -> bool:
    return nest.has(Role.SCAN) or bool(searches(nest))
