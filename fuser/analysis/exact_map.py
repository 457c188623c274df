"""The exact map: which axes the program forces to have one extent, and which one speaks for them.

docs/exact-map.md gives the rules, with examples.
"""

from __future__ import annotations

import enum
import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import networkx as nx

from fuser.errors import SourceLine
from fuser.ir.domains import IterDomain
from fuser.ir.nodes import Fusion, Input, Scatter, TensorView
from fuser.ir.printer import op_name
from fuser.ir.rewrite import axes_of
from fuser.ir.scalars import Constant, Scalar, ScalarOp, operands_of, walk


class Rule(enum.Enum):
    """Why an axis represents its group."""

    CONSTANT = "its extent is a constant"
    INPUT = "it is an axis of an input"
    SIMPLEST = "its extent is defined by the fewest expressions"
    NAME = "it has the smallest name"


class Member(NamedTuple):
    tensor: TensorView
    axis: IterDomain


class Pairing(NamedTuple):
    """`op`, at the user's line `where`, needs the two axes to have one extent."""

    first: Member
    second: Member
    op: str
    where: SourceLine


@dataclass(frozen=True)
class Group:
    # In the order of their axes' names.
    members: tuple[Member, ...]
    representative: Member
    rule: Rule


@dataclass(frozen=True)
class ExactMap:
    # Nodes are axes, with the attribute `tensor`. Edges have `op` and `where`.
    graph: nx.Graph[IterDomain]
    groups: tuple[Group, ...]
    # For each dynamic extent that gives way, its group's. Parts of that one may give way in turn.
    substitution: dict[Scalar, Scalar]


def pairings(fusion: Fusion) -> Iterator[Pairing]:
    """Every two axes that must have equal extents, producers first.

    This is the one source of both the map's edges and the checks that justify them.
    """
    for tensor in fusion.tensors():
        name = op_name(tensor)
        for number, theirs, ours in tensor.paired_axes():
            operand = tensor.operands[number]
            assert isinstance(operand, TensorView)
            if ours.is_broadcast or not theirs.is_broadcast:
                yield Pairing(Member(operand, theirs), Member(tensor, ours), name, tensor.where)
        if isinstance(tensor.op, Scatter):
            _, index, values = tensor.operands
            if isinstance(index, TensorView) and isinstance(values, TensorView):
                yield from _alike(index, values, name, tensor.where)
    for write in fusion.writes:
        yield from _alike(write.tensor, write.target, "an in-place output", write.tensor.where)


def _alike(a: TensorView, b: TensorView, op: str, where: SourceLine) -> Iterator[Pairing]:
    for first, second in zip(a.logical, b.logical, strict=True):
        yield Pairing(Member(a, first), Member(b, second), op, where)


def exact_map(fusion: Fusion, representative: str = "simplest") -> ExactMap:
    """Map a concretized fusion. With `representative="name"`, simplicity counts for nothing."""
    members = [Member(tensor, axis) for tensor in fusion.tensors() for axis in axes_of(tensor)]
    members.sort(key=lambda member: member.axis.name)
    scalars = walk(member.axis.extent for member in members)
    dynamic: set[Scalar] = set()
    for scalar in scalars:
        is_unknown = not isinstance(scalar, Constant | ScalarOp)
        if is_unknown or not dynamic.isdisjoint(operands_of(scalar)):
            dynamic.add(scalar)

    graph = _connect(fusion, members, scalars, dynamic)
    component = {axis: n for n, axes in enumerate(nx.connected_components(graph)) for axis in axes}
    parts: dict[int, list[Member]] = defaultdict(list)
    for member in members:
        parts[component[member.axis]].append(member)

    groups = _choose(list(parts.values()), scalars, dynamic, representative == "name")
    substitution = {
        axis.extent: group.representative.axis.extent
        for group in groups
        for _, axis in group.members
        if axis.extent in dynamic and axis.extent is not group.representative.axis.extent
    }
    return ExactMap(graph, groups, substitution)


