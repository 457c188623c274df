"""The graphs of `torch.compile`: what ran each step, and where the time went."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from fuser.frontends.torch_backend import watching
from fuser.frontends.torch_backend.watching import WatchedGraph
from fuser.ir.fingerprint import fingerprint
from fuser.tools.common import words
from fuser.tools.inspection.contents import Graph, GraphStep


@contextlib.contextmanager
def watching_graphs() -> Iterator[list[WatchedGraph]]:
    graphs: list[WatchedGraph] = []
    watching.observers.append(graphs.append)
    try:
        yield graphs
    finally:
        watching.observers.remove(graphs.append)


def describe_graphs(graphs: Sequence[WatchedGraph], fusions: Mapping[str, str]) -> list[Graph]:
    """`fusions` has the name of the report for each fingerprint."""
    names = words.numbered([f"{graph.kind} graph" for graph in graphs])
    return [_graph(name, graph, fusions) for name, graph in zip(names, graphs, strict=True)]


def _graph(name: str, graph: WatchedGraph, fusions: Mapping[str, str]) -> Graph:
    total = sum(graph.seconds)
    steps = tuple(
        GraphStep(
            step.name,
            fusions.get(fingerprint(step.executable.fusion)) if step.executable else None,
            step.reason,
            step.operands,
            step.results,
            *step.where,
            graph.seconds[number] if total else None,
            graph.seconds[number] / total if total else None,
        )
        for number, step in enumerate(graph.steps)
    )
    facts = graph.summary, graph.calls, graph.arguments, total or None
    return Graph(name, graph.kind, *facts, steps, tuple(graph.notes))


@dataclass(frozen=True)
class Row:
    """Steps that are alike, as those of repeated layers are."""

    first: GraphStep
    count: int
    seconds: float
    share: float

    @property
    def runner(self) -> str:
        step = self.first
        return f"PyTorch: {step.reason}" if step.reason else f"fusion {step.fusion or ''}".strip()

    @property
    def place(self) -> str:
        return f"{os.path.basename(self.first.path)}:{self.first.line}" if self.first.line else ""


def rows_of(graph: Graph) -> list[Row]:
    """The slowest first."""
    alike: dict[object, list[GraphStep]] = {}
    for s in graph.steps:
        alike.setdefault((s.name, s.fusion, s.reason, s.results, s.path, s.line), []).append(s)
    rows = (
        Row(steps[0], len(steps), *(sum(vars(s)[k] or 0 for s in steps) for k in _FIGURES))
        for steps in alike.values()
    )
    return sorted(rows, key=lambda row: -row.seconds)


_FIGURES = ("seconds", "share")


def graph_facts(graph: Graph) -> list[str]:
    facts = [f"{graph.summary}. The script called it {words.count(graph.calls, 'time')}."]
    if graph.seconds:
        fused = sum(step.share or 0 for step in graph.steps if not step.reason)
        facts += [
            f"A warm call takes {words.duration(graph.seconds)}: {fused:.0%} in fusions, and "
            f"{1 - fused:.0%} in PyTorch.",
            f"It was timed on {words.some(graph.arguments) or 'no tensors'}.",
        ]
    return [*facts, *graph.notes]
