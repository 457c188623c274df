"""A whole run: prepare the sides, then take each entry of the suite through both."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fuser.errors import FuserError
from fuser.tools.common.words import numbered, some
from fuser.tools.diffbench import snapshots
from fuser.tools.diffbench.code_diff import SAME, Diff, compare_code, outline, pair_up
from fuser.tools.diffbench.comparison import (
    BASE_ONLY,
    FAILED,
    HEAD_ONLY,
    Comparison,
    Outcome,
    Trouble,
)
from fuser.tools.diffbench.processes import ProcessError
from fuser.tools.diffbench.records import WORKLOADS, Entry, KernelCode, MisuseError
from fuser.tools.diffbench.repository import Repository
from fuser.tools.diffbench.results import ResultChange, signature
from fuser.tools.diffbench.sessions import Session, Subject, ask, attempt
from fuser.tools.diffbench.sides import LiveSide, Spec
from fuser.tools.diffbench.snapshots import Snapshot
from fuser.tools.diffbench.suites import DEFAULT, file_of, parse_suite, workloads_named
from fuser.tools.diffbench.timing import (
    INSTRUCTIONS,
    TIME,
    Progress,
    TimeChange,
    TimedPair,
    compile_once,
    count_instructions,
    time_calls,
    time_compiles,
)
from fuser.tools.diffbench.trials import Trials
from fuser.tools.diffbench.values import ValueFolder
from fuser.tools.workloads import SWEEP


@dataclass(frozen=True)
class Request:
    """What is None or empty comes from a snapshot, if a side is one, or else has a default."""

    # None only saves the head.
    base: Spec | None
    head: Spec
    suite: Sequence[str] = ()
    target: str | None = None
    size: str | None = None
    threads: int | None = None
    timed: bool = True
    quick: bool = False
    # None is time, and instructions where that is too noisy.
    measure: str | None = None
    # Half of the least slowdown that must not be missed.
    floor: float = 0.025
    tolerance: float | None = None
    timeout: float = 600
    fail_on_code_change: bool = False
    save: Path | None = None


def compare(request: Request, progress: Progress = lambda *_: None) -> Comparison:
    with tempfile.TemporaryDirectory(prefix="fuser-diff-bench-") as folder:
        return _Run(request, Path(folder), progress).run()


class _Run:
    def __init__(self, request: Request, folder: Path, progress: Progress) -> None:
        self._request, self._progress = request, progress
        self._store = ValueFolder(folder / "arrays")
        self._repository = Repository.around(Path.cwd())
        specs = {"base": request.base, "head": request.head}
        self._sides = {
            name: self._side(spec, folder / name) for name, spec in specs.items() if spec
        }
        # The machine and the version of fuser that each side ran on.
        self._origins: dict[str, tuple[str, str]] = {}
        self._saved = [side for side in self._sides.values() if isinstance(side, Snapshot)]
        labels = {name: side.label for name, side in self._sides.items()}
        self._result = Comparison(
            labels.get("base", ""),
            labels["head"],
            str(self._setting("target", "c")),
            str(self._setting("size", "M")),
            int(self._setting("threads", 1)),
            request.floor,
            request.fail_on_code_change,
        )

    def _side(self, spec: Spec, folder: Path) -> LiveSide | Snapshot:
        if not Path(spec.source).is_file():
            return LiveSide(spec, self._repository, folder)
        if spec.changes:
            raise MisuseError(f"{spec.source} is a snapshot, so it cannot take other settings.")
        snapshot = snapshots.load(Path(spec.source), self._store)
        return dataclasses.replace(snapshot, label=f"{spec.source}, saved from {snapshot.label}")

    def _setting(self, name: str, default: str | int) -> str | int:
        given = [getattr(source, name) for source in (self._request, *self._saved)]
        values = list(dict.fromkeys(filter(None, given)))
        if len(values) > 1:
            raise MisuseError(f"A snapshot was saved with --{name} {values[-1]}, not {values[0]}.")
        return values[0] if values else default

    def run(self) -> Comparison:
        suite = self._prepare()
        kept = {}
        for entry in suite:
            with contextlib.ExitStack() as cleanup:
                pairs = self._measure(entry, cleanup)
            kept[entry] = [pair.head.record for pair in pairs if pair.head]
        result = self._result
        if not result.outcomes and not result.problems:
            raise MisuseError("The suite ran no fusion on either side.")
        if self._request.save and "head" in self._origins:
            machine, version = self._origins["head"]
            settings = result.target, result.size, result.threads
            snapshot = Snapshot(result.head, version, machine, *settings, kept)
            snapshots.save(snapshot, self._request.save, self._store)
            result.notes.append(f"Saved {self._request.save}")
        return result

    def _prepare(self) -> list[Entry]:
        root = self._repository.root if self._repository else Path.cwd()
        suite = parse_suite(self._request.suite, root)
        suite = suite or (
            list(self._saved[0].entries) if self._saved else parse_suite(DEFAULT, root)
        )
        live = {name: side for name, side in self._sides.items() if isinstance(side, LiveSide)}
        for side in live.values():
            side.check_out()
        for entry in suite:
            is_known = entry.kind == WORKLOADS or any(entry in s.entries for s in self._saved)
            if not is_known and not any(side.items(entry) for side in live.values()):
                raise MisuseError(f"{file_of(entry)!r} is neither a workload nor a file.")
        built = None
        for number, (name, side) in enumerate(live.items()):
            self._progress(f"Building {name}", number, len(live))
            try:
                side.build(built, self._request.timeout)
                built = side
            except FuserError as error:
                self._give_up(name, error)
        return suite

    def _give_up(self, name: str, error: FuserError) -> None:
        self._result.problems.append(Trouble(name, None, str(error)))
        del self._sides[name]

    def _measure(self, entry: Entry, cleanup: contextlib.ExitStack) -> list[TimedPair]:
        result = self._result
        subjects = self._collect(entry, cleanup)
        can_run = result.target == "c" or self._has_gpu(subjects)
        is_timed = self._request.timed and can_run
        rows = list(itertools.zip_longest(*subjects.values()))
        for number, row in enumerate(rows):
            self._progress(f"Compiling {entry.name}", number, len(rows))
            if is_timed and result.target == "c" and not self._request.quick:
                compile_once([s for s in row if s and s.record.name not in SWEEP])
            for record, reply in ask([s for s in row if s], "code", target=result.target):
                record.kernels = [KernelCode.from_json(kernel) for kernel in reply["kernels"]]
                record.library_calls = reply["library_calls"]

        pairs = _pair(subjects.get("base", []), subjects.get("head", []))
        trials = Trials(
            self._store, result.target, self._request.tolerance, bool(self._request.save)
        )
        codes, changes = [], []
        for number, pair in enumerate(pairs):
            self._progress("Comparing results", number, len(pairs))
            records = [subject.record for subject in pair.subjects]
            codes.append(compare_code(*records) if len(records) == 2 else (SAME, []))
            self._share_inputs(pair)
            for record, reply in ask(pair.subjects * can_run, "run", target=result.target):
                record.outputs = reply["outputs"]
            if can_run and not self._request.quick:
                changes.append(trials.run(pair, codes[-1][0] == SAME))
            else:
                changes.append(trials.skip(pair))
        timed = [p if is_timed and p.subjects[0].record.name not in SWEEP else _NONE for p in pairs]
        compiles = time_compiles(timed, self._progress)
        calls = self._time_calls(timed) if is_timed else compiles
        prefix = "" if entry.kind == WORKLOADS else f"{file_of(entry)}: "
        names = numbered([prefix + pair.subjects[0].record.name for pair in pairs])
        result.outcomes += map(self._outcome, names, pairs, codes, changes, calls, compiles)
        return pairs

    def _has_gpu(self, subjects: dict[str, list[Subject]]) -> bool:
        for name, side in subjects.items():
            if first := next((subject for subject in side if subject.is_live), None):
                (reply,) = attempt([first], "gpu") if first.can("gpu") else [_TOO_OLD]
                if "gpu" not in reply:
                    reason = reply.get("reason") or reply["error"]
                    self._note(f"Nothing was run, since {name} has no GPU. {reason}")
                    return False
        return True

    def _time_calls(self, pairs: list[TimedPair]) -> list[TimeChange | None]:
        result, measure = self._result, self._request.measure
        calls = time_calls(pairs, result.floor, result.threads, self._progress, result.target)
        unsure = {
            number: call
            for number, call in enumerate(calls)
            if call and len(pairs[number].live) == 2
            if measure == INSTRUCTIONS or call.is_undecided(result.floor)
        }
        reason = "Use a quieter machine."
        if unsure and measure != TIME and result.target == "c":
            self._progress("Counting instructions", 0, 1)
            try:
                counted = count_instructions(
                    [pairs[n] for n in unsure], [*unsure.values()], result.floor
                )
                for number, call in zip(unsure, counted, strict=True):
                    calls[number] = call
                return calls
            except ProcessError as error:
                reason = str(error).removeprefix("fuser.errors.ToolchainError: ")
                if measure == INSTRUCTIONS:
                    raise MisuseError(reason) from None
        if names := [pairs[number].subjects[0].record.name for number in unsure]:
            self._note(f"Noise could hide a change in the time of {some(names)}. {reason}")
        return calls

    def _note(self, note: str) -> None:
        if note not in self._result.notes:
            self._result.notes.append(note)

    def _collect(self, entry: Entry, cleanup: contextlib.ExitStack) -> dict[str, list[Subject]]:
        self._progress(f"Running {entry.name}", 0, 1)
        subjects, sessions = {}, {}
        for name, side in list(self._sides.items()):
            if isinstance(side, Snapshot):
                self._origins[name] = side.machine, side.version
                subjects[name] = _saved_subjects(side, entry)
            elif items := side.items(entry):
                threads, timeout = self._result.threads, self._request.timeout
                connect = functools.partial(side.connect, self._store, threads, timeout)
                marker, size = self._store.folder / f"running-on-{name}", self._result.size
                session = Session(connect, marker, kind=entry.kind, items=items, size=size)
                cleanup.callback(session.close)
                try:
                    session.begin()
                    sessions[name] = session
                except ProcessError as error:
                    self._give_up(name, error)
        for name, session in sessions.items():
            try:
                records, failure = session.collected()
                subjects[name] = [Subject(record, session, n) for n, record in enumerate(records)]
                self._origins[name] = session.greeting["machine"], session.greeting["version"]
                for note in session.notes:
                    self._note(note)
            except ProcessError as error:
                if not session.has_started:
                    self._give_up(name, error)
                    continue
                failure = str(error)
            if failure:
                self._result.problems.append(Trouble(name, entry.name, failure))
        return subjects

    def _share_inputs(self, pair: TimedPair) -> None:
        """Scripts may draw random inputs, so one side takes the other's where they fit."""
        if pair.live and len(pair.subjects) == 2:
            giver, taker = sorted(pair.subjects, key=lambda subject: subject.is_live)
            inputs = giver.record.inputs
            if signature(inputs) == signature(taker.record.inputs) and all(
                map(self._store.has, inputs)
            ):
                taker.record.inputs = inputs

    def _outcome(
        self,
        name: str,
        pair: TimedPair,
        code: tuple[str, list[Diff]],
        results: ResultChange | None,
        call: TimeChange | None,
        compile: TimeChange | None,
    ) -> Outcome:
        base, head = (subject.record if subject else None for subject in (pair.base, pair.head))
        errors = {"base": base and base.error, "head": head and head.error}
        self._result.problems += [Trouble(s, name, error) for s, error in errors.items() if error]
        if any(errors.values()):
            return Outcome(name, base, head, FAILED)
        if not base or not head:
            return Outcome(name, base, head, BASE_ONLY if base else HEAD_ONLY)
        if self._origins["base"][0] != self._origins["head"][0]:
            if call or compile:
                self._note(_OTHER_MACHINE)
            call = compile = None
        if [v.get("shape") for v in base.inputs] != [v.get("shape") for v in head.inputs]:
            call = None
        return Outcome(name, base, head, *code, results, call, compile)


