"""Ops that PyTorch's own decompositions turn into ones that have rules.

Tracing a decomposition is slow, so what models use in every layer has a rule instead.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import get_decompositions

DECOMPOSED = """
    _native_batch_norm_legit _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training native_batch_norm_backward
    native_group_norm_backward
    _prelu_kernel _prelu_kernel_backward elu elu_backward glu glu_backward hardsigmoid
    hardsigmoid_backward hardswish hardswish_backward hardtanh_backward leaky_relu
    leaky_relu_backward log_sigmoid_forward log_sigmoid_backward mish mish_backward softplus
    softplus_backward threshold
    binary_cross_entropy_with_logits huber_loss huber_loss_backward mse_loss mse_loss_backward
    smooth_l1_loss smooth_l1_loss_backward
    logit nan_to_num xlogy
"""


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    return get_decompositions([getattr(torch.ops.aten, name) for name in DECOMPOSED.split()])
