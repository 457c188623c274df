"""Carry one tensor's transforms to its neighbours, and on through the graph."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Container, Mapping
from typing import NamedTuple

from fuser.frontends.dsl.loops.tensors import Loops, Read, Tensors, applied, has_no_loops
from fuser.graphs import postorder
from fuser.ir.directions import BLOCK, GRID
from fuser.ir.domains import IterDomain, Merge, Resize, Split, Transform
from fuser.ir.rewrite import consumed, produced


class Likeness(NamedTuple):
    """The loops that a tensor would have if it followed a reference. Those that it has already
    keep their axes."""

    transforms: list[Split | Merge]
    leaves: list[IterDomain]
    # The reference's leaf for each leaf that has one.
    origins: dict[IterDomain, IterDomain]


def likeness_of(loops: Loops, position: int | None = None) -> Likeness:
    """Its own loops, or only the first few."""
    leaves = loops.leaves[:position]
    needed = set().union(*map(loops.lineage, leaves))
    transforms = [step for step in loops.transforms if not needed.isdisjoint(produced(step))]
    return Likeness(transforms, leaves, {leaf: leaf for leaf in leaves})


def carry(
    tensors: Tensors,
    source: Loops,
    like: Likeness,
    pairs: Mapping[IterDomain, IterDomain],
    target: Loops,
) -> Likeness:
    """A merge with an axis that the target lacks leaves the other axis as it is."""

    def key(step: Transform, axes: tuple[IterDomain, ...]) -> object:
        return axes, tensors.factor(step) if isinstance(step, Split) else None

    resized = {step.source: step.result for step in target.fixed if isinstance(step, Resize)}
    known = {theirs: resized.get(ours, ours) for theirs, ours in pairs.items()}
    fixed = {key(step, consumed(step)): step for step in target.fixed}
    existing = {key(step, consumed(step)): step for step in target.transforms}
    leaves, transforms, reduced = list(target.base), [], set(target.reduced)
    for step in [*source.fixed, *like.transforms]:
        axes = tuple(known[axis] for axis in consumed(step) if axis in known)
        if isinstance(step, Resize) or len(axes) < len(consumed(step)):
            known.update(zip(produced(step), axes, strict=False))
        elif same := fixed.get(key(step, axes)):
            known.update(zip(produced(step), produced(same), strict=True))
        elif {*axes} <= {*leaves} and len({a in reduced for a in axes if not a.is_broadcast}) < 2:
            if len({*axes}) < len(axes):
                continue
            made = existing.get(key(step, axes))
            if made is None and isinstance(step, Split):
                made = tensors.split(axes[0], *tensors.factor(step))
            made = made or tensors.merge(*axes)
            known.update(zip(produced(step), produced(made), strict=True))
            reduced.update(() if reduced.isdisjoint(axes) else produced(made))
            leaves = applied(leaves, made)
            transforms.append(made)
    alike = {known[leaf]: leaf for leaf in like.leaves if known.get(leaf) in leaves}
    origins = {
        ours: like.origins[theirs] for ours, theirs in alike.items() if theirs in like.origins
    }
    return Likeness(transforms, [*alike, *(leaf for leaf in leaves if leaf not in alike)], origins)


def spread(
    tensors: Tensors,
    reference: Loops,
    position: int | None = None,
    within: Container[Loops] | None = None,
) -> dict[Loops, Likeness]:
    """Each tensor follows the way from the reference on which the fewest axes are lost."""
    ways: dict[Loops, list[tuple[Loops, dict[IterDomain, IterDomain]]]] = {}
    for producer, reader, pairs in tensors.edges():
        ways.setdefault(producer, []).append((reader, pairs))
        ways.setdefault(reader, []).append((producer, {b: a for a, b in pairs.items()}))
    found: dict[Loops, Likeness] = {}
    order = itertools.count()
    pending: list[tuple[int, int, Loops, Loops, dict[IterDomain, IterDomain]]] = []

    def reach(loops: Loops, like: Likeness, loss: int) -> None:
        found[loops] = like
        for other, pairs in ways.get(loops, ()):
            lost = max(len(loops.root), len(loops.base)) - len(pairs)
            lost += sum(a.is_broadcast and not b.is_broadcast for a, b in pairs.items())
            heapq.heappush(pending, (loss + lost, next(order), other, loops, pairs))

    reach(reference, likeness_of(reference, position), 0)
    while pending:
        loss, _, loops, source, pairs = heapq.heappop(pending)
        is_open = loops not in found and (within is None or loops in within)
        if is_open and pairs and not has_no_loops(loops.node):
            reach(loops, carry(tensors, source, found[source], pairs, loops), loss)
    del found[reference]
    return found


class Match(NamedTuple):
    """How a tensor's loops compare with a reader's."""

    # The reader's leaf for each of the tensor's that has one.
    leaves: dict[IterDomain, IterDomain]
    # How many of its first loops are the reader's, in the same order, and whether all are.
    common: int
    is_whole: bool


def match(tensors: Tensors, edge: Read) -> Match:
    producer, reader, pairs = edge
    like = carry(tensors, reader, likeness_of(reader), {b: a for a, b in pairs.items()}, producer)
    leaves = {ours: theirs for ours, theirs in like.origins.items() if ours in producer.leaves}

    def is_ordered(leaf: IterDomain) -> bool:
        kinds = {producer.kind(leaf), reader.kind(like.origins.get(leaf, leaf))}
        return not leaf.is_broadcast and kinds.isdisjoint(GRID + BLOCK)

    theirs = [leaf for leaf in like.leaves if leaf in like.origins and is_ordered(leaf)]
    common, is_whole = 0, True
    for number, leaf in enumerate(producer.leaves):
        if leaf.is_broadcast or producer.lineage(leaf).isdisjoint(pairs):
            common += leaf.is_broadcast and common == number
            continue
        kinds = {producer.kind(leaf), reader.kind(leaves.get(leaf, leaf))}
        is_same = leaf in leaves and (len(kinds - {"serial"}) < 2 or kinds.isdisjoint(GRID + BLOCK))
        is_same = is_same and (not is_ordered(leaf) or theirs.pop(0) is leaf)
        common += is_same and common == number
        is_whole &= is_same
        if not is_same:
            break
    return Match(leaves, common, is_whole)


def read_twice(readers: Mapping[Loops, list[Read]], loops: Loops) -> set[IterDomain]:
    """Its axes that are reduced, and read again along with the result."""
    if len({edge.reader for edge in readers[loops]}) < 2:
        return set()

    def onward(at: tuple[Loops, IterDomain]) -> list[tuple[Loops, IterDomain]]:
        return [(e.reader, e.pairs[at[1]]) for e in readers[at[0]] if at[1] in e.pairs]

    found = set()
    for axis in loops.base:
        places = postorder([(loops, axis)], onward)
        holders = {tensor for tensor, own in places if not own.is_broadcast}
        for tensor, own in places:
            if own.is_reduction and tensor is not loops:
                after = postorder([tensor], lambda t: [edge.reader for edge in readers[t]])
                found |= {axis} if len(holders.intersection(after)) > 1 else set()
    return found
