"""Has CPython run the rest of a function, from any instruction.

A few instructions go in front of the function's own. They fill its variables and its stack, and
jump. So the rest runs at Python's speed, with its own handlers, lines and frame.
"""

from __future__ import annotations

import dis
import functools
import inspect
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any

from fuser.frontends.jit.cpython.instructions import NULL, VERSION, handlers, variable_names

# In a table of lines, the entry for one unit of code that has a line and no columns.
_LINE_ONLY = 0x80 | 13 << 3
_HAS_STARS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


class _Feed(threading.local):
    """A constant that gives the next value when negated. An argument would move the cells."""

    def __init__(self) -> None:
        self.values: list[Any] = []

    def __neg__(self) -> Any:
        return self.values.pop()


_feed = _Feed()


def _assemble(name: str, number: int = 0) -> bytes:
    opcode, sizes = dis.opmap[name], vars(dis)["_inline_cache_entries"]
    caches = sizes.get(name, 0) if VERSION >= (3, 13) else sizes[opcode]
    high = _assemble("EXTENDED_ARG", number >> 8) if number >> 8 else b""
    return high + bytes([opcode, number & 255]) + bytes(2 * caches)


def _groups(number: int) -> list[int]:
    """Of six bits, lowest first."""
    return [number & 63, *(_groups(number >> 6) if number >> 6 else ())]


def _varint(groups: list[int]) -> bytes:
    return bytes([*(group | 64 for group in groups[:-1]), groups[-1]])


def _line_entry(step: int) -> bytes:
    return bytes([_LINE_ONLY]) + _varint(_groups(-step << 1 | 1 if step < 0 else step << 1))


def _handler_entry(start: int, end: int, target: int, depth: int, lasti: bool) -> bytes:
    fields = start // 2, (end - start) // 2, target // 2, depth << 1 | lasti
    first, *rest = b"".join(_varint(_groups(field)[::-1]) for field in fields)
    return bytes([first | 0x80, *rest])


def _resumed(
    code: types.CodeType, offset: int, line: int, is_null: Sequence[bool], raises: bool
) -> types.CodeType:
    count = len(variable_names(code))
    fetch = _assemble("LOAD_CONST", len(code.co_consts)) + _assemble("UNARY_NEGATIVE")
    front = b"".join(fetch + _assemble("STORE_FAST", n) for n in range(count) if not is_null[n])
    # As in any function, this comes once the cells are there: a debugger may look from here on.
    front += _assemble("RESUME")
    front += b"".join(_assemble("PUSH_NULL") if null else fetch for null in is_null[count:])
    front += fetch + _assemble("RAISE_VARARGS", 1) if raises else b""
    # The jump is over the last of these, which only sets the line back.
    front += _assemble("JUMP_FORWARD", offset // 2 + 1) + _assemble("NOP")
    lines = _line_entry(line - code.co_firstlineno)
    lines += _line_entry(0) * (len(front) // 2 - 2) + _line_entry(code.co_firstlineno - line)

    shift = len(front)
    table: list[bytes] = []
    for start, end, target, *rest in handlers(code):
        if raises and start <= offset < end:
            table.insert(0, _handler_entry(0, shift, target + shift, *rest))
        table.append(_handler_entry(start + shift, end + shift, target + shift, *rest))
    return code.replace(
        co_code=front + code.co_code,
        co_consts=(*code.co_consts, _feed),
        co_linetable=lines + code.co_linetable,
        co_exceptiontable=b"".join(table),
        co_stacksize=code.co_stacksize + 2,
        co_flags=code.co_flags & ~_HAS_STARS,
        # `super()` reads the first variable, and only if that is an argument.
        co_argcount=int(bool(code.co_argcount) and not is_null[0]),
        co_posonlyargcount=0,
        co_kwonlyargcount=0,
    )


def resumer(
    code: types.CodeType, offset: int, line: int, is_null: Sequence[bool], raises: bool = False
) -> Callable[..., Any]:
    """Gives what takes a function of this code, its variables and its stack.

    That gives what runs the rest, which must be called next on this thread.
    If it `raises`, an exception follows those, and is raised as if by the instruction.
    """
    resumed = _resumed(code, offset, line, is_null, raises)

    def resume(function: types.FunctionType, *state: Any) -> Any:
        rest = types.FunctionType(resumed, function.__globals__, closure=function.__closure__)
        _feed.values += [value for value in reversed(state) if value is not NULL]
        return functools.partial(rest, *[None] * resumed.co_argcount)

    return resume


def _call(function: Any, args: Any, keywords: Any) -> Any:
    return function(*args, **keywords)


def caller_at(code: types.CodeType, line: int) -> types.CodeType:
    """The code of `_call`, as if it stood at this line. Tracebacks and warnings then show that."""
    units = len(_call.__code__.co_code) // 2
    return _call.__code__.replace(
        co_filename=code.co_filename,
        co_name=code.co_name,
        co_qualname=code.co_qualname,
        co_firstlineno=line,
        co_linetable=_line_entry(0) * units,
    )
