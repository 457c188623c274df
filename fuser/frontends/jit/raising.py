"""The errors and warnings that the callers of a jitted function see."""

from __future__ import annotations

import dis
import functools
import traceback
from typing import Any

from fuser.errors import InputError, SourceLine

# Tests set this, so that a fault of the compiler is not made good by Python.
IS_DEBUGGING = False
_RAISE = dis.opmap["RAISE_VARARGS"]


@functools.cache
def _also_ours(kind: type[Exception]) -> type[Exception]:
    def reduce(self: Exception) -> tuple[Any, ...]:
        return _made, (kind, self.args)

    return type(kind.__name__, (kind, InputError), {"__reduce__": reduce, "__module__": "fuser"})


def _made(kind: Any, args: tuple[Any, ...]) -> Exception:
    return _also_ours(kind)(*args)


def as_ours(error: BaseException) -> BaseException:
    """NumPy's error about a size or an index, as a `FuserError` too, which names the line."""
    if type(error) not in (ValueError, IndexError) or len(error.args) != 1:
        return error
    frames = [*traceback.walk_tb(error.__traceback__)]
    last, _ = frames[-1]
    is_users = not last.f_globals.get("__name__", "").startswith(("numpy", "fuser"))
    if is_users and last.f_code.co_code[last.f_lasti] == _RAISE:
        return error
    lines = (
        SourceLine(frame.f_code.co_filename, line)
        for frame, line in reversed(frames)
        if not frame.f_globals.get("__name__", "").startswith(("numpy", "scipy", "fuser"))
    )
    where = next(lines, None)
    ours = _made(type(error), (f"{where}: {error}" if where else str(error),))
    return ours.with_traceback(error.__traceback__)
