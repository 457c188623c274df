"""Ops that change a tensor's shape or layout, or read its sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fuser.frontends.dsl.base import OpsBase, op
from fuser.frontends.dsl.recording import recorded
from fuser.frontends.dsl.values import Operand, Scalar, Size, TensorView, Vector
from fuser.ir import composites, lookups, nodes, scalars, sizes, views
from fuser.ir.domains import AxisKind, Resize
from fuser.ir.reshape import reshape
from fuser.ir.scalars import FALSE, ZERO, apply
from fuser.ir.sizes import SizeLike, known
from fuser.ir.views import Range


class ShapeOps(OpsBase):
    @op
    def size(self, arg: TensorView, dim: int) -> Scalar:
        """The size of axis `dim`."""
        x = self._tensor("size", arg)
        return self._new_scalar(x.shape[self._builder.dim("size", self._int("size", dim), x.ndim)])

    @op
    def shape(self, arg: TensorView) -> Vector:
        """The size of each axis."""
        return Vector(map(self._new_scalar, self._tensor("shape", arg).shape))

    tensor_sizes = shape

    def at(self, arg: Sequence[Scalar], index: int) -> Scalar:
        """One scalar of a list, such as a shape."""
        if not isinstance(arg, Sequence):
            self._expected("at", "a list", arg)
        if not -len(arg) <= self._int("at", index) < len(arg):
            self._builder.fail(f"at: index {index} is out of range for {len(arg)} scalars.")
        return arg[index]

    @op
    def broadcast(self, arg: TensorView, is_broadcast_dim: Sequence[bool]) -> TensorView:
        """One flag for each axis of the result; True inserts a broadcast axis."""
        name = "broadcast"
        flags = [self._flag(name, flag) for flag in self._list(name, is_broadcast_dim)]
        return self._new_tensor(self._builder.broadcast(self._tensor(name, arg), flags))

    def _may_be_left_out(self, size: SizeLike) -> scalars.Scalar:
        """Whether a size is passed as -1 at run time."""
        size = sizes.as_scalar(size)
        return FALSE if self._builder.is_non_negative(size) else sizes.placeholder_test(size)

    def _inferred(self, x: nodes.TensorView, shape: list[SizeLike]) -> list[SizeLike]:
        """A shape for `x`, in which any one argument may be -1."""
        if -1 in map(known, shape):
            return shape
        given, inferred = [sizes.as_scalar(size) for size in shape], list(shape)
        for dim, size in enumerate(given):
            if (test := self._may_be_left_out(size)) is not FALSE:
                others = sizes.product(given[:dim] + given[dim + 1 :])
                self._builder.check(
                    sizes.any_of(apply("logical_not", test), sizes.compute("gt", others, 0)),
                    "reshape: only one size can be -1, and then no other can be 0.",
                )
                share = apply("ceildiv", sizes.product(x.shape), others)
                inferred[dim] = apply("where", test, share, size)
        return inferred

    def _expand(self, name: str, x: nodes.TensorView, shape: list[SizeLike]) -> TensorView:
        wanted = [None if known(size) == -1 else size for size in shape]
        for dim, kept in zip(range(-1, -len(shape) - 1, -1), reversed(x.shape), strict=False):
            if (test := self._may_be_left_out(shape[dim])) is not FALSE:
                wanted[dim] = apply("where", test, kept, shape[dim])
        return self._new_tensor(views.expand(self._builder, x, wanted, name))

    @op
    def expand(self, arg: TensorView, shape: Sequence[Size]) -> TensorView:
        """Stretch broadcast axes, and add leading ones. -1 keeps a size."""
        return self._expand("expand", self._tensor("expand", arg), self._shape("expand", shape))

    @op
    def broadcast_in_dim(
        self, arg: TensorView, shape: Sequence[Size], broadcast_dims: Sequence[int]
    ) -> TensorView:
        """`broadcast_dims` lists the axes of the result that the axes of `arg` occupy."""
        name, b = "broadcast_in_dim", self._builder
        x, wanted = self._tensor(name, arg), self._shape(name, shape)
        if len(wanted) < x.ndim:
            b.fail(f"{name}: a tensor of rank {x.ndim} does not fit a shape of rank {len(wanted)}.")
        dims = b.dims(name, self._ints(name, broadcast_dims), len(wanted))
        if len(dims) != x.ndim:
            b.fail(f"{name}: {len(dims)} axes are given for a tensor of rank {x.ndim}.")
        flags = [dim not in dims for dim in range(len(wanted))]
        return self._expand(name, b.broadcast(x, flags), wanted)

    @op
    def reshape(self, arg: TensorView, new_shape: Sequence[Size]) -> TensorView:
        """In row-major order. One size may be -1."""
        b, x = self._builder, self._tensor("reshape", arg)
        shape = self._inferred(x, self._shape("reshape", new_shape))
        return self._new_tensor(b.stretchable(reshape(b, x, shape), x))

    @op
    def permute(self, arg: TensorView, dims: Sequence[int]) -> TensorView:
        """Axis `i` of the result is axis `dims[i]` of `arg`."""
        x = self._tensor("permute", arg)
        return self._new_tensor(views.permute(self._builder, x, self._ints("permute", dims)))

    @op
    def squeeze(
        self, arg: TensorView, dims: Sequence[int], squeeze_expanded: bool = False
    ) -> TensorView:
        """Drop axes that can broadcast; with `squeeze_expanded`, expanded ones too."""
        b = self._builder
        x = given = self._tensor("squeeze", arg)
        axes = b.dims("squeeze", self._ints("squeeze", dims), x.ndim)
        for dim in axes:
            axis = given.logical[dim]
            if axis.is_broadcast:
                continue
            if squeeze_expanded and views.is_expanded(given, dim, self._expanded_inputs):
                b.check(sizes.compute("gt", axis.extent, 0), f"squeeze: axis {dim} is empty.")
                x = views.unsqueeze(b, views.element(b, x, dim, ZERO), [dim])
            elif axis.kind is AxisKind.ITERATION:
                b.fail(f"squeeze: axis {dim} is not a broadcast axis.")
        return self._new_copy(views.squeeze(b, x, axes), given)

    def _range(self, start: object, stop: object, step: object) -> Range:
        first, last = (None if v is None else self._size("slice", v) for v in (start, stop))
        return Range(first, last, 1 if step is None else self._size("slice", step))

    @op
    def slice(
        self,
        arg: TensorView,
        start_indices: Sequence[Size | None],
        end_indices: Sequence[Size | None],
        strides: Sequence[Size] | None = None,
        manual_normalization: bool = False,
    ) -> TensorView:
        """Ends are exclusive and clamped, unless `manual_normalization` says they are in range."""
        b, x = self._builder, self._tensor("slice", arg)
        steps = [1] * x.ndim if strides is None else strides
        columns = [self._list("slice", column) for column in (start_indices, end_indices, steps)]
        for column in columns:
            if len(column) != x.ndim:
                b.fail(f"slice: {len(column)} entries are given for a tensor of rank {x.ndim}.")
        ranges = dict(enumerate(map(self._range, *columns)))
        for dim, bounds in ranges.items():
            start, stop, step = (None if bound is None else known(bound) for bound in bounds)
            if start is None or (step is not None and step < 0):
                continue
            if start < 0:
                b.fail(f"slice: the start on axis {dim} is {start}, and cannot be negative.")
            if stop is not None and stop < start:
                b.fail(f"slice: the end on axis {dim} is {stop}, before the start, {start}.")
        in_range = self._flag("slice", manual_normalization)
        return self._new_tensor(b.stretchable(views.slice_axes(b, x, ranges, in_range), x))

    @op
    def _subscript(self, arg: TensorView, *key: Any) -> TensorView:
        return self._new_tensor(self._part(self._tensor("an index", arg), key))

    def _part(self, x: nodes.TensorView, key: Sequence[Any]) -> nodes.TensorView:
        b = self._builder
        dots = [place for place, entry in enumerate(key) if entry is Ellipsis]
        rest = x.ndim - sum(entry is not None for entry in key) + len(dots)
        if len(dots) > 1 or rest < 0:
            b.fail(f"there are too many indices for a tensor of rank {x.ndim}.")
        place = dots[0] if dots else len(key)
        entries = [*key[:place], *[slice(None)] * rest, *key[place + 1 :]]
        axes = list(enumerate(entry for entry in entries if entry is not None))
        ranges = {d: self._range(e.start, e.stop, e.step) for d, e in axes if isinstance(e, slice)}
        x = views.slice_axes(b, x, ranges)
        for dim, entry in reversed(axes):
            if dim not in ranges:
                x = lookups.select(b, x, self._whole("an index", entry), dim)
        flags = [entry is None for entry in entries if entry is None or isinstance(entry, slice)]
        return b.broadcast(x, flags)

    @op
    def pad(
        self, arg: TensorView, pad_widths: Sequence[Size], value: Operand | None = None
    ) -> TensorView:
        """Widths are (before, after) pairs, from the last axis backwards. Negative ones crop."""
        b, x, widths = self._builder, self._tensor("pad", arg), self._shape("pad", pad_widths)
        if len(widths) % 2 or len(widths) > 2 * x.ndim:
            b.fail(f"pad: {len(widths)} widths are not pairs for a tensor of rank {x.ndim}.")
        fill = b.constant(0, x.dtype) if value is None else self._scalar("pad", value)
        if fill.dtype.category is not x.dtype.category:
            b.fail(f"pad: a value of {fill.dtype!r} cannot fill a tensor of {x.dtype!r}.")
        pairs = enumerate(zip(widths[::2], widths[1::2], strict=True), 1)
        padded = views.pad(b, x, {-back: pair for back, pair in pairs}, fill)
        return self._new_tensor(b.stretchable(b.pointwise("set", x) if padded is x else padded, x))

    @op
    def cat(
        self, tensors: Sequence[TensorView], dim: int = 0, manual_padding: bool = False
    ) -> TensorView:
        """With `manual_padding`, each tensor is a `pad` of its piece to the full size."""
        pieces = [self._tensor("cat", tensor) for tensor in self._list("cat", tensors)]
        dim = self._int("cat", dim)
        if self._flag("cat", manual_padding):
            return self._new_tensor(self._cat_padded(pieces, dim))
        return self._new_tensor(views.cat(self._builder, pieces, dim))

    def _cat_padded(self, padded: list[nodes.TensorView], dim: int) -> nodes.TensorView:
        b = self._builder
        pieces = [t.producers[0] if isinstance(t.op, nodes.Pad) else t for t in padded]
        result = views.cat(b, pieces, dim)
        start = ZERO
        for number, (tensor, piece) in enumerate(zip(padded, pieces, strict=True)):
            fits = list(map(sizes.equal, tensor.shape, result.shape))
            for resize in tensor.domain.transforms if piece is not tensor else ():
                assert isinstance(resize, Resize)
                wanted = start if resize.source is tensor.root[dim] else ZERO
                fits.append(sizes.equal(resize.start, sizes.compute("sub", 0, wanted)))
            b.check(sizes.all_of(*fits), f"cat: tensor {number} is not padded to its place.")
            start = sizes.compute("add", start, piece.shape[dim])
        return result

    @op
    def stride_order(self, arg: TensorView, stride_order: Sequence[int]) -> TensorView:
        """A copy that, as an output, is dense in this order. 0 marks the innermost axis."""
        x = self._tensor("stride_order", arg)
        order = self._order("stride_order", stride_order, x.ndim)
        copy = self._builder.pointwise("set", x)
        self._stride_orders[copy] = order
        return self._new_tensor(copy)

    @recorded("ops.", input="arg")
    def triu(self, arg: TensorView, diagonal: Size = 0) -> TensorView:
        """Zero the entries of the last two axes where `column - row < diagonal`."""
        x, offset = self._tensor("triu", arg), self._whole("triu", diagonal)
        return self._new_tensor(composites.triu(self._builder, x, offset))
