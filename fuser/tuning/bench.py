"""Runs and times plans on a call's arguments, and changes nothing of the user's."""

from __future__ import annotations

import functools
import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fuser.dtypes import DataType
from fuser.errors import InternalError
from fuser.plan import LibraryCall, Plan
from fuser.runtime._native import Launcher
from fuser.runtime.building.toolchain import Toolchain
from fuser.runtime.custom import library
from fuser.runtime.loading import loader
from fuser.runtime.loading.clocks import with_ticks
from fuser.tuning.arrays import Arrays, Copies, to_host
from fuser.tuning.job import Job

# A sample is the median of as many calls as fit into this time.
SAMPLE_SECONDS = 0.002
_MOST_CALLS = 200
# Writing this many times a GPU's cache empties it, and gives the host time to queue the call.
_CACHES_FLUSHED = 4
_POISON = 0x55


@dataclass(eq=False)
class Runnable:
    """A plan that is ready to run."""

    plan: Plan
    launcher: Launcher
    # For each timed span, the clock's readings in the last call: a start, a stop, and so on.
    readings: list[list[Any]]


def is_custom(step: object) -> bool:
    return isinstance(step, LibraryCall) and step.name not in library.BUILT_IN


def _miss(*_: object) -> None:
    raise InternalError("A plan does not serve the arguments that it was compiled for.")


class Bench:
    """On a GPU, use it with the place entered."""

    def __init__(self, job: Job) -> None:
        self._job, self._place, self._arrays = job, job.place, Arrays(job)
        self._written = [n for n, each in enumerate(job.default.parameters) if each.written]
        self._copies = Copies(self._arrays, job, self._written)
        self._stand_ins: dict[tuple[DataType, tuple[int, ...]], Any] = {}
        self._now: Any = time.perf_counter
        self._between: Any = lambda start, stop: stop - start
        self._flushed = None
        if place := job.place:
            self._now, self._between = place.framework.new_event, place.framework.seconds_between
            size = _CACHES_FLUSHED * place.device.cache_bytes
            self._flushed = self._arrays.bytes_of(self._arrays.memory(size), size)

    def close(self) -> None:
        """Let go of all arrays at once. CUDA graphs refuse to start beside any that are alive."""
        self._stand_ins.clear()
        self._copies, self._flushed = Copies(self._arrays, self._job, ()), None

    def load(self, plan: Plan, spans: Sequence[slice] = ()) -> Runnable:
        """Compile it, with a clock around those spans of steps."""
        timed, owners = with_ticks(plan, spans)
        readings: list[list[Any]] = [[] for _ in spans]
        now = self._now

        def tick(into: list[Any]) -> library.Function:
            return lambda *_: into.append(now())

        functions = {n: tick(readings[owner]) for n, owner in owners.items()}
        for n, step in enumerate(timed.steps):
            if n not in owners and isinstance(step, LibraryCall) and is_custom(step):
                functions[n] = functools.partial(self._stand_in, step)
        variant, machine = loader.load(timed, self._place), self._job.machine
        if isinstance(machine, Toolchain):
            loader.link(variant, timed, machine, self._copies.inputs, functions=functions)
        else:
            machine.link(variant, timed, functions)
        launcher = Launcher(_miss)
        launcher.add(variant)
        return Runnable(plan, launcher, readings)

    def _stand_in(self, step: LibraryCall, _: Sequence[Any], results: Sequence[Any]) -> None:
        """A custom op may have effects, so made-up values take the place of its results."""
        for result, array in zip(results, step.arrays[-len(results) :], strict=True):
            key = array.dtype, tuple(result.shape)
            if key not in self._stand_ins and 0 not in result.shape:
                values = np.random.default_rng(0).uniform(1, 4, result.shape)
                self._stand_ins[key] = self._arrays.from_host(values.astype(array.dtype.numpy))
            if key in self._stand_ins:
                result[...] = self._stand_ins[key]

    def _call(self, trial: Runnable, copies: Copies) -> list[Any]:
        for each in trial.readings:
            each.clear()
        if self._place:
            return trial.launcher.run_in(self._place, copies.inputs)
        return trial.launcher(copies.inputs)

    def results(self, trial: Runnable) -> list[Any]:
        """Its results and then the arguments that it writes, valid until the next call."""
        self._copies.restore()
        self._poison(trial.plan, self._call(trial, self._copies))
        self._copies.restore()
        return self._on_host(trial, self._copies)

    def _poison(self, plan: Plan, results: list[Any]) -> None:
        """The next call may get this memory, in which it must not find right answers."""
        for number, result in zip(plan.results, results, strict=True):
            buffer = plan.buffers[number]
            size = math.prod(result.shape) * buffer.dtype.itemsize
            if buffer.kind == "result" and size:
                self._arrays.bytes_of(result, size)[...] = _POISON

    def _on_host(self, trial: Runnable, copies: Copies) -> list[Any]:
        results = self._call(trial, copies)
        return [*map(to_host, results), *(to_host(copies.inputs[n]) for n in self._written)]

    def nudged_results(self, trial: Runnable) -> list[Any]:
        """With each float of the arguments moved a few roundings toward zero, at random."""
        rng = np.random.default_rng(0)

        def nudge(values: Any, dtype: DataType) -> None:
            if dtype.real.is_float:
                most = {8: 2.0**-46, 4: 2.0**-17}.get(dtype.real.itemsize, 2.0**-7)
                with np.errstate(all="ignore"):
                    values[...] = values * (1 - most * rng.random(values.shape))

        copies = Copies(self._arrays, self._job, range(len(self._job.inputs)))
        copies.restore()
        copies.change(nudge)
        return self._on_host(trial, copies)

    def spans(self, trial: Runnable) -> list[float]:
        """The seconds that one call spends in each span or, if it has none, in all."""
        self._copies.restore()
        if self._flushed is not None:
            self._flushed[...] = 0
        start = self._now()
        self._call(trial, self._copies)
        return [
            sum(map(self._between, readings[::2], readings[1::2]))
            for readings in trial.readings or [[start, self._now()]]
        ]

    def sample(self, trial: Runnable) -> float:
        end, times = time.perf_counter() + SAMPLE_SECONDS, list[float]()
        while not times or (time.perf_counter() < end and len(times) < _MOST_CALLS):
            times.append(sum(self.spans(trial)))
        return max(statistics.median_low(times), 1e-9)
