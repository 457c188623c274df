"""Compile a fusion for one call's arguments, and write down each step."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from fuser import settings
from fuser.analysis.ranges import Ranges
from fuser.arguments import Argument
from fuser.codegen import c, cuda
from fuser.errors import FuserError
from fuser.executable import Executable, check_arguments
from fuser.ir import flow
from fuser.ir.evaluate_scalars import evaluator
from fuser.ir.nodes import Fusion, TensorView, Value
from fuser.ir.printer import op_name
from fuser.ir.scalars import Number, Scalar, variables_of
from fuser.kernel.expressions import Memory
from fuser.pipeline import Compilation, compile_fusion
from fuser.plan import Launch, LibraryCall, Plan, Source
from fuser.planning.planner import CompiledKernel
from fuser.runtime.building.toolchain import host_cpu
from fuser.runtime.custom.registry import NoKernelError
from fuser.runtime.loading import loader
from fuser.runtime.loading.binding import bind
from fuser.runtime.process import locks
from fuser.scheduling.loops import LoopSchedule
from fuser.scheduling.replay import code_of
from fuser.scheduling.schedule import Schedule, format_schedule
from fuser.segmentation import segments
from fuser.segmentation.storage import Allocation
from fuser.sequencing.steps import KernelLoop, Put, walk
from fuser.targets import Cpu, Gpu, Target
from fuser.tools.common import words
from fuser.tools.common.arrays import describe_shapes
from fuser.tools.inspection.contents import Cut, Kernel, Op, Routine, Segment
from fuser.tools.inspection.loops import describe_loops, format_loop_schedule
from fuser.tools.inspection.machine_code import compile_to_ptx, disassemble
from fuser.tools.inspection.report import Report
from fuser.tools.inspection.stages import describe_exact_map, describe_stages
from fuser.tools.inspection.timing import with_times
from fuser.tools.inspection.variants import describe_variants
from fuser.tuning.candidates import spelled_out
from fuser.tuning.records import Winner

Measure = Callable[[Scalar], int]
Step = CompiledKernel | segments.Segment


def inspect(
    executable: Executable,
    inputs: Sequence[Any],
    target: str = "c",
    *,
    assembly: bool = False,
    timed: bool = False,
    name: str | None = None,
    traces: Sequence[Executable] = (),
) -> Report:
    """`traces` are all the executables of a function that has several, oldest first."""
    machine = find_target(target)
    if timed and not isinstance(machine, Cpu):
        raise FuserError('Only kernels for target="c" can be timed.')
    flat = describe_shapes(inputs)
    arguments = check_arguments(executable.fusion, flat)
    evaluate, options = evaluator(arguments), settings.options()

    def measure(scalar: Scalar) -> int:
        """What changes as the program runs counts at its most, if that is known."""
        most = ranges.most(scalar)
        return int(evaluate(most).real) if most else 0

    fusions = {"definition": executable.fusion}
    with locks.no_fork:
        scripts = None
        if winner := _winner(executable, arguments, machine):
            options, scripts = spelled_out(winner, executable.fusion, arguments, machine)
        made = compile_fusion(
            executable.fusion,
            arguments,
            machine,
            options,
            fusions.__setitem__,
            share=False,
            scripts=scripts,
        )
        variants = describe_variants(traces or [executable], executable, arguments, machine)
    plan, ranges = made.plan, Ranges(made.fusion.flow)
    # A custom op that has no kernel for this target stays a library call.
    with contextlib.suppress(NoKernelError):
        plan = bind(plan, machine, arguments)
    kernels: list[Kernel] = []
    spans: list[slice] = []
    parts: list[Segment] = []
    for step, span in made.spans():
        spans.append(span)
        first = plan.steps[span.start]
        if isinstance(first, LibraryCall):
            parts.append(_segment(step, None))
            continue
        assert isinstance(first, Launch)
        source = plan.sources[first.source]
        if isinstance(step, CompiledKernel):
            kernel = _kernel(step, made, machine, measure, evaluate)
            schedules = [each for each in step.schedules if isinstance(each, Schedule)]
            number = next(n for n, each in enumerate(made.kernels) if each is step)
            kernel = replace(kernel, code=code_of(schedules, evaluate, number))
        else:
            kernel = _custom_kernel(step, first, source, measure)
        if assembly:
            kernel = _with_machine_code(kernel, plan, span, machine, arguments)
        parts.append(_segment(step, len(kernels)))
        kernels.append(kernel)
    if timed:
        parts, kernels = with_times(plan, parts, kernels, spans, flat, arguments)
    return Report(
        name or _default_name(executable.fusion),
        target,
        machine.isa if isinstance(machine, Cpu) else f"sm_{machine.architecture}",
        tuple(map(words.argument, arguments)),
        describe_stages(fusions),
        describe_exact_map(fusions["concretize"], options.representative),
        _ops(made, measure),
        tuple(parts),
        tuple(Cut(str(cut.producer), str(cut.consumer), cut.reason) for cut in made.cuts),
        tuple(kernels),
        variants,
        tuple(describe_loops(made, [part.kernel for part in parts])),
    )


def _winner(executable: Executable, arguments: Sequence[Argument], target: Target) -> Winner | None:
    """Of the tuned variant that is loaded for such a call."""
    for each in executable.variants:
        if each.winner and each.target == target:
            values = loader.evaluate(each.plan, arguments)
            if all(values[guard] for guard in each.plan.guards):
                return each.winner
    return None


def find_target(name: str) -> Target:
    if name not in ("c", "cuda"):
        raise FuserError(f'The target is {name!r}, but must be "c" or "cuda".')
    return host_cpu() if name == "c" else Gpu()


def _default_name(fusion: Fusion) -> str:
    where = fusion.tensors()[0].where
    return f"{os.path.basename(where.path)}:{where.line}"


def _ops(made: Compilation, measure: Measure) -> tuple[Op, ...]:
    fusion = made.fusion
    outputs = {result.tensor for result in fusion.results} | {w.tensor for w in fusion.writes}
    # Storage adds a copy where a result needs memory of its own.
    tensors = dict.fromkeys([*fusion.tensors(), *(() if fusion.flow else made.storage.outputs)])
    sources = _given_from(fusion)
    # Names go up in a flow's order, and so put what a statement takes before what it gives.
    ordered = sorted(tensors, key=lambda tensor: tensor.name) if fusion.flow else tensors
    return tuple(
        Op(
            str(tensor),
            op_name(tensor),
            tensor.dtype.value,
            tuple(-1 if variables_of(size) else measure(size) for size in tensor.shape),
            tuple(map(str, sources.get(tensor, tensor.producers))),
            tensor in outputs,
            *tensor.where,
        )
        for tensor in ordered
    )


def _given_from(fusion: Fusion) -> dict[TensorView, list[TensorView]]:
    """What each tensor that a statement gives is made from, less the back edges."""
    rows: list[Sequence[Value]] = []
    for s in flow.statements(fusion.flow):
        if isinstance(s, flow.Update):
            rows.append((s.result, s.base, s.values))
        elif isinstance(s, flow.Loop):
            rows += [row for c in s.carries for row in ((c.inner, c.initial), (c.final, c.next))]
        elif isinstance(s, flow.Branch):
            rows += s.choices
    tensors = ([value for value in row if isinstance(value, TensorView)] for row in rows)
    return {row[0]: row[1:] for row in tensors if row}


def _segment(step: Step, kernel: int | None) -> Segment:
    segment = step.segment if isinstance(step, CompiledKernel) else step
    if isinstance(segment, KernelLoop):
        read, written = (tuple(each.name for each in side) for side in _arrays(step))
        return Segment("loop", read, written, _names(_computed_by(segment)), kernel)
    is_custom = kernel is not None and segment is step
    return Segment(
        "custom call" if is_custom else segment.group.kind.value,
        tuple(map(str, segment.inputs)),
        tuple(map(str, segment.outputs)),
        _names(_computed_by(segment)),
        kernel,
    )


def _names(tensors: Iterable[TensorView]) -> tuple[str, ...]:
    return tuple(f"T{name}" for name in sorted({tensor.name for tensor in tensors}))


def _computed_by(step: object) -> list[TensorView]:
    if isinstance(step, KernelLoop):
        return [*step.tensors.values(), *(t for s in walk(step.steps) for t in _computed_by(s))]
    if isinstance(step, segments.Segment):
        return [tensor for anchor in step.anchors for tensor in (*anchor.ops, anchor.tensor)]
    return [step.tensor] if isinstance(step, Put) else []


def _arrays(loop: Step) -> tuple[list[Allocation], list[Allocation]]:
    """Those that a loop's kernel only reads, and those that it writes."""
    assert isinstance(loop, CompiledKernel)
    (lowered,) = loop.lowered
    sides: tuple[list[Allocation], list[Allocation]] = [], []
    for parameter, source in zip(lowered.routine.parameters, lowered.sources, strict=False):
        if isinstance(parameter, Memory) and isinstance(source, Allocation):
            sides[parameter.written].append(source)
    return sides


