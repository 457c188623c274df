"""Maps a loop that one kernel runs to threads and lanes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fuser.analysis.algebra import Fixed
from fuser.analysis.ranges import Ranges
from fuser.ir.flow import Exit, Require
from fuser.ir.scalars import (
    ONE,
    TRUE,
    ZERO,
    Scalar,
    ScalarOp,
    apply,
    fold,
    integer,
    variables_of,
    walk,
)
from fuser.ir.sizes import ceil_div, compute, product, times
from fuser.ops.table import OPS
from fuser.scheduling.choices import adds_floats, at_most, merge_contiguous, reduce_in_blocks
from fuser.scheduling.cpu import presets
from fuser.scheduling.cpu.sketch import CpuSketch
from fuser.scheduling.folds import folds_of
from fuser.scheduling.nesting import scatters_in_place
from fuser.scheduling.schedule import Role, Schedule
from fuser.segmentation.groups import Kind
from fuser.segmentation.recomputation import cost_of
from fuser.segmentation.segments import Segment
from fuser.segmentation.storage import Storage
from fuser.sequencing import steps as st
from fuser.sequencing.steps import Alias, Choose, Fetch, KernelLoop, Put, Repeat, Step, Steps
from fuser.targets import Cpu, Target

# The turns that a loop is taken to have if the data decide.
_GUESSED_TURNS = 32
# Scalar ops wait for one another, where those of a kernel's vectors do not.
_PICOSECONDS_PER_OP = 250
_BLOCK = 128
# A row of fixed length up to this has no lanes, so that it can stay in registers.
_SHORTEST_ROW = 4


class InLanes(NamedTuple):
    # Whether the last few turns are left to scalars, in place of a mask.
    has_scalar_tail: bool
    # The reducer that joins the lanes of each carried value.
    folds: tuple[str, ...]


@dataclass(frozen=True)
class LoopSchedule:
    # The loops, each inside the one before, whose turns are the launch's tasks or threads.
    parallel: tuple[Repeat, ...]
    in_lanes: dict[Repeat, InLanes]
    rows: dict[Segment, list[Schedule]]
    lanes: int
    lane_bytes: int
    tasks: Scalar
    work: Scalar
    block: tuple[Scalar, ...]
    name: str = "loop"
    when: Scalar = TRUE
    cluster: Scalar | None = None


def turns_of(loop: Repeat) -> Scalar:
    span = loop.stop if loop.start is ZERO else compute("sub", loop.stop, loop.start)
    return compute("maximum", span, 0)


def elements_of(segment: Segment) -> Scalar:
    (anchor,) = segment.anchors
    if segment.group.kind is Kind.SCATTER:
        return product(anchor.tensor.producers[1].shape)
    return product(axis.extent for axis in anchor.space)


def schedule_loop(kernel: KernelLoop, storage: Storage, target: Target) -> LoopSchedule:
    top, everything = kernel.loop, list(st.walk(kernel.steps))
    segments = [step for step in everything if isinstance(step, Segment)]
    parallel: tuple[Repeat, ...] = () if top.obstacle else (top,)
    lanes, lane_bytes, in_lanes = 1, _lane_bytes(everything), dict[Repeat, InLanes]()
    block: tuple[Scalar, ...] = ()
    if isinstance(target, Cpu):
        lanes, tasks = target.vector_bytes // lane_bytes, product(map(turns_of, parallel))
        loops = [step for step in reversed(everything) if isinstance(step, Repeat)]
        # Independent turns have the first claim, and among those the innermost.
        for loop in sorted(loops, key=lambda loop: loop.obstacle is not None):
            nested = (loop in st.walk(each.body) or each in st.walk(loop.body) for each in in_lanes)
            folds = folds_of(loop)
            if (folds or not loop.obstacle) and not any(nested) and (found := _Lanes(loop)).pay():
                in_lanes[loop] = InLanes(bool(folds) or found.strides_in_loop, folds)
        if top in in_lanes:
            tasks = ceil_div(tasks, integer(lanes))
    else:
        while parallel and (inner := _perfectly_nested(parallel[-1], kernel, storage)):
            parallel += (inner,)
        threads = integer(_BLOCK if parallel else 1)
        tasks, block = ceil_div(product(map(turns_of, parallel)), threads), (threads, ONE)
    rows = {segment: _rows(segment, storage, lanes, lane_bytes) for segment in segments}
    work = _picoseconds(kernel.steps, kernel, dict.fromkeys(in_lanes, lanes))
    return LoopSchedule(parallel, in_lanes, rows, lanes, lane_bytes, tasks, work, block)


def _perfectly_nested(outer: Repeat, kernel: KernelLoop, storage: Storage) -> Repeat | None:
    """The loop that ends this one's body, if threads may each repeat all that comes before."""
    *before, inner = outer.body or (None,)
    if not isinstance(inner, Repeat) or inner.obstacle:
        return None
    written = st.written_by(kernel.steps, storage)
    for step in before:
        is_read = isinstance(step, Fetch) and step.location.allocation not in written
        if not is_read and not isinstance(step, Alias):
            return None
    own = {name for step in st.walk(kernel.steps) for name in st.given_by(step)}
    return inner if own.isdisjoint(variables_of(turns_of(inner))) else None


