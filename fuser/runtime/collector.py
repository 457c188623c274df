"""Holds off Python's cycle collector while a program is traced or compiled.

Those make objects by the million and drop few, so the collector would walk them again and again
for nothing. That is about a third of the time for a large program.
"""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Iterator

_is_paused = False


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Of pauses that overlap, the first to begin ends them all."""
    global _is_paused
    if not gc.isenabled():
        yield
        return
    try:
        _is_paused = True
        gc.disable()
        yield
    finally:
        gc.enable()
        _is_paused = False


def _start_child() -> None:
    """The thread that would end the pause may not exist here."""
    global _is_paused
    if _is_paused:
        gc.enable()
        _is_paused = False


os.register_at_fork(after_in_child=_start_child)
