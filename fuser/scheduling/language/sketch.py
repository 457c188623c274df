"""A sketch is one launch in the making: a plan, the calls made on it, and a last check."""

from __future__ import annotations

from collections.abc import Sequence

from fuser.analysis.shifts import ShiftedSum, shifted_sum
from fuser.dtypes import DataType
from fuser.ir.domains import IterDomain, Merge, Split
from fuser.ir.nodes import TensorView
from fuser.ir.scalars import ONE, Constant, ScalarOp, apply, fold
from fuser.ir.sizes import any_of, as_scalar, compute, known, product
from fuser.scheduling.language.base import Factor, Partials, as_data, primitive
from fuser.scheduling.language.stages import StagePrimitives
from fuser.scheduling.loop_domain import VECTORS, LoopAxis, LoopDomain, Parallel, has_spare_turns
from fuser.scheduling.nesting import (
    can_be_kept,
    plan_nests,
    plan_scatter,
    plan_tallies,
    scatter_steps,
    tallies_of,
)
from fuser.scheduling.schedule import Nest, Role, Schedule
from fuser.segmentation.groups import Kind
from fuser.segmentation.segments import Segment

_ONE, _MOST_TURNS = (Constant(DataType.Double, count) for count in (1.0, 2.0**56))


def online_sums(segment: Segment) -> dict[TensorView, ShiftedSum]:
    """The sums that can run beside the maximum that their terms are shifted by."""
    group = segment.group
    along_rows = [anchor.tensor for anchor in group.outer if group.kind is Kind.ROWS]
    forms = {tensor: shifted_sum(tensor, set(segment.inputs)) for tensor in along_rows}
    return {t: form for t, form in forms.items() if form and form.maximum in forms}


