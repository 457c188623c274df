"""What became of one graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch.fx import Node

from fuser.errors import SourceLine
from fuser.frontends.torch_backend import fakes
from fuser.frontends.torch_backend.partition import Step
from fuser.frontends.torch_backend.support import Support, wrapped_op
from fuser.frontends.torch_backend.translation import FusedPart


class Stayed(NamedTuple):
    op: str
    reason: str
    calls: int
    # The user's line of the first of them. None if all the code that led there is PyTorch's.
    where: str | None

    def __str__(self) -> str:
        place = f" ({self.where})" if self.where else ""
        return f"{self.calls:6} × {self.op} stayed: {self.reason}{place}"


@dataclass(frozen=True)
class GraphReport:
    # inference, forward or backward.
    kind: str
    # Views, factories and arithmetic on sizes count as neither fused nor stayed.
    fused: int
    stayed: tuple[Stayed, ...]
    fusions: int
    distinct_fusions: int
    # The Python that runs the graph.
    source: str
    # What made the graph slower than it could be.
    notes: tuple[str, ...] = ()

    @property
    def ops(self) -> int:
        return self.fused + sum(each.calls for each in self.stayed)

    @property
    def share(self) -> float:
        return self.fused / self.ops if self.ops else 1.0

    @property
    def summary(self) -> str:
        return (
            f"{self.fused} of {self.ops} ops fused ({self.share:.0%}); "
            f"fusions: {self.fusions}, distinct: {self.distinct_fusions}"
        )

    def __str__(self) -> str:
        summary = f"{self.kind} graph: {self.summary}"
        return "\n".join([summary, *map(str, self.stayed), *self.notes])


def make_report(
    kind: str, support: Support, steps: Sequence[Step], distinct: int, source: str
) -> GraphReport:
    regions = [step for step in steps if isinstance(step, FusedPart)]
    computed = filter(support.is_computed, support.kinds)
    fused = sum(not fakes.is_getitem(node) and node not in support.parts for node in computed)
    fused += sum(len(region.writes) for region in regions)
    counts: Counter[tuple[str, str]] = Counter()
    places: dict[tuple[str, str], str | None] = {}
    for step in steps:
        if isinstance(step, Node) and step in support.reasons:
            key = name_of(support.parts.get(step, step)), support.reasons[step]
            counts[key] += 1
            line = line_of(step)
            places.setdefault(key, None if line is fakes.NO_LINE else str(line))
    stayed = tuple(Stayed(*key, count, places[key]) for key, count in counts.most_common())
    return GraphReport(kind, fused, stayed, len(regions), distinct, source, tuple(support.notes))


def line_of(*nodes: Node) -> SourceLine:
    """That of the first which has one. A higher-order op leaves its line to its results."""
    asked = (each for node in nodes for each in (node, *filter(fakes.is_getitem, node.users)))
    lines = map(fakes.user_line, asked)
    return next((line for line in lines if line is not fakes.NO_LINE), fakes.NO_LINE)


def name_of(node: Node) -> str:
    return str(wrapped_op(node)).removesuffix(".default")
