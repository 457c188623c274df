"""The reverse of a loop takes its turns from last to first.

The forward loop writes to tapes what the reverse cannot cheaply compute again. If those would be
large, it runs in *chunks*, and keeps only the state before each. The reverse then fills the tapes
again for one chunk at a time, so memory grows as the square root of the number of turns.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from fuser.autodiff.costs import NEVER
from fuser.autodiff.draft import axes_like
from fuser.autodiff.steps import (
    Bind,
    body_of,
    gives,
    leaves,
    live_carries,
    prune,
    takes,
)
from fuser.autodiff.tapes import Tape, Turns
from fuser.dtypes import DataType
from fuser.ir import control, flow, sizes
from fuser.ir.nodes import Value
from fuser.ir.scalars import ZERO, Scalar, apply
from fuser.ir.sizes import compute

if TYPE_CHECKING:
    from fuser.autodiff.sweep import Sweep

# Tapes of up to this many bytes are kept whole.
TAPE_BYTES = 64 * 2**20
# Chunks save little if the state is this many times larger than a turn's rows.
_LARGEST_STATE = 16

Bounds = tuple[Scalar, Scalar]


def reverse_loop(outer: Sweep, loop: flow.Loop) -> None:
    outer.b.line = loop.where
    _Reversal(outer, loop).build()


class _Reversal:
    def __init__(self, outer: Sweep, loop: flow.Loop) -> None:
        b = self._b = outer.b
        self._outer, self._loop, self._turns = outer, loop, Turns(b, loop)
        body = [step for step in body_of(loop.body) if not isinstance(step, flow.Exit)]
        inner = {carry.inner for carry in loop.carries}
        self._carries = [carry for carry in self._turns.carries if carry.inner in outer.active]
        only_body = replace(loop, carries=tuple(c._replace(initial=ZERO) for c in loop.carries))
        reached, views = outer.reached(takes(only_body))

        # The gradients that a turn of the reverse is given, and those that it gives.
        sweep, ends = outer.inner(body, inner), [*(c.next for c in self._carries), *reached]
        entering = [b.given(value.dtype.widened, b.like(axes_like(value))) for value in ends]
        b.masked.update(entering)
        with b.listing() as steps:
            for value, gradient in zip(ends, entering, strict=True):
                sweep.add(value, gradient)
            sweep.run([*views, *body])
            leaving = sweep.take_last([*(c.inner for c in self._carries), *reached])
        b.line, count = loop.where, len(self._carries)
        kept = [n for n in range(len(ends)) if n < count or leaving[n] is not entering[n]]
        self._reached = [ends[n] for n in kept[count:]]
        self._entering, self._leaving = ([each[n] for n in kept] for each in (entering, leaving))
        self._backward, needs = prune(steps, self._leaving)
        needs |= leaves(self._entering)

        self._whole = sweep.forward(body)
        self._own = {
            *inner,
            *filter(None, [loop.counter]),
            *(v for s in self._whole for v in gives(s)),
        }
        turns = outer.prices.turns(loop)
        stored = outer.prices.cheapest(
            self._whole,
            needs,
            lambda value: outer.price_of_storing(value) if value in self._own else NEVER,
            lambda value: NEVER if value in inner else outer.price_of_having(value, turns),
        )
        assert stored is not None
        self._stored, self._plain, self._taping = stored, body, sweep.forward(body, stored)
        self._tapes: list[Tape] = []

    def build(self) -> None:
        b, outer, loop = self._b, self._outer, self._loop
        with b.listing() as forward:
            bounds, has_run = self._count_turns()
            self._tapes = self._measure(bounds)
            chunks = self._chunks(bounds)
            with b.listing() as taping:
                state, kept = chunks.forward() if chunks else self._record(bounds)
            if has_run or not self._tapes:
                b.add(*[] if has_run else [loop], *prune(taping, kept).steps)
            else:
                b.add(*taping)
                self._turns.bind([carry.final for carry in self._turns.carries], state)
        outer.replaced[loop] = forward
        ends = [*(carry.final for carry in self._carries), *self._reached]
        gradients: list[Value] = [*map(outer.take, ends)]
        found = (
            chunks.backward(kept, gradients) if chunks else self.reverse(bounds, kept, gradients)
        )
        b.masked.update(found)
        starts = [*(carry.initial for carry in self._carries), *self._reached]
        for value, gradient in zip(starts, found, strict=True):
            outer.add(value, b.fit(gradient, value))

    def _count_turns(self) -> tuple[Bounds, bool]:
        """A loop that may exit runs once first, so that the tapes can be made long enough."""
        b, loop = self._b, self._loop
        if len(self._plain) == len(loop.body):
            return (loop.start, loop.stop), False
        so_far, count = b.variable(DataType.Int), b.variable(DataType.Int)
        counting = flow.Carry(so_far, ZERO, apply("add", so_far, 1), count)
        b.add(replace(loop, carries=(*loop.carries, counting)))
        if loop.counter is None:
            return (ZERO, count), True
        return (loop.start, apply("minimum", apply("add", loop.start, count), loop.stop)), True

    def _measure(self, bounds: Bounds) -> list[Tape]:
        """A size that differs between turns gets a bound, by proof or else by running the loop."""
        b, shapes = self._b, [[axis.extent for axis in axes_like(v)] for v in self._stored]
        varying = dict.fromkeys(
            n for shape in shapes for n in shape if self._own & leaves([n]).keys()
        )
        most = {size: found for size in varying if (found := self._outer.ranges.most(size))}
        if unknown := [size for size in varying if size not in most]:
            with b.listing() as steps:
                _, maxima = self._turns.run(
                    self._whole, bounds, self._turns.initial, maxima=unknown
                )
            b.add(*prune(steps, maxima).steps)
            most |= zip(unknown, maxima, strict=True)  # type: ignore[arg-type]
        pairs = zip(self._stored, shapes, strict=True)
        return [Tape(b, value, [most.get(n, n) for n in shape]) for value, shape in pairs]

    def _chunks(self, bounds: Bounds) -> _Chunks | None:
        prices, turns = self._outer.prices, self._turns
        live, _ = live_carries(self._loop.carries, self._taping, self._stored)
        rows = sum(map(prices.storing, self._stored))
        is_large = sum(prices.storing(carry.inner) for carry in live) > _LARGEST_STATE * rows
        is_resized = any(carry not in turns.carries for carry in live)
        # A short run of numbers, in each turn of another loop.
        is_small = self._outer.is_in_loop and not any(tape.shape for tape in self._tapes)
        if not self._tapes or is_large or is_resized or is_small:
            return None
        return _Chunks(self, bounds, [turns.carries.index(carry) for carry in live])

    def _record(self, bounds: Bounds) -> tuple[list[Value], list[Value]]:
        rows = compute("maximum", _span(bounds), 0)
        return self.record(bounds, self._turns.initial, [tape.blank(rows) for tape in self._tapes])

    def record(
        self, bounds: Bounds, state: Sequence[Value], tapes: Sequence[Value]
    ) -> tuple[list[Value], list[Value]]:
        return self._turns.run(
            self._taping, bounds, state, dict(zip(self._tapes, tapes, strict=True))
        )

    def resized(self) -> list[tuple[int, int]]:
        """The axes of the gradients that change size."""
        carries = self._turns.carries
        pairs = ((carries[number], dim) for number, dim in self._turns.resized)
        return [(self._carries.index(carry), dim) for carry, dim in pairs if carry in self._carries]

    def reverse(
        self, bounds: Bounds, tapes: Sequence[Value], gradients: list[Value]
    ) -> list[Value]:
        b, loop = self._b, self._loop
        held = {tape.value: (tape, rows) for tape, rows in zip(self._tapes, tapes, strict=True)}

        def turn(count: Scalar, carried: list[Value]) -> Sequence[Value]:
            row = compute("sub", compute("sub", bounds[1], 1), count)

            def read(value: Value) -> None:
                tape, rows = held[value]
                b.add(Bind(value, tape.read(rows, row)))

            if loop.counter:
                b.add(
                    Bind(loop.counter, row if bounds[0] is ZERO else apply("add", bounds[0], row))
                )
            b.add_and_visit(self._whole, held, read)
            for own, given in zip(self._entering, carried, strict=True):
                b.add(Bind(own, b.fit(given, own)))
            b.add(*self._backward)
            return self._leaving

        return control.counted_loop(b, (*bounds, 1), turn, gradients, self.resized())


def _span(bounds: Bounds) -> Scalar:
    return bounds[1] if bounds[0] is ZERO else compute("sub", bounds[1], bounds[0])


def _bytes(tapes: Sequence[Tape]) -> Scalar:
    each = (
        sizes.product([*tape.shape, sizes.as_scalar(tape.value.dtype.itemsize)]) for tape in tapes
    )
    return compute("maximum", functools.reduce(functools.partial(compute, "add"), each, ZERO), 1)


class _Chunks:
    """The last chunk is a full one, and its tapes are written by the first run."""

    def __init__(self, reversal: _Reversal, bounds: Bounds, live: list[int]) -> None:
        b = self._b = reversal._b
        self._reversal, self._turns, self._bounds = reversal, reversal._turns, bounds
        inner = {number: self._turns.carries[number].inner for number in live}
        self._states = {n: Tape(b, v, [a.extent for a in axes_like(v)]) for n, v in inner.items()}
        turns, row = compute("maximum", _span(bounds), 1), _bytes(reversal._tapes)
        state = _bytes([*self._states.values()])
        n, ours, theirs = (b.cast(size, DataType.Double) for size in (turns, state, row))
        # Tapes and states take the least room together when they take the same.
        even = b.pointwise("sqrt", b.pointwise("truediv", b.pointwise("mul", n, ours), theirs))
        assert isinstance(even, Scalar)
        fitting = compute("floor_divide", TAPE_BYTES, row)
        length = compute("maximum", compute("add", b.cast(even, DataType.Int), 1), fitting)
        self._length = compute("minimum", length, turns)
        self._count = compute("ceildiv", turns, self._length)

    def _chunk(self, later: Scalar) -> Bounds:
        """The one that has this many after it."""
        start, stop = self._bounds
        if later is not ZERO:
            stop = apply("minimum", apply("sub", stop, apply("mul", later, self._length)), stop)
        return compute("maximum", compute("sub", stop, self._length), start), stop

    def forward(self) -> tuple[list[Value], list[Value]]:
        """Gives the last state, and then the tapes followed by the states that are kept."""
        b, turns, count = self._b, self._turns, len(self._turns.carries)
        last = compute("sub", self._count, 1)

        def chunk(number: Scalar, carried: list[Value]) -> list[Value]:
            later, held = (
                apply("sub", last, number),
                zip(self._states.items(), carried[count:], strict=True),
            )
            kept = [tape.write(rows, later, carried[n]) for (n, tape), rows in held]
            state, _ = turns.run(self._reversal._plain, self._chunk(later), carried[:count])
            return [*state, *kept]

        blanks = [tape.blank(self._count) for tape in self._states.values()]
        found = control.counted_loop(
            b, (0, last, 1), chunk, [*turns.initial, *blanks], turns.resized
        )
        tapes = [tape.blank(self._length) for tape in self._reversal._tapes]
        state, filled = self._reversal.record(self._chunk(ZERO), found[:count], tapes)
        b.bulky.update(kept := [*filled, *found[count:]])
        return state, kept

    def backward(self, kept: Sequence[Value], gradients: list[Value]) -> list[Value]:
        reversal, count, taped = self._reversal, len(gradients), len(self._reversal._tapes)

        def chunk(later: Scalar, carried: list[Value]) -> list[Value]:
            (start, stop), state = self._chunk(later), list(self._turns.initial)
            for (number, tape), rows in zip(self._states.items(), kept[taped:], strict=True):
                state[number] = tape.read(rows, later)
            missing = apply("minimum", apply("where", apply("eq", later, 0), start, stop), stop)
            _, tapes = reversal.record((start, missing), state, carried[count:])
            return [*reversal.reverse((start, stop), tapes, carried[:count]), *tapes]

        initial, bounds = [*gradients, *kept[:taped]], (0, self._count, 1)
        return control.counted_loop(self._b, bounds, chunk, initial, reversal.resized())[:count]
