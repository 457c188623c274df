"""Write the plan: buffers for the allocations, and a step for each launch and library call."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from fuser.analysis.layout import Layout, dense_order, view_chain
from fuser.ir.flow import Exit, Require
from fuser.ir.nodes import Call, Check, Fusion, Input, TensorView
from fuser.ir.scalars import FALSE, ONE, TRUE, Scalar, ScalarInput, apply
from fuser.kernel.statements import Kernel
from fuser.lowering import frame
from fuser.lowering.routines import Lowered
from fuser.plan import (
    Array,
    Assign,
    Buffer,
    Fetch,
    Jump,
    Launch,
    LibraryCall,
    Operand,
    Parameter,
    Plan,
    Reach,
    Register,
    SizeCheck,
    Source,
    Step,
    Swap,
)
from fuser.planning.outlines import Counterparts
from fuser.planning.registers import Registers
from fuser.planning.reuse import reuse_in_loops
from fuser.scheduling.loops import LoopSchedule
from fuser.scheduling.schedule import Schedule
from fuser.segmentation.groups import Kind
from fuser.segmentation.segments import Segment
from fuser.segmentation.storage import Allocation, Location, Storage, allocate
from fuser.sequencing import steps as st
from fuser.sequencing.steps import KernelLoop

_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\\n]|\\.)*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_NUMBERED_NAME = re.compile(r"\b[Ttis]\d+(?![\dx])")


@dataclass(frozen=True)
class CompiledKernel:
    """A segment or a loop through every later stage."""

    segment: Segment | KernelLoop
    schedules: tuple[Schedule | LoopSchedule, ...]
    lowered: tuple[Lowered, ...]
    kernel: Kernel
    source: str
    # As in `Source`.
    functions: tuple[tuple[str, int], ...] = ()
    # For a repeat of an earlier segment, whose schedules, routines and source these are.
    counterparts: Counterparts | None = None


def source_key(text: str) -> str:
    """The same for kernels that differ only in comments and in the numbers of their names."""
    numbers: dict[str, int] = {}
    strings = "".join(_STRING_OR_COMMENT.findall(text))
    code = _STRING_OR_COMMENT.sub(lambda found: '""' if found[1] else "", text)
    code = _NUMBERED_NAME.sub(lambda name: f"@{numbers.setdefault(name[0], len(numbers))}", code)
    # Longer names wrap a list of parameters sooner.
    code = " ".join(code.split()).replace("( ", "(")
    return hashlib.sha256((code + strings).encode()).hexdigest()


def make_source(text: str, functions: tuple[tuple[str, int], ...]) -> Source:
    return Source(source_key(text), text, functions=functions)


def make_plan(
    fusion: Fusion, storage: Storage, steps: st.Steps, kernels: Sequence[CompiledKernel]
) -> Plan:
    """`kernels` are those of the steps, in order."""
    plan = _Planner(fusion, storage, iter(kernels)).plan(steps)
    return reuse_in_loops(plan) if fusion.flow else plan


def guard_reasons(fusion: Fusion) -> dict[Register, str]:
    """What each guard of the fusion's plan stands for. Guards are the first to get registers."""
    return _guards(fusion, Registers())


def _guards(fusion: Fusion, registers: Registers) -> dict[Register, str]:
    return {registers[g.condition]: g.reason for g in fusion.guards if g.condition is not TRUE}


