"""What the builder offers to other front ends than the DSL."""

import numpy as np
import pytest
from dsl_programs import assert_close, assert_equal, counting, normal

from fuser import DataType
from fuser.errors import InputError, SourceLine
from fuser.executable import Executable
from fuser.ir import composites, library
from fuser.ir.builder import Builder


def test_symbolic_inputs_broadcast_as_in_numpy():
    b = Builder()
    b.line = SourceLine("model.py", 7)
    x, y = (b.tensor_input(DataType.Float, [None] * 3, symbolic=True) for _ in range(2))
    b.output(b.pointwise("sub", b.pointwise("add", x, y), x))
    b.output(library.matmul(b, x, y))
    launch = Executable(b.finish()).launch
    for first, second in [(3, 3), (1, 3), (3, 1)]:
        p, q = counting(first, 2, 2), counting(second, 2, 2) * 10
        assert_equal(launch([p, q]), [p + q - p, p @ q])
    with pytest.raises(InputError, match=r"model\.py:7"):
        launch([counting(2, 2, 2), counting(3, 2, 2)])


def test_compositions():
    b = Builder()
    x = b.tensor_input(DataType.Float, [None, None])
    b.output(composites.tril(b, composites.flip(b, x, [0, 1]), 1))
    b.output(composites.var_mean(b, x, [1], correction=0.5)[0])
    array = normal(4, 9)
    want = [np.tril(np.flip(array), 1), array.var(1, ddof=0.5)]
    assert_close(Executable(b.finish()).launch([array]), want)
