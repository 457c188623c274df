"""Time pairs of fusions in interleaved rounds: screen them all, then confirm the suspects.

A suspect is judged on new rounds alone, so the bad luck that singled it out counts for nothing.
"""

from __future__ import annotations

import math
import os
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fuser.tools.diffbench.intervals import UNCLEAR, Interval, Spread, median_interval
from fuser.tools.diffbench.processes import ProcessError
from fuser.tools.diffbench.records import Record
from fuser.tools.diffbench.sessions import Subject, ask

SCREENING_ROUNDS = 16
CONFIRMING_ROUNDS = 24
MOST_CONFIRMATIONS = 4
# Compiling is slow. With more fusions than this, each is compiled once unless it is a suspect.
COMPILE_FREEDOM = 6
CONFIRMING_COMPILE_ROUNDS = 4
COMPILE_FLOOR = 0.2
# Times from a snapshot were not interleaved with ours.
SNAPSHOT_FLOOR = 0.5

TIME, INSTRUCTIONS = "time", "instructions"

Progress = Callable[[str, int, int], None]


@dataclass(frozen=True)
class TimeChange:
    base_seconds: float
    head_seconds: float
    ratio: float
    low: float
    high: float
    rounds: int
    verdict: str
    # What the ratio and the verdict rest on: time, or the instructions of a build for this `isa`.
    measure: str = TIME
    isa: str | None = None
    base_instructions: int | None = None
    head_instructions: int | None = None

    def is_undecided(self, floor: float) -> bool:
        """Whether the noise could hide a change of twice the floor."""
        interval = Interval(self.ratio, self.low, self.high)
        return self.verdict == UNCLEAR and not interval.is_quiet(floor)


@dataclass
class TimedPair:
    base: Subject | None
    head: Subject | None

    @property
    def subjects(self) -> list[Subject]:
        return [subject for subject in (self.base, self.head) if subject]

    @property
    def live(self) -> list[Subject]:
        return [subject for subject in self.subjects if subject.is_live]


class _Series:
    """The times of one kind that a pair has gathered."""

    def __init__(self, pair: TimedPair, field: str, floor: float) -> None:
        self.pair, self._field = pair, field
        self.floor = floor if len(pair.live) == 2 else max(floor, SNAPSHOT_FLOOR)

    def _times(self, record: Record) -> list[float]:
        times: list[float] = getattr(record, self._field)
        return times

    def ratios(self) -> list[float]:
        """Empty unless both sides have times, and one of them is live."""
        subjects, live = self.pair.subjects, self.pair.live
        if (
            not live
            or sum(bool(self._times(s.record)) and not s.record.error for s in subjects) < 2
        ):
            return []
        rounds = len(self._times(live[0].record))
        base, head = (
            self._times(s.record)
            if s.is_live
            else [statistics.median(self._times(s.record))] * rounds
            for s in subjects
        )
        return [after / before for before, after in zip(base, head, strict=True)]

    def forget(self) -> None:
        for subject in self.pair.live:
            self._times(subject.record).clear()

    def change(self, interval: Interval) -> TimeChange:
        base, head = (statistics.median(self._times(s.record)) for s in self.pair.subjects)
        return TimeChange(base, head, *interval, len(self.ratios()), interval.verdict(self.floor))


