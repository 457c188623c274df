"""What loops, branches and indexed writes compute."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fuser
from benchmarks.loops.programs import PROGRAMS
from fuser import DataType, FusionDefinition
from fuser.frontends.dsl.definition import executable_of
from tests.loops.support import define, rng, run


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_benchmarks_match_plain_loops(name):
    program = PROGRAMS[name]
    fd = program.define(program.inputs(rng, 5))
    for size in (5, 1, 2, 37):
        inputs = program.inputs(rng, size)
        assert_allclose(fd.execute(inputs)[0], program.plain(*inputs), rtol=1e-12)


@pytest.mark.parametrize("name", PROGRAMS)
def test_repr_and_pickle_give_the_same_program(name):
    inputs = PROGRAMS[name].inputs(rng, 4)
    fd, namespace = PROGRAMS[name].define(inputs), dict(vars(fuser))
    exec(repr(fd), namespace)
    with FusionDefinition() as typed:
        namespace["nvfuser_fusion"](typed)
    unpickled = pickle.loads(pickle.dumps(fd))
    assert repr(typed) == repr(unpickled) == repr(fd)
    assert typed.fusion == unpickled.fusion == fd.fusion
    assert_allclose(unpickled.validate(inputs)[0], PROGRAMS[name].plain(*inputs), rtol=1e-12)


@pytest.mark.parametrize("name", [name for name in PROGRAMS if PROGRAMS[name].is_parallel])
def test_any_number_of_threads_gives_the_same_bits(name):
    inputs = PROGRAMS[name].inputs(rng, 1003 if name == "CSR product" else 67)
    fd, results = PROGRAMS[name].define(inputs), set()
    try:
        for threads in (1, 2, 5):
            fuser.configure(num_threads=threads)
            results.add(fd.execute(inputs)[0].tobytes())
    finally:
        fuser.configure(num_threads=None)
    assert len(results) == 1


def test_one_variant_serves_every_range():
    def digits(ops, start, stop, step):
        last = ops.for_loop(start, stop, lambda i, total: total * 100 + i, 0, step)
        return ops.full([], last, DataType.Int)

    fd = define(digits, 0, 0, 1)
    for bounds in [(0, 4, 1), (3, 3, 1), (5, 2, 1), (1, 9, 3), (7, 0, -2), (0, 7, -2), (-3, 2, 2)]:
        wanted = sum(i * 100**n for n, i in enumerate(reversed(range(*bounds))))
        assert fd.execute(bounds)[0] == wanted
    assert len(executable_of(fd).variants) == 1


def test_a_loop_with_no_turns_reads_nothing_and_checks_nothing():
    def program(ops, x, y, turns):
        return ops.for_loop(0, turns, lambda _, x: x + y + y[10**12], x)

    assert_array_equal(run(program, np.ones(3), np.ones(0), 0), np.ones(3))


def test_while_loop_on_arrays():
    def roots(ops, a):
        def is_rough(x, _):
            return ops.max(ops.abs(x * x - a), [0]) > 1e-9

        x, turns = ops.while_loop(is_rough, lambda x, n: ((x + a / x) / 2, n + 1), [a, 0])
        return x, ops.full([], turns, DataType.Int)

    for size in (7, 3000):
        x, turns = run(roots, a := np.linspace(1, 100, size))
        assert_allclose(x, np.sqrt(a))
        assert turns == 8


def test_only_the_arm_that_is_taken_runs():
    def program(ops, x, at):
        return ops.cond(at < x.size(0), lambda: x[:at] * x[at], lambda: -x)

    fd = define(program, x := np.arange(4.0), 0)
    assert_array_equal(fd.execute([x, 3])[0], [0, 3, 6])
    assert_array_equal(fd.execute([x, 9])[0], -x)


def test_carried_extents_may_change():
    def differences(ops, x, order):
        return ops.for_loop(0, order, lambda _, x: x[1:] - x[:-1], x, resized=[(0, 0)])

    def doubled(ops, x, limit):
        def body(x):
            return ops.cat([x, x + 1], 0)

        return ops.while_loop(lambda x: x.size(0) < limit, body, x, resized=[(0, 0)])

    for order in (0, 3, 20):
        assert_allclose(run(differences, x := rng.random(9), order), np.diff(x, order))
    assert_array_equal(run(doubled, np.zeros(1), 1000), [n.bit_count() for n in range(1024)])


def test_sizes_and_bounds_may_be_read_from_tensors():
    def program(ops, x, counts):
        total = ops.sum(counts, [0])
        return x[counts[0] : total], ops.for_loop(counts[0], total, lambda i, s: s + x[i], 0.0)

    part, total = run(program, x := np.arange(9.0), np.array([2, 3]))
    assert_array_equal(part, x[2:5])
    assert total == 9


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float16", "complex64"])
def test_elements_of_any_dtype_are_carried_and_written(dtype):
    def running(ops, x):
        def body(i, last, y):
            last = ops.cast(last | x[i] if dtype == "bool" else last + x[i], x.dtype())
            return last, y.at[i].set(last)

        return ops.for_loop(1, x.size(0), body, [x[0], x])[1]

    def each(ops, x):
        return ops.for_loop(0, x.size(0), lambda i, y: y.at[i].set(x[-1 - i]), x)

    x = (np.arange(21) * (1 + 2j if dtype == "complex64" else 7)).astype(dtype)
    assert_array_equal(run(running, x), np.cumsum(x).astype(dtype))
    assert_array_equal(run(each, x), x[::-1])


def test_branches_in_lanes():
    def program(ops, x):
        def body(i, y):
            return ops.cond(x[i] > 0.5, lambda: y.at[i].set(ops.exp(x[i])), lambda: y)

        return ops.for_loop(0, x.size(0), body, -x)

    fd = define(program, x := rng.random(45, np.float32))
    assert fd.inspect([x]).loops[0].parallel == ("threads", "lanes")
    assert_allclose(fd.execute([x])[0], np.where(x > 0.5, np.exp(x), -x), rtol=1e-6)


@pytest.mark.parametrize(
    ("size", "kernel", "calls"), [(3, True, False), (12, False, False), (40, False, True)]
)
def test_small_products_are_code(size, kernel, calls):
    def power(ops, a, v, turns):
        def body(_, p, v):
            return p @ a, ops.linear(v, a, v) + (v @ v) * (v @ a) + a @ v

        return ops.for_loop(0, turns, body, [a, v])

    a, v = rng.random((size, size)) / size, rng.random(size) / size
    report = define(power, a, v, 3).inspect([a, v, 3])
    assert (report.loops[0].kernel is not None) == kernel
    assert any(segment.kernel is None for segment in report.segments) == calls
    found = run(power, a, v, 3)
    for _ in range(3):
        v = 2 * (a @ v) + v + (v @ v) * (v @ a)
    assert_allclose(found[0], np.linalg.matrix_power(a, 4))
    assert_allclose(found[1], v)


def test_elimination_on_shrinking_rows():
    def factor(ops, a):
        def column(k, a):
            def row(i, a):
                a = a.at[i, k].set(a[i, k] / a[k, k])
                return a.at[i, k + 1 :].add(-a[i, k] * a[k, k + 1 :])

            return ops.for_loop(k + 1, n, row, a)

        n = a.size(0)
        return ops.for_loop(0, n, column, a)

    a = rng.random((19, 19)) + 19 * np.eye(19)
    both = run(factor, a)
    assert_allclose((np.tril(both, -1) + np.eye(19)) @ np.triu(both), a)


def test_random_numbers_take_their_offset_from_the_turn():
    def draws(ops, y):
        def draw(offset):
            return ops.uniform(0.0, 1.0, [4], dtype=DataType.Double, rng_seed=7, rng_offset=offset)

        return ops.for_loop(0, 3, lambda i, y: y.at[i].set(draw(i)), y), draw(2)

    rows, last = run(draws, np.zeros((3, 4)))
    assert_array_equal(rows[2], last)
    assert len(set(rows.flat)) == 12


@pytest.mark.parametrize(
    "key", [2, -1, slice(1, None), slice(None, None, -2), (..., 1), (1, slice(2)), (None, 0), ()]
)
def test_indexed_writes_follow_numpy(key):
    x = rng.random((4, 3))
    changed, added, same = run(lambda _, x: (x.at[key].set(5), x.at[key].add(x[0, 0]), x), x)
    assert_array_equal(same, x)
    wanted = x.copy()
    wanted[key] += x[0, 0]
    assert_array_equal(added, wanted)
    wanted[key] = 5
    assert_array_equal(changed, wanted)


def test_values_are_read_before_any_is_written():
    fd = define(lambda _, x: x.at[1:].set(x[:-1]), x := np.arange(100.0), written=0)
    fd.execute([x])
    assert_array_equal(x, [0, *range(99)])


@pytest.mark.parametrize("in_loop", [False, True])
def test_a_write_to_an_argument_touches_only_its_rows(in_loop):
    def step(ops, table, rows, change):
        if not in_loop:
            return table.at[rows].add(change)
        return ops.for_loop(0, rows.size(0), lambda i, t: t.at[rows[i]].add(change[i]), table)

    inputs = [np.zeros((100_000, 4)), np.array([5, 70_000, 5]), np.ones((3, 4))]
    fd = define(step, *inputs, written=0)
    fd.execute(inputs)
    assert_array_equal(np.argwhere(inputs[0][:, 0]).ravel(), [5, 70_000])
    assert inputs[0].sum() == 12 and inputs[0][5, 3] == 2
    (plan,) = (variant.plan for variant in executable_of(fd).variants)
    assert all(len(buffer.shape) < 2 or buffer.kind == "view" for buffer in plan.buffers)
    assert "elements" not in {name for k in fd.inspect(inputs).kernels for name in k.launches}


@pytest.mark.parametrize("size", [3, 700])
def test_results_that_were_swapped_are_right_and_have_memory_of_their_own(size):
    def rotate(ops, x, turns):
        def body(i, a, b, c):
            return ops.cond(i == 2, lambda: (b, a, c), lambda: (b, c, a[::-1] + c))

        a, b, c = ops.for_loop(0, turns, body, [x, x + 1, -x])
        return a, b, c, c[1:]

    fd, kept = define(rotate, x := rng.random(size), 0), []
    a, b, c = x, x + 1, -x
    for turns in range(6):
        kept += zip(fd.execute([x, turns]), (a, b, c, c[1:]), strict=True)
        a, b, c = (b, a, c) if turns == 2 else (b, c, a[::-1] + c)
    for found, wanted in kept:
        assert_array_equal(found, wanted)
        found[:] = np.nan
    assert not np.isnan(x).any()
