"""The same losses with no write in place. A loop has several rewrites, of which the best counts."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.gradients import programs
from benchmarks.numpy_set import ADAM_EPSILON, BETA1, BETA2, STEP
from benchmarks.peers import with_jax


def adam(weights, gradient, m, v):
    m = BETA1 * m + (1 - BETA1) * gradient
    v = BETA2 * v + (1 - BETA2) * gradient * gradient
    return weights - STEP * m / (jnp.sqrt(v) + ADAM_EPSILON), m, v


def formula_of(name):
    own = {"adam": adam, "nearest_centroid": programs.least_distance}
    return own.get(name) or getattr(with_jax, name)


def heat(variables, target, steps, *, pads, wrap):
    first, k = variables

    def step(u, _):
        around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
        change = k[1:-1, 1:-1] * (around - 4 * u[1:-1, 1:-1])
        return u + jnp.pad(change, 1) if pads else u.at[1:-1, 1:-1].add(change), None

    return ((lax.scan(wrap(step), first, length=steps)[0] - target) ** 2).sum()


def garch(variables, returns, *, unroll):
    ((floor, shock, memory),) = variables

    def step(last, news):
        return (news + memory * last,) * 2

    news = floor + shock * returns[:-1] ** 2
    variance = jnp.concatenate([jnp.ones(1), lax.scan(step, 1.0, news, unroll=unroll)[1]])
    return (jnp.log(variance) + returns**2 / variance).sum()


def predators(variables, observed, *, unroll, wrap):
    rates, start = variables

    def step(state, _):
        return (programs.runge_kutta(tuple(rates), *state),) * 2

    _, later = lax.scan(wrap(step), tuple(start), length=len(observed) - 1, unroll=unroll)
    return ((jnp.concatenate([start[None], jnp.stack(later, 1)]) - observed) ** 2).sum()


_WRAPS = (lambda step: step, functools.partial(jax.checkpoint, prevent_cse=False))
REWRITES = {
    programs.heat: [functools.partial(heat, pads=p, wrap=w) for p in (False, True) for w in _WRAPS],
    programs.garch: [functools.partial(garch, unroll=n) for n in (1, 8)],
    programs.predators: [
        functools.partial(predators, unroll=n, wrap=w) for n in (1, 4) for w in _WRAPS
    ],
}


def prepared(loss, args):
    """A call of the compiled gradient, on arrays that are already JAX's."""
    fixed = [n for n, each in enumerate(args) if isinstance(each, int)]
    slope = jax.jit(jax.grad(loss), static_argnums=fixed)
    moved = [each if n in fixed else jax.device_put(each) for n, each in enumerate(args)]
    return lambda: jax.block_until_ready(slope(*moved))
