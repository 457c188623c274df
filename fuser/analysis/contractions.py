"""Contractions: reductions in which each operand serves many results.

In sum(x[m, k] * w[k, n], k), an element of x serves every n, and one of w every m. So a tile of
results can stay in registers, and each load feeds a whole side of it. Nothing here asks what the
term is: sum((x - c) ** 2) and min(a + b) are contractions too.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from fuser.analysis.assumptions import Assumptions
from fuser.analysis.indexing import is_unit
from fuser.dtypes import DataType
from fuser.ir.nodes import BARRIER, Expand, Pointwise, Reduce, TensorView, View
from fuser.ir.scalars import FALSE, ONE, TRUE, Scalar
from fuser.ir.sizes import all_of, any_of, compute, product
from fuser.ops.reducers import REDUCERS
from fuser.ops.table import OPS

DTYPES = (DataType.Float, DataType.Double, DataType.Int32, DataType.Int)
# A term is written out for each register of a tile, and has only two more for its own values.
_MOST_TERM_COST = 4
# Shorter sides leave most lanes idle.
_FEWEST_LANES = 8
# One thread adds up the whole depth, in layers that it does not compensate.
LONGEST = 1 << 16
_LONG, _MANY_RESULTS = 4096, 1 << 15


class Factor(NamedTuple):
    tensor: TensorView
    # For each of its axes, that of the reduction's root; None where it is stretched.
    axes: tuple[int | None, ...]


class Factoring(NamedTuple):
    """A reduction's operand, taken apart along two of the axes that it keeps."""

    sides: tuple[int, int]
    depth: int
    # What lacks one side or both, and the ops that put those together.
    factors: tuple[Factor, ...]
    joining: tuple[TensorView, ...]


def _depth_of(tensor: TensorView) -> int | None:
    """The axis that it reduces, if it has just one and is of a kind that tiles can hold."""
    op = tensor.op
    if not isinstance(op, Reduce) or REDUCERS[op.name].positional or tensor.dtype not in DTYPES:
        return None
    reduced = [n for n, axis in enumerate(tensor.root) if axis.is_reduction and not is_unit(axis)]
    return reduced[0] if len(reduced) == 1 else None


def find_contractions(
    tensors: list[TensorView], assume: Assumptions
) -> dict[TensorView, Factoring]:
    """The reductions that are worth tiling, each along the last two axes that serve."""
    found = {}
    for tensor in tensors:
        if (depth := _depth_of(tensor)) is None:
            continue
        sizes = [axis.extent for axis in tensor.root]
        kept = [n for n, size in enumerate(sizes) if n != depth and size is not ONE]
        for a, b in itertools.combinations(reversed(kept), 2):
            if terms := _terms_along(tensor, a, b, depth):
                pays = suits_tiles((sizes[a], sizes[b]), sizes[depth], tensor.shape)
                if assume.holds(pays, f"the contraction at {tensor.where}", "of a size for tiles"):
                    found[tensor] = terms
                    break
    return found


def _terms_along(tensor: TensorView, first: int, second: int, depth: int) -> Factoring | None:
    """None if something that is read, or costly, varies along both."""
    factors: dict[Factor, None] = {}
    joining: dict[Factor, None] = {}
    pending = [*_operands(tensor, tuple(range(len(tensor.root))))]
    cost = 0
    while pending:
        each = pending.pop()
        if first not in each.axes or second not in each.axes:
            factors[each] = None
        elif each not in joining:
            op, domain = each.tensor.op, each.tensor.domain
            cost += OPS[op.name].cost if isinstance(op, Pointwise) else 0
            is_plain = isinstance(op, Pointwise | Expand | View) and not domain.transforms
            if not is_plain or op == BARRIER or cost > _MOST_TERM_COST:
                return None
            joining[each] = None
            axes = dict(zip(domain.logical, each.axes, strict=True))
            pending += _operands(each.tensor, tuple(map(axes.get, domain.root)))
    if not all(any({side, depth} <= {*f.axes} for f in factors) for side in (first, second)):
        return None
    # A factor is packed once, for the one place that it is read from.
    if len({factor.tensor for factor in factors}) < len(factors):
        return None
    return Factoring((first, second), depth, tuple(factors), tuple(each.tensor for each in joining))


def _operands(tensor: TensorView, along_root: tuple[int | None, ...]) -> Iterator[Factor]:
    for operand in tensor.producers:
        pairs = zip(operand.logical, along_root, strict=True)
        yield Factor(operand, tuple(None if is_unit(own) else axis for own, axis in pairs))


def is_slight(side: Scalar, depth: Scalar) -> Scalar:
    """With so few terms along a side, moving a tile's operands and results is most of its work."""
    return all_of(compute("le", side, _FEWEST_LANES), compute("le", depth, _FEWEST_LANES // 2))


def suits_tiles(sides: tuple[Scalar, Scalar], depth: Scalar, shape: tuple[Scalar, ...]) -> Scalar:
    """The sizes at which tiles of registers pay. `shape` is the result's."""
    slight = is_slight(compute("minimum", *sides), depth)
    return all_of(
        *(compute("le", 2, size) for size in (*sides, depth)),
        compute("le", _FEWEST_LANES, compute("maximum", *sides)),
        {TRUE: FALSE, FALSE: TRUE}.get(slight) or compute("logical_not", slight),
        compute("le", depth, LONGEST),
        any_of(compute("le", depth, _LONG), compute("le", _MANY_RESULTS, product(shape))),
    )
