"""Edits the automatic schedule of each contraction at random, and keeps the edits that pass."""

import contextlib
import random
from unittest import mock

from fuser import pipeline
from fuser.errors import ScheduleError
from fuser.scheduling.language.calls import Axis, format_script
from fuser.scheduling.replay import replay

EDITS = 40


def edited(script, rng):
    calls, at = list(script), rng.randrange(1, len(script))
    axes = [Axis(n) for n in range(6)] + [axis for call in script for axis in call.results]
    tensors = [call.arguments["tensor"] for call in script if "tensor" in call.arguments]

    def changed(name, value):
        if isinstance(value, Axis):
            return rng.choice(axes)
        if type(value) is tuple:
            parts = [*value, *rng.sample(axes, rng.random() < 0.3)]
            return tuple(rng.sample(parts, max(0, len(parts) - (rng.random() < 0.3))))
        if name in ("nest", "inside"):
            return value + rng.choice((-2, -1, 1))
        if name in ("factor", "turns"):
            return rng.choice((1, 2, 3, 4, 5, 7, 8, 16, 20, 48, 100))
        return rng.choice(tensors) if name in ("tensor", "reader") else value

    match rng.randrange(6):
        case 0:
            del calls[at]
        case 1:
            calls.insert(rng.randrange(1, len(calls)), calls.pop(at))
        case _ if calls[at].arguments:
            name, value = rng.choice([*calls[at].arguments.items()])
            calls[at] = calls[at].changed(**{name: changed(name, value)})
    return tuple(calls)


@contextlib.contextmanager
def edited_trees():
    automatic = pipeline.schedule_for_cpu

    def schedule(segment, storage, cpu, assume):
        schedules = automatic(segment, storage, cpu, assume)
        script = schedules[0].calls
        rng = random.Random(format_script(script))
        for _ in range(EDITS if segment.group.products else 0):
            with contextlib.suppress(ScheduleError):
                attempt = edited(edited(script, rng) if rng.random() < 0.3 else script, rng)
                schedules, script = replay(attempt, segment, storage, cpu), attempt
        return schedules

    with mock.patch.object(pipeline, "schedule_for_cpu", schedule):
        yield
