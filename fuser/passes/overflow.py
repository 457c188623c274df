"""Check that no tensor has more bytes than 64 bits count, so that no size or offset wraps.

The checks compute in floating point, where a huge size stays huge.
"""

from __future__ import annotations

from dataclasses import replace

from fuser.analysis.indexing import is_unit
from fuser.dtypes import DataType
from fuser.errors import literal
from fuser.ir.domains import IterDomain, Resize
from fuser.ir.flow import Require, with_requirements
from fuser.ir.nodes import (
    Call,
    Cat,
    Check,
    Expand,
    Fusion,
    Gather,
    Iota,
    Pad,
    Pointwise,
    TensorView,
)
from fuser.ir.printer import op_name
from fuser.ir.scalars import Constant, Scalar, ScalarOp, apply, fold, variables_of
from fuser.ir.sizes import compute


def forbid_overflow(fusion: Fusion) -> Fusion:
    checks: dict[Scalar, Check] = {}
    required: dict[int, list[Require]] = {}
    for tensor in filter(_may_grow, fusion.tensors()):
        sizes = [_true_size(tensor, axis) for axis in tensor.logical if not is_unit(axis)]
        if sizes:
            limit = Constant(DataType.Double, 2.0**63 / tensor.dtype.itemsize)
            fits = apply("lt", fold("mul", sizes, limit), limit)
            subject = literal(f"{tensor.where}: the result of {op_name(tensor)}")
            check = Check(fits, f"{subject} is too large: it overflows 64 bits.")
            section = fusion.section_of[tensor] if fusion.flow else 0
            if section in fusion.nested_sections or variables_of(fits):
                required.setdefault(section, []).append(
                    Require(check, tensor.where, is_for_memory=True)
                )
            else:
                checks.setdefault(fits, check)
    flow = with_requirements(fusion.flow, required)
    return replace(fusion, checks=(*fusion.checks, *checks.values()), flow=flow)


def _may_grow(tensor: TensorView) -> bool:
    """Whether it may have more elements than any operand."""
    if not isinstance(tensor.op, Pointwise | Expand | Gather):
        return isinstance(tensor.op, Pad | Cat | Iota | Call)
    wide = [dim for dim, axis in enumerate(tensor.root) if not is_unit(axis)]
    operands = tensor.producers[1:] if isinstance(tensor.op, Gather) else tensor.producers
    return all(any(is_unit(operand.logical[dim]) for dim in wide) for operand in operands)


def _true_size(tensor: TensorView, axis: IterDomain) -> Scalar:
    """The extent as it would be if sums did not wrap."""
    if isinstance(tensor.op, Cat) and axis is tensor.root[tensor.op.dim]:
        return _sum([piece.shape[tensor.op.dim] for piece in tensor.producers])
    for step in tensor.domain.transforms:
        if isinstance(step, Resize) and step.result is axis:
            before = compute("sub", 0, step.start)
            after = compute("sub", compute("sub", axis.extent, step.source.extent), before)
            return apply("abs", _sum([step.source.extent, before, after]))
    return _sum([axis.extent])


def _sum(sizes: list[Scalar]) -> Scalar:
    reals = [ScalarOp(DataType.Double, "cast", (size,)) for size in sizes]
    return fold("add", reals, reals[0])
