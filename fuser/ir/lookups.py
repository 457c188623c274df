"""Ops that read or write at computed positions. An index outside [0, size) fails the call."""

from __future__ import annotations

from dataclasses import replace

from fuser.dtypes import DataType
from fuser.ir import flow, nodes, sizes, views
from fuser.ir.builder import Builder
from fuser.ir.nodes import TensorView, Value
from fuser.ir.scalars import Scalar, ScalarOp, apply, operands_of
from fuser.ir.sizes import SizeLike, compute
from fuser.ir.views import Range


def take_along_axis(
    b: Builder,
    x: TensorView,
    index: TensorView,
    dim: int,
    op: str = "take_along_axis",
    strict: bool = False,
) -> TensorView:
    """The ranks are equal, and off `dim` the axes match or stretch. `op` goes into errors.

    `strict` is for a user's indices, which must be in range even where nothing reads the result.
    """
    index = _as_index(b, op, x, index)
    dim = b.dim(op, dim, x.ndim)
    root = [
        b.meet(op, number, pair[1:] if number == dim else pair)
        for number, pair in enumerate(zip(x.logical, index.logical, strict=True))
    ]
    _check_not_empty(b, op, x, dim, [axis.extent for axis in root])
    note_lookup(b, op, index, x.shape[dim], dim)
    return b.tensor(nodes.Gather(dim, op, strict), x.dtype, [x, index], root)


def gather(b: Builder, x: TensorView, index: TensorView, dim: int) -> TensorView:
    """The result has the shape of `index`, which may be smaller than `x` off `dim`."""
    index = _as_index(b, "gather", x, index)
    dim = b.dim("gather", dim, x.ndim)
    others = [other for other in range(x.ndim) if other != dim]
    source = _cropped(b, "gather", x, index, others)
    return take_along_axis(b, source, index, dim, "gather", strict=True)


def take(
    b: Builder, x: TensorView, index: TensorView, dim: int, op: str = "take", strict: bool = False
) -> TensorView:
    """Axis `dim` gives way to all the axes of `index`, as in `numpy.take` or an embedding."""
    dim = b.dim(op, dim, x.ndim)
    if index.ndim == 0:
        return views.squeeze(b, take(b, x, b.with_rank(index, 1), dim, op, strict), [dim])
    flags = [True] * dim + [False] * index.ndim + [True] * (x.ndim - dim - 1)
    source = views.unsqueeze(b, x, range(dim + 1, dim + index.ndim))
    return take_along_axis(b, source, b.broadcast(index, flags), dim, op, strict)


def windows(b: Builder, x: TensorView, positions: TensorView, dim: int) -> TensorView:
    """`take`, where positions[i, j] is i + j and lies in range. Its loads stay contiguous."""
    taken = take(b, x, positions, dim, "a sliding window")
    assert isinstance(taken.op, nodes.Gather)
    return b.tensor(replace(taken.op, slides=True), x.dtype, taken.operands, b.like(taken.root))


def select(b: Builder, x: TensorView, index: SizeLike, dim: int) -> TensorView:
    """A view of one position along `dim`, without that axis. A negative index wraps."""
    dim = b.dim("select", dim, x.ndim)
    size, given = x.shape[dim], b.size("select", index)
    start = given
    if not b.is_non_negative(given):
        start = compute("add", size, given)
        if sizes.known(given) is None:
            start = compute("where", compute("lt", given, 0), start, given)
    inside = sizes.all_of(compute("ge", start, 0), compute("lt", start, size))
    message = f"select: index {{0}} is out of range for axis {dim}, which has size {{1}}."
    b.check(inside, message, given, size)
    return views.element(b, x, dim, start)


def checked_position(condition: Scalar) -> tuple[Scalar, Scalar, Scalar] | None:
    """For the check that `select` makes: the position, the axis's size and the index as given."""
    match condition:
        case ScalarOp(
            op="logical_and", operands=(low, ScalarOp(op="lt", operands=(position, size)))
        ):
            if low is not apply("ge", position, 0) or position.dtype is not DataType.Int:
                return None
            index = operands_of(position)[-1] if operands_of(position) else position
            from_end = (apply("add", size, index), apply("add", index, size))
            forms = (apply("where", apply("lt", index, 0), each, index) for each in from_end)
            return position, size, index if position in forms else position
    return None


