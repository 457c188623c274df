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
    INHERITED = 9  # what a class or its bases hold under a name
    CONTEXT = 10  # of a (variable, function) pair: True if it is unset, or else function(value)
    CODE = 11  # of a function
    RESULT = 12  # of the launch, by number


class Test(enum.IntEnum):
    ANYTHING = 0
    IS = 1
    EQUALS = 2  # and has the same type
    HAS_TYPE = 3
    HAS_LENGTH = 4
    IS_LIKE = 5  # is an array of the same dtype, rank and contiguity
    IS_NOT = 6
    IS_BELOW = 7  # is an `int` of smaller magnitude


class Writer:
    def __init__(self, arguments: int, names: tuple[str, ...]) -> None:
        self._arguments, self._names = arguments, names
        self._rows: list[tuple[Action, object, bytes, Test, object]] = []
        self._slots: dict[Hashable, Slot] = {}
        self._tested: set[tuple[Slot, Test, object]] = set()
        self._guarding: int | None = None

    def emit(self, action: Action, subject: object, *operands: Slot) -> Slot:
        packed = array.array("i", operands).tobytes()
        self._rows.append((action, subject, packed, Test.ANYTHING, None))
        return self._arguments + len(self._rows) - 1

    def fetch(self, action: Action, subject: object, *operands: Slot) -> Slot:
        """Like `emit`, for a line that gives the same value however often it runs."""
        name = (id(subject[0]), subject[1]) if action is Action.GLOBAL else (id(subject),)  # type: ignore[index]
        key = action, subject if type(subject) in (str, int) else name, operands
        if key not in self._slots:
            self._slots[key] = self.emit(action, subject, *operands)
        return self._slots[key]

    def constant(self, value: object) -> Slot:
        return self.fetch(Action.CONSTANT, value)

    def is_argument(self, slot: Slot) -> bool:
        return slot < self._arguments

    def is_constant(self, slot: Slot) -> bool:
        return slot >= self._arguments and self._rows[slot - self._arguments][0] is Action.CONSTANT

    def call(self, function: Callable[..., Any], *operands: Slot) -> Slot:
        return self.fetch(Action.CALL, function, *operands)

    def require(self, slot: Slot, test: Test, expected: object) -> None:
        key, number = (
            (slot, test, expected if test is Test.IS_BELOW else None),
            slot - self._arguments,
        )
        if key in self._tested or self.is_constant(slot):
            return
        self._tested.add(key)
        # Any other test rules out what is absent too.
        if number < 0 or self._rows[number][3] not in (Test.ANYTHING, Test.IS_NOT):
            number = self.emit(Action.COPY, None, slot) - self._arguments
        self._rows[number] = (*self._rows[number][:3], test, expected)

    def reserve_launch(self) -> Slot:
        """Lines from here on have effects, so their errors are the call's."""
        self._guarding = len(self._rows)
        return self.emit(Action.CONSTANT, None)

    def set_launch(self, launch: Callable[..., Any], *operands: Slot) -> None:
        self.emit(Action.CALL, launch, *operands)
        self._rows[self._guarding or 0] = self._rows.pop()

    def start_again(self) -> None:
        """Keep what led a trace to fail, but for single values: the next is for calls like it."""
        del self._rows[len(self._rows) if self._guarding is None else self._guarding :]
        self._guarding, end = None, self._arguments + len(self._rows)
        self._slots = {key: slot for key, slot in self._slots.items() if slot < end}
        self._tested = {key for key in self._tested if key[1] not in (Test.EQUALS, Test.HAS_LENGTH)}
        for number, (action, subject, operands, test, expected) in enumerate(self._rows):
            if test is Test.EQUALS and type(expected) is not bool:
                self._rows[number] = action, subject, operands, Test.HAS_TYPE, type(expected)
            elif test is Test.HAS_LENGTH:
                self._rows[number] = action, subject, operands, Test.ANYTHING, None

    def finish(self, result: Slot, rescue: Callable[..., Any] | None = None) -> Script:
        """If the launch raises, the call gives `rescue(error, *args, **keywords)`."""
        assert self._guarding is not None
        rows = tuple(self._rows)
        return Script(self._arguments, self._names, rows, self._guarding, result, rescue)
