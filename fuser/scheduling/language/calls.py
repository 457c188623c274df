"""A schedule as data: the calls of primitives that make it, and their text."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from fuser.ir.printer import format_scalar
from fuser.ir.scalars import Number, Scalar

_POSITIONAL = ("name", "axis", "factor", "parallel", "tensor")


class Axis(NamedTuple):
    """A plan numbers its root axes from 0. Any other axis is the result of a call."""

    number: int

    def __repr__(self) -> str:
        return f"i{self.number}"


@dataclass(frozen=True)
class Call:
    """Arguments are by name. A nest is its number, and a tensor or a kind of loop is its name."""

    primitive: str
    arguments: Mapping[str, Any]
    results: tuple[Axis, ...] = ()
    # The user's line, if they wrote it.
    where: str = field(default="", compare=False, repr=False)

    @property
    def place(self) -> str:
        """How a message about it starts."""
        return f"{self.where}: " if self.where else ""

    def changed(self, **arguments: Any) -> Call:
        return replace(self, arguments={**self.arguments, **arguments})

    def axes(self) -> Iterator[Axis]:
        """Those that it takes."""
        for value in self.arguments.values():
            values = value if type(value) is tuple else (value,)
            yield from (each for each in values if isinstance(each, Axis))

    def __str__(self) -> str:
        given = dict(self.arguments)
        first = [given.pop(name) for name in _POSITIONAL if name in given]
        words = [*map(_text, [*first, *given.pop("axes", ())])]
        words += (f"{name}={_text(value)}" for name, value in given.items())
        return f"{self.primitive}({', '.join(words)})"


# The launches of one kernel, in order. Each starts with a call of `plan`.
Script = tuple[Call, ...]


def launches(script: Iterable[Call]) -> list[Script]:
    found: list[Script] = []
    for call in script:
        found.append((call,) if call.primitive == "plan" or not found else (*found.pop(), call))
    return found


def with_numbers(script: Iterable[Call], evaluate: Callable[[Scalar], Number]) -> Script:
    """With one call's values for the arguments that depend on sizes. It still serves any size."""

    def number(name: str, scalar: Scalar) -> int | bool:
        value = evaluate(scalar).real
        return bool(value) if name == "stream" else max(int(value), int(name != "shift"))

    calls = []
    for call in script:
        given = {n: number(n, v) if isinstance(v, Scalar) else v for n, v in call.arguments.items()}
        if given.get("shift") == 0:
            given = {n: v for n, v in given.items() if n not in ("shift", "lead", "along")}
        if given != {"stream": False}:
            calls.append(replace(call, arguments=given))
    return tuple(calls)


def format_script(script: Iterable[Call], kernel: int = 0) -> str:
    """Python that makes the same calls on a `FusionDefinition` named `fd`."""
    lines = []
    for plan, *calls in launches(script):
        lines.append(f"s = fd.sched.{plan.changed(kernel=kernel)}")
        made = {axis for call in calls for axis in call.results}
        if used := {axis for call in calls for axis in call.axes()} - made:
            count = max(used).number + 1
            lines.append(
                f"{_names(map(Axis, range(count)))}{',' * (count == 1)} = s.roots({count})"
            )
        for call in calls:
            lines.append(f"{_names(call.results)} = s.{call}" if call.results else f"s.{call}")
    return "\n".join(lines)


def _names(axes: Iterable[Axis]) -> str:
    return ", ".join(map(repr, axes))


def _text(value: object) -> str:
    if type(value) is tuple:
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, str) and value.replace(" ", "_").isidentifier():
        return f'"{value}"'
    return format_scalar(value) if isinstance(value, Scalar) else repr(value)
