"""Each schedule, on both sides of every size at which a kernel changes its loops."""

import operator

import numpy as np
import pytest
from compiling import assert_close, compiled, define, numpy_softmax, randn, softmax

import fuser
from fuser.ir.sizes import known
from fuser.scheduling.cpu import presets

SHAPES = [
    *[(0, 5), (5, 0), (2, 2), (9, 3), (16, 4), (17, 5), (33, 24), (31, 25), (65, 49)],
    *[(3, 1025), (2, 4097), (70, 2049), (4100, 3), (2100, 65)],
    *[(700, 7), (600, 8), (300, 32), (90, 33), (1, 600), (600, 1), (64, 64), (64, 65), (530, 520)],
]


def norm_backward(ops, x, y):
    return x - ops.sum(x * y, [1], keepdim=True), ops.sum(x * y, [0]), ops.max(y, [0])


def column_softmax(ops, x):
    e = ops.exp(x - ops.max(x, [0], keepdim=True))
    return e / ops.sum(e, [0], keepdim=True)


def rotate(ops, x, y):
    rows, width = x.shape()
    left, right = ops.slice(x, [0, 0], [rows, 2]), ops.slice(x, [0, 2], [rows, 2**62])
    return ops.cat([right, -left], 1) * ops.reshape(y, [rows, width])


PROGRAMS = {
    "broadcast": (
        lambda o, x, y: x + o.sum(y, [0], keepdim=True),
        lambda x, y: x + y.sum(0, keepdims=True),
    ),
    "softmax": (
        lambda o, x, y: softmax(o, x),
        lambda x, y: numpy_softmax(x) if x.size else x,
    ),
    "softmax of columns": (
        lambda o, x, y: column_softmax(o, x) * y,
        lambda x, y: numpy_softmax(x.T).T * y if x.size else x,
    ),
    "everything": (lambda o, x, y: o.sum(x * x), lambda x, y: (x * x).sum()),
    "rows and columns": (
        norm_backward,
        lambda x, y: (x - (x * y).sum(1, keepdims=True), (x * y).sum(0), y.max(0, initial=-np.inf)),
    ),
    "scans": (
        lambda o, x, y: (o.cumsum(x, 0), o.cumsum(y, 1)),
        lambda x, y: (x.cumsum(0), y.cumsum(1)),
    ),
    "searches": (
        lambda o, x, y: (o.argmax(o.round(x), [1]), o.argmin(o.round(y), [0])),
        lambda x, y: (x.round().argmax(1), y.round().argmin(0)),
    ),
    "transpose": (lambda o, x, y: o.permute(x, [1, 0]) * 2.0, lambda x, y: x.T * 2),
    "cat": (rotate, lambda x, y: np.concatenate([x[:, 2:], -x[:, :2]], 1) * y),
    "flatten a transpose": (
        lambda o, x, y: o.reshape(o.permute(x, [1, 0]), [-1]) + o.reshape(y, [-1]),
        lambda x, y: x.T.ravel() + y.ravel(),
    ),
}
LAYOUTS = {
    "rows": lambda x: x,
    "columns": np.asfortranarray,
    "gaps": lambda x: np.repeat(x[::-1], 2, axis=1)[::-1, ::2],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_every_size_is_right(name, layout):
    program, reference = PROGRAMS[name]
    fd = define(program, randn(2, 2), randn(2, 2))
    for shape in [shape for shape in SHAPES[::-1] if all(shape) or name != "searches"]:
        x, y = LAYOUTS[layout](randn(*shape)), randn(*shape, seed=1)
        expected = reference(x.astype("f8"), y.astype("f8"))
        expected = expected if isinstance(expected, tuple) else (expected,)
        for actual, wanted in zip(fd.execute([x, y]), expected, strict=True):
            np.testing.assert_array_equal(np.isinf(actual), np.isinf(wanted))
            assert_close(np.nan_to_num(actual, neginf=0), np.nan_to_num(wanted, neginf=0))


@pytest.mark.parametrize("name", PROGRAMS)
def test_bits_depend_on_neither_threads_nor_alignment(name):
    fd = define(PROGRAMS[name][0], randn(2, 2), randn(2, 2))
    x, y = randn(700, 1100), randn(700, 1100, seed=1)
    shifted = np.empty(x.size + 3, x.dtype)[3:].reshape(x.shape)
    shifted[...] = x
    try:
        fuser.configure(num_threads=1)
        expected = fd.execute([x, y])
        for threads in (2, 5):
            fuser.configure(num_threads=threads)
            for actual, wanted in zip(fd.execute([shifted, y]), expected, strict=True):
                assert actual.tobytes() == wanted.tobytes()
    finally:
        fuser.configure(num_threads=None)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("shape", "dims"), [((2, 10**6), [1]), ((10**6, 2), [0]), ((1000, 1000), [0, 1])]
)
def test_long_sums_do_not_drift(shape, dims, dtype):
    x = np.full(shape, 1 / 255, dtype)
    (total,) = define(lambda ops, x: ops.sum(x, dims), x).execute([x])
    exact = float(x.flat[0].as_integer_ratio()[0] * 10**6 / x.flat[0].as_integer_ratio()[1])
    np.testing.assert_allclose(total, exact, rtol=4 * np.finfo(dtype).eps)


