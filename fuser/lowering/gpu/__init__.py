"""Lower a schedule for a GPU: once for any launch, and once for whole and aligned vectors."""

from __future__ import annotations

from dataclasses import replace

from fuser.analysis.algebra import Algebra
from fuser.analysis.precision import coarse_ops
from fuser.dtypes import DataType
from fuser.ir.scalars import FALSE, TRUE, Scalar, integer
from fuser.ir.sizes import all_of
from fuser.kernel.expressions import Symbol
from fuser.lowering.frame import INDEX
from fuser.lowering.gpu.alignment import Alignment, ThreadPoint
from fuser.lowering.gpu.holding import Holding
from fuser.lowering.gpu.loops import ThreadLoops
from fuser.lowering.gpu.nests import ThreadNestLowering
from fuser.lowering.gpu.scatters import ScatterLowering, is_scatter
from fuser.lowering.routines import Lowered, Walk, frame_for, lower_walk
from fuser.lowering.staging import SharedStaging
from fuser.lowering.values import AtHand
from fuser.scheduling.choices import opposite
from fuser.scheduling.gpu.sketch import join_bytes
from fuser.scheduling.schedule import Schedule
from fuser.segmentation.segments import Segment
from fuser.segmentation.storage import Storage

_LONGEST_CONDITION = 96


def lower_for_gpu(
    schedule: Schedule, segment: Segment, storage: Storage
) -> list[tuple[Schedule, Lowered]]:
    """Both forms give each thread the same elements in the same order, and so the same bits."""
    segment = schedule.stage or segment
    if not schedule.if_aligned:
        return [_form(schedule, _lower(schedule, segment, storage, None), TRUE, "")]
    alignment = Alignment(schedule.lanes)
    lowered = _lower(schedule, segment, storage, alignment)
    condition = alignment.condition(lowered.frame)
    forms = []
    if condition is not FALSE:
        forms.append(_form(schedule, lowered, condition, "Every vector is whole and aligned."))
    if condition is not TRUE:
        ragged = replace(schedule, name=f"{schedule.name}_ragged")
        otherwise = TRUE if condition is FALSE else opposite(condition)
        note = "A vector may be short or misaligned."
        forms.append(_form(ragged, _lower(ragged, segment, storage, None), otherwise, note))
    return forms


def _form(
    schedule: Schedule, lowered: Lowered, condition: Scalar, note: str
) -> tuple[Schedule, Lowered]:
    """A condition that takes in the launch's shape is too long for a comment."""
    sizes = lowered.routine.comment
    comment = f"{sizes if len(sizes) <= _LONGEST_CONDITION else ''} {note}".strip()
    routine = replace(lowered.routine, comment=comment)
    return replace(schedule, when=all_of(schedule.when, condition)), replace(
        lowered, routine=routine
    )


def _lower(
    schedule: Schedule, segment: Segment, storage: Storage, alignment: Alignment | None
) -> Lowered:
    frame = frame_for(schedule, segment, storage)
    frame.scratch_bytes = integer(join_bytes(schedule))
    inputs = {tensor: storage.locations[tensor] for tensor in segment.inputs}
    sources = AtHand(inputs, SharedStaging(schedule.tiles))
    sources.coarse = coarse_ops(inputs, segment.outputs)
    top = ThreadPoint(frame, Algebra(), DataType.Int32, alignment=alignment)
    holding = Holding(schedule, top, sources)
    loops = ThreadLoops(schedule, storage, sources.staging, holding, alignment)
    loops.name_extents(frame)
    shared = (schedule, storage, frame, loops, sources)
    nests = [
        ScatterLowering(nest, *shared)
        if is_scatter(nest)
        else ThreadNestLowering(nest, *shared, holding)
        for nest in schedule.nests
    ]
    unused = Symbol(INDEX, 1, "task")
    lowered = lower_walk(schedule, Walk(loops, sources, nests, top), unused, unused)
    aligned = holding.memories | (alignment.memories if alignment else set())
    return replace(lowered, routine=replace(lowered.routine, aligned=frozenset(aligned)))
