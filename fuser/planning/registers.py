"""Turn scalars into the register program that the launcher evaluates on each call."""

from __future__ import annotations

from fuser.dtypes import DataType
from fuser.graphs import postorder
from fuser.ir.scalars import (
    Constant,
    Misalignment,
    Opaque,
    Overlap,
    Scalar,
    ScalarInput,
    ScalarOp,
    Size,
    Stride,
    Variable,
    operands_of,
)
from fuser.plan import Instruction, Register

_SWAPPED = {"gt": "lt", "ge": "le"}
_ON_INTEGERS = {
    "fmod": "mod",
    "logical_and": "and",
    "logical_or": "or",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "bitwise_left_shift": "shift_left",
    "bitwise_right_shift": "shift_right",
}


class Registers:
    def __init__(self) -> None:
        self.program: list[Instruction] = []
        self._numbers: dict[str, Register] = {}
        self._scalars: dict[Scalar, Register] = {}

    def __getitem__(self, scalar: Scalar) -> Register:
        if scalar not in self._scalars:

            def missing(node: Scalar) -> list[Scalar]:
                return [operand for operand in operands_of(node) if operand not in self._scalars]

            for node in postorder([scalar], missing):
                value = self._compute(node)
                is_held = isinstance(node, Variable)
                self._scalars[node] = value if is_held else self._held_by(node.dtype, value)
        return self._scalars[scalar]

    def emit(self, op: str, *operands: int | float) -> Register:
        instruction = Instruction(op, operands)
        # The text tells 0.0 from -0.0.
        number = self._numbers.setdefault(repr(instruction), len(self.program))
        if number == len(self.program):
            self.program.append(instruction)
        return number

    def argument(self, scalar: ScalarInput) -> Register:
        """A scalar as it was passed, before any rounding to its type."""
        real = scalar.dtype.real.is_float
        return self.emit("float_argument" if real else "int_argument", scalar.position)

    def _compute(self, scalar: Scalar) -> Register:
        match scalar:
            case Constant(dtype, value):
                if dtype.is_float:
                    return self.emit("float", float(value.real))
                return self.emit("int", (int(value.real) + 2**63) % 2**64 - 2**63)
            case Size():
                return self.emit("size", scalar.position, scalar.axis)
            case Stride():
                return self.emit("stride", scalar.position, scalar.axis)
            case Opaque():
                return self[scalar.value]
            case Misalignment():
                return self.emit("misalignment", scalar.position)
            case Overlap():
                return self.emit("overlap", scalar.first, scalar.second)
            case Variable(dtype, name):
                return self.emit("float_variable" if dtype.is_float else "int_variable", name)
            case ScalarInput():
                return self.argument(scalar)
        assert isinstance(scalar, ScalarOp)
        op, operands = scalar.op, [self._scalars[operand] for operand in scalar.operands]
        if op in _SWAPPED:
            op, operands = _SWAPPED[op], operands[::-1]
        if op in ("where", "set"):
            return self.emit(op, *operands) if op == "where" else operands[0]
        if scalar.operands[0].dtype.is_float:
            return self._on_floats(op, operands, scalar.dtype)
        return self._on_integers(op, operands, scalar.dtype)

    def _on_integers(self, op: str, operands: list[Register], dtype: DataType) -> Register:
        a, emit = operands[0], self.emit
        match op:
            case "cast" if dtype.is_float:
                return emit("to_float", a)
            case "cast" if dtype is DataType.Bool:
                return emit("ne", a, emit("int", 0))
            case "cast" | "floor" | "ceil" | "trunc":
                return a
            case "neg":
                return emit("sub", emit("int", 0), a)
            case "abs":
                return emit("maximum", a, emit("sub", emit("int", 0), a))
            case "logical_not":
                return emit("eq", a, emit("int", 0))
            case "broadcast_size":
                return emit("where", emit("eq", a, emit("int", 1)), operands[1], a)
            case "add" | "sub" if dtype is DataType.Bool:
                return emit("or" if op == "add" else "xor", *operands)
        return emit(_ON_INTEGERS.get(op, op), *operands)

    def _on_floats(self, op: str, operands: list[Register], dtype: DataType) -> Register:
        a, b, emit = operands[0], operands[-1], self.emit
        match op:
            case "cast" if dtype is DataType.Bool:
                return self._on_floats("ne", [a, emit("float", 0.0)], dtype)
            case "cast":
                return a if dtype.is_float else emit("to_int", a)
            case "ne":
                return emit("eq", emit("feq", a, b), emit("int", 0))
            case "neg":
                return emit("fmul", a, emit("float", -1.0))
            case "reciprocal":
                return emit("fdiv", emit("float", 1.0), a)
            case "abs":
                return self._on_floats("maximum", [a, self._on_floats("neg", [a], dtype)], dtype)
            case "trunc":
                negative = emit("flt", a, emit("float", 0.0))
                return emit("where", negative, emit("fceil", a), emit("ffloor", a))
            case "minimum" | "maximum":
                beats = emit("flt", b, a) if op == "maximum" else emit("flt", a, b)
                return emit("where", emit("feq", a, a), emit("where", beats, a, b), a)
        return emit("fdiv" if op == "truediv" else f"f{op}", *operands)

    def _held_by(self, dtype: DataType, value: Register) -> Register:
        """Round or wrap a register to a type that is narrower than it."""
        if dtype is DataType.Float:
            return self.emit("fround32", value)
        if not dtype.is_integer or dtype.itemsize == 8:
            return value
        if dtype.is_unsigned:
            return self.emit("and", value, self.emit("int", 2 ** (8 * dtype.itemsize) - 1))
        spare = self.emit("int", 64 - 8 * dtype.itemsize)
        return self.emit("shift_right", self.emit("shift_left", value, spare), spare)
