"""Small decisions and transforms that the schedulers of all targets are made of."""

from __future__ import annotations

from fuser.analysis import algebra
from fuser.ir.domains import IterDomain
from fuser.ir.scalars import Constant, Scalar, apply, integer
from fuser.ir.sizes import ceil_div, value_of
from fuser.scheduling.accesses import Accesses
from fuser.scheduling.loop_domain import LoopDomain, Parallel
from fuser.scheduling.schedule import Nest, Role, Schedule, is_float_sum


def either(extent: Scalar, limit: int, small: Schedule, large: Schedule) -> list[Schedule]:
    """The schedule for this extent or, if it is known only at run time, both with their tests."""
    if isinstance(extent, Constant):
        return [small if value_of(extent) <= limit else large]
    small.when, large.when = apply("le", extent, limit), apply("lt", limit, extent)
    return [large, small]


def at_most(extent: Scalar, limit: int) -> bool:
    return isinstance(extent, Constant) and value_of(extent) <= limit


def at_least_one(extent: Scalar) -> Scalar:
    if isinstance(extent, Constant):
        return integer(max(1, value_of(extent)))
    return apply("maximum", extent, 1)


def share(extent: Scalar, parts: Scalar, fewest: Scalar) -> Scalar:
    """The size of one of at most `parts` parts, but no less than `fewest`."""
    return apply("maximum", ceil_div(extent, parts), fewest)


def make_tasks(domain: LoopDomain, *axes: IterDomain) -> None:
    if axes:
        domain.reorder(*axes)
        domain.parallelize(domain.merge(*axes), Parallel.TASK)


def adds_floats(nest: Nest) -> bool:
    return any(
        sink.role in (Role.REDUCE, Role.PARTIAL, Role.COMBINE) and is_float_sum(sink.tensor)
        for sink in nest.sinks
    )


def transposed_axis(
    others: list[IterDomain], last: IterDomain, accesses: Accesses
) -> IterDomain | None:
    """The axis along which an input is contiguous, if that input is strided along the lanes."""
    for _, address in accesses.nests[0].loads:
        stride = accesses.stride(address, last)
        if stride is not None and (stride.constant is None or abs(stride.constant) > 4):
            for axis in others:
                if accesses.stride(address, axis) == algebra.ONE:
                    return axis
    return None
