"""Reductions, scans and sorting."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from fuser.frontends.jit import arrays, numbers
from fuser.frontends.jit.arrays import Array, as_array
from fuser.frontends.jit.registry import implements
from fuser.frontends.jit.rules import ufuncs
from fuser.frontends.jit.rules.ufuncs import convert, filler
from fuser.frontends.jit.trace import current, data_type, refuse
from fuser.ir import composites, library, sizes
from fuser.ir.nodes import TensorView


def axes_of(x: Array, axis: Any) -> list[int]:
    if axis is None:
        return list(range(x.ndim))
    return sorted(normalize_axis_tuple(numbers.fixed(axis), x.ndim))


def as_rows(x: Array, dims: list[int]) -> Any:
    """`x` with these axes merged into one, which comes last."""
    kept = [dim for dim in range(x.ndim) if dim not in dims]
    length = numbers.product(x.shape[dim] for dim in dims)
    return x.transpose([*kept, *dims]).reshape([*(x.shape[dim] for dim in kept), length])


def _reduced(x: Array, tensor: TensorView, dims: list[int]) -> Array:
    kept = [dim for dim in range(x.ndim) if dim not in dims or tensor.ndim == x.ndim]
    return arrays.result(tensor, tuple(kept.index(dim) for dim in x.order if dim in kept))


def _reduce(name: str, x: Array, dtype: Any, axis: Any, keepdims: Any) -> Array:
    b, dims = current().b, axes_of(x, axis)
    if np.dtype(dtype) == np.bool_:
        name = {"sum": "max", "prod": "min"}.get(name, name)
    total = b.reduce(name, composites.widened(b, convert(x, dtype)), dims, bool(keepdims))
    return _reduced(x, total if name.startswith("arg") else b.cast(total, data_type(dtype)), dims)


def _sum_dtype(x: Array, dtype: Any) -> Any:
    if dtype is None:
        dtype = {"b": np.int64, "i": np.int64, "u": np.uint64}.get(x.dtype.kind, x.dtype)
    return dtype


def store(value: Any, out: Any) -> Array:
    """NumPy works in the dtype of `out`, in ways that differ from function to function."""
    if out is not None and (out.dtype != value.dtype or out.ndim != value.ndim):
        refuse("a reduction has no rule for `out` of another dtype")
    for ours, theirs in zip(value.extents, () if out is None else out.extents, strict=False):
        current().b.check(sizes.equal(ours, theirs), "`out` has another shape than the result.")
    return ufuncs.store(value, out)


def _mask(where: Any, x: Array) -> Any:
    return np.broadcast_to(as_array(where), x.shape)


_OPERATORS = {"sum": operator.add, "prod": operator.mul}


def _total(name: str, ufunc: np.ufunc) -> Callable[..., Array]:
    def total(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: Any = False,
        initial: Any = None,
        where: Any = True,
    ) -> Any:
        is_shape = type(a) is tuple and all(type(numbers.example(size)) is int for size in a)
        if (
            is_shape
            and all(v is None for v in (axis, dtype, out, initial))
            and where is True
            and not keepdims
        ):
            return numbers.on_host(np.int64, functools.reduce(_OPERATORS[name], a, ufunc.identity))
        x = as_array(a)
        dtype = _sum_dtype(x, dtype)
        if where is not True:
            x = as_array(np.where(_mask(where, x), x, x.dtype.type(ufunc.identity)))
        value = _reduce(name, x, dtype, axis, keepdims)
        if initial is not None:
            value = ufunc(value, filler(initial, dtype))
        return store(value, out)

    return total


def _extreme(name: str, ufunc: np.ufunc) -> Callable[..., Array]:
    def extreme(
        a: Any,
        axis: Any = None,
        out: Any = None,
        keepdims: Any = False,
        initial: Any = None,
        where: Any = True,
    ) -> Array:
        x = as_array(a)
        if initial is None:
            if where is not True:
                raise ValueError(f"To use a where mask, {name} needs `initial`")
            filled = [sizes.compute("ne", x.extents[dim], 0) for dim in axes_of(x, axis)]
            message = f"{name}: a zero-size axis has no {name}imum. Pass `initial`."
            current().b.check(sizes.all_of(*filled), message)
            return store(_reduce(name, x, x.dtype, axis, keepdims), out)
        initial = filler(initial, x.dtype)
        x = x if where is True else as_array(np.where(_mask(where, x), x, initial))
        return store(ufunc(_reduce(name, x, x.dtype, axis, keepdims), initial), out)

    return extreme


def _logical(name: str) -> Callable[..., Array]:
    def logical(
        a: Any, axis: Any = None, out: Any = None, keepdims: Any = False, *, where: Any = True
    ) -> Array:
        return _TOTALS[name](a, axis, bool, out, keepdims, where=where)

    return logical


def _position(name: str) -> Callable[..., Array]:
    def position(a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False) -> Array:
        x = as_array(a)
        axis = None if axis is None else operator.index(axis)
        return store(arrays.result(_reduce(name, x, x.dtype, axis, keepdims).read()), out)

    return position


def _scan(name: str) -> Callable[..., Array]:
    def scan(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Array:
        b, x = current().b, as_array(a)
        if axis is None:
            x, axis = as_array(np.ravel(x)), 0
        if name in ("sum", "prod"):
            dtype = _sum_dtype(x, dtype)
        dtype = x.dtype if dtype is None else dtype
        dim = normalize_axis_index(operator.index(axis), x.ndim)
        running = b.scan(name, composites.widened(b, convert(x, dtype)), dim)
        return store(arrays.result(b.cast(running, data_type(dtype)), x.order), out)

    return scan


def _along_first(function: Callable[..., Array]) -> Callable[..., Array]:
    """A ufunc's methods default to axis 0."""
    return lambda a, axis=0, **options: function(a, axis, **options)


