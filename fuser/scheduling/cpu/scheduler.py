"""Map a segment's nests to a CPU's threads and vector lanes."""

from __future__ import annotations

from fuser.analysis.assumptions import Assumptions
from fuser.ir.nodes import TensorView
from fuser.scheduling.cpu import columns, elements, products, rows
from fuser.scheduling.cpu.itineraries import itinerary_of
from fuser.scheduling.cpu.mapper import Mapper
from fuser.scheduling.cpu.sketch import CpuSketch
from fuser.scheduling.language.base import Partials
from fuser.scheduling.schedule import Schedule
from fuser.segmentation.groups import Kind
from fuser.segmentation.segments import Segment
from fuser.segmentation.storage import Storage
from fuser.targets import Cpu


def schedule_for_cpu(
    segment: Segment, storage: Storage, cpu: Cpu, assume: Assumptions
) -> list[Schedule]:
    """The launches of a segment, in order. Each runs if its `when` holds."""
    if segment.group.products:
        return [products.in_bands(segment, storage, cpu, assume).finish()]
    return [sketch.finish() for sketch in _by_kind(Mapper(segment, storage, cpu))]


def schedule_for_waves(segment: Segment, storage: Storage, cpu: Cpu) -> list[Schedule] | None:
    """Of a pointwise segment whose results the next launch is to find in the cache, if it can."""
    mapper = Mapper(segment, storage, cpu)
    mapper.may_stream = False
    schedules = [sketch.finish() for sketch in elements.pointwise(mapper)]
    for schedule in schedules:
        schedule.itinerary = itinerary_of(schedule, segment, storage)
    return schedules if schedules[-1].itinerary else None


def second_stage(
    segment: Segment, storage: Storage, cpu: Cpu, partials: dict[TensorView, Partials]
) -> list[CpuSketch]:
    mapper = Mapper(segment, storage, cpu)
    mapper.partials = partials
    return mapper.second_stages()


def _by_kind(mapper: Mapper) -> list[CpuSketch]:
    group = mapper.group
    lead = next(iter(group.outer))
    match group.kind:
        case Kind.POINTWISE:
            return elements.pointwise(mapper)
        case Kind.SCATTER:
            return elements.scatter(mapper)
        case Kind.COLUMNS:
            return columns.columns(mapper) if group.rank else rows.in_chunks(mapper)
        case Kind.SCAN if lead.order[-1] in group.outer[lead]:
            return [columns.down_columns(mapper.plan("columns"))]
    return rows.with_columns(mapper) if group.finishers else rows.rows(mapper)
