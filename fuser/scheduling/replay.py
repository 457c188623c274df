"""Take a kernel's schedule as a script, and make schedules from a script."""

from __future__ import annotations

import functools
import inspect
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from fuser.errors import ScheduleError
from fuser.ir.domains import IterDomain
from fuser.ir.nodes import Guard, TensorView
from fuser.ir.scalars import Number, Scalar, variables_of
from fuser.scheduling.cpu.sketch import CpuSketch
from fuser.scheduling.cpu.trees import TreeSketch
from fuser.scheduling.gpu.sketch import GpuSketch
from fuser.scheduling.language.base import PRIMITIVES, Partials, as_data
from fuser.scheduling.language.calls import (
    Axis,
    Call,
    Script,
    format_script,
    launches,
    with_numbers,
)
from fuser.scheduling.language.sketch import Sketch
from fuser.scheduling.language.tree import operands_of
from fuser.scheduling.loop_domain import Parallel
from fuser.scheduling.nesting import scatter_steps, scatters_in_place
from fuser.scheduling.schedule import Nest, Role, Schedule
from fuser.segmentation.groups import Kind
from fuser.segmentation.segments import Segment
from fuser.segmentation.storage import Storage
from fuser.targets import Cpu, Target

Evaluate = Callable[[Scalar], Number]


def script_of(schedules: Iterable[Schedule], evaluate: Evaluate) -> Script:
    """The calls of those that run at these sizes."""
    return tuple(call for each in schedules if evaluate(each.when) for call in each.calls)


def code_of(schedules: Sequence[Schedule], evaluate: Evaluate, kernel: int) -> str:
    """Python that asks for the launches that run at these sizes. Empty if a loop's turn decides."""
    calls = [call for schedule in schedules for call in schedule.calls]
    values = [*(s.when for s in schedules), *(v for c in calls for v in c.arguments.values())]
    if any(isinstance(value, Scalar) and variables_of(value) for value in values):
        return ""
    return format_script(with_numbers(script_of(schedules, evaluate), evaluate), kernel)


def bound(
    primitive: str, args: Sequence[Any], kwargs: Mapping[str, Any], where: str
) -> tuple[dict[str, Any], int]:
    """A call's arguments by name, and how many axes it gives."""
    if primitive not in PRIMITIVES:
        names = ", ".join(sorted(PRIMITIVES))
        raise ScheduleError(f"{where}: {primitive} is not a primitive. Choose from {names}.")
    try:
        given = inspect.signature(PRIMITIVES[primitive]).bind(None, *args, **kwargs).arguments
    except TypeError as error:
        raise ScheduleError(f"{where}: {primitive}: {error}.") from None
    result = _hints(primitive)["return"]
    return dict([*given.items()][1:]), len(typing.get_args(result)) or int(result is IterDomain)


def new_sketch(
    segment: Segment, storage: Storage, target: Target, partials: dict[TensorView, Partials]
) -> Sketch:
    """It is yet to be planned. The launches of a kernel share `partials`, which starts empty."""
    if isinstance(target, Cpu) and segment.group.products:
        return TreeSketch(segment, storage, target)
    if isinstance(target, Cpu):
        return CpuSketch(segment, storage, partials, target.vector_bytes)
    return GpuSketch(segment, storage, partials, target)


def replay(script: Script, segment: Segment, storage: Storage, target: Target) -> list[Schedule]:
    """Raises a `ScheduleError` unless every call is legal and the launches do all the work."""
    partials: dict[TensorView, Partials] = {}
    sketches = []
    for calls in launches(script):
        sketches.append(sketch := new_sketch(segment, storage, target, partials))
        made: dict[Axis, IterDomain] = {}
        for call in calls:
            _make(call, sketch, made)
    return finish_all(sketches, segment, storage)


def finish_all(sketches: Sequence[Sketch], segment: Segment, storage: Storage) -> list[Schedule]:
    if not sketches:
        raise ScheduleError("A kernel's script has no calls.")
    schedules = [sketch.finish() for sketch in sketches]
    for sketch in sketches:
        sketch.bound_turns()
    if segment.group.kind is Kind.SCATTER:
        _check_steps(sketches, segment, storage)
    else:
        _check_stores(sketches, segment, storage)
    return schedules


