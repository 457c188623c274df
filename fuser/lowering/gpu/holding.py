"""Vectors that a thread asks for before it needs them.

A row that several passes read is fetched to shared memory. A loop that streams takes a few turns'
vectors into registers. Either way the loop is cut in two, so that every load is under way before
the first is used. An element that is not held is read or computed again, so none has to be.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fuser.analysis.algebra import ONE, ZERO, Index, Var
from fuser.analysis.indexing import Access, row_major
from fuser.dtypes import DataType
from fuser.ir.nodes import TensorView
from fuser.ir.sizes import product, times
from fuser.kernel.expressions import Address, Element, Expr, Load, Memory, Prim, Symbol, Variable
from fuser.kernel.primitives import add, convert, mul
from fuser.kernel.statements import Assign, Effect, If, Let, Statement
from fuser.kernel.uses import Used, used_by
from fuser.lowering import unrolling
from fuser.lowering.frame import INDEX
from fuser.lowering.points import Point
from fuser.lowering.values import AtHand, load
from fuser.ops.values import Value, from_parts
from fuser.scheduling.loop_domain import THREADS, LoopDomain
from fuser.scheduling.nesting import points
from fuser.scheduling.schedule import Schedule, Sink


def builtin(name: str) -> Expr:
    return Prim(INDEX, 1, "builtin", (), name)


class InShared(NamedTuple):
    """The turn of a loop along a row whose vectors lie at `place` in shared memory."""

    place: Expr
    # The variables of the loops around the row.
    rows: frozenset[Var]


class Ahead(NamedTuple):
    """One of the turns that a loop takes at once."""

    turn: Symbol
    turns: int


class Holding:
    def __init__(self, schedule: Schedule, top: Point, sources: AtHand) -> None:
        # Set by the loop whose body is being lowered.
        self.turn: InShared | Ahead | None = None
        self.kept: dict[Access, list[Memory]] = {}
        self.memories: set[Memory] = set()
        self._held, self._frame, self._sources = schedule.held, top.frame, sources
        self._streams = schedule.streams
        self._spare_bytes = schedule.held.input_bytes if schedule.held else 0
        self._fetched: dict[tuple[Memory, Index], Memory] = {}
        self._requests: list[Statement] = []
        self._lets: dict[Address, Let] = {}
        sources.held = self._find
        # With no `held`, a kept row lies in its own order, and each turn of the outer threads has
        # one. Those that are `written` can be read.
        self._rows: dict[TensorView, tuple[list[Memory], list[int]]] = {}
        self.written: set[TensorView] = set()
        kinds = schedule.outer.parallel.items()
        self._threads = {kind: leaf.extent for leaf, kind in kinds if kind in THREADS}
        self._slot = Var(top.algebra.extent(product(self._threads.values())))

    def reserve_row(self, sink: Sink, domain: LoopDomain) -> None:
        tensor, length = sink.tensor, times(points(domain), product(self._threads.values()))
        names = ["real", "imag"] if tensor.dtype.is_complex else ["row"]
        dtype = tensor.dtype.real.compute
        memories = [self._frame.reserve(f"{tensor}_{name}", dtype, length) for name in names]
        self._rows[tensor] = memories, [*map(sink.axes.index, domain.root)]

    def in_row(self, point: Point, access: Access) -> list[Address]:
        memories, dims = self._rows[access.tensor]
        axes, slot = [access.tensor.logical[dim] for dim in dims], ZERO
        if self._threads:
            own, *others = (builtin(kind.value) for kind in THREADS if kind in self._threads)
            own = add(mul(others[0], builtin("blockDim.x")), own) if others else own
            point, slot = (
                point.binding(self._slot, own, Symbol(INDEX, 1, "slot")),
                Index.of(self._slot),
            )
        offset = row_major(point.algebra, axes, (access.position[dim] for dim in dims))
        offset += slot * point.algebra.extent(product(axis.extent for axis in axes))
        return [point.address(memory, offset) for memory in memories]

    def reserve(self, name: str, dtype: DataType, volatile: bool = False) -> Memory:
        assert self._held
        memory = self._frame.reserve(name, dtype, self._held.length, volatile)
        self.memories.add(memory)
        return memory

    def address(self, memory: Memory) -> Address:
        assert isinstance(self.turn, InShared)
        return Address(memory, self.turn.place, unrolling.ONE, None, None)

    def take(self) -> list[Statement]:
        """What must come first in the turn that has just been lowered."""
        statements = [*self._requests, *self._lets.values()]
        self._requests, self._lets = [], {}
        return statements

    def _find(self, point: Point, access: Access) -> Value | None:
        tensor, turn = access.tensor, self.turn
        if tensor in self._rows and tensor in self.written:
            within = point.loops_of(ZERO, access.position)
            return from_parts([load(point, each, within) for each in self.in_row(point, access)])
        if turn is None or point.vector is None:
            return None
        if memories := self.kept.get(Access(tensor, access.position)):
            return from_parts([load(point, self.address(memory)) for memory in memories])
        location = self._sources.stored.get(tensor)
        if location is None or tensor.dtype.is_complex:
            return None
        memory, offset = point.element(location, access.position)
        linear = offset.linear_in(point.vector.variable)
        if linear is None or linear[0] != ONE:
            return None
        address = point.address(memory, offset)
        if address.stride is None:
            return None
        if isinstance(turn, InShared):
            # What is the same for every row stays in the caches instead.
            is_shared = turn.rows and not turn.rows & offset.variables
            return None if is_shared else self._from_shared(point, address, offset)
        if tensor not in self._streams:
            return None
        if address not in self._lets:
            raw = DataType.UInt8 if memory.dtype is DataType.Bool else memory.dtype
            array = Variable(raw, point.lanes, f"{tensor}_ahead", turn.turns)
            element = Element(raw, point.lanes, array, turn.turn)
            within = point.loops_of(offset, access.position)
            self._requests.append(Assign((element,), (Load(raw, point.lanes, address, within),)))
            symbol = Symbol(memory.dtype.compute, point.lanes, f"t{tensor.name}")
            self._lets[address] = Let(symbol, convert(element, symbol.dtype))
        return self._lets[address].symbol

    def _from_shared(self, point: Point, address: Address, offset: Index) -> Expr | None:
        source = address.memory
        if (source, offset) not in self._fetched:
            if source.dtype.itemsize > self._spare_bytes:
                return None
            self._spare_bytes -= source.dtype.itemsize
            row = self._fetched[source, offset] = self.reserve(f"{source.name}_row", source.dtype)
            self._requests.append(Effect("fetch", (self.address(row), address), lanes=point.lanes))
        return load(point, self.address(self._fetched[source, offset]))


def requests_and_rest(
    body: Sequence[Statement], turn: Symbol | None = None
) -> tuple[tuple[Statement, ...], tuple[Statement, ...]]:
    """A turn as two, of which the first only asks for vectors. Each has the indices it needs."""
    requests: list[Statement] = []
    rest: list[Statement] = []
    for statement in body:
        match statement:
            case Effect(op="fetch"):
                requests.append(statement)
            case Assign(targets=(Element(index=index),)) if index is turn:
                requests.append(statement)
            case If(condition, then, ()):
                early, late = requests_and_rest(then, turn)
                requests += [If(condition, early)] if early else []
                rest.append(If(condition, late))
            case _:
                requests += [statement] if isinstance(statement, Let) else []
                rest.append(statement)
    return _without_unused(requests), _without_unused(rest)


def arrays_of(requests: Sequence[Statement]) -> list[Variable]:
    arrays = []
    for statement in requests:
        match statement:
            case Assign(targets=(Element(array=array),)):
                arrays.append(array)
            case If():
                arrays += arrays_of(statement.then)
    return arrays


def _without_unused(body: Sequence[Statement]) -> tuple[Statement, ...]:
    kept: list[Statement] = []
    needed: set[Used] = set()
    for statement in reversed(body):
        if not isinstance(statement, Let) or statement.symbol in needed:
            kept.append(statement)
            used = used_by([statement])
            needed.update(used, *(each.within for each in used if isinstance(each, Load)))
    return tuple(reversed(kept))
