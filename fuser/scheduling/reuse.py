"""Moving a row's inputs closer, for nests that pass over it more than once."""

from __future__ import annotations

from fuser.ir.domains import IterDomain
from fuser.scheduling.accesses import Accesses, NestAccesses
from fuser.scheduling.schedule import Nest, Role, Schedule, Sink

TILE_ROWS_AHEAD = 4


def _row_inputs(
    nest: Nest, accessed: NestAccesses, accesses: Accesses, rows: IterDomain
) -> list[Sink]:
    """The inputs of which this nest reads a whole new row on each turn of the outer loops."""
    return [
        Sink(Role.KEEP, read.tensor, axes)
        for read in accessed.reads
        if nest.domain.root and (axes := accesses.axes_of(read))
        if len(wide := [a for a in axes if a]) == len(set(wide))
        and {rows, *nest.domain.root} <= set(wide)
    ]


def prefetch_next_row(schedule: Schedule, accesses: Accesses) -> None:
    """Later passes over a row find it in the cache, so they leave the memory bus idle."""
    passes = [
        pair for pair in zip(schedule.nests, accesses.nests, strict=True) if pair[0].domain.root
    ]
    if len(passes) < 2 or not schedule.outer.root:
        return
    (first, accessed), later = passes[0], passes[1:]
    host = max(later, key=lambda pair: pair[1].cost)[0]
    if [axis.extent for axis in host.domain.root] == [axis.extent for axis in first.domain.root]:
        same = dict(zip(first.domain.root, host.domain.root, strict=True))
        for sink in _row_inputs(first, accessed, accesses, schedule.outer.root[-1]):
            axes = tuple(axis and same.get(axis, axis) for axis in sink.axes)
            host.sinks.insert(0, Sink(Role.PREFETCH, sink.tensor, axes))
            schedule.ahead = (schedule.outer.root[-1], 1)


def prefetch_in_tile(
    schedule: Schedule, accesses: Accesses, rows: IterDomain, columns: IterDomain
) -> None:
    """A tile's rows are too short for the processor to see a stream in them."""
    (nest,), (accessed,) = schedule.nests, accesses.nests
    schedule.ahead = (accesses.innermost_root(rows), TILE_ROWS_AHEAD)
    for read in accessed.reads:
        axes = accesses.axes_of(read)
        stride = accesses.stride(accesses.address(read), columns)
        if axes and schedule.ahead[0] in axes and stride is not None and stride.constant == 1:
            nest.sinks.insert(0, Sink(Role.PREFETCH, read.tensor, axes))


def keep_inputs(schedule: Schedule, accesses: Accesses) -> None:
    """A load across rows gathers its lanes one by one, so do that once for all the passes."""
    first, accessed = schedule.nests[0], accesses.nests[0]
    later = [read for each in accesses.nests[1:] for read in each.reads]
    for sink in _row_inputs(first, accessed, accesses, schedule.outer.root[-1]):
        again = [accesses.axes_of(read) for read in later if read.tensor is sink.tensor]
        outer = [axis if axis in schedule.outer.root else None for axis in sink.axes]
        same_row = (
            axes and [a if a in schedule.outer.root else None for a in axes] == outer
            for axes in again
        )
        if (
            again
            and all(same_row)
            and sum(read.tensor is sink.tensor for read in accessed.reads) == 1
        ):
            first.sinks.append(sink)
