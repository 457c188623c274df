"""Move an array that is strided along the lanes through a transposed copy in scratch memory.

That takes a second loop, marked as a tile's, along which the array is contiguous. The copy holds
every turn of both loops, and is made in the outermost loop in which its place is known.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

from fuser.analysis.algebra import ONE, Datum, Index, Var
from fuser.ir.scalars import Scalar, integer
from fuser.ir.sizes import compute, times, value_of
from fuser.kernel.expressions import Address, Expr, Memory
from fuser.kernel.primitives import add, const, mul
from fuser.kernel.statements import TRANSPOSE_BYTES, Transpose
from fuser.lowering.frame import INDEX, since
from fuser.lowering.points import Point, Span
from fuser.scheduling.choices import round_up

# No vector has more lanes.
_PADDING = 16


class _Copy(NamedTuple):
    memory: Memory
    # The offset at which both loops' indices are 0, and its step along the lanes.
    corner: Index
    stride: Index
    rows: tuple[Expr, Expr]
    columns: tuple[Expr, Expr]
    stored: bool


class Staging:
    """The copies that a routine has asked for, and that no loop has taken yet."""

    def __init__(self) -> None:
        # For each: the tile, its pitch, its statement, and the variables that it depends on.
        self._copies: dict[_Copy, tuple[Memory, Expr, Transpose, frozenset[Var]]] = {}

    def address(
        self, point: Point, memory: Memory, offset: Index, position: Iterable[Index], stored: bool
    ) -> Address | None:
        """The place in a copy, if this access is one that needs it."""
        rows, vector = point.tile, point.vector
        if rows is None or vector is None:
            return None
        columns = vector.span
        down = offset.linear_in(rows.variable)
        across = down and down[1].linear_in(columns.variable)
        if not down or not across or down[0] != ONE or across[0].constant in (0, 1, -1):
            return None
        stride, corner = across
        used = offset.variables.union(*(index.variables for index in position))
        needs = used - {rows.variable, columns.variable}
        first = min(rows.variable.serial, columns.variable.serial)
        if any(variable.serial > first for variable in needs) or any(
            isinstance(atom, Datum) for atom in offset.nested_atoms()
        ):
            return None
        rows, columns = (_known_before(first, span, point) for span in (rows, columns))
        copy = _Copy(memory, corner, stride, rows.range, columns.range, stored)
        if copy not in self._copies:
            if not self._accepts(copy):
                return None
            point.frame.sums[offset] = None
            tile, pitch = self._reserve(point, copy, rows.length, columns.length)
            statement = _transpose(point, copy, tile, pitch)
            self._copies[copy] = tile, pitch, statement, needs | rows.needs | columns.needs
        tile, pitch, _, _ = self._copies[copy]
        row = mul(since(point.bound[rows.variable][0], rows.start), pitch)
        within = add(since(row, columns.start), point.bound[columns.variable][0])
        return Address(tile, within, const(1, INDEX), self._count(vector.count), None)

    def take(self, variable: Var | None) -> tuple[list[Transpose], list[Transpose]]:
        """The copies, in and out, that depend on this variable; with None, all of them."""
        taken = [c for c, (*_, needs) in self._copies.items() if variable in (None, *needs)]
        statements = {copy: self._copies.pop(copy)[2] for copy in taken}
        return (
            [statement for copy, statement in statements.items() if not copy.stored],
            [statement for copy, statement in statements.items() if copy.stored],
        )

    def _accepts(self, copy: _Copy) -> bool:
        return True

    def _reserve(
        self, point: Point, copy: _Copy, rows: Scalar, columns: Scalar
    ) -> tuple[Memory, Expr]:
        """The padding keeps a tile's rows in different cache sets, and spares its lanes a mask."""
        memory, frame = copy.memory, point.frame
        pitch = compute("add", round_up(columns, _PADDING), _PADDING)
        fewest = TRANSPOSE_BYTES // memory.dtype.itemsize
        length = times(compute("maximum", rows, fewest), pitch)
        step = frame.extent(pitch, "pitch")
        frame.name(step, "pitch")
        return frame.reserve(f"{memory.name}_tile", memory.dtype, length), step

    def _count(self, count: Expr | None) -> Expr | None:
        return None


class SharedStaging(Staging):
    """A GPU's block has room for a few tiles of its inputs, which hold the compute type."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity

    def _accepts(self, copy: _Copy) -> bool:
        return not copy.memory.written and len(self._copies) < self._capacity

    def _reserve(
        self, point: Point, copy: _Copy, rows: Scalar, columns: Scalar
    ) -> tuple[Memory, Expr]:
        # With an odd pitch, neither a tile's rows nor its columns share banks.
        pitch, memory = value_of(rows) + 1, copy.memory
        tile = point.frame.reserve(f"{memory.name}_tile", memory.dtype.compute, integer(pitch**2))
        return tile, const(pitch, INDEX)

    def _count(self, count: Expr | None) -> Expr | None:
        return count


def _known_before(serial: int, span: Span, point: Point) -> Span:
    """The span or, if it changes inside the loop of that variable, the whole of its axis."""
    if all(variable.serial < serial for variable in span.needs):
        return span
    whole = point.frame.extent(span.whole)
    return span._replace(start=const(0, INDEX), stop=whole, length=span.whole, needs=frozenset())


def _transpose(point: Point, copy: _Copy, tile: Memory, pitch: Expr) -> Transpose:
    (top, bottom), (left, right) = copy.rows, copy.columns
    stride, zero = point.expression(copy.stride), const(0, INDEX)
    terms = [point.expression(copy.corner), top, left if left is zero else mul(left, stride)]
    first = reduce(add, [term for term in terms if term is not zero] or [zero])
    rows, columns = since(bottom, top), since(right, left)
    for value, name in ((first, "corner"), (rows, "height"), (columns, "width")):
        point.frame.name(value, name)
    return Transpose(tile, copy.memory, copy.stored, pitch, first, stride, rows, columns)
