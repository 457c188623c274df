"""Each schedule, on both sides of every size at which a kernel changes its loops."""

import numpy as np
import pytest
from compiling import assert_close, compiled, define, numpy_softmax, randn, softmax

import fuser

SHAPES = [
    *[(0, 5), (5, 0), (2, 2), (9, 3), (16, 4), (17, 5), (33, 24), (31, 25), (65, 49)],
    *[(3, 1025), (2, 4097), (70, 2049), (4100, 3), (2100, 65)],
]


def norm_backward(ops, x, y):
    return x - ops.sum(x * y, [1], keepdim=True), ops.sum(x * y, [0]), ops.max(y, [0])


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
    "everything": (lambda o, x, y: o.sum(x * x), lambda x, y: (x * x).sum()),
    "rows and columns": (
        norm_backward,
        lambda x, y: (x - (x * y).sum(1, keepdims=True), (x * y).sum(0), y.max(0, initial=-np.inf)),
    ),
    "scans": (
        lambda o, x, y: (o.cumsum(x, 0), o.cumsum(y, 1)),
        lambda x, y: (x.cumsum(0), y.cumsum(1)),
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
    for shape in SHAPES[::-1]:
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
