"""Gives each size class the plan of its winner, from the cache or from a search."""

from __future__ import annotations

import math
import numbers
import re
from dataclasses import dataclass, field, replace
from typing import Any

from fuser import settings
from fuser.errors import InputError
from fuser.ir.printer import format_fusion
from fuser.plan import Plan
from fuser.runtime.building import plan_json
from fuser.runtime.building.cache import Cache, make_key
from fuser.runtime.loading import loader
from fuser.runtime.process import locks
from fuser.tuning.classes import confined, opposite, served_by, size_class
from fuser.tuning.job import Job
from fuser.tuning.records import Tuning, Winner

SECONDS = 10.0


@dataclass(eq=False)
class Tuner:
    """A call in a new size class may search for `share` of the budget, which is `usual` if unset.

    One shape always gets one plan: each is guarded so that it serves no call that another does.
    """

    share: float = 1.0
    usual: float = SECONDS
    # The outcome for each variant, in order.
    tunings: list[Tuning] = field(default_factory=list)
    # By key, for a cache that cannot be written or that has been cleared.
    _records: dict[str, Winner] = field(default_factory=dict)

    def search(self, job: Job, seconds: float | None) -> Tuning:
        """Tune on request. Later plans follow the outcome."""
        return self._record(job, 1.0, seconds).tuning

    def plan_for(self, job: Job) -> tuple[Plan, Winner | None]:
        """With its record, if it is a winner."""
        try:
            record = self._record(job, self.share, None)
        except (InputError, MemoryError) as error:
            # If the call itself cannot run, it will say so.
            record = Winner(Tuning(note=f"a trial call failed. {error}".rstrip(".")), 0.0)
        self.tunings.append(record.tuning)
        in_class = size_class(job.fusion, job.arguments)
        if not record.serves:
            return confined(job.default, in_class), None
        others = confined(job.default, in_class, opposite(record.serves))
        if loader.load(others, job.place).serves(job.inputs):
            return others, None
        return confined(_winning_plan(job, record), in_class, served_by(job.default)), record

    def _record(self, job: Job, share: float, seconds: float | None) -> Winner:
        seconds = settings.tune_seconds() if seconds is None else seconds
        budget = share * (self.usual if seconds is None else seconds)
        cache, key = Cache.current(), _key(job)

        def known() -> Winner | None:
            if key not in self._records and (text := cache.read(f"tuned/{key}")):
                self._records[key] = Winner.loads(text)
            record = self._records.get(key)
            # Whoever sets a larger budget wants it spent.
            if record is None or (seconds is not None and budget > record.budget):
                return None
            return replace(record, tuning=replace(record.tuning, is_cached=True))

        if record := known():
            return record
        if not budget or (job.place and job.place.is_capturing):
            note = "a CUDA graph is being captured" if budget else "there is no time to search"
            return self._records.get(key) or Winner(Tuning(note=note), 0.0)
        with cache.locked(key):
            if record := known():
                return record
            with locks.no_fork:
                from fuser.tuning.search import search

            self._records[key] = record = search(job, budget)
            cache.write(f"tuned/{key}", record.dumps())
        return record


def as_seconds(seconds: Any) -> float | None:
    is_number = isinstance(seconds, numbers.Real) and not isinstance(seconds, bool)
    if seconds is not None and not (is_number and 0 <= seconds < math.inf):
        raise InputError(f"seconds is {seconds!r}, but must be a finite number, at least 0.")
    return None if seconds is None else float(seconds)


def _key(job: Job) -> str:
    """The user's lines are left out, so that a winner outlasts edits elsewhere in their file."""
    with locks.no_fork:
        ops = re.sub(r" +# .*", "", format_fusion(job.fusion))
    kernels = [source.key for source in job.default.sources]
    sizes = size_class(job.fusion, job.arguments)
    return make_key(ops, kernels, served_by(job.default), sizes, job.device())


def _winning_plan(job: Job, record: Winner) -> Plan:
    cache = Cache.current()
    name = f"tuned/{make_key(plan_json.dumps(job.default).decode(), record.dumps().decode())}"
    if text := cache.read(name):
        return plan_json.loads(text)
    with locks.no_fork:
        from fuser.tuning.candidates import rebuilt

    plan = rebuilt(job, record).made.plan
    cache.write(name, plan_json.dumps(plan))
    return plan
