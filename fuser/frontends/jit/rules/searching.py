"""Functions that find where values fall in a sorted array, or count them by bin."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fuser.frontends.jit import numbers
from fuser.frontends.jit.arrays import Array, as_array
from fuser.frontends.jit.registry import implements
from fuser.frontends.jit.rules.ufuncs import operand, result_type
from fuser.frontends.jit.trace import current, prefer_numpy, refuse
from fuser.ir import lookups, sizes

# NumPy begins each search at the last answer, which beats ours on sorted points in a long table.
_LONGEST_TABLE = 63


def _vector(name: str, value: Any) -> Array:
    x = as_array(value)
    if x.ndim != 1:
        raise ValueError(f"{name} needs an array of rank 1, and got one of rank {x.ndim}")
    return x


def _at(x: Array, index: Any, name: str) -> Any:
    """`x[index]`, for an index that is never negative."""
    return Array(lookups.take(current().b, x.read(), as_array(index).read(), 0, name))


def _sorts_before(a: Any, b: Any) -> Any:
    return (a < b) | (np.isnan(b) & ~np.isnan(a)) if a.dtype.kind == "f" else a < b


def _require(holds: Any, fault: str) -> None:
    current().b.require(as_array(holds).read(), fault)


@implements(np.searchsorted)
def _searchsorted(a: Any, v: Any, side: str = "left") -> Any:
    table = _vector("searchsorted", a)
    if table.shape[0] > _LONGEST_TABLE:
        prefer_numpy("a search in a long table")
    # On a table that is not sorted, the answer depends on how the search goes.
    if as_array(v).ndim:
        _require(~_sorts_before(table[1:], table[:-1]), "the table is not sorted.")
    return _search(table, v, side)


def _search(a: Any, v: Any, side: str) -> Any:
    """A binary search, unrolled. So each power of two that the length passes costs a trace."""
    if side not in ("left", "right"):
        raise ValueError(f"search side must be 'left' or 'right' (got {side!r})")
    table, values = _vector("searchsorted", a), as_array(v)
    dtype = np.result_type(table.dtype, values.dtype)
    values, size = values.astype(dtype), table.shape[0]
    found = np.zeros_like(values, np.int64)
    for bit in reversed(range(size.bit_length())):
        further = np.minimum(found + 2**bit, size)
        entry = _at(table, further - 1, "searchsorted").astype(dtype)
        passes = _sorts_before(entry, values) if side == "left" else ~_sorts_before(values, entry)
        found = np.where(passes, further, found)
    return found[()]


@implements(np.digitize)
def _digitize(x: Any, bins: Any, right: bool = False) -> Any:
    edges, side = _vector("digitize", bins), "left" if right else "right"
    _require(
        np.all(edges[1:] >= edges[:-1]) | np.all(edges[1:] <= edges[:-1]),
        "the bins are in no order.",
    )
    is_falling = np.any(edges[:1] > edges[-1:])
    found = _searchsorted(np.where(is_falling, edges[::-1], edges), x, side)
    return np.where(is_falling, edges.shape[0] - found, found)[()]


@implements(np.interp)
def _interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    points, knots = as_array(x).astype(np.float64), _vector("interp", xp).astype(np.float64)
    heights = _vector("interp", fp)
    heights = heights.astype(np.result_type(heights.dtype, np.float64))
    if knots.shape[0] != heights.shape[0]:
        raise ValueError("fp and xp are not of the same length.")
    above = _searchsorted(knots, points, "right")
    ends = np.maximum(above - 1, 0), np.minimum(above, knots.shape[0] - 1)
    (x0, x1), (y0, y1) = ([_at(each, end, "interp") for end in ends] for each in (knots, heights))
    slope = (y1 - y0) / (x1 - x0)
    # With an infinite height, one of these may be NaN where the next is not.
    value = slope * (points - x0) + y0
    value = np.where(np.isnan(value), slope * (points - x1) + y1, value)
    value = np.where((points == x0) | (np.isnan(value) & (y0 == y1)), y0, value)
    value = np.where(points < knots[0], heights[0] if left is None else left, value)
    value = np.where(points > knots[-1], heights[-1] if right is None else right, value)
    return np.where(np.isnan(points), math.nan, value)[()]


def _count(bins: Any, weights: Any, length: Any, name: str) -> Array:
    for ours, theirs in zip(as_array(weights).extents, bins.extents, strict=False):
        current().b.check(sizes.equal(ours, theirs), f"{name}: the weights do not fit the values.")
    index, values = as_array(bins), np.broadcast_to(as_array(weights), bins.shape)
    zeros = np.zeros_like(values, shape=(length,))
    base, terms = as_array(zeros).read(), as_array(values).read()
    return Array(lookups.scatter(current().b, base, index.read(), terms, 0, True, name))


@implements(np.bincount)
def _bincount(x: Any, weights: Any = None, minlength: Any = 0) -> Any:
    index = _vector("bincount", x)
    index = index.astype(np.int64, casting="safe")
    prefer_numpy("`bincount`")
    if minlength == 0:
        refuse("the size of what `bincount` gives depends on data. Pass a large enough `minlength`")
    terms = 1 if weights is None else as_array(weights).astype(np.float64, casting="safe")
    return _count(index, terms, minlength, "bincount")


@implements(np.histogram)
def _histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Any:
    x = as_array(a).ravel()
    if weights is not None and as_array(a).ndim != 1:
        refuse("`histogram` has a rule only for weights of rank 1")
    if type(bins) is str:
        refuse(f"how many bins {bins!r} gives depends on data. Pass a number")
    if numbers.is_number(bins):
        low, high = (x.min(), x.max()) if range is None else map(operand, range)
        if numbers.is_number(low) and numbers.is_number(high) and not low <= high:
            raise ValueError("max must be larger than min in range parameter.")
        _require(
            np.isfinite(as_array(low)) & np.isfinite(high) & (low <= high),
            "the range is not finite.",
        )
        if bins < 1:
            raise ValueError("`bins` must be positive")
        dtype = result_type(low, high, x, 1.0)
        dtype = dtype if dtype.kind == "f" else np.dtype(np.float64)
        margin = np.where(as_array(low) == high, 0.5, 0).astype(result_type(low, high, 1.0))
        edges: Any = np.linspace(low - margin, high + margin, bins + 1, dtype=dtype)
    else:
        edges = _vector("histogram", bins)
    _require(edges[:-1] < edges[1:], "the bins do not increase.")
    count = edges.shape[0] - 1
    # What falls outside goes into one more bin. The last edge belongs to the bin below it.
    found = _searchsorted(edges[:-1], x, "right") - 1
    found = np.where((found >= 0) & (x <= edges[-1]), found, count)
    terms = as_array(1) if weights is None else as_array(weights).ravel()
    # A bin adds its terms one by one, which is too coarse in a narrow float.
    wide = np.result_type(terms.dtype, np.float64 if terms.dtype.kind in "fc" else np.bool_)
    totals = _count(found, terms.astype(wide), count + 1, "histogram")[:count].astype(terms.dtype)
    return (totals / np.diff(edges).astype(np.float64) / totals.sum() if density else totals), edges
