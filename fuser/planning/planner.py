"""Write the plan: buffers for the allocations, and a step for each launch and library call."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass

from fuser.analysis.layout import Layout, dense_order, view_chain
from fuser.ir.nodes import Call, Fusion, Input, TensorView
from fuser.ir.scalars import ONE, TRUE, Scalar, ScalarInput
from fuser.kernel.statements import Kernel
from fuser.lowering import frame
from fuser.lowering.routines import Lowered
from fuser.plan import (
    Array,
    Buffer,
    Launch,
    LibraryCall,
    Operand,
    Parameter,
    Plan,
    Register,
    SizeCheck,
    Source,
)
from fuser.planning.outlines import Counterparts
from fuser.planning.registers import Registers
from fuser.scheduling.schedule import Schedule
from fuser.segmentation.segments import Segment
from fuser.segmentation.storage import Allocation, Location, Storage, allocate

_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\\n]|\\.)*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_NUMBERED_NAME = re.compile(r"\b[Ttis]\d+(?![\dx])")


@dataclass(frozen=True)
class CompiledKernel:
    """A segment through every later stage."""

    segment: Segment
    schedules: tuple[Schedule, ...]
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


def make_plan(fusion: Fusion, storage: Storage, steps: Sequence[CompiledKernel | Segment]) -> Plan:
    """`steps` holds a kernel or a library call's segment for each segment, in order."""
    return _Planner(fusion, storage).plan(steps)


def guard_reasons(fusion: Fusion) -> dict[Register, str]:
    """What each guard of the fusion's plan stands for. Guards are the first to get registers."""
    return _guards(fusion, Registers())


def _guards(fusion: Fusion, registers: Registers) -> dict[Register, str]:
    return {registers[g.condition]: g.reason for g in fusion.guards if g.condition is not TRUE}


class _Planner:
    def __init__(self, fusion: Fusion, storage: Storage) -> None:
        self._fusion, self._storage = fusion, storage
        self._registers = Registers()
        self._buffers: list[Buffer] = []
        self._numbers: dict[Allocation | Location, int] = {}
        self._sources: dict[str, tuple[int, Source]] = {}
        self._source_number = functools.cache(self._add_source)

    def plan(self, steps: Sequence[CompiledKernel | Segment]) -> Plan:
        fusion, registers = self._fusion, self._registers
        guards = _guards(fusion, registers)
        checks = [
            SizeCheck(registers[check.condition], check.message, self._each(check.values))
            for check in fusion.checks
        ]
        planned: list[Launch | LibraryCall] = []
        for step in steps:
            planned += [self._call(step)] if isinstance(step, Segment) else self._launches(step)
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
            tuple(planned),
            tuple(results),
            tuple(source for _, source in self._sources.values()),
        )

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

        return [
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

    def _operand(self, source: frame.Source) -> Operand:
        if isinstance(source, Allocation):
            return Operand("buffer", self._memory(source))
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
