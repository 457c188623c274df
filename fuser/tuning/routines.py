"""Whole other ways to run a kernel: those that its scheduler passed over at these sizes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

from fuser.analysis.assumptions import Assumptions
from fuser.graphs import postorder
from fuser.ir.scalars import TRUE, Number, Scalar, ScalarOp
from fuser.scheduling.cpu.scheduler import schedule_for_cpu
from fuser.scheduling.language.calls import with_numbers
from fuser.scheduling.replay import script_of
from fuser.scheduling.schedule import Schedule
from fuser.segmentation.segments import Segment
from fuser.segmentation.storage import Storage
from fuser.targets import Cpu, Target
from fuser.tuning.edits import Edit

Evaluate = Callable[[Scalar], Number]


def other_routines(
    schedules: Sequence[Schedule],
    segment: Segment,
    storage: Storage,
    target: Target,
    evaluate: Evaluate,
) -> Iterator[Edit]:
    """`schedules` are all the automatic ones. `replay` tells which sets of them do all the work."""
    running = [each for each in schedules if evaluate(each.when)]
    for other in (each for each in schedules if each not in running):
        implied = {each for each in schedules if _clauses(each) <= _clauses(other)}
        for chosen in (implied, *({*running, other} - {each} for each in running)):
            in_order = [each for each in schedules if each in chosen]
            script = with_numbers((call for each in in_order for call in each.calls), evaluate)
            yield Edit(f"run as {' and '.join(each.name for each in in_order)}", script, 1, True)
    for number in itertools.count() if isinstance(target, Cpu) else ():
        assert isinstance(target, Cpu)
        contrary = _Contrary(evaluate, number)
        made = schedule_for_cpu(segment, storage, target, contrary)
        if not contrary.denied:
            return
        yield Edit(contrary.denied, with_numbers(script_of(made, evaluate), evaluate), 0, True)


def _clauses(schedule: Schedule) -> set[Scalar]:
    def parts(test: Scalar) -> Sequence[Scalar]:
        return test.operands if isinstance(test, ScalarOp) and test.op == "logical_and" else ()

    return {each for each in postorder([schedule.when], parts) if not parts(each)} - {TRUE}


class _Contrary(Assumptions):
    """Gives the other answer to one of a scheduler's questions."""

    def __init__(self, evaluate: Evaluate, number: int) -> None:
        super().__init__(evaluate)
        self._left, self.denied = number, ""

    def holds(self, condition: Scalar, subject: str, quality: str) -> bool:
        answer = super().holds(condition, subject, quality)
        self._left -= 1
        if self._left != -1:
            return answer
        self.denied = f"taken {'not ' * answer}to be {quality}"
        return not answer
