"""What some instructions do, as plain functions."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from itertools import islice
from typing import Any


def make_tuple(*items: Any) -> tuple[Any, ...]:
    return items


def make_list(*items: Any) -> list[Any]:
    return list(items)


def make_set(*items: Any) -> set[Any]:
    return set(items)


def make_dict(*items: Any) -> dict[Any, Any]:
    return dict(zip(items[::2], items[1::2], strict=True))


def make_keyed_dict(*items: Any) -> dict[Any, Any]:
    return dict(zip(items[-1], items[:-1], strict=True))


def make_string(*parts: str) -> str:
    return "".join(parts)


def format_value(value: Any, *rest: Any) -> str:
    *spec, convert = rest
    return format(convert(value) if convert else value, *spec)


def get_slice(container: Any, start: Any, stop: Any) -> Any:
    return container[start:stop]


def set_slice(container: Any, start: Any, stop: Any, value: Any) -> None:
    container[start:stop] = value


def set_attribute(owner: Any, value: Any, name: str) -> None:
    setattr(owner, name, value)


def get_inherited(function: Any, kind: Any, owner: Any, name: str) -> Any:
    return getattr(function(kind, owner), name)


def get_special(manager: Any, name: str) -> Any:
    for kind in type(manager).__mro__:
        if name in vars(kind):
            found = vars(kind)[name]
            return found.__get__(manager, type(manager)) if hasattr(found, "__get__") else found
    raise TypeError(
        f"{type(manager).__name__!r} object does not support the context manager protocol"
    )


def enter(manager: Any) -> tuple[Any, Any]:
    begin, end = get_special(manager, "__enter__"), get_special(manager, "__exit__")
    return end, begin()


def iterate(iterable: Any) -> Any:
    """Unlike `iter`, this is known to begin a `for`."""
    return iter(iterable)


def holds(left: Any, right: Any, compare: Callable[[Any, Any], Any]) -> bool:
    return bool(compare(left, right))


def is_in(item: Any, container: Any, wanted: bool) -> bool:
    return (item in container) == wanted


def update_dict(built: dict[Any, Any], mapping: Any) -> None:
    built.update({**mapping})


def merge_keywords(built: dict[Any, Any], mapping: Any) -> None:
    for name, value in {**mapping}.items():
        if name in built:
            raise TypeError(f"got multiple values for keyword argument {name!r}")
        built[name] = value


def call_spread(function: Any, args: Any, keywords: Any = None) -> Any:
    return function(*args, **(keywords or {}))


def unpack(iterable: Any, before: int, after: int | None) -> tuple[Any, ...]:
    """With a count for `after`, what lies between the two makes a list."""
    items = [*iterable] if after is not None else [*islice(iterable, before + 1)]
    wanted = before + (after or 0)
    if len(items) < wanted:
        least = "" if after is None else "at least "
        raise ValueError(
            f"not enough values to unpack (expected {least}{wanted}, got {len(items)})"
        )
    if after is not None:
        end = len(items) - after
        return (*items[:before], items[before:end], *items[end:])
    if len(items) > wanted:
        raise ValueError(f"too many values to unpack (expected {wanted})")
    return tuple(items)


def load_module(level: int, names: tuple[str, ...] | None, name: str) -> Any:
    """The caller's globals say what a relative import is relative to."""
    return __import__(name, sys._getframe(1).f_globals, None, names or (), level)


def import_from(module: Any, name: str) -> Any:
    try:
        return getattr(module, name)
    except AttributeError:
        pass
    try:
        return importlib.import_module(f"{module.__name__}.{name}")
    except ModuleNotFoundError:
        raise ImportError(f"cannot import name {name!r} from {module.__name__!r}") from None
