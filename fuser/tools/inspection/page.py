"""The HTML page: pictures and listings for the template to lay out."""

from __future__ import annotations

import functools
import linecache
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import networkx as nx
from markupsafe import Markup

from fuser.tools.common.markup import fill, highlighted
from fuser.tools.inspection.contents import Contents, Graph, GraphStep, Group, Op
from fuser.tools.inspection.drawing import Drawing, draw
from fuser.tools.inspection.facts import kernel_facts, loop_facts, stretch_facts
from fuser.tools.inspection.graphs import graph_facts, rows_of

_OP_HEIGHT = 42
_AXIS_HEIGHT = 36
_CHARACTER_WIDTH = 7
_LONGEST_LABEL = 32
# A group with more axes is drawn with one node for each extent.
_MOST_AXES = 16
_CONTEXT_LINES = 4


@dataclass(frozen=True)
class Node:
    title: str
    detail: str

    @property
    def width(self) -> int:
        return _CHARACTER_WIDTH * max(len(self.title), len(self.detail), 6) + 22


@dataclass(frozen=True)
class GroupPicture:
    nodes: dict[str, Node]
    chosen: str
    # The op that each edge comes from.
    labels: dict[tuple[str, str], str]
    drawing: Drawing


def render_page(
    title: str,
    reports: Sequence[Contents],
    errors: Sequence[str] = (),
    graphs: Sequence[Graph] = (),
) -> str:
    views = [_View(report) for report in reports if report.ops]
    values = {"title": title, "views": views, "errors": errors, "kernel_facts": kernel_facts}
    values |= {"graphs": list(map(_GraphView, graphs)), "loop_facts": loop_facts}
    values |= {"stretches": [stretch_facts(each) for r in reports for each in r.stretches]}
    return fill("fuser.tools.inspection", "inspect.html", **values)


class _GraphView:
    op_height = _OP_HEIGHT

    def __init__(self, graph: Graph) -> None:
        self.graph, self.facts, self.rows = graph, graph_facts(graph), rows_of(graph)
        self.steps = {str(number): step for number, step in enumerate(graph.steps)}
        self.nodes = {key: _step_node(step) for key, step in self.steps.items()}
        self.drawing = draw(
            {key: list(map(str, step.operands)) for key, step in self.steps.items()},
            {key: node.width for key, node in self.nodes.items()},
            _OP_HEIGHT,
            spacing=22,
        )


class _View:
    op_height, axis_height = _OP_HEIGHT, _AXIS_HEIGHT

    def __init__(self, report: Contents) -> None:
        self.report = report
        self.nodes = {op.tensor: _op_node(op) for op in report.ops}
        self.drawing = draw(
            {op.tensor: op.operands for op in report.ops},
            {name: node.width for name, node in self.nodes.items()},
            _OP_HEIGHT,
            spacing=22,
        )
        # An op that is cheap may be computed in several segments. It takes the first one's colour.
        self.segment_of = {
            tensor: number
            for number, segment in reversed(list(enumerate(report.segments)))
            for tensor in segment.tensors
        }
        self.cut_tensors = {cut.producer for cut in report.cuts}
        self.files = list(dict.fromkeys(op.path for op in report.ops))
        # Those where there was a choice to make come first.
        groups = sorted(report.exact_map.groups, key=lambda g: (-len(g.extents), -len(g.members)))
        self.pictures = [(group, _group_picture(group)) for group in groups if group.edges]
        self.lone_axes = [group.representative for group in groups if not group.edges]

    def used_lines(self, path: str) -> set[int]:
        return {op.line for op in self.report.ops if op.path == path}

    def listing(self, path: str) -> list[tuple[int, Markup] | None]:
        """The user's lines that made ops, and a few around them. None stands for a gap."""
        lines = _highlighted_file("".join(linecache.getlines(path)))
        used = self.used_lines(path)
        shown = {n + step for n in used for step in range(-_CONTEXT_LINES, _CONTEXT_LINES + 1)}
        listing: list[tuple[int, Markup] | None] = []
        for number in sorted(n for n in shown if 1 <= n <= len(lines)):
            if listing and number - 1 not in shown:
                listing.append(None)
            listing.append((number, lines[number - 1]))
        return listing or [(number, Markup("(no source)")) for number in sorted(used)]

    def tensors_by_line(self, kernel: int) -> dict[int, list[str]]:
        found: dict[int, list[str]] = {}
        for tensor, lines in self.report.kernels[kernel].lines.items():
            for line in lines:
                found.setdefault(line, []).append(tensor)
        return found


@functools.lru_cache(maxsize=16)
def _highlighted_file(text: str) -> list[Markup]:
    return highlighted(text, "python") if text else []


def _short(text: str) -> str:
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…"


def _step_node(step: GraphStep) -> Node:
    share = "" if step.share is None else f"{step.share:.1%} · "
    return Node(_short(step.name), _short(share + ", ".join(step.results)))


def _op_node(op: Op) -> Node:
    return Node(_short(f"{op.tensor} = {op.name}"), _short(f"{op.dtype}{list(op.shape)}"))


def _group_picture(group: Group) -> GroupPicture:
    """The tree of shortest paths from the representative: why each axis has its extent."""
    if len(group.members) <= _MOST_AXES:
        node_of = {member.axis: member.axis for member in group.members}
        nodes = {m.axis: Node(_short(m.extent), f"{m.tensor}.{m.axis}") for m in group.members}
    else:
        node_of = {member.axis: member.extent for member in group.members}
        counts = Counter(member.extent for member in group.members)
        nodes = {
            extent: Node(_short(extent), f"{number} {'axis' if number == 1 else 'axes'}")
            for extent, number in counts.items()
        }
    chosen = node_of[group.representative.axis]
    graph: nx.Graph[str] = nx.Graph()
    graph.add_node(chosen)
    graph.add_edges_from((node_of[e.first], node_of[e.second], {"op": e.op}) for e in group.edges)
    tree = list(nx.bfs_edges(graph, chosen))
    parents: dict[str, list[str]] = {chosen: []}
    parents |= {child: [parent] for parent, child in tree}
    drawing = draw(parents, {name: nodes[name].width for name in parents}, _AXIS_HEIGHT, spacing=28)
    return GroupPicture(nodes, chosen, {edge: graph.edges[edge]["op"] for edge in tree}, drawing)
