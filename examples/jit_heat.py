"""Heat in a plate. The time loop stays in Python, and its body is one decorated function."""

import math

import numpy as np

import fuser


def step(u, source, time, dt):
    laplacian = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]
    u[1:-1, 1:-1] += dt * (laplacian + math.sin(time) ** 2 * source[1:-1, 1:-1])


def simulate(advance, size, steps=200, dt=0.2):
    u, source = np.zeros((size, size)), np.zeros((size, size))
    source[size // 3 : size // 2, size // 3 : size // 2] = 1
    for number in range(steps):
        advance(u, source, number * dt, dt)
    return u


fused = fuser.jit(step)
for size in (50, 120, 300):
    u = simulate(fused, size)
    np.testing.assert_allclose(u, simulate(step, size))
    print(
        f"size {size}: hottest {u.max():.3f}; {fuser.stats().compilations} kernels compiled so far"
    )
