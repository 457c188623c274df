"""What a `for` can go over : ranges, arrays, short containers and their `zip`s."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fuser.frontends.jit import numbers
from fuser.frontends.jit.arrays import Array
from fuser.frontends.jit.cpython import operations
from fuser.frontends.jit.models.containers import (
    as_key,
    call,
    condition_now,
    count_of,
    entries,
    entry_of,
    get_item,
    is_outer,
    items_of,
    operand,
)
from fuser.frontends.jit.models.objects import known, type_of
from fuser.frontends.jit.registry import models
from fuser.frontends.jit.rules.selections import Selection
from fuser.frontends.jit.trace import Refusal, current, refuse
from fuser.frontends.jit.values import (
    Cursor,
    Generator,
    Instance,
    Iterator,
    Outer,
    Range,
    Virtual,
)


def _integer(value: Any) -> Any:
    value = known(value)
    if type(value) is Array and value.types == {int}:
        return value
    return value if type(numbers.example(value)) is int else call(operator.index, value)


@models(range)
def _range(*bounds: Any) -> Any:
    integers = [*map(_integer, bounds)]
    if all(type(each) is int for each in integers):
        return range(*integers)
    range(*[1] * len(integers))
    start, stop, stride = [0, *integers, 1] if len(integers) == 1 else [*integers, 1][:3]
    if type(stride) is Array:
        current().b.require(call(operator.ne, stride, 0).loose(), "the step of a range is 0.")
    elif stride == 0:
        raise ValueError("range() arg 3 must not be zero")
    return Range(start, stop, stride)


def _of_span(span: Range) -> Iterator:
    def item(position: Any) -> Any:
        offset = (
            position if type(span.stride) is int and span.stride == 1 else position * span.stride
        )
        return offset if type(span.start) is int and not span.start else span.start + offset

    return Iterator(lambda: count_of(span), item, span=span)


def take(value: Iterator | Generator) -> Any:
    """An iterator has a position, so only one consumer may have it."""
    regions = current().regions
    if value.is_taken or (regions and value.born < regions[-1].start):
        value.refuse()
    value.is_taken = True
    return value


def iterate(value: Any) -> Iterator:
    value = known(value)
    if type(value) is Cursor:
        return value.items
    if type(value) is Iterator:
        taken: Iterator = take(value)
        return taken
    if type(value) in (Range, range):
        return _of_span(
            value if type(value) is Range else Range(value.start, value.stop, value.step)
        )
    if type(value) is Array:
        rows = value.length()
        return Iterator(lambda: rows, functools.partial(get_item, value))
    if type(value) is Selection or (isinstance(value, Virtual) and type(value) is not Instance):
        value.refuse()
    if type(value) is dict or is_outer(value, dict):
        return over_dict(value, lambda key, _: key)
    items = tuple(value) if type(value) in (str, bytes, frozenset) else items_of(value)
    if items is None:
        cause = f"its items come from a `{type_of(value).__name__}`. Loop over a range or an array"
        raise Refusal(cause, is_secondary=True)
    return Iterator(lambda: len(items), items.__getitem__, is_computable=False)


def over_dict(mapping: Any, item: Callable[[Any, Any], Any]) -> Iterator:
    keys = [*entries(mapping)]

    def count() -> int:
        is_local = type(mapping) is dict
        if [*mapping] != keys if is_local else any(k not in keys for k in _assigned_keys(mapping)):
            refuse("a dict changes size during a loop")
        return len(keys)

    return Iterator(count, lambda n: item(keys[n], entry_of(mapping, keys[n])), is_computable=False)


def _assigned_keys(mapping: Outer) -> list[Any]:
    outside = current().outside
    return [key for key in list(outside.stores) if outside.assigned(mapping, key)]


@models(operations.iterate)
def _begin_loop(value: Any) -> Any:
    return value if type(value) is Cursor else Cursor(iterate(value))


@models(enumerate)
def _enumerate(iterable: Any, start: Any = 0) -> Iterator:
    inner, first = iterate(iterable), _integer(start)
    return Iterator(
        inner.count,
        lambda n: (first + n, inner.item(n)),
        inner.is_computable,
        runs_code=inner.runs_code,
    )


@models(zip)
def _zip(first: Any, *others: Any, strict: Any = False) -> Iterator:
    parts = [*map(iterate, (first, *others))]
    if others and any(part.runs_code for part in parts):
        refuse("only Python knows how many items `zip` takes from a `map`")
    if condition_now(strict) and not all(
        condition_now(p.count() == parts[0].count()) for p in parts
    ):
        raise ValueError("zip() was given iterables of several lengths")
    return Iterator(
        lambda: call(min, [part.count() for part in parts]),
        lambda n: tuple(part.item(n) for part in parts),
        all(part.is_computable for part in parts),
        runs_code=parts[0].runs_code,
    )


@models(reversed)
def _reversed(sequence: Any) -> Iterator:
    if type(known(sequence)) in (Iterator, frozenset):
        raise TypeError("an iterator cannot be reversed")
    inner = iterate(sequence)
    count = inner.count()
    if inner.span and type(inner.span.stride) is int and inner.span.stride == 1:
        return _of_span(Range(inner.span.stop - 1, inner.span.start - 1, -1))
    return Iterator(lambda: count, lambda n: inner.item(count - 1 - n), inner.is_computable)


@models(map)
def _map(function: Any, *iterables: Any) -> Iterator:
    inner = _zip(*iterables)
    return Iterator(
        inner.count, lambda n: call(function, *inner.item(n)), inner.is_computable, runs_code=True
    )


@models(itertools.product)
def _product(*iterables: Any, repeat: Any = 1) -> Iterator:
    # It takes all their items at once, so none may be changed or computed later.
    parts = [
        iterate(each if type(known(each)) in (Range, range) else call(tuple, each))
        for each in iterables
    ]
    if as_key(repeat) < 0:
        raise ValueError("repeat argument cannot be negative")
    parts *= as_key(repeat)
    counts = [part.count() for part in parts]

    def item(position: Any) -> tuple[Any, ...]:
        items = []
        for part, count in zip(parts[::-1], counts[::-1], strict=True):
            is_computed = type(position) is Array
            count = count if is_computed else operator.index(count)
            position, place = position // count, position % count
            items.append(part.item(place))
        return tuple(items[::-1])

    return Iterator(lambda: math.prod(counts), item, all(part.is_computable for part in parts))


@models(np.ndindex)
def _ndindex(*shape: Any) -> Iterator:
    sizes = operand(shape)
    sizes = sizes[0] if len(sizes) == 1 and type(sizes[0]) is tuple else sizes
    if any(condition_now(size < 0) for size in sizes):
        raise ValueError("negative dimensions are not allowed")
    return _product(*map(_range, sizes))
