"""A plan as the body of a C function: guards, checks, the workspace, and then the launches."""

from __future__ import annotations

import string
import textwrap
from collections import Counter
from collections.abc import Callable, Sequence

from fuser.codegen.syntax import Code, cast, prefix, wrapped
from fuser.dtypes import DataType
from fuser.plan import Launch, Operand, Plan, Register, SizeCheck
from fuser.tools.export.expressions import Expressions, string_literal
from fuser.tools.export.variants import Variant

_PIECE = 72
# Stands in a message for the conversion of an int64_t, which is a macro.
_INTEGER = "\0"


def enumerator(dtype: DataType) -> str:
    return f"FUSER_{dtype.value.upper()}"


def write_plan(variant: Variant, routines: Sequence[str], clean: Callable[[str], str]) -> list[str]:
    """`routines` has the symbol of each step, and `clean` prepares a message for the bundle."""
    # The first writing only counts how often each register is asked for.
    everything = Expressions(variant.plan.program, [])
    asked = _Writer(variant, routines, clean, everything).asked
    return _Writer(variant, routines, clean, Expressions(variant.plan.program, asked)).lines


def _slots(plan: Plan, steps: Sequence[Launch]) -> list[list[int]]:
    """Groups of temporaries that share memory, since each is dead before the next is first used."""
    first: dict[int, int] = {}
    last: dict[int, int] = {}
    for index, step in enumerate(steps):
        for kind, number in step.operands:
            if kind == "buffer":
                buffer = plan.buffers[number]
                memory = buffer.source if buffer.kind == "view" else number
                if plan.buffers[memory].kind == "temporary":
                    first.setdefault(memory, index)
                    last[memory] = index

    def size(number: int) -> object:
        return plan.buffers[number].dtype.itemsize, Counter(plan.buffers[number].shape)

    slots: list[list[int]] = []
    for number, index in first.items():
        free = [slot for slot in slots if last[slot[-1]] < index]
        fitting = [slot for slot in free if size(slot[0]) == size(number)]
        if free:
            (fitting or free)[0].append(number)
        else:
            slots.append([number])
    return slots


