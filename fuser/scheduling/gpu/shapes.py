"""The widths of a GPU kernel: lanes in a vector and threads in a block."""

from __future__ import annotations

from fuser.ir.evaluate_scalars import evaluator
from fuser.ir.scalars import FALSE, ONE, TRUE, Constant, Scalar, ScalarOp, apply, integer, walk
from fuser.ir.sizes import all_of, ceil_div
from fuser.scheduling.choices import S, only_if, opposite
from fuser.scheduling.gpu import presets
from fuser.segmentation.segments import Segment


def settled(scalar: Scalar) -> Scalar:
    """A constant, if the scalar depends on no argument."""
    if all(isinstance(node, Constant | ScalarOp) for node in walk([scalar])):
        return Constant(scalar.dtype, evaluator([])(scalar))
    return scalar


def variants(condition: Scalar, then: list[S], otherwise: list[S]) -> list[S]:
    """Both lists of launches, of which the condition picks one."""
    condition = settled(condition)
    if condition is TRUE or condition is FALSE:
        return then if condition is TRUE else otherwise
    return only_if(condition, then) + only_if(opposite(condition), otherwise)


def holds(*tests: tuple[str, Scalar | int, Scalar | int]) -> Scalar:
    """Whether all these comparisons do. One that is known to fail settles it."""
    return all_of(*(settled(apply(*test)) for test in tests))


def lanes_for(segment: Segment) -> int:
    """Enough lanes for the widest access to the segment's largest tensors."""
    tensors = segment.inputs + segment.outputs
    ranks = [sum(extent is not ONE for extent in tensor.shape) for tensor in tensors]
    sizes = {t.dtype.itemsize for t, rank in zip(tensors, ranks, strict=True) if rank == max(ranks)}
    # A mask beside wider data does not set the width.
    return max(2, presets.VECTOR_BYTES // min(sizes - {1}, default=2))


def power_of_two(count: Scalar, most: int) -> Scalar:
    """The least power of two that is at least `count`, but no more than `most`."""
    result = integer(most)
    while most := most // 2:
        result = apply("where", apply("le", count, most), most, result)
    return settled(result)


def row_block(vectors: Scalar, steps: Scalar, most: int) -> tuple[Scalar, Scalar]:
    """The threads on a row, so that each takes at most `steps` vectors, and the rows in a block.

    A row has a power of two of one warp's threads, or else whole warps and the block to itself.
    """
    needed = ceil_div(vectors, steps)
    wanted = apply(
        "maximum", needed, apply("minimum", apply("div", vectors, 2), presets.FEWEST_ON_ROW)
    )
    warps = apply("minimum", ceil_div(needed, integer(presets.WARP)), most // presets.WARP)
    short, few = apply("le", needed, presets.WARP), power_of_two(wanted, presets.WARP)
    threads = apply("where", short, few, apply("mul", warps, presets.WARP))
    rows = apply("where", short, ceil_div(integer(presets.BLOCK // 2), few), 1)
    return settled(threads), settled(rows)
