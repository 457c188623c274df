"""Functions of neighbouring elements: differences, integrals and convolutions."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from fuser.frontends.jit import numbers
from fuser.frontends.jit.arrays import Array, as_array
from fuser.frontends.jit.registry import implements
from fuser.frontends.jit.rules.creation import iota
from fuser.frontends.jit.rules.reductions import inexact
from fuser.frontends.jit.rules.shapes import along, as_shape, moveaxis, read_only_twin
from fuser.frontends.jit.rules.ufuncs import operand
from fuser.frontends.jit.trace import current
from fuser.ir import lookups

# A longer filter is a sum over windows, whose length is a run-time size.
MAX_UNROLLED_TAPS = 16


@implements(np.diff)
def _diff(a: Any, n: Any = 1, axis: Any = -1, prepend: Any = None, append: Any = None) -> Any:
    x: Any = as_array(a)
    dim = normalize_axis_index(operator.index(axis), x.ndim)
    if n < 0:
        raise ValueError(f"order must be non-negative but got {n}")
    if n and (prepend is not None or append is not None):
        edge = (*x.shape[:dim], 1, *x.shape[dim + 1 :])
        pieces = [as_array(piece) for piece in (prepend, x, append) if piece is not None]
        x = np.concatenate([p if p.ndim else np.broadcast_to(p, edge) for p in pieces], dim)
    differ = np.not_equal if x.dtype == np.bool_ else np.subtract
    for _ in range(n):
        x = differ(along(x, dim, slice(1, None)), along(x, dim, slice(-1)))
    return x


@implements(np.gradient)
def _gradient(f: Any, *spacings: Any, axis: Any = None, edge_order: Any = 1) -> Any:
    x = inexact(as_array(f))
    dims = normalize_axis_tuple(range(x.ndim) if axis is None else numbers.fixed(axis), x.ndim)
    if not spacings or (len(spacings) == 1 and not np.ndim(spacings[0])):
        spacings = (spacings or (1.0,)) * len(dims)
    if len(spacings) != len(dims):
        raise TypeError("invalid number of arguments")
    if edge_order not in (1, 2) or any(x.shape[dim] <= edge_order for dim in dims):
        raise ValueError("gradient needs an edge_order of 1 or 2, and more elements than that")
    slopes = []
    for dim, spacing in zip(dims, spacings, strict=True):
        slope = _slopes(moveaxis(x, dim, -1), operand(spacing), edge_order)
        slopes.append(Array(moveaxis(slope, -1, dim).read(), x.order))
    return slopes[0] if len(dims) == 1 else tuple(slopes)


def _slopes(y: Any, spacing: Any, edge_order: Any) -> Any:
    """Along the last axis. `spacing` is a step, or each element's coordinate."""
    if np.ndim(spacing):
        if spacing.shape != y.shape[-1:]:
            raise ValueError("distances must match the length of the corresponding dimension")
        gaps = np.diff(inexact(spacing))
        before, after = gaps[:-1], gaps[1:]
        chords = np.diff(y) / gaps
        inner = (chords[..., :-1] * after + chords[..., 1:] * before) / (before + after)
        first, last = chords[..., :1], chords[..., -1:]
    else:
        inner = (y[..., 2:] - y[..., :-2]) / (2.0 * spacing)
        first, last = (y[..., 1:2] - y[..., :1]) / spacing, (y[..., -1:] - y[..., -2:-1]) / spacing
    if edge_order == 2:
        # A parabola's slope is linear, and is a chord's at that chord's middle.
        first, last = 2 * first - inner[..., :1], 2 * last - inner[..., -1:]
    joined = np.concatenate([first, inner, last], -1, dtype=y.dtype)
    return np.broadcast_to(joined, y.shape)


@implements(np.trapezoid)
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Any:
    heights = as_array(y)
    dim = normalize_axis_index(operator.index(axis), heights.ndim)
    if x is not None and as_array(x).ndim == 1:
        dx = np.diff(as_array(x))[(..., *[None] * (heights.ndim - 1 - dim))]
    elif x is not None:
        dx = np.diff(as_array(x), axis=axis)
    sums = along(heights, dim, slice(1, None)) + along(heights, dim, slice(-1))
    return np.sum(dx * sums / 2.0, axis)


@implements(np.lib.stride_tricks.sliding_window_view)
def _sliding_window_view(x: Any, window_shape: Any, axis: Any = None) -> Array:
    source = windows = as_array(x)
    given = range(source.ndim) if axis is None else numbers.fixed(axis)
    dims = normalize_axis_tuple(given, source.ndim, allow_duplicate=True)
    for dim, width in zip(dims, as_shape(window_shape), strict=True):
        if not 0 <= width <= windows.shape[dim]:
            raise ValueError("window shape cannot be negative, or larger than the array's")
        index = iota(windows.shape[dim] - width + 1)[:, None] + iota(width)
        taken = lookups.windows(current().b, windows.read(), index.read(), dim)
        windows = moveaxis(Array(taken), dim + 1, -1)
    return read_only_twin(source, windows.read())


@implements(np.convolve)
def _convolve(a: Any, v: Any, mode: str = "full") -> Any:
    signal, taps = (np.atleast_1d(as_array(each)) for each in (a, v))
    if signal.ndim != 1 or taps.ndim != 1 or not signal.shape[0] or not taps.shape[0]:
        raise ValueError("convolve needs two arrays of rank 1 that are not empty")
    if taps.shape[0] > signal.shape[0]:
        signal, taps = taps, signal
    width = taps.shape[0]
    if mode not in ("full", "same", "valid"):
        raise ValueError(f"mode must be one of 'valid', 'same', or 'full' (got {mode!r})")
    widths = {"full": width - 1, "same": (width // 2, (width - 1) // 2), "valid": 0}[mode]
    padded, dtype = np.pad(signal, widths), np.result_type(signal.dtype, taps.dtype)
    length = padded.shape[0] - width + 1
    # Beyond the signal there is no term, and not a product with 0, which may be NaN.
    inside = np.pad(np.ones_like(signal, bool), widths)
    if width > MAX_UNROLLED_TAPS:
        terms, present = (_sliding_window_view(each, width) for each in (padded, inside))
        return np.sum(terms * taps[::-1], -1, dtype, where=present)
    total = dtype.type(0)
    for k in range(width):
        term = padded[k : k + length] * taps[-1 - k]
        total = np.where(inside[k : k + length], total + term, total)
    return total


@implements(np.correlate)
def _correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    x, y = as_array(a), as_array(v)
    if y.size > x.size:
        return _convolve(y.conj().astype(y.dtype), x[::-1], mode)[::-1].copy()
    return _convolve(x, y[::-1].conj().astype(y.dtype), mode)
