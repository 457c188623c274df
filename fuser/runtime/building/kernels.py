"""Turns sources into loaded libraries: from this process, the disk cache or the compiler.

A source is built in at most two parts: the functions that its first call runs, and later the rest.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import marshal
import os
import weakref
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field, replace
from pathlib import Path

from fuser import settings
from fuser.errors import FuserError, ToolchainError
from fuser.plan import Source
from fuser.runtime import _native, statistics
from fuser.runtime.building import backlog
from fuser.runtime.building.cache import Cache, make_key
from fuser.runtime.building.toolchain import Toolchain
from fuser.runtime.process import container, locks
from fuser.runtime.process.interruptions import is_users

# Shared libraries of one source, each under the names of the functions that it leaves out.
Parts = dict[frozenset[str], bytes]

# Waits for what was started on a source ahead of time, if anything was.
Started = Callable[[Source], Parts]

_WHOLE: frozenset[str] = frozenset()
_MARSHAL_VERSION = 4
_serial_numbers = itertools.count(1)


class Library:
    """A shared library, unloaded when the last variant that uses it is gone."""

    def __init__(self, binary: bytes) -> None:
        # Loading our own copy means that the bytes we checked are the bytes that run, whatever
        # happens to the cache. The loader knows a library by its path and descriptors are
        # reused, so each path spells out a serial number in steps that lead nowhere.
        steps = "".join("./" if bit == "1" else "/" for bit in f"{next(_serial_numbers):b}")
        try:
            with open(_native.memory_file(), "wb") as file:
                file.write(binary)
                file.flush()
                folder = os.path.realpath("/proc/self/fd")
                self._handle = _native.open_library(f"{folder}/{steps}{file.fileno()}")
        except OSError as error:
            if is_users(error):
                raise
            raise ToolchainError(f"Cannot load a compiled kernel: {error}") from error

    def function(self, name: str) -> int:
        return _native.find_symbol(self._handle, name)


class Loaded:
    """What this process has loaded of one source."""

    def __init__(self) -> None:
        self._libraries: dict[frozenset[str], Library] = {}
        self.is_counted = False

    def add(self, parts: Parts) -> None:
        for omitted, binary in parts.items():
            if omitted not in self._libraries:
                self._libraries.setdefault(omitted, Library(binary))
                _recent.append(self)

    def lacks(self, names: Set[str]) -> bool:
        return bool(frozenset(names).intersection(*self._libraries))

    def function(self, name: str) -> tuple[int, Loaded] | None:
        for omitted, library in list(self._libraries.items()):
            if name not in omitted:
                return library.function(name), self
        return None


@dataclass(frozen=True)
class _Entry:
    """A source's place in the cache."""

    cache: Cache
    key: str
    source: Source = field(compare=False)
    toolchain: Toolchain = field(compare=False)

    @staticmethod
    def of(cache: Cache, source: Source, toolchain: Toolchain) -> _Entry:
        key = make_key(source.key, toolchain.command, toolchain.identity)
        return _Entry(cache, key, source, toolchain)

    def left_out(self, parts: Parts) -> frozenset[str]:
        return self.source.function_names.intersection(*parts)

    def read(self) -> Parts:
        stored = self.cache.read(f"kernels/{self.key}")
        parts: Parts = marshal.loads(stored) if stored else {}
        return parts

    def write(self, parts: Parts) -> None:
        self.cache.write(f"kernels/{self.key}", marshal.dumps(parts, _MARSHAL_VERSION))

    def compile(self, omitted: frozenset[str], processes: int) -> Parts:
        with locks.no_fork:
            from fuser.runtime.building.compiler import compile_library

        return {omitted: compile_library(self.source, self.toolchain, processes, omitted)}

    def completed(self, parts: Parts, processes: int) -> Parts:
        built = self.source.function_names - self.left_out(parts)
        return {**parts, **self.compile(built, processes)}

    def __call__(self, is_awaited: bool) -> None:
        """Complete the entry, as a job of the backlog."""

        def can_be_replaced() -> bool:
            return os.access(self.cache.root / "kernels" / self.key, os.W_OK)

        if not can_be_replaced():
            return
        command = self.toolchain.command if is_awaited else ("nice", *self.toolchain.command)
        entry = replace(self, toolchain=replace(self.toolchain, command=command))
        # A call that needs these functions will try again, and get the error.
        with self.cache.locked(self.key), contextlib.suppress(FuserError):
            if (parts := self.read()) and self.left_out(parts):
                parts = entry.completed(parts, processes=1)
                if can_be_replaced():
                    self.write(parts)


