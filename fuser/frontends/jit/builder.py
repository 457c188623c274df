"""The builder of a trace, which may build a body several times and keep only the last."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

from fuser.dtypes import DataType
from fuser.ir import control, flow, library, lookups, nodes, sizes, views
from fuser.ir.builder import Builder
from fuser.ir.nodes import Fusion, TensorView, Value
from fuser.ir.order import needs_order, shorten
from fuser.ir.scalars import TRUE, Scalar, ScalarOp, variables_of, walk


class JitBuilder(Builder):
    def __init__(self) -> None:
        super().__init__()
        self._discarded: set[int] = set()
        self._is_checking, self.is_on_device = True, False

    @property
    def tensors(self) -> Sequence[TensorView]:
        return self._tensors

    @property
    def has_flow(self) -> bool:
        return bool(self._variables) or self.order.is_nested

    def outer_tensor(self, dtype: DataType, shape: Sequence[int | None]) -> TensorView:
        """An input, wherever it is first met. The script has checked any sizes that are given."""
        with self.reopened(0):
            return self.tensor_input(dtype, shape, symbolic=True)

    def check(self, condition: Scalar, message: str, *values: Scalar) -> None:
        if self._is_checking:
            super().check(condition, message, *values)

    @contextlib.contextmanager
    def reopened(self, section: int) -> Iterator[None]:
        """Add to a section that has ended. It must need no check that was not made there."""
        was_checking, self._is_checking, known = self._is_checking, False, len(self._non_negative)
        try:
            with self.order.reopened(section):
                yield
        finally:
            self._is_checking = was_checking
            shorten([self._non_negative], [known])

    def discard(self, since: int) -> None:
        """The regions that hold the tensors from this one on will be no part of the flow."""
        self._discarded.update(range(since, len(self._tensors)))

    def as_scalar(self, value: Value) -> Scalar:
        """A number that the executor can hold, for a size or a check."""
        if isinstance(value, Scalar):
            if all(sizes.is_size_op(s) for s in walk([value]) if isinstance(s, ScalarOp)):
                return value
            value = views.full(self, [], value, value.dtype)
        return control.item(self, value)

    def require(self, holds: Value, fault: str) -> None:
        """Fail the launch unless it holds everywhere. Python then runs the code, and raises."""
        if holds is TRUE:
            return
        if isinstance(holds, TensorView) and self.is_on_device:
            # A kernel that fails would stop the device, so the host waits for the answer instead.
            self.check(self.as_scalar(self.reduce("min", holds, range(holds.ndim))), fault)
        elif isinstance(holds, TensorView) and (holds.ndim or not self.order.is_nested):
            lookups.refuse(self, self.pointwise("logical_not", holds), fault)
        else:
            self.check(self.as_scalar(holds), fault)

    def finish(self) -> Fusion:
        fusion = dataclasses.replace(super().finish(), lookups=())
        fusion = self._with_unused(_without_dead_scalars(self._with_unused(fusion)))
        if not needs_order(fusion.flow, fusion.writes):
            fusion = dataclasses.replace(fusion, flow=(), sections=())
        if any(map(library.is_pullback, self._tensors)):
            from fuser.autodiff.transform import expand

            fusion = expand(fusion)
        return fusion

    def _with_unused(self, fusion: Fusion) -> Fusion:
        """Views and numbers have no sizes that must agree. Most only gave shapes."""
        used = set(dataclasses.replace(fusion, unused=()).tensors())
        unused = (
            tensor
            for tensor in self._tensors
            if tensor not in used
            and tensor.name not in self._discarded
            and not isinstance(tensor.op, nodes.View | nodes.Given)
            and (tensor.ndim or isinstance(tensor.op, nodes.Gather))
        )
        return dataclasses.replace(fusion, unused=tuple(unused))


def _without_dead_scalars(fusion: Fusion) -> Fusion:
    """Loops and branches pass on each number's type, which only a result of the function needs."""
    if not fusion.flow:
        return fusion
    used: list[object] = []
    passed: list[flow.Carry | flow.Choice] = []
    for tensor in fusion.tensors():
        fields = (field for step in tensor.domain.transforms for field in vars(step).values())
        used += (*tensor.operands, *tensor.shape, *fields)
    for s in flow.statements(fusion.flow):
        if isinstance(s, flow.Loop):
            used += (s.start, s.stop)
            passed += s.carries
        elif isinstance(s, flow.Branch):
            used.append(s.condition)
            passed += s.choices
        elif not isinstance(s, flow.Item):
            used += flow.values_of(s)
    needed = {name for value in used if isinstance(value, Scalar) for name in variables_of(value)}

    def is_needed(each: flow.Carry | flow.Choice) -> bool:
        given = (each.final, each.inner if isinstance(each, flow.Carry) else each.final)
        return any(isinstance(v, TensorView) or variables_of(v) <= needed for v in given)

    while kept := [each for each in passed if is_needed(each)]:
        passed = [each for each in passed if not is_needed(each)]
        for value in (value for each in kept for value in each if isinstance(value, Scalar)):
            needed |= variables_of(value)

    filled = set(fusion.section_of.values())

    def pruned(s: flow.Statement) -> Sequence[flow.Statement]:
        if isinstance(s, flow.Item) and not variables_of(s.variable) <= needed:
            return ()
        if isinstance(s, flow.Branch):
            s = dataclasses.replace(s, choices=tuple(filter(is_needed, s.choices)))
            arms = (*s.then, *s.otherwise)
            is_empty = all(isinstance(a, flow.Compute) and a.section not in filled for a in arms)
            return () if is_empty and not s.choices else (s,)
        if isinstance(s, flow.Loop):
            counted = int(s.counter is not None)
            names = [n for n, c in zip(s.names[counted:], s.carries, strict=False) if is_needed(c)]
            carries = tuple(filter(is_needed, s.carries))
            s = dataclasses.replace(s, carries=carries, names=(*s.names[:counted], *names))
        return (s,)

    return dataclasses.replace(fusion, flow=flow.map_statements(fusion.flow, pruned))
