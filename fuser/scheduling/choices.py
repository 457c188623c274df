"""Small decisions and transforms that the schedulers of all targets are made of."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fuser.analysis import algebra
from fuser.ir.domains import IterDomain
from fuser.ir.scalars import FALSE, TRUE, Scalar, ScalarOp, apply, integer
from fuser.ir.sizes import all_of, ceil_div, compute, times
from fuser.scheduling.accesses import Accesses
from fuser.scheduling.loop_domain import LoopDomain, Parallel
from fuser.scheduling.schedule import Nest, Role, Schedule, is_float_sum
from fuser.segmentation.segments import Segment


def first_that_holds(*choices: tuple[Scalar, Callable[[], Schedule]]) -> list[Schedule]:
    """The schedules that a call may pick, each with its test. The last choice comes first."""
    schedules: list[Schedule] = []
    left = TRUE
    for condition, schedule in choices:
        if condition is not FALSE:
            schedules[:0] = only_if(all_of(left, condition), [schedule()])
            if condition is TRUE:
                break
            left = all_of(left, opposite(condition))
    return schedules


def fused_or_staged(
    segment: Segment,
    condition: Scalar,
    fused: Callable[[], Schedule],
    staged: Callable[[Segment], list[Schedule]],
) -> list[Schedule]:
    """One launch for the whole segment if the condition holds, else those of its stages."""
    if condition is TRUE:
        return [fused()]
    schedules = [] if segment.stages else staged(segment)
    for number, stage in enumerate(segment.stages, 1):
        for schedule in staged(stage):
            schedule.name, schedule.stage = f"pass{number}_{schedule.name}", stage
            schedules.append(schedule)
    if condition is FALSE:
        return schedules
    return only_if(opposite(condition), schedules) + only_if(condition, [fused()])


def only_if(condition: Scalar, schedules: list[Schedule]) -> list[Schedule]:
    for schedule in schedules:
        schedule.when = all_of(condition, schedule.when)
    return schedules


def opposite(condition: Scalar) -> Scalar:
    assert isinstance(condition, ScalarOp)
    is_le = condition.op == "le"
    return apply("lt", *condition.operands[::-1]) if is_le else apply("logical_not", condition)


def round_up(size: Scalar, step: int) -> Scalar:
    """To a whole number of steps, and at least one."""
    return compute("maximum", times(ceil_div(size, integer(step)), integer(step)), step)


def at_most(extent: Scalar, limit: int) -> bool:
    return compute("le", extent, limit) is TRUE


def is_multiple(extent: Scalar, power_of_two: int) -> Scalar:
    return compute("eq", compute("bitwise_and", extent, power_of_two - 1), 0)


def at_least_one(extent: Scalar) -> Scalar:
    return compute("maximum", extent, 1)


def share(extent: Scalar, parts: Scalar, fewest: Scalar) -> Scalar:
    """The size of one of at most `parts` parts, but no less than `fewest`."""
    return apply("maximum", ceil_div(extent, parts), fewest)


def make_tasks(domain: LoopDomain, *axes: IterDomain) -> None:
    if axes:
        domain.reorder(*axes)
        domain.parallelize(domain.merge(*axes), Parallel.TASK)


def reduce_in_blocks(nest: Nest, axis: IterDomain, size: int) -> IterDomain:
    """Start the accumulators afresh every `size` turns of `axis`. Gives the turns of one block."""
    if not at_most(axis.extent, size):
        _, axis = nest.domain.split(axis, size)
    nest.block_loops = nest.domain.leaves.index(axis)
    return axis


def adds_floats(nest: Nest) -> bool:
    return any(
        sink.role in (Role.REDUCE, Role.PARTIAL, Role.COMBINE, Role.SCAN)
        and is_float_sum(sink.tensor)
        for sink in nest.sinks
    )


def transposed_axis(
    others: Sequence[IterDomain], last: IterDomain, accesses: Accesses, nest: int = 0
) -> IterDomain | None:
    """The axis along which an array is contiguous, if that array is strided along the lanes."""
    accessed = accesses.nests[nest]
    for _, address in accessed.loads + accessed.stores:
        stride = accesses.stride(address, last)
        if stride is not None and (stride.constant is None or abs(stride.constant) > 2):
            for axis in others:
                if accesses.stride(address, axis) == algebra.ONE:
                    return axis
    return None
