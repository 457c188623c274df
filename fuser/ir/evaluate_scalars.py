"""The values of scalars, for one call's arguments."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from fuser.arguments import Argument, TensorInfo
from fuser.dtypes import DataType
from fuser.errors import InputError
from fuser.graphs import postorder
from fuser.ir.nodes import Fusion
from fuser.ir.scalars import (
    Constant,
    Misalignment,
    Number,
    Opaque,
    Overlap,
    Scalar,
    ScalarInput,
    ScalarOp,
    Size,
    Stride,
    Variable,
    operands_of,
    rewriter,
)
from fuser.ir.sizes import INTEGER_ARITHMETIC, constant
from fuser.ops.table import OPS

TYPICAL_SIZE = 1024

# Gives a scalar's value in the call at hand. None stands for every call.
Evaluate = Callable[[Scalar], Number] | None


def compute(scalar: ScalarOp, operands: Sequence[Number]) -> Number:
    """The value of an op, given those of its operands."""
    function = INTEGER_ARITHMETIC.get(scalar.op)
    if function and all(o.dtype in (DataType.Int, DataType.Bool) for o in scalar.operands):
        value = function(*operands)
        return bool(value) if scalar.dtype is DataType.Bool else (value + 2**63) % 2**64 - 2**63
    arrays = [np.asarray(v, o.dtype.numpy) for v, o in zip(operands, scalar.operands, strict=True)]
    result: Number = OPS[scalar.op].evaluate(*arrays, dtype=scalar.dtype).item()
    return result


def evaluator(
    arguments: Sequence[Argument], variables: Mapping[Scalar, Number] | None = None
) -> Callable[[Scalar], Number]:
    """Make a memoised function from a scalar to its value. The arguments have the right ranks."""
    values: dict[Scalar, Number] = dict(variables or {})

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
            case Opaque():
                return evaluate(scalar.value)
            case Misalignment():
                return (tensor(scalar.position).address or 0) % 16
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


def guesser(variable: int = TYPICAL_SIZE) -> Callable[[Scalar], Scalar]:
    """For choices that serve all sizes: gives constants, as if every unknown were typical."""

    def guess(scalar: Scalar) -> Scalar:
        if isinstance(scalar, ScalarOp):
            values = [operand.value for operand in scalar.operands if isinstance(operand, Constant)]
            return Constant(scalar.dtype, compute(scalar, values))
        typical = variable if isinstance(scalar, Variable) else TYPICAL_SIZE
        return scalar if isinstance(scalar, Constant) else constant(typical, scalar.dtype)

    return rewriter(guess)


def run_checks(fusion: Fusion, arguments: Sequence[Argument]) -> None:
    """Raise `InputError` for the first check that these arguments fail."""
    evaluate = evaluator(arguments)
    for check in fusion.checks:
        if not evaluate(check.condition):
            raise InputError(check.message.format(*map(evaluate, check.values)))
