"""A quicker schedule must not be a less accurate one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator

from fuser.ir.domains import IterDomain, Split
from fuser.ir.scalars import Number, Scalar
from fuser.scheduling.loop_domain import THREADS, LoopAxis, Parallel
from fuser.scheduling.schedule import JOINING, Role, Schedule, is_float_sum

# The additions in a row, with no compensation, that any schedule may make.
_IN_BLOCK, _IN_LAYER = 64, 512


def coarseness(schedules: Iterable[Schedule], evaluate: Callable[[Scalar], Number]) -> float:
    """The longest plain run of float additions, over what is always allowed. At least 1."""

    def size(scalar: Scalar) -> int:
        return max(int(evaluate(scalar).real), 1)

    return max([1.0, *(run for schedule in schedules for run in _runs(schedule, size))])


def _runs(schedule: Schedule, size: Callable[[Scalar], int]) -> Iterator[float]:
    domains = [schedule.outer, *(nest.domain for nest in schedule.every_nest)]
    splits = [each for d in domains for each in d.transforms if isinstance(each, Split)]
    cut_from = {split.inner: split.source for split in splits}

    def length(axis: IterDomain) -> int:
        whole = cut_from.get(axis)
        return min(size(axis.extent), length(whole)) if whole else size(axis.extent)

    def turns(loop: LoopAxis) -> int:
        threads = size(schedule.block[THREADS.index(loop.threads)]) if loop.threads else 1
        count = math.ceil(length(loop.axis) / (loop.lanes * loop.unroll * threads))
        return 1 if loop.parallel is Parallel.CLUSTER else count

    for nest in schedule.every_nest:
        summing = (s for s in nest.sinks if s.role in (*JOINING, Role.CONTRACT, Role.ACCUMULATE))
        roles = {sink.role for sink in summing if is_float_sum(sink.tensor)}
        if Role.CONTRACT in roles:
            steps = nest.domain.leaves[0]
            layers = length(cut_from.get(steps, steps)) / length(steps)
            yield max(length(steps), layers) / _IN_LAYER
        if Role.ACCUMULATE in roles:
            _, blocks, *inside = schedule.outer.loops()
            rows = max((length(s.inner) for s in splits if s.outer is blocks.axis), default=1)
            side_by_side = math.prod(
                loop.lanes * (size(schedule.block[1]) if loop.threads else 1) for loop in inside
            )
            yield rows / side_by_side / _IN_BLOCK
        if not roles.isdisjoint(JOINING):
            yield math.prod(map(turns, nest.domain.loops()[nest.block_loops :])) / _IN_BLOCK
