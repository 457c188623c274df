"""Runs stretches of a loop's turns, and keeps a value of each turn in a row of a *tape*."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from fuser.autodiff.draft import Draft, axes_like
from fuser.autodiff.steps import Bind, Step
from fuser.ir import control, flow, nodes, views
from fuser.ir.domains import AxisKind
from fuser.ir.nodes import TensorView, Value
from fuser.ir.scalars import ONE, ZERO, Scalar
from fuser.ir.sizes import compute


class Tape:
    """`shape` is that of a row. It is larger than the value where that differs between turns."""

    def __init__(self, b: Draft, value: Value, shape: Sequence[Scalar]) -> None:
        self._b, self.value, self.shape = b, value, tuple(shape)
        sizes = zip(axes_like(value), shape, strict=True)
        self._parts = {d: axis.extent for d, (axis, n) in enumerate(sizes) if axis.extent is not n}

    def blank(self, rows: Scalar) -> TensorView:
        b = self._b
        axes = [
            b.axis(size, None if dim in self._parts else axis.kind)
            for dim, (axis, size) in enumerate(zip(axes_like(self.value), self.shape, strict=True))
        ]
        first = b.axis(rows, None if rows is ONE else AxisKind.ITERATION)
        return b.blank(self.value.dtype, [first, *axes])

    def _row(self, tape: Value, row: Scalar) -> TensorView:
        assert isinstance(tape, TensorView)
        b, whole = self._b, views.element(self._b, tape, 0, row)
        for dim, size in self._parts.items():
            fits = compute("le", size, self.shape[dim])
            b.require(fits, "a size in this loop differs when it is run again for its gradient.")
        windows = {dim: (ZERO, ONE, size) for dim, size in self._parts.items()}
        return views.resized(b, nodes.View("slice"), [whole], whole, windows)

    def write(self, tape: Value, row: Scalar, value: Value) -> TensorView:
        assert isinstance(tape, TensorView)
        part = self._row(tape, row)
        return control.update(self._b, tape, part, self._b.fit(value, part))

    def read(self, tape: Value, row: Scalar) -> Value:
        part = self._row(tape, row)
        if isinstance(self.value, Scalar):
            return control.item(self._b, part)
        return self._b.fit(part, self.value)


class Turns:
    """A loop, but for its exits. Its *state* is what it carries, without the extents of that."""

    def __init__(self, b: Draft, loop: flow.Loop) -> None:
        self._b, self._loop = b, loop
        inner = {carry.inner for carry in loop.carries}
        extents = {axis.extent for value in inner for axis in axes_like(value)} & inner
        self.carries = [carry for carry in loop.carries if carry.inner not in extents]
        self.resized = [
            (number, dim)
            for number, carry in enumerate(self.carries)
            for dim, axis in enumerate(axes_like(carry.inner))
            if axis.extent in extents
        ]
        self.initial = [carry.initial for carry in self.carries]

    def bind(self, targets: Sequence[Value], state: Sequence[Value]) -> None:
        for number, dim in self.resized:
            sizes = (axes_like(each[number])[dim].extent for each in (targets, state))
            self._b.add(Bind(*sizes))
        self._b.add(*map(Bind, targets, state))

    def run(
        self,
        body: Sequence[Step],
        bounds: tuple[Scalar, Scalar],
        state: Sequence[Value],
        tapes: Mapping[Tape, Value] | None = None,
        maxima: Sequence[Scalar] = (),
    ) -> tuple[list[Value], list[Value]]:
        """Gives the last state, and then the tapes, or the greatest values of the `maxima`."""
        b, loop, count, tapes = self._b, self._loop, len(state), tapes or {}

        def turn(index: Scalar, carried: list[Value]) -> list[Value]:
            b.add(*[Bind(loop.counter, index)] if loop.counter else [])
            self.bind([carry.inner for carry in self.carries], carried[:count])
            held = dict(zip(tapes, carried[count:], strict=False))
            self._record(body, held, compute("sub", index, bounds[0]))
            most = (
                b.pointwise("maximum", *pair) for pair in zip(carried[count:], maxima, strict=False)
            )
            return [*(carry.next for carry in self.carries), *held.values(), *most]

        names = loop.names if loop.counter or not loop.names else ("turn", *loop.names)
        initial = [*state, *tapes.values(), *[ZERO] * len(maxima)]
        names = (*names[: count + 1], *["tape"] * len(tapes)) if len(names) > count else ()
        finals = control.counted_loop(b, (*bounds, 1), turn, initial, self.resized, names)
        return finals[:count], finals[count:]

    def _record(self, body: Sequence[Step], held: dict[Tape, Value], row: Scalar) -> None:
        """Each value is written at once, before anything can take over its memory."""
        b, tapes = self._b, {tape.value: tape for tape in held}

        def write(value: Value) -> None:
            tape = tapes[value]
            held[tape] = tape.write(held[tape], row, value)
            # It is computed straight into its row, if nothing else reads it from elsewhere.
            if (
                isinstance(value, TensorView)
                and value.ndim
                and not isinstance(value.op, _IN_MEMORY)
            ):
                b.add(Bind(value, tape.read(held[tape], row)))

        b.add_and_visit(body, tapes, write)


_IN_MEMORY = (nodes.Given, nodes.View, nodes.Expand, nodes.Scatter)
