"""Time each kernel of a plan, on the data that the steps before it leave."""

from __future__ import annotations

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

from fuser.arguments import Argument, TensorInfo
from fuser.errors import InternalError
from fuser.plan import Plan
from fuser.runtime import loader
from fuser.runtime._native import Launcher
from fuser.runtime.toolchain import find_toolchain
from fuser.tools.common.arrays import memory_for, view_of
from fuser.tools.inspection.report import Kernel, Timing
from fuser.tools.streaming import streaming_limit

_SAMPLES = 7
_SAMPLE_SECONDS = 0.005
_MOST_REPEATS = 4096


def time_kernels(
    plan: Plan,
    kernels: Sequence[Kernel],
    spans: Sequence[slice],
    inputs: Sequence[Any],
    arguments: Sequence[Argument],
) -> list[Timing]:
    """`spans` has each kernel's steps. The inputs are copied, as a fusion may write to them."""
    copies = [
        view_of(memory_for(value, info), info) if isinstance(info, TensorInfo) else info
        for value, info in zip(inputs, arguments, strict=True)
    ]
    limit = functools.cache(streaming_limit)
    timings = []
    for kernel, steps in zip(kernels, spans, strict=True):
        seconds = _time_steps(plan, steps, copies)
        moved = kernel.bytes_read + kernel.bytes_written
        share = limit(kernel.bytes_read, kernel.bytes_written) / seconds
        timings.append(Timing(seconds, moved / seconds, share))
    return timings


def _time_steps(plan: Plan, steps: slice, inputs: list[Any]) -> float:
    """Repeat the steps within the plan until they outweigh the rest, and subtract the rest."""
    once = _timer(plan, inputs)
    repeats = 2
    while True:
        padded = (
            *plan.steps[: steps.stop],
            *plan.steps[steps] * repeats,
            *plan.steps[steps.stop :],
        )
        often = _timer(dataclasses.replace(plan, steps=padded), inputs)
        if often() > max(3 * once(), _SAMPLE_SECONDS) or repeats >= _MOST_REPEATS:
            extra = statistics.median(often() - once() for _ in range(_SAMPLES))
            return max(extra / repeats, time.get_clock_info("perf_counter").resolution)
        repeats *= 4


def _timer(plan: Plan, inputs: list[Any]) -> Callable[[], float]:
    def miss(*_: object) -> None:
        raise InternalError("A plan does not serve a copy of the arguments it was compiled for.")

    variant = loader.load(plan)
    loader.link(variant, plan, find_toolchain())
    launch = Launcher(miss)
    launch.add(variant)
    launch(inputs)

    def run() -> float:
        start = time.perf_counter()
        launch(inputs)
        return time.perf_counter() - start

    return run
