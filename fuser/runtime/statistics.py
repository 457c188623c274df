"""What the runtime has done in this process."""

from __future__ import annotations

import os
from dataclasses import dataclass

from fuser.runtime import _native
from fuser.runtime.process import locks

_compilations = 0


@dataclass(frozen=True)
class Stats:
    # Sources that this process has built. Those found in the cache do not count.
    compilations: int
    # Freed memory that is being kept for later results.
    pooled_bytes: int


def stats() -> Stats:
    """This process's `compilations`, and the `pooled_bytes` that it keeps for later results."""
    return Stats(_compilations, _native.pooled_bytes())


def count_compilation() -> None:
    global _compilations
    with locks.exclusive(Stats):
        _compilations += 1


def _start_child() -> None:
    global _compilations
    _compilations = 0


os.register_at_fork(after_in_child=_start_child)
