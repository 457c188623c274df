"""A plan's register program in the executor's order, and when to compute the part that varies."""

from __future__ import annotations

import enum
from collections.abc import Iterable

from fuser.errors import InternalError
from fuser.graphs import postorder
from fuser.plan import Instruction, Operand, Plan, Register

VARIABLES = {"int_variable", "float_variable"}
CONSTANTS = {"int", "float"}
LEAVES = {
    *("size", "stride", "misalignment", "overlap"),
    *("int_argument", "float_argument", "imag_argument"),
}
_GIVE_DOUBLES = {
    *("float", "float_argument", "imag_argument", "to_float", "fround32", "float_variable"),
    *("fadd", "fsub", "fmul", "fdiv", "fpow", "fsqrt", "ffloor", "fceil"),
}

OperandKind = enum.IntEnum("OperandKind", ["BUFFER", "INTEGER", "REAL", "WATCH"], start=0)

Numbers = tuple[int, ...]
Operands = tuple[tuple[OperandKind, int], ...]


def require(condition: bool, what: object) -> None:
    if not condition:
        raise InternalError(f"The plan is not valid at {what}.")


def is_operation(op: str) -> bool:
    return op not in CONSTANTS and op not in LEAVES and op not in VARIABLES


class Renumbering:
    """Renumbers the program: constants, leaves, what the guards need, the rest, and what varies."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        program = [*plan.program, Instruction("int", (1,))]
        self.holds_double: list[bool] = []
        self.varying: set[Register] = set()
        for number, instruction in enumerate(program):
            require(self._is_valid(instruction, number), instruction)
            op, operands = instruction
            self.holds_double.append(
                self.holds_double[int(operands[1])] if op == "where" else op in _GIVE_DOUBLES
            )
            if op in VARIABLES or (is_operation(op) and not self.varying.isdisjoint(operands)):
                self.varying.add(number)
        required = (*plan.guards, *(check.condition for check in plan.checks))
        require(self.varying.isdisjoint(required), "its guards and checks")

        guarding = set(plan.guards)
        groups: tuple[list[Register], ...] = ([], [], [], [], [])
        for number in reversed(range(len(program))):
            op, operands = program[number]
            group = 0 if op in CONSTANTS else 1 if op in LEAVES else 3 - (number in guarding)
            if number in self.varying:
                group = 4
            elif group == 2:
                guarding.update(map(int, operands))
            groups[group].append(number)
        order = [number for members in groups for number in reversed(members)]
        self.new = {old: new for new, old in enumerate(order)}
        self.one = self.new[len(plan.program)]
        # Where each group but the first begins.
        self.starts = [sum(map(len, groups[:count])) for count in (1, 2, 3, 4)]
        self.instructions = [self._renumbered(program[number]) for number in order]

    def _is_valid(self, instruction: Instruction, number: Register) -> bool:
        op, operands = instruction
        if op in CONSTANTS or op in VARIABLES:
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
        if not is_operation(op):
            return instruction
        return Instruction(op, self.each(map(int, operands)))

    def each(self, registers: Iterable[Register]) -> Numbers:
        return tuple(self.new[register] for register in registers)

    def values(self, registers: Iterable[Register]) -> Operands:
        return self.operands(Operand("register", register) for register in registers)

    def operands(self, operands: Iterable[Operand]) -> Operands:
        numbers = (OperandKind.INTEGER, OperandKind.REAL)
        return tuple(
            (OperandKind[kind.upper()], number)
            if kind != "register"
            else (numbers[self.holds_double[number]], self.new[number])
            for kind, number in operands
        )


class Staleness:
    """Follows the steps in order, and knows which of the registers that vary are up to date."""

    def __init__(self, registers: Renumbering, program: tuple[Instruction, ...]) -> None:
        self._registers, self._program = registers, program
        self._fresh: set[Register] = set()

    def refresh(self, needed: Iterable[Register]) -> Numbers:
        """What to compute so that these can be read."""

        def stale(numbers: Iterable[Register]) -> list[Register]:
            varying = (n for n in numbers if n in self._registers.varying and n not in self._fresh)
            return [n for n in varying if self._program[n].op not in VARIABLES]

        order = postorder(stale(needed), lambda n: stale(map(int, self._program[n].operands)))
        self._fresh.update(order)
        return self._registers.each(order)

    def forget(self) -> None:
        self._fresh.clear()