class _Planner:
    def __init__(self, fusion: Fusion, storage: Storage, kernels: Iterator[CompiledKernel]) -> None:
        self._fusion, self._storage, self._kernels = fusion, storage, kernels
        self._steps: list[Step] = []
        self._registers = Registers()
        self._buffers: list[Buffer] = []
        self._numbers: dict[Allocation | Location, int] = {}
        self._sources: dict[str, tuple[int, Source]] = {}
        self._source_number = functools.cache(self._add_source)

    def plan(self, steps: st.Steps) -> Plan:
        fusion, registers = self._fusion, self._registers
        guards = _guards(fusion, registers)
        checks = list(map(self._check, fusion.checks))
        self._write(steps, [])
        results = [self._array(location) for location in self._storage.results]
        written = {view_chain(write.target)[0] for write in fusion.writes}
        parameters = [
            Parameter(
                value.dtype, None if isinstance(value, Scalar) else value.ndim, value in written
            )
            for value in fusion.inputs
        ]
        return Plan(
            tuple(parameters),
            tuple(registers.program),
            tuple(guards),
            tuple(checks),
            tuple(self._buffers),
            tuple(self._steps),
            tuple(results),
            tuple(source for _, source in self._sources.values()),
        )

    def _check(self, check: Check) -> SizeCheck:
        return SizeCheck(self._registers[check.condition], check.message, self._each(check.values))

    def _write(self, steps: st.Steps, exits: list[Callable[[], None]]) -> None:
        """`exits` gathers the jumps out of the loop around them."""
        for step in steps:
            match step:
                case Segment() if step.group.kind is Kind.CALL:
                    self._steps.append(self._call(step))
                case Segment() | st.KernelLoop():
                    self._steps += self._launches(next(self._kernels))
                case st.Fetch(variable, location):
                    self._steps.append(Fetch(self._registers[variable], self._array(location)))
                case st.Swap(first, second):
                    self._steps.append(Swap(self._memory(first), self._memory(second)))
                case Require(check):
                    self._steps.append(self._check(check))
                case Exit(goes_on):
                    exits.append(self._skip_unless(goes_on))
                case st.Repeat():
                    self._repeat(step)
                case _:
                    assert isinstance(step, st.Choose)
                    self._choose(step)

    def _assign(self, pairs: Iterable[tuple[Scalar, Scalar]]) -> None:
        if changes := [(variable, value) for variable, value in pairs if variable is not value]:
            self._steps.append(Assign(*map(self._each, zip(*changes, strict=True))))

    def _skip_unless(self, condition: Scalar) -> Callable[[], None]:
        """Gives a function to call where the jump should land."""
        index, register = len(self._steps), self._registers[condition]
        self._steps.append(Jump(index, register))

        def land() -> None:
            self._steps[index] = Jump(len(self._steps), register)

        return land

    def _repeat(self, loop: st.Repeat) -> None:
        carried = list(loop.carried)
        if counter := loop.counter:
            carried.append(st.Carried(counter, loop.start, apply("add", counter, 1), counter))
        # Even if it sets nothing, so that no two loops start at one step.
        self._steps.append(Assign(*(self._each([each[n] for each in carried]) for n in (0, 1))))
        head = len(self._steps)
        exits = [self._skip_unless(apply("lt", counter, loop.stop))] if counter else []
        self._write(loop.body, exits)
        self._assign((each.inner, each.next) for each in carried)
        self._steps.append(Jump(head, self._registers[FALSE]))
        for land in exits:
            land()
        self._assign((each.final, each.inner) for each in carried)

    def _choose(self, branch: st.Choose) -> None:
        to_otherwise = self._skip_unless(branch.condition)
        self._write(branch.then, [])
        self._assign((each.final, each.then) for each in branch.chosen)
        to_end = self._skip_unless(FALSE)
        to_otherwise()
        self._write(branch.otherwise, [])
        self._assign((each.final, each.otherwise) for each in branch.chosen)
        to_end()

    def _each(self, scalars: Sequence[Scalar]) -> tuple[int, ...]:
        return tuple(self._registers[scalar] for scalar in scalars)

    def _add_source(self, text: str, functions: tuple[tuple[str, int], ...]) -> int:
        source = make_source(text, functions)
        return self._sources.setdefault(source.key, (len(self._sources), source))[0]

    def _launches(self, kernel: CompiledKernel) -> list[Launch]:
        counterparts = kernel.counterparts

        def register(scalar: Scalar) -> Register:
            return self._registers[counterparts.scalar(scalar) if counterparts else scalar]

        def operand(source: frame.Source) -> Operand:
            return self._operand(counterparts.source(source) if counterparts else source)

        def in_waves(launch: Launch, lowered: Lowered, schedule: Schedule | LoopSchedule) -> Launch:
            itinerary = schedule.itinerary if isinstance(schedule, Schedule) else None
            if itinerary is None or lowered.routine.failures:
                return launch
            reaches = tuple(
                Reach(lowered.sources.index(allocation), written, *map(register, bounds))
                for allocation, written, *bounds in itinerary.reaches
                if allocation in lowered.sources
            )
            return replace(launch, band_tasks=register(itinerary.band_tasks), reaches=reaches)

        launches = [
            Launch(
                self._source_number(kernel.source, kernel.functions),
                lowered.routine.name,
                tuple(map(operand, lowered.sources)),
                when=register(schedule.when),
                tasks=register(schedule.tasks),
                work=register(schedule.work),
                scratch=register(lowered.scratch_bytes),
                # A GPU's kernel reports its own.
                failures=() if schedule.block else tuple(map(str, lowered.routine.failures)),
                block=tuple(map(register, schedule.block)),
                cluster=register(schedule.cluster) if schedule.cluster else None,
            )
            for schedule, lowered in zip(kernel.schedules, kernel.lowered, strict=True)
        ]
        return [*map(in_waves, launches, kernel.lowered, kernel.schedules)]

    def _operand(self, source: frame.Source) -> Operand:
        if isinstance(source, Allocation):
            return Operand("buffer", self._memory(source))
        if isinstance(source, frame.Watch):
            return Operand("watch", 0)
        if isinstance(source, frame.ImaginaryPart):
            return Operand("register", self._registers.emit("imag_argument", source.of.position))
        if isinstance(source, ScalarInput):
            return Operand("register", self._registers.argument(source))
        return Operand("register", self._registers[source])

    def _call(self, segment: Segment) -> LibraryCall:
        tensors = {
            a.tensor.op.index: a.tensor for a in segment.anchors if isinstance(a.tensor.op, Call)
        }
        first = segment.anchors[0].tensor
        assert isinstance(first.op, Call)
        operands, arrays, locations = [], [], {}
        for number, operand in enumerate(first.operands):
            if isinstance(operand, TensorView):
                location = self._storage.find(operand)
                assert location is not None
                locations[number] = location
                operands.append(Operand("buffer", self._array(location)))
                arrays.append(self._describe(location))
            else:
                operands.append(self._operand(operand))
                arrays.append(Array(operand.dtype))
        in_place = {index: locations[number] for index, number in first.op.aliases}
        results = [
            self._storage.locations[tensors[index]]
            if index in tensors
            else in_place.get(index) or allocate("unused", "temporary", dtype, shape)
            for index, (dtype, shape) in enumerate(first.op.results)
        ]
        return LibraryCall(
            first.op.name,
            first.op.attributes,
            tuple(operands),
            tuple(map(self._array, results)),
            (*arrays, *map(self._describe, results)),
            first.op.names,
            str(first.where),
        )

    def _describe(self, location: Location) -> Array:
        shape, layout = location.shape, location.layout
        return Array(
            location.allocation.dtype,
            self._each(shape),
            self._each(layout.strides),
            dense_order(shape, layout),
            tuple(axis for axis, size in enumerate(shape) if size is ONE),
        )

    def _memory(self, allocation: Allocation) -> int:
        if allocation not in self._numbers:
            shape, strides = self._each(allocation.shape), self._each(allocation.strides)
            buffer = Buffer(allocation.kind, allocation.dtype, shape, strides, allocation.position)
            self._add(allocation, buffer)
        return self._numbers[allocation]

    def _array(self, location: Location) -> int:
        """The buffer with the location's own shape and strides."""
        allocation, layout = location.allocation, location.layout
        memory = self._memory(allocation)
        if self._is_whole(location):
            return memory
        if location not in self._numbers:
            shape, strides = self._each(location.shape), self._each(layout.strides)
            offset = self._registers[layout.offset]
            self._add(location, Buffer("view", allocation.dtype, shape, strides, memory, offset))
        return self._numbers[location]

    def _is_whole(self, location: Location) -> bool:
        allocation = location.allocation
        if allocation.kind == "argument":
            argument = self._fusion.inputs[allocation.position]
            assert isinstance(argument, TensorView) and isinstance(argument.op, Input)
            return location == self._storage.locations[argument]
        whole = Layout(allocation.strides, location.layout.order)
        return (location.shape, location.layout) == (allocation.shape, whole)

    def _add(self, key: Allocation | Location, buffer: Buffer) -> None:
        self._numbers[key] = len(self._buffers)
        self._buffers.append(buffer)
