"""Whether a kernel's indices fit in 32 bits, which a GPU computes with much faster than with 64.

Sums and products are exact modulo 2^32, so only what is compared, divided, widened or used as an
address has to fit. Each of those is a size that the kernel holds, a position in a tensor or a loop
domain, or an offset into an array, perhaps plus one more of these or a loop's step.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate

from fuser.analysis.layout import times
from fuser.ir.domains import Merge, Resize
from fuser.ir.nodes import Cat, Guard, Pad
from fuser.ir.scalars import ONE, TRUE, Constant, Number, Scalar, Size, apply, fold, integer
from fuser.lowering.routines import Lowered
from fuser.scheduling.choices import at_least_one
from fuser.scheduling.schedule import Schedule
from fuser.segmentation.segments import Segment
from fuser.segmentation.storage import Location, Storage

LIMIT = 2**30


def choose_index_bits(
    segment: Segment,
    storage: Storage,
    schedules: Sequence[Schedule],
    lowered: Sequence[Lowered],
    evaluate: Callable[[Scalar], Number],
) -> tuple[int, Guard]:
    """The width for this call, and the guard that admits the calls that it is right for."""
    held = dict.fromkeys(scalar for each in lowered for scalar in each.indices)
    sizes = dict.fromkeys([*held, *_sizes(segment, storage, schedules)])
    tests = [apply("lt", size, LIMIT) for size in sizes if not _is_small(size)]
    signed = (s for s in held if not _is_small(s) and not isinstance(s, Size))
    fits = fold("logical_and", [*tests, *(apply("lt", -LIMIT, s) for s in signed)], TRUE)
    outputs = ", ".join(map(str, segment.outputs))
    if evaluate(fits):
        return 32, Guard(fits, f"the indices of {outputs} fit in 32 bits")
    return 64, Guard(apply("logical_not", fits), f"the indices of {outputs} need 64 bits")


def _is_small(scalar: Scalar) -> bool:
    return isinstance(scalar, Constant) and abs(scalar.value) < LIMIT


def _products(factors: Iterable[Scalar]) -> Iterator[Scalar]:
    """Each factor and each partial product, so that none can wrap unseen."""
    positive = [at_least_one(factor) for factor in factors]
    yield from positive
    yield from accumulate(positive, times)


def _sizes(segment: Segment, storage: Storage, schedules: Sequence[Schedule]) -> Iterator[Scalar]:
    ops = [op for anchor in segment.anchors for op in anchor.ops]
    # In padding, a position lies outside its tensor, and strided slices stretch it further.
    steps = []
    if any(isinstance(tensor.op, Pad | Cat) for tensor in ops):
        resizes = (t for op in ops for t in op.domain.transforms if isinstance(t, Resize))
        steps = [apply("abs", resize.step) for resize in resizes if resize.step is not ONE]
    for tensor in (*segment.inputs, *ops):
        yield from _products([*tensor.shape, *steps])
    arrays = [storage.locations[tensor] for tensor in segment.inputs + segment.outputs]
    for schedule in schedules:
        arrays += [array for parts in schedule.partials.values() for array in parts]
        for domain in (schedule.outer, *(nest.domain for nest in schedule.nests)):
            yield from (t.result.extent for t in domain.transforms if isinstance(t, Merge))
    for array in arrays:
        yield from _reach(array)


def _reach(array: Location) -> Iterator[Scalar]:
    """A bound on the array's offsets, after the terms that make it."""
    total = apply("abs", array.layout.offset)
    for extent, stride in zip(array.shape, array.layout.strides, strict=True):
        distance = apply("abs", stride)
        yield distance
        term = times(apply("sub", extent, 1), distance)
        yield term
        total = apply("add", total, term)
    yield times(total, integer(2 if array.allocation.dtype.is_complex else 1))
