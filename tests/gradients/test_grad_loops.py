"""Gradients through loops and branches: their values, and what they cost."""

import subprocess
import sys
from unittest import mock

import numpy as np
import pytest

import fuser
from fuser.autodiff import loops
from tests.gradients.support import check, random
from tests.jit.against_numpy import interpreted


def recurrence(x, rate):
    y = np.zeros_like(x)
    for t in range(1, len(x)):
        y[t] = np.tanh(rate * y[t - 1] + x[t])
    return y @ y


def heat(u, k, steps):
    for _ in range(steps):
        u[1:-1, 1:-1] += 0.1 * k[1:-1, 1:-1] * (u[2:, 1:-1] + u[1:-1, :-2] - 2 * u[1:-1, 1:-1])
        u[0] = u[1]
    return (u * u).sum()


def newton(a):
    x = a.copy()
    while np.abs(x * x - a).max() > 1e-3:
        x = (x + a / x) / 2
    return x.sum()


def leaves_early(x):
    total = 1.0
    for i in range(len(x)):
        if total > 3:
            break
        if x[i] < 0.8:
            continue
        total = total * x[i] + x[i - 1]
    return total


def cholesky(a):
    lower = np.zeros_like(a)
    for i in range(len(a)):
        for j in range(i + 1):
            rest = a[i, j] + 4 * (i == j)
            for k in range(j):
                rest -= lower[i, k] * lower[j, k]
            lower[i, j] = np.sqrt(rest) if i == j else rest / lower[j, j]
    return (lower**3).sum()


def elimination(a):
    a += 3 * np.eye(len(a))
    for k in range(len(a) - 1):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return np.sin(a).sum()


def shrinking(x):
    while len(x) > 1:
        x = np.sin(x[1:]) * x[:-1]
    return x[0]


def inner_while(x):
    total = 0.0
    for i in range(len(x)):
        while total < 3 * i:
            total += np.cos(total) ** 2 + x[i] + 0.5
        x[i - 1] = total * x[i]
    return x.sum()


def swapping(u, steps):
    old, new = u.copy(), u * u
    for _ in range(steps):
        new[1:] = np.sin(old[:-1]) * new[1:]
        old, new = new, old
    return old @ new


def network(w, xs):
    h, loss = np.zeros(len(w)), 0.0
    for x in xs:
        h = np.tanh(w @ h + x)
        loss += h.max()
    return loss


def outer_view(a, steps):
    backward = a[::-1].copy()[::-1]
    for i in range(steps):
        for _ in range(i):
            a = a + np.sin(backward)
    return a.prod()


def scattered(x, index):
    for i in range(len(index)):
        x[index] = x[index[::-1]] * x[index[i]]
    return np.sin(x).sum()


CASES = [
    (recurrence, random(12), 0.9),
    (heat, random(4, 5), random(4, 5, seed=1), 11),
    (newton, 9 * random(4)),
    (leaves_early, random(12)),
    (cholesky, random(4, 4)),
    (elimination, random(4, 4)),
    (shrinking, random(5)),
    (inner_while, random(4)),
    (swapping, random(5), 5),
    (network, random(3, 3) - 1, random(10, 3)),
    (outer_view, random(3), 4),
    (scattered, random(4), np.array([1, 3, 1])),
]


@pytest.mark.parametrize("tape_bytes", [0, loops.TAPE_BYTES], ids=["in chunks", "whole"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0].__name__)
def test_against_finite_differences(case, tape_bytes):
    function, *args = case
    with mock.patch.object(loops, "TAPE_BYTES", tape_bytes):
        fuser.frontends.gradients._for_code.cache_clear()
        check(function, *args)


@pytest.mark.parametrize("case", [CASES[0], CASES[4]], ids=lambda case: case[0].__name__)
def test_in_kernels(case):
    fuser.frontends.gradients._for_code.cache_clear()
    check(*case, compiled=True)


@pytest.mark.parametrize("case", [CASES[0], CASES[2], CASES[3]], ids=lambda case: case[0].__name__)
def test_second_gradients(case):
    function, x, *rest = case
    slope, weights = fuser.grad(lambda x: function(x, *rest)), random(*x.shape, seed=3)
    with interpreted():
        found = fuser.grad(lambda x: slope(x) @ weights)(x)
        expected = (slope(x + 1e-6 * weights) - slope(x - 1e-6 * weights)) / 2e-6
    np.testing.assert_allclose(found, expected, 1e-5, 1e-8)


def test_a_loop_with_no_turn():
    with interpreted():
        found = fuser.grad(lambda x, k: shrinking(x) + heat(k, k, 0), (0, 1))(
            np.ones(1), np.ones((2, 2))
        )
    assert [each.tolist() for each in found] == [[1], [[2, 2], [2, 2]]]


def test_a_turn_that_touches_one_element_keeps_one_element():
    with interpreted():
        (slope := fuser.grad(lambda x, rate: recurrence(x, rate)))(random(9), 0.9)
    (executable,) = slope._run.tracer.program.executables
    assert max(tensor.ndim for tensor in executable.fusion.tensors()) == 1


_LONG_LOOP = """
import numpy as np, fuser

def peak():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024

def heat(k, steps):
    u = np.zeros_like(k)
    u[0] = 1
    for _ in range(steps):
        around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
        u[1:-1, 1:-1] += k[1:-1, 1:-1] * (around - 4 * u[1:-1, 1:-1])
    return (u * u).sum()

k, slope = np.full((256, 256), 0.2), fuser.grad(heat)
slope(k, 10)
before = peak()
found = slope(k, 10_000).sum()
grown, value = peak() - before, fuser.jit(heat)
print(grown, found / ((value(k + 1e-6, 10_000) - value(k - 1e-6, 10_000)) / 2e-6))
"""


def test_a_long_loop_is_checkpointed():
    done = subprocess.run(
        [sys.executable, "-c", _LONG_LOOP], capture_output=True, text=True, check=True
    )
    mebibytes, ratio = map(float, done.stdout.split())
    assert mebibytes < 200 and ratio == pytest.approx(1, 1e-6)
