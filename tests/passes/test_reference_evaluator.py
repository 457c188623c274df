"""The evaluator is the oracle of other tests, so it is held against plain NumPy here."""

import numpy as np
import pytest

from fuser import DataType, FusionDefinition
from fuser.errors import InputError
from fuser.frontends.dsl.definition import fusion_of
from fuser.ir.reference import evaluate
from tests.passes.support import ramp

X = np.array([[3, -1, 3, 0], [2, 7, -5, 7], [1, 1, 4, -2]], np.float32)
INDEX = np.array([[2, 2], [0, 3], [1, 0]])


def run(function, *inputs):
    with FusionDefinition() as fd:
        tensors = [fd.define_tensor([-1] * x.ndim, dtype=DataType(x.dtype.name)) for x in inputs]
        fd.add_output(function(fd.ops, *tensors))
    return evaluate(fusion_of(fd), inputs)[0]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda o, x, i: o.reshape(o.permute(x, [1, 0]), [2, -1]), X.T.reshape(2, -1)),
        (lambda o, x, i: x[::-1, 1::2], X[::-1, 1::2]),
        (
            lambda o, x, i: o.pad(x, [-1, 2, 1, 0], 9.0),
            np.pad(X[:, 1:], [(1, 0), (0, 2)], constant_values=9),
        ),
        (lambda o, x, i: o.cat([x, x[:, :0], x[:, :1]], 1), np.hstack([X, X[:, :1]])),
        (lambda o, x, i: x[:1] * x, X[:1] * X),
        (lambda o, x, i: o.gather(x, i, 1), np.take_along_axis(X, INDEX, 1)),
        (
            lambda o, x, i: o.scatter(x, i, x * 10, 1),
            np.float32([[3, -1, -10, 0], [20, 7, -5, 70], [10, 10, 4, -2]]),
        ),
        (
            lambda o, x, i: o.index_put_accumulate(x, i[0], x[:2]),
            np.stack([X[0], X[1], X.sum(0)]),
        ),
        (lambda o, x, i: o.argmax(o.permute(x, [1, 0])), X.T.argmax()),
        (lambda o, x, i: o.max(x[:, :0], [1]), np.full(3, -np.inf, np.float32)),
        (lambda o, x, i: o.cummin(x, 1), np.minimum.accumulate(X, 1)),
        (lambda o, x, i: o.argsort(x, 1, descending=True), np.argsort(-X, 1, kind="stable")),
        (lambda o, x, i: o.linear(x, x, x[:, 0]), X @ X.T + X[:, 0]),
    ],
)
def test_ops(function, expected):
    np.testing.assert_array_equal(run(function, X, INDEX), expected, strict=True)


def test_a_long_sum_does_not_drift():
    total = run(lambda o, x: o.sum(x, [0]), np.full((10**6, 2), 1 / 255, np.float32))
    np.testing.assert_allclose(total, 3921.569, rtol=2e-7)


@pytest.mark.parametrize("index", [4, -1])
def test_an_index_out_of_range_is_refused(index):
    with pytest.raises(InputError, match=f"index {index} of gather is out of range"):
        run(lambda o, x, i: o.gather(x, i, 1), X, np.full((3, 1), index))


def test_sizes_that_disagree_are_refused_before_any_pass_has_run():
    with pytest.raises(InputError, match="axis 0 of T1 has size 1, but add needs 3"):
        run(lambda o, x, y: x + y, ramp(3), ramp(1))


def test_every_reader_sees_what_an_input_held_before_a_write():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        fd.add_output(x[::-1], x)
        fd.add_output(x + 1)
    memory = ramp(6)
    (result,) = evaluate(fusion_of(fd), [memory[::2]])
    assert (result.tolist(), memory.tolist()) == ([1, 3, 5], [4, 1, 2, 3, 0, 5])
