"""The whole compiler: from a fusion and one call's arguments to a plan that serves all like it."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from fuser.analysis.assumptions import Assumptions
from fuser.analysis.layout import Layout, general_layout, input_layout
from fuser.arguments import Argument, TensorInfo
from fuser.codegen import c, cuda
from fuser.errors import ScheduleError
from fuser.ir.evaluate_scalars import Evaluate, evaluator, run_checks
from fuser.ir.nodes import Fusion, Guard, TensorView
from fuser.ir.scalars import Number, Scalar, variables_of
from fuser.kernel.statements import Kernel
from fuser.lowering.flows import lower_loop
from fuser.lowering.gpu import lower_for_gpu
from fuser.lowering.index_width import choose_index_bits
from fuser.lowering.routines import lower
from fuser.passes import optimize
from fuser.plan import Launch, LibraryCall, Plan, Source
from fuser.planning.outlines import Counterparts, Outline
from fuser.planning.planner import CompiledKernel, make_plan, make_source
from fuser.scheduling.cpu.itineraries import in_pointwise_loops
from fuser.scheduling.cpu.scheduler import schedule_for_cpu, schedule_for_waves
from fuser.scheduling.directed import Director
from fuser.scheduling.gpu.scheduler import schedule_for_gpu
from fuser.scheduling.language.calls import Script
from fuser.scheduling.loops import schedule_loop
from fuser.scheduling.replay import guards_of, replay
from fuser.scheduling.schedule import Schedule
from fuser.segmentation.anchors import find_anchors
from fuser.segmentation.groups import Kind
from fuser.segmentation.in_place import protect_readers
from fuser.segmentation.overlaps import protect_views
from fuser.segmentation.segments import Cut, Segment, segment
from fuser.segmentation.storage import Storage
from fuser.segmentation.updates import place_updates
from fuser.sequencing.sequencer import Sequenced, sequence
from fuser.sequencing.steps import KernelLoop, Steps, walk
from fuser.settings import Options
from fuser.targets import Cpu, Gpu, Target


class Compiler(Protocol):
    """A C compiler that can work beside these stages."""

    def is_idle(self) -> bool: ...

    def start(self, part: Source) -> None:
        """Begin on the routines of a kernel that the arguments pick."""

    def name(self, whole: Source) -> None:
        """Learn which source the last part belongs to."""


@dataclass(frozen=True)
class Compilation:
    """The plan, and what each stage made on the way to it."""

    # After the passes, with every guard.
    fusion: Fusion
    storage: Storage
    cuts: tuple[Cut, ...]
    # The kernels and library calls, in the plan's order.
    steps: tuple[CompiledKernel | Segment, ...]
    plan: Plan
    order: Steps

    @property
    def kernels(self) -> list[CompiledKernel]:
        return [step for step in self.steps if isinstance(step, CompiledKernel)]

    def spans(self) -> Iterator[tuple[CompiledKernel | Segment, slice]]:
        """Each with its steps in the plan. A kernel has one for each of its routines."""
        stop, steps = 0, self.plan.steps
        for step in self.steps:
            start = next(
                n for n in range(stop, len(steps)) if isinstance(steps[n], Launch | LibraryCall)
            )
            stop = start + (len(step.schedules) if isinstance(step, CompiledKernel) else 1)
            yield step, slice(start, stop)


def compile_fusion(
    fusion: Fusion,
    arguments: Sequence[Argument],
    target: Target,
    options: Options,
    observe: Callable[[str, Fusion], None] | None = None,
    *,
    made_up: bool = False,
    general: bool = False,
    share: bool = True,
    waves: bool = True,
    compiler: Compiler | None = None,
    scripts: Mapping[int, Script] | None = None,
) -> Compilation:
    """Arguments that are `made_up` need not pass the fusion's checks, and choose no class of sizes.

    A `general` plan serves any strides and sizes, and arguments that overlap. Without `share`, a
    segment that repeats another is compiled all the same, so that its source has its own names and
    lines. `scripts` take the place of the automatic schedules of the kernels with those numbers.
    `waves` says whether the executor will tile a loop's launches across its turns.
    """
    is_gpu = isinstance(target, Gpu)
    fusion = optimize(fusion, arguments, options, observe, general, is_gpu, made_up)
    if not made_up:
        run_checks(fusion, arguments)
    evaluate = evaluator(arguments)

    layouts, guards = {}, list(fusion.guards)
    for value, argument in zip(fusion.inputs, arguments, strict=True):
        if isinstance(value, TensorView) and isinstance(argument, TensorInfo):
            if general:
                layouts[value] = general_layout(value, argument)
            else:
                layouts[value], guard = input_layout(value, argument, evaluate)
                guards.append(guard)
    overlaps = None if general else evaluate
    sizes = None if made_up else overlaps
    fusion, view_guards = protect_views(fusion, overlaps)
    if fusion.flow:
        order = sequence(fusion, layouts, overlaps, is_gpu)
    else:
        fusion, order = _straight_line(fusion, layouts, overlaps, sizes, target)
    storage, work = (
        order.storage,
        [s for s in walk(order.steps) if isinstance(s, Segment | KernelLoop)],
    )

    kernels = _Kernels(
        storage,
        target,
        evaluate,
        sizes,
        share=share and len(work) > 1,
        compiler=compiler,
        general=general,
        in_waves=in_pointwise_loops(order.steps) if waves and not is_gpu else (),
    )
    numbers = {s: n for n, s in enumerate(s for s in work if not _is_call(s))}
    choices = (*fusion.guards, *order.guards)
    own = _given_schedules(fusion, scripts or {}, list(numbers), storage, target, choices)
    steps = [
        s if isinstance(s, Segment) and _is_call(s) else kernels.of(s, own.get(numbers[s]))
        for s in work
    ]
    fusion = replace(fusion, guards=(*guards, *view_guards, *order.guards, *kernels.guards))
    compiled = [step for step in steps if isinstance(step, CompiledKernel)]
    plan = make_plan(fusion, storage, order.steps, compiled)
    return Compilation(fusion, storage, order.cuts, tuple(steps), plan, order.steps)


def rescheduled(
    made: Compilation,
    number: int,
    script: Script,
    target: Target,
    evaluate: Callable[[Scalar], Number],
) -> Compilation:
    """With a script for one kernel and for its repeats. Nothing else is compiled again."""
    old, storage = made.kernels[number], made.storage
    assert isinstance(old.segment, Segment) and not old.counterparts
    kernels = _Kernels(storage, target, evaluate, evaluate)
    new = kernels.of(old.segment, replay(script, old.segment, storage, target))
    steps, guards = list(made.steps), list(kernels.guards)
    for place, step in enumerate(steps):
        if isinstance(step, CompiledKernel) and step.kernel is old.kernel:
            steps[place] = replace(new, segment=step.segment, counterparts=step.counterparts)
            if theirs := step.counterparts:
                guards += (replace(g, condition=theirs.scalar(g.condition)) for g in kernels.guards)
    if any(variables_of(g.condition) or not evaluate(g.condition) for g in guards):
        raise ScheduleError(f"The script does not suit the sizes of a repeat of kernel {number}.")
    fusion = replace(made.fusion, guards=(*made.fusion.guards, *guards))
    compiled = [step for step in steps if isinstance(step, CompiledKernel)]
    plan = make_plan(fusion, storage, made.order, compiled)
    return replace(made, fusion=fusion, steps=tuple(steps), plan=plan)


def _is_call(step: Segment | KernelLoop) -> bool:
    return isinstance(step, Segment) and step.group.kind is Kind.CALL


def _given_schedules(
    fusion: Fusion,
    scripts: Mapping[int, Script],
    work: list[Segment | KernelLoop],
    storage: Storage,
    target: Target,
    choices: Sequence[Guard],
) -> dict[int, list[Schedule]]:
    schedules = {}
    if fusion.directions:
        scripts = {**fusion.directions.scripts, **scripts}
        director = Director(fusion.directions, storage, target)
        for number, step in enumerate(work):
            if isinstance(step, Segment) and (directed := director.schedules(step)):
                schedules[number] = directed
    for number, script in scripts.items():
        segment = work[number] if 0 <= number < len(work) else None
        with _blaming_sizes(choices):
            if not isinstance(segment, Segment):
                why = "a loop" if segment else f"not among the {len(work)} that these inputs need"
                raise ScheduleError(f"{script[0].place if script else ''}kernel {number} is {why}.")
            schedules[number] = replay(script, segment, storage, target)
        if fusion.directions and script is fusion.directions.scripts.get(number):
            # A user's name may be a keyword of C, or that of another launch.
            for place, each in enumerate(schedules[number]):
                each.name = f"launch{place}_{each.name}"
    return schedules


@contextlib.contextmanager
def _blaming_sizes(choices: Sequence[Guard]) -> Iterator[None]:
    """A script that is refused may have been written for the kernels of other sizes."""
    try:
        yield
    except ScheduleError as error:
        if subject := next((guard.subject for guard in choices if guard.subject), None):
            error.args = (
                f"{error}\nSizes decide which kernels {subject} becomes, and a schedule fits only "
                "the kernels that it was written for. If it was printed for other sizes, inspect "
                "these for another, or pass override_user_schedule=True.",
            )
        raise


def _straight_line(
    fusion: Fusion,
    layouts: Mapping[TensorView, Layout],
    overlaps: Evaluate,
    sizes: Evaluate,
    target: Target,
) -> tuple[Fusion, Sequenced]:
    fusion, storage, update_guards = place_updates(fusion, layouts, overlaps)
    assume = None
    if (given := fusion.directions) and (given.tensors or given.is_plain):
        director = Director(given, storage, target)
        anchors = find_anchors(storage, wanted=director.anchors)
        segments, cuts = segment(anchors, storage, check=director.check)
        director.check_followed(segments, cuts)
    else:
        assume = None if isinstance(target, Gpu) else Assumptions(sizes)
        segments, cuts = segment(find_anchors(storage, assume), storage, assume)
    segments, overlap_guards = protect_readers(segments, storage, overlaps)
    guards = (*update_guards, *overlap_guards, *(assume.guards if assume else ()))
    return fusion, Sequenced(tuple(segments), storage, guards, tuple(cuts))


class _Kernels:
    """Compiles segments. With `share`, one that repeats an earlier one takes its kernel."""

    def __init__(
        self,
        storage: Storage,
        target: Target,
        evaluate: Callable[[Scalar], Number],
        sizes: Evaluate,
        *,
        share: bool = False,
        compiler: Compiler | None = None,
        general: bool = False,
        in_waves: Container[Segment] = (),
    ) -> None:
        self._storage, self._target, self._evaluate, self._share = storage, target, evaluate, share
        self._sizes, self._compiler, self._general = sizes, compiler, general
        self._in_waves = in_waves
        self._firsts: dict[Hashable, tuple[Outline, CompiledKernel, list[Guard]]] = {}
        # What the kernels assume of a call.
        self.guards: list[Guard] = []

    def of(self, segment: Segment | KernelLoop, own: list[Schedule] | None) -> CompiledKernel:
        """With the schedules that it is given, or else the automatic ones."""
        if isinstance(segment, KernelLoop):
            return self._compile_loop(segment)
        if own:
            self.guards += guards_of(own, self._evaluate)
        is_shared = self._share and not own
        kernel, guards = self._shared(segment) if is_shared else self._compile(segment, own)
        self.guards += guards
        return kernel

    def _compile_loop(self, loop: KernelLoop) -> CompiledKernel:
        schedule = schedule_loop(loop, self._storage, self._target)
        lowered = lower_loop(loop, schedule, self._storage)
        where = loop.loop.where
        kernel = Kernel(
            (f"The loop at {os.path.basename(where.path)}:{where.line}",), (lowered.routine,)
        )
        if isinstance(self._target, Gpu):
            return CompiledKernel(loop, (schedule,), (lowered,), kernel, cuda.render(kernel))
        text, *_, functions = c.render_with_map(kernel, self._target)
        return CompiledKernel(loop, (schedule,), (lowered,), kernel, text, functions)

    def _shared(self, segment: Segment) -> tuple[CompiledKernel, list[Guard]]:
        outline = Outline(segment, self._storage)
        key = outline.key, segment in self._in_waves
        if found := self._firsts.get(key) or self._firsts.get((key, outline.lines)):
            first, kernel, guards = found
            counterparts = Counterparts(first, outline)
            guards = [replace(g, condition=counterparts.scalar(g.condition)) for g in guards]
            if all(not variables_of(g.condition) and self._evaluate(g.condition) for g in guards):
                return replace(kernel, segment=segment, counterparts=counterparts), guards
        kernel, guards = self._compile(segment)
        # A launch that can fail names the user's line.
        can_fail = any(routine.failures for routine in kernel.kernel.routines)
        self._firsts[(key, outline.lines) if can_fail else key] = outline, kernel, guards
        return kernel, guards

    def _compile(
        self, segment: Segment, own: list[Schedule] | None = None
    ) -> tuple[CompiledKernel, list[Guard]]:
        storage, target = self._storage, self._target
        if isinstance(target, Cpu):
            assume = Assumptions(self._sizes)
            if not own and segment in self._in_waves:
                own = schedule_for_waves(segment, storage, target)
            schedules = own or schedule_for_cpu(segment, storage, target, assume)
            return self._compile_for_cpu(segment, schedules, target), assume.guards
        evaluate = None if self._general else self._evaluate
        schedules = own or schedule_for_gpu(segment, storage, target)
        kernel, guard = _compile_for_gpu(segment, schedules, storage, evaluate)
        return kernel, [guard]

    def _compile_for_cpu(
        self, segment: Segment, schedules: list[Schedule], target: Cpu
    ) -> CompiledKernel:
        lower_one = functools.cache(lambda number: lower(schedules[number], segment, self._storage))

        @functools.cache
        def compiled(*numbers: int) -> CompiledKernel:
            lowered = tuple(map(lower_one, numbers))
            kernel = Kernel(_describe(segment), tuple(each.routine for each in lowered))
            text, *_, functions = c.render_with_map(kernel, target)
            own = tuple(schedules[number] for number in numbers)
            return CompiledKernel(segment, own, lowered, kernel, text, functions)

        every = range(len(schedules))
        if self._compiler and self._compiler.is_idle():
            tests = [schedule.when for schedule in schedules]
            part = compiled(
                *(n for n in every if variables_of(tests[n]) or self._evaluate(tests[n]))
            )
            self._compiler.start(Source("", part.source, functions=part.functions))
            whole = compiled(*every)
            self._compiler.name(make_source(whole.source, whole.functions))
        return compiled(*every)


def _compile_for_gpu(
    segment: Segment,
    planned: list[Schedule],
    storage: Storage,
    evaluate: Callable[[Scalar], Number] | None,
) -> tuple[CompiledKernel, Guard]:
    forms = [form for schedule in planned for form in lower_for_gpu(schedule, segment, storage)]
    schedules, lowered = zip(*forms, strict=True)
    bits, guard = choose_index_bits([each.frame for each in lowered], evaluate)
    kernel = Kernel(_describe(segment), tuple(each.routine for each in lowered), bits)
    return CompiledKernel(segment, schedules, lowered, kernel, cuda.render(kernel)), guard


def _describe(segment: Segment) -> tuple[str, ...]:
    inputs, outputs = (", ".join(map(str, side)) for side in (segment.inputs, segment.outputs))
    kind = "contraction" if segment.group.products else segment.group.kind.value
    return (f"A {kind} kernel: ({inputs}) -> ({outputs})",)
