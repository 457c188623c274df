"""The NumPy set as Numba loops."""

import numpy as np
from numba import prange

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
from benchmarks.peers.with_numba.rows import THREADS, add_up, f32, helper, kernel, largest, share


@helper
def _normal_cdf(d):
    k = 1 / (1 + CDF_P * abs(d))
    tail = DENSITY * np.exp(-0.5 * d * d) * k * (B1 + k * (B2 + k * (B3 + k * (B4 + k * B5))))
    return 1 - tail if d > 0 else tail


@kernel
def black_scholes(price, strike, years):
    call, put = np.empty_like(price), np.empty_like(price)
    for i in prange(len(price)):
        spread = VOLATILITY * np.sqrt(years[i])
        d = (np.log(price[i] / strike[i]) + (RATE + 0.5 * VOLATILITY**2) * years[i]) / spread
        discounted = strike[i] * np.exp(-RATE * years[i])
        call[i] = price[i] * _normal_cdf(d) - discounted * _normal_cdf(d - spread)
        put[i] = call[i] - price[i] + discounted
    return call, put


@kernel
def z_scores(x):
    rows, columns = x.shape
    sums, squares = np.empty((THREADS, columns)), np.empty((THREADS, columns))
    for part in prange(THREADS):
        sums[part], squares[part] = 0, 0
        for i in share(part, rows):
            for j in range(columns):
                # Measured from the first row, so that one pass does not cancel.
                sums[part, j] += x[i, j] - x[0, j]
                squares[part, j] += (x[i, j] - x[0, j]) ** 2
    mean, scale = add_up(sums), add_up(squares)
    for j in range(columns):
        scale[j] = 1 / np.sqrt(scale[j] / rows - (mean[j] / rows) ** 2)
        mean[j] = x[0, j] + mean[j] / rows
    y = np.empty_like(x)
    for i in prange(rows):
        for j in range(columns):
            y[i, j] = (x[i, j] - mean[j]) * scale[j]
    return y


@kernel
def logsumexp_rows(x):
    y = np.empty(len(x))
    for i in prange(len(x)):
        top, total = largest(x[i]), 0.0
        for j in range(x.shape[1]):
            total += np.exp(x[i, j] - top)
        y[i] = top + np.log(total)
    return y


@kernel
def logsumexp_columns(x):
    rows, columns = x.shape
    y = np.empty(columns)
    for part in prange(THREADS):
        left, right = part * columns // THREADS, (part + 1) * columns // THREADS
        top, total = x[0, left:right].copy(), np.zeros(right - left)
        for i in range(rows):
            row = x[i, left:right]
            for j in range(len(row)):
                top[j] = max(top[j], row[j])
        for i in range(rows):
            row = x[i, left:right]
            for j in range(len(row)):
                total[j] += np.exp(row[j] - top[j])
        y[left:right] = top + np.log(total)
    return y


@kernel
def jacobi(u):
    y = np.empty((u.shape[0] - 2, u.shape[1] - 2))
    for i in prange(len(y)):
        above, row, below = u[i], u[i + 1], u[i + 2]
        for j in range(y.shape[1]):
            y[i, j] = 0.2 * (row[j + 1] + above[j + 1] + below[j + 1] + row[j] + row[j + 2])
    return y


@kernel
def nearest_centroid(points, centroids):
    y = np.empty(len(points), np.int64)
    for i in prange(len(points)):
        best, least = 0, 0.0
        for k in range(len(centroids)):
            distance = 0.0
            for j in range(points.shape[1]):
                distance += (points[i, j] - centroids[k, j]) ** 2
            if k == 0 or distance < least:
                best, least = k, distance
        y[i] = best
    return y


@kernel
def adam(weights, gradient, m, v):
    for i in prange(len(weights)):
        g = gradient[i]
        first = f32(BETA1) * m[i] + f32(1 - BETA1) * g
        second = f32(BETA2) * v[i] + f32(1 - BETA2) * g * g
        weights[i] -= f32(STEP) * first / (np.sqrt(second) + f32(ADAM_EPSILON))
        m[i], v[i] = first, second
    return weights, m, v


@kernel
def normalize_image(image, mean, std):
    height, width, channels = image.shape
    y = np.empty((channels, height, width), f32)
    for i in prange(height):
        for c in range(channels):
            scale, shift = f32(1 / 255) / std[c], mean[c] / std[c]
            for j in range(width):
                y[c, i, j] = f32(image[i, j, c]) * scale - shift
    return y
