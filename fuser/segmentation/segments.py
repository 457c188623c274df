"""Join anchors into segments, greedily, and put the segments in an order that can run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fuser.analysis.assumptions import Assumptions
from fuser.analysis.indexing import is_unit
from fuser.ir.nodes import Call, Cat, TensorView
from fuser.ir.scalars import ZERO, Opaque, ScalarOp, apply, rewriter
from fuser.ir.sizes import times
from fuser.segmentation.anchors import Anchor, Read, describe_anchor
from fuser.segmentation.groups import Group, Kind, LaterPass, Refusal, alone, join, paired_by
from fuser.segmentation.products import check_products
from fuser.segmentation.storage import Location, Storage

# These two keep segmentation linear in the size of the program.
MAX_SEGMENTS_BETWEEN = 128
MAX_SIBLINGS = 4


@dataclass(frozen=True)
class Segment:
    """One kernel or library call."""

    group: Group
    # Each anchor comes after those that it reads.
    anchors: tuple[Anchor, ...]
    inputs: tuple[TensorView, ...]
    outputs: tuple[TensorView, ...]
    # For a kernel that passes over its columns more than once: the same work as kernels of one
    # pass, which run in its place if the columns are too long for the caches.
    stages: tuple[Segment, ...] = ()


class Cut(NamedTuple):
    """`consumer` reads `producer` from memory, because of `reason`."""

    producer: TensorView
    consumer: TensorView
    reason: str


class _Link(NamedTuple):
    """Two anchors that would gain from sharing loops, with the axes that they have in common."""

    first: Anchor
    second: Anchor
    pairs: dict[int, int]
    reads: bool


@dataclass(eq=False)
class _Node:
    group: Group
    position: int
    before: dict[_Node, None] = field(default_factory=dict)
    after: dict[_Node, None] = field(default_factory=dict)


def segment(
    anchors: Mapping[TensorView, Anchor],
    storage: Storage,
    assume: Assumptions | None = None,
    check: Callable[[Group], None] | None = None,
) -> tuple[list[Segment], list[Cut]]:
    """`check` may refuse a group."""
    nodes = _nodes(anchors)
    columns = {anchor for anchor, node in nodes.items() if node.group.kind is Kind.COLUMNS}
    links = list(_links(anchors))
    refusals: dict[tuple[Anchor, Anchor], Refusal] = {}

    def try_to_join(link: _Link, one_pass: bool) -> None:
        first, second = nodes[link.first], nodes[link.second]
        if first is not second:
            try:
                group = join(
                    first.group, second.group, *link[:3], one_pass, assume or Assumptions()
                )
                if assume:
                    check_products(group, assume)
                if check:
                    check(group)
                nodes.update(dict.fromkeys(group.anchors, _merge(first, second, group)))
            except Refusal as refusal:
                refusals.setdefault((link.first, link.second), refusal)

    def segments() -> tuple[list[Segment], list[Cut]]:
        cuts = {
            Cut(first.tensor, second.tensor, str(refusals[first, second])): None
            for first, second, _, reads in links
            if reads and nodes[first] is not nodes[second]
        }
        stored = {*storage.outputs, *(cut.producer for cut in cuts)}
        members: dict[_Node, list[Anchor]] = {}
        for anchor in anchors.values():
            members.setdefault(nodes[anchor], []).append(anchor)
        ordered = sorted(members, key=lambda node: node.position)
        return [make_segment(node.group, members[node], stored) for node in ordered], list(cuts)

    def turn(link: _Link) -> tuple[bool, bool]:
        """Column reductions come last, so that they find whole row loops to run beside. What
        follows from a contraction comes first, since its rows are the dearest to store."""
        is_column = link.first in columns or link.second in columns
        return is_column, not (link.reads and link.first.tensor in following)

    following: set[TensorView] = set()
    for tensor, anchor in anchors.items():
        if anchor.is_product or any(read.tensor in following for read in anchor.reads):
            following.add(tensor)
    for link in sorted(links, key=turn):
        try_to_join(link, one_pass=True)
    stages, cuts = segments()
    later = [
        link for link in links if isinstance(refusals.get((link.first, link.second)), LaterPass)
    ]
    for link in later:
        try_to_join(link, one_pass=False)
    joined, cuts = segments() if later else (stages, cuts)

    stages_of: dict[Group, list[Segment]] = {}
    for stage in stages:
        stages_of.setdefault(nodes[stage.anchors[0]].group, []).append(stage)
    result: list[Segment] = []
    for each in joined:
        if each.group.kind is Kind.CAT:
            result += _pieces(each.anchors[0].tensor, anchors, storage)
        else:
            own = stages_of[each.group]
            result.append(replace(each, stages=tuple(own)) if len(own) > 1 else each)
    return result, cuts


def _pieces(
    cat: TensorView, anchors: Mapping[TensorView, Anchor], storage: Storage
) -> Iterator[Segment]:
    """Compute each piece of a cat straight into its slice of the result.

    Sums of the pieces' sizes are opaque, so that pieces which are alike share a kernel.
    """
    assert isinstance(cat.op, Cat)
    whole, start = storage.locations[cat], ZERO
    total = cat.shape[cat.op.dim]
    hidden = Opaque(total.dtype, "total", total) if isinstance(total, ScalarOp) else total
    strides = tuple(map(rewriter(lambda s: hidden if s is total else s), whole.layout.strides))
    for piece in cat.producers:
        copy = storage.copy(piece)
        offset = apply("add", whole.layout.offset, times(start, whole.layout.strides[cat.op.dim]))
        layout = replace(
            whole.layout, strides=strides, offset=Opaque(offset.dtype, "start", offset)
        )
        storage.locations[copy] = Location(whole.allocation, piece.shape, layout)
        anchor = describe_anchor(copy, anchors, storage)
        yield make_segment(alone(anchor), [anchor], {copy})
        start = apply("add", start, piece.shape[cat.op.dim])


def make_segment(group: Group, anchors: list[Anchor], stored: set[TensorView]) -> Segment:
    own = dict.fromkeys(anchor.tensor for anchor in anchors)
    inputs = {read.tensor: None for a in anchors for read in a.reads if read.tensor not in own}
    outputs = tuple(tensor for tensor in own if tensor in stored)
    return Segment(group, tuple(anchors), tuple(inputs), outputs)


def _nodes(anchors: Mapping[TensorView, Anchor]) -> dict[Anchor, _Node]:
    nodes: dict[Anchor, _Node] = {}
    calls: dict[object, _Node] = {}
    for position, anchor in enumerate(anchors.values()):
        node = _Node(alone(anchor), position)
        if isinstance(op := anchor.tensor.op, Call):
            # The results of one call are one step.
            shared = calls.setdefault(anchor.tensor.site, node)
            if all(other.tensor.op != op for other in shared.group.outer):
                shared.group.outer[anchor] = anchor.order
                node = shared
        nodes[anchor] = node
        for read in anchor.reads:
            if read.tensor in anchors:
                producer = nodes[anchors[read.tensor]]
                node.before[producer] = producer.after[node] = None
    return nodes


def _links(anchors: Mapping[TensorView, Anchor]) -> Iterator[_Link]:
    readers: dict[TensorView, list[tuple[Anchor, Read]]] = {}
    for anchor in anchors.values():
        for read in reversed(anchor.reads):
            if producer := anchors.get(read.tensor):
                yield _Link(producer, anchor, paired_by(read, producer), True)
        for read in () if anchor.is_product else anchor.reads:
            wide = sum(not is_unit(axis) for axis in read.tensor.logical)
            if read.plain and wide == len(anchor.order):
                siblings = readers.setdefault(read.tensor, [])
                for sibling, its_read in reversed(siblings[-MAX_SIBLINGS:]):
                    axes = zip(its_read.axes, read.axes, strict=True)
                    pairs = {a: b for a, b in axes if a is not None and b is not None}
                    yield _Link(sibling, anchor, pairs, False)
                siblings.append((anchor, read))


def _merge(first: _Node, second: _Node, group: Group) -> _Node:
    """Make two nodes one, moving only the nodes between them to keep the order topological."""
    early, late = sorted((first, second), key=lambda node: node.position)
    following = _between(early, early, late, lambda node: node.after)
    if any(late in node.after for node in following):
        raise Refusal("a path between them passes through another kernel")
    preceding = _between(late, early, late, lambda node: node.before)

    slots = sorted(node.position for node in (*preceding, early, late, *following))
    del slots[len(preceding) + 1]
    for node, slot in zip((*preceding, early, *following), slots, strict=True):
        node.position = slot
    early.group = group
    for node in late.before:
        del node.after[late]
        if node is not early:
            node.after[early] = early.before[node] = None
    for node in late.after:
        del node.before[late]
        node.before[early] = early.after[node] = None
    return early


def _between(
    start: _Node, early: _Node, late: _Node, neighbours: Callable[[_Node], dict[_Node, None]]
) -> list[_Node]:
    found: dict[_Node, None] = {}
    pending = [start]
    while pending:
        for node in neighbours(pending.pop()):
            if early.position < node.position < late.position and node not in found:
                found[node] = None
                pending.append(node)
        if len(found) > MAX_SEGMENTS_BETWEEN:
            raise Refusal("they lie too far apart in the program")
    return sorted(found, key=lambda node: node.position)
