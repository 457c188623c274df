"""Python's own functions, as traced code gets them: they keep sizes and numbers symbolic."""

from __future__ import annotations

import cmath
import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from fuser.frontends.jit.arrays import Array, as_float, of_python_numbers
from fuser.frontends.jit.numbers import Counter, Number, example, is_number, on_host
from fuser.frontends.jit.registry import implements, replaces
from fuser.frontends.jit.trace import current

# Shorter loops fuse across their iterations. Longer ones share the kernels of one iteration.
MAX_FUSED_ITERATIONS = 8


class _LongRange:
    """A range that tells the trace where each iteration begins."""

    def __init__(self, values: range) -> None:
        self._values = values

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return range

    def __getattr__(self, name: str) -> Any:
        return getattr(self._values, name)

    def __len__(self) -> int:
        return len(self._values)

    def __eq__(self, other: object) -> bool:
        return self._values == other

    def __contains__(self, value: object) -> bool:
        return value in self._values

    def __getitem__(self, key: Any) -> Any:
        found = self._values[key]
        return _LongRange(found) if type(found) is range else found

    def __reversed__(self) -> Iterator[int]:
        return iter(_LongRange(self._values[::-1]))

    def __iter__(self) -> Iterator[int]:
        trace = current()
        trace.loops += 1
        try:
            for value in self._values:
                trace.cut()
                yield Counter(value)
        finally:
            trace.loops -= 1


@replaces(range)
@implements(range)
def _range(*bounds: Any) -> Iterable[int]:
    values = range(*bounds)
    return _LongRange(values) if values[MAX_FUSED_ITERATIONS:] else values


@replaces(enumerate)
def _enumerate(iterable: Iterable[Any], start: int = 0) -> Iterator[tuple[int, Any]]:
    for number, item in enumerate(iterable, start):
        yield Counter(number) if current().loops else number, item


@replaces(len)
def _len(value: Any) -> Any:
    return value.length() if type(value) is Array else len(value)


@replaces(type)
def _type(*args: Any) -> Any:
    return example(args[0]).__class__ if len(args) == 1 else type(*args)


def _extreme(builtin: Callable[..., Any], beats: Callable[..., Any]) -> Callable[..., Any]:
    def better(best: Any, other: Any) -> Any:
        return of_python_numbers(np.where(beats(other, best), other, best)[()], (best, other))

    def extreme(*args: Any, **options: Any) -> Any:
        if options:
            return builtin(*args, **options)
        values = args if len(args) != 1 else tuple(args[0])
        if len(values) > 1 and all(map(is_number, values)):
            return on_host(builtin, *values)
        if values and all(is_number(v) or (type(v) is Array and not v.ndim) for v in values):
            return functools.reduce(better, values)
        return builtin(values)

    return extreme


replaces(max)(_extreme(max, operator.gt))
replaces(min)(_extreme(min, operator.lt))


def _of_numbers(function: Callable[..., Any], ufunc: Any) -> Callable[..., Any]:
    """`ufunc` serves for a scalar that a kernel computes."""

    def call(*args: Any, **options: Any) -> Any:
        if Number in map(type, args) and all(map(is_number, args)):
            return on_host(function, *args, **options)
        computed = [v for v in args if type(v) is Array and not v.ndim]
        if computed and ufunc is not None and len(args) == ufunc.nin:
            floats = [v.astype(np.float64) if type(v) is Array else v for v in args]
            return as_float(value) if (value := ufunc(*floats)).dtype.kind == "f" else value
        if computed and function is float:
            return as_float(*args)
        return function(*args, **options)

    return call


_UFUNCS = {"pow": np.power, "atan2": np.arctan2, "floor": None, "ceil": None, "trunc": None} | {
    f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan")
}
for _module in (math, cmath):
    for _name, _function in vars(_module).items():
        if callable(_function) and not _name.startswith("_"):
            _ufunc = _UFUNCS.get(_name, getattr(np, _name, None)) if _module is math else None
            _is_alike = isinstance(_ufunc, np.ufunc) and _name not in ("remainder", "gcd", "lcm")
            replaces(_function)(_of_numbers(_function, _ufunc if _is_alike else None))
for _function in (int, float, complex):
    replaces(_function)(_of_numbers(_function, None))


@replaces(np.isscalar)
def _isscalar(element: Any) -> bool:
    return element.is_scalar if type(element) is Array else np.isscalar(example(element))
