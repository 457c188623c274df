"""Loops and branches that compile, and have Python's values, types, writes and errors."""

import cmath
import itertools
import math
import types

import numpy as np
import pytest

import fuser
from tests.jit.against_numpy import assert_same, check, in_python, random

pytestmark = pytest.mark.filterwarnings("error::fuser.SlowLoopWarning")


def converge(u, tolerance):
    u, error, turns = u.copy(), 1.0, 0
    while error > tolerance:
        old = u.copy()
        u[1:-1] = (old[2:] + old[:-2]) / 2
        error, turns = abs(u - old).max(), turns + 1
    return u, error, turns


def first_above(table, limit):
    for i in range(len(table)):
        for j in range(table.shape[1]):
            if table[i, j] < 0:
                continue
            if table[i, j] > limit:
                return i, j
    return -1, -1


def search(x, limit):
    for place, value in enumerate(x):  # noqa: B007
        if value > limit:
            break
    else:
        place = -1
    return place


def step(z, c):
    return z * z + c, abs(z) > 2


def escape_times(rows, columns):
    out = np.zeros((rows, columns), np.int32)
    for i, j in itertools.product(range(rows), range(columns)):
        z, c = 0j, complex(3 * j / columns - 2, 2 * i / rows - 1) * cmath.exp(0.01j * i)
        for turn in range(20):  # noqa: B007
            z, is_out = step(z, c)
            if is_out:
                break
        out[i, j] = turn
    return out


def sparse_sums(x, starts):
    totals = np.zeros(len(starts) - 1)
    for row in range(len(totals)):
        total = 0
        for k in range(starts[row], starts[row + 1]):
            total += x[k]
        totals[row] = total
    return totals, total


def ping_pong(x, steps):
    new, old = x.copy(), x.copy()
    for _ in range(steps):
        new[1:] = old[:-1] + 1
        new, old = old, new
    return old


def grows(x, steps):
    total, previous = 0, None
    for _ in range(steps):
        total = total + x if previous is None else total + previous
        previous = x * 2
    return total


def shrinks(x):
    x = x * 1
    while len(x) > 2:
        x = x[1:] - x[:-1]
    return x


def checksum(data):
    total = 0xFFFF
    for byte in data:
        total ^= int(byte)
        for _ in range(8):
            total = (total >> 1) ^ 0x8408 if total & 1 else total >> 1
    return total


def sort_in_place(a):
    for i in range(1, len(a)):
        key, j = a[i], i - 1
        while j >= 0 and a[j] > key:
            a[j + 1] = a[j]
            j -= 1
        a[j + 1] = key


def folds(x, y):
    dot = sum(x[i] * y[i] for i in range(len(x)))
    return dot, max(abs(a - b) for a, b in zip(x, y, strict=True)), min(x[0], 0), any(x > 1)


def shortest_paths(path):
    for k in range(len(path)):
        path[:] = np.minimum(path, path[:, k : k + 1] + path[k : k + 1])
        path[k : 1 + k, :1] += 1


def helper_writes(x, steps):
    def halved(values):
        values /= 2
        return values

    for _ in range(steps):
        x = halved(x)
    return x


CASES = {
    converge: [(random(9), 0.01), (random(5), 0.1)],
    first_above: [(random(4, 5), 1.5), (random(3, 2), 9.0)],
    search: [(random(30), 1.5), (random(11), 9.0)],
    escape_times: [(5, 7), (9, 4)],
    sparse_sums: [(random(9), np.array([0, 2, 2, 9])), (random(4), np.array([0, 4, 4]))],
    ping_pong: [(random(9), 4), (random(6), 7)],
    grows: [(random(9), 4), (random(6), 7)],
    shrinks: [(random(9),), (random(5),)],
    checksum: [(np.arange(40, dtype=np.uint8),), (np.full(3, 255, np.uint8),)],
    sort_in_place: [(random(20),), (random(7),)],
    folds: [(random(20), random(20, seed=1)), (-random(7), random(7, seed=1))],
    shortest_paths: [(abs(random(5, 5)),), (abs(random(30, 30)),)],
    helper_writes: [(random(5), 3), (random(8), 4)],
}


