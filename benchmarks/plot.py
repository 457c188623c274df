"""The core set's speed over its best peer, as bars."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.results import Results, against_best
from benchmarks.sections import SECTIONS

_PANELS = {"medium": "M", "large": "L, peers as installed", "tuned": "L, tuned allocators"}
_AHEAD, _BEHIND = "#2b6cb0", "#c05621"


def draw(results: Results, path: Path) -> None:
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    panels = figure.subplots(1, len(_PANELS), sharey=True)
    for panel, (section, title) in zip(panels, _PANELS.items(), strict=True):
        rows = results.rows(section)
        for place, case in enumerate(SECTIONS[section].cases):
            if best := against_best(rows.get(case, {})):
                spread = [[best.median - best.least], [best.greatest - best.median]]
                color = _AHEAD if best.median >= 1 else _BEHIND
                bars = panel.barh(place, best.median, xerr=spread, color=color, ecolor="#999")
                panel.bar_label(bars, [f"{best.median:.2f}"], padding=3, fontsize=8)
        panel.axvline(1, color="black", linewidth=0.8)
        # One stalled round gives a range that would flatten every bar on a linear scale.
        panel.set_xscale("log", base=2)
        panel.set_xlim(left=0.25)
        panel.xaxis.set_major_formatter("{x:g}")
        panel.set_title(title, fontsize=10)
        panel.spines[["top", "right"]].set_visible(False)
    titles = [case.problem.title for case in SECTIONS["medium"].cases]
    panels[0].set_yticks(range(len(titles)), titles, fontsize=9)
    panels[0].invert_yaxis()
    figure.supxlabel("Best peer's time over fuser's: median and range of the rounds", fontsize=10)
    with matplotlib.rc_context({"svg.hashsalt": "fuser", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
