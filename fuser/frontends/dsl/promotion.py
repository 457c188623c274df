"""The DSL's dtype rules."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from fuser.dtypes import DataType
from fuser.ir.nodes import Reduce, TensorView, Value
from fuser.ir.scalars import Constant, Number
from fuser.ops.formats import limits

_SIGNED = {2: DataType.Int16, 4: DataType.Int32, 8: DataType.Int}


def dtype_of(number: Number) -> DataType:
    if isinstance(number, bool):
        return DataType.Bool
    if isinstance(number, int):
        return DataType.UInt64 if number >= 2**63 else DataType.Int
    return DataType.Double if isinstance(number, float) else DataType.ComplexDouble


def join(a: DataType, b: DataType) -> DataType:
    """The higher category wins, and within one the wider type."""
    if a is b:
        return a
    if {a, b} == {DataType.Double, DataType.ComplexFloat}:
        return DataType.ComplexDouble
    if a.category is not b.category:
        return a if a.category > b.category else b
    if a.is_unsigned != b.is_unsigned:
        unsigned, signed = (a, b) if a.is_unsigned else (b, a)
        # The signed type that holds both, if there is one.
        return _SIGNED.get(max(2 * unsigned.itemsize, signed.itemsize), unsigned)
    if a.itemsize == b.itemsize:
        return DataType.Float
    return a if a.itemsize > b.itemsize else b


def common(operands: Sequence[Value]) -> DataType:
    """Tensors with axes outrank 0-d tensors, and those outrank scalars, within one category."""
    if len({operand.dtype for operand in operands}) == 1:
        return operands[0].dtype
    scalars: list[DataType] = []
    points: list[DataType] = []
    arrays: list[DataType] = []
    for operand in operands:
        if not isinstance(operand, TensorView):
            scalars.append(operand.dtype.widened)
        elif operand.ndim or isinstance(operand.op, Reduce):
            arrays.append(operand.dtype)
        else:
            points.append(operand.dtype)
    return reduce(_fold, [reduce(join, tier) for tier in (scalars, points, arrays) if tier])


def ordering(operands: Sequence[Value]) -> DataType:
    """The dtype to compare in. Where the common one would wrap an integer, it is wider."""
    dtype = common(operands)
    if not dtype.is_integer:
        return dtype.widened
    return reduce(join, (each.dtype for each in operands if not holds(dtype, each)), dtype)


def holds(dtype: DataType, integer: Value) -> bool:
    """Whether an integer dtype is certain to hold a value."""
    low, high = limits(dtype)
    reach = [integer.value.real] if isinstance(integer, Constant) else limits(integer.dtype)
    return all(low <= each <= high for each in reach)


def _fold(lower: DataType, upper: DataType) -> DataType:
    if lower.category <= upper.category:
        return upper
    return join(upper, DataType.ComplexFloat) if upper.is_float else lower


def floating(dtype: DataType) -> DataType:
    return dtype if dtype.is_float or dtype.is_complex else DataType.Float


def accumulator(dtype: DataType) -> DataType:
    """The dtype of a sum or a product."""
    if dtype.is_float or dtype.is_complex or dtype is DataType.UInt64:
        return dtype
    return DataType.Int
