"""Where a tensor's elements lie in memory, as symbolic strides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fuser.analysis.algebra import Algebra, Index
from fuser.analysis.indexing import Position, is_unit
from fuser.arguments import TensorInfo
from fuser.ir.domains import IterDomain, Merge, Resize, Split
from fuser.ir.nodes import RESHAPE, Expand, Guard, Input, TensorView, View
from fuser.ir.scalars import ONE, TRUE, ZERO, Number, Scalar, Stride, apply, fold, integer
from fuser.ir.sizes import product, times


@dataclass(frozen=True)
class Layout:
    strides: tuple[Scalar, ...]
    # The axes, from the widest stride to the narrowest.
    order: tuple[int, ...]
    offset: Scalar = ZERO

    def address(self, algebra: Algebra, position: Position) -> Index:
        total = algebra.scalar(self.offset)
        for stride, index in zip(self.strides, position, strict=True):
            total += index * algebra.scalar(stride)
        return total


def dense(shape: Sequence[Scalar], order: Sequence[int] | None = None) -> Layout:
    order = range(len(shape)) if order is None else order
    strides = [ONE] * len(shape)
    stride = ONE
    for axis in reversed(order):
        strides[axis] = stride
        stride = times(shape[axis], stride)
    return Layout(tuple(strides), tuple(order))


def same_strides(tensor: TensorView, a: Layout, b: Layout) -> bool:
    algebra = Algebra()
    return all(
        is_unit(axis) or algebra.scalar(ours) == algebra.scalar(theirs)
        for axis, ours, theirs in zip(tensor.logical, a.strides, b.strides, strict=True)
    )


def dense_order(shape: Sequence[Scalar], layout: Layout) -> tuple[int, ...] | None:
    """The order of the axes in memory, if that leaves no gaps and repeats nothing."""
    algebra = Algebra()
    for order in (tuple(range(len(shape))), layout.order):
        strides = zip(shape, layout.strides, dense(shape, order).strides, strict=True)
        if all(size is ONE or algebra.scalar(a) == algebra.scalar(b) for size, a, b in strides):
            return order
    return None


def general_layout(tensor: TensorView, info: TensorInfo) -> Layout:
    """Serves any strides, with loops in the memory order of this argument."""
    assert isinstance(tensor.op, Input)
    strides = (
        ZERO if size is ONE else Stride(size.dtype, tensor.op.position, axis)
        for axis, size in enumerate(tensor.shape)
    )
    return Layout(tuple(strides), _memory_order(info))


def input_layout(
    tensor: TensorView, info: TensorInfo, evaluate: Callable[[Scalar], Number]
) -> tuple[Layout, Guard]:
    """The stride pattern of an argument, and the guard that admits just that pattern."""
    assert isinstance(tensor.op, Input)
    empty = 0 in info.shape
    order = tuple(range(tensor.ndim)) if empty else _memory_order(info)
    strides = [ZERO] * tensor.ndim
    words = ["any"] * tensor.ndim
    conditions = []
    packed = ONE
    for axis in reversed(order):
        extent = tensor.shape[axis]
        if extent is ONE:
            continue
        actual = Stride(extent.dtype, tensor.op.position, axis)
        known = {"dense": packed, "0": ZERO, "reversed": times(integer(-1), packed)}
        unused = empty or info.shape[axis] == 1
        word = next(
            (w for w, s in known.items() if unused or evaluate(s) == info.strides[axis]), ""
        )
        if word:
            strides[axis], words[axis] = known[word], word
            matches = apply("eq", actual, known[word])
        else:
            # Leave the faster patterns to variants of their own.
            strides[axis] = actual
            faster = dict.fromkeys([packed, ZERO, *([ONE] if info.strides[axis] != 1 else [])])
            matches = fold("logical_and", (apply("ne", actual, s) for s in faster), TRUE)
        conditions.append(apply("logical_or", apply("le", extent, 1), matches))
        if word != "0":
            packed = times(extent, packed if word else actual)
    condition = fold("logical_and", conditions, TRUE)
    if len(conditions) > 1:
        condition = apply("logical_or", condition, apply("eq", product(tensor.shape), 0))
    reason = f"{tensor} has strides [{', '.join(words)}] in memory order {list(order)}"
    return Layout(tuple(strides), order), Guard(condition, reason)


def _memory_order(info: TensorInfo) -> tuple[int, ...]:
    """An axis whose stride says nothing goes just outside the logical axis after it."""
    widths = [0] * len(info.shape)
    following = 0
    for axis in reversed(range(len(info.shape))):
        size, stride = info.shape[axis], abs(info.strides[axis])
        widths[axis] = stride if size > 1 and stride else following
        following = widths[axis] * size if stride else following
    return tuple(sorted(range(len(widths)), key=lambda axis: -widths[axis]))


def is_view(tensor: TensorView) -> bool:
    return isinstance(tensor.op, View | Expand) and bool(tensor.producers)


def view_chain(tensor: TensorView) -> tuple[TensorView, list[TensorView]]:
    """The tensor that this is a view of, and the views that lead from it to this."""
    views = []
    while is_view(tensor):
        views.append(tensor)
        tensor = tensor.producers[0]
    return tensor, views[::-1]


def reshape_chain(tensor: TensorView) -> list[TensorView]:
    """The tensor that this is a reshape of, and then the reshapes that lead from it to this."""
    chain = [tensor]
    while chain[-1].op == RESHAPE:
        chain += chain[-1].producers
    return chain[::-1]


class _Strides:
    """The stride of each axis of a domain, with a rank that orders axes in memory."""

    def __init__(self, axes: Sequence[IterDomain], layout: Layout, missing: Scalar = ZERO) -> None:
        self._missing = missing
        self.stride = dict(zip(axes, layout.strides, strict=True))
        self.rank = {axes[axis]: rank for rank, axis in enumerate(layout.order)}
        self._algebra = Algebra()

    def split(self, whole: IterDomain, outer: IterDomain, inner: IterDomain) -> None:
        stride, rank = self.stride.get(whole, self._missing), self.rank.get(whole, -1)
        self.stride[outer], self.stride[inner] = times(inner.extent, stride), stride
        self.rank[outer] = self.rank[inner] = rank

    def merge(self, whole: IterDomain, outer: IterDomain, inner: IterDomain) -> bool:
        kept = outer if is_unit(inner) else inner
        self.stride[whole], self.rank[whole] = self.stride[kept], self.rank[kept]
        packed = self._algebra.scalar(times(inner.extent, self.stride[inner]))
        return (
            is_unit(outer) or is_unit(inner) or self._algebra.scalar(self.stride[outer]) == packed
        )

    def layout(self, axes: Sequence[IterDomain], offset: Scalar) -> Layout:
        order = sorted(range(len(axes)), key=lambda axis: self.rank.get(axes[axis], -1))
        return Layout(
            tuple(self.stride.get(axis, self._missing) for axis in axes), tuple(order), offset
        )


def layout_of_view(views: Sequence[TensorView], layout: Layout) -> Layout | None:
    """The layout of the last view, given that of the first one's operand, if strides can say it."""
    for view in views:
        strides, offset = _Strides(view.root, layout), layout.offset
        for theirs, ours in zip(view.producers[0].logical, view.root, strict=True):
            if is_unit(theirs):
                strides.stride[ours] = ZERO
        for transform in view.domain.transforms:
            match transform:
                case Split(source, outer, inner):
                    strides.split(source, outer, inner)
                case Merge(outer, inner, result):
                    if not strides.merge(result, outer, inner):
                        return None
                case Resize(source, result, start, step):
                    skipped = times(start, strides.stride[source])
                    offset = skipped if offset is ZERO else apply("add", offset, skipped)
                    strides.stride[result] = times(step, strides.stride[source])
                    strides.rank[result] = strides.rank[source]
        layout = strides.layout(view.logical, offset)
    return layout


def layout_behind_view(views: Sequence[TensorView], layout: Layout) -> Layout | None:
    """The layout of the first view's operand that gives the last view `layout`, if one does."""
    for view in reversed(views):
        if isinstance(view.op, Expand):
            return None
        # A squeezed axis has one element, but its loop's lanes still need places of their own.
        strides = _Strides(view.logical, layout, missing=ONE)
        for transform in reversed(view.domain.transforms):
            match transform:
                case Split(source, outer, inner):
                    if not strides.merge(source, outer, inner):
                        return None
                case Merge(outer, inner, result):
                    strides.split(result, outer, inner)
                case Resize(source, result) if view.op == RESHAPE:
                    strides.stride[source] = strides.stride[result]
                    strides.rank[source] = strides.rank[result]
                case Resize():
                    return None
        layout = strides.layout(view.root, layout.offset)
    return layout
