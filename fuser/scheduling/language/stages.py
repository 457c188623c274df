"""The primitives that share a segment's work among launches, and those that only tune a launch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fuser.ir.domains import AxisKind, IterDomain, Split
from fuser.ir.nodes import Scan, TensorView
from fuser.ir.scalars import FALSE, ONE, TRUE, Scalar
from fuser.ir.sizes import as_scalar, compute
from fuser.scheduling.language.base import Factor, Partials, primitive
from fuser.scheduling.language.loops import LoopPrimitives
from fuser.scheduling.loop_domain import LoopDomain
from fuser.scheduling.nesting import per_chunk
from fuser.scheduling.schedule import Nest, Role, Sink
from fuser.segmentation.groups import Kind
from fuser.segmentation.storage import Location, allocate


class StagePrimitives(LoopPrimitives):
    # What `hold` and `launch` were given.
    _held_inputs: int | None = None
    _most_threads: int | None = None
    _task_turns: Scalar | None = None
    # Whether the launch does only part of the work.
    _is_part = False

    def _before_loops(self, nest: Nest) -> None:
        if self._has_loops:
            self.refuse(None, "must come before the calls that shape loops")
        if nest not in self.nests or self.group.kind is Kind.SCATTER:
            self.refuse(None, f"cannot be done to nest {nest.number} of this launch")
        self._is_part = True

    @primitive
    def drop(self, nest: Nest) -> None:
        """Leave a nest to another launch."""
        self._before_loops(nest)
        if self.nests == [nest]:
            self.refuse(None, "would leave the launch with nothing to do")
        self.nests.remove(nest)

    @primitive
    def defer(self, nest: Nest, in_memory: bool = False) -> None:
        """Let a nest leave partial results, for a later launch to combine.

        With `in_memory` its accumulators are an array, so that `move` can put loops over them
        inside the reduction's. Of scans it takes the first that have no partial results yet.
        """
        self._before_loops(nest)
        if nest.has(Role.SCAN) and self.is_gpu and not in_memory:
            scans = {sink.tensor: sink for sink in nest.sinks if sink.role is Role.SCAN}
            ready = [
                t for t in scans if all(s in self._partials for s in self.behind(t) & {*scans})
            ]
            nest.sinks = (
                *(scans[t] for t in ready if t in self._partials),
                *(replace(scans[t], role=Role.PARTIAL) for t in ready if t not in self._partials),
            )
        elif not nest.has(Role.REDUCE):
            self.refuse(None, f"nest {nest.number} has no reduction that this target can defer")
        elif in_memory and (self.group.finishers or self.schedule.shifted):
            self.refuse(None, "only a launch of plain reductions can accumulate in memory")
        else:
            role = Role.ACCUMULATE if in_memory else Role.PARTIAL
            nest.sinks = tuple(
                replace(sink, role=role) if sink.role is Role.REDUCE else sink
                for sink in nest.sinks
            )

    def behind(self, tensor: TensorView, stop_at_results: bool = False) -> set[TensorView]:
        """The anchors and inputs that it is computed from, or only those up to a result."""
        anchors = {anchor.tensor: anchor for anchor in self.segment.anchors}
        found: set[TensorView] = set()
        pending = [tensor]
        while pending:
            for read in anchors[pending.pop()].reads:
                if read.tensor not in found and read.tensor in anchors:
                    pending += (
                        [] if stop_at_results and self.is_result(read.tensor) else [read.tensor]
                    )
                found.add(read.tensor)
        return found

    def is_result(self, tensor: TensorView) -> bool:
        """Whether it is a reduction or a scan of this segment, which only its own sink can give."""
        for anchor in self.segment.anchors:
            if anchor.tensor is tensor:
                op = tensor.op
                return bool(anchor.reduced) or (isinstance(op, Scan) and op.dim in anchor.order)
        return False

    @primitive
    def combine(self, nest: Nest) -> IterDomain:
        """Reduce the partial results that an earlier launch left of a nest. Gives their axis.

        That replaces a reduction's nest. A scan gets a nest before its own, and starts from there.
        """
        self._before_loops(nest)
        role = Role.SCAN if nest.has(Role.SCAN) else Role.REDUCE
        sinks = [sink for sink in nest.sinks if sink.role is role]
        if not sinks or any(n.has(Role.COMBINE) for n in self.nests if role is Role.SCAN):
            self.refuse(None, f"nest {nest.number} has nothing to combine")
        for sink in sinks:
            if sink.tensor not in self._partials:
                self.refuse(None, f"no earlier launch leaves partial results of {sink.tensor}")
            is_online = self._partials[sink.tensor].is_online
            if is_online != (sink.tensor in self.schedule.shifted):
                self.refuse(None, f"must have online={is_online}, as the first launch has")
        partials = {sink.tensor: self._partials[sink.tensor] for sink in sinks}
        chunks = partials[sinks[0].tensor].chunks
        if any(each.chunks is not chunks for each in partials.values()):
            self.refuse(None, f"the partial results of nest {nest.number} differ in their chunks")
        own = nest.domain.root
        chunk = self._axis(chunks, own[0], AxisKind.REDUCTION)
        joining = Nest(LoopDomain([chunk]), number=nest.number)
        joining.sinks = tuple(
            Sink(Role.COMBINE, sink.tensor, tuple(None if a in own else a for a in sink.axes))
            for sink in sinks
        )
        at = self.nests.index(nest)
        self.nests[at : at + (role is Role.REDUCE)] = [joining]
        self.schedule.partials |= {tensor: each.arrays for tensor, each in partials.items()}
        if not self.is_gpu or (self.group.kind is Kind.COLUMNS and self.group.rank):
            self.schedule.passed[chunks] = "chunks"
        return chunk

    @primitive
    def rfactor(self, axis: IterDomain) -> None:
        """Give each turn of the axis, a chunk, partial results of its own. It becomes outermost."""
        self._serial(axis)
        nest = self.nest_of(axis)
        if self.schedule.chunk:
            self.refuse(axis, "would be a second axis of chunks. Merge the two first")
        sinks = [
            s for n in self.nests for s in n.sinks if s.role in (Role.PARTIAL, Role.ACCUMULATE)
        ]
        if any(sink.role is Role.ACCUMULATE for sink in sinks):
            if nest or not self.origins(axis) <= self.summed_roots():
                self.refuse(axis, "is not an outer loop that the accumulators add up")
        elif nest is None:
            self.refuse(axis, "is not a loop of a nest")
        elif nest.has(Role.REDUCE, Role.COMBINE, Role.KEEP) or (
            sinks and sinks[0] not in nest.sinks
        ):
            self.refuse(axis, "must be a loop of the nest that was given to defer")
        if nest and nest.domain.leaves == (axis,):
            self.refuse(axis, "is the only loop of its nest. Split it first")
        made = (self._made.get(each) for each in self.lineage(axis))
        splits = [each for each in made if isinstance(each, Split)]
        if len(splits) != len(set(splits)):
            self.refuse(axis, "holds both parts of a split, so that some chunks may not exist")
        recipe = self.recipe(axis)
        for sink in nest.sinks if nest else ():
            earlier = self._partials.get(sink.tensor) if sink.role is Role.SCAN else None
            if sink.role is Role.SCAN and (not earlier or earlier.recipe != recipe):
                self.refuse(axis, f"must cut the same chunks as the launch that sums {sink.tensor}")
        self._start_loops()
        if nest:
            self._hand_over(axis, nest.domain, self.outer)
            # Whatever the row has one of is stored with its first chunk.
            if any(not other.domain.root for other in self.nests):
                self.need(compute("le", 1, axis.extent), axis, "has no turns. Split it nonempty")
        self.schedule.chunk = axis
        for tensor in (sink.tensor for sink in sinks):
            # Launches for different sizes share their arrays.
            earlier = self._partials.get(tensor)
            is_online = tensor in self.schedule.shifted
            is_same = earlier and (earlier.chunks, earlier.is_online) == (axis.extent, is_online)
            arrays = earlier.arrays if earlier and is_same else self._allocate(tensor, axis.extent)
            self._partials[tensor] = Partials(axis.extent, arrays, recipe, is_online)
            self.schedule.partials[tensor] = arrays

    def _allocate(self, tensor: TensorView, chunks: Scalar) -> tuple[Location, ...]:
        arrays = per_chunk(tensor, chunks, self.storage)
        if tensor in self.schedule.shifted:
            arrays += per_chunk(tensor, chunks, self.storage, "reference")
        if isinstance(tensor.op, Scan):
            return tuple(_without_axis(array, 1 + tensor.op.dim) for array in arrays)
        return arrays

    @primitive
    def prefetch(
        self,
        tensor: TensorView,
        nest: Nest | None = None,
        along: Sequence[IterDomain | None] = (),
    ) -> None:
        """Ask for an input early. On a GPU, unrolled loops load it before they compute.

        On a CPU, a nest starts to fetch its next row; `along` has the root for each of its axes.
        """
        if tensor not in self.segment.inputs:
            self.refuse(None, f"{tensor} is not an input of this kernel")
        self._start_loops()
        if nest is None or self.is_gpu:
            self.schedule.streams.add(tensor)
            return
        roots = {None, *self.outer.root, *nest.domain.root}
        if len(along) != tensor.ndim or not roots >= {*along} or not self.outer.root:
            self.refuse(None, f"needs outer loops, and a root of nest {nest.number} for each axis")
        nest.sinks = (Sink(Role.PREFETCH, tensor, tuple(along)), *nest.sinks)

    @primitive
    def hold(self, input_bytes: int = 0) -> None:
        """Give a GPU's block its rows in shared memory: those kept, and so many bytes of inputs."""
        if self.group.kind is not Kind.ROWS or input_bytes < 0:
            self.refuse(None, "needs a row reduction, and no negative size")
        self._start_loops()
        self._held_inputs = input_bytes

    @primitive
    def launch(
        self,
        stream: Scalar | bool = False,
        aligned: bool = False,
        most_threads: int | None = None,
        turns: Factor | None = None,
        cluster: Factor | None = None,
        lockstep: bool = False,
    ) -> None:
        """Say how the launch runs. On a CPU, stores may `stream` past the caches.

        On a GPU, `aligned` launches get a function of their own, a block has at most
        `most_threads`, it takes `turns` tasks once the device is full, and `cluster` blocks share
        a row. Threads in `lockstep` are slower to join, but may have any shape.
        """
        if any(isinstance(count, int) and count < 1 for count in (most_threads, turns, cluster)):
            self.refuse(None, "needs counts of at least 1")
        self._start_loops()
        schedule = self.schedule
        if not self.is_gpu:
            schedule.streaming = stream if isinstance(stream, Scalar) else TRUE if stream else FALSE
            return
        schedule.if_aligned |= aligned
        schedule.lockstep |= lockstep
        self._most_threads = most_threads or self._most_threads
        self._task_turns = self._task_turns if turns is None else as_scalar(turns)
        schedule.cluster = schedule.cluster if cluster is None else as_scalar(cluster)


def _without_axis(array: Location, axis: int) -> Location:
    shape = (*array.shape[:axis], ONE, *array.shape[axis + 1 :])
    memory = array.allocation
    return allocate(memory.name, "temporary", memory.dtype, shape, array.layout.order)
