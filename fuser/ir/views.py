"""Ops that move, repeat, drop or surround elements. A no-op returns its operand."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from fuser.dtypes import DataType
from fuser.ir import nodes, sizes
from fuser.ir.builder import Builder
from fuser.ir.domains import AxisKind, IterDomain, Resize
from fuser.ir.nodes import TensorView
from fuser.ir.scalars import ONE, ZERO, Number, Scalar, ScalarOp, Stride, apply, integer
from fuser.ir.sizes import SizeLike, compute, known

# No axis is this long, and sums of two such bounds still fit in 64 bits.
_HUGE = 2**62 - 1


class Range(NamedTuple):
    """A slice of one axis, by Python's rules."""

    start: SizeLike | None = None
    stop: SizeLike | None = None
    step: SizeLike = 1


def permute(b: Builder, x: TensorView, dims: Sequence[int]) -> TensorView:
    """Axis `i` of the result is axis `dims[i]` of `x`."""
    if len(dims) != x.ndim:
        b.fail(f"permute: {len(dims)} axes are given for a tensor of rank {x.ndim}.")
    dims = b.dims("permute", dims, x.ndim)
    if dims == sorted(dims):
        return x
    root = b.like(x.logical)
    return b.tensor(nodes.View("permute"), x.dtype, [x], root, (), [root[dim] for dim in dims])


def unsqueeze(b: Builder, x: TensorView, dims: Sequence[int]) -> TensorView:
    """Insert broadcast axes, which are numbered as in the result."""
    rank = x.ndim + len(dims)
    dims = b.dims("unsqueeze", dims, rank)
    return b.broadcast(x, [dim in dims for dim in range(rank)])


def squeeze(b: Builder, x: TensorView, dims: Iterable[int], op: str = "squeeze") -> TensorView:
    """Drop axes, which are checked to have size 1. `op` goes into errors."""
    dims = b.dims(op, dims, x.ndim)
    if not dims:
        return x
    for dim in dims:
        size = x.shape[dim]
        b.check(sizes.equal(size, ONE), f"{op}: axis {dim} has size {{0}}, but must have 1.", size)
    root = b.like(x.logical)
    logical = [axis for dim, axis in enumerate(root) if dim not in dims]
    return b.tensor(nodes.View("squeeze"), x.dtype, [x], root, (), logical)


def as_broadcast(b: Builder, x: TensorView, dims: Iterable[int], op: str) -> TensorView:
    """Check that these axes have size 1, and make broadcast axes of them."""
    dims = [dim for dim in dims if not x.logical[dim].is_broadcast]
    return unsqueeze(b, squeeze(b, x, dims, op), dims)


def expand(
    b: Builder, x: TensorView, shape: Sequence[SizeLike | None], op: str = "expand"
) -> TensorView:
    """Stretch `x`, with leading axes added, to `shape`. None keeps a size."""
    if len(shape) < x.ndim:
        b.fail(f"{op}: a tensor of rank {x.ndim} does not fit a shape of rank {len(shape)}.")
    x = b.with_rank(x, len(shape))
    extents = [
        old if new is None else b.extent(op, new) for old, new in zip(x.shape, shape, strict=True)
    ]
    for dim, (old, new) in enumerate(zip(map(known, x.shape), map(known, extents), strict=True)):
        if old not in (None, 1) and new not in (None, old):
            b.fail(f"{op}: axis {dim} has size {old}, and only a size of 1 can become {new}.")
    x = as_broadcast(b, x, [dim for dim, extent in enumerate(extents) if extent is ONE], op)
    if tuple(extents) == x.shape:
        return x
    root = [
        b.axis(extent, axis.kind if axis.kind is AxisKind.ITERATION else None)
        for axis, extent in zip(x.logical, extents, strict=True)
    ]
    return b.tensor(nodes.Expand(), x.dtype, [x], root)


def full(
    b: Builder, shape: Sequence[SizeLike], value: Scalar | Number, dtype: DataType
) -> TensorView:
    root = [b.axis(b.extent("full", size)) for size in shape]
    return b.tensor(nodes.Expand(), dtype, [b.cast(value, dtype)], root)


def full_like(b: Builder, x: TensorView, value: Scalar | Number, dtype: DataType) -> TensorView:
    """Unlike `full`, this keeps the kinds of `x`'s axes."""
    return b.tensor(nodes.Expand(), dtype, [b.cast(value, dtype)], b.like(x.logical))


