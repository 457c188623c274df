"""The updates of a scatter on a GPU: in their order, or many at once through integer atomics."""

from __future__ import annotations

import itertools

from fuser.dtypes import DataType
from fuser.ir.domains import IterDomain
from fuser.ir.nodes import Scatter, TensorView
from fuser.ir.scalars import ONE, apply
from fuser.ir.sizes import product
from fuser.scheduling.choices import at_least_one
from fuser.scheduling.gpu import tuning
from fuser.scheduling.gpu.mapper import Mapper
from fuser.scheduling.gpu.shapes import holds, power_of_two, variants
from fuser.scheduling.loop_domain import LoopDomain
from fuser.scheduling.nests import plan_scatter, points
from fuser.scheduling.schedule import Nest, Role, Schedule, Sink
from fuser.segmentation.storage import allocate


def schedule_updates(mapper: Mapper) -> list[Schedule]:
    (tensor,) = mapper.segment.outputs
    assert isinstance(tensor.op, Scatter)
    count = tensor.producers[1].shape[tensor.op.dim]
    many = holds(
        ("le", tuning.MANY_UPDATES, count),
        ("lt", count, 2**31),
        ("le", apply("div", product(tensor.shape), tuning.ELEMENTS_PER_UPDATE), count),
    )
    return variants(many, _at_once(mapper, tensor), [_in_order(mapper, tensor)])


def _in_order(mapper: Mapper, tensor: TensorView) -> Schedule:
    """A thread walks a line of updates. Where lines are few, it takes only some of the targets."""
    schedule = plan_scatter("updates", tensor)
    outer, inner = schedule.outer, schedule.nests[0].domain
    outer.root += inner.root[1:]
    outer.leaves += inner.leaves[1:]
    del inner.root[1:], inner.leaves[1:]
    idle = apply("div", mapper.resident_threads // 4, at_least_one(points(outer)))
    useful = apply("minimum", idle, apply("div", points(inner), tuning.WARP))
    if (owners := power_of_two(useful, tuning.BLOCK)) is not ONE:
        schedule.chunk = outer.prepend(owners, "owner")
        schedule.passed[owners] = "owners"
    mapper.over_grid(schedule, outer.merge(*outer.leaves) if outer.leaves else None)
    return schedule


def _at_once(mapper: Mapper, tensor: TensorView) -> list[Schedule]:
    """Each launch has a thread for every update, or for every element of the result."""
    assert isinstance(tensor.op, Scatter)
    dtype = tensor.dtype
    if not tensor.op.accumulate:
        roles, names = [Role.WEIGH, Role.SCATTER], ["last"]
    elif not dtype.real.is_float:
        roles, names = [Role.TALLY, Role.SETTLE], ["total"]
    else:
        roles = [Role.WEIGH, Role.TALLY, Role.SETTLE]
        names = ["peak", "total", *["rest"] * (dtype.real is DataType.Double)]
        names += [f"imag_{name}" for name in names if dtype.is_complex]
    order = mapper.storage.locations[tensor].layout.order
    tallies = tuple(
        allocate(f"{tensor}_{name}", "temporary", DataType.UInt64, tensor.shape, order)
        for name in names
    )
    schedules = []
    for role in (Role.CLEAR, *roles):
        on_result, numbers = role in (Role.CLEAR, Role.SETTLE), itertools.count()
        shape = tensor.shape if on_result else tensor.producers[1].shape
        axes = tuple(IterDomain(next(numbers), extent) for extent in shape)
        outer = LoopDomain([axes[n] for n in order] if on_result else axes, numbers)
        nest = Nest(LoopDomain([], numbers), [Sink(role, tensor, axes)])
        schedule = Schedule(f"updates_{role.name.lower()}", outer, [nest])
        schedule.partials[tensor] = tallies
        mapper.over_grid(schedule, outer.merge(*outer.leaves))
        schedules.append(schedule)
    return schedules
