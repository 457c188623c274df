"""The calls of `fd.sched` that concern whole kernels: the automatic schedule, and scripts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fuser.errors import ScheduleError
from fuser.frontends.dsl.fusion_view import FusionView
from fuser.frontends.dsl.loops.kinds import SchedulerType
from fuser.frontends.dsl.recording import Recording
from fuser.frontends.dsl.scheduling.scripts import LaunchScript
from fuser.runtime.process import locks


@dataclass(frozen=True)
class HeuristicParams:
    """An automatic schedule. To change it, edit its `code` and run that in the definition."""

    scheduler_type: SchedulerType
    code: str

    def __str__(self) -> str:
        return self.code


class Automatic:
    _recording: Recording

    def plan(self, name: str, kernel: int = 0, **options: Any) -> LaunchScript:
        """Start a launch of the kernel with this number, as in the code that `inspect` prints."""
        return LaunchScript(self._recording, kernel, name, options)

    def find_compatible_schedulers(
        self, fusion: FusionView, inputs: Sequence[Any]
    ) -> list[SchedulerType]:
        """The kind of the fusion's one kernel, or nothing if it has several."""
        kind, _ = _automatic(fusion, inputs)
        return [kind] if kind else []

    def can_schedule(
        self, fusion: FusionView, scheduler_type: SchedulerType, inputs: Sequence[Any]
    ) -> tuple[bool, str]:
        kind, text = _automatic(fusion, inputs)
        if kind == scheduler_type:
            return True, ""
        return False, f"The fusion's kernel is of type {kind}." if kind else text

    def compute_heuristics(
        self, fusion: FusionView, scheduler_type: SchedulerType, inputs: Sequence[Any]
    ) -> HeuristicParams:
        fits, reason = self.can_schedule(fusion, scheduler_type, inputs)
        if not fits:
            raise ScheduleError(
                f"{self._recording.builder.where()}: not {scheduler_type}. {reason}"
            )
        return HeuristicParams(SchedulerType(scheduler_type), _automatic(fusion, inputs)[1])

    def schedule(
        self,
        fusion: FusionView,
        scheduler_type: SchedulerType,
        inputs: Sequence[Any] | HeuristicParams,
    ) -> HeuristicParams:
        """Let `manual_execute` take the automatic schedule."""
        if not isinstance(inputs, HeuristicParams):
            inputs = self.compute_heuristics(fusion, scheduler_type, inputs)
        self.automatic()
        return inputs

    def automatic(self) -> None:
        with self._recording.reopened():
            self._recording.record("sched.automatic", lambda: None, (), {})


def _automatic(fusion: FusionView, inputs: Sequence[Any]) -> tuple[SchedulerType | None, str]:
    with locks.no_fork:
        from fuser.frontends.dsl.scheduling.heuristics import describe  # it brings the compiler

        return describe(fusion._fusion, fusion._flatten(inputs))
