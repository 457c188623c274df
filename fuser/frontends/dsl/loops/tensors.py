"""The loops of each tensor of a definition, and the graph that caches and `rfactor` add to."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

from fuser.errors import ScheduleError
from fuser.graphs import postorder
from fuser.ir import nodes
from fuser.ir.builder import Builder
from fuser.ir.domains import AxisKind, IterDomain, Merge, Split, Transform
from fuser.ir.rewrite import consumed, produced
from fuser.ir.scalars import Scalar
from fuser.ir.sizes import ceil_div, times

MOST_TRANSFORMS = 64


@dataclass(eq=False)
class Loops:
    """The loops of a tensor, or of a partial result of one."""

    node: nodes.TensorView
    label: str
    # The axes that pair with its operands', and what is fixed between those and `base`.
    root: list[IterDomain]
    fixed: list[Transform]
    # What the user's transforms start from, and those of them that it reduces.
    base: list[IterDomain]
    reduced: set[IterDomain]
    leaves: list[IterDomain]
    transforms: list[Split | Merge] = field(default_factory=list)
    kinds: dict[IterDomain, str] = field(default_factory=dict)
    # The call that last shaped its loops, and those that gave axes their kinds.
    call: str = ""
    calls: dict[IterDomain, str] = field(default_factory=dict)
    # The call that named it, until another takes it for a reference.
    unspread: str = ""
    is_named: bool = False
    memory: str = "local"
    # How many loops it shares with its readers, and whether that is just as many as can be.
    inlined: int = 0
    is_most_inlined: bool = False
    # The call that set one of those three.
    placed_by: str = ""
    is_cache: bool = False
    # What `rfactor` took from it.
    partial: Loops | None = None

    @property
    def is_input(self) -> bool:
        return isinstance(self.node.op, nodes.Input)

    def lineage(self, axis: IterDomain) -> set[IterDomain]:
        found = {axis}
        for step in reversed(self.transforms):
            if not found.isdisjoint(produced(step)):
                found.update(consumed(step))
        return found

    def reduces(self, axis: IterDomain) -> bool:
        return not self.reduced.isdisjoint(self.lineage(axis))

    def kind(self, axis: IterDomain) -> str:
        return self.kinds.get(axis, "serial")

    def name(self, axis: IterDomain) -> str:
        return f"axis {self.leaves.index(axis)} of {self.label}"

    def chain(self) -> list[Loops]:
        """Its partial results, and then itself."""
        return [*(self.partial.chain() if self.partial else ()), self]


class Read(NamedTuple):
    producer: Loops
    reader: Loops
    # Each of the producer's axes that lines up with a root axis of the reader.
    pairs: dict[IterDomain, IterDomain]


def has_no_loops(node: nodes.TensorView) -> bool:
    """Of the kind that a user can shape."""
    is_long_cat = isinstance(node.op, nodes.Cat) and len(node.operands) > 4
    return is_long_cat or isinstance(node.op, nodes.Call | nodes.Scatter | nodes.Given)


class Tensors:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        # The call that is being made, after the user's line.
        self.call = ""
        # By the name of the node.
        self.loops: dict[int, Loops] = {}
        # What a reader, or with None the outputs, takes in place of a tensor.
        self.redirects: dict[tuple[int | None, int], int] = {}
        # The outer parts of the splits whose factor is that part's extent.
        self.counted: set[IterDomain] = set()
        # What the user calls the tensors that their calls returned.
        self.labels: dict[int, str] = {}
        self.stride_orders: dict[int, tuple[int, ...]] = {}

    @property
    def is_touched(self) -> bool:
        touched = (each.call or each.memory != "local" for each in self.loops.values())
        return bool(self.redirects or self.stride_orders) or any(touched)

    def refuse(self, reason: str) -> NoReturn:
        raise ScheduleError(f"{self.call}: {reason}.", reason=reason)

    def of(self, node: nodes.TensorView) -> Loops:
        if node.name not in self.loops:
            base = list(node.root if isinstance(node.op, nodes.Reduce) else node.logical)
            reduced = {axis for axis in base if axis.is_reduction}
            label = self.labels.get(node.name, str(node))
            root, fixed = list(node.root), list(node.domain.transforms)
            self.loops[node.name] = Loops(node, label, root, fixed, base, reduced, list(base))
        return self.loops[node.name]

    def source(self, reader: int | None, name: int) -> int:
        while (reader, name) in self.redirects:
            name = self.redirects[reader, name]
        return name

    def edges(self) -> Iterator[Read]:
        every = self.builder._tensors
        for node in every:
            chain = self.of(node).chain()
            for partial, rest in itertools.pairwise(chain):
                yield Read(partial, rest, {axis: axis for axis in rest.base})
            pairs: dict[int, list[tuple[IterDomain, IterDomain]]] = {}
            for number, theirs, ours in node.paired_axes():
                pairs.setdefault(number, []).append((theirs, ours))
            for number, operand in enumerate(node.operands):
                if isinstance(operand, nodes.TensorView):
                    actual = every[self.source(node.name, operand.name)]
                    same = dict(zip(operand.logical, actual.logical, strict=True))
                    lined_up = {same[theirs]: ours for theirs, ours in pairs.get(number, ())}
                    yield Read(self.of(actual), chain[0], lined_up)

    def readers(self) -> dict[Loops, list[Read]]:
        """For every tensor, producers first."""
        edges = list(self.edges())
        producers: dict[Loops, list[Loops]] = {}
        for edge in edges:
            producers.setdefault(edge.reader, []).append(edge.producer)
        every = [self.of(node) for node in self.builder._tensors]
        found: dict[Loops, list[Read]] = {
            loops: [] for loops in postorder(every, lambda loops: producers.get(loops, ()))
        }
        for edge in edges:
            found[edge.producer].append(edge)
        return found

    def insert_copy(self, node: nodes.TensorView, readers: Iterable[int | None]) -> Loops:
        copy = self.builder.pointwise("set", node)
        self.redirects |= {(reader, node.name): copy.name for reader in readers}
        return self.of(copy)

    def factor(self, split: Split) -> tuple[Scalar, bool]:
        """And whether it is the outer part's extent."""
        is_counted = split.outer in self.counted
        return (split.outer if is_counted else split.inner).extent, is_counted

    def split(self, axis: IterDomain, factor: Scalar, is_counted: bool) -> Split:
        extents = ceil_div(axis.extent, factor), factor
        kind = AxisKind.ITERATION if axis.kind is AxisKind.SYMBOLIC else axis.kind
        outer, inner = (self.builder.axis(e, kind) for e in extents[:: -1 if is_counted else 1])
        if is_counted:
            self.counted.add(outer)
        return Split(axis, outer, inner)

    def merge(self, outer: IterDomain, inner: IterDomain) -> Merge:
        kind = inner.kind if outer.is_broadcast else outer.kind
        kind = AxisKind.ITERATION if kind is AxisKind.SYMBOLIC else kind
        return Merge(outer, inner, self.builder.axis(times(outer.extent, inner.extent), kind))


def applied(leaves: list[IterDomain], step: Split | Merge) -> list[IterDomain]:
    """The results take the place of the outermost axis that the step consumes."""
    at = min(map(leaves.index, consumed(step)))
    rest = [leaf for leaf in leaves[at:] if leaf not in consumed(step)]
    return [*leaves[:at], *produced(step), *rest]