def _values_in(step: Step) -> list[Scalar]:
    """The scalars that it computes, less those of its addresses and its bodies."""
    match step:
        case Put(value=value) | Alias(value=value) | Exit(goes_on=value):
            return [value]
        case Repeat():
            return [each.next for each in step.carried]
        case Choose():
            return [step.condition, *(value for each in step.chosen for value in each[1:])]
    return []


def _cost(steps: Iterator[Step] | Steps) -> int:
    nodes = walk(value for step in steps for value in _values_in(step))
    return sum(OPS[n.op].cost if n.op in OPS else 1 for n in nodes if isinstance(n, ScalarOp))


def _lane_bytes(steps: list[Step]) -> int:
    """4 only if there are floats or arrays, and none is wider."""
    dtypes = {step.tensor.dtype for step in steps if isinstance(step, Fetch | Put)}
    nodes = walk(value for step in steps for value in _values_in(step))
    dtypes |= {node.dtype for node in nodes if node.dtype.real.is_float}
    floats = {dtype for dtype in dtypes if dtype.real.is_float} or dtypes
    widths = [dtype.real.itemsize for dtype in floats]
    widths += [presets.lane_bytes(step) for step in steps if isinstance(step, Segment)]
    return max([4, *widths])


class _Lanes:
    """Whether a loop's turns can run side by side, each in a lane, and would gain from that."""

    def __init__(self, loop: Repeat) -> None:
        self._loop, self._varying = loop, st.given_by(loop)
        self.strides_in_loop = False

    def pay(self) -> bool:
        loop = self._loop
        if at_most(turns_of(loop), _SHORTEST_ROW):
            return False
        inside = list(st.walk(loop.body))
        is_heavy = _cost(iter(inside)) >= presets.HEAVY_COST
        return self._fit(loop.body, is_heavy or any(isinstance(s, Repeat) for s in inside))

    def _varies(self, *scalars: Scalar) -> bool:
        return any(not self._varying.isdisjoint(variables_of(scalar)) for scalar in scalars)

    def _fit(self, steps: Steps, may_stride: bool, in_loop: bool = False) -> bool:
        for step in steps:
            # A message that shows a number would have to pick the lane that it comes from.
            if isinstance(step, Segment) or (isinstance(step, Require) and step.check.values):
                return False
            if isinstance(step, Fetch | Put) and not self._is_regular(step, False):
                if not may_stride or not self._is_regular(step, True):
                    return False
                self.strides_in_loop |= in_loop
            if isinstance(step, Repeat):
                if self._varies(step.start, step.stop):
                    return False
                self._varying |= st.given_by(step) - (variables_of(step.counter or ZERO))
            elif isinstance(step, Choose):
                if any(isinstance(s, Repeat) for s in st.walk((step,))):
                    return False
                self._varying |= st.given_by(step)
            elif isinstance(step, Fetch | Alias):
                source = step.value if isinstance(step, Alias) else step.location.layout.offset
                self._varying |= st.given_by(step) if self._varies(source) else set()
            if isinstance(step, Repeat):
                if not self._fit(step.body, may_stride and _waits_on_floats(step), True):
                    return False
            elif not all(self._fit(arm, may_stride and not in_loop) for arm in st.bodies(step)):
                return False
        return True

    def _is_regular(self, step: Fetch | Put, may_stride: bool) -> bool:
        assert self._loop.counter is not None
        counter, offset = map(
            Ranges(()).polynomial, (self._loop.counter, step.location.layout.offset)
        )
        assert counter.atom is not None
        stride, rest = offset.divided((counter.atom,))
        leaves = (atom for part in (stride, rest) for atom in part.nested_atoms())
        if self._varies(*(atom.scalar for atom in leaves if isinstance(atom, Fixed))):
            return False
        is_adjacent = stride.constant == 1 and not step.tensor.dtype.is_complex
        # Lanes that all write one element would have to agree on which of them is last.
        return is_adjacent or (may_stride if stride.terms else isinstance(step, Fetch))


