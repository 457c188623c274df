"""The exact map: which axes the program forces to have one extent, and which one speaks for them.

docs/exact-map.md gives the rules, with examples.
"""

from __future__ import annotations

import enum
import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from fuser.errors import SourceLine
from fuser.graphs import UnionFind
from fuser.ir import flow
from fuser.ir.domains import IterDomain
from fuser.ir.nodes import Fusion, Input, Scatter, TensorView, Value
from fuser.ir.printer import op_name
from fuser.ir.rewrite import axes_of
from fuser.ir.scalars import Constant, Scalar, ScalarOp, apply, operands_of, variables_of, walk

if TYPE_CHECKING:
    import networkx as nx


BACK_EDGE = "the back edge of a loop"
_WRITE = "an in-place output"


class Reason(enum.Enum):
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
    # Its section, unless every call needs the two to be equal from the start.
    section: int | None = None


@dataclass(frozen=True)
class AxisGroup:
    # In the order of their axes' names.
    members: tuple[Member, ...]
    representative: Member
    rule: Reason


@dataclass(frozen=True)
class ExactMap:
    edges: tuple[Pairing, ...]
    groups: tuple[AxisGroup, ...]
    # For each dynamic extent that gives way, its group's. Parts of that one may give way in turn.
    substitution: dict[Scalar, Scalar]

    @cached_property
    def graph(self) -> nx.Graph[IterDomain]:
        """Nodes are axes, with the attribute `tensor`. Edges have `op` and `where`."""
        # Only here, because the import takes longer than compiling a kernel.
        import networkx as nx

        graph: nx.Graph[IterDomain] = nx.Graph()
        for group in self.groups:
            graph.add_nodes_from((axis, {"tensor": tensor}) for tensor, axis in group.members)
        for first, second, op, where, _ in self.edges:
            graph.add_edge(first.axis, second.axis, op=op, where=where)
        return graph


def pairings(fusion: Fusion) -> Iterator[Pairing]:
    """Every two axes that must have equal extents, producers first.

    This is the one source of both the map's edges and the checks that justify them.
    """
    if not fusion.flow:
        yield from _pairings(fusion)
        return
    last = fusion.flow[-1]
    assert isinstance(last, flow.Compute)
    for pairing in _pairings(fusion):
        section = max(fusion.section_of[member.tensor] for member in pairing[:2])
        if pairing.op == _WRITE:
            section = last.section
        is_settled = not any(variables_of(member.axis.extent) for member in pairing[:2])
        if is_settled and section not in fusion.nested_sections:
            yield pairing
        else:
            yield pairing._replace(section=section)
    for statement in flow.statements(fusion.flow):
        yield from _across(statement)


def _across(s: flow.Statement) -> Iterator[Pairing]:
    """The axes that a statement hands on. Those that may change size are not paired."""
    # Each pair of values, what links them, and the body at whose end they meet.
    links: list[tuple[Value, Value, str, flow.Flow]] = []
    resized: set[Value] = set()
    if isinstance(s, flow.Update):
        yield from _alike(s.base, s.result, "an assignment", s.result.where)
    if isinstance(s, flow.Loop):
        resized = {value for carry in s.carries for value in (carry.inner, carry.final)}
        for inner, initial, following, final in s.carries:
            links += [
                (initial, inner, "the start of a loop", s.body),
                (following, inner, BACK_EDGE, s.body),
                (inner, final, "the end of a loop", s.body),
            ]
    elif isinstance(s, flow.Branch):
        resized = {choice.final for choice in s.choices}
        for final, then, otherwise in s.choices:
            links += [
                (then, final, "a branch", s.then),
                (otherwise, final, "a branch", s.otherwise),
            ]
    else:
        return
    for first, second, op, body in links:
        last = body[-1]
        assert isinstance(last, flow.Compute)
        if isinstance(first, TensorView) and isinstance(second, TensorView):
            for pairing in _alike(first, second, op, s.where):
                if pairing.second.axis.extent not in resized:
                    yield pairing._replace(section=last.section)


