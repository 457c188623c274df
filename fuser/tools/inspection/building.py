"""Compile a fusion for one call's arguments, and write down each step."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

from fuser import settings
from fuser.codegen import c, cuda
from fuser.errors import FuserError, InputError
from fuser.executable import Executable, check_arguments
from fuser.ir.evaluate_scalars import evaluator
from fuser.ir.nodes import Fusion, TensorView
from fuser.ir.printer import op_name
from fuser.ir.scalars import Scalar
from fuser.pipeline import Compilation, compile_fusion
from fuser.planning.planner import CompiledKernel
from fuser.runtime import locks
from fuser.runtime.toolchain import host_cpu
from fuser.scheduling.schedule import format_schedule
from fuser.segmentation import segments
from fuser.targets import Cpu, Gpu, Target
from fuser.tools.inspection import words
from fuser.tools.inspection.arrays import described
from fuser.tools.inspection.machine_code import compile_to_ptx, disassemble
from fuser.tools.inspection.report import Cut, Kernel, Op, Report, Segment
from fuser.tools.inspection.stages import describe_exact_map, describe_stages
from fuser.tools.inspection.timing import time_kernels
from fuser.tools.inspection.variants import describe_variants

Measure = Callable[[Scalar], int]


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
    flat = flatten(inputs)
    arguments = check_arguments(executable.fusion, flat)
    evaluate, options = evaluator(arguments), settings.options()

    def measure(scalar: Scalar) -> int:
        return int(evaluate(scalar).real)

    fusions = {"definition": executable.fusion}
    with locks.no_fork:
        made = compile_fusion(executable.fusion, arguments, machine, options, fusions.__setitem__)
        variants = describe_variants(traces or [executable], executable, arguments, machine)
    kernels = [_kernel(kernel, made, machine, measure) for kernel in made.kernels]
    if assembly:
        pairs = zip(kernels, made.kernels, strict=True)
        kernels = [_with_machine_code(*pair, machine, measure) for pair in pairs]
    if timed:
        timings = time_kernels(made, kernels, flat, arguments)
        kernels = [dataclasses.replace(k, timing=t) for k, t in zip(kernels, timings, strict=True)]
    return Report(
        name or _default_name(executable.fusion),
        target,
        machine.isa if isinstance(machine, Cpu) else f"sm_{machine.architecture}",
        tuple(map(words.argument, arguments)),
        describe_stages(fusions),
        describe_exact_map(fusions["concretize"], options.representative),
        _ops(made, measure),
        _segments(made),
        tuple(Cut(str(cut.producer), str(cut.consumer), cut.reason) for cut in made.cuts),
        tuple(kernels),
        variants,
    )


def find_target(name: str) -> Target:
    if name not in ("c", "cuda"):
        raise FuserError(f'The target is {name!r}, but must be "c" or "cuda".')
    return host_cpu() if name == "c" else Gpu()


def flatten(inputs: Sequence[Any]) -> list[Any]:
    """The inputs of a call, one for each of the fusion's, with shapes and dtypes described."""
    if not isinstance(inputs, list | tuple):
        raise InputError(f"The inputs must be in a list or a tuple, not a {type(inputs).__name__}.")
    values = map(described, inputs)
    return [item for v in values for item in (v if isinstance(v, list | tuple) else [v])]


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


def _segments(made: Compilation) -> tuple[Segment, ...]:
    found = []
    kernels = 0
    for step in made.steps:
        is_kernel = isinstance(step, CompiledKernel)
        segment = step.segment if isinstance(step, CompiledKernel) else step
        computed = (t for anchor in segment.anchors for t in (*anchor.ops, anchor.tensor))
        found.append(
            Segment(
                segment.group.kind.value,
                tuple(map(str, segment.inputs)),
                tuple(map(str, segment.outputs)),
                tuple(map(str, sorted(dict.fromkeys(computed), key=lambda tensor: tensor.name))),
                kernels if is_kernel else None,
            )
        )
        kernels += is_kernel
    return tuple(found)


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
        sum(math.prod(map(measure, t.shape)) * t.dtype.itemsize for t in segment.outputs),
        {tensor: tuple(numbers) for tensor, numbers in lines.items()},
    )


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
    kernel: Kernel, compiled: CompiledKernel, machine: Target, measure: Measure
) -> Kernel:
    if isinstance(machine, Cpu):
        code = disassemble(kernel.source)
    else:
        shared = {each.routine.name: measure(each.scratch_bytes) for each in compiled.lowered}
        code = compile_to_ptx(
            kernel.source, machine, {name: shared[name] for name in kernel.launches}
        )
    return dataclasses.replace(
        kernel, assembly=code.text, instructions=code.instructions, resources=code.resources
    )
