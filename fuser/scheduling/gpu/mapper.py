"""What every kind of GPU schedule is made of: vectors, streaming loops and grids."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from fuser.analysis import algebra
from fuser.analysis.algebra import Datum
from fuser.analysis.shifts import shifted_sum
from fuser.ir.domains import IterDomain, Split
from fuser.ir.nodes import TensorView
from fuser.ir.scalars import ONE, ZERO, Scalar, ScalarOp, apply, integer
from fuser.ir.sizes import ceil_div, compute, times
from fuser.scheduling.accesses import Accesses
from fuser.scheduling.choices import adds_floats, at_least_one, is_multiple, reduce_in_blocks
from fuser.scheduling.gpu import tuning
from fuser.scheduling.gpu.shapes import lanes_for, settled
from fuser.scheduling.loop_domain import LoopDomain, Parallel
from fuser.scheduling.nests import plan_nests, points
from fuser.scheduling.schedule import Nest, Role, Schedule, Shift, Sink
from fuser.segmentation.groups import Kind
from fuser.segmentation.segments import Segment
from fuser.segmentation.storage import Storage
from fuser.targets import Gpu


def passes(schedule: Schedule) -> list[Nest]:
    return [nest for nest in schedule.nests if nest.domain.leaves]


def carried(lead: Sink | None, old: Sequence[IterDomain], new: Sequence[IterDomain]) -> Sink | None:
    """The same lead for other loops over the same elements, which then cut the same vectors."""
    axes = dict(zip(old, new, strict=True))
    return lead and replace(lead, axes=tuple(axis and axes.get(axis, axis) for axis in lead.axes))


class Mapper:
    def __init__(self, segment: Segment, storage: Storage, gpu: Gpu) -> None:
        self.segment, self.group, self.storage, self.gpu = segment, segment.group, storage, gpu
        self.lanes = lanes_for(segment)
        self.row_threads = min(tuning.ROW_THREADS, gpu.max_block)
        self.resident_threads = gpu.multiprocessors * tuning.RESIDENT_THREADS
        self.max_blocks = min(tuning.MAX_BLOCKS, gpu.max_grid)
        along_rows = [a.tensor for a in self.group.outer if self.group.kind is Kind.ROWS]
        forms = {tensor: shifted_sum(tensor, set(segment.inputs)) for tensor in along_rows}
        self._shifted = {t: form for t, form in forms.items() if form and form.maximum in forms}

    def plan(self, name: str, keep_rows: bool = False) -> Schedule:
        early = {tensor: form.maximum for tensor, form in self._shifted.items()}
        schedule = plan_nests(name, self.segment, self.group, keep_rows=keep_rows, early=early)
        schedule.shifted = self._shifted
        return schedule

    def survey(self, schedule: Schedule, alike: bool = False) -> Accesses:
        """Give a schedule its lanes, and merge the axes that are one in memory."""
        accesses = Accesses(schedule, self.segment, self.storage)
        schedule.lanes = self.lanes
        accesses.merge_contiguous(alike)
        return accesses

    def streams(
        self, schedule: Schedule, accesses: Accesses, nest: Nest, last: IterDomain
    ) -> Counter[TensorView]:
        """The nest's loads that lie along `last`, but for those that every row shares."""
        domains = (schedule.outer, nest.domain)
        others = [leaf for domain in domains for leaf in domain.leaves if leaf is not last]
        return Counter(
            tensor
            for tensor, address in accesses.nests[schedule.nests.index(nest)].loads
            if accesses.stride(address, last) == algebra.ONE
            and (
                not others
                or any(accesses.stride(address, axis) != algebra.ZERO for axis in others)
                or any(isinstance(atom, Datum) for atom in address.atoms)
            )
        )

    def turns_ahead(
        self, schedule: Schedule, accesses: Accesses, nest: Nest, last: IterDomain, wanted: int
    ) -> int:
        """How many turns a thread must take at once to ask for the bytes that are `wanted`."""
        streams = self.streams(schedule, accesses, nest, last)
        schedule.streams.update(streams)
        each = self.lanes * sum(tensor.dtype.itemsize for tensor in streams.elements())
        cost = accesses.nests[schedule.nests.index(nest)].cost
        most = min(tuning.MOST_AHEAD, max(1, tuning.MOST_UNROLLED_COST // max(1, cost)))
        return min(most, -(-wanted // each)) if each else 1

    def lead(self, schedule: Schedule, accesses: Accesses, nest: Nest) -> Sink | None:
        """The array to align vectors in. A misaligned store costs more than a misaligned load."""
        last = (nest.domain.leaves or schedule.outer.leaves)[-1]
        accessed = accesses.nests[schedule.nests.index(nest)]
        stores = [sink for sink in nest.sinks if sink.role is Role.STORE]
        for sink, (_, address) in zip(stores, accessed.stores, strict=True):
            if accesses.stride(address, last) == algebra.ONE:
                return sink
        streams = self.streams(schedule, accesses, nest, last)
        for read in accessed.reads:
            if read.tensor in streams and (axes := accesses.axes_of(read)):
                return Sink(Role.PREFETCH, read.tensor, axes)
        return None

    def vectorize(
        self, schedule: Schedule, domain: LoopDomain, lead: Sink | None, peel: bool = False
    ) -> IterDomain:
        """Cut the last leaf into vectors, and give one axis that counts all the domain's.

        A line that no vector divides is cut where `lead` is aligned. With `peel`, a domain of one
        line then has only whole vectors, and the elements at its ends go one to a thread.
        """
        *others, last = domain.leaves
        peel = peel and not others
        most = ZERO
        has_lines = others or (domain is not schedule.outer and schedule.outer.leaves)
        if lead is not None and has_lines:
            plain = is_multiple(last.extent, self.lanes)
            if not peel:
                short = apply("lt", last.extent, tuning.FEWEST_TO_SHIFT * self.lanes)
                plain = apply("logical_or", plain, short)
            most = settled(apply("where", plain, 0, self.lanes - 1))
        reach = last.extent if peel or most is ZERO else compute("add", last.extent, most)
        vectors, lanes = domain.split(last, self.lanes, "vector", reach=reach)
        domain.parallelize(lanes, Parallel.PEELED if peel else Parallel.SHIFTED)
        if lead is not None and most is not ZERO:
            schedule.shifts[vectors] = Shift(lead, most)
            schedule.passed[most] = "max_shift"
        if others:
            vectors = domain.merge(*others, vectors)
            domain.labels[vectors] = "item"
        return vectors

    def streaming_vectors(
        self, schedule: Schedule, accesses: Accesses, nest: Nest, lead: Sink | None, peel: bool
    ) -> IterDomain:
        """Vectorize a nest that reads its row from memory, a few vectors ahead."""
        last = nest.domain.leaves[-1]
        nest.domain.copies = self.turns_ahead(
            schedule, accesses, nest, last, tuning.LOOP_BYTES_AHEAD
        )
        return self.vectorize(schedule, nest.domain, lead, peel)

    def over_grid(self, schedule: Schedule, axis: IterDomain | None) -> None:
        """Give each turn of the axis a thread, or each `copies` of them once the device is full."""
        outer = schedule.outer
        schedule.max_threads = tuning.BLOCK if axis else 1
        schedule.block = (integer(schedule.max_threads), ONE)
        if axis:
            outer.distribute(axis, schedule.block[0], Parallel.THREAD_X, Parallel.TASK)
        if outer.copies > 1:
            self._take_turns(schedule, integer(outer.copies))

    def rows_over_grid(self, schedule: Schedule, block: tuple[Scalar, Scalar], most: int) -> None:
        outer = schedule.outer
        schedule.block, schedule.max_threads = block if outer.leaves else (block[0], ONE), most
        if outer.leaves:
            outer.distribute(outer.merge(*outer.leaves), block[1], Parallel.THREAD_Y, Parallel.TASK)
            is_short = apply("le", block[0], tuning.FEWEST_ON_ROW)
            self._take_turns(schedule, settled(apply("where", is_short, tuning.SHORT_ROWS, 1)))

    def _take_turns(self, schedule: Schedule, turns: Scalar) -> None:
        blocks = tuning.WAVES * self.resident_threads // tuning.BLOCK
        filling = apply("minimum", schedule.tasks, blocks)
        schedule.grid = settled(apply("maximum", filling, ceil_div(schedule.tasks, turns)))

    def steps(self, schedule: Schedule, vectors: Scalar, most: Scalar | int) -> Scalar:
        """A thread's vectors of a row: fewer than the `most` where there are threads to spare."""
        each = apply("div", times(points(schedule.outer), vectors), self.resident_threads // 2)
        return settled(apply("minimum", at_least_one(each), most))

    def chunks_for(self, tasks: Scalar) -> Scalar:
        """How many chunks of each of these tasks fill the device."""
        blocks = tuning.WAVES * self.resident_threads // tuning.BLOCK
        return at_least_one(apply("div", blocks, at_least_one(tasks)))

    def finish(self, schedule: Schedule) -> Schedule:
        """Bound the grid, and have the launcher do the divisions that every thread would."""
        cluster = schedule.cluster or ONE
        most = compute("div", self.max_blocks, cluster)
        schedule.grid = times(compute("minimum", schedule.tasks, most), cluster)
        for domain in (schedule.outer, *(nest.domain for nest in schedule.nests)):
            for split in (t for t in domain.transforms if isinstance(t, Split)):
                label = domain.labels[split.outer]
                for axis, name in ((split.outer, f"{label}s"), (split.inner, f"{label}_size")):
                    if isinstance(axis.extent, ScalarOp):
                        schedule.passed.setdefault(axis.extent, name)
        return schedule


def among_threads(nest: Nest, vectors: IterDomain, threads: Scalar, most: int) -> None:
    """Deal out a row's vectors to a block's threads, of which a long row has the `most`."""
    if adds_floats(nest) and not nest.has(Role.SCAN):
        vectors = reduce_in_blocks(nest, vectors, tuning.BLOCK_STEPS * most)
    nest.domain.distribute(vectors, threads, Parallel.THREAD_X)
    nest.domain.lockstep = nest.has(Role.SCAN)


def alone(nest: Nest, rows: IterDomain) -> None:
    """Let one thread walk down the rows."""
    if adds_floats(nest) and not nest.has(Role.SCAN):
        reduce_in_blocks(nest, rows, tuning.BLOCK_STEPS)