def _pairings(fusion: Fusion) -> Iterator[Pairing]:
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
        yield from _alike(write.tensor, write.target, _WRITE, write.tensor.where)


def equality(pairing: Pairing) -> Scalar:
    return apply("eq", pairing.first.axis.extent, pairing.second.axis.extent)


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

    edges, linked = _connect(fusion, members, scalars, dynamic)
    parts: dict[IterDomain, list[Member]] = defaultdict(list)
    for member in members:
        parts[linked[member.axis]].append(member)

    groups = _choose(list(parts.values()), scalars, dynamic, representative == "name")
    substitution = {
        axis.extent: group.representative.axis.extent
        for group in groups
        for _, axis in group.members
        if axis.extent in dynamic and axis.extent is not group.representative.axis.extent
    }
    return ExactMap(tuple(edges), groups, substitution)


def _connect(
    fusion: Fusion, members: list[Member], scalars: list[Scalar], dynamic: set[Scalar]
) -> tuple[list[Pairing], UnionFind[IterDomain]]:
    edges: list[Pairing] = []
    linked: UnionFind[IterDomain] = UnionFind()
    equal: UnionFind[Scalar] = UnionFind()

    def link(edge: Pairing) -> None:
        edges.append(edge)
        linked.union(edge.first.axis, edge.second.axis)
        if edge.first.axis.extent is not edge.second.axis.extent:
            equal.union(edge.first.axis.extent, edge.second.axis.extent)

    def infer(first: Member, second: Member, reason: str) -> None:
        if linked[first.axis] is not linked[second.axis]:
            op = f"{op_name(second.tensor)} ({reason})"
            link(Pairing(first, second, op, second.tensor.where))

    # A call may never come to a pairing in a loop or a branch, so only a guard makes it certain.
    guarded = {guard.condition for guard in fusion.guards}
    for pairing in pairings(fusion):
        a, b = pairing.first.axis, pairing.second.axis
        is_certain = pairing.section is None or a.extent is b.extent or equality(pairing) in guarded
        if is_certain and a.is_broadcast == b.is_broadcast:
            link(pairing)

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
    return edges, linked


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
) -> tuple[AxisGroup, ...]:
    """Give each group its best member.

    A member stands only once the groups of its extent's parts have chosen. That keeps the
    substitution acyclic even by name alone, where `i0` might else give way to `ceilDiv(i0, 1)`.
    """
    counts = _count_definitions(scalars)
    last = Reason.NAME if by_name else Reason.SIMPLEST
    rules = (Reason.CONSTANT, Reason.INPUT, last)

    def rank(member: Member) -> tuple[int, int, int]:
        extent = member.axis.extent
        kind = 0 if extent not in dynamic else 1 if isinstance(member.tensor.op, Input) else 2
        return kind, 0 if by_name else counts[extent], member.axis.name

    standing: dict[Scalar, list[tuple[tuple[int, int, int], int, int]]] = defaultdict(list)
    for number, members in enumerate(groups):
        # They are in order of name, so of those that are alike only the first can win.
        firsts: dict[tuple[Scalar, type], int] = {}
        for place, (tensor, axis) in enumerate(members):
            firsts.setdefault((axis.extent, type(tensor.op)), place)
        for (extent, _), place in firsts.items():
            standing[extent].append((rank(members[place]), number, place))
    users: dict[Scalar, list[Scalar]] = defaultdict(list)
    for scalar in scalars:
        for operand in operands_of(scalar):
            users[operand].append(scalar)

    waiting = {scalar: len(operands_of(scalar)) for scalar in scalars}
    ready = [scalar for scalar in scalars if not waiting[scalar]]
    candidates: list[tuple[tuple[int, int, int], int, int]] = []
    chosen: dict[int, AxisGroup] = {}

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
            chosen[number] = AxisGroup(tuple(members), members[place], rules[kind])
            for member in members:
                settle(member.axis.extent)
    return tuple(chosen[number] for number in range(len(groups)))
