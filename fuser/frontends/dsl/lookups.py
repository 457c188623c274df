"""Ops that index one tensor by another."""

from __future__ import annotations

import math

from fuser.dtypes import DataType
from fuser.frontends.dsl.base import OpsBase, op
from fuser.frontends.dsl.recording import recorded
from fuser.frontends.dsl.values import Operand, Size, TensorView
from fuser.ir import composites, lookups, nodes, sizes, views
from fuser.ir.builder import Builder
from fuser.ir.reshape import reshape
from fuser.ir.scalars import Constant, Scalar

# The older interface names the first parameter `arg1`.
_op_on_arg = recorded("ops.", arg1="arg")

# What PyTorch adds to a row's norm before it divides by it.
_NORM_EPSILON = 1e-7


class LookupOps(OpsBase):
    @_op_on_arg
    def gather(self, arg: TensorView, index: TensorView, dim: int) -> TensorView:
        """The result has the shape of `index`, which may be smaller than `arg` off `dim`."""
        x, where = self._tensor("gather", arg), self._tensor("gather", index)
        return self._new_tensor(lookups.gather(self._builder, x, where, self._int("gather", dim)))

    @_op_on_arg
    def take_along_axis(self, arg: TensorView, index: TensorView, dim: int) -> TensorView:
        """Off `dim`, the axes of `arg` and `index` match or broadcast."""
        name = "take_along_axis"
        x, where, dim = self._tensor(name, arg), self._tensor(name, index), self._int(name, dim)
        return self._new_tensor(lookups.take_along_axis(self._builder, x, where, dim, strict=True))

    @op
    def index_select(self, arg: TensorView, index: TensorView, dim: int) -> TensorView:
        """The positions along `dim` that `index` lists. It has rank 0 or 1."""
        name, b = "index_select", self._builder
        x, where, dim = self._tensor(name, arg), self._tensor(name, index), self._int(name, dim)
        if where.ndim > 1:
            b.fail(f"{name}: the index must have rank 0 or 1, not {where.ndim}.")
        return self._new_tensor(lookups.take(b, x, b.with_rank(where, 1), dim, name, strict=True))

    @op
    def select(self, arg: TensorView, index: Size, dim: int) -> TensorView:
        """One position along `dim`, without that axis."""
        name = "select"
        x, where, dim = self._tensor(name, arg), self._whole(name, index), self._int(name, dim)
        return self._new_tensor(lookups.select(self._builder, x, where, dim))

    @_op_on_arg
    def scatter(self, arg: TensorView, index: TensorView, src: Operand, dim: int) -> TensorView:
        """A copy of `arg` with `src` put at `index`. Of repeated indices the last wins."""
        name = "scatter"
        x, where, dim = self._tensor(name, arg), self._tensor(name, index), self._int(name, dim)
        values = self._value(name, src)
        return self._new_tensor(lookups.scatter(self._builder, x, where, values, dim))

    @op
    def index_put_accumulate(
        self, acc: TensorView, index: TensorView, value: TensorView
    ) -> TensorView:
        """A copy of `acc` with `value[i]` added to row `index[i]`, for every `i`."""
        name = "index_put_accumulate"
        x, where, values = (self._tensor(name, arg) for arg in (acc, index, value))
        return self._new_tensor(self._put_rows(name, x, where, values, accumulate=True))

    def _put_rows(
        self,
        name: str,
        x: nodes.TensorView,
        where: nodes.TensorView,
        values: nodes.TensorView,
        accumulate: bool,
    ) -> nodes.TensorView:
        b = self._builder
        b.dim(name, 0, x.ndim)
        row = x.shape[1:]
        values = views.expand(b, values, [*where.shape, *row], name)
        count = sizes.product(where.shape)
        column = reshape(b, where, [count, *[1] * len(row)])
        where, values = views.expand(b, column, [count, *row]), reshape(b, values, [count, *row])
        return lookups.scatter(b, x, where, values, 0, accumulate, name)

    @op
    def embedding_fwd(
        self,
        input: TensorView,
        weight: TensorView,
        padding_idx: Operand | None = None,
        max_norm: Operand | None = None,
        norm_type: Operand | None = None,
        scale_grad_by_freq: Operand | None = None,
        sparse: Operand | None = None,
    ) -> TensorView:
        """Rows of `weight`, scaled down to `max_norm`. The other options concern gradients."""
        name, b = "embedding_fwd", self._builder
        index, table = self._tensor(name, input), self._tensor(name, weight)
        if table.ndim != 2:
            b.fail(f"{name}: the weight must have rank 2, not {table.ndim}.")
        rows = lookups.take(b, table, index, 0, name, strict=True)
        if max_norm is not None:
            rows = self._limit_norm(rows, max_norm, 2.0 if norm_type is None else norm_type)
        if rows.dtype.is_float and scale_grad_by_freq is not None:
            rows = _share_gradients(b, rows, table, index, self._scalar(name, scale_grad_by_freq))
        if rows.dtype.is_float and padding_idx is not None:
            rows = _freeze_row(b, rows, table, index, self._scalar(name, padding_idx))
        return self._new_tensor(rows)

    def _limit_norm(
        self, rows: nodes.TensorView, max_norm: Operand, norm_type: Operand
    ) -> nodes.TensorView:
        name, b, apply = "embedding_fwd", self._builder, self._builder.pointwise
        if not rows.dtype.is_float:
            b.fail(f"{name}: max_norm needs a floating weight, not {rows.dtype!r}.")
        x = composites.widened(b, rows)
        limit, power = (b.cast(self._scalar(name, arg), x.dtype) for arg in (max_norm, norm_type))
        size = apply("abs", x)
        total = b.reduce("sum", apply("pow", size, power), [-1], keepdim=True)
        norm = apply("pow", total, apply("reciprocal", power))
        if not isinstance(power, Constant) or power.value == math.inf:
            largest = b.reduce("max", size, [-1], keepdim=True)
            unbounded = views.full(b, [], power, x.dtype)
            norm = apply("where", apply("eq", unbounded, math.inf), largest, norm)
        scale = apply("truediv", limit, apply("add", norm, _NORM_EPSILON))
        scaled = apply("where", apply("gt", norm, limit), apply("mul", x, scale), x)
        return b.cast(scaled, rows.dtype)


