"""Turns a plan into the tables of a `Variant`, and links that to its code.

The extension trusts these tables, so every number that it uses as an index is checked here.
"""

from __future__ import annotations

import struct
from array import array
from collections.abc import Iterable, Sequence

import numpy as np

from fuser.dtypes import DataType
from fuser.errors import InternalError
from fuser.plan import Buffer, Instruction, Launch, LibraryCall, Operand, Parameter, Plan, Register
from fuser.runtime import _native, kernels, library
from fuser.runtime._native import Variant
from fuser.runtime.toolchain import Toolchain

Row = tuple[object, ...]

_CONSTANTS = {"int", "float"}
_LEAVES = {"size", "stride", "int_argument", "float_argument", "imag_argument", "overlap"}
_GIVE_DOUBLES = {
    *("float", "float_argument", "imag_argument", "to_float", "fround32"),
    *("fadd", "fsub", "fmul", "fdiv", "fpow", "fsqrt", "ffloor", "fceil"),
}


def load(plan: Plan) -> Variant:
    """The variant can say which inputs it serves. To run, it needs `link`."""
    registers = _Registers(plan)
    buffers = _Buffers(plan)
    messages = tuple(
        (check.message, registers.operands(Operand("register", r) for r in check.values))
        for check in plan.checks
    )
    return Variant(
        tuple(_parameter_row(parameter) for parameter in plan.parameters),
        registers.program_row(),
        messages,
        tuple(buffers.row(number, registers) for number in range(len(plan.buffers))),
        tuple(_step_row(step, n, registers, buffers) for n, step in enumerate(plan.steps)),
        _ints(plan.results),
    )


def link(
    variant: Variant,
    plan: Plan,
    toolchain: Toolchain,
    inputs: Sequence[object] | None = None,
    started: kernels.Started | None = None,
) -> None:
    """Find or build the plan's kernels, and the functions of its library calls.

    With `inputs`, launches that a call on them would skip may be left for a later `link`.
    """
    needed: list[set[str]] = [set() for _ in plan.sources]
    for number in range(len(plan.steps)) if inputs is None else variant.picks(inputs):
        if isinstance(step := plan.steps[number], Launch):
            needed[step.source].add(step.function)
    loaded = kernels.load(plan.sources, needed, toolchain, started)
    variant.link(
        tuple(
            loaded[step.source].function(step.function)
            if isinstance(step, Launch)
            else library.function_of(step, toolchain.cpu)
            for step in plan.steps
        )
    )


def _ints(values: Iterable[int]) -> bytes:
    return array("i", values).tobytes()


def _require(condition: bool, what: object) -> None:
    if not condition:
        raise InternalError(f"The plan is not valid at {what}.")


def _dtype_code(dtype: DataType) -> int:
    return _native.DTYPES["int64" if dtype is DataType.Index else dtype.value]


def _parameter_row(parameter: Parameter) -> Row:
    dtype, rank = parameter.dtype, parameter.rank
    _require(rank is not None or not parameter.written, parameter)
    lowest, highest = 0, 1
    if dtype.is_integer:
        limits = np.iinfo(dtype.numpy)
        lowest, highest = limits.min, min(limits.max, 2**63 - 1)
    rank = -1 if rank is None else rank
    return _dtype_code(dtype), rank, int(dtype.category), parameter.written, lowest, highest


