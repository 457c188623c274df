"""Softmax, norms and the loss of a classifier, with their backwards."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from fuser.dtypes import DataType
from fuser.frontends.torch_backend.rules.formulas import Formula
from fuser.frontends.torch_backend.rules.registry import Kind, Site, UnsupportedError, rule
from fuser.ir import composites, lookups, views
from fuser.ir.nodes import TensorView
from fuser.ir.reshape import reshape
from fuser.ir.sizes import compute

# The values of `at::Reduction`.
_NONE, _MEAN = 0, 1


def _shifted(x: Formula, dims: Sequence[int]) -> Formula:
    return x - x.reduce("max", dims)


@rule("_softmax")
def softmax(site: Site, x: TensorView, dim: int, _: bool) -> Formula:
    dims = site.dims(x, dim)
    e = _shifted(site.own(x), dims).apply("exp")
    return e / e.sum(dims)


@rule("_safe_softmax")
def safe_softmax(site: Site, x: TensorView, dim: int) -> Formula:
    """Attention's softmax: a row that is all masked out gives zeros."""
    x = site.b.cast(x, site.dtype)
    masked = site.own(x).reduce("max", site.dims(x, dim)).apply("eq", -math.inf)
    return masked.choose(0, softmax(site, x, dim, False))


@rule("_log_softmax")
def log_softmax(site: Site, x: TensorView, dim: int, _: bool) -> Formula:
    dims = site.dims(x, dim)
    shifted = _shifted(site.own(x), dims)
    return shifted - shifted.apply("exp").sum(dims).apply("log")


@rule("_softmax_backward_data")
def softmax_backward(site: Site, grad: TensorView, output: TensorView, dim: int) -> Formula:
    g, y = site.own(grad), site.own(output)
    return y * (g - (g * y).sum(site.dims(output, dim)))


@rule("_log_softmax_backward_data")
def log_softmax_backward(site: Site, grad: TensorView, output: TensorView, dim: int) -> Formula:
    g = site.own(grad)
    return g - site.own(output).apply("exp") * g.sum(site.dims(output, dim))


def _normalize(
    site: Site, x: TensorView, dims: Sequence[int], weight: Any, bias: Any, epsilon: Any
) -> list[Formula]:
    """Gives the result, the mean, one over the deviation, and the sum of squared deviations."""
    b, values = site.b, site.own(x)
    count = values.like(composites.count(b, "norm", x, dims))
    # Divided first, so that the sum cannot overflow.
    estimate = (values * (1 / count)).sum(dims, False).value
    squares, mean = (
        Formula(b, v) for v in composites.deviations(b, values.value, dims, True, estimate)
    )
    scale = (squares / count + values.like(epsilon)).apply("rsqrt")
    y = (values - mean) * scale
    y = y if weight is None else y * values.like(weight)
    return [y if bias is None else y + values.like(bias), mean, scale, squares]


def _normalize_backward(
    site: Site, grad: TensorView, x: TensorView, dims: Sequence[int], *statistics: Any
) -> list[Formula]:
    """The gradient of `x`, and the terms of those of the weight and the bias."""
    g = site.own(grad)
    mean, scale, weight = (each and g.like(each) for each in statistics)
    normalized = (g.like(x) - mean) * scale
    weighted = g if weight is None else g * weight
    residual = weighted - weighted.mean(dims) - normalized * (weighted * normalized).mean(dims)
    return [residual * scale, g * normalized, g]


@rule("native_layer_norm")
def layer_norm(site: Site, x: TensorView, shape: Sequence[Any], *rest: Any) -> list[Formula]:
    return _normalize(site, x, range(x.ndim - len(shape), x.ndim), *rest)[:3]


@rule("_native_batch_norm_legit.no_stats _native_batch_norm_legit_functional")
def batch_norm(site: Site, x: TensorView, weight: Any, bias: Any, *rest: Any) -> list[Any]:
    b, (*running, training, momentum, epsilon) = site.b, rest
    if not training:
        raise UnsupportedError("it was not decomposed")
    dims = [0, *range(2, x.ndim)]
    weight, bias = (v and views.unsqueeze(b, v, dims) for v in (weight, bias))
    y, *statistics = _normalize(site, x, dims, weight, bias, epsilon)
    mean, scale, squares = (Formula(b, views.squeeze(b, each.value, dims)) for each in statistics)
    share = y.like(momentum)
    latest = mean, squares / (y.like(composites.count(b, "batch_norm", x, dims)) - 1)
    pairs = zip(latest, running, strict=False)
    return [y, mean, scale, *(share * new + (1 - share) * y.like(old) for new, old in pairs)]


def _grouped(x: TensorView, groups: Any) -> tuple[list[Any], list[Any]]:
    """The shapes of `x` and of a weight, with the channels in groups."""
    channels = [groups, compute("floor_divide", x.shape[1], groups)]
    return [x.shape[0], *channels, *x.shape[2:]], channels + [1] * (x.ndim - 2)


