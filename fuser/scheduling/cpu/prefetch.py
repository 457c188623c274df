"""Fetch the next row's inputs early, where a kernel would leave the memory bus idle."""

from __future__ import annotations

from fuser.ir.domains import IterDomain
from fuser.scheduling.accesses import NestAccesses, Survey
from fuser.scheduling.cpu.sketch import CpuSketch
from fuser.scheduling.schedule import Nest, Role, Sink


def _row_inputs(
    nest: Nest, accessed: NestAccesses, accesses: Survey, rows: IterDomain
) -> list[Sink]:
    """The inputs of which this nest reads a whole new row on each turn of the outer loops."""
    return [
        Sink(Role.PREFETCH, read.tensor, axes)
        for read in accessed.reads
        if nest.domain.root and (axes := accesses.axes_of(read))
        if len(wide := [a for a in axes if a]) == len(set(wide))
        and {rows, *nest.domain.root} <= set(wide)
    ]


def prefetch_next_row(sketch: CpuSketch) -> None:
    """Later passes over a row find it in the cache, so they leave the memory bus idle.

    So does one pass over bytes: the processor cannot look far enough ahead in the work on them.
    """
    accesses = sketch.accesses
    passes = [
        pair for pair in zip(sketch.nests, accesses.nests, strict=True) if pair[0].domain.root
    ]
    if not passes or not sketch.outer.root:
        return
    (first, accessed), later = passes[0], passes[1:]
    host = max(later or passes, key=lambda pair: pair[1].cost)[0]
    if [axis.extent for axis in host.domain.root] == [axis.extent for axis in first.domain.root]:
        same = dict(zip(first.domain.root, host.domain.root, strict=True))
        for sink in _row_inputs(first, accessed, accesses, sketch.outer.root[-1]):
            if later or sink.tensor.dtype.itemsize == 1:
                axes = tuple(axis and same.get(axis, axis) for axis in sink.axes)
                sketch.prefetch(sink.tensor, host, axes)
