"""Tells the user's exceptions, which can arrive at any line, from those that the line raised.

A signal handler's `TimeoutError` is an `OSError`, so even a narrow `except` would take it for ours.
"""

from __future__ import annotations

import contextlib
import functools
import signal
import sys
import traceback
from collections.abc import Iterator
from types import FrameType

_OURS = {"fuser", "numpy", "sympy", "networkx", "jinja2", "cuda", "torch", *sys.stdlib_module_names}


def is_users(error: BaseException) -> bool:
    """Whether a signal handler, another thread or a filter of warnings raised it."""
    is_foreign = type(error).__module__.partition(".")[0] not in _OURS
    return is_foreign or isinstance(error, Warning) or is_interruption(error)


def is_interruption(error: BaseException) -> bool:
    if isinstance(error, TimeoutError) and error.errno is None:
        return True
    return any(_is_handler(frame) for frame, _ in traceback.walk_tb(error.__traceback__))


def _is_handler(frame: FrameType) -> bool:
    """A handler is given the frame that it interrupts. One that deletes that is still installed."""
    values = [each for v in frame.f_locals.values() for each in (v if type(v) is tuple else [v])]
    if frame.f_back and any(value is frame.f_back for value in values):
        return True
    handlers = map(signal.getsignal, signal.valid_signals())
    functions = (h.func if isinstance(h, functools.partial) else h for h in handlers)
    return any(getattr(function, "__code__", None) is frame.f_code for function in functions)


@contextlib.contextmanager
def ignoring(kind: type[Exception]) -> Iterator[None]:
    """`contextlib.suppress`, but for the user's exceptions."""
    try:
        yield
    except kind as error:
        if is_users(error):
            raise
