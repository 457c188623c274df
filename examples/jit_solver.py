"""Solve Laplace's equation on a plate until it stops changing, with NumPy, fuser and Numba."""

import importlib.util
import time

import numpy as np

import fuser


def solve(plate, tolerance):
    u, change, sweeps = plate.copy(), 1.0, 0
    while change > tolerance:
        old = u.copy()
        u[1:-1, 1:-1] = 0.25 * (old[:-2, 1:-1] + old[2:, 1:-1] + old[1:-1, :-2] + old[1:-1, 2:])
        change = np.abs(u - old).max()
        sweeps += 1
    return u, sweeps


def timed(function, *args):
    start = time.perf_counter()
    return *function(*args), time.perf_counter() - start


solvers = {"NumPy": solve, "fuser": fuser.jit(solve)}
if importlib.util.find_spec("numba"):
    import numba

    solvers["Numba"] = numba.njit(solve)

plate = np.zeros((150, 150))
plate[0] = 1
expected, _ = solve(plate, 1e-4)
for name, solver in solvers.items():
    *_, first = timed(solver, plate, 1e-4)
    u, sweeps, again = min((timed(solver, plate, 1e-4) for _ in range(3)), key=lambda run: run[2])
    np.testing.assert_allclose(u, expected)
    print(f"{name}: {sweeps} sweeps in {again * 1e3:.0f} ms; the first call took {first:.2f} s")
