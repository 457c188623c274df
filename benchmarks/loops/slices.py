"""Numerical programs as NumPy users write them: loops over slices. Each is in the DSL too."""

import numpy as np

from benchmarks.loops.programs import Program, csr_inputs, zeros
from fuser import DataType


def over(ops, start, stop, initial, step=1):
    """Decorates a body, and gives the loop's result in its place."""
    return lambda body: ops.for_loop(start, stop, body, initial, step)


def lu(ops, a):
    def row(i, a):
        @over(ops, 0, i, a)
        def lower(j, a):
            a = a.at[i, j].add(-(a[i, :j] @ a[:j, j]))
            return a.at[i, j].set(a[i, j] / a[j, j])

        return ops.for_loop(i, n, lambda j, a: a.at[i, j].add(-(a[i, :i] @ a[:i, j])), lower)

    n = a.size(0)
    return ops.for_loop(0, n, row, a)


def plain_lu(a):
    a = a.copy()
    for i in range(len(a)):
        for j in range(i):
            a[i, j] -= a[i, :j] @ a[:j, j]
            a[i, j] /= a[j, j]
        for j in range(i, len(a)):
            a[i, j] -= a[i, :i] @ a[:i, j]
    return a


def cholesky(ops, a):
    def row(i, a):
        a = ops.for_loop(
            0, i, lambda j, a: a.at[i, j].set((a[i, j] - a[i, :j] @ a[j, :j]) / a[j, j]), a
        )
        return a.at[i, i].set(ops.sqrt(a[i, i] - a[i, :i] @ a[i, :i]))

    return ops.for_loop(0, a.size(0), row, a)


def plain_cholesky(a):
    a = a.copy()
    for i in range(len(a)):
        for j in range(i):
            a[i, j] = (a[i, j] - a[i, :j] @ a[j, :j]) / a[j, j]
        a[i, i] = np.sqrt(a[i, i] - a[i, :i] @ a[i, :i])
    return a


def triangular_solve(ops, a, b):
    def row(i, x):
        return x.at[i].set((b[i] - a[i, :i] @ x[:i]) / a[i, i])

    return ops.for_loop(0, b.size(0), row, zeros(ops, b.size(0)))


def plain_triangular_solve(a, b):
    x = np.zeros(len(b))
    for i in range(len(b)):
        x[i] = (b[i] - a[i, :i] @ x[:i]) / a[i, i]
    return x


def durbin(ops, r):
    def step(k, alpha, beta, y):
        beta = beta * (1.0 - alpha * alpha)
        alpha = -(r[k] + r[:k][::-1] @ y[:k]) / beta
        y = y.at[:k].add(alpha * y[:k][::-1])
        return alpha, beta, y.at[k].set(alpha)

    return ops.for_loop(1, r.size(0), step, [-r[0], 1.0, zeros(ops, r.size(0)).at[0].set(-r[0])])[2]


def plain_durbin(r):
    y, alpha, beta = np.zeros(len(r)), -r[0], 1.0
    y[0] = alpha
    for k in range(1, len(r)):
        beta *= 1.0 - alpha * alpha
        alpha = -(r[k] + r[:k][::-1] @ y[:k]) / beta
        y[:k] += alpha * y[:k][::-1]
        y[k] = alpha
    return y


def gram_schmidt(ops, a):
    def column(k, a, q, r):
        def later(j, a, r):
            r = r.at[k, j].set(q[:, k] @ a[:, j])
            return a.at[:, j].add(-q[:, k] * r[k, j]), r

        r = r.at[k, k].set(ops.sqrt(a[:, k] @ a[:, k]))
        q = q.at[:, k].set(a[:, k] / r[k, k])
        a, r = ops.for_loop(k + 1, n, later, [a, r])
        return a, q, r

    m, n = a.size(0), a.size(1)
    return ops.for_loop(0, n, column, [a, zeros(ops, m, n), zeros(ops, n, n)])[2]


def plain_gram_schmidt(a):
    a, q, r = a.copy(), np.zeros(a.shape), np.zeros((a.shape[1], a.shape[1]))
    for k in range(a.shape[1]):
        r[k, k] = np.sqrt(a[:, k] @ a[:, k])
        q[:, k] = a[:, k] / r[k, k]
        for j in range(k + 1, a.shape[1]):
            r[k, j] = q[:, k] @ a[:, j]
            a[:, j] -= q[:, k] * r[k, j]
    return r


