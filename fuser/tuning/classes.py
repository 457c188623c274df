"""Size classes, and guards that keep a plan to its own calls."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from fuser.arguments import Argument, TensorInfo
from fuser.graphs import postorder
from fuser.ir.nodes import Fusion
from fuser.ir.scalars import ScalarInput, operands_of
from fuser.plan import Instruction, Plan, Register
from fuser.runtime.loading.renumbering import is_operation

# A program of registers. It holds if its last one is not zero.
Test = tuple[Instruction, ...]


class _Program:
    def __init__(self, instructions: Iterable[Instruction] = ()) -> None:
        self.instructions = list(instructions)
        # By their text, which tells 0.0 from -0.0.
        self._known = {repr(each): number for number, each in enumerate(self.instructions)}

    def emit(self, op: str, *operands: int | float) -> Register:
        instruction = Instruction(op, operands)
        if repr(instruction) not in self._known:
            self._known[repr(instruction)] = len(self.instructions)
            self.instructions.append(instruction)
        return self._known[repr(instruction)]

    def take(self, program: Sequence[Instruction], wanted: Sequence[Register]) -> list[Register]:
        """Copy what these registers of another program need."""

        def inputs(number: Register) -> list[Register]:
            op, operands = program[number]
            return [*map(int, operands)] if is_operation(op) else []

        moved: dict[Register, Register] = {}
        for number in postorder(wanted, inputs):
            op, operands = program[number]
            moved[number] = self.emit(op, *([moved[each] for each in inputs(number)] or operands))
        return [moved[number] for number in wanted]

    def all_of(self, conditions: Iterable[Register]) -> Test:
        result = self.emit("int", 1)
        for condition in conditions:
            result = self.emit("where", condition, result, self.emit("int", 0))
        return (*self.instructions, Instruction("or", (result, result)))


def _sizes(
    fusion: Fusion, arguments: Sequence[Argument]
) -> Iterator[tuple[Instruction, tuple[int, int]]]:
    """Each size of a call, with the least and the most of its class: 513 to 1,024, say."""
    extents = (a.extent for tensor in fusion.tensors() for a in (*tensor.root, *tensor.logical))
    given = (each for each in postorder(extents, operands_of) if isinstance(each, ScalarInput))
    in_shapes = {each.position for each in given if each.dtype.is_integer}
    for position, argument in enumerate(arguments):
        if isinstance(argument, TensorInfo):
            for axis, size in enumerate(argument.shape):
                yield Instruction("size", (position, axis)), _bounds(size)
        elif type(argument) is int and position in in_shapes:
            yield Instruction("int_argument", (position,)), _bounds(argument)


def _bounds(size: int) -> tuple[int, int]:
    if size < 1 or size > 1 << 62:
        return -(1 << 63), (0 if size < 1 else (1 << 63) - 1)
    most = 1 << (size - 1).bit_length()
    return most // 2 + 1, most


def size_class(fusion: Fusion, arguments: Sequence[Argument]) -> Test:
    """The calls whose sizes round up to the same powers of two as these."""
    program, conditions = _Program(), []
    for (op, operands), (least, most) in _sizes(fusion, arguments):
        size = program.emit(op, *operands)
        conditions.append(program.emit("le", program.emit("int", least), size))
        conditions.append(program.emit("le", size, program.emit("int", most)))
    return program.all_of(conditions)


def served_by(plan: Plan) -> Test:
    program = _Program()
    return program.all_of(program.take(plan.program, plan.guards))


def opposite(test: Test) -> Test:
    return (*test, Instruction("int", (0,)), Instruction("eq", (len(test) - 1, len(test))))


def confined(plan: Plan, *tests: Test) -> Plan:
    """The same plan, for only the calls that pass the tests."""
    program = _Program(plan.program)
    guards = [guard for test in tests for guard in program.take(test, [len(test) - 1])]
    return replace(plan, program=tuple(program.instructions), guards=(*plan.guards, *guards))
