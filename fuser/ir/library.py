"""Ops that run as library calls between kernels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from fuser.dtypes import DataType
from fuser.ir import lookups, nodes, sizes, views
from fuser.ir.builder import Builder
from fuser.ir.domains import AxisKind, IterDomain
from fuser.ir.nodes import Attribute, TensorView, Value
from fuser.ir.scalars import ONE, Scalar
from fuser.ir.sizes import SizeLike, compute

_PULLBACK = "fuser.pullback"


def call(
    b: Builder,
    name: str,
    operands: Sequence[Value],
    results: Sequence[tuple[DataType, Sequence[SizeLike]]],
    attributes: Mapping[str, Attribute] | None = None,
    names: Sequence[str] = (),
    aliases: Mapping[int, int] | None = None,
) -> list[TensorView]:
    """Call the kernel registered as `name`. `results` has each result's dtype and shape."""
    specs = tuple((dtype, tuple(b.extent(name, n) for n in shape)) for dtype, shape in results)
    tensors = [operand for operand in operands if isinstance(operand, TensorView)]
    ordinary = {a.extent for t in tensors for a in t.logical if a.kind is AxisKind.ITERATION}
    named, in_place = tuple((attributes or {}).items()), tuple((aliases or {}).items())
    return [
        b.tensor(
            nodes.Call(name, named, specs, index, tuple(names), in_place),
            dtype,
            operands,
            [b.axis(n, AxisKind.ITERATION if n in ordinary else None) for n in shape],
        )
        for index, (dtype, shape) in enumerate(specs)
    ]


def matmul(b: Builder, x: TensorView, y: TensorView) -> TensorView:
    """By the shape rules of `numpy.matmul`. The call itself stretches batch axes of size 1."""
    _check_operands(b, "matmul", x, y)
    _check_inner(b, "matmul", x.shape[-1], y.shape[-2 if y.ndim > 1 else 0])
    ours, theirs = x.logical[:-2], y.logical[:-2]
    rank = max(len(ours), len(theirs))
    shape = [
        _batch_size(b, rank - back, [axes[-back] for axes in (ours, theirs) if back <= len(axes)])
        for back in range(rank, 0, -1)
    ]
    shape += [*x.shape[-2:-1], *(y.shape[-1:] if y.ndim > 1 else ())]
    return call(b, "matmul", [x, y], [(x.dtype, shape)])[0]


def _batch_size(b: Builder, dim: int, axes: list[IterDomain]) -> Scalar:
    size = b.meet("matmul", dim, axes).extent
    for axis in axes:
        fits = sizes.equal(axis.extent, size)
        if axis.kind is not AxisKind.ITERATION:
            fits = sizes.any_of(fits, compute("eq", axis.extent, 1))
        b.check(fits, f"matmul: batch axis {dim} has sizes {{0}} and {{1}}.", size, axis.extent)
    return size


def linear(
    b: Builder, x: TensorView, weight: TensorView, bias: TensorView | None = None
) -> TensorView:
    """`x @ weight.T + bias`. The call gets a weight of rank 2, and a bias of rank 1 or none."""
    _check_operands(b, "linear", x, weight)
    if weight.ndim > 2:
        b.fail(f"linear: the weight must have rank 1 or 2, not {weight.ndim}.")
    _check_inner(b, "linear", x.shape[-1], weight.shape[-1])
    if bias is not None:
        if bias.dtype is not x.dtype:
            b.fail(f"linear: the input is {x.dtype!r}, and the bias is {bias.dtype!r}.")
        if bias.ndim >= weight.ndim:
            b.fail(f"linear: a weight of rank {weight.ndim} has no bias of rank {bias.ndim}.")
    if weight.ndim == 1:
        return views.squeeze(b, linear(b, x, b.with_rank(weight, 2), bias), [-1])
    operands, features = [x, weight], weight.shape[0]
    if bias is not None:
        if bias.ndim == 0:
            bias = views.expand(b, bias, [features])
        message = "linear: the bias has size {0}, but the weight has {1} rows."
        b.check(sizes.equal(bias.shape[0], features), message, bias.shape[0], features)
        operands.append(bias)
    return call(b, "linear", operands, [(x.dtype, [*x.shape[:-1], features])])[0]


def is_product(tensor: TensorView) -> bool:
    """Not one whose batch axes the call may have to stretch."""
    if not isinstance(tensor.op, nodes.Call) or tensor.op.name not in ("matmul", "linear"):
        return False
    x, y, *_ = tensor.producers
    batches = zip(x.shape[-3::-1], y.shape[-3::-1], strict=False)
    return all(ours is theirs or ONE in (ours, theirs) for ours, theirs in batches)


def product_space(product: TensorView) -> tuple[Scalar, ...]:
    """The sizes of the result, and that of the axis that is summed over."""
    return (*product.shape, product.producers[0].shape[-1])