def guards_of(schedules: Iterable[Schedule], evaluate: Evaluate) -> list[Guard]:
    """What the schedules assume of sizes. Raises a `ScheduleError` unless these sizes meet it."""
    needs = [need for schedule in schedules for need in schedule.needs]
    for need in needs:
        if variables_of(need.condition):
            why = "That may be so, since the size changes from turn to turn of a loop."
            raise ScheduleError(f"{need.explain()}\n{why}", need.axis, need.reason)
        if not evaluate(need.condition):
            raise ScheduleError(need.explain(), need.axis, need.reason)
    return [Guard(need.condition, "the schedule suits these sizes") for need in needs]


def _check_stores(sketches: Sequence[Sketch], segment: Segment, storage: Storage) -> None:
    stored: set[TensorView] = set()
    for sketch in sketches:
        written = {storage.locations[tensor].allocation for tensor in stored}
        for tensor in sorted(sketch.reads() & {*sketch.segment.inputs}, key=str):
            if tensor not in stored and tensor not in segment.inputs:
                sketch.refuse(None, f"reads {tensor}, which no earlier launch stores")
            if tensor not in stored and storage.locations[tensor].allocation in written:
                sketch.refuse(None, f"reads {tensor}, which an earlier launch overwrites")
        for sink in (s for nest in sketch.nests for s in nest.sinks if s.role is Role.STORE):
            if sink.tensor in stored:
                sketch.refuse(None, f"stores {sink.tensor}, as an earlier launch does")
            stored.add(sink.tensor)
    for tensor in segment.outputs:
        if tensor not in stored:
            sketches[-1].refuse(None, f"is the last launch, and none stores {tensor}")


def _check_steps(sketches: Sequence[Sketch], segment: Segment, storage: Storage) -> None:
    base = [] if scatters_in_place(segment, storage) else [Role.STORE]
    steps = [sketch.nests[0].sinks[-1].role for sketch in sketches]
    if steps not in ([*base, Role.SCATTER], [*base, *scatter_steps(segment.outputs[0])]):
        first = "a launch for its base, and then " * len(base)
        sketches[-1].refuse(None, f"this scatter needs {first}the steps of its updates in order")


@functools.cache
def _hints(primitive: str) -> dict[str, Any]:
    return typing.get_type_hints(PRIMITIVES[primitive])


def _make(call: Call, sketch: Sketch, made: dict[Axis, IterDomain]) -> None:
    def fail(reason: str) -> typing.NoReturn:
        raise ScheduleError(f"{call.place}{call}: {reason}.")

    def pick(value: object, things: Iterable[Any], what: str) -> Any:
        names = {as_data(thing): thing for thing in things}
        if not isinstance(value, str | int | Axis) or value not in names:
            fail(f"{value!r} is not {what}. Choose from {', '.join(map(str, names)) or 'none'}")
        return names[value]

    def revived(name: str, value: object, hint: Any) -> Any:
        options = typing.get_args(hint) if isinstance(hint, types.UnionType) else (hint,)
        if typing.get_origin(hint) is Sequence and type(value) is tuple:
            return [revived(name, each, *typing.get_args(hint)) for each in value]
        if type(value) in options or (Scalar in options and isinstance(value, Scalar)):
            return value
        if IterDomain in options and isinstance(value, Axis):
            return made.get(value) or pick(value, sketch.roots, "an axis of this launch")
        if Nest in options:
            return pick(value, sketch.nests, "a nest of this launch")
        if TensorView in options:
            tensors = [*sketch.segment.inputs, *(a.tensor for a in sketch.segment.anchors)]
            tensors += (
                f.tensor for a in sketch.segment.anchors for f in operands_of(a) if sketch.offered
            )
            return pick(value, tensors, "a tensor that this kernel reads, stores or reduces")
        for kind in {Parallel, Role}.intersection(options):
            return pick(value, kind, f"a {name}")
        fail(f"{name} cannot be {value!r}")

    if call.primitive not in PRIMITIVES or (call.primitive == "plan") == bool(sketch.calls):
        fail(f"a launch is plan, and then calls of {', '.join(sorted({*PRIMITIVES} - {'plan'}))}")
    if not hasattr(sketch, call.primitive):
        fail("only a CPU's kernel with a contraction has a tree of nests")
    hints = _hints(call.primitive) | {"axes": Sequence[IterDomain]}
    for name in call.arguments.keys() - inspect.signature(PRIMITIVES[call.primitive]).parameters:
        fail(f"it has no argument {name}")
    arguments = {name: revived(name, value, hints[name]) for name, value in call.arguments.items()}
    sketch.where = call.where
    result = getattr(sketch, call.primitive)(*arguments.pop("axes", ()), **arguments)
    results = result if isinstance(result, tuple) else (result,)
    made.update(zip(call.results, results, strict=False))
