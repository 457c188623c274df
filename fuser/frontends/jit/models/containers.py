"""Items, lengths and truth: of tuples, lists and dicts, and of whatever else has them."""

from __future__ import annotations

import operator
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from fuser.dtypes import DataType
from fuser.frontends.jit import arrays, numbers
from fuser.frontends.jit.arrays import MOST_UNROLLED, Array
from fuser.frontends.jit.cpython import operations
from fuser.frontends.jit.cpython.instructions import NULL
from fuser.frontends.jit.models.objects import known, type_of
from fuser.frontends.jit.numbers import NEEDS_VALUE, Number, Traced, is_number, on_host
from fuser.frontends.jit.registry import IMPLEMENTATIONS, models
from fuser.frontends.jit.rules import judging, scalars
from fuser.frontends.jit.rules.selections import Selection
from fuser.frontends.jit.script import Test
from fuser.frontends.jit.trace import current, refuse
from fuser.frontends.jit.values import (
    Instance,
    Outer,
    Range,
    Virtual,
    is_data,
    is_real,
)
from fuser.ir.scalars import Constant, Scalar

_OF_TUPLES = (
    *("__getitem__", "__iter__", "__len__", "__contains__", "__reversed__", "__eq__", "__add__"),
    *("__radd__", "__mul__", "__rmul__", "__array__", "__array_ufunc__", "__array_function__"),
)


def call(function: Any, *args: Any) -> Any:
    return current().call(function, args, {})


def operand(value: Any) -> Any:
    """A value as rules take it."""
    value = known(value)
    if type(value) is slice:
        return slice(*operand((value.start, value.stop, value.step)))
    if (items := items_of(value)) is not None:
        return (list if type_of(value) is list else tuple)(map(operand, items))
    if type(value) is Range:
        return range(*numbers.fixed((value.start, value.stop, value.stride)))
    if isinstance(value, Virtual):
        value.refuse()
    if not isinstance(value, Traced) and not is_real(value):
        held = getattr(value, "value", value)
        kind = (
            f"array of dtype {held.dtype}"
            if type(held) is np.ndarray
            else f"`{type(held).__name__}`"
        )
        refuse(f"only Python can compute with this {kind}")
    return value


def items_of(value: Any) -> Sequence[Any] | None:
    """The items of a known list or tuple. A subclass counts if it changes nothing about them."""
    if type(value) in (tuple, list):
        items: Sequence[Any] = value
        return items
    if type(value) not in (Outer, Instance):
        return None
    kind = type_of(value)
    is_plain = issubclass(kind, tuple) and all(
        getattr(kind, name, None) is getattr(tuple, name, None)
        and hasattr(kind, name) == hasattr(tuple, name)
        for name in _OF_TUPLES
    )
    if not is_plain and kind is not list:
        return None
    return value.items if type(value) is Instance else current().outside.items(value)


def is_outer(value: Any, *kinds: type) -> bool:
    return type(value) is Outer and type(value.value) in kinds


def as_key(value: Any) -> Any:
    key = numbers.fixed(operand(value))
    return key if is_real(key) else refuse(NEEDS_VALUE)


def entries(value: Any) -> dict[Any, Any]:
    """Those of a dict."""
    value, outside = known(value), current().outside
    if type(value) is dict:
        return value
    if not is_outer(value, dict):
        refuse(f"only Python can list the keys of a `{type_of(value).__name__}`")
    keys = tuple(value.value)
    if outside.stores or len(keys) > MOST_UNROLLED or not all(type(k) in (str, int) for k in keys):
        refuse("only Python can list the keys of this dict")
    outside.script.require(outside.script.call(tuple, value.slot), Test.EQUALS, keys)
    if any(type(key) is int for key in keys):
        outside.script.require(
            outside.script.call(repr, outside.script.call(tuple, value.slot)),
            Test.EQUALS,
            repr(keys),
        )
    return {key: outside.item(value, key) for key in keys}


def entry_of(mapping: Any, key: Any) -> Any:
    """NULL if there is none."""
    key, outside = as_key(key), current().outside
    if type(mapping) is dict:
        return mapping.get(key, NULL)
    box = outside.assigned(mapping, key)
    return box.value if box else outside.entry(mapping, key, mapping)


def call_special(owner: Any, name: str, *args: Any) -> Any:
    """Call a method of a user's class, as an operator would. NULL if it has none."""
    found = current().outside.inherited(type_of(owner), name)
    if found is not NULL and type_of(found) is not types.FunctionType:
        refuse(f"only Python can call this `{name}`")
    return found if found is NULL else call(found, owner, *args)


