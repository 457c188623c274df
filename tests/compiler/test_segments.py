"""What fuses, what is cut and why, and that either way the result is right."""

import numpy as np
import pytest
from compiling import assert_close, compiled, define, numpy_softmax, randn, softmax

from fuser import FusionDefinition
from fuser.segmentation.groups import MAX_KERNEL_OPS

X, Y = randn(45, 45), randn(45, 45, seed=1)


def transposed_sum(ops, x, y):
    both = ops.exp(x) * y
    return both + ops.permute(both, [1, 0])


def rows_and_columns(ops, x, y):
    product = ops.tanh(x) * y
    return product - ops.sum(product, [1], keepdim=True), ops.sum(product, [0]) * 2.0


def through_a_matmul(ops, x, y):
    hidden = ops.tanh(x + y)
    return hidden + ops.matmul(hidden, y)


def row_sums_as_columns(ops, x, y):
    return x - ops.broadcast(ops.sum(x, [1]), [True, False])


CASES = {
    "x + x.T": (lambda o, x, y: x + o.permute(x, [1, 0]), lambda x, y: x + x.T, 1, None),
    "two outputs": (lambda o, x, y: (x + y, x * y), lambda x, y: (x + y, x * y), 1, None),
    "reshaped softmax": (
        lambda o, x, y: o.reshape(softmax(o, x), [-1]),
        lambda x, y: numpy_softmax(x).ravel(),
        1,
        None,
    ),
    "rows and columns": (
        rows_and_columns,
        lambda x, y: ((p := np.tanh(x) * y) - p.sum(1, keepdims=True), p.sum(0) * 2),
        1,
        None,
    ),
    "scan with neighbours": (
        lambda o, x, y: o.cumsum(x * y, 1) + y,
        lambda x, y: np.cumsum(x * y, 1) + y,
        1,
        None,
    ),
    "costly value transposed": (
        transposed_sum,
        lambda x, y: np.exp(x) * y + (np.exp(x) * y).T,
        2,
        "other turns of the outer loop",
    ),
    "same size, other loop": (
        row_sums_as_columns,
        lambda x, y: x - x.sum(1)[None],
        2,
        "run across the memory",
    ),
    "column mean": (
        lambda o, x, y: x - o.sum(x, [0], keepdim=True),
        lambda x, y: x - x.sum(0),
        1,
        None,
    ),
    "mean of everything": (
        lambda o, x, y: x - o.sum(x, [0, 1], keepdim=True),
        lambda x, y: x - x.sum(),
        2,
        "only after every row",
    ),
    "segment_set": (lambda o, x, y: o.segment_set(x + y) * y, lambda x, y: (x + y) * y, 2, "asks"),
    "around a matmul": (
        through_a_matmul,
        lambda x, y: np.tanh(x + y) + np.tanh(x + y) @ y,
        2,
        "passes through another kernel",
    ),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.usefixtures("library_products")
def test_kernel_counts_reasons_and_results(name):
    program, reference, kernels, reason = CASES[name]
    fd = define(program, X, Y)
    compilation = compiled(fd, X, Y)
    assert len(compilation.kernels) == kernels
    reasons = [cut.reason for cut in compilation.cuts]
    assert any(reason in each for each in reasons) if reason else not reasons
    expected = reference(X.astype("f8"), Y.astype("f8"))
    expected = expected if isinstance(expected, tuple) else (expected,)
    for actual, wanted in zip(fd.execute([X, Y]), expected, strict=True):
        assert_close(actual, wanted)


def test_a_fused_kernel_needs_no_temporary_and_one_row_of_scratch():
    compilation = compiled(define(softmax, X), X)
    assert [buffer.kind for buffer in compilation.plan.buffers] == ["argument", "result"]
    (kernel,) = compilation.kernels
    assert [memory.name for memory, _ in kernel.lowered[0].routine.scratch] == ["T4_row"]


def test_a_view_of_an_input_costs_no_kernel():
    fd = define(lambda ops, x: ops.permute(ops.slice(x, [1, 2], [9, 7]), [1, 0]), X)
    assert not compiled(fd, X).kernels
    (view,) = fd.execute([X])
    assert np.shares_memory(view, X)
    np.testing.assert_array_equal(view, X[1:9, 2:7].T)


@pytest.mark.usefixtures("library_products")
def test_a_matmul_reads_strided_views_and_writes_its_result_in_place():
    fd = define(lambda o, x, y: o.reshape(o.matmul(o.permute(x, [1, 0]), y), [-1]), X, Y)
    assert not compiled(fd, X, Y).kernels
    assert_close(fd.execute([X, Y])[0], (X.T.astype("f8") @ Y).ravel())


def test_a_long_formula_with_shared_terms_is_one_kernel():
    def formula(ops, x):
        terms = [x, x * x]
        for n in range(120):
            terms.append(ops.abs(terms[-1] - terms[n // 2]) * 0.5)
        return terms[-1]

    fd = define(formula, X)
    assert len(compiled(fd, X).kernels) == 1
    np.testing.assert_array_equal(fd.execute([X])[0], formula(np, X))


def test_a_long_chain_of_costly_ops_is_cut_sooner():
    def chain(ops, x):
        for _ in range(400):
            x = ops.tanh(x)
        return x

    assert len(compiled(define(chain, X), X).kernels) == 2


def test_a_long_chain_is_cut_into_kernels_that_compile_once():
    def chain(ops, x):
        for _ in range(1500):
            x = ops.abs(x - 0.5)
        return x

    fd = define(chain, X)
    compilation = compiled(fd, X)
    assert 3000 / MAX_KERNEL_OPS <= len(compilation.kernels) <= 2 * 3000 / MAX_KERNEL_OPS
    assert len(compilation.plan.sources) <= 4
    expected = X
    for _ in range(1500):
        expected = np.abs(expected - np.float32(0.5))
    np.testing.assert_array_equal(fd.execute([X])[0], expected)


def test_ten_chained_stencils_give_source_of_ordinary_size():
    def stencils(ops, x):
        for _ in range(10):
            shifts = [[1, -1, 0, 0], [-1, 1, 0, 0], [0, 0, 1, -1], [0, 0, -1, 1]]
            left, right, up, down = (ops.pad(x, widths) for widths in shifts)
            x = (left + right + up + down) * 0.25
        return x

    fd = define(stencils, X)
    assert max(kernel.source.count("\n") for kernel in compiled(fd, X).kernels) < 400
    expected = X.astype("f8")
    for _ in range(10):
        p = np.pad(expected, 1)
        expected = (p[1:-1, :-2] + p[1:-1, 2:] + p[:-2, 1:-1] + p[2:, 1:-1]) / 4
    assert_close(fd.execute([X])[0], expected)


def test_twenty_reshapes_and_permutes_give_source_of_ordinary_size():
    def shuffles(ops, x):
        a, b, c = x.shape()
        for _ in range(20):
            x = ops.reshape(ops.permute(x, [2, 0, 1]), [a, b, c])
        return x + 1.0

    x = randn(3, 5, 14)
    fd = define(shuffles, x)
    assert sum(source.text.count("\n") for source in compiled(fd, x).plan.sources) < 1200
    expected = x
    for _ in range(20):
        expected = expected.transpose(2, 0, 1).reshape(x.shape)
    np.testing.assert_array_equal(fd.execute([x])[0], expected + 1)


def in_place_update(program):
    with FusionDefinition() as fd:
        x, y = fd.define_tensor([-1, -1]), fd.define_tensor([-1, -1])
        fd.add_output(program(fd.ops, x, y), x)
    return fd


def test_an_elementwise_update_goes_straight_into_its_input():
    fd = in_place_update(lambda ops, x, y: x + y)
    x = X.copy()
    assert all(buffer.kind == "argument" for buffer in compiled(fd, x, Y).plan.buffers)
    fd.execute([x, Y])
    np.testing.assert_array_equal(x, X + Y)


def test_an_update_sees_old_contents_through_an_overlapping_input():
    fd = in_place_update(lambda ops, x, y: x + y)
    for make in (lambda x: Y, lambda x: x.T, lambda x: x[::-1]):
        x = X.copy()
        expected = x + make(x)
        fd.execute([x, make(x)])
        np.testing.assert_array_equal(x, expected)


def test_an_update_that_reads_its_input_elsewhere_sees_old_contents():
    x = X.copy()
    in_place_update(lambda ops, x, y: ops.permute(x, [1, 0]) + softmax(ops, x)).execute([x, Y])
    assert_close(x, X.T + numpy_softmax(X.astype("f8")))


@pytest.mark.parametrize("dim", [0, 1])
def test_a_long_cat_is_stored_piece_by_piece_by_kernels_that_compile_once(dim):
    pieces = [randn(*[(n % 7, 9), (9, n % 7)][dim], seed=n) for n in range(40)]
    fd = define(lambda o, *xs: o.cat([x * 2.0 for x in xs], dim) + 1.0, *[X] * len(pieces))
    assert len(compiled(fd, *pieces).plan.sources) <= 8
    np.testing.assert_array_equal(fd.execute(pieces)[0], np.concatenate(pieces, dim) * 2 + 1)


def test_chained_appends_nest_no_deeper_than_a_few_tests():
    def append(ops, x, y):
        for _ in range(40):
            x = ops.cat([x, y], 0)
        return x

    fd = define(append, X, Y)
    assert sum(source.text.count("\n") for source in compiled(fd, X, Y).plan.sources) < 1500
    np.testing.assert_array_equal(fd.execute([X, Y])[0], np.concatenate([X] + [Y] * 40))


def test_a_result_is_stored_through_a_squeeze_of_run_time_axes():
    fd = define(lambda ops, x: ops.reshape(ops.sum(x, [0]), []), randn(2, 2, 2))
    x = randn(5, 1, 1)
    assert_close(fd.execute([x])[0], x.sum(dtype="f8"))


@pytest.mark.parametrize("length", [3, 777, 20_000])
def test_one_row_of_fixed_length_is_one_launch(length):
    with FusionDefinition() as fd:
        fd.add_output(softmax(fd.ops, fd.define_tensor([1, length])))
    x = randn(1, length)
    assert len(compiled(fd, x).plan.steps) == 1
    assert_close(fd.execute([x])[0], numpy_softmax(x.astype("f8")))


@pytest.mark.parametrize(("columns", "kernels"), [(1, 1), (45, 2)])
def test_a_costly_source_of_a_gather_is_stored_unless_few_read_it(columns, kernels):
    index = np.random.default_rng(0).integers(0, 45, (45, columns))
    fd = define(lambda ops, x, i: ops.take_along_axis(ops.tanh(ops.exp(x)), i, 1), X, index)
    assert len(compiled(fd, X, index).kernels) == kernels
    expected = np.take_along_axis(np.tanh(np.exp(X.astype("f8"))), index, 1)
    assert_close(fd.execute([X, index])[0], expected)


def test_a_returned_view_shows_the_old_contents_of_an_input_that_overlaps_a_written_one():
    with FusionDefinition() as fd:
        x, y = fd.define_tensor([-1, -1]), fd.define_tensor([-1, -1])
        fd.add_output(x + 1.0, x)
        fd.add_output(fd.ops.permute(y, [1, 0]))
        fd.add_output(y)
    for overlaps in (False, True, False):
        x = X.copy()
        y = x if overlaps else X.copy()
        view, same = fd.execute([x, y])
        np.testing.assert_array_equal([x, view, same], [X + 1, X.T, X])
        assert np.shares_memory(view, y) != overlaps
