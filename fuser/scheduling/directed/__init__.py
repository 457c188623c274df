"""Turn the loops that a user gave to tensors into calls of the primitives."""

from __future__ import annotations

from collections.abc import Iterable

from fuser.errors import ScheduleError
from fuser.graphs import postorder
from fuser.ir.directions import Directions
from fuser.scheduling.directed.forms import AxisTerms
from fuser.scheduling.directed.kernels import DirectedKernel, plain_sketches
from fuser.scheduling.replay import finish_all
from fuser.scheduling.schedule import Schedule
from fuser.segmentation.anchors import Anchor
from fuser.segmentation.groups import Group, Refusal
from fuser.segmentation.segments import Cut, Segment, make_segment
from fuser.segmentation.storage import Storage
from fuser.targets import Target


class Director:
    """Two anchors share a kernel only if that kernel can have the loops of both."""

    def __init__(self, directions: Directions, storage: Storage, target: Target) -> None:
        self._loops = {each.tensor: each for each in directions.tensors}
        self._is_plain, self._storage, self._target = directions.is_plain, storage, target
        self._terms = AxisTerms()
        # By name, whether a tensor needs loops of its own.
        self.anchors = {name: each.place != "inlined" for name, each in self._loops.items()}

    def _is_directed(self, anchors: Iterable[Anchor]) -> bool:
        return any(anchor.tensor.name in self._loops for anchor in anchors)

    def check(self, group: Group) -> None:
        if self._is_plain and group.finishers:
            raise Refusal("one thread runs one reduction at a time")
        if not self._is_directed(group.anchors):
            return
        if group.finishers:
            raise Refusal("a schedule gives rows and columns their own loops")
        read = {each.tensor for anchor in group.outer for each in anchor.reads}
        for tensor in (anchor.tensor for anchor in group.outer if anchor.tensor in read):
            if (loops := self._loops.get(tensor.name)) and loops.place == "apart":
                raise Refusal(f"the schedule gives {loops.label} loops that it does not share")
        anchors = _in_order(group)
        try:
            self._finish(make_segment(group, anchors, {a.tensor for a in anchors}), is_trial=True)
        except ScheduleError as error:
            raise Refusal(
                f"one kernel cannot follow the schedule: {error.reason or error}"
            ) from None

    def schedules(self, segment: Segment) -> list[Schedule] | None:
        """None if the schedule is the compiler's to choose."""
        if self._is_plain:
            sketches = plain_sketches(segment, self._storage, self._target)
            return finish_all(sketches, segment, self._storage)
        return self._finish(segment) if self._is_directed(segment.anchors) else None

    def _finish(self, segment: Segment, is_trial: bool = False) -> list[Schedule]:
        kernel = DirectedKernel(segment, self._storage, self._target, self._loops, self._terms)
        sketches = kernel.sketches(is_trial)
        if is_trial:
            return [sketch.finish() for sketch in sketches]
        return finish_all(sketches, segment, self._storage)

    def check_followed(self, segments: Iterable[Segment], cuts: Iterable[Cut]) -> None:
        anchors = {anchor.tensor.name for segment in segments for anchor in segment.anchors}
        for lost in (
            self._loops[name] for name, own in self.anchors.items() if own and name not in anchors
        ):
            raise ScheduleError(f"{lost.call}: {lost.label} is not computed in loops of its own.")
        for cut in cuts:
            loops = self._loops.get(cut.producer.name)
            if loops and (loops.shares or loops.place == "shared"):
                raise ScheduleError(
                    f"{loops.call}: {loops.label} cannot be in its reader's kernel: {cut.reason}."
                )


def _in_order(group: Group) -> list[Anchor]:
    anchors = {anchor.tensor: anchor for anchor in group.outer}
    return postorder(
        group.outer, lambda a: [anchors[r.tensor] for r in a.reads if r.tensor in anchors]
    )
