"""Each program twice: in the DSL, where `ops` is a definition's, and as loops for Numba.

Run as a script, it calls each definition once, which makes it a suite for diff-bench.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fuser import DataType, FusionDefinition

try:
    from numba import prange
except ImportError:
    prange = range


class Program(NamedTuple):
    dsl: Callable[..., Any]
    plain: Callable[..., Any]
    # Takes a generator and a size.
    inputs: Callable[[np.random.Generator, int], list[Any]]
    size: int
    is_parallel: bool = False

    def define(self, inputs):
        with FusionDefinition() as fd:
            values = [
                fd.define_tensor([-1] * x.ndim, contiguity=True, dtype=DataType(x.dtype.name))
                if isinstance(x, np.ndarray)
                else fd.define_scalar(DataType.Int if isinstance(x, int) else DataType.Double)
                for x in inputs
            ]
            fd.add_output(self.dsl(fd.ops, *values))
        return fd


def zeros(ops, *shape, dtype=DataType.Double):
    return ops.full(list(shape), 0, dtype)


def moving_average(ops, x, rate):
    def step(t, level, y):
        level = level + rate * (x[t] - level)
        return level, y.at[t].set(level)

    return ops.for_loop(0, x.size(0), step, [0.0, zeros(ops, x.size(0))])[1]


def plain_moving_average(x, rate):
    level, y = 0.0, np.zeros(len(x))
    for t in range(len(x)):
        level = level + rate * (x[t] - level)
        y[t] = level
    return y


def tridiagonal(ops, below, diagonal, above, right):
    def eliminate(i, d, r):
        factor = below[i] / d[i - 1]
        return d.at[i].add(-factor * above[i - 1]), r.at[i].add(-factor * r[i - 1])

    def substitute(i, x):
        return x.at[i].set((x[i] - above[i] * x[i + 1]) / d[i])

    n = right.size(0)
    d, r = ops.for_loop(1, n, eliminate, [diagonal, right])
    return ops.for_loop(n - 2, -1, substitute, r.at[-1].set(r[-1] / d[-1]), step=-1)


def plain_tridiagonal(below, diagonal, above, right):
    n, d, x = len(right), diagonal.copy(), right.copy()
    for i in range(1, n):
        factor = below[i] / d[i - 1]
        d[i] += -factor * above[i - 1]
        x[i] += -factor * x[i - 1]
    x[-1] /= d[-1]
    for i in range(n - 2, -1, -1):
        x[i] = (x[i] - above[i] * x[i + 1]) / d[i]
    return x


def edit_distance(ops, a, b):
    def row(i, table):
        def cell(j, table):
            changed = table[i - 1, j - 1] + ops.cast(a[i - 1] != b[j - 1], DataType.Int)
            moved = ops.minimum(table[i - 1, j], table[i, j - 1]) + 1
            return table.at[i, j].set(ops.minimum(changed, moved))

        return ops.for_loop(1, n + 1, cell, table.at[i, 0].set(i))

    m, n = a.size(0), b.size(0)
    first = zeros(ops, m + 1, n + 1, dtype=DataType.Int).at[0].set(ops.iota(n + 1))
    return ops.for_loop(1, m + 1, row, first)[m, n]


def plain_edit_distance(a, b):
    m, n = len(a), len(b)
    table = np.zeros((m + 1, n + 1), np.int64)
    table[0] = np.arange(n + 1)
    for i in range(1, m + 1):
        table[i, 0] = i
        for j in range(1, n + 1):
            changed = table[i - 1, j - 1] + (a[i - 1] != b[j - 1])
            table[i, j] = min(changed, min(table[i - 1, j], table[i, j - 1]) + 1)
    return table[m, n]


def csr_product(ops, starts, columns, values, x):
    def row(i, y):
        def term(k, total):
            return total + values[k] * x[columns[k]]

        return y.at[i].set(ops.for_loop(starts[i], starts[i + 1], term, 0.0))

    rows = starts.size(0) - 1
    return ops.for_loop(0, rows, row, zeros(ops, rows))


def plain_csr_product(starts, columns, values, x):
    y = np.zeros(len(starts) - 1)
    for i in prange(len(y)):
        total = 0.0
        for k in range(starts[i], starts[i + 1]):
            total += values[k] * x[columns[k]]
        y[i] = total
    return y


def csr_inputs(rng, rows):
    starts = np.concatenate([[0], np.cumsum(rng.integers(5, 35, rows))])
    return [starts, rng.integers(0, rows, starts[-1]), rng.random(starts[-1]), rng.random(rows)]


def mandelbrot(ops, reals, imaginaries, limit):
    def row(i, counts):
        def point(j, counts):
            def is_inside(x, y, count):
                return (x * x + y * y <= 4.0) & (count < limit)

            def step(x, y, count):
                return x * x - y * y + real, 2.0 * x * y + imaginary, count + 1

            real, imaginary = reals[j], imaginaries[i]
            return counts.at[i, j].set(ops.while_loop(is_inside, step, [0.0, 0.0, 0])[2])

        return ops.for_loop(0, width, point, counts)

    height, width = imaginaries.size(0), reals.size(0)
    return ops.for_loop(0, height, row, zeros(ops, height, width, dtype=DataType.Int))


def plain_mandelbrot(reals, imaginaries, limit):
    counts = np.zeros((len(imaginaries), len(reals)), np.int64)
    for i in prange(len(imaginaries)):
        for j in range(len(reals)):
            x, y, count = 0.0, 0.0, 0
            while x * x + y * y <= 4.0 and count < limit:
                x, y, count = x * x - y * y + reals[j], 2.0 * x * y + imaginaries[i], count + 1
            counts[i, j] = count
    return counts


def distances(ops, points):
    def row(i, result):
        def pair(j, result):
            def term(k, total):
                difference = points[i, k] - points[j, k]
                return total + difference * difference

            return result.at[i, j].set(ops.sqrt(ops.for_loop(0, points.size(1), term, 0.0)))

        return ops.for_loop(0, n, pair, result)

    n = points.size(0)
    return ops.for_loop(0, n, row, zeros(ops, n, n))


def plain_distances(points):
    n = len(points)
    result = np.zeros((n, n))
    for i in prange(n):
        for j in range(n):
            total = 0.0
            for k in range(points.shape[1]):
                difference = points[i, k] - points[j, k]
                total += difference * difference
            result[i, j] = np.sqrt(total)
    return result


def jacobi(ops, u, steps):
    def step(_, u):
        return u.at[1:-1, 1:-1].set(
            0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
        )

    return ops.for_loop(0, steps, step, u)


def plain_jacobi(u, steps):
    u = u.copy()
    for _ in range(steps):
        u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return u


PROGRAMS = {
    "moving average": Program(
        moving_average, plain_moving_average, lambda rng, n: [rng.random(n), 0.1], 100_000
    ),
    "tridiagonal solve": Program(
        tridiagonal,
        plain_tridiagonal,
        lambda rng, n: [rng.random(n), 3 + rng.random(n), rng.random(n), rng.random(n)],
        100_000,
    ),
    "edit distance": Program(
        edit_distance, plain_edit_distance, lambda rng, n: [*rng.integers(0, 4, (2, n), "u1")], 500
    ),
    "CSR product": Program(csr_product, plain_csr_product, csr_inputs, 50_000, True),
    "Mandelbrot set": Program(
        mandelbrot,
        plain_mandelbrot,
        lambda _, n: [np.linspace(-2, 1, n), np.linspace(-1, 1, n), 100],
        400,
        True,
    ),
    "pairwise distances": Program(
        distances, plain_distances, lambda rng, n: [rng.random((n, 16))], 500, True
    ),
    "Jacobi steps": Program(jacobi, plain_jacobi, lambda rng, n: [rng.random((n, n)), 50], 200),
}

if __name__ == "__main__":
    for program in PROGRAMS.values():
        given = program.inputs(np.random.default_rng(0), program.size)
        program.define(given).execute(given)
