"""Arithmetic on sizes while a program is built. Only ops on constants alone are folded."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable

import numpy as np

from fuser.dtypes import Category, DataType
from fuser.ir.domains import AxisKind
from fuser.ir.scalars import (
    FALSE,
    ONE,
    TRUE,
    Constant,
    Number,
    Scalar,
    ScalarInput,
    ScalarOp,
    apply,
    integer,
    operands_of,
)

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

_FOLDS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "minimum": min,
    "maximum": max,
    "ceildiv": lambda a, b: -(-a // b) if b else 0,
    "floor_divide": lambda a, b: a // b if b else 0,
    "remainder": lambda a, b: a % b if b else 0,
    "div": lambda a, b: (-(-a // b) if (a < 0) != (b < 0) else a // b) if b else 0,
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}


def known(size: SizeLike) -> int | None:
    """The value of an integer constant; None for anything else."""
    if isinstance(size, Constant):
        return int(size.value.real) if size.dtype is DataType.Int else None
    return None if isinstance(size, Scalar) else size


def folded(op: str, *operands: SizeLike) -> Scalar | None:
    """The constant that `op` gives on `Int` constants, if they are such."""
    if op not in _FOLDS:
        return None
    a, b = map(known, operands)
    if a is None or b is None:
        return None
    value = _FOLDS[op](a, b)
    if isinstance(value, bool):
        return TRUE if value else FALSE
    return constant(value, DataType.Int)


def compute(op: str, *operands: SizeLike) -> Scalar:
    return folded(op, *operands) or apply(op, *operands)


def product(sizes: Iterable[Scalar]) -> Scalar:
    result = None
    for size in sizes:
        result = size if result is None else compute("mul", result, size)
    return result or ONE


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
    if any(dtype.is_complex or dtype in (DataType.Half, DataType.BFloat16) for dtype in dtypes):
        return False
    return node.op in SIZE_OPS or (node.op in INTEGER_SIZE_OPS and not node.dtype.is_float)


def constant(value: Number, dtype: DataType) -> Scalar:
    """`value` as `dtype` holds it. Floats truncate to integers, and integers wrap."""
    if dtype.category is Category.BOOL:
        return TRUE if value.real else FALSE
    if dtype.is_integer:
        bits = 8 * dtype.itemsize
        lowest = 0 if dtype.is_unsigned else -(2 ** (bits - 1))
        return Constant(dtype, (int(value.real) - lowest) % 2**bits + lowest)
    if dtype is DataType.Double:
        return Constant(dtype, float(value.real))
    if dtype is DataType.BFloat16:
        return Constant(dtype, _round_to_bfloat16(float(value.real)))
    with np.errstate(over="ignore"):
        held = np.asarray(value if dtype.is_complex else value.real).astype(dtype.numpy)
    return Constant(dtype, held.item())


def _round_to_bfloat16(value: float) -> float:
    """ml_dtypes would do this, but is too slow to import for a constant."""
    if not math.isfinite(value):
        return value
    exponent = max(math.frexp(value)[1], -125) - 8
    rounded = round(math.ldexp(abs(value), -exponent)) * 2.0**exponent
    return math.copysign(rounded if rounded < 2.0**128 else math.inf, value)


def as_scalar(size: SizeLike) -> Scalar:
    return size if isinstance(size, Scalar) else integer(size)
