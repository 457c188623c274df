"""Time fuser against its peers, and rewrite the manual's tables and plot."""

import argparse
import fnmatch
from collections.abc import Sequence
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import platformdirs
from rich.console import Console
from rich.markdown import Markdown
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from benchmarks import tables
from benchmarks.cases import PROBLEMS, Case
from benchmarks.contenders import LIBRARIES
from benchmarks.processes import Pool
from benchmarks.results import Results, describe_run
from benchmarks.sections import SECTIONS

_RESULTS = Path(__file__).parent / "results.json"


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    group = parser.add_argument_group("sections (all, if none is named)")
    for name, section in SECTIONS.items():
        group.add_argument(f"--{name}", action="store_true", help=section.summary)
    add = parser.add_argument
    add(
        "--only",
        nargs="+",
        default=["*"],
        metavar="PATTERN",
        help="workloads or shapes, such as softmax, '*norm*' or 65536x17",
    )
    add("--peers", nargs="*", default=LIBRARIES, choices=LIBRARIES, help="the peers to time")
    add(
        "--quick",
        action="store_true",
        help="time fuser and the limit, compare with the stored peers, and store nothing",
    )
    add("--report", action="store_true", help="time nothing; rewrite the pages from the results")
    add(
        "--results",
        type=Path,
        default=_RESULTS,
        help="the file to merge into; with another than the default, the pages are left alone",
    )
    add(
        "--caches",
        type=Path,
        default=platformdirs.user_cache_path("fuser-benchmarks"),
        help="where compiled code and float64 answers are kept (default: %(default)s)",
    )
    options = parser.parse_args(arguments)
    options.cases = _select(options)
    if not options.cases:
        parser.error(f"--only matches nothing in those sections. Workloads: {', '.join(PROBLEMS)}")
    return options


def _select(options: argparse.Namespace) -> dict[str, list[Case]]:
    def wanted(case: Case) -> bool:
        return any(fnmatch.filter([*case.key.split(), case.key], p) for p in options.only)

    named = [name for name in SECTIONS if getattr(options, name)]
    names = named or (["medium", "large"] if options.quick else SECTIONS)
    return {name: cases for name in names if (cases := list(filter(wanted, SECTIONS[name].cases)))}


def _measure(options: argparse.Namespace, results: Results) -> None:
    libraries = {"fuser", "limit", *([] if options.quick else options.peers)}
    run = datetime.now(UTC).isoformat(timespec="milliseconds")
    results.start(run, describe_run())
    # No thread redraws the bar: it would take a core from whoever is being timed.
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn()
    with (
        Progress(*columns, auto_refresh=False) as progress,
        closing(Pool(options.caches.resolve())) as pool,
    ):
        for name, cases in options.cases.items():
            section, task = SECTIONS[name], progress.add_task(name, total=len(cases))
            contenders = [c for c in section.contenders if c.library in libraries]
            for case in cases:
                progress.update(task, description=f"{name}: {case.key}", refresh=True)
                results.add(name, case, section.measure(case, contenders, pool), run)
                if not options.quick:
                    results.save()
                progress.advance(task)
            progress.update(task, description=name, refresh=True)
            pool.close(lambda contender: bool(contender.settings))  # they never free memory


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parse(arguments)
    results = Results(options.results)
    if not options.report:
        _measure(options, results)
    if options.results == _RESULTS and not options.quick:
        from benchmarks import plot

        tables.rewrite_pages(tables.blocks(results))
        plot.draw(results, tables.DOCS / "performance.svg")

    results.keep_only(options.cases)
    blocks = dict.fromkeys("large" if name == "tuned" else name for name in options.cases)
    console = Console()
    console.width = console.width if console.is_terminal else 170
    for name in (*blocks, "summary", "failures"):
        console.print(Markdown(f"**{name}**\n\n{tables.BLOCKS[name](results)}"))


if __name__ == "__main__":
    main()
