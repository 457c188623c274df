"""`x[mask]`, whose length no kernel knows. It is kept as the whole of `x`, beside the mask.

That serves elementwise functions, reductions, and assignment through the same mask.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fuser.frontends.jit import arrays, numbers
from fuser.frontends.jit.arrays import Array, as_array
from fuser.frontends.jit.numbers import Traced
from fuser.frontends.jit.trace import current, prefer_numpy, refuse
from fuser.ir import views
from fuser.ir.nodes import TensorView
from fuser.ir.rewrite import are_alike

CAUSE = (
    "the size of x[mask] depends on data. It compiles if it only goes through elementwise "
    "functions, into a reduction or into `y[mask] = ...`. Otherwise write np.where(mask, a, b)"
)
# A selection computes every element, and NumPy only those that are chosen.
_CHEAP = frozenset(
    [
        ufunc
        for ufunc in arrays.UFUNCS.values()
        if ufunc not in (np.power, np.remainder, np.floor_divide)
    ]
    + [
        np.maximum,
        np.minimum,
        np.square,
        np.sqrt,
        np.sign,
        np.isnan,
        np.isfinite,
        np.floor,
        np.ceil,
    ]
)
_ELEMENTWISE = {np.where, np.clip, np.round, np.around, np.real, np.imag, np.angle, np.isclose}
_EXTREMES = {np.max, np.amax, np.min, np.amin}
_REDUCTIONS = {np.sum, np.prod, np.mean, np.var, np.std, np.any, np.all, *_EXTREMES}


class Selection(Traced):
    """Its first axis stands for all the axes of `mask`, which are the first of `values`."""

    __slots__ = ("mask", "step", "values")

    def __init__(self, values: Array, mask: TensorView, step: int | None = None) -> None:
        self.values, self.mask = values, mask
        # Where the mask was applied.
        self.step = current().step if step is None else step

    def like(self, values: Array) -> Selection:
        return Selection(values, self.mask, self.step)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    @property
    def ndim(self) -> int:
        return self.values.ndim - self.mask.ndim + 1

    def astype(self, *args: Any, **options: Any) -> Selection:
        return self.like(self.values.astype(*args, **options))

    def copy(self) -> Selection:
        return self.astype(self.dtype)

    def chosen(self) -> TensorView:
        """The mask, with an axis for each of the values'."""
        return views.unsqueeze(current().b, self.mask, range(1 - self.ndim, 0))

    def lines_up(self, mask: TensorView, ndim: int) -> bool:
        return self.ndim == ndim and are_alike(self.mask, mask)

    def refuse(self, *args: Any, **options: Any) -> NoReturn:
        refuse(CAUSE, self.step)

    def __getitem__(self, key: Any) -> Selection:
        first, *rest = key if type(key) is tuple and key else (key,)
        is_basic = all(e is None or type(e) is slice or type(e) is int for e in rest)
        if type(first) is not slice or arrays.holds_traced([first.start, first.stop, first.step]):
            self.refuse()
        if first != slice(None) or not is_basic:
            self.refuse()
        return self.like(self.values[(*[first] * self.mask.ndim, *rest)])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'numpy.ndarray' object has no attribute {name!r}")
        return getattr(np, name)(self) if name in ("real", "imag") else self.refuse()


arrays.define_operators(Selection)
_NEED_ELEMENTS = "len iter bool index int float complex array setitem"
for _name in _NEED_ELEMENTS.split():
    setattr(Selection, f"__{_name}__", Selection.refuse)


def find(values: Sequence[Any]) -> Selection | None:
    return next((value for value in values if type(value) is Selection), None)


def call(function: Callable[..., Any], args: Sequence[Any], options: dict[str, Any]) -> Any:
    """Call a ufunc or one of NumPy's functions, some argument of which is a selection."""
    first = find([*args, *options.values()])
    assert first is not None
    if function in _REDUCTIONS and args and args[0] is first and len(args) <= 2:
        return _reduce(function, *args, **options)
    is_ufunc = isinstance(function, np.ufunc) and function.nout == 1 and not function.signature
    if not is_ufunc and (function not in _ELEMENTWISE or (function is np.where and len(args) < 3)):
        first.refuse()
    is_square = function is np.power and type(args[1]) is int and args[1] == 2
    if is_ufunc and function not in _CHEAP and not is_square:
        prefer_numpy("costly math under a mask", first.step)
    # An element that is left out must raise no error.
    if function is np.power and not is_square and first.dtype.kind not in "fc":
        first.refuse()

    def whole(value: Any) -> Any:
        if type(value) is Selection:
            return value.values if value.lines_up(first.mask, first.ndim) else first.refuse()
        is_array = type(value) in (Array, np.ndarray, list, tuple)
        return first.refuse() if is_array and as_array(value).ndim >= first.ndim else value

    step = min(v.step for v in (*args, *options.values()) if type(v) is Selection)
    result = function(*map(whole, args), **{key: whole(value) for key, value in options.items()})
    return options["out"] if options.get("out") is not None else Selection(result, first.mask, step)


def _reduce(function: Callable[..., Any], x: Selection, axis: Any = None, **options: Any) -> Any:
    dims = normalize_axis_tuple(range(x.ndim) if axis is None else numbers.fixed(axis), x.ndim)
    inner = tuple(dim + x.mask.ndim - 1 for dim in dims if dim)
    if "out" in options or "where" in options:
        x.refuse()
    if 0 not in dims:
        return x.like(function(x.values, inner, **options))
    if options.get("keepdims") or (function in _EXTREMES and x.dtype.kind not in "iuf"):
        x.refuse()
    if function in _EXTREMES and "initial" not in options:
        current().b.require(as_array(np.any(Array(x.mask))).read(), "the mask is empty.")
        is_float, is_max = x.dtype.kind == "f", function in (np.max, np.amax)
        low, high = (
            (-np.inf, np.inf) if is_float else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        )
        options["initial"] = low if is_max else high
    return function(x.values, (*range(x.mask.ndim), *inner), where=Array(x.chosen()), **options)
