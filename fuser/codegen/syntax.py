"""What C and CUDA share: operators and their precedence, literals, and comments."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fuser.dtypes import DataType

COLUMNS = 100
OPERATORS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "mod": "%",
    "eq": "==",
    "ne": "!=",
    "lt": "<",
    "le": "<=",
    "and": "&",
    "or": "|",
    "xor": "^",
    "shl": "<<",
    "shr": ">>",
}
_LEVELS = ("?:", "||", "&&", "|", "^", "&", "== != < <=", "<< >>", "+ -", "* / %", "prefix", "")
_PRECEDENCE = {op: rank for rank, level in enumerate(_LEVELS) for op in level.split(" ")}
_BITWISE = ("|", "^", "&", "<<", ">>")


class Code(NamedTuple):
    """The text of an expression, and its outermost operator."""

    text: str
    operator: str = ""

    def __str__(self) -> str:
        return self.text

    def above(self, operator: str, *, or_equal: bool = False) -> str:
        """The text, in parentheses unless it binds tighter than `operator`."""
        tight = _PRECEDENCE[self.operator] + or_equal > _PRECEDENCE[operator]
        return self.text if tight else f"({self.text})"


def infix(left: Code, operator: str, right: Code) -> Code:
    """Parentheses go where C needs them, and where a reader or -Wparentheses would want them."""
    level = "*" if operator in _BITWISE else "&&" if operator == "||" else operator
    chains = _PRECEDENCE[operator] != _PRECEDENCE["=="] and level == operator
    first = (
        left.text if left.operator == operator in "|^&||" else left.above(level, or_equal=chains)
    )
    return Code(f"{first} {operator} {right.above(level)}", operator)


def plus(left: Code, right: Code) -> Code:
    """A sum of offsets. They wrap, so it needs no parentheses around a sum on its right."""
    return infix(left, "+", Code(right.text) if right.operator in ("+", "-") else right)


def prefix(operator: str, operand: Code) -> Code:
    text = operand.above("*")
    return Code(f"-({text})" if operator == text[0] == "-" else operator + text, "prefix")


def cast(type_name: str, operand: Code) -> Code:
    return prefix(f"({type_name})", operand)


def postfix(operand: Code, suffix: str) -> Code:
    return Code(operand.above("prefix") + suffix)


def ternary(condition: Code, then: Code, otherwise: Code) -> Code:
    test = condition.above("&" if condition.operator in _BITWISE else "?:")
    return Code(f"{test} ? {then.above('?:')} : {otherwise}", "?:")


def call(function: str, *arguments: object) -> Code:
    return Code(f"{function}({listed(arguments)})")


def listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def wrapped(items: Sequence[str], room: int, indent: int = 4) -> str:
    """A list to go between brackets: as it is if it fits in `room`, else on lines of its own."""
    if len(listed(items)) <= room or not items:
        return listed(items)
    rows = [[items[0]]]
    for item in items[1:]:
        if indent + len(listed([*rows[-1], item])) > COLUMNS - 8:
            rows.append([])
        rows[-1].append(item)
    return ",".join("\n" + " " * indent + listed(row) for row in rows)


@functools.cache
def suffix(dtype: DataType, lanes: int) -> str:
    """As in f32, bf16x8 or boolx4."""
    if dtype is DataType.Bool:
        element = "bool"
    elif dtype is DataType.BFloat16:
        element = "bf16"
    else:
        element = f"{dtype.value[0]}{8 * dtype.itemsize}"
    return element if lanes == 1 else f"{element}x{lanes}"


def constant(value: bool | int | float, dtype: DataType, define: Callable[[str], None]) -> Code:
    """Any number. `define` gets "NAN" or "INFINITY", if the text needs that macro of a float."""
    if dtype is DataType.Float:
        with np.errstate(over="ignore"):
            value = float(np.float32(value))
    if math.isfinite(value):
        return literal(value, dtype)
    define(name := "NAN" if math.isnan(value) else "INFINITY")
    code = Code(name) if dtype is DataType.Float else cast("double", Code(name))
    return prefix("-", code) if math.copysign(1, value) < 0 else code


def literal(value: bool | int | float, dtype: DataType) -> Code:
    """The shortest exact text of a finite number. A small Int has C's type `int`."""
    if dtype is DataType.Bool:
        return Code("true" if value else "false")
    if dtype is DataType.Float:
        single = np.float32(value)
        text = f"{single:.1f}f" if 1e6 <= abs(value) < 1e8 and value % 1 == 0 else f"{single!s}f"
    elif dtype is DataType.Double:
        text = repr(float(value))
    else:
        bits = 8 * dtype.itemsize
        lowest = 0 if dtype.is_unsigned else -(1 << bits - 1)
        number = (int(value) - lowest) % (1 << bits) + lowest
        if number == lowest != 0 and bits >= 32:
            return Code(f"INT{bits}_MIN")
        # Long runs of equal bits mark a mask or a float's encoding.
        is_pattern = number > 0x4000 and re.search("0{10}|1{10}", f"{number:b}")
        text = f"{number:#x}" if is_pattern and dtype is not DataType.Index else str(number)
        if dtype.is_unsigned and bits >= 32:
            text += "u" if bits == 32 else "ull"
        elif text.startswith("0x") and 1 << 31 <= number < 1 << 32:
            text += "ll"  # or C would make it unsigned
    return Code(text, "prefix" if text.startswith("-") else "")


def string(text: str) -> str:
    """A literal of the text's UTF-8 bytes, in plain ASCII and with no trigraph."""
    data = text.encode(errors="backslashreplace")
    plain = (chr(b) if 32 <= b < 127 and b not in b'"\\?' else f"\\{b:03o}" for b in data)
    return f'"{"".join(plain)}"'


def comment(text: str) -> str:
    """A one-line comment that no text can end or extend."""
    if not text.isprintable():
        text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    shown = re.sub(r"\?(?=\?)", r"?\\", text.rstrip())  # ??/ is a trigraph for a backslash
    return ("// " + re.sub(r"\\$", r"\\x5c", shown)).rstrip()
