"""Where each tensor of a flow lies, and the steps that put it there.

A write goes in place if the loop at hand owns the memory, and nothing that lies there is needed
afterwards. A view that is still needed is copied out first. Failing that, the write gets a copy.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from fuser.analysis.algebra import Algebra
from fuser.analysis.layout import dense, layout_of_view, view_chain
from fuser.analysis.windows import are_apart, window_of
from fuser.ir.editor import Editor
from fuser.ir.library import product_as_code
from fuser.ir.nodes import Blank, Expand, Fusion, Gather, TensorView
from fuser.ir.scalars import ONE, Scalar
from fuser.segmentation.groups import Kind
from fuser.segmentation.segments import Cut
from fuser.segmentation.storage import Allocation, Location, Storage, allocate
from fuser.sequencing import kernels
from fuser.sequencing.policy import Policy
from fuser.sequencing.steps import Step, Swap


@dataclass(eq=False)
class OpenBody:
    """A body whose steps are being written."""

    # What a write here may take over, and the part of that which was made here.
    owned: set[Allocation]
    made: set[Allocation] = field(default_factory=set)
    steps: list[Step] = field(default_factory=list)
    # The first section in it, and the times of an arm that cannot follow it.
    first_section: int = 0
    skipped: range = range(0)


class Locator:
    def __init__(self, fusion: Fusion, storage: Storage, policy: Policy) -> None:
        self._storage, self._liveness, self._ranges = storage, policy.liveness, policy.ranges
        self._products, self.editor = policy.products_as_code, Editor(fusion, storage.names)
        self._section_of = fusion.section_of
        self._locations: dict[TensorView, Location] = {}
        self._residents: dict[Allocation, list[TensorView]] = {}
        # In a kernel, the tensors of rank 0 are scalars.
        self.scalars: dict[TensorView, Scalar] = {}
        self.in_kernel = False
        self.scopes = [OpenBody(set())]
        self.time = self.section = 0
        self.swapped: set[Allocation] = set()
        self.cuts: list[Cut] = []
        # Every allocation so far, in order.
        self.allocations: dict[Allocation, None] = {}
        for tensor, location in list(storage.locations.items()):
            self.settle(tensor, location)

    def add(self, *steps: Step) -> None:
        self.scopes[-1].steps += steps

    @contextlib.contextmanager
    def inside(self, scope: OpenBody) -> Iterator[OpenBody]:
        self.scopes.append(scope)
        yield scope
        self.scopes.pop()

    # Finding

    def settle(self, tensor: TensorView, location: Location) -> None:
        self._locations[tensor] = replace(location, shape=tensor.shape)
        self._residents.setdefault(location.allocation, []).append(tensor)

    def _chain(self, tensor: TensorView) -> list[TensorView]:
        """From the latest tensor at hand that this is a view of, or else the first, to this."""
        base, views = view_chain(tensor)
        chain = [base, *views]
        at_hand = (n for n, t in enumerate(chain) if t in self._locations or t in self.scalars)
        return chain[max(at_hand, default=0) :]

    def locate(self, tensor: TensorView) -> Location | None:
        first, *views = self._chain(tensor)
        if first in self.scalars or first not in self._locations:
            return None
        stored = self._locations[first]
        layout = layout_of_view(views, stored.layout)
        return Location(stored.allocation, tensor.shape, layout) if layout else None

    def locate_distinct(self, tensor: TensorView) -> Location | None:
        """The same, if each element has memory of its own."""
        repeats = any(isinstance(view.op, Expand) for view in self._chain(tensor)[1:])
        return None if repeats else self.locate(tensor)

    def _find(self, tensor: TensorView) -> Location | Scalar | None:
        return self.scalars.get(tensor) or self.locate(tensor)

    def reads(self, tensors: Iterable[TensorView]) -> set[Allocation]:
        """The memory that computing these would read."""
        found = map(self._find, kernels.needed_from(list(tensors), self._find))
        return {each.allocation for each in found if isinstance(each, Location)}

    def may_fail(self, tensor: TensorView) -> bool:
        """Whether computing it takes an index that could be refused."""
        needed = kernels.needed_from([tensor], self._find)
        return any(isinstance(t.op, Gather) and not self._find(t) for t in needed)

    def stand_in(self, tensor: TensorView, location: Location) -> TensorView:
        """A tensor like this one that is read from there, as long as nothing is written there."""
        copy = self._storage.copy(tensor)
        self._locations[copy] = replace(location, shape=tensor.shape)
        return copy

    # Computing

    def new(self, tensor: TensorView, order: tuple[int, ...] | None = None) -> Location:
        location = allocate(str(tensor), "temporary", tensor.dtype, tensor.shape, order)
        self._note(location.allocation)
        return location

    def _note(self, allocation: Allocation) -> None:
        if allocation not in self.allocations and allocation.kind != "argument":
            self.allocations[allocation] = None
            self.scopes[-1].owned.add(allocation)
            self.scopes[-1].made.add(allocation)

    def store(self, tensors: Sequence[TensorView]) -> None:
        """Give each tensor new memory, where it is found from now on."""
        targets = {tensor: self.new(tensor) for tensor in tensors}
        self.fill(targets)
        for tensor, location in targets.items():
            self.settle(tensor, location)

    def copy(self, tensor: TensorView, order: tuple[int, ...] | None = None) -> Location:
        self.fill({tensor: (location := self.new(tensor, order))}, copied=order is not None)
        return location

    def fill(self, targets: Mapping[TensorView, Location], copied: bool = False) -> None:
        if targets:
            self._keep(self._compute(targets, copied))

    def _compute(self, targets: Mapping[TensorView, Location], copied: bool) -> kernels.Computation:
        fused = not self.in_kernel
        return kernels.compute(
            targets, self._find, self._storage, self._as_code, copied=copied, fused=fused
        )

    def _as_code(self, tensor: TensorView, clone: TensorView) -> TensorView:
        self.editor.line = tensor.where
        return product_as_code(self.editor, clone) if tensor in self._products else clone

    def _keep(self, computation: kernels.Computation) -> None:
        for segment in computation.segments:
            for tensor in segment.outputs:
                self._note(self._storage.locations[tensor].allocation)
        self.add(*computation.segments)
        self.cuts += computation.cuts

    # Writing in place

    def take(self, tensor: TensorView, whole: bool = False) -> Location:
        """Memory with the tensor's values, free to overwrite. A `whole` one can be swapped."""
        found = self.locate_distinct(tensor)
        may_serve = found and found.allocation in self.scopes[-1].owned
        if found and may_serve and (is_whole(found) or not whole) and self._vacate(found, tensor):
            return found
        return self.new(tensor) if isinstance(tensor.op, Blank) else self.copy(tensor)

    def _vacate(self, location: Location, taken: TensorView) -> bool:
        """Copy out the views that are needed later. Gives False if that would not be enough."""
        held: dict[TensorView, None] = {}
        own = self._chain(taken)
        for resident in self._residents.get(location.allocation, ()):
            for tensor, time in self._liveness.uses(view_chain(resident)[0]):
                if time <= self.time or any(time in scope.skipped for scope in self.scopes):
                    continue
                chain = self._chain(tensor)
                if chain[0] is not resident or resident in self.scalars:
                    continue
                # A later view may not be safe to read yet.
                view = [t for t in chain if t is resident or self._section_of[t] <= self.section][
                    -1
                ]
                is_outer = self._section_of[view] < self.scopes[-1].first_section
                if view is resident or view in own or is_outer:
                    return False
                # Its stretched copies are made again from the part that they repeat.
                stretched = (n for n, t in enumerate(chain) if n and isinstance(t.op, Expand))
                view = chain[min([chain.index(view), *(n - 1 for n in stretched)])]
                if view is resident or self._section_of[view] < self.scopes[-1].first_section:
                    return False
                held[view] = None
        self.store(list(held))
        return True

    def write(
        self, values: TensorView, location: Location, target: TensorView | None = None
    ) -> None:
        """`location` is that of the view `target`. Values that it would spoil go by a copy."""
        found = self.locate(values)
        if found and is_same_place(found, location):
            return
        computation = self._compute({values: location}, copied=True)
        if not self._is_safe(computation, location, target):
            staged = self.stand_in(values, self.copy(values))
            computation = self._compute({staged: location}, copied=True)
        self._keep(computation)

    def _is_safe(
        self, computation: kernels.Computation, location: Location, target: TensorView | None
    ) -> bool:
        """Whether each element that the last segment reads there is one that it has not written."""
        *_, last = computation.segments
        # A refused index would leave a wrong value in the caller's array.
        can_fail = any(isinstance(t.op, Gather) for anchor in last.anchors for t in anchor.ops)
        if can_fail and location.allocation.kind == "argument":
            return False
        if all(size is ONE for size in location.shape):
            return True
        (output,) = self._storage.outputs
        writer = next(anchor for anchor in last.anchors if anchor.tensor is output)
        for anchor, read in ((a, read) for a in last.anchors for read in a.reads):
            theirs = self._storage.locations.get(read.tensor)
            if read.tensor not in computation.inputs or not theirs:
                continue
            if theirs.allocation is not location.allocation:
                continue
            outer = last.group.outer
            in_step = (
                last.group.kind is Kind.POINTWISE
                and read.plain
                and is_same_place(theirs, location)
                and tuple(read.axes[axis] for axis in outer[writer]) == outer[anchor]
            )
            if not in_step and not (
                target and self._are_apart(computation.inputs[read.tensor], target)
            ):
                return False
        return True

    def _are_apart(self, a: TensorView, b: TensorView) -> bool:
        (first, *ours), (second, *theirs) = self._chain(a), self._chain(b)
        if not is_same_place(self._locations[first], self._locations[second]):
            return False
        return are_apart(
            window_of(self._ranges, first, ours), window_of(self._ranges, second, theirs)
        )

    def deliver(self, pairs: Sequence[tuple[TensorView, Location]], may_swap: bool) -> None:
        """At the end of a body, bring each value to its place, all at once."""
        placed = [(value, self.locate_distinct(value), place) for value, place in pairs]
        moved = [each for each in placed if not (each[1] and is_same_place(each[1], each[2]))]
        changed = {place.allocation for _, _, place in moved}
        swaps = {p.allocation for _, _, p in moved if may_swap and is_whole(p)}
        free = self.scopes[-1].made | swaps
        sources: dict[Allocation, Allocation] = {}
        copies: dict[TensorView, Location] = {}
        for value, found, place in moved:
            if place.allocation in swaps:
                if not (found and is_whole(found) and found.allocation in free):
                    found = self.copy(value)
                free -= {found.allocation}
                sources[place.allocation] = found.allocation
                continue
            if changed.isdisjoint(self.reads([value])):
                copies[self._storage.copy(value)] = place
            else:
                copies[self.stand_in(value, self.copy(value))] = place
        self.fill(copies, copied=True)
        for target in list(sources):
            source = sources.pop(target)
            if source is not target:
                self.swap(target, source)
                sources |= {other: source for other, wanted in sources.items() if wanted is target}

    def swap(self, first: Allocation, second: Allocation) -> None:
        self.add(Swap(first, second))
        self.swapped |= {first, second}


def is_whole(location: Location) -> bool:
    """Whether it is all of a row-major temporary."""
    allocation = location.allocation
    whole = Location(allocation, allocation.shape, dense(allocation.shape))
    return (
        allocation.kind == "temporary"
        and location.shape == whole.shape
        and is_same_place(location, whole)
    )


def is_same_place(a: Location, b: Location) -> bool:
    """Whether elements at equal positions are one. The two may differ in size."""
    if a.allocation is not b.allocation or len(a.shape) != len(b.shape):
        return False
    algebra = Algebra()
    steps = zip(a.shape, b.shape, a.layout.strides, b.layout.strides, strict=True)
    compared = [(ours, theirs) for m, n, ours, theirs in steps if m is not ONE or n is not ONE]
    compared.append((a.layout.offset, b.layout.offset))
    return all(algebra.scalar(ours) == algebra.scalar(theirs) for ours, theirs in compared)
