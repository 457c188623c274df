"""A search's time, and a bar that shows it in a terminal."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column


class Budget:
    def __init__(self, seconds: float) -> None:
        self.seconds, self._start = seconds, time.perf_counter()

    @property
    def spent(self) -> float:
        return time.perf_counter() - self._start

    @property
    def left(self) -> float:
        return self.seconds - self.spent


@contextlib.contextmanager
def bar(title: str, budget: Budget) -> Iterator[Callable[[str], None]]:
    """Gives a function that shows a status. No thread draws it, as that would disturb timings."""
    console = Console(stderr=True)
    if not (console.is_jupyter or (sys.stderr and sys.stderr.isatty())):
        yield lambda status: None
        return
    with Progress(
        TextColumn(
            "{task.description}", markup=False, table_column=Column(max_width=32, no_wrap=True)
        ),
        BarColumn(14),
        TextColumn("{task.completed:.0f} of {task.total:.0f} s{task.fields[status]}"),
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
    ) as progress:
        task = progress.add_task(f"Tuning {title}", total=budget.seconds, status="")
        yield lambda status: progress.update(
            task, completed=budget.spent, status=f", {status}", refresh=True
        )
