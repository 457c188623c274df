"""One search: check and time candidates while the budget lasts, and then make sure of the best."""

from __future__ import annotations

import contextlib
import functools
import math
import statistics
import warnings
from collections.abc import Callable, Iterator

from fuser.errors import InputError, ScheduleError, ToolchainError
from fuser.graphs import postorder
from fuser.ir.evaluate_scalars import evaluator
from fuser.ir.nodes import Gather, Scatter
from fuser.passes.products import is_matrix_product
from fuser.plan import LibraryCall, Plan
from fuser.runtime.building import backlog, kernels
from fuser.runtime.process.interruptions import is_users
from fuser.scheduling.language.calls import format_script
from fuser.tuning import race
from fuser.tuning.agreement import Expected, Unclear
from fuser.tuning.bench import SAMPLE_SECONDS, Bench, Runnable, is_custom
from fuser.tuning.candidates import LIBRARY, Candidate, automatic
from fuser.tuning.classes import served_by
from fuser.tuning.edits import Edit
from fuser.tuning.frontier import Frontier, is_worth_editing
from fuser.tuning.job import Job
from fuser.tuning.progress import Budget, bar
from fuser.tuning.records import Tuning, Winner

# The most rounds of an edit's race and of the last one, and the part of the budget for each.
_ROUNDS, _PART = 40, 0.05
_LAST_ROUNDS, _LAST_PART = 100, 0.15
# A kernel that takes less of a call's time than this is left as it is.
_LEAST_SHARE = 0.02
_MOST_AT_ONCE = 4
# After so many, more reports would only repeat them.
_MOST_BUGS = 3
# A guess for the first candidate.
_COMPILE_SECONDS = 0.2
# If a library needs less than this part of our time, no edit is likely to catch up.
_FAR_AHEAD = 0.75
# NumPy's BLAS leaves its threads spinning for about this long, which would slow ours.
_SPINNING_SECONDS = 0.12


def search(job: Job, seconds: float) -> Winner:
    lookups = any(isinstance(tensor.op, Gather | Scatter) for tensor in job.fusion.tensors())
    if any(map(is_custom, job.default.steps)) and (lookups or job.fusion.flow):
        note = "its indices or branches may need the results of a custom op, which is not run"
        return Winner(Tuning(note=note), math.inf)
    with contextlib.ExitStack() as stack:
        stack.enter_context(backlog.held())
        if place := job.place:
            stack.enter_context(place.framework.entered(place.device))
        bench = stack.enter_context(contextlib.closing(Bench(job)))
        # The call would have waited for the default to compile in any case.
        default = bench.load(job.default)
        budget = Budget(seconds)
        show = stack.enter_context(bar(job.title, budget))
        return _Search(job, bench, default, budget, show).run()


