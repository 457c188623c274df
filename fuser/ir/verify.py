"""The invariants of the IR. Breaking one is a bug in a front end or a pass."""

from __future__ import annotations

from collections.abc import Iterator

from fuser.dtypes import DataType
from fuser.errors import InternalError
from fuser.ir import nodes
from fuser.ir.domains import AxisKind, IterDomain
from fuser.ir.nodes import Fusion, TensorView
from fuser.ir.printer import format_axis, op_name
from fuser.ir.rewrite import axes_of, consumed, produced
from fuser.ir.scalars import variables_of
from fuser.ops.table import OPS, TypeRule


def verify(fusion: Fusion, after: str) -> None:
    """Raise `InternalError` unless the fusion, as the pass `after` left it, is well formed."""
    for fault in _faults(fusion):
        raise InternalError(f"The IR is malformed after {after}: {fault}.")


def _faults(fusion: Fusion) -> Iterator[str]:
    tensor_names: set[int] = set()
    axis_names: set[int] = set()
    for tensor in fusion.tensors():
        if tensor.name in tensor_names:
            yield f"two tensors are named {tensor!r}"
        tensor_names.add(tensor.name)
        for axis in axes_of(tensor):
            if axis.name in axis_names:
                yield f"{tensor!r} shares the name of {format_axis(axis)} with another axis"
            axis_names.add(axis.name)
        for fault in (*_domain_faults(tensor), *_operand_faults(fusion, tensor)):
            yield f"{tensor!r} ({op_name(tensor)} at {tensor.where}) {fault}"
    for write in fusion.writes:
        if (write.tensor.dtype, write.tensor.ndim) != (write.target.dtype, write.target.ndim):
            yield f"{write.tensor!r} does not fit {write.target!r}, which it is written into"
    if any(
        variables_of(each.condition) for side in (fusion.checks, fusion.guards) for each in side
    ):
        yield "a check or a guard depends on the flow"
    conditions = [check.condition for check in fusion.checks]
    conditions += [guard.condition for guard in fusion.guards]
    if any(condition.dtype is not DataType.Bool for condition in conditions):
        yield "a check or a guard is not Bool"


def _domain_faults(tensor: TensorView) -> Iterator[str]:
    for axis in axes_of(tensor):
        if axis.kind is AxisKind.SYMBOLIC:
            yield f"has the symbolic axis {format_axis(axis)}"
        if axis.extent.dtype is not DataType.Int:
            yield f"has an extent that is not Int in {format_axis(axis)}"
    available = set(tensor.root)
    spent: set[IterDomain] = set()
    for step in tensor.domain.transforms:
        if not available.issuperset(consumed(step)):
            yield "transforms an axis that it does not have"
        spent.update(consumed(step))
        available.difference_update(consumed(step))
        available.update(produced(step))
    for axis in tensor.logical:
        if axis.is_reduction or axis in spent or not (axis in available or axis.is_broadcast):
            yield f"cannot have the logical axis {format_axis(axis)}"


def _operand_faults(fusion: Fusion, tensor: TensorView) -> Iterator[str]:
    op, dtypes = tensor.op, [operand.dtype for operand in tensor.operands]
    if isinstance(op, nodes.Call):
        return
    if any(operand.ndim != len(tensor.root) for operand in tensor.producers):
        yield "has an operand of another rank"
    if isinstance(op, nodes.Input) and fusion.inputs[op.position] is not tensor:
        yield f"is not argument {op.position}"
    if isinstance(op, nodes.Pointwise):
        row = OPS[op.name]
        alike = dtypes[1:] if row.rule is TypeRule.WHERE else dtypes
        if len(dtypes) != row.arity or len(set(alike)) != 1 or alike[0].category not in row.accepts:
            yield f"cannot take operands of {dtypes}"
    elif isinstance(op, nodes.Cat) and set(dtypes) != {tensor.dtype}:
        yield f"joins operands of {dtypes}"
    elif dtypes and dtypes[0] is not tensor.dtype and op_name(tensor) not in ("argmax", "argmin"):
        yield f"changes the dtype of its operand from {dtypes[0]!r}"
