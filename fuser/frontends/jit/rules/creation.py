"""Functions that make arrays, whose sizes and values may be known only at run time."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fuser.frontends.jit import arrays
from fuser.frontends.jit.arrays import Array, Order, as_array
from fuser.frontends.jit.numbers import as_size, is_number, on_host
from fuser.frontends.jit.registry import implements
from fuser.frontends.jit.rules.shapes import as_shape
from fuser.frontends.jit.rules.ufuncs import as_tensor, convert, filler, operand, result_type
from fuser.frontends.jit.trace import current, data_type, refuse
from fuser.ir import views


def _order(order: str | None, x: Array) -> Order:
    forward = tuple(range(x.ndim))
    if order not in ("C", "F", "A", "K", None):
        refuse(f"the order {order!r} has no rule")
    if order == "F" or (order == "A" and x.is_dense and x.order == forward[::-1]):
        return forward[::-1]
    return x.order if order in ("K", None) else forward


@implements(np.full)
def _full(
    shape: Any,
    fill_value: Any,
    dtype: Any = None,
    order: str = "C",
    *,
    device: Any = None,
    like: Any = None,
) -> Array:
    b, extents = current().b, [as_size(size) for size in as_shape(shape)]
    value = convert(fill_value, result_type(operand(fill_value)) if dtype is None else dtype)
    if is_number(fill_value):
        array = Array(views.full(b, extents, value, value.dtype))
    else:
        array = Array(views.expand(b, value, extents, "full"))
    array.order = array.memory.order = _order(order, array)
    return array


@implements(np.full_like)
def _full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: str = "K",
    *,
    shape: Any = None,
    device: Any = None,
) -> Array:
    x = as_array(a)
    dtype = x.dtype if dtype is None else dtype
    array = _full(x.shape if shape is None else shape, fill_value, dtype)
    array.order = array.memory.order = _order(order, x if x.ndim == array.ndim else array)
    return array


def _filled(value: int) -> Callable[..., Array]:
    def filled(shape: Any, dtype: Any = None, order: str = "C", **options: Any) -> Array:
        return _full(shape, value, float if dtype is None else dtype, order, **options)

    return filled


def _filled_like(value: int) -> Callable[..., Array]:
    return lambda a, *args, **options: _full_like(a, value, *args, **options)


implements(np.zeros, np.empty)(_filled(0))
implements(np.ndarray)(lambda shape, dtype=None: _filled(0)(shape, dtype))
implements(np.ones)(_filled(1))
for _value, _functions in (0, (np.zeros_like, np.empty_like)), (1, (np.ones_like,)):
    implements(*_functions)(_filled_like(_value))


@implements(np.array)
def _array(
    object: Any, dtype: Any = None, *, copy: Any = True, order: Any = "K", ndmin: int = 0
) -> Any:
    if not arrays.holds_traced(object):
        return arrays.constant(np.array(object, dtype, order=order, ndmin=ndmin))
    if type(object) in (list, tuple) and dtype is not None:
        object = np.stack(
            [filler(v, dtype) if arrays.is_scalar(v) else _array(v, dtype) for v in object]
        )
    x = as_array(object)
    dtype = x.dtype if dtype is None else np.dtype(dtype)
    wanted = _order(order, x)
    is_new = copy or x.is_scalar or dtype != x.dtype
    if not is_new and order not in ("K", "A", None) and not x.is_dense:
        # NumPy copies it only if it has gaps, which depends on its sizes.
        return Array(x.read(), wanted, x.memory.twin(x.read()))[(*[None] * (ndmin - x.ndim), ...)]
    if is_new or not (order in ("K", "A", None) or x.is_dense_in(wanted)):
        if copy is False:
            raise ValueError("Unable to avoid copy while creating an array as requested.")
        source = object if is_number(object) else x
        x = Array(as_tensor(convert(source, dtype)), wanted)
    return x[(*[None] * (ndmin - x.ndim), ...)] if ndmin > x.ndim else x


@implements(np.asarray, np.asanyarray)
def _asarray(
    a: Any, dtype: Any = None, order: Any = None, *, copy: Any = None, device: Any = None
) -> Any:
    return _array(a, dtype, copy=copy, order=order)


implements(np.ascontiguousarray)(
    lambda a, dtype=None: _array(a, dtype, copy=None, order="C", ndmin=1)
)
implements(np.asfortranarray)(lambda a, dtype=None: _array(a, dtype, copy=None, order="F", ndmin=1))
implements(np.copy)(lambda a, order="K": _array(a, order=order))
implements(np.astype)(lambda x, dtype, copy=True: x.astype(dtype, copy=copy))


def iota(length: Any) -> Array:
    return Array(current().b.iota(as_size(length)))


def _arange_length(start: Any, stop: Any, step: Any) -> int:
    if not math.isfinite(step):
        raise ValueError("the step is not finite")
    return max(math.ceil(float((stop - start) / step)), 0)


@implements(np.arange)
def _arange(start: Any = None, stop: Any = None, step: Any = None, dtype: Any = None) -> Any:
    if stop is None or start is None:
        start, stop = 0, start if stop is None else stop
    step = 1 if step is None else step
    bounds = start, stop, step
    kinds = [arrays.types_of(bound) for bound in bounds]
    if dtype is None:
        dtype = np.result_type(np.int64, *(kind for each in kinds for kind in each))
    if all(each <= {int, np.int64, np.int32} for each in kinds) and type(step) is int and step == 1:
        length = stop if type(start) is int and start == 0 else stop - start
        is_natural = current().b.is_non_negative(as_size(length))
        if np.dtype(dtype).kind in "iu":
            filler(start, dtype)
        steps = iota(length if is_natural else on_host(max, on_host(int, length), 0))
        return (steps + start).astype(dtype)
    # NumPy takes the distance between the first two elements as the step.
    scalar = np.dtype(dtype).type
    first = on_host(scalar, start)
    distance = on_host(_distance, first, on_host(scalar, start + step))
    return iota(on_host(_arange_length, *bounds)).astype(dtype) * distance + first


def _distance(first: Any, second: Any) -> Any:
    return np.subtract(second, first)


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
        refuse("`logspace` has no rule for several bases")
    values = np.power(base, _linspace(start, stop, num, endpoint))
    return values if dtype is None else values.astype(dtype)


@implements(np.indices)
def _indices(dimensions: Any, dtype: Any = int, sparse: bool = False) -> Any:
    lines = [iota(size).astype(dtype) for size in dimensions]
    grids = np.meshgrid(*lines, indexing="ij", sparse=sparse)
    return grids if sparse else np.stack(grids)


def _joiner(join: Callable[..., Any]) -> Callable[..., Any]:
    """The subscript of `np.r_` or `np.c_`."""

    def joined(key: Any) -> Any:
        pieces = key if type(key) is tuple else (key,)
        if any(type(piece) in (slice, str) for piece in pieces):
            refuse("`r_` and `c_` have no rule for slices and directives")
        dtype = result_type(*map(operand, pieces))
        return join([np.atleast_1d(Array(as_tensor(convert(p, dtype)))) for p in pieces])

    return joined


def _join_columns(pieces: list[Any]) -> Any:
    return np.concatenate([piece[:, None] if piece.ndim == 1 else piece for piece in pieces], -1)


implements(np.r_)(_joiner(np.concatenate))
implements(np.c_)(_joiner(_join_columns))


def _band(compare: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def band(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
        return compare(iota(N if M is None else M) - iota(N)[:, None], k).astype(dtype)

    return band


implements(np.eye)(_band(operator.eq))
implements(np.tri)(_band(operator.le))
implements(np.identity)(lambda n, dtype=float: _band(operator.eq)(n, dtype=dtype))


def _scalar_type(kind: type) -> Callable[..., Any]:
    def make(*args: Any) -> Any:
        if all(map(is_number, args)):
            return on_host(kind, *args)
        (value,) = args
        if type(value) is Array and value.dtype == kind and not value.is_scalar and value.ndim:
            return value
        return as_array(value).astype(data_type(kind).numpy)[()]

    return make


for _kind in {np.dtype(code).type for code in "?bBhHiIlLqQefdFD"}:
    implements(_kind)(_scalar_type(_kind))
