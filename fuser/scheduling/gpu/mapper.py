"""What every kind of GPU schedule is made of: vectors, streaming loops and grids."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fuser.analysis import algebra
from fuser.analysis.algebra import Datum
from fuser.ir.domains import IterDomain
from fuser.ir.nodes import TensorView
from fuser.ir.scalars import ZERO, Scalar, apply, integer
from fuser.ir.sizes import times
from fuser.scheduling.accesses import Survey
from fuser.scheduling.choices import (
    adds_floats,
    at_least_one,
    is_multiple,
    merge_contiguous,
    merged,
    reduce_in_blocks,
    take_turns,
)
from fuser.scheduling.gpu import presets
from fuser.scheduling.gpu.shapes import lanes_for, settled
from fuser.scheduling.gpu.sketch import GpuSketch
from fuser.scheduling.language.base import Partials
from fuser.scheduling.language.sketch import online_sums
from fuser.scheduling.loop_domain import LoopDomain, Parallel
from fuser.scheduling.nesting import points
from fuser.scheduling.schedule import Nest, Role, Sink
from fuser.segmentation.segments import Segment
from fuser.segmentation.storage import Storage
from fuser.targets import Gpu


def carried(lead: Sink | None, old: Sequence[IterDomain], new: Sequence[IterDomain]) -> Sink | None:
    """The same lead for other loops over the same elements, which then cut the same vectors."""
    axes = dict(zip(old, new, strict=True))
    return lead and replace(lead, axes=tuple(axis and axes.get(axis, axis) for axis in lead.axes))


class Mapper:
    """Plans the launches of a segment, or of one of its stages."""

    def __init__(self, whole: Segment, storage: Storage, gpu: Gpu, stage: int | None = None):
        self.segment = segment = whole.stages[stage - 1] if stage else whole
        self.group, self.storage, self.gpu = segment.group, storage, gpu
        self._whole, self._stage = whole, stage
        self.partials: dict[TensorView, Partials] = {}
        self.lanes = lanes_for(segment)
        self.row_threads = min(presets.ROW_THREADS, gpu.max_block)
        self.resident_threads = gpu.multiprocessors * presets.RESIDENT_THREADS
        self.max_blocks = min(presets.MAX_BLOCKS, gpu.max_grid)
        self.early = {tensor: form.maximum for tensor, form in online_sums(segment).items()}

    def plan(self, name: str, **options: Any) -> GpuSketch:
        sketch = GpuSketch(self._whole, self.storage, self.partials, self.gpu)
        online = bool(self.early) and "finisher" not in options
        name = f"pass{self._stage}_{name}" if self._stage else name
        sketch.plan(name, online=online, stage=self._stage, **options)
        return sketch

    def survey(self, sketch: GpuSketch, alike: bool = False) -> Survey:
        """Also merge the axes that are one in memory."""
        accesses = Survey(sketch.schedule, self.segment, self.storage)
        merge_contiguous(sketch, accesses, alike)
        return accesses

    def streams(
        self, sketch: GpuSketch, accesses: Survey, nest: Nest, last: IterDomain
    ) -> Counter[TensorView]:
        """The nest's loads that lie along `last`, but for those that every row shares."""
        domains = (sketch.outer, nest.domain)
        others = [leaf for domain in domains for leaf in domain.leaves if leaf is not last]
        return Counter(
            tensor
            for tensor, address in accesses.nests[sketch.nests.index(nest)].loads
            if accesses.stride(address, last) == algebra.ONE
            and (
                not others
                or any(accesses.stride(address, axis) != algebra.ZERO for axis in others)
                or any(isinstance(atom, Datum) for atom in address.atoms)
            )
        )

    def turns_ahead(
        self, sketch: GpuSketch, accesses: Survey, nest: Nest, last: IterDomain, wanted: int
    ) -> int:
        """How many turns a thread must take at once to ask for the bytes that are `wanted`."""
        streams = self.streams(sketch, accesses, nest, last)
        for tensor in streams:
            if tensor not in sketch.schedule.streams:
                sketch.prefetch(tensor)
        each = self.lanes * sum(tensor.dtype.itemsize for tensor in streams.elements())
        cost = accesses.nests[sketch.nests.index(nest)].cost
        most = min(presets.MOST_AHEAD, max(1, presets.MOST_UNROLLED_COST // max(1, cost)))
        return min(most, -(-wanted // each)) if each else 1

    def lead(self, sketch: GpuSketch, accesses: Survey, nest: Nest) -> Sink | None:
        """The array to align vectors in. A misaligned store costs more than a misaligned load."""
        last = (nest.domain.leaves or sketch.outer.leaves)[-1]
        accessed = accesses.nests[sketch.nests.index(nest)]
        stores = [sink for sink in nest.sinks if sink.role is Role.STORE]
        for sink, (_, address) in zip(stores, accessed.stores, strict=True):
            if accesses.stride(address, last) == algebra.ONE:
                return sink
        streams = self.streams(sketch, accesses, nest, last)
        for read in accessed.reads:
            if read.tensor in streams and (axes := accesses.axes_of(read)):
                return Sink(Role.PREFETCH, read.tensor, axes)
        return None

    def vectorize(
        self, sketch: GpuSketch, domain: LoopDomain, lead: Sink | None, peel: bool = False
    ) -> IterDomain:
        """Cut the last leaf into vectors, and give one axis that counts all the domain's.

        A line that no vector divides is cut where `lead` is aligned. With `peel`, a domain of one
        line then has only whole vectors, and the elements at its ends go one to a thread.
        """
        *others, last = domain.leaves
        peel = peel and not others
        most = ZERO
        has_lines = others or (domain is not sketch.outer and sketch.outer.leaves)
        if lead is not None and has_lines:
            plain = is_multiple(last.extent, self.lanes)
            if not peel:
                short = apply("lt", last.extent, presets.FEWEST_TO_SHIFT * self.lanes)
                plain = apply("logical_or", plain, short)
            most = settled(apply("where", plain, 0, self.lanes - 1))
        array, along = (lead.tensor, lead.axes) if lead and most is not ZERO else (None, ())
        vectors, _ = sketch.vectorize(last, peel=peel, shift=most, lead=array, along=along)
        return merged(sketch, *others, vectors)

    def streaming_vectors(
        self, sketch: GpuSketch, accesses: Survey, nest: Nest, lead: Sink | None, peel: bool
    ) -> IterDomain:
        """Vectorize a nest that reads its row from memory, a few vectors ahead."""
        last = nest.domain.leaves[-1]
        turns = self.turns_ahead(sketch, accesses, nest, last, presets.LOOP_BYTES_AHEAD)
        take_turns(sketch, vectors := self.vectorize(sketch, nest.domain, lead, peel), turns)
        return vectors

    def over_grid(self, sketch: GpuSketch, axis: IterDomain | None, turns: int = 1) -> None:
        """Give each turn of the axis a thread, or a few of them once the device is full."""
        if axis:
            take_turns(sketch, axis, turns)
            distribute(sketch, axis, integer(presets.BLOCK), Parallel.THREAD_X, over_tasks=True)
        if turns > 1:
            sketch.launch(turns=turns)

    def rows_over_grid(self, sketch: GpuSketch, block: tuple[Scalar, Scalar], most: int) -> None:
        turns = None
        if leaves := sketch.outer.leaves:
            distribute(
                sketch, merged(sketch, *leaves), block[1], Parallel.THREAD_Y, over_tasks=True
            )
            is_short = apply("le", block[0], presets.FEWEST_ON_ROW)
            turns = settled(apply("where", is_short, presets.SHORT_ROWS, 1))
        sketch.launch(most_threads=most, turns=turns)

    def steps(self, sketch: GpuSketch, vectors: Scalar, most: Scalar | int) -> Scalar:
        """A thread's vectors of a row: fewer than the `most` where there are threads to spare."""
        each = apply("div", times(points(sketch.outer), vectors), self.resident_threads // 2)
        return settled(apply("minimum", at_least_one(each), most))

    def chunks_for(self, tasks: Scalar) -> Scalar:
        """How many chunks of each of these tasks fill the device."""
        blocks = presets.WAVES * self.resident_threads // presets.BLOCK
        return at_least_one(apply("div", blocks, at_least_one(tasks)))


def distribute(
    sketch: GpuSketch, axis: IterDomain, threads: Scalar, along: Parallel, over_tasks: bool = False
) -> None:
    """Give neighbouring turns of `axis` to neighbouring threads."""
    steps, thread = sketch.split(axis, threads, "step")
    if over_tasks:
        sketch.parallelize(steps, Parallel.TASK)
    sketch.parallelize(thread, along)


def among_threads(
    sketch: GpuSketch, nest: Nest, vectors: IterDomain, threads: Scalar, most: int
) -> None:
    """Deal out a row's vectors to a block's threads, of which a long row has the `most`."""
    if adds_floats(nest) and not nest.has(Role.SCAN):
        vectors = reduce_in_blocks(sketch, vectors, presets.BLOCK_STEPS * most)
    distribute(sketch, vectors, threads, Parallel.THREAD_X)


def alone(sketch: GpuSketch, nest: Nest, rows: IterDomain) -> None:
    """Let one thread walk down the rows."""
    if adds_floats(nest) and not nest.has(Role.SCAN):
        reduce_in_blocks(sketch, rows, presets.BLOCK_STEPS)
