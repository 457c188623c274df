"""Loops, branches and writes to a part of a tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fuser.frontends.dsl.base import op
from fuser.frontends.dsl.elementwise import ElementwiseOps
from fuser.frontends.dsl.lookups import LookupOps
from fuser.frontends.dsl.recording import Block
from fuser.frontends.dsl.shapes import ShapeOps
from fuser.frontends.dsl.values import Operand, Scalar, Size, TensorView
from fuser.ir import control, nodes, scalars, views
from fuser.ir.nodes import Value
from fuser.ops.table import OPS

Carried = Operand | Sequence[Operand]
Resized = Sequence[tuple[int, int]]


def _listed(values: Any) -> list[Any]:
    return values if isinstance(values, list) else [] if values is None else [values]


class ControlOps(ElementwiseOps, ShapeOps, LookupOps):
    @op
    def item(self, arg: TensorView) -> Scalar:
        """The element of a tensor of rank 0."""
        return self._new_scalar(control.item(self._builder, self._tensor("item", arg)))

    @op
    def for_loop(
        self,
        start: Size | TensorView,
        stop: Size | TensorView,
        body: Callable[..., Carried],
        initial: Carried,
        step: Size | TensorView = 1,
        resized: Resized = (),
    ) -> Any:
        """For each `i` of the range, `values = body(i, *values)`. Gives the last values."""
        name, block = "for_loop", self._function("for_loop", body)
        first, last, stride = (self._whole(name, bound) for bound in (start, stop, step))
        values = self._values(name, initial)
        finals = control.counted_loop(
            self._builder,
            (first, last, stride),
            lambda index, inner: self._run(name, block, "body", [index, *inner]),
            values,
            self._resized(name, resized, values),
            block.parameter_names,
        )
        return self._results(finals, block.result, initial)

    @op
    def while_loop(
        self,
        condition: Callable[..., Operand],
        body: Callable[..., Carried],
        initial: Carried,
        resized: Resized = (),
    ) -> Any:
        """While `condition(*values)` holds, `values = body(*values)`. Gives the last values."""
        name = "while_loop"
        test, block = self._function(name, condition), self._function(name, body)
        values = self._values(name, initial)
        finals = control.while_loop(
            self._builder,
            lambda inner: self._value(
                name, test.run("condition", lambda: [*map(self._new, inner)])
            ),
            lambda inner: self._run(name, block, "body", inner),
            values,
            self._resized(name, resized, values),
            block.parameter_names,
        )
        return self._results(finals, block.result, initial)

    @op
    def cond(
        self, condition: Operand, then: Callable[[], Carried], otherwise: Callable[[], Carried]
    ) -> Any:
        """What `then()` gives if the condition holds, else what `otherwise()` does."""
        first, second = self._function("cond", then), self._function("cond", otherwise)
        finals = control.branch(
            self._builder,
            self._value("cond", condition),
            lambda: self._run("cond", first, "arm", []),
            lambda: self._run("cond", second, "arm", []),
        )
        results = tuple(map(self._new, finals))
        return results[0] if len(results) == 1 and not isinstance(first.result, list) else results

    def _function(self, name: str, arg: object) -> Block:
        if not isinstance(arg, Block):
            self._expected(name, "a function", arg)
        return arg

    def _values(self, name: str, values: Any) -> list[Value]:
        return [self._value(name, value) for value in _listed(values)]

    def _run(self, name: str, block: Block, role: str, inner: Sequence[Value]) -> list[Value]:
        return self._values(name, block.run(role, lambda: [*map(self._new, inner)]))

    def _resized(self, name: str, resized: object, values: list[Value]) -> list[tuple[int, int]]:
        pairs = []
        for pair in self._list(name, resized or []):
            if not isinstance(pair, list) or len(pair) != 2:
                self._expected(name, "`resized` to hold pairs of a position and an axis", pair)
            number, dim = self._ints(name, pair)
            tensor = values[number] if 0 <= number < len(values) else None
            if not isinstance(tensor, nodes.TensorView):
                self._builder.fail(
                    f"{name}: `resized` names value {number}, which is no carried tensor."
                )
            pairs.append((number, self._builder.dim(name, dim, tensor.ndim)))
        return pairs

    def _results(self, finals: list[Value], given: Any, initial: Any) -> Any:
        """A number that the body turns into a tensor ends as one."""
        results = []
        for final, last in zip(finals, _listed(given), strict=True):
            if isinstance(final, scalars.Scalar) and isinstance(last, TensorView):
                final = views.full(self._builder, [], final, last.dtype())
            results.append(self._new(final))
        return tuple(results) if isinstance(initial, list) or not results else results[0]

    @op
    def _set(self, arg: TensorView, values: Operand, *key: Any) -> TensorView:
        return self._update("set", arg._node, self._value("set", values), key)

    @op
    def _add(self, arg: TensorView, values: Operand, *key: Any) -> TensorView:
        return self._update("add", arg._node, self._value("add", values), key)

    def _update(
        self, name: str, x: nodes.TensorView, values: Value, key: Sequence[Any]
    ) -> TensorView:
        b = self._builder
        if values.dtype.category > x.dtype.category:
            b.fail(
                f"{name}: a tensor of {x.dtype!r} cannot hold {values.dtype!r}. Cast the values."
            )
        if len(key) == 1 and isinstance(rows := key[0], TensorView) and rows.ndim:
            filling = (
                views.full(b, [], values, x.dtype)
                if isinstance(values, scalars.Scalar)
                else b.cast(values, x.dtype)
            )
            return self._new_tensor(self._put_rows(name, x, rows._node, filling, name == "add"))
        part = self._part(x, key)
        if name == "add":
            values = self._apply(OPS["add"], [part, values])
        return self._new_tensor(control.update(b, x, part, values))
