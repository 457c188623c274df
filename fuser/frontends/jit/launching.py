"""The launch of a trace: its writes to outer arrays, and what makes those safe to take back.

A launch that fails must leave every array as it was. Python then runs the same code, so the error,
the writes that come before it and the handler that catches it are all Python's own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fuser.errors import InputError
from fuser.executable import Executable
from fuser.frontends.jit import devices, windows
from fuser.frontends.jit.memory import Memory, scattered_into
from fuser.frontends.jit.script import Action, Slot, Test
from fuser.frontends.jit.trace import Refusal, Trace
from fuser.ir import nodes, views
from fuser.plan import Launch, LibraryCall, Plan, SizeCheck
from fuser.runtime._native import Variant
from fuser.runtime.custom.library import MAY_RAISE


class SharedMemory(Refusal):
    """One outer array is written to, and then another that overlaps it is used."""


def written(trace: Trace) -> list[Memory]:
    """Not those that only a discarded body wrote to."""
    return [m for m in trace.outer if m.origin and (m.written or m.value is not m.origin.tensor)]


def guard_overlaps(trace: Trace) -> None:
    """A fusion reads its inputs' old contents, which is right until one of them is written to."""
    script = trace.script
    for memory in written(trace):
        assert memory.origin and memory.first_write
        slot, value, apart = memory.origin.slot, memory.origin.value, []
        for other in trace.outer:
            if other is memory or other.origin is None:
                continue
            if other.last_use < memory.first_write:
                continue
            theirs = other.origin.value
            if type(value) is type(theirs) is np.ndarray and not np.may_share_memory(value, theirs):
                apart.append(other.origin.slot)
                continue
            overlaps = devices.overlaps(value, theirs)
            script.require(
                script.call(devices.overlaps, slot, other.origin.slot), Test.IS, overlaps
            )
            if overlaps:
                cause = (
                    "two arrays overlap, and one is written to. Pass the whole, and slice it inside"
                )
                raise SharedMemory(cause, memory.write_step)
        if apart:
            script.require(script.emit(Action.APART, None, slot, *apart), Test.IS, True)


def write_back(trace: Trace, memory: Memory) -> None:
    assert memory.origin is not None
    b, target = trace.b, memory.origin.tensor
    if memory.is_updated or () in memory.written:
        whole = memory.read(())
        # A fresh tensor, since a result that is also written would be the argument itself.
        is_in_place = memory.is_updated or scattered_into(whole) is target
        views.write(b, whole if is_in_place else b.pointwise("set", whole), target)
        return
    for window, value in memory.written.items():
        views.write(b, b.pointwise("set", value), windows.read(trace, target, window))


def parts_at_risk(trace: Trace) -> list[Slot]:
    """The views of outer arrays that may have been written to by the time that a launch fails."""
    memories, tensors = written(trace), trace.b.tensors
    lookups = [
        t for t in tensors if isinstance(t.op, nodes.Gather | nodes.Scatter) or _may_raise(t)
    ]
    if not memories or not (lookups or trace.b.has_flow):
        return []
    # A scatter is all or nothing.
    first, *others = memories
    if not others and not trace.b.has_flow and first.origin and () in first.written:
        is_last = lookups[-1].name <= first.value.name and isinstance(lookups[-1].op, nodes.Scatter)
        if (
            is_last
            and len(first.written) == 1
            and scattered_into(first.value) is first.origin.tensor
        ):
            return []
    slots = []
    for memory in memories:
        assert memory.origin is not None
        for window in [()] if memory.is_updated or () in memory.written else memory.written:
            slots.append(memory.origin.slot)
            for step in window:
                slots[-1] = step.replay(trace.script, trace.host_slot, slots[-1])
    return slots


def _may_raise(tensor: nodes.TensorView) -> bool:
    return isinstance(tensor.op, nodes.Call) and tensor.op.name in MAY_RAISE


def _may_fail_midway(plan: Plan) -> bool:
    return any(
        isinstance(s, SizeCheck)
        or (isinstance(s, Launch) and s.failures)
        or (isinstance(s, LibraryCall) and s.name in MAY_RAISE)
        for s in plan.steps
    )


def all_or_nothing(
    executable: Executable, launch: Callable[[Any], list[Any]]
) -> Callable[..., list[Any]]:
    """Most variants have cleared all their checks before they start, and need no copies."""
    safe: list[Variant] = []

    def launch_safely(inputs: Sequence[Any], *parts: Any) -> list[Any]:
        for variant in safe:
            if variant.serves(inputs):
                return launch(inputs)
        copies, loaded = [*map(devices.copy, parts)], len(executable.variants)
        try:
            return launch(inputs)
        except (InputError, MemoryError):
            for part, copy in zip(parts, copies, strict=True):
                if getattr(getattr(part, "flags", None), "writeable", True):
                    part[...] = copy
            raise
        finally:
            if len(executable.variants) != loaded:
                safe[:] = [v.variant for v in executable.variants if not _may_fail_midway(v.plan)]

    return launch_safely
