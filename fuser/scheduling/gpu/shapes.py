"""The widths of a GPU kernel: lanes in a vector, vectors in registers and threads in a block."""

from __future__ import annotations

from collections import Counter

from fuser.analysis import algebra
from fuser.ir.evaluate_scalars import evaluator
from fuser.ir.nodes import TensorView
from fuser.ir.scalars import FALSE, ONE, TRUE, Constant, Scalar, ScalarOp, apply, integer, walk
from fuser.ir.sizes import ceil_div
from fuser.scheduling.accesses import Accesses
from fuser.scheduling.choices import only_if, opposite
from fuser.scheduling.schedule import Role, Schedule, reducer_of
from fuser.segmentation.segments import Segment

WARP = 32
BLOCK = 256
# The widest access.
VECTOR_BYTES = 16
# This many threads cover a cache line with one access each.
LINE_THREADS = 8
# The bytes of a thread's registers that may hold its part of a row.
ROW_BYTES = 256


def settled(scalar: Scalar) -> Scalar:
    """A constant, if the scalar depends on no argument."""
    if all(isinstance(node, Constant | ScalarOp) for node in walk([scalar])):
        return Constant(scalar.dtype, evaluator([])(scalar))
    return scalar


def variants(condition: Scalar, then: list[Schedule], otherwise: list[Schedule]) -> list[Schedule]:
    """Both lists of launches, of which the condition picks one."""
    condition = settled(condition)
    if condition is TRUE or condition is FALSE:
        return then if condition is TRUE else otherwise
    return only_if(condition, then) + only_if(opposite(condition), otherwise)


def lanes_for(segment: Segment) -> int:
    """Enough lanes for the widest access to the segment's largest tensors."""
    tensors = segment.inputs + segment.outputs
    ranks = [sum(extent is not ONE for extent in tensor.shape) for tensor in tensors]
    sizes = {t.dtype.itemsize for t, rank in zip(tensors, ranks, strict=True) if rank == max(ranks)}
    # A mask beside wider data does not set the width.
    return max(2, VECTOR_BYTES // min(sizes - {1}, default=2))


def power_of_two(count: Scalar, most: int) -> Scalar:
    """The least power of two that is at least `count`, but no more than `most`."""
    result = integer(most)
    while most := most // 2:
        result = apply("where", apply("le", count, most), most, result)
    return settled(result)


def row_block(vectors: Scalar, steps: int, most: int) -> tuple[Scalar, Scalar]:
    """The threads on a row, so that each takes at most `steps` vectors, and the rows in a block.

    A row has a power of two of one warp's threads, or else whole warps and the block to itself.
    """
    needed = ceil_div(vectors, integer(steps))
    wanted = apply("maximum", needed, apply("minimum", vectors, LINE_THREADS))
    warps = apply("minimum", ceil_div(needed, integer(WARP)), most // WARP)
    short, few = apply("le", needed, WARP), power_of_two(wanted, WARP)
    threads = apply("where", short, few, apply("mul", warps, WARP))
    rows = apply("where", short, ceil_div(integer(BLOCK // 2), few), 1)
    return settled(threads), settled(rows)


def register_slots(schedule: Schedule, accesses: Accesses, most: int) -> int:
    """How many vectors of each of its rows a thread can hold: 0 if the passes differ in shape."""
    passes = [p for p in zip(schedule.nests, accesses.nests, strict=True) if p[0].domain.leaves]
    shapes = {tuple(leaf.extent for leaf in nest.domain.leaves) for nest, _ in passes}
    if len(shapes) > 1 or len(shapes.pop()) > 1:
        return 0
    inputs: Counter[TensorView] = Counter()
    element_bytes = 0
    for nest, accessed in passes:
        inputs |= Counter(
            tensor
            for tensor, address in accessed.loads
            if accesses.stride(address, nest.domain.leaves[0]) == algebra.ONE
            and len(address.variables) > len(nest.domain.root)
        )
        for sink in nest.sinks:
            if sink.role is Role.KEEP:
                element_bytes += max(4, sink.tensor.dtype.itemsize)
            elif sink.role is Role.ACCUMULATE:
                state = reducer_of(sink.tensor).identity(sink.tensor.producers[0].dtype)
                element_bytes += sum(max(4, part.dtype.itemsize) for part in state)
    element_bytes += sum(tensor.dtype.itemsize for tensor in inputs.elements())
    return min(most, ROW_BYTES // max(1, element_bytes * schedule.lanes))
