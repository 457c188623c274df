"""Which elements can never be positive, so that their exponential cannot overflow."""

from __future__ import annotations

from collections import Counter

from fuser.analysis.algebra import ZERO, Algebra, Index, Var
from fuser.analysis.indexing import is_unit, operand_accesses
from fuser.ir.nodes import Expand, Pointwise, Reduce, TensorView, Value, View
from fuser.ir.scalars import Constant, Scalar
from fuser.ops.table import OPS

# How many ops back a proof may look.
_DEPTH = 6


def takes_nonpositive(tensor: TensorView) -> bool:
    """Whether its op has a shorter form for an operand that is at most 0, or NaN, and gets one.

    The proof may lead through other kernels.
    """
    if not isinstance(tensor.op, Pointwise) or OPS[tensor.op.name].lower_nonpositive is None:
        return False
    return any(_sign(x, _DEPTH) < 0 or _is_below_maximum(x) for x in tensor.producers)


def _is_below_maximum(tensor: TensorView) -> bool:
    """Whether this is x minus a maximum that was taken over x, among others."""
    if tensor.op != Pointwise("sub") or len(tensor.producers) != 2:
        return False
    algebra = Algebra()
    anywhere = tuple(
        ZERO if is_unit(axis) else Index.of(Var(algebra.extent(axis.extent)))
        for axis in tensor.logical
    )
    element, top = operand_accesses(algebra, tensor, anywhere)
    while isinstance(top.tensor.op, View | Expand) and top.tensor.producers:
        (top,) = operand_accesses(algebra, top.tensor, top.position)
    if top.tensor.op != Reduce("max"):
        return False
    (first,) = operand_accesses(algebra, top.tensor, top.position)
    axes = zip(top.tensor.root, first.position, element.position, strict=True)
    return first.tensor is element.tensor and all(
        axis.is_reduction or a == b for axis, a, b in axes
    )


def _sign(value: Value, depth: int) -> int:
    """1 if no element is below 0, -1 if none is above it, and otherwise 0."""
    if not value.dtype.is_float:  # integers wrap
        return 0
    if isinstance(value, Scalar):
        number = value.value.real if isinstance(value, Constant) else 0
        return (number > 0) - (number < 0)
    if not depth:
        return 0
    match value.op, value.operands:
        case (Pointwise("abs" | "exp" | "sqrt"), _) | (Pointwise("pow"), (_, Constant(value=2))):
            return 1
        case View() | Expand() | Reduce("sum") | Pointwise("cast"), (x,):
            return _sign(x, depth - 1)
        case Pointwise("neg"), (x,):
            return -_sign(x, depth - 1)
        case Pointwise("add"), (a, b):
            sign = _sign(a, depth - 1)
            return sign if sign and sign == _sign(b, depth - 1) else 0
        # Another divisor might be a zero of the other sign.
        case Pointwise("div" | "truediv"), (a, Constant() as b):
            return _sign(a, depth - 1) * _sign(b, depth)
        case Pointwise("mul"), _:
            sign = 1
            for factor, count in Counter(_factors(value, 2)).items():
                sign *= _sign(factor, depth - 1) if count % 2 else 1
            return sign
    return 0


def _factors(value: Value, depth: int) -> list[Value]:
    if depth and isinstance(value, TensorView) and value.op == Pointwise("mul"):
        return [factor for operand in value.operands for factor in _factors(operand, depth - 1)]
    return [value]
