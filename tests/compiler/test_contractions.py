"""Contractions run as tiles of registers, with what is around them in the same kernel."""

import numpy as np
import pytest
from compiling import assert_close, compiled, define, randn, softmax

import fuser
from fuser import DataType, settings
from fuser.errors import ScheduleError
from fuser.executable import describe
from fuser.frontends.dsl.definition import fusion_of
from fuser.pipeline import compile_fusion
from fuser.scheduling.language.calls import Axis
from fuser.targets import Cpu, Gpu


def wide(*arrays):
    return [each.astype(np.float64) for each in arrays]


def temporaries(compilation):
    return [each for each in compilation.plan.buffers if each.kind == "temporary"]


def dense_layer(ops, x, w, bias, residual):
    return ops.tanh(ops.linear(x, w, bias)) + residual


@pytest.mark.parametrize("sizes", [(2, 67, 530, 200), (3, 200, 40, 13), (1, 5, 300, 500)])
def test_a_layer_is_one_kernel(sizes):
    batch, rows, depth, columns = sizes
    inputs = randn(batch, rows, depth), randn(columns, depth) / 30, randn(columns)
    x, w, bias, residual = inputs = [*inputs, randn(batch, rows, columns)]
    fd = define(dense_layer, *inputs)
    compilation = compiled(fd, *inputs)
    assert len(compilation.steps) == 1 and not temporaries(compilation)
    assert "fma_f32x8(" in compilation.kernels[0].source
    x, w = wide(x, w)
    assert_close(fd.execute(inputs)[0], np.tanh(x @ w.T + bias) + residual)


def test_attention_stores_no_scores():
    def attention(ops, q, k, v, bias):
        return softmax(ops, q @ ops.permute(k, [0, 2, 1]) + bias) @ v

    inputs = [randn(4, 150, 24), randn(4, 333, 24) / 4, randn(4, 333, 20), randn(150, 333)]
    inputs[3][:, 7] = -np.inf
    fd = define(attention, *inputs)
    compilation = compiled(fd, *inputs)
    assert len(compilation.steps) == 1 and not temporaries(compilation)
    q, k, v, bias = wide(*inputs)
    weights = np.exp(q @ k.mT + bias)
    assert_close(fd.execute(inputs)[0], weights / weights.sum(-1, keepdims=True) @ v)


def test_any_term_and_any_reduction_are_tiled():
    def program(ops, x, y):
        nearest = ops.argmin(ops.sum(ops.abs(x[:, None] - y[None]), [2]), 1)
        return nearest, ops.min(x[:, None] + y[None], [2])

    x, y = np.rint(randn(600, 9) * 9), np.rint(randn(21, 9) * 9)
    fd = define(program, x, y)
    assert all(kernel.segment.group.products for kernel in compiled(fd, x, y).kernels)
    nearest, lightest = fd.execute([x, y])
    np.testing.assert_array_equal(nearest, abs(x[:, None] - y).sum(2).argmin(1))
    np.testing.assert_array_equal(lightest, (x[:, None] + y).min(2))


def test_a_deep_product_keeps_its_digits():
    x, y = np.full((512, 60_000), 0.1, np.float32), np.full((60_000, 64), 0.7, np.float32)
    fd = define(lambda ops, x, y: ops.neg(x @ y), x, y)
    assert compiled(fd, x, y).kernels[0].segment.group.products
    assert_close(fd.execute([x, y])[0], np.full((512, 64), -4200.0), 5e-6)


def test_a_large_plain_product_stays_a_call():
    x = randn(300, 300)
    assert not compiled(define(lambda ops, x, y: x @ y, x, x), x, x).kernels


@pytest.mark.parametrize("target", [Cpu("avx2"), Gpu()], ids=["c", "cuda"])
def test_one_row_widens_its_weights_as_it_reads_them(target):
    x, w, scales = randn(1, 300), (randn(70, 300) * 30).astype(np.int8), randn(70)
    fd = define(
        lambda ops, x, w, s: ops.linear(x, ops.cast(w, DataType.Float)) * s, randn(2, 2), w, scales
    )
    compilation = compile_fusion(
        fusion_of(fd), describe([x, w, scales]), target, settings.options()
    )
    assert len(compilation.steps) == len(compilation.kernels) == 1
    for rows in (x, randn(5, 300)):
        assert_close(fd.execute([rows, w, scales])[0], wide(rows)[0] @ w.T * scales)


def test_sizes_of_one_class_share_a_kernel():
    fd = define(lambda ops, x, y: ops.relu(x @ y), randn(2, 2), randn(2, 2))
    counts = set()
    for rows, depth, columns in (300, 20, 400), (1000, 700, 320), (257, 64, 512):
        x, y = randn(rows, depth), randn(depth, columns)
        assert_close(fd.execute([x, y])[0], np.maximum(wide(x)[0] @ y, 0))
        counts.add(fuser.stats().compilations)
    assert len(counts) == 1


