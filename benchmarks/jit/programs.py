"""The programs, as plain NumPy. Those of `benchmarks.loops` are among them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks.loops.programs import PROGRAMS as LOOPS
from benchmarks.loops.slices import SLICES


class Program(NamedTuple):
    function: Callable[..., Any]
    inputs: Callable[[np.random.Generator], list[Any]]
    # "arrays", "scalars", or "calls" if much of it must run in Python.
    kind: str


def laplace(u, tolerance):
    u, change = u.copy(), 1.0
    while change > tolerance:
        old = u.copy()
        u[1:-1, 1:-1] = 0.25 * (old[:-2, 1:-1] + old[2:, 1:-1] + old[1:-1, :-2] + old[1:-1, 2:])
        change = np.abs(u - old).max()
    return u


def conjugate_gradients(a, b):
    x, r, p = np.zeros_like(b), b.copy(), b.copy()
    size = r @ r
    for _ in range(len(b)):
        q = a @ p
        step = size / (p @ q)
        x += step * p
        r -= step * q
        size, before = r @ r, size
        if size < 1e-20:
            break
        p = r + size / before * p
    return x


def shallow_water(height, steps):
    h, u, v = height.copy(), np.zeros_like(height), np.zeros_like(height)
    for _ in range(steps):
        u[:, 1:] -= 0.1 * (h[:, 1:] - h[:, :-1])
        v[1:] -= 0.1 * (h[1:] - h[:-1])
        h[:-1, :-1] -= 0.1 * (u[:-1, 1:] - u[:-1, :-1] + v[1:, :-1] - v[:-1, :-1])
    return h


def smoothed_panel(x):
    y = np.empty_like(x)
    y[0] = x[0]
    for t in range(1, len(x)):
        y[t] = 0.1 * x[t] + 0.9 * y[t - 1]
    return y


def hidden_markov(seen, moves, emissions):
    belief, total = emissions[seen[0]] / len(moves), 0.0
    for t in range(1, len(seen)):
        belief = (belief @ moves) * emissions[seen[t]]
        total += np.log(belief.sum())
        belief = belief / belief.sum()
    return total


def metropolis(jumps, chances, data):
    mean, path = 0.0, np.empty(len(jumps))
    fit = -0.5 * np.sum((data - mean) ** 2)
    for i in range(len(jumps)):
        proposed = mean + 0.2 * jumps[i]
        proposed_fit = -0.5 * np.sum((data - proposed) ** 2)
        if np.log(chances[i]) < proposed_fit - fit:
            mean, fit = proposed, proposed_fit
        path[i] = mean
    return path


def runge_kutta(state, steps, h):
    def slope(s):
        return np.array([10 * (s[1] - s[0]), s[0] * (28 - s[2]) - s[1], s[0] * s[1] - 2.5 * s[2]])

    for _ in range(steps):
        a = slope(state)
        b = slope(state + h / 2 * a)
        c = slope(state + h / 2 * b)
        state = state + h / 6 * (a + 2 * b + 2 * c + slope(state + h * c))
    return state


def insertion_sort(values):
    a = values.copy()
    for i in range(1, len(a)):
        key, j = a[i], i - 1
        while j >= 0 and a[j] > key:
            a[j + 1] = a[j]
            j -= 1
        a[j + 1] = key
    return a


def longest_collatz(limit):
    longest = 0
    for start in range(1, limit):
        n, length = start, 0
        while n != 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            length += 1
        longest = max(longest, length)
    return longest


def julia_set(size, limit):
    counts = np.zeros((size, size), np.int32)
    for i in range(size):
        for j in range(size):
            z, n = complex(3 * j / size - 1.5, 3 * i / size - 1.5), 0
            while n < limit and z.real * z.real + z.imag * z.imag <= 4:
                z, n = z * z + (-0.1 + 0.6j), n + 1
            counts[i, j] = n
    return counts


def asian_option(paths, steps):
    np.random.seed(0)
    returns = 0.01 / steps + 0.2 / np.sqrt(steps) * np.random.standard_normal((paths, steps))
    return np.maximum(100 * np.exp(np.cumsum(returns, 1)).mean(1) - 105, 0).mean()


def gaussian_process(x, y):
    covariance = np.exp(-0.5 * ((x[:, None] - x) ** 2).sum(-1)) + 0.1 * np.eye(len(x))
    factor = np.linalg.cholesky(covariance)
    whitened = np.linalg.solve(factor, y)
    return -0.5 * whitened @ whitened - np.log(np.diag(factor)).sum()


def spectral_filter(x, cutoff):
    gains = 1 / (1 + (np.fft.rfftfreq(len(x)) / cutoff) ** 4)
    return np.fft.irfft(np.fft.rfft(x) * gains)


def recent_total(times, values):
    days = (times[-1] - times) / np.timedelta64(1, "D")
    return (values * np.exp(-days / 30)).sum()


def rare_correction(x):
    y, rare = x.copy(), x > 0.999
    y[rare] = np.sin(x[rare]) ** 2.3 + np.cbrt(x[rare])
    return y


def chained_product(a):
    return np.einsum("ij,jk,kl->il", a, a, a, optimize=True)


def kalman_filter(readings):
    move, state, spread = np.array([[1, 0.1], [0, 1]]), np.zeros(2), np.eye(2)
    for reading in readings:
        state, spread = move @ state, move @ spread @ move.T + 0.01 * np.eye(2)
        gain = spread @ np.linalg.inv(spread + np.eye(2))
        state, spread = state + gain @ (reading - state), spread - gain @ spread
    return state


def _hot_edge(rng):
    return [np.pad(np.zeros((127, 128)), ((1, 0), (0, 0)), constant_values=1), 1e-4]


def _system(rng):
    a = rng.standard_normal((300, 300))
    return [a @ a.T + 30 * np.eye(300), rng.random(300)]


def _chain(rng):
    return [rng.integers(0, 5, 2000), rng.dirichlet(np.ones(8), 8), rng.random((5, 8))]


def _dated(rng):
    times = np.datetime64("2020", "s") + np.sort(rng.integers(0, 10**7, 200_000))
    return [times, rng.random(200_000)]


def _random(*shapes, numbers=()):
    return lambda rng: [*map(rng.random, shapes), *numbers]


def _from_loops(program, kind):
    return Program(program.plain, lambda rng: program.inputs(rng, program.size), kind)


PROGRAMS = {
    "Laplace, to convergence": Program(laplace, _hot_edge, "arrays"),
    "conjugate gradients": Program(conjugate_gradients, _system, "arrays"),
    "shallow water": Program(shallow_water, _random((300, 400), numbers=[50]), "arrays"),
    "smoothed panel": Program(smoothed_panel, _random((300, 2000)), "arrays"),
    "hidden Markov model": Program(hidden_markov, _chain, "arrays"),
    "Metropolis": Program(metropolis, _random(5000, 5000, 100), "arrays"),
    "Runge-Kutta": Program(runge_kutta, _random(3, numbers=[2000, 0.001]), "arrays"),
    **{
        name: _from_loops(program, "scalars" if name in ("Nussinov", "CRC") else "arrays")
        for name, program in SLICES.items()
    },
    **{
        name: _from_loops(program, "arrays" if name == "Jacobi steps" else "scalars")
        for name, program in LOOPS.items()
    },
    "insertion sort": Program(insertion_sort, _random(1500), "scalars"),
    "Collatz": Program(longest_collatz, _random(numbers=[10_000]), "scalars"),
    "Julia set": Program(julia_set, _random(numbers=[200, 60]), "scalars"),
    "Asian option": Program(asian_option, _random(numbers=[20_000, 50]), "calls"),
    "Gaussian process": Program(gaussian_process, _random((400, 3), 400), "calls"),
    "spectral filter": Program(spectral_filter, _random(65_536, numbers=[0.1]), "calls"),
    "dates": Program(recent_total, _dated, "calls"),
    "rare mask": Program(rare_correction, _random(1_000_000), "calls"),
    "einsum of three": Program(chained_product, _random((200, 200)), "calls"),
    "Kalman filter": Program(kalman_filter, _random((500, 2)), "calls"),
}
