"""Interprets a loop's body once for all turns.

What the body changes, and into what, shows only once it has been interpreted. So it is interpreted
again, on wider assumptions, until those hold at its end too.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from fuser.dtypes import DataType
from fuser.frontends.jit import arrays, forms
from fuser.frontends.jit.arrays import Array
from fuser.frontends.jit.branches import negated
from fuser.frontends.jit.cpython.instructions import ITERATOR_WIDTH, NULL, Kind
from fuser.frontends.jit.forms import ANY, Form, Mixed, Numeric, Shaped, Tupled
from fuser.frontends.jit.frames import Frame, State, Target
from fuser.frontends.jit.memory import Memory, unlink
from fuser.frontends.jit.numbers import Number, as_size
from fuser.frontends.jit.rules import scalars
from fuser.frontends.jit.rules.ufuncs import as_tensor, op
from fuser.frontends.jit.trace import Cell, Region, current, refuse
from fuser.frontends.jit.values import Cursor, Outer, Unknown
from fuser.ir import control, sizes
from fuser.ir.nodes import Value
from fuser.ir.order import shorten
from fuser.ir.scalars import TRUE, Scalar

# A carried Python integer stays below this. One that gains less than `_SLOWLY` in a turn could not
# leave 64 bits in a lifetime, and needs no check.
_CARRIED, _SLOWLY = 2**56, 2**8
_MOST_ATTEMPTS = 32

# A variable by its number, or a cell.
Place = int | Cell


class _Again(Exception):
    pass


def compile_loop(frame: Frame, head: int, turn: Callable[[Any], None], is_entered: bool) -> None:
    """`turn` takes the item of a `for`, and goes on to the head or out of the loop.

    A loop that `is_entered` has at least one turn. Other targets of the frame must be among its
    exits, and it then starts as if it had been left that way.
    """
    trace = current()
    trace.settle()
    loop = _Loop(frame, head, turn, is_entered)
    # A loop inside another is met again in each attempt at that, and starts from what was learnt.
    key = (frame.code, head, is_entered, *map(_kind, frame.state.variables))
    loop.recall(*trace.loops.get(key, ({}, ())))
    for _ in range(_MOST_ATTEMPTS):
        marks = len(trace.b.tensors), len(trace.spoiled), len(trace.links), trace.work, trace.ops
        try:
            loop.attempt()
            trace.has_loop, trace.loops[key] = True, loop.lessons()
            return
        except Exception as error:
            frame.state, trace.work, trace.ops = loop.entry, *marks[3:]
            trace.b.discard(marks[0])
            shorten([trace.spoiled], marks[1:2])  # type: ignore[list-item]
            unlink(marks[2])
            if type(error) is not _Again:
                raise
    refuse("the loop's variables keep changing their types")


def _kind(value: Any) -> Any:
    if type(value) is Array:
        return value.types, value.dtype, value.ndim
    return type(value), type(getattr(value, "value", None)) if type(value) in (
        Outer,
        Number,
    ) else None


class _Loop:
    def __init__(
        self, frame: Frame, head: int, turn: Callable[[Any], None], is_entered: bool
    ) -> None:
        self._frame, self._head, self._turn, self._is_entered = frame, head, turn, is_entered
        self.entry, code = frame.state, frame.code
        body, first = frame.graph.loops[head], code.instructions[head]
        self._cursor: Cursor | None = None
        self._end = None
        if first.kind is Kind.NEXT:
            self._cursor, self._end = self.entry.stack[-ITERATOR_WIDTH], code.successors(head)[0]
        self._exits = frame.graph.exits[head]
        self._skipping = {p: target for p, target in self.entry.targets.items() if p != head}
        at_head = frame.live(self.entry.targets)
        needed = code.bound_in(body) & (at_head | frame.live(self._exits))
        numbers = [n for n in range(len(code.names)) if needed >> n & 1]
        # `x += y` binds `x` to the array that it held, so one is carried only once it changes.
        held = {n: self._initial(n) for n in numbers if at_head >> n & 1}
        self._kept = {n: x for n, x in held.items() if type(x) is Array and not x.is_scalar}
        numbers = [n for n in numbers if n not in self._kept]
        # None while nothing is known of it.
        self._forms: dict[Place, Form | None] = {
            n: _widened(forms.form_of(self._initial(n))) if at_head >> n & 1 else None
            for n in numbers
        }
        # Those whose first value the loop does not carry, with what a turn finds in its place.
        self._blind: dict[Place, Any] = {n: NULL for n in numbers if not at_head >> n & 1}
        self._memories: list[Memory] = []
        self._shared: set[tuple[int, int | Memory]] = set()

    def lessons(self) -> tuple[dict[int, Form | None], list[int]]:
        """The variables that are carried, with each number's form, and those written through."""
        carried: dict[int, Form | None] = {
            n: f if isinstance(f, Numeric) else None
            for n, f in self._forms.items()
            if isinstance(n, int)
        }
        held = map(forms.resolved_array, self.entry.variables)
        return carried, [
            n for n, x in enumerate(held) if x is not None and x.memory in self._memories
        ]

    def recall(self, carried: dict[int, Form | None], written: Sequence[int]) -> None:
        for number, form in carried.items():
            if number in self._kept:
                self._forms[number] = forms.form_of(self._kept.pop(number))
            elif form and number in self._forms:
                joined = forms.join(self._forms[number] or form, form)
                self._forms[number] = joined if isinstance(joined, Numeric) else self._forms[number]
        held = (forms.resolved_array(self.entry.variables[number]) for number in written)
        self._memories = [*dict.fromkeys(x.memory for x in held if x is not None)]

    def _initial(self, place: Place) -> Any:
        return forms.resolved(
            self.entry.variables[place] if isinstance(place, int) else place.value
        )

    def _carried(self) -> list[tuple[Place, Form]]:
        return [(place, form) for place, form in self._forms.items() if form]

    def attempt(self) -> None:
        trace, frame, carried = current(), self._frame, self._carried()
        b, where = trace.b, trace.b.where()
        firsts = [ANY if place in self._blind else self._initial(place) for place, _ in carried]
        initial: list[Value] = [*self._stays(self._skipping), *(m.value for m in self._memories)]
        names = ["goes_on"] * len(self._exits) + [self._name_of(m) for m in self._memories]
        resized = []
        for (place, form), value in zip(carried, firsts, strict=True):
            parts = iter(form.parts(value))
            name = frame.name(place) if isinstance(place, int) else "value"
            for leaf in form.leaves():
                if isinstance(leaf, Shaped):
                    resized += [(len(initial), d) for d, n in enumerate(leaf.shape) if n is None]
                if isinstance(leaf, Shaped | Numeric):
                    # Only indices are worth a trip from a kernel to the executor in each turn.
                    is_index = isinstance(leaf, Numeric) and leaf.types <= {int, bool}
                    initial.append(next(parts) if is_index else as_tensor(next(parts)))
                    initial += (
                        [next(parts)] if isinstance(leaf, Numeric) and len(leaf.types) > 1 else []
                    )
            names += [name] * (len(initial) - len(names))
        sources = [
            m for (_, form), v in zip(carried, firsts, strict=True) for m in form.memories(v)
        ]
        self._at_entry = forms.sharing(sources)

        if self._cursor:
            bounds, item = _counting(self._cursor)
            finals = control.counted_loop(
                b,
                bounds,
                lambda index, inner: self._body(lambda: item(index), inner, where),
                initial,
                resized,
                [self._counter_name(), *names],
            )
        else:
            finals = control.while_loop(
                b,
                self._goes_on,
                lambda inner: self._body(lambda: None, inner, where),
                initial,
                resized,
                names,
            )
        self._leave(iter(finals))

    def _name_of(self, memory: Memory) -> str:
        held = enumerate(map(forms.resolved_array, self.entry.variables))
        holders = (n for n, x in held if x is not None and x.memory is memory)
        return next(map(self._frame.name, holders), "array")

    def _counter_name(self) -> str:
        code = self._frame.code
        store = code.instructions[code.successors(self._head)[1]]
        return code.names[store.argument] if store.kind is Kind.STORE else "turn"

    def _goes_on(self, values: Sequence[Any]) -> Scalar:
        return sizes.all_of(*values[: len(self._exits)])

    def _stays(self, targets: dict[int, Target]) -> list[Value]:
        """For each exit, whether it is not taken."""
        return [negated(targets[p].condition) if p in targets else TRUE for p in self._exits]

    def _set(self, state: State, place: Place, value: Any) -> None:
        if isinstance(place, int):
            state.variables[place] = value
        else:
            place.set(value)

    def _body(self, item: Callable[[], Any], inner: list[Value], where: Any) -> list[Value]:
        trace, frame = current(), self._frame
        if self._cursor and self._exits:
            control.leave_unless(trace.b, self._goes_on(inner))
        region, parts = Region(trace.tick(), repeats=True), iter(inner[len(self._exits) :])
        with trace.inside(region):
            state = frame.state = self.entry.copy()
            state.keep([self._head])
            for memory in self._memories:
                memory.set(next(parts))
            made: list[Memory] = []
            own = {place: form.build(parts, made) for place, form in self._carried()}
            forms.link(made, self._at_entry | self._shared)
            for place, value in (own | self._blind).items():
                self._set(state, place, value)
            self._turn(item())
            self._last = frame.state
            following = self._following(region, own)
        trace.b.line = where
        return following

    def _following(self, region: Region, own: dict[Place, Any]) -> list[Value]:
        """What the next turn starts from, if it has the forms that this one did."""
        state, live = self._last, self._frame.live(self._last.targets)
        if not state.targets.keys() <= {self._head, *self._exits}:
            refuse("this raises an exception")
        held = {n: forms.resolved(state.variables[n]) for n in self._kept if live >> n & 1}
        if changed := [n for n, value in held.items() if value is not self._kept[n]]:
            self._forms |= {n: forms.form_of(self._kept.pop(n)) for n in changed}
            self._memories, self._shared = [], set()
            raise _Again
        known = len(self._forms) + len(self._memories)
        for cell in region.before:
            if type(cell) is Memory and cell not in self._memories:
                self._memories.append(cell)
            elif type(cell) is not Memory and cell not in self._forms:
                first = forms.resolved(region.before[cell])
                if first is not forms.resolved(cell.value):
                    self._forms[cell] = _widened(forms.form_of(first))
        is_settled = known == len(self._forms) + len(self._memories)
        self._nexts: dict[Place, Any] = {}
        for place, form in self._forms.items():
            if isinstance(place, int) and not live >> place & 1:
                self._nexts[place] = ANY
                continue
            value = state.variables[place] if isinstance(place, int) else place.value
            self._nexts[place] = value = forms.resolved(value)
            self._forms[place] = self._widen(place, form, value, region.start)
            is_settled &= self._forms[place] == form
        if not is_settled:
            self._shared = set()
            raise _Again
        carried = self._carried()
        sources = [m for place, form in carried for m in form.memories(self._nexts[place])]
        self._at_end = {
            (number, other)
            for number, other in forms.sharing(sources)
            if isinstance(other, int) or other.born < region.start
        }
        if not self._at_end <= self._at_entry | self._shared:
            self._shared |= self._at_end
            raise _Again
        leaves = (leaf for _, form in carried for leaf in form.leaves())
        if self._skipping and not all(isinstance(leaf, Numeric) for leaf in leaves):
            refuse("a variable needs the loop to have a turn")
        following = self._stays(state.targets)
        following += [memory.read(()) for memory in self._memories]
        for place, form in carried:
            _check_growth(form, self._nexts[place])
            following += form.parts(self._nexts[place])
        self._extra = [
            v if forms.is_older(v, region.start) else Unknown("a loop is left in mid-expression")
            for v in state.stack[len(self.entry.stack) :]
        ]
        return following

    def _widen(self, place: Place, form: Form | None, value: Any, start: int) -> Form:
        new = _widened(forms.form_of(value, start if form is None else None))
        if form is None:
            return new
        joined = forms.join(form, new)
        if isinstance(joined, Mixed) and self._is_entered and place not in self._blind:
            # The body may assign it before it reads it.
            self._blind[place] = joined.build(iter(()), [])
            return _widened(forms.form_of(value, start))
        return joined

    def _leave(self, finals: Iterator[Value]) -> None:
        state = self._frame.state = self.entry.copy()
        flags = [negated(current().b.as_scalar(next(finals))) for _ in self._exits]
        for memory in self._memories:
            memory.set(next(finals))
        made: list[Memory] = []
        for place, form in self._carried():
            value = form.build(finals, made)
            self._set(
                state, place, _narrowed(value, self._nexts[place]) if self._is_entered else value
            )
        forms.link(made, self._at_end if self._is_entered else self._at_entry | self._shared)

        state.stack += self._extra
        reached = self._last.targets | self._skipping
        state.targets = {
            p: Target(flag, reached[p].height)
            for p, flag in zip(self._exits, flags, strict=True)
            if p in reached
        }
        if self._end is not None:
            others = [t.condition for place, t in state.targets.items() if place != self._end]
            height = len(self.entry.stack) - ITERATOR_WIDTH
            state.targets[self._end] = Target(negated(sizes.any_of(*others)), height)
        if not state.targets:
            refuse("the loop never ends")
        state.keep([*state.targets])