def test_compensation_keeps_infinities():
    x = randn(100, 5000)
    x[3, 7], x[50, 2000], x[60, 2000] = np.inf, np.inf, -np.inf
    fd = define(lambda o, x: (o.sum(x, [0]), o.sum(o.segment_set(x), [1]), o.cumsum(x, 1)), x)
    with np.errstate(invalid="ignore"):
        expected = x.sum(0, "f8"), x.sum(1, "f8"), x.cumsum(1, "f8")
    for actual, wanted in zip(fd.execute([x]), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-4)


@pytest.mark.parametrize(
    ("a", "b"),
    [((2, 2, 3, 5), (2, 1, 3, 5)), ((4, 9), (4, 1)), ((4, 9), (9,)), ((4, 1), (1, 9))],
)
@pytest.mark.parametrize("swap", [False, True])
def test_every_broadcast_takes_the_vector_path_with_alpha_on_the_right(a, b, swap):
    x, y = randn(*(b if swap else a)), randn(*(a if swap else b), seed=1)
    fd = define(lambda ops, x, y: ops.sub_alpha(x, y, 10.0), x, y)
    np.testing.assert_array_equal(fd.execute([x, y])[0], x - y * np.float32(10))
    (kernel,) = compiled(fd, x, y).kernels
    loop = kernel.schedules[0].outer.loops()[-1]
    assert loop.lanes == 8
    assert "load_f32x8(" in kernel.source


def test_a_transposed_piece_is_read_only_where_it_exists():
    a, b = randn(300, 70), randn(5, 70)
    fd = define(lambda o, a, b: o.cat([o.permute(b, [1, 0]), o.permute(a, [1, 0])], 1), a, b)
    assert "load_transposed_" not in compiled(fd, a, b).kernels[0].source
    np.testing.assert_array_equal(fd.execute([a, b])[0], np.concatenate([b.T, a.T], 1))


def test_a_load_stays_inside_the_part_of_a_loop_that_its_pad_allows():
    def program(ops, x, y):
        width = y.size(1)
        flat = ops.reshape(ops.expand(x, [x.size(0), width]), [-1])
        return ops.reshape(ops.pad(flat, [0, (y.size(0) - x.size(0)) * width]), y.shape()) + y

    # Without its guard, the load of x would run megabytes past it.
    x, y = randn(2, 1), randn(2_000_000, 5)
    (result,) = define(program, x, y).execute([x, y])
    np.testing.assert_array_equal(result, np.pad(x, [(0, len(y) - 2), (0, 0)]) + y)


def test_each_pass_over_a_gathered_row_has_its_own_loop():
    def program(ops, table, ids):
        rows = ops.gather(table, ops.broadcast_in_dim(ids, [ids.size(0), table.size(1)], [0]), 0)
        return rows - ops.sum(rows, [1], keepdim=True)

    table, ids = randn(20, 50), np.array([3, 19, 0, 3])
    (result,) = define(program, table, ids).execute([table, ids])
    assert_close(result, table[ids] - table[ids].sum(1, "f8", keepdims=True))


def test_flattening_three_strided_axes_divides_in_no_lane():
    x = randn(5, 7, 40).transpose(1, 0, 2)
    fd = define(lambda o, x, y: o.reshape(x, [-1]) + y, x, x.ravel())
    assert "i64x8" not in compiled(fd, x, x.ravel()).kernels[0].source
    np.testing.assert_array_equal(fd.execute([x, x.ravel()])[0], x.ravel() * 2)


