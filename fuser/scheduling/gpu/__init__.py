"""Map a segment's nests to a GPU's blocks, threads and vector lanes.

Launch shapes are scalars of the run-time sizes, so a few variants serve every size. No float is
added with an atomic, so the order of a sum depends on the sizes, the strides and the device alone.
"""

from __future__ import annotations

import functools

from fuser.ir.scalars import FALSE
from fuser.ir.sizes import compute
from fuser.scheduling.choices import fused_or_staged
from fuser.scheduling.gpu import columns, elements, rows, scans, scatters, stages, tuning
from fuser.scheduling.gpu.mapper import Mapper
from fuser.scheduling.nests import row_width, scatters_in_place
from fuser.scheduling.schedule import Schedule
from fuser.segmentation.groups import Kind
from fuser.segmentation.segments import Segment
from fuser.segmentation.storage import Storage
from fuser.targets import Gpu


def schedule_for_gpu(segment: Segment, storage: Storage, gpu: Gpu) -> list[Schedule]:
    """The launches of a segment, in order. Each runs if its `when` holds."""
    mapper, group = Mapper(segment, storage, gpu), segment.group
    lead = next(iter(group.outer))
    match group.kind:
        case Kind.POINTWISE:
            schedules = elements.schedule_elements(mapper, "elements")
        case Kind.ROWS:
            schedules = rows.schedule_rows(mapper)
        case Kind.COLUMNS if segment.stages:
            fused = columns.thread_per_column(mapper)
            few = compute("le", row_width(fused), tuning.FEW_ROWS)
            staged = functools.partial(schedule_for_gpu, storage=storage, gpu=gpu)
            schedules = fused_or_staged(segment, few, lambda: fused, staged)
        case Kind.COLUMNS if group.rank:
            schedules = columns.schedule_columns(mapper)
        case Kind.COLUMNS:
            schedules = stages.rows_in_chunks(mapper)
        case Kind.SCAN if lead.order[-1] in group.outer[lead]:
            schedules = scans.down_columns(mapper)
        case Kind.SCAN:
            schedules = scans.along_rows(mapper)
        case _ if scatters_in_place(segment, storage):
            schedules = scatters.schedule_updates(mapper)
        case _:
            base = elements.schedule_elements(mapper, "base")
            schedules = base + scatters.schedule_updates(mapper)
    return [mapper.finish(schedule) for schedule in schedules if schedule.when is not FALSE]
