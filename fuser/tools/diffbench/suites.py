"""The suite: our workloads, scripts and pytest files."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from fuser.tools import workloads
from fuser.tools.diffbench.records import WORKLOADS, Entry

_SETS: dict[str, Iterable[str]] = {
    "core": workloads.CORE,
    "wide": workloads.WIDE,
    "sweep": workloads.SWEEP,
}
_KNOWN = workloads.WORKLOADS | workloads.SWEEP
DEFAULT = ("core", "sweep")
_TEST_FILE = re.compile(r"test_.*\.py|.*_test\.py")


def workloads_named(names: Sequence[str]) -> dict[str, workloads.Workload | workloads.Check]:
    """A name that this version lacks is left out, and so shows as being on one side only."""
    chosen = [each for name in names for each in _SETS.get(name, [name])]
    return {name: _KNOWN[name] for name in chosen if name in _KNOWN}


def parse_suite(items: Sequence[str], root: Path) -> list[Entry]:
    """Paths within `root` become relative to it."""
    names = tuple(item for item in items if workloads_named([item]))
    entries = [Entry(WORKLOADS, names)] if names else []
    for item in items:
        if item not in names:
            file, separator, test = item.partition("::")
            path = Path(os.path.abspath(file))
            is_tests = separator or path.is_dir() or _TEST_FILE.fullmatch(path.name)
            path = path.relative_to(root) if path.is_relative_to(root) else path
            entries.append(Entry("pytest" if is_tests else "script", (f"{path}{separator}{test}",)))
    return list(dict.fromkeys(entries))


def file_of(entry: Entry) -> str:
    return entry.items[0].partition("::")[0]
