"""A comparison as one HTML page."""

from __future__ import annotations

import difflib
import math
import re
from dataclasses import dataclass

from markupsafe import Markup

from fuser.tools.common.markup import fill, highlighted
from fuser.tools.diffbench import tables
from fuser.tools.diffbench.code_diff import Row
from fuser.tools.diffbench.comparison import Comparison
from fuser.tools.diffbench.formats import problem_title
from fuser.tools.diffbench.timing import COMPILE_FLOOR, TimeChange

_LEAST_REACH = 1.3
_TOKEN = re.compile(r"\w+|\s+|.")


@dataclass(frozen=True)
class Plot:
    """Ratios on a logarithmic axis that has 1 in its middle."""

    title: str
    floor: float
    changes: list[tuple[str, TimeChange]]
    reach: float

    def position(self, ratio: float) -> float:
        """In percent of the width."""
        return round(50 + 50 * max(-1, min(1, math.log(ratio, self.reach))), 2)

    @property
    def ticks(self) -> list[float]:
        return [self.reach**power for power in (-0.8, -0.4, 0, 0.4, 0.8)]


def to_html(comparison: Comparison) -> str:
    plots = []
    for title, kind, floor in (
        ("Kernel time", "call", comparison.floor),
        ("Compile time", "compile", COMPILE_FLOOR),
    ):
        changes = [(o.name, change) for o in comparison.outcomes if (change := getattr(o, kind))]
        reaches = [max(change.high, 1 / change.low) ** 1.1 for _, change in changes]
        if changes:
            plots.append(Plot(title, floor, changes, max([_LEAST_REACH, *reaches])))
    return fill(
        "fuser.tools.diffbench",
        "diff-bench.html",
        title=f"{comparison.base} → {comparison.head}",
        comparison=comparison,
        tables=tables,
        plots=plots,
        problem_title=problem_title,
        marked=_marked,
    )


def _marked(row: Row, language: str) -> list[Markup]:
    """Each side's line. Where a line has changed a little, the words that differ are marked."""
    texts = [line.text if line else "" for line in (row.base, row.head)]
    if row.changed and all(texts):
        old, new = (_TOKEN.findall(text) for text in texts)
        matcher = difflib.SequenceMatcher(None, old, new, autojunk=False)
        if matcher.ratio() > 0.6:
            sides = [Markup(), Markup()]
            for tag, start, stop, their_start, their_stop in matcher.get_opcodes():
                form = Markup("{}" if tag == "equal" else "<mark>{}</mark>")
                sides[0] += form.format("".join(old[start:stop]))
                sides[1] += form.format("".join(new[their_start:their_stop]))
            return sides
    return [highlighted(text + "\n", language)[0] for text in texts]
