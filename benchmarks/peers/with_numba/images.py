"""The wide set's operators on batches of images."""

import numpy as np
from numba import prange

from benchmarks.peers.with_numba.rows import (
    EPSILON,
    ONE,
    THREADS,
    TILE,
    ZERO,
    add_up,
    f32,
    kernel,
    moments,
    share,
    total_of,
)
from fuser.tools.workloads.formulas import GROUPS


@kernel
def group_norm(x, weight, bias):
    batch, channels = x.shape[:2]
    size = channels // GROUPS
    y = np.empty_like(x)
    for n in prange(batch):
        for first in range(0, channels, size):
            mean, rstd = moments(x[n, first : first + size].ravel())
            for c in range(first, first + size):
                plane, out, scale = x[n, c].ravel(), y[n, c].ravel(), rstd * weight[c]
                for j in range(len(plane)):
                    out[j] = (plane[j] - mean) * scale + bias[c]
    return y


@kernel
def batch_norm_first(x, weight, bias):
    y, means, rstds = np.empty_like(x), np.empty_like(weight), np.empty_like(weight)
    count = f32(x.size // len(weight))
    for c in prange(len(weight)):
        total, squares = ZERO, ZERO
        for n in range(len(x)):
            total += total_of(x[n, c].ravel())
        mean = total / count
        for n in range(len(x)):
            plane = x[n, c].ravel()
            for j in range(len(plane)):
                squares += (plane[j] - mean) * (plane[j] - mean)
        means[c], rstds[c] = mean, ONE / np.sqrt(squares / count + EPSILON)
        scale, shift = rstds[c] * weight[c], bias[c]
        for n in range(len(x)):
            plane, out = x[n, c].ravel(), y[n, c].ravel()
            for j in range(len(plane)):
                out[j] = (plane[j] - mean) * scale + shift
    return y, means, rstds


@kernel
def batch_norm_backward_first(dy, x, weight, mean, rstd):
    dx, dweight, dbias = np.empty_like(x), np.empty_like(weight), np.empty_like(weight)
    count = f32(x.size // len(weight))
    for c in prange(len(weight)):
        center, total, along = mean[c], ZERO, ZERO
        for n in range(len(x)):
            plane, grad = x[n, c].ravel(), dy[n, c].ravel()
            for j in range(len(plane)):
                total += grad[j]
                along += grad[j] * (plane[j] - center)
        dweight[c], dbias[c] = along * rstd[c], total
        scale, shift, slope = rstd[c] * weight[c], total / count, dweight[c] * rstd[c] / count
        for n in range(len(x)):
            plane, grad, out = x[n, c].ravel(), dy[n, c].ravel(), dx[n, c].ravel()
            for j in range(len(plane)):
                out[j] = (grad[j] - shift - (plane[j] - center) * slope) * scale
    return dx, dweight, dbias


@kernel
def batch_norm_last(images, weight, bias):
    channels = len(weight)
    x = images.reshape(-1, channels)
    sums, squares = np.empty((THREADS, channels), f32), np.empty((THREADS, channels), f32)
    for part in prange(THREADS):
        first, total, square = x[0].copy(), np.zeros_like(weight), np.zeros_like(weight)
        for i in share(part, len(x)):
            for c in range(channels):
                step = x[i, c] - first[c]  # from the first pixel, so that one pass does not cancel
                total[c] += step
                square[c] += step * step
        sums[part], squares[part] = total, square
    mean, rstd, scale = add_up(sums), add_up(squares), np.empty_like(weight)
    for c in range(channels):
        rstd[c] = ONE / np.sqrt(rstd[c] / len(x) - (mean[c] / len(x)) ** 2 + EPSILON)
        mean[c], scale[c] = x[0, c] + mean[c] / len(x), rstd[c] * weight[c]
    y = np.empty_like(x)
    for i in prange(len(x)):
        for c in range(channels):
            y[i, c] = (x[i, c] - mean[c]) * scale[c] + bias[c]
    return y.reshape(images.shape), mean, rstd


@kernel
def batch_norm_backward_last(gradients, images, weight, mean, rstd):
    channels = len(weight)
    dy, x = gradients.reshape(-1, channels), images.reshape(-1, channels)
    sums, products = np.empty((THREADS, channels), f32), np.empty((THREADS, channels), f32)
    for part in prange(THREADS):
        total, along = np.zeros_like(weight), np.zeros_like(weight)
        for i in share(part, len(x)):
            for c in range(channels):
                total[c] += dy[i, c]
                along[c] += dy[i, c] * (x[i, c] - mean[c]) * rstd[c]
        sums[part], products[part] = total, along
    dweight, dbias = add_up(products), add_up(sums)
    dx, inverse = np.empty_like(x), f32(1 / len(x))
    for i in prange(len(x)):
        for c in range(channels):
            fit = (dbias[c] + (x[i, c] - mean[c]) * rstd[c] * dweight[c]) * inverse
            dx[i, c] = (dy[i, c] - fit) * rstd[c] * weight[c]
    return dx.reshape(images.shape), dweight, dbias


@kernel
def permute(images):
    batch, channels, height, width = images.shape
    x = images.reshape(batch, channels, height * width)
    y = np.empty((batch, height * width, channels), f32)
    for n in prange(batch):
        for first in range(0, height * width, TILE):
            for c in range(channels):
                row, out = x[n, c, first : first + TILE], y[n, first:, c]
                for j in range(len(row)):
                    out[j] = row[j]
    return y.reshape(batch, height, width, channels)
