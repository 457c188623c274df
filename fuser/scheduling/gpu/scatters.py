"""The updates of a scatter on a GPU: in their order, or many at once through integer atomics."""

from __future__ import annotations

from fuser.ir.nodes import Scatter, TensorView
from fuser.ir.scalars import ONE, apply
from fuser.ir.sizes import product
from fuser.scheduling.choices import at_least_one, merged
from fuser.scheduling.gpu import presets
from fuser.scheduling.gpu.mapper import Mapper
from fuser.scheduling.gpu.shapes import holds, power_of_two, variants
from fuser.scheduling.gpu.sketch import GpuSketch
from fuser.scheduling.nesting import scatter_steps
from fuser.scheduling.schedule import Role


def schedule_updates(mapper: Mapper) -> list[GpuSketch]:
    (tensor,) = mapper.segment.outputs
    assert isinstance(tensor.op, Scatter)
    count = tensor.producers[1].shape[tensor.op.dim]
    many = holds(
        ("le", presets.MANY_UPDATES, count),
        ("lt", count, 2**31),
        ("le", apply("div", product(tensor.shape), presets.ELEMENTS_PER_UPDATE), count),
    )
    # First, since the step `scatter` goes by the tallies once a launch has cleared some.
    in_order = _in_order(mapper, tensor, tensor.op.dim)
    steps = scatter_steps(tensor)
    at_once = [mapper.plan(f"updates_{step.name.lower()}", step=step) for step in steps]
    for sketch in (in_order, *at_once):
        leaves = sketch.outer.leaves
        mapper.over_grid(sketch, merged(sketch, *leaves) if leaves else None)
    return variants(many, at_once, [in_order])


def _in_order(mapper: Mapper, tensor: TensorView, dim: int) -> GpuSketch:
    """A thread walks a line of updates. Where lines are few, it takes only some of the targets."""
    others = list(tensor.producers[1].shape)
    line = others.pop(dim)
    idle = apply("div", mapper.resident_threads // 4, at_least_one(product(others)))
    useful = apply("minimum", idle, apply("div", line, presets.WARP))
    owners = power_of_two(useful, presets.BLOCK)
    return mapper.plan("updates", step=Role.SCATTER, owners=None if owners is ONE else owners)