def _freeze_row(
    b: Builder, rows: nodes.TensorView, table: nodes.TensorView, index: nodes.TensorView, at: Scalar
) -> nodes.TensorView:
    """The same values. Row `at` of the table, which may count from the end, gets no gradient."""
    apply = b.pointwise
    index = b.cast(views.unsqueeze(b, index, [index.ndim]), DataType.Int)
    is_it = apply(
        "logical_or", apply("eq", index, at), apply("eq", apply("sub", index, table.shape[0]), at)
    )
    return apply("where", is_it, apply("stop_gradient", rows), rows)


def _share_gradients(
    b: Builder, rows: nodes.TensorView, table: nodes.TensorView, index: nodes.TensorView, on: Scalar
) -> nodes.TensorView:
    """The same values. If `on`, each row's gradient is divided by how often it is taken."""
    if isinstance(on, Constant) and not on.value:
        return rows
    apply, flat = b.pointwise, reshape(b, index, [sizes.product(index.shape)])
    ones = views.full_like(b, flat, 1, DataType.Int)
    counts = lookups.scatter(
        b, views.full(b, table.shape[:1], 0, DataType.Int), flat, ones, 0, True
    )
    count = views.unsqueeze(b, lookups.take(b, counts, index, 0), [index.ndim])
    fixed = apply("stop_gradient", rows)
    zero = apply("truediv", apply("sub", fixed, rows), b.cast(count, rows.dtype))
    is_shared = apply("logical_and", apply("isfinite", rows), b.cast(on, DataType.Bool))
    return apply("where", is_shared, apply("sub", fixed, zero), rows)
