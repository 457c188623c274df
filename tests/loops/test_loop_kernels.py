"""What a kernel's loops keep in registers and in lanes, and where that would be wrong."""

import contextlib
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks.loops.programs import PROGRAMS
from benchmarks.loops.slices import SLICES
from fuser import DataType
from fuser.errors import InputError
from fuser.lowering import flows
from tests.cuda.emulation import emulated
from tests.fuzz.eager import Ops, tensor
from tests.loops.support import define, rng


def in_python(program, *inputs):
    return program(Ops(), *(tensor(x) if isinstance(x, np.ndarray) else x for x in inputs))


@pytest.mark.parametrize("name", SLICES)
def test_loops_over_slices_match_numpy(name):
    program = SLICES[name]
    fd = program.define(program.inputs(rng, 5))
    for size in (5, 3, 27):
        inputs = program.inputs(rng, size)
        assert_allclose(fd.execute(inputs)[0], program.plain(*inputs), rtol=1e-11, atol=1e-13)


@pytest.mark.parametrize(
    ("turn", "is_carried"),
    [
        (lambda i, x: x.at[i].set(x[i - 1] + x[i]), True),
        (lambda i, x: x.at[0].set(x[0] + x[i - 1]), True),
        (lambda i, x: x.at[2 * i].set(x[2 * i - 2] - i), True),
        (lambda i, x: x.at[30 - i].set(x[31 - i] + 1), True),
        (lambda i, x: x.at[i].set(x[i - 1] + 1).at[i].add(i), True),
        (lambda i, x: x.at[i + 1].set(x[i - 1] + 1), False),
        (lambda i, x: x.at[i].set(x[i - 1] + 1).at[3].set(0), False),
        (lambda i, x: x.at[i].set(x[i - 1] + 1).at[:4].add(1), False),
        (lambda i, x: (y := x.at[2].set(0)).at[i].set(y[i - 1] + 1), False),
    ],
)
def test_an_element_goes_from_turn_to_turn_in_a_register(turn, is_carried):
    def program(ops, x, stop):
        return ops.for_loop(1, stop, lambda i, x: [turn(i, x)], [x])[0]

    fd = define(program, x := rng.integers(1, 9, 32), 0)
    for stop in (9, 2, 1, -3):
        assert_array_equal(fd.execute([x, stop])[0], in_python(program, x, stop))
    assert (" first = " in fd.inspect([x, 9]).kernels[-1].source) == is_carried
    assert fd.execute([x[:0], 1])[0].size == 0


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize(
    ("turn", "has_lanes"),
    [
        (lambda o, v, s, t: (s + v * v, t - v), True),
        (lambda o, v, s, t: (o.minimum(s, v), o.maximum(v, t)), True),
        (lambda o, v, s, t: (o.where(v > 3, s + v, s), t + v + v), True),
        (lambda o, v, s, t: o.cond(v > 3, lambda: (s + v, t), lambda: (s, t - v)), True),
        (lambda o, v, s, t: (v - s, t + v), False),
        (lambda o, v, s, t: (s + v, t + s), False),
        (lambda o, v, s, t: (o.maximum(s + v, v), t + v), False),
        (lambda o, v, s, t: (o.maximum(s + v, 0), t + v), False),
        (lambda o, v, s, t: (o.where(v > 3, s + v, v), t + v), False),
        (lambda o, v, s, t: o.cond(s > 3, lambda: (s - v, t), lambda: (s + v, t + v)), False),
        (lambda o, v, s, t: (t + v, s + v), False),
    ],
)
def test_integers_are_folded_in_lanes(turn, has_lanes, dtype):
    def program(ops, x):
        return tuple(
            ops.for_loop(2, ops.size(x, 0), lambda i, *s: turn(ops, x[i], *s), [x[0], x[1]])
        )

    fd = define(program, x := rng.integers(-9, 10, 77, dtype))
    for size in (77, 2, 9, 34):
        assert fd.execute([x[:size]]) == list(in_python(program, x[:size]))
    assert fd.inspect([x]).loops[0].parallel == ("lanes",) * has_lanes


def test_a_sum_of_floats_keeps_its_order():
    def program(ops, x):
        return ops.for_loop(0, x.size(0), lambda i, total: total + x[i], 0.0)

    x = rng.standard_normal(50_000)
    assert define(program, x).execute([x])[0] == np.cumsum(x)[-1]


