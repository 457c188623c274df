"""Walks and sharing for the DAGs that every stage builds."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, ClassVar, Generic, TypeVar

Node = TypeVar("Node", bound=Hashable)
_INEXACT = (float, complex)


def postorder(roots: Iterable[Node], children: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """List each reachable node once, children first. Chains of any length are safe."""
    order: list[Node] = []
    seen: set[Node] = set()
    for root in roots:
        if root in seen:
            continue
        seen.add(root)
        stack = [(root, iter(children(root)))]
        while stack:
            node, pending = stack[-1]
            for child in pending:
                if child not in seen:
                    seen.add(child)
                    stack.append((child, iter(children(child))))
                    break
            else:
                order.append(node)
                stack.pop()
    return order


class UnionFind(Generic[Node]):
    """Disjoint sets. Importing networkx for its own would cost more than most compiles do."""

    def __init__(self) -> None:
        self._parents: dict[Node, Node] = {}

    def __getitem__(self, node: Node) -> Node:
        """The member that stands for the node's set."""
        parents = self._parents
        while node in parents:
            parent = parents[node]
            parents[node] = node = parents.get(parent, parent)
        return node

    def union(self, first: Node, second: Node) -> None:
        first, second = self[first], self[second]
        if first != second:
            self._parents[second] = first


class Interned(type):
    """Metaclass: equal positional arguments give the same object, so equality is identity.

    Only the last argument may be a float.
    """

    _live: ClassVar[weakref.WeakValueDictionary[Hashable, Any]] = weakref.WeakValueDictionary()

    def __call__(cls, *fields: Any) -> Any:
        key = (cls, fields)
        if isinstance(fields[-1], _INEXACT):
            # repr tells 0.0 from -0.0, and makes NaN equal itself.
            key = (cls, (*fields[:-1], repr(fields[-1])))
        node = cls._live.get(key)
        if node is None:
            node = cls._live.setdefault(key, super().__call__(*fields))
        return node
