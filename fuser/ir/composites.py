"""Ops that are compositions of others, and so fuse with their neighbours.

Those that compute take floating operands, work on Half and BFloat16 in Float, and cast back.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from fuser.dtypes import DataType
from fuser.ir import library, sizes, views
from fuser.ir.builder import Builder
from fuser.ir.nodes import TensorView
from fuser.ir.reshape import reshape
from fuser.ir.scalars import TRUE, Number, Scalar
from fuser.ir.sizes import SizeLike
from fuser.ir.views import Range


def widened(b: Builder, x: TensorView) -> TensorView:
    return b.cast(x, x.dtype.widened)


def count(b: Builder, op: str, x: TensorView, dims: Sequence[int]) -> Scalar:
    """How many elements a reduction over `dims` takes in."""
    return sizes.product(x.shape[dim] for dim in b.dims(op, dims, x.ndim))


def _divided(b: Builder, x: TensorView, divisor: Scalar) -> TensorView:
    return b.pointwise("truediv", x, b.cast(divisor, x.dtype))


def mean(b: Builder, x: TensorView, dims: Sequence[int], keepdim: bool = False) -> TensorView:
    divisor = count(b, "mean", x, dims)
    return b.cast(_divided(b, b.reduce("sum", widened(b, x), dims, keepdim), divisor), x.dtype)


def deviations(
    b: Builder,
    x: TensorView,
    dims: Sequence[int],
    keepdim: bool = False,
    estimate: TensorView | None = None,
) -> tuple[TensorView, TensorView]:
    """The sum of squared deviations and the mean, both widened.

    One pass gives an `estimate` of the mean. The next sums the squares around it, so nothing
    cancels, and measures how far off it was, so that equal values deviate by exactly 0.
    """
    x, apply = widened(b, x), b.pointwise
    estimate = estimate or mean(b, x, dims)
    # The results do not depend on the estimate.
    fixed = apply("stop_gradient", estimate)
    delta = apply("sub", x, views.unsqueeze(b, fixed, dims))
    squares, error = b.reduce("sum", _squared(b, delta), dims), mean(b, delta, dims)
    n = b.cast(count(b, "var", x, dims), squares.dtype)
    # An error that is infinite or NaN corrects nothing, and neither does that of no values.
    excess = apply("mul", _squared(b, error), n)
    excess = apply("where", apply("isfinite", excess), excess, 0)
    squares = apply("clamp_min", apply("sub", squares, excess), 0)
    centre = apply("where", apply("isfinite", error), apply("add", fixed, error), estimate)
    axes = dims if keepdim else []
    return views.unsqueeze(b, squares, axes), views.unsqueeze(b, centre, axes)


def _squared(b: Builder, x: TensorView) -> TensorView:
    if not x.dtype.is_complex:
        return b.pointwise("mul", x, x)
    real, imag = (_squared(b, b.pointwise(part, x)) for part in ("real", "imag"))
    return b.pointwise("add", real, imag)


def var_mean(
    b: Builder, x: TensorView, dims: Sequence[int], correction: float = 1, keepdim: bool = False
) -> tuple[TensorView, TensorView]:
    """The divisor is `max(n - correction, 0)`. The variance of complex data is real."""
    divisor = count(b, "var", x, dims)
    if correction:
        dtype = DataType.Int if isinstance(correction, int) else DataType.Double
        fewer = b.pointwise("sub", b.cast(divisor, dtype), correction)
        clamped = b.pointwise("maximum", fewer, 0)
        assert isinstance(clamped, Scalar)
        divisor = clamped
    total, centre = deviations(b, x, dims, keepdim)
    return b.cast(_divided(b, total, divisor), x.dtype.real), b.cast(centre, x.dtype)


def positions(b: Builder, x: TensorView, dim: int) -> TensorView:
    """Each element's index along `dim`, with broadcast axes elsewhere."""
    dim = b.dim("iota", dim, x.ndim)
    return b.broadcast(b.iota(x.shape[dim]), [other != dim for other in range(x.ndim)])


def _diagonals(b: Builder, op: str, x: TensorView) -> TensorView:
    """Column minus row."""
    if x.ndim < 2:
        b.fail(f"{op} needs a tensor of rank 2 or more, not {x.ndim}.")
    return b.pointwise("sub", positions(b, x, -1), positions(b, x, -2))


