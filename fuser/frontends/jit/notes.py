"""Keeps account of what a jitted function leaves to Python, and warns of loops."""

from __future__ import annotations

import types
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fuser.errors import DefinitionError, SlowLoopWarning, SourceLine
from fuser.frontends.jit import control_flow
from fuser.frontends.jit.cpython import instructions


class StrictError(DefinitionError):
    """It is for the caller, so the function's own handlers do not see it."""


@dataclass(frozen=True)
class Note:
    """Something that ran in Python, and why."""

    where: SourceLine
    cause: str
    is_loop: bool = False


@dataclass(eq=False)
class Notes:
    is_strict: bool
    # Takes each `Note` and each piece of a call that is being inspected.
    observe: Callable[[Any], None] | None = None
    # The latest for each line, and for each loop.
    found: dict[tuple[SourceLine, bool], Note] = field(default_factory=dict)

    def add(self, where: SourceLine, cause: str, is_loop: bool = False) -> None:
        self.found[where, is_loop] = note = Note(where, cause, is_loop)
        if self.observe:
            self.observe(note)

    def add_rest(
        self, code: types.CodeType, place: int | None, where: SourceLine, cause: str
    ) -> None:
        """Python runs all that follows the place."""
        self.add(where, f"{cause}. Python runs the rest of the function")
        if not instructions.IS_KNOWN or instructions.is_generator(code):
            return
        read = control_flow.read(code)
        reached = read.graph(place)
        if (heads := [*reached.loops, *reached.ends]) and place not in reached.doomed:
            line = read.instructions[min(heads)].line
            self.add_loop(SourceLine(code.co_filename, line), cause, where)

    def add_loop(self, where: SourceLine, cause: str, origin: SourceLine) -> None:
        cause = cause if origin == where else f"at {origin}, {cause}"
        message = f"this loop stays in Python: {cause}."
        if self.is_strict:
            raise StrictError(f"{where}: {message}")
        if (where, True) not in self.found:
            self.add(where, cause, is_loop=True)
            if not self.observe:
                warnings.warn_explicit(f"{where}: {message}", SlowLoopWarning, *where)
