"""A candidate: the fusion compiled with some kernels' scripts in place of their own schedules."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fuser import settings
from fuser.ir.evaluate_scalars import evaluator
from fuser.pipeline import Compilation, compile_fusion, rescheduled
from fuser.runtime import collector, locks
from fuser.scheduling.language.calls import Axis, Call, Script, format_script
from fuser.tuning.edits import Edit
from fuser.tuning.job import Job
from fuser.tuning.records import Record

LIBRARY = "products are library calls"


@dataclass(frozen=True, eq=False)
class Candidate:
    made: Compilation
    with_library: bool
    scripts: Mapping[int, Script] = field(default_factory=dict)
    # For each of those kernels, the names of its edits.
    history: Mapping[int, tuple[str, ...]] = field(default_factory=dict)

    def edited(self, job: Job, number: int, edit: Edit) -> Candidate:
        with locks.no_fork, collector.paused():
            made = rescheduled(self.made, number, edit.script, job.target, evaluator(job.arguments))
        names = (*(() if edit.is_fresh else self.history.get(number, ())), edit.name)
        scripts, history = {**self.scripts, number: edit.script}, {**self.history, number: names}
        return Candidate(made, self.with_library, scripts, history)

    @property
    def changes(self) -> tuple[str, ...]:
        edits = (f"kernel {n}, {name}" for n in sorted(self.history) for name in self.history[n])
        return (*[LIBRARY] * self.with_library, *edits)

    def spans_of(self, number: int) -> list[slice]:
        """The steps of a kernel and of its repeats."""
        kernel = self.made.kernels[number].kernel
        return [span for step, span in self.made.spans() if getattr(step, "kernel", 0) is kernel]

    def code(self) -> str:
        return "\n".join(format_script(script, n) for n, script in sorted(self.scripts.items()))

    def stored_scripts(self) -> tuple[tuple[int, list[Any]], ...]:
        return tuple(
            (number, [[c.primitive, _stored({**c.arguments}), _stored(c.results)] for c in script])
            for number, script in self.scripts.items()
        )


def automatic(job: Job, with_library: bool) -> Candidate:
    options = settings.options()
    if with_library:
        options = replace(options, disabled_passes=options.disabled_passes | {"products"})
    with locks.no_fork, collector.paused():
        made = compile_fusion(job.fusion, job.arguments, job.target, options)
    return Candidate(made, with_library)


def rebuilt(job: Job, record: Record) -> Candidate:
    candidate = automatic(job, record.with_library)
    for number, calls in record.scripts:
        script = tuple(
            Call(primitive, {n: _revived(value) for n, value in given.items()}, _revived(results))
            for primitive, given, results in calls
        )
        candidate = candidate.edited(job, number, Edit("", script, 0))
    return candidate


def _stored(value: Any) -> Any:
    if isinstance(value, Axis):
        return {"axis": value.number}
    if isinstance(value, dict):
        return {name: _stored(each) for name, each in value.items()}
    return [*map(_stored, value)] if isinstance(value, tuple) else value


def _revived(value: Any) -> Any:
    if isinstance(value, dict):
        return Axis(value["axis"])
    return tuple(map(_revived, value)) if isinstance(value, list) else value