def test_a_scan_down_short_rows_beside_an_output_of_its_outer_axes():
    def program(ops, x, y):
        scale = ops.exp(y)
        return scale, ops.cumsum(x * ops.broadcast(scale, [False, True, False]), 1)

    x, y = randn(6, 9, 3), randn(6, 3)
    scale, scanned = define(program, x, y).execute([x, y])
    assert_close(scale, np.exp(y.astype("f8")))
    assert_close(scanned, (x * np.exp(y.astype("f8"))[:, None]).cumsum(1))


@pytest.mark.parametrize("op", ["lt", "le", "gt", "ge"])
def test_a_comparison_of_iotas_cuts_the_loop(op):
    def program(ops, x):
        rows = ops.broadcast(ops.iota(x.size(0)), [False, True])
        return ops.where(getattr(ops, op)(ops.iota(x.size(1)) - 3, rows), x, -x)

    fd = define(program, randn(2, 2))
    source = compiled(fd, randn(2, 2)).kernels[0].source
    along_rows = source[source.index("elements_tasks(") : source.index("short_rows_tasks(")]
    assert "middle" in along_rows and "select" not in along_rows
    for shape in [(40, 3), (3, 40), (50, 37)]:
        x = randn(*shape)
        mask = getattr(operator, op)(np.arange(shape[1]) - 3, np.arange(shape[0])[:, None])
        np.testing.assert_array_equal(fd.execute([x])[0], np.where(mask, x, -x))


def test_a_few_long_rows_are_reduced_in_chunks():
    fd = define(lambda o, x: (o.sqrt(o.sum(x * x, [1])), o.argmax(x, [1]), x * 2.0), randn(2, 2))
    for shape in [(1, 70_001), (3, 300_000), (16, 66_000), (3, 65_535)]:
        x = randn(*shape)
        norm, position, doubled = fd.execute([x])
        assert_close(norm, np.linalg.norm(x.astype("f8"), axis=1))
        np.testing.assert_array_equal(position, x.argmax(1))
        np.testing.assert_array_equal(doubled, x * 2)
    assert "chunks" in [schedule.name for schedule in compiled(fd, x).kernels[0].schedules]


def test_a_scan_keeps_negative_zeros():
    x = np.full((2, 70), -0.0, np.float32)
    assert np.signbit(define(lambda ops, x: ops.cumsum(x, 1), x).execute([x])[0]).all()


def test_an_empty_gather_has_no_index_out_of_range():
    def program(ops, table, ids):
        return ops.index_select(table, ids, 0), ops.sum(ops.index_select(table, ids, 0), [1])

    ids = np.array([7, 9])
    rows, sums = define(program, randn(2, 2), ids).execute([randn(3, 0), ids])
    assert rows.shape == (2, 0) and sums.tolist() == [0, 0]


