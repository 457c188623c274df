"""Which edit of a kernel's script to try next."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fuser.errors import ScheduleError
from fuser.ir.scalars import Number, Scalar, variables_of
from fuser.ir.sizes import product
from fuser.pipeline import Compilation
from fuser.runtime.process import locks
from fuser.scheduling.language.calls import Script, format_script, with_numbers
from fuser.scheduling.replay import guards_of, replay, script_of
from fuser.scheduling.schedule import Schedule
from fuser.segmentation.segments import Segment
from fuser.targets import Target
from fuser.tuning.edits import Edit, edits_of
from fuser.tuning.routines import other_routines
from fuser.tuning.sums import coarseness

# An edit that is yet to be tried counts as this ratio of times, plus a little for its rank.
_UNKNOWN, _EACH_RANK = 0.96, 0.005
# One that was slower than this is not tried again on another script.
_HOPELESS = 1.03
# With fewer, a kernel takes less time than its call.
_FEWEST_ELEMENTS = 1000


def is_worth_editing(made: Compilation, number: int, evaluate: Callable[[Scalar], Number]) -> bool:
    """Not a loop, a repeat, a tiny kernel, or one whose sizes change as a call runs."""
    kernel = made.kernels[number]
    if not isinstance(kernel.segment, Segment) or kernel.counterparts:
        return False
    spaces = [product([axis.extent for axis in anchor.space]) for anchor in kernel.segment.anchors]
    sizes = list(spaces)
    for each in kernel.schedules:
        assert isinstance(each, Schedule)
        given = (value for call in each.calls for value in call.arguments.values())
        sizes += each.when, *(value for value in given if isinstance(value, Scalar))
    if any(map(variables_of, sizes)):
        return False
    return any(evaluate(size).real >= _FEWEST_ELEMENTS for size in spaces)


class Frontier:
    """Climbs from the automatic script, one edit at a time, most promising first."""

    def __init__(
        self,
        made: Compilation,
        number: int,
        target: Target,
        evaluate: Callable[[Scalar], Number],
        seconds: float,
    ) -> None:
        kernel = made.kernels[number]
        assert isinstance(kernel.segment, Segment)
        self._schedules = [each for each in kernel.schedules if isinstance(each, Schedule)]
        self._context, self._evaluate = (kernel.segment, made.storage, target), evaluate
        # The kernel's time in a call, with that of its repeats, and how many edits it has had.
        self.number, self.seconds, self.turns = number, seconds, 0
        self._edits: list[Edit] | None = None
        self._ratios: dict[str, float] = {}
        self._seen: set[str] = set()
        self._coarsest = 1.0

    def _start(self) -> list[Edit]:
        running = [each for each in self._schedules if self._evaluate(each.when)]
        self._coarsest = coarseness(running, self._evaluate)
        script = with_numbers(script_of(running, self._evaluate), self._evaluate)
        routines = other_routines(self._schedules, *self._context, self._evaluate)
        return [
            Edit("factors are constants", script, 2),
            *(each for each in routines if each.script != script),
            *self._neighbours(self._replayed(script) or []),
        ]

    def _neighbours(self, schedules: Sequence[Schedule]) -> list[Edit]:
        segment, _, target = self._context
        return edits_of(schedules, segment, target, self._evaluate)

    def _replayed(self, script: Script) -> list[Schedule] | None:
        try:
            schedules = replay(script, *self._context)
            guards_of(schedules, self._evaluate)
        except ScheduleError:
            return None
        return schedules

    def _promise(self, edit: Edit) -> float:
        return self._ratios.get(edit.name, _UNKNOWN + _EACH_RANK * edit.rank)

    def next(self) -> Edit | None:
        """A legal one that has not been tried, or None if no hope is left."""
        with locks.no_fork:
            edits = self._edits = self._start() if self._edits is None else self._edits
            edits.sort(key=self._promise)
            while edits and self._promise(edits[0]) < _HOPELESS:
                edit = edits.pop(0)
                if not (schedules := self._replayed(edit.script)):
                    continue
                # As it was recorded, with no defaults and with axes numbered in order.
                script = tuple(call for each in schedules for call in each.calls)
                text = format_script(script)
                is_accurate = coarseness(schedules, self._evaluate) <= self._coarsest
                if is_accurate and text not in self._seen:
                    self._seen.add(text)
                    self.turns += 1
                    return edit._replace(script=script)
        return None

    def learn(self, edit: Edit, ratio: float) -> None:
        self._ratios[edit.name] = ratio

    def move_to(self, edit: Edit, ratio: float) -> None:
        self.seconds *= ratio
        with locks.no_fork:
            fresh = [each for each in self._edits or () if each.is_fresh]
            self._edits = fresh + self._neighbours(replay(edit.script, *self._context))
