"""Read sm_90 machine code, and work out the integer instructions that loops and addresses use.

NVIDIA does not document their operands, so these rules follow what its compiler is seen to emit.
Any other instruction gives a value that is not known.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

# One int64 for each thread, or a number for all.
Lanes = Any
WORD = 0xFFFFFFFF

_LINE = re.compile(r"^(\S+):$|^\s+/\*[0-9a-f]+\*/\s+(?:@(\S+) )?([^\s;]+)([^;]*);", re.MULTILINE)
_PREDICATE = re.compile(r"U?P[\dT]")
_NO_RESULT = re.compile(r"ST|RED$|LDGSTS|BRA|BRX|BAR|CALL|RET|WARPSYNC|R2P")
_ONLY_PREDICATES = re.compile(r".*SETP|PLOP3")
_COMPARISONS = {
    name.upper(): getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")
}
_LOGIC = {"AND": operator.and_, "OR": operator.or_, "XOR": operator.xor}


class Instruction(NamedTuple):
    guard: str
    op: str
    modifiers: tuple[str, ...]
    results: tuple[str, ...]
    sources: tuple[str, ...]

    @property
    def bytes(self) -> int:
        """Of a load or a store."""
        widths = (m.lstrip("US") for m in self.modifiers if re.fullmatch(r"[US]?\d+", m))
        return int(next(widths, 32)) // 8

    @property
    def words(self) -> int:
        """How many registers its result fills."""
        if self.op.startswith(("LD", "ATOM")):
            return max(1, self.bytes // 4)
        is_double = self.op in ("DADD", "DMUL", "DFMA") or (
            self.op in ("F2F", "I2F", "F2I", "FRND") and self.modifiers[:1] in (("F64",), ("S64",))
        )
        return 1 + (is_double or "WIDE" in self.modifiers or self.op == "CS2R")


class Function(NamedTuple):
    instructions: list[Instruction]
    labels: dict[str, int]


def parse(listing: str) -> dict[str, Function]:
    """The functions in the output of `nvdisasm -c`."""
    functions: dict[str, Function] = {}
    function = Function([], {})
    for label, guard, name, operands in _LINE.findall(listing):
        if label.startswith(".text."):
            function = functions[label.removeprefix(".text.")] = Function([], {})
        elif label:
            function.labels[label] = len(function.instructions)
        else:
            function.instructions.append(_instruction(guard, name, operands))
    return functions


def _instruction(guard: str, name: str, text: str) -> Instruction:
    op, *modifiers = name.split(".")
    # A uniform instruction does for a whole warp what the plain one does for a thread.
    op = op[1:] if op[0] == "U" and (op[1:] in RULES or op == "ULDC") else op
    text = re.sub(r'\.reuse|\(\*".*"\*\)', "", text)
    operands = [operand.strip() for operand in text.split(",") if operand.strip()]
    count = 0
    if _ONLY_PREDICATES.fullmatch(op):
        count = 2
    elif operands and not _NO_RESULT.match(op):
        leads = bool(_PREDICATE.fullmatch(operands[0])) and op != "FCHK"
        count = 1 + leads
        while op in ("IADD3", "LEA", "IMAD") and _PREDICATE.fullmatch(operands[count]):
            count += 1
    return Instruction(guard, op, tuple(modifiers), (*operands[:count],), (*operands[count:],))


def _signed(x: Lanes) -> Lanes:
    return (x & WORD ^ 0x80000000) - 0x80000000


def _typed(modifiers: Sequence[str], *values: Lanes) -> list[Lanes]:
    return [x & WORD if "U32" in modifiers else _signed(x) for x in values]


def _with_carries(total: Lanes) -> tuple[Lanes, ...]:
    return total, total >> 32 >= 1, total >> 32 >= 2


def _multiply(m: Sequence[str], a: Lanes, b: Lanes, c: Lanes, *more: Lanes) -> tuple[Lanes, ...]:
    """With WIDE or HI, `more` starts with the upper word of c."""
    if "WIDE" not in m and "HI" not in m:
        return (a * b + c + sum(more),)
    a, b = _typed(m, a, b)
    total = np.int64(a) * b + c + (np.int64(more[0]) << 32)
    return (total >> 32,) if "HI" in m else (total, total >> 32)


def _shift_and_add(m: Sequence[str], a: Lanes, b: Lanes, *more: Lanes) -> tuple[Lanes, ...]:
    if "HI" not in m:
        return _with_carries((a << more[0] & WORD) + b)
    upper, shift, *carry = (_signed(a) >> 31, *more) if "SX32" in m else more
    return _with_carries((((upper << 32 | a & WORD) >> 32 - shift) & WORD) + b + sum(carry))


def _funnel(m: Sequence[str], low: Lanes, shift: Lanes, high: Lanes) -> tuple[Lanes, ...]:
    width = 64 if "U64" in m or "S64" in m else 32
    shift = shift % width if "W" in m else np.minimum(shift, width)
    both = np.int64(high) << 32 | low
    if "L" in m:
        moved = both << shift
    elif "S32" in m or "S64" in m:
        moved = both >> shift
    else:
        moved = (both.astype(np.uint64) >> np.uint64(shift)).astype(np.int64)
    return (moved >> 32 if "HI" in m else moved,)


def _lookup(a: Lanes, b: Lanes, c: Lanes, table: int) -> Lanes:
    rows = (n for n in range(8) if table >> n & 1)
    terms = ((a if n & 4 else ~a) & (b if n & 2 else ~b) & (c if n & 1 else ~c) for n in rows)
    return reduce(operator.or_, terms, 0) & WORD


def _compare(m: Sequence[str], a: Lanes, b: Lanes, p: Lanes, low: Lanes = 0) -> tuple[Lanes, ...]:
    """With EX these are the upper words, and `low` is how the lower ones compare."""
    a, b = _typed(m, a, b)
    holds = _COMPARISONS[m[0]](a, b)
    if "EX" in m:
        holds = np.where(a == b, low, holds)
    combine = next(_LOGIC[name] for name in m if name in _LOGIC)
    return combine(holds * 1, p), combine(1 - holds, p)


def _extreme(m: Sequence[str], *values: Lanes) -> tuple[Lanes, ...]:
    numbers = _typed(m, *values[:-1])
    return (np.where(values[-1], reduce(np.minimum, numbers), reduce(np.maximum, numbers)),)


def _float(bits: Lanes) -> Lanes:
    return np.asarray(bits).astype(np.uint32).view(np.float32)


def _bits(x: Lanes) -> Lanes:
    return np.asarray(x).astype(np.float32).view(np.uint32).astype(np.int64)


# Each takes the modifiers and the sources. Integer division goes by way of a float's reciprocal.
RULES: dict[str, Callable[..., tuple[Lanes, ...]]] = {
    **dict.fromkeys(("MOV", "S2R", "S2UR", "R2UR"), lambda m, a, *_: (a,)),
    "CS2R": lambda m, a: (a, a),
    "HFMA2": lambda m, _, __, high, low: (high << 16 | low,),
    "IADD3": lambda m, *terms: _with_carries(sum(terms)),
    "VIADD": lambda m, a, b: (a + b,),
    "IMAD": _multiply,
    "LEA": _shift_and_add,
    "SHF": _funnel,
    "IABS": lambda m, a: (abs(_signed(a)),),
    "FLO": lambda m, a: (np.frexp(a)[1].astype(np.int64) - 1,),
    "LOP3": lambda m, a, b, c, table, _: (_lookup(a, b, c, table),),
    "PLOP3": lambda m, a, b, c, first, second: (_lookup(a, b, c, first) & 1, 0),
    "ISETP": _compare,
    "SEL": lambda m, a, b, p: (np.where(p, a, b),),
    "VIMNMX": _extreme,
    "VIMNMX3": _extreme,
    "VIADDMNMX": lambda m, a, b, *rest: _extreme(m, a + b, *rest),
    "I2F": lambda m, a: (_bits(*_typed(m, a)),),
    "MUFU": lambda m, a: (_bits(1 / _float(a)),),
    "F2I": lambda m, a: (np.clip(np.nan_to_num(_float(a)), 0, WORD).astype(np.int64),),
}


def rule_for(instruction: Instruction) -> Callable[..., tuple[Lanes, ...]] | None:
    op, modifiers = instruction.op, instruction.modifiers
    needed = {"I2F": "RP", "MUFU": "RCP", "F2I": "NTZ", "HFMA2": "MMA"}.get(op)
    is_wide = op in ("I2F", "F2I") and any("64" in modifier for modifier in modifiers)
    is_arithmetic = op == "HFMA2" and len(instruction.sources) != 4
    return None if is_wide or is_arithmetic or needed not in (None, *modifiers) else RULES.get(op)
