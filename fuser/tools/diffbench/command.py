"""`python -m fuser diff-bench BASE [HEAD]`."""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from fuser import settings
from fuser.errors import FuserError
from fuser.ir.nodes import Fusion
from fuser.passes import optimize
from fuser.tools.common.scripts import output_file
from fuser.tools.diffbench import formats, page, timing
from fuser.tools.diffbench.comparison import Comparison
from fuser.tools.diffbench.records import MisuseError
from fuser.tools.diffbench.running import Request, compare
from fuser.tools.diffbench.sides import WORKING_TREE, Spec

_MISUSE = 2
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_STDOUT = Path("-")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 0 for no regression, 1 for a regression and 2 for misuse."
    add = parser.add_argument_group("sides").add_argument
    add(
        "base",
        metavar="BASE",
        nargs="?",
        help="a git revision, a snapshot, or . for the working tree",
    )
    add("head", metavar="HEAD", nargs="?", default=WORKING_TREE, help="the same (default: .)")
    for side in ("base", "head"):
        add(f"--{side}-options", metavar="OPTIONS", type=_options, help="such as disable=simplify")
        add(
            f"--{side}-env",
            metavar="NAME=VALUE",
            type=_variable,
            action="append",
            default=[],
            help="such as CC=clang",
        )
        add(
            f"--{side}-python",
            metavar="PATH",
            type=_python,
            help="another Python, with its own fuser",
        )

    add = parser.add_argument_group("what to measure").add_argument
    add(
        "--suite",
        metavar="ITEM",
        nargs="+",
        action="extend",
        default=[],
        help="core, sweep (by default both), wide, a workload, a script or pytest files",
    )
    add("--size", choices=["S", "M", "L"], help="of our workloads (default: M)")
    add(
        "--target",
        choices=["c", "cuda"],
        help="without a GPU, cuda compares code alone (default: c)",
    )
    add("--threads", metavar="N", type=_positive(int), help="for each kernel (default: 1)")
    add(
        "--measure",
        choices=[timing.TIME, timing.INSTRUCTIONS],
        help="for kernels (default: time, and instructions where that is too noisy)",
    )
    add("--code-only", action="store_true", help="compare code and results, and time nothing")
    add("--quick", action="store_true", help="compare only the largest calls, and time no compile")
    add(
        "--timeout",
        metavar="SECONDS",
        type=_positive(float),
        default=Request.timeout,
        help="for a build, a script or one step of a fusion (default: %(default)s)",
    )

    add = parser.add_argument_group("what fails").add_argument
    add("--fail-on-code-change", action="store_true", help="count changed code as a regression")
    add(
        "--floor",
        metavar="PERCENT",
        type=_positive(float),
        default=100 * Request.floor,
        help="the least change of kernel time that counts (default: %(default)s)",
    )
    add(
        "--tolerance",
        metavar="RELATIVE",
        type=_positive(float),
        help="for results (default: by dtype)",
    )

    add = parser.add_argument_group("output").add_argument
    add("--html", metavar="FILE", type=output_file, help="write a page with diffs and plots")
    for name in ("markdown", "json"):
        add(
            f"--{name}",
            metavar="FILE",
            nargs="?",
            const=_STDOUT,
            type=output_file,
            help="write it, or with no FILE print it",
        )
    add(
        "--save",
        metavar="FILE",
        type=output_file,
        help="save HEAD as a snapshot; BASE may be left out",
    )


def _options(text: str) -> str:
    try:
        settings.configure(options=text)
        optimize(Fusion((), ()), (), settings.options())  # it knows which passes there are
    except FuserError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    finally:
        settings.configure(options=None)
    return text


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name, value


def _python(text: str) -> str:
    if not (found := shutil.which(text)):
        raise argparse.ArgumentTypeError(f"{text} is not a program")
    return os.path.abspath(found)


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < kind(text) < 1e9:
            raise argparse.ArgumentTypeError(f"{text} is not between 0 and 1e9")
        return kind(text)

    return number


def run(arguments: argparse.Namespace) -> int:
    try:
        with _exit_on_signals(), _progress_bar() as progress:
            comparison = compare(_request(arguments), progress)
    except MisuseError as error:
        print(f"error: {error}", file=sys.stderr)
        return _MISUSE
    _show(comparison, arguments)
    return int(bool(comparison.regressions))


@contextlib.contextmanager
def _exit_on_signals() -> Iterator[None]:
    """Exit by unwinding, which cleans up. A second signal must not cut that short."""

    def stop(number: int, _: object) -> None:
        for each in _SIGNALS:
            signal.signal(each, signal.SIG_IGN)
        raise SystemExit(128 + number)

    previous = {number: signal.signal(number, stop) for number in _SIGNALS}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _request(arguments: argparse.Namespace) -> Request:
    def spec(side: str) -> Spec:
        given = vars(arguments)
        environment = dict(given[f"{side}_env"])
        if given[f"{side}_options"] is not None:
            environment["FUSER_OPTIONS"] = given[f"{side}_options"]
        return Spec(given[side], environment, given[f"{side}_python"])

    if arguments.base is None and not arguments.save:
        raise MisuseError("Name BASE: a git revision, a snapshot, or . for the working tree.")
    if arguments.json == arguments.markdown == _STDOUT:
        raise MisuseError(
            "Only one of --json and --markdown can be printed. Give the other a FILE."
        )
    return Request(
        None if arguments.base is None else spec("base"),
        spec("head"),
        arguments.suite,
        arguments.target,
        arguments.size,
        arguments.threads,
        timed=not arguments.code_only,
        quick=arguments.quick,
        measure=arguments.measure,
        floor=arguments.floor / 100,
        tolerance=arguments.tolerance,
        timeout=arguments.timeout,
        fail_on_code_change=arguments.fail_on_code_change,
        save=arguments.save,
    )


@contextlib.contextmanager
def _progress_bar() -> Iterator[timing.Progress]:
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    # It is drawn between measurements only: a thread that drew it would disturb them.
    bar = Progress(
        *columns,
        console=console,
        transient=True,
        auto_refresh=False,
        disable=not console.is_terminal,
    )
    with bar:
        task = bar.add_task("Starting")
        yield lambda title, done, total: bar.update(
            task, description=title, completed=done, total=total, refresh=True
        )


def _show(comparison: Comparison, arguments: argparse.Namespace) -> None:
    outputs = [
        (arguments.html, page.to_html),
        (arguments.markdown, formats.to_markdown),
        (arguments.json, formats.to_json),
    ]
    console = Console(stderr=any(path == _STDOUT for path, _ in outputs))
    formats.print_terminal(comparison, console)
    for path, render in outputs:
        if path == _STDOUT:
            sys.stdout.write(render(comparison))
        elif path:
            path.write_text(render(comparison), encoding="utf-8", errors="backslashreplace")
