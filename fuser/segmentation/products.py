"""Which reductions run as tiles of registers, and what may share a kernel with one.

Such a contraction counts as a costly pointwise op over the axes that it keeps. If rows of its
results are reduced in turn, a band of them stays in a thread's scratch, and is never stored.
"""

from __future__ import annotations

from fuser.analysis.assumptions import Assumptions
from fuser.analysis.contractions import LONGEST
from fuser.graphs import postorder
from fuser.ir.scalars import Scalar, integer
from fuser.ir.sizes import all_of, any_of, compute, product, times
from fuser.segmentation.anchors import Anchor
from fuser.segmentation.groups import Group, Kind, Refusal

# A band takes its lanes from one outer axis, and fewer rows in all make too few tasks.
_FEWEST_IN_BAND, _FEWEST_ROWS = 12, 512
# A contraction this shallow costs less than to store its result.
_SHALLOW = 64
_MOST_STEPS = 20


def check_products(group: Group, assume: Assumptions) -> None:
    products = group.products
    if not products:
        return
    if group.kind is Kind.POINTWISE:
        if len(products) > 1:
            raise Refusal("each contraction needs the registers and the caches for itself")
        return
    subject = f"the contraction at {products[0].tensor.where}"
    across = band_axis(group)
    if across is None:
        raise Refusal(f"{subject} and a {group.kind.value} need different loops")
    if len(group.outer) + 2 * len(products) > _MOST_STEPS:
        raise Refusal(f"a band passes through at most {_MOST_STEPS} steps")
    wide = _reduced_in_turn(group)
    anchors = {anchor.tensor for anchor in group.outer}
    narrow = [each for each in products if each not in wide]
    if not wide or any(anchors.isdisjoint(read.tensor for read in a.reads) for a in narrow):
        raise Refusal(f"the rows do not come from {subject}")
    rows = [products[0].space[axis].extent for axis in group.outer[products[0]]]
    pays = [compute("le", _FEWEST_IN_BAND, rows[across])]
    pays.append(compute("le", _FEWEST_ROWS, product(rows)))
    for each in products:
        depth, width = _sizes(group, each)
        pays.append(compute("le", width, LONGEST))
        if each in wide:
            doubled = compute("le", times(depth, integer(2)), width)
            pays.append(any_of(compute("le", depth, _SHALLOW), doubled))
        else:
            pays.append(compute("le", width, depth))
    if not assume.holds(all_of(*pays), subject, "large enough for bands"):
        raise Refusal(f"at these sizes, {subject} is quicker on its own")


def band_axis(group: Group) -> int | None:
    """The outer axis, by its place, that each contraction of a row kernel can take lanes from."""
    if group.kind is not Kind.ROWS or group.finishers:
        return None
    if any(len(group.inner(a)) > 1 or (a.is_product and not group.inner(a)) for a in group.outer):
        return None
    for place in reversed(range(group.rank)):
        pairs = ((a.terms, {group.outer[a][place], *group.inner(a)}) for a in group.products)
        if all(terms and {*terms.sides} == sides for terms, sides in pairs):
            return place
    return None


def _reduced_in_turn(group: Group) -> list[Anchor]:
    """The contractions that a reduction of the group follows."""
    anchors = {anchor.tensor: anchor for anchor in group.outer}
    behind = postorder(
        (anchor for anchor in group.outer if anchor.reduced),
        lambda anchor: (anchors[read.tensor] for read in anchor.reads if read.tensor in anchors),
    )
    return [anchor for anchor in behind if anchor.is_product]


def _sizes(group: Group, anchor: Anchor) -> tuple[Scalar, Scalar]:
    depth = product([axis.extent for axis in anchor.space if axis.is_reduction])
    return depth, anchor.space[group.inner(anchor)[0]].extent
