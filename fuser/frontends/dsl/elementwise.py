"""Elementwise ops: one for each public row of the op table, and a few made of several rows."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fuser.dtypes import Category, DataType
from fuser.frontends.dsl import promotion
from fuser.frontends.dsl.base import OpsBase, op
from fuser.frontends.dsl.errors import ArgumentTypeError
from fuser.frontends.dsl.values import Operand
from fuser.ir.nodes import TensorView, Value
from fuser.ops.table import OPS, Op, TypeRule

_FULL_FLOATS = (DataType.Float, DataType.Double)
# Wrapping an operand of these would change more than the high bits of the result.
_NOT_MODULAR = ("div", "floor_divide", "mod", "fmod", "remainder", "gcd", "pow")
# Each with the comparison by which its first operand wins.
_CLAMPS = {"maximum": "clamp_min", "minimum": "clamp_max"}
_EXTREMES = {"maximum": "gt", "fmax": "gt", "minimum": "lt", "fmin": "lt"}


class ElementwiseOps(OpsBase):
    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Callable[..., Any]: ...

    def _apply(self, row: Op, operands: list[Value]) -> Value:
        b, condition = self._builder, []
        if row.rule is TypeRule.WHERE:
            condition, operands = operands[:1], operands[1:]
            if condition[0].dtype is not DataType.Bool:
                b.fail(f"{row.name}: the condition must be Bool, not {condition[0].dtype!r}.")
        if row.rule is TypeRule.COMPARE:
            return self._compare(row.name, *operands)
        dtype = self._operand_dtype(row, operands)
        if row.name in _EXTREMES:
            return self._extreme(row.name, dtype, *operands)
        if dtype.is_integer and not all(promotion.holds(dtype, each) for each in operands):
            if row.name in _NOT_MODULAR:
                wide = self._converted(operands, promotion.ordering(operands))
                return b.cast(b.pointwise(row.name, *wide), dtype)
            if row.name.endswith("shift") and not promotion.holds(dtype, count := operands[1]):
                # Any count from 64 on, or below 0, shifts every bit out.
                operands[1] = b.pointwise("minimum", b.cast(count, DataType.UInt64), 64)
        return b.pointwise(row.name, *condition, *self._converted(operands, dtype))

    def _compare(self, name: str, x: Value, y: Value) -> Value:
        """Integers compare by their values, whatever their dtypes."""
        b, dtype = self._builder, promotion.ordering([x, y])
        result = b.pointwise(name, *self._converted([x, y], dtype))
        # No dtype holds both UInt64 and a negative number, which is then the smaller.
        for signed, holds_if_smaller in ((x, ("lt", "le", "ne")), (y, ("gt", "ge", "ne"))):
            if dtype.is_unsigned and not promotion.holds(dtype, signed):
                test, join = (
                    ("lt", "logical_or") if name in holds_if_smaller else ("ge", "logical_and")
                )
                result = b.pointwise(join, result, b.pointwise(test, signed, 0))
        return result

    def _extreme(self, name: str, dtype: DataType, x: Value, y: Value) -> Value:
        """An integer that `dtype` cannot hold wraps only if it is chosen."""
        b, converted = self._builder, self._converted([x, y], dtype)
        if not dtype.is_integer or all(promotion.holds(dtype, each) for each in (x, y)):
            return b.pointwise(name, *converted)
        return b.pointwise("where", self._compare(_EXTREMES[name], x, y), *converted)

    def _operand_dtype(self, row: Op, operands: list[Value]) -> DataType:
        common = promotion.common(operands)
        if row.rule is TypeRule.COMPLEX:
            real, imag = operands
            if real.dtype is not imag.dtype:
                self._builder.fail(f"{row.name}: the parts are {real.dtype!r} and {imag.dtype!r}.")
            if isinstance(real, TensorView) != isinstance(imag, TensorView):
                self._builder.fail(f"{row.name} needs two tensors or two scalars.")
        if row.rule is TypeRule.FULL_FLOAT and common not in _FULL_FLOATS:
            self._builder.fail(f"{row.name} needs Float or Double operands, not {common!r}.")
        match row.rule:
            case TypeRule.COMMON | TypeRule.COMPLEX:
                return common.widened
            case TypeRule.FLOAT:
                return promotion.floating(common.widened)
            case TypeRule.WHERE | TypeRule.FULL_FLOAT:
                return common
            case TypeRule.LOGICAL:
                return DataType.Bool
            case _:
                return operands[0].dtype

    def _converted(self, operands: list[Value], dtype: DataType) -> list[Value]:
        return [self._builder.cast(operand, dtype) for operand in operands]

    def _promoted(self, name: str, *args: object) -> list[Value]:
        operands = [self._value(name, arg) for arg in args]
        return self._converted(operands, promotion.common(operands).widened)

    def _scaled(self, name: str, combine: str, a: Operand, b: Operand, alpha: Operand) -> Any:
        self._scalar(name, alpha)
        first, second, scale = self._promoted(name, a, b, alpha)
        apply = self._builder.pointwise
        return self._new(apply(combine, first, apply("mul", second, scale)))

    @op
    def cast(self, arg: Operand, dtype: DataType) -> Any:
        """Convert to `dtype`. A float truncates to an integer, and complex to real warns."""
        value, dtype = self._value("cast", arg), self._dtype("cast", dtype)
        if value.dtype.is_complex and dtype.category in (Category.INTEGER, Category.FLOAT):
            where = self._builder.where()
            message = "Casting complex values to real discards the imaginary part."
            warnings.warn_explicit(message, UserWarning, where.path, where.line)
        if isinstance(value, TensorView):
            return self._new_copy(self._builder.cast(value, dtype), value)
        return self._new(self._builder.cast(value, dtype))

    @op
    def add_alpha(self, a: Operand, b: Operand, alpha: Operand, /) -> Any:
        """`a + b * alpha`. `alpha` takes part in promotion, so a float one is never truncated."""
        return self._scaled("add_alpha", "add", a, b, alpha)

    @op
    def sub_alpha(self, a: Operand, b: Operand, alpha: Operand, /) -> Any:
        """`a - b * alpha`, promoted as in `add_alpha`."""
        return self._scaled("sub_alpha", "sub", a, b, alpha)

    @op
    def addcmul(self, a: Operand, b: Operand, c: Operand, scale: Operand, /) -> Any:
        """`a + b * c * scale`"""
        self._scalar("addcmul", scale)
        first, second, third, factor = self._promoted("addcmul", a, b, c, scale)
        apply = self._builder.pointwise
        return self._new(apply("add", first, apply("mul", apply("mul", second, third), factor)))

    @op
    def lerp(self, start: Operand, end: Operand, weight: Operand, /) -> Any:
        """`start + weight * (end - start)`, exact at both ends."""
        low, high, share = self._promoted("lerp", start, end, weight)
        apply = self._builder.pointwise
        span = apply("sub", high, low)
        forward = apply("add", low, apply("mul", share, span))
        if share.dtype.is_integer:
            return self._new(forward)
        backward = apply("sub", high, apply("mul", span, apply("sub", 1, share)))
        return self._new(apply("where", apply("lt", apply("abs", share), 0.5), forward, backward))

    @op
    def clamp(self, arg: Operand, low: Operand | None = None, high: Operand | None = None) -> Any:
        """The lower bound applies first, so `high` wins if they cross."""
        b = self._builder
        value = given = self._value("clamp", arg)
        for name, bound in (("maximum", low), ("minimum", high)):
            if bound is not None:
                if isinstance(value, TensorView) and value.dtype.is_float:
                    name = _CLAMPS[name]
                value = self._extreme(name, value.dtype, value, self._scalar("clamp", bound))
        return self._new(b.pointwise("set", value) if value is given else value)

    @op
    def threshold(self, arg: Operand, limit: Operand, fill: Operand, /) -> Any:
        """`fill` where `arg <= limit`, and `arg` elsewhere."""
        b, value = self._builder, self._value("threshold", arg)
        bound, other = (self._scalar("threshold", each) for each in (limit, fill))
        below = self._compare(
            "le", value, b.cast(bound, value.dtype) if value.dtype.is_float else bound
        )
        return self._new(b.pointwise("where", below, b.cast(other, value.dtype), value))


def _method_for(row: Op) -> Callable[..., Any]:
    def method(self: ElementwiseOps, /, *args: Operand) -> Any:
        if len(args) != row.arity:
            where = self._builder.where()
            raise ArgumentTypeError(
                f"{where}: {row.name} takes {row.arity} operands, and {len(args)} were given."
            )
        return self._new(self._apply(row, [self._value(row.name, arg) for arg in args]))

    method.__name__ = method.__qualname__ = row.name
    operands = "1 operand" if row.arity == 1 else f"{row.arity} operands"
    method.__doc__ = f"Elementwise `{row.name}` of {operands}. Its dtype: {row.rule.value}."
    return op(method)


for _row in OPS.values():
    if _row.public:
        setattr(ElementwiseOps, _row.name, _method_for(_row))
