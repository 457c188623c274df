"""Results as Markdown, one block for each pair of markers in the pages of figures."""

import re
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

from benchmarks.cases import Case
from benchmarks.models import PROMPT
from benchmarks.results import Ratio, Results, against_best, ratio, typical
from benchmarks.sections import LENGTHS, SECTIONS

DOCS = Path(__file__).parents[1] / "docs"
PAGES = (DOCS / "performance.md", DOCS / "benchmarks.md")
_AGAINST_PEERS = {
    "medium": "Core set at M",
    "large": "Core set at L, peers as installed",
    "tuned": "Core set at L, peers with tuned allocators",
    "wide": "Wide set",
    "awkward": "Awkward shapes",
    "numpy": "NumPy set",
    "tiny": "NumPy set on 16 elements (NumPy alone)",
}
_MISSING = "-"
_NOT_MEASURED = "Not measured."


def fill(page: str, blocks: Mapping[str, str]) -> str:
    """Put each block between its `<!-- begin NAME -->` and `<!-- end NAME -->`."""

    def block(match: re.Match) -> str:
        name = match[1]
        if name not in blocks:
            return match[0]
        return f"<!-- begin {name} -->\n{blocks[name]}\n\n<!-- end {name} -->"

    return re.sub(r"<!-- begin (\w+) -->.*?<!-- end \1 -->", block, page, flags=re.DOTALL)


def rewrite_pages(blocks: Mapping[str, str]) -> None:
    for page in PAGES:
        page.write_text(fill(page.read_text(), blocks))


def origin(runs: Iterable[Mapping[str, str]]) -> str:
    return "; ".join(dict.fromkeys(f"{run['commit']} on {run['CPU']}" for run in runs))


def with_origin(text: str, runs: Sequence[Mapping[str, str]]) -> str:
    return f"{text}\n\nMeasured at {origin(runs)}." if runs else text


def table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    body = [f"| {' | '.join(line)} |" for line in lines]
    if not body:
        return _NOT_MEASURED
    return "\n".join([f"| {' | '.join(header)} |", "|---|" + "--:|" * (len(header) - 1), *body])


def duration(seconds: float | None) -> str:
    if seconds is None:
        return _MISSING
    rounded = float(f"{seconds:.3g}")
    unit, scale = ("s", 1) if rounded >= 1 else ("ms", 1e3) if rounded >= 1e-3 else ("µs", 1e6)
    return f"{rounded * scale:.3g} {unit}"


def _times(r: Ratio | None) -> str:
    if r is None:
        return _MISSING
    return f"{r.median:.2f} ({r.least:.2f} to {r.greatest:.2f}){'' if r.same_run else ' †'}"


def _share(r: Ratio | None) -> str:
    return _MISSING if r is None else f"{r.median:.0%}"


def _label(case: Case) -> str:
    return f"{case.problem.title} {list(case.shape)}"


def _peer(row: dict, r: Ratio | None) -> str:
    return _MISSING if r is None else f"{duration(typical(row, r.other))}, {r.other}"


def _ours(row: dict) -> str:
    return "failed" if "error" in row.get("fuser", {}) else duration(typical(row, "fuser"))


def _software(results: Results) -> str:
    commits: dict[str, list[str]] = {}
    for run in results.runs(*SECTIONS):
        versions = (f"{name}: {run[name]}" for name in run if name not in ("commit", "CPU"))
        commits.setdefault("; ".join(versions), []).append(run["commit"])
    lines = (f"- At {', '.join(dict.fromkeys(at))}: {text}" for text, at in commits.items())
    return "\n".join(lines) or _NOT_MEASURED


def _summary(results: Results) -> str:
    def line(title, section, compare, style):
        rows = results.rows(section)
        ratios = [r.median for r in map(compare, rows.values()) if r]
        if ratios:
            figures = statistics.geometric_mean(ratios), min(ratios), max(ratios)
            count = f"{len(ratios)} of {len(SECTIONS[section].cases)}"
            yield [title, *(format(figure, style) for figure in figures), count]

    lines = [
        entry
        for section, title in _AGAINST_PEERS.items()
        for entry in line(title, section, against_best, ".2f")
    ]
    lines += line("NumPy set, against NumPy", "numpy", partial(ratio, other="NumPy"), ".2f")
    limit = partial(ratio, other="limit")
    lines += line("Core set at L, share of the streaming limit", "large", limit, ".0%")
    return table(["Speed over the best peer", "Geometric mean", "Least", "Most", "Cases"], lines)


def _comparison(section: str, results: Results) -> str:
    columns = {
        "fuser": _ours,
        "NumPy": lambda row: duration(typical(row, "NumPy")),
        "Best peer": lambda row: _peer(row, against_best(row)),
        "Speed over it": lambda row: _times(against_best(row)),
    }
    if any(contender.name == "limit" for contender in SECTIONS[section].contenders):
        columns["Limit"] = lambda row: duration(typical(row, "limit"))
        columns["Share of it"] = lambda row: _share(ratio(row, "limit"))
    rows = results.rows(section).items()
    lines = ([_label(case), *(cell(row) for cell in columns.values())] for case, row in rows)
    return table(["Workload", *columns], lines)


def _large(results: Results) -> str:
    installed, tuned = results.rows("large"), results.rows("tuned")
    lines = []
    for case in installed | tuned:
        row = installed.get(case, {})
        line = [case.problem.title, _ours(row or tuned[case]), duration(typical(row, "limit"))]
        line.append(_share(ratio(row, "limit")))
        for peers in row, tuned.get(case, {}):
            line += [_peer(peers, against_best(peers)), _times(against_best(peers))]
        lines.append(line)
    peers = ["Best peer as installed", "Speed over it", "Best tuned peer", "Speed over it"]
    return table(["Workload", "fuser", "Limit", "Share of it", *peers], lines)


