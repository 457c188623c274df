"""Writes at the positions that a tensor holds, which is also what the backward of a lookup is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fuser.dtypes import DataType
from fuser.frontends.torch_backend.fakes import fake, hint
from fuser.frontends.torch_backend.rules.formulas import Formula
from fuser.frontends.torch_backend.rules.lookups import at_least_1d, merge_indexed
from fuser.frontends.torch_backend.rules.registry import Kind, Site, UnsupportedError, rule
from fuser.ir import lookups, sizes, views
from fuser.ir.nodes import TensorView
from fuser.ir.reshape import reshape
from fuser.ir.scalars import ZERO

# A GPU gives one thread all the updates along the axis. With more, PyTorch's atomics are quicker.
_LONGEST_ON_GPU = 64


def check_length(site: Site, length: Any) -> None:
    """Takes a fake size."""
    if not site.on_cpu and hint(length) > _LONGEST_ON_GPU:
        raise UnsupportedError("on a GPU, PyTorch is quicker at so many updates along one axis")


def _fake_argument(site: Site, name: str) -> Any:
    target: Any = site.node.target
    names = [each.name for each in target._schema.arguments]
    return site.node.args[names.index(name)]


def _put(
    site: Site, x: TensorView, index: TensorView, values: Any, dim: int, adds: bool, op: str
) -> TensorView:
    """Sums of 16-bit floats are rounded once."""
    if ZERO in index.shape:
        return site.b.pointwise("set", x)
    x = site.own(x).value if adds else x
    values = site.b.cast(site.b.cast(values, site.dtype), x.dtype)
    return lookups.scatter(site.b, x, index, values, dim, adds, op)


def put_slices(
    site: Site, x: TensorView, index: TensorView, values: Any, dim: int, adds: bool, op: str
) -> TensorView:
    """The reverse of `take`: `values` stretch to the shape that it would give."""
    b, before, after = site.b, x.shape[:dim], x.shape[dim + 1 :]
    count = sizes.product(index.shape)
    if isinstance(values, TensorView):
        stretched = views.expand(b, values, [*before, *index.shape, *after], op)
        values = reshape(b, stretched, [*before, count, *after])
    column = b.broadcast(reshape(b, index, [count]), [axis != dim for axis in range(x.ndim)])
    return _put(site, x, views.expand(b, column, [*before, count, *after]), values, dim, adds, op)


def _of_rank(site: Site, y: TensorView, x: TensorView) -> TensorView:
    return y if x.ndim else views.squeeze(site.b, y, [0])


@rule("scatter.src scatter.value", Kind.LOOKUP)
def scatter(
    site: Site, x: TensorView, dim: int, index: TensorView, values: Any, adds: bool = False
) -> TensorView:
    if index.ndim and ZERO not in index.shape:
        check_length(site, fake(_fake_argument(site, "index")).shape[dim])
    values = at_least_1d(site, values) if isinstance(values, TensorView) else values
    y = _put(site, at_least_1d(site, x), at_least_1d(site, index), values, dim, adds, "scatter")
    return _of_rank(site, y, x)


@rule("scatter_add", Kind.LOOKUP)
def scatter_add(site: Site, x: TensorView, dim: int, index: TensorView, values: Any) -> TensorView:
    return scatter(site, x, dim, index, values, adds=True)


@rule("scatter.reduce scatter.value_reduce", Kind.LOOKUP)
def scatter_reduce(
    site: Site, x: TensorView, dim: int, index: TensorView, values: Any, how: str
) -> TensorView:
    if how != "add":
        raise UnsupportedError("it multiplies as it scatters")
    return scatter(site, x, dim, index, values, adds=True)


def _along(
    site: Site, x: TensorView, dim: int, index: TensorView, values: Any, adds: bool, op: str
) -> TensorView:
    check_length(site, fake(_fake_argument(site, "index")).numel())
    base = at_least_1d(site, x)
    dim = site.b.dim(op, dim, base.ndim)
    return _of_rank(
        site, put_slices(site, base, at_least_1d(site, index), values, dim, adds, op), x
    )


@rule("index_add", Kind.LOOKUP)
def index_add(
    site: Site, x: TensorView, dim: int, index: TensorView, values: TensorView, alpha: Any
) -> TensorView:
    scaled = values if alpha == 1 else (site.own(values) * site.term(alpha)).value
    return _along(site, x, dim, index, scaled, True, "index_add")


@rule("index_copy", Kind.LOOKUP)
def index_copy(site: Site, x: TensorView, dim: int, index: TensorView, values: Any) -> TensorView:
    return _along(site, x, dim, index, values, False, "index_copy")


@rule("index_fill.int_Scalar index_fill.int_Tensor", Kind.LOOKUP)
def index_fill(site: Site, x: TensorView, dim: int, index: TensorView, value: Any) -> TensorView:
    at, size = site.term(index, DataType.Int), at_least_1d(site, x).shape[dim]
    lookups.note_lookup(site.b, "index_fill", index, size, dim, wraps=True)
    wrapped = (at < 0).choose(at + Formula(site.b, size), at).value
    return _along(site, x, dim, wrapped, value, False, "index_fill")


@rule("index_put _unsafe_index_put", Kind.LOOKUP)
def index_put(
    site: Site, x: TensorView, indices: Sequence[TensorView | None], values: TensorView, adds: bool
) -> TensorView:
    b, (mask, *others) = site.b, indices
    if mask is not None and mask.dtype is DataType.Bool and not others and not values.ndim:
        new = (site.own(x) + site.own(values)).value if adds else values
        mask = views.unsqueeze(b, mask, range(mask.ndim, x.ndim))
        return b.pointwise("where", mask, b.cast(new, x.dtype), x)
    merged, flat, dim, order = merge_indexed(site, x, indices)
    given = [fake(each) for each in _fake_argument(site, "indices") if each is not None]
    check_length(site, max(hint(each.numel()) for each in given))
    # Values may have leading axes of size 1 to spare.
    values = views.squeeze(b, values, range(values.ndim - (merged.ndim - 1 + flat.ndim)))
    y = put_slices(site, merged, flat, values, dim, adds, "index")
    y = reshape(b, y, [x.shape[axis] for axis in order])
    return views.permute(b, y, [order.index(axis) for axis in range(x.ndim)])


@rule("embedding_dense_backward", Kind.LOOKUP)
def embedding_backward(
    site: Site, grad: TensorView, index: TensorView, rows: Any, padding: Any, by_frequency: bool
) -> Any:
    check_length(site, fake(_fake_argument(site, "indices")).numel())
    b, g, at = site.b, site.own(grad), site.term(index, DataType.Int)
    if padding != -1:
        is_padding = at.apply("eq", at.like(padding)).value
        g = Formula(b, views.unsqueeze(b, is_padding, [-1])).choose(0, g)
    zeros = views.full(b, [rows, grad.shape[-1]], 0, site.dtype)
    total = put_slices(site, zeros, index, g.value, 0, True, "embedding")
    if not by_frequency:
        return total
    column = views.full(b, [rows, 1], 0, site.dtype)
    counts = site.own(put_slices(site, column, index, 1, 0, True, "embedding"))
    return b.pointwise("truediv", site.own(total).value, counts.apply("maximum", 1).value)
