"""Vectors that a thread asks for before it needs them.

A row that several passes read is fetched to shared memory. A loop that streams takes a few turns'
vectors into registers. Either way the loop is cut in two, so that every load is under way before
the first is used. An element that is not held is read or computed again, so none has to be.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fuser.analysis.algebra import ONE, Index, Var
from fuser.analysis.indexing import Access
from fuser.dtypes import DataType
from fuser.kernel.expressions import Address, Element, Expr, Load, Memory, Symbol, Variable
from fuser.kernel.primitives import convert
from fuser.kernel.statements import Assign, Effect, If, Let, Statement
from fuser.kernel.uses import Used, used_by
from fuser.lowering import unrolling
from fuser.lowering.frame import Frame
from fuser.lowering.points import Point
from fuser.lowering.values import Sources, load
from fuser.ops.values import Value, from_parts
from fuser.scheduling.schedule import Schedule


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
    def __init__(self, schedule: Schedule, frame: Frame, sources: Sources) -> None:
        # Set by the loop whose body is being lowered.
        self.turn: InShared | Ahead | None = None
        self.kept: dict[Access, list[Memory]] = {}
        self.memories: set[Memory] = set()
        self._held, self._frame, self._sources = schedule.held, frame, sources
        self._streams = schedule.streams
        self._spare_bytes = schedule.held.input_bytes if schedule.held else 0
        self._fetched: dict[tuple[Memory, Index], Memory] = {}
        self._requests: list[Statement] = []
        self._lets: dict[Address, Let] = {}
        sources.held = self._find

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