def triu(b: Builder, x: TensorView, diagonal: SizeLike = 0) -> TensorView:
    keep = b.pointwise("ge", _diagonals(b, "triu", x), b.cast(diagonal, DataType.Int))
    return b.pointwise("where", keep, x, 0)


def tril(b: Builder, x: TensorView, diagonal: SizeLike = 0) -> TensorView:
    keep = b.pointwise("le", _diagonals(b, "tril", x), b.cast(diagonal, DataType.Int))
    return b.pointwise("where", keep, x, 0)


def flip(b: Builder, x: TensorView, dims: Sequence[int]) -> TensorView:
    return views.slice_axes(b, x, {dim: Range(step=-1) for dim in b.dims("flip", dims, x.ndim)})


def random(
    b: Builder,
    distribution: str,
    shape: Sequence[SizeLike],
    dtype: DataType,
    state: tuple[Scalar, Scalar] | None = None,
) -> TensorView:
    """`distribution` is uniform, in [0, 1), or normal. `state` is an `Int` seed and offset."""
    if not dtype.is_float:
        b.fail(f"{distribution}: the dtype must be a floating one, not {dtype!r}.")
    extents = [b.extent(distribution, size) for size in shape]
    index = reshape(b, b.iota(sizes.product(extents)), extents)
    seed, offset = state or b.random_state()
    drawn = b.pointwise(f"random_{distribution}", seed, offset, index, dtype=dtype.widened)
    assert isinstance(drawn, TensorView)
    result = b.cast(drawn, dtype)
    if result is drawn or distribution == "normal":
        return result
    # Rounding to 16 bits can reach the excluded bound.
    return b.pointwise("where", b.pointwise("eq", result, 1), 0, result)


def attention(
    b: Builder,
    query: TensorView,
    key: TensorView,
    value: TensorView,
    bias: TensorView | None = None,
    mask: TensorView | None = None,
    is_causal: Scalar | None = None,
    scale: Scalar | Number | None = None,
    dropout: tuple[Scalar, tuple[Scalar, Scalar]] | None = None,
) -> tuple[TensorView, TensorView]:
    """The output, and the log of each row's sum of exponentials. A row with no key gives zeros.

    `mask` is True where a query attends. `dropout` is a probability and a random state.
    """
    swapped = [*range(key.ndim - 2), key.ndim - 1, key.ndim - 2]
    scores = library.matmul(b, widened(b, query), views.permute(b, widened(b, key), swapped))
    dtype = scores.dtype
    if scale is None:
        factor = b.pointwise("rsqrt", b.cast(query.shape[-1], dtype))
        scores = b.pointwise("mul", scores, factor)
    else:
        scores = b.pointwise("mul", scores, b.cast(scale, dtype))
    if bias is not None:
        scores = b.pointwise("add", scores, b.cast(bias, dtype))
    if mask is not None:
        scores = b.pointwise("where", mask, scores, -math.inf)
    if is_causal is not None:
        future = b.pointwise("gt", _diagonals(b, "attention", scores), 0)
        if is_causal is not TRUE:
            future = b.pointwise("logical_and", future, is_causal)
        scores = b.pointwise("where", future, -math.inf, scores)
    top = b.reduce("max", scores, [-1], keepdim=True)
    top = b.pointwise("where", b.pointwise("eq", top, -math.inf), 0, top)
    e = b.pointwise("exp", b.pointwise("sub", scores, top))
    total = b.reduce("sum", e, [-1], keepdim=True)
    weights = b.pointwise("truediv", e, b.pointwise("where", b.pointwise("eq", total, 0), 1, total))
    if dropout is not None:
        probability = b.cast(dropout[0], dtype)
        kept = b.pointwise(
            "ge", random(b, "uniform", weights.shape, dtype, dropout[1]), probability
        )
        scaled = b.pointwise("truediv", weights, b.pointwise("sub", 1, probability))
        weights = b.pointwise("where", kept, scaled, 0)
    output = b.cast(library.matmul(b, weights, widened(b, value)), value.dtype)
    return output, views.squeeze(b, b.pointwise("add", b.pointwise("log", total), top), [-1])