class _Search:
    def __init__(
        self, job: Job, bench: Bench, default: Runnable, budget: Budget, show: Callable[[str], None]
    ) -> None:
        self._job, self._bench, self._default = job, bench, default
        self._budget, self._show = budget, show
        nudged = functools.partial(_nudged, job, bench, default)
        self._reference = Expected(job.fusion, bench.results(default), nudged)
        before = budget.spent
        bench.spans(default)
        # What a round of a race takes, and what the last candidate took.
        self._round = 2 * max(budget.spent - before, 1.5 * SAMPLE_SECONDS)
        self._pace = _COMPILE_SECONDS + race.FEWEST_ROUNDS * self._round
        self._tried, self._bugs = 0, list[str]()
        self._is_cut_short = False

    def run(self) -> Winner:
        finalists: list[Candidate] = []
        if self._has_time():
            start = automatic(self._job, with_library=False)
            if rival := self._library(start):
                finalists.append(rival[0])
                start = rival[0] if rival[1] < _FAR_AHEAD else start
            if (best := self._climb(start)) is not start:
                finalists.insert(0, best)
        # Picking the best of many races finds luck too, so the winner runs a new one.
        winner, ratio = None, 1.0
        for finalist in finalists:
            holder = self._bench.load(winner.made.plan) if winner else self._default
            rounds = self._rounds(_LAST_ROUNDS, _LAST_PART / len(finalists))
            verdict = self._race(holder, self._bench.load(finalist.made.plan), rounds)
            if verdict.wins:
                winner, ratio = finalist, ratio * verdict.ratio
        return self._record(winner, ratio)

    def _record(self, winner: Candidate | None, ratio: float) -> Winner:
        why = "the budget is too short" if self._is_cut_short else "no kernel is worth editing"
        tuning = Tuning(
            1 / ratio,
            self._tried,
            self._budget.spent,
            winner.changes if winner else (),
            winner.code() if winner else "",
            tuple(self._bugs),
            note="" if self._tried or self._bugs else why,
        )
        budget = self._budget.seconds if self._is_cut_short else math.inf
        if not winner:
            return Winner(tuning, budget)
        serves = served_by(winner.made.plan)
        return Winner(tuning, budget, winner.with_library, winner.stored_scripts(), serves)

    def _rounds(self, most: int, part: float) -> int:
        return max(race.FEWEST_ROUNDS, min(most, int(part * self._budget.seconds / self._round)))

    def _has_time(self) -> bool:
        last_race = self._rounds(_LAST_ROUNDS, _LAST_PART) * self._round
        self._is_cut_short |= self._budget.left < self._pace + last_race
        return not self._is_cut_short

    def _race(self, holder: Runnable, challenger: Runnable, rounds: int) -> race.Verdict:
        spins = not self._job.place and not self._job.uses_torch
        pause = _SPINNING_SECONDS * (spins and _calls(holder.plan) != _calls(challenger.plan))
        old, new = (functools.partial(self._bench.sample, each) for each in (holder, challenger))
        return race.race(old, new, min(rounds, 2 * race.RUN) if pause else rounds, pause)

    def _library(self, start: Candidate) -> tuple[Candidate, float] | None:
        """The fusion with a call for each product, and its ratio of times, if that is quicker."""
        products = {t.site for t in self._job.fusion.tensors() if is_matrix_product(t)}
        if not products or _calls(start.made.plan) >= len(products):
            return None
        rival = automatic(self._job, with_library=True)
        if _calls(rival.made.plan) == _calls(start.made.plan):
            return None
        with self._reporting_bugs(LIBRARY, ""):
            if self._agrees(trial := self._bench.load(rival.made.plan)):
                verdict = self._race(self._default, trial, race.FEWEST_ROUNDS)
                return (rival, verdict.ratio) if verdict.ratio < 1 else None
        return None

    def _frontiers(self, start: Candidate) -> list[Frontier]:
        made, job = start.made, self._job
        spans = [span for _, span in made.spans()]
        trial = self._bench.load(made.plan, spans)
        calls = [self._bench.spans(trial) for _ in range(3)] if spans else []
        times = [*map(statistics.median, zip(*calls, strict=True))]
        evaluate, frontiers = evaluator(job.arguments), []
        for number in (n for n in range(len(made.kernels)) if is_worth_editing(made, n, evaluate)):
            seconds = sum(times[spans.index(span)] for span in start.spans_of(number))
            if seconds > _LEAST_SHARE * sum(times):
                frontiers.append(Frontier(made, number, job.target, evaluate, seconds))
        return frontiers

    def _climb(self, best: Candidate) -> Candidate:
        frontiers = self._frontiers(best)
        at_once, size = min(kernels.most_compilers(), _MOST_AT_ONCE), 1
        while frontiers and len(self._bugs) < _MOST_BUGS and self._has_time():
            self._show(f"{self._tried} tried, {len(best.changes)} kept")
            before = self._budget.spent
            # Each kernel gets candidates in proportion to its time.
            frontier = max(frontiers, key=lambda each: each.seconds / (1 + each.turns))
            batch = [edit for _ in range(size) if (edit := frontier.next())]
            if not batch:
                frontiers.remove(frontier)
                continue
            best = self._step(best, frontier, batch)
            self._pace = (self._budget.spent - before) / len(batch)
            size = at_once if self._budget.left > 2 * at_once * self._pace else 1
        return best

    def _step(self, best: Candidate, frontier: Frontier, batch: list[Edit]) -> Candidate:
        """Compile the edits side by side. Gives the one that gains most, or else `best`."""
        number, built = frontier.number, dict[int, Candidate]()
        for n, edit in enumerate(batch):
            with self._reporting_edit(number, edit), contextlib.suppress(ScheduleError):
                built[n] = best.edited(self._job, number, edit)
        loaded: dict[Candidate, Runnable | Exception] = {}

        def load(candidate: Candidate) -> None:
            try:
                plan = candidate.made.plan
                loaded[candidate] = self._bench.load(plan, candidate.spans_of(number))
            except Exception as error:
                loaded[candidate] = error

        backlog.run_in_parallel(load, list(built.values()))
        holder = self._bench.load(best.made.plan, best.spans_of(number))
        winners = []
        for n, candidate in built.items():
            frontier.learn(batch[n], math.inf)
            with self._reporting_edit(number, batch[n]):
                if isinstance(trial := loaded[candidate], Exception):
                    raise trial
                if self._agrees(trial):
                    verdict = self._race(holder, trial, self._rounds(_ROUNDS, _PART))
                    frontier.learn(batch[n], verdict.ratio if verdict.wins else _doubted(verdict))
                    winners += [(verdict.ratio, n)] * verdict.wins
        if not winners:
            return best
        ratio, n = min(winners)
        frontier.move_to(batch[n], ratio)
        return built[n]

    def _agrees(self, trial: Runnable) -> bool:
        self._tried += 1
        try:
            if difference := self._reference.difference(self._bench.results(trial)):
                raise _Disagreement(difference)
        except Unclear:
            return False
        return True

    def _reporting_edit(self, number: int, edit: Edit) -> contextlib.AbstractContextManager[None]:
        return self._reporting_bugs(edit.name, format_script(edit.script, number))

    @contextlib.contextmanager
    def _reporting_bugs(self, name: str, code: str) -> Iterator[None]:
        """A schedule that was accepted has to compile, run and agree."""
        try:
            yield
        except MemoryError:
            pass  # the default fits, and so this is no better
        except Exception as error:
            if _is_out_of_memory(error):
                return
            if not isinstance(error, _Disagreement) and (
                is_users(error) or isinstance(error, ToolchainError)
            ):
                raise
            cause = "gives other results" if isinstance(error, _Disagreement) else "fails"
            shapes = [getattr(each, "shape", each) for each in self._job.arguments]
            self._bugs.append(
                f"Tuning {self._job.title} on {shapes}, the candidate {name!r} {cause}: {error}\n"
                f"It is not used. This is a bug in fuser.\n{code}".rstrip()
            )
            warnings.warn(self._bugs[-1], RuntimeWarning, stacklevel=1)


class _Disagreement(Exception):
    pass


def _is_out_of_memory(error: Exception) -> bool:
    """torch's error is no `MemoryError`."""
    return type(error).__name__ == "OutOfMemoryError"


def _doubted(verdict: race.Verdict) -> float:
    """A lost race ends early, so its ratio may be luck. Edits that are yet to be tried go first."""
    return max(verdict.ratio, 0.99)


def _calls(plan: Plan) -> int:
    return sum(isinstance(s, LibraryCall) and s.name in ("matmul", "linear") for s in plan.steps)


def _nudged(job: Job, bench: Bench, default: Runnable) -> list[object]:
    """An index that a nudge takes out of range would stop a GPU for good."""
    lookups = (t for t in job.fusion.tensors() if isinstance(t.op, Gather | Scatter))
    behind = postorder((t.producers[1] for t in lookups), lambda tensor: tensor.producers)
    if job.place and (job.fusion.flow or any(tensor.dtype.is_float for tensor in behind)):
        raise Unclear
    try:
        return bench.nudged_results(default)
    except InputError:
        raise Unclear from None
