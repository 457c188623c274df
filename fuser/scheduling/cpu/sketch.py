"""Which schedules a CPU can run, and what follows from their calls."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from fuser.ir.domains import IterDomain, Split
from fuser.ir.nodes import TensorView
from fuser.ir.scalars import FALSE, ZERO, Scalar, fold, integer
from fuser.ir.sizes import all_of, any_of, compute, equal, product, times
from fuser.scheduling.accesses import Survey
from fuser.scheduling.choices import is_multiple, searches
from fuser.scheduling.cpu import presets
from fuser.scheduling.language.base import Partials, as_data
from fuser.scheduling.language.sketch import Sketch
from fuser.scheduling.loop_domain import THREADS, LoopAxis, LoopDomain, Parallel
from fuser.scheduling.nesting import points
from fuser.scheduling.schedule import Nest, Role
from fuser.segmentation.groups import Kind
from fuser.segmentation.segments import Segment
from fuser.segmentation.storage import Storage


class CpuSketch(Sketch):
    def __init__(
        self,
        segment: Segment,
        storage: Storage,
        partials: dict[TensorView, Partials],
        vector_bytes: int,
        lane_bytes: int | None = None,
    ) -> None:
        super().__init__(segment, storage, partials)
        self._vector_bytes, self._lane_bytes = vector_bytes, lane_bytes

    def _planned(self) -> None:
        self.schedule.lane_bytes = self._lane_bytes or presets.lane_bytes(self.segment)
        self.schedule.lanes = max(1, self._vector_bytes // self.schedule.lane_bytes)

    @cached_property
    def accesses(self) -> Survey:
        return Survey(self.schedule, self.segment, self.storage)

    def _start_loops(self) -> None:
        if self._has_loops:
            return
        super()._start_loops()
        rows = points(self.outer)
        if self.nests[0].has(Role.SCATTER):
            each = integer(presets.SCATTER_OPS * presets.PICOSECONDS_PER_OP)
            self.schedule.work = times(product(self.segment.outputs[0].producers[1].shape), each)
            return
        turns = zip(self.nests, self.accesses.nests, strict=True)
        work = (times(points(n.domain), integer(presets.picoseconds(a))) for n, a in turns)
        self.schedule.work = times(rows, fold("add", work, ZERO))

    def _check_lanes(self, axis: IterDomain, lanes: int) -> None:
        if not 1 <= lanes <= 64 or lanes & lanes - 1:
            self.refuse(axis, "must have a power of two of lanes, up to 64")

    def _finish(self) -> None:
        if any(self.leaves_of(domain, *THREADS) for domain in self.domains):
            # These were for a GPU's loads.
            for domain in self.domains:
                domain.copies = 1
                for leaf in self.leaves_of(domain, Parallel.TILE):
                    del domain.parallel[leaf]
        for domain in self.domains:
            for leaf in self.leaves_of(domain, *THREADS, Parallel.CLUSTER):
                del domain.parallel[leaf]
        for leaf in self.leaves_of(self.outer, Parallel.TASK):
            if leaf is not self.outer.leaves[0]:
                self.refuse(leaf, "is of kind task, so it must be the outermost loop")
        for domain in self.domains:
            for leaf in self.leaves_of(domain, Parallel.UNROLLED):
                domain.parallel[leaf] = self._unrolled_kind(domain, leaf)
        for domain in self.domains:
            self._check_lanes_are_last(domain)
        for nest in self.nests:
            self._check_tile(nest)
            nest.is_row_major = self.order_of(nest) == list(nest.domain.root)
            nest.in_order = self._is_in_order(nest)
        if self.schedule.streaming is not FALSE:
            self.schedule.streaming = all_of(self.schedule.streaming, *self._fills_lines())

    def _unrolled_kind(self, domain: LoopDomain, leaf: IterDomain) -> Parallel:
        at, split = domain.leaves.index(leaf), self._made.get(leaf)
        after = domain.leaves[at + 1 :]
        is_inner = isinstance(split, Split) and leaf is split.inner
        if isinstance(split, Split) and is_inner and after and domain is not self.outer:
            lanes = self._made.get(after[0])
            is_vector = domain.parallel.get(after[0]) is Parallel.VECTOR
            is_whole = at and domain.leaves[at - 1] is split.outer
            is_plain = split.outer not in domain.parallel and domain.copies == 1
            is_steps = isinstance(lanes, Split) and lanes.outer is split.source
            nest = self.nest_of(leaf)
            is_sum = nest and nest.has(Role.REDUCE, Role.PARTIAL, Role.COMBINE)
            if is_vector and is_steps and is_whole and is_plain and is_sum:
                return Parallel.UNROLL
        if domain is self.outer and is_inner and not after and self._can_run_abreast(leaf):
            return Parallel.ABREAST
        is_last = domain is self.outer and not after and not self.nests[0].domain.leaves
        is_root = leaf not in self._made and len(self.nests) == 1
        return Parallel.WRITTEN_OUT if is_last and is_root else Parallel.UNROLLED

    def _can_run_abreast(self, rows: IterDomain) -> bool:
        splits = self.pieces_around(rows, self.outer.leaves[:-1])
        looped = [nest for nest in self.nests if nest.domain.leaves]
        # A pointwise kernel may write in place, so it cannot repeat a row.
        looped *= self.group.kind is not Kind.POINTWISE
        if not splits or not looped or self.leaves_of(self.outer, Parallel.VECTOR, Parallel.TILE):
            return False
        for nest in looped:
            kinds = [nest.domain.parallel.get(leaf) for leaf in nest.domain.leaves]
            is_plain = not nest.has(Role.SCAN, Role.SCATTER, Role.PARTIAL) and not nest.block
            if kinds != [None, Parallel.VECTOR] or not is_plain or nest.domain.copies > 1:
                return False
        if self.summed_roots():
            # A turn past the end repeats the last row.
            for split in splits:
                whole = equal(compute("mod", split.source.extent, rows.extent), ZERO)
                self.need(
                    whole, rows, "runs rows abreast that are added up, so it must divide them"
                )
        return True

    def _check_lanes_are_last(self, domain: LoopDomain) -> None:
        for leaf in self.leaves_of(domain, Parallel.VECTOR):
            for inner in domain.leaves[domain.leaves.index(leaf) + 1 :]:
                is_row = domain is not self.outer and self.origins(inner) <= self.summed_roots()
                is_written = domain.parallel.get(inner) is Parallel.WRITTEN_OUT
                if not is_row and not (is_written and not self.nests[0].domain.leaves):
                    self.refuse(leaf, f"has lanes, so {as_data(inner)} must lie outside it")

    def _check_copies(self, domain: LoopDomain, axis: IterDomain, loop: LoopAxis) -> None:
        nest = next((nest for nest in self.nests if nest.domain is domain), None)
        if loop.parallel not in (Parallel.SERIAL, Parallel.VECTOR, Parallel.TILE):
            self.refuse(axis, f"is a loop of kind {as_data(loop.parallel)}, which takes one turn")
        if nest and nest.has(Role.SCAN) and loop.lanes > 1:
            self.refuse(axis, "has the lanes of a scan, whose vectors wait for one another")
        if nest and loop.lanes == 1 and self.leaves_of(self.outer, Parallel.VECTOR):
            self.refuse(axis, "lies inside a vector loop. Unroll that one")
        if nest is None and loop.lanes == 1 and any(n.domain.leaves for n in self.nests):
            self.refuse(axis, "has nests inside it. Split it, and unroll the inner part")

    def _check_tile(self, nest: Nest) -> None:
        """A staged array is copied for all the turns of the tile's loop and the vector loop."""
        leaves, kinds = self.around(nest.domain), self.outer.parallel | nest.domain.parallel
        pair = [leaf for leaf in leaves if kinds.get(leaf) in (Parallel.TILE, Parallel.VECTOR)]
        for tile in (leaf for leaf in pair if kinds[leaf] is Parallel.TILE):
            if kinds.get(leaves[0]) is not Parallel.TASK:
                self.refuse(tile, "is a tile's loop, so the launch needs tasks")
            if not any(self.leaves_of(domain, Parallel.VECTOR) for domain in self.domains):
                self.refuse(tile, "is a tile's loop, so the launch needs a vector loop")
            if Parallel.WRITTEN_OUT in kinds.values():
                self.refuse(tile, "is a tile's loop, so no axis can be written out")
            if self.pieces_around(tile, leaves[: leaves.index(tile)]) is None:
                self.refuse(tile, "is a tile's loop, so it must be the inner part of its splits")
            loops = [loop.axis for d in (self.outer, nest.domain) for loop in d.loops()]
            first, last = (self._loop_of(leaf, loops) for leaf in (pair[0], pair[-1]))
            cuts = [n for n, axis in enumerate(loops[:last]) if self._cuts(axis, loops[last])]
            if cuts and cuts[0] < first <= cuts[-1] and nest.has(Role.STORE):
                self.refuse(
                    tile, f"is a tile's loop, and lies among the parts of {as_data(pair[-1])}"
                )

    def _loop_of(self, leaf: IterDomain, loops: Sequence[IterDomain]) -> int:
        return next(loops.index(axis) for axis in self.lineage(leaf) if axis in loops)

    def _cuts(self, axis: IterDomain, piece: IterDomain) -> bool:
        return not self.origins(axis).isdisjoint(self.origins(piece))

    def _is_in_order(self, nest: Nest) -> bool:
        """Whether the index of its innermost loop counts all its elements, in their order."""
        order = self.order_of(nest)
        if not nest.block or order is None or nest.has(Role.COMBINE):
            return False
        if not searches(nest):
            return True
        loops = nest.domain.loops()
        lineage = self.lineage(loops[-1].axis)
        is_one_axis = set(order) <= set(lineage) and nest.block is loops[-1].axis
        for sink in searches(nest):
            pairs = zip(sink.tensor.root, sink.axes, strict=True)
            reduced = [root for axis, root in pairs if root and axis.is_reduction]
            is_one_axis &= reduced == order
        splits = self.pieces_around(loops[-1].axis, self.around(nest.domain))
        if not is_one_axis or splits is None or loops[-1].parallel is Parallel.WRITTEN_OUT:
            return False
        span = nest.block.extent if loops[-1].lanes > 1 else points(nest.domain)
        self.need(compute("le", span, 2**30), nest.block, "is too long for a block of a search")
        return True

    def _fills_lines(self) -> list[Scalar]:
        """Stream only rows that fill their cache lines. A partly streamed line is very slow."""
        storing = (nest.domain for nest in self.nests if nest.has(Role.STORE))
        conditions: dict[Scalar, None] = {}
        loops = (each for domain in storing for each in self.outer.loops() + domain.loops())
        for loop in (each for each in loops if each.lanes > 1):
            axis = loop.axis
            while isinstance(split := self._made.get(axis), Split) and axis is split.inner:
                axis = split.source
            if axis.extent is not points(self.outer):
                # What a masked loop stores is never streamed.
                step = loop.lanes * (max(loop.unroll, loop.copies) if loop.masked else 1)
                is_long = compute("le", presets.STREAMING_ROW, axis.extent)
                conditions[any_of(is_multiple(axis.extent, step), is_long)] = None
        return list(conditions)
