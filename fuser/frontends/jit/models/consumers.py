"""Functions and methods that take all the items of an iterable."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fuser.frontends.jit.arrays import MOST_UNROLLED, Array
from fuser.frontends.jit.cpython import operations
from fuser.frontends.jit.cpython.instructions import NULL
from fuser.frontends.jit.models.containers import (
    as_key,
    call,
    condition_now,
    entries,
    entry_of,
    items_of,
    operand,
    truth,
)
from fuser.frontends.jit.models.iterators import iterate, over_dict, take
from fuser.frontends.jit.models.objects import known, type_of
from fuser.frontends.jit.numbers import NEEDS_VALUE, is_number, on_host
from fuser.frontends.jit.registry import models
from fuser.frontends.jit.rules import judging, scalars
from fuser.frontends.jit.trace import current, refuse
from fuser.frontends.jit.values import (
    Box,
    Closure,
    Generator,
    Instance,
    Iterator,
    Outer,
    is_data,
)


def each(iterable: Any, consume: Callable[[Any], None], may_repeat: bool = False) -> None:
    """If it `may_repeat`, `consume` keeps its state in boxes, and can be the body of a loop."""
    iterable = known(iterable)
    if type(iterable) is Generator:
        take(iterable).run(consume)
        return
    items = iterate(iterable)
    if may_repeat and items.is_computable and not _is_short(items.count()):
        items.is_taken = False
        call(Closure(_yield_each.__code__, {}), items).run(consume)
        return
    position = 0
    while position < _fixed_count(items):
        consume(items.item(position))
        position += 1


def _yield_each(items: Any) -> Any:
    """This is interpreted, so its loop compiles as any other does."""
    for item in items:  # noqa: UP028
        yield item


def _is_short(count: Any) -> bool:
    return type(count) is int and count <= MOST_UNROLLED


def _fixed_count(items: Iterator) -> int:
    count = items.count()
    if type(count) is Array or count > MOST_UNROLLED:
        refuse(f"more than {MOST_UNROLLED} items would be listed. Work on the array as a whole")
    return operator.index(count)


@models(list)
def to_list(iterable: Any = ()) -> list[Any]:
    if type(known(iterable)) in (list, tuple):
        return list(known(iterable))
    items: list[Any] = current().outside.made([])

    def append(item: Any) -> None:
        current().outside.before_changing(items)
        items.append(item)

    each(iterable, append)
    return items


@models(tuple)
def _tuple(iterable: Any = ()) -> Any:
    return iterable if type_of(iterable) is tuple else tuple(to_list(iterable))


models(operations.unpack)(
    lambda items, *counts: tuple(
        map(current().outside.made, operations.unpack(to_list(items), *counts))
    )
)


@models(dict)
def to_dict(source: Any = (), /, **keywords: Any) -> dict[Any, Any]:
    if type_of(source) is dict:
        return {**entries(source), **keywords}
    if type(known(source)) in (Outer, Instance) and items_of(known(source)) is None:
        refuse("only Python can make a dict of this")
    return {as_key(key): value for key, value in map(to_list, to_list(source))} | keywords


def _fold(iterable: Any, first: Any, combine: Callable[[Any, Any], Any]) -> Any:
    total = Box(first)
    each(
        iterable,
        lambda item: total.set(item if total.value is NULL else combine(total.value, item)),
        True,
    )
    return total.value


@models(sum)
def _sum(iterable: Any, start: Any = 0) -> Any:
    if type_of(start) in (str, bytes):
        raise TypeError("sum() can't sum strings")
    items = items_of(known(iterable))
    if (
        items
        and all(is_number(known(item)) for item in (start, *items))
        and float in map(type_of, items)
    ):
        # From 3.12 on, Python's own is more exact than adding one by one.
        return on_host(_total, known(start), *map(known, items))
    return _fold(iterable, start, functools.partial(call, operator.add))


def _total(start: Any, *items: Any) -> Any:
    return sum(items, start)


models(math.prod)(
    lambda items, *, start=1: _fold(items, start, functools.partial(call, operator.mul))
)


@models(functools.reduce)
def _reduce(function: Any, iterable: Any, initial: Any = NULL) -> Any:
    total = _fold(iterable, initial, functools.partial(call, function))
    return refuse("there is nothing to reduce") if total is NULL else total


def _extreme(builtin: Any) -> Callable[..., Any]:
    def better(best: Any, other: Any) -> Any:
        return judging.apply(scalars.extreme, None, [operand(best), operand(other), builtin], {})

    def extreme(*args: Any) -> Any:
        best = _fold(args[0] if len(args) == 1 else args, NULL, better)
        return refuse(f"`{builtin.__name__}` is given nothing") if best is NULL else best

    return extreme


class _Settled(Exception):
    pass


def _logical(decisive: bool) -> Callable[[Any], Any]:
    def logical(iterable: Any) -> Any:
        if type(known(iterable)) is Array and known(iterable).ndim == 1:
            return truth(call(np.any if decisive else np.all, iterable))

        def consume(item: Any) -> None:
            if current().regions[depth:]:
                refuse(NEEDS_VALUE)
            if condition_now(item) == decisive:
                raise _Settled

        depth = len(current().regions)
        try:
            each(iterable, consume)
        except _Settled:
            return decisive
        return not decisive

    return logical


models(max)(_extreme(max))
models(min)(_extreme(min))
models(any)(_logical(True))
models(all)(_logical(False))


def call_method(owner: Any, name: str, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """One of a tuple, a list or a dict."""
    kind = type_of(owner)
    if kind is dict and name in ("get", "keys", "values", "items") and not keywords:
        if name == "get":
            key, default = (*args, None) if len(args) == 1 else args
            return default if (found := entry_of(owner, key)) is NULL else found
        view = {"keys": lambda k, v: k, "values": lambda k, v: v, "items": lambda k, v: (k, v)}
        return over_dict(owner, view[name])
    if name == "copy" and not args:
        return call(kind, owner)
    if type(owner) in (list, dict) and name in _CHANGES and len(args) <= len(_CHANGES[name]):
        converted = [convert(arg) for convert, arg in zip(_CHANGES[name], args, strict=False)]
        current().outside.before_changing(owner)
        return getattr(owner, name)(*converted, **keywords)
    if is_data(owner) and is_data(tuple(map(known, args))):
        return getattr(owner, name)(*map(known, args))
    refuse(f"only Python can call `{kind.__name__}.{name}` here" + _FIXES.get(name, ""))


def _same(value: Any) -> Any:
    return value


_FIXES = {"append": ". Fill an array instead"}
# Methods that look at no value but for keys, with what to make of each argument.
_CHANGES: dict[str, tuple[Callable[[Any], Any], ...]] = {
    **{"append": (_same,), "extend": (to_list,), "insert": (as_key, _same), "pop": (as_key, _same)},
    **{"update": (to_dict,), "setdefault": (as_key, _same), "reverse": (), "clear": ()},
}
models(list.append)(lambda owner, item: call_method(known(owner), "append", [item], {}))
models(list.extend)(lambda owner, items: call_method(known(owner), "extend", [items], {}))
models(operations.update_dict)(
    lambda built, more: call_method(built, "update", [entries(more)], {})
)
models(operations.merge_keywords)(
    lambda built, more: operations.merge_keywords(built, entries(more))
)
models(operations.call_spread)(
    lambda function, args, keywords=None: current().call(
        function, to_list(args), {} if keywords is None else dict(entries(keywords))
    )
)
