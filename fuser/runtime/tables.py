"""A plan as the tables of executor/plan.h, for the extension and for bundles.

The executor trusts these tables, so every number that it uses as an index is checked here.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fuser.dtypes import DataType
from fuser.errors import InternalError
from fuser.plan import Buffer, Instruction, Launch, LibraryCall, Operand, Plan, Register
from fuser.runtime import _native

NUMBER = -1
CONSTANTS = {"int", "float"}
LEAVES = {
    *("size", "stride", "misalignment", "overlap"),
    *("int_argument", "float_argument", "imag_argument"),
}
_GIVE_DOUBLES = {
    *("float", "float_argument", "imag_argument", "to_float", "fround32"),
    *("fadd", "fsub", "fmul", "fdiv", "fpow", "fsqrt", "ffloor", "fceil"),
}

Storage = enum.IntEnum("Storage", ["ARGUMENT", "ARRAY", "TEMPORARY", "VIEW"], start=0)
OperandKind = enum.IntEnum("OperandKind", ["BUFFER", "INTEGER", "REAL"], start=0)
StepKind = enum.IntEnum("StepKind", ["LAUNCH", "LIBRARY_CALL"], start=0)

Numbers = tuple[int, ...]
Operands = tuple[tuple[OperandKind, int], ...]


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


class StepRow(NamedTuple):
    kind: StepKind
    operands: Operands
    results: Operands
    release: Numbers
    when: int = 0
    tasks: int = 0
    work: int = 0
    scratch: int = 0
    block_x: int = 0
    block_y: int = 0
    cluster: int = 0


def dtype_code(dtype: DataType) -> int:
    return _native.DTYPES["int64" if dtype is DataType.Index else dtype.value]


def _require(condition: bool, what: object) -> None:
    if not condition:
        raise InternalError(f"The plan is not valid at {what}.")


class Registers:
    """Renumbers the program: constants, leaves, what the guards need, and then the rest."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        program = [*plan.program, Instruction("int", (1,))]
        self.holds_double: list[bool] = []
        for number, instruction in enumerate(program):
            _require(self._is_valid(instruction, number), instruction)
            op, operands = instruction
            self.holds_double.append(
                self.holds_double[int(operands[1])] if op == "where" else op in _GIVE_DOUBLES
            )

        guarding = set(plan.guards)
        groups: tuple[list[Register], ...] = ([], [], [], [])
        for number in reversed(range(len(program))):
            op, operands = program[number]
            group = 0 if op in CONSTANTS else 1 if op in LEAVES else 3 - (number in guarding)
            if group == 2:
                guarding.update(map(int, operands))
            groups[group].append(number)
        order = [number for members in groups for number in reversed(members)]
        self.new = {old: new for new, old in enumerate(order)}
        self.one = self.new[len(plan.program)]
        # Where the leaves, what the guards need, and the rest begin.
        self.starts = [sum(map(len, groups[:count])) for count in (1, 2, 3)]
        self.instructions = [self._renumbered(program[number]) for number in order]

    def _is_valid(self, instruction: Instruction, number: Register) -> bool:
        op, operands = instruction
        if op in CONSTANTS:
            return True
        if op not in LEAVES:
            return all(0 <= operand < number for operand in operands)
        parameters = self._plan.parameters
        positions = operands if op == "overlap" else operands[:1]
        if not all(0 <= position < len(parameters) for position in positions):
            return False
        ranks = [parameters[int(position)].rank for position in positions]
        if op in ("size", "stride"):
            return 0 <= operands[1] < (ranks[0] or 0)
        return all((rank is None) == op.endswith("_argument") for rank in ranks)

    def _renumbered(self, instruction: Instruction) -> Instruction:
        op, operands = instruction
        if op in CONSTANTS or op in LEAVES:
            return instruction
        return Instruction(op, self.each(map(int, operands)))

    def each(self, registers: Iterable[Register]) -> Numbers:
        return tuple(self.new[register] for register in registers)

    def values(self, registers: Iterable[Register]) -> Operands:
        return self.operands(Operand("register", register) for register in registers)

    def operands(self, operands: Iterable[Operand]) -> Operands:
        numbers = (OperandKind.INTEGER, OperandKind.REAL)
        return tuple(
            (OperandKind.BUFFER, number)
            if kind == "buffer"
            else (numbers[self.holds_double[number]], self.new[number])
            for kind, number in operands
        )


