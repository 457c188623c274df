"""Chooses which values to store for a backward pass, and which to compute again.

Storing a value and computing it each have a price, and a value can be computed only if its operands
are had in one way or the other. The cheapest choice is a minimum cut.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import pairwise

from fuser.autodiff.draft import axes_like
from fuser.autodiff.steps import Step, bodies, gives, leaves, takes
from fuser.ir import flow, library, nodes
from fuser.ir.evaluate_scalars import TYPICAL_SIZE, guesser
from fuser.ir.nodes import TensorView, Value
from fuser.ir.scalars import Constant, Scalar
from fuser.ir.sizes import compute
from fuser.ops.table import OPS

NEVER = math.inf
# No run-time size counts as less.
_LEAST_SIZE = 16
# In the op table's units, for four bytes: a write to memory and a later read, a pass that reduces
# or picks, one multiplication of a matrix product, and an element of any other call.
_STORE, _PASS, _MULTIPLY, _CALL = 40, 8, 0.5, 1000


class Prices:
    def __init__(self) -> None:
        self._typical = guesser(variable=TYPICAL_SIZE // 2)

    def count(self, sizes: Iterable[Scalar]) -> int:
        total = 1
        for size in sizes:
            typical = self._typical(size)
            assert isinstance(typical, Constant)
            total *= max(int(typical.value.real), 1 if typical is size else _LEAST_SIZE)
        return total

    def turns(self, loop: flow.Loop) -> int:
        has_exit = any(isinstance(each, flow.Exit) for each in loop.body)
        return TYPICAL_SIZE if has_exit else self.count([compute("sub", loop.stop, loop.start)])

    def storing(self, value: Value) -> int:
        size = self.count(axis.extent for axis in axes_like(value))
        return size * value.dtype.itemsize * _STORE // 4

    def computing(self, step: Step) -> int:
        inside = sum(self.computing(each) for body in bodies(step) for each in body)
        if isinstance(step, flow.Loop):
            return inside * self.turns(step)
        if isinstance(step, flow.Update):
            return self.count(step.target.shape) * _PASS
        if not isinstance(step, TensorView):
            return inside
        op, space = step.op, [axis.extent for axis in step.root]
        if isinstance(op, nodes.Pointwise):
            price: float = OPS[op.name].cost
        elif isinstance(op, nodes.Call) and op.name in ("matmul", "linear"):
            price = _STORE + _MULTIPLY * self.count(library.product_space(step)[-1:])
        elif isinstance(op, nodes.Call):
            price, space = _CALL, list(step.producers[0].shape)
        elif isinstance(op, nodes.Reduce | nodes.Scan | nodes.Gather | nodes.Scatter):
            price = _PASS
        else:
            price = 0
        return int(price * self.count(space)) * max(step.dtype.itemsize // 4, 1)

    def cheapest(
        self,
        steps: Sequence[Step],
        needs: Iterable[Value],
        storing: Callable[[Value], float],
        having: Callable[[Value], float],
    ) -> list[Value] | None:
        """What to store. `having` prices the use of a value that these steps do not define.

        None if the needs cannot be met.
        """
        network, needed = _Network(), dict.fromkeys(needs)
        for value in needed:
            network.join((value, "had"), _SINK, NEVER)
        defined: dict[Value, None] = {}
        for step in reversed(steps):
            if wanted := [value for value in gives(step) if value in needed]:
                defined |= dict.fromkeys(wanted)
                network.join(_SOURCE, step, self.computing(step))
                for value in wanted:
                    network.join(step, (value, "made"), NEVER)
                    sizes = leaves(axis.extent for axis in axes_like(value))
                    needed |= sizes
                for value in takes(step):
                    network.join((value, "had"), step, NEVER)
                needed |= takes(step)
        for value in list(needed):
            if value not in defined:
                network.join(_SOURCE, (value, "made"), having(value))
            network.join((value, "made"), (value, "had"), storing(value))
            for size in leaves(axis.extent for axis in axes_like(value)):
                network.join((size, "had"), (value, "had"), NEVER)
        later = network.sink_side()
        if later is None:
            return None
        return [v for v in reversed(needed) if (v, "had") in later and (v, "made") not in later]


_SOURCE, _SINK = "forward", "backward"


class _Network:
    """Dinic's algorithm. Importing networkx for its own would cost more than all the rest."""

    def __init__(self) -> None:
        self._room: dict[Hashable, dict[Hashable, float]] = {_SOURCE: {}, _SINK: {}}

    def join(self, first: Hashable, second: Hashable, room: float) -> None:
        self._room.setdefault(first, {})[second] = room
        self._room.setdefault(second, {}).setdefault(first, 0)

    def _distances(self) -> dict[Hashable, int]:
        """To the sink, along edges that have room."""
        found: dict[Hashable, int] = {_SINK: 0}
        pending = deque(found)
        while pending:
            node = pending.popleft()
            for other in self._room[node]:
                if other not in found and self._room[other][node] > 0:
                    found[other] = found[node] + 1
                    pending.append(other)
        return found

    def sink_side(self) -> set[Hashable] | None:
        """Of the minimum cuts, the one that is nearest to the sink. None if none is finite."""
        room = self._room
        while _SOURCE in (distances := self._distances()):
            onward = {
                node: [other for other in room[node] if distances.get(other) == distance - 1]
                for node, distance in distances.items()
            }
            path: list[Hashable] = [_SOURCE]
            while path:
                node = path[-1]
                if node is _SINK:
                    edges = list(pairwise(path))
                    amount = min(room[first][second] for first, second in edges)
                    if amount == NEVER:
                        return None
                    for first, second in edges:
                        room[first][second] -= amount
                        room[second][first] += amount
                    del path[1:]
                elif not onward[node]:
                    path.pop()
                    if path:
                        onward[path[-1]].pop()
                elif room[node][onward[node][-1]] > 0:
                    path.append(onward[node][-1])
                else:
                    onward[node].pop()
        return set(distances)