def _counting(cursor: Cursor) -> tuple[tuple[Scalar, Scalar, Scalar], Callable[[Scalar], Any]]:
    """The bounds of the turns that are left, and what gives the item for an index among those."""
    items, span = cursor.items, cursor.items.span
    if span is None:
        bounds = cursor.position, items.count(), 1
    else:
        bounds = (
            items.item(cursor.position) if cursor.position else span.start,
            span.stop,
            span.stride,
        )
    bound = max(map(scalars.bound_of, bounds[:2]))
    start, stop, step = map(as_size, bounds)

    def item(index: Scalar) -> Any:
        number = arrays.scalar(index, [int], bound=bound)
        return number if span else items.item(number)

    return (start, stop, step), item


def _widened(form: Form) -> Form:
    if isinstance(form, Tupled):
        return Tupled(tuple(map(_widened, form.items)), form.kind)
    return replace(form, bound=_CARRIED) if isinstance(form, Numeric) else form


def _check_growth(form: Form, value: Any) -> None:
    if value is ANY:
        return
    if isinstance(form, Tupled):
        for pair in form.pairs(value):
            _check_growth(*pair)
    is_integer = isinstance(form, Numeric) and int in arrays.types_of(value)
    if isinstance(form, Numeric) and is_integer and scalars.bound_of(value) > _CARRIED + _SLOWLY:
        b = current().b
        wide = DataType.Int if form.dtype.is_integer else DataType.Double
        held = b.cast(scalars.held_as(value, form.dtype), wide)
        is_small = op("logical_and", op("gt", held, -_CARRIED), op("lt", held, _CARRIED))
        if len(arrays.types_of(value)) > 1:
            is_small = op("logical_or", is_small, op("ne", value.tag, arrays.type_code(int)))
        b.require(is_small, "a Python integer does not fit in 64 bits.")


def _narrowed(final: Any, last: Any) -> Any:
    """After at least one turn, a number has a type that a turn leaves."""
    if last is ANY or not arrays.is_scalar(final) or not arrays.is_scalar(last):
        return final
    types = arrays.types_of(last)
    dtype = scalars.holder(types)
    assert dtype is not None
    return arrays.scalar(current().b.cast(final.loose(), dtype), types, final.tag, final.bound)