_NONE = TimedPair(None, None)
_TOO_OLD = {"reason": "Its version of fuser compares only code for one."}
_OTHER_MACHINE = "The snapshot was saved on another machine, so times are not compared."


def _saved_subjects(snapshot: Snapshot, entry: Entry) -> list[Subject]:
    found = [
        (saved, records) for saved, records in snapshot.entries.items() if saved.name == entry.name
    ]
    return [
        Subject(record)
        for saved, records in found
        for record in records
        if saved == entry or record.name in workloads_named(entry.items)
    ]


def _pair(base: list[Subject], head: list[Subject]) -> list[TimedPair]:
    """By name. Fusions of one name pair by their code, so that a new one displaces no other."""
    groups: dict[str, tuple[list[Subject], list[Subject]]] = {}
    for side, subjects in reversed(list(enumerate((base, head)))):
        for subject in subjects:
            groups.setdefault(subject.record.name, ([], []))[side].append(subject)
    pairs = []
    for old, new in groups.values():
        keys = (
            [tuple(outline(k.source) for k in s.record.kernels) for s in side]
            for side in (old, new)
        )
        for first, second in pair_up(*keys):
            pairs.append(
                TimedPair(
                    None if first is None else old[first], None if second is None else new[second]
                )
            )
    return pairs
