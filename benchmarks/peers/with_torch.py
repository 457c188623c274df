"""PyTorch, eager or compiled, with its own fused operator wherever it has one."""

import functools
import math

import torch
from torch.nn import functional

from benchmarks.numpy_set import (
    ADAM_EPSILON,
    B1,
    B2,
    B3,
    B4,
    B5,
    BETA1,
    BETA2,
    CDF_P,
    DENSITY,
    RATE,
    STEP,
    VOLATILITY,
)
from benchmarks.peers import Call
from fuser.tools.workloads.formulas import ALPHA, EPSILON, GROUPS, KEEP_SCALE, SCORE_SCALE

aten = torch.ops.aten
_ALL_GRADIENTS = [True, True, True]


def bind(case, inputs, compiled=False, dynamic=None):
    function = _compile(case.name, dynamic) if compiled else globals()[case.name]
    call = Call(function, [to_torch(x) for x in inputs], to_numpy)
    if case.name == "multiply_add" and not compiled:
        return call._replace(statement="a0 * a1 + a2")
    return call


def to_torch(array):
    # A copy, so that the tensor is aligned and paged as PyTorch's allocator would have it.
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16).clone()
    return torch.from_numpy(array).clone()


def to_numpy(tensor):
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


@functools.cache
def _compile(name, dynamic):
    return torch.compile(globals()[name], dynamic=dynamic, fullgraph=True, recompile_limit=64)


def multiply_add(a, b, c):
    return a * b + c


def bias_gelu(x, bias):
    return functional.gelu(x + bias, approximate="tanh")


def silu_mul(a, b):
    return functional.silu(a).mul_(b)


def add_alpha(a, b):
    return torch.add(a, b, alpha=ALPHA)


def softmax(x):
    return torch.softmax(x, -1)


def layer_norm(x, weight, bias):
    return functional.layer_norm(x, x.shape[-1:], weight, bias, EPSILON)


def residual_rms_norm(x, residual, weight):
    h = x + residual
    return h, functional.rms_norm(h, h.shape[-1:], weight, EPSILON)


def layer_norm_backward(dy, x, weight, mean, rstd):
    # Only the bias's shape is read, so the weight stands in for it.
    return aten.native_layer_norm_backward.default(
        dy, x, x.shape[-1:], mean, rstd, weight, weight, _ALL_GRADIENTS
    )


def column_sum(x):
    return x.sum(0)


def row_sum(x):
    return x.sum(1)


def transpose_add(a, b):
    return (a + b.T).contiguous()


def rope(x, cos, sin):
    half = x.shape[-1] // 2
    return torch.cat([-x[..., half:], x[..., :half]], -1).mul_(sin).addcmul_(x, cos)


def cross_entropy(logits, target):
    return functional.cross_entropy(logits, target)


def rms_norm_bf16(x, weight):
    return functional.rms_norm(x, x.shape[-1:], weight, EPSILON)


def silu_mul_bf16(a, b):
    return functional.silu(a).mul_(b)


def batch_norm_first(x, weight, bias):
    return torch.native_batch_norm(x, weight, bias, None, None, True, 0.1, EPSILON)


def batch_norm_last(x, weight, bias):
    y, mean, rstd = batch_norm_first(x.permute(0, 3, 1, 2), weight, bias)
    return y.permute(0, 2, 3, 1), mean, rstd


def batch_norm_backward_first(dy, x, weight, mean, rstd):
    return aten.native_batch_norm_backward.default(
        dy, x, weight, None, None, mean, rstd, True, EPSILON, _ALL_GRADIENTS
    )


def batch_norm_backward_last(dy, x, weight, mean, rstd):
    dx, dweight, dbias = batch_norm_backward_first(
        dy.permute(0, 3, 1, 2), x.permute(0, 3, 1, 2), weight, mean, rstd
    )
    return dx.permute(0, 2, 3, 1), dweight, dbias


def group_norm(x, weight, bias):
    return functional.group_norm(x, GROUPS, weight, bias, EPSILON)


def softmax_backward(dy, y):
    return aten._softmax_backward_data.default(dy, y, 1, y.dtype)


def rms_norm_backward(dy, x, weight, rstd):
    normal, g = x * rstd, dy * weight
    along = (g * normal).mean(1, keepdim=True)
    return g.addcmul_(normal, -along).mul_(rstd), (dy * normal).sum(0)


def gelu_backward(dy, x, bias):
    dx = aten.gelu_backward.default(dy, x + bias, approximate="tanh")
    return dx, dx.sum(0)


def dropout_layer_norm(x, keep, residual, weight, bias):
    return layer_norm(torch.add(residual, x * keep, alpha=KEEP_SCALE), weight, bias)


def causal_softmax(x):
    mask = torch.full(x.shape[-2:], -math.inf, device=x.device).triu_(1)
    return torch.softmax(torch.add(mask, x, alpha=SCORE_SCALE), -1)


def embedding_layer_norm(tokens, table, weight, bias):
    return layer_norm(functional.embedding(tokens, table), weight, bias)


def permute(x):
    return x.permute(0, 2, 3, 1).contiguous()


def full_sum(x):
    return x.sum()


def cumsum(x):
    return x.cumsum(1)


def _normal_cdf(d):
    k = 1 / (1 + CDF_P * d.abs())
    tail = DENSITY * torch.exp(-0.5 * d * d) * k * (B1 + k * (B2 + k * (B3 + k * (B4 + k * B5))))
    return torch.where(d > 0, 1 - tail, tail)


def black_scholes(price, strike, years):
    spread = VOLATILITY * years.sqrt()
    d = (torch.log(price / strike) + (RATE + 0.5 * VOLATILITY**2) * years) / spread
    discounted = strike * torch.exp(-RATE * years)
    call = price * _normal_cdf(d) - discounted * _normal_cdf(d - spread)
    return call, call - price + discounted


def z_scores(x):
    centered = x - x.mean(0)
    return centered.mul_(centered.square().mean(0).rsqrt())


def logsumexp_rows(x):
    return x.logsumexp(1)


def logsumexp_columns(x):
    return x.logsumexp(0)


def jacobi(u):
    y = u[1:-1, 1:-1] + u[:-2, 1:-1]
    return y.add_(u[2:, 1:-1]).add_(u[1:-1, :-2]).add_(u[1:-1, 2:]).mul_(0.2)


def nearest_centroid(points, centroids):
    return (points[:, None, :] - centroids).square_().sum(2).argmin(1)


def adam(weights, gradient, m, v):
    m.lerp_(gradient, 1 - BETA1)
    v.mul_(BETA2).addcmul_(gradient, gradient, value=1 - BETA2)
    return weights.addcdiv_(m, v.sqrt().add_(ADAM_EPSILON), value=-STEP), m, v


def normalize_image(image, mean, std):
    planes = image.permute(2, 0, 1).to(torch.float32, memory_format=torch.contiguous_format)
    return planes.div_(255).sub_(mean[:, None, None]).div_(std[:, None, None])
