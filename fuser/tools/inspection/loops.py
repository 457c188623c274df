"""Where each of a program's loops runs, and why."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from fuser.ir.printer import format_scalar
from fuser.ir.scalars import Number, Scalar, variables_of
from fuser.pipeline import Compilation
from fuser.planning.planner import CompiledKernel
from fuser.scheduling.loops import LoopSchedule
from fuser.scheduling.schedule import format_schedule
from fuser.segmentation.segments import Segment
from fuser.sequencing.steps import KernelLoop, Repeat, Steps, bodies, loops_in
from fuser.tools.inspection.contents import Loop


def describe_loops(made: Compilation, numbers: Sequence[int | None]) -> Iterator[Loop]:
    """`numbers` has the kernel of each of the compilation's steps."""
    homes: dict[Repeat, tuple[int | None, LoopSchedule]] = {}
    for step, number in zip(made.steps, numbers, strict=True):
        if isinstance(step, CompiledKernel) and isinstance(step.segment, KernelLoop):
            (schedule,) = step.schedules
            assert isinstance(schedule, LoopSchedule)
            homes |= dict.fromkeys(loops_in([step.segment]), (number, schedule))
    for loop in loops_in(made.order):
        number, home = homes.get(loop, (None, None))
        parallel = _parallel(loop, home) if home else ()
        reason = None if parallel else loop.obstacle or _why_independent_is_serial(loop, home)
        yield Loop(*loop.where, number, loop.objection, parallel, reason)


def _parallel(loop: Repeat, schedule: LoopSchedule) -> tuple[str, ...]:
    return ("threads",) * (loop in schedule.parallel) + ("lanes",) * (loop in schedule.in_lanes)


def _why_independent_is_serial(loop: Repeat, schedule: LoopSchedule | None) -> str:
    if schedule is None:
        return "the kernels of each turn have the threads"
    around = "has the threads" if schedule.parallel else "is serial, and runs on one thread"
    lanes = "" if schedule.block else ", and its turns do not suit lanes"
    return f"the loop around it {around}{lanes}"


def format_loop_schedule(
    kernel: KernelLoop, schedule: LoopSchedule, evaluate: Callable[[Scalar], Number]
) -> str:
    def show(scalar: Scalar) -> str:
        return format_scalar(scalar) if variables_of(scalar) else str(evaluate(scalar))

    def lines(steps: Steps, indent: str) -> Iterator[str]:
        for step in steps:
            if isinstance(step, Repeat):
                ends = ", ".join(map(show, (step.start, step.stop)))
                head = (
                    f"for {format_scalar(step.counter)} in range({ends})"
                    if step.counter
                    else "while"
                )
                yield f"{indent}{head}: {', '.join(_parallel(step, schedule)) or 'serial'}"
            for row in schedule.rows[step] if isinstance(step, Segment) else ():
                yield from (indent + line for line in format_schedule(row, evaluate).splitlines())
            for body in bodies(step):
                yield from lines(body, indent + "  " * isinstance(step, Repeat))

    return "\n".join([schedule.name, *lines(kernel.steps, "  ")])