@pytest.mark.parametrize("function", CASES)
def test_it_compiles_whole_and_once(function):
    jitted = fuser.jit(function, strict=True)
    for args in CASES[function]:
        check(function, *args, jitted=jitted)
    assert len(jitted.tracer.program.executables) == 1


def test_a_number_has_the_type_that_its_path_gave_it():
    def function(x):
        best = 0
        for value in x:
            if value > best:
                best = value
        return best, best + 1, best / 2

    jitted = check(function, np.array([-1, 3], np.float32))
    check(function, np.array([-1, -3], np.float32), jitted=jitted)


def test_a_loop_carries_attributes():
    def function(body, steps):
        for _ in range(steps):
            body.speed = body.speed - 0.25 * body.place
            body.place += 0.25 * body.speed
            body.time += 0.25

    ours, theirs = (types.SimpleNamespace(place=random(5), speed=random(5), time=0.0) for _ in "ab")
    jitted = fuser.jit(function)
    jitted(ours, 30)
    function(theirs, 30)
    assert_same(vars(ours), vars(theirs))
    assert not in_python(jitted)


def test_a_short_loop_that_needs_its_counter_is_unrolled():
    def function(x, weights, count):
        parts = []
        for k in range(count):
            parts.append(x.sum(k % 2)[0] * weights[k])
        return np.array(parts)

    check(function, random(3, 3), [1.0, 2.0, 3.0], 3, compiled=False)


def test_an_integer_may_outgrow_64_bits():
    def factorial(n):
        product = 1
        for k in range(1, n + 1):
            product *= k
        return product

    jitted = check(factorial, 15)
    with pytest.warns(fuser.SlowLoopWarning, match="does not fit in 64 bits"):
        assert jitted(30) == math.factorial(30)
    assert fuser.jit(lambda a, n: a[(n * n) % 7])(np.arange(7.0), 2**32 + 1) == 4


def follow(counts, index):
    for k in range(len(index)):
        counts[0] += 1
        counts[index[k]] += 10
        counts[1] += 100


def validate(x, limit):
    for k in range(len(x)):
        x[k] = math.sqrt(x[k])
        if x[k] > limit:
            raise KeyError(k)


def recover(counts, index):
    try:
        follow(counts, index)
    except IndexError:
        counts *= -1
    return counts.sum()


@pytest.mark.parametrize(
    ("function", "args", "error"),
    [
        (follow, (np.zeros(4), np.array([2, 3, 9, 2])), IndexError),
        (validate, (np.array([4.0, 9, -1, 4]), 5), ValueError),
        (validate, (np.array([4.0, 49, 9]), 5), KeyError),
    ],
)
def test_writes_before_an_error_stay_and_later_ones_never_happen(function, args, error):
    jitted, outcomes = fuser.jit(function), []
    for each in (function, jitted, jitted):
        outcomes.append(args[0].copy())
        with pytest.raises(error):
            each(outcomes[-1], args[1])
    assert_same(outcomes[1:], outcomes[:1] * 2)
    assert jitted.tracer.program.executables


@pytest.mark.filterwarnings("ignore::fuser.SlowLoopWarning")
def test_the_functions_own_handler_catches_a_kernels_error():
    jitted = check(recover, np.zeros(4), np.array([2, 3]))
    check(recover, np.zeros(4), np.array([2, 9]), jitted=jitted, whole=False)


def halvings(x):
    counts = np.zeros(len(x), np.int8)
    for i in range(len(x)):
        value, count = math.sqrt(x[i]), 0
        while value > 1 and count < 1000:
            value, count = value / 2, count + 1
        counts[i] = count
    return counts


def test_checks_leave_a_loop_its_lanes_and_count_only_for_turns_that_exist():
    x = np.arange(21.0) ** 3
    jitted = check(halvings, np.append(x, -1)[:-1])
    assert "lanes" in jitted.inspect(x).loops[0].parallel
    for place, (value, error) in itertools.product(
        (3, 20), [(-1, ValueError), (1e99, OverflowError)]
    ):
        with pytest.raises(error):
            jitted(np.where(np.arange(21) == place, value, x))
