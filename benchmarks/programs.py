"""Large NumPy programs, and what their first call through `fuser.jit` costs."""

import random
import resource
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import fuser

_HEADS, _WIDTH = 4, 32


def _normalized(x, gain):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5) * gain


def transformer(x, layers):
    for gains, (query, key, value, out, up, down) in layers:
        h = _normalized(x, gains[0])
        q, k, v = ((h @ w).reshape(len(x), _HEADS, -1).swapaxes(0, 1) for w in (query, key, value))
        scores = q @ k.swapaxes(1, 2) * 0.35
        e = np.exp(scores - scores.max(-1, keepdims=True))
        x = x + (e / e.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(x.shape) @ out
        h = _normalized(x, gains[1]) @ up
        x = x + 0.5 * h * (1 + np.tanh(0.8 * (h + 0.044715 * h * h * h))) @ down
    return x


def _layers(count, rng):
    def arrays(number, *shape):
        return [0.2 * rng.standard_normal(shape) for _ in range(number)]

    return *arrays(1, 16, _WIDTH), [
        (arrays(2, _WIDTH), arrays(6, _WIDTH, _WIDTH)) for _ in range(count)
    ]


# Each is one op. None widens an error, so NumPy's answer can check ours.
_OPS = (
    *(lambda x, y: x + y, lambda x, y: x - y, lambda x, y: x * y, lambda x, y: np.abs(x)),
    *(lambda x, y: np.maximum(x, y), lambda x, y: np.minimum(x, -0.25), lambda x, y: x * 0.75),
    *(lambda x, y: 0.5 - x, lambda x, y: x / 3, lambda x, y: np.tanh(x)),
)


def different_ops(x, y, picks):
    for stretch in picks:
        for pick in stretch:
            x = _OPS[pick](x, y)
        x = x - x.mean(-1, keepdims=True)
    return x


def _picks(count, rng):
    picks = bytes(random.Random(0).choices(range(len(_OPS)), k=count))
    return *rng.random((2, 16, 100)), [picks[start : start + 50] for start in range(0, count, 50)]


def stencils(u, turns):
    for _ in turns:
        u = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return u


def reshapes(x, turns):
    a, b, c = x.shape
    for _ in turns[::2]:
        x = x.reshape(a, b, c).transpose(2, 0, 1)
    return x + 1


def jacobi(u, steps):
    u = u.copy()
    for _ in range(steps):
        u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return u


def pendulum(force, dt):
    angle, speed = np.ones(force.shape[1]), np.zeros(force.shape[1])
    path = np.empty_like(force)
    for t in range(len(force)):
        speed = speed + dt * (force[t] - np.sin(angle) - 0.1 * speed)
        angle = angle + dt * speed
        path[t] = angle
    return path


def recurrent(x, w, u, bias):
    h = np.zeros(x.shape[1:])
    for t in range(len(x)):
        gate = 1 / (1 + np.exp(-(x[t] @ w + h @ u + bias)))
        h = gate * h + (1 - gate) * np.tanh(x[t])
    return h


class Program(NamedTuple):
    title: str
    function: Callable
    # The arguments for a count of layers, ops or steps.
    arguments: Callable[[int, np.random.Generator], tuple]
    counts: tuple[int, ...]


PROGRAMS = {
    "transformer": Program("transformer layers", transformer, _layers, (5, 50)),
    "different_ops": Program("random ops", different_ops, _picks, (300, 3000)),
    "stencils": Program(
        "chained stencils", stencils, lambda n, rng: (rng.random((64, 64)), bytes(n)), (10,)
    ),
    "reshapes": Program(
        "reshapes and permutes", reshapes, lambda n, rng: (rng.random((3, 5, 7)), bytes(n)), (20,)
    ),
    "jacobi_steps": Program(
        "Jacobi steps", jacobi, lambda n, rng: (rng.random((64, 64)), n), (2000,)
    ),
    "pendulum": Program(
        "steps of an ODE", pendulum, lambda n, rng: (rng.random((n, 64)), 0.001), (2000,)
    ),
    "recurrent": Program(
        "steps of an RNN",
        recurrent,
        lambda n, rng: (rng.random((n, 4, 8)), *rng.random((2, 8, 8)) - 0.5, rng.random(8)),
        (2000,),
    ),
}


def first_call(name: str, count: int) -> dict[str, float]:
    program = PROGRAMS[name]
    arguments = program.arguments(count, np.random.default_rng(0))
    jitted = fuser.jit(program.function)
    start = _clocks()
    result = jitted(*arguments)
    seconds, python, compilers = _clocks() - start
    if not np.allclose(result, program.function(*arguments), rtol=1e-6, atol=1e-9):
        raise ArithmeticError("the result differs from NumPy's")
    (executable,) = jitted.tracer.program.executables
    plan = executable.variants[0].plan
    return {
        "seconds": seconds,
        "python": python,
        "compilers": compilers,
        "ops": sum(bool(tensor.operands) for tensor in executable.fusion.tensors()),
        "sources": len(plan.sources),
        "lines": max(source.text.count("\n") for source in plan.sources),
    }


def _clocks() -> np.ndarray:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return np.array([time.perf_counter(), time.process_time(), sum(children[:2])])
