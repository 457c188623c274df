"""Lay out a directed acyclic graph in layers, from top to bottom."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

_MARGIN = 16
_GAP = 14
_LANE_WIDTH = 2
# A long edge gets a lane through each layer that it passes, until the graph has this many.
_MOST_LANES = 20_000


@dataclass(eq=False)
class Rectangle:
    """`x` is its middle and `y` its top."""

    width: float
    layer: int
    x: float = 0
    y: float = 0
    above: list[Rectangle] = field(default_factory=list)
    below: list[Rectangle] = field(default_factory=list)


@dataclass(frozen=True)
class Drawing:
    width: int
    height: int
    boxes: dict[str, Rectangle]
    # The SVG path from each parent to each of its children.
    paths: dict[tuple[str, str], str]


def draw(
    parents: Mapping[str, Sequence[str]], widths: Mapping[str, float], height: int, spacing: int
) -> Drawing:
    """Each node of `parents` comes after its own. `spacing` is the room between two layers."""
    boxes = {name: Rectangle(widths[name], layer) for name, layer in _layers(parents).items()}
    lanes: dict[tuple[str, int], Rectangle] = {}
    routes = {
        (parent, name): _route(parent, boxes[parent], boxes[name], lanes)
        for name in parents
        for parent in parents[name]
    }
    rows: list[list[Rectangle]] = [[] for _ in range(1 + max(box.layer for box in boxes.values()))]
    for box in (*boxes.values(), *lanes.values()):
        rows[box.layer].append(box)
        box.y = _MARGIN + box.layer * (height + spacing)
    _arrange(rows)

    everything = [box for row in rows for box in row]
    shift = _MARGIN - min(box.x - box.width / 2 for box in everything)
    for box in everything:
        box.x = round(box.x + shift, 1)
    return Drawing(
        round(max(box.x + box.width / 2 for box in everything)) + _MARGIN,
        len(rows) * (height + spacing) - spacing + 2 * _MARGIN,
        boxes,
        {edge: _path(route, height) for edge, route in routes.items()},
    )


def _layers(parents: Mapping[str, Sequence[str]]) -> dict[str, int]:
    """Each node sits just above its first child, which keeps edges short."""
    layers: dict[str, int] = {}
    for name, its in parents.items():
        layers[name] = 1 + max((layers[parent] for parent in its), default=-1)
    latest: dict[str, int] = {}
    for name in reversed(list(parents)):
        layers[name] = latest.get(name, layers[name])
        for parent in parents[name]:
            latest[parent] = min(latest.get(parent, layers[name]), layers[name] - 1)
    return layers


def _route(
    name: str, start: Rectangle, end: Rectangle, lanes: dict[tuple[str, int], Rectangle]
) -> list[Rectangle]:
    """The edges that leave one node share its lanes, so each draws only what is new."""
    route = [end]
    if len(lanes) + end.layer - start.layer <= _MOST_LANES:
        for layer in range(end.layer - 1, start.layer, -1):
            is_old = (name, layer) in lanes
            route.append(lanes.setdefault((name, layer), Rectangle(_LANE_WIDTH, layer)))
            if is_old:
                break
        else:
            route.append(start)
    else:
        route.append(start)
    route.reverse()
    for upper, lower in itertools.pairwise(route):
        upper.below.append(lower)
        lower.above.append(upper)
    return route


def _arrange(rows: list[list[Rectangle]]) -> None:
    """Sweep down and up, moving each box towards its neighbours in the row before."""
    for sweep in range(5):
        for row in reversed(rows) if sweep % 2 else rows:
            wishes = {}
            for box in row:
                neighbours = box.below if sweep % 2 else box.above
                wishes[box] = statistics.fmean(n.x for n in neighbours) if neighbours else box.x
            row.sort(key=wishes.__getitem__)
            _pack(row, [wishes[box] for box in row])


def _pack(row: list[Rectangle], wishes: list[float]) -> None:
    """Put boxes as near their wishes as they can be without touching (isotonic regression)."""
    steps = ((a.width + b.width) / 2 + _GAP for a, b in itertools.pairwise(row))
    offsets = list(itertools.accumulate(steps, initial=0.0))
    runs: list[tuple[float, int]] = []
    for wish, offset in zip(wishes, offsets, strict=True):
        total, count = wish - offset, 1
        while runs and runs[-1][0] / runs[-1][1] > total / count:
            earlier_total, earlier_count = runs.pop()
            total, count = total + earlier_total, count + earlier_count
        runs.append((total, count))
    starts = (total / count for total, count in runs for _ in range(count))
    for box, start, offset in zip(row, starts, offsets, strict=True):
        box.x = start + offset


def _path(route: list[Rectangle], height: int) -> str:
    steps = [f"M{route[0].x},{route[0].y + height}"]
    for upper, lower in itertools.pairwise(route):
        middle = (upper.y + height + lower.y) / 2
        steps.append(f"C{upper.x},{middle} {lower.x},{middle} {lower.x},{lower.y}")
        if lower is not route[-1]:
            steps.append(f"v{height}")
    return "".join(steps)
