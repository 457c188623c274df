"""Stream only rows that fill their cache lines. A line that is partly streamed is very slow."""

from __future__ import annotations

from fuser.ir.domains import Split
from fuser.ir.scalars import Scalar
from fuser.ir.sizes import all_of, any_of, compute
from fuser.scheduling.choices import is_multiple
from fuser.scheduling.cpu import tuning
from fuser.scheduling.nests import points
from fuser.scheduling.schedule import Role, Schedule


def restrict_streaming(schedule: Schedule) -> None:
    outer = schedule.outer
    transforms = (t for d in (outer, *(n.domain for n in schedule.nests)) for t in d.transforms)
    sources = {t.inner: t.source for t in transforms if isinstance(t, Split)}
    storing = (nest.domain for nest in schedule.nests if nest.has(Role.STORE))
    conditions: dict[Scalar, None] = {}
    for loop in (each for d in storing for each in outer.loops() + d.loops() if each.lanes > 1):
        axis = loop.axis
        while axis in sources:
            axis = sources[axis]
        if axis.extent is not points(outer):
            # What a masked loop stores is never streamed.
            step = loop.lanes * (max(loop.unroll, loop.copies) if loop.masked else 1)
            is_long = compute("le", tuning.STREAMING_ROW, axis.extent)
            conditions[any_of(is_multiple(axis.extent, step), is_long)] = None
    schedule.streaming = all_of(schedule.streaming, *conditions)