_TOTALS = {"sum": _total("sum", np.add), "prod": _total("prod", np.multiply)}
for _name, _ufunc, _reduction, _functions in (
    ("sum", np.add, _TOTALS["sum"], [np.sum]),
    ("prod", np.multiply, _TOTALS["prod"], [np.prod]),
    ("max", np.maximum, _extreme("max", np.maximum), [np.max, np.amax]),
    ("min", np.minimum, _extreme("min", np.minimum), [np.min, np.amin]),
):
    implements(*_functions)(_reduction)
    implements((_ufunc, "reduce"))(_along_first(_reduction))
    implements((_ufunc, "accumulate"))(_along_first(_scan(_name)))
implements(np.any)(_logical("sum"))
implements(np.all)(_logical("prod"))
implements((np.logical_or, "reduce"))(_along_first(_logical("sum")))
implements((np.logical_and, "reduce"))(_along_first(_logical("prod")))
implements(np.argmax)(_position("argmax"))
implements(np.argmin)(_position("argmin"))
implements(np.cumsum)(_scan("sum"))
implements(np.cumprod)(_scan("prod"))


def inexact(x: Array, dtype: Any = None) -> Array:
    if dtype is None:
        dtype = np.float64 if x.dtype.kind in "biu" else x.dtype
    elif np.dtype(dtype).kind in "biu":
        refuse("a mean has no rule for an integer dtype")
    elif x.dtype.kind == "c" and np.dtype(dtype).kind != "c":
        refuse("a mean has no rule for a real dtype and complex numbers")
    return as_array(x.astype(dtype, copy=False))


def _count(x: Array, where: Any, axis: Any, keepdims: Any) -> Any:
    return np.sum(np.broadcast_to(as_array(where), x.shape), axis, keepdims=keepdims)


@implements(np.mean)
def _mean(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: Any = False,
    *,
    where: Any = True,
) -> Array:
    x = inexact(as_array(a), dtype)
    dims = axes_of(x, axis)
    if where is True:
        value = _reduced(x, composites.mean(current().b, x.read(), dims, bool(keepdims)), dims)
    else:
        wide = np.promote_types(x.dtype, np.float32)
        total = np.sum(x, axis, wide, keepdims=keepdims, where=where)
        value = (total / _count(x, where, axis, keepdims)).astype(x.dtype)
    return store(value, out)


