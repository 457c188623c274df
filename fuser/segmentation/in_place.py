"""Writes into inputs. One goes straight there only if no reader could see the new contents."""

from __future__ import annotations

from collections import Counter

from fuser.analysis.indexing import is_unit
from fuser.analysis.layout import same_strides
from fuser.ir.evaluate_scalars import Evaluate
from fuser.ir.nodes import Gather, Guard, Input, Scatter, TensorView
from fuser.ir.scalars import ZERO
from fuser.segmentation.anchors import Anchor, Read
from fuser.segmentation.groups import Kind, alone
from fuser.segmentation.overlaps import may_overlap
from fuser.segmentation.segments import Segment, make_segment
from fuser.segmentation.storage import Storage


def protect_readers(
    segments: list[Segment], storage: Storage, evaluate: Evaluate
) -> tuple[list[Segment], list[Guard]]:
    """Stage each unsafe write in a temporary, and copy it over after every other segment.

    Without `evaluate`, the segments are safe whichever arguments overlap.
    """
    inputs = {
        location.allocation: tensor
        for tensor, location in storage.locations.items()
        if isinstance(tensor.op, Input)
    }
    targets = {write: storage.locations[write].allocation for write in storage.writes}
    counts = Counter(targets.values())
    last_use: dict[TensorView, int] = {}
    last_failure = -1
    for number, segment in enumerate(segments):
        last_use.update(dict.fromkeys(segment.inputs + segment.outputs, number))
        if any(isinstance(t.op, Gather | Scatter) for a in segment.anchors for t in a.ops):
            last_failure = number

    direct = [
        write
        for write, target in targets.items()
        if counts[target] == 1
        # A call that fails on an index leaves its arguments as they were.
        and last_failure < last_use[write] >= last_use.get(inputs[target], -1)
        and _reads_in_step(segments[last_use[write]], write, inputs[target], storage)
    ]
    written = [inputs[targets[write]] for write in direct]
    overlaps, guards = may_overlap(written, inputs.values(), evaluate, "another")
    direct = [] if overlaps else direct
    staged = [_stage(write, storage) for write in storage.writes if write not in direct]
    return segments + staged, guards


def _reads_in_step(
    segment: Segment, write: TensorView, target: TensorView, storage: Storage
) -> bool:
    """Whether the segment reads each element of the target only as it replaces that element."""
    if target not in segment.inputs:
        return True
    group = segment.group
    ours, theirs = storage.locations[write].layout, storage.locations[target].layout
    if group.kind is not Kind.POINTWISE or write.shape != target.shape:
        return False
    if ours.offset is not ZERO or not same_strides(target, ours, theirs):
        return False
    stored = next(outer for anchor, outer in group.outer.items() if anchor.tensor is write)
    return all(
        read.plain and tuple(read.axes[axis] for axis in stored) == outer
        for anchor, outer in group.outer.items()
        for read in anchor.reads
        if read.tensor is target
    )


def _stage(write: TensorView, storage: Storage) -> Segment:
    copy = storage.copy(write)
    location = storage.locations[copy] = storage.locations[write]
    storage.temporary(write, location.layout.order)
    order = tuple(axis for axis in location.layout.order if not is_unit(write.logical[axis]))
    anchor = Anchor(copy, order, [Read(write, tuple(range(write.ndim)), True)], [copy])
    return make_segment(alone(anchor), [anchor], {copy})
