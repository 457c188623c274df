"""Locks between the threads of a process, which leave a forked child able to go on."""

from __future__ import annotations

import contextlib
import logging  # noqa: F401
import os
import threading
import weakref
from collections.abc import Hashable, Iterator

# `fork` waits for whoever holds this. It is for work that a child must not inherit half done,
# such as an import. Never wait for another lock or thread while holding it.
no_fork = threading.RLock()

_locks: weakref.WeakValueDictionary[Hashable, threading.RLock] = weakref.WeakValueDictionary()
_table_lock = threading.Lock()


@contextlib.contextmanager
def exclusive(key: Hashable) -> Iterator[None]:
    """Keep out other threads that give an equal key. A forked child starts with none held."""
    with _table_lock:
        lock = _locks.setdefault(key, threading.RLock())
    with lock:
        yield


def _start_child() -> None:
    global _table_lock
    _table_lock = threading.Lock()
    _locks.clear()
    no_fork.release()


# Handlers run newest first. `logging` is imported above so that a fork takes its lock only after
# ours: the libraries that a compile imports need it.
os.register_at_fork(
    before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=_start_child
)
