"""Each workload in the DSL, as a user would write it. `ops` is a definition's `fd.ops`."""

import math
from typing import Any

import fuser
from fuser.tools.workloads.formulas import (
    ALPHA,
    EPSILON,
    GELU_CUBIC,
    GELU_SCALE,
    GROUPS,
    KEEP_SCALE,
    SCORE_SCALE,
)


def bias_gelu(ops: Any, x: Any, bias: Any) -> Any:
    x = x + bias
    return 0.5 * x * (1.0 + ops.tanh(GELU_SCALE * (x + GELU_CUBIC * x * x * x)))


def silu_mul(ops: Any, a: Any, b: Any) -> Any:
    return a * ops.sigmoid(a) * b


def add_alpha(ops: Any, a: Any, b: Any) -> Any:
    return ops.add_alpha(a, b, ALPHA)


def softmax(ops: Any, x: Any) -> Any:
    e = ops.exp(x - ops.max(x, dims=[-1], keepdim=True))
    return e / ops.sum(e, dims=[-1], keepdim=True)


def layer_norm(ops: Any, x: Any, weight: Any, bias: Any) -> Any:
    variance, mean = ops.var_mean(x, dims=[-1], correction=0, keepdim=True)
    return (x - mean) * ops.rsqrt(variance + EPSILON) * weight + bias


def residual_rms_norm(ops: Any, x: Any, residual: Any, weight: Any) -> Any:
    h = x + residual
    return h, rms_norm(ops, h, weight)


def layer_norm_backward(ops: Any, dy: Any, x: Any, weight: Any, mean: Any, rstd: Any) -> Any:
    normal, g = (x - mean) * rstd, dy * weight
    dx = rstd * (g - _row_mean(ops, g) - normal * _row_mean(ops, g * normal))
    return dx, ops.sum(dy * normal, dims=[0]), ops.sum(dy, dims=[0])


def column_sum(ops: Any, x: Any) -> Any:
    return ops.sum(x, dims=[0])


def row_sum(ops: Any, x: Any) -> Any:
    return ops.sum(x, dims=[1])


def transpose_add(ops: Any, a: Any, b: Any) -> Any:
    return ops.stride_order(a + ops.permute(b, [1, 0]), [1, 0])


def rope(ops: Any, x: Any, cos: Any, sin: Any) -> Any:
    batch, heads, length, width = x.shape()
    half = ops.div(width, 2)
    first = ops.slice(x, [0, 0, 0, 0], [batch, heads, length, half])
    second = ops.slice(x, [0, 0, 0, half], [batch, heads, length, width])
    return x * cos + ops.cat([-second, first], dim=-1) * sin


def cross_entropy(ops: Any, logits: Any, target: Any) -> Any:
    shifted = logits - ops.max(logits, dims=[1], keepdim=True)
    log_total = ops.log(ops.sum(ops.exp(shifted), dims=[1], keepdim=True))
    chosen = ops.gather(shifted, ops.broadcast(target, [False, True]), dim=1)
    return ops.sum(log_total - chosen, dims=[0, 1]) / logits.size(0)


def rms_norm_bf16(ops: Any, x: Any, weight: Any) -> Any:
    return ops.cast(rms_norm(ops, x, weight), fuser.DataType.BFloat16)


def silu_mul_bf16(ops: Any, a: Any, b: Any) -> Any:
    return ops.cast(silu_mul(ops, a, b), fuser.DataType.BFloat16)


def batch_norm(ops: Any, x: Any, weight: Any, bias: Any, *, channel: int) -> Any:
    def spread(vector: Any) -> Any:
        return ops.broadcast(vector, [axis != channel for axis in range(4)])

    others = [axis for axis in range(4) if axis != channel]
    variance, mean = ops.var_mean(x, dims=others, correction=0)
    rstd = ops.rsqrt(variance + EPSILON)
    return (x - spread(mean)) * spread(rstd) * spread(weight) + spread(bias), mean, rstd


def batch_norm_backward(
    ops: Any, dy: Any, x: Any, weight: Any, mean: Any, rstd: Any, *, channel: int
) -> Any:
    def spread(vector: Any) -> Any:
        return ops.broadcast(vector, [axis != channel for axis in range(4)])

    others = [axis for axis in range(4) if axis != channel]
    count = x.size(others[0]) * x.size(others[1]) * x.size(others[2])
    normal = (x - spread(mean)) * spread(rstd)
    dweight, dbias = ops.sum(dy * normal, dims=others), ops.sum(dy, dims=others)
    dx = (dy - spread(dbias / count) - normal * spread(dweight / count)) * spread(rstd * weight)
    return dx, dweight, dbias


def group_norm(ops: Any, x: Any, weight: Any, bias: Any) -> Any:
    batch, channels, height, width = x.shape()
    grouped = ops.reshape(x, [batch, GROUPS, ops.div(channels, GROUPS), height, width])
    variance, mean = ops.var_mean(grouped, dims=[2, 3, 4], correction=0, keepdim=True)
    normal = ops.reshape((grouped - mean) * ops.rsqrt(variance + EPSILON), x.shape())
    per_channel = [True, False, True, True]
    return normal * ops.broadcast(weight, per_channel) + ops.broadcast(bias, per_channel)


def softmax_backward(ops: Any, dy: Any, y: Any) -> Any:
    return y * (dy - ops.sum(dy * y, dims=[1], keepdim=True))


def rms_norm_backward(ops: Any, dy: Any, x: Any, weight: Any, rstd: Any) -> Any:
    normal, g = x * rstd, dy * weight
    return rstd * (g - normal * _row_mean(ops, g * normal)), ops.sum(dy * normal, dims=[0])


def gelu_backward(ops: Any, dy: Any, x: Any, bias: Any) -> Any:
    x = x + bias
    t = ops.tanh(GELU_SCALE * (x + GELU_CUBIC * x * x * x))
    slope = GELU_SCALE * (1.0 + 3 * GELU_CUBIC * x * x)
    dx = dy * 0.5 * (1.0 + t + x * (1.0 - t * t) * slope)
    return dx, ops.sum(dx, dims=[0])


def dropout_layer_norm(ops: Any, x: Any, keep: Any, residual: Any, weight: Any, bias: Any) -> Any:
    return layer_norm(ops, ops.where(keep, x * KEEP_SCALE, 0.0) + residual, weight, bias)


def causal_softmax(ops: Any, x: Any) -> Any:
    query = ops.broadcast(ops.iota(x.size(2)), [False, True])
    return softmax(ops, ops.where(ops.iota(x.size(3)) <= query, x * SCORE_SCALE, -math.inf))


def embedding_layer_norm(ops: Any, tokens: Any, table: Any, weight: Any, bias: Any) -> Any:
    return layer_norm(ops, ops.index_select(table, tokens, dim=0), weight, bias)


def permute(ops: Any, x: Any) -> Any:
    return ops.stride_order(ops.permute(x, [0, 2, 3, 1]), [3, 2, 1, 0])


def full_sum(ops: Any, x: Any) -> Any:
    return ops.sum(x, dims=[0, 1])


def cumsum(ops: Any, x: Any) -> Any:
    return ops.cumsum(x, dim=1)


def _row_mean(ops: Any, x: Any) -> Any:
    return ops.sum(x, dims=[-1], keepdim=True) / x.size(-1)


def rms_norm(ops: Any, x: Any, weight: Any) -> Any:
    return x * ops.rsqrt(_row_mean(ops, x * x) + EPSILON) * weight