def _waits_on_floats(loop: Repeat) -> bool:
    """Such turns take longer than it does to collect a vector's elements one by one."""
    return loop.counter is not None and any(each.inner.dtype.is_float for each in loop.carried)


def _rows(segment: Segment, storage: Storage, lanes: int, lane_bytes: int) -> list[Schedule]:
    """One thread walks all of it, with lanes along the axis that is innermost in memory."""

    def plan(name: str, step: Role | None = None) -> CpuSketch:
        sketch = CpuSketch(segment, storage, {}, lanes * lane_bytes, lane_bytes)
        sketch.plan(name, step=step)
        return sketch

    sketches = []
    if segment.group.kind is not Kind.SCATTER or not scatters_in_place(segment, storage):
        sketches.append(sketch := plan("row"))
        merge_contiguous(sketch, sketch.accesses)
        (anchor,) = segment.anchors
        nest = next((nest for nest in sketch.nests if nest.domain.leaves), None)
        along_nest = nest and anchor.order[-1] not in segment.group.outer[anchor]
        domain = nest.domain if nest and along_nest else sketch.outer
        own = lanes if domain.leaves and not at_most(domain.leaves[-1].extent, _SHORTEST_ROW) else 1
        if nest and adds_floats(nest):
            block = presets.BLOCK_STEPS * (own if along_nest else 1)
            reduce_in_blocks(sketch, nest.domain.leaves[-1], block)
        if own > 1:
            sketch.vectorize(domain.leaves[-1])
    if segment.group.kind is Kind.SCATTER:
        sketches.append(plan("updates", Role.SCATTER))
    return [sketch.finish() for sketch in sketches]


def _picoseconds(
    steps: Steps, kernel: KernelLoop, lanes: dict[Repeat, int], each: int = _PICOSECONDS_PER_OP
) -> Scalar:
    terms = [integer((_cost(steps) + len(steps)) * each)]
    for step in steps:
        if isinstance(step, Segment):
            cost = 4 + sum(map(cost_of, step.anchors[0].ops))
            count = kernel.most(elements_of(step)) or integer(_GUESSED_TURNS)
            terms.append(times(count, integer(2 * cost * presets.PICOSECONDS_PER_OP)))
        elif isinstance(step, Repeat):
            turns = (step.counter and kernel.most(turns_of(step))) or integer(_GUESSED_TURNS)
            inner = each * 2 // lanes[step] if step in lanes else each
            turn = _picoseconds(step.body, kernel, lanes, inner)
            terms.append(times(turns, apply("add", turn, _cost((step,)) * inner)))
        elif isinstance(step, Choose):
            terms += [_picoseconds(body, kernel, lanes, each) for body in st.bodies(step)]
    return fold("add", terms, ZERO)
