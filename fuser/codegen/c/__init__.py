"""Print a kernel as one C translation unit."""

from __future__ import annotations

from fuser.codegen.c.dialect import C
from fuser.codegen.c.types import storage
from fuser.codegen.definitions import fill
from fuser.codegen.placement import place
from fuser.codegen.printer import Line, Printer, Rendered
from fuser.codegen.syntax import COLUMNS, comment, wrapped
from fuser.dtypes import DataType
from fuser.kernel.expressions import Memory, Space, Symbol
from fuser.kernel.statements import Kernel, Routine
from fuser.targets import Cpu

__all__ = ["Rendered", "render_with_map"]


def render_with_map(kernel: Kernel, cpu: Cpu) -> Rendered:
    dialect = C(cpu)
    routines = [
        _routine(place(routine, dialect.types.has_pair), dialect) for routine in kernel.routines
    ]
    definitions = dialect.definitions
    parts = (*definitions.helpers, *(source for source, _ in routines))
    text = fill(
        "c/unit.j2",
        comments=[comment(line) for line in kernel.description],
        declarations=sorted(definitions.declarations, key=lambda line: not line.startswith("#")),
        helpers=definitions.helpers,
        shuffles=any("__builtin_shufflevector" in part for part in parts),
    )
    rendered = Rendered(text, {}, {})
    for routine, (source, lines) in zip(kernel.routines, routines, strict=True):
        rendered = rendered.with_routine(routine.name, source, lines)
    return rendered


def _routine(routine: Routine, dialect: C) -> tuple[str, list[Line]]:
    """The text of a routine and its entry point, and the lines of its body."""
    dialect.checked = dialect.polled = dialect.accesses.streamed = False
    bounds = (routine.begin, routine.end)
    printer = Printer(dialect, (*routine.parameters, *bounds), routine.origins)
    printer.block(routine.body, routine.scratch)

    # Each parameter that the body uses, and what the entry point passes for it.
    passed = {
        _declaration(parameter, printer.names[parameter], dialect): _argument(parameter, position)
        for position, parameter in enumerate(routine.parameters)
        if parameter in printer.used
    }
    if routine.is_watched:
        passed["fuser_watch *watch"] = f"arguments[{len(routine.parameters)}].pointer"
    unused = [] if passed else ["arguments"]
    for symbol, name in zip(bounds, ("begin", "end"), strict=True):
        if symbol in printer.used:
            passed[f"int64_t {printer.names[symbol]}"] = name
        else:
            unused.append(name)
    if any(m in printer.names and m.space is Space.SCRATCH for m, _ in routine.scratch):
        passed["char *restrict scratch"] = "scratch"
    else:
        unused.append("scratch")
    source = fill(
        "c/routine.j2",
        comments=[comment(routine.comment)] if routine.comment else [],
        name=routine.name,
        parameters=wrapped(list(passed), COLUMNS - 25 - len(routine.name)) or "void",
        arguments=wrapped(list(passed.values()), COLUMNS - 20 - len(routine.name), indent=8),
        unused=unused,
        body="\n".join(line.text for line in printer.lines),
        checked=dialect.checked,
        polled=dialect.polled,
        streamed=dialect.accesses.streamed,
    )
    return source, printer.lines


def _declaration(parameter: Memory | Symbol, name: str, dialect: C) -> str:
    if isinstance(parameter, Symbol):
        return f"{dialect.types.of(parameter)} {name}"
    element = dialect.types.name(storage(parameter.dtype))
    return f"{'' if parameter.written else 'const '}{element} *restrict {name}"


def _argument(parameter: Memory | Symbol, position: int) -> str:
    argument = f"arguments[{position}]"
    if isinstance(parameter, Memory):
        return f"{argument}.pointer"
    if parameter.dtype.is_float:
        return f"{'(float)' if parameter.dtype is DataType.Float else ''}{argument}.real"
    return f"{argument}.integer"
