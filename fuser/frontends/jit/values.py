"""What the interpreter holds in the place of Python's objects.

Beside these it holds stand-ins for arrays and numbers, constants as they are, and tuples, slices,
lists and dicts of any of those.
"""

from __future__ import annotations

import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from fuser.frontends.jit.numbers import Traced
from fuser.frontends.jit.script import Slot
from fuser.frontends.jit.trace import Cell, Refusal, Region, current, refuse

# Where a number was found, if not in an argument.
Path = tuple[Any, ...] | None


@dataclass(eq=False)
class Outer:
    """An object that the function did not make. Nothing is assumed of it until it is `known`."""

    slot: Slot
    value: Any
    path: Path = None

    def part(self, slot: Slot, value: Any, name: object) -> Outer:
        return Outer(slot, value, self.path and (*self.path, name))


@dataclass(eq=False)
class Virtual:
    """An object that exists only in the trace. If it cannot be made real, Python must make it."""

    step: int = field(default_factory=lambda: current().step, kw_only=True)
    born: int = field(default_factory=lambda: current().tick(), kw_only=True)

    def refuse(self) -> NoReturn:
        cause = f"only Python can use this {type(self).__name__.lower()}"
        raise Refusal(cause, self.step, is_secondary=True)


class Box(Cell):
    """A closure's cell, an attribute of an `Instance`, or an outer place that is assigned to."""


@dataclass(eq=False)
class Unknown(Virtual):
    """A variable that has no one form after a branch, or at the start of a loop's turn."""

    cause: str

    def refuse(self) -> NoReturn:
        refuse(self.cause, self.step)


@dataclass(eq=False)
class Closure(Virtual):
    code: types.CodeType
    globals: dict[str, Any]
    # By the names of a function's attributes.
    parts: dict[str, Any] = field(default_factory=dict)


@dataclass(eq=False)
class Method(Virtual):
    """`function` is the name of a built-in method, or else takes `owner` first."""

    owner: Any
    function: Any


@dataclass(eq=False)
class Callee(Virtual):
    """A function that a model has made, such as a gradient."""

    call: Callable[..., Any]


class LastResult:
    """What `Trace.extend` adds to the results of the launch."""


@dataclass(eq=False)
class Instance(Virtual):
    kind: type
    # Of a subclass of `tuple`.
    items: tuple[Any, ...] | None = None
    fields: dict[str, Box] = field(default_factory=dict)


@dataclass(eq=False)
class Super(Virtual):
    kind: type
    owner: Any


@dataclass(eq=False)
class Quiet(Virtual):
    """An `np.errstate` that raises nothing, and so changes no value."""

    # The loops and branches that it was made in, or None once it has been entered.
    regions: list[Region] | None

    def enter(self) -> None:
        if self.regions != current().regions:
            refuse("an `np.errstate` may be entered twice, which NumPy does not allow")
        self.regions = None


@dataclass(eq=False)
class Namespace(Virtual):
    """That of an array on a GPU. Its functions have NumPy's rules."""


@dataclass(eq=False)
class Device(Virtual):
    """An array's `device`, on a GPU. What a launch makes is there anyway."""


@dataclass(eq=False)
class Range(Virtual):
    """A `range` whose bounds are not all constants."""

    start: Any
    stop: Any
    stride: Any


@dataclass(eq=False)
class Generator(Virtual):
    """`run(consume)` runs its code to the end, and hands over each item as it comes."""

    run: Callable[[Callable[[Any], None]], None]
    is_taken: bool = False


@dataclass(eq=False)
class Iterator(Virtual):
    """Items that can be had in any order."""

    count: Callable[[], Any]
    item: Callable[[Any], Any]
    # Whether `item` takes a position that a kernel computes.
    is_computable: bool = True
    span: Range | None = None
    runs_code: bool = False
    is_taken: bool = False


@dataclass(eq=False)
class Cursor:
    """How far a `for` has come."""

    items: Iterator
    position: int = 0


_IMMUTABLE = (
    *(type(None), bool, int, float, complex, str, bytes, range, frozenset, type(...)),
    *(np.generic, np.dtype, np.finfo, np.iinfo),
)


def is_data(value: Any) -> bool:
    """Whether it is a constant whose operators and methods have no effects."""
    if type(value) is tuple:
        return all(map(is_data, value))
    if type(value) is slice:
        return is_data((value.start, value.stop, value.step))
    return isinstance(value, _IMMUTABLE)


def is_real(value: Any) -> bool:
    """Whether it is the very object that Python would have, and the same in each call."""
    if type(value) is tuple:
        return all(map(is_real, value))
    if type(value) is slice:
        return is_real((value.start, value.stop, value.step))
    return not isinstance(
        value, Traced | Outer | Virtual | LastResult | Cell | Cursor | list | dict
    )
