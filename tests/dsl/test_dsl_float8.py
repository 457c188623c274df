"""The float8 types, which are cast and moved about. ml_dtypes is the reference."""

import numpy as np
import pytest

from fuser import DataType, FusionDefinition
from fuser.errors import DefinitionError

pytestmark = [
    pytest.mark.parametrize("dtype", [DataType.Float8_e4m3fn, DataType.Float8_e5m2], ids=str),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


def every(dtype):
    return np.arange(256, dtype=np.uint8).view(dtype.numpy)


def assert_same(actual, expected):
    assert actual.dtype == expected.dtype
    actual, expected = actual.astype(float), expected.astype(float)
    np.testing.assert_array_equal(actual, expected)
    assert (np.signbit(actual) == np.signbit(expected))[expected == 0].all()


def test_casts_round_once_to_nearest_even(dtype):
    with FusionDefinition() as fd:
        for source in DataType.Float, DataType.Double, DataType.Int:
            fd.add_output(fd.ops.cast(fd.define_tensor([-1], dtype=source), dtype))
        fd.add_output(fd.ops.cast(fd.define_tensor([-1], dtype=dtype), DataType.Half))
    values = np.unique(every(dtype).astype(np.float32))
    values = values[np.isfinite(values)]
    values = np.append(values, 2 * values[-1] - values[-2])  # the first that overflows
    ties = (values[1:] + values[:-1]) / 2
    above, below = (np.nextafter(ties, np.float32(to)) for to in (np.inf, -np.inf))
    singles = np.concatenate(
        [values, ties, above, below, np.float32([np.inf, np.nan, -0.0, 1e-40])]
    )
    whole = np.arange(-70_000, 70_000, 7)
    results = fd.execute([singles, np.nextafter(ties.astype(float), np.inf), whole, every(dtype)])
    for actual, source in zip(results, (singles, above, whole.astype(np.float32)), strict=False):
        assert_same(actual, source.astype(dtype.numpy))
    assert_same(results[3], every(dtype).astype(np.float16))


def test_moves_keep_the_type_and_arithmetic_widens(dtype):
    with FusionDefinition() as fd:
        x, fill = fd.define_tensor([-1, -1], dtype=dtype), fd.define_scalar(DataType.Double)
        padded = fd.ops.pad(fd.ops.permute(x, [1, 0]), [1, 0], 1.5)
        fd.add_output(fd.ops.where(padded < 0, fill, padded))
        fd.add_output(fd.ops.sum(x * 2, [1]))
    x = every(dtype)[np.arange(40 * 50) % 241 % 120].reshape(40, 50)
    x[::3] = -x[::3]
    moved, total = fd.execute([x, 0.3])
    padded = np.pad(x.T.astype(float), [(0, 0), (1, 0)], constant_values=1.5)
    assert_same(moved, np.where(padded < 0, 0.3, padded).astype(dtype.numpy))
    np.testing.assert_allclose(total, 2 * x.astype(float).sum(1), rtol=1e-6)


@pytest.mark.parametrize(
    "call", ["sum(x)", "relu(x)", "cumsum(x, 0)", "matmul(x, x)", "topk(x, 1)"]
)
def test_no_op_computes_in_float8(dtype, call):
    with FusionDefinition() as fd, pytest.raises(DefinitionError, match=dtype.name):
        eval(f"ops.{call}", {"ops": fd.ops, "x": fd.define_tensor([-1], dtype=dtype)})
