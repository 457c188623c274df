"""Find the conductivity along a rod from its temperatures, with SciPy and a gradient."""

import time

import matplotlib.pyplot as plt
import numpy as np
from scipy.optimize import minimize

import fuser

CELLS, READINGS, STEPS, NOISE = 64, 20, 100, 1e-3


def simulate(conductivity, first):
    """The temperatures at each reading. Heat flows between neighbours, and the ends are held."""
    u, readings = first.copy(), np.empty((READINGS, len(first)))
    for reading in range(READINGS):
        for _ in range(STEPS):
            flow = conductivity * (u[1:] - u[:-1])
            u[1:-1] += flow[1:] - flow[:-1]
        readings[reading] = u
    return readings


def misfit(conductivity, first, measured):
    errors = (simulate(conductivity, first) - measured) / NOISE
    roughness = np.diff(conductivity, 2)
    return np.mean(errors**2) + 30 * np.sum(roughness**2)


x, faces = np.linspace(0, 1, CELLS), (np.arange(CELLS - 1) + 0.5) / (CELLS - 1)
true = (
    0.15 + 0.2 * np.exp(-(((faces - 0.3) / 0.1) ** 2)) - 0.1 * np.exp(-(((faces - 0.7) / 0.1) ** 2))
)
first = 1 - x + np.sin(5 * np.pi * x)
measured = simulate(true, first) + np.random.default_rng(0).normal(0, NOISE, (READINGS, CELLS))

start = time.perf_counter()
fit = minimize(
    fuser.value_and_grad(misfit),
    np.full(CELLS - 1, 0.2),
    args=(first, measured),
    jac=True,
    method="L-BFGS-B",
    bounds=[(0.01, 0.49)] * (CELLS - 1),  # within which the scheme is stable
)
seconds = time.perf_counter() - start
print(f"{fit.nfev} gradients through {READINGS * STEPS} steps took {seconds:.1f} s, with compiling")
print(f"The conductivity is off by {np.abs(fit.x - true).max():.4f} at most")

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
left.plot(faces, true, label="true")
left.plot(faces, fit.x, ".", label="fitted")
left.set(xlabel="position", ylabel="conductivity")
left.legend()
right.plot(x, simulate(fit.x, first)[[0, 2, -1]].T, color="C1")
right.plot(x, measured[[0, 2, -1]].T, ".", color="C0", markersize=3)
right.set(xlabel="position", ylabel="temperature", title="three readings, and the fitted model")
figure.savefig("conductivity.png")
print("Wrote conductivity.png")