@pytest.mark.parametrize("name", PROGRAMS)
def test_results_large_enough_to_stream_are_right(name):
    program, reference = PROGRAMS[name]
    # An odd width leaves some rows aligned for streaming stores, and most not.
    x, y = randn(2100, 2049), randn(2100, 2049, seed=1)
    assert x.nbytes > presets.STREAMING_BYTES
    results = define(program, x, y).execute([x, y])
    expected = reference(x.astype("f8"), y.astype("f8"))
    expected = expected if isinstance(expected, tuple) else (expected,)
    for actual, wanted in zip(results, expected, strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
def test_a_search_finds_the_first_of_equals_in_any_block(dtype, monkeypatch, tmp_path):
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(presets, "SEARCH_BLOCK", 64)
    worst, best = (-(2**31), 7) if dtype is np.int32 else (-np.inf, np.nan)
    fd = define(lambda ops, x: ops.argmax(x, [1]), np.zeros((2, 2), dtype))
    for width in (5, 31, 200):
        x = np.full((width + 1, width), worst, dtype)
        x[np.triu_indices(width)] = best
        assert fd.execute([x])[0].tolist() == [*range(width), 0]


@pytest.mark.parametrize("shape", [(40, 3), (70, 100), (33, 5000), (3000, 40)])
def test_reductions_transpose_what_lies_across_their_rows(shape):
    def program(ops, x, y):
        products = [ops.segment_set(x) * ops.permute(y, [1, 0]) for _ in range(3)]
        return softmax(ops, products[0]), ops.sum(products[1]), ops.sum(products[2], [0])

    x, y = randn(*shape), randn(*shape[::-1], seed=1)
    product = x.astype("f8") * y.T
    expected = numpy_softmax(product), product.sum(), product.sum(0)
    for actual, wanted in zip(define(program, x, y).execute([x, y]), expected, strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize("dims", [[1], [0], [0, 1]])
def test_no_reduction_gathers_a_transposed_operand(dims):
    x, y = randn(70, 100), randn(100, 70)
    fd = define(lambda ops, x, y: ops.sum(x * ops.permute(y, [1, 0]), dims), x, y)
    source = compiled(fd, x, y).kernels[0].source
    usual = source[source.index("static int32_t") :].split("\n}\n")[0]
    assert "load_transposed_f32(" in usual and "load_strided" not in usual


@pytest.mark.parametrize("shape", [(10**6, 3), (3, 10**6)])
def test_long_scans_do_not_drift(shape):
    x, axis = np.full(shape, 1 / 255, np.float32), int(np.argmax(shape))
    (scanned,) = define(lambda ops, x: ops.cumsum(x, axis), x).execute([x])
    np.testing.assert_allclose(scanned, x.cumsum(axis, "f8"), rtol=8 * np.finfo("f4").eps)


@pytest.mark.parametrize(("rows", "launches"), [(5, 1), (32, 1), (33, 5), (900, 5)])
def test_passes_over_short_columns_are_one_launch(rows, launches):
    x = randn(rows, 300)
    (kernel,) = define(column_softmax, x).inspect([x]).kernels
    assert len(kernel.launches) == launches


@pytest.mark.parametrize("shape", [[2, 70_000], [-1, -1]])
def test_threads_share_a_few_long_rows(shape):
    x = randn(2, 70_000)
    with fuser.FusionDefinition() as fd:
        fd.add_output(softmax(fd.ops, fd.define_tensor(shape=shape, contiguity=True)))
    assert_close(fd.execute([x])[0], numpy_softmax(x.astype("f8")))
    *reductions, last = (kernel.schedule.split()[0] for kernel in fd.inspect([x]).kernels)
    assert (reductions, last) == (["chunks", "chunks"], "elements")
    if shape[0] == -1:
        rows = x.reshape(200, -1)
        assert len(fd.inspect([rows]).kernels) == 1
        assert_close(fd.execute([rows])[0], numpy_softmax(rows.astype("f8")))
        exec(fd.inspect([rows]).kernels[0].code, {"fd": fd})
        with pytest.raises(fuser.ScheduleError, match="Sizes decide which kernels the reduction"):
            fd.execute([x])


@pytest.mark.parametrize("pieces", [2, 3])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8, np.complex64])
def test_a_stack_along_the_last_axis_tests_nothing(pieces, dtype):
    stack = fuser.jit(lambda *arrays: np.stack(arrays, -1))
    arrays = [(9 * randn(5, 37, seed=seed)).astype(dtype) for seed in range(pieces)]
    np.testing.assert_array_equal(stack(*arrays), np.stack(arrays, -1))
    source = stack.inspect(*arrays).kernels[0].source
    assert " ? " not in source[source.index("static int32_t") :]


def test_lanes_pass_over_axes_that_are_known_to_be_short():
    with fuser.FusionDefinition() as fd:
        a = fd.define_tensor(shape=[-1, 3, 4, 1], contiguity=True)
        b = fd.define_tensor(shape=[-1, 1, 4, 2], contiguity=True)
        fd.add_output(fd.ops.segment_set(a) + b)
        c = fd.define_tensor(shape=[-1, 3, 2, 4], contiguity=True)
        fd.add_output(fd.ops.sum(c * fd.ops.permute(b, [0, 1, 3, 2]), [3]))
    arrays = a, b, c = randn(75, 3, 4, 1), randn(75, 1, 4, 2, seed=1), randn(75, 3, 2, 4, seed=2)
    total, products = fd.execute(list(arrays))
    np.testing.assert_array_equal(total, a + b)
    assert_close(products, (c.astype("f8") * b.transpose(0, 1, 3, 2)).sum(3))
    for kernel in compiled(fd, *arrays).kernels[1:]:
        (schedule,) = kernel.schedules
        assert "tile" in schedule.outer.labels.values()
        assert known(schedule.outer.loops()[-2].axis.extent) in (2, 4)


@pytest.mark.parametrize("dim", [0, 1])
def test_a_search_beside_a_sum_counts_from_the_start_of_its_axis(dim):
    fd = define(lambda ops, x: (ops.sum(x, [dim]), ops.argmax(x, [dim])), randn(2, 2))
    for shape in [(100, 20), (1000, 3), (20, 3000)]:
        x = randn(*shape)
        total, position = fd.execute([x])
        assert_close(total, x.sum(dim, "f8"))
        np.testing.assert_array_equal(position, x.argmax(dim))
