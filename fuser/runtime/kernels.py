"""Turns sources into loaded libraries: from this process, the disk cache or the compiler."""

from __future__ import annotations

import collections
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

from fuser import settings
from fuser.errors import ToolchainError
from fuser.plan import Source
from fuser.runtime import _native, container, locks, statistics
from fuser.runtime.cache import Cache, make_key
from fuser.runtime.toolchain import Toolchain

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
            raise ToolchainError(f"Cannot load a compiled kernel: {error}") from error

    def function(self, name: str) -> tuple[int, Library]:
        return _native.find_symbol(self._handle, name), self


_loaded: weakref.WeakValueDictionary[tuple[Path, str], Library] = weakref.WeakValueDictionary()
# These outlive their variants, for definitions that are made afresh in a loop.
_recent: collections.deque[Library] = collections.deque(maxlen=64)


def load(sources: Sequence[Source], toolchain: Toolchain) -> list[Library]:
    """Give a library for each source. Those that must be compiled are compiled side by side."""
    cache = Cache.current()
    keys = [_key(source, toolchain) for source in sources]
    distinct = dict(zip(keys, sources, strict=True))
    libraries = {key: library for key in distinct if (library := _find(cache, key))}
    missing = [key for key in distinct if key not in libraries]
    # The longest first, so that none is left to finish alone.
    missing.sort(key=lambda key: -len(distinct[key].text))

    def build(key: str) -> None:
        with cache.locked(key):
            libraries[key] = _find(cache, key) or _open(
                cache, key, _compile(cache, key, distinct[key], toolchain, len(missing))
            )

    _run_in_parallel(build, missing)
    return [libraries[key] for key in keys]


def contents(source: Source, toolchain: Toolchain) -> bytes:
    """Give the bytes of a source's shared library, without loading it."""
    cache, key = Cache.current(), _key(source, toolchain)
    with cache.locked(key):
        return cache.read(f"kernels/{key}") or _compile(cache, key, source, toolchain)


def _key(source: Source, toolchain: Toolchain) -> str:
    return make_key(source.key, toolchain.command, toolchain.identity)


def _find(cache: Cache, key: str) -> Library | None:
    if library := _loaded.get((cache.root, key)):
        return library
    binary = cache.read(f"kernels/{key}")
    return None if binary is None else _open(cache, key, binary)


def _compile(
    cache: Cache, key: str, source: Source, toolchain: Toolchain, sources: int = 1
) -> bytes:
    """`sources` counts all that are being compiled, which share the cores."""
    with locks.no_fork:
        from fuser.runtime.compiler import compile_library

    cores = container.usable_cpus()
    allowed = min(cores, settings.num_threads() or settings.openmp_threads() or cores)
    binary = compile_library(source, toolchain, processes=allowed // sources)
    statistics.count_compilation()
    cache.write(f"kernels/{key}", binary)
    return binary


def _open(cache: Cache, key: str, binary: bytes) -> Library:
    library = _loaded[cache.root, key] = Library(binary)
    _recent.append(library)
    return library


def _run_in_parallel(function: Callable[[str], None], keys: list[str]) -> None:
    # concurrent.futures refuses work once the main thread has ended, though others may run on.
    remaining = iter(keys)
    errors: list[BaseException] = []

    def work() -> None:
        try:
            while not errors and (key := next(remaining, None)):
                function(key)
        except BaseException as error:
            errors.append(error)

    count = min(len(keys), container.usable_cpus()) if keys else 0
    threads = [threading.Thread(target=work, name="fuser-compile") for _ in range(count - 1)]
    for thread in threads:
        thread.start()
    work()
    for thread in threads:
        if not errors:
            thread.join()
    if errors:
        raise errors[0]