def rank_update(ops, c, a):
    def row(i, c):
        def term(k, c):
            return c.at[i, : i + 1].add(1.5 * a[i, k] * a[: i + 1, k])

        return ops.for_loop(0, a.size(1), term, c.at[i, : i + 1].set(c[i, : i + 1] * 1.2))

    return ops.for_loop(0, a.size(0), row, c)


def plain_rank_update(c, a):
    c = c.copy()
    for i in range(len(a)):
        c[i, : i + 1] *= 1.2
        for k in range(a.shape[1]):
            c[i, : i + 1] += 1.5 * a[i, k] * a[: i + 1, k]
    return c


def triangular_product(ops, a, b):
    def row(i, b):
        return ops.for_loop(
            0, b.size(1), lambda j, b: b.at[i, j].add(a[i + 1 :, i] @ b[i + 1 :, j]), b
        )

    return ops.for_loop(0, b.size(0), row, b) * 1.5


def plain_triangular_product(a, b):
    b = b.copy()
    for i in range(b.shape[0]):
        for j in range(b.shape[1]):
            b[i, j] += a[i + 1 :, i] @ b[i + 1 :, j]
    return b * 1.5


def shortest_paths(ops, path):
    def through(k, path):
        return path.at[:].set(ops.minimum(path, path[:, k, None] + path[None, k]))

    return ops.for_loop(0, path.size(0), through, path)


def plain_shortest_paths(path):
    path = path.copy()
    for k in range(len(path)):
        path[:] = np.minimum(path, path[:, k : k + 1] + path[k : k + 1])
    return path


def folding(ops, bases):
    def row(i, table):
        def cell(j, table):
            def better(table, score):
                return table.at[i, j].set(ops.maximum(table[i, j], score))

            table = better(table, table[i, j - 1])
            table = better(table, table[i + 1, j])
            match = ops.cast(bases[i] + bases[j] == 3, DataType.Int32)
            table = ops.cond(
                i < j - 1,
                lambda: better(table, table[i + 1, j - 1] + match),
                lambda: better(table, table[i + 1, j - 1]),
            )
            return ops.for_loop(i + 1, j, lambda k, t: better(t, t[i, k] + t[k + 1, j]), table)

        return ops.for_loop(i + 1, n, cell, table)

    n = bases.size(0)
    return ops.for_loop(n - 1, -1, row, zeros(ops, n, n, dtype=DataType.Int32), step=-1)


def plain_folding(bases):
    n = len(bases)
    table = np.zeros((n, n), np.int32)
    for i in range(n - 1, -1, -1):
        for j in range(i + 1, n):
            table[i, j] = max(table[i, j], table[i, j - 1])
            table[i, j] = max(table[i, j], table[i + 1, j])
            if i < j - 1:
                table[i, j] = max(table[i, j], table[i + 1, j - 1] + (bases[i] + bases[j] == 3))
            else:
                table[i, j] = max(table[i, j], table[i + 1, j - 1])
            for k in range(i + 1, j):
                table[i, j] = max(table[i, j], table[i, k] + table[k + 1, j])
    return table


def seidel(ops, a, steps):
    def row(i, a):
        above, below = a[i - 1], a[i + 1]
        a = a.at[i, 1:-1].add(
            above[:-2] + above[1:-1] + above[2:] + a[i, 2:] + below[:-2] + below[1:-1] + below[2:]
        )
        return ops.for_loop(1, n - 1, lambda j, a: a.at[i, j].set((a[i, j] + a[i, j - 1]) / 9.0), a)

    n = a.size(0)
    return ops.for_loop(0, steps, lambda _, a: ops.for_loop(1, n - 1, row, a), a)


def plain_seidel(a, steps):
    a, n = a.copy(), len(a)
    for _ in range(steps):
        for i in range(1, n - 1):
            above, below = a[i - 1], a[i + 1]
            a[i, 1:-1] += (
                above[:-2]
                + above[1:-1]
                + above[2:]
                + a[i, 2:]
                + below[:-2]
                + below[1:-1]
                + below[2:]
            )
            for j in range(1, n - 1):
                a[i, j] = (a[i, j] + a[i, j - 1]) / 9.0
    return a


