"""A plan as the C definitions of the executor's tables."""

from __future__ import annotations

import itertools
import math
import textwrap
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from string import Formatter

from fuser.codegen.syntax import literal, string, wrapped
from fuser.dtypes import DataType
from fuser.plan import Instruction, Launch, Plan, Register, SizeCheck
from fuser.runtime import _native
from fuser.runtime.loading.renumbering import VARIABLES, OperandKind, Operands
from fuser.runtime.loading.tables import NUMBER, BufferRow, StepKind, StepRow, Storage, Tables
from fuser.tools.export.variants import Variant

_PIECE = 72
_DTYPES = [name.upper() for name in _native.DTYPES]
_NUMBERS: dict[StepKind, list[tuple[str, ...]]] = {
    StepKind.LAUNCH: [("when", "tasks", "work", "scratch"), ("block_x", "block_y", "cluster")],
    StepKind.JUMP: [("when", "target")],
    StepKind.CHECK: [("when",)],
}
_OPERANDS = dict(zip(OperandKind, ("BUFFER", "WHOLE", "DOUBLE", "WATCH"), strict=True))


def describe_plan(
    variant: Variant, codes: Iterable[str], clean: Callable[[str], str]
) -> dict[str, object]:
    """What bundle/plan.j2 lays out.

    `codes` has the kernel of each launch, and `clean` prepares a message for the bundle.
    """
    plan, tables = variant.plan, Tables(variant.plan)
    slots = _slots(plan, tables)
    places = {number: slot for slot, numbers in enumerate(slots) for number in numbers}
    places |= {number: position for position, number in enumerate(plan.results)}
    failures, kernels = {}, iter(codes)
    for index, step in enumerate(plan.steps):
        if isinstance(step, SizeCheck):
            failures[index] = [_pieces(_check_message(step, tables, clean), 4)]
        elif isinstance(step, Launch) and step.failures:
            failures[index] = [_pieces(_message(text, clean), 4) for text in step.failures]
    return {
        "parameters": [
            f"{_DTYPES[dtype]}, {'NUMBER' if rank == NUMBER else rank}, {str(written).lower()}"
            for dtype, rank, written in tables.parameters
        ],
        "instructions": list(map(_instruction, tables.registers.instructions)),
        "starts": tables.registers.starts,
        "requirements": _requirements(variant, tables, clean),
        "buffers": [
            _buffer(row, places.get(n, row.source)) for n, row in enumerate(tables.buffers)
        ],
        "steps": [_step(row, kernels) for row in tables.steps],
        "failures": failures,
        "most_operands": tables.most_operands,
        "results": _list(plan.results),
        "slots": len(slots),
    }


def _slots(plan: Plan, tables: Tables) -> list[list[int]]:
    """Groups of temporaries that share memory, since each is dead before the next is first used."""

    def size(number: int) -> object:
        return plan.buffers[number].dtype.itemsize, Counter(plan.buffers[number].shape)

    slots: list[list[int]] = []
    spans = tables.lifetimes.spans()
    for number in sorted(spans, key=lambda number: spans[number].start):
        if tables.buffers[number].storage is Storage.TEMPORARY:
            free = [slot for slot in slots if spans[slot[-1]].stop <= spans[number].start]
            fitting = [slot for slot in free if size(slot[0]) == size(number)]
            if free:
                (fitting or free)[0].append(number)
            else:
                slots.append([number])
    return slots


def _list(items: Iterable[object], room: int = 60) -> str:
    words = list(map(str, items))
    return f"LIST({wrapped(words, room, indent=8)})" if words else "NONE"


def _operands(operands: Operands) -> str:
    return _list((f"{_OPERANDS[kind]}({number})" for kind, number in operands), room=72)


def _instruction(instruction: Instruction) -> str:
    op, operands = instruction
    if op == "int":
        return f"CONSTANT(integer, {literal(operands[0], DataType.Index)})"
    if op in VARIABLES:
        return "VARIABLE"
    if op != "float":
        return f"OP({op}, {', '.join(map(str, operands))})"
    (value,) = operands
    if math.isfinite(value):
        return f"CONSTANT(real, {literal(value, DataType.Double)})"
    sign = "-" if math.copysign(1, value) < 0 else ""
    return f"CONSTANT(real, {sign}{'NAN' if math.isnan(value) else 'INFINITY'})"


def _buffer(row: BufferRow, source: int) -> str:
    fields = row.storage.name, _DTYPES[row.dtype], source, row.offset
    return ", ".join(map(str, (*fields, _list(row.shape), _list(row.strides), int(row.varies))))


def _step(row: StepRow, kernels: Iterator[str]) -> list[str]:
    """The lines of its fields."""
    lines, numbers = [f".kind = {row.kind.name}"], _NUMBERS.get(row.kind, [])
    if row.kind is StepKind.LAUNCH:
        lines = [f".code = {(code := next(kernels))}"]
        numbers = numbers[: 1 + code.startswith("&")]
    lists = {"release": row.release, "compute": row.compute}
    lines += [f".{name} = {_list(items)}" for name, items in lists.items() if items]
    pairs = {"operands": row.operands, "results": row.results}
    lines += [f".{name} = {_operands(items)}" for name, items in pairs.items() if items]
    return lines + [", ".join(f".{n} = {getattr(row, n)}" for n in names) for names in numbers]


def _plain(text: str, clean: Callable[[str], str]) -> str:
    return clean(text).replace("%", "%%").replace("\0", "")


def _message(text: str, clean: Callable[[str], str], doubles: Collection[int] = ()) -> str:
    """From Python's format to the bundle's."""
    message, following = "", itertools.count()
    for plain, field, _, _ in Formatter().parse(text):
        message += _plain(plain, clean)
        if field is not None:
            number = int(field) if field else next(following)
            message += f"%{chr(ord('0') + number)}{'g' if number in doubles else 'd'}"
    return message


def _check_message(check: SizeCheck, tables: Tables, clean: Callable[[str], str]) -> str:
    doubles = [n for n, value in enumerate(check.values) if tables.registers.holds_double[value]]
    return _message(check.message, clean, doubles)


def _pieces(text: str, indent: int) -> str:
    """A long string is cut into pieces, which C joins again."""
    pieces = textwrap.wrap(
        text, _PIECE, expand_tabs=False, replace_whitespace=False, drop_whitespace=False
    )
    return ("\n" + " " * indent).join(map(string, pieces))


def _requirements(variant: Variant, tables: Tables, clean: Callable[[str], str]) -> list[str]:
    plan, registers = variant.plan, tables.registers

    def row(holds: Register, status: str, message: str, values: Sequence[Register] = ()) -> str:
        head = f"{registers.new[holds]}, {status}, {_list(registers.each(values))}"
        return f"{head},\n     {_pieces(message, 5)}"

    def guard(holds: Register) -> str:
        reason = variant.reasons.get(holds, "an axis has size 1")
        message = (
            f"No exported variant serves this call. The last one assumes: {reason}. "
            "Export the fusion with these inputs as an example."
        )
        return row(holds, "FUSER_UNSUPPORTED", _plain(message, clean))

    def check(check: SizeCheck) -> str:
        message = _check_message(check, tables, clean)
        return row(check.condition, "FUSER_BAD_SIZE", message, check.values)

    # A wrong size also upsets the strides, and the check has the better message.
    later = [holds for holds in plan.guards if holds not in variant.stretching]
    return [*map(guard, variant.stretching), *map(check, plan.checks), *map(guard, later)]
