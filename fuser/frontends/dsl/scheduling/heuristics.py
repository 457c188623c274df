"""What nvFuser would call the automatic schedule of a fusion."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fuser import settings
from fuser.executable import check_arguments
from fuser.frontends.dsl.loops.kinds import SchedulerType
from fuser.ir.evaluate_scalars import evaluator
from fuser.ir.nodes import Fusion
from fuser.pipeline import compile_fusion
from fuser.runtime.building.toolchain import host_cpu
from fuser.runtime.cuda.frameworks import find_place
from fuser.scheduling.loop_domain import Parallel
from fuser.scheduling.replay import code_of
from fuser.scheduling.schedule import Schedule
from fuser.segmentation.groups import Kind
from fuser.segmentation.segments import Segment


def describe(fusion: Fusion, inputs: Sequence[Any]) -> tuple[SchedulerType | None, str]:
    """The type and the code of its one kernel, or else why it has no such thing."""
    arguments, place = check_arguments(fusion, inputs), find_place(inputs)
    target = place.device.target if place else host_cpu()
    made = compile_fusion(fusion, arguments, target, settings.options())
    if not made.kernels:
        return SchedulerType.expr_eval, ""
    segment, evaluate = made.kernels[0].segment, evaluator(arguments)
    if len(made.steps) > 1 or not isinstance(segment, Segment) or fusion.flow:
        cuts = "".join(f" {cut.producer} is stored: {cut.reason}." for cut in made.cuts)
        return None, f"The fusion is not one plain kernel.{cuts}"
    schedules = [each for each in made.kernels[0].schedules if isinstance(each, Schedule)]
    return _type_of(segment, schedules), code_of(schedules, evaluate, 0)


def _type_of(segment: Segment, schedules: list[Schedule]) -> SchedulerType:
    group = segment.group
    results = {anchor.tensor for anchor in group.outer if not group.inner(anchor) or anchor.reduced}
    reads = {read.tensor for anchor in group.outer if group.inner(anchor) for read in anchor.reads}
    if group.kind not in (Kind.ROWS, Kind.COLUMNS):
        tiled = (each for each in schedules if Parallel.TILE in each.outer.parallel.values())
        is_transpose = any(each.name != "short_rows" for each in tiled)
        return SchedulerType.transpose if is_transpose else SchedulerType.pointwise
    if group.finishers:
        return SchedulerType.inner_outer_persistent
    if results.isdisjoint(reads):
        return SchedulerType.reduction
    is_inner = group.kind is Kind.ROWS
    return SchedulerType.inner_persistent if is_inner else SchedulerType.outer_persistent