def slice_axes(
    b: Builder, x: TensorView, ranges: Mapping[int, Range], in_range: bool = False
) -> TensorView:
    """Slice the axes that `ranges` names. A step known only at run time must be positive.

    With `in_range`, bounds are checked to satisfy 0 <= start <= stop <= size, and not clamped.
    """
    windows = {}
    for dim, bounds in zip(b.dims("slice", ranges, x.ndim), ranges.values(), strict=True):
        size = x.shape[dim]
        start, stop = (None if v is None else _bound(b, v) for v in bounds[:2])
        step = _bound(b, bounds.step)
        if step is ZERO:
            b.fail("slice: the step cannot be 0.")
        if (fixed := known(step)) is not None and fixed < 0:
            start, span = _backward(b, size, start, stop)
            stride = integer(-fixed)
        else:
            b.check(compute("gt", step, 0), "slice: the step must be positive, not {0}.", step)
            if in_range:
                start, span = _checked(b, dim, size, start or ZERO, stop or size)
            else:
                start, span = _forward(b, size, start or ZERO, stop or size)
            stride = step
        extent = span if stride is ONE else compute("ceildiv", span, stride)
        if not (extent is size and (size is ONE or (start is ZERO and step is ONE))):
            windows[dim] = (start, step, extent)
    return resized(b, nodes.View("slice"), [x], x, windows)


def _bound(b: Builder, value: SizeLike) -> Scalar:
    bound = b.size("slice", value) if isinstance(value, Scalar) else value
    fixed = known(bound)
    return sizes.as_scalar(bound if fixed is None else max(-_HUGE, min(fixed, _HUGE)))


def _minus(a: Scalar, b: Scalar) -> Scalar:
    return a if b is ZERO else compute("sub", a, b)


def _within(b: Builder, bound: Scalar, size: Scalar) -> bool:
    """Whether 0 <= bound <= size for certain, as with half of the size."""
    if bound is ZERO or bound is size:
        return True
    if isinstance(bound, ScalarOp) and b.is_non_negative(bound):
        if bound.op == "minimum":
            return size in bound.operands
        if bound.op in ("div", "floor_divide", "ceildiv"):
            return bound.operands[0] is size and (known(bound.operands[1]) or 0) > 0
    return False


def _wrapped(b: Builder, bound: Scalar, size: Scalar, low: SizeLike, high: Scalar) -> Scalar:
    """Count a negative bound from the end, and clamp it to [low, high]."""
    fixed = known(bound)
    if fixed == _HUGE:
        return high
    if b.is_non_negative(bound):
        return compute("minimum", bound, high)
    from_end = compute("maximum", compute("add", size, bound), low)
    if fixed is not None:
        return from_end
    return apply("where", apply("lt", bound, 0), from_end, apply("minimum", bound, high))


def _forward(b: Builder, size: Scalar, start: Scalar, stop: Scalar) -> tuple[Scalar, Scalar]:
    """The first index, and how far the slice reaches from it."""
    if not _within(b, stop, size):
        stop = _wrapped(b, stop, size, 0, size)
    inside = _within(b, start, size)
    # A start past the end gives an empty slice, so it needs no clamp.
    if not b.is_non_negative(start):
        start, inside = _wrapped(b, start, size, 0, size), True
    span = _minus(stop, start)
    return start, span if start is ZERO or (inside and stop is size) else compute(
        "maximum", span, 0
    )


def _backward(
    b: Builder, size: Scalar, start: Scalar | None, stop: Scalar | None
) -> tuple[Scalar, Scalar]:
    last = compute("sub", size, 1)
    first = last if start is None or known(start) == -1 else _wrapped(b, start, size, -1, last)
    if stop is None or known(stop) == -_HUGE:
        return first, size if first is last else compute("add", first, 1)
    return first, compute("maximum", _minus(first, _wrapped(b, stop, size, -1, last)), 0)


def _checked(
    b: Builder, dim: int, size: Scalar, start: Scalar, stop: Scalar
) -> tuple[Scalar, Scalar]:
    conditions = [
        compute("le", low, high)
        for low, high in ((ZERO, start), (start, stop), (stop, size))
        if low is not high and not (low is ZERO and b.is_non_negative(high))
    ]
    message = f"the range from {{0}} to {{1}} does not fit in axis {dim}, which has size {{2}}."
    b.check(sizes.all_of(*conditions), message, start, stop, size)
    return start, _minus(stop, start)


def element(b: Builder, x: TensorView, dim: int, index: Scalar) -> TensorView:
    """One position along `dim`, which the caller has checked, without that axis."""
    if x.shape[dim] is not ONE:
        x = resized(b, nodes.View("slice"), [x], x, {dim: (index, ONE, ONE)})
    return squeeze(b, x, [dim])


