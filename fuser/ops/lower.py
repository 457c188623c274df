"""From an op of the table to kernel primitives."""

from __future__ import annotations

from collections.abc import Sequence

from fuser.dtypes import DataType
from fuser.errors import DefinitionError
from fuser.kernel.expressions import Const
from fuser.kernel.primitives import const, convert
from fuser.ops.complexes import Pair
from fuser.ops.float8 import DECODERS
from fuser.ops.formats import limits
from fuser.ops.table import OPS, TypeRule
from fuser.ops.terms import Term, narrow
from fuser.ops.values import Complex, Value, constant


def lower_op(
    name: str,
    operands: Sequence[Value],
    operand_dtypes: Sequence[DataType],
    dtype: DataType,
    *,
    nonpositive: bool = False,
) -> Value:
    """Apply an op to values in their compute types. The result is rounded or wrapped to `dtype`.

    `nonpositive` promises that the operand is never above 0, to an op that can use that.
    """
    if name == "cast" and (decode := DECODERS.get(operand_dtypes[0])):
        assert not isinstance(operands[0], Complex)
        operands, operand_dtypes = [decode(Term(operands[0])).expr], [DataType.Float]
    if name == "cast":
        if isinstance(operands[0], Const):
            return constant(operands[0].value, dtype)
        if dtype.is_complex and not isinstance(operands[0], Complex):
            return Complex(convert(operands[0], dtype.real), const(0, dtype.real))
        if not dtype.is_float8 and _holds(dtype, operand_dtypes[0]):
            dtype = dtype.compute
    op = OPS[name]
    if op.rule is TypeRule.FULL_FLOAT and dtype.compute is not dtype:
        raise DefinitionError(f"{name} takes Float or Double, not {dtype.name}.")
    real = op.lower_nonpositive if nonpositive else op.lower
    lower = op.lower_complex if operand_dtypes[-1].is_complex else real
    assert lower is not None, f"{name} takes no complex operands"
    terms = [Pair(*map(Term, v)) if isinstance(v, Complex) else Term(v) for v in operands]
    result: Term | Pair = lower(*terms, dtype=dtype) if op.typed else lower(*terms)
    if isinstance(result, Pair):
        return Complex(result.real.expr, result.imag.expr)
    return (result if op.exact else narrow(result, dtype)).expr


def _holds(target: DataType, source: DataType) -> bool:
    """Whether a narrow `target` has every value of `source`."""
    if source in (target, DataType.Bool):
        return True
    if not source.is_integer:
        return False
    if not target.is_integer:
        return source.itemsize == 1
    return limits(target)[0] <= limits(source)[0] and limits(source)[1] <= limits(target)[1]
