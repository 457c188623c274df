"""Reductions, scans, sorting and normalization."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fuser.dtypes import DataType
from fuser.frontends.dsl import promotion
from fuser.frontends.dsl.base import OpsBase, op
from fuser.frontends.dsl.recording import recorded
from fuser.frontends.dsl.values import Operand, Size, TensorView
from fuser.ir import composites, library, nodes, views

Axes = Sequence[int] | int | None

# One axis may also be given as `dim`.
_op_over_axes = recorded("ops.", dim="dims")


def _reduction(name: str) -> Callable[..., TensorView]:
    def method(
        self: ReductionOps,
        arg: TensorView,
        dims: Axes | DataType = None,
        keepdim: bool = False,
        dtype: DataType | None = DataType.Null,
    ) -> TensorView:
        if isinstance(dims, DataType):
            dims, dtype = None, dims
        b = self._builder
        x = given = self._tensor(name, arg)
        axes, keepdim = self._axes(name, x, dims), self._flag(name, keepdim)
        if dtype is not None and dtype is not DataType.Null:
            if name not in ("sum", "prod", "mean"):
                b.fail(f"{name} takes no dtype. Cast its operand.")
            x = b.cast(x, self._dtype(name, dtype))
        elif name == "mean":
            x = b.cast(x, promotion.floating(x.dtype))
        elif name in ("sum", "prod"):
            x = b.cast(x, promotion.accumulator(x.dtype))
        if name != "mean":
            return self._new_copy(b.reduce(name, x, axes, keepdim), given)
        if promotion.floating(x.dtype) is not x.dtype:
            b.fail(f"mean: the dtype must be a floating or complex one, not {x.dtype!r}.")
        return self._new_tensor(composites.mean(b, x, axes, keepdim))

    method.__name__ = method.__qualname__ = name
    method.__doc__ = f"The {name} over `dims`: a list of axes, one axis, or by default all."
    return _op_over_axes(method)


def _scan(reduction: str, combine: str) -> Callable[..., TensorView]:
    name = f"cum{reduction}"

    def method(
        self: ReductionOps, arg: TensorView, dim: int, init: Operand | None = None
    ) -> TensorView:
        b = self._builder
        result = b.scan(reduction, self._tensor(name, arg), self._int(name, dim))
        if init is not None:
            result = b.pointwise(combine, result, b.cast(self._scalar(name, init), result.dtype))
        return self._new_tensor(result)

    method.__name__ = method.__qualname__ = name
    method.__doc__ = f"The inclusive running {reduction} along `dim`, starting from `init`."
    return op(method)


class ReductionOps(OpsBase):
    sum = _reduction("sum")
    prod = _reduction("prod")
    max = _reduction("max")
    min = _reduction("min")
    mean = _reduction("mean")
    argmax = _reduction("argmax")
    argmin = _reduction("argmin")
    cumsum = _scan("sum", "add")
    cumprod = _scan("prod", "mul")
    cummax = _scan("max", "maximum")
    cummin = _scan("min", "minimum")

    def _axes(self, name: str, x: nodes.TensorView, dims: object) -> list[int]:
        if dims is None:
            return list(range(x.ndim))
        axes = self._ints(name, dims if isinstance(dims, list) else [dims])
        if x.ndim == 0:
            self._builder.dims(name, axes, 1)
            return []
        if not axes:
            self._builder.fail(f"{name}: the list of axes is empty.")
        return self._builder.dims(name, axes, x.ndim)

    def _floating(self, name: str, arg: object) -> nodes.TensorView:
        x = self._tensor(name, arg)
        return self._builder.cast(x, promotion.floating(x.dtype.widened))

    def _var_mean(
        self, name: str, arg: object, dims: object, correction: object, keepdim: object
    ) -> tuple[nodes.TensorView, nodes.TensorView]:
        x, fewer = self._floating(name, arg), self._int(name, correction)
        if fewer < 0:
            self._builder.fail(f"{name}: the correction cannot be {fewer}.")
        axes = self._axes(name, x, dims)
        return composites.var_mean(self._builder, x, axes, fewer, self._flag(name, keepdim))

    @_op_over_axes
    def var(
        self, arg: TensorView, dims: Axes = None, correction: int = 1, keepdim: bool = False
    ) -> TensorView:
        """The variance, with the divisor `max(n - correction, 0)`."""
        return self._new_tensor(self._var_mean("var", arg, dims, correction, keepdim)[0])

    @_op_over_axes
    def var_mean(
        self, arg: TensorView, dims: Axes = None, correction: int = 1, keepdim: bool = False
    ) -> tuple[TensorView, TensorView]:
        """The variance as in `var`, and the mean. Cast a narrower float to `Float` first."""
        dtype = self._tensor("var_mean", arg).dtype
        if dtype.widened is not dtype:
            self._builder.fail(f"var_mean is not defined for {dtype!r}. Cast to Float first.")
        variance, mean = self._var_mean("var_mean", arg, dims, correction, keepdim)
        return self._new_tensor(variance), self._new_tensor(mean)

    @_op_over_axes
    def welford(self, arg: TensorView, dims: Axes = None) -> tuple[TensorView, ...]:
        """The mean, the sum of squared deviations, and the count."""
        b, x = self._builder, self._floating("welford", arg)
        axes = self._axes("welford", x, dims)
        squares, mean = composites.deviations(b, x, axes)
        count = views.full_like(b, mean, composites.count(b, "welford", x, axes), DataType.Int)
        return tuple(map(self._new_tensor, (mean, squares, count)))

    @op
    def argsort(
        self, arg: TensorView, dim: int, descending: bool = False, stable: bool = False
    ) -> TensorView:
        """The sort is always stable."""
        x, dim = self._tensor("argsort", arg), self._int("argsort", dim)
        order = library.argsort(self._builder, x, dim, self._flag("argsort", descending))
        return self._new_tensor(order)

    @op
    def topk(
        self, arg: TensorView, k: Size, dim: int = -1, largest: bool = True, sorted: bool = False
    ) -> tuple[TensorView, TensorView]:
        """Values and their positions, always sorted."""
        x, count, dim = self._tensor("topk", arg), self._whole("topk", k), self._int("topk", dim)
        values, positions = library.topk(self._builder, x, count, dim, self._flag("topk", largest))
        return self._new_tensor(values), self._new_tensor(positions)

    @op
    def batch_norm(
        self,
        arg: TensorView,
        weight: TensorView | None,
        bias: TensorView | None,
        running_mean: TensorView | None,
        running_var: TensorView | None,
        momentum: Operand,
        eps: Operand,
        training: bool,
        channels_last: bool = False,
    ) -> tuple[TensorView, ...]:
        """The output, the mean and 1 / deviation. Training updates the running inputs in place."""
        name, b = "batch_norm", self._builder
        x, apply = self._floating(name, arg), self._builder.pointwise
        if x.dtype.is_complex:
            b.fail(f"{name} is not defined for {x.dtype!r}.")
        if x.ndim < 2:
            b.fail(f"{name} needs a tensor of rank 2 or more, not {x.ndim}.")
        channel = x.ndim - 1 if self._flag(name, channels_last) else 1
        others = [dim for dim in range(x.ndim) if dim != channel]

        def vector(given: object) -> nodes.TensorView:
            tensor = self._tensor(name, given)
            if tensor.ndim != 1:
                b.fail(f"{name}: a per-channel tensor must have rank 1, not {tensor.ndim}.")
            return b.cast(tensor, x.dtype)

        def spread(tensor: nodes.TensorView) -> nodes.TensorView:
            return views.unsqueeze(b, tensor, others)

        def update(running: TensorView, latest: nodes.TensorView) -> None:
            share = b.cast(self._scalar(name, momentum), x.dtype)
            kept = apply("mul", vector(running), apply("sub", 1, share))
            target: Any = running._node
            if target.op == nodes.Pointwise("cast"):
                target = target.operands[0]
            updated = apply("add", apply("mul", latest, share), kept)
            views.write(b, apply("stop_gradient", updated), target)

        if (running_mean is None) != (running_var is None):
            b.fail(f"{name} needs both running_mean and running_var, or neither.")
        if running_mean is not None and not self._flag(name, training):
            variance, mean = vector(running_var), vector(running_mean)
        else:
            squares, mean = composites.deviations(b, x, others)
            count = b.cast(composites.count(b, name, x, others), x.dtype)
            variance = apply("truediv", squares, count)
            if running_mean is not None and running_var is not None:
                update(running_mean, mean)
                update(running_var, apply("truediv", squares, apply("sub", count, 1)))
        scale = apply("rsqrt", apply("add", variance, b.cast(self._scalar(name, eps), x.dtype)))
        y = apply("mul", apply("sub", x, spread(mean)), spread(scale))
        for combine, operand in (("mul", weight), ("add", bias)):
            if operand is not None:
                y = apply(combine, y, spread(vector(operand)))
        return tuple(map(self._new_tensor, (y, apply("set", mean), scale)))
