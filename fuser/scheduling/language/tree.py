"""The primitives that build a tree of nests, for a segment that holds a contraction.

Its plan has only the outer loops. Each nest is then put inside another, and computes a tensor
there into a tile of scratch, for the nests that follow it.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from fuser.analysis.contractions import Factor
from fuser.ir.domains import IterDomain, Split
from fuser.ir.nodes import TensorView
from fuser.ir.scalars import ONE
from fuser.scheduling.language.base import as_data, primitive
from fuser.scheduling.language.sketch import Sketch
from fuser.scheduling.loop_domain import LoopDomain
from fuser.scheduling.schedule import Nest, Role, Schedule, Sink, Tile
from fuser.segmentation.anchors import Anchor

MOST_NESTS = 128


class TreePrimitives(Sketch):
    offered = (
        *("plan", "split", "merge", "reorder", "parallelize", "vectorize", "unroll", "in_blocks"),
        *("nest", "compute", "cache", "store"),
    )

    def _plan_loops(self, name: str, keep: Sequence[TensorView], online: bool) -> Schedule:
        """The roots are the outer axes, and then each anchor's other axes."""
        if keep:
            self.refuse(None, "keeps no rows beside a contraction. Use cache")
        names, lead = itertools.count(), self.group.products[0]
        outer = [IterDomain(next(names), lead.space[a].extent) for a in self.group.outer[lead]]
        # For each anchor, the root of each axis of its space.
        self.axes: dict[Anchor, dict[int, IterDomain]] = {}
        for anchor in self.segment.anchors:
            own = self.axes[anchor] = dict(zip(self.group.outer[anchor], outer, strict=True))
            for axis in (
                *self.group.inner(anchor),
                *([anchor.terms.depth] if anchor.terms else ()),
            ):
                own[axis] = IterDomain(next(names), anchor.space[axis].extent)
        self._parents: dict[Nest, Nest | None] = {}
        # The anchor that a tile is for, if it is not one itself.
        self._readers: dict[Tile, TensorView] = {}
        return Schedule(name, LoopDomain(outer), [], names)

    def _planned(self) -> None:
        roots = (axis for axes in self.axes.values() for axis in axes.values())
        self.roots = sorted(set(roots), key=lambda axis: axis.name)

    @property
    def nests(self) -> list[Nest]:
        return list(self._parents)

    def domain_of(self, leaf: IterDomain) -> LoopDomain:
        """Of several nests that loop over it, the last."""
        found = (domain for domain in reversed(self.domains) if leaf in domain.leaves)
        return next(found, None) or super().domain_of(leaf)

    def path_to(self, nest: Nest | None) -> list[Nest]:
        """The nests that it lies inside, outermost first, and itself."""
        return [*self.path_to(self._parents[nest]), nest] if nest else []

    @primitive
    def nest(self, over: Sequence[IterDomain] = (), inside: Nest | None = None) -> None:
        """Add a nest with these loops, last in each turn of another or of the outer loops.

        The loops around it give those axes up. Nests are numbered from 0, as they are added.
        """
        around = [self.outer, *(each.domain for each in self.path_to(inside))]
        if len(self._parents) >= MOST_NESTS or (inside and inside.sinks):
            self.refuse(None, f"can add {MOST_NESTS} nests, inside none that computes a tensor")
        for number, axis in enumerate(over):
            made = (self._made.get(each) for each in self.lineage(axis)[:-1])
            inner = [each.inner for each in made if isinstance(each, Split)]
            if inner != self.lineage(axis)[:-1] or axis in over[:number]:
                self.refuse(axis, "must be named once, and be a root or the inner part of a split")
            if any(axis in domain.parallel for domain in around):
                self.refuse(axis, "already has a kind of loop, outside this nest")
        for domain in around:
            domain.leaves = tuple(leaf for leaf in domain.leaves if leaf not in over)
        nest = Nest(LoopDomain(over), number=len(self._parents))
        (inside.children if inside else self.schedule.nests).append(nest)
        self._parents[nest] = inside

    @primitive
    def compute(self, tensor: TensorView, nest: Nest, by: Sequence[IterDomain] = ()) -> None:
        """Reduce over the loops of this nest.

        A contraction adds up one piece of its depth there, for each turn of an unrolled loop
        inside that, into a tile with the axes `by`. Another result stays in registers.
        """
        anchor = self._anchor(tensor, nest)
        if nest.sinks or not (anchor.reduced or anchor.is_product):
            self.refuse(None, f"needs a reduction, and a nest for {tensor} alone")
        if by and not anchor.is_product:
            self.refuse(by[0], f"cannot index {tensor}, which stays in registers. Use cache")
        sink = Sink(
            Role.REDUCE, tensor, tuple(map(self.axes[anchor].get, range(len(anchor.space))))
        )
        if anchor.is_product:
            sink = Sink(Role.CONTRACT, tensor, sink.axes, self._tile(sink.result.axes, by))
        nest.sinks = (sink,)

    @primitive
    def cache(
        self,
        tensor: TensorView,
        nest: Nest,
        by: Sequence[IterDomain] = (),
        reader: TensorView | None = None,
    ) -> None:
        """Compute the tensor in this nest, into a tile with the axes `by`, outermost first.

        For an operand of a reduction, that is the `reader`, whose axes it then has.
        """
        anchor = self._anchor(reader or tensor, nest)
        axes = self.axes[anchor]
        own = self._logical(anchor)
        if reader:
            found = next((f for f in operands_of(anchor) if f.tensor is tensor), None)
            if not found:
                self.refuse(None, f"{tensor} is not an operand that {reader} reduces")
            own = tuple(None if axis is None else axes.get(axis) for axis in found.axes)
        tile = self._tile(own, by)
        if reader:
            self._readers[tile] = reader
        nest.sinks = (Sink(Role.KEEP, tensor, own, tile), *nest.sinks)

    @primitive
    def store(self, tensor: TensorView, nest: Nest) -> None:
        """Write a result of the kernel in this nest."""
        anchor = self._anchor(tensor, nest)
        if tensor not in self.segment.outputs:
            self.refuse(None, f"{tensor} is not a result of this kernel")
        nest.sinks += (Sink(Role.STORE, tensor, self._logical(anchor)),)

    def _anchor(self, tensor: TensorView, nest: Nest) -> Anchor:
        if nest.children or nest.has(Role.REDUCE, Role.CONTRACT):
            self.refuse(None, f"nest {nest.number} already has nests or a reduction inside it")
        anchor = next((each for each in self.axes if each.tensor is tensor), None)
        if not anchor:
            names = ", ".join(str(each.tensor) for each in self.axes)
            self.refuse(None, f"{tensor} has no axes of its own here. Choose from {names}")
        return anchor

    def _logical(self, anchor: Anchor) -> tuple[IterDomain | None, ...]:
        return tuple(self.axes[anchor].get(anchor.axis_of(n)) for n in range(anchor.tensor.ndim))

    def _tile(self, own: Sequence[IterDomain | None], by: Sequence[IterDomain]) -> Tile:
        roots = [self.lineage(axis)[-1] for axis in by]
        for number, (axis, root) in enumerate(zip(by, roots, strict=True)):
            if root not in own or root in roots[:number] or self.origins(axis) != {root}:
                names = ", ".join(str(as_data(each)) for each in own if each)
                self.refuse(axis, f"must be the only one from one of the tensor's axes, {names}")
        return Tile(tuple(own.index(axis) if axis in own else axis for axis in by))


def operands_of(anchor: Anchor) -> tuple[Factor, ...]:
    """What a reduction can have cached."""
    if anchor.terms or not anchor.reduced:
        return anchor.terms.factors if anchor.terms else ()
    (operand,) = anchor.tensor.producers
    pairs = enumerate(operand.shape)
    return (Factor(operand, tuple(n if size is not ONE else None for n, size in pairs)),)
