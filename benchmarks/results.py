"""The file of measurements, and the ratios that are read from it."""

import json
import os
import platform
import shutil
import statistics
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from benchmarks.cases import Case
from benchmarks.sections import SECTIONS, Row
from fuser.runtime.building.toolchain import find_toolchain

FORMAT = 2
_PACKAGES = ("fuser", "numpy", "torch", "jax", "numba", "numexpr")


def describe_run() -> dict[str, str]:
    """The commit and the machine that figures are about to come from."""
    git = ["git", "-C", Path(__file__).parent, "rev-parse", "--short", "HEAD"]
    commit = subprocess.run(git, capture_output=True, text=True) if shutil.which("git") else None
    lscpu = subprocess.check_output(["lscpu"], text=True, env={**os.environ, "LC_ALL": "C"})
    facts = {k.strip(): v.strip() for k, _, v in (x.partition(":") for x in lscpu.splitlines())}
    widths = {"avx512f": "AVX-512", "avx2": "AVX2", "asimd": "NEON"}
    vectors = next((widths[flag] for flag in widths if flag in facts["Flags"].split()), "no SIMD")
    compiler = subprocess.check_output([*find_toolchain().command, "--version"], text=True)
    installed = {package.name.lower(): package.version for package in metadata.distributions()}
    return {
        "commit": (commit and commit.stdout.strip()) or "unknown",
        "CPU": f"{facts['Model name']}, {len(os.sched_getaffinity(0))} cores, {vectors}",
        "Python": platform.python_version(),
        "C compiler": compiler.splitlines()[0],
        **{name: installed[name] for name in _PACKAGES if name in installed},
    }


@dataclass(frozen=True)
class Ratio:
    """Another's time over fuser's: the median, least and greatest of the rounds."""

    other: str
    median: float
    least: float
    greatest: float
    same_run: bool


def typical(row: Row, name: str) -> float | None:
    rounds = row.get(name, {}).get("rounds")
    return statistics.median(rounds) if rounds else None


def ratio(row: Row, other: str) -> Ratio | None:
    if typical(row, "fuser") is None or typical(row, other) is None:
        return None
    ours, theirs = row["fuser"], row[other]
    same_run = ours["run"] == theirs["run"]
    # Rounds of different runs share no drift, so there is nothing to pair.
    times = theirs["rounds"] if same_run else [typical(row, other)] * len(ours["rounds"])
    ratios = [t / o for t, o in zip(times, ours["rounds"], strict=True)]
    return Ratio(other, statistics.median(ratios), min(ratios), max(ratios), same_run)


def against_best(row: Row, *, leaving_out: str = "") -> Ratio | None:
    """The ratio to the peer that fuser does worst against."""
    peers = [name for name in row if not name.startswith(("fuser", "limit"))]
    ratios = [ratio(row, name) for name in peers if name != leaving_out]
    return min(filter(None, ratios), key=lambda r: r.median, default=None)


class Results:
    """Measurements by section, case and contender. A new one replaces only its like."""

    def __init__(self, path: Path):
        self._path = path
        empty = {"format": FORMAT, "runs": {}, "sections": {}}
        self._data = json.loads(path.read_text()) if path.exists() else empty
        if self._data["format"] != FORMAT:
            raise SystemExit(f"{path} has format {self._data['format']}; we read {FORMAT}.")

    def start(self, run: str, description: dict[str, str]) -> None:
        self._data["runs"][run] = description

    def runs(self, *sections: str) -> list[dict[str, str]]:
        """The descriptions of the runs that these sections' figures come from, oldest first."""
        used = self._runs_of(sections)
        return [description for run, description in self._data["runs"].items() if run in used]

    def _runs_of(self, sections: Iterable[str]) -> set[str]:
        rows = (row for name in sections for row in self._data["sections"].get(name, {}).values())
        return {figures["run"] for row in rows for figures in row.values()}

    def add(self, section: str, case: Case, row: Row, run: str) -> None:
        """A section holds the figures of one CPU, so those of another go."""
        if any(each["CPU"] != self._data["runs"][run]["CPU"] for each in self.runs(section)):
            del self._data["sections"][section]
        stored = self._data["sections"].setdefault(section, {}).setdefault(case.key, {})
        stored |= {name: {**figures, "run": run} for name, figures in row.items()}

    def keep_only(self, cases: dict[str, list[Case]]) -> None:
        self._data["sections"] = {
            section: {case.key: row for case, row in self.rows(section).items() if case in wanted}
            for section, wanted in cases.items()
        }

    def rows(self, section: str) -> dict[Case, Row]:
        stored = self._data["sections"].get(section, {})
        return {case: stored[case.key] for case in SECTIONS[section].cases if case.key in stored}

    def save(self) -> None:
        used = self._runs_of(self._data["sections"])
        data = self._data | {"runs": {k: v for k, v in self._data["runs"].items() if k in used}}
        rounded = json.loads(json.dumps(data), parse_float=lambda x: float(f"{float(x):.4g}"))
        self._path.write_text(json.dumps(rounded, separators=(",", ":")) + "\n")
