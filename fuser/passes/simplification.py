"""Fold scalars, and rewrite tensors in ways that change no bit of any result.

Before:  T1[ceilDiv(i0, 1)] = mul(T0, 1.0);  T2 = pow(T1, 2.0);  check i0 >= 0
After:   T2[i0] = mul(T0, T0)

On floats `x + 0` stays, for it turns -0.0 into 0.0, and so does `0 * x`, which may be NaN.
"""

from __future__ import annotations

from dataclasses import replace

from fuser.dtypes import DataType
from fuser.ir.domains import Resize
from fuser.ir.flow import Require, map_statements
from fuser.ir.nodes import (
    Cat,
    Check,
    Expand,
    Fusion,
    Guard,
    Pad,
    Pointwise,
    TensorView,
    Value,
    View,
)
from fuser.ir.rewrite import map_domain, rewrite
from fuser.ir.scalars import ONE, TRUE, ZERO, Constant, Scalar, Size, rewriter
from fuser.ops.table import OPS
from fuser.passes.folding import folder

_WIDENINGS = {
    (DataType.Half, DataType.Float),
    (DataType.Half, DataType.Double),
    (DataType.BFloat16, DataType.Float),
    (DataType.BFloat16, DataType.Double),
    (DataType.Float, DataType.Double),
    (DataType.Int32, DataType.Int),
}


def simplify(fusion: Fusion) -> Fusion:
    # Guards and checks may assume nothing. The ops run only once those have passed.
    fold = folder()
    checks: dict[Scalar, Check] = {}
    for check in fusion.checks:
        condition = fold(check.condition)
        if condition is not TRUE and condition not in checks:
            checks[condition] = Check(condition, check.message, tuple(map(fold, check.values)))
    guards: dict[Scalar, Guard] = {}
    for guard in fusion.guards:
        if (condition := fold(guard.condition)) is not TRUE:
            guards.setdefault(condition, replace(guard, condition=condition))

    def as_the_ops_say_it(scalar: Scalar) -> Scalar:
        if isinstance(scalar, Size):
            source = fusion.inputs[scalar.position]
            assert isinstance(source, TensorView)
            if not source.logical[scalar.axis].is_broadcast:
                return source.shape[scalar.axis]
        return scalar

    facts = map(rewriter(as_the_ops_say_it), checks)
    folded = rewrite(fusion, _simplify_tensor, folder(facts))
    flow = map_statements(
        folded.flow, lambda s: () if isinstance(s, Require) and s.check.condition is TRUE else (s,)
    )
    return replace(folded, checks=tuple(checks.values()), guards=tuple(guards.values()), flow=flow)


def _simplify_tensor(tensor: TensorView) -> TensorView:
    if isinstance(tensor.op, View | Pad):
        tensor = _without_idle_resizes(tensor)
    if isinstance(tensor.op, Pointwise) and (plain := OPS[tensor.op.name].same_as):
        tensor = replace(tensor, op=Pointwise(plain))
    same = _equal_operand(tensor)
    if isinstance(same, TensorView) and _same_type(same, tensor):
        return same
    if tensor.op == Pointwise("pow") and not tensor.dtype.is_complex:
        base, exponent = tensor.operands
        if _is(exponent, 2):
            return replace(tensor, op=Pointwise("mul"), operands=(base, base))
    return tensor


def _without_idle_resizes(tensor: TensorView) -> TensorView:
    """A slice or a pad names every axis, though it changes few."""
    domain = tensor.domain
    idle = {
        step.result: step.source
        for step in domain.transforms
        if isinstance(step, Resize)
        and (step.start, step.step) == (ZERO, ONE)
        and (step.source.extent, step.source.kind) == (step.result.extent, step.result.kind)
        and step.source in domain.root
    }
    if not idle:
        return tensor
    kept = tuple(s for s in domain.transforms if not (isinstance(s, Resize) and s.result in idle))
    domain = map_domain(replace(domain, transforms=kept), lambda axis: idle.get(axis, axis))
    return replace(tensor, domain=domain)


def _equal_operand(tensor: TensorView) -> Value | None:
    """An earlier value that has the same elements, if it also has the same dtype and axes."""
    op, operands = tensor.op, tensor.operands
    if isinstance(op, View | Pad | Expand) or (isinstance(op, Cat) and len(operands) == 1):
        return operands[0] if tensor.logical == tensor.root else None
    if not isinstance(op, Pointwise):
        return None
    first = operands[0]
    if op.name == "cast" and isinstance(first, TensorView) and first.op == op:
        narrow = first.operands[0]
        if narrow.dtype is tensor.dtype and (narrow.dtype, first.dtype) in _WIDENINGS:
            return narrow
    if op.name in ("cast", "set"):
        return first
    # A complex product with 1 turns an infinite part into NaN.
    if len(operands) != 2 or tensor.dtype.is_complex:
        return None
    second = operands[1]
    if op.name in ("mul", "div", "truediv", "pow") and _is(second, 1):
        return first
    if op.name == "mul" and _is(first, 1):
        return second
    if op.name in ("add", "sub") and tensor.dtype.is_integer:
        return first if _is(second, 0) else second if op.name == "add" and _is(first, 0) else None
    return None


def _is(value: Value, number: int) -> bool:
    return isinstance(value, Constant) and value.value == number


def _same_type(a: TensorView, b: TensorView) -> bool:
    ours, theirs = ([(axis.extent, axis.kind) for axis in t.logical] for t in (a, b))
    return a.dtype is b.dtype and ours == theirs
