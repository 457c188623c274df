"""A report in a terminal. Users' text goes in as `Text`, which is never read as markup."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.rule import Rule
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from fuser.tools.common import words
from fuser.tools.inspection.facts import kernel_facts, loop_facts
from fuser.tools.inspection.report import Kernel, Report

_PLAIN_WIDTH = 120
_MOST_LISTED = 8
_CHANGE_STYLES = {"-": "red", "+": "green"}


def plain_text(report: Report) -> str:
    output = io.StringIO()
    Console(file=output, width=_PLAIN_WIDTH, color_system=None, force_jupyter=False).print(
        render(report)
    )
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def render(report: Report, whole_ir: bool = False, brief: bool = False) -> RenderableType:
    calls = len(report.segments) - len(report.kernels)
    totals = words.count(len(report.kernels), "kernel")
    totals += f" and {words.count(calls, 'library call')}" * bool(calls)
    parts: list[RenderableType] = [
        Rule(Text(report.name, "bold"), align="left"),
        Text(f"{totals} for {report.target} ({report.machine})"),
        Text(f"Arguments: {', '.join(report.arguments) or 'none'}"),
    ]
    if not brief:
        parts += _section("Passes", _passes(report, whole_ir))
        parts += _section("Exact map", [_exact_map(report)])
        if report.loops:
            parts += _section("Loops", (Text(loop_facts(loop)) for loop in report.loops))
        parts += _section("Segments", _segments(report))
        for number, kernel in enumerate(report.kernels):
            parts += _section(f"Kernel {number}: {kernel.kind}", _kernel(kernel, report.target))
        parts += _section("Variants", [_variants(report)])
    return Group(*parts, Text())


def _section(title: str, body: Iterable[RenderableType]) -> list[RenderableType]:
    return [Text(), Text(title, "bold cyan"), *body]


def _indented(text: str, style: str = "") -> RenderableType:
    return Padding(Text(text, style), (0, 0, 0, 2), expand=False)


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    return table


def _some(items: Sequence[str]) -> str:
    more = len(items) - _MOST_LISTED
    return ", ".join(items[:_MOST_LISTED]) + f" and {more} more" * (more > 0)


def _passes(report: Report, whole_ir: bool) -> Iterator[RenderableType]:
    for number, stage in enumerate(report.stages):
        yield Text.assemble((stage.name, "bold"), f": {stage.summary}")
        if whole_ir or number == 0:
            yield _indented(stage.ir)
        else:
            yield from (_indented(line, _CHANGE_STYLES[line[0]]) for line in stage.changes)


def _exact_map(report: Report) -> Table:
    rows = (
        (
            _some([f"{member.tensor}.{member.axis}" for member in group.members]),
            "\n".join(group.extents),
            f"{group.representative.extent}, of {group.representative.tensor}",
            group.reason,
        )
        for group in report.exact_map.groups
    )
    return _table(["Axes", "Extents", "Representative", "Because"], rows)


def _segments(report: Report) -> Iterator[RenderableType]:
    rows = (
        (
            "library" if segment.kernel is None else f"kernel {segment.kernel}",
            segment.kind,
            *map(_some, (segment.inputs, segment.tensors, segment.outputs)),
        )
        for segment in report.segments
    )
    yield _table(["Step", "Kind", "Reads", "Computes", "Writes"], rows)
    for cut in report.cuts:
        yield Text.assemble(
            (f"Cut from {cut.producer} to {cut.consumer}", "yellow"), ": ", cut.reason
        )


def _kernel(kernel: Kernel, target: str) -> Iterator[RenderableType]:
    yield from map(Text, kernel_facts(kernel))
    yield Text("Schedule", "bold")
    yield _indented(kernel.schedule)
    yield Text("Source", "bold")
    yield _code(kernel.source, target)
    if kernel.assembly:
        yield Text("Assembly" if target == "c" else "PTX", "bold")
        yield _code(kernel.assembly, "objdump" if target == "c" else "ptx")


def _code(source: str, language: str) -> Syntax:
    return Syntax(
        source.rstrip(), language, theme="ansi_dark", word_wrap=True, padding=(0, 0, 0, 2)
    )


def _variants(report: Report) -> RenderableType:
    if not report.variants:
        return Text("None has been compiled yet.")
    rows = (
        (f"{number}{' (this one)' * variant.serves}", "\n".join(variant.arguments), variant.cause)
        for number, variant in enumerate(report.variants)
    )
    return _table(["Variant", "First needed for", "Cause"], rows)
