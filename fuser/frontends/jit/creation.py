"""Functions that make arrays, whose sizes and values may be known only at run time."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fuser.frontends.jit import arrays
from fuser.frontends.jit.arrays import Array, Order, as_array
from fuser.frontends.jit.numbers import as_size, example, is_number, on_host
from fuser.frontends.jit.registry import implements, replaces
from fuser.frontends.jit.shapes import as_shape
from fuser.frontends.jit.trace import current, data_type, refuse
from fuser.frontends.jit.ufuncs import as_tensor, convert, operand, result_type
from fuser.ir import views


def _order(order: str | None, x: Array) -> Order:
    forward = tuple(range(x.ndim))
    if order == "F" or (order == "A" and x.is_dense and x.order == forward[::-1]):
        return forward[::-1]
    return x.order if order in ("K", None) else forward


@replaces(np.full)
def _full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Array:
    b, extents = current().b, [as_size(size) for size in as_shape(shape)]
    value = convert(fill_value, result_type(operand(fill_value)) if dtype is None else dtype)
    if is_number(fill_value):
        array = Array(views.full(b, extents, value, value.dtype))
    else:
        array = Array(views.expand(b, value, extents, "full"))
    array.order = _order(order, array)
    return array


@replaces(np.full_like)
@implements(np.full_like)
def _full_like(
    a: Any, fill_value: Any, dtype: Any = None, order: str = "K", *, shape: Any = None
) -> Array:
    x = as_array(a)
    dtype = x.dtype if dtype is None else dtype
    array = _full(x.shape if shape is None else shape, fill_value, dtype)
    array.order = _order(order, x if x.ndim == array.ndim else array)
    return array


def _filled(value: int) -> Callable[..., Array]:
    def filled(shape: Any, dtype: Any = None, order: str = "C") -> Array:
        return _full(shape, value, float if dtype is None else dtype, order)

    return filled


def _filled_like(value: int) -> Callable[..., Array]:
    return lambda a, *args, **options: _full_like(a, value, *args, **options)


replaces(np.zeros, np.empty)(_filled(0))
replaces(np.ones)(_filled(1))
for _value, _functions in (0, (np.zeros_like, np.empty_like)), (1, (np.ones_like,)):
    replaces(*_functions)(implements(*_functions)(_filled_like(_value)))


@replaces(np.array)
@implements(np.array)
def _array(
    object: Any, dtype: Any = None, *, copy: Any = True, order: Any = "K", ndmin: int = 0
) -> Any:
    if not arrays.holds_traced(object):
        made = np.array(object, dtype, order=order, ndmin=ndmin)
        if made.dtype.kind not in "biufc":
            return made
        array = arrays.constant(made)
        # Without a copy, a write would have to reach the real array.
        array.is_writable = bool(copy) or type(object) is not np.ndarray
        return array
    x = as_array(object)
    dtype = x.dtype if dtype is None else np.dtype(dtype)
    wanted = _order(order, x)
    is_new = copy or x.is_scalar or dtype != x.dtype
    if is_new or not (order in ("K", "A", None) or x.is_dense_in(wanted)):
        if copy is False:
            raise ValueError("Unable to avoid copy while creating an array as requested.")
        source = object if is_number(object) else x
        x = Array(as_tensor(convert(source, dtype)), wanted)
    return x[(*[None] * (ndmin - x.ndim), ...)]


@replaces(np.asarray, np.asanyarray)
def _asarray(a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None) -> Any:
    return _array(a, dtype, copy=copy, order=order)


replaces(np.ascontiguousarray)(
    lambda a, dtype=None: _array(a, dtype, copy=None, order="C", ndmin=1)
)
replaces(np.asfortranarray)(lambda a, dtype=None: _array(a, dtype, copy=None, order="F", ndmin=1))
implements(np.copy)(lambda a, order="K": _array(a, order=order))
implements(np.astype)(lambda x, dtype, copy=True: x.astype(dtype, copy=copy))


def iota(length: Any) -> Array:
    return Array(current().b.iota(as_size(length)))


def _arange_length(start: Any, stop: Any, step: Any) -> int:
    return max(math.ceil(float((stop - start) / step)), 0)


@replaces(np.arange)
def _arange(start: Any = None, stop: Any = None, step: Any = None, dtype: Any = None) -> Any:
    if stop is None or start is None:
        start, stop = 0, start if stop is None else stop
    step = 1 if step is None else step
    bounds = [v if is_number(v) else as_array(v).item() for v in (start, stop, step)]
    start, stop, step = bounds
    if dtype is None:
        dtype = np.result_type(np.int64, *(np.asarray(example(v)).dtype for v in bounds))
    if all(type(example(v)) is int for v in bounds) and type(step) is int and step == 1:
        length = stop if type(start) is int and start == 0 else stop - start
        is_natural = current().b.is_non_negative(as_size(length))
        steps = iota(length if is_natural else on_host(max, length, 0))
        return (steps + start).astype(dtype)
    # NumPy takes the distance between the first two elements as the step.
    scalar = np.dtype(dtype).type
    first = on_host(scalar, start)
    distance = on_host(_distance, first, on_host(scalar, start + step))
    return iota(on_host(_arange_length, *bounds)).astype(dtype) * distance + first


def _distance(first: Any, second: Any) -> Any:
    return np.subtract(second, first)


@replaces(np.linspace)
@implements(np.linspace)
def _linspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
) -> Any:
    inexact = result_type(operand(start), operand(stop), 1.0)
    start, stop = (as_array(v).astype(inexact)[()] for v in (start, stop))
    gaps = num - 1 if endpoint else num
    step = (stop - start) / on_host(max, gaps, 1)
    index = iota(num)[(..., *[None] * step.ndim)]
    values = index.astype(inexact) * step + start
    if endpoint:
        values = np.where(index == on_host(max, gaps, 1), stop, values)
    if dtype is not None:
        values = (np.floor(values) if np.dtype(dtype).kind in "iu" else values).astype(dtype)
    return (values, step if gaps > 0 else math.nan) if retstep else values


@implements(np.logspace)
def _logspace(
    start: Any, stop: Any, num: Any = 50, endpoint: bool = True, base: Any = 10.0, dtype: Any = None
) -> Any:
    if np.ndim(base):
        refuse("fuser.jit has no logspace with several bases. Write base ** np.linspace(...).")
    values = np.power(base, _linspace(start, stop, num, endpoint))
    return values if dtype is None else values.astype(dtype)


@replaces(np.indices)
def _indices(dimensions: Any, dtype: Any = int, sparse: bool = False) -> Any:
    lines = [iota(size).astype(dtype) for size in dimensions]
    grids = np.meshgrid(*lines, indexing="ij", sparse=sparse)
    return grids if sparse else np.stack(grids)


class _Joiner:
    """`np.r_` and `np.c_`. Slices and directives are left to NumPy, and so to constants."""

    def __init__(self, original: Any, join: Callable[..., Any]) -> None:
        self._original, self._join = original, join

    def __getitem__(self, key: Any) -> Any:
        pieces = key if type(key) is tuple else (key,)
        if not arrays.holds_traced(pieces) or any(type(p) in (slice, str) for p in pieces):
            return self._original[key]
        dtype = result_type(*map(operand, pieces))
        return self._join([np.atleast_1d(as_array(piece)) for piece in pieces]).astype(dtype)


def _join_columns(pieces: list[Any]) -> Any:
    return np.concatenate([piece[:, None] if piece.ndim == 1 else piece for piece in pieces], -1)


replaces(np.r_)(_Joiner(np.r_, np.concatenate))
replaces(np.c_)(_Joiner(np.c_, _join_columns))


def _band(compare: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def band(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
        return compare(iota(N if M is None else M) - iota(N)[:, None], k).astype(dtype)

    return band


replaces(np.eye)(_band(operator.eq))
replaces(np.tri)(_band(operator.le))
replaces(np.identity)(lambda n, dtype=float: _band(operator.eq)(n, dtype=dtype))


def _scalar_type(kind: type) -> Callable[..., Any]:
    def make(*args: Any) -> Any:
        if not arrays.holds_traced(args):
            return kind(*args)
        if all(map(is_number, args)):
            return on_host(kind, *args)
        (value,) = args
        return as_array(value).astype(data_type(kind).numpy)[()]

    return make


for _kind in {np.dtype(code).type for code in "?bBhHiIlLqQefdFD"}:
    replaces(_kind)(_scalar_type(_kind))