class Sketch(StagePrimitives):
    @primitive
    def plan(
        self,
        name: str,
        keep: Sequence[TensorView] = (),
        online: bool = False,
        stage: int | None = None,
        finisher: int | None = None,
        step: Role | None = None,
        owners: Factor | None = None,
    ) -> None:
        """Start with plain loops for the segment, a `stage` of it, or a `finisher` of its columns.

        The rows to `keep` are computed once, for all later nests. On a GPU, `online` sums run
        beside their maximum. A scatter has a launch for its base and one for each `step` of its
        updates, whose targets a GPU may share out among `owners`.
        """
        if not (name.isascii() and name.isidentifier()):
            self.refuse(None, "needs a name of letters, digits and underscores")
        if stage is not None:
            if not 1 <= stage <= len(self.segment.stages):
                self.refuse(None, f"the kernel has {len(self.segment.stages)} stages, from 1")
            self.segment = self.segment.stages[stage - 1]
        self.group = self.segment.group
        if finisher is not None:
            if not 0 <= finisher < len(self.group.finishers):
                self.refuse(None, f"the kernel has {len(self.group.finishers)} finishers, from 0")
            self.group, self._is_part = self.group.finishers[finisher], True
        for tensor in keep:
            if not any(a.tensor is tensor and can_be_kept(a, self.group) for a in self.group.outer):
                self.refuse(None, f"{tensor} is not a row that this launch computes")
        if step is None:
            self.schedule = self._plan_loops(name, keep, online)
        else:
            self.schedule = self._plan_updates(name, step, owners)
        self.schedule.stage = None if stage is None else self.segment
        self.roots = [axis for domain in self.domains for axis in domain.root]
        self._planned()

    def _plan_loops(self, name: str, keep: Sequence[TensorView], online: bool) -> Schedule:
        shifted = online_sums(self.segment) if online and self.is_gpu else {}
        early = {tensor: form.maximum for tensor, form in shifted.items()}
        schedule = plan_nests(name, self.segment, self.group, keep, early)
        schedule.shifted = shifted
        return schedule

    def _planned(self) -> None:
        raise NotImplementedError

    def _plan_updates(self, name: str, step: Role, owners: Factor | None) -> Schedule:
        if self.group.kind is not Kind.SCATTER:
            self.refuse(None, "only a scatter has steps")
        (tensor,) = self.segment.outputs
        has_tallies = self.is_gpu and tensor in self._partials
        if step is Role.SCATTER and not has_tallies:
            owners = owners if self.is_gpu else None
            count = None if owners is None else known(owners)
            if count is not None and (not 1 <= count <= 1024 or count & count - 1):
                self.refuse(None, "needs owners that are a power of two, up to 1024")
            return plan_scatter(
                name, tensor, self.is_gpu, None if owners is None else as_scalar(owners)
            )
        if not self.is_gpu or step not in scatter_steps(tensor):
            self.refuse(None, f"this scatter has no step {as_data(step)} on this target")
        schedule = plan_tallies(name, tensor, step, self.storage)
        if not has_tallies:
            self._partials[tensor] = Partials(ONE, tallies_of(tensor, self.storage))
        schedule.partials[tensor] = self._partials[tensor].arrays
        return schedule

    def finish(self) -> Schedule:
        """Check what can only be judged whole, and work out what follows from the calls."""
        self._start_loops()
        self._check_chunks()
        if self._is_part:
            self._check_results()
        for nest in self.nests:
            self._check_order(nest)
        self._finish()
        for domain in self.domains:
            self._check_vector(domain)
            self._check_unrolling(domain)
        for nest in self.nests:
            self._count_block_loops(nest)
        if self.summed_roots():
            self._check_accumulators()
        self.schedule.when, self.schedule.calls = self.when, tuple(self.calls)
        return self.schedule

    def _finish(self) -> None:
        raise NotImplementedError

    def bound_turns(self) -> None:
        """Splits that overshoot must not make a count wrap. No automatic schedule comes near."""
        merges = [(t.outer, t.inner) for t in self._made.values() if isinstance(t, Merge)]
        for axes in (*merges, *map(self.around, self.domains)):
            if any(
                isinstance(self._made.get(a), Split) for axis in axes for a in self.lineage(axis)
            ):
                counts = (ScalarOp(DataType.Double, "cast", (axis.extent,)) for axis in axes)
                total = fold("mul", (apply("maximum", count, _ONE) for count in counts), _ONE)
                reason = "gives the loops more than 2**56 turns, with those past their ends"
                self.need(apply("lt", total, _MOST_TURNS), axes[-1], reason)

    def around(self, domain: LoopDomain) -> tuple[IterDomain, ...]:
        """Its leaves, after those that it lies inside."""
        return domain.leaves if domain is self.outer else self.outer.leaves + domain.leaves

    def hoisted(self, nest: Nest) -> IterDomain | None:
        """The chunks, if they were cut from this nest."""
        chunk = self.schedule.chunk
        return chunk if chunk and self.origins(chunk) <= set(nest.domain.root) else None

    def order_of(self, nest: Nest) -> list[IterDomain] | None:
        return self.walk_order([*filter(None, [self.hoisted(nest)]), *nest.domain.leaves])

    def _check_chunks(self) -> None:
        cut = next(filter(self.hoisted, self.nests), None)
        for nest in self.nests:
            if nest.has(Role.PARTIAL, Role.ACCUMULATE) and not self.schedule.chunk:
                self.refuse(None, f"nest {nest.number} leaves partial results, and needs rfactor")
            if nest.has(Role.PARTIAL) and nest is not cut:
                self.refuse(self.schedule.chunk, f"makes no chunks for nest {nest.number}")
            is_scan = nest.has(Role.SCAN)
            if is_scan and any(n.has(Role.COMBINE) for n in self.nests) != (nest is cut):
                self.refuse(
                    self.schedule.chunk, "is a scan in chunks only with rfactor and combine"
                )
            may_repeat = self.is_gpu and (nest.has(Role.COMBINE) or not nest.domain.root)
            if cut and nest is not cut and not may_repeat:
                self.refuse(
                    self.schedule.chunk, f"would run nest {nest.number} once for each chunk"
                )

    def reads(self) -> set[TensorView]:
        """The results and inputs that the launch needs."""
        return {t for nest in self.nests for t in self._reads(nest)}

    def _reads(self, nest: Nest) -> set[TensorView]:
        found: set[TensorView] = set()
        for sink in nest.sinks:
            if sink.role is Role.STORE and self.is_result(sink.tensor):
                found.add(sink.tensor)
            elif sink.role not in (Role.COMBINE, Role.PREFETCH):
                form = self.schedule.shifted.get(sink.tensor)
                found |= self.behind(sink.tensor, True) - {form and form.maximum}
        return found

    def _check_results(self) -> None:
        ready: set[TensorView] = set()
        for nest in self.nests:
            ready.update(sink.tensor for sink in nest.sinks if sink.role is Role.SCAN)
            for tensor in sorted(filter(self.is_result, self._reads(nest) - ready), key=str):
                self.refuse(None, f"nest {nest.number} needs {tensor}, which no nest before gives")
            ready.update(s.tensor for s in nest.sinks if s.role in (Role.REDUCE, Role.COMBINE))

    def _check_order(self, nest: Nest) -> None:
        for sink in nest.sinks:
            if sink.role is Role.SCAN and self.order_of(nest) is None:
                self.refuse(nest.domain.leaves[0], f"takes the scan {sink.tensor} out of order")
            if sink.role is Role.SCATTER and nest.domain.root:
                line = nest.domain.root[0]
                along = [leaf for leaf in nest.domain.leaves if line in self.origins(leaf)]
                if self.walk_order(along) is None:
                    self.refuse(along[0], f"takes the updates of {sink.tensor} out of order")
                for leaf in along:
                    if leaf in nest.domain.parallel:
                        self.refuse(leaf, f"has updates of {sink.tensor} that may hit one element")

    def _check_vector(self, domain: LoopDomain) -> None:
        leaves = self.around(domain)
        for leaf in self.leaves_of(domain, *VECTORS):
            if self.schedule.chunk in self.lineage(leaf):
                self.refuse(leaf, "has lanes, and so cannot number chunks")
            if domain is self.outer and any(s.tile for nest in self.nests for s in nest.sinks):
                self.refuse(leaf, "has lanes, so it must be a loop of the tiles")
            # A CPU cuts its last loop where a split ends, if that is at a known turn.
            made = (self._made.get(axis) for axis in self.lineage(leaf))
            is_fixed = all(known(each.inner.extent) for each in made if isinstance(each, Split))
            can_cut = is_fixed and not self.is_gpu and leaf is leaves[-1]
            can_cut &= domain is not self.outer or not any(n.domain.leaves for n in self.nests)
            if not can_cut and self.pieces_around(leaf, leaves[: leaves.index(leaf)]) is None:
                self.refuse(
                    leaf,
                    "has lanes, so it must be the inner part of each split that it comes from, "
                    "with the outer parts outside it",
                )

    def _check_unrolling(self, domain: LoopDomain) -> None:
        if domain.unrolled and domain.copies > 1:
            loop = (
                next(loop for loop in domain.loops() if loop.copies > 1) if domain.leaves else None
            )
            if not loop or not self.related(domain.unrolled, loop.axis):
                self.refuse(
                    domain.unrolled, "is not the innermost loop. Split it, and unroll a part"
                )
            self._check_copies(domain, domain.unrolled, loop)

    def _check_copies(self, domain: LoopDomain, axis: IterDomain, loop: LoopAxis) -> None:
        raise NotImplementedError

    def related(self, a: IterDomain, b: IterDomain) -> bool:
        return a in self.lineage(b) or b in self.lineage(a)

    def _count_block_loops(self, nest: Nest) -> None:
        if nest.block:
            loops = nest.domain.loops()
            starts = (n for n, loop in enumerate(loops) if self.related(nest.block, loop.axis))
            if (start := next(starts, None)) is None or any(
                loop.threads or loop.lanes > 1 for loop in loops[:start]
            ):
                self.refuse(nest.block, "must be a whole loop, outside its threads and lanes")
            nest.block_loops = start

    def _check_accumulators(self) -> None:
        """A chunk clears them, and each of its blocks of rows moves them to its partial results."""
        summed, chunk = self.summed_roots(), self.schedule.chunk
        assert chunk is not None
        first, *others = self.outer.loops()
        if chunk not in self.lineage(first.axis) or not others or others[0].lanes > 1:
            self.refuse(chunk, "must be the first loop, with a loop over blocks of rows after it")
        rows = [loop.axis for loop in others]
        if len(others) < 2 or others[0] != LoopAxis(rows[0], Parallel.SERIAL):
            self.refuse(rows[0], "must be a plain loop over blocks, with one over rows inside it")
        split = self._made.get(rows[0])
        is_spare = isinstance(split, Split) and rows[0] is split.outer and has_spare_turns(split)
        axes = [rows[0]] if is_spare else sorted(self.origins(rows[0]), key=as_data)
        has_block = compute("le", 1, product(axis.extent for axis in axes))
        reason = "has no turns, and each chunk needs a block. Split it nonempty"
        self.need(any_of(has_block, compute("eq", chunk.extent, 0)), rows[0], reason)
        for loop in (loop for loop in others if loop.threads):
            self.refuse(loop.axis, "has threads that would share accumulators. Give them chunks")
        for nest in self.nests:
            for leaf in nest.domain.leaves:
                vectors = self.leaves_of(nest.domain, *VECTORS)
                is_inside = (
                    vectors
                    and leaf in nest.domain.leaves[nest.domain.leaves.index(vectors[0]) + 1 :]
                )
                if not summed.isdisjoint(self.origins(leaf)) and not is_inside:
                    self.refuse(leaf, "is added up in memory, so it must be outer or inside lanes")
            rows += (a for a in nest.domain.leaves if not summed.isdisjoint(self.origins(a)))
            for root in sorted(summed.intersection(nest.domain.root), key=as_data):
                self.refuse(root, "is added up, and must move out of its nest")
        for axis in rows:
            if not self.origins(axis) <= summed:
                self.refuse(axis, "is not added up, so it must be part of the first loop")
        if self.walk_order([chunk, *rows]) is None:
            self.refuse(chunk, "must be followed by the rest of the rows, in their order")