def _connect(
    fusion: Fusion, members: list[Member], scalars: list[Scalar], dynamic: set[Scalar]
) -> nx.Graph[IterDomain]:
    graph: nx.Graph[IterDomain] = nx.Graph()
    graph.add_nodes_from((axis, {"tensor": tensor}) for tensor, axis in members)
    linked: nx.utils.UnionFind[IterDomain] = nx.utils.UnionFind()
    equal: nx.utils.UnionFind[Scalar] = nx.utils.UnionFind()

    def link(first: IterDomain, second: IterDomain, op: str, where: SourceLine) -> None:
        graph.add_edge(first, second, op=op, where=where)
        if linked[first] is not linked[second]:
            linked.union(first, second)
        if first.extent is not second.extent:
            equal.union(first.extent, second.extent)

    def infer(first: Member, second: Member, reason: str) -> None:
        if linked[first.axis] is not linked[second.axis]:
            link(
                first.axis, second.axis, f"{op_name(second.tensor)} ({reason})", second.tensor.where
            )

    for first, second, op, where in pairings(fusion):
        if first.axis.is_broadcast == second.axis.is_broadcast:
            link(first.axis, second.axis, op, where)

    holders: dict[Scalar, Member] = {}
    for member in members:
        if member.axis.extent in dynamic and not member.axis.is_broadcast:
            infer(holders.setdefault(member.axis.extent, member), member, "same extent")

    # Equal transforms of mapped axes give extents that are one op of equal operands. Only that
    # direction holds: at size 0, a * b == c * b does not make a and c equal.
    ops = [scalar for scalar in scalars if isinstance(scalar, ScalarOp) and scalar in dynamic]
    changed = True
    while changed:
        changed = False
        seen: dict[object, Scalar] = {}
        held: dict[object, Member] = {}
        for scalar in ops:
            key = (scalar.op, scalar.dtype, *(equal[operand] for operand in scalar.operands))
            twin = seen.setdefault(key, scalar)
            if equal[twin] is not equal[scalar]:
                equal.union(twin, scalar)
                changed = True
            if holder := holders.get(scalar):
                infer(held.setdefault(key, holder), holder, "equal transforms")
    return graph


def _count_definitions(scalars: list[Scalar]) -> dict[Scalar, int]:
    """How many distinct ops define each scalar. Bit sets keep long chains cheap."""
    parts: dict[Scalar, int] = {}
    for number, scalar in enumerate(scalars):
        parts[scalar] = 1 << number if isinstance(scalar, ScalarOp) else 0
        for operand in operands_of(scalar):
            parts[scalar] |= parts[operand]
    return {scalar: bits.bit_count() for scalar, bits in parts.items()}


def _choose(
    groups: Sequence[list[Member]], scalars: list[Scalar], dynamic: set[Scalar], by_name: bool
) -> tuple[Group, ...]:
    """Give each group its best member.

    A member stands only once the groups of its extent's parts have chosen. That keeps the
    substitution acyclic even by name alone, where `i0` might else give way to `ceilDiv(i0, 1)`.
    """
    counts = _count_definitions(scalars)
    last = Rule.NAME if by_name else Rule.SIMPLEST
    rules = (Rule.CONSTANT, Rule.INPUT, last)

    def rank(member: Member) -> tuple[int, int, int]:
        extent = member.axis.extent
        kind = 0 if extent not in dynamic else 1 if isinstance(member.tensor.op, Input) else 2
        return kind, 0 if by_name else counts[extent], member.axis.name

    standing: dict[Scalar, list[tuple[tuple[int, int, int], int, int]]] = defaultdict(list)
    for number, members in enumerate(groups):
        for place, member in enumerate(members):
            standing[member.axis.extent].append((rank(member), number, place))
    users: dict[Scalar, list[Scalar]] = defaultdict(list)
    for scalar in scalars:
        for operand in operands_of(scalar):
            users[operand].append(scalar)

    waiting = {scalar: len(operands_of(scalar)) for scalar in scalars}
    ready = [scalar for scalar in scalars if not waiting[scalar]]
    candidates: list[tuple[tuple[int, int, int], int, int]] = []
    chosen: dict[int, Group] = {}

    def settle(scalar: Scalar) -> None:
        for user in users.pop(scalar, ()):
            waiting[user] -= 1
            if not waiting[user]:
                ready.append(user)

    while ready or candidates:
        if ready:
            scalar = ready.pop()
            for candidate in standing.get(scalar, ()):
                heapq.heappush(candidates, candidate)
            if scalar not in standing or scalar not in dynamic:
                settle(scalar)
            continue
        (kind, _, _), number, place = heapq.heappop(candidates)
        if number not in chosen:
            members = groups[number]
            chosen[number] = Group(tuple(members), members[place], rules[kind])
            for member in members:
                settle(member.axis.extent)
    return tuple(chosen[number] for number in range(len(groups)))
