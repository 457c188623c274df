"""The core and wide sets as parallel loops over rows.

Constants are float32, since a float64 would widen a whole expression.
"""

import os

import numba
import numpy as np
from numba import prange

from fuser.tools.workloads import formulas

f32 = np.float32
ZERO, ONE, TWO = f32(0), f32(1), f32(2)
ALPHA, EPSILON = f32(formulas.ALPHA), f32(formulas.EPSILON)
GELU_SCALE, GELU_CUBIC = f32(formulas.GELU_SCALE), f32(formulas.GELU_CUBIC)
KEEP_SCALE, SCORE_SCALE = f32(formulas.KEEP_SCALE), f32(formulas.SCORE_SCALE)
THREADS = int(os.environ["NUMBA_NUM_THREADS"])
TILE = 32

kernel = numba.njit(parallel=THREADS > 1, fastmath=True, error_model="numpy", cache=True)
helper = numba.njit(fastmath=True, error_model="numpy", inline="always")


@helper
def total_of(row):
    total = ZERO
    for j in range(len(row)):
        total += row[j]
    return total


@helper
def largest(row):
    top = row[0]
    for j in range(len(row)):
        top = max(top, row[j])
    return top


@helper
def moments(row):
    mean, squares = total_of(row) / f32(len(row)), ZERO
    for j in range(len(row)):
        squares += (row[j] - mean) * (row[j] - mean)
    return mean, ONE / np.sqrt(squares / f32(len(row)) + EPSILON)


@helper
def _layer_norm_row(row, weight, bias, out):
    mean, rstd = moments(row)
    for j in range(len(row)):
        out[j] = (row[j] - mean) * rstd * weight[j] + bias[j]


@helper
def _softmax_row(row, scale, out):
    top, total = largest(row), ZERO
    for j in range(len(row)):
        out[j] = np.exp((row[j] - top) * scale)
        total += out[j]
    for j in range(len(row)):
        out[j] /= total


@helper
def add_up(parts):
    total = parts[0].copy()
    for part in range(1, len(parts)):
        for j in range(len(total)):
            total[j] += parts[part, j]
    return total