class _Writer:
    def __init__(
        self,
        variant: Variant,
        routines: Sequence[str],
        clean: Callable[[str], str],
        expressions: Expressions,
    ) -> None:
        self._plan, self._clean, self._expressions = variant.plan, clean, expressions
        self._steps = [step for step in variant.plan.steps if isinstance(step, Launch)]
        self._slot_of: dict[int, str] = {}
        self.asked: list[Register] = []
        self.lines: list[str] = []

        if expressions.reads_inputs:
            self._add("const fuser_value *const in = call->inputs;")
        for guard in variant.stretching:
            self._guard(guard, variant.reasons[guard])
        # A wrong size also upsets the strides, and the check has the better message.
        for check in self._plan.checks:
            self._check(check)
        for guard in self._plan.guards:
            if guard not in variant.stretching:
                self._guard(guard, variant.reasons.get(guard, "an axis has size 1"))
        self.lines.append("")
        self._prepare(routines)
        self.lines.append("")
        for index, step in enumerate(self._steps):
            self._launch(index, step)
        self._add("return FUSER_OK;")

    def _add(self, *statements: str) -> None:
        pending = self._expressions.pending
        self.lines += [
            f"    {line}" for text in (*pending, *statements) for line in text.split("\n")
        ]
        pending.clear()

    def _value(self, register: Register) -> Code:
        self.asked.append(register)
        return self._expressions.term(register).code

    def _condition(self, register: Register) -> Code:
        self.asked.append(register)
        return self._expressions.condition(register)

    def _sizes(self, registers: Sequence[Register]) -> str:
        listed = ", ".join(self._value(register).text for register in registers)
        return f"SIZES({listed})" if registers else "NULL"

    def _literals(self, text: str) -> list[str]:
        """A long string is cut into pieces, which C joins again."""
        pieces = textwrap.wrap(
            text,
            _PIECE,
            expand_tabs=False,
            replace_whitespace=False,
            drop_whitespace=False,
        )
        return [
            " PRId64 ".join(map(string_literal, piece.split(_INTEGER))).removesuffix(' ""')
            for piece in pieces
        ]

    def _refuse(self, holds: Register, status: str, message: str, values: Sequence[str]) -> None:
        """`message` is a format for printf, in which `_INTEGER` converts an integer."""
        lines = "".join(f"\n        {piece}" for piece in self._literals(message))
        passed = f",\n        {', '.join(values)}" if values else ""
        test = prefix("!", self._condition(holds))
        self._add(f"if ({test})\n    return fail(call, {status},{lines}{passed});")

    def _guard(self, holds: Register, reason: str) -> None:
        message = (
            f"No exported variant serves this call. The last one assumes: {reason}. "
            "Export the fusion with these inputs as an example."
        )
        self._refuse(holds, "FUSER_UNSUPPORTED", self._format(message), [])

    def _check(self, check: SizeCheck) -> None:
        message, values, following = "", [], iter(check.values)
        for text, field, _, _ in string.Formatter().parse(check.message):
            message += self._format(text)
            if field is not None:
                register = check.values[int(field)] if field else next(following)
                value, kind = self._value(register), self._expressions.term(register).kind
                message += "%g" if kind == "double" else f"%{_INTEGER}"
                values.append(
                    str(value if kind in ("double", "integer") else cast("int64_t", value))
                )
        self._refuse(check.condition, "FUSER_BAD_SIZE", message, values)

    def _format(self, text: str) -> str:
        return self._clean(text).replace("%", "%%").replace(_INTEGER, "")

    def _table(self, kind: str, name: str, rows: Sequence[str]) -> str:
        if rows:
            self._add(f"const {kind} {name}[] = {{", *(f"    {{{row}}}," for row in rows), "};")
        return name if rows else "NULL"

    def _prepare(self, routines: Sequence[str]) -> None:
        buffers = self._plan.buffers
        rows = [
            f"{enumerator(b.dtype)}, {len(b.shape)}, "
            f"{self._sizes(b.shape)}, {self._sizes(b.strides)}"
            for b in (buffers[number] for number in self._plan.results)
        ]
        outputs = self._table("layout", "outputs", rows)
        rows = [
            f"{routine}, {self._tasks(step)}, {self._value(step.work)}, {self._value(step.scratch)}"
            for routine, step in zip(routines, self._steps, strict=True)
        ]
        steps = self._table("launch", "steps", rows)
        self._add("workspace space = {0, NULL, NULL};")
        for index, slot in enumerate(_slots(self._plan, self._steps)):
            shapes = dict.fromkeys((buffers[n].dtype.itemsize, buffers[n].shape) for n in slot)
            sizes = [f"bytes_of({size}, {len(s)}, {self._sizes(s)})" for size, s in shapes]
            name, size = f"slot{index}", sizes[0]
            if len(sizes) > 1:
                size = f"{name}_bytes"
                grown = (f"{size} = larger({size}, {other});" for other in sizes[1:])
                self._add(f"int64_t {size} = {sizes[0]};", *grown)
            self._add(f"const int64_t {name} = reserve(&space, {size});")
            self._slot_of |= dict.fromkeys(slot, name)
        self._add(
            f"TRY(prepare(call, mode, {outputs}, {steps}, {len(rows)}, &space));",
            "if (mode != FUSER_RUN) return FUSER_OK;",
        )

    def _tasks(self, step: Launch) -> str:
        when, tasks = self._condition(step.when), self._value(step.tasks)
        return (
            str(tasks) if when.text == "true" else f"{when.above('?:')} ? {tasks.above('?:')} : 0"
        )

    def _launch(self, index: int, step: Launch) -> None:
        failures = "NULL"
        if step.failures:
            failures = f"failures{index}"
            rows = (
                "\n    ".join(self._literals(self._clean(failure))) for failure in step.failures
            )
            self._add(f"static const char *const {failures}[] = {{", *(f"    {r}," for r in rows))
            self._add("};")
        operands = wrapped([self._operand(operand) for operand in step.operands], 0)
        arguments = f"(fuser_argument[]){{{operands}}}" if step.operands else "NULL"
        self._add(f"TRY(start(call, &space, &steps[{index}], {failures}, {arguments}));")

    def _operand(self, operand: Operand) -> str:
        kind, number = operand
        if kind == "buffer":
            return f"{{.pointer = {self._address(number)}}}"
        value = self._value(number)
        is_real = self._expressions.term(number).kind == "double"
        return f"{{.{'real' if is_real else 'integer'} = {value}}}"

    def _address(self, number: int) -> str:
        buffer = self._plan.buffers[number]
        if buffer.kind == "view":
            offset = self._value(buffer.offset)
            return f"shifted({self._address(buffer.source)}, {offset}, {buffer.dtype.itemsize})"
        if buffer.kind == "argument":
            return f"data_of(&call->inputs[{buffer.source}])"
        if buffer.kind == "result":
            return f"data_of(&call->outputs[{self._plan.results.index(number)}])"
        return f"space.temporaries + {self._slot_of[number]}"