def _kernel(
    kernel: CompiledKernel,
    made: Compilation,
    machine: Target,
    measure: Measure,
    evaluate: Callable[[Scalar], Number],
) -> Kernel:
    rendered = (
        c.render_with_map(kernel.kernel, machine)
        if isinstance(machine, Cpu)
        else cuda.render_with_map(kernel.kernel)
    )
    lines: dict[str, list[int]] = {}
    for line, tensors in rendered.tensors.items():
        for tensor in tensors:
            lines.setdefault(f"T{tensor}", []).append(line)
    segment, found = kernel.segment, {tensor: tuple(numbers) for tensor, numbers in lines.items()}
    running = [s for s in kernel.schedules if variables_of(s.when) or measure(s.when)]
    names = tuple(schedule.name for schedule in running)
    routines = tuple(Routine(name, span[0], span[-1]) for name, span in rendered.spans.items())
    if isinstance(segment, KernelLoop):
        (schedule,) = kernel.schedules
        assert isinstance(schedule, LoopSchedule)
        read, written = (
            sum(_size(each, made, measure) for each in side) for side in _arrays(kernel)
        )
        text = format_loop_schedule(segment, schedule, evaluate)
        return Kernel("loop", text, kernel.source, names, read, written, found, routines)
    return Kernel(
        segment.group.kind.value,
        "\n".join(
            format_schedule(each, evaluate) for each in running if isinstance(each, Schedule)
        ),
        kernel.source,
        names,
        sum(_bytes_read(tensor, segment, made, measure) for tensor in segment.inputs),
        _bytes(segment.outputs, measure),
        found,
        routines,
    )