@pytest.mark.parametrize("rows", [0, 3, 16, 37])
def test_rows_that_lie_apart_share_lanes_and_keep_their_order(rows):
    def program(ops, a, y):
        def row(i, y):
            return ops.for_loop(0, a.size(1), lambda k, y: y.at[i].add(a[i, k]), y)

        return ops.for_loop(1, y.size(0), row, y)

    a, y = rng.standard_normal((rows + 1, 900)), np.zeros(rows + 1)
    fd = define(program, a, y)
    assert_array_equal(fd.execute([a, y])[0], [0, *np.cumsum(a, 1)[1:, -1]])
    assert fd.inspect([a, y]).loops[0].parallel == ("threads", "lanes")


def test_pairwise_distances_get_lanes():
    inputs = PROGRAMS["pairwise distances"].inputs(rng, 9)
    report = PROGRAMS["pairwise distances"].define(inputs).inspect(inputs)
    assert [loop.parallel for loop in report.loops] == [("threads",), ("lanes",), ()]


@pytest.mark.parametrize("start", [-(2**63), -7, 2**63 - 1 - 2 * flows._TURNS_OF_RUN - 5])
def test_a_loop_of_several_runs_takes_each_turn_once(start):
    def program(ops, start, stop):
        last = ops.for_loop(start, stop, lambda i, s: s * 3 + (i - start), 0)
        return ops.full([], last, DataType.Int)

    wanted, turns = 0, 2 * flows._TURNS_OF_RUN + 5
    for i in range(turns):
        wanted = (wanted * 3 + i) % 2**64
    assert int(define(program, 0, 0).execute([start, start + turns])[0]) % 2**64 == wanted


def test_an_index_counts_from_the_end_of_an_axis_whose_size_is_computed():
    def program(ops, at, size):
        y = ops.full([size + 1], 0, DataType.Int)
        return ops.for_loop(0, at.size(0), lambda i, y: y.at[at[i]].add(1), y)

    fd = define(program, np.array([0]), 0)
    assert_array_equal(fd.execute([np.array([-3, 2, -1, 0, -1]), 2])[0], [2, 0, 3])
    for bad in (3, -4, 2**63 - 1, -(2**63)):
        with pytest.raises(InputError, match=f"index {bad} is out of range .* has size 3"):
            fd.execute([np.array([0, bad]), 2])


def test_an_index_that_an_arm_has_checked_is_checked_again_after_it():
    def insertion_sort(ops, x):
        def insert(i, x):
            def is_larger(j, x):
                return ops.cond(j > 0, lambda: x[j - 1] > value, lambda: False)

            value = x[i]
            j, x = ops.while_loop(is_larger, lambda j, x: (j - 1, x.at[j].set(x[j - 1])), [i, x])
            return x.at[j].set(value)

        return ops.for_loop(1, x.size(0), insert, x)

    assert_array_equal(define(insertion_sort, x := rng.random(30)).execute([x])[0], np.sort(x))


def test_long_rows_of_fixed_size_count_towards_the_next_poll():
    def program(ops, x):
        def row(i, y):
            return ops.for_loop(0, 400, lambda _, y: y.at[i].set(ops.sin(y[i])), y)

        return ops.for_loop(0, x.size(0), row, ops.full([x.size(0), 10**6], 1, DataType.Double))

    source = define(program, x := np.ones(2)).inspect([x]).kernels[-1].source
    assert re.search(r"(\w+) = 1000000\w* \+ 1;.*is_stopped\(watch, &fuel, \1\)", source, re.DOTALL)


@pytest.mark.parametrize("dtype", ["int64", "complex64"])
def test_an_element_that_is_handed_on_unchanged_keeps_its_first_value(dtype):
    def program(ops, x, turns):
        y = -x
        return ops.for_loop(0, turns, lambda i, s, y: (s, y.at[i].set(x[i] + s)), [y[3], y])

    x = np.arange(21).astype(dtype)
    for target in (contextlib.nullcontext(), emulated()):
        with target:
            fd = define(program, x, 0)
            for turns in (0, 21):
                same, y = fd.execute([x, turns])
                assert same == -3
                assert_array_equal(y, [*(x[:turns] - 3), *-x[turns:]])
