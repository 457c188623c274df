"""Statistics that are compositions of reductions and sorts."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fuser.frontends.jit import numbers
from fuser.frontends.jit.arrays import Array, as_array
from fuser.frontends.jit.registry import implements
from fuser.frontends.jit.rules.reductions import as_rows, axes_of, inexact, store
from fuser.frontends.jit.trace import current, prefer_numpy, refuse
from fuser.ir import sizes


@implements(np.ptp)
def _ptp(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


@implements(np.count_nonzero)
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return np.sum(as_array(a).astype(bool), axis, keepdims=keepdims)


@implements(np.average)
def _average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: Any = False) -> Any:
    x = as_array(a)
    if weights is None:
        return np.mean(x, axis, keepdims=keepdims)
    w = as_array(weights)
    along = x.extents if w.ndim == x.ndim else [x.extents[operator.index(axis)]]
    for ours, theirs in zip(w.extents, along, strict=True):
        current().b.check(sizes.equal(ours, theirs), "the weights do not fit the array.")
    if w.ndim != x.ndim:
        w = w[(..., *[None] * (x.ndim - 1 - axes_of(x, operator.index(axis))[0]))]
    dtype = np.result_type(inexact(x).dtype, w.dtype)
    scale = np.sum(np.broadcast_to(w, x.shape), axis, dtype, keepdims=keepdims)
    current().b.require((scale != 0).read(), "the weights add up to zero.")
    return np.sum(x.astype(dtype) * w, axis, keepdims=keepdims) / scale


def _skipping_nan(function: Callable[..., Any]) -> Callable[..., Any]:
    def skipping(a: Any, *args: Any, where: Any = True, **options: Any) -> Any:
        x = as_array(a)
        present = ~np.isnan(x)
        return function(x, *args, where=present if where is True else present & where, **options)

    return skipping


def _replacing_nan(function: Callable[..., Any], value: int) -> Callable[..., Any]:
    def replacing(a: Any, *args: Any, **options: Any) -> Any:
        x = as_array(a)
        return function(np.where(np.isnan(x), x.dtype.type(value), x), *args, **options)

    return replacing


def _extreme_of_numbers(function: Callable[..., Any], worst: float) -> Callable[..., Any]:
    def extreme(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
        x = as_array(a)
        if x.dtype.kind != "f":
            return function(x, axis, keepdims=keepdims)
        best = function(np.where(np.isnan(x), worst, x), axis, keepdims=keepdims)
        return np.where(np.all(np.isnan(x), axis, keepdims=keepdims), math.nan, best)[()]

    return extreme


@implements(np.nanvar)
def _nanvar(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: Any = False,
    *,
    where: Any = True,
    correction: Any = None,
) -> Any:
    """Unlike `var`, it is NaN and not infinite where too few numbers are left."""
    x, fewer = as_array(a), ddof if correction is None else correction
    present = ~np.isnan(x) & where
    value = np.var(x, axis, dtype, ddof=fewer, keepdims=keepdims, where=present)
    if x.dtype.kind in "fc":
        value = np.where(np.sum(present, axis, keepdims=keepdims) > fewer, value, math.nan)[()]
    return store(value, out)


@implements(np.nanstd)
def _nanstd(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, *args: Any, **options: Any
) -> Any:
    return store(np.sqrt(_nanvar(a, axis, dtype, None, *args, **options)), out)


for _name in ("sum", "prod", "mean"):
    implements(getattr(np, f"nan{_name}"))(_skipping_nan(getattr(np, _name)))
implements(np.nancumsum)(_replacing_nan(np.cumsum, 0))
implements(np.nancumprod)(_replacing_nan(np.cumprod, 1))
implements(np.nanmax)(_extreme_of_numbers(np.max, -math.inf))
implements(np.nanmin)(_extreme_of_numbers(np.min, math.inf))


def _sorted_first(a: Any, axis: Any) -> tuple[Any, list[int]]:
    """The axes to reduce, as one sorted axis in front of the others."""
    x = as_array(a)
    if x.dtype.kind not in "iuf":
        refuse(f"a median or quantile has no rule for {x.dtype}")
    prefer_numpy("a median or a quantile")
    dims = axes_of(x, axis)
    return np.moveaxis(np.sort(as_rows(x, dims)), -1, 0), dims


def _unless_nan(value: Any, ordered: Any, dims: list[int], keepdims: Any) -> Any:
    """NaN sorts last."""
    if ordered.dtype.kind == "f":
        value = np.where(np.isnan(ordered[-1]), math.nan, value)
    leading = value.ndim - ordered.ndim + 1
    return np.expand_dims(value, [leading + dim for dim in dims] if keepdims else [])[()]


@implements(np.median)
def _median(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    ordered, dims = _sorted_first(a, axis)
    size = ordered.shape[0]
    return _unless_nan(
        np.mean(ordered[(size - 1) // 2 : size // 2 + 1], 0), ordered, dims, keepdims
    )


@implements(np.quantile)
def _quantile(a: Any, q: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    ordered, dims = _sorted_first(a, axis)
    if not numbers.is_number(q):
        q = np.asarray(numbers.fixed(q))
    inside = (q >= 0) & (q <= 1)
    if not (inside if numbers.is_number(inside) else inside.all()):
        raise ValueError("Quantiles must be in the range [0, 1]")
    # NumPy's own choice, which has changed between its versions.
    dtype = np.quantile(np.zeros(1, ordered.dtype), numbers.example(q)).dtype
    last = ordered.shape[0] - 1
    place = as_array(q).astype(np.float64) * last
    below = np.floor(place).astype(np.int64)
    if as_array(q).dtype.kind in "biu":
        return _unless_nan(ordered[below].astype(dtype), ordered, dims, keepdims)
    low, high = (ordered[at].astype(dtype) for at in (below, np.minimum(below + 1, last)))
    share = as_array(place - below).astype(dtype)[(..., *[None] * (ordered.ndim - 1))]
    value = np.where(share < 0.5, low + (high - low) * share, high - (high - low) * (1 - share))
    return _unless_nan(value, ordered, dims, keepdims)


@implements(np.percentile)
def _percentile(a: Any, q: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    return _quantile(
        a,
        (q if numbers.is_number(q) else np.asarray(numbers.fixed(q))) / 100,
        axis,
        keepdims=keepdims,
    )


@implements(np.cov)
def _cov(m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: Any = None) -> Any:
    prefer_numpy("a covariance")
    parts: list[Array] = [as_array(each) for each in (m, y) if each is not None]
    rows = np.vstack([part if rowvar or part.ndim < 2 else part.T for part in parts])
    rows = rows.astype(np.result_type(rows.dtype, np.float64))
    rows = rows - rows.mean(1, keepdims=True)
    divisor = numbers.on_host(max, rows.shape[1] - (int(not bias) if ddof is None else ddof), 0)
    return np.squeeze(rows @ rows.T.conj() / divisor)


@implements(np.corrcoef)
def _corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Any:
    c = _cov(x, y, rowvar)
    if not c.ndim:
        return c / c
    deviations = np.sqrt(np.diagonal(c).real)
    c = c / deviations[:, None] / deviations
    return c if c.dtype.kind == "c" else np.clip(c, -1, 1)
