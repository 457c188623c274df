"""A report in a terminal. Users' text goes in as `Text`, which is never read as markup."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

from fuser.tools.common import words
from fuser.tools.inspection.contents import Contents, Graph, Kernel
from fuser.tools.inspection.facts import kernel_facts, loop_facts, stretch_facts
from fuser.tools.inspection.graphs import graph_facts, rows_of

_BAR_WIDTH = 10
_CHANGE_STYLES = {"-": "red", "+": "green"}


def render_graph(graph: Graph, brief: bool = False) -> RenderableType:
    rows = (
        (
            f"{row.share:4.0%} {'█' * round(row.share * _BAR_WIDTH)}" if graph.seconds else "",
            words.duration(row.seconds) if graph.seconds else "",
            f"{row.count} × {row.first.name}",
            words.some(row.first.results),
            row.runner,
            row.place,
        )
        for row in rows_of(graph)
    )
    table = _table(["Share", "Time", "Steps", "Results", "Run by", "Line"], rows)
    body: list[RenderableType] = [] if brief else [Text(), table]
    return Group(_heading(graph.name), *map(Text, graph_facts(graph)), *body, Text())


def _heading(name: str) -> RenderableType:
    return Text(f"━━━ {name} ━━━", "bold")


def render(
    report: Contents, whole_ir: bool = False, whole_source: bool = False, brief: bool = False
) -> RenderableType:
    calls = len(report.segments) - len(report.kernels)
    totals = words.count(len(report.kernels), "kernel")
    totals += f" and {words.count(calls, 'library call')}" * bool(calls)
    parts: list[RenderableType] = [
        _heading(report.name),
        Text(f"{totals} for {report.target} ({report.machine})"),
        Text(f"Arguments: {', '.join(report.arguments) or 'none'}"),
    ]
    if report.stretches:
        lines = (Text(stretch_facts(stretch)) for stretch in report.stretches)
        parts = [*_section("The whole function", lines), Text(), *parts]
    if not brief and report.ops:
        parts += _section("Passes", _passes(report, whole_ir))
        parts += _section("Exact map", [_exact_map(report)])
        if report.loops:
            parts += _section("Loops", (Text(loop_facts(loop)) for loop in report.loops))
        parts += _section("Segments", _segments(report))
        for number, kernel in enumerate(report.kernels):
            body = _kernel(kernel, report.target, whole_source)
            parts += _section(f"Kernel {number}: {kernel.kind}", body)
        parts += _section("Variants", [_variants(report)])
    later = (render(piece, whole_ir, whole_source, brief) for piece in report.pieces)
    return Group(*parts, Text(), *later)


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


def _passes(report: Contents, whole_ir: bool) -> Iterator[RenderableType]:
    for number, stage in enumerate(report.stages):
        yield Text.assemble((stage.name, "bold"), f": {stage.summary}")
        if whole_ir or number == 0:
            yield _indented(stage.ir)
        else:
            yield from (_indented(line, _CHANGE_STYLES[line[0]]) for line in stage.changes)


def _exact_map(report: Contents) -> Table:
    rows = (
        (
            words.some([f"{member.tensor}.{member.axis}" for member in group.members]),
            "\n".join(group.extents),
            f"{group.representative.extent}, of {group.representative.tensor}",
            group.reason,
        )
        for group in report.exact_map.groups
    )
    return _table(["Axes", "Extents", "Representative", "Because"], rows)


def _segments(report: Contents) -> Iterator[RenderableType]:
    rows = (
        (
            "library" if segment.kernel is None else f"kernel {segment.kernel}",
            segment.kind,
            *map(words.some, (segment.inputs, segment.tensors, segment.outputs)),
            *([words.duration(segment.seconds)] if segment.seconds else []),
        )
        for segment in report.segments
    )
    is_timed = any(segment.seconds for segment in report.segments)
    yield _table(["Step", "Kind", "Reads", "Computes", "Writes", *["Time"] * is_timed], rows)
    for cut in report.cuts:
        yield Text.assemble(
            (f"Cut from {cut.producer} to {cut.consumer}", "yellow"), ": ", cut.reason
        )


def _kernel(kernel: Kernel, target: str, whole_source: bool) -> Iterator[RenderableType]:
    yield from map(Text, kernel_facts(kernel))
    yield Text("Schedule", "bold")
    yield _indented(kernel.schedule)
    if kernel.code:
        yield Text("Schedule as code", "bold")
        yield _code(kernel.code, "python")
    yield Text("Source", "bold")
    yield _code(kernel.source if whole_source else kernel.excerpt, target)
    if kernel.assembly:
        yield Text("Assembly" if target == "c" else "PTX", "bold")
        yield _code(kernel.assembly, "objdump" if target == "c" else "ptx")


def _code(source: str, language: str) -> RenderableType:
    # A `Syntax` would fill each line to the console's width.
    text = Syntax("", language, theme="ansi_dark").highlight(source)
    text.rstrip()
    text.justify, text.no_wrap = "default", False
    return Padding(text, (0, 0, 0, 2), expand=False)


def _variants(report: Contents) -> RenderableType:
    if not report.variants:
        return Text("None has been compiled yet.")
    rows = (
        (f"{number}{' (this one)' * variant.serves}", "\n".join(variant.arguments), variant.cause)
        for number, variant in enumerate(report.variants)
    )
    return _table(["Variant", "First needed for", "Cause"], rows)
