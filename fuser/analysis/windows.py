"""Which part of a tensor a view of it touches, and whether two such parts can meet."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fuser.analysis.algebra import ONE, ZERO, Index
from fuser.analysis.ranges import Ranges
from fuser.ir.domains import Resize
from fuser.ir.nodes import TensorView, View


class Reach(NamedTuple):
    """The least and the greatest position along one axis, if any element is touched."""

    first: Index
    last: Index


Window = tuple[Reach, ...]


def window_of(ranges: Ranges, base: TensorView, views: Sequence[TensorView]) -> Window:
    """`views` lead from `base`. From a reshape on, they are taken to touch all that they could."""
    starts, steps = [ZERO] * base.ndim, [1] * base.ndim
    counts = [ranges.polynomial(extent) for extent in base.shape]
    # The base's axis that each axis of the latest view runs along.
    along: list[int | None] = list(range(base.ndim))
    for view in views:
        if not isinstance(view.op, View):
            break
        dims = dict(zip(view.root, along, strict=True))
        for step in view.domain.transforms:
            dim = dims.get(step.source) if isinstance(step, Resize) else None
            if dim is None or not isinstance(step, Resize):
                continue
            if (stride := ranges.polynomial(step.step).constant) is not None:
                starts[dim] += ranges.polynomial(step.start) * steps[dim]
                steps[dim] *= stride
                counts[dim], dims[step.result] = ranges.polynomial(step.result.extent), dim
        along = [dims.get(axis) for axis in view.logical]
    ends = [
        start + (count - ONE) * step
        for start, count, step in zip(starts, counts, steps, strict=True)
    ]
    return tuple(
        Reach(a, b) if step > 0 else Reach(b, a)
        for a, b, step in zip(starts, ends, steps, strict=True)
    )


def are_apart(a: Window, b: Window) -> bool:
    return any(
        (high.first - low.last - 1).is_nonnegative()
        for pair in zip(a, b, strict=True)
        for low, high in (pair, pair[::-1])
    )