def _overhead(results: Results) -> str:
    rows = results.rows("overhead").values()
    lines = ([name, duration(typical(row, name))] for row in rows for name in row)
    return table(["Caller", "`a * b + c` on 16 elements"], lines)


def _latency(results: Results) -> str:
    measures = {
        "empty": "First call of layer norm, empty cache",
        "warm": "The same in a new process, warm cache",
        "further": "Each further new kernel",
        "lengths": f"Softmax at {len(LENGTHS)} lengths",
    }
    for row in results.rows("latency").values():
        lines = [
            [title, *(duration(figures.get(measure)) for figures in row.values())]
            for measure, title in measures.items()
        ]
        counts = (str(figures.get("compilations", _MISSING)) for figures in row.values())
        return table(["Measure", *row], [*lines, ["Kernels built for those lengths", *counts]])
    return _NOT_MEASURED


def _programs(results: Results) -> str:
    lines = []
    for case, row in results.rows("programs").items():
        if "error" not in (ours := row["fuser"]):
            lines.append(
                [
                    f"{case.shape[0]:,} {case.problem.title}",
                    *(f"{ours[count]:,}" for count in ("ops", "sources", "lines")),
                    *(duration(ours[time]) for time in ("seconds", "python", "compilers")),
                ]
            )
    counts = ["Ops", "Kernels built", "Lines of the longest"]
    return table(["Program", *counts, "First call", "Python's CPU", "Compilers' CPU"], lines)


def _memory(results: Results) -> str:
    def mebibytes(size):
        return _MISSING if size is None else f"{size / 2**20:.1f}"

    names = [contender.name for contender in SECTIONS["memory"].contenders]
    lines = (
        [case.problem.title, *(mebibytes(typical(row, name)) for name in names)]
        for case, row in results.rows("memory").items()
    )
    return table(["Extra MiB", *names], lines)


def _scaling(results: Results) -> str:
    rows, cases = results.rows("scaling"), SECTIONS["scaling"].cases
    lines = []
    for small, big in zip(cases[::2], cases[1::2], strict=True):
        before, after = (typical(rows.get(case, {}), "fuser") for case in (small, big))
        if before and after:
            threads = _times(ratio(rows[big], "fuser on one thread"))
            growth = f"{after / before:.1f}"
            lines.append([_label(small), duration(before), duration(after), growth, threads])
    return table(
        ["Workload", "Time", "Ten times the rows", "Growth", "Speed over one thread"], lines
    )


def _models(results: Results) -> str:
    whole = []
    for case, row in results.rows("models").items():
        label = f"{case.problem.title}, {'prompt' if case.shape == PROMPT else 'decode step'}"
        times = (duration(typical(row, name)) for name in ("eager", "Inductor"))
        speeds = (_times(ratio(row, name)) for name in ("eager", "Inductor"))
        whole.append([label, _ours(row), *times, *speeds])
    speeds = ["Speed over eager", "Speed over Inductor"]
    return table(["Whole call", "fuser", "eager", "Inductor", *speeds], whole)


def _startup(results: Results) -> str:
    names = [contender.name for contender in SECTIONS["startup"].contenders]
    lines = []
    for case, row in results.rows("startup").items():
        speed = ratio(row, "Inductor")
        share = f"{1 / speed.median:.0%}" if speed else _MISSING
        lines.append([case.problem.title, *(duration(typical(row, n)) for n in names), share])
    return table(["First call", *names, "Share of Inductor's"], lines)


def _losses(results: Results) -> str:
    compared = [
        (title, case, row, best)
        for section, title in _AGAINST_PEERS.items()
        for case, row in results.rows(section).items()
        if (best := against_best(row))
    ]
    losses = sorted((x for x in compared if x[3].median < 1), key=lambda x: x[3].median)
    if compared and not losses:
        return "None."
    lines = (
        [_label(case), title, _ours(row), _peer(row, best), _times(best)]
        for title, case, row, best in losses
    )
    return table(["Workload", "Set", "fuser", "Best peer", "Speed over it"], lines)


def _failures(results: Results) -> str:
    lines = [
        f"- {name}, {_label(case)}: {figures['error']}"
        for section in SECTIONS
        for case, row in results.rows(section).items()
        for name, figures in row.items()
        if "error" in figures
    ]
    return "\n".join(dict.fromkeys(lines)) or "None."


def _labelled(make: Callable[[Results], str], *sections: str) -> Callable[[Results], str]:
    return lambda results: with_origin(make(results), results.runs(*sections))


_OF_ONE_SECTION = {
    **{name: partial(_comparison, name) for name in ("medium", "wide", "awkward", "numpy", "tiny")},
    "overhead": _overhead,
    "latency": _latency,
    "programs": _programs,
    "memory": _memory,
    "scaling": _scaling,
    "models": _models,
    "startup": _startup,
}
BLOCKS = {
    **{name: _labelled(make, name) for name, make in _OF_ONE_SECTION.items()},
    "large": _labelled(_large, "large", "tuned"),
    "summary": _labelled(_summary, *_AGAINST_PEERS),
    "losses": _labelled(_losses, *_AGAINST_PEERS),
    "software": _software,
    "failures": _failures,
}


def blocks(results: Results) -> dict[str, str]:
    return {name: make(results) for name, make in BLOCKS.items()}
