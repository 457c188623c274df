"""The outcome of a run, which every format shows."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from fuser.tools.diffbench.code_diff import CHANGED, Diff
from fuser.tools.diffbench.intervals import SLOWER
from fuser.tools.diffbench.records import Record
from fuser.tools.diffbench.results import DIFFERENT, ResultChange
from fuser.tools.diffbench.timing import TimeChange

BASE_ONLY, HEAD_ONLY, FAILED = "base only", "head only", "failed"


class Trouble(NamedTuple):
    """`side` is base or head. `subject` is a fusion or a script, or None for the whole side."""

    side: str
    subject: str | None
    message: str


@dataclass(frozen=True)
class Outcome:
    """For one fusion."""

    name: str
    base: Record | None
    head: Record | None
    # A verdict of `code_diff`, or why there is none.
    code: str
    diffs: list[Diff] = field(default_factory=list)
    results: ResultChange | None = None
    call: TimeChange | None = None
    compile: TimeChange | None = None


@dataclass
class Comparison:
    base: str
    head: str
    target: str
    size: str
    threads: int
    floor: float
    fail_on_code_change: bool
    outcomes: list[Outcome] = field(default_factory=list)
    problems: list[Trouble] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def regressions(self) -> list[str]:
        """Why the command fails, if it does."""
        # What fails on base alone has been fixed, but a base that fails whole proves nothing.
        found = [
            f"{subject} fails on {side}" if subject else f"{side} fails to build or start"
            for side, subject, _ in self.problems
            if side == "head" or subject is None
        ]
        for outcome in self.outcomes:
            if outcome.results and outcome.results.verdict == DIFFERENT:
                found.append(f"{outcome.name} gives different results")
            for verb, change in (("runs", outcome.call), ("compiles", outcome.compile)):
                if change and change.verdict == SLOWER:
                    found.append(f"{outcome.name} {verb} {change.ratio - 1:.0%} slower")
            if self.fail_on_code_change and outcome.code in (CHANGED, BASE_ONLY, HEAD_ONLY):
                found.append(f"{outcome.name} has changed code")
        return found
