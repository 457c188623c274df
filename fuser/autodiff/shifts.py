"""Finds values that cancel out of the outputs, as the maximum in a softmax does.

Their gradient is zero, and working that out would cost two more reductions and leave rounding
errors. A change in such a value is followed forward, as long as it only shifts or scales a tensor.
"""

from __future__ import annotations

import heapq
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from fuser.ir import nodes
from fuser.ir.nodes import TensorView, Value
from fuser.ir.scalars import Constant


class _Change(NamedTuple):
    """If the value grows by a little `d`, the tensor grows by `rate * d`."""

    rate: float
    # Or by that share of itself.
    is_relative: bool
    # For each axis, that of the value along which `d` differs.
    axes: tuple[int | None, ...]


def idle_shifts(
    tensors: Sequence[TensorView],
    followers: Mapping[Value, Sequence[Value]],
    outputs: Collection[Value],
) -> set[Value]:
    """Of those that are subtracted before an `exp`. `tensors` has operands first."""
    places: dict[Value, int] = {tensor: number for number, tensor in enumerate(tensors)}
    shifts = set()
    for tensor in (each for each in tensors if each.op == nodes.Pointwise("exp")):
        difference = tensor.operands[0]
        if isinstance(difference, TensorView) and difference.op == nodes.Pointwise("sub"):
            shift = difference.operands[1]
            while isinstance(shift, TensorView) and isinstance(shift.op, nodes.View):
                shift = shift.operands[0]
            if isinstance(shift, TensorView) and shift in places:
                shifts.add(shift)

    def cancels(shift: TensorView) -> bool:
        axes = tuple(None if axis.is_broadcast else d for d, axis in enumerate(shift.logical))
        changes: dict[Value, _Change] = {shift: _Change(1.0, False, axes)}
        pending, seen = [places[shift]], {places[shift]}
        while pending:
            tensor = tensors[heapq.heappop(pending)]
            change = changes.get(tensor) or _change(tensor, changes)
            if change is None or (change.rate and tensor in outputs):
                return False
            if change.rate:
                changes[tensor] = change
                if not all(each in places for each in followers[tensor]):
                    return False
                for place in {places[each] for each in followers[tensor]} - seen:
                    seen.add(place)
                    heapq.heappush(pending, place)
        return True

    return {shift for shift in shifts if cancels(shift)}


def _change(tensor: TensorView, changes: Mapping[Value, _Change]) -> _Change | None:
    op, found = tensor.op, [changes.get(operand) for operand in tensor.operands]
    first = next(filter(None, found))
    if any(each and each[1:] != first[1:] for each in found):
        return None
    if isinstance(op, nodes.Pointwise):
        return _pointwise(op.name, tensor.operands, first, [c.rate if c else 0.0 for c in found])
    if isinstance(op, nodes.Gather):
        return first if first.axes[op.dim] is None else None
    is_plain = isinstance(op, nodes.View | nodes.Expand) and not tensor.domain.transforms
    if not is_plain and not (op == nodes.Reduce("sum") and first.is_relative):
        return None
    along = dict(zip(tensor.root, first.axes, strict=True))
    if any(axis.is_reduction and dim is not None for axis, dim in along.items()):
        return None
    return first._replace(axes=tuple(map(along.get, tensor.logical)))


def _pointwise(
    name: str, operands: Sequence[Value], first: _Change, rates: list[float]
) -> _Change | None:
    last = operands[-1]
    if name in ("set", "cast"):
        return first
    if name == ("log" if first.is_relative else "exp"):
        return first._replace(is_relative=not first.is_relative)
    if name == ("mul" if first.is_relative else "add"):
        return first._replace(rate=rates[0] + rates[1])
    if name in (("div", "truediv") if first.is_relative else ("sub",)):
        return first._replace(rate=rates[0] - rates[1])
    if name == "reciprocal" if first.is_relative else name == "neg":
        return first._replace(rate=-first.rate)
    if first.is_relative and name in ("add", "sub") and rates[0] == rates[1]:
        return first
    is_zero = isinstance(last, Constant) and last.value == 0
    return first if first.is_relative and name == "where" and is_zero else None
