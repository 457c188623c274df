"""Compile a fusion for one call's arguments, and write down each step."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from fuser import settings
from fuser.arguments import Argument
from fuser.codegen import c, cuda
from fuser.errors import FuserError
from fuser.executable import Executable, check_arguments
from fuser.ir.evaluate_scalars import evaluator
from fuser.ir.nodes import Fusion, TensorView
from fuser.ir.printer import op_name
from fuser.ir.scalars import Scalar
from fuser.pipeline import Compilation, compile_fusion
from fuser.plan import Launch, LibraryCall, Plan, Source
from fuser.planning.planner import CompiledKernel
from fuser.runtime import locks
from fuser.runtime.custom.binding import bind
from fuser.runtime.registry import NoKernelError
from fuser.runtime.toolchain import host_cpu
from fuser.scheduling.schedule import format_schedule
from fuser.segmentation import segments
from fuser.targets import Cpu, Gpu, Target
from fuser.tools.common import words
from fuser.tools.common.arrays import describe_shapes
from fuser.tools.inspection.machine_code import compile_to_ptx, disassemble
from fuser.tools.inspection.report import Cut, Kernel, Op, Report, Segment
from fuser.tools.inspection.stages import describe_exact_map, describe_stages
from fuser.tools.inspection.timing import time_kernels
from fuser.tools.inspection.variants import describe_variants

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
        return int(evaluate(scalar).real)

    fusions = {"definition": executable.fusion}
    with locks.no_fork:
        made = compile_fusion(
            executable.fusion, arguments, machine, options, fusions.__setitem__, share=False
        )
        variants = describe_variants(traces or [executable], executable, arguments, machine)
    plan = made.plan
    # A custom op that has no kernel for this target stays a library call.
    with contextlib.suppress(NoKernelError):
        plan = bind(plan, machine, arguments)
    kernels: list[Kernel] = []
    spans: list[slice] = []
    parts: list[Segment] = []
    for step, span in _with_spans(made):
        first = plan.steps[span.start]
        if isinstance(first, LibraryCall):
            parts.append(_segment(step, None))
            continue
        source = plan.sources[first.source]
        if isinstance(step, CompiledKernel):
            kernel = _kernel(step, made, machine, measure)
        else:
            kernel = _custom_kernel(step, first, source, measure)
        if assembly:
            kernel = _with_machine_code(kernel, plan, span, machine, arguments)
        parts.append(_segment(step, len(kernels)))
        kernels.append(kernel)
        spans.append(span)
    if timed:
        timings = time_kernels(plan, kernels, spans, flat, arguments)
        kernels = [dataclasses.replace(k, timing=t) for k, t in zip(kernels, timings, strict=True)]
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
    )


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
    tensors = dict.fromkeys([*fusion.tensors(), *made.storage.outputs])
    return tuple(
        Op(
            str(tensor),
            op_name(tensor),
            tensor.dtype.value,
            tuple(map(measure, tensor.shape)),
            tuple(map(str, tensor.producers)),
            tensor in outputs,
            *tensor.where,
        )
        for tensor in tensors
    )


def _with_spans(made: Compilation) -> Iterator[tuple[Step, slice]]:
    """Each segment with its steps in the plan. A kernel has one for each of its routines."""
    start = 0
    for step in made.steps:
        stop = start + (len(step.schedules) if isinstance(step, CompiledKernel) else 1)
        yield step, slice(start, stop)
        start = stop


def _segment(step: Step, kernel: int | None) -> Segment:
    segment = step.segment if isinstance(step, CompiledKernel) else step
    computed = (t for anchor in segment.anchors for t in (*anchor.ops, anchor.tensor))
    is_custom = kernel is not None and segment is step
    return Segment(
        "custom call" if is_custom else segment.group.kind.value,
        tuple(map(str, segment.inputs)),
        tuple(map(str, segment.outputs)),
        tuple(map(str, sorted(dict.fromkeys(computed), key=lambda tensor: tensor.name))),
        kernel,
    )


def _kernel(kernel: CompiledKernel, made: Compilation, machine: Target, measure: Measure) -> Kernel:
    rendered = (
        c.render_with_map(kernel.kernel, machine)
        if isinstance(machine, Cpu)
        else cuda.render_with_map(kernel.kernel)
    )
    lines: dict[str, list[int]] = {}
    for line, tensors in rendered.tensors.items():
        for tensor in tensors:
            lines.setdefault(f"T{tensor}", []).append(line)
    segment = kernel.segment
    return Kernel(
        segment.group.kind.value,
        "\n".join(map(format_schedule, kernel.schedules)),
        kernel.source,
        tuple(schedule.name for schedule in kernel.schedules if measure(schedule.when)),
        sum(_bytes_read(tensor, segment, made, measure) for tensor in segment.inputs),
        _bytes(segment.outputs, measure),
        {tensor: tuple(numbers) for tensor, numbers in lines.items()},
    )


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
