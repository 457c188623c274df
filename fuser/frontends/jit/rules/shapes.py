"""Functions that rearrange, join, divide or surround arrays."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fuser.frontends.jit import arrays, numbers
from fuser.frontends.jit.arrays import Array, as_array
from fuser.frontends.jit.numbers import as_size, fixed, is_number
from fuser.frontends.jit.registry import implements
from fuser.frontends.jit.rules.subscripts import with_new_axes
from fuser.frontends.jit.rules.ufuncs import convert, filler, store
from fuser.frontends.jit.trace import current, refuse
from fuser.frontends.jit.windows import Broadcast, Permute, Reshape
from fuser.ir import composites, views
from fuser.ir.nodes import TensorView
from fuser.ir.reshape import reshape
from fuser.ir.scalars import ONE


def as_shape(shape: Any) -> tuple[Any, ...]:
    return (shape,) if is_number(shape) or getattr(shape, "ndim", 1) == 0 else tuple(shape)


def _axes(axis: Any, rank: int) -> list[int]:
    return list(normalize_axis_tuple(fixed(axis), rank))


def _axis(axis: Any, rank: int) -> int:
    return _axes(operator.index(axis), rank)[0]


def along(x: Any, dim: int, entry: Any) -> Any:
    return x[(*[slice(None)] * dim, entry)]


implements(np.shape)(lambda a: as_array(a).shape)
implements(np.ndim)(lambda a: as_array(a).ndim)
implements(np.size)(lambda a, axis=None: as_array(a).size if axis is None else a.shape[axis])


@implements(np.transpose)
def _transpose(a: Any, axes: Any = None) -> Array:
    x = as_array(a)
    dims = list(reversed(range(x.ndim))) if axes is None else _axes(axes, x.ndim)
    if len(dims) != x.ndim:
        raise ValueError("axes don't match array")
    if dims == sorted(dims):
        return x if x.is_scalar else x.alias()
    return x.through(Permute(tuple(dims)), tuple(map(dims.index, x.order)), x.is_dense)


@implements(np.swapaxes)
def _swapaxes(a: Any, axis1: Any, axis2: Any) -> Array:
    dims, i, j = list(range(a.ndim)), _axis(axis1, a.ndim), _axis(axis2, a.ndim)
    dims[i], dims[j] = j, i
    return _transpose(a, dims)


@implements(np.moveaxis)
def moveaxis(a: Any, source: Any, destination: Any) -> Array:
    moved = dict(zip(_axes(destination, a.ndim), _axes(source, a.ndim), strict=True))
    others = (dim for dim in range(a.ndim) if dim not in moved.values())
    return _transpose(a, [moved[dim] if dim in moved else next(others) for dim in range(a.ndim)])


@implements(np.reshape)
def _reshape(a: Any, shape: Any, order: str = "C") -> Array:
    b, x, shape = current().b, as_array(a), as_shape(shape)
    if order == "F":
        return _transpose(_reshape(x.T, shape[::-1]))
    if order != "C":
        refuse(f"`reshape` has no rule for order {order!r}")
    if x.is_scalar:
        x = Array(x.read())
    wanted = [
        -1 if is_number(n) and numbers.example(n) < 0 and n < 0 else as_size(n) for n in shape
    ]
    tensor = reshape(b, x.read(), wanted)
    old, new = ([n for n in each if n is not ONE] for each in (x.extents, tensor.shape))
    is_row_major = x.is_dense_in(tuple(range(x.ndim)))
    if is_row_major or len(old) <= 1 or old == new:
        return x.through(Reshape(tensor.shape), None, is_row_major)
    array = Array(tensor, None, x.memory.twin(tensor))
    array.is_dense, array.is_writable = False, x.is_writable
    return array


@implements(np.ravel)
def _ravel(a: Any, order: str = "C") -> Array:
    x = as_array(a.T if order == "F" else a)
    flat = _reshape(x, -1, "C" if order == "F" else order)
    if x.is_row_major or x.ndim != 1:
        return flat
    return Array(flat.read(), None, x.memory.twin(flat.read()))


@implements(np.expand_dims)
def _expand_dims(a: Any, axis: Any) -> Array:
    x = _as_ndarray(a)
    return with_new_axes(x[...], sorted(_axes(axis, x.ndim + len(as_shape(axis)))))


@implements(np.squeeze)
def _squeeze(a: Any, axis: Any = None) -> Any:
    x = as_array(a)
    dims = [d for d, n in enumerate(x.shape) if n == 1] if axis is None else _axes(axis, x.ndim)
    if not dims:
        return x
    views.squeeze(current().b, x.read(), dims)
    return x[(*(0 if dim in dims else slice(None) for dim in range(x.ndim)), ...)]


def _as_ndarray(value: Any) -> Array:
    x = as_array(value)
    return Array(x.read()) if x.is_scalar else x


def _at_least(rank: int) -> Callable[..., Any]:
    def at_least(*given: Any) -> Any:
        each = [
            x if x.ndim >= rank else x[(*[None] * (rank - x.ndim), ...)]
            for x in map(_as_ndarray, given)
        ]
        return each[0] if len(each) == 1 else tuple(each)

    return at_least


implements(np.atleast_1d)(_at_least(1))
implements(np.atleast_2d)(_at_least(2))


@implements(np.broadcast_to)
def _broadcast_to(array: Any, shape: Any) -> Array:
    view = _as_ndarray(array).through(Broadcast(tuple(map(as_size, as_shape(shape)))), None, False)
    view.is_writable = False
    return view


def _broadcast_arrays(*given: Any) -> tuple[Array, ...]:
    common: Any = False
    for each in given:
        common = np.logical_or(common, as_array(each))
    return tuple(_broadcast_to(each, common.shape) for each in given)


@implements(np.broadcast_arrays)
def _broadcast_views(*given: Any) -> tuple[Array, ...]:
    """NumPy gives back an array that needs no stretching, which may then be written to."""
    pairs = zip(map(_as_ndarray, given), _broadcast_arrays(*given), strict=True)
    return tuple(read_only_twin(x, view.read()) for x, view in pairs)


@implements(np.meshgrid)
def _meshgrid(*xi: Any, sparse: bool = False, indexing: str = "xy") -> tuple[Any, ...]:
    dims = list(range(len(xi)))
    if indexing == "xy":
        dims[:2] = dims[:2][::-1]
    lines = [
        with_new_axes(_ravel(x), [other for other in range(len(xi)) if other != dim])
        for dim, x in zip(dims, xi, strict=True)
    ]
    return tuple(grid.copy() for grid in (lines if sparse else _broadcast_arrays(*lines)))


@implements(np.flip)
def _flip(m: Any, axis: Any = None) -> Any:
    dims = range(m.ndim) if axis is None else _axes(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if dim in dims else 1) for dim in range(m.ndim))]


implements(np.flipud)(lambda m: m[::-1])
implements(np.fliplr)(lambda m: m[:, ::-1])


@implements(np.rot90)
def _rot90(m: Any, k: Any = 1, axes: Any = (0, 1)) -> Any:
    first, second = _axes(axes, m.ndim)
    for _ in range(k % 4):
        m = _swapaxes(_flip(m, second), first, second)
    return m[...]


@implements(np.concatenate)
def _concatenate(given: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None) -> Array:
    pieces = [as_array(piece) for piece in given]
    if axis is None:
        pieces, axis = [_ravel(piece) for piece in pieces], 0
    if dtype is None:
        dtype = np.result_type(*dict.fromkeys(piece.dtype for piece in pieces))
    dim = _axis(axis, pieces[0].ndim)
    joined = views.cat(current().b, [convert(piece, dtype) for piece in pieces], dim)
    return store(Array(joined, arrays.common_order(pieces, joined.ndim)), out)


@implements(np.stack)
def _stack(given: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None) -> Array:
    return _concatenate([_expand_dims(piece, axis) for piece in given], axis, out, dtype=dtype)


@implements(np.hstack)
def _hstack(tup: Any, *, dtype: Any = None) -> Array:
    pieces = [_at_least(1)(piece) for piece in tup]
    return _concatenate(pieces, int(pieces[0].ndim > 1), dtype=dtype)


@implements(np.vstack)
def _vstack(tup: Any, *, dtype: Any = None) -> Array:
    return _concatenate([_at_least(2)(piece) for piece in tup], dtype=dtype)


@implements(np.dstack)
def _dstack(tup: Any) -> Array:
    pieces = [_at_least(2)(piece) for piece in tup]
    return _concatenate([x[..., None] if x.ndim == 2 else x for x in pieces], 2)


@implements(np.column_stack)
def _column_stack(tup: Any) -> Array:
    return _concatenate([x if x.ndim > 1 else _at_least(2)(x).T for x in map(as_array, tup)], 1)


@implements(np.append)
def _append(arr: Any, values: Any, axis: Any = None) -> Array:
    return _concatenate([arr, values], axis)


@implements(np.array_split)
def _array_split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Any]:
    dim = _axis(axis, ary.ndim)
    if is_number(indices_or_sections):
        count = operator.index(indices_or_sections)
        each, extra = divmod(ary.shape[dim], count)
        cuts = [each * n + numbers.on_host(min, extra, n) for n in range(1, count)]
    else:
        cuts = list(indices_or_sections)
    return [along(ary, dim, slice(*pair)) for pair in itertools.pairwise([0, *cuts, None])]


@implements(np.split)
def _split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Any]:
    if is_number(indices_or_sections):
        count, size = operator.index(indices_or_sections), ary.shape[_axis(axis, ary.ndim)]
        if size % count:
            raise ValueError("array split does not result in an equal division")
        indices_or_sections = [size // count * n for n in range(1, count)]
    return _array_split(ary, indices_or_sections, axis)


implements(np.hsplit)(lambda ary, sections: _split(ary, sections, int(ary.ndim > 1)))
implements(np.vsplit)(lambda ary, sections: _split(ary, sections))


def _pairs(given: Any, rank: int) -> Sequence[Sequence[Any]]:
    """A (before, after) for each axis, from any of the forms that `np.pad` takes."""
    rows = as_shape(given)
    if all(is_number(row) or getattr(row, "ndim", 1) == 0 for row in rows):
        rows = (rows,)
    pairs = [tuple(row) * (2 // len(row)) for row in rows] * (rank if len(rows) == 1 else 1)
    if len(pairs) != rank or not all(pairs):
        raise ValueError(f"pad: these widths or values do not fit an array of rank {rank}")
    return pairs


@implements(np.pad)
def _pad(array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Array:
    b, x = current().b, as_array(array)
    order = x.order if x.order == tuple(reversed(range(x.ndim))) and x.is_dense else None
    fillers = _pairs(constant_values, x.ndim)
    for dim, (before, after) in enumerate(_pairs(pad_width, x.ndim)):
        widths = [b.extent("pad", as_size(width)) for width in (before, after)]
        first, last = fillers[dim]
        if mode == "constant" and first is last and is_number(first) and _is_held(first, x):
            x = Array(
                views.pad(b, x.read(), {dim: (widths[0], widths[1])}, convert(first, x.dtype))
            )
            continue
        size = x.shape[dim]
        if mode in ("constant", "edge"):
            ends = (
                [filler(v, x.dtype) for v in fillers[dim]]
                if mode == "constant"
                else _ends(x, dim, 1, 1)
            )
            left, right = (
                _broadcast_to(end, (*x.shape[:dim], width, *x.shape[dim + 1 :])).astype(x.dtype)
                for end, width in zip(ends, (before, after), strict=True)
            )
        elif mode not in ("wrap", "reflect", "symmetric"):
            refuse(f"`pad` has no rule for mode {mode!r}")
        elif before < size and after < size:
            left, right = _borders(x, dim, before, after, mode)
        else:
            refuse("`pad` has no rule for a border that is wider than the array")
        x = _concatenate([left, x, right], dim)
    return Array(x.read(), order)


def _is_held(number: Any, x: Array) -> bool:
    return x.dtype.kind in "fc" or type(numbers.example(number)) in (int, bool)


def _ends(x: Array, dim: int, first: Any, last: Any) -> tuple[Any, Any]:
    return along(x, dim, slice(first)), along(x, dim, slice(x.shape[dim] - last, None))


def _borders(x: Array, dim: int, before: Any, after: Any, mode: str) -> tuple[Any, Any]:
    if mode == "wrap":
        return _ends(x, dim, after, before)[::-1]
    skip = int(mode == "reflect")
    mirrored = along(_flip(x, dim), dim, slice(skip, skip + after))
    return _flip(along(x, dim, slice(skip, skip + before)), dim), mirrored


@implements(np.roll)
def _roll(a: Any, shift: Any, axis: Any = None) -> Any:
    x = as_array(a)
    if axis is None:
        return _reshape(_roll(_ravel(x), shift, 0), x.shape)
    shifts, axes = as_shape(shift), as_shape(axis)
    count, b, tensor = max(len(shifts), len(axes)), current().b, x.read()
    for by, each in zip(shifts * (count // len(shifts)), axes * (count // len(axes)), strict=True):
        dim = _axis(each, x.ndim)
        # The remainder by a size of 0 is 0.
        cut: Any = b.pointwise("remainder", as_size(-by), x.extents[dim])
        parts = [views.Range(b.extent("roll", cut)), views.Range(0, cut)]
        joined = views.cat(b, [views.slice_axes(b, tensor, {dim: part}) for part in parts], dim)
        tensor = views.expand(b, joined, x.extents)
    return Array(tensor, x.order)


@implements(np.repeat)
def _repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    x, dim = (_ravel(a), 0) if axis is None else (as_array(a), _axis(axis, np.ndim(a)))
    if not is_number(repeats):
        if arrays.holds_traced(repeats):
            refuse("the size of what `repeat` gives depends on data")
        return along(x, dim, np.repeat(np.arange(fixed(x.shape[dim])), repeats))
    before, size, after = x.shape[:dim], x.shape[dim], x.shape[dim + 1 :]
    spread = _broadcast_to(_expand_dims(x, dim + 1), (*before, size, repeats, *after))
    return _reshape(spread.copy(), (*before, size * repeats, *after))


@implements(np.tile)
def _tile(A: Any, reps: Any) -> Array:
    x = _at_least(len(as_shape(reps)))(A)
    counts = (1,) * (x.ndim - len(as_shape(reps))) + as_shape(reps)
    pairs = list(zip(counts, x.shape, strict=True))
    spread = with_new_axes(x, list(range(0, 2 * x.ndim, 2)))
    spread = _broadcast_to(spread, [size for pair in pairs for size in pair])
    return _reshape(spread.copy(), [count * size for count, size in pairs])


def _triangle(keep: Callable[..., Any]) -> Callable[..., Array]:
    def triangle(m: Any, k: Any = 0) -> Array:
        x = as_array(m)
        x = _broadcast_to(x, x.shape * 2) if x.ndim == 1 else x
        return Array(keep(current().b, x.read(), as_size(k)))

    return triangle


implements(np.triu)(_triangle(composites.triu))
implements(np.tril)(_triangle(composites.tril))


@implements(np.diagonal)
def _diagonal(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Array:
    x = moveaxis(a, (axis1, axis2), (-2, -1))
    x = x[..., offset:] if offset >= 0 else x[..., -offset:, :]
    steps = Array(current().b.iota(as_size(numbers.on_host(min, *x.shape[-2:]))))
    return read_only_twin(x, x[..., steps, steps].read())


def read_only_twin(x: Array, tensor: TensorView) -> Array:
    """A copy of what NumPy gives as a read-only view of `x`."""
    array = Array(tensor, None, x.memory.twin(tensor))
    array.is_writable = array.is_dense = False
    return array


@implements(np.trace)
def _trace(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None) -> Any:
    x = Array(as_array(a).read())  # a copy, so that the array may still be written to
    return np.sum(_diagonal(x, offset, axis1, axis2), -1, dtype)


def _on_diagonal(rows: Any, columns: Any) -> Any:
    down, across = (Array(current().b.iota(as_size(size))) for size in (rows, columns))
    return down[:, None] == across


@implements(np.diag)
def _diag(v: Any, k: Any = 0) -> Any:
    if v.ndim != 1:
        return _diagonal(v, k)
    square = np.where(_on_diagonal(v.size, v.size), v, v.dtype.type(0))
    above, below = (k, 0) if k >= 0 else (0, -k)
    return _pad(square, ((below, above), (above, below)))


@implements(np.fill_diagonal)
def _fill_diagonal(a: Any, val: Any) -> None:
    if a.ndim != 2 or as_array(val).ndim:
        refuse("`fill_diagonal` has a rule only for a matrix and one number")
    store(filler(val, a.dtype), a, where=_on_diagonal(*a.shape))
