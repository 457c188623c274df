"""`fd.ops`: every group of ops, and the matrix products."""

from __future__ import annotations

from typing import Any

from fuser.dtypes import DataType
from fuser.frontends.custom import find_op
from fuser.frontends.dsl.base import op
from fuser.frontends.dsl.control import ControlOps
from fuser.frontends.dsl.factories import FactoryOps
from fuser.frontends.dsl.reductions import ReductionOps
from fuser.frontends.dsl.scheduling.sched import Sched
from fuser.frontends.dsl.values import Operand, TensorView
from fuser.ir import composites, library, views
from fuser.ir.scalars import FALSE, ZERO, Constant


class Ops(ControlOps, ReductionOps, FactoryOps):
    """The operations of one definition."""

    @property
    def _sched(self) -> Sched:
        return Sched(self)

    @op
    def matmul(self, arg1: TensorView, arg2: TensorView) -> TensorView:
        """The matrix product, by the shape rules of `numpy.matmul`. The dtypes must be equal."""
        x, y = self._tensor("matmul", arg1), self._tensor("matmul", arg2)
        return self._new_tensor(library.matmul(self._builder, x, y))

    @op
    def linear(
        self, arg1: TensorView, arg2: TensorView, bias: TensorView | None = None
    ) -> TensorView:
        """`arg1` times the transpose of `arg2`, plus `bias`."""
        x, weight = self._tensor("linear", arg1), self._tensor("linear", arg2)
        added = None if bias is None else self._tensor("linear", bias)
        return self._new_tensor(library.linear(self._builder, x, weight, added))

    @op
    def custom(self, name: str, /, *operands: Operand, **attributes: Any) -> tuple[TensorView, ...]:
        """The results of the custom op of this name. Calling the op itself records this."""
        values = [self._value(str(name), operand) for operand in operands]
        results = find_op(self._builder, name).build(self._builder, values, attributes)
        return tuple(map(self._new_tensor, results))

    @op
    def sdpfa_fwd(
        self,
        query: TensorView,
        key: TensorView,
        value: TensorView,
        bias: TensorView | None = None,
        mask: TensorView | None = None,
        dropout_p: Operand | None = None,
        is_causal: Operand | None = None,
        scale: Operand | None = None,
    ) -> tuple[TensorView, ...]:
        """Attention. Returns the output, the log-sum-exp, and dropout's seed and offset."""
        name, b = "sdpfa_fwd", self._builder
        q, k, v = (self._tensor(name, arg) for arg in (query, key, value))
        if not q.ndim == k.ndim == v.ndim >= 4:
            b.fail(f"{name}: query, key and value need one rank, of 4 or more.")
        if not (q.dtype is k.dtype is v.dtype and q.dtype.is_float):
            b.fail(f"{name}: query, key and value need one floating dtype.")
        added, allowed = (None if arg is None else self._tensor(name, arg) for arg in (bias, mask))
        if allowed is not None and allowed.dtype is not DataType.Bool:
            b.fail(f"{name}: the mask must be Bool, not {allowed.dtype!r}.")
        chance, causal, factor = (
            None if arg is None else self._scalar(name, arg)
            for arg in (dropout_p, is_causal, scale)
        )
        causal = FALSE if causal is None else b.cast(causal, DataType.Bool)
        if isinstance(chance, Constant) and not 0 <= chance.value.real <= 1:
            b.fail(f"{name}: dropout_p must be from 0 to 1, not {chance.value}.")
        dropout = None
        if chance is not None and not (isinstance(chance, Constant) and chance.value == 0):
            dropout = chance, b.random_state()
        output, log_total = composites.attention(
            b, q, k, v, added, allowed, None if causal is FALSE else causal, factor, dropout
        )
        state = dropout[1] if dropout else (ZERO, ZERO)
        words = [views.full(b, [], word, DataType.Int) for word in state]
        return tuple(map(self._new_tensor, (output, b.cast(log_total, DataType.Float), *words)))
