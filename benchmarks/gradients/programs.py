"""Losses in plain NumPy. Each is differentiated by its first argument, a tuple of arrays."""

import numpy as np

from benchmarks import numpy_set


def least_distance(points, centroids):
    """`nearest_centroid` gives integers. This is what it minimises."""
    return ((points[:, None, :] - centroids) ** 2).sum(axis=2).min(axis=1)


def weighted(formula):
    """A loss that weighs each element of each output."""

    def loss(variables, fixed, weights):
        outputs = formula(*fixed, *variables)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        return sum([(y * w).sum() for y, w in zip(outputs, weights)])  # noqa: B905

    return loss


def of_numpy_set(name, size):
    """The formula, and the arguments of its loss."""
    problem = numpy_set.NUMPY_SET[name]
    formula = least_distance if name == "nearest_centroid" else problem.formula
    inputs, rng = problem.make_inputs(getattr(problem, size)), np.random.default_rng(1)
    outputs = formula(*(x.copy() for x in inputs))
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    weights = tuple(rng.random(y.shape, y.dtype) for y in outputs)
    fixed = tuple(x for x in inputs if x.dtype.kind != "f")
    return formula, (tuple(inputs[len(fixed) :]), fixed, weights)


def heat(variables, target, steps):
    u, k = variables
    for _ in range(steps):
        around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
        u[1:-1, 1:-1] += k[1:-1, 1:-1] * (around - 4 * u[1:-1, 1:-1])
    return ((u - target) ** 2).sum()


def garch(variables, returns):
    """The likelihood of a volatility model."""
    ((floor, shock, memory),) = variables
    variance = np.empty_like(returns)
    variance[0] = 1.0
    for t in range(1, len(returns)):
        variance[t] = floor + shock * returns[t - 1] ** 2 + memory * variance[t - 1]
    return (np.log(variance) + returns**2 / variance).sum()


def slopes(rates, prey, hunters):
    return prey * (rates[0] - rates[1] * hunters), hunters * (rates[2] * prey - rates[3])


def runge_kutta(rates, x, y, dt=0.002):
    a, b = slopes(rates, x, y)
    c, d = slopes(rates, x + dt / 2 * a, y + dt / 2 * b)
    e, f = slopes(rates, x + dt / 2 * c, y + dt / 2 * d)
    g, h = slopes(rates, x + dt * e, y + dt * f)
    return x + dt / 6 * (a + 2 * c + 2 * e + g), y + dt / 6 * (b + 2 * d + 2 * f + h)


def predators(variables, observed):
    rates, start = variables
    path = np.empty_like(observed)
    path[0] = start
    for t in range(1, len(path)):
        path[t, 0], path[t, 1] = runge_kutta(rates, path[t - 1, 0], path[t - 1, 1])
    return ((path - observed) ** 2).sum()


def _grids(size, steps):
    return lambda rng: (
        (rng.random((size, size)), 0.2 * rng.random((size, size))),
        rng.random((size, size)),
        steps,
    )


LOOPS = {
    "heat equation, 256², 200 steps": (heat, _grids(256, 200)),
    "heat equation, 64², 1,000 steps": (heat, _grids(64, 1000)),
    "GARCH recurrence, 10⁵ steps": (
        garch,
        lambda rng: ((np.array([0.1, 0.1, 0.8]),), rng.standard_normal(10**5)),
    ),
    "Lotka-Volterra by RK4, 10⁴ steps": (
        predators,
        lambda rng: ((np.array([1.5, 1.0, 1.0, 3.0]), np.ones(2)), rng.random((10**4, 2))),
    ),
}
