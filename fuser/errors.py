"""The errors that fuser raises, and the user's line that they point to."""

from __future__ import annotations

from typing import NamedTuple


class SourceLine(NamedTuple):
    """A line of the user's program."""

    path: str
    line: int

    def __str__(self) -> str:
        return f"{self.path}:{self.line}"

    def as_format(self) -> str:
        return literal(str(self))


def literal(text: str) -> str:
    """A check's message is a format string, and a path may hold braces."""
    return text.replace("{", "{{").replace("}", "}}")


class FuserError(RuntimeError):
    """The base of every error that fuser raises."""


class DefinitionError(FuserError):
    """The program is not valid, whatever its inputs."""


class ScheduleError(FuserError):
    """A schedule is not legal. `axis` is the number of the one at fault."""

    def __init__(self, message: str, axis: int | None = None, reason: str = "") -> None:
        super().__init__(message)
        self.axis, self.reason = axis, reason


class NoDerivativeError(DefinitionError, TypeError):
    """A gradient is asked of something that has none."""


class InputError(FuserError):
    """The arguments of a call do not fit the program."""


class ToolchainError(FuserError):
    """A compiler, driver or package that the call needs is missing or fails."""


class InternalError(FuserError):
    """A bug in fuser."""


class SlowLoopWarning(UserWarning):
    """A loop of a jitted function stays in Python."""
