"""Questions about functions and their code."""

from __future__ import annotations

import dis
import functools
import types
from collections.abc import Iterator
from typing import Any

from fuser.frontends.jit.script import ABSENT


@functools.lru_cache(maxsize=256)
def _callee_offsets(code: types.CodeType) -> frozenset[int]:
    """Where code loads what it calls. In the source, a call begins where its callee does."""
    starts = [(line, column) for line, _, column, _ in code.co_positions()]
    calls = {
        starts[each.offset // 2]
        for each in dis.get_instructions(code)
        if each.opname in ("CALL", "CALL_KW", "CALL_FUNCTION_EX")
    }
    return frozenset(2 * n for n, at in enumerate(starts) if at in calls and at[1] is not None)


def is_calling(frame: types.FrameType) -> bool:
    """Whether the frame is about to call the value that it is looking up."""
    return frame.f_lasti in _callee_offsets(frame.f_code)


def _with_inner(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _with_inner(constant)


def names_in(code: types.CodeType) -> tuple[str, ...]:
    """The globals and attributes that it names."""
    return tuple(dict.fromkeys(name for each in _with_inner(code) for name in each.co_names))


def assigns_cell(code: types.CodeType, name: str) -> bool:
    instructions = (i for each in _with_inner(code) for i in dis.get_instructions(each))
    return any(i.opname == "STORE_DEREF" and i.argval == name for i in instructions)


def contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def functions_of(value: Any) -> Iterator[types.FunctionType]:
    """A function itself, or the methods of a class or of an object's class."""
    kind = value if isinstance(value, type) else type(value)
    members = (item for base in kind.__mro__ for item in vars(base).items())
    # From Python 3.14 on, a class holds a function for its annotations, which no call runs.
    for member in (value, *(each for name, each in members if not name.startswith("__annotate"))):
        for wrapped in ("__func__", "fget", "func", "__wrapped__"):
            if not isinstance(member, type | types.FunctionType | types.ModuleType):
                member = getattr(member, wrapped, member)
        if isinstance(member, types.FunctionType):
            yield member
