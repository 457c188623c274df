"""A candidate: the fusion compiled with some kernels' scripts in place of their own schedules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fuser import settings
from fuser.arguments import Argument
from fuser.ir.evaluate_scalars import evaluator
from fuser.ir.nodes import Fusion, TensorView
from fuser.pipeline import Compilation, compile_fusion, rescheduled
from fuser.planning.outlines import Outline
from fuser.planning.planner import CompiledKernel
from fuser.runtime.process import collector, locks
from fuser.scheduling.language.calls import Axis, Call, Script, format_script
from fuser.segmentation.segments import Segment
from fuser.settings import Options
from fuser.targets import Target
from fuser.tuning.edits import Edit
from fuser.tuning.job import Job
from fuser.tuning.records import Winner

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


def _options(with_library: bool) -> Options:
    options = settings.options()
    return replace(
        options, disabled_passes=options.disabled_passes.union(["products"] * with_library)
    )


def automatic(job: Job, with_library: bool) -> Candidate:
    with locks.no_fork, collector.paused():
        made = compile_fusion(job.fusion, job.arguments, job.target, _options(with_library))
    return Candidate(made, with_library)


def rebuilt(job: Job, record: Winner) -> Candidate:
    candidate = automatic(job, record.with_library)
    for number, calls in record.scripts:
        candidate = candidate.edited(job, number, Edit("", _script(calls, {}), 0))
    return candidate


def spelled_out(
    record: Winner, fusion: Fusion, arguments: Sequence[Argument], target: Target
) -> tuple[Options, dict[int, Script]]:
    """What makes `compile_fusion` give the winner. Each repeat has a script in its own names."""
    options, scripts = _options(record.with_library), {}
    made = compile_fusion(fusion, arguments, target, options)

    def tensors(kernel: CompiledKernel) -> list[str]:
        assert isinstance(kernel.segment, Segment)
        nodes = Outline(kernel.segment, made.storage).nodes
        return [str(node) for node in nodes if isinstance(node, TensorView)]

    for first, calls in ((made.kernels[number], calls) for number, calls in record.scripts):
        for number, kernel in enumerate(made.kernels):
            if kernel.kernel is first.kernel:
                names = dict(zip(tensors(first), tensors(kernel), strict=True))
                scripts[number] = _script(calls, names)
    return options, scripts


def _script(calls: list[Any], names: Mapping[str, str]) -> Script:
    def revived(value: Any) -> Any:
        if isinstance(value, dict):
            return Axis(value["axis"])
        return tuple(map(revived, value)) if isinstance(value, list) else names.get(value, value)

    return tuple(
        Call(primitive, {name: revived(value) for name, value in given.items()}, revived(results))
        for primitive, given, results in calls
    )


def _stored(value: Any) -> Any:
    if isinstance(value, Axis):
        return {"axis": value.number}
    if isinstance(value, dict):
        return {name: _stored(each) for name, each in value.items()}
    return [*map(_stored, value)] if isinstance(value, tuple) else value
