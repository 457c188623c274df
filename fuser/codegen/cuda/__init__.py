"""Print a kernel as one CUDA translation unit, which includes no header."""

from __future__ import annotations

from fuser.codegen.cuda.dialect import Cuda
from fuser.codegen.definitions import fill
from fuser.codegen.placement import place
from fuser.codegen.printer import Line, Printer, Rendered
from fuser.codegen.syntax import COLUMNS, comment, wrapped
from fuser.dtypes import DataType
from fuser.kernel.expressions import Join, Memory, Prim
from fuser.kernel.statements import Kernel, Routine
from fuser.kernel.uses import used_by

__all__ = ["Rendered", "render", "render_with_map"]


def render(kernel: Kernel) -> str:
    return render_with_map(kernel).text


def render_with_map(kernel: Kernel) -> Rendered:
    dialect = Cuda(kernel.index_bits)
    routines = [_routine(place(routine), dialect) for routine in kernel.routines]
    definitions = dialect.unit.definitions
    text = fill(
        "cuda/unit.j2",
        comments=[comment(line) for line in kernel.description],
        declarations=definitions.declarations,
        helpers=definitions.helpers,
    )
    rendered = Rendered(text, {}, {})
    for routine, (source, lines) in zip(kernel.routines, routines, strict=True):
        rendered = rendered.with_routine(routine.name, source, lines)
    return rendered


def _routine(routine: Routine, dialect: Cuda) -> tuple[str, list[Line]]:
    """Every argument arrives in 8 bytes, of which a narrower integer is the low ones."""
    dialect.enter(routine)
    printer = Printer(dialect, routine.parameters, routine.origins)
    printer.block(routine.body, routine.scratch)
    parameters, singles = [], []
    for parameter in routine.parameters:
        name = printer.names[parameter]
        if isinstance(parameter, Memory):
            element = ("" if parameter.written else "const ") + dialect.unit.stored(parameter.dtype)
            parameters.append(f"{element} *__restrict__ {name}")
        elif parameter.dtype is DataType.Float:
            parameters.append(f"double {name}_f64")
            singles.append(name)
        else:
            parameters.append(f"{dialect.unit.of(parameter)} {name}")
    parameters += ["const volatile int *stop"] * routine.is_watched
    source = fill(
        "cuda/kernel.j2",
        polled=routine.is_watched,
        comments=[comment(routine.comment)] if routine.comment else [],
        name=routine.name,
        bounds=_bounds(routine),
        parameters=wrapped(parameters, COLUMNS - 54 - len(routine.name)),
        singles=singles,
        body="\n".join(line.text for line in printer.lines),
    )
    return source, printer.lines


def _bounds(routine: Routine) -> str:
    """Unless one block is said to be enough, ptxas spills a little to fit another. A reduction
    keeps enough loads in flight without that."""
    used = used_by(routine.body)
    joins = any(isinstance(each, Prim) and isinstance(each.detail, Join) for each in used)
    return f"{routine.max_threads}, 1" if joins else str(routine.max_threads)
