"""A loop domain: root axes, split, merged and reordered into the leaves that become loops."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

from fuser.ir.domains import IterDomain, Split, Transform
from fuser.ir.sizes import ceil_div, value_of


class Parallel(enum.Enum):
    SERIAL = "serial"
    # The first leaf of a schedule: its turns are dealt out to threads.
    TASK = "task"
    VECTOR = "vector"
    # An unrolled axis. Where its place allows, it takes one of the next three forms.
    UNROLLED = "unrolled"
    # Each turn has accumulators of its own.
    UNROLL = "unroll"
    # A few rows that share each loop inside. A turn past the end repeats the last row.
    ABREAST = "abreast"
    # A few turns, each lowered with its index as a constant, which settles the tests on it.
    WRITTEN_OUT = "written out"
    # With the vector loop, it spans a tile: arrays that lie along it are staged, transposed.
    TILE = "tile"
    # Its turns are the threads of a GPU's block. There a TASK is a block, and a TILE is along y.
    THREAD_X = "threadIdx.x"
    THREAD_Y = "threadIdx.y"
    # Its turns are the blocks of a cluster.
    CLUSTER = "block of a cluster"
    # A GPU thread's vector, which starts where an array is aligned. The first and last of a line
    # are short or, if it is peeled, go element by element in a loop of their own.
    SHIFTED = "shifted vector"
    PEELED = "peeled vector"


class LoopAxis(NamedTuple):
    """One loop. A vector or thread leaf and the leaves split off just outside it make one."""

    axis: IterDomain
    parallel: Parallel
    lanes: int = 1
    unroll: int = 1
    # The threads that share the turns, and the kind of leaf that they step along, if any.
    threads: Parallel | None = None
    steps: Parallel | None = None
    lockstep: bool = False
    copies: int = 1
    masked: bool = False


_CUT_VECTORS = (Parallel.SHIFTED, Parallel.PEELED)
VECTORS = (Parallel.VECTOR, *_CUT_VECTORS)
THREADS = (Parallel.THREAD_X, Parallel.THREAD_Y)


class LoopDomain:
    """Only the primitives of `language/` change one."""

    def __init__(self, root: Sequence[IterDomain]) -> None:
        self.root = self.leaves = tuple(root)
        self.transforms: list[Transform] = []
        self.parallel: dict[IterDomain, Parallel] = {}
        # What the source calls one turn of the outer part of each split.
        self.labels: dict[IterDomain, str] = {}
        # Whether threads past the end go on with no lanes, because a barrier lies inside.
        self.lockstep = False
        # How many turns of the innermost loop to take at once, and the axis that a call named.
        self.copies = 1
        self.unrolled: IterDomain | None = None
        # Whether what its copies leave may all be masked, as that is little or has much inside it.
        self.masked = False

    def loops(self) -> list[LoopAxis]:
        sources = {(t.outer, t.inner): t.source for t in self.transforms if isinstance(t, Split)}
        loops: list[LoopAxis] = []
        for leaf in self.leaves:
            loop = LoopAxis(leaf, self.parallel.get(leaf, Parallel.SERIAL))
            if loop.parallel in VECTORS:
                loop = loop._replace(lanes=value_of(leaf.extent))
            elif loop.parallel is Parallel.UNROLL:
                loop = loop._replace(unroll=value_of(leaf.extent))
            elif loop.parallel in THREADS:
                loop = loop._replace(threads=loop.parallel, lockstep=self.lockstep)
            if loops and (source := sources.get((loops[-1].axis, leaf))):
                before = loops[-1]
                if loop.threads and before.parallel in (Parallel.SERIAL, Parallel.TASK):
                    loop = loop._replace(axis=source, steps=loops.pop().parallel)
                elif loop.parallel in (Parallel.VECTOR, Parallel.UNROLL) and (
                    before.parallel not in (Parallel.TASK, Parallel.UNROLLED)
                ):
                    loop = loops.pop()._replace(
                        axis=source,
                        parallel=loop.parallel,
                        lanes=loop.lanes,
                        unroll=before.unroll * loop.unroll,
                    )
            loops.append(loop)
        if loops and (self.copies > 1 or self.masked):
            last = -2 if loops[-1].parallel in _CUT_VECTORS else -1
            loops[last] = loops[last]._replace(copies=self.copies, masked=self.masked)
        return loops


def has_spare_turns(split: Split) -> bool:
    """Whether the outer part may have more turns than it takes to cover the source."""
    return split.outer.extent is not ceil_div(split.source.extent, split.inner.extent)
