"""Each reducer, joined in two orders and appended in one, against NumPy."""

import numpy as np
import pytest
from op_samples import DTYPES, special_values

from benchmarks.accuracy.kernels import ElementwiseLoop
from fuser.dtypes import DataType
from fuser.ops.formats import limits
from fuser.ops.reducers import REDUCERS
from fuser.ops.values import constant
from fuser.runtime.building.toolchain import host_cpu


def columns(dtype):
    """Three elements for each reduction, with many ties. Sums and products of them are exact."""
    if dtype.is_float or dtype.is_complex:
        values = [0, 1, -2, 3, np.nan]
        values += [1 + 1j, 1 - 2j, complex(5, np.nan)] if dtype.is_complex else [np.inf, -np.inf]
    else:
        values = special_values(dtype)[[0, 1, -2, -1]]
    return np.array(np.meshgrid(values, values, values)).reshape(3, -1).astype(dtype.numpy)


@pytest.mark.parametrize("vector", [True, False])
@pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: dtype.name)
def test_reducers_match_numpy_in_any_order(dtype, vector):
    def formula(*values):
        outputs = []
        for reducer in REDUCERS.values():
            a, b, c = (
                reducer.start(v, constant(k, DataType.Int) if reducer.positional else None, dtype)
                for k, v in enumerate(values)
            )
            none = reducer.identity(dtype)
            for join, state, *rest in (
                (reducer.combine, none, a, b, c),
                (reducer.combine, c, none, b, a),
                (reducer.append, none, a, b, c, none),
            ):
                for other in rest:
                    state = join(state, other, dtype)
                result = DataType.Int if reducer.positional else dtype.compute
                outputs.append((reducer.finish(state, dtype), result))
        return outputs

    x = columns(dtype)
    outputs = iter(ElementwiseLoop(formula, [dtype] * 3, host_cpu(), vector=vector)(*x))
    wide = x.astype(dtype.compute.numpy)
    for name, reducer in REDUCERS.items():
        with np.errstate(invalid="ignore"):
            expected = getattr(np, name)(wide, axis=0)
        if not reducer.positional:
            expected = expected.astype(dtype.numpy).astype(wide.dtype)
        for _ in range(3):
            np.testing.assert_array_equal(next(outputs), expected, err_msg=name)


def test_an_empty_reduction_gives_the_limit_of_its_own_dtype():
    assert [part.value for part in REDUCERS["max"].identity(DataType.Int8)] == [-128]
    assert [part.value for part in REDUCERS["min"].identity(DataType.UInt16)] == [65535]
    assert [part.value for part in REDUCERS["max"].identity(DataType.Half)] == [-np.inf]
    assert limits(DataType.UInt64) == (0, 2**64 - 1)
