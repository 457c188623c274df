"""Map a segment's nests to a GPU's blocks, threads and vector lanes.

Launch shapes are scalars of the run-time sizes, so a few variants serve every size. No float is
added with an atomic, so the order of a sum depends on the sizes, the strides and the device alone.
"""

from __future__ import annotations

from fuser.ir.nodes import TensorView
from fuser.ir.scalars import FALSE
from fuser.ir.sizes import compute
from fuser.scheduling.choices import fused_or_staged
from fuser.scheduling.gpu import columns, elements, presets, rows, scans, scatters, stages
from fuser.scheduling.gpu.mapper import Mapper
from fuser.scheduling.gpu.sketch import GpuSketch
from fuser.scheduling.language.base import Partials
from fuser.scheduling.nesting import row_width, scatters_in_place
from fuser.scheduling.schedule import Schedule
from fuser.segmentation.groups import Kind
from fuser.segmentation.segments import Segment
from fuser.segmentation.storage import Storage
from fuser.targets import Gpu


def schedule_for_gpu(segment: Segment, storage: Storage, gpu: Gpu) -> list[Schedule]:
    """The launches of a segment, in order. Each runs if its `when` holds."""
    sketches = _by_kind(Mapper(segment, storage, gpu))
    return [sketch.finish() for sketch in sketches if sketch.when is not FALSE]


def second_stage(
    segment: Segment, storage: Storage, gpu: Gpu, partials: dict[TensorView, Partials]
) -> GpuSketch:
    mapper = Mapper(segment, storage, gpu)
    mapper.partials = partials
    if segment.group.kind is Kind.COLUMNS and segment.group.rank:
        return columns.combine_columns(mapper, "combine")
    sketch = mapper.plan("combine")
    stages.combine_rows(mapper, sketch, sketch.combine(*sketch.passes).extent)
    return sketch


def _by_kind(mapper: Mapper) -> list[GpuSketch]:
    segment, storage, group = mapper.segment, mapper.storage, mapper.group
    lead = next(iter(group.outer))
    match group.kind:
        case Kind.POINTWISE:
            return elements.schedule_elements(mapper, "elements")
        case Kind.ROWS:
            return rows.schedule_rows(mapper)
        case Kind.COLUMNS if segment.stages:
            fused = columns.thread_per_column(mapper)
            few = compute("le", row_width(fused.nests), presets.FEW_ROWS)
            return fused_or_staged(
                segment,
                few,
                lambda: fused,
                lambda stage: _by_kind(Mapper(segment, storage, mapper.gpu, stage)),
            )
        case Kind.COLUMNS:
            return columns.schedule_columns(mapper) if group.rank else stages.rows_in_chunks(mapper)
        case Kind.SCAN if lead.order[-1] in group.outer[lead]:
            return scans.down_columns(mapper)
        case Kind.SCAN:
            return scans.along_rows(mapper)
    base = [] if scatters_in_place(segment, storage) else elements.schedule_elements(mapper, "base")
    return base + scatters.schedule_updates(mapper)
