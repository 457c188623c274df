"""The table of outcomes, as cells that the terminal, Markdown and HTML all lay out."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from fuser.tools.common import words
from fuser.tools.diffbench import code_diff, intervals, results
from fuser.tools.diffbench.comparison import BASE_ONLY, FAILED, HEAD_ONLY, Comparison, Outcome
from fuser.tools.diffbench.records import FunctionEstimate, Record
from fuser.tools.diffbench.timing import INSTRUCTIONS, TimeChange
from fuser.tools.workloads import SWEEP

_TONES = {
    **dict.fromkeys([FAILED, results.DIFFERENT, intervals.SLOWER], "bad"),
    **dict.fromkeys([code_diff.CHANGED, BASE_ONLY, HEAD_ONLY, results.CLOSE], "warn"),
    intervals.FASTER: "good",
}


class TableCell(NamedTuple):
    text: str = ""
    # good, bad, warn or nothing.
    tone: str = ""
    # A second, fainter line.
    detail: str = ""


def _verdict(verdict: str, detail: str = "") -> TableCell:
    return TableCell(verdict, _TONES.get(verdict, ""), detail)


def figures(record: Record) -> dict[str, int | None]:
    def over(combine: Callable[[list[int]], int], name: str) -> int | None:
        values = [getattr(kernel, name) for kernel in record.kernels]
        return None if None in values or not values else combine(values)

    return {
        "kernels": len(record.kernels),
        "lines": sum(len(kernel.source.splitlines()) for kernel in record.kernels),
        "instructions": over(sum, "instructions"),
        **{name: over(max, name) for name in ("registers", "shared_bytes", "spill_bytes")},
    }


def _figure(outcome: Outcome, name: str) -> str:
    values = [figures(r)[name] for r in (outcome.base, outcome.head) if r and not r.error]
    return " → ".join(dict.fromkeys(str(value) for value in values if value is not None))


def estimates(record: Record) -> list[FunctionEstimate]:
    return [estimate for kernel in record.kernels for estimate in kernel.estimates]


def _estimates(outcome: Outcome) -> TableCell:
    def text(record: Record) -> str:
        return "; ".join(
            f"{e.function}: {e.instructions_per_byte:.1f} instructions a byte, "
            f"{e.resident_threads} threads, {words.size(e.bytes_in_flight)} in flight, "
            f"limited by {e.limiter}"
            for e in estimates(record)
        )

    sides = (text(record) for record in (outcome.base, outcome.head) if record)
    return TableCell(" → ".join(dict.fromkeys(filter(None, sides))))


def _results(outcome: Outcome) -> TableCell:
    if not (change := outcome.results):
        return TableCell()
    return _verdict(change.verdict, words.count(change.calls, "call") * bool(change.calls))


def _time(change: TimeChange | None) -> TableCell:
    if change is None:
        return TableCell()
    if change.measure == INSTRUCTIONS:
        counts = f"{change.base_instructions:,} → {change.head_instructions:,}"
        return _verdict(change.verdict, f"{change.ratio:.3f}× in instructions\n{counts}")
    times = " → ".join(map(words.duration, (change.base_seconds, change.head_seconds)))
    ratio = f"{change.ratio:.2f}× [{change.low:.2f}, {change.high:.2f}]"
    return _verdict(change.verdict, f"{ratio}\n{times}")


_COLUMNS: dict[str, Callable[[Outcome], TableCell]] = {
    "Fusion": lambda outcome: TableCell(outcome.name),
    "Code": lambda outcome: _verdict(outcome.code),
    "Kernels": lambda outcome: TableCell(_figure(outcome, "kernels")),
    "Lines": lambda outcome: TableCell(_figure(outcome, "lines")),
    "Instructions": lambda outcome: TableCell(_figure(outcome, "instructions")),
    "Registers": lambda outcome: TableCell(_figure(outcome, "registers")),
    "Shared bytes": lambda outcome: TableCell(_figure(outcome, "shared_bytes")),
    "Spilled bytes": lambda outcome: TableCell(_figure(outcome, "spill_bytes")),
    "Estimated for an H100": _estimates,
    "Results": _results,
    "Kernel time": lambda outcome: _time(outcome.call),
    "Compile time": lambda outcome: _time(outcome.compile),
}


def rows(comparison: Comparison) -> list[Outcome]:
    """The sweep has a row only where there is something to see."""

    def is_unchanged(outcome: Outcome) -> bool:
        verdict = outcome.results.verdict if outcome.results else results.IDENTICAL
        is_same = outcome.code == code_diff.SAME or (
            outcome.code == HEAD_ONLY and not comparison.base
        )
        return is_same and verdict in (results.IDENTICAL, results.NOT_COMPARED)

    return [o for o in comparison.outcomes if not (o.name in SWEEP and is_unchanged(o))]


def columns(comparison: Comparison) -> dict[str, list[TableCell]]:
    """Those that have anything in them."""
    filled = {title: list(map(cell, rows(comparison))) for title, cell in _COLUMNS.items()}
    return {title: cells for title, cells in filled.items() if any(cell.text for cell in cells)}


def conditions(comparison: Comparison) -> str:
    if not any(outcome.call or outcome.compile for outcome in comparison.outcomes):
        return f"Target {comparison.target}. No times are compared."
    isas = {o.call.isa for o in comparison.outcomes if o.call and o.call.isa}
    counted = "".join(f" Instructions are valgrind's count, of a build for {isa}." for isa in isas)
    return (
        f"Target {comparison.target}, {words.count(comparison.threads, 'thread')}. "
        f"A ratio is head over base. One of times has its 95% interval.{counted}"
    )


def conclusion(comparison: Comparison) -> str:
    if regressions := comparison.regressions:
        return f"{words.count(len(regressions), 'regression')}: {'; '.join(regressions)}."
    fusions = words.count(len(comparison.outcomes), "fusion")
    return f"No regression in {fusions}." if comparison.base else f"Measured {fusions}."


def remarks(comparison: Comparison) -> list[str]:
    details = [(o.name, o.results.detail) for o in comparison.outcomes if o.results]
    found = [f"{name}: {detail}" for name, detail in details if detail]
    unreached: dict[tuple[str, ...], list[str]] = {}
    for outcome in comparison.outcomes:
        if outcome.results and outcome.results.unreached:
            unreached.setdefault(outcome.results.unreached, []).append(outcome.name)
    found += [
        f"{words.some(names)}: No call ran these routines: {words.some(routines)}."
        for routines, names in unreached.items()
    ]
    if (hidden := len(comparison.outcomes) - len(rows(comparison))) and comparison.base:
        found.append(f"Not listed: {words.count(hidden, 'unchanged fusion')} of the sweep.")
    return [*found, *comparison.notes]