def alternating_directions(ops, u, steps):
    def sweep(u, v, p, q):
        @over(ops, 1, n - 1, [p.at[1:-1, 0].set(0.0), q.at[1:-1, 0].set(1.0)])
        def eliminated(j, p, q):
            p = p.at[1:-1, j].set(0.3 / (1.6 - 0.3 * p[1:-1, j - 1]))
            known = 0.2 * u[j, :-2] + 0.6 * u[j, 1:-1] + 0.2 * u[j, 2:] + 0.3 * q[1:-1, j - 1]
            return p, q.at[1:-1, j].set(known / (1.6 - 0.3 * p[1:-1, j - 1]))

        p, q = eliminated

        @over(ops, n - 2, 0, v.at[-1, 1:-1].set(1.0), -1)
        def solved(j, v):
            return v.at[j, 1:-1].set(p[1:-1, j] * v[j + 1, 1:-1] + q[1:-1, j])

        return solved, p, q

    def step(_, u, v, p, q):
        v, p, q = sweep(u, v, p, q)
        u, p, q = sweep(v, u, p, q)
        return u, v, p, q

    n = u.size(0)
    return ops.for_loop(0, steps, step, [u, zeros(ops, n, n), zeros(ops, n, n), zeros(ops, n, n)])[
        0
    ]


def plain_alternating_directions(u, steps):
    n = len(u)
    u, v, p, q = u.copy(), np.zeros((n, n)), np.zeros((n, n)), np.zeros((n, n))
    for _ in range(2 * steps):
        p[1:-1, 0], q[1:-1, 0], v[-1, 1:-1] = 0.0, 1.0, 1.0
        for j in range(1, n - 1):
            p[1:-1, j] = 0.3 / (1.6 - 0.3 * p[1:-1, j - 1])
            known = 0.2 * u[j, :-2] + 0.6 * u[j, 1:-1] + 0.2 * u[j, 2:] + 0.3 * q[1:-1, j - 1]
            q[1:-1, j] = known / (1.6 - 0.3 * p[1:-1, j - 1])
        for j in range(n - 2, 0, -1):
            v[j, 1:-1] = p[1:-1, j] * v[j + 1, 1:-1] + q[1:-1, j]
        u, v = v, u
    return u


def recursive_filter(ops, image):
    w, h = image.size(0), image.size(1)

    @over(ops, 2, h, zeros(ops, w, h))
    def across(j, y):
        inputs = 0.1 * image[:, j] + 0.2 * image[:, j - 1]
        return y.at[:, j].set(inputs + 0.8 * y[:, j - 1] - 0.6 * y[:, j - 2])

    @over(ops, w - 3, -1, zeros(ops, w, h), -1)
    def up(i, y):
        return y.at[i].set(
            0.1 * across[i + 1] + 0.2 * across[i + 2] + 0.8 * y[i + 1] - 0.6 * y[i + 2]
        )

    return across + up


def plain_recursive_filter(image):
    w, h = image.shape
    x, y = np.zeros((w, h)), np.zeros((w, h))
    for j in range(2, h):
        x[:, j] = 0.1 * image[:, j] + 0.2 * image[:, j - 1] + 0.8 * x[:, j - 1] - 0.6 * x[:, j - 2]
    for i in range(w - 3, -1, -1):
        y[i] = 0.1 * x[i + 1] + 0.2 * x[i + 2] + 0.8 * y[i + 1] - 0.6 * y[i + 2]
    return x + y


def vertical_advection(ops, u, wind):
    def eliminate(k, c, d):
        below = -0.25 * (wind[1:, :, k] + wind[:-1, :, k])
        above = 0.25 * (wind[1:, :, k + 1] + wind[:-1, :, k + 1])
        change = below * (u[:, :, k - 1] - u[:, :, k]) + above * (u[:, :, k + 1] - u[:, :, k])
        scale = 1.0 / (3.0 - below - above - c[:, :, k - 1] * below)
        c = c.at[:, :, k].set(above * scale)
        return c, d.at[:, :, k].set((u[:, :, k] - change - d[:, :, k - 1] * below) * scale)

    def substitute(k, level, result):
        level = d[:, :, k] - c[:, :, k] * level
        return level, result.at[:, :, k].set(3.0 * (level - u[:, :, k]))

    shape = [u.size(axis) for axis in range(3)]
    c, d = ops.for_loop(1, shape[2] - 1, eliminate, [zeros(ops, *shape), zeros(ops, *shape)])
    return ops.for_loop(shape[2] - 2, -1, substitute, [d[:, :, -1], zeros(ops, *shape)], -1)[1]


def plain_vertical_advection(u, wind):
    c, d, result = np.zeros(u.shape), np.zeros(u.shape), np.zeros(u.shape)
    for k in range(1, u.shape[2] - 1):
        below = -0.25 * (wind[1:, :, k] + wind[:-1, :, k])
        above = 0.25 * (wind[1:, :, k + 1] + wind[:-1, :, k + 1])
        change = below * (u[:, :, k - 1] - u[:, :, k]) + above * (u[:, :, k + 1] - u[:, :, k])
        scale = 1.0 / (3.0 - below - above - c[:, :, k - 1] * below)
        c[:, :, k] = above * scale
        d[:, :, k] = (u[:, :, k] - change - d[:, :, k - 1] * below) * scale
    level = d[:, :, -1].copy()
    for k in range(u.shape[2] - 2, -1, -1):
        level = d[:, :, k] - c[:, :, k] * level
        result[:, :, k] = 3.0 * (level - u[:, :, k])
    return result


