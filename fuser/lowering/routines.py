"""Lower a schedule to a routine of the kernel IR."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fuser.analysis.algebra import Algebra
from fuser.dtypes import DataType
from fuser.graphs import postorder
from fuser.ir.printer import format_scalar
from fuser.ir.scalars import TRUE, Scalar, ScalarInput, Size, Stride
from fuser.kernel.expressions import Expr, Memory, Symbol
from fuser.kernel.statements import Origin, Routine, Statement
from fuser.kernel.uses import used_by
from fuser.lowering.contractions import ContractionLowering
from fuser.lowering.frame import INDEX, Frame, ImaginaryPart, Source, Watch
from fuser.lowering.loops import Loops
from fuser.lowering.nests import NestLowering, SideBySideLowering
from fuser.lowering.points import Point
from fuser.lowering.polls import may_take_long, with_polls
from fuser.lowering.values import AtHand
from fuser.scheduling.schedule import Nest, Role, Schedule
from fuser.segmentation.segments import Segment
from fuser.segmentation.storage import Allocation, Storage


@dataclass(frozen=True)
class Lowered:
    routine: Routine
    # What to pass for each parameter.
    sources: tuple[Source, ...]
    scratch_bytes: Scalar
    frame: Frame


class Walk(NamedTuple):
    """How a target goes through a schedule."""

    loops: Loops
    sources: AtHand
    nests: Sequence[NestLowering]
    top: Point


def lower(schedule: Schedule, segment: Segment, storage: Storage) -> Lowered:
    """For a CPU."""
    segment = schedule.stage or segment
    frame = frame_for(schedule, segment, storage)
    frame.has_narrow_lanes = True
    tasks = Symbol(INDEX, 1, "begin"), Symbol(INDEX, 1, "end")
    top = Point(frame, Algebra(), DataType.Int if schedule.lane_bytes == 8 else DataType.Int32)
    walk = walk_of_one_thread(schedule, segment, storage, top, tasks)
    return lower_walk(schedule, walk, *tasks, polls=may_take_long(schedule, segment))


def walk_of_one_thread(
    schedule: Schedule, segment: Segment, storage: Storage, top: Point, tasks: tuple[Symbol, Symbol]
) -> Walk:
    loops = Loops([schedule.outer, *(nest.domain for nest in schedule.every_nest)], *tasks)
    loops.name_extents(top.frame)
    sources = AtHand({t: storage.locations[t] for t in segment.inputs}, loops.staging)
    outer = schedule.outer.loops()
    kind = SideBySideLowering if outer and outer[-1].lanes > 1 else NestLowering

    def lowering(nest: Nest) -> NestLowering:
        own = ContractionLowering if nest.has(Role.CONTRACT) else kind
        made = own(nest, schedule, storage, top.frame, loops, sources)
        made.children = [*map(lowering, nest.children)]
        return made

    return Walk(loops, sources, [*map(lowering, schedule.nests)], top)


def lower_walk(
    schedule: Schedule, walk: Walk, begin: Symbol, end: Symbol, polls: bool = False
) -> Lowered:
    body = statements_of(schedule, walk)
    polled = list(with_polls(body)) if polls else body
    lowered = finish(
        schedule.name,
        polled,
        walk.top.frame,
        (begin, end),
        walk.sources.origins,
        polls and polled != body,
    )
    comment = "" if schedule.when is TRUE else f"Runs if {format_scalar(schedule.when)}."
    routine = replace(lowered.routine, comment=comment, max_threads=schedule.max_threads)
    return replace(lowered, routine=routine)


def statements_of(schedule: Schedule, walk: Walk) -> list[Statement]:
    loops, sources, nests, top = walk
    outer = schedule.outer.loops()

    def row(point: Point) -> list[Statement]:
        sources.reduced.clear()
        sources.kept.clear()
        return [statement for nest in nests for statement in nest.statements(point)]

    def block(point: Point) -> list[Statement]:
        rows = loops.open(outer[2:], point, row)
        return rows + [statement for nest in nests for statement in nest.end_block(point)]

    def chunk(point: Point) -> list[Statement]:
        start = [statement for nest in nests for statement in nest.start_chunk(point)]
        return start + loops.open(outer[1:2], point, block)

    if any(nest.has(Role.ACCUMULATE) for nest in schedule.nests):
        return loops.open(outer[:1], top, chunk)
    return loops.open(outer, top, row)


def finish(
    name: str,
    body: Sequence[Statement],
    frame: Frame,
    tasks: tuple[Symbol, Symbol],
    origins: dict[Expr, Origin],
    is_watched: bool,
) -> Lowered:
    used = used_by(body)
    scratch = tuple((m, frame.index(offset)) for m, offset in frame.scratch if m in used)
    used |= set(postorder((offset for _, offset in scratch), lambda value: value.children))
    parameters = sorted(filter(used.__contains__, frame.sources), key=lambda p: _place(p, frame))
    stand_ins = [(old, new) for old, new in frame.stand_ins.items() if new.lanes > 1][::-1]
    routine = Routine(
        name,
        tuple(parameters),
        *tasks,
        scratch,
        tuple(body),
        origins={new: origins[old] for old, new in stand_ins if old in origins} | origins,
        names=frame.names,
        failures=tuple(frame.failures),
        is_watched=is_watched,
    )
    passed = (*(frame.sources[parameter] for parameter in parameters), *[Watch()] * is_watched)
    return Lowered(routine, passed, frame.scratch_bytes, frame)


def frame_for(schedule: Schedule, segment: Segment, storage: Storage) -> Frame:
    written: set[Allocation] = set()
    volatile: set[Allocation] = set()
    for sink in (sink for nest in schedule.every_nest for sink in nest.sinks):
        allocations = set()
        if sink.role in (Role.STORE, Role.SCATTER, Role.SETTLE):
            allocations = {storage.locations[sink.tensor].allocation}
        elif sink.role in (Role.PARTIAL, Role.ACCUMULATE, Role.CLEAR, Role.WEIGH, Role.TALLY):
            arrays = schedule.partials[sink.tensor] + schedule.spilled.get(sink.tensor, ())
            allocations = {array.allocation for array in arrays}
        written |= allocations
        if sink.role in (Role.ACCUMULATE, Role.SCATTER):
            volatile |= allocations
    frame = Frame(written, volatile, schedule.passed)
    for tensor in segment.inputs + segment.outputs:
        frame.memory(storage.locations[tensor].allocation)
    return frame


def _place(parameter: Memory | Symbol, frame: Frame) -> tuple[int, ...]:
    """Arrays that are read, arrays that are written, then scalars in the arguments' order."""
    if isinstance(parameter, Memory):
        return (parameter.written,)
    source = frame.sources[parameter]
    if isinstance(source, Size | Stride):
        return (2 if isinstance(source, Size) else 3, source.position, source.axis)
    scalar = source.of if isinstance(source, ImaginaryPart) else source
    return (4, scalar.position) if isinstance(scalar, ScalarInput) else (5,)