def time_calls(
    pairs: Sequence[TimedPair], floor: float, threads: int, progress: Progress, target: str = "c"
) -> list[TimeChange | None]:
    cpus = sorted(os.sched_getaffinity(0))

    def rounds(title: str, chosen: Sequence[_Series], count: int) -> None:
        # Each round visits every fusion, so that a noisy spell costs each only a few rounds.
        for number in range(count):
            progress(title, number, count)
            # Both sides take the same core, and so the same neighbours.
            cpu = cpus[number // 2 % len(cpus)] if threads == 1 else None
            for series in chosen:
                _call_round(series.pair.live[:: -1 if number % 2 else 1], cpu, target)

    def confirm(suspects: list[_Series]) -> list[_Series]:
        """Time them afresh until each is quiet or has clearly changed. Give the latter."""
        for series in suspects:
            series.forget()
        undecided = suspects
        for _ in range(MOST_CONFIRMATIONS):
            rounds("Confirming", undecided, CONFIRMING_ROUNDS * bool(undecided))
            undecided = [s for s in undecided if _is_suspect(s) and _verdict(s) == UNCLEAR]
        return [series for series in suspects if _verdict(series) != UNCLEAR]

    everything = [_Series(pair, "call_seconds", floor) for pair in pairs]
    rounds("Timing calls", everything, SCREENING_ROUNDS)
    changed = confirm(list(filter(_is_suspect, everything)))
    # Some luck lasts as long as a process does, such as where its code was loaded.
    for subject in (subject for series in changed for subject in series.pair.live):
        assert subject.session
        subject.session.close()
    confirm(changed)
    return [s.change(median_interval(s.ratios())) if s.ratios() else None for s in everything]


def count_instructions(
    pairs: Sequence[TimedPair], changes: Sequence[TimeChange], floor: float
) -> list[TimeChange]:
    """Judge live pairs by their instructions. Raises `ProcessError` if a side cannot count."""
    sides = list(zip(*(pair.live for pair in pairs), strict=True))
    sessions = [side[0].session for side in sides if side[0].session]
    if not all(session.can("count") for session in sessions):
        raise ProcessError("One side's version of fuser cannot count instructions.")
    for session, side in zip(sessions, sides, strict=True):
        session.send("count", calls=[(s.number, s.record.inputs) for s in side])
    replies, failure = [], None
    for session in sessions:
        try:
            replies.append(session.receive())
        except ProcessError as error:
            failure = error
    if failure:
        raise failure
    isa = " and ".join(dict.fromkeys(reply["isa"] for reply in replies))
    counted = []
    for change, old, new in zip(changes, *(r["instructions"] for r in replies), strict=True):
        exact = Interval(*[new / old] * 3)
        figures = (*exact, change.rounds, exact.verdict(floor), INSTRUCTIONS, isa, old, new)
        counted.append(TimeChange(change.base_seconds, change.head_seconds, *figures))
    return counted


def _is_suspect(series: _Series) -> bool:
    ratios = series.ratios()
    return bool(ratios) and not median_interval(ratios).is_quiet(series.floor)


def _verdict(series: _Series) -> str:
    ratios = series.ratios()
    return median_interval(ratios).verdict(series.floor) if ratios else UNCLEAR


def _call_round(subjects: list[Subject], cpu: int | None, target: str) -> None:
    """New memory for both, and then A, B, B, A, which cancels a steady drift."""
    ask(subjects, "place", target=target)
    best = [math.inf] * len(subjects)
    order = list(range(len(subjects)))
    for side in order + order[::-1]:
        for _, reply in ask([subjects[side]], "time", cpu=cpu, target=target):
            best[side] = min(best[side], reply["seconds"])
    for subject, seconds in zip(subjects, best, strict=True):
        if subject.is_live:
            subject.record.call_seconds.append(seconds)


def compile_once(subjects: Sequence[Subject]) -> None:
    for record, reply in ask(subjects, "compile"):
        record.compile_seconds.append(reply["seconds"])


def time_compiles(pairs: Sequence[TimedPair], progress: Progress) -> list[TimeChange | None]:
    """Each live fusion has been compiled once already."""
    everything = [_Series(pair, "compile_seconds", COMPILE_FLOOR) for pair in pairs]

    def compile_each(title: str, chosen: Sequence[_Series]) -> list[_Series]:
        """Give those that can still be compared."""
        for number, series in enumerate(chosen):
            progress(title, number, len(chosen))
            compile_once(series.pair.live)
        return [series for series in chosen if series.ratios()]

    def is_suspect(series: _Series) -> bool:
        ratio = statistics.geometric_mean(series.ratios())
        return max(ratio, 1 / ratio) > 1 + series.floor

    compared = [series for series in everything if series.ratios()]
    if len(compared) <= COMPILE_FREEDOM:
        while compared and sum(len(s.ratios()) - 1 for s in compared) < COMPILE_FREEDOM:
            compared = compile_each("Timing compiles", compared)
    if not compared:
        return [None] * len(pairs)
    spread = Spread.of([series.ratios() for series in compared])

    suspects = list(filter(is_suspect, compared))
    for series in suspects:
        series.forget()
    for _ in range(CONFIRMING_COMPILE_ROUNDS):
        suspects = list(filter(is_suspect, compile_each("Confirming", suspects)))
    return [s.change(spread.interval(s.ratios())) if s.ratios() else None for s in everything]
