"""Identifiers that are unique as far as scopes need."""

from __future__ import annotations

import functools
import re
from collections.abc import Hashable, Iterator
from contextlib import contextmanager


@functools.lru_cache(maxsize=1024)
def _identifier(wish: str, reserved: re.Pattern[str]) -> str:
    stem = re.sub(r"[^A-Za-z0-9]+", "_", wish).strip("_")
    if stem[:1].isdigit():
        stem = f"v{stem}"
    return f"{stem}_" if reserved.fullmatch(stem) else stem


class Names:
    """No name hides another, and a name is free again when its scope ends."""

    def __init__(self, reserved: re.Pattern[str]) -> None:
        self._reserved = reserved
        self._names: dict[Hashable, str] = {}
        self._taken: set[str] = set()
        self._counters: dict[str, int] = {}
        # Those named in the innermost scope, each with the name that it took.
        self._scope: list[tuple[Hashable, str]] = []

    def __getitem__(self, owner: Hashable) -> str:
        return self._names[owner]

    def __contains__(self, owner: Hashable) -> bool:
        return owner in self._names

    def declare(self, owner: Hashable, wish: str) -> str:
        """Give `owner` a name like `wish`. An empty wish gives v0, v1 and so on."""
        name = stem = _identifier(wish, self._reserved)
        while not name or name in self._taken:
            number = self._counters.get(stem, 0)
            self._counters[stem] = number + 1
            name = f"{stem.rstrip('_')}_{number + 1}" if stem else f"v{number}"
        self._names[owner] = name
        self._taken.add(name)
        self._scope.append((owner, name))
        return name

    def lend(self, owner: Hashable, borrower: Hashable) -> None:
        """Let `borrower` go by the name of `owner` until this scope ends."""
        self._names[borrower] = self._names[owner]
        self._scope.append((borrower, ""))

    @contextmanager
    def scope(self) -> Iterator[None]:
        outer, counters = self._scope, dict(self._counters)
        self._scope = []
        yield
        for owner, name in self._scope:
            self._names.pop(owner, None)
            self._taken.discard(name)
        self._scope, self._counters = outer, counters
