"""The values of scalars, for one call's arguments."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import numpy as np

from fuser.arguments import Argument, TensorInfo
from fuser.dtypes import DataType
from fuser.errors import InputError
from fuser.graphs import postorder
from fuser.ir.nodes import Fusion
from fuser.ir.scalars import (
    Constant,
    Number,
    Overlap,
    Scalar,
    ScalarInput,
    ScalarOp,
    Size,
    Stride,
    operands_of,
)
from fuser.ops.table import OPS


def _truncating_divide(a: int, b: int) -> int:
    return 0 if b == 0 else a // b if (a < 0) == (b < 0) else -(-a // b)


# NumPy takes microseconds for each op, and a large program has thousands of extents.
_SIZE_ARITHMETIC: dict[str, Callable[..., int]] = {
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


def compute(scalar: ScalarOp, operands: Sequence[Number]) -> Number:
    """The value of an op, given those of its operands."""
    function = _SIZE_ARITHMETIC.get(scalar.op)
    if function and all(o.dtype in (DataType.Int, DataType.Bool) for o in scalar.operands):
        value = function(*operands)
        return bool(value) if scalar.dtype is DataType.Bool else (value + 2**63) % 2**64 - 2**63
    arrays = [np.asarray(v, o.dtype.numpy) for v, o in zip(operands, scalar.operands, strict=True)]
    result: Number = OPS[scalar.op].evaluate(*arrays, dtype=scalar.dtype).item()
    return result


def evaluator(arguments: Sequence[Argument]) -> Callable[[Scalar], Number]:
    """Make a memoised function from a scalar to its value. The arguments have the right ranks."""
    values: dict[Scalar, Number] = {}

    def tensor(position: int) -> TensorInfo:
        argument = arguments[position]
        assert isinstance(argument, TensorInfo)
        return argument

    def value_of(scalar: Scalar) -> Number:
        match scalar:
            case Constant():
                return scalar.value
            case ScalarOp():
                return compute(scalar, [values[operand] for operand in scalar.operands])
            case Size():
                return tensor(scalar.position).shape[scalar.axis]
            case Stride():
                return tensor(scalar.position).strides[scalar.axis]
            case Overlap():
                return tensor(scalar.first).overlaps(tensor(scalar.second))
        assert isinstance(scalar, ScalarInput)
        value: Number = OPS["cast"].evaluate(arguments[scalar.position], dtype=scalar.dtype).item()
        return value

    def evaluate(scalar: Scalar) -> Number:
        if scalar not in values:
            pending = postorder([scalar], lambda s: [o for o in operands_of(s) if o not in values])
            for node in pending:
                values[node] = value_of(node)
        return values[scalar]

    return evaluate


def run_checks(fusion: Fusion, arguments: Sequence[Argument]) -> None:
    """Raise `InputError` for the first check that these arguments fail."""
    evaluate = evaluator(arguments)
    for check in fusion.checks:
        if not evaluate(check.condition):
            raise InputError(check.message.format(*map(evaluate, check.values)))
