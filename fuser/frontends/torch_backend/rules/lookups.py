"""Reads at the positions that a tensor holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from fuser.dtypes import DataType
from fuser.frontends.torch_backend.rules.formulas import Formula
from fuser.frontends.torch_backend.rules.registry import Kind, Site, UnsupportedError, rule
from fuser.ir import lookups, sizes, views
from fuser.ir.nodes import TensorView
from fuser.ir.reshape import reshape
from fuser.ir.scalars import ZERO


@rule("embedding", Kind.LOOKUP)
def embedding(site: Site, weight: TensorView, index: TensorView, *_: Any) -> TensorView:
    return lookups.take(site.b, weight, index, 0, "embedding", strict=True)


def at_least_1d(site: Site, x: TensorView) -> TensorView:
    return site.b.with_rank(x, max(x.ndim, 1))


@rule("index_select", Kind.LOOKUP)
def index_select(site: Site, x: TensorView, dim: int, index: TensorView) -> TensorView:
    b = site.b
    taken = lookups.take(
        b, at_least_1d(site, x), at_least_1d(site, index), dim, "index_select", strict=True
    )
    return taken if x.ndim else views.squeeze(b, taken, [0])


@rule("gather", Kind.LOOKUP)
def gather(site: Site, x: TensorView, dim: int, index: TensorView, _: bool) -> TensorView:
    if ZERO in index.shape:
        return views.full_like(site.b, index, 0, x.dtype)
    taken = lookups.gather(site.b, at_least_1d(site, x), at_least_1d(site, index), dim)
    return taken if index.ndim else views.squeeze(site.b, taken, [0])


class Indexed(NamedTuple):
    """A tensor whose indexed axes are merged into the one at `dim`, and the positions in that."""

    merged: TensorView
    positions: TensorView
    dim: int
    # The axes, in the order that they were merged in.
    order: list[int]


def merge_indexed(site: Site, x: TensorView, indices: Sequence[TensorView | None]) -> Indexed:
    b = site.b
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(index.dtype in (DataType.Bool, DataType.UInt8) for index in given.values()):
        raise UnsupportedError("its index is a mask")
    flat: Formula | None = None
    for dim, index in given.items():
        at, size = site.term(index, DataType.Int), Formula(b, x.shape[dim])
        lookups.note_lookup(b, "index", index, x.shape[dim], dim, wraps=True)
        at = (at < 0).choose(at + size, at)
        if flat is not None:
            # Out of range on one axis must not land in range on the merged one.
            rows = Formula(b, sizes.product(x.shape[other] for other in given if other < dim))
            valid = (at >= 0) & (at < size) & (flat >= 0) & (flat < rows)
            at = valid.choose(flat * size + at, -1)
        flat = at
    assert flat is not None
    # As in NumPy, the result's axes take the place of adjacent indices, and otherwise go first.
    place = min(given) if max(given) - min(given) < len(given) else 0
    others = [dim for dim in range(x.ndim) if dim not in given]
    order = [*others[:place], *given, *others[place:]]
    shape = [x.shape[dim] for dim in others]
    shape.insert(place, sizes.product(x.shape[dim] for dim in given))
    return Indexed(reshape(b, views.permute(b, x, order), shape), flat.value, place, order)


@rule("index.Tensor _unsafe_index.Tensor", Kind.LOOKUP)
def index(site: Site, x: TensorView, indices: Sequence[TensorView | None]) -> TensorView:
    merged, flat, dim, _ = merge_indexed(site, x, indices)
    return lookups.take(site.b, merged, flat, dim, "index", strict=True)
