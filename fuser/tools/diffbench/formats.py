"""A comparison for a terminal, as Markdown and as JSON."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Iterator

from rich import box
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from fuser.tools.common import words
from fuser.tools.common.consoles import plain_text
from fuser.tools.diffbench import tables
from fuser.tools.diffbench.code_diff import Diff
from fuser.tools.diffbench.comparison import Comparison, Outcome, Trouble
from fuser.tools.diffbench.records import Record
from fuser.tools.diffbench.values import argument_of

JSON_FORMAT = 1
# The page and the JSON have whole diffs.
_MOST_DIFF_LINES = 60
_STYLES = {"good": "green", "bad": "bold red", "warn": "yellow", "": ""}
_DIFF_STYLES = {"-": "red", "+": "green", "@": "cyan"}
_COUNTS = ("Kernels", "Lines", "Instructions")
_WIDE_CONSOLE = 130


def _excerpt(diff: Diff) -> list[str]:
    lines = diff.unified()
    more = len(lines) - _MOST_DIFF_LINES
    return lines[:_MOST_DIFF_LINES] + [f"… and {more} more lines: see --html"] * (more > 0)


def _source_diffs(comparison: Comparison) -> Iterator[tuple[str, Diff]]:
    for outcome in comparison.outcomes:
        yield from ((f"{outcome.name}, {d.title}", d) for d in outcome.diffs if d.language != "ptx")


def problem_title(problem: Trouble) -> str:
    return (
        f"{problem.subject}, on {problem.side}" if problem.subject else f"The {problem.side} side"
    )


def print_terminal(comparison: Comparison, console: Console) -> None:
    if not console.is_terminal:
        print(plain_text(Group(*_terminal_parts(comparison, _WIDE_CONSOLE))), file=console.file)
        return
    for part in _terminal_parts(comparison, console.width):
        console.print(part, soft_wrap=isinstance(part, Text))


def _terminal_parts(comparison: Comparison, width: int) -> Iterator[RenderableType]:
    for title, diff in _source_diffs(comparison):
        yield Text(title, "bold")
        yield from (Text(line, _DIFF_STYLES.get(line[0], "")) for line in _excerpt(diff))
        yield Text()
    for problem in comparison.problems:
        yield Text(f"{problem_title(problem)}:", "bold red")
        yield Text(problem.message + "\n")
    if comparison.base:
        yield Text.assemble(("base  ", "dim"), comparison.base)
    yield Text.assemble(("head  ", "dim"), comparison.head)
    yield Text(tables.conditions(comparison) + "\n", "dim")
    if tables.rows(comparison):
        yield _table(comparison, width)
        yield Text()
    yield from map(Text, tables.remarks(comparison))
    yield Text(
        tables.conclusion(comparison), "bold red" if comparison.regressions else "bold green"
    )


def _table(comparison: Comparison, width: int) -> Table:
    columns = tables.columns(comparison)
    if width < _WIDE_CONSOLE and columns.keys() & {"Kernel time", "Compile time", "Registers"}:
        # Too narrow for a column each, so the counts go under the verdict on the code.
        counts = {title: columns.pop(title) for title in _COUNTS if title in columns}
        for row, cell in enumerate(columns["Code"]):
            parts = [f"{c[row].text} {title.lower()}" for title, c in counts.items() if c[row].text]
            detail = "\n".join(parts).replace("instructions", "instr.")
            columns["Code"][row] = cell._replace(detail=re.sub(r"^1 kernels", "1 kernel", detail))
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for title in columns:
        table.add_column(title, overflow="fold", no_wrap=title.endswith("time"))
    for cells in zip(*columns.values(), strict=True):
        table.add_row(
            *(
                Text.assemble((text, _STYLES[tone]), (f"\n{detail}" * bool(detail), "dim"))
                for text, tone, detail in cells
            )
        )
    return table


def to_markdown(comparison: Comparison) -> str:
    def cell(of: tables.TableCell) -> str:
        text = f"**{_escaped(of.text)}**" if of.tone else _escaped(of.text)
        return "<br>".join([text, *of.detail.splitlines()])

    def folded(title: str, language: str, text: str) -> str:
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
        block = f"{fence}{language}\n{text}\n{fence}"
        return f"#### {_escaped(title)}\n\n<details>\n\n{block}\n\n</details>"

    columns = tables.columns(comparison)
    rows = [list(columns), ["---"] * len(columns)]
    rows += [list(map(cell, cells)) for cells in zip(*columns.values(), strict=True)]
    parts = [
        f"### diff-bench: {_escaped(comparison.base)} → {_escaped(comparison.head)}",
        f"**{_escaped(tables.conclusion(comparison))}**",
        "\n".join(f"| {' | '.join(row)} |" for row in rows) * bool(columns),
        tables.conditions(comparison),
        "\n".join(f"- {_escaped(remark)}" for remark in tables.remarks(comparison)),
        *(folded(problem_title(problem), "", problem.message) for problem in comparison.problems),
        *(folded(title, "diff", "\n".join(_excerpt(d))) for title, d in _source_diffs(comparison)),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~#$!]", r"\\\g<0>", " ".join(text.split()))


def to_json(comparison: Comparison) -> str:
    data = {
        "format": JSON_FORMAT,
        **{key: getattr(comparison, key) for key in ("base", "head", "target", "size", "threads")},
        "regressions": comparison.regressions,
        "fusions": list(map(_outcome_json, comparison.outcomes)),
        "problems": [problem._asdict() for problem in comparison.problems],
        "notes": comparison.notes,
    }
    return json.dumps(data, indent=1) + "\n"


def _outcome_json(outcome: Outcome) -> dict[str, object]:
    def side(record: Record) -> dict[str, object]:
        arguments = [words.argument(argument_of(value)) for value in record.inputs]
        estimates = list(map(dataclasses.asdict, tables.estimates(record)))
        figures = {**tables.figures(record), "estimates": estimates}
        return {"arguments": arguments, "error": record.error, **figures}

    changes = {
        "results": outcome.results,
        "kernel_time": outcome.call,
        "compile_time": outcome.compile,
    }
    return {
        "name": outcome.name,
        "code": outcome.code,
        "diffs": {diff.title: diff.unified() for diff in outcome.diffs},
        **{key: change and dataclasses.asdict(change) for key, change in changes.items()},
        "base": outcome.base and side(outcome.base),
        "head": outcome.head and side(outcome.head),
    }
