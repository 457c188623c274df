"""Steps that read a clock, put into a plan around the steps that are to be timed."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from fuser.plan import Jump, LibraryCall, Plan, Step

_TICK = LibraryCall("clock", (), (), ())


def with_ticks(plan: Plan, spans: Sequence[slice], before: int = 1) -> tuple[Plan, dict[int, int]]:
    """Each span gets so many ticks `before` it, and one after. Gives the span of each tick too."""
    starts = {span.start: number for number, span in enumerate(spans)}
    stops = {span.stop: number for number, span in enumerate(spans)}
    steps: list[Step] = []
    owners: dict[int, int] = {}
    # Where a jump to each step now lands: after the reading that ends the span before it.
    landings: list[int] = []
    for index, step in enumerate((*plan.steps, None)):
        for side, count in ((stops, 1), (starts, before)):
            landings[index:] = [len(steps)]
            for _ in range(count * (index in side)):
                owners[len(steps)] = side[index]
                steps.append(_TICK)
        steps += [step] if step else []
    steps = [Jump(landings[s.step], s.unless) if isinstance(s, Jump) else s for s in steps]
    return dataclasses.replace(plan, steps=tuple(steps)), owners
