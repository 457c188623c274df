"""Applies a rule, with NumPy as its judge.

NumPy makes the same call on tiny arrays. If it rejects the arguments' types, or gives another type,
dtype or rank than the rule does, the rule is not used.
"""

from __future__ import annotations

import functools
import itertools
import math
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fuser.frontends.jit import arrays
from fuser.frontends.jit.arrays import Array
from fuser.frontends.jit.numbers import PYTHON_DTYPES, example, is_number
from fuser.frontends.jit.rules.selections import Selection
from fuser.frontends.jit.trace import current, refuse
from fuser.ir import nodes
from fuser.ir.scalars import ONE, Scalar, variables_of

_BAD_SIGNATURE = re.compile(r"\(\) (got|takes|missing) ")
# An error that the tiny sizes, or the ones that fill the arrays, may have caused.
_MADE_UP = re.compile(
    r"\d|shape|size|length|equal|large|empty|divi[sd]|range|bins|samples|Singular|definite"
)
_LARGEST_INTEGER = 64
# NumPy's time for an op, and what fusing saves of its time for each element, in microseconds.
_OP, _ELEMENT = 0.4, 0.0002
_UNKNOWN_SIZE = 16


def apply(
    rule: Callable[..., Any], original: Any, args: Sequence[Any], options: dict[str, Any]
) -> Any:
    """`original` is None for a rule that settles its own types."""
    trace = current()
    first, leaves = len(trace.b.tensors), [*_leaves([*args, *options.values()])]
    try:
        result = _adopted(rule(*args, **options))
    except TypeError as error:
        if _BAD_SIGNATURE.search(str(error)):
            refuse(f"`{_name(original)}` has no rule for these arguments")
        raise
    _count_work(trace.b.tensors[first:])
    if original is None or not any(type(v) is Array for v in (*leaves, *_leaves(result))):
        return result
    mixed = {id(v): v.types for v in leaves if type(v) is Array and len(v.types) > 1}
    for types in itertools.product(*mixed.values()):
        chosen = dict(zip(mixed, types, strict=True))
        models: dict[int, Any] = {}
        tiny = functools.partial(_tiny, chosen, models)
        try:
            with warnings.catch_warnings(action="ignore"):
                theirs = original(*tiny(args), **tiny(options))
        except (ValueError, IndexError, ArithmeticError) as error:
            if mixed or not _MADE_UP.search(str(error)):
                refuse(_MIXED if mixed else f"NumPy may raise {type(error).__name__}: {error}")
            continue
        if not _agrees(result, theirs):
            refuse(_MIXED if mixed else f"`{_name(original)}` has no rule for these types")
        for pair in zip(_leaves(result), _leaves(theirs), strict=False):
            _match_memory(*pair, [(v, models[id(v)]) for v in leaves if id(v) in models])
    return result


_MIXED = (
    "a variable is a Python number in some turns and a NumPy scalar in others, and the two give "
    "results of different dtypes. Start it as a NumPy scalar"
)


def _match_memory(ours: Any, theirs: Any, operands: list[tuple[Array, Any]]) -> None:
    """A new array takes NumPy's layout, and must not be one that NumPy gives as a view."""
    if type(ours) is not Array or ours.is_scalar:
        return
    for operand, model in operands:
        if ours.memory in operand.memory.aliases:
            return
        if np.may_share_memory(theirs, model):
            refuse("NumPy gives a view here, and the rule a copy")
    # An axis that has one element in this call could be anywhere in another.
    is_clear = all(n > 1 or size is ONE for n, size in zip(theirs.shape, ours.extents, strict=True))
    is_dense = theirs.transpose(order := arrays.order_of(theirs)).flags.c_contiguous
    if is_clear and is_dense and not ours.window:
        ours.order = ours.memory.order = order
        ours.is_dense = True


def _name(original: Any) -> str:
    return str(getattr(original, "__name__", original))


def _leaves(value: Any) -> Iterator[Any]:
    if type(value) in (list, tuple):
        for item in value:
            yield from _leaves(item)
    elif type(value) is slice:
        yield from (value.start, value.stop, value.step)
    else:
        yield value


def _adopted(value: Any) -> Any:
    """A rule that was given only constants may have left the work to NumPy."""
    if type(value) in (list, tuple):
        return type(value)(map(_adopted, value))
    return arrays.constant(value) if type(value) is np.ndarray else value


def _tiny(chosen: dict[int, type], models: dict[int, Any], value: Any) -> Any:
    """Notes in `models` what stands for each array."""
    tiny = functools.partial(_tiny, chosen, models)
    if type(value) in (list, tuple):
        return type(value)(map(tiny, value))
    if type(value) is dict:
        return {name: tiny(item) for name, item in value.items()}
    if type(value) is slice:
        return slice(None, None, tiny(value.step))
    if type(value) is Selection:
        return np.ones([3] * value.ndim, value.dtype)
    if type(value) is Array and value.is_scalar:
        return chosen.get(id(value), next(iter(value.types)))(1)
    if type(value) is Array:
        dense = np.ones([_tiny_size(value.extents[dim]) for dim in value.order], value.dtype)
        return models.setdefault(id(value), dense.transpose(np.argsort(value.order)))
    held = example(value)
    is_large = isinstance(held, int | np.integer) and abs(int(held)) > _LARGEST_INTEGER
    return type(held)(3) if is_large else held


def _tiny_size(size: Scalar) -> int:
    return 3 if variables_of(size) else min(int(current().evaluate(size).real), 3)


def _agrees(ours: Any, theirs: Any) -> bool:
    if type(ours) in (list, tuple):
        is_alike = type(ours) is type(theirs)
        return is_alike and all(map(_agrees, ours, theirs))
    if type(ours) is Selection:
        return bool(ours.dtype == theirs.dtype)
    if type(ours) is not Array:
        return not is_number(ours) or type(example(ours)) is type(theirs)
    kind = type(theirs)
    if kind in PYTHON_DTYPES and ours.is_scalar and PYTHON_DTYPES[kind].numpy == ours.dtype:
        # As from `allclose`.
        ours.python_types = ours.python_types or frozenset([kind])
    if ours.python_types:
        return kind in ours.python_types
    return (
        isinstance(theirs, np.generic if ours.is_scalar else np.ndarray)
        and theirs.dtype == ours.dtype
        and theirs.ndim == ours.ndim
    )


def _count_work(tensors: Sequence[nodes.TensorView]) -> None:
    trace = current()
    largest = 0
    for tensor in tensors:
        if tensor.root and not isinstance(tensor.op, nodes.View | nodes.Input | nodes.Call):
            extents = (axis.extent for axis in tensor.root)
            sizes = (_UNKNOWN_SIZE if variables_of(n) else trace.evaluate(n).real for n in extents)
            largest = max(largest, int(math.prod(sizes)), 1)
    trace.ops += bool(largest)
    trace.work += _OP * bool(tensors) * (1 if largest else 0.2) + _ELEMENT * largest
