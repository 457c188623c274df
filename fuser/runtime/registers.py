"""Evaluates a plan's register program where program.c cannot, as for a call on a GPU."""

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


def _quietly(function: Callable[..., Any]) -> Callable[..., float]:
    """NumPy gives IEEE's results where Python raises."""
    return np.errstate(all="ignore")(lambda *operands: float(function(*operands)))


_OTHERS: dict[str, Callable[..., Any]] = {
    "where": lambda condition, a, b: a if condition else b,
    "to_float": float,
    "fadd": operator.add,
    "fsub": operator.sub,
    "fmul": operator.mul,
    "fdiv": _quietly(np.divide),
    "fpow": _quietly(np.float_power),
    "fsqrt": _quietly(np.sqrt),
    "ffloor": _quietly(np.floor),
    "fceil": _quietly(np.ceil),
    "fround32": _quietly(np.float32),
}


def is_leaf(op: str) -> bool:
    return op not in _ON_INTEGERS and op not in _OTHERS


class Program:
    """Decoded once, since each call with new sizes runs it."""

    def __init__(self, instructions: Sequence[Instruction]) -> None:
        self._start: list[Any] = [0] * len(instructions)
        self._leaves: list[tuple[int, Instruction]] = []
        self._steps: list[tuple[int, Callable[..., Any], Callable[..., Any], bool]] = []
        for number, (op, operands) in enumerate(instructions):
            if op in ("int", "float"):
                self._start[number] = _wrap(int(operands[0])) if op == "int" else float(operands[0])
            elif is_leaf(op):
                self._leaves.append((number, instructions[number]))
            else:
                first = int(operands[0])
                places = map(int, operands) if len(operands) > 1 else [slice(first, first + 1)]
                function = _ON_INTEGERS.get(op) or _OTHERS[op]
                self._steps.append(
                    (number, function, operator.itemgetter(*places), op in _ON_INTEGERS)
                )

    def __call__(self, arguments: Sequence[Argument]) -> list[Any]:
        registers = self._start.copy()
        for number, (op, operands) in self._leaves:
            registers[number] = _leaf(op, operands, arguments)
        for number, function, operands_of, wraps in self._steps:
            value = function(*operands_of(registers))
            registers[number] = _wrap(value) if wraps else value
        return registers


def _leaf(op: str, operands: Sequence[Any], arguments: Sequence[Any]) -> Any:
    argument = arguments[operands[0]]
    if op == "overlap":
        return int(argument.overlaps(arguments[operands[1]]))
    if op == "misalignment":
        return (argument.address or 0) % 16
    if op in ("size", "stride"):
        return (argument.shape if op == "size" else argument.strides)[operands[1]]
    return NUMBER_LEAVES[op](argument)
