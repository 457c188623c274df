"""A loop domain: root axes, split, merged and reordered into the leaves that become loops."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fuser.ir.domains import AxisKind, IterDomain, Merge, Split, Transform
from fuser.ir.scalars import Scalar, integer
from fuser.ir.sizes import ceil_div, times, value_of


class Parallel(enum.Enum):
    SERIAL = "serial"
    # The first leaf of a schedule: its turns are dealt out to threads.
    TASK = "task"
    # Each turn has accumulators of its own.
    UNROLL = "unroll"
    VECTOR = "vector"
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
_THREADS = (Parallel.THREAD_X, Parallel.THREAD_Y)


class LoopDomain:
    def __init__(self, root: Sequence[IterDomain], names: Iterator[int]) -> None:
        self.root = list(root)
        self.leaves = list(root)
        self.transforms: list[Transform] = []
        self.parallel: dict[IterDomain, Parallel] = {}
        # What the source calls one turn of the outer part of each split.
        self.labels: dict[IterDomain, str] = {}
        # Whether threads past the end go on with no lanes, because a barrier lies inside.
        self.lockstep = False
        # How many turns of the innermost loop to take at once.
        self.copies = 1
        # Whether what its copies leave may all be masked, as that is little or has much inside it.
        self.masked = False
        self._names = names

    def split(
        self,
        axis: IterDomain,
        factor: Scalar | int,
        label: str = "block",
        reach: Scalar | None = None,
    ) -> tuple[IterDomain, IterDomain]:
        """Make `axis` (outer, inner), with `factor` turns of the inner. It need not divide.

        The parts cover `reach` turns, if that is to be more than the axis has.
        """
        factor = integer(factor) if isinstance(factor, int) else factor
        outer = self._axis(ceil_div(reach or axis.extent, factor), axis.kind)
        inner = self._axis(factor, axis.kind)
        self.transforms.append(Split(axis, outer, inner))
        self.labels[outer] = label
        place = self.leaves.index(axis)
        self.leaves[place : place + 1] = [outer, inner]
        return outer, inner

    def merge(self, *axes: IterDomain) -> IterDomain:
        """Make the axes one, outermost first, in the place of the first."""
        outer = axes[0]
        for inner in axes[1:]:
            result = self._axis(times(outer.extent, inner.extent), outer.kind)
            self.transforms.append(Merge(outer, inner, result))
            self.leaves[self.leaves.index(outer)] = result
            self.leaves.remove(inner)
            outer = result
        return outer

    def reorder(self, *first: IterDomain) -> None:
        """Move these leaves to the outside, in this order."""
        self.leaves = [*first, *(leaf for leaf in self.leaves if leaf not in first)]

    def parallelize(self, axis: IterDomain, parallel: Parallel) -> None:
        self.parallel[axis] = parallel

    def vectorize(self, axis: IterDomain, lanes: int, unroll: int = 1) -> None:
        steps, vector = self.split(axis, lanes)
        self.parallelize(vector, Parallel.VECTOR)
        if unroll > 1:
            self.parallelize(self.split(steps, unroll)[1], Parallel.UNROLL)

    def distribute(
        self, axis: IterDomain, threads: Scalar, along: Parallel, steps: Parallel = Parallel.SERIAL
    ) -> None:
        """Give neighbouring turns of `axis` to neighbouring threads."""
        outer, thread = self.split(axis, threads, "step")
        self.parallelize(outer, steps)
        self.parallelize(thread, along)

    def hand_over(self, axis: IterDomain, inner: LoopDomain) -> None:
        """Let the domain inside this one loop over `axis`, outside its own leaves."""
        self.leaves.remove(axis)
        inner.root.insert(0, axis)
        inner.leaves.insert(0, axis)

    def prepend(self, extent: Scalar, label: str) -> IterDomain:
        """Add an outermost axis that no tensor has."""
        axis = self._axis(extent, AxisKind.ITERATION)
        self.root.insert(0, axis)
        self.leaves.insert(0, axis)
        self.labels[axis] = label
        return axis

    def beside(self) -> LoopDomain:
        """A domain for another nest over the same roots."""
        return LoopDomain(self.root, self._names)

    def loops(self) -> list[LoopAxis]:
        sources = {(t.outer, t.inner): t.source for t in self.transforms if isinstance(t, Split)}
        loops: list[LoopAxis] = []
        for leaf in self.leaves:
            loop = LoopAxis(leaf, self.parallel.get(leaf, Parallel.SERIAL))
            if loop.parallel in (Parallel.VECTOR, *_CUT_VECTORS):
                loop = loop._replace(lanes=value_of(leaf.extent))
            elif loop.parallel is Parallel.UNROLL:
                loop = loop._replace(unroll=value_of(leaf.extent))
            elif loop.parallel in _THREADS:
                loop = loop._replace(threads=loop.parallel, lockstep=self.lockstep)
            if loops and (source := sources.get((loops[-1].axis, leaf))):
                before = loops[-1]
                if loop.threads:
                    loop = loop._replace(axis=source, steps=loops.pop().parallel)
                elif loop.parallel in (Parallel.VECTOR, Parallel.UNROLL) and (
                    before.parallel is not Parallel.TASK
                ):
                    loop = loops.pop()._replace(
                        axis=source,
                        parallel=loop.parallel,
                        lanes=loop.lanes,
                        unroll=before.unroll * loop.unroll,
                    )
            loops.append(loop)
        if loops:
            last = -2 if loops[-1].parallel in _CUT_VECTORS else -1
            loops[last] = loops[last]._replace(copies=self.copies, masked=self.masked)
        return loops

    def _axis(self, extent: Scalar, kind: AxisKind) -> IterDomain:
        return IterDomain(next(self._names), extent, kind)
