"""Sums that need not wait for the maximum that their terms are shifted by.

For any r, the sum of exp(x - m) is exp(r - m) times the sum of exp(x - r). So a sum can shift its
terms by a large x that it has met so far, and learn m afterwards.
"""

from __future__ import annotations

import math
from collections.abc import Container
from typing import NamedTuple

from fuser.analysis.algebra import ZERO, Algebra, Index, Var
from fuser.analysis.indexing import Access, is_unit, operand_accesses
from fuser.analysis.layout import is_view
from fuser.dtypes import DataType
from fuser.graphs import postorder
from fuser.ir.nodes import Pointwise, Reduce, TensorView
from fuser.ir.scalars import Constant

_RATES = {Pointwise("exp"): 1.0, Pointwise("exp2"): math.log(2)}


class ShiftedSum(NamedTuple):
    """A sum of exp(rate * (values - shift)), where the shift follows from `maximum` alone."""

    values: TensorView
    shift: TensorView
    maximum: TensorView
    rate: float


def shifted_sum(total: TensorView, inputs: Container[TensorView]) -> ShiftedSum | None:
    """The form of a tensor that is such a sum. It looks no further back than the inputs."""
    if total.op != Reduce("sum") or total.dtype not in (DataType.Float, DataType.Double):
        return None
    (term,) = total.producers
    if term in inputs or term.op not in _RATES or not term.producers:
        return None
    rate, exponent = _RATES[term.op], term.producers[0]
    while exponent not in inputs and (factor := _constant_factor(exponent)):
        rate, exponent = rate * factor, exponent.producers[0]
    is_difference = exponent.op == Pointwise("sub") and len(exponent.producers) == 2
    if exponent in inputs or not is_difference or not 2**-20 < rate < 2**20:
        return None

    algebra = Algebra()
    position = tuple(
        ZERO if is_unit(axis) else Index.of(Var(algebra.extent(axis.extent))) for axis in total.root
    )
    values, shift = operand_accesses(algebra, exponent, position)
    maximum, place, _ = _behind(algebra, shift, inputs)
    if maximum in inputs or maximum.op != Reduce("max"):
        return None
    reduced = [axis.is_reduction for axis in total.root]
    is_its_maximum = (
        maximum.producers[0] in (values.tensor, _unwidened(values.tensor, inputs))
        and [axis.is_reduction for axis in maximum.root] == reduced
        and list(place) == [index for index, r in zip(position, reduced, strict=True) if not r]
    )
    behind = postorder([shift.tensor], lambda t: () if t is maximum or t in inputs else t.producers)
    others = (tensor for tensor in behind if tensor is not maximum)
    is_alone = all(t not in inputs and (isinstance(t.op, Pointwise) or is_view(t)) for t in others)
    if not (is_its_maximum and is_alone):
        return None
    return ShiftedSum(values.tensor, shift.tensor, maximum, rate)


def _constant_factor(tensor: TensorView) -> float | None:
    match tensor.op, tensor.operands:
        case Pointwise("mul"), (TensorView(), Constant() as c) | (Constant() as c, TensorView()):
            return c.value.real
        case Pointwise("div" | "truediv"), (TensorView(), Constant() as c) if c.value:
            return 1 / c.value.real
    return None


def _behind(algebra: Algebra, access: Access, inputs: Container[TensorView]) -> Access:
    """Look through views, widening casts, and a finite constant that stands in now and then."""
    while (tensor := access.tensor) not in inputs:
        constants = [o.value.real for o in tensor.operands if isinstance(o, Constant)]
        is_guard = tensor.op == Pointwise("where") and len(tensor.producers) == 2
        is_guard = is_guard and any(map(math.isfinite, constants))
        if not (is_guard or is_view(tensor) or _unwidened(tensor, inputs) is not tensor):
            break
        access = operand_accesses(algebra, tensor, access.position)[-1]
    return access


def _unwidened(tensor: TensorView, inputs: Container[TensorView]) -> TensorView:
    if tensor in inputs or tensor.op != Pointwise("cast") or not tensor.producers:
        return tensor
    (source,) = tensor.producers
    return source if source.dtype.is_float and source.dtype.compute is tensor.dtype else tensor