def _size(array: Allocation, made: Compilation, measure: Measure) -> int:
    argument = made.fusion.inputs[array.position] if array.kind == "argument" else None
    shape = argument.shape if isinstance(argument, TensorView) else array.shape
    return math.prod(map(measure, shape)) * array.dtype.itemsize


def _custom_kernel(
    segment: segments.Segment, launch: Launch, source: Source, measure: Measure
) -> Kernel:
    lines = tuple(range(1, source.text.count("\n") + 1))
    return Kernel(
        "custom call",
        f"The handler of {source.custom_op} gives the source.",
        source.text,
        (launch.function,),
        _bytes(segment.inputs, measure),
        _bytes(segment.outputs, measure),
        dict.fromkeys(map(str, segment.outputs), lines),
    )


def _bytes(tensors: Sequence[TensorView], measure: Measure) -> int:
    return sum(math.prod(map(measure, t.shape)) * t.dtype.itemsize for t in tensors)


def _bytes_read(
    tensor: TensorView, segment: segments.Segment, made: Compilation, measure: Measure
) -> int:
    """Each element counts once. A slice or a gather reads no more than its loops have points."""
    sizes = map(measure, tensor.shape)
    strides = map(measure, made.storage.locations[tensor].layout.strides)
    held = math.prod(n if stride else min(n, 1) for n, stride in zip(sizes, strides, strict=True))
    points = sum(
        math.prod(measure(axis.extent) for axis in anchor.space)
        for anchor in segment.anchors
        for read in anchor.reads
        if read.tensor is tensor
    )
    return min(held, points) * tensor.dtype.itemsize


def _with_machine_code(
    kernel: Kernel, plan: Plan, span: slice, machine: Target, arguments: Sequence[Argument]
) -> Kernel:
    launches = [step for step in plan.steps[span] if isinstance(step, Launch)]
    if isinstance(machine, Cpu):
        code = disassemble(plan.sources[launches[0].source])
    else:
        code = compile_to_ptx(kernel.source, machine, plan, launches, arguments)
    return dataclasses.replace(
        kernel, assembly=code.text, instructions=code.instructions, resources=code.resources
    )
