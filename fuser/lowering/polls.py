"""Lets Ctrl-C end a CPU's kernel whose tasks may each take seconds.

The executor looks out between tasks. A task is short if an array bounds its loops, but a sum over
all pairs of a million points has only a few dozen.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fuser.kernel.expressions import Const
from fuser.kernel.primitives import add, div
from fuser.kernel.statements import If, Loop, Poll, Runs, Statement
from fuser.lowering.frame import since
from fuser.scheduling.schedule import Role, Schedule
from fuser.segmentation.groups import Kind
from fuser.segmentation.segments import Segment


def may_take_long(schedule: Schedule, segment: Segment) -> bool:
    if segment.group.products or any(nest.has(Role.COMBINE) for nest in schedule.nests):
        return False
    by_rows = segment.group.kind is Kind.ROWS and schedule.chunk is None
    for anchor in (each for each in segment.anchors if len(each.reduced) > by_rows):
        # A read that is not plain may be a reshape, with more axes but no more elements.
        spans = (not read.plain or {*read.axes} >= {*anchor.order} for read in anchor.reads)
        if not any(spans):
            return True
    return False


def with_polls(body: Sequence[Statement], is_inside: bool = False) -> Iterator[Statement]:
    """Before each innermost loop, count its turns."""
    for s in body:
        if isinstance(s, If):
            arms = (tuple(with_polls(arm, is_inside)) for arm in (s.then, s.otherwise))
            yield If(s.condition, next(arms), next(arms))
        elif not isinstance(s, Loop | Runs) or (
            isinstance(s, Loop) and (s.unroll or s.start is None)
        ):
            yield s
        elif (inner := tuple(with_polls(s.body, True))) != s.body:
            yield replace(s, body=inner)
        else:
            assert s.start is not None
            turns = since(s.stop, s.start)
            if isinstance(s, Loop) and isinstance(s.step, Const) and s.step.value != 1:
                turns = div(turns, s.step)
            yield from (Poll(add(turns, 1)), s) if is_inside else (s,)
