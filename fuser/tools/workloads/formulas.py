"""Each workload's answer in plain NumPy, written for clarity and evaluated in float64."""

import math

import numpy as np

from fuser.tools.workloads.workload import Array

EPSILON = 1e-5
ALPHA = 0.75
GELU_SCALE = math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715
GROUPS = 8
KEEP_SCALE = 1 / 0.9
SCORE_SCALE = 0.125


def bias_gelu(x: Array, bias: Array) -> Array:
    x = x + bias
    y: Array = 0.5 * x * (1 + np.tanh(GELU_SCALE * (x + GELU_CUBIC * x * x * x)))
    return y


def silu_mul(a: Array, b: Array) -> Array:
    y: Array = a / (1 + np.exp(-a)) * b
    return y


def softmax(x: Array) -> Array:
    e = np.exp(x - x.max(-1, keepdims=True))
    y: Array = e / e.sum(-1, keepdims=True)
    return y


def layer_norm(x: Array, weight: Array, bias: Array) -> Array:
    y: Array = _standardize(x, (-1,)) * weight + bias
    return y


def rms_norm(x: Array, weight: Array) -> Array:
    y: Array = x / np.sqrt((x * x).mean(-1, keepdims=True) + EPSILON) * weight
    return y


def layer_norm_backward(
    dy: Array, x: Array, weight: Array, mean: Array, rstd: Array
) -> tuple[Array, ...]:
    normal, g = (x - mean) * rstd, dy * weight
    dx = rstd * (g - g.mean(1, keepdims=True) - normal * (g * normal).mean(1, keepdims=True))
    return dx, (dy * normal).sum(0), dy.sum(0)


def rope(x: Array, cos: Array, sin: Array) -> Array:
    half = x.shape[-1] // 2
    y: Array = x * cos + np.concatenate([-x[..., half:], x[..., :half]], -1) * sin
    return y


def cross_entropy(logits: Array, target: Array) -> Array:
    return np.asarray(-np.log(softmax(logits)[np.arange(len(target)), target]).mean())


def batch_norm(x: Array, weight: Array, bias: Array, *, channel: int) -> tuple[Array, ...]:
    others = tuple(axis for axis in range(4) if axis != channel)
    y = _standardize(x, others) * np.expand_dims(weight, others) + np.expand_dims(bias, others)
    return y, x.mean(others), 1 / np.sqrt(x.var(others) + EPSILON)


def batch_norm_backward(dy: Array, x: Array, *vectors: Array, channel: int) -> tuple[Array, ...]:
    others = tuple(axis for axis in range(4) if axis != channel)
    weight, mean, rstd = (np.expand_dims(vector, others) for vector in vectors)
    normal = (x - mean) * rstd
    along = (dy * normal).mean(others, keepdims=True)
    dx = (dy - dy.mean(others, keepdims=True) - normal * along) * rstd * weight
    return dx, (dy * normal).sum(others), dy.sum(others)


def group_norm(x: Array, weight: Array, bias: Array) -> Array:
    normal = _standardize(x.reshape(len(x), GROUPS, -1), (-1,)).reshape(x.shape)
    y: Array = normal * weight[:, None, None] + bias[:, None, None]
    return y


def rms_norm_backward(dy: Array, x: Array, weight: Array, rstd: Array) -> tuple[Array, ...]:
    normal, g = x * rstd, dy * weight
    return rstd * (g - normal * (g * normal).mean(1, keepdims=True)), (dy * normal).sum(0)


def gelu_backward(dy: Array, x: Array, bias: Array) -> tuple[Array, ...]:
    x = x + bias
    t = np.tanh(GELU_SCALE * (x + GELU_CUBIC * x * x * x))
    dx = dy * 0.5 * (1 + t + x * (1 - t * t) * GELU_SCALE * (1 + 3 * GELU_CUBIC * x * x))
    return dx, dx.sum(0)


def causal_softmax(x: Array) -> Array:
    return softmax(np.where(np.tri(x.shape[-1], dtype=np.bool_), x * SCORE_SCALE, -np.inf))


def _standardize(x: Array, axes: tuple[int, ...]) -> Array:
    y: Array = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + EPSILON)
    return y
