"""The shape of a function's control flow: its loops, what leads where, and what is still needed."""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Iterable

from fuser.frontends.jit.cpython import instructions
from fuser.frontends.jit.cpython.instructions import Kind
from fuser.graphs import postorder

# Where a function that has returned is.
RETURNED = -1

_READS = (Kind.LOAD, Kind.TAKE, Kind.DELETE, Kind.MAKE_CELL, Kind.LOAD_CELL, Kind.STORE_CELL)
_BINDS = (Kind.STORE, Kind.TAKE, Kind.DELETE, Kind.MAKE_CELL)


class Bytecode:
    """A place is the number of an instruction. A set of variables is an integer of their bits."""

    def __init__(self, code: types.CodeType) -> None:
        self.instructions = instructions.decode(code)
        self.names = instructions.variable_names(code)
        cells = {*code.co_cellvars, *code.co_freevars}
        self._cells = sum(1 << n for n, name in enumerate(self.names) if name in cells)
        # `super()` reads the first argument unseen.
        self._cells |= "super" in code.co_names
        # A formula in a string may name any variable.
        self.has_formulas = not instructions.TAKE_FORMULAS.isdisjoint(code.co_names)
        self._cells |= (1 << len(self.names)) - 1 if self.has_formulas else 0
        self._graphs: dict[tuple[int, bool], ControlFlow] = {}
        self.start = self.landing(0)

    def landing(self, place: int) -> int:
        """The first instruction from here on that does something."""
        passed = set()
        while self.instructions[place].kind in (Kind.NOTHING, Kind.JUMP) and place not in passed:
            passed.add(place)
            target = self.instructions[place].target
            place = place + 1 if target is None else target
        return place

    def successors(self, place: int) -> list[int]:
        instruction = self.instructions[place]
        goes_on = instruction.kind not in (Kind.JUMP, Kind.RETURN, Kind.RAISE)
        following = [place + 1] if goes_on and place + 1 < len(self.instructions) else []
        jumps = [] if instruction.target is None else [instruction.target]
        return [*map(self.landing, jumps + following)]

    def handler_leads_to(self, head: int) -> bool:
        """Whether a handler of exceptions can go on to the next turn of this `for`."""
        earlier = reversed(range(head))
        entry = next(n for n in earlier if self.instructions[n].kind is not Kind.NOTHING)
        # What follows a handler may raise, but the handlers of that are among these too.
        handlers = {each.handler for each in self.instructions if each.handler is not None}
        return head in postorder(handlers, lambda n: () if n == entry else self.successors(n))

    @functools.cached_property
    def _live(self) -> list[int]:
        live = [0] * len(self.instructions)
        is_changing = True
        while is_changing:
            is_changing = False
            for place, each in reversed(list(enumerate(self.instructions))):
                needed = _union(live[n] for n in self.successors(place))
                if each.kind is Kind.STORE:
                    needed &= ~(1 << each.argument)
                elif each.kind in _READS:
                    needed |= 1 << each.argument
                needed |= 0 if each.handler is None else live[each.handler]
                is_changing |= needed != live[place]
                live[place] = needed
        return live

    def live(self, places: Iterable[int]) -> int:
        """The variables that may be read from any of these places on. A cell always may."""
        return _union(self._live[place] | self._cells for place in places if place != RETURNED)

    def bound_in(self, places: Iterable[int]) -> int:
        each = map(self.instructions.__getitem__, places)
        return _union(1 << i.argument for i in each if i.kind in _BINDS)

    def graph(self, start: int | None = None, is_turn: bool = False) -> ControlFlow:
        """What can be reached from `start` without going round a loop that it lies in.

        With `is_turn`, that goes for a loop that begins there too.
        """
        key = self.start if start is None else start, is_turn
        if key not in self._graphs:
            loops = {} if key == (self.start, False) else self.graph().loops
            around = (h for h, body in loops.items() if start in body and (is_turn or h != start))
            self._graphs[key] = ControlFlow(self, key[0], frozenset(around))
        return self._graphs[key]


class ControlFlow:
    def __init__(self, code: Bytecode, start: int, ends: frozenset[int]) -> None:
        self.ends = ends
        edges: dict[int, list[int]] = {}

        def following(place: int) -> list[int]:
            edges[place] = [n for n in code.successors(place) if n not in ends]
            return edges[place]

        order = postorder([start], following)[::-1]
        # But for the way back to the head of a loop, each place comes after all that lead to it.
        self.rank = {place: number for number, place in enumerate(order)}
        self._before: dict[int, list[int]] = {place: [] for place in order}
        latches: dict[int, list[int]] = {}
        for place in order:
            for later in edges[place]:
                is_back = self.rank[later] <= self.rank[place]
                (latches.setdefault(later, []) if is_back else self._before[later]).append(place)

        def body(head: int) -> frozenset[int]:
            def earlier(place: int) -> list[int]:
                return latches.get(place, []) + (self._before[place] if place != head else [])

            return frozenset(postorder([head], earlier))

        self.loops = {head: body(head) for head in latches}
        # For each place, those that all ways to it go through.
        self._through = {start: 1 << start}
        for place in order[1:]:
            common = functools.reduce(int.__and__, (self._through[p] for p in self._before[place]))
            self._through[place] = common | 1 << place
        # The places from which all ways lead to a `raise`.
        self.doomed: set[int] = set()
        for place in reversed(order):
            after = code.successors(place)
            if code.instructions[place].kind is Kind.RAISE or (after and set(after) <= self.doomed):
                self.doomed.add(place)
        # For each loop, the branches that leave it and where to. A `for` that runs out is not one.
        leaving = {
            head: [
                (place, later)
                for place in sorted(inside)
                for number, later in enumerate(code.successors(place))
                if later not in inside and later not in self.doomed
                if number or place != head or code.instructions[head].kind is not Kind.NEXT
            ]
            for head, inside in self.loops.items()
        }
        self.exits = {head: sorted({to for _, to in ways}) for head, ways in leaving.items()}
        # CPython spells a `while`'s test twice: before the loop, and at the end of its body.
        self._tests = {
            (code.instructions[place].line, later): head
            for head, ways in leaving.items()
            for place, later in ways
            if code.instructions[head].kind is not Kind.NEXT
        }

    def tested(self, line: int, places: Iterable[int]) -> set[int]:
        """The `while` that a branch on this line to these places may skip."""
        return {self._tests[line, place] for place in places if (line, place) in self._tests}

    def is_behind(self, place: int, gate: int) -> bool:
        """Whether all ways to `place` go through `gate`."""
        return bool(self._through.get(place, 0) >> gate & 1)

    def is_only_way(self, source: int, place: int) -> bool:
        return self._before.get(place) == [source]


def _union(sets: Iterable[int]) -> int:
    return functools.reduce(int.__or__, sets, 0)


_codes: weakref.WeakKeyDictionary[types.CodeType, Bytecode] = weakref.WeakKeyDictionary()


def read(code: types.CodeType) -> Bytecode:
    if code not in _codes:
        _codes[code] = Bytecode(code)
    return _codes[code]
