"""Whole programs, compiled, against NumPy."""

import math

import numpy as np
import pytest

import fuser
from benchmarks.numpy_set import NUMPY_SET, TINY_SHAPES
from tests.jit.against_numpy import assert_same, check, random


def compilations():
    return fuser.stats().compilations


@pytest.mark.parametrize("name", NUMPY_SET)
def test_numpy_set(name):
    problem = NUMPY_SET[name]
    # A contraction compiles once for the sizes that suit tiles, and once for smaller ones.
    shape = (30, 9, 7) if name == "nearest_centroid" else TINY_SHAPES["".join(problem.axes)]
    jitted = check(problem.formula, *problem.make_inputs(shape))
    before = compilations()
    larger = [size if size == 3 else 3 * size + 1 for size in shape]
    check(problem.formula, *problem.make_inputs(larger), jitted=jitted)
    assert compilations() == before


def accelerations(position, mass, softening):
    n = position.shape[0]
    delta = position[None, :, :] - position[:, None, :]
    weight = ((delta**2).sum(-1) + softening**2) ** -1.5
    np.fill_diagonal(weight, 0)
    result = np.zeros((n, 3))
    for axis in range(3):
        result[:, axis] = (delta[..., axis] * weight) @ mass
    return result


def leapfrog(state, mass, *, dt):
    state["velocity"] += accelerations(state["position"], mass, 0.5) * math.sqrt(dt)
    state["position"] += state["velocity"] * dt
    return {"energy": 0.5 * np.sum(mass[:, None] * state["velocity"] ** 2), "count": len(mass)}


def test_new_sizes_and_values_need_no_new_trace():
    jitted = fuser.jit(leapfrog)
    for n, dt in (5, 0.1), (9, 0.25):
        state = {"position": random(n, 3), "velocity": random(n, 3, seed=1)}
        check(leapfrog, state, random(n), dt=dt, jitted=jitted)
    assert len(jitted.tracer.program.executables) == 1


def heat(a, b, steps):
    for _ in range(steps):
        b[1:-1, 1:-1] = 0.25 * (a[:-2, 1:-1] + a[2:, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:])
        a[1:-1, 1:-1] = 0.25 * (b[:-2, 1:-1] + b[2:, 1:-1] + b[1:-1, :-2] + b[1:-1, 2:])


def recurrence(x, steps):
    out = np.empty((steps, x.shape[1]))
    state = np.zeros(x.shape[1])
    for t in range(steps):
        state = np.tanh(0.5 * state + x[t] / (t + 1) + math.cos(t * 0.1))
        out[t] = state
    return out


def sweep(a, steps):
    for i in range(1, steps):
        a[i] += 0.5 * a[i - 1]


SQUARES = np.arange(50, dtype=np.int32) ** 2


def whole_numbers(x, steps):
    counts = np.zeros(x.shape, np.int32)
    for t in range(steps):
        x = 0.1 * np.cos(x**2 + 0.5 * t)
        counts = counts * 3 + SQUARES[t]
    return x, counts


@pytest.mark.parametrize(
    ("function", "arrays"),
    [
        (heat, [random(7, 9), random(7, 9, seed=1)]),
        (recurrence, [random(50, 5)]),
        (sweep, [random(50, 5)]),
        (whole_numbers, [random(5)]),
    ],
    ids=["heat", "recurrence", "sweep", "whole numbers"],
)
def test_a_new_number_of_turns_costs_nothing(function, arrays):
    jitted = check(function, *arrays, 3)
    before = compilations()
    check(function, *arrays, 10 if function is heat else 50, jitted=jitted)
    assert (compilations(), len(jitted.tracer.program.executables)) == (before, 1)


def test_a_body_called_with_a_changing_index_compiles_once():
    def body(a, i):
        a[i, 1:] += a[i - 1, :-1] * i

    jitted, ours, theirs = fuser.jit(body), random(9, 6), random(9, 6)
    counts = set()
    for i in range(1, 9):
        jitted(ours, i)
        body(theirs, i)
        counts.add(compilations())
    assert_same(ours, theirs)
    assert len(counts) == len(jitted.tracer.program.executables) == 1


def life(board):
    near = sum(np.roll(board, (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j)
    return ((near == 3) | (board == 1) & (near == 2)).astype(board.dtype)


def cross_entropy(logits, labels):
    shifted = logits - logits.max(1, keepdims=True)
    log_p = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
    gradient = np.exp(log_p)
    gradient[np.arange(len(labels)), labels] -= 1
    return -log_p[np.arange(len(labels)), labels].mean(), gradient


def mandelbrot(n):
    c = np.linspace(-2, 0.5, n)[None, :] + 1j * np.linspace(-1, 1, n + 1)[:, None]
    z, count = np.zeros_like(c), np.zeros(c.shape, np.int32)
    for _ in range(5):
        alive = np.abs(z) < 1.9
        z = np.where(alive, z * z + c, z)
        count += alive
    return count


def boundaries(u):
    v = u.copy()
    v[::2, 1::2] = -u[::2, 1::2]
    v[0], v[:, -1] = 0, v[:, -2]
    v[v > 1] = 1
    u.reshape(-1)[3:5] = 9
    return v, v[1:], u.T


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (life, [(random(6, 7) > 0).astype(np.uint8)]),
        (cross_entropy, [random(5, 7, dtype=np.float32), np.array([0, 6, 3, 3, 1])]),
        (mandelbrot, [8]),
        (boundaries, [random(5, 6)]),
        (lambda x: (x.shape, x, x[0]), [random(2, 2)]),
        (lambda x, s: (x * s + x.std()).sum(), [random(9, dtype=np.float16), np.float16(2)]),
    ],
    ids=["life", "cross_entropy", "mandelbrot", "boundaries", "no_kernel", "half"],
)
def test_program(function, args):
    check(function, *args)


def test_sizes_of_one_stretch_and_layouts_may_be_any():
    jitted, x = fuser.jit(lambda a, b: a * b + 1), random(4, 6)
    pairs = (x, x[:1]), (x[:, :1], x[:1]), (x.T, x.T), (x[::-1, ::2], x[:, 1::2]), (x[:0], x[:0])
    for a, b in (*pairs, (x.astype(">f8"), np.array(2.0)), (x, np.broadcast_to(x[0], x.shape))):
        actual, expected = jitted(a, b), a * b + 1
        assert_same(actual, expected)
        assert actual.flags.f_contiguous == expected.flags.f_contiguous


def test_an_array_passed_twice_is_one_array():
    def function(a, b):
        a += 1
        return a * b

    jitted, x = fuser.jit(function), random(8)
    check(function, x, x + 1, jitted=jitted)
    check(function, x, x, jitted=jitted)
    ours, theirs = x.copy(), x.copy()
    assert_same(jitted(ours[::2], ours[1::2]), function(theirs[::2], theirs[1::2]))
    assert_same(jitted(ours[1:], ours[:-1]), function(theirs[1:], theirs[:-1]))
    assert_same(ours, theirs)


def test_inspect_reports_without_running():
    def function(x, scale):
        x *= scale
        return np.exp(x)

    x = np.ones(4)
    report = fuser.jit(function).inspect(x, scale=2.0)
    assert "exp" in report.kernels[0].source
    assert x.tolist() == [1] * 4
