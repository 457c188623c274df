"""Records the code that `inspect` prints. The calls are made when the kernel is compiled."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fuser.errors import ScheduleError
from fuser.frontends.dsl.errors import ArgumentTypeError
from fuser.frontends.dsl.recording import Recording
from fuser.ir.builder import user_line
from fuser.runtime.process import locks
from fuser.scheduling.language.calls import Axis, Call

_MOST_ROOTS = 10_000


def _plain(value: object) -> object:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, Axis | bool | int):
        return value
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    if isinstance(value, str):
        return str(value)
    raise ArgumentTypeError(f"{user_line()}: a primitive cannot take a {type(value).__name__}.")


class LaunchScript:
    """It has a method for each primitive."""

    def __init__(self, recording: Recording, kernel: int, name: str, options: Mapping[str, Any]):
        if type(kernel) is not int:
            raise ArgumentTypeError(f"{user_line()}: a kernel is a number, not {kernel!r}.")
        self._recording, self._kernel, self._count = recording, kernel, 0
        self._call("plan", name, **options)
        self._place = len(recording.scripts[kernel]) - 1

    def roots(self, count: int) -> list[Axis]:
        """The first axes of the plan: the outer ones, and then those of its nests."""
        if self._count:
            raise ScheduleError(f"{user_line()}: roots comes once, before the calls that need it.")
        if type(count) is not int or not 0 <= count <= _MOST_ROOTS:
            raise ScheduleError(f"{user_line()}: roots needs a count up to {_MOST_ROOTS}.")
        self._count = count
        return [Axis(number) for number in range(count)]

    def __getattr__(self, primitive: str) -> Callable[..., Any]:
        if primitive.startswith("_") or primitive == "plan":
            raise AttributeError(primitive)
        return functools.partial(self._call, primitive)

    def _call(self, primitive: str, /, *args: Any, **kwargs: Any) -> Any:
        with locks.no_fork:
            from fuser.scheduling.replay import bound  # it brings the schedulers

        where, scripts = str(user_line()), self._recording.scripts
        named = {name: _plain(value) for name, value in kwargs.items()}
        arguments, count = bound(primitive, tuple(map(_plain, args)), named, where)
        # A merge of several makes the axes between too.
        self._count += max(0, len(args) - 2) * (primitive == "merge")
        results = tuple(map(Axis, range(self._count, self._count + count)))
        self._count += count
        with self._recording.reopened():
            if primitive == "plan":
                scripts.setdefault(self._kernel, []).append([])
            own = scripts[self._kernel][-1 if primitive == "plan" else self._place]
            own.append(Call(primitive, arguments, results, where))
        return results[0] if count == 1 else results or None
