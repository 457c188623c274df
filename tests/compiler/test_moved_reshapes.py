"""A reshape beside a reduction cuts no kernel, and one after a permute costs no division."""

import numpy as np
import pytest
from compiling import assert_close, compiled, define, numpy_softmax, randn, softmax

from fuser.ir.nodes import RESHAPE


def standardised(ops, x, dims):
    variance, mean = ops.var_mean(x, dims, 0, keepdim=True)
    return (x - mean) * ops.rsqrt(variance + 1e-5)


def flat_group_norm(ops, x, scale):
    y = standardised(ops, ops.reshape(x, [x.size(0), 4, -1]), [2])
    return ops.silu(ops.reshape(y, x.shape()) * scale[:, None, None] + x)


def split_group_norm(ops, x, scale):
    n, c, h, w = x.shape()
    y = standardised(ops, ops.reshape(x, [n, 4, c // 4, h, w]), [2, 3, 4])
    return ops.silu(ops.reshape(y, x.shape()) * scale[:, None, None] + x)


def numpy_group_norm(x, scale):
    y = x.reshape(len(x), 4, -1)
    y = (y - y.mean(2, keepdims=True)) / np.sqrt(y.var(2, keepdims=True) + 1e-5)
    y = y.reshape(x.shape) * scale[:, None, None] + x
    return y / (1 + np.exp(-y))


def flattened_softmax(ops, x, bias):
    h = ops.tanh(x + bias[:, None, None])
    return h, ops.reshape(softmax(ops, ops.reshape(h, [-1, x.size(3)])), x.shape()) + h


def head_norm(ops, x, scale):
    heads = ops.reshape(ops.tanh(x), [*x.shape()[:3], 2, -1])
    heads = heads * ops.rsqrt(ops.mean(heads * heads, [4], keepdim=True) + 1e-5)
    return ops.reshape(heads, x.shape()) * scale[:, None, None]


def numpy_head_norm(x, scale):
    heads = np.tanh(x).reshape(*x.shape[:3], 2, -1)
    heads = heads / np.sqrt((heads**2).mean(4, keepdims=True) + 1e-5)
    return heads.reshape(x.shape) * scale[:, None, None]


def two_reductions(ops, x, _):
    rows = softmax(ops, ops.reshape(x, [-1, x.size(3)]))
    return softmax(ops, ops.reshape(rows, x.shape()) + x)


def column_sums(ops, x, _):
    y = softmax(ops, x)
    return y, ops.sum(ops.reshape(y, [-1, x.size(3)]), [0])


def reshaped_twice(ops, x, scale):
    y = flat_group_norm(ops, x, scale)
    return ops.reshape(y, [x.size(0), -1]) * 2.0


def reshaped_statistics(ops, x, _):
    top = ops.max(ops.reshape(x, [x.size(0) * x.size(1) * x.size(2), x.size(3)]), [1])
    return x - ops.reshape(top, [*x.shape()[:3], 1])


CASES = {
    flat_group_norm: numpy_group_norm,
    split_group_norm: numpy_group_norm,
    flattened_softmax: lambda x, b: ((h := np.tanh(x + b[:, None, None])), numpy_softmax(h) + h),
    head_norm: numpy_head_norm,
    two_reductions: lambda x, _: numpy_softmax(numpy_softmax(x) + x),
    column_sums: lambda x, _: ((y := numpy_softmax(x)), y.sum((0, 1, 2))),
    reshaped_twice: lambda x, s: numpy_group_norm(x, s).reshape(len(x), -1) * 2,
    reshaped_statistics: lambda x, _: x - x.max(3, keepdims=True),
}


@pytest.mark.parametrize("program", CASES)
def test_it_is_one_kernel_and_right_at_every_size(program):
    fd = define(program, randn(3, 8, 5, 14), randn(8))
    compilation = compiled(fd, randn(3, 8, 5, 14), randn(8))
    assert [cut.reason for cut in compilation.cuts] == []
    assert len(compilation.kernels) == 1
    for shape in (3, 8, 5, 14), (1, 12, 1, 2), (2, 4, 3, 66):
        x, vector = randn(*shape), randn(shape[1])
        expected = CASES[program](x.astype("f8"), vector.astype("f8"))
        expected = expected if isinstance(expected, tuple) else (expected,)
        for actual, wanted in zip(fd.execute([x, vector]), expected, strict=True):
            assert_close(actual, wanted, 1e-5)


def test_a_moved_op_reads_an_input_of_any_strides():
    x, scale = randn(14, 5, 8, 3).T, randn(16)[::-2]
    (y,) = define(flat_group_norm, x, scale).execute([x, scale])
    assert_close(y, numpy_group_norm(x.astype("f8"), scale), 1e-5)


def test_the_parts_of_an_empty_reshape_need_not_match():
    def program(ops, x, y):
        rows = ops.reshape(x - ops.sum(x, [1, 2], keepdim=True), y.shape())
        rows = ops.reshape(rows, [x.size(0), y.size(1)])
        return ops.sum(rows, [0]) + 1.0

    fd = define(program, randn(2, 3, 4), randn(2, 12))
    (total,) = fd.execute([randn(0, 3, 4), randn(0, 50)])
    np.testing.assert_array_equal(total, np.ones(50))


@pytest.mark.parametrize(
    ("program", "reference"),
    [
        (lambda o, x: o.reshape(o.permute(x, [1, 0]), [-1]), lambda x: x.T.ravel()),
        (lambda o, x: o.reshape(o.permute(x, [1, 0]), [-1]) * 2.0, lambda x: x.T.ravel() * 2),
        (
            lambda o, x: o.reshape(o.expand(x[:, :, None], [-1, -1, 3]), [x.size(0), -1]) + 1.0,
            lambda x: np.repeat(x, 3, 1) + 1,
        ),
        (
            lambda o, x: o.reshape(o.permute(x, [1, 0]), [-1]) @ o.reshape(x, [-1]),
            lambda x: x.T.ravel() @ x.ravel(),
        ),
    ],
)
@pytest.mark.usefixtures("library_products")
def test_a_merge_is_stored_through_and_not_read_through(program, reference):
    x = randn(19, 37)
    fd = define(program, x)
    (kernel,) = compiled(fd, x).kernels
    assert all(tensor.ndim >= 2 and tensor.op != RESHAPE for tensor in kernel.segment.outputs)
    assert_close(fd.execute([x])[0], reference(x.astype("f8")), 1e-5)
