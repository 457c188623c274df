"""Views, and the ops that copy elements to other places."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fuser.frontends.torch_backend.fakes import expression, fake, source
from fuser.frontends.torch_backend.rules.registry import Kind, Site, UnsupportedError, rule
from fuser.ir import composites, lookups, views
from fuser.ir.nodes import TensorView
from fuser.ir.reshape import reshape
from fuser.ir.scalars import ONE, ZERO
from fuser.ir.sizes import SizeLike, compute
from fuser.ir.views import Range


@rule("alias detach", Kind.VIEW)
def alias(site: Site, x: TensorView) -> TensorView:
    return x


def _result_shape(site: Site, x: TensorView, given: Sequence[SizeLike]) -> list[SizeLike]:
    """The result's sizes, spelled as `x` spells them where it can, so that the axes pair up."""
    spelled = dict(zip(map(expression, fake(source(site.node)).shape), x.shape, strict=True))
    wanted = map(expression, fake(site.node).shape)
    return [
        size if isinstance(size, int) else spelled.get(size, otherwise)
        for size, otherwise in zip(wanted, given, strict=True)
    ]


@rule("view _unsafe_view", Kind.VIEW)
def view(site: Site, x: TensorView, shape: Sequence[SizeLike]) -> TensorView:
    return reshape(site.b, x, _result_shape(site, x, shape))


@rule("expand", Kind.VIEW)
def expand(site: Site, x: TensorView, shape: Sequence[SizeLike], _: bool = False) -> TensorView:
    old = site.b.with_rank(x, len(shape)).shape
    new = _result_shape(site, x, shape)
    return views.expand(site.b, x, [n if o is ONE else None for o, n in zip(old, new, strict=True)])


@rule("permute", Kind.VIEW)
def permute(site: Site, x: TensorView, dims: Sequence[int]) -> TensorView:
    return views.permute(site.b, x, dims)


@rule("t transpose.int", Kind.VIEW)
def transpose(site: Site, x: TensorView, first: int = 0, second: int = -1) -> TensorView:
    dims = list(range(x.ndim))
    if dims:
        dims[first], dims[second] = dims[second], dims[first]
    return views.permute(site.b, x, dims)


@rule("unsqueeze", Kind.VIEW)
def unsqueeze(site: Site, x: TensorView, dim: int) -> TensorView:
    return views.unsqueeze(site.b, x, [dim])


@rule("squeeze squeeze.dim squeeze.dims", Kind.VIEW)
def squeeze(site: Site, x: TensorView, dims: int | Sequence[int] | None = None) -> TensorView:
    if fake(site.node).ndim == x.ndim:
        return x
    shape = fake(source(site.node)).shape
    return views.squeeze(site.b, x, [d for d in site.dims(x, dims) if expression(shape[d]) == 1])


@rule("slice.Tensor", Kind.VIEW)
def slice_(site: Site, x: TensorView, dim: int, start: Any, stop: Any, step: Any) -> TensorView:
    return views.slice_axes(site.b, x, {dim: Range(start, stop, step)})


@rule("select.int", Kind.VIEW)
def select(site: Site, x: TensorView, dim: int, index: SizeLike) -> TensorView:
    return lookups.select(site.b, x, index, dim)


@rule("unbind.int", Kind.VIEW)
def unbind(site: Site, x: TensorView, dim: int) -> list[TensorView]:
    return [select(site, x, dim, index) for index in range(len(fake(site.node)))]


@rule("split_with_sizes unsafe_split_with_sizes", Kind.VIEW)
def split_with_sizes(site: Site, x: TensorView, lengths: Sequence[Any], dim: int) -> Any:
    pieces, start = [], ZERO
    for length in lengths:
        stop = compute("add", start, length)
        pieces.append(views.slice_axes(site.b, x, {dim: Range(start, stop)}, in_range=True))
        start = stop
    return pieces


