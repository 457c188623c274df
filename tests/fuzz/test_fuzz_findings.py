"""Programs that the fuzzer once failed, shrunk."""

import pytest

from fuser import FusionDefinition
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
