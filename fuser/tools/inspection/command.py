"""`python -m fuser inspect SCRIPT`."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import os
import signal
import sys
import tempfile
from collections.abc import Iterator

from rich.console import Console

from fuser.errors import FuserError
from fuser.ir.fingerprint import fingerprint
from fuser.tools.common.consoles import show
from fuser.tools.common.recording import Recorder
from fuser.tools.common.scripts import input_file, output_file, run_script
from fuser.tools.common.words import numbered
from fuser.tools.inspection.building import inspect
from fuser.tools.inspection.contents import Graph
from fuser.tools.inspection.graphs import describe_graphs, watching_graphs
from fuser.tools.inspection.journal import REQUESTS_TO_STOP, Journal
from fuser.tools.inspection.page import render_page
from fuser.tools.inspection.report import JSON_FORMAT, Report
from fuser.tools.inspection.terminal import render, render_graph


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("script", metavar="SCRIPT", type=input_file, help="a Python script, which runs as it is")
    add("--target", choices=["c", "cuda"], default="c", help="what to generate (default: c)")
    add("--html", metavar="FILE", type=output_file, help="write a page, and print only a summary")
    add("--json", action="store_true", help="print JSON; the script's own output goes to stderr")
    add("--ir", action="store_true", help="print the whole IR after each pass")
    add("--source", action="store_true", help="print helpers and the routines for other sizes too")
    add("--assembly", action="store_true", help="add assembly, or PTX, registers and spills")
    add("--time", action="store_true", help="time each kernel against the streaming limit")
    add("--args", nargs=argparse.REMAINDER, default=[], help="pass all that follows to the script")
    parser.set_defaults(misuse=parser.error)


def run(arguments: argparse.Namespace) -> int:
    if arguments.time and arguments.target != "c":
        arguments.misuse("--time works only with --target c")
    with tempfile.TemporaryFile() as file:
        journal = Journal(file, arguments.target)
        status = journal.fork()
        if status is None:
            return _show(*_run_script(journal, arguments), arguments)
        if status >= 0 or -status in REQUESTS_TO_STOP:
            return status if status >= 0 else 128 - status
        reports, running = journal.read()
    error = f"The script was killed: {signal.strsignal(-status)}."
    error += f" It was running {running}." if running else ""
    names = numbered([report.name for report in reports])
    reports = [dataclasses.replace(r, name=name) for r, name in zip(reports, names, strict=True)]
    return _show(reports, [], [error], arguments)


def _run_script(
    journal: Journal, arguments: argparse.Namespace
) -> tuple[list[Report], list[Graph], list[str]]:
    """The last are the errors."""
    recorder = Recorder(keep_inputs=arguments.time, around=journal.around)
    redirection = _output_to_stderr() if arguments.json else contextlib.nullcontext()
    with redirection, recorder.watching(), watching_graphs() as graphs:
        failure = run_script(arguments.script, arguments.args)
    reports, errors = [], [failure] if failure else []
    calls = list(recorder.calls())
    names = numbered([call.name for _, call in calls])
    fusions: dict[str, str] = {}
    for name, (executable, call) in zip(names, calls, strict=True):
        if call.error:
            errors.append(f"{name}: {call.error}")
            continue
        options = {"assembly": arguments.assembly, "timed": arguments.time}
        # Copies do not overlap as the originals may have, so they serve only to be timed.
        inputs = call.inputs if arguments.time else call.arguments
        try:
            reports.append(inspect(executable, inputs, arguments.target, name=name, **options))
            fusions.setdefault(fingerprint(executable.fusion), name)
        except FuserError as error:
            errors.append(f"{name}: {error}")
    return reports, describe_graphs(graphs, fusions), errors


def _show(
    reports: list[Report], graphs: list[Graph], errors: list[str], arguments: argparse.Namespace
) -> int:
    console = Console(stderr=arguments.json, emoji=False, highlight=False, markup=False)
    if arguments.json:
        data = {"format": JSON_FORMAT, "graphs": graphs, "fusions": reports, "errors": errors}
        print(json.dumps(data, indent=1, default=dataclasses.asdict))
    else:
        brief = bool(arguments.html)
        for graph in graphs:
            show(render_graph(graph, brief), console)
        for report in reports:
            show(render(report, arguments.ir, arguments.source, brief), console)
    if not reports:
        console.print("The script ran no fusion.")
    if arguments.html:
        page = render_page(arguments.script.name, reports, errors, graphs)
        arguments.html.write_text(page, encoding="utf-8")
        console.print(f"Wrote {arguments.html}", soft_wrap=True)
    for error in errors:
        print(error, file=sys.stderr)
    return int(bool(errors))


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """By descriptor, so that it holds for extensions and child processes too."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
