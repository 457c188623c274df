"""The memory that fuser keeps between calls."""

from __future__ import annotations

from collections.abc import Callable

from fuser.runtime import _native

# Each frees what a front end keeps besides the pool.
keepers: list[Callable[[], None]] = []


def empty_pool() -> None:
    """Give back all memory that no result uses."""
    for free in keepers:
        free()
    _native.empty_pool()
