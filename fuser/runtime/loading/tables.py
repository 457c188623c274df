"""A plan as the tables of executor/plan.h, for the extension and for bundles.

The executor trusts these tables, so every number that it uses as an index is checked here.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import NamedTuple

from fuser.dtypes import DataType
from fuser.plan import (
    Assign,
    Buffer,
    Fetch,
    Jump,
    Launch,
    LibraryCall,
    Operand,
    Plan,
    Register,
    SizeCheck,
    Step,
    Swap,
)
from fuser.runtime import _native
from fuser.runtime.loading.lifetimes import Lifetimes, buffers_of
from fuser.runtime.loading.renumbering import (
    VARIABLES,
    Numbers,
    Operands,
    Renumbering,
    Staleness,
    require,
)

NUMBER = -1

Storage = enum.IntEnum("Storage", ["ARGUMENT", "ARRAY", "TEMPORARY", "VIEW"], start=0)
StepKind = enum.IntEnum(
    "StepKind",
    ["LAUNCH", "LIBRARY_CALL", "ASSIGN", "JUMP", "FETCH", "SWAP", "CHECK", "END"],
    start=0,
)


class ParameterRow(NamedTuple):
    dtype: int
    rank: int
    written: bool


class BufferRow(NamedTuple):
    storage: Storage
    dtype: int
    source: int
    offset: int
    shape: Numbers
    strides: Numbers
    varies: bool


class StepRow(NamedTuple):
    kind: StepKind
    operands: Operands = ()
    results: Operands = ()
    release: Numbers = ()
    compute: Numbers = ()
    when: int = 0
    tasks: int = 0
    work: int = 0
    scratch: int = 0
    block_x: int = 0
    block_y: int = 0
    cluster: int = 0
    target: int = 0
    itinerary: Numbers = ()


def dtype_code(dtype: DataType) -> int:
    return _native.DTYPES["int64" if dtype is DataType.Index else dtype.value]


class Tables:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.registers = Renumbering(plan)
        for parameter in plan.parameters:
            require(parameter.rank is not None or not parameter.written, parameter)
        self.parameters = [
            ParameterRow(dtype_code(p.dtype), NUMBER if p.rank is None else p.rank, p.written)
            for p in plan.parameters
        ]
        self.lifetimes = Lifetimes(plan, self.registers.varying)
        self.buffers = [self._buffer(buffer, n) for n, buffer in enumerate(plan.buffers)]
        self.steps = list(self._steps())
        self.most_operands = max(len(step.operands) for step in self.steps)

    def _buffer(self, buffer: Buffer, number: int) -> BufferRow:
        require(self._is_valid(buffer, number), buffer)
        registers, offset = self.registers, 0
        if buffer.kind == "argument":
            storage = Storage.ARGUMENT
        elif buffer.kind == "view":
            storage, offset = Storage.VIEW, registers.new[buffer.offset]
        else:
            storage = Storage.ARRAY if number in self.lifetimes.seen else Storage.TEMPORARY
        shape, strides = registers.each(buffer.shape), registers.each(buffer.strides)
        dtype, varies = dtype_code(buffer.dtype), number in self.lifetimes.varying
        return BufferRow(storage, dtype, buffer.source, offset, shape, strides, varies)

    def _is_valid(self, buffer: Buffer, number: int) -> bool:
        plan, source = self._plan, buffer.source
        if buffer.kind == "argument":
            return 0 <= source < len(plan.parameters) and plan.parameters[source].rank is not None
        if buffer.kind == "view" and (
            not 0 <= source < number or plan.buffers[source].kind == "view"
        ):
            return False
        return len(buffer.shape) == len(buffer.strides) <= _native.MOST_AXES

    def _steps(self) -> Iterator[StepRow]:
        plan, staleness = self._plan, Staleness(self.registers, self._plan.program)
        targets = {step.step for step in plan.steps if isinstance(step, Jump)}
        for index, released in enumerate(self.lifetimes.releases()):
            if index in targets:
                staleness.forget()
            step = plan.steps[index] if index < len(plan.steps) else None
            compute = staleness.refresh(self._read_by(step)) if self.registers.varying else ()
            row = self._step(step) if step else StepRow(StepKind.END)
            yield row._replace(release=tuple(released), compute=compute)
            if isinstance(step, Assign | Fetch):
                staleness.forget()

    def _read_by(self, step: Step | None) -> Iterator[Register]:
        """After the last step, the results may yet have to be made."""
        if isinstance(step, Launch | LibraryCall):
            yield from (number for kind, number in step.operands if kind == "register")
        if isinstance(step, Launch):
            yield from (step.when, step.tasks, step.work, step.scratch, *step.block)
            yield from () if step.cluster is None else (step.cluster,)
            for reach in step.reaches:
                yield from (step.band_tasks, reach.start, reach.stop, reach.step)
        elif isinstance(step, Assign | SizeCheck):
            yield from (*step.values, *([step.condition] if isinstance(step, SizeCheck) else []))
        elif isinstance(step, Jump):
            yield step.unless
        for number in self.lifetimes.with_sources(buffers_of(step) if step else self._plan.results):
            buffer = self._plan.buffers[number]
            yield from (*buffer.shape, *buffer.strides, buffer.offset)

    def _step(self, step: Step) -> StepRow:
        registers = self.registers
        buffers = registers.operands(Operand("buffer", number) for number in buffers_of(step))
        match step:
            case Assign(variables, values):
                require(len(variables) == len(values), step)
                return StepRow(StepKind.ASSIGN, registers.values(values), self._set(*variables))
            case Jump(target, unless):
                return StepRow(StepKind.JUMP, when=registers.new[unless], target=target)
            case Fetch(variable, number):
                require(self._plan.buffers[number].dtype.itemsize <= 8, step)
                return StepRow(StepKind.FETCH, buffers, self._set(variable))
            case Swap():
                return StepRow(StepKind.SWAP, buffers)
            case SizeCheck(condition, _, values):
                when = registers.new[condition]
                return StepRow(StepKind.CHECK, registers.values(values), when=when)
            case LibraryCall(operands=operands, results=results):
                filled = buffers[len(buffers) - len(results) :]
                return StepRow(StepKind.LIBRARY_CALL, registers.operands(operands), filled)
        block_x, block_y = registers.each(step.block) or (0, 0)
        return StepRow(
            StepKind.LAUNCH,
            registers.operands(step.operands),
            when=registers.new[step.when],
            tasks=registers.new[step.tasks],
            work=registers.new[step.work],
            scratch=registers.new[step.scratch],
            block_x=block_x,
            block_y=block_y,
            cluster=registers.one if step.cluster is None else registers.new[step.cluster],
            itinerary=self._itinerary(step) if step.reaches else (),
        )

    def _itinerary(self, step: Launch) -> Numbers:
        numbers = [self.registers.new[step.band_tasks]]
        for reach in step.reaches:
            require(reach.operand >= 0 and step.operands[reach.operand].kind == "buffer", step)
            bounds = self.registers.each((reach.start, reach.stop, reach.step))
            numbers += (reach.operand, reach.is_written, *bounds)
        return tuple(numbers)

    def _set(self, *variables: Register) -> Operands:
        require(all(self._plan.program[n].op in VARIABLES for n in variables), variables)
        return self.registers.values(variables)
