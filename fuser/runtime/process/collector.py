"""Has Python's cycle collector run seldom while a program is traced or compiled.

Those make objects by the million and drop few, so the collector would walk them again and again
for nothing. That is about a quarter of the time for a large program.
"""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Iterator

# No one else would choose this number, so a change that the program makes meanwhile shows.
_SELDOM = 200_003
_usual = 0


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Of pauses that overlap, the first to begin ends them all."""
    global _usual
    if not 0 < (threshold := gc.get_threshold()[0]) < _SELDOM:
        yield
        return
    try:
        _usual = threshold
        gc.set_threshold(_SELDOM)
        yield
    finally:
        _resume()


def _resume() -> None:
    if gc.get_threshold()[0] == _SELDOM:
        gc.set_threshold(_usual)


# The thread that would end the pause may not exist there.
os.register_at_fork(after_in_child=_resume)
