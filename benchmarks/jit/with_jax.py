"""Some of the programs, rewritten for JAX."""

import jax
import jax.numpy as jnp
from jax import lax

jax.config.update("jax_enable_x64", True)


def laplace(u, tolerance):
    def sweep(carry):
        old, _ = carry
        mean = 0.25 * (old[:-2, 1:-1] + old[2:, 1:-1] + old[1:-1, :-2] + old[1:-1, 2:])
        new = old.at[1:-1, 1:-1].set(mean)
        return new, jnp.abs(new - old).max()

    return lax.while_loop(lambda carry: carry[1] > tolerance, sweep, (u, 1.0))[0]


def shallow_water(height, steps):
    def step(_, carry):
        h, u, v = carry
        u = u.at[:, 1:].set(u[:, 1:] - 0.1 * (h[:, 1:] - h[:, :-1]))
        v = v.at[1:].set(v[1:] - 0.1 * (h[1:] - h[:-1]))
        flow = u[:-1, 1:] - u[:-1, :-1] + v[1:, :-1] - v[:-1, :-1]
        return h.at[:-1, :-1].set(h[:-1, :-1] - 0.1 * flow), u, v

    return lax.fori_loop(0, steps, step, (height, 0 * height, 0 * height))[0]


def smoothed_panel(x):
    _, rows = lax.scan(lambda y, row: (0.1 * row + 0.9 * y,) * 2, x[0], x[1:])
    return jnp.concatenate([x[:1], rows])


def hidden_markov(seen, moves, emissions):
    def step(belief, symbol):
        belief = (belief @ moves) * emissions[symbol]
        return belief / belief.sum(), jnp.log(belief.sum())

    return lax.scan(step, emissions[seen[0]] / len(moves), seen[1:])[1].sum()


def metropolis(jumps, chances, data):
    def step(carry, draw):
        proposed = carry[0] + 0.2 * draw[0]
        fit = -0.5 * jnp.sum((data - proposed) ** 2)
        carry = jnp.where(jnp.log(draw[1]) < fit - carry[1], jnp.array([proposed, fit]), carry)
        return carry, carry[0]

    return lax.scan(step, jnp.array([0.0, -0.5 * jnp.sum(data**2)]), (jumps, chances))[1]


def moving_average(x, rate):
    return lax.scan(lambda level, value: (level + rate * (value - level),) * 2, 0.0, x)[1]


def gaussian_process(x, y):
    covariance = jnp.exp(-0.5 * ((x[:, None] - x) ** 2).sum(-1)) + 0.1 * jnp.eye(len(x))
    factor = jnp.linalg.cholesky(covariance)
    whitened = jnp.linalg.solve(factor, y)
    return -0.5 * whitened @ whitened - jnp.log(jnp.diag(factor)).sum()


REWRITES = {
    "Laplace, to convergence": laplace,
    "shallow water": shallow_water,
    "smoothed panel": smoothed_panel,
    "hidden Markov model": hidden_markov,
    "Metropolis": metropolis,
    "moving average": moving_average,
    "Gaussian process": gaussian_process,
}


def prepared(name, inputs):
    """A call that takes nothing, on arrays that are JAX's already. None if there is no rewrite."""
    if name not in REWRITES:
        return None
    function, placed = jax.jit(REWRITES[name]), jax.device_put(inputs)
    return lambda: function(*placed).block_until_ready()
