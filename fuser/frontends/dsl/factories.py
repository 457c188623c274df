"""Ops that make a tensor from scalars."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fuser.dtypes import DataType
from fuser.frontends.dsl.base import OpsBase, op
from fuser.frontends.dsl.values import Operand, Size, TensorView
from fuser.ir import composites, nodes, scalars, views
from fuser.ir.sizes import SizeLike


class FactoryOps(OpsBase):
    @op
    def full(self, shape: Sequence[Size], fill_value: Operand, dtype: DataType) -> TensorView:
        """A tensor with `fill_value` in every element."""
        extents, fill = self._shape("full", shape), self._scalar("full", fill_value)
        return self._new_tensor(
            views.full(self._builder, extents, fill, self._dtype("full", dtype))
        )

    @op
    def iota(
        self,
        length: Size,
        start: Operand | None = None,
        step: Operand | None = None,
        dtype: DataType = DataType.Int,
    ) -> TensorView:
        """`start + i * step`, worked out in 64 bits."""
        b, dtype = self._builder, self._dtype("iota", dtype)
        if not dtype.is_integer and not dtype.is_float:
            b.fail(f"iota is not defined for {dtype!r}.")
        wide = DataType.Double if dtype.is_float else DataType.Int
        result = b.iota(self._whole("iota", length))
        for combine, role, arg in (("mul", "step", step), ("add", "start", start)):
            if arg is None:
                continue
            value = self._scalar("iota", arg)
            if value.dtype.category is not dtype.category:
                b.fail(f"iota: a {role} of {value.dtype!r} does not suit {dtype!r}.")
            if isinstance(value, scalars.Constant):
                if not math.isfinite(value.value.real) or (role, value.value) == ("step", 0):
                    b.fail(f"iota: the {role} cannot be {value.value}.")
                if value.value == (1 if role == "step" else 0):
                    continue
            result = b.pointwise(combine, b.cast(result, wide), b.cast(value, wide))
        return self._new_tensor(b.cast(result, dtype))

    def _random(
        self,
        distribution: str,
        shape: Sequence[SizeLike],
        dtype: DataType,
        seed: object,
        offset: object,
    ) -> nodes.TensorView:
        b, state = self._builder, None
        if (seed is None) != (offset is None):
            b.fail(f"{distribution} needs both rng_seed and rng_offset, or neither.")
        if seed is not None:
            state = self._random_word(distribution, seed), self._random_word(distribution, offset)
        return composites.random(b, distribution, shape, dtype, state)

    def _random_word(self, name: str, arg: object) -> scalars.Scalar:
        value = self._scalar(name, arg)
        if not value.dtype.is_integer:
            self._expected(name, "an integer seed and offset", arg)
        return self._builder.cast(value, DataType.Int)

    def _float_dtype(self, name: str, arg: object) -> DataType:
        dtype = self._dtype(name, arg)
        if not dtype.is_float:
            self._builder.fail(f"{name}: the dtype must be a floating one, not {dtype!r}.")
        return dtype

    @op
    def uniform(
        self,
        minval: Operand,
        maxval: Operand,
        shape: Sequence[Size],
        *,
        rng_seed: Size | None = None,
        rng_offset: Size | None = None,
        dtype: DataType = DataType.Float,
    ) -> TensorView:
        """Numbers in [minval, maxval)."""
        name, b, apply = "uniform", self._builder, self._builder.pointwise
        dtype = self._float_dtype(name, dtype)
        low, high = (b.cast(self._scalar(name, arg), dtype.widened) for arg in (minval, maxval))
        unit = self._random(name, self._shape(name, shape), dtype.widened, rng_seed, rng_offset)
        result = b.cast(apply("add", apply("mul", unit, apply("sub", high, low)), low), dtype)
        # Rounding can reach the excluded bound.
        reached = apply("ge", b.cast(result, dtype.widened), high)
        reached = apply("logical_and", reached, apply("lt", low, high))
        return self._new_tensor(apply("where", reached, b.cast(low, dtype), result))

    @op
    def normal(
        self,
        mean: Operand,
        std: Operand,
        shape: Sequence[Size],
        *,
        rng_seed: Size | None = None,
        rng_offset: Size | None = None,
        dtype: DataType = DataType.Float,
    ) -> TensorView:
        """Numbers from the normal distribution with this mean and deviation."""
        name, b, apply = "normal", self._builder, self._builder.pointwise
        dtype = self._float_dtype(name, dtype)
        centre, scale = (b.cast(self._scalar(name, arg), dtype.widened) for arg in (mean, std))
        unit = self._random(name, self._shape(name, shape), dtype.widened, rng_seed, rng_offset)
        return self._new_tensor(b.cast(apply("add", apply("mul", unit, scale), centre), dtype))

    @op
    def rand_like(
        self, arg: TensorView, rng_seed: Size | None = None, rng_offset: Size | None = None
    ) -> TensorView:
        """Uniform numbers in [0, 1), with the shape and dtype of `arg`."""
        x = self._tensor("rand_like", arg)
        return self._new_tensor(self._random("uniform", x.shape, x.dtype, rng_seed, rng_offset))

    @op
    def randn_like(
        self, arg: TensorView, rng_seed: Size | None = None, rng_offset: Size | None = None
    ) -> TensorView:
        """Standard normal numbers, with the shape and dtype of `arg`."""
        x = self._tensor("randn_like", arg)
        return self._new_tensor(self._random("normal", x.shape, x.dtype, rng_seed, rng_offset))