def test_small_matrices_get_a_kernel_for_their_sizes():
    fd = define(lambda ops, x, y: x @ y, randn(2, 2, 2), randn(2, 2, 2))
    for size in (3, 4):
        x, y = randn(101, size, 2), randn(101, 2, size)
        assert compiled(fd, x, y).kernels
        assert_close(fd.execute([x, y])[0], wide(x)[0] @ y)
    with pytest.raises(fuser.errors.InputError, match="axes to sum over have sizes 2 and 3"):
        fd.execute([randn(101, 3, 2), randn(101, 3, 3)])


def test_sizes_that_disagree_are_named_though_a_kernel_would_fix_them():
    x = randn(100, 3, 4)
    with pytest.raises(fuser.errors.InputError, match="axes to sum over have sizes 4 and 3"):
        define(lambda ops, x: x @ x, x).execute([x])
    with fuser.FusionDefinition() as fd:
        fd.add_output(fd.ops.linear(*map(fd.define_tensor, ([-1, -1], [-1, -1], [5]))))
    with pytest.raises(fuser.errors.InputError, match="bias has size 5, but the weight has 4 rows"):
        fd.execute([randn(2000, 3), randn(4, 3), randn(5)])


def test_a_long_matrix_of_short_rows_needs_no_tiles():
    x, rotation = randn(2001, 3), randn(3, 3)
    fd = define(lambda ops, x, y: x @ y, x, rotation)
    assert not compiled(fd, x, rotation).kernels[0].segment.group.products
    assert_close(fd.execute([x, rotation])[0], wide(x)[0] @ rotation)


def test_a_batch_axis_of_one_stretches():
    jitted = fuser.jit(lambda x, y: np.maximum(x @ y, 0))
    for ours, theirs in ((2, 3), (2, 1)), ((1, 3), (2, 1)), ((2, 3), (2, 3)), ((1, 1), (2, 3)):
        x, y = randn(*ours, 13, 9), randn(*theirs, 9, 20)
        assert jitted.inspect(x, y).kernels[0].schedule.startswith("bands")
        assert_close(jitted(x, y), np.maximum(wide(x)[0] @ y, 0))
    with pytest.raises(ValueError, match="could not be broadcast"):
        jitted(randn(2, 3, 13, 9), randn(2, 2, 9, 20))


def test_a_lone_term_of_minus_zero_gives_zero():
    x, y = np.full((2000, 1), -0.0, np.float32), np.ones((1, 2), np.float32)
    assert not np.signbit(define(lambda ops, x, y: x @ y, x, y).execute([x, y])[0]).any()


def test_a_product_may_replace_its_own_operand():
    with fuser.FusionDefinition() as fd:
        x, y = fd.define_tensor([-1, -1]), fd.define_tensor([-1, -1])
        fd.add_output(x + x @ y, x)
    x, y = randn(500, 90), randn(90, 90)
    expected = x + wide(x)[0] @ y
    fd.execute([x, y])
    assert_close(x, expected)


@pytest.mark.parametrize(
    ("primitive", "change", "message"),
    [
        ("store", None, "nest 5 computes nothing"),
        ("compute", {"by": (Axis(4),)}, "needs room for it"),
        ("compute", {"nest": 2}, "already has nests"),
        ("unroll", {"axis": Axis(3)}, "is no loop"),
        ("cache", {"reader": None}, "has no axes of its own"),
    ],
)
def test_an_illegal_tree_is_refused(primitive, change, message):
    x, y = randn(300, 300), randn(300, 400)
    fd = define(lambda ops, x, y: ops.relu(x @ y), x, y)
    script = list(compiled(fd, x, y).kernels[0].schedules[0].calls)
    at = next(n for n, call in enumerate(script) if call.primitive == primitive)
    script[at : at + 1] = [script[at].changed(**change)] if change else []
    given = fusion_of(fd), describe([x, y]), Cpu("avx2"), settings.options()
    with pytest.raises(ScheduleError, match=message):
        compile_fusion(*given, scripts={0: tuple(script)})


@pytest.mark.parametrize(("printed", "given"), [(128, 1), (1, 128), (128, 0)])
def test_a_pasted_schedule_at_sizes_of_another_class_names_the_product(printed, given):
    first, second = ([randn(rows, 96), randn(96, 128)] for rows in (printed, given))
    fd = define(lambda ops, x, w: ops.relu(x @ w), randn(2, 2), randn(2, 2))
    exec(fd.inspect(first).kernels[0].code, {"fd": fd})
    cause = r"<string>:\d+: .*\nSizes decide which kernels the product at .*contractions.py:\d+ "
    with pytest.raises(ScheduleError, match=cause):
        fd.execute(second)
    assert fd.inspect(first).kernels
