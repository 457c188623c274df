"""What a warm call does, as lines for the extension to run. dispatch.c has the same two enums.

Slots hold the call's arguments, and then the value of each line. A line that fails its test, or
raises before the launch, sends the call on to another trace.
"""

from __future__ import annotations

import array
import enum
from collections.abc import Callable, Hashable
from typing import Any

from fuser.runtime._native import Script

Slot = int
# The value of a global that is not defined, or of an empty cell.
ABSENT = NotImplemented


class Action(enum.IntEnum):
    CONSTANT = 0
    GLOBAL = 1  # of a (dictionary, name) pair
    CELL = 2
    COPY = 3
    ATTRIBUTE = 4
    ITEM = 5
    CALL = 6
    TUPLE = 7
    APART = 8  # whether the first array's span of memory meets that of no other


class Test(enum.IntEnum):
    ANYTHING = 0
    IS = 1
    EQUALS = 2  # and has the same type
    HAS_TYPE = 3
    HAS_LENGTH = 4
    IS_LIKE = 5  # is an array of the same dtype, rank and contiguity


class Writer:
    def __init__(self, arguments: int, names: tuple[str, ...]) -> None:
        self._arguments, self._names = arguments, names
        self._rows: list[tuple[Action, object, bytes, Test, object]] = []
        self._slots: dict[Hashable, Slot] = {}
        self._tested: set[tuple[Slot, Test]] = set()
        self._guarding = 0

    def __len__(self) -> int:
        return len(self._rows)

    def emit(self, action: Action, subject: object, *operands: Slot) -> Slot:
        packed = array.array("i", operands).tobytes()
        self._rows.append((action, subject, packed, Test.ANYTHING, None))
        return self._arguments + len(self._rows) - 1

    def fetch(self, action: Action, subject: object, *operands: Slot) -> Slot:
        """Like `emit`, for a line that gives the same value however often it runs."""
        key = action, subject if type(subject) in (str, int) else (id(subject),), operands
        if key not in self._slots:
            self._slots[key] = self.emit(action, subject, *operands)
        return self._slots[key]

    def constant(self, value: object) -> Slot:
        return self.fetch(Action.CONSTANT, value)

    def call(self, function: Callable[..., Any], *operands: Slot) -> Slot:
        return self.fetch(Action.CALL, function, *operands)

    def require(self, slot: Slot, test: Test, expected: object) -> None:
        if (slot, test) in self._tested:
            return
        self._tested.add((slot, test))
        number = slot - self._arguments
        if number < 0 or self._rows[number][3] is not Test.ANYTHING:
            number = self.emit(Action.COPY, None, slot) - self._arguments
        self._rows[number] = (*self._rows[number][:3], test, expected)

    def end_guards(self) -> None:
        """Lines from here on have effects, so their errors are the call's."""
        self._guarding = len(self._rows)

    def finish(self, result: Slot) -> Script:
        return Script(self._arguments, self._names, tuple(self._rows), self._guarding, result)
