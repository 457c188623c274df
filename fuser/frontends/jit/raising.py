"""The errors and warnings that the callers of a jitted function see."""

from __future__ import annotations

import dis
import functools
import re
import sys
import traceback
import warnings
from typing import Any

from fuser.errors import InputError, SourceLine
from fuser.ir.lines import PACKAGE

# Tests set this, so that a fault of the compiler is not made good by Python.
IS_DEBUGGING = False
_SIZES = re.compile("out of bounds|shape|size|dimension|broadcast|empty|read-only")
_RAISE = dis.opmap["RAISE_VARARGS"]


@functools.cache
def _also_ours(kind: type[Exception]) -> type[Exception]:
    def reduce(self: Exception) -> tuple[Any, ...]:
        return _made, (kind, self.args)

    return type(kind.__name__, (kind, InputError), {"__reduce__": reduce, "__module__": "fuser"})


def _made(kind: Any, args: tuple[Any, ...]) -> Exception:
    return _also_ours(kind)(*args)


def is_about_sizes(error: BaseException) -> bool:
    """Whether it is one of NumPy's about a size or an index, and not the user's own."""
    if type(error) not in (ValueError, IndexError) or not _SIZES.search(str(error)):
        return False
    *_, (last, _) = traceback.walk_tb(error.__traceback__)
    is_users = not last.f_globals.get("__name__", "").startswith(("numpy", "fuser"))
    return not is_users or last.f_code.co_code[last.f_lasti] != _RAISE


def as_ours(error: BaseException) -> BaseException:
    """The same, as a `FuserError` too, which names the line."""
    frames = [*traceback.walk_tb(error.__traceback__)]
    lines = (
        SourceLine(frame.f_code.co_filename, line)
        for frame, line in reversed(frames)
        if not frame.f_globals.get("__name__", "").startswith(("numpy", "scipy", "fuser"))
    )
    where = next(lines, None)
    ours = _made(type(error), (f"{where}: {error}" if where else str(error),))
    return ours.with_traceback(error.__traceback__)


def warn(message: Any, category: Any = None, stacklevel: int = 1, *rest: Any, **more: Any) -> None:
    """`warnings.warn`, but the frames between a jitted function and its caller do not count."""
    frame, level, left = sys._getframe(1), 2, stacklevel - 1
    while left > 0 and frame.f_back:
        frame, level = frame.f_back, level + 1
        path = frame.f_code.co_filename
        # A first call comes by way of Dynamo, if that is imported.
        left -= not path.startswith(PACKAGE) and not path.endswith("_dynamo/eval_frame.py")
    warnings.warn(message, category, level + max(left, 0), *rest, **more)