def product_as_code(b: Builder, product: TensorView) -> TensorView:
    """The same values, by multiplying and summing."""
    assert isinstance(product.op, nodes.Call)
    x, y, *bias = (b.cast(each, product.dtype.compute) for each in product.producers)
    if product.op.name == "linear":
        x, summed = views.unsqueeze(b, x, [-2]), -1
    elif y.ndim == 1:
        summed = -1
    else:
        x, y, summed = views.unsqueeze(b, x, [-1]), views.unsqueeze(b, y, [-3] * (x.ndim > 1)), -2
    total = b.reduce("sum", b.pointwise("mul", x, y), [summed])
    if product.producers[0].shape[-1] is ONE and total.dtype.is_float:
        total = b.pointwise("add", total, 0.0)  # as in a library, a lone term of -0 gives 0
    return b.cast(b.pointwise("add", total, *bias) if bias else total, product.dtype)


def _check_operands(b: Builder, op: str, x: TensorView, y: TensorView) -> None:
    if x.dtype is not y.dtype:
        b.fail(f"{op}: the operands are {x.dtype!r} and {y.dtype!r}. Cast one of them.")
    if x.dtype.is_float8:
        b.fail(f"{op} is not defined for {x.dtype!r}.")
    if x.ndim == 0 or y.ndim == 0:
        b.fail(f"{op}: each operand needs at least one axis.")


def _check_inner(b: Builder, op: str, ours: Scalar, theirs: Scalar) -> None:
    message = f"{op}: the axes to sum over have sizes {{0}} and {{1}}."
    b.check(sizes.equal(ours, theirs), message, ours, theirs)


def solve(b: Builder, a: TensorView, y: TensorView) -> TensorView:
    """`numpy.linalg.solve` of matrices whose batch axes are alike."""
    _check_square(b, "solve", a)
    _check_inner(b, "solve", a.shape[-1], y.shape[-2])
    return call(b, "numpy.solve", [a, y], [(y.dtype, y.shape)])[0]


def of_matrix(b: Builder, name: str, a: TensorView) -> TensorView:
    """`numpy.linalg.inv` or `cholesky`."""
    _check_square(b, name, a)
    return call(b, f"numpy.{name}", [a], [(a.dtype, a.shape)])[0]


def slogdet(b: Builder, a: TensorView) -> list[TensorView]:
    _check_square(b, "slogdet", a)
    return call(b, "numpy.slogdet", [a], [(a.dtype, a.shape[:-2])] * 2)


def _check_square(b: Builder, op: str, a: TensorView) -> None:
    if a.ndim < 2:
        b.fail(f"{op} needs a matrix, not a tensor of rank {a.ndim}.")
    rows, columns = a.shape[-2:]
    b.check(
        sizes.equal(rows, columns),
        f"{op}: a matrix of {{0}} by {{1}} is not square.",
        rows,
        columns,
    )


def pullback(
    b: Builder,
    outputs: Sequence[TensorView],
    given: Sequence[TensorView],
    wrt: Sequence[TensorView],
) -> list[TensorView]:
    """The gradients of `wrt`, given those of `outputs`. `autodiff` must expand the fusion."""
    specs = tuple((x.dtype, x.shape) for x in wrt)
    return [
        b.tensor(
            nodes.Call(_PULLBACK, (), specs, n),
            x.dtype,
            [*outputs, *given, *wrt],
            b.like(x.logical),
        )
        for n, x in enumerate(wrt)
    ]


def is_pullback(tensor: TensorView) -> bool:
    return isinstance(tensor.op, nodes.Call) and tensor.op.name == _PULLBACK


def pullback_parts(tensor: TensorView) -> tuple[list[TensorView], ...]:
    """The three lists that `pullback` took."""
    assert isinstance(tensor.op, nodes.Call)
    operands = tensor.producers
    count = (len(operands) - len(tensor.op.results)) // 2
    return operands[:count], operands[count : 2 * count], operands[2 * count :]


def argsort(
    b: Builder, x: TensorView, dim: int, descending: bool = False, count: Scalar | None = None
) -> TensorView:
    """Stable. NaN sorts as the largest value. With `count`, it gives only the first positions."""
    if x.dtype.is_complex or x.dtype.is_float8:
        b.fail(f"argsort is not defined for {x.dtype!r}.")
    dim = b.dim("argsort", dim, max(x.ndim, 1))
    if x.ndim == 0:
        return views.full(b, [], 0, DataType.Int)
    attributes: dict[str, Attribute] = {"dim": dim, "descending": descending}
    shape = [*x.shape[:dim], count or x.shape[dim], *x.shape[dim + 1 :]]
    return call(b, "argsort", [x, count] if count else [x], [(DataType.Int, shape)], attributes)[0]


def topk(
    b: Builder, x: TensorView, k: SizeLike, dim: int, largest: bool = True
) -> tuple[TensorView, TensorView]:
    """The `k` largest or smallest values along `dim`, in order, and their positions."""
    dim = b.dim("topk", dim, max(x.ndim, 1))
    source = b.with_rank(x, max(x.ndim, 1))
    count, size = b.size("topk", k), source.shape[dim]
    fits = sizes.all_of(compute("ge", count, 0), compute("le", count, size))
    b.check(fits, "topk: k is {0}, but must be from 0 to the axis's size, {1}.", count, size)
    positions = argsort(b, source, dim, largest, count)
    values = lookups.take_along_axis(b, source, positions, dim, "topk")
    if x.ndim == 0:
        return views.squeeze(b, values, [0], "topk"), views.squeeze(b, positions, [0], "topk")
    return values, positions