@models(operator.getitem)
def get_item(container: Any, key: Any) -> Any:
    container = known(container)
    if isinstance(container, Traced):
        index = operand(key)
        # NumPy settles the layout of what an array of indices picks.
        picks = (
            e for e in (index if type(index) is tuple else [index]) if type(e) in (Array, list)
        )
        has_layout = getattr(container, "ndim", 0) > 1 and any(
            not arrays.is_scalar(e) for e in picks
        )
        judge = operator.getitem if has_layout else None
        return judging.apply(operator.getitem, judge, [container, index], {})
    if container is np.r_ or container is np.c_:
        return judging.apply(IMPLEMENTATIONS[container], container.__getitem__, [operand(key)], {})
    if type(container) is dict or is_outer(container, dict):
        found = entry_of(container, key)
        return refuse("a key is missing") if found is NULL else found
    if type(known(key)) is Array and (table := items_of(container)):
        return judging.apply(scalars.pick, None, [[*map(operand, table)], known(key)], {})
    if is_outer(container, list, tuple) and is_number(index := known(key)):
        slot = current().script.call(operator.getitem, container.slot, numbers.slot_of(index))
        name = None if type(index) is Number else index
        return container.part(slot, container.value[numbers.example(index)], name)
    if (items := items_of(container)) is not None:
        place = as_key(key)
        is_tuple = type(place) is slice and type_of(container) is not list
        return tuple(items[place]) if is_tuple else items[place]
    if type(container) is Range:
        refuse("only Python can subscript a range")
    if is_data(container):
        return container[as_key(key)]
    found = (
        call_special(container, "__getitem__", key)
        if type(container) in (Outer, Instance)
        else NULL
    )
    return refuse("only Python can subscript this") if found is NULL else found


@models(operator.setitem)
def _setitem(container: Any, key: Any, value: Any) -> None:
    container, outside = known(container), current().outside
    if isinstance(container, Traced):
        judging.apply(operator.setitem, None, [container, operand(key), operand(value)], {})
    elif type(container) in (list, dict):
        outside.before_changing(container)
        is_slice = type(container) is list and type(as_key(key)) is slice
        container[as_key(key)] = call(list, value) if is_slice else value
    elif is_outer(container, dict):
        hash(key := as_key(key))
        outside.assign(operator.setitem, container, key, value, lambda: entry_of(container, key))
    else:
        refuse(f"only Python can assign an item of a `{type_of(container).__name__}`")


models(operations.get_slice)(lambda owner, start, stop: get_item(owner, slice(start, stop)))
models(operations.set_slice)(lambda owner, a, z, value: _setitem(owner, slice(a, z), value))
for _maker in (slice, operations.make_tuple, operations.make_list):
    models(_maker)(_maker)
models(operations.make_dict)(lambda *v: dict(zip(map(as_key, v[::2]), v[1::2], strict=True)))
models(operations.make_keyed_dict)(operations.make_keyed_dict)


@models(len)
def length(value: Any) -> Any:
    value = known(value)
    if type(value) is Array:
        return value.length()
    if is_outer(value, list, tuple) or (is_outer(value, dict) and not current().outside.stores):
        return Number(len(value.value), current().script.call(len, value.slot))
    if type(value) is Range:
        return count_of(value)
    if type(value) is dict or is_outer(value, dict):
        return len(entries(value))
    if type(value) is Selection or (isinstance(value, Virtual) and type(value) is not Instance):
        value.refuse()
    items = value if is_data(value) else items_of(value)
    return refuse("only Python knows this length") if items is None else len(items)


def condition(value: Any) -> bool | Scalar:
    """Whether it is true: now, or in a kernel."""
    value = known(value)
    if type(value) is Array:
        holds = scalars.as_condition(value)
        return bool(holds.value) if isinstance(holds, Constant) else holds
    if type(value) is Range or is_outer(value, list, tuple, dict):
        return condition(length(value))
    if type(value) in (Outer, Instance):
        outside, kind = current().outside, type_of(value)
        if any(outside.inherited(kind, name) is not NULL for name in ("__bool__", "__len__")):
            refuse(f"only Python knows whether a `{kind.__name__}` is true")
        return True
    if isinstance(value, type) and type(value) is not type:
        refuse("only Python knows whether this class is true")
    return bool(value)


@models(bool, operator.truth)
def truth(value: Any = False) -> Any:
    value = known(value)
    if type(value) is Number:
        return on_host(bool, value)
    if type(value) is not Array:
        holds = condition(value)
        return holds if type(holds) is bool else arrays.scalar(holds, [bool])
    element = (value.reshape(())[()] if value.ndim else value).loose()
    is_bool = element.dtype is DataType.Bool
    return arrays.scalar(element if is_bool else current().b.pointwise("ne", element, 0), [bool])


models(operator.not_)(lambda value: call(operator.eq, truth(value), False))
models(operations.holds)(lambda left, right, compare: truth(call(compare, left, right)))


def condition_now(value: Any) -> bool:
    holds = condition(value)
    return holds if type(holds) is bool else refuse(NEEDS_VALUE)


def count_of(span: Range) -> Any:
    reach = span.stop if type(span.start) is int and not span.start else span.stop - span.start
    is_plain = type(span.stride) is int and span.stride == 1
    return call(max, reach if is_plain else -(-reach // span.stride), 0)
