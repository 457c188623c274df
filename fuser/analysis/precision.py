"""Which float32 ops may be coarse, because their results are only ever rounded to 16 bits.

A coarse op has a small relative error. That stays small only through ops that cannot cancel: one
difference, comparison or logarithm anywhere downstream makes an op precise.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from fuser.analysis.indexing import is_unit
from fuser.dtypes import DataType
from fuser.graphs import postorder
from fuser.ir.nodes import Cat, Expand, Gather, Pad, Pointwise, Reduce, TensorView, Value, View
from fuser.ir.scalars import Constant

# The most coarse ops whose errors may add up in one value.
MAX_ERRORS = 8

_FUNCTIONS = ("exp", "exp2", "sigmoid", "silu")
_DIVISIONS = ("div", "truediv")
_PRODUCTS = ("mul", *_DIVISIONS)
# The result's relative error is at most that of the worst operand.
_KEEP_ERROR = ("set", "cast", "neg", "abs", "relu", "reciprocal", "sqrt", "rsqrt", "where")
_NARROW = (DataType.Half, DataType.BFloat16)


def coarse_ops(inputs: Collection[TensorView], outputs: Collection[TensorView]) -> set[TensorView]:
    """Among the ops that lead from a kernel's inputs to its outputs."""
    reached = postorder(outputs, lambda tensor: () if tensor in inputs else tensor.producers)
    tensors = [tensor for tensor in reached if tensor not in inputs]
    tolerant = _tolerant(tensors, outputs)
    coarse: set[TensorView] = set()
    errors: dict[TensorView, int] = {}
    for tensor in filter(tolerant.__contains__, tensors):
        name = _name(tensor)
        inherited = [errors.get(operand, 0) for operand in tensor.producers]
        count = sum(inherited) if name in _PRODUCTS else max(inherited, default=0)
        # A quotient of exact values keeps IEEE's bits.
        if name in _FUNCTIONS or (count and name in _DIVISIONS and _has_one_divisor(tensor)):
            coarse.add(tensor)
            count += 1
        if count > MAX_ERRORS:
            return set()
        errors[tensor] = 0 if tensor.dtype in _NARROW else count
    return coarse


def _tolerant(tensors: list[TensorView], outputs: Collection[TensorView]) -> set[TensorView]:
    """The tensors in which a small relative error only moves a later rounding to 16 bits."""
    nonnegative: dict[Value, bool] = {}
    for tensor in tensors:
        nonnegative[tensor] = _is_nonnegative(tensor, nonnegative)
    precise, tolerant = set(outputs), set()
    for tensor in reversed(tensors):
        if tensor.dtype in _NARROW or (tensor.dtype is DataType.Float and tensor not in precise):
            tolerant.add(tensor)
        adds = _name(tensor) == "add" or tensor.op == Reduce("sum")
        keeps = _moves(tensor) or _name(tensor) in _KEEP_ERROR + _PRODUCTS
        if tensor not in tolerant or not (keeps or (adds and nonnegative[tensor])):
            precise.update(tensor.producers)
    return tolerant


def _is_nonnegative(tensor: TensorView, known: Mapping[Value, bool]) -> bool:
    name = _name(tensor)
    if name in ("exp", "exp2", "sigmoid", "abs"):
        return True
    if not (_moves(tensor) or name in ("add", *_PRODUCTS) or tensor.op == Reduce("sum")):
        return False
    # A divisor of -0 would give -inf, but then a sum is not finite whatever its errors.
    return tensor.dtype.is_float and all(
        operand.value.real >= 0 if isinstance(operand, Constant) else known.get(operand, False)
        for operand in tensor.operands
    )


def _has_one_divisor(tensor: TensorView) -> bool:
    """Whether neighbouring elements share it, so that one reciprocal serves many."""
    divisor = tensor.operands[1]
    wide = [number for number, axis in enumerate(tensor.logical) if not is_unit(axis)]
    return bool(wide) and (
        not isinstance(divisor, TensorView) or is_unit(divisor.logical[wide[-1]])
    )


def _name(tensor: TensorView) -> str:
    return tensor.op.name if isinstance(tensor.op, Pointwise) else ""


def _moves(tensor: TensorView) -> bool:
    return isinstance(tensor.op, View | Expand | Pad | Cat | Gather)
