"""Time kinds of program that the core set lacks, and print their table for docs/performance.md.

python -m benchmarks.general [WORD ...]    only the programs whose names have a word
"""

import functools
import random
import sys
import tempfile
import time
import types
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import numpy as np

import fuser
from benchmarks.racing import race
from benchmarks.tables import duration, table
from fuser import pipeline
from fuser.runtime.building import backlog
from fuser.tools.workloads import CORE

RNG = np.random.default_rng(0)


class Case(NamedTuple):
    function: Callable
    inputs: Callable
    # Given the function and its inputs, each gives a call with the same result. With none, the
    # peer is fuser on one thread.
    peers: dict[str, Callable]
    needs_jit: bool = True


def in_numpy(function, inputs):
    return functools.partial(function, *inputs)


def in_jax(function, inputs):
    import jax

    jax.config.update("jax_enable_x64", True)
    jitted = jax.jit(functools.partial(function, xp=jax.numpy))
    arrays = [*map(jax.numpy.asarray, inputs)]
    return lambda: jitted(*arrays).block_until_ready()


def without_waves(function, inputs):
    """The launches of a loop then pass over memory one after another."""
    jitted = fuser.jit(types.FunctionType(function.__code__.replace(co_name="plain"), globals()))
    with (
        mock.patch.object(pipeline, "in_pointwise_loops", lambda steps: set()),
        tempfile.TemporaryDirectory() as folder,
    ):
        fuser.configure(cache_dir=folder)
        jitted(*inputs)
        backlog.finish()
        fuser.configure(cache_dir=None)
    return functools.partial(jitted, *inputs)


def _formula(ops):
    """Each term is a few ops on two of the 24 before it, and on an argument."""
    pick = random.Random(0).randrange
    terms = "a[1] * b - c", "(a[0] + a[1]) * c", "a[0] * a[1] + 0.5 * c", "a[0] / (1 + b * b)"
    lines, count = ["def formula(t0, t1, t2, xp=np):"], 0
    while count < ops:
        new, term = len(lines) + 2, terms[pick(len(terms))]
        a, b = (f"t{pick(max(0, new - 24), new)}" for _ in range(2))
        term = term.replace("a[0]", a).replace("a[1]", b).replace(" b", f" t{pick(3)}")
        term = term.replace("c", f"t{pick(3)}")
        lines.append(f"    t{new} = 0.5 * ({term}) + 0.25 * t{new - 1}")
        count += 3 + sum(map(term.count, "+-*/"))
    names = {"np": np}
    exec("\n".join([*lines, f"    return t{len(lines) + 1}"]), names)
    return names["formula"]


def masks(a, b, c):
    return a & b | ~c


def checksum(a, b, c):
    return (a + b) ^ c


def threshold(a, b, c):
    return np.where(a > b, a - b, c)


def gray(r, g, b):
    wide = np.uint16
    return ((r.astype(wide) * 77 + g.astype(wide) * 150 + b.astype(wide) * 29) >> 8).astype("u1")


def life(g):
    near = g[:-2, :-2] + g[:-2, 1:-1] + g[:-2, 2:] + g[1:-1, :-2]
    near = near + g[1:-1, 2:] + g[2:, :-2] + g[2:, 1:-1] + g[2:, 2:]
    return (near == 3) | (near == 2) & (g[1:-1, 1:-1] == 1)


def heat_2d(u, steps):
    u, v = u.copy(), u.copy()
    for _ in range(steps):
        v[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
        u, v = v, u
    return u


def heat_3d(u, steps):
    u, inner = u.copy(), slice(1, -1)
    for _ in range(steps):
        total = u[:-2, inner, inner] + u[2:, inner, inner] + u[inner, :-2, inner]
        total = total + u[inner, 2:, inner] + u[inner, inner, :-2] + u[inner, inner, 2:]
        u[inner, inner, inner] = total * (1 / 6)
    return u


def uniform(count, *shape, dtype=np.float64):
    return lambda: [RNG.random(shape, dtype) for _ in range(count)]


def whole(count, *shape, below=256, dtype=np.uint8):
    return lambda: [RNG.integers(0, below, shape).astype(dtype) for _ in range(count)]


def one_row(name):
    """Of a definition whose sizes are all dynamic."""
    workload = CORE[name]
    fd, inputs = workload.define(), functools.partial(workload.make_inputs, (1, 4 * 10**6))
    return Case(lambda *each: fd.execute(each)[0], inputs, {}, False)


def steps_of(function, *shape):
    return Case(function, lambda: [RNG.random(shape), 200], {"no tiling": without_waves})


NUMPY = {"NumPy": in_numpy}
CASES = {
    "formula of 350 ops, 10⁶": Case(_formula(350), uniform(3, 10**6), {"JAX": in_jax} | NUMPY),
    "200 steps of a stencil, 4,096²": steps_of(heat_2d, 4096, 4096),
    "200 steps of a stencil in place, 256³": steps_of(heat_3d, 256, 256, 256),
    "softmax, 1 × 4,000,000": one_row("softmax"),
    "layer norm, 1 × 4,000,000": one_row("layer_norm"),
    "booleans: `a & b \\| ~c`, 10⁶": Case(masks, whole(3, 10**6, below=2, dtype=bool), NUMPY),
    "bytes: `(a + b) ^ c`, 10⁶": Case(checksum, whole(3, 10**6), NUMPY),
    "bytes: `(a + b) ^ c`, 50,000": Case(checksum, whole(3, 50_000), NUMPY),
    "bytes: a threshold, 10⁶": Case(threshold, whole(3, 10**6), NUMPY),
    "bytes: colours to gray, 10⁶": Case(gray, whole(3, 10**6), NUMPY),
    "bytes: a step of Life, 1,000²": Case(life, whole(1, 1000, 1000, below=2), NUMPY),
}


def measure(name, case, caches):
    inputs = case.inputs()
    ours = fuser.jit(case.function) if case.needs_jit else case.function
    calls = {"fuser": functools.partial(ours, *inputs)}
    calls |= {peer: make(case.function, inputs) for peer, make in case.peers.items()}
    fuser.configure(cache_dir=tempfile.mkdtemp(dir=caches))
    start, got = time.perf_counter(), calls["fuser"]()
    first = time.perf_counter() - start
    for peer in case.peers:
        np.testing.assert_allclose(got, calls[peer](), rtol=1e-9, err_msg=name)
    backlog.finish()
    times = race(calls)
    if not case.peers:
        # Not in turns, since a call after `configure` reads the machine's limits again.
        fuser.configure(num_threads=1)
        times |= race({"one thread": calls["fuser"]})
        fuser.configure(num_threads=None)
    own = times.pop("fuser")
    ratios = (f"{seconds / own:.2f}× {peer}" for peer, seconds in times.items())
    return name, duration(first), duration(own), ", ".join(ratios)


if __name__ == "__main__":
    words = sys.argv[1:] or [""]
    chosen = {name: case for name, case in CASES.items() if any(word in name for word in words)}
    with tempfile.TemporaryDirectory() as folder:
        rows = [measure(*each, folder) for each in chosen.items()]
    print(table(["Program", "First call", "fuser", "Speed"], rows))
