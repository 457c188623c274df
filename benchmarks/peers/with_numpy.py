"""NumPy, reusing temporaries in place and calling einsum where that saves a pass."""

from functools import partial

import numpy as np

from benchmarks.numpy_set import NUMPY_SET
from benchmarks.peers import Call
from fuser.tools.workloads.formulas import (
    ALPHA,
    EPSILON,
    GELU_CUBIC,
    GELU_SCALE,
    GROUPS,
    KEEP_SCALE,
    SCORE_SCALE,
)


def bind(case, inputs):
    if case.name == "multiply_add":
        return Call(case.problem.formula, inputs, statement="a0 * a1 + a2")
    return Call(case.problem.formula if case.name in NUMPY_SET else globals()[case.name], inputs)


def _gelu_tanh(x):
    t = x * x
    t *= GELU_SCALE * GELU_CUBIC
    t += GELU_SCALE
    t *= x
    return np.tanh(t, out=t)


def _row_dot(a, b):
    return np.einsum("...c,...c->...", a, b)[..., None]


def _standardize(x):
    y = x - x.mean(-1, keepdims=True)
    y *= 1 / np.sqrt(_row_dot(y, y) / x.shape[-1] + EPSILON)
    return y


def _rms_norm(x, weight):
    y = x * (1 / np.sqrt(_row_dot(x, x) / x.shape[-1] + EPSILON))
    y *= weight
    return y


def bias_gelu(x, bias):
    x = x + bias
    y = _gelu_tanh(x)
    y += 1
    y *= x
    y *= 0.5
    return y


def silu_mul(a, b):
    y = np.negative(a)
    np.exp(y, out=y)
    y += 1
    np.divide(a, y, out=y)
    y *= b
    return y


def add_alpha(a, b):
    return a + ALPHA * b


def softmax(x):
    y = x - x.max(-1, keepdims=True)
    np.exp(y, out=y)
    y *= 1 / y.sum(-1, keepdims=True)
    return y


def layer_norm(x, weight, bias):
    y = _standardize(x)
    y *= weight
    y += bias
    return y


def residual_rms_norm(x, residual, weight):
    h = x + residual
    return h, _rms_norm(h, weight)


def layer_norm_backward(dy, x, weight, mean, rstd):
    normal = x - mean
    normal *= rstd
    dweight = np.einsum("rc,rc->c", dy, normal)
    dx = dy * weight
    normal *= _row_dot(dx, normal) / x.shape[1]
    dx -= dx.mean(1, keepdims=True)
    dx -= normal
    dx *= rstd
    return dx, dweight, dy.sum(0)


def column_sum(x):
    return x.sum(0)


def row_sum(x):
    return x.sum(1)


def transpose_add(a, b):
    return np.add(a, b.T, order="C")


def rope(x, cos, sin):
    half = x.shape[-1] // 2
    y = np.concatenate([-x[..., half:], x[..., :half]], -1)
    y *= sin
    y += x * cos
    return y


def cross_entropy(logits, target):
    shifted = logits - logits.max(1, keepdims=True)
    chosen = shifted[np.arange(len(target)), target]
    return (np.log(np.exp(shifted, out=shifted).sum(1)) - chosen).mean()


def rms_norm_bf16(x, weight):
    return _rms_norm(x.astype(np.float32), weight.astype(np.float32)).astype(x.dtype)


def silu_mul_bf16(a, b):
    return silu_mul(a.astype(np.float32), b.astype(np.float32)).astype(a.dtype)


def _batch_norm(x, weight, bias, *, layout):
    others = tuple(axis for axis in range(4) if layout[axis] != "c")
    mean = x.mean(others)
    y = x - np.expand_dims(mean, others)
    rstd = 1 / np.sqrt(np.einsum(f"{layout},{layout}->c", y, y) * (mean.size / x.size) + EPSILON)
    y *= np.expand_dims(rstd * weight, others)
    y += np.expand_dims(bias, others)
    return y, mean, rstd


def _batch_norm_backward(dy, x, weight, mean, rstd, *, layout):
    others = tuple(axis for axis in range(4) if layout[axis] != "c")
    count = x.size // mean.size
    dx = x - np.expand_dims(mean, others)
    dweight, dbias = np.einsum(f"{layout},{layout}->c", dy, dx) * rstd, dy.sum(others)
    dx *= np.expand_dims(-rstd * dweight / count, others)
    dx += dy
    dx -= np.expand_dims(dbias / count, others)
    dx *= np.expand_dims(rstd * weight, others)
    return dx, dweight, dbias


batch_norm_first = partial(_batch_norm, layout="nchw")
batch_norm_last = partial(_batch_norm, layout="nhwc")
batch_norm_backward_first = partial(_batch_norm_backward, layout="nchw")
batch_norm_backward_last = partial(_batch_norm_backward, layout="nhwc")


def group_norm(x, weight, bias):
    y = _standardize(x.reshape(len(x), GROUPS, -1)).reshape(x.shape)
    y *= weight[:, None, None]
    y += bias[:, None, None]
    return y


def softmax_backward(dy, y):
    dx = dy - _row_dot(dy, y)
    dx *= y
    return dx


def rms_norm_backward(dy, x, weight, rstd):
    normal, dx = x * rstd, dy * weight
    dweight = np.einsum("rc,rc->c", dy, normal)
    normal *= _row_dot(dx, normal) / x.shape[1]
    dx -= normal
    dx *= rstd
    return dx, dweight


def gelu_backward(dy, x, bias):
    x = x + bias
    t = _gelu_tanh(x)
    dx = x * x
    dx *= 1.5 * GELU_SCALE * GELU_CUBIC
    dx += 0.5 * GELU_SCALE
    dx *= x
    dx *= np.subtract(1, t, out=x)
    dx += 0.5
    t += 1
    dx *= t
    dx *= dy
    return dx, dx.sum(0)


def dropout_layer_norm(x, keep, residual, weight, bias):
    h = x * keep
    h *= KEEP_SCALE
    h += residual
    return layer_norm(h, weight, bias)


def causal_softmax(x):
    scores = x * SCORE_SCALE
    scores += np.triu(np.full(x.shape[-2:], -np.inf, x.dtype), 1)
    return softmax(scores)


def embedding_layer_norm(tokens, table, weight, bias):
    return layer_norm(table.take(tokens, axis=0), weight, bias)


def permute(x):
    return np.ascontiguousarray(x.transpose(0, 2, 3, 1))


def full_sum(x):
    return x.sum()


def cumsum(x):
    return x.cumsum(1)
