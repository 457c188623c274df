"""A loop's temporaries keep their memory, so one that is dead hands its own on to the next."""

from __future__ import annotations

from dataclasses import replace

from fuser.plan import Buffer, Fetch, Launch, LibraryCall, Operand, Plan, Step
from fuser.runtime.loading.lifetimes import Lifetimes


def reuse_in_loops(plan: Plan) -> Plan:
    # For the buffers of each loop that are alike: those that stay, and when each is free again.
    kept: dict[tuple[range, Buffer], dict[int, int]] = {}
    successors: dict[int, int] = {}
    for number, loop, steps in Lifetimes(plan, ()).within_turns():
        alike = kept.setdefault((loop, plan.buffers[number]), {})
        successors[number] = next((n for n in alike if _is_free(alike[n], steps)), number)
        alike[successors[number]] = steps.stop

    def new(number: int) -> int:
        return successors.get(number, number)

    def renumbered(step: Step) -> Step:
        if isinstance(step, LibraryCall):
            step = replace(step, results=tuple(map(new, step.results)))
        if isinstance(step, Launch | LibraryCall):
            operands = (
                Operand(kind, new(n) if kind == "buffer" else n) for kind, n in step.operands
            )
            return replace(step, operands=tuple(operands))
        return replace(step, buffer=new(step.buffer)) if isinstance(step, Fetch) else step

    buffers = (replace(b, source=new(b.source)) if b.kind == "view" else b for b in plan.buffers)
    return replace(plan, buffers=tuple(buffers), steps=tuple(map(renumbered, plan.steps)))


def _is_free(since: int, needed: range) -> bool:
    return since <= needed.start
