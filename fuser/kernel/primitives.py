"""Constructors for kernel values. A Python number takes the type of the value beside it."""

from __future__ import annotations

from collections.abc import Callable

from fuser.dtypes import DataType
from fuser.kernel.expressions import Const, Expr, Prim

Operand = Expr | bool | int | float

TRUE: Expr = Const(DataType.Bool, 1, True)
FALSE: Expr = Const(DataType.Bool, 1, False)
COMPARISONS = ("eq", "ne", "lt", "le")


def const(value: bool | int | float, dtype: DataType) -> Expr:
    if dtype is DataType.Bool:
        return TRUE if value else FALSE
    return Const(dtype, 1, float(value) if dtype.is_float else int(value))


def _values(operands: tuple[Operand, ...]) -> tuple[Expr, ...]:
    values = tuple([operand for operand in operands if isinstance(operand, Expr)])
    if len(values) == len(operands):
        return values
    return tuple([o if isinstance(o, Expr) else const(o, values[0].dtype) for o in operands])


def prim(
    op: str,
    *operands: Operand,
    dtype: DataType | None = None,
    detail: DataType | str | int | tuple[int, ...] | None = None,
) -> Expr:
    """A lane-by-lane primitive, by default of its last operand's type."""
    values = _values(operands)
    return Prim(dtype or values[-1].dtype, max([v.lanes for v in values]), op, values, detail)


def _arithmetic(op: str) -> Callable[..., Expr]:
    return lambda *operands: prim(op, *operands)


def _comparison(op: str) -> Callable[[Operand, Operand], Expr]:
    return lambda a, b: prim(op, a, b, dtype=DataType.Bool)


add, sub, mul, div, neg, fma = map(_arithmetic, ("add", "sub", "mul", "div", "neg", "fma"))
eq, ne, lt, le = map(_comparison, COMPARISONS)


def both(a: Expr, b: Expr) -> Expr:
    if a is FALSE or b is FALSE:
        return FALSE
    return b if a is TRUE or a is b else a if b is TRUE else prim("and", a, b)


def either(a: Expr, b: Expr) -> Expr:
    if a is TRUE or b is TRUE:
        return TRUE
    return b if a is FALSE or a is b else a if b is FALSE else prim("or", a, b)


def negate(condition: Expr) -> Expr:
    return FALSE if condition is TRUE else TRUE if condition is FALSE else prim("not", condition)


def select(condition: Expr, a: Operand, b: Operand) -> Expr:
    then, otherwise = _values((a, b))
    if condition is TRUE or then is otherwise:
        return then
    return otherwise if condition is FALSE else prim("select", condition, then, otherwise)


def convert(value: Expr, dtype: DataType) -> Expr:
    return value if value.dtype is dtype else prim("convert", value, dtype=dtype)


def splat(value: Expr, lanes: int) -> Expr:
    return value if value.lanes == lanes else Prim(value.dtype, lanes, "splat", (value,), None)


def lane(dtype: DataType, lanes: int) -> Expr:
    return Prim(dtype, lanes, "lane", (), None)


def extract(vector: Expr, number: int) -> Expr:
    return Prim(vector.dtype, 1, "extract", (vector,), number)