def sparse_rows(ops, starts, columns, values, x):
    def row(i, y):
        own = slice(starts[i], starts[i + 1])
        return y.at[i].set(values[own] @ ops.index_select(x, columns[own], 0))

    rows = starts.size(0) - 1
    return ops.for_loop(0, rows, row, zeros(ops, rows))


def plain_sparse_rows(starts, columns, values, x):
    y = np.zeros(len(starts) - 1)
    for i in range(len(y)):
        y[i] = values[starts[i] : starts[i + 1]] @ x[columns[starts[i] : starts[i + 1]]]
    return y


def checksum(ops, data):
    def byte(i, crc):
        def bit(_, crc, rest):
            is_odd = ((crc ^ rest) & 1) != 0
            return ops.cond(is_odd, lambda: (crc >> 1) ^ 0x8408, lambda: crc >> 1), rest >> 1

        return ops.for_loop(0, 8, bit, [crc, ops.item(ops.cast(data[i], DataType.Int))])[0]

    return ops.full([], ops.for_loop(0, data.size(0), byte, 0xFFFF), DataType.Int)


def plain_checksum(data):
    crc = 0xFFFF
    for byte in data:
        rest = int(byte)
        for _ in range(8):
            crc = (crc >> 1) ^ 0x8408 if (crc ^ rest) & 1 else crc >> 1
            rest >>= 1
    return crc


def bodies(ops, position, mass, steps):
    def step(_, position, velocity):
        x, y, z = (position[:, axis] for axis in range(3))
        dx, dy, dz = x[None] - x[:, None], y[None] - y[:, None], z[None] - z[:, None]
        weight = (dx**2 + dy**2 + dz**2 + 0.01) ** -1.5
        pull = ops.cat([(dx * weight) @ mass, (dy * weight) @ mass, (dz * weight) @ mass], 1)
        velocity = velocity + 0.001 * pull
        return position + 0.001 * velocity, velocity

    return ops.for_loop(0, steps, step, [position, zeros(ops, position.size(0), 3)])[0]


def plain_bodies(position, mass, steps):
    velocity = np.zeros(position.shape)
    for _ in range(steps):
        x, y, z = position[:, 0:1], position[:, 1:2], position[:, 2:3]
        dx, dy, dz = x.T - x, y.T - y, z.T - z
        weight = (dx**2 + dy**2 + dz**2 + 0.01) ** -1.5
        pull = np.hstack(((dx * weight) @ mass, (dy * weight) @ mass, (dz * weight) @ mass))
        velocity = velocity + 0.001 * pull
        position = position + 0.001 * velocity
    return position


def cavity_flow(ops, u, v, steps):
    def moved(w, u, v, push):
        middle = w[1:-1, 1:-1]
        carried = u[1:-1, 1:-1] * (middle - w[1:-1, :-2]) + v[1:-1, 1:-1] * (middle - w[:-2, 1:-1])
        spread = w[1:-1, 2:] + w[1:-1, :-2] + w[2:, 1:-1] + w[:-2, 1:-1] - 4.0 * middle
        w = w.at[1:-1, 1:-1].set(middle - 0.01 * (carried + push) + 0.1 * spread)
        return w.at[0].set(0.0).at[:, 0].set(0.0).at[:, -1].set(0.0)

    def step(_, u, v, p):
        du, dv = u[1:-1, 2:] - u[1:-1, :-2], v[2:, 1:-1] - v[:-2, 1:-1]
        source = du + dv - du**2 - dv**2

        @over(ops, 0, 10, p)
        def p(_, p):
            around = p[1:-1, 2:] + p[1:-1, :-2] + p[2:, 1:-1] + p[:-2, 1:-1]
            p = p.at[1:-1, 1:-1].set(0.25 * around - 0.1 * source)
            p = p.at[:, -1].set(p[:, -2])
            p = p.at[0].set(p[1])
            return p.at[:, 0].set(p[:, 1]).at[-1].set(0.0)

        new_u = moved(u, u, v, p[1:-1, 2:] - p[1:-1, :-2]).at[-1].set(1.0)
        return new_u, moved(v, u, v, p[2:, 1:-1] - p[:-2, 1:-1]).at[-1].set(0.0), p

    return ops.for_loop(0, steps, step, [u, v, zeros(ops, u.size(0), u.size(1))])[0]


