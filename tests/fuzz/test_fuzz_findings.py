"""Programs that the fuzzer once failed, shrunk."""

import shutil

import numpy as np
import pytest

from fuser import DataType, FusionDefinition
from tests.fuzz.arrays import array
from tests.fuzz.compare import check


@pytest.mark.parametrize("columns", [3, 8, 11])
def test_sums_beside_a_row_loop_keep_their_rows_of_scratch_apart(columns):
    with FusionDefinition() as fd:
        x, y = fd.define_tensor([-1, -1], True), fd.define_tensor([-1, -1, -1], True)
        peaks = fd.ops.max(x, [1], keepdim=True)
        fd.add_output(fd.ops.sum(peaks * y, [1]))
    check(fd, [array("float32", (70, 5)), array("float32", (4, 70, columns), seed=1)])


def test_an_expanded_copy_does_not_become_a_view_of_the_input():
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.expand(fd.ops.set(fd.define_tensor([1])), [9]))
    check(fd, [array("float32", (1,))])


@pytest.mark.parametrize("axis", [0, 1])
def test_a_sum_over_an_axis_of_one_can_be_kept_for_a_later_pass(axis):
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, 1, -1], True)
        same = fd.ops.sum(fd.ops.exp(x), [1])
        fd.add_output(same / fd.ops.sum(same, [axis], keepdim=True))
    check(fd, [array("float32", (19, 1, 45))])


@pytest.mark.parametrize("shape", [(), (19,)])
def test_zero_less_a_value_that_is_never_minus_zero_is_plus_zero(shape):
    with FusionDefinition() as fd:
        n = fd.define_tensor([-1] * len(shape), True, DataType.Int32)
        x = fd.define_tensor([-1] * len(shape), True)
        real = fd.ops.cast(n, DataType.Float)
        for never_minus_zero in (real, fd.ops.abs(x), fd.ops.where(n > 0, 1.0, 0.0)):
            fd.add_output(fd.ops.sub(0.0, never_minus_zero))
        fd.add_output(fd.ops.add(fd.ops.neg(fd.ops.cast(n * 3, DataType.Float)), 0.0))
        fd.add_output(fd.ops.sub(fd.ops.isposinf(n), fd.ops.cast(n * 5, DataType.Float)))
    results = fd.execute([np.zeros(shape, np.int32), np.zeros(shape, np.float32)])
    np.testing.assert_array_equal(np.signbit(results), False)


@pytest.mark.skipif(not shutil.which("clang"), reason="needs clang")
def test_clang_takes_a_long_constant_times_a_scalar_beside_a_vector(monkeypatch):
    monkeypatch.setenv("CC", "clang")
    with FusionDefinition() as fd:
        x = fd.define_tensor([1, -1, -1, -1, -1], True, DataType.Int8)
        x = fd.ops.permute(x, [4, 3, 0, 2, 1])
        y = fd.define_tensor([1, -1, 1, -1, -1], True, DataType.UInt64)
        fd.add_output(fd.ops.add_alpha(x * fd.ops.argmin(x, [1], True), y, 7))
    check(fd, [array("int8", (1, 2, 2, 2, 2)), array("uint64", (1, 2, 1, 2, 2), seed=1)])


def test_an_empty_slice_of_a_stack_has_no_pieces_to_write_out():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1, 1], True)
        fd.add_output(fd.ops.cat([x, x], 2)[::2, 1:, 2:5])
    check(fd, [array("float32", (7, 3, 1))])
