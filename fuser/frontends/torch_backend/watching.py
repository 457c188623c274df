"""How a tool sees the graphs that are compiled. Importing this does not import torch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from fuser.errors import SourceLine
from fuser.executable import Executable


@dataclass(frozen=True)
class WatchedStep:
    """A fusion, or an op that PyTorch runs for this `reason`."""

    name: str
    executable: Executable | None
    reason: str | None
    # The earlier steps whose results it reads.
    operands: tuple[int, ...]
    # Dtypes, and sizes as in the call that was traced.
    results: tuple[str, ...]
    where: SourceLine


@dataclass
class WatchedGraph:
    # inference, forward or backward.
    kind: str
    summary: str
    steps: tuple[WatchedStep, ...]
    notes: list[str]
    calls: int = 0
    # The call that was timed, and each step's time in it.
    arguments: tuple[str, ...] = ()
    seconds: list[float] = field(default_factory=list)


# Each is called with every new graph, whose calls are then counted and timed.
observers: list[Callable[[WatchedGraph], None]] = []
