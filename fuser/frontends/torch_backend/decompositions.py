"""Ops that are traced as others, which have rules. Most use PyTorch's own decompositions.

Tracing a decomposition is slow, so what models use in every layer has a rule instead.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import get_decompositions

from fuser.frontends.torch_backend.refusals import eager_refusal

aten = torch.ops.aten

_DECOMPOSED = """
    _native_batch_norm_legit _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training native_batch_norm_backward
    _prelu_kernel _prelu_kernel_backward elu elu_backward glu glu_backward hardsigmoid
    hardsigmoid_backward hardswish hardswish_backward hardtanh_backward leaky_relu
    leaky_relu_backward log_sigmoid_forward log_sigmoid_backward mish mish_backward softplus
    softplus_backward threshold
    binary_cross_entropy_with_logits huber_loss huber_loss_backward mse_loss mse_loss_backward
    smooth_l1_loss smooth_l1_loss_backward
    celu logit pixel_shuffle pixel_unshuffle
"""

# Optimizers and gradient clipping call `_foreach_NAME` on lists. This is the op for one tensor.
_SAME_NAME = "abs add clamp_max clamp_min div exp lerp mul neg pow reciprocal rsqrt sign sqrt sub"
_FOR_ONE: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in _SAME_NAME.split()},
    "addcdiv": lambda x, y, z, value=1: torch.addcdiv(x, y, z, value=value),
    "addcmul": lambda x, y, z, value=1: torch.addcmul(x, y, z, value=value),
    "copy": aten.copy.default,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, order=2, dtype=None: torch.linalg.vector_norm(x, order, dtype=dtype),
}
# Their one tensor holds a number for each element of the lists.
_PACKED = (aten._foreach_addcdiv.Tensor, aten._foreach_addcmul.Tensor)

# In training these have a rule.
_BATCH_NORMS = (
    aten._native_batch_norm_legit.no_stats,
    aten._native_batch_norm_legit_functional.default,
)
# Each with the position of its weight.
_NORMS = {
    aten._native_batch_norm_legit.default: 1,
    aten._native_batch_norm_legit.no_stats: 1,
    aten._native_batch_norm_legit_functional.default: 1,
    aten.native_group_norm.default: 1,
    aten.native_layer_norm.default: 2,
}


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    table = get_decompositions([getattr(aten, name) for name in _DECOMPOSED.split()])
    for op, function in table.items():
        table[op] = functools.partial(_unless_refused, op, function)
    for op in _BATCH_NORMS:
        table[op] = functools.partial(_unless_training, table[op])
    for op, weight in _NORMS.items():
        table[op] = functools.partial(_mixed_norm, op, weight, table.get(op))
    for name, function in _FOR_ONE.items():
        packet = getattr(aten, f"_foreach_{name}")
        for op in (getattr(packet, overload) for overload in packet.overloads()):
            if not op._schema.is_mutable and op not in _PACKED:
                table[op] = functools.partial(_for_each, function)
    return table


def _unless_refused(op: Any, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """A decomposition lacks most of its op's checks."""
    if eager_refusal(op, arguments, keywords):
        return NotImplemented
    return function(*arguments, **keywords)


def _unless_training(function: Callable[..., Any], *arguments: Any) -> Any:
    *_, training, _momentum, _epsilon = arguments
    return NotImplemented if training else function(*arguments)


def _mixed_norm(op: Any, weight: int, otherwise: Callable[..., Any] | None, *arguments: Any) -> Any:
    """Eager saves float32 statistics if the weight is float32. A fake CPU op would round them."""
    x, w = arguments[0], arguments[weight]
    if w is None or w.dtype is x.dtype or x.device.type != "cpu":
        return otherwise(*arguments) if otherwise else NotImplemented
    y, *statistics = op(x.to(w.dtype), *arguments[1:])
    return y.to(x.dtype), *statistics


def _for_each(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> list[Any]:
    count = next(len(each) for each in arguments if isinstance(each, list | tuple))
    columns = (each if isinstance(each, list | tuple) else [each] * count for each in arguments)
    return [function(*row, **keywords) for row in zip(*columns, strict=True)]