_loaded: weakref.WeakValueDictionary[tuple[Path, str], Loaded] = weakref.WeakValueDictionary()
# These outlive their variants, for definitions that are made afresh in a loop.
_recent: collections.deque[Loaded] = collections.deque(maxlen=64)


def load(
    sources: Sequence[Source],
    needed: Sequence[Set[str]],
    toolchain: Toolchain,
    started: Started | None,
) -> list[Loaded]:
    """Give a kernel for each source, with at least the functions that are `needed` of it.

    Those that must be compiled are compiled side by side.
    """
    cache = Cache.current()
    entries = [_Entry.of(cache, source, toolchain) for source in sources]
    wanted: dict[_Entry, set[str]] = {}
    for entry, names in zip(entries, needed, strict=True):
        wanted.setdefault(entry, set()).update(names or entry.source.function_names)
    with locks.exclusive(Loaded):
        kernels = {e: _loaded.setdefault((cache.root, e.key), Loaded()) for e in wanted}
    absent = [entry for entry, names in wanted.items() if kernels[entry].lacks(names)]
    for entry in absent:
        kernels[entry].add(entry.read())
    missing = [entry for entry in absent if kernels[entry].lacks(wanted[entry])]
    # The longest first, so that none is left to finish alone.
    missing.sort(key=lambda entry: -len(entry.source.text))
    backlog.run_in_parallel(
        lambda entry: _build(entry, kernels[entry], wanted[entry], len(missing), started), missing
    )
    for entry in absent:
        is_partial = kernels[entry].lacks(entry.source.function_names)
        if is_partial and (backlog.has_room() or entry in missing):
            backlog.add(entry)
    return [kernels[entry] for entry in entries]


def is_built(source: Source, toolchain: Toolchain) -> bool:
    entry = _Entry.of(Cache.current(), source, toolchain)
    return bool(entry.read())


def contents(source: Source, toolchain: Toolchain) -> bytes:
    """Give the bytes of one shared library with all of a source, without loading it."""
    entry = _Entry.of(Cache.current(), source, toolchain)
    with entry.cache.locked(entry.key):
        parts = entry.read()
        if _WHOLE not in parts:
            if not parts:
                statistics.count_compilation()
            entry.write(parts := entry.compile(_WHOLE, most_compilers()))
        return parts[_WHOLE]


def _build(
    entry: _Entry, kernel: Loaded, needed: Set[str], sources: int, started: Started | None
) -> None:
    """`sources` counts all that are being compiled, which share the cores."""
    with entry.cache.locked(entry.key):
        kernel.add(parts := entry.read())
        if not kernel.lacks(needed):
            return
        if started and not parts:
            kernel.add(parts := started(entry.source))
        if kernel.lacks(needed):
            processes = most_compilers() // sources
            if parts or kernel.is_counted or not backlog.has_room():
                parts = entry.completed(parts, processes)
            else:
                parts = entry.compile(entry.source.function_names - needed, processes)
        if not kernel.is_counted:
            kernel.is_counted = True
            statistics.count_compilation()
        entry.write(parts)
        kernel.add(parts)


def most_compilers() -> int:
    cores = container.usable_cpus()
    return min(cores, settings.num_threads() or settings.openmp_threads() or cores)