def scatter(
    b: Builder,
    x: TensorView,
    index: TensorView,
    values: Value,
    dim: int,
    accumulate: bool = False,
    op: str = "scatter",
) -> TensorView:
    """`x` with `values` put at `index`. A tensor of values may be larger than `index`."""
    index = _as_index(b, op, x, index)
    dim = b.dim(op, dim, x.ndim)
    if isinstance(values, Scalar):
        values = views.full_like(b, index, values, x.dtype)
    if values.ndim != index.ndim:
        b.fail(f"{op}: the index has rank {index.ndim}, and the values have rank {values.ndim}.")
    if accumulate and x.dtype.is_float8:
        b.fail(f"{op} cannot add in {x.dtype!r}.")
    if values.dtype is not x.dtype:
        b.fail(f"{op}: the tensor is {x.dtype!r}, and the values are {values.dtype!r}.")
    _check_covers(b, op, x, index, [other for other in range(x.ndim) if other != dim])
    _check_not_empty(b, op, x, dim, list(index.shape))
    note_lookup(b, op, index, x.shape[dim], dim)
    values = _cropped(b, op, values, index, list(range(index.ndim)))
    operation = nodes.Scatter(dim, accumulate, op)
    result = b.tensor(operation, x.dtype, [x, index, values], b.like(x.logical))
    b.order.end_section()
    b.order.add(flow.Scattered(result))
    return result


def refuse(b: Builder, wrong: TensorView, fault: str) -> TensorView:
    """Fail the call with `fault` if any element of `wrong` is True."""
    # It is a gather from one element, at index 1 if anything is wrong.
    index = b.with_rank(b.cast(b.reduce("max", wrong, range(wrong.ndim)), DataType.Int), 1)
    operation = nodes.Gather(0, "require", fault=fault)
    source = views.full(b, [1], False, DataType.Bool)
    return b.tensor(operation, source.dtype, [source, index], b.like(index.logical))


def range_fault(op: nodes.Gather | nodes.Scatter) -> str:
    """What a call says when an index of this op is out of range."""
    fault = op.fault if isinstance(op, nodes.Gather) else ""
    return fault or f"{op.name} got an index out of range for axis {op.dim}"


def note_lookup(
    b: Builder, op: str, index: TensorView, size: Scalar, dim: int, wraps: bool = False
) -> None:
    """For the message about a bad index. A front end that changes indices notes them first."""
    b.lookups.append(nodes.Lookup(index, size, dim, wraps, op, b.where()))


def _as_index(b: Builder, op: str, x: TensorView, index: TensorView) -> TensorView:
    if not index.dtype.is_integer:
        b.fail(f"{op}: the index must have an integer dtype, not {index.dtype!r}.")
    if index.ndim != x.ndim:
        b.fail(f"{op}: the tensor has rank {x.ndim}, and the index has rank {index.ndim}.")
    return b.cast(index, DataType.Int)


def _check_not_empty(b: Builder, op: str, x: TensorView, dim: int, shape: list[Scalar]) -> None:
    valid = sizes.any_of(compute("ne", x.shape[dim], 0), sizes.is_empty(shape))
    b.check(valid, f"{op}: axis {dim} is empty, so every index is out of range.")


def _check_covers(b: Builder, op: str, x: TensorView, index: TensorView, dims: list[int]) -> None:
    for dim in dims:
        if (wanted := index.shape[dim]) is not (size := x.shape[dim]):
            message = f"{op}: the index has size {{0}} on axis {dim}, and the tensor only {{1}}."
            b.check(compute("le", wanted, size), message, wanted, size)


def _cropped(b: Builder, op: str, x: TensorView, index: TensorView, dims: list[int]) -> TensorView:
    _check_covers(b, op, x, index, dims)
    return views.slice_axes(b, x, {dim: Range(0, index.shape[dim]) for dim in dims}, in_range=True)
