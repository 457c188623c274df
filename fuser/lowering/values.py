"""Lowering by pulling: the value of one element, from the ops that define it."""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping

from fuser.analysis.algebra import ZERO, Datum, Index
from fuser.analysis.indexing import (
    Access,
    Position,
    aligned,
    joined,
    operand_accesses,
    replaced,
    slid,
)
from fuser.analysis.signs import takes_nonpositive
from fuser.dtypes import DataType
from fuser.graphs import postorder
from fuser.ir.lookups import range_fault
from fuser.ir.nodes import (
    Cat,
    Expand,
    Gather,
    Iota,
    Pad,
    Pointwise,
    Reduce,
    Scatter,
    TensorView,
    View,
)
from fuser.ir.scalars import Constant, Scalar, ScalarOp, Size, walk
from fuser.kernel.expressions import Address, Const, Expr, Load, Prim, Symbol
from fuser.kernel.primitives import FALSE, TRUE, both, const, lt, prim, select, splat
from fuser.kernel.statements import Failure, Origin, Store
from fuser.lowering.frame import recast
from fuser.lowering.points import Point
from fuser.lowering.staging import Staging
from fuser.lowering.tiles import Kept
from fuser.ops.coarse import lower_coarse
from fuser.ops.lower import lower_op
from fuser.ops.values import Value, constant, from_parts, parts
from fuser.scheduling.schedule import Tile, reducer_of
from fuser.segmentation.storage import Location


class AtHand:
    """The values that a routine has at hand, and need not compute."""

    def __init__(self, stored: Mapping[TensorView, Location], staging: Staging) -> None:
        self.stored, self.staging = stored, staging
        # The results of this turn of the outer loops.
        self.reduced: dict[TensorView, Value] = {}
        self.kept: dict[TensorView, Kept] = {}
        self.tiles: dict[Tile, tuple[TensorView, Kept]] = {}
        # Finds an element among the rows that a GPU's thread holds in registers.
        self.held: Callable[[Point, Access], Value | None] = lambda point, access: None
        # The ops that may take a GPU's coarse instructions.
        self.coarse: set[TensorView] = set()
        self.origins: dict[Expr, Origin] = {}


def origin_of(tensor: TensorView) -> Origin:
    return Origin(tensor.name, tensor.where)


def load(point: Point, address: Address, within: tuple[Symbol, ...] = ()) -> Expr:
    one_element = address.stride is None and address.offset.lanes == 1
    return Load(address.memory.dtype.compute, 1 if one_element else point.lanes, address, within)


def store(
    point: Point, address: Address, value: Expr, origin: Origin, stream: Expr | None = None
) -> Store:
    if isinstance(value, Prim) and value.op == "narrow" and value.detail is address.memory.dtype:
        value = value.operands[0]
    one_element = address.stride is None and address.offset.lanes == 1
    return Store(address, value if one_element else splat(value, point.lanes), origin, stream)


def part_offsets(offset: Index, dtype: DataType) -> list[Index]:
    return [offset * 2, offset * 2 + 1] if dtype.is_complex else [offset]


def choose(condition: Expr, a: Value, b: Value) -> Value:
    return from_parts([select(condition, x, y) for x, y in zip(parts(a), parts(b), strict=True)])


def _needing(index: Index, value: Value, dtype: DataType) -> Value:
    """`value`, made to depend on a checked index. A source of one repeated element does not."""
    checked = index.atom.value if isinstance(index.atom, Datum) else None
    assert isinstance(checked, Expr)
    if checked in postorder(parts(value), lambda e: () if e is checked else e.children):
        return value
    other = constant(int(value == constant(0, dtype)), dtype)
    return choose(lt(checked, 0), other, value)  # never `other`


