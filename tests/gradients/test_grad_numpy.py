"""Gradients of straight-line NumPy code."""

import numpy as np
import pytest
import scipy.special
import torch

import fuser
from tests.gradients.support import check, gradient, random

A, B, V, BATCH = random(4, 4), random(4, 3, seed=1), random(4, seed=2), random(2, 4, 4)
INDEX = np.array([2, 0, 2, 3, 2])


def softmax(x, axis=-1):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def definite(a):
    return a @ a.mT + np.eye(a.shape[-1])


def written(a, v):
    a[1:, ::2] *= v[:2]
    a[0] = a[1] * a[2]
    a.T[1, ::-1] += v
    a[a > 1.4] = v[0]
    a[INDEX[:2]] = v**2
    np.add.at(a, (INDEX, INDEX), v[1])
    return a * v


CASES = {
    "stretching": (lambda a, b, c: a * b + c / b, random(4, 1), random(1, 3), random(3)),
    "not stretching": (lambda a, b, c: a * b + c / b, B, B + 1, random(3)),
    "numbers": (lambda a, s, t: a**s * t / (s + 1), A, 1.5, np.float64(0.7)),
    "softmax": (lambda a: softmax(a) * softmax(a, 0), A),
    "a shift that stays": (lambda a: np.exp(a - a.max(1, keepdims=True)), A),
    "a shift along another axis": (lambda a: np.log(np.exp(a - a.max(0)).sum(1)) + a.max(0), A),
    "logsumexp": (lambda a: scipy.special.logsumexp(a, 1) + scipy.special.log_softmax(a), A),
    "statistics": (lambda a: a.var(0) * a.std(1) + a.mean() + np.median(a, 1) + np.ptp(a), A),
    "covariance": (lambda a: np.corrcoef(a) + np.cov(a), A),
    "products of elements": (lambda x: x.prod((0, 2)) + x.cumprod(1) + x.cumsum(2), BATCH),
    "running extremes": (lambda a: np.maximum.accumulate(a) * np.minimum.accumulate(a, 1), A),
    "views": (lambda x: x[::-1, 1:, ::3].transpose(2, 0, 1).reshape(-1, 3)[::-2], BATCH),
    "copies": (lambda a: np.pad(np.roll(a, 1, 0), 1, "reflect") @ np.tile(a[0, :3], 2), A),
    "joins": (lambda a, b: np.concatenate([a, b * b, a], 1) * np.stack([b, b]).sum(), A, B),
    "a filler": (lambda v, s: np.pad(v, 2, constant_values=s) * np.full(8, s), V, 0.3),
    "lookups": (lambda a, i: a[i] * a[i, i][:, None] + a[:, i].T, A, INDEX),
    "a table of rows": (lambda a, i: a[np.stack([i, i[::-1]])] ** 2, A, INDEX),
    "a stretched lookup": (lambda a, i: np.take_along_axis(a[:1], np.stack([i, i]), 1), A, INDEX),
    "masks": (lambda a: np.log(a[a > 1] - 1).sum() + a[a < 1].mean(), A),
    "writes": (written, A, V),
    "matrices": (lambda x, a, b: x @ a @ b + (a @ x)[..., :3], BATCH, A, B),
    "a stretched batch": (lambda x, y: x @ y, BATCH[:1], random(3, 4, 2)),
    "vectors": (lambda x, v: (x @ v) * (v @ x) + v @ v + v @ x[0] @ v, BATCH, V),
    "einsum": (lambda x, b: np.einsum("bij,jk,ik->bk", x, b, b), BATCH, B),
    "solve": (lambda a, v, b: np.linalg.solve(a, v) @ np.linalg.solve(a, b), A, V, B),
    "a batch of solves": (lambda x, v: np.linalg.solve(definite(x), v), BATCH, V),
    "inv": (lambda x: np.linalg.inv(definite(x)), BATCH),
    "cholesky": (lambda x: np.linalg.cholesky(definite(x)), BATCH),
    "one triangle": (lambda a: np.linalg.cholesky(a + 5 * np.eye(4), upper=True), A),
    "determinants": (lambda a: np.linalg.det(a) + np.linalg.slogdet(a).logabsdet, A),
    "sorts": (lambda a: np.sort(a, 0) * a[np.argsort(a[:, 0])], A),
    "neighbours": (lambda v, w: np.convolve(v, w[:3]) + np.trapezoid(np.gradient(w)), V, V[::-1]),
    "interp": (lambda x, y: np.interp(x, np.arange(4.0) / 2, y), V, V + 1),
    "norms": (lambda a: np.linalg.norm(a, axis=0) + np.linalg.norm(a[0], 3), A),
}


@pytest.mark.parametrize("name", CASES)
def test_against_finite_differences(name):
    function, *args = CASES[name]
    check(lambda *values: np.sum(np.sin(function(*values))), *args)


