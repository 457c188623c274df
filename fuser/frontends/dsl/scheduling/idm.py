"""`IdModel`: which axes of a fusion are the same, in one of several senses."""

from __future__ import annotations

from collections.abc import Iterator

from fuser.errors import DefinitionError
from fuser.frontends.dsl.fusion_view import FusionView
from fuser.frontends.dsl.loops.axes import IterDomain, format_axis
from fuser.frontends.dsl.loops.kinds import IdMappingMode
from fuser.frontends.dsl.loops.spreading import match
from fuser.frontends.dsl.loops.tensors import Tensors
from fuser.graphs import UnionFind
from fuser.ir import domains
from fuser.ir.builder import user_line
from fuser.ir.domains import Merge, Resize, Split, Transform
from fuser.ir.rewrite import consumed, produced
from fuser.ir.scalars import ONE

Pair = tuple[domains.IterDomain, domains.IterDomain]


class DisjointValSets:
    def __init__(self, names: dict[domains.IterDomain, str]) -> None:
        self._names, self._sets = names, UnionFind[domains.IterDomain]()

    def _axis(self, axis: IterDomain) -> domains.IterDomain:
        if not isinstance(axis, IterDomain) or axis._axis not in self._names:
            raise DefinitionError(f"{user_line()}: {axis!r} was no axis when the graph was built.")
        return axis._axis

    def strict_are_mapped(self, a: IterDomain, b: IterDomain) -> bool:
        return self._sets[self._axis(a)] is self._sets[self._axis(b)]

    def __repr__(self) -> str:
        groups: dict[domains.IterDomain, list[str]] = {}
        for axis, name in self._names.items():
            groups.setdefault(self._sets[axis], []).append(name)
        return "\n".join(f"{{{', '.join(names)}}}" for names in groups.values())


class ValGraph:
    def __init__(self, graph: FusionView, mode: IdMappingMode) -> None:
        tensors, self._mode = graph._recording.tensors, mode
        self._tensors, self._steps = tensors, list[Transform]()
        names = {}
        for loops in tensors.readers():
            steps = [*loops.fixed, *loops.transforms]
            made = (axis for step in steps for axis in produced(step))
            for axis in (*loops.root, *made, *loops.base):
                names[axis] = f"{loops.label}.{format_axis(loops, axis)}"
            self._steps += steps
        self._sets = DisjointValSets(names)
        for a, b in _loop_pairs(tensors) if mode == "loop" else self._pairs(graph):
            self._sets._sets.union(a, b)
        self._close()

    def _pairs(self, graph: FusionView) -> Iterator[Pair]:
        from fuser.analysis.exact_map import pairings  # too slow to import with `fuser`

        nodes = self._tensors.builder._tensors
        axes = {axis.name: axis for node in nodes for axis in (*node.root, *node.logical)}
        for first, second, *_ in pairings(graph._fusion):
            yield axes[first.axis.name], axes[second.axis.name]
        stretches = self._mode in ("broadcast", "permissive")
        for edge in self._tensors.edges():
            pairs = edge.pairs.items()
            yield from (
                (a, b) for a, b in pairs if stretches or b.is_broadcast or not a.is_broadcast
            )
        for step in self._steps if self._mode in ("almost_exact", "permissive") else ():
            if isinstance(step, Split) and ONE in (step.outer.extent, step.inner.extent):
                yield step.source, step.outer if step.inner.extent is ONE else step.inner
            elif isinstance(step, Merge) and ONE in (step.outer.extent, step.inner.extent):
                yield step.result, step.outer if step.inner.extent is ONE else step.inner

    def _close(self) -> None:
        """Equal transforms of mapped axes give mapped axes."""
        sets, is_done = self._sets._sets, self._mode == "loop"
        while not is_done:
            firsts: dict[object, Transform] = {}
            is_done = True
            for step in self._steps:
                how: object = self._tensors.factor(step) if isinstance(step, Split) else None
                if isinstance(step, Resize):
                    how = step.start, step.step, step.result.extent
                first = firsts.setdefault((how, *(sets[a] for a in consumed(step))), step)
                for a, b in zip(produced(first), produced(step), strict=True):
                    is_done &= sets[a] is sets[b]
                    sets.union(a, b)

    def disjoint_val_sets(self) -> DisjointValSets:
        return self._sets

    def map_vals(self, a: IterDomain, b: IterDomain) -> None:
        """Join two axes in this graph alone. Nothing that is compiled changes."""
        self._sets._sets.union(self._sets._axis(a), self._sets._axis(b))
        self._close()

    def __repr__(self) -> str:
        return f"The {self._mode} graph:\n{self._sets}"


def _loop_pairs(tensors: Tensors) -> Iterator[Pair]:
    for edge in tensors.edges():
        shared = edge.producer.leaves[: 0 if edge.producer.is_input else edge.producer.inlined]
        yield from ((a, b) for a, b in match(tensors, edge).leaves.items() if a in shared)


class IdModel:
    def __init__(self, fusion: FusionView, *args: object, **kwargs: object) -> None:
        """nvFuser's other arguments say when graphs are built, and have no effect."""
        self._fusion, self._graphs = fusion, dict[IdMappingMode, ValGraph]()

    def maybe_build_graph(self, mode: IdMappingMode) -> ValGraph:
        mode = IdMappingMode(mode)
        if mode not in self._graphs:
            self._graphs[mode] = ValGraph(self._fusion, mode)
        return self._graphs[mode]

    def __repr__(self) -> str:
        return "\n".join(["IdModel", *map(repr, self._graphs.values())])