class Values:
    """The values at one point."""

    def __init__(self, point: Point, sources: AtHand) -> None:
        self._point, self._sources = point, sources
        self._known: dict[Access, Value] = {}
        # The integer values that are sums of loop indices and sizes.
        self._indices: dict[Access, Index] = {}
        self.scanned: dict[TensorView, Value] = {}

    def operand(self, tensor: TensorView, position: Position, number: int = 0) -> Value:
        operand = tensor.producers[number]
        return self.of(Access(operand, aligned(operand, position)))

    def of(self, access: Access) -> Value:
        # Each rule is a generator that yields the accesses it needs, so chains cost no stack.
        stack = [(access, self._pull(access))]
        answer = None
        while access not in self._known:
            current, rule = stack[-1]
            try:
                needed = next(rule) if answer is None else rule.send(answer)
            except StopIteration as done:
                answer = self._known[current] = done.value
                stack.pop()
                if isinstance(answer, Expr) and not isinstance(answer, Const | Symbol):
                    self._sources.origins.setdefault(answer, origin_of(current.tensor))
            else:
                answer = self._known.get(needed)
                if answer is None:
                    stack.append((needed, self._pull(needed)))
        return self._known[access]

    def checked_index(self, tensor: TensorView, index: Value, at: Access, size: Scalar) -> Index:
        """An index that was read at `at`, made safe to use in an axis of this size."""
        assert isinstance(tensor.op, Gather | Scatter) and isinstance(index, Expr)
        point = self._point
        code = point.frame.failure(Failure(tensor.where, range_fault(tensor.op)))
        active = point.holds(at.conditions)
        # A broadcast index is read outside the loops that it spans, and those may be empty.
        for axis, own in zip(tensor.logical, at.position, strict=True):
            if own == ZERO and isinstance(tensor.op, Gather):
                active = both(active, point.holds((point.algebra.extent(axis.extent) - 1,)))
        if index.lanes > 1 or active.lanes > 1:
            index, active = splat(index, point.lanes), both(active, point.active)
        limit = point.frame.real(size)
        safe = prim("check_index", index, limit, active, dtype=DataType.Int, detail=code)
        datum = point.algebra.datum(safe, at.position)
        point.frame.limits[datum.atom] = size
        return datum

    def _pull(self, access: Access) -> Generator[Access, Value, Value]:
        tensor, position, conditions = access
        point, op = self._point, tensor.op
        if point.holds(conditions) is FALSE:
            return constant(0, tensor.dtype)
        if (at_hand := self._at_hand(access)) is not None:
            return at_hand
        if isinstance(op, Iota):
            self._indices[access] = position[0]
            return recast(point.expression(position[0]), DataType.Int)
        if isinstance(op, Scatter):
            base = tensor.producers[0]
            return (yield Access(base, aligned(base, position), conditions))

        direct = operand_accesses(point.algebra, tensor, position)
        accesses = [a._replace(conditions=joined(conditions, a.conditions)) for a in direct]
        if isinstance(op, Gather):
            source, indices = accesses
            if (index := slid(op, position)) is not None:
                return (yield source._replace(position=replaced(source.position, op.dim, index)))
            size = source.tensor.shape[op.dim]
            index = self.checked_index(tensor, (yield indices), indices, size)
            value = yield source._replace(position=replaced(source.position, op.dim, index))
            return _needing(index, value, tensor.dtype)

        values: list[Value] = []
        pending = iter(accesses)
        for operand in tensor.operands:
            if isinstance(operand, Scalar):
                values.append(point.frame.value(operand))
            else:
                values.append((yield next(pending)))
        if (condition := self._on_indices(access, accesses)) is not None:
            return point.holds((condition,))
        if isinstance(op, Pointwise) and tensor in self._sources.coarse:
            return lower_coarse(op.name, values, tensor.dtype)
        if isinstance(op, Pointwise):
            dtypes = [operand.dtype for operand in tensor.operands]
            nonpositive = takes_nonpositive(tensor)
            return lower_op(op.name, values, dtypes, tensor.dtype, nonpositive=nonpositive)
        if isinstance(op, Pad):
            return choose(point.holds(direct[0].conditions), *values)
        if isinstance(op, Cat):
            result = values[-1]
            for piece, value in zip(direct[-2::-1], values[-2::-1], strict=True):
                result = choose(point.holds(piece.conditions), value, result)
            return result
        if isinstance(op, Reduce) and reducer_of(tensor).positional:
            return const(0, DataType.Int)
        # A view, or a reduction or scan of one element.
        return values[0]

    def _on_indices(self, access: Access, operands: list[Access]) -> Index | None:
        """Follow iotas through views and sums. A comparison of them gives its condition.

        The vector loop is cut where that changes, so a causal mask costs nothing in each lane.
        """
        tensor, pending = access.tensor, iter(operands)
        if not any(operand in self._indices for operand in operands):
            return None
        terms = [
            self._size(operand) if isinstance(operand, Scalar) else self._indices.get(next(pending))
            for operand in tensor.operands
        ]
        match tensor.op, terms:
            case View() | Expand(), [Index() as a]:
                self._indices[access] = a
            case Pointwise("add" | "sub" as name), [Index() as a, Index() as b]:
                self._indices[access] = a + b if name == "add" else a - b
            case Pointwise("lt" | "le" | "gt" | "ge" as name), [Index() as a, Index() as b]:
                return (b - a if name in ("lt", "le") else a - b) - int(name in ("lt", "gt"))
        return None

    def _size(self, scalar: Scalar) -> Index | None:
        """A sum of sizes and small constants, which cannot wrap as data may."""
        for node in walk([scalar]):
            small = isinstance(node, Constant) and abs(node.value) < 2**31
            plain = isinstance(node, ScalarOp) and node.op in ("add", "sub")
            if node.dtype is not DataType.Int or not (small or plain or isinstance(node, Size)):
                return None
        return self._point.algebra.scalar(scalar)

    def _at_hand(self, access: Access) -> Value | None:
        tensor, position, conditions = access
        point, sources = self._point, self._sources
        if tensor in sources.reduced or tensor in self.scanned:
            return self.scanned.get(tensor) or sources.reduced[tensor]
        guard = point.holds(conditions)
        if guard is TRUE and (held := sources.held(point, access)) is not None:
            return held
        if (row := sources.kept.get(tensor)) and row.holds(point, position):
            within = point.loops_of(ZERO, position + conditions)
            addresses = row.addresses(point, position, guard)
            return from_parts([load(point, address, within) for address in addresses])
        if location := sources.stored.get(tensor):
            memory, offset = point.element(location, position)
            within = point.loops_of(offset, position + conditions)
            if not conditions and not tensor.dtype.is_complex:
                staged = sources.staging.address(point, memory, offset, position, stored=False)
                return load(point, staged or point.address(memory, offset), within)
            offsets = part_offsets(offset, tensor.dtype)
            return from_parts(
                [load(point, point.address(memory, o, guard), within) for o in offsets]
            )
        return None