def plain_cavity_flow(u, v, steps):
    def moved(w, u, v, push):
        w, middle = w.copy(), w[1:-1, 1:-1]
        carried = u[1:-1, 1:-1] * (middle - w[1:-1, :-2]) + v[1:-1, 1:-1] * (middle - w[:-2, 1:-1])
        spread = w[1:-1, 2:] + w[1:-1, :-2] + w[2:, 1:-1] + w[:-2, 1:-1] - 4.0 * middle
        w[1:-1, 1:-1] = middle - 0.01 * (carried + push) + 0.1 * spread
        w[0], w[:, 0], w[:, -1] = 0.0, 0.0, 0.0
        return w

    p = np.zeros(u.shape)
    for _ in range(steps):
        du, dv = u[1:-1, 2:] - u[1:-1, :-2], v[2:, 1:-1] - v[:-2, 1:-1]
        source = du + dv - du**2 - dv**2
        for _ in range(10):
            around = p[1:-1, 2:] + p[1:-1, :-2] + p[2:, 1:-1] + p[:-2, 1:-1]
            p[1:-1, 1:-1] = 0.25 * around - 0.1 * source
            p[:, -1] = p[:, -2]
            p[0] = p[1]
            p[:, 0] = p[:, 1]
            p[-1] = 0.0
        new_u = moved(u, u, v, p[1:-1, 2:] - p[1:-1, :-2])
        u, v = new_u, moved(v, u, v, p[2:, 1:-1] - p[:-2, 1:-1])
        u[-1], v[-1] = 1.0, 0.0
    return u


def dominant(rng, n):
    """A symmetric matrix that is far from singular."""
    a = rng.random((n, n))
    return a + a.T + 2 * n * np.eye(n)


def uniform(shapes, *numbers):
    """`shapes` takes the size, and gives those of the arrays."""
    return lambda rng, n: [*map(rng.random, shapes(n)), *numbers]


SLICES = {
    "LU": Program(lu, plain_lu, lambda rng, n: [dominant(rng, n)], 200),
    "Cholesky": Program(cholesky, plain_cholesky, lambda rng, n: [dominant(rng, n)], 300),
    "triangular solve": Program(
        triangular_solve,
        plain_triangular_solve,
        lambda rng, n: [dominant(rng, n), rng.random(n)],
        2000,
    ),
    "Durbin": Program(durbin, plain_durbin, lambda rng, n: [rng.random(n) / (2 * n)], 2000),
    "Gram-Schmidt": Program(
        gram_schmidt, plain_gram_schmidt, uniform(lambda n: [(n + 40, n)]), 180
    ),
    "rank-k update": Program(
        rank_update, plain_rank_update, uniform(lambda n: [(n, n), (n, n + 3)]), 150
    ),
    "triangular product": Program(
        triangular_product, plain_triangular_product, uniform(lambda n: [(n, n), (n, n + 50)]), 200
    ),
    "Floyd-Warshall": Program(
        shortest_paths,
        plain_shortest_paths,
        lambda rng, n: [rng.integers(1, 999, (n, n), "i4")],
        300,
    ),
    "Nussinov": Program(folding, plain_folding, lambda rng, n: [rng.integers(0, 4, n, "i4")], 90),
    "Seidel": Program(seidel, plain_seidel, uniform(lambda n: [(n, n)], 15), 100),
    "alternating directions": Program(
        alternating_directions, plain_alternating_directions, uniform(lambda n: [(n, n)], 10), 200
    ),
    "recursive filter": Program(
        recursive_filter, plain_recursive_filter, uniform(lambda n: [(n + 300, n)]), 700
    ),
    "vertical advection": Program(
        vertical_advection,
        plain_vertical_advection,
        uniform(lambda n: [(n, n, 40), (n + 1, n, 40)]),
        60,
    ),
    "CSR rows as slices": Program(sparse_rows, plain_sparse_rows, csr_inputs, 20_000),
    "CRC": Program(
        checksum, plain_checksum, lambda rng, n: [rng.integers(0, 256, n, "u1")], 16_000
    ),
    "n bodies": Program(bodies, plain_bodies, uniform(lambda n: [(n, 3), (n, 1)], 50), 100),
    "cavity flow": Program(
        cavity_flow, plain_cavity_flow, uniform(lambda n: [(n, n)] * 2, 25), 121
    ),
}
