"""Bugs to plant in the compiler, one at a time, to show that the fuzzer can fail."""

from dataclasses import replace
from unittest import mock

from fuser import DataType
from fuser.analysis.independence import Independence
from fuser.codegen.c.memory import Accesses
from fuser.ir.scalars import apply
from fuser.kernel.expressions import Address
from fuser.kernel.primitives import const, prim
from fuser.lowering.accumulators import Reduction
from fuser.passes import common_subexpressions, simplification
from fuser.planning import planner, reuse
from fuser.scheduling.language import loops
from fuser.segmentation import in_place
from fuser.sequencing.memory import Locator


def _without_op(tensor, structure=common_subexpressions.structure):
    """As a cache key might miss part of a program."""
    return type(tensor.op), *structure(tensor)[1:]


def _one_lane_more(in_loads, classify=Accesses._classify):
    def longer(self, address, lanes, show, *, loading):
        if (count := address.count) is not None and loading == in_loads:
            more = prim("add", count, const(1, count.dtype))
            count = prim("min", more, const(lanes, count.dtype))
            address = Address(address.memory, address.offset, address.stride, count, address.guard)
        return classify(self, address, lanes, show, loading=loading)

    return mock.patch.object(Accesses, "_classify", longer)


def _with_less_scratch(self, kernel, launches=planner._Planner._launches):
    less = [
        replace(each, scratch_bytes=apply("sub", each.scratch_bytes, 4)) for each in kernel.lowered
    ]
    return launches(self, replace(kernel, lowered=tuple(less)))


def _only_writes(self, loop, inner, accesses=Independence._accesses):
    return (access for access in accesses(self, loop, inner) if access.writes)


BUGS = {
    # Lanes past the end of a row take part in its reduction.
    "tail_mask": mock.patch.object(Reduction, "masked", lambda self, point, state: state),
    # A split rounds its outer extent down, and so loses its last, partial block.
    "split": mock.patch.object(loops, "ceil_div", lambda n, k: apply("floor_divide", n, k)),
    # An output goes straight into an input that the kernel still reads elsewhere.
    "in_place": mock.patch.object(in_place, "_reads_in_step", lambda *_: True),
    # A cast to 16 bits and back is dropped.
    "narrowing_cast": mock.patch.object(
        simplification,
        "_WIDENINGS",
        {(DataType.Float, DataType.Half), (DataType.Float, DataType.BFloat16)},
    ),
    # Two different ops on the same operands are taken for one.
    "merged_ops": mock.patch.object(common_subexpressions, "structure", _without_op),
    # These three need --flows. A turn's reads are taken not to matter to the others.
    "independence": mock.patch.object(Independence, "_accesses", _only_writes),
    # A write takes over memory whose old values are still needed.
    "overwritten": mock.patch.object(Locator, "_vacate", lambda *_: True),
    # A temporary's memory is handed on in the last step that reads it.
    "reuse": mock.patch.object(reuse, "_is_free", lambda since, needed: since <= needed.start + 1),
    # The rest are for the sanitizers. The tail of a loop reads, or writes, one element too many.
    "long_load": _one_lane_more(in_loads=True),
    "long_store": _one_lane_more(in_loads=False),
    # A thread's scratch memory is 4 bytes short.
    "short_scratch": mock.patch.object(planner._Planner, "_launches", _with_less_scratch),
}
