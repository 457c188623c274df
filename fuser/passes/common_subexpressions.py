"""Compute each value once.

Before:  T1 = exp(T0);  T2 = exp(T0);  T3 = add(T1, T2)
After:   T1 = exp(T0);  T3 = add(T1, T1)
"""

from __future__ import annotations

from fuser.ir.domains import Resize
from fuser.ir.nodes import Call, Fusion, TensorView
from fuser.ir.rewrite import axes_of, consumed, produced, rewrite


def merge_common_subexpressions(fusion: Fusion) -> Fusion:
    first: dict[object, TensorView] = {}
    return rewrite(fusion, lambda tensor: first.setdefault(_identity(tensor), tensor))


def _identity(tensor: TensorView) -> object:
    """All of a tensor but its names and its line."""
    number = {axis: place for place, axis in enumerate(axes_of(tensor))}
    transforms = tuple(
        (
            tuple(number[axis] for axis in consumed(step)),
            tuple(number[axis] for axis in produced(step)),
            (step.start, step.step) if isinstance(step, Resize) else None,
        )
        for step in tensor.domain.transforms
    )
    return (
        tensor.op,
        # Attributes such as 0.0 and -0.0, or 1 and True, compare equal.
        repr(tensor.op.attributes) if isinstance(tensor.op, Call) else None,
        tensor.dtype,
        tensor.operands,
        tuple((axis.kind, axis.extent) for axis in number),
        transforms,
        tuple(number[axis] for axis in tensor.logical),
    )
