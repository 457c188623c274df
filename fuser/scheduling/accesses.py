"""How a schedule's root axes move through memory, and which of them can therefore be one loop."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from fuser.analysis.algebra import ZERO, Algebra, Index, Var
from fuser.analysis.indexing import Access, Footprint, row_major, trace
from fuser.ir.domains import IterDomain, Merge
from fuser.ir.nodes import Reduce, Scan, TensorView
from fuser.ir.scalars import ONE
from fuser.ops.reducers import REDUCERS
from fuser.scheduling.schedule import Nest, Role, Schedule, Sink
from fuser.segmentation.anchors import first_accesses
from fuser.segmentation.recomputation import cost_of
from fuser.segmentation.segments import Segment
from fuser.segmentation.storage import Storage


@dataclass
class NestAccesses:
    """What one turn of a nest's innermost loop does."""

    reads: list[Access]
    loads: list[tuple[TensorView, Index]]
    stores: list[tuple[TensorView, Index]]
    ops: list[TensorView]

    @property
    def cost(self) -> int:
        return sum(map(cost_of, self.ops))

    @property
    def bytes(self) -> int:
        return sum(tensor.dtype.itemsize for tensor, _ in self.loads) + self.stored_bytes

    @property
    def stored_bytes(self) -> int:
        return sum(tensor.dtype.itemsize for tensor, _ in self.stores)


class Survey:
    """Surveys a schedule before its domains are transformed."""

    def __init__(self, schedule: Schedule, segment: Segment, storage: Storage) -> None:
        self._algebra = Algebra()
        self._storage = storage
        self._schedule = schedule
        self._domains = [schedule.outer, *(nest.domain for nest in schedule.nests)]
        self.variables = {
            axis: Var(self._algebra.extent(axis.extent))
            for domain in self._domains
            for axis in domain.root
        }
        self._indices: list[Index] = []
        self._inputs = set(segment.inputs)
        self._ready: set[TensorView] = set()
        self.nests = [self._survey(nest) for nest in schedule.nests]
        nested = (atom for index in self._indices for atom in index.nested_atoms())
        self._indices += [part for atom in nested for part in atom.parts]

    def contiguous(self, alike: bool = False) -> Iterator[list[IterDomain]]:
        """The runs of neighbouring root axes that every index treats as one.

        Nests that are `alike` have roots of the same extents, and merge only what all of them can.
        """
        nests = [domain for domain in self._domains[1:] if domain.root]
        for domain in self._domains:
            together = nests if alike and domain in nests else [domain]
            runs: list[list[IterDomain]] = []
            for n, inner in enumerate(domain.root):
                if not n or not all(self._act_as_one(*d.root[n - 1 : n + 1]) for d in together):
                    runs.append([])
                runs[-1].append(inner)
            yield from (run for run in runs if len(run) > 1)

    def axes_of(self, read: Access) -> tuple[IterDomain | None, ...] | None:
        """The root axis that indexes each axis of a tensor, if the read is that simple."""
        roots: dict[Index, IterDomain | None] = {Index.of(v): a for a, v in self.variables.items()}
        roots[ZERO] = None
        if read.conditions or any(index not in roots for index in read.position):
            return None
        pairs = [
            (axis, roots[i]) for axis, i in zip(read.tensor.logical, read.position, strict=True)
        ]
        whole = all(axis.extent is (root.extent if root else ONE) for axis, root in pairs)
        return tuple(root for _, root in pairs) if whole else None

    def stride(self, address: Index, leaf: IterDomain) -> Index | None:
        """How far `address` moves for a step of a root axis or a merge of them, if evenly."""
        linear = address.linear_in(self.variables[self.innermost_root(leaf)])
        return linear and linear[0]

    def innermost_root(self, leaf: IterDomain) -> IterDomain:
        merges = {t.result: t for d in self._domains for t in d.transforms if isinstance(t, Merge)}
        while leaf in merges:
            leaf = merges[leaf].inner
        return leaf

    def _act_as_one(self, outer: IterDomain, inner: IterDomain) -> bool:
        a, b = self.variables[outer], self.variables[inner]
        for index in self._indices:
            along_outer, rest = index.divided((a,))
            along_inner, _ = rest.divided((b,))
            if along_outer != along_inner * b.extent or {a, b} & along_inner.variables:
                return False
        return True

    def _survey(self, nest: Nest) -> NestAccesses:
        own = Footprint()
        starts: list[Access] = []
        stores = []
        for sink in nest.sinks:
            position = self._position(sink)
            tensor = sink.tensor
            if sink.role is Role.STORE:
                stores.append((tensor, self.address(Access(tensor, position))))
            if sink.role in (Role.PARTIAL, Role.ACCUMULATE, Role.COMBINE):
                kept = tuple(position[tensor.root.index(axis)] for axis in tensor.logical)
                self._indices.append(self.address(Access(tensor, kept)))
            if sink.role is Role.COMBINE or (sink.role is Role.STORE and tensor in self._ready):
                continue
            if isinstance(tensor.op, Reduce) and sink.role in (Role.STORE, Role.KEEP):
                starts.append(Access(tensor, position))
                continue
            starts += first_accesses(self._algebra, tensor, position, own)
            if isinstance(tensor.op, Reduce) and REDUCERS[tensor.op.name].positional:
                reduced = [
                    (a, i) for a, i in zip(tensor.root, position, strict=True) if a.is_reduction
                ]
                own.indices.append(row_major(self._algebra, *zip(*reduced, strict=True)))
        scans = {sink.tensor for sink in nest.sinks if isinstance(sink.tensor.op, Scan)}
        stops = self._inputs | self._ready | scans
        found = trace(self._algebra, starts, stops.__contains__)
        reads = [read for read in found.reads if read.tensor in self._inputs]
        loads = [(read.tensor, self.address(read)) for read in reads]
        self._indices += [*own.indices, *found.indices, *(a for _, a in loads + stores)]
        self._ready.update(
            s.tensor for s in nest.sinks if s.role in (Role.REDUCE, Role.COMBINE, Role.KEEP)
        )
        # What does not depend on the innermost loops is hoisted out of them.
        turning = {self.variables[a] for a in nest.domain.root or self._schedule.outer.root[-1:]}
        ops = [
            each.tensor
            for each in own.computed + found.computed
            if any(index.variables & turning for index in each.position)
        ]
        return NestAccesses(reads, list(dict.fromkeys(loads)), stores, ops)

    def _position(self, sink: Sink) -> tuple[Index, ...]:
        return tuple(Index.of(self.variables[axis]) if axis else ZERO for axis in sink.axes)

    def address(self, access: Access) -> Index:
        return self._storage.locations[access.tensor].layout.address(self._algebra, access.position)
