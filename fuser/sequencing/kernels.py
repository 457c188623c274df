"""Segments that compute some tensors of a flow from those that are at hand."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from fuser.graphs import postorder
from fuser.ir.domains import Domain, IterDomain
from fuser.ir.nodes import Call, Expand, Input, TensorView
from fuser.ir.scalars import Scalar
from fuser.segmentation.anchors import find_anchors
from fuser.segmentation.groups import Kind, alone
from fuser.segmentation.segments import Cut, Segment, make_segment, segment
from fuser.segmentation.storage import Location, Storage

# Where a tensor's values are: in memory, in a scalar, or nowhere yet.
Find = Callable[[TensorView], Location | Scalar | None]


class Computation(NamedTuple):
    segments: list[Segment]
    cuts: list[Cut]
    # The tensor of the flow that each input of those stands for.
    inputs: dict[TensorView, TensorView]


def needed_from(tensors: list[TensorView], find: Find) -> list[TensorView]:
    """These, and what they are computed from, as far as the tensors at hand."""
    return postorder(tensors, lambda tensor: () if find(tensor) else tensor.producers)


def compute(
    targets: Mapping[TensorView, Location],
    find: Find,
    storage: Storage,
    as_code: Callable[[TensorView, TensorView], TensorView],
    *,
    copied: bool = False,
    fused: bool = True,
) -> Computation:
    """Unless they are `copied` there, the targets must be new row-major arrays.

    `as_code` takes a tensor and its clone, and gives what to compute for that.
    """
    inputs: dict[TensorView, TensorView] = {}
    new: dict[TensorView, TensorView] = {}
    isolated: dict[object, TensorView] = {}
    for tensor in needed_from(list(targets), find):
        found = find(tensor)
        if found is None:
            operands = [new[v] if isinstance(v, TensorView) else v for v in tensor.operands]
            for _, number in tensor.op.aliases if isinstance(tensor.op, Call) else ():
                operand = operands[number]
                assert isinstance(operand, TensorView)
                operands[number] = isolated.setdefault((tensor.site, number), storage.copy(operand))
            new[tensor] = as_code(tensor, replace(tensor, operands=tuple(operands)))
            continue
        axes = tuple(IterDomain(axis.name, axis.extent, axis.kind) for axis in tensor.logical)
        blank = replace(tensor, domain=Domain(axes, (), axes), op=Input(-1), operands=())
        if isinstance(found, Scalar):
            new[tensor] = replace(blank, op=Expand(), operands=(found,))
        else:
            new[tensor], inputs[blank], storage.locations[blank] = blank, tensor, found

    storage.outputs = []
    for tensor, location in targets.items():
        output = storage.copy(new[tensor]) if copied or find(tensor) else new[tensor]
        storage.locations[output] = location
        storage.outputs.append(output)
    # A call that updates an operand has a copy of it, in the memory of its result.
    for tensor in new.values():
        if isinstance(op := tensor.op, Call) and op.index in dict(op.aliases):
            if tensor not in storage.locations:
                storage.temporary(tensor)
            operand = tensor.operands[dict(op.aliases)[op.index]]
            assert isinstance(operand, TensorView)
            storage.locations[operand] = storage.locations[tensor]
    anchors = find_anchors(storage)
    if fused or any(alone(anchor).kind is Kind.CAT for anchor in anchors.values()):
        return Computation(*segment(anchors, storage), inputs)
    singles = [make_segment(alone(a), [a], {tensor}) for tensor, a in anchors.items()]
    return Computation(singles, [], inputs)
