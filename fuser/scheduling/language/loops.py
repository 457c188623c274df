"""The primitives that shape loops."""

from __future__ import annotations

from collections.abc import Sequence

from fuser.ir.domains import AxisKind, IterDomain, Merge, Split
from fuser.ir.nodes import TensorView
from fuser.ir.scalars import ZERO, Scalar, integer
from fuser.ir.sizes import as_scalar, ceil_div, compute, known, times
from fuser.scheduling.language.base import Base, Factor, as_data, primitive
from fuser.scheduling.loop_domain import THREADS, VECTORS, LoopDomain, Parallel
from fuser.scheduling.schedule import JOINING, Nest, Role, Shift, Sink, Tile
from fuser.segmentation.groups import Kind

# What the source may call a turn of the outer part of a split.
LABELS = (
    "block",
    "band",
    "tile",
    "row_tile",
    "column_tile",
    "chunk",
    "part",
    "step",
    "vector",
    "layer",
)
MOST_UNROLLED = 64
MOST_AXES = 256
_LARGEST_FACTOR = 2**40
_GIVEN_KINDS = (Parallel.TASK, Parallel.TILE, Parallel.CLUSTER, *THREADS)


class LoopPrimitives(Base):
    # Whether the launch has a GPU's threads.
    is_gpu = False

    @primitive
    def split(
        self, axis: IterDomain, factor: Factor, label: str = "block", nonempty: bool = False
    ) -> tuple[IterDomain, IterDomain]:
        """Make the axis (outer, inner), with `factor` turns of the inner. It need not divide.

        With `nonempty` the outer has a turn even if the axis has none.
        """
        if label not in LABELS:
            self.refuse(axis, f"cannot have the label {label!r}. Choose from {', '.join(LABELS)}")
        if isinstance(factor, int) and not 1 <= factor <= _LARGEST_FACTOR:
            self.refuse(axis, "needs a factor from 1 to 2**40")
        reach = compute("maximum", axis.extent, 1) if nonempty else axis.extent
        return self._split(axis, as_scalar(factor), label, reach)

    def _split(
        self, axis: IterDomain, factor: Scalar, label: str, reach: Scalar
    ) -> tuple[IterDomain, IterDomain]:
        domain = self._serial(axis)
        if axis is self.schedule.chunk and not self.is_gpu:
            self.refuse(axis, "numbers partial results, so on a CPU it is split before rfactor")
        outer, inner = self._axis(ceil_div(reach, factor), axis), self._axis(factor, axis)
        self._made[outer] = self._made[inner] = split = Split(axis, outer, inner)
        domain.transforms.append(split)
        domain.labels[outer] = label
        at = domain.leaves.index(axis)
        domain.leaves = (*domain.leaves[:at], outer, inner, *domain.leaves[at + 1 :])
        return outer, inner

    def _axis(self, extent: Scalar, like: IterDomain, kind: AxisKind | None = None) -> IterDomain:
        if len(self._made) >= MOST_AXES:
            self.refuse(like, f"would give the launch more than {MOST_AXES} axes")
        if kind is None:
            self._start_loops()
        return IterDomain(next(self.schedule.names), extent, kind or like.kind)

    def _together(self, axes: Sequence[IterDomain]) -> LoopDomain:
        if not axes:
            self.refuse(None, "needs an axis")
        domain = self.domain_of(axes[0])
        for number, axis in enumerate(axes):
            if self.domain_of(axis) is not domain:
                self.refuse(axis, f"is not in the same nest as {as_data(axes[0])}")
            if axis in axes[:number]:
                self.refuse(axis, "is named twice")
        return domain

    @primitive
    def merge(self, *axes: IterDomain) -> IterDomain:
        """Make the axes one, outermost first, in the place of the first."""
        domain = self._together(axes)
        for axis in axes:
            self._serial(axis)
        outer = axes[0]
        for inner in axes[1:]:
            result = self._axis(times(outer.extent, inner.extent), outer)
            self._made[result] = merge = Merge(outer, inner, result)
            domain.transforms.append(merge)
            domain.leaves = tuple(
                result if leaf is outer else leaf for leaf in domain.leaves if leaf is not inner
            )
            if domain.labels.get(inner) == "vector":
                domain.labels[result] = "item"
            outer = result
        return outer

    @primitive
    def reorder(self, *axes: IterDomain) -> None:
        """Move these loops to the outside of their nest, in this order."""
        domain = self._together(axes)
        self._start_loops()
        domain.leaves = (*axes, *(leaf for leaf in domain.leaves if leaf not in axes))

    @primitive
    def move(self, axis: IterDomain, nest: Nest | None = None) -> None:
        """Move an outer loop into a nest or, with none, a nest's loop out.

        The nest is that of a pointwise kernel, or one that accumulates in memory.
        """
        source, own = self.domain_of(axis), nest or self.nest_of(axis)
        if own is None or (own.domain is source and nest is not None):
            self.refuse(axis, "is there already")
        accumulates = own.has(Role.ACCUMULATE) and not self.group.finishers
        if self.nests != [own] or not (accumulates or self.group.kind is Kind.POINTWISE):
            self.refuse(axis, "can move only with a lone nest that is pointwise or sums in memory")
        if nest is None and not self.origins(axis) <= self.summed_roots():
            self.refuse(axis, "has moved into its nest, and cannot leave it again")
        if axis in source.parallel and not (nest and source.parallel[axis] in VECTORS):
            self.refuse(axis, "must move before it is given a kind")
        if source.unrolled:
            self.refuse(axis, f"must move before {as_data(source.unrolled)} is unrolled")
        self._start_loops()
        inner = own.domain
        if axis in source.parallel:
            inner.parallel[axis] = source.parallel.pop(axis)
            inner.masked, source.masked = source.masked, False
        if nest is None:
            inner.root = tuple(root for root in inner.root if root not in self.origins(axis))
            self._hand_over(axis, inner, self.outer)
        elif self.origins(axis).isdisjoint(self.summed_roots()):
            self._hand_over(axis, source, inner)
        else:
            source.leaves = tuple(leaf for leaf in source.leaves if leaf is not axis)
            inner.leaves += (axis,)

    @primitive
    def compute_at(self, tensor: TensorView) -> None:
        """Compute a tile of the tensor for each turn of a pointwise kernel's outer loops.

        It gets a new nest over the axes that were moved into the last. Calls that follow and name
        those axes mean the new nest's.
        """
        last, anchor = (
            self.nests[-1],
            next((a for a in self.group.outer if a.tensor is tensor), None),
        )
        if self.group.kind is not Kind.POINTWISE or not anchor or not last.domain.root:
            self.refuse(None, "needs a value of a pointwise kernel, and loops moved into its nest")
        if any(sink.tensor is tensor for nest in self.nests[:-1] for sink in nest.sinks):
            self.refuse(None, f"{tensor} has a tile already")
        roots = dict(zip(self.group.outer[anchor], sorted(self.roots, key=as_data), strict=True))
        axes = tuple(roots.get(axis) for axis in range(tensor.ndim))
        sink = Sink(Role.KEEP, tensor, axes, Tile(last.domain.root))
        self.nests.insert(-1, Nest(LoopDomain(last.domain.root), (sink,), len(self.nests)))

    def _hand_over(self, axis: IterDomain, source: LoopDomain, target: LoopDomain) -> None:
        source.leaves = tuple(leaf for leaf in source.leaves if leaf is not axis)
        target.root, target.leaves = (axis, *target.root), (axis, *target.leaves)

    def summed_roots(self) -> set[IterDomain]:
        """Those that sinks reduce over by accumulating in memory."""
        sinks = (s for nest in self.nests for s in nest.sinks if s.role is Role.ACCUMULATE)
        pairs = (pair for s in sinks for pair in zip(s.tensor.root, s.axes, strict=True))
        return {root for axis, root in pairs if root and axis.is_reduction}

    @primitive
    def parallelize(self, axis: IterDomain, parallel: Parallel) -> None:
        """Give the turns to tasks, threads or a cluster's blocks, or mark a tile's second loop.

        On a CPU, a task takes the turns of its threads and its cluster one after another.
        """
        domain, nest = self._serial(axis), self.nest_of(axis)
        if parallel not in _GIVEN_KINDS:
            kinds = ", ".join(map(as_data, _GIVEN_KINDS))
            self.refuse(axis, f"can be given only one of the kinds {kinds}")
        if parallel is Parallel.TASK and nest and not nest.sinks:
            self.refuse(axis, "is a loop of a nest, and only outer loops can be tasks")
        if parallel is Parallel.TASK and nest:
            sink = nest.sinks[-1] if nest.sinks[0].role is Role.PREFETCH else nest.sinks[0]
            self.refuse(
                axis,
                f"is a loop of the nest that must {sink.role.value} {sink.tensor}, and tasks "
                "cannot wait for one another",
            )
        if parallel is Parallel.CLUSTER and not nest:
            self.refuse(axis, "is an outer loop, and a cluster shares one turn of those")
        around = self.domains if nest is None else [self.outer, domain]
        for other in (leaf for each in around for leaf in self.leaves_of(each, parallel)):
            self.refuse(axis, f"and {as_data(other)} cannot both be of kind {as_data(parallel)}")
        self._start_loops()
        domain.parallel[axis] = parallel

    @primitive
    def vectorize(
        self,
        axis: IterDomain,
        lanes: int | None = None,
        masked: bool = False,
        peel: bool = False,
        shift: Factor = 0,
        lead: TensorView | None = None,
        along: Sequence[IterDomain | None] = (),
    ) -> tuple[IterDomain, IterDomain]:
        """Split the axis into (vectors, lanes). By default the lanes fill a register.

        On a CPU, `masked` gives all that is left after the unrolled turns to one masked loop.
        On a GPU, vectors start up to `shift` elements early, where `lead` is aligned; `along` has
        the root for each of its axes. With `peel` they are whole, and a line's ends go singly.
        """
        domain, nest = self._serial(axis), self.nest_of(axis)
        lanes = self.schedule.lanes if lanes is None else lanes
        self._check_lanes(axis, lanes)
        around = self.domains if nest is None else [self.outer, domain]
        for other in (leaf for each in around for leaf in self.leaves_of(each, *VECTORS)):
            self.refuse(axis, f"would put one vector loop inside another, {as_data(other)}")
        has_width = self.is_gpu and any(self.leaves_of(d, *VECTORS) for d in self.domains)
        if has_width and lanes != self.schedule.lanes:
            self.refuse(axis, f"must have {self.schedule.lanes} lanes, as the other nests do")
        most = as_scalar(shift) if self.is_gpu else ZERO
        if known(most) not in (None, 0, lanes - 1):
            self.refuse(axis, f"can shift its vectors by 0 or {lanes - 1} elements")
        if most is not ZERO:
            roots = {None, *self.outer.root, *domain.root}
            is_stored = lead in self.segment.inputs or lead in self.segment.outputs
            if not lead or not is_stored or len(along) != lead.ndim or not roots >= {*along}:
                self.refuse(axis, "needs an array to lead its vectors, and a root for each axis")
        if lanes != self.schedule.lanes and not self.is_gpu:
            # A CPU has one width. Its vectors take the lanes in turn, or under a mask.
            vectors, axis = self._split(axis, integer(lanes), "vector", axis.extent)
            inner = self._split(axis, integer(self.schedule.lanes), "block", axis.extent)[1]
            domain.parallel[inner] = Parallel.VECTOR
            return vectors, inner
        reach = axis.extent if peel or most is ZERO else compute("add", axis.extent, most)
        vectors, inner = self._split(
            axis, integer(lanes), "vector" if self.is_gpu else "block", reach
        )
        kind = Parallel.PEELED if peel else Parallel.SHIFTED
        domain.parallel[inner] = kind if self.is_gpu else Parallel.VECTOR
        domain.masked, self.schedule.lanes = masked and not self.is_gpu, lanes
        if lead and most is not ZERO:
            self.schedule.shifts[vectors] = Shift(Sink(Role.PREFETCH, lead, tuple(along)), most)
            self.schedule.passed[most] = "max_shift"
        return vectors, inner

    def _check_lanes(self, axis: IterDomain, lanes: int) -> None:
        raise NotImplementedError

    @primitive
    def unroll(self, axis: IterDomain, turns: int | None = None) -> None:
        """Take `turns` turns of a nest's innermost loop at once, or else all the turns of an axis.

        Those of an axis run abreast through the nests inside it. Just outside the lanes of a
        reduction, each has accumulators of its own.
        """
        count = known(axis.extent) if turns is None else turns
        if count is None:
            self.refuse(axis, "has no fixed extent. Split it, or say how many turns to take")
        if not 1 <= count <= MOST_UNROLLED:
            self.refuse(axis, f"can take from 1 to {MOST_UNROLLED} turns at once")
        if turns is None:
            self._serial(axis).parallel[axis] = Parallel.UNROLLED
        else:
            domain = self.domain_of(axis)
            if domain.unrolled:
                self.refuse(axis, f"is in a nest that already unrolls {as_data(domain.unrolled)}")
            domain.unrolled, domain.copies = axis, turns
        self._start_loops()

    @primitive
    def in_blocks(self, axis: IterDomain) -> None:
        """Start a nest's accumulators afresh for each run of this loop, and keep a total outside.

        That keeps a long sum accurate. A search that meets its elements in order gets quicker.
        """
        nest = self.nest_of(axis)
        if nest is None or not nest.has(*JOINING):
            self.refuse(axis, "is not a loop of a reduction or a scan")
        if nest.block:
            self.refuse(axis, f"is in a nest that already has blocks of {as_data(nest.block)}")
        self._start_loops()
        nest.block = axis