@rule("native_group_norm")
def group_norm(site: Site, x: TensorView, weight: Any, bias: Any, *rest: Any) -> list[TensorView]:
    b, (*_, groups, epsilon) = site.b, rest
    (shape, channels), dims = _grouped(x, groups), range(2, x.ndim + 1)
    weight, bias = (v and reshape(b, v, channels) for v in (weight, bias))
    y, *statistics, _ = _normalize(site, reshape(b, x, shape), dims, weight, bias, epsilon)
    return [reshape(b, y.value, x.shape), *(views.squeeze(b, s.value, dims) for s in statistics)]


@rule("native_group_norm_backward")
def group_norm_backward(site: Site, grad: TensorView, x: TensorView, *rest: Any) -> list[Any]:
    b, (mean, scale, weight, *_, groups, _) = site.b, rest
    (shape, channels), dims = _grouped(x, groups), range(2, x.ndim + 1)
    mean, scale = (views.unsqueeze(b, each, dims) for each in (mean, scale))
    grouped = reshape(b, grad, shape), reshape(b, x, shape)
    weight = weight and reshape(b, weight, channels)
    first, *terms = _normalize_backward(site, *grouped, dims, mean, scale, weight)
    sums = (each.sum([0, *dims[1:]], False).value for each in terms)
    return [reshape(b, first.value, x.shape), *(reshape(b, each, x.shape[1:2]) for each in sums)]


@rule("native_layer_norm_backward")
def layer_norm_backward(
    site: Site,
    grad: TensorView,
    x: TensorView,
    shape: Sequence[Any],
    mean: TensorView,
    scale: TensorView,
    weight: TensorView | None,
    *_: Any,
) -> list[Formula]:
    rows, dims = range(x.ndim - len(shape)), range(x.ndim - len(shape), x.ndim)
    first, *terms = _normalize_backward(site, grad, x, dims, mean, scale, weight)
    return [first, *(each.sum(rows, False) for each in terms)]


def _classes(
    site: Site, target: TensorView, weight: Any, ignored: Any
) -> tuple[Formula, Formula, Formula]:
    """Which samples count, their classes, and their weights. Ignored ones get class 0."""
    classes = site.term(target, DataType.Int)
    counts = classes.apply("ne", classes.like(ignored))
    classes = counts.choose(classes, 0)
    if weight is None:
        return counts, classes, site.term(counts.value, site.dtype.widened)
    weights = site.own(lookups.take(site.b, weight, classes.value, 0, "nll_loss", strict=True))
    return counts, classes, counts.choose(weights, 0)


def _class_axis(x: TensorView) -> int:
    return min(x.ndim - 1, 1)


def _per_sample(site: Site, x: TensorView, target: TensorView) -> TensorView:
    """A single sample's target may be a vector of one."""
    return views.squeeze(site.b, target, range(target.ndim)) if x.ndim == 1 else target


@rule("nll_loss_forward nll_loss2d_forward", Kind.LOOKUP)
def nll_loss(
    site: Site, x: TensorView, target: TensorView, weight: Any, reduction: int, ignored: Any
) -> list[Formula]:
    b, axis = site.b, _class_axis(x)
    counts, classes, weights = _classes(site, _per_sample(site, x, target), weight, ignored)
    column = views.unsqueeze(b, classes.value, [axis])
    taken = lookups.take_along_axis(b, x, column, axis, "nll_loss", strict=True)
    picked = views.squeeze(b, taken, [axis])
    losses = counts.choose(-site.own(picked) * weights, 0)
    if reduction == _NONE and x.ndim > 1:
        return [losses, Formula(b, views.full(b, [], 0, site.dtype))]
    samples = range(x.ndim - 1)
    total, total_weight = losses.sum(samples, False), weights.sum(samples, False)
    return [total / total_weight if reduction == _MEAN else total, total_weight]


@rule("nll_loss_backward nll_loss2d_backward", Kind.LOOKUP)
def nll_loss_backward(
    site: Site,
    grad: TensorView,
    x: TensorView,
    target: TensorView,
    weight: Any,
    reduction: int,
    ignored: Any,
    total_weight: TensorView,
) -> Formula:
    b, axis = site.b, _class_axis(x)
    counts, classes, weights = _classes(site, _per_sample(site, x, target), weight, ignored)
    g = site.own(grad) / site.own(total_weight) if reduction == _MEAN else site.own(grad)
    each = views.unsqueeze(b, counts.choose(-g * weights, 0).value, [axis])
    column = views.unsqueeze(b, classes.value, [axis])
    is_target = Formula(b, b.pointwise("eq", composites.positions(b, x, axis), column))
    return is_target.choose(Formula(b, each), 0)
