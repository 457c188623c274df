"""Small decisions and transforms that the schedulers of all targets are made of."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import TypeVar

from fuser.analysis import algebra
from fuser.ir.domains import IterDomain
from fuser.ir.scalars import FALSE, TRUE, Scalar, ScalarOp, apply, integer
from fuser.ir.sizes import all_of, ceil_div, compute, times
from fuser.scheduling.accesses import Survey
from fuser.scheduling.language.sketch import Sketch
from fuser.scheduling.loop_domain import Parallel
from fuser.scheduling.nesting import reducing_nests
from fuser.scheduling.schedule import JOINING, Nest, Role, Sink, is_float_sum, reducer_of
from fuser.segmentation.segments import Segment

S = TypeVar("S", bound=Sketch)


def first_that_holds(*choices: tuple[Scalar, Callable[[], S]]) -> list[S]:
    """The schedules that a call may pick, each with its test. The last choice comes first."""
    schedules: list[S] = []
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
    fused: Callable[[], S],
    staged: Callable[[int | None], list[S]],
) -> list[S]:
    """One launch for the whole segment if the condition holds, else those of its stages."""
    if condition is TRUE:
        return [fused()]
    numbers: Sequence[int | None] = range(1, len(segment.stages) + 1) or [None]
    sketches = [sketch for number in numbers for sketch in staged(number)]
    if condition is FALSE:
        return sketches
    return only_if(opposite(condition), sketches) + only_if(condition, [fused()])


def only_if(condition: Scalar, sketches: list[S]) -> list[S]:
    for sketch in sketches:
        sketch.when = all_of(condition, sketch.when)
    return sketches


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


def merged(sketch: Sketch, *axes: IterDomain) -> IterDomain:
    return sketch.merge(*axes) if axes[1:] else axes[0]


def merge_contiguous(sketch: Sketch, accesses: Survey, alike: bool = False) -> None:
    for run in list(accesses.contiguous(alike)):
        sketch.merge(*run)


def put_first(sketch: Sketch, *axes: IterDomain) -> None:
    if axes and sketch.domain_of(axes[0]).leaves[: len(axes)] != axes:
        sketch.reorder(*axes)


def make_tasks(sketch: Sketch, *axes: IterDomain) -> None:
    if axes:
        put_first(sketch, *axes)
        sketch.parallelize(merged(sketch, *axes), Parallel.TASK)


def take_turns(sketch: Sketch, axis: IterDomain, turns: int) -> None:
    if turns > 1:
        sketch.unroll(axis, turns)


def keep_only(sketch: Sketch, nests: Container[Nest | None]) -> None:
    for nest in [nest for nest in sketch.nests if nest not in nests]:
        sketch.drop(nest)


def first_stage(sketch: Sketch, in_memory: bool = False) -> Nest:
    """Cut a plan of column reductions down to the nest that makes their partial results."""
    (nest,) = reducing_nests(sketch.nests)
    keep_only(sketch, [nest])
    sketch.defer(nest, in_memory)
    return nest


def reduce_in_blocks(sketch: Sketch, axis: IterDomain, size: int) -> IterDomain:
    """Start the accumulators afresh every `size` turns of `axis`. Gives the turns of one block."""
    if not at_most(axis.extent, size):
        _, axis = sketch.split(axis, size)
    sketch.in_blocks(axis)
    return axis


def searches(nest: Nest) -> list[Sink]:
    sinks = (sink for sink in nest.sinks if sink.role in (Role.REDUCE, Role.PARTIAL))
    return [sink for sink in sinks if reducer_of(sink.tensor).positional]


def adds_floats(nest: Nest) -> bool:
    return any(sink.role in JOINING and is_float_sum(sink.tensor) for sink in nest.sinks)


def transposed_axis(
    others: Sequence[IterDomain], last: IterDomain, accesses: Survey, nest: int = 0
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
