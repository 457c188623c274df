"""Time each kernel and library call of a plan, on the data that the steps before it leave."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import time
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fuser.arguments import Argument, TensorInfo
from fuser.errors import InternalError
from fuser.plan import Plan
from fuser.runtime._native import Launcher
from fuser.runtime.building.toolchain import find_toolchain
from fuser.runtime.loading import loader
from fuser.runtime.loading.clocks import with_ticks
from fuser.tools.common.arrays import memory_for, view_of
from fuser.tools.inspection.contents import Kernel, Segment, Timing
from fuser.tools.streaming import streaming_limit

_FEWEST_CALLS = 7
_SECONDS = 0.05


def with_times(
    plan: Plan,
    segments: Sequence[Segment],
    kernels: Sequence[Kernel],
    spans: Sequence[slice],
    inputs: Sequence[Any],
    arguments: Sequence[Argument],
) -> tuple[list[Segment], list[Kernel]]:
    """`spans` has each segment's steps. The inputs are copied, as a fusion may write to them."""
    copies = [
        view_of(memory_for(value, info), info) if isinstance(info, TensorInfo) else info
        for value, info in zip(inputs, arguments, strict=True)
    ]
    limit = functools.cache(streaming_limit)
    timed_segments, timed_kernels = [], list(kernels)
    for segment, seconds in zip(segments, _time_spans(plan, spans, copies), strict=True):
        timed_segments.append(dataclasses.replace(segment, seconds=seconds))
        if seconds and segment.kernel is not None:
            kernel = kernels[segment.kernel]
            moved = kernel.bytes_read + kernel.bytes_written
            least = limit(kernel.bytes_read, kernel.bytes_written)
            timing = Timing(seconds, moved / seconds, least / seconds)
            timed_kernels[segment.kernel] = dataclasses.replace(kernel, timing=timing)
    return timed_segments, timed_kernels


def _time_spans(plan: Plan, spans: Sequence[slice], inputs: list[Any]) -> list[float | None]:
    """The median time of each, if it is reached. Two readings before it tell what one costs."""
    timed, owners = with_ticks(plan, spans, before=2)
    readings = [array("d") for _ in spans]

    def clock(index: int) -> Callable[..., None]:
        note, now = readings[owners[index]].append, time.perf_counter
        return lambda *_: note(now())

    def miss(*_: object) -> None:
        raise InternalError("A plan does not serve a copy of the arguments it was compiled for.")

    variant, launch = loader.load(timed), Launcher(miss)
    loader.link(variant, timed, find_toolchain(), functions={n: clock(n) for n in owners})
    launch.add(variant)
    deadline = time.perf_counter() + _SECONDS
    for calls in itertools.count(1):
        launch(inputs)
        if calls >= _FEWEST_CALLS and time.perf_counter() > deadline:
            break
    found: list[float | None] = []
    for times in readings:
        first, second, third = np.reshape(times, (-1, 3)).T
        seconds = float(np.median(third - second) - np.median(second - first)) if times else None
        found.append(seconds and max(seconds, time.get_clock_info("perf_counter").resolution))
    return found