class Tables:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.registers = Registers(plan)
        for parameter in plan.parameters:
            _require(parameter.rank is not None or not parameter.written, parameter)
        self.parameters = [
            ParameterRow(dtype_code(p.dtype), NUMBER if p.rank is None else p.rank, p.written)
            for p in plan.parameters
        ]
        # The buffers that the caller or a library sees, and the steps that use each buffer.
        returned = set(self._with_sources(plan.results))
        self._seen = set(returned)
        self.first_use: dict[int, int] = {}
        self.last_use: dict[int, int] = {}
        for index, step in enumerate(plan.steps):
            used = [number for kind, number in step.operands if kind == "buffer"]
            if isinstance(step, LibraryCall):
                used += step.results
                self._seen.update(self._with_sources(used))
            for number in self._with_sources(used):
                self.first_use.setdefault(number, index)
                self.last_use[number] = index
        released: list[list[int]] = [[] for _ in plan.steps]
        for number, index in self.last_use.items():
            if number not in returned and plan.buffers[number].kind != "argument":
                released[index].append(number)
        self.buffers = [self._buffer(buffer, n) for n, buffer in enumerate(plan.buffers)]
        self.steps = [self._step(*pair) for pair in zip(plan.steps, released, strict=True)]
        self.most_operands = max((len(step.operands) for step in self.steps), default=0)

    def _with_sources(self, numbers: Sequence[int]) -> list[int]:
        buffers = self._plan.buffers
        _require(all(0 <= number < len(buffers) for number in numbers), f"buffers {numbers}")
        return [*numbers, *(buffers[n].source for n in numbers if buffers[n].kind == "view")]

    def _buffer(self, buffer: Buffer, number: int) -> BufferRow:
        _require(self._is_valid(buffer, number), buffer)
        registers, offset = self.registers, 0
        if buffer.kind == "argument":
            storage = Storage.ARGUMENT
        elif buffer.kind == "view":
            storage, offset = Storage.VIEW, registers.new[buffer.offset]
        else:
            storage = Storage.ARRAY if number in self._seen else Storage.TEMPORARY
        shape, strides = registers.each(buffer.shape), registers.each(buffer.strides)
        return BufferRow(storage, dtype_code(buffer.dtype), buffer.source, offset, shape, strides)

    def _is_valid(self, buffer: Buffer, number: int) -> bool:
        plan, source = self._plan, buffer.source
        if buffer.kind == "argument":
            return 0 <= source < len(plan.parameters) and plan.parameters[source].rank is not None
        if buffer.kind == "view" and (
            not 0 <= source < number or plan.buffers[source].kind == "view"
        ):
            return False
        return len(buffer.shape) == len(buffer.strides) <= _native.MOST_AXES

    def _step(self, step: Launch | LibraryCall, released: Sequence[int]) -> StepRow:
        registers = self.registers
        operands, release = registers.operands(step.operands), tuple(released)
        if isinstance(step, LibraryCall):
            results = registers.operands(Operand("buffer", number) for number in step.results)
            return StepRow(StepKind.LIBRARY_CALL, operands, results, release)
        sizes = registers.each((step.when, step.tasks, step.work, step.scratch, *step.block))
        row = StepRow(StepKind.LAUNCH, operands, (), release, *sizes)
        cluster = registers.one if step.cluster is None else registers.new[step.cluster]
        return row._replace(cluster=cluster)
