"""Removes ops that repeat an earlier one, and copies that nothing can tell from their source.

Each layer of a transformer converts the same mask, and a dropout that is off leaves a clone.
"""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from fuser.frontends.torch_backend import fakes
from fuser.frontends.torch_backend.fakes import fake
from fuser.frontends.torch_backend.rules import Kind
from fuser.frontends.torch_backend.support import Support, mutates, only_reads
from fuser.graphs import postorder


def tidy(graph: Graph, support: Support) -> None:
    exposed = _exposed(graph, support)
    earlier: dict[str, Node] = {}
    for node in list(graph.nodes):
        if mutates(node):
            earlier.clear()
        if node not in support.kinds or node in exposed:
            continue
        if _is_plain_copy(node) and _only_values_matter(node, support):
            same = fakes.source(node)
        else:
            same = earlier.setdefault(repr((node.target, node.args, node.kwargs)), node)
        if same is not node:
            node.replace_all_uses_with(same)
    for node in reversed(list(graph.nodes)):
        if node in support.kinds and not node.users:
            graph.erase_node(node)
            del support.kinds[node]


def _is_plain_copy(node: Node) -> bool:
    if node.target is not torch.ops.aten.clone.default:
        return False
    return fakes.layout(fake(node)) == fakes.layout(fake(fakes.source(node)))


def _only_values_matter(node: Node, support: Support) -> bool:
    """Other readers may see where it lies in its storage, which no guard holds an input to."""
    views = postorder([node], lambda each: [*filter(support.is_repeated, each.users)])
    readers = (user for each in views for user in each.users)
    return all(reader in support.kinds or only_reads(reader) for reader in readers)


def _exposed(graph: Graph, support: Support) -> set[Node]:
    """The nodes whose memory may be returned or changed, and so has to be their own."""
    exposed: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.op == "output" or mutates(node) or (node in exposed and _may_alias(node, support)):
            exposed.update(node.all_input_nodes)
    return exposed


def _may_alias(node: Node, support: Support) -> bool:
    if not isinstance(node.target, torch._ops.OpOverload):
        return True
    return node.target.is_view or support.kinds.get(node) is Kind.VIEW
