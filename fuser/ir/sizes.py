"""Arithmetic on sizes. `compute` folds only ops on constants alone."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable

from fuser.dtypes import DataType
from fuser.ir.domains import AxisKind
from fuser.ir.scalars import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Constant,
    Number,
    Scalar,
    ScalarInput,
    ScalarOp,
    apply,
    integer,
    operands_of,
)
from fuser.ops.formats import held

SizeLike = Scalar | int

# The launcher works out shapes before any kernel runs, and these are the ops that it has.
SIZE_OPS = frozenset(
    {"set", "cast", "where", "neg", "abs", "add", "sub", "mul", "div", "truediv", "reciprocal"}
    | {"pow", "sqrt", "floor", "ceil", "trunc", "minimum", "maximum", "eq", "ne", "lt", "le"}
    | {"gt", "ge", "logical_and", "logical_or", "logical_not"}
)
INTEGER_SIZE_OPS = frozenset(
    {"mod", "fmod", "remainder", "floor_divide", "ceildiv", "broadcast_size", "bitwise_and"}
    | {"bitwise_or", "bitwise_xor", "bitwise_left_shift", "bitwise_right_shift"}
)


def _truncating_divide(a: int, b: int) -> int:
    return 0 if b == 0 else a // b if (a < 0) == (b < 0) else -(-a // b)


# NumPy takes microseconds for each op, and a large program has thousands of extents.
INTEGER_ARITHMETIC: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "minimum": min,
    "maximum": max,
    "div": _truncating_divide,
    "mod": lambda a, b: a - b * _truncating_divide(a, b) if b else 0,
    "floor_divide": lambda a, b: a // b if b else 0,
    "remainder": lambda a, b: a % b if b else 0,
    "ceildiv": lambda a, b: -(-a // b) if b else 0,
    "broadcast_size": lambda a, b: b if a == 1 else a,
    "where": lambda condition, a, b: a if condition else b,
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_not": operator.not_,
}


def known(size: SizeLike) -> int | None:
    """The value of an integer constant; None for anything else."""
    if isinstance(size, Constant):
        return int(size.value.real) if size.dtype is DataType.Int else None
    return None if isinstance(size, Scalar) else size


def value_of(size: Scalar) -> int:
    """The value of a size that must be a constant."""
    value = known(size)
    assert value is not None
    return value


def folded(op: str, *operands: SizeLike) -> Scalar | None:
    """The constant that `op` gives on `Int` constants, if they are such."""
    values = [known(operand) for operand in operands]
    if op not in INTEGER_ARITHMETIC or None in values:
        return None
    value = INTEGER_ARITHMETIC[op](*values)
    if isinstance(value, bool):
        return TRUE if value else FALSE
    return constant(value, DataType.Int)


def compute(op: str, *operands: SizeLike) -> Scalar:
    return folded(op, *operands) or apply(op, *operands)


def times(a: Scalar, b: Scalar) -> Scalar:
    if a is ZERO or b is ONE:
        return a
    return b if b is ZERO or a is ONE else compute("mul", a, b)


def product(sizes: Iterable[Scalar]) -> Scalar:
    return functools.reduce(times, sizes, ONE)


def ceil_div(extent: Scalar, factor: Scalar) -> Scalar:
    return extent if factor is ONE else compute("ceildiv", extent, factor)


def equal(a: Scalar, b: Scalar) -> Scalar:
    return TRUE if a is b else compute("eq", a, b)


def any_of(*conditions: Scalar) -> Scalar:
    return _chain("logical_or", conditions, decisive=TRUE, neutral=FALSE)


def all_of(*conditions: Scalar) -> Scalar:
    return _chain("logical_and", conditions, decisive=FALSE, neutral=TRUE)


def _chain(op: str, conditions: Iterable[Scalar], decisive: Scalar, neutral: Scalar) -> Scalar:
    result = neutral
    for condition in conditions:
        if condition is decisive:
            return decisive
        if condition is not neutral:
            result = condition if result is neutral else apply(op, result, condition)
    return result


def is_empty(shape: Iterable[Scalar]) -> Scalar:
    return any_of(*(compute("eq", size, 0) for size in shape))


def placeholder_test(size: Scalar) -> Scalar:
    """Whether a size is an argument of -1, which asks for it to be worked out."""
    return apply("eq", size, -1) if isinstance(size, ScalarInput) else FALSE


def is_placeholder_test(condition: Scalar) -> bool:
    return any(condition is placeholder_test(size) for size in operands_of(condition))


def kind_of(extent: Scalar) -> AxisKind:
    """The kind of an axis whose extent an op chose, and did not inherit."""
    value = known(extent)
    if value is None:
        return AxisKind.SYMBOLIC
    return AxisKind.BROADCAST if value == 1 else AxisKind.ITERATION


def is_size_op(node: ScalarOp) -> bool:
    """Whether the launcher can evaluate this node."""
    dtypes = [node.dtype, *(operand.dtype for operand in node.operands)]
    if any(dtype.is_complex or dtype.widened is not dtype for dtype in dtypes):
        return False
    return node.op in SIZE_OPS or (node.op in INTEGER_SIZE_OPS and not node.dtype.is_float)


def constant(value: Number, dtype: DataType) -> Scalar:
    """`value` as `dtype` holds it. Floats truncate to integers, and integers wrap."""
    if dtype.is_complex:
        return Constant(dtype, complex(held(value.real, dtype.real), held(value.imag, dtype.real)))
    return Constant(dtype, held(value.real, dtype))


def as_scalar(size: SizeLike) -> Scalar:
    return size if isinstance(size, Scalar) else integer(size)


def absorbs(extent: Scalar, other: Scalar) -> bool:
    """Whether `extent` has been broadcast with `other` already, so that loops add no depth."""
    while isinstance(extent, ScalarOp) and extent.op == "broadcast_size":
        if other in extent.operands:
            return True
        extent = extent.operands[0]
    return False
