"""A function that is being interpreted."""

from __future__ import annotations

import types
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fuser.errors import SourceLine
from fuser.frontends.jit import control_flow
from fuser.frontends.jit.control_flow import RETURNED
from fuser.frontends.jit.cpython.instructions import NULL
from fuser.ir.scalars import TRUE, Scalar


class Target(NamedTuple):
    """The condition under which a call goes on at some place, and how high the stack is there."""

    condition: Scalar
    height: int


@dataclass(eq=False)
class State:
    """After a branch on data, there may be several places to go on at. They share their values."""

    # One more than the code has: the last is what the function returns.
    variables: list[Any]
    stack: list[Any]
    targets: dict[int, Target] = field(default_factory=dict)

    def copy(self) -> State:
        return State([*self.variables], [*self.stack], {**self.targets})

    def go(self, place: int) -> None:
        self.targets = {place: Target(TRUE, len(self.stack))}

    def keep(self, places: list[int]) -> None:
        """The other targets are known not to be the one."""
        self.targets = {place: self.targets[place] for place in places}
        del self.stack[max(target.height for target in self.targets.values()) :]
        if len(places) == 1:
            self.go(*places)


class Frame:
    def __init__(
        self,
        code: types.CodeType,
        space: dict[str, Any],
        values: list[Any],
        start: int | None = None,
        is_turn: bool = False,
    ) -> None:
        """`values` are the variables, and then the stack."""
        self.raw, self.globals, self.code = code, space, control_flow.read(code)
        self.start = self.code.start if start is None else start
        self.graph = self.code.graph(self.start, is_turn)
        count = len(self.code.names)
        self.state = State([*values[:count], NULL], values[count:])
        self.state.go(self.start)
        # The innermost loop whose turn is being interpreted.
        self.head: int | None = None
        # The heads of `while` loops whose first test is being interpreted.
        self.waiting: set[int] = set()
        # What takes the items of a generator.
        self.consume: Any = None

    def live(self, places: Any) -> int:
        return self.code.live(places) | (RETURNED in places) << len(self.code.names)

    def line(self, place: int) -> SourceLine:
        return SourceLine(self.raw.co_filename, self.code.instructions[place].line)

    def name(self, variable: int) -> str:
        return (*self.code.names, "the result")[variable]
