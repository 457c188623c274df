"""The launches of a loop go through large arrays together, and give the values of one by one."""

import random

import numpy as np
import pytest

import fuser
from fuser.runtime import _native
from fuser.scheduling.cpu import scheduler

SHAPES = {1: (300_001,), 2: (411, 530), 3: (61, 70, 67)}


@pytest.fixture(autouse=True)
def small_cache():
    before = _native.assume_cache(1 << 19)
    yield
    _native.assume_cache(before)
    fuser.configure(num_threads=None)


def grids(rank, count=3, dtype=np.float32):
    return [np.random.default_rng(n).random(SHAPES[rank]).astype(dtype) for n in range(count)]


def check(function, arrays, steps=9, jitted=None):
    jitted = jitted or fuser.jit(function, strict=True)
    theirs = [each.copy("K") for each in arrays]
    expected = function(*theirs, steps)
    for threads in (1, 2, 5):
        fuser.configure(num_threads=threads)
        ours = [each.copy("K") for each in arrays]
        np.testing.assert_array_equal(jitted(*ours, steps), expected)
        np.testing.assert_array_equal(ours, theirs)
    return jitted


def drawn(seed):
    """A loop of stencils in place and not, boundaries, and swaps."""
    pick = random.Random(seed)
    rank = pick.randint(1, 3)

    def window(name, halo):
        starts = [pick.randint(0, halo) for _ in range(rank)]
        return f"{name}[{', '.join(f'{n}:{n - halo or None}' for n in starts)}]"

    def statement():
        a, b, c = pick.choices("uvw", k=3)
        halo, axis = pick.choice([1, 2, 2, 9]), ":, " * pick.randrange(rank)
        stencil = f"({window(b, halo)} + {window(b, halo)} + {window(c, halo)}) * 0.3"
        return pick.choice(
            [
                *[f"{window(a, halo)} = {stencil}"] * 4,
                f"{window(a, halo)} += {stencil} - 0.5",
                f"{a}[...] = {b} * 0.5 + {c}[-1] * 0.25",
                f"{a}[{axis}0] = {b}[{axis}1]",
                f"{a}[{axis}-1] = t",
                f"{a}[::2] = {b}[::2] - {c}[::2]",
                f"{a}[1:] = {b}[:0:-1] * 0.5",
                f"{a}[...] = np.pad({b}, 1)[{', '.join(['2:'] * rank)}] + np.roll({c}, 1, -1)",
                f"if t % 3 == 1: {a}[...] = {b} - 1",
                f"if {b}[{', '.join(['5'] * rank)}] > 0.4: {a}[3:] *= 0.5",
            ]
        )

    lines = [statement() for _ in range(pick.randint(1, 4))]
    text = (
        "def f(u, v, w, steps):\n v, w = v + 1, w * 2\n for t in range(steps):\n  {}\n return v + w"
    )
    names = {"np": np}
    exec(text.format("\n  ".join(lines)), names)
    return names["f"], grids(rank)


@pytest.mark.parametrize("seed", range(6))
def test_random_loops_match_numpy(seed):
    check(*drawn(seed))


def jacobi(u, steps):
    u, v = u.copy(), u.copy()
    for _ in range(steps):
        v[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
        u, v = v, u
    return u


def test_two_buffers_that_swap():
    (u,) = grids(2, 1, np.float64)
    jitted = check(jacobi, [u], steps=70)
    assert any("in waves" in kernel.schedule for kernel in jitted.inspect(u, 1).kernels)


def test_launches_that_hide_their_writes_give_other_values(monkeypatch, tmp_path):
    def lying(*arguments, honest=scheduler.itinerary_of):
        itinerary = honest(*arguments)
        return itinerary._replace(reaches=[r._replace(is_written=False) for r in itinerary.reaches])

    monkeypatch.setattr(scheduler, "itinerary_of", lying)
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path))
    with pytest.raises(AssertionError, match="Mismatched"):
        check(lambda u, steps: jacobi(u, steps), grids(2, 1))


def test_the_writes_before_an_error_stand():
    with fuser.FusionDefinition() as fd:
        x, steps = fd.define_tensor([-1], True), fd.define_scalar(dtype=fuser.DataType.Int)
        gains = fd.define_tensor([-1], True)
        fd.add_output(fd.ops.for_loop(0, steps, lambda t, y: y.at[:].add(gains[t]), x), x)
    x = np.zeros(300_000, np.float32)
    fd.execute([x, 3, np.ones(3, np.float32)])
    assert (x == 3).all()
    with pytest.raises(fuser.errors.InputError, match="out of"):
        fd.execute([x, 5, np.ones(3, np.float32)])
    assert (x == 6).all()
