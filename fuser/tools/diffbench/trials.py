"""Runs a fusion on both sides at more calls than its largest, and compares each at once."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from fuser.tools.common import words
from fuser.tools.diffbench import results
from fuser.tools.diffbench.records import EVERY_OTHER, Record, Trial
from fuser.tools.diffbench.resampling import PLAIN, Resampler, nudged
from fuser.tools.diffbench.results import DIFFERENT, NOT_COMPARED, ResultChange
from fuser.tools.diffbench.sessions import Subject, ask, attempt
from fuser.tools.diffbench.timing import TimedPair
from fuser.tools.diffbench.values import Value, ValueFolder, argument_of

# However few cores there are, tasks that are shared out must give the same results.
_THREADS = 3
# Values that we make up may keep a `while` from ending.
_MOST_CPU_SECONDS = 10
_NUDGES = 4


class Trials:
    def __init__(
        self, store: ValueFolder, target: str, tolerance: float | None, saves: bool
    ) -> None:
        self._store, self._target, self._tolerance, self._saves = store, target, tolerance, saves

    def run(self, pair: TimedPair, is_code_same: bool) -> ResultChange | None:
        """The largest call has been run. Gives None unless both sides have the fusion."""
        change = self._largest(pair)
        is_settled = change is None or change.verdict in (DIFFERENT, NOT_COMPARED)
        records = [subject.record for subject in pair.subjects]
        is_saved = self._saves and pair.head and pair.head.is_live
        if (is_settled and not is_saved) or records[-1].outputs is None:
            return self.skip(pair)
        planned = self._planned(pair, is_code_same)
        earlier = [{_key(trial): trial for trial in record.trials} for record in records]
        for subject in pair.subjects:
            if subject.session:
                subject.record.trials = []
        for trial, inputs in planned:
            with self._store.scratch():
                done = self._run(pair, trial, inputs(), earlier)
                if change and not is_settled and len(done) == 2:
                    change = results.worse(change, self._judge(pair, *done))
                    is_settled = change.verdict == DIFFERENT
                if is_saved:
                    records[-1].trials.append(self._kept(done[-1]))
            if (is_settled and not is_saved) or "TimeoutError" in (done[0].error or ""):
                break
        return change and replace(change, unreached=tuple(records[-1].unreached))

    def skip(self, pair: TimedPair) -> ResultChange | None:
        """Compare the largest call alone."""
        for subject in pair.subjects:
            if subject.session:
                subject.record.trials, subject.record.unreached = [], [EVERY_OTHER]
        return self._largest(pair)

    def _largest(self, pair: TimedPair) -> ResultChange | None:
        if not (pair.base and pair.head) or pair.base.record.error or pair.head.record.error:
            return None
        base, head = pair.base.record, pair.head.record
        return results.compare_results(base, head, self._store, self._tolerance)

    def _planned(
        self, pair: TimedPair, is_code_same: bool
    ) -> Iterator[tuple[Trial, Callable[[], list[Value]]]]:
        records = [subject.record for subject in pair.subjects]
        saved = [subject.record for subject in pair.subjects if not subject.session]
        # Scripts may draw their inputs, so head's add only where they are of new sizes.
        shapes = [results.signature(t.inputs) for t in records[0].trials]
        trials = records[0].trials + [
            trial for trial in records[-1].trials if results.signature(trial.inputs) not in shapes
        ]
        able = [s for s in reversed(pair.live) if s.can("sizes")]
        if saved and not (self._saves and able):
            trials, able = saved[0].trials, []
            for subject in pair.live:
                subject.record.unreached = saved[0].unreached
        for record, reply in ask(able[: 1 if is_code_same else 2], "sizes", target=self._target):
            record.unreached = reply["unreached"]
            trials = trials + list(map(Trial.from_json, reply["trials"]))

        @functools.cache
        def resampler(has_indices: bool) -> Resampler:
            return Resampler(pair.live[0].record.inputs, self._store, has_indices)

        def inputs(trial: Trial) -> list[Value]:
            if trial.values is None or not pair.live:
                return trial.inputs
            return resampler(trial.has_indices).make(
                [*map(argument_of, trial.inputs)], trial.values
            )

        kinds = _kinds(records[-1].inputs)
        usable = {_key(trial): trial for trial in trials if _kinds(trial.inputs) == kinds}
        return ((trial, functools.partial(inputs, trial)) for trial in usable.values())

    def _run(
        self,
        pair: TimedPair,
        trial: Trial,
        inputs: list[Value],
        earlier: Sequence[dict[str, Trial]],
    ) -> list[Trial]:
        """What each side gives. A snapshot may have nothing for these inputs."""
        replies = iter(self._attempt(pair.live, inputs, trial))
        done = []
        for subject, stored in zip(pair.subjects, earlier, strict=True):
            if subject.is_live:
                done.append(next(replies))
            elif (
                not subject.session
                and (old := stored.get(_key(trial)))
                and repr(old.inputs) == repr(inputs)
            ):
                done.append(old)
        return done or [trial]

    def _attempt(self, live: Sequence[Subject], inputs: list[Value], trial: Trial) -> list[Trial]:
        limit = _MOST_CPU_SECONDS if trial.values else None
        fields = {"inputs": inputs, "target": self._target, "threads": _THREADS, "limit": limit}
        return [
            replace(trial, inputs=inputs, outputs=reply.get("outputs"), error=reply.get("error"))
            for reply in attempt(live, "run", **fields)
        ]

    def _judge(self, pair: TimedPair, base: Trial, head: Trial) -> ResultChange:
        assert pair.base
        if base.error and (head.error or not base.error.startswith(_REFUSAL)):
            # What fails on base has no right answer, and may be no valid call.
            return ResultChange(results.IDENTICAL, calls=0)
        if base.error or head.error:
            side, error = ("base", base.error) if base.error else ("head", head.error or "")
            change = ResultChange(DIFFERENT, f"Only {side} fails: {error.splitlines()[0]}")
        else:
            change = self._compare(pair, pair.base.record, base, head)
        if not change.detail:
            return change
        arguments = words.some([words.argument(argument_of(value)) for value in head.inputs])
        values = f" with {head.values} values" * (head.values not in (None, PLAIN))
        origin = "For" if head.values else "For the script's call on"
        return replace(change, detail=f"{origin} {arguments}{values}: {change.detail}")

    def _compare(self, pair: TimedPair, largest: Record, base: Trial, head: Trial) -> ResultChange:
        assert base.outputs is not None and head.outputs is not None
        outputs = base.outputs, head.outputs
        change = results.compare_outputs(*outputs, self._store, self._tolerance)
        if change.verdict != DIFFERENT or not pair.live:
            return change
        # Among so many calls, some cancel. They may move as far as rounding the inputs would.
        own = outputs[pair.live[0] is not pair.base]
        others = [
            self._attempt(pair.live[:1], nudged(head.inputs, self._store, seed), head)[0].outputs
            for seed in range(_NUDGES)
        ]
        noise = results.Noise(own, [each for each in others if each], largest.outputs or [])
        return results.compare_outputs(*outputs, self._store, self._tolerance, noise)

    def _kept(self, trial: Trial) -> Trial:
        outputs = trial.outputs and [self._store.keep(value) for value in trial.outputs]
        return replace(trial, outputs=outputs)


_REFUSAL = "fuser.errors.InputError"


def _key(trial: Trial) -> str:
    if trial.values is None:
        return repr(trial.inputs)
    return repr((trial.values, [*map(argument_of, trial.inputs)]))


def _kinds(inputs: Sequence[Value]) -> list[object]:
    return [(value.get("dtype"), len(value.get("shape", ()))) for value in inputs]
