"""Values that wait in a thread's scratch memory for later nests."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fuser.analysis.algebra import ZERO
from fuser.analysis.indexing import Position
from fuser.ir.domains import IterDomain
from fuser.ir.scalars import Scalar
from fuser.kernel.expressions import Address, Expr, Memory
from fuser.kernel.primitives import TRUE, add, const, mul
from fuser.lowering.frame import INDEX
from fuser.lowering.points import Point


class Kept(NamedTuple):
    """A row or a tile of a tensor, row-major."""

    memories: tuple[Memory, ...]
    # Outermost first: an axis of the tensor or the piece of a loop, and the room that it has.
    layout: Sequence[tuple[int | IterDomain, Scalar]]
    # Where lanes run across rows, each element is this many whole vectors.
    vectors: int = 0
    # The axes of the tensor that it holds only a part of, and the loops that pick that part.
    parts: Sequence[tuple[int, IterDomain]] = ()
    # Where several rows run abreast: the axis that numbers them, and the room that each has.
    abreast: tuple[IterDomain, Scalar] | None = None

    def holds(self, point: Point, position: Position) -> bool:
        pieces = (each for each, _ in self.layout if isinstance(each, IterDomain))
        return all(piece in point.known for piece in pieces) and all(
            position[axis] == point.known.get(loop) for axis, loop in self.parts
        )

    def addresses(self, point: Point, position: Position, guard: Expr = TRUE) -> list[Address]:
        offset = ZERO
        for each, room in self.layout:
            index = position[each] if isinstance(each, int) else point.known[each]
            offset = offset * point.algebra.extent(room) + index
        if self.abreast:
            rows, room = self.abreast
            offset += point.known[rows] * point.algebra.extent(room)
        if not self.vectors:
            return [point.address(memory, offset, guard) for memory in self.memories]
        first, step = point.expression(offset * point.lanes * self.vectors), const(1, INDEX)
        if point.vector and point.vector.slot:
            first = add(first, mul(point.vector.slot, point.lanes))
        condition = None if guard is TRUE else guard
        return [Address(memory, first, step, None, condition) for memory in self.memories]
