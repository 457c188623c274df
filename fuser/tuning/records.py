"""What a search found, as users see it and as the cache keeps it."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

from fuser.plan import Instruction
from fuser.tuning.classes import Test


@dataclass(frozen=True)
class Tuning:
    """The outcome of a search. `speedup` is the default's time over the winner's."""

    speedup: float = 1.0
    # How many candidates ran, and how long the search took.
    candidates: int = 0
    seconds: float = 0.0
    # The edits that made the winner, and its schedules as calls of `fd.sched`.
    changes: tuple[str, ...] = ()
    code: str = ""
    # A message for each candidate that showed a bug in fuser.
    bugs: tuple[str, ...] = ()
    # Why nothing was tried, if that is so.
    note: str = ""
    # Whether an earlier search found this.
    is_cached: bool = False

    def __str__(self) -> str:
        verdict = f"{self.speedup:.2f}× the default" if self.changes else "The default stays"
        effort = self.note or f"{self.candidates} candidates in {self.seconds:.1f} s"
        lines = [f"{verdict}: {effort}{', from the cache' * self.is_cached}."]
        return "\n".join([*lines, *(f"  {each}" for each in self.changes), *self.bugs])


@dataclass(frozen=True)
class Winner:
    tuning: Tuning
    # The seconds that the search was given, or infinity if it needed no more.
    budget: float
    # The winner: whether its products are library calls, and the script of each kernel, by number.
    with_library: bool = False
    scripts: tuple[tuple[int, list[Any]], ...] = ()
    # The calls that it can serve.
    serves: Test = ()

    def dumps(self) -> bytes:
        return json.dumps(dataclasses.asdict(self)).encode()

    @staticmethod
    def loads(text: bytes) -> Winner:
        fields = json.loads(text)
        tuning = fields.pop("tuning")
        tuning |= {name: tuple(tuning[name]) for name in ("changes", "bugs")}
        fields["scripts"] = tuple(map(tuple, fields["scripts"]))
        fields["serves"] = tuple(Instruction(op, tuple(rest)) for op, rest in fields["serves"])
        return Winner(Tuning(**tuning), **fields)