def test_one_kernel_serves_every_size_and_one_trace_every_stretch():
    slope = fuser.grad(lambda x, w: (np.tanh(x * w) ** 2).sum(), 1)
    for rows, columns in (3, 4), (50, 70), (1, 5):
        x, w = random(50, columns), random(rows if rows != 3 else 50, columns, seed=1)
        t = np.tanh(x * w)
        whole = 2 * t * (1 - t * t) * x
        np.testing.assert_allclose(slope(x, w), whole if rows > 1 else whole.sum(0)[None])
    (executable,) = slope._run.tracer.program.executables
    assert len(executable.variants) == 2


def overwritten(x):
    y = np.sqrt(x)
    y[0] = 7
    y[np.array([1, 1])] = x[1:] * 3
    return y.sum()


def untaken(x):
    return np.sqrt(-x).sum() if x[0] < 0 else x.sum()


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (np.max, [5, 1, 5], [0.5, 0, 0.5]),
        (np.prod, [5, 0, 7], [0, 35, 0]),
        (np.prod, [0, 0, 7], [0, 0, 0]),
        (lambda x: x.cumprod().sum(), [5, 0, 7], [1, 40, 0]),
        (lambda x: np.sqrt(x.cumprod()).sum(), [0, 2, 3], [np.inf, 0, 0]),
        (lambda x: (x ** np.arange(3.0)).sum(), [0, 0, 0], [0, 1, 0]),
        (lambda x: (0.0**x).sum(), [0, 1, 2], [0, 0, 0]),
        (lambda x: x[np.array([0, 0, 2])].sum(), [1, 2, 3], [2, 0, 1]),
        (lambda x: np.maximum(x, 0).sum(), [-1, 0, 1], [0, 0.5, 1]),
        (lambda x: np.clip(x, 0, 1).sum(), [0, 1, 2], [1, 1, 0]),
        (lambda x: np.abs(x).sum(), [-1, 0, 1], [-1, 0, 1]),
        (np.linalg.norm, [0, 0, 0], [0, 0, 0]),
        (np.std, [2, 2, 2], [0, 0, 0]),
        (lambda x: np.maximum.accumulate(x).sum(), [5, 1, 5], [2, 0, 1]),
        (overwritten, [0, -1, 4], [0, 0, 3.25]),
        (untaken, [0, 1, 4], [1, 1, 1]),
        (lambda x: np.where(x > 0, np.sqrt(x) * np.log(x), 0).sum(), [-1, 0, 1], [0, 0, 1]),
        (lambda x: np.log(x)[1:].sum(), [0, 1, 2], [0, 1, 0.5]),
        (lambda x: np.nansum(x * x), [np.nan, 1, 2], [0, 2, 4]),
        (lambda x: (np.floor(x) + x.astype(int)).sum(), [0.5, 1, 2], [0, 0, 0]),
        (lambda x: (x * fuser.stop_gradient(x)).sum(), [1, 2, 3], [1, 2, 3]),
    ],
)
def test_ties_and_kinks(function, x, expected):
    assert gradient(function, np.array(x, float)).tolist() == expected


def test_a_nan_is_not_hidden():
    assert np.isnan(gradient(lambda x: np.sqrt(x).sum(), np.array([-1.0, 1.0]))[0])


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda xp, x: xp.prod(x), [5, 0, 7]),
        (lambda xp, x: xp.var(x, correction=0), [2, 2, 2]),
        (lambda xp, x: (xp.cumprod(x, 0) ** 2).sum(), [5, 2, 7]),
        (lambda xp, x: xp.log(xp.exp(x - x.max()).sum()) + x.max(), [1, 2, 2]),
        # The gradient is 0 here, which must not be taken for a mask.
        (lambda xp, x: (xp.where(x > 0, xp.sin(x - 1), x) ** 2).sum(), [1, 1, -2]),
    ],
)
def test_hessians_are_pytorchs(function, x):
    x, slope = np.array(x, float), fuser.grad(lambda x: function(np, x))
    found = [gradient(lambda x, row: slope(x) @ row, x, row) for row in np.eye(3)]
    expected = torch.autograd.functional.hessian(lambda x: function(torch, x), torch.tensor(x))
    np.testing.assert_allclose(found, expected, 1e-12, 1e-14)


def test_a_mask_holds_in_a_second_gradient():
    slope = fuser.grad(lambda x: np.where(x > 0, x * np.sqrt(x), 0).sum())
    assert gradient(lambda x: slope(x).sum(), np.array([-1.0, 0.0, 4.0])).tolist() == [0, 0, 0.375]


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_gradient_has_its_arguments_dtype(dtype):
    x = random(3000).astype(dtype)
    found, by_scale = gradient(lambda x, s: (x * s).sum() * s, x, 0.25, argnums=(0, 1))
    assert found.dtype == dtype and type(by_scale) is np.float64
    np.testing.assert_array_equal(found, np.full(3000, 0.0625))
    np.testing.assert_allclose(by_scale, 0.5 * x.sum(dtype=float), 2 * np.finfo(dtype).eps)
