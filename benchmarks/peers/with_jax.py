"""`jax.jit`, on arrays that are already JAX's, waiting for each result."""

import functools

import jax
import jax.numpy as jnp

from benchmarks import numpy_set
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
from fuser.tools.workloads.formulas import (
    ALPHA,
    EPSILON,
    GROUPS,
    KEEP_SCALE,
    SCORE_SCALE,
)

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)


def bind(case, inputs):
    arguments = jax.block_until_ready([jax.device_put(x) for x in inputs])
    if case.name == "adam":
        return Call(_adam_in_place(*arguments), [])
    call = Call(_compile(case.name), arguments)
    if len(case.problem.outputs) == 1:
        return call._replace(statement="subject({arguments}).block_until_ready()")
    return call._replace(statement="[y.block_until_ready() for y in subject({arguments})]")


@functools.cache
def _compile(name):
    return jax.jit(globals()[name])


multiply_add = numpy_set.multiply_add
z_scores = numpy_set.z_scores
jacobi = numpy_set.jacobi
nearest_centroid = numpy_set.nearest_centroid


def bias_gelu(x, bias):
    return jax.nn.gelu(x + bias, approximate=True)


def silu_mul(a, b):
    return jax.nn.silu(a) * b


def add_alpha(a, b):
    return a + ALPHA * b


def softmax(x):
    return jax.nn.softmax(x)


def _standardize(x):
    centered = x - x.mean(-1, keepdims=True)
    return centered * jax.lax.rsqrt((centered * centered).mean(-1, keepdims=True) + EPSILON)


def layer_norm(x, weight, bias):
    return _standardize(x) * weight + bias


def _rms_norm(x, weight):
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + EPSILON) * weight


def residual_rms_norm(x, residual, weight):
    h = x + residual
    return h, _rms_norm(h, weight)


def layer_norm_backward(dy, x, weight, mean, rstd):
    normal, g = (x - mean) * rstd, dy * weight
    dx = rstd * (g - g.mean(1, keepdims=True) - normal * (g * normal).mean(1, keepdims=True))
    return dx, (dy * normal).sum(0), dy.sum(0)


def column_sum(x):
    return x.sum(0)


def row_sum(x):
    return x.sum(1)


def transpose_add(a, b):
    return a + b.T


def rope(x, cos, sin):
    half = x.shape[-1] // 2
    return x * cos + jnp.concatenate([-x[..., half:], x[..., :half]], -1) * sin


def cross_entropy(logits, target):
    chosen = jnp.take_along_axis(logits, target[:, None], 1)[:, 0]
    return (jax.nn.logsumexp(logits, 1) - chosen).mean()


def rms_norm_bf16(x, weight):
    return _rms_norm(x.astype(jnp.float32), weight.astype(jnp.float32)).astype(x.dtype)


def silu_mul_bf16(a, b):
    return silu_mul(a.astype(jnp.float32), b.astype(jnp.float32)).astype(a.dtype)


def _batch_norm(x, weight, bias, *, others):
    mean = x.mean(others)
    centered = x - jnp.expand_dims(mean, others)
    rstd = jax.lax.rsqrt((centered * centered).mean(others) + EPSILON)
    y = centered * jnp.expand_dims(rstd * weight, others) + jnp.expand_dims(bias, others)
    return y, mean, rstd


def _batch_norm_backward(dy, x, weight, mean, rstd, *, others):
    spread = functools.partial(jnp.expand_dims, axis=others)
    count = x.size // mean.size
    normal = (x - spread(mean)) * spread(rstd)
    dweight, dbias = (dy * normal).sum(others), dy.sum(others)
    dx = (dy - spread(dbias / count) - normal * spread(dweight / count)) * spread(rstd * weight)
    return dx, dweight, dbias


batch_norm_first = functools.partial(_batch_norm, others=(0, 2, 3))
batch_norm_last = functools.partial(_batch_norm, others=(0, 1, 2))
batch_norm_backward_first = functools.partial(_batch_norm_backward, others=(0, 2, 3))
batch_norm_backward_last = functools.partial(_batch_norm_backward, others=(0, 1, 2))


def group_norm(x, weight, bias):
    normal = _standardize(x.reshape(len(x), GROUPS, -1)).reshape(x.shape)
    return normal * weight[:, None, None] + bias[:, None, None]


def softmax_backward(dy, y):
    return y * (dy - (dy * y).sum(1, keepdims=True))


def rms_norm_backward(dy, x, weight, rstd):
    normal, g = x * rstd, dy * weight
    return rstd * (g - normal * (g * normal).mean(1, keepdims=True)), (dy * normal).sum(0)


def gelu_backward(dy, x, bias):
    return jax.vjp(bias_gelu, x, bias)[1](dy)


def dropout_layer_norm(x, keep, residual, weight, bias):
    return layer_norm(jnp.where(keep, x * KEEP_SCALE, 0) + residual, weight, bias)


def causal_softmax(x):
    return jax.nn.softmax(jnp.where(jnp.tri(x.shape[-1], dtype=bool), x * SCORE_SCALE, -jnp.inf))


def embedding_layer_norm(tokens, table, weight, bias):
    return layer_norm(table[tokens], weight, bias)


def permute(x):
    return x.transpose(0, 2, 3, 1)


def full_sum(x):
    return x.sum()


def cumsum(x):
    return x.cumsum(1)


def _normal_cdf(d):
    k = 1 / (1 + CDF_P * jnp.abs(d))
    tail = DENSITY * jnp.exp(-0.5 * d * d) * k * (B1 + k * (B2 + k * (B3 + k * (B4 + k * B5))))
    return jnp.where(d > 0, 1 - tail, tail)


def black_scholes(price, strike, years):
    spread = VOLATILITY * jnp.sqrt(years)
    d = (jnp.log(price / strike) + (RATE + 0.5 * VOLATILITY**2) * years) / spread
    discounted = strike * jnp.exp(-RATE * years)
    call = price * _normal_cdf(d) - discounted * _normal_cdf(d - spread)
    return call, call - price + discounted


def logsumexp_rows(x):
    return jax.nn.logsumexp(x, 1)


def logsumexp_columns(x):
    return jax.nn.logsumexp(x, 0)


def _adam_in_place(weights, gradient, m, v):
    """JAX updates in place by giving up the old arrays, so the call has to keep the new ones."""

    @functools.partial(jax.jit, donate_argnums=(1, 2, 3))
    def update(gradient, weights, m, v):
        m = BETA1 * m + (1 - BETA1) * gradient
        v = BETA2 * v + (1 - BETA2) * gradient * gradient
        return weights - STEP * m / (jnp.sqrt(v) + ADAM_EPSILON), m, v

    state = weights, m, v

    def step():
        nonlocal state
        state = update(gradient, *state)
        state[0].block_until_ready()
        return state

    return step


def normalize_image(image, mean, std):
    planes = image.transpose(2, 0, 1).astype(jnp.float32)
    return (planes / 255 - mean[:, None, None]) / std[:, None, None]
