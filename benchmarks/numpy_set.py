"""The NumPy set: everyday array code, run as it stands by NumPy and through `fuser.jit`."""

import numpy as np

from fuser.tools.workloads import Operand, Problem

RATE, VOLATILITY = 0.02, 0.3
STEP, BETA1, BETA2, ADAM_EPSILON = 1e-3, 0.9, 0.999, 1e-8
# Abramowitz and Stegun's formula 26.2.17 for the normal distribution: NumPy has no erf.
CDF_P, DENSITY = 0.2316419, 0.3989422804014327
B1, B2, B3, B4, B5 = 0.319381530, -0.356563782, 1.781477937, -1.821255978, 1.330274429


def normal_cdf(d):
    k = 1 / (1 + CDF_P * np.abs(d))
    tail = DENSITY * np.exp(-0.5 * d * d) * k * (B1 + k * (B2 + k * (B3 + k * (B4 + k * B5))))
    return np.where(d > 0, 1 - tail, tail)


def black_scholes(price, strike, years):
    spread = VOLATILITY * np.sqrt(years)
    d = (np.log(price / strike) + (RATE + 0.5 * VOLATILITY**2) * years) / spread
    discounted = strike * np.exp(-RATE * years)
    call = price * normal_cdf(d) - discounted * normal_cdf(d - spread)
    return call, call - price + discounted


def z_scores(x):
    return (x - x.mean(axis=0)) / x.std(axis=0)


def logsumexp_rows(x):
    top = x.max(axis=1)
    return top + np.log(np.exp(x - top[:, None]).sum(axis=1))


def logsumexp_columns(x):
    top = x.max(axis=0)
    return top + np.log(np.exp(x - top).sum(axis=0))


def jacobi(u):
    return 0.2 * (u[1:-1, 1:-1] + u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])


def nearest_centroid(points, centroids):
    return ((points[:, None, :] - centroids) ** 2).sum(axis=2).argmin(axis=1)


def adam(weights, gradient, m, v):
    m *= BETA1
    m += (1 - BETA1) * gradient
    v *= BETA2
    v += (1 - BETA2) * gradient * gradient
    weights -= STEP * m / (np.sqrt(v) + ADAM_EPSILON)
    return weights, m, v


def normalize_image(image, mean, std):
    planes = np.ascontiguousarray(image.transpose(2, 0, 1))
    return (planes.astype(np.float32) / 255 - mean[:, None, None]) / std[:, None, None]


def multiply_add(a, b, c):
    return a * b + c


def _problem(formula, title, axes, inputs, outputs, medium=(316, 316), large=(3162, 3162)):
    return Problem(
        name=formula.__name__,
        title=title,
        axes=axes,
        inputs=inputs,
        outputs=outputs,
        formula=formula,
        medium=medium,
        large=large,
    )


def _double(axes, between=None):
    return Operand(axes, "float64", between)


_GRID, _VECTOR = _double("rc"), Operand("n")
_VECTOR_SHAPES = (10**5,), (10**7,)

_PROBLEMS = (
    _problem(
        black_scholes,
        "Black-Scholes",
        "n",
        [_double("n", (10, 50)), _double("n", (10, 50)), _double("n", (0.25, 5))],
        [_double("n"), _double("n")],
        *_VECTOR_SHAPES,
    ),
    _problem(z_scores, "column z-scores", "rc", [_GRID], [_GRID]),
    _problem(logsumexp_rows, "log-sum-exp of rows", "rc", [_GRID], [_double("r")]),
    _problem(logsumexp_columns, "log-sum-exp of columns", "rc", [_GRID], [_double("c")]),
    _problem(jacobi, "5-point Jacobi step", "rc", [_GRID], [_GRID]),
    _problem(
        nearest_centroid,
        "nearest centroid",
        "nkd",
        [_double("nd"), _double("kd")],
        [Operand("n", "int64")],
        (400, 16, 16),
        (40000, 16, 16),
    ),
    _problem(
        adam,
        "Adam in place, float32",
        "n",
        [_VECTOR, _VECTOR, _VECTOR, Operand("n", between=(0.1, 1))],
        [_VECTOR, _VECTOR, _VECTOR],
        *_VECTOR_SHAPES,
    ),
    _problem(
        normalize_image,
        "uint8 image to float32 planes",
        "hwc",
        [
            Operand("hwc", "uint8", (0, 256)),
            Operand("c", between=(0.4, 0.5)),
            Operand("c", between=(0.2, 0.3)),
        ],
        [Operand("chw")],
        (180, 185, 3),
        (1800, 1850, 3),
    ),
)

NUMPY_SET = {problem.name: problem for problem in _PROBLEMS}

# About 16 elements, where only the cost of the call counts.
TINY_SHAPES = {"n": (16,), "rc": (4, 4), "nkd": (4, 2, 2), "hwc": (2, 3, 3)}
