"""Kernels by name and key. A bundle's table in C follows the same rules.

A key spells the dtype of each tensor argument and the order of its axes in memory, outermost
first: `float32[0,1] float32[0]`. Such a tensor has no gaps. A fallback has no key.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from fuser.dtypes import DataType
from fuser.errors import DefinitionError, InputError
from fuser.runtime import _native
from fuser.runtime.process import locks

TARGETS = ("c", "cuda", "python")

_TENSOR = r"\s*(\w+)\[\s*(\d+(?:\s*,\s*\d+)*)?\s*\]\s*"


class NoKernelError(InputError):
    """Nothing that is registered under a name serves these arguments."""


class Dense(NamedTuple):
    """One tensor of a key."""

    dtype: DataType
    order: tuple[int, ...]


Key = tuple[Dense, ...]


def parse_key(text: str) -> Key:
    if not isinstance(text, str) or not re.fullmatch(f"(?:{_TENSOR})+", text):
        raise DefinitionError(
            f"{text!r} is no key. One reads like 'float32[0,1] int64[0]', and a fallback has none."
        )
    key = []
    for dtype, axes in re.findall(_TENSOR, text):
        order = tuple(map(int, axes.split(","))) if axes else ()
        if dtype not in _native.DTYPES:
            known = ", ".join(_native.DTYPES)
            raise DefinitionError(f"The key {text!r} has the dtype {dtype}. Choose from {known}.")
        if sorted(order) != list(range(len(order))):
            raise DefinitionError(f"In the key {text!r}, [{axes}] does not list each axis once.")
        key.append(Dense(DataType(dtype), order))
    return tuple(key)


def spell(tensors: Iterable[tuple[DataType, Sequence[int] | None]]) -> str:
    """A tensor with no order has gaps or repeats, and fits no key."""
    return " ".join(
        f"{dtype.value}[{'strided' if order is None else ','.join(map(str, order))}]"
        for dtype, order in tensors
    )


class Entry(NamedTuple):
    target: str
    key: Key | None
    handler: Callable[..., Any]


_entries: dict[str, tuple[Entry, ...]] = {}
_asked: dict[str, set[str]] = {}


def declare(name: str) -> None:
    with locks.exclusive(declare):
        if name in _entries:
            raise DefinitionError(
                f"There is an op named {name!r} already. Choose another name, or remove() that op."
            )
        _entries[name] = ()


def remove(name: str) -> None:
    with locks.exclusive(declare):
        del _entries[name]
        _asked.pop(name, None)


def asked_for(name: str) -> set[str]:
    """The attributes that an op's rule and handlers have asked for so far."""
    return _asked.setdefault(name, set())


def register(name: str, entry: Entry) -> None:
    with locks.exclusive(declare):
        if any(other[:2] == entry[:2] for other in _entries[name]):
            what = "a fallback" if entry.key is None else f"the key {spell(entry.key)!r}"
            raise DefinitionError(f"{name} has {what} for {entry.target!r} already.")
        _entries[name] += (entry,)


def entries(name: str, targets: Sequence[str]) -> list[Entry]:
    """Those of the first target come first."""
    known = _entries.get(name, ())
    return [entry for target in targets for entry in known if entry.target == target]


def find(name: str, targets: Sequence[str], fits: Callable[[Key], bool]) -> Entry | None:
    """The specialised kernel, else the fallback."""
    candidates = entries(name, targets)
    specialised = [entry for entry in candidates if entry.key is not None and fits(entry.key)]
    return next(iter(specialised or [entry for entry in candidates if entry.key is None]), None)


def no_kernel(where: str, name: str, target: str, wanted: str) -> NoKernelError:
    known = [
        f"{'a fallback' if entry.key is None else repr(spell(entry.key))} for {entry.target!r}"
        for entry in entries(name, TARGETS)
    ]
    return NoKernelError(
        f"{where}: {name} has no kernel for {wanted!r} on the target {target!r}, and no fallback. "
        f"It has {', '.join(known) or 'no kernel at all'}."
    )
