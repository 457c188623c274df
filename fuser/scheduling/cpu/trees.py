"""Which trees of nests a CPU can run, and what follows from their calls."""

from __future__ import annotations

from fuser.graphs import postorder
from fuser.ir.domains import IterDomain, Merge, Split
from fuser.ir.nodes import Expand, Pointwise, TensorView, View
from fuser.ir.scalars import ZERO, fold, integer
from fuser.ir.sizes import product
from fuser.scheduling.cpu import presets
from fuser.scheduling.language.base import as_data
from fuser.scheduling.language.tree import TreePrimitives, operands_of
from fuser.scheduling.loop_domain import Parallel
from fuser.scheduling.schedule import Nest, Role, Schedule, Sink
from fuser.segmentation.anchors import Anchor
from fuser.segmentation.groups import Kind
from fuser.segmentation.recomputation import cost_of
from fuser.segmentation.segments import Segment
from fuser.segmentation.storage import Storage
from fuser.targets import Cpu

_REDUCING = (Role.REDUCE, Role.CONTRACT)


class TreeSketch(TreePrimitives):
    def __init__(self, segment: Segment, storage: Storage, cpu: Cpu) -> None:
        super().__init__(segment, storage, {})
        self._cpu = cpu

    def _planned(self) -> None:
        super()._planned()
        schedule = self.schedule
        schedule.lane_bytes = max(each.tensor.dtype.itemsize for each in self.group.products)
        schedule.lanes = self._cpu.vector_bytes // schedule.lane_bytes
        work = (
            product([*(axis.extent for axis in anchor.space), integer(_picoseconds(anchor))])
            for anchor in self.segment.anchors
        )
        schedule.work = fold("add", work, ZERO)

    def _check_lanes(self, axis: IterDomain, lanes: int) -> None:
        if lanes != self.schedule.lanes:
            self.refuse(axis, f"must have the {self.schedule.lanes} lanes of this CPU's vectors")

    def reads(self) -> set[TensorView]:
        return set(self.segment.inputs)

    def finish(self) -> Schedule:
        self._check_outer()
        # Where each tile is whole: in a turn of that nest or, for None, of the outer loops.
        self._homes: dict[Sink, Nest | None] = {}
        # For each nest in running order: the tiles that it reads, and whether only in step.
        self._uses: dict[Nest, dict[Sink, bool]] = {}
        self._makers: dict[Sink, Nest] = {}
        for nest in self.nests:
            self._check_kinds(nest)
        for nest in (each for each in self.schedule.every_nest if not each.children):
            self._check_nest(nest)
        storing = [nest for nest in self.nests if nest.has(Role.STORE)]
        if self.group.kind is Kind.POINTWISE and len(storing) > 1:
            self.refuse(None, "must store in one nest, since a result may overwrite an input")
        self._share_tiles()
        self.schedule.when, self.schedule.calls = self.when, tuple(self.calls)
        return self.schedule

    def _check_outer(self) -> None:
        for leaf, kind in self.outer.parallel.items():
            if kind is not Parallel.TASK or leaf is not self.outer.leaves[0]:
                self.refuse(leaf, "is an outer loop, of which only the first can have a kind: task")
        if self.outer.unrolled:
            self.refuse(self.outer.unrolled, "has nests inside it, and no lanes")
        for call in (each for each in self.calls if "nonempty" in each.arguments):
            self.refuse(None, f"has a contraction, so {call} cannot add an empty turn")
        for merge in (each for each in self._made.values() if isinstance(each, Merge)):
            if not any(merge.result in self.lineage(leaf) for leaf in self.outer.parallel):
                self.refuse(merge.result, "is merged, so it must number the tasks")
            if self._split_of(self.outer.leaves[0]):
                self.refuse(merge.result, "numbers the tasks, and cannot be split")
            for part in (merge.outer, merge.inner):
                if (split := self._split_of(part)) and part is split.inner:
                    self.refuse(part, "is the inner part of a split, and cannot number the tasks")

    def _split_of(self, axis: IterDomain) -> Split | None:
        made = self._made.get(axis)
        return made if isinstance(made, Split) else None

    def _check_kinds(self, nest: Nest) -> None:
        domain, parent = nest.domain, self._parents[nest]
        in_lanes = parent is not None and bool(self.leaves_of(parent.domain, Parallel.VECTOR))
        kinds = [domain.parallel.get(leaf) for leaf in domain.leaves]
        has_lanes = kinds[-2:] == [None, Parallel.VECTOR]
        has_lanes = has_lanes and domain.loops()[-1].axis not in domain.leaves
        if in_lanes and (nest.children or (domain.leaves and not nest.has(*_REDUCING))):
            self.refuse(None, f"nest {nest.number} is inside lanes, so its loops must be reduced")
        for place, (leaf, kind) in enumerate(zip(domain.leaves, kinds, strict=True)):
            left = len(kinds) - 1 - place
            if kind is Parallel.UNROLLED and nest.has(Role.CONTRACT) and (place, left) == (1, 0):
                domain.parallel[leaf] = Parallel.ABREAST
            elif kind is Parallel.VECTOR:
                if left or not has_lanes or in_lanes or nest.has(*_REDUCING):
                    self.refuse(leaf, "has lanes, so it must come last, outside any reduction")
            elif kind is Parallel.TILE:
                if left != 2 or not has_lanes or nest.children or not self.outer.parallel:
                    self.refuse(leaf, "is a tile's loop, so it needs tasks, and only lanes inside")
            elif kind is not None:
                self.refuse(leaf, f"cannot be of kind {as_data(kind)} in this place")
        if domain.unrolled and not (has_lanes and domain.unrolled is domain.leaves[-2]):
            self.refuse(domain.unrolled, "can take several turns only if they are vectors")

    def _loops_around(self, nest: Nest) -> dict[IterDomain, Nest | None]:
        """Each loop from the outside in, with the tasks taken apart, and the nest that has it."""
        outer = list(self.outer.leaves)
        while outer and isinstance(merge := self._made.get(outer[0]), Merge):
            outer[:1] = merge.outer, merge.inner
        loops: dict[IterDomain, Nest | None] = dict.fromkeys(outer)
        for each in self.path_to(nest):
            for leaf in each.domain.leaves:
                if loops.setdefault(leaf, each) is not each:
                    self.refuse(leaf, f"is a loop both of nest {each.number} and of one around it")
        return loops

    def _walk(self, root: IterDomain, loops: list[IterDomain], nest: Nest) -> list[IterDomain]:
        """The root and the pieces that it is cut down to, of which the last is a loop."""
        own = [loop for loop in loops if root in self.origins(loop)]
        pieces = self.lineage(own[-1])[::-1] if own else []
        splits = [self._split_of(piece) for piece in pieces[1:]]
        parts = [split.outer for split in splits if split and split.inner in pieces]
        if not own or pieces[0] is not root or own[:-1] != parts or len(parts) < len(splits):
            self.refuse(
                own[-1] if own else root,
                f"does not give nest {nest.number} each turn of {as_data(root)} once, from the "
                "outer parts of its splits to the inner",
            )
        return pieces

    def _check_nest(self, nest: Nest) -> None:
        loops = self._loops_around(nest)
        if len({(s.role, s.tensor) for s in nest.sinks}) < len(nest.sinks):
            self.refuse(None, f"nest {nest.number} does the same twice")
        if not nest.sinks:
            self.refuse(None, f"nest {nest.number} computes nothing")
        self._uses[nest] = self._find_uses(nest)
        for sink in nest.sinks:
            walks = {root: self._walk(root, list(loops), nest) for root in sink.axes if root}
            for loop, owner in loops.items():
                # An operand may be packed again for each turn of a loop that it does not have.
                may_repeat = sink.tile in self._readers and owner is not nest
                if self.origins(loop).isdisjoint(walks) and not may_repeat:
                    self.refuse(loop, f"would have nest {nest.number} repeat {sink.tensor}")
            summed = [root for root in walks if root not in sink.result.axes]
            if sink.role is Role.REDUCE:
                self._check_reduction(nest, *summed)
            elif sink.role is Role.CONTRACT:
                self._check_contraction(nest, walks[summed[0]], loops)
            if sink.tile:
                self._homes[sink] = self._find_home(sink, nest, walks, loops)
            self._makers[sink] = nest

    def _check_reduction(self, nest: Nest, root: IterDomain) -> None:
        if nest.domain.root != (root,) or self.walk_order(nest.domain.leaves) != [root]:
            self.refuse(root, f"is reduced, so nest {nest.number} must loop over just all of it")
        if not self._parents[nest]:
            self.refuse(root, "is reduced into registers, so its nest must lie inside another")
        self._count_block_loops(nest)
        nest.in_order = len(nest.domain.leaves) == 1

    def _check_contraction(
        self, nest: Nest, pieces: list[IterDomain], loops: dict[IterDomain, Nest | None]
    ) -> None:
        first, *others = nest.domain.leaves or (None,)
        is_abreast = others == self.leaves_of(nest.domain, Parallel.ABREAST)
        if len(pieces) > 2 or first is not pieces[-1] or nest.domain.root[:1] != (first,):
            self.refuse(pieces[-1], f"must be split once at most, and start nest {nest.number}")
        if not is_abreast or not all(map(self._split_of, others)):
            self.refuse(others[0], "is inside a contraction, so it must be an unrolled inner part")

    def _find_home(
        self,
        sink: Sink,
        nest: Nest,
        walks: dict[IterDomain, list[IterDomain]],
        loops: dict[IterDomain, Nest | None],
    ) -> Nest | None:
        """The loops that pick a tile's part must all lie outside those that fill it."""
        assert sink.tile
        own, path = sink.result.axes, [None, *self.path_to(nest)]
        pieces = [own[each] if isinstance(each, int) else each for each in sink.tile.layout]
        picking: list[IterDomain] = []
        for root in filter(None, own):
            piece = next((each for each in pieces if each and root in self.origins(each)), None)
            if piece is None and not all(
                loops[a] is None for a in loops if root in self.origins(a)
            ):
                self.refuse(
                    root, f"has loops inside the outer ones, so {sink.tensor} needs room for it"
                )
            if piece and piece not in walks[root]:
                self.refuse(piece, f"is no part of the loops around nest {nest.number}")
            if piece and any(d.parallel.get(piece) is Parallel.VECTOR for d in self.domains):
                self.refuse(piece, "has lanes. Give the tile the axis that they were cut from")
            picking += (
                a for a in loops if root in self.origins(a) and piece not in self.lineage(a)
            )
        home = max((loops[a] for a in picking), key=path.index, default=None)
        for loop, owner in loops.items():
            fills = loop not in picking and not self.origins(loop).isdisjoint(walks)
            if fills and path.index(owner) <= path.index(home):
                self.refuse(loop, f"fills the tile of {sink.tensor}, so it must lie further in")
        return home

    def _can_read(self, nest: Nest, sink: Sink) -> bool:
        """Whether an earlier sink's value is whole, and still there, when this nest runs."""
        maker, path = self._makers[sink], [None, *self.path_to(nest)]
        home = self._homes[sink] if sink.tile else self._parents[maker]
        theirs = [None, *self.path_to(maker)]
        if home not in path or theirs[theirs.index(home) + 1] in path:
            return False
        roots = {root for own in nest.sinks for root in own.axes}
        known = {axis for loop in self._loops_around(nest) for axis in self.lineage(loop)}
        return all(
            isinstance(piece, int) or (piece in known and self.origins(piece) <= roots)
            for piece in (sink.tile.layout if sink.tile else ())
        )

    def _find_uses(self, nest: Nest) -> dict[Sink, bool]:
        """Give the nest its tiles. What none holds is computed again, if it is no reduction."""
        found = [s for s in self._makers if s.role is not Role.STORE and self._can_read(nest, s)]
        anchors = {anchor.tensor: anchor for anchor in self.segment.anchors}
        at_hand = {sink.tensor: sink for sink in found if sink.tile not in self._readers}
        starts, packed = [sink.tensor for sink in nest.sinks], {}
        if nest.has(*_REDUCING):
            reader = nest.sinks[0].tensor
            operands = [factor.tensor for factor in operands_of(anchors[reader])]
            packed = {s.tensor: s for s in found if s.tile and self._readers.get(s.tile) is reader}
            starts = [tensor for tensor in operands if tensor not in packed]
        stops = {*self.segment.inputs, *at_hand}
        tensors = postorder(starts, lambda tensor: () if tensor in stops else tensor.producers)
        in_step = dict.fromkeys(tensors, len(nest.sinks) == 1 and not nest.has(*_REDUCING))
        for tensor in (each for each in reversed(tensors) if each not in stops):
            if tensor in anchors and (anchors[tensor].reduced or anchors[tensor].is_product):
                self.refuse(None, f"nest {nest.number} needs {tensor}, and no nest before has it")
            is_plain = isinstance(tensor.op, Pointwise | Expand | View)
            for operand in tensor.producers:
                in_step[operand] &= is_plain and not tensor.domain.transforms and in_step[tensor]
        uses = {at_hand[tensor]: in_step[tensor] for tensor in tensors if tensor in at_hand}
        uses |= dict.fromkeys(packed.values(), False)
        nest.tiles = tuple(sink.tile for sink in uses if sink.tile)
        return uses

    def _share_tiles(self) -> None:
        """Let a tile take the memory of one that is read no more, or only as it is replaced."""
        steps = {nest: self.schedule.nests.index(self.path_to(nest)[0]) for nest in self._uses}
        # The first of the outermost nests that may overwrite each.
        free_from = {sink: steps[maker] + 1 for sink, maker in self._makers.items()}
        for nest, uses in self._uses.items():
            for sink, in_step in uses.items():
                is_alone = in_step and not self._parents[nest]
                free_from[sink] = max(free_from[sink], steps[nest] + (not is_alone))
        held: list[Sink] = []
        for sink in (sink for sink, home in self._homes.items() if home is None):
            step = steps[self._makers[sink]]
            spare = next((s for s in held if free_from[s] <= step and _alike(s, sink)), None)
            if spare and sink.tile:
                sink.tile.over = spare.tile
                held.remove(spare)
            held.append(sink)


def _alike(a: Sink, b: Sink) -> bool:
    def form(sink: Sink) -> object:
        layout = sink.tile.layout if sink.tile else ()
        pieces = [None if isinstance(each, int) else each for each in layout]
        return sink.tensor.dtype.compute, sink.rooms, pieces, pieces.count(None) < 2 or sink

    return form(a) == form(b)


def _picoseconds(anchor: Anchor) -> int:
    if anchor.is_product:
        return presets.PICOSECONDS_PER_TERM
    return sum(map(cost_of, anchor.ops)) * presets.PICOSECONDS_PER_OP