@rule("split.Tensor unsafe_split.Tensor", Kind.VIEW)
def split(site: Site, x: TensorView, length: SizeLike, dim: int) -> Any:
    whole = len(fake(site.node)) - 1
    rest = compute("sub", x.shape[dim], compute("mul", length, whole))
    return split_with_sizes(site, x, [*[length] * whole, rest], dim)


@rule("cat")
def cat(site: Site, pieces: Sequence[TensorView], dim: int) -> TensorView:
    # An empty vector is ignored, whatever the rank of the others.
    kept = [piece for piece in pieces if piece.shape != (ZERO,)] or pieces[:1]
    kept = [site.b.cast(piece, site.dtype) for piece in kept]
    return views.cat(site.b, kept, dim) if len(kept) > 1 else site.b.pointwise("set", kept[0])


@rule("stack")
def stack(site: Site, pieces: Sequence[TensorView], dim: int) -> TensorView:
    return cat(site, [unsqueeze(site, piece, dim) for piece in pieces], dim)


@rule("constant_pad_nd")
def pad(site: Site, x: TensorView, widths: Sequence[SizeLike], value: Any) -> TensorView:
    pairs = zip(widths[::2], widths[1::2], strict=True)
    return views.pad(site.b, x, {-1 - number: pair for number, pair in enumerate(pairs)}, value)


@rule("flip")
def flip(site: Site, x: TensorView, dims: Sequence[int]) -> TensorView:
    return composites.flip(site.b, x, dims if x.ndim else [])


@rule("repeat")
def repeat(site: Site, x: TensorView, counts: Sequence[SizeLike]) -> TensorView:
    b = site.b
    x = b.with_rank(x, len(counts))
    spread = views.unsqueeze(b, x, range(0, 2 * x.ndim, 2))
    tiled = views.expand(b, spread, [size for count in counts for size in (count, None)])
    shape = [n if c == 1 else compute("mul", c, n) for c, n in zip(counts, x.shape, strict=True)]
    return reshape(b, tiled, shape)


@rule("triu")
def triu(site: Site, x: TensorView, diagonal: SizeLike) -> TensorView:
    return composites.triu(site.b, x, diagonal)


@rule("tril")
def tril(site: Site, x: TensorView, diagonal: SizeLike) -> TensorView:
    return composites.tril(site.b, x, diagonal)


@rule("slice_scatter")
def slice_scatter(
    site: Site, base: TensorView, part: TensorView, dim: int, start: Any, _: Any, step: Any
) -> TensorView:
    if step != 1:
        raise UnsupportedError("it writes to a slice with a step")
    b = site.b
    before = views.slice_axes(b, base, {dim: Range(stop=start or 0)}).shape[dim]
    end = compute("add", before, part.shape[dim])
    after = compute("sub", base.shape[dim], end)
    at = composites.positions(b, base, dim)
    inside = b.pointwise("logical_and", b.pointwise("ge", at, before), b.pointwise("lt", at, end))
    placed = views.pad(b, b.cast(part, base.dtype), {dim: (before, after)})
    return b.pointwise("where", inside, placed, base)


@rule("select_scatter")
def select_scatter(
    site: Site, base: TensorView, part: TensorView, dim: int, index: SizeLike
) -> TensorView:
    b = site.b
    wrapped = compute("remainder", index, base.shape[dim])
    inside = b.pointwise("eq", composites.positions(b, base, dim), wrapped)
    return b.pointwise("where", inside, unsqueeze(site, b.cast(part, base.dtype), dim), base)


@rule("slice_backward")
def slice_backward(site: Site, grad: TensorView, shape: Sequence[SizeLike], *where: Any) -> Any:
    return slice_scatter(site, views.full(site.b, shape, 0, grad.dtype), grad, *where)


@rule("select_backward")
def select_backward(site: Site, grad: TensorView, shape: Sequence[SizeLike], *where: Any) -> Any:
    return select_scatter(site, views.full(site.b, shape, 0, grad.dtype), grad, *where)
