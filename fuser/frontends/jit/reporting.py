"""A report on all of a jitted function: each piece that compiled, and what ran in Python."""

from __future__ import annotations

import copy
import dataclasses
from typing import TYPE_CHECKING, Any

from fuser.executable import Executable
from fuser.frontends import inspecting
from fuser.frontends.jit.notes import Note, Notes
from fuser.frontends.jit.running import FunctionState
from fuser.frontends.jit.tracing import Piece, trace_piece
from fuser.ir.fingerprint import fingerprint
from fuser.ir.nodes import Fusion
from fuser.runtime.process import locks

if TYPE_CHECKING:
    from fuser.frontends.jit.function import Jitted


def _events(
    function: Jitted, args: tuple[Any, ...], keywords: dict[str, Any]
) -> list[Piece | Note]:
    plain, history = function.plain, function.tracer.program.history
    with locks.no_fork:
        piece = trace_piece(plain, None, (*args, *keywords.values()), tuple(keywords), history)
    if isinstance(piece, Piece) and not piece.ways:
        return [piece]
    # What follows the first piece depends on what Python gives, so the function has to run.
    events: list[Piece | Note] = []
    program = FunctionState(Notes(False, events.append), history)
    args, keywords = copy.deepcopy((args, keywords))
    program.point(plain.__code__, None)(plain, *args, **keywords)
    return events


def report(
    function: Jitted, args: tuple[Any, ...], keywords: dict[str, Any], target: str, **options: Any
) -> inspecting.Report:
    name = getattr(function, "__name__", None) or "function"
    known = {fingerprint(each.fusion): each for each in function.tracer.program.executables}
    reports: list[inspecting.Report] = []
    parts: list[tuple[str, int, int | None, str | None, bool]] = []
    events = _events(function, args, keywords)
    traces = [*function.tracer.program.executables] if len(events) == 1 else []
    for event in events:
        if isinstance(event, Note):
            parts.append((*event.where, None, event.cause, event.is_loop))
        elif event.executable:
            executable = known.get(fingerprint(event.executable.fusion), event.executable)
            title = f"{name}, piece {len(reports)}" if reports else name
            parts.append((*event.where, len(reports), None, False))
            reports.append(
                inspecting.inspect(
                    executable, event.inputs, target, name=title, traces=traces, **options
                )
            )
    first, *others = reports or [
        inspecting.inspect(Executable(Fusion((), ())), [], target, name=name)
    ]
    listed = (
        inspecting.describe_stretches(dict.fromkeys(parts))
        if len(events) > 1 or not reports
        else ()
    )
    return dataclasses.replace(first, stretches=listed, pieces=tuple(others))
