"""Bugs to plant in the compiler, one at a time, to show that the fuzzer can fail."""

from unittest import mock

from fuser import DataType
from fuser.ir.scalars import apply
from fuser.lowering.accumulators import Reduction
from fuser.passes import common_subexpressions, simplification
from fuser.scheduling import loop_domain
from fuser.segmentation import in_place


def _without_op(tensor, identity=common_subexpressions._identity):
    """As a cache key might miss part of a program."""
    return type(tensor.op), *identity(tensor)[1:]


BUGS = {
    # Lanes past the end of a row take part in its reduction.
    "tail_mask": mock.patch.object(Reduction, "masked", lambda self, point, state: state),
    # A split rounds its outer extent down, and so loses its last, partial block.
    "split": mock.patch.object(loop_domain, "ceil_div", lambda n, k: apply("floor_divide", n, k)),
    # An output goes straight into an input that the kernel still reads elsewhere.
    "in_place": mock.patch.object(in_place, "_reads_in_step", lambda *_: True),
    # A cast to 16 bits and back is dropped.
    "narrowing_cast": mock.patch.object(
        simplification,
        "_WIDENINGS",
        {(DataType.Float, DataType.Half), (DataType.Float, DataType.BFloat16)},
    ),
    # Two different ops on the same operands are taken for one.
    "merged_ops": mock.patch.object(common_subexpressions, "_identity", _without_op),
}
