"""Max and average pooling over fixed or adaptive windows, and their backwards.

A small fixed window is written out, as one strided slice for each of its places. Any other becomes
axes of its own, which are reduced.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fuser.dtypes import DataType
from fuser.frontends.torch_backend.fakes import fake, memory_order, source, tensors_of
from fuser.frontends.torch_backend.rules.formulas import Formula
from fuser.frontends.torch_backend.rules.registry import Site, UnsupportedError, rule
from fuser.frontends.torch_backend.rules.scatters import check_length
from fuser.ir import lookups, sizes, views
from fuser.ir.builder import Builder
from fuser.ir.nodes import TensorView
from fuser.ir.reshape import reshape
from fuser.ir.scalars import Scalar
from fuser.ir.sizes import SizeLike, compute, known
from fuser.ir.views import Range
from fuser.ops.formats import limits

_MOST_WRITTEN_OUT = 27


@dataclass(frozen=True)
class _Windows:
    """Along the axis `dim`, which counts from the end. With no `width` they are adaptive."""

    b: Builder
    dim: int
    size: Scalar
    count: Scalar
    width: int | None = None
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    def _number(self, value: SizeLike) -> Formula:
        return Formula(self.b, sizes.as_scalar(value))

    def numbers(self, length: SizeLike, dim: int | None = None) -> Formula:
        """0, 1, 2, ... along this axis, or along `dim`."""
        after = range(1, -(dim or self.dim))
        return Formula(self.b, views.unsqueeze(self.b, self.b.iota(length), after))

    def start(self, window: Formula) -> Formula:
        if self.width is None:
            return (window * self._number(self.size)).apply("div", self._number(self.count))
        return window * self.stride - self.padding

    def stop(self, window: Formula) -> Formula:
        if self.width is None:
            reach = (window + 1) * self._number(self.size)
            return reach.apply("ceildiv", self._number(self.count))
        return self.start(window) + self.dilation * (self.width - 1) + 1

    def last_over(self, position: Formula) -> Formula:
        """The last window that starts at or before a position."""
        if self.width is None:
            reach = (position + 1) * self._number(self.count) - 1
            return reach.apply("div", self._number(self.size))
        return (position + self.padding).apply("div", self.stride)

    @property
    def most_places(self) -> SizeLike:
        return self.width or compute("add", compute("ceildiv", self.size, self.count), 1)

    @property
    def most_over_one_place(self) -> SizeLike:
        if self.width is None:
            return compute("add", compute("ceildiv", self.count, self.size), 1)
        return -(-self.width // self.stride)

    @property
    def tiles_the_axis(self) -> bool:
        is_plain = (self.width, self.padding, self.dilation) == (self.stride, 0, 1)
        return is_plain and known(self.size) == (known(self.count) or -1) * self.stride


class _Frame:
    """Puts the axes in the order that they have in memory, which temporaries then have too."""

    def __init__(self, site: Site) -> None:
        self.b, result = site.b, tensors_of(fake(site.node))[0]
        rank = 3 if "3d" in str(site.node.target) else 2
        self._order, channel = list(range(result.ndim)), result.ndim - rank - 1
        has_channels_last = memory_order(result)[0] == channel
        if has_channels_last:
            self._order.append(self._order.pop(channel))
        self.dims = range(-rank - has_channels_last, -has_channels_last)

    def enter(self, x: TensorView) -> TensorView:
        return views.permute(self.b, x, self._order)

    def leave(self, y: Formula) -> TensorView:
        return views.permute(self.b, y.value, [*map(self._order.index, range(len(self._order)))])

    def fixed(self, x: TensorView, ceil: bool, *parts: Sequence[Any]) -> list[_Windows]:
        """`parts` are the widths, the strides, the paddings and the dilations."""
        if any(isinstance(number, Scalar) for part in parts for number in part):
            raise UnsupportedError("its window is dynamic")
        axes, columns = [], (self._each(part or parts[0]) for part in parts)
        for dim, width, stride, padding, dilation in zip(self.dims, *columns, strict=True):
            size = x.shape[dim]
            room = compute("add", size, 2 * padding - dilation * (width - 1) - 1)
            last = compute("ceildiv" if ceil else "floor_divide", room, stride)
            if ceil:  # no window starts in the padding at the end
                inside = compute("div", compute("add", size, padding - 1), stride)
                last = compute("minimum", last, inside)
            count = self.b.extent("pool", compute("add", last, 1))
            axes.append(_Windows(self.b, dim, size, count, width, stride, padding, dilation))
        return axes

    def adaptive(self, x: TensorView, counts: Sequence[SizeLike]) -> list[_Windows]:
        b, axes = self.b, []
        for dim, count in zip(self.dims, self._each(counts), strict=True):
            size, number = known(x.shape[dim]), known(count)
            width = size // number if size and number and size % number == 0 else None
            axes.append(_Windows(b, dim, x.shape[dim], b.extent("pool", count), width, width or 1))
        return axes

    def _each(self, values: Sequence[Any]) -> list[Any]:
        return list(values) * (len(self.dims) // len(values))


def _is_small(axes: Sequence[_Windows]) -> bool:
    return math.prod(axis.width or math.inf for axis in axes) <= _MOST_WRITTEN_OUT


def _slices(
    b: Builder, x: TensorView, axes: Sequence[_Windows], fill: float
) -> dict[tuple[int, ...], Formula]:
    """For each place in a window, in row-major order: its offsets, and its values."""
    widths, spans = {}, {}
    for axis in axes:
        spans[axis] = compute("add", compute("mul", compute("sub", axis.count, 1), axis.stride), 1)
        reach = compute("add", spans[axis], axis.dilation * ((axis.width or 1) - 1) - axis.padding)
        widths[axis.dim] = axis.padding, compute("maximum", compute("sub", reach, axis.size), 0)
    padded, places = views.pad(b, x, widths, fill), {}
    for offsets in itertools.product(
        *(range(0, (a.width or 1) * a.dilation, a.dilation) for a in axes)
    ):
        pairs = zip(axes, offsets, strict=True)
        ranges = {a.dim: Range(k, compute("add", spans[a], k), a.stride) for a, k in pairs}
        piece = views.slice_axes(b, padded, ranges, in_range=True)
        places[offsets] = Formula(b, reshape(b, piece, _pooled_shape(x, axes)))
    return places


def _pooled_shape(x: TensorView, axes: Sequence[_Windows]) -> list[Scalar]:
    counts = {axis.dim: axis.count for axis in axes}
    return [counts.get(dim, size) for dim, size in enumerate(x.shape, -x.ndim)]


def _unfolded(x: TensorView, axis: _Windows, fill: float) -> Formula:
    """`x` with an axis of windows, and one of the places in each, in place of `axis`."""
    b, dim = axis.b, x.ndim + axis.dim
    if axis.tiles_the_axis:
        return Formula(
            b, reshape(b, x, [*x.shape[:dim], axis.count, axis.stride, *x.shape[dim + 1 :]])
        )
    window = axis.numbers(axis.count, -2)
    at = axis.start(window) + axis.numbers(axis.most_places, -1) * axis.dilation
    inside = (at >= 0) & (at < Formula(b, axis.size)) & (at < axis.stop(window))
    return _taken(x, at, inside, axis.dim, fill)


def _taken(x: TensorView, at: Formula, inside: Formula, dim: int, fill: float) -> Formula:
    b, rank = at.b, at.value.ndim
    values = Formula(b, lookups.take(b, x, inside.choose(at, 0).value, dim, "pool"))
    mask = views.unsqueeze(b, inside.value, range(rank, rank - dim - 1))
    return Formula(b, mask).choose(values, fill)


def _maxima(site: Site, x: TensorView, axes: Sequence[_Windows]) -> list[Formula]:
    """With their flat positions. As in eager, the first tie or the last NaN wins."""
    b, values = site.b, site.own(x).value
    lowest = limits(values.dtype)[0]
    steps = [Formula(b, sizes.product(a.size for a in axes[k + 1 :])) for k in range(len(axes))]

    def flat(positions: Sequence[Formula]) -> Formula:
        return functools.reduce(
            operator.add, (p * s for p, s in zip(positions, steps, strict=True))
        )

    starts = [axis.start(axis.numbers(axis.count)) for axis in axes]
    # Where nothing is above the lowest value, it is the first place that is not padding.
    pairs = zip(starts, axes, strict=True)
    first = flat([(at < 0).choose(at.apply("remainder", a.dilation), at) for at, a in pairs])
    if _is_small(axes):
        corner = flat(starts)
        best, offset = Formula(b, b.constant(lowest, values.dtype)), first - corner
        for offsets, value in _slices(b, values, axes, lowest).items():
            wins = (value > best) | value.apply("isnan")
            best = wins.choose(value, best)
            offset = wins.choose(flat([corner.like(k) for k in offsets]), offset)
        return [best, corner + offset]

    best = Formula(b, values)
    position = flat([axis.numbers(axis.size) for axis in axes])
    position = Formula(b, views.expand(b, position.value, values.shape))
    for axis in reversed(axes):
        value, where = _unfolded(best.value, axis, lowest), _unfolded(position.value, axis, -1)
        top = value.reduce("max", [axis.dim])
        # Ranked so that the largest is the last NaN, or else the first tie.
        tie = (value.apply("eq", top) & (where >= 0)).choose(-1 - where, limits(DataType.Int)[0])
        rank = value.apply("isnan").choose(where, tie).reduce("max", [axis.dim], False)
        best, position = (
            Formula(b, views.squeeze(b, top.value, [axis.dim])),
            (rank < 0).choose(-1 - rank, rank),
        )
    return [best, position]


@rule("max_pool2d_with_indices max_pool3d_with_indices")
def max_pool(site: Site, x: TensorView, *window: Any) -> list[TensorView]:
    frame, (*parts, ceil) = _Frame(site), window
    x = frame.enter(x)
    return [*map(frame.leave, _maxima(site, x, frame.fixed(x, ceil, *parts)))]


@rule("adaptive_max_pool2d adaptive_max_pool3d")
def adaptive_max_pool(site: Site, x: TensorView, counts: Sequence[SizeLike]) -> list[TensorView]:
    frame = _Frame(site)
    x = frame.enter(x)
    return [*map(frame.leave, _maxima(site, x, frame.adaptive(x, counts)))]


@rule("max_pool2d_with_indices_backward max_pool3d_with_indices_backward")
@rule("adaptive_max_pool2d_backward adaptive_max_pool3d_backward")
def max_pool_backward(site: Site, grad: TensorView, x: TensorView, *rest: Any) -> TensorView:
    b, frame = site.b, _Frame(site)
    dim, rank = x.ndim + frame.dims[0], len(frame.dims)
    check_length(site, math.prod(fake(source(site.node)).shape[-rank:]))

    def merged(each: TensorView) -> TensorView:
        shape = list((each := frame.enter(each)).shape)
        shape[dim : dim + rank] = [sizes.product(shape[dim : dim + rank])]
        return reshape(b, each, shape)

    g = merged(site.own(grad).value)
    zeros = views.full(b, merged(x).shape, 0, g.dtype)
    y = lookups.scatter(b, zeros, merged(rest[-1]), g, dim, True, "max_pool")
    return frame.leave(Formula(b, reshape(b, y, frame.enter(x).shape)))


def _divided(x: Formula, axes: Sequence[_Windows], with_padding: bool, divisor: Any) -> Formula:
    """By the number of places in each window. Integers truncate."""
    if divisor is not None:
        return x.apply("div", x.like(divisor))
    counts = []
    for axis in axes:
        window, margin = axis.numbers(axis.count), axis.padding * with_padding
        stop = axis.stop(window).apply(
            "minimum", Formula(axis.b, compute("add", axis.size, margin))
        )
        counts.append(x.like((stop - axis.start(window).apply("maximum", -margin)).value))
    return x.apply("div", functools.reduce(operator.mul, counts))


def _averages(site: Site, x: TensorView, axes: Sequence[_Windows], *division: Any) -> Formula:
    total = site.own(x)
    if _is_small(axes):
        total = functools.reduce(operator.add, _slices(site.b, total.value, axes, 0).values())
    else:
        for axis in axes:
            total = _unfolded(total.value, axis, 0).sum([axis.dim], False)
    return _divided(total, axes, *division)


def _spread(site: Site, grad: TensorView, axes: Sequence[_Windows], *division: Any) -> Formula:
    """Each position gathers from the windows over it, one axis at a time."""
    b = site.b
    total = _divided(site.own(reshape(b, grad, _pooled_shape(grad, axes))), axes, *division)
    for axis in reversed(axes):
        most = known(axis.most_over_one_place)
        if axis.width and most and most**2 <= _MOST_WRITTEN_OUT:
            total = functools.reduce(operator.add, [_shifted(total, axis, k) for k in range(most)])
            continue
        position = axis.numbers(axis.size, -2)
        window = axis.last_over(position) - axis.numbers(axis.most_over_one_place, -1)
        inside = (window >= 0) & (window < Formula(b, axis.count)) & (position < axis.stop(window))
        total = _taken(total.value, window, inside, axis.dim, 0).sum([axis.dim], False)
    return total


def _shifted(g: Formula, axis: _Windows, back: int) -> Formula:
    """At each position, the value of the window that is `back` before the last one over it."""
    b, x, dim = axis.b, g.value, g.value.ndim + axis.dim
    shape = [*x.shape[: dim + 1], axis.stride, *x.shape[dim + 1 :]]
    repeated = views.expand(b, views.unsqueeze(b, x, [dim + 1]), shape)
    shape[dim : dim + 2] = [length := compute("mul", axis.count, axis.stride)]
    before = back * axis.stride - axis.padding
    after = compute("sub", compute("sub", axis.size, length), before)
    moved = views.pad(b, reshape(b, repeated, shape), {dim: (before, after)})
    y = Formula(b, reshape(b, moved, [*shape[:dim], axis.size, *shape[dim + 1 :]]))
    if (back + 1) * axis.stride <= (axis.width or 0):
        return y
    position = axis.numbers(axis.size)
    return (position < axis.stop(axis.last_over(position) - back)).choose(y, 0)


@rule("avg_pool2d avg_pool3d")
def avg_pool(site: Site, x: TensorView, *window: Any) -> TensorView:
    frame, (*parts, ceil, with_padding, divisor) = _Frame(site), window
    x = frame.enter(x)
    axes = frame.fixed(x, ceil, *parts, [1])
    return frame.leave(_averages(site, x, axes, with_padding, divisor))


@rule("avg_pool2d_backward avg_pool3d_backward")
def avg_pool_backward(site: Site, grad: TensorView, x: TensorView, *window: Any) -> TensorView:
    frame, (*parts, ceil, with_padding, divisor) = _Frame(site), window
    axes = frame.fixed(frame.enter(x), ceil, *parts, [1])
    return frame.leave(_spread(site, frame.enter(grad), axes, with_padding, divisor))


@rule("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def adaptive_avg_pool(site: Site, x: TensorView, counts: Sequence[SizeLike]) -> TensorView:
    frame = _Frame(site)
    x = frame.enter(x)
    return frame.leave(_averages(site, x, frame.adaptive(x, counts), False, None))


@rule("_adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward")
def adaptive_avg_pool_backward(site: Site, grad: TensorView, x: TensorView) -> TensorView:
    frame = _Frame(site)
    axes = frame.adaptive(frame.enter(x), grad.shape[-len(frame.dims) :])
    return frame.leave(_spread(site, frame.enter(grad), axes, False, None))
