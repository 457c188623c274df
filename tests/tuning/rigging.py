"""Searches whose outcome is known: they try only the edits that a test names, on a false clock."""

import contextlib
import dataclasses
import math
import re
from unittest import mock

from fuser import DataType, FusionDefinition
from fuser.frontends.dsl.definition import executable_of
from fuser.plan import Launch
from fuser.tuning import candidates, search
from fuser.tuning.bench import Bench
from fuser.tuning.frontier import Frontier

LONG = 3600


@contextlib.contextmanager
def only(pattern, most=1):
    """Each kernel gets at most so many edits, whose names match."""
    promise, take = Frontier._promise, Frontier.next

    def picky(self, edit):
        return promise(self, edit) if re.search(pattern, edit.name) else 2.0

    with (
        mock.patch.object(Frontier, "_promise", picky),
        mock.patch.object(Frontier, "next", lambda s: take(s) if s.turns < most else None),
        mock.patch.object(search, "_LEAST_SHARE", 0),
        mock.patch.object(search, "_SPINNING_SECONDS", 0),
    ):
        yield


@contextlib.contextmanager
def rigged(pattern, most=1, seconds=lambda: 0.5):
    """The default takes 1 s, and each launch of other code multiplies that by `seconds()`."""

    def sample(self, trial):
        self.spans(trial)
        plan, default = trial.plan, {source.key for source in self._job.default.sources}
        keys = [plan.sources[step.source].key for step in plan.steps if isinstance(step, Launch)]
        return math.prod(seconds() for key in keys if key not in default)

    with only(pattern, most), mock.patch.object(Bench, "sample", sample):
        yield


def no_search():
    return mock.patch.object(search, "search", side_effect=AssertionError("it searched"))


def miscompiled(old, new):
    """Candidates get a fault in their source."""
    rescheduled = candidates.rescheduled

    def faulty(*arguments):
        made = rescheduled(*arguments)
        (source,) = made.plan.sources
        text, count = re.subn(old, new, source.text)
        assert count, source.text
        source = dataclasses.replace(source, key=source.key + new, text=text)
        return dataclasses.replace(made, plan=dataclasses.replace(made.plan, sources=(source,)))

    return mock.patch.object(candidates, "rescheduled", faulty)


def define(function, *arrays):
    with FusionDefinition() as fd:
        tensors = [fd.define_tensor([-1] * x.ndim, dtype=_dtype(x)) for x in arrays]
        results = function(fd, *tensors)
        for each in results if isinstance(results, tuple) else [results]:
            fd.add_output(each)
    return fd


def _dtype(x):

    return DataType(str(x.dtype).removeprefix("torch."))


def plan_of(fd, inputs):
    fd.execute(inputs)
    return executable_of(fd).serving(inputs).plan