def pad(
    b: Builder,
    x: TensorView,
    widths: Mapping[int, tuple[SizeLike, SizeLike]],
    value: Scalar | Number = 0,
) -> TensorView:
    """Put `value` (before, after) the axes that `widths` names. Negative widths crop."""
    windows = {}
    for dim, pair in zip(b.dims("pad", widths, x.ndim), widths.values(), strict=True):
        before, after = (b.size("pad", width) for width in pair)
        extent = x.shape[dim]
        for width in (before, after):
            extent = extent if width is ZERO else compute("add", extent, width)
        if before is not ZERO or after is not ZERO:
            message = f"pad: the widths leave axis {dim} with size {{0}}."
            b.check(compute("ge", extent, 0), message, extent)
            windows[dim] = (compute("sub", 0, before), ONE, extent)
    return resized(b, nodes.Pad(), [x, b.cast(value, x.dtype)], x, windows)


def resized(
    b: Builder,
    op: nodes.Operation,
    operands: Sequence[nodes.Value],
    x: TensorView,
    windows: Mapping[int, tuple[Scalar, Scalar, Scalar]],
) -> TensorView:
    """`windows` has (start, step, extent) for each axis that changes."""
    if not windows:
        return x
    root = b.like(x.logical)
    logical, transforms = list(root), []
    for dim, (start, step, extent) in sorted(windows.items()):
        logical[dim] = b.axis(extent, root[dim].kind if extent is root[dim].extent else None)
        transforms.append(Resize(root[dim], logical[dim], start, step))
    return b.tensor(op, x.dtype, operands, root, transforms, logical)


def cat(b: Builder, pieces: Sequence[TensorView], dim: int) -> TensorView:
    if not pieces:
        b.fail("cat needs at least one tensor.")
    first = pieces[0]
    for piece in pieces:
        if piece.ndim != first.ndim:
            b.fail(f"cat: the tensors have ranks {first.ndim} and {piece.ndim}.")
        if piece.dtype is not first.dtype:
            b.fail(f"cat: the tensors have dtypes {first.dtype!r} and {piece.dtype!r}.")
    dim = b.dim("cat", dim, first.ndim)
    others = [other for other in range(first.ndim) if other != dim]
    single = [other for other in others if any(p.logical[other].is_broadcast for p in pieces)]
    pieces = [as_broadcast(b, piece, single, "cat") for piece in pieces]
    root = []
    for number, column in enumerate(zip(*(piece.logical for piece in pieces), strict=True)):
        if number == dim:
            root.append(b.axis(_total([axis.extent for axis in column])))
        elif all(axis.kind is AxisKind.SYMBOLIC for axis in column):
            root.append(b.axis(column[0].extent))
        else:
            root.append(b.meet("cat", number, column))
    return b.tensor(nodes.Cat(dim), first.dtype, pieces, root)


def _total(extents: Sequence[Scalar]) -> Scalar:
    total = extents[0]
    for extent in extents[1:]:
        total = compute("add", total, extent)
    return total


def write(b: Builder, x: TensorView, target: TensorView) -> TensorView:
    """Store `x` into an input, or a view of one. Returns `x` as cast and stretched to fit."""
    base = target
    while isinstance(base.op, nodes.View):
        base = base.producers[0]
    if not isinstance(base.op, nodes.Input):
        b.fail("only an input of the fusion can be written to.")
    position = base.op.position
    for dim, size in enumerate(base.shape):
        if size is not ONE:
            distinct = apply("ne", Stride(DataType.Int, position, dim), 0)
            b.check(
                sizes.any_of(distinct, compute("eq", size, 1), sizes.is_empty(base.shape)),
                f"argument {position} is written to, but has stride 0 on axis {dim}.",
            )
    stored = expand(b, b.cast(x, target.dtype), target.shape, "write")
    b.writes.append(nodes.Write(stored, target))
    return stored


def is_expanded(x: TensorView, dim: int, expanded_inputs: set[IterDomain]) -> bool:
    """Whether an axis only repeats one element, having been stretched from a broadcast axis."""
    pending, seen = [(x, x.logical[dim])], set()
    while pending:
        tensor, axis = pending.pop()
        if axis in seen or axis.is_broadcast or axis in expanded_inputs:
            continue
        seen.add(axis)
        if not isinstance(tensor.op, nodes.Expand | nodes.Pointwise | nodes.View | nodes.Reduce):
            return False
        if axis not in tensor.root:
            return False
        number = tensor.root.index(axis)
        pending += [(producer, producer.logical[number]) for producer in tensor.producers]
    return True
