"""Evaluates a plan's register program for a GPU call. `Instruction` defines the operations."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fuser.arguments import Argument
from fuser.plan import Instruction

# The leaves that read a number, and how.
NUMBER_LEAVES: dict[str, Callable[[Any], int | float]] = {
    "int_argument": lambda number: _wrap(int(number)),
    "float_argument": lambda number: _real(number.real),
    "imag_argument": lambda number: float(number.imag),
}


def _wrap(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


def _real(number: float) -> float:
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def _truncate(a: int, b: int) -> int:
    return b and (a // b if (a < 0) == (b < 0) else -(-a // b))


def _power(base: int, exponent: int) -> int:
    if exponent < 0:
        return base ** (exponent % 2) if abs(base) == 1 else 0
    return pow(base, exponent, 2**64)


def _saturate(x: float) -> int:
    return 0 if math.isnan(x) else int(max(-(2**63), min(x, 2**63 - 1)))


_ON_INTEGERS: dict[str, Callable[..., int]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "eq", "ne", "lt", "le")},
    **{f"f{name}": getattr(operator, name) for name in ("eq", "lt", "le")},
    "minimum": min,
    "maximum": max,
    "div": _truncate,
    "mod": lambda a, b: b and a - b * _truncate(a, b),
    "floor_divide": lambda a, b: b and a // b,
    "remainder": lambda a, b: b and a % b,
    "ceildiv": lambda a, b: b and -(-a // b),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shift_left": lambda a, b: a << b if 0 <= b < 64 else 0,
    "shift_right": lambda a, b: a >> (b if 0 <= b < 64 else 63),
    "pow": _power,
    "to_int": _saturate,
}
_ON_DOUBLES: dict[str, Callable[..., Any]] = {
    "fadd": operator.add,
    "fsub": operator.sub,
    "fmul": operator.mul,
    "fdiv": np.divide,
    "fpow": np.float_power,
    "fsqrt": np.sqrt,
    "ffloor": np.floor,
    "fceil": np.ceil,
    "fround32": np.float32,
    "to_float": float,
}


def is_leaf(op: str) -> bool:
    return op != "where" and op not in _ON_INTEGERS and op not in _ON_DOUBLES


def evaluate(program: Sequence[Instruction], arguments: Sequence[Argument]) -> list[Any]:
    registers: list[Any] = []
    with np.errstate(all="ignore"):
        for op, operands in program:
            if is_leaf(op):
                registers.append(_leaf(op, operands, arguments))
                continue
            values = [registers[int(operand)] for operand in operands]
            if op == "where":
                registers.append(values[1] if values[0] else values[2])
            elif op in _ON_INTEGERS:
                registers.append(_wrap(_ON_INTEGERS[op](*values)))
            else:
                registers.append(float(_ON_DOUBLES[op](*values)))
    return registers


def _leaf(op: str, operands: Sequence[Any], arguments: Sequence[Any]) -> Any:
    if op in ("int", "float"):
        return _wrap(operands[0]) if op == "int" else float(operands[0])
    argument = arguments[operands[0]]
    if op == "overlap":
        return int(argument.overlaps(arguments[operands[1]]))
    if op in ("size", "stride"):
        return (argument.shape if op == "size" else argument.strides)[operands[1]]
    return NUMBER_LEAVES[op](argument)