class _Registers:
    """Renumbers the program: constants, leaves, what the guards need, and then the rest."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._holds_double: list[bool] = []
        for number, instruction in enumerate(plan.program):
            _require(self._is_valid(instruction, number), instruction)
            op, operands = instruction
            self._holds_double.append(
                self._holds_double[int(operands[1])] if op == "where" else op in _GIVE_DOUBLES
            )

        guarding = set(plan.guards)
        self._groups: tuple[list[Register], ...] = ([], [], [], [])
        for number in reversed(range(len(plan.program))):
            op, operands = plan.program[number]
            group = 0 if op in _CONSTANTS else 1 if op in _LEAVES else 3 - (number in guarding)
            if group == 2:
                guarding.update(map(int, operands))
            self._groups[group].append(number)
        for members in self._groups:
            members.reverse()
        order = [number for members in self._groups for number in members]
        self.new = {old: new for new, old in enumerate(order)}

    def _is_valid(self, instruction: Instruction, number: Register) -> bool:
        op, operands = instruction
        if op in _CONSTANTS:
            return True
        if op not in _LEAVES:
            return all(0 <= operand < number for operand in operands)
        parameters = self._plan.parameters
        positions = operands if op == "overlap" else operands[:1]
        if not all(0 <= position < len(parameters) for position in positions):
            return False
        ranks = [parameters[int(position)].rank for position in positions]
        if op in ("size", "stride"):
            return 0 <= operands[1] < (ranks[0] or 0)
        return all((rank is not None) == (op == "overlap") for rank in ranks)

    def program_row(self) -> Row:
        plan = self._plan
        constants, leaves, guarding, rest = self._groups
        values = b"".join(
            struct.pack("d", value) if op == "float" else struct.pack("Q", int(value) % 2**64)
            for op, (value,) in (plan.program[number] for number in constants)
        )
        code: list[int] = []
        for number in (*leaves, *guarding, *rest):
            op, operands = plan.program[number]
            fields = [int(o) if op in _LEAVES else self.new[int(o)] for o in operands]
            code += (_native.OPCODES[op], *fields, 0, 0)[:4]
        checks = self.pack(check.condition for check in plan.checks)
        return values, _ints(code), len(leaves), len(guarding), self.pack(plan.guards), checks

    def pack(self, registers: Iterable[Register]) -> bytes:
        return _ints(self.new[register] for register in registers)

    def operands(self, operands: Iterable[Operand]) -> bytes:
        pairs: list[int] = []
        for kind, number in operands:
            if kind == "buffer":
                pairs += _native.BUFFER_OPERAND, number
            elif self._holds_double[number]:
                pairs += _native.REAL_OPERAND, self.new[number]
            else:
                pairs += _native.INTEGER_OPERAND, self.new[number]
        return _ints(pairs)


class _Buffers:
    """Works out when each buffer is needed, and whether Python ever sees it."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        returned = set(self._with_sources(plan.results))
        self._seen = set(returned)
        first: dict[int, int] = {}
        last: dict[int, int] = {}
        for index, step in enumerate(plan.steps):
            used = [number for kind, number in step.operands if kind == "buffer"]
            if isinstance(step, LibraryCall):
                used += step.results
                self._seen.update(self._with_sources(used))
            for number in self._with_sources(used):
                first.setdefault(number, index)
                last[number] = index

        self.acquired: list[list[int]] = [[] for _ in plan.steps]
        self.released: list[list[int]] = [[] for _ in plan.steps]
        for number, index in first.items():
            self.acquired[index].append(number)
            if number not in returned:
                self.released[last[number]].append(number)

    def _with_sources(self, numbers: Sequence[int]) -> list[int]:
        buffers = self._plan.buffers
        _require(all(0 <= number < len(buffers) for number in numbers), f"buffers {numbers}")
        return [*numbers, *(buffers[n].source for n in numbers if buffers[n].kind == "view")]

    def row(self, number: int, registers: _Registers) -> Row:
        buffer = self._plan.buffers[number]
        _require(self._is_valid(buffer, number), buffer)
        offset = 0
        if buffer.kind == "argument":
            storage = _native.ARGUMENT
        elif buffer.kind == "view":
            storage, offset = _native.VIEW, registers.new[buffer.offset]
        else:
            storage = _native.OBJECT if number in self._seen else _native.MEMORY
        shape, strides = registers.pack(buffer.shape), registers.pack(buffer.strides)
        return storage, _dtype_code(buffer.dtype), buffer.source, offset, shape, strides

    def _is_valid(self, buffer: Buffer, number: int) -> bool:
        plan, source = self._plan, buffer.source
        if buffer.kind == "argument":
            return 0 <= source < len(plan.parameters) and plan.parameters[source].rank is not None
        if buffer.kind == "view" and (
            not 0 <= source < number or plan.buffers[source].kind == "view"
        ):
            return False
        return len(buffer.shape) == len(buffer.strides) <= _native.NPY_MAXDIMS


def _step_row(
    step: Launch | LibraryCall, index: int, registers: _Registers, buffers: _Buffers
) -> Row:
    operands = registers.operands(step.operands)
    lifetimes = _ints(buffers.acquired[index]), _ints(buffers.released[index])
    if isinstance(step, LibraryCall):
        results = registers.operands(Operand("buffer", number) for number in step.results)
        return operands, results, *lifetimes, 0, 0, 0, 0, ()
    sizes = (registers.new[r] for r in (step.when, step.tasks, step.work, step.scratch))
    return operands, b"", *lifetimes, *sizes, tuple(step.failures)
