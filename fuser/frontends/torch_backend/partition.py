"""Divides a graph into fusions and the ops that PyTorch runs between them.

A node's level counts the times that a path to it leaves PyTorch for a fusion. A
path through PyTorch therefore never leads back to the level where it began, and any ops of one
level can share a fusion without making a cycle. Those that read each other, or one tensor, do.

Views and factories belong to no fusion. Each reader repeats them: a fusion as index arithmetic,
and PyTorch as views of the tensor behind them.
"""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from fuser.frontends.torch_backend import fakes
from fuser.frontends.torch_backend.fakes import fake
from fuser.frontends.torch_backend.support import Support, is_write, mutates
from fuser.frontends.torch_backend.translation import FusedPart
from fuser.graphs import postorder

Step = FusedPart | Node


def partition(graph: Graph, support: Support) -> list[Step]:
    """The steps in the order that they run. Views that PyTorch needs are not among them."""
    return _Partition(graph, support).steps()


class _Partition:
    def __init__(self, graph: Graph, support: Support) -> None:
        self._support = support
        self._nodes: list[Node] = [node for node in graph.nodes if not support.is_repeated(node)]
        # What each node reads, and who reads it, looking through views.
        self._sources: dict[Node, list[Node]] = {}
        self._readers: dict[Node, list[Node]] = {node: [] for node in self._nodes}
        for node in graph.nodes:
            behind = (
                self._sources[each] if support.is_repeated(each) else [each]
                for each in node.all_input_nodes
            )
            self._sources[node] = list(dict.fromkeys(each for some in behind for each in some))
        for node in self._nodes:
            for each in self._sources[node]:
                self._readers[each].append(node)
        self._leaders = {node: node for node in self._nodes if support.is_computed(node)}
        self._after = self._order_effects()
        self._levels = self._find_levels()
        self._join_neighbours()
        self._join_sole_readers()

    def _order_effects(self) -> dict[Node, list[Node]]:
        """What must run before each node. Random ops and effects keep their order."""
        after = {node: list(self._sources[node]) for node in self._nodes}
        effect: list[Node] = []
        mutation: list[Node] = []
        since_mutation: list[Node] = []
        for node in self._nodes:
            after[node] += mutation
            if mutates(node):
                after[node] += since_mutation
                mutation, since_mutation = [node], []
            elif node.op == "call_function":
                since_mutation.append(node)
                if node not in self._leaders and node.is_impure():
                    after[node] += effect
                    effect = [node]
        return after

    def _find_levels(self) -> dict[Node, int]:
        levels: dict[Node, int] = {}
        for node in self._nodes:
            is_ours = node in self._leaders
            levels[node] = max(
                (levels[e] + (is_ours and e not in self._leaders) for e in self._after[node]),
                default=int(is_ours),
            )
        return levels

    def _leader(self, node: Node) -> Node:
        """The node that stands for a fusion. One of PyTorch's stands for itself."""
        leaders = self._leaders
        while (parent := leaders.get(node, node)) is not node:
            leaders[node] = leaders[parent]
            node = leaders[node]
        return node

    def _join(self, node: Node, into: Node) -> None:
        self._leaders[self._leader(node)] = self._leader(into)

    def _join_neighbours(self) -> None:
        for node in self._nodes:
            tensors = fakes.tensors_of(fake(node))
            first = {self._levels[node]: node} if node in self._leaders else {}
            for reader in self._readers[node] if tensors else ():
                if reader in self._leaders:
                    self._join(reader, first.setdefault(self._levels[reader], reader))

    def _groups(self) -> dict[Node, list[Node]]:
        groups: dict[Node, list[Node]] = {}
        for node in self._leaders:
            groups.setdefault(self._leader(node), []).append(node)
        return groups

    def _join_sole_readers(self) -> None:
        """Move a fusion into its one reader, unless an input changes between the two."""
        mutations, count = {}, 0
        for node in self._nodes:
            mutations[node] = count = count + mutates(node)
        for leader, members in sorted(self._groups().items(), key=lambda g: -self._levels[g[0]]):
            readers = {self._leader(r) for member in members for r in self._readers[member]}
            readers.discard(leader)
            if len(readers) == 1:
                (reader,) = readers
                if reader in self._leaders and mutations[reader] == mutations[leader]:
                    self._join(leader, reader)

    def _can_fuse_write(self, node: Node) -> bool:
        """Whether the fusion that computes an input's new value is the input's only reader."""
        if not is_write(node) or len(node.all_input_nodes) != 2:
            return False
        target, value = node.all_input_nodes
        if value not in self._leaders or any(user.op != "output" for user in node.users):
            return False
        readers = [reader for reader in self._readers[target] if reader is not node]
        return (
            fake(target).device == fake(value).device
            and fake(target).dtype == fake(value).dtype
            and all(self._leader(reader) is self._leader(value) for reader in readers)
        )

    def steps(self) -> list[Step]:
        groups = self._groups()
        writes: dict[Node, list[Node]] = {leader: [] for leader in groups}
        fused_writes = set(filter(self._can_fuse_write, self._nodes))
        for node in self._nodes:
            if node in fused_writes:
                writes[self._leader(node.all_input_nodes[1])].append(node)

        def earlier(leader: Node) -> list[Node]:
            members = groups.get(leader, [leader])
            needed = (self._leader(each) for member in members for each in self._after[member])
            return [each for each in dict.fromkeys(needed) if each is not leader]

        # A fusion runs where its last op was, unless something needs it sooner.
        last = {members[-1] for members in groups.values()}
        roots = [self._leader(n) for n in self._nodes if n in last or n not in self._leaders]
        return [
            self._region(groups[each], writes[each]) if each in groups else each
            for each in postorder(roots, earlier)
            if each not in fused_writes
        ]

    def _region(self, members: list[Node], writes: list[Node]) -> FusedPart:
        inside = {*members, *writes}
        outputs = [
            node
            for node in members
            if isinstance(fake(node), torch.Tensor) and not inside.issuperset(self._readers[node])
        ]

        def operands(node: Node) -> list[Node]:
            return [n for n in node.all_input_nodes if n in inside or self._support.is_repeated(n)]

        # This order follows the data alone, so it is the same in each layer of a model.
        values = [*outputs, *(node.all_input_nodes[1] for node in writes)]
        return FusedPart(postorder(values, operands), outputs, writes)
