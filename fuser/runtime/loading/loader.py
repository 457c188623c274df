"""Hands a plan to the extension as a `Variant`, and links that to its code."""

from __future__ import annotations

import itertools
import struct
from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fuser.arguments import Argument, TensorInfo
from fuser.plan import Instruction, Launch, LibraryCall, Plan, SizeCheck, Step
from fuser.runtime import _native
from fuser.runtime._native import Variant
from fuser.runtime.building import kernels
from fuser.runtime.building.toolchain import Toolchain
from fuser.runtime.custom import library
from fuser.runtime.loading.renumbering import VARIABLES, Operands
from fuser.runtime.loading.tables import Tables, dtype_code

if TYPE_CHECKING:
    from fuser.runtime.cuda.frameworks import Place


def load(plan: Plan, place: Place | None = None) -> Variant:
    """The variant can say which inputs it serves. To run, it needs to be linked."""
    return _variant(plan, Tables(plan), place)


def evaluate(plan: Plan, arguments: Sequence[Argument]) -> list[Any]:
    """The value of each register, for arguments that need only be described."""
    tables = Tables(plan)
    described = tuple(
        (dtype_code(a.dtype), _longs(a.shape), _longs(a.strides), a.address or 0)
        if isinstance(a, TensorInfo)
        else a
        for a in arguments
    )
    values = memoryview(_variant(plan, tables, None).registers_for(described))
    views, registers = (values.cast("q"), values.cast("d")), tables.registers
    return [views[registers.holds_double[n]][registers.new[n]] for n in range(len(plan.program))]


def link(
    variant: Variant,
    plan: Plan,
    toolchain: Toolchain,
    inputs: Sequence[object] | None = None,
    started: kernels.Started | None = None,
    functions: Mapping[int, library.Function] | None = None,
) -> None:
    """Find or build the plan's kernels for a CPU, and the functions of its library calls.

    With `inputs`, launches that a call on them would skip may be left for a later `link`.
    `functions` serve the steps of their numbers.
    """
    needed: list[set[str]] = [set() for _ in plan.sources]
    for number in range(len(plan.steps)) if inputs is None else variant.picks(inputs):
        if isinstance(step := plan.steps[number], Launch):
            needed[step.source].add(step.function)
    loaded = kernels.load(plan.sources, needed, toolchain, started)

    def code(number: int, step: Step) -> Any:
        if functions and number in functions:
            return functions[number]
        if isinstance(step, Launch):
            return loaded[step.source].function(step.function)
        return library.function_of(step, toolchain.cpu) if isinstance(step, LibraryCall) else None

    variant.link(tuple(itertools.starmap(code, enumerate(plan.steps))))


def _variant(plan: Plan, tables: Tables, place: Place | None) -> Variant:
    registers = tables.registers
    program = (
        b"".join(map(_packed, registers.instructions)),
        *registers.starts,
        _ints(registers.each(plan.guards)),
        _ints(registers.each(check.condition for check in plan.checks)),
    )
    return Variant(
        tuple(tables.parameters),
        program,
        tuple(
            (*row[:4], _ints(row.shape), _ints(row.strides), row.varies) for row in tables.buffers
        ),
        tuple(
            (
                row.kind,
                _pairs(row.operands),
                _pairs(row.results),
                *map(_ints, row[3:5]),
                *row[5:-1],
                _ints(row.itinerary),
            )
            for row in tables.steps
        ),
        _ints(plan.results),
        tables.most_operands,
        tuple((check.message, _pairs(registers.values(check.values))) for check in plan.checks),
        tuple(map(_messages, plan.steps)),
        place,
    )


def _messages(step: Step) -> tuple[str, ...]:
    if isinstance(step, SizeCheck):
        return (step.message,)
    return step.failures if isinstance(step, Launch) else ()


def _packed(instruction: Instruction) -> bytes:
    op, operands = instruction
    if op == "float":
        return struct.pack("2id", _native.OPCODES["constant"], 0, *operands)
    if op == "int":
        return struct.pack("2iQ", _native.OPCODES["constant"], 0, int(operands[0]) % 2**64)
    if op in VARIABLES:
        return _ints((_native.OPCODES["variable"], 0, 0, 0))
    return _ints((_native.OPCODES[op], *map(int, operands), 0, 0)[:4])


def _ints(values: Iterable[int]) -> bytes:
    return array("i", values).tobytes()


def _longs(values: Iterable[int]) -> bytes:
    return array("q", values).tobytes()


def _pairs(operands: Operands) -> bytes:
    return _ints(itertools.chain.from_iterable(operands))