@helper
def share(part, count):
    return range(part * count // THREADS, (part + 1) * count // THREADS)


@helper
def _gelu_gate(x):
    """(1 + tanh(u)) / 2 as a sigmoid, since libm's exp is quicker than its tanh."""
    return ONE / (ONE + np.exp(-TWO * GELU_SCALE * (x + GELU_CUBIC * x * x * x)))


@helper
def _widen(bits):
    return np.uint32(np.uint32(bits) << 16).view(f32)


@helper
def _narrow(value):
    bits = f32(value).view(np.uint32)
    return np.uint16(np.uint32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)


@numba.njit(cache=True)
def multiply_add(a, b, c):
    return a * b + c


@kernel
def bias_gelu(x, bias):
    y = np.empty_like(x)
    for i in prange(len(x)):
        for j in range(x.shape[1]):
            y[i, j] = (x[i, j] + bias[j]) * _gelu_gate(x[i, j] + bias[j])
    return y


@kernel
def silu_mul(a, b):
    y = np.empty_like(a)
    for i in prange(len(a)):
        for j in range(a.shape[1]):
            y[i, j] = a[i, j] / (ONE + np.exp(-a[i, j])) * b[i, j]
    return y


@kernel
def add_alpha(a, b):
    y = np.empty_like(a)
    batch, heads, length, width = a.shape
    for n in prange(batch):
        for h in range(heads):
            left, right, out = a[n, h].ravel(), b[n, 0].ravel(), y[n, h].ravel()
            for j in range(length * width):
                out[j] = left[j] + ALPHA * right[j]
    return y


@kernel
def softmax(x):
    y = np.empty_like(x)
    for i in prange(len(x)):
        _softmax_row(x[i], ONE, y[i])
    return y


@kernel
def layer_norm(x, weight, bias):
    y = np.empty_like(x)
    for i in prange(len(x)):
        _layer_norm_row(x[i], weight, bias, y[i])
    return y


@kernel
def residual_rms_norm(x, residual, weight):
    h, y = np.empty_like(x), np.empty_like(x)
    for i in prange(len(x)):
        squares = ZERO
        for j in range(len(weight)):
            h[i, j] = x[i, j] + residual[i, j]
            squares += h[i, j] * h[i, j]
        scale = ONE / np.sqrt(squares / f32(len(weight)) + EPSILON)
        for j in range(len(weight)):
            y[i, j] = h[i, j] * scale * weight[j]
    return h, y


@kernel
def layer_norm_backward(dy, x, weight, mean, rstd):
    rows, columns = x.shape
    dx = np.empty_like(x)
    dweight, dbias = np.empty((THREADS, columns), f32), np.empty((THREADS, columns), f32)
    for part in prange(THREADS):
        dw, db = np.zeros(columns, f32), np.zeros(columns, f32)
        for i in share(part, rows):
            center, scale, total, along = mean[i, 0], rstd[i, 0], ZERO, ZERO
            for j in range(columns):
                normal = (x[i, j] - center) * scale
                total += dy[i, j] * weight[j]
                along += dy[i, j] * weight[j] * normal
                dw[j] += dy[i, j] * normal
                db[j] += dy[i, j]
            total, along = total / f32(columns), along * scale / f32(columns)
            for j in range(columns):
                dx[i, j] = scale * (dy[i, j] * weight[j] - total - (x[i, j] - center) * along)
        dweight[part], dbias[part] = dw, db
    return dx, add_up(dweight), add_up(dbias)


@kernel
def column_sum(x):
    parts = np.empty((THREADS, x.shape[1]), f32)
    for part in prange(THREADS):
        total = np.zeros(x.shape[1], f32)
        for i in share(part, len(x)):
            for j in range(x.shape[1]):
                total[j] += x[i, j]
        for j in range(x.shape[1]):
            parts[part, j] = total[j]
    return add_up(parts)


@kernel
def row_sum(x):
    y = np.empty(len(x), f32)
    for i in prange(len(x)):
        y[i] = total_of(x[i])
    return y


@kernel
def transpose_add(a, b):
    rows, columns = a.shape
    y = np.empty_like(a)
    for tile in prange((rows + TILE - 1) // TILE):
        for left in range(0, columns, TILE):
            for i in range(tile * TILE, min(tile * TILE + TILE, rows)):
                row, column, out = a[i, left : left + TILE], b[left:, i], y[i, left:]
                for j in range(len(row)):
                    out[j] = row[j] + column[j]
    return y


@kernel
def rope(x, cos, sin):
    batch, heads, length, width = x.shape
    half = np.uint64(width // 2)  # unsigned indices need no test for wrapping round
    y = np.empty_like(x)
    for n in prange(batch):
        for h in range(heads):
            for s in range(length):
                for j in range(half):
                    y[n, h, s, j] = x[n, h, s, j] * cos[s, j] - x[n, h, s, j + half] * sin[s, j]
                for j in range(half):
                    k = j + half
                    y[n, h, s, k] = x[n, h, s, k] * cos[s, k] + x[n, h, s, j] * sin[s, k]
    return y


@kernel
def cross_entropy(logits, target):
    loss = 0.0
    for i in prange(len(logits)):
        top, total = largest(logits[i]), 0.0
        for j in range(logits.shape[1]):
            total += np.exp(logits[i, j] - top)
        loss += top + np.log(total) - logits[i, target[i]]
    return loss / len(logits)


@kernel
def rms_norm_bf16(x, weight):
    y = np.empty_like(x)
    for i in prange(len(x)):
        squares = ZERO
        for j in range(len(weight)):
            squares += _widen(x[i, j]) * _widen(x[i, j])
        scale = ONE / np.sqrt(squares / f32(len(weight)) + EPSILON)
        for j in range(len(weight)):
            y[i, j] = _narrow(_widen(x[i, j]) * scale * _widen(weight[j]))
    return y


@kernel
def silu_mul_bf16(a, b):
    y = np.empty_like(a)
    for i in prange(len(a)):
        for j in range(a.shape[1]):
            gate = _widen(a[i, j])
            y[i, j] = _narrow(gate / (ONE + np.exp(-gate)) * _widen(b[i, j]))
    return y


@kernel
def gelu_backward(dy, x, bias):
    dx, dbias = np.empty_like(x), np.empty((THREADS, len(bias)), f32)
    for part in prange(THREADS):
        db = np.zeros_like(bias)
        for i in share(part, len(x)):
            for j in range(len(bias)):
                h = x[i, j] + bias[j]
                gate, slope = _gelu_gate(h), TWO * GELU_SCALE * (ONE + f32(3) * GELU_CUBIC * h * h)
                dx[i, j] = dy[i, j] * gate * (ONE + h * (ONE - gate) * slope)
                db[j] += dx[i, j]
        dbias[part] = db
    return dx, add_up(dbias)


@kernel
def softmax_backward(dy, y):
    dx = np.empty_like(y)
    for i in prange(len(y)):
        along = ZERO
        for j in range(y.shape[1]):
            along += dy[i, j] * y[i, j]
        for j in range(y.shape[1]):
            dx[i, j] = y[i, j] * (dy[i, j] - along)
    return dx


@kernel
def rms_norm_backward(dy, x, weight, rstd):
    rows, columns = x.shape
    dx, dweight = np.empty_like(x), np.empty((THREADS, columns), f32)
    for part in prange(THREADS):
        dw = np.zeros(columns, f32)
        for i in share(part, rows):
            scale, along = rstd[i, 0], ZERO
            for j in range(columns):
                along += dy[i, j] * x[i, j] * weight[j]
                dw[j] += dy[i, j] * x[i, j] * scale
            along *= scale * scale / f32(columns)
            for j in range(columns):
                dx[i, j] = scale * (dy[i, j] * weight[j] - x[i, j] * along)
        dweight[part] = dw
    return dx, add_up(dweight)


@kernel
def dropout_layer_norm(x, keep, residual, weight, bias):
    y = np.empty_like(x)
    for part in prange(THREADS):
        row = np.empty_like(weight)
        for i in share(part, len(x)):
            for j in range(len(row)):
                row[j] = x[i, j] * f32(keep[i, j]) * KEEP_SCALE + residual[i, j]
            _layer_norm_row(row, weight, bias, y[i])
    return y


@kernel
def causal_softmax(x):
    y = np.empty_like(x)
    for h in prange(x.shape[1]):
        for n in range(len(x)):
            for i in range(x.shape[2]):
                _softmax_row(x[n, h, i, : i + 1], SCORE_SCALE, y[n, h, i])
                y[n, h, i, i + 1 :] = ZERO
    return y


@kernel
def embedding_layer_norm(tokens, table, weight, bias):
    y = np.empty((len(tokens), len(weight)), f32)
    for i in prange(len(tokens)):
        _layer_norm_row(table[tokens[i]], weight, bias, y[i])
    return y


@kernel
def full_sum(x):
    total = 0.0
    for i in prange(len(x)):
        total += total_of(x[i])
    return total


@kernel
def cumsum(x):
    y = np.empty_like(x)
    for i in prange(len(x)):
        total = ZERO
        for j in range(x.shape[1]):
            total += x[i, j]
            y[i, j] = total
    return y
