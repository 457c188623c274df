"""How a contraction's operands lie in memory, and so which of its sides should have the lanes."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import NamedTuple

from fuser.analysis import algebra
from fuser.analysis.algebra import Algebra, Index, Var
from fuser.analysis.contractions import Factor
from fuser.analysis.indexing import Access, trace
from fuser.analysis.layout import is_view
from fuser.ir.nodes import TensorView
from fuser.ir.scalars import ZERO, Scalar, fold, integer
from fuser.ir.sizes import ceil_div, product
from fuser.scheduling.choices import round_up
from fuser.scheduling.cpu import presets
from fuser.segmentation.anchors import Anchor
from fuser.segmentation.segments import Segment
from fuser.segmentation.storage import Storage


class Reading(NamedTuple):
    """Of a tensor, along the axes of the space that its factor names."""

    factor: Factor
    # Whether each element is one load, at even steps, and needs no more work.
    is_load: bool
    # The axes along which every array behind it is contiguous or fixed.
    contiguous: frozenset[int]
    # Whether it comes from tiles alone.
    is_ours: bool


def reading(
    factor: Factor, stops: Container[TensorView], segment: Segment, storage: Storage
) -> Reading:
    """`stops` are the inputs and what tiles hold."""
    tensor, maths = factor.tensor, Algebra()
    pairs = list(zip(factor.axes, tensor.shape, strict=True))
    variables = {axis: Var(maths.extent(size)) for axis, size in pairs if axis is not None}
    position = tuple(algebra.ZERO if a is None else Index.of(variables[a]) for a in factor.axes)
    found = trace(maths, [Access(tensor, position)], stops.__contains__)
    loads = [read for read in found.reads if read.tensor in segment.inputs]
    addresses = [storage.locations[t].layout.address(maths, there) for t, there, _ in loads]
    steps = {axis: [a.linear_in(v) for a in addresses] for axis, v in variables.items()}
    contiguous = frozenset(
        axis
        for axis, each in steps.items()
        if all(step and step[0] in (algebra.ZERO, algebra.ONE) for step in each)
    )
    is_load = (
        all(is_view(each.tensor) for each in found.computed)
        and all(all(each) for each in steps.values())
        and tensor.dtype is tensor.dtype.compute
    )
    return Reading(factor, is_load and bool(found.reads), contiguous, not loads)


def cost_of_lanes(
    anchor: Anchor, readings: Sequence[Reading], sides: tuple[int, int], band: int, lanes: int
) -> Scalar:
    """With lanes along the first side, in the time of one lane's multiply-add."""
    assert anchor.terms
    depth = anchor.terms.depth
    along, across, deep = (anchor.space[axis].extent for axis in (*sides, depth))
    panels = ceil_div(along, integer(band))
    costs = [product([round_up(along, lanes), across, deep])]
    for factor, is_load, contiguous, _ in readings:
        if {sides[0], depth} <= {*factor.axes}:
            each = presets.COPY_COST if sides[0] in contiguous else presets.TRANSPOSE_COST
            costs.append(product([along, deep, integer(each)]))
        elif {sides[1], depth} <= {*factor.axes} and not (is_load and depth in contiguous):
            each = presets.TRANSPOSE_COST * (1 if contiguous & {sides[1], depth} else 4)
            costs.append(product([across, deep, panels, integer(each)]))
    if anchor.order[-1] != sides[0]:
        costs.append(product([along, across, integer(presets.TRANSPOSE_COST)]))
    return fold("add", costs, ZERO)