@implements(np.var)
def _var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: Any = 0,
    keepdims: Any = False,
    *,
    where: Any = True,
    correction: Any = None,
) -> Array:
    x = inexact(as_array(a), dtype)
    dims, fewer = axes_of(x, axis), numbers.fixed(ddof if correction is None else correction)
    fewer = int(fewer) if fewer == int(fewer) else float(fewer)
    if where is not True:
        wide = x.astype(np.promote_types(x.dtype, np.float32))
        delta = wide - np.mean(wide, axis, keepdims=True, where=where)
        total = np.sum((delta * delta.conj()).real, axis, keepdims=keepdims, where=where)
        divisor = np.maximum(_count(x, where, axis, keepdims) - fewer, 0)
        return store((total / divisor).astype(x.real.dtype), out)
    variance, _ = composites.var_mean(current().b, x.read(), dims, fewer, bool(keepdims))
    return store(_reduced(x, variance, dims), out)


@implements(np.std)
def _std(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, *args: Any, **options: Any
) -> Array:
    return store(_root(_var(a, axis, dtype, None, *args, **options)), out)


def _root(squares: Any) -> Array:
    """The square root of a sum of squares. Its gradient at 0 is 0, as in PyTorch."""
    b, total = current().b, as_array(squares).read()
    root = b.pointwise("where", b.pointwise("eq", total, 0), 0, b.pointwise("sqrt", total))
    return arrays.result(root, squares.order)


@implements(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    x, ord = inexact(as_array(x)), numbers.fixed(ord)
    given = range(x.ndim) if axis is None else normalize_axis_tuple(numbers.fixed(axis), x.ndim)
    dims = tuple(given)
    if len(dims) not in (1, 2) and (ord is not None or axis is not None):
        raise ValueError("Improper number of dimensions to norm.")
    total = functools.partial(np.sum, axis=dims, keepdims=keepdims)
    if ord is None or ord == (2 if len(dims) == 1 else "fro"):
        return _root(total(x.real**2 + x.imag**2 if x.dtype.kind == "c" else x * x))
    size = np.abs(x)
    if len(dims) == 2:
        if ord not in (1, -1, math.inf, -math.inf):
            refuse(f"`norm` has no rule for a matrix and order {ord!r}")
        size = np.sum(size, dims[abs(ord) != 1], keepdims=True)
    elif ord == 0:
        return total((x != 0).astype(size.dtype))
    elif ord == 1:
        return total(size)
    elif abs(ord) != math.inf:
        return total(size**ord) ** (1 / ord)
    if ord > 0:
        return np.max(size, dims, keepdims=keepdims, initial=0)
    return np.min(size, dims, keepdims=keepdims)


@implements(np.linalg.vector_norm)
def _vector_norm(x: Any, *, axis: Any = None, keepdims: Any = False, ord: Any = 2) -> Any:
    dims = axes_of(as_array(x), axis)
    norm = _norm(as_rows(as_array(x), dims), ord, -1)
    return np.expand_dims(norm, dims) if keepdims else norm


@implements(np.argsort)
def _argsort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Array:
    if not stable and kind not in ("stable", "mergesort") and not current().is_whole:
        refuse("only NumPy knows in which order its `argsort` leaves equal values")
    x = as_array(np.ravel(a) if axis is None else a)
    return Array(library.argsort(current().b, x.read(), -1 if axis is None else int(axis)))


@implements(np.sort)
def _sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    x = as_array(np.ravel(a) if axis is None else a)
    dim = normalize_axis_index(-1 if axis is None else operator.index(axis), x.ndim)
    results = [(data_type(x.dtype), x.extents)]
    return Array(library.call(current().b, "numpy.sort", [x.read()], results, {"dim": dim})[0])
