"""Programs as scientists write them, through compiled kernels."""

import pickle

import numpy as np
import pytest
import scipy.special

import fuser
from tests.jit.against_numpy import check, random


def gravity(position, mass):
    dx = position.T - position
    cubes = dx**2
    cubes[cubes > 1] = cubes[cubes > 1] ** -1.5
    return (dx * cubes * mass).sum(1)


def mandelbrot(width, height):
    c = np.linspace(-2, 1, width) + np.linspace(-1, 1, height)[:, None] * 1j
    steps, z = np.zeros(c.shape, np.int64), np.zeros(c.shape, complex)
    for step in range(3):
        inside = abs(z) < 2
        steps[inside] = step
        z[inside] = z[inside] ** 2 + c[inside]
    return steps


def k_means(points, centres):
    labels = ((points[:, None] - centres) ** 2).sum(-1).argmin(1)
    means = np.array([points[labels == k].mean(0) for k in range(2)])
    return means, np.bincount(labels, minlength=len(centres))


def resampled_slope(x, heights):
    knots = np.linspace(-1.5, 1.5, len(heights))
    slope = np.gradient(np.interp(x, knots, heights), 0.5)
    return np.convolve(slope, [0.25, 0.5, 0.25], "same")


def robust_scores(x):
    return scipy.special.softmax((x - np.median(x, 0)) / np.nanstd(np.log(x), 0), 1)


def relative_to_the_top(x):
    top = float(x.max())
    return x / top, top


def pivot_rows(a):
    for k in range(10):
        row = a[abs(a[:, k]).argmax()]
        row /= 2
        a += row / 8
    return row.sum()


@pytest.mark.parametrize(
    ("function", "first", "second"),
    [
        (gravity, (random(20, 1), random(20)), (random(7, 1), random(7))),
        (mandelbrot, (30, 20), (9, 11)),
        (k_means, (random(50, 3), random(2, 3)), (random(70, 5), random(2, 5))),
        (resampled_slope, (random(50), random(9)), (random(33), random(14))),
        (robust_scores, (random(30, 4),), (random(41, 19),)),
        (pivot_rows, (random(5, 12),), (random(9, 17),)),
        (relative_to_the_top, (random(9, dtype="f4"),), (random(70, dtype="f4"),)),
    ],
)
def test_it_matches_numpy_and_another_size_compiles_nothing(function, first, second):
    whole = function not in (gravity, k_means, robust_scores)
    jitted = check(function, *first, whole=whole)
    before = fuser.stats().compilations
    check(function, *second, jitted=jitted, whole=whole)
    assert fuser.stats().compilations == before


def test_a_full_bin_of_narrow_weights_keeps_its_digits():
    weights = np.full(300_000, 0.1, np.float32)
    check(lambda x: np.histogram(x, 1, (0, 1), weights=x)[0], weights)


def test_a_histogram_refuses_a_range_that_falls():
    with pytest.raises(ValueError, match="max must be larger"):
        fuser.jit(lambda x: np.histogram(x, 2, (1, -1)))(random(5))


@pytest.mark.parametrize(
    ("function", "details"),
    [
        (lambda x, k: x[k], "index -9 is out of bounds for axis 0 with size 3"),
        (lambda x, k: x[None, k % 3, k], "index -9 is out of bounds for axis 1 with size 4"),
    ],
)
def test_a_bad_index_is_named_as_it_was_written(function, details):
    with pytest.raises(fuser.FuserError, match=rf"test_jit_science.py:\d+: {details}") as caught:
        fuser.jit(function)(random(3, 4), np.array([-3, -9]))
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), IndexError)
