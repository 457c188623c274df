"""Which schedules a GPU can run, and the shape of the launch that follows from their calls."""

from __future__ import annotations

from fuser.ir.domains import IterDomain, Split
from fuser.ir.nodes import TensorView
from fuser.ir.scalars import ONE, Scalar, ScalarOp, apply, integer
from fuser.ir.sizes import all_of, any_of, ceil_div, compute, equal, known, product, times
from fuser.ops.reducers import State
from fuser.scheduling.choices import at_most, is_multiple
from fuser.scheduling.gpu import presets
from fuser.scheduling.gpu.shapes import lanes_for, settled
from fuser.scheduling.language.base import Partials, as_data
from fuser.scheduling.language.sketch import Sketch
from fuser.scheduling.loop_domain import THREADS, VECTORS, LoopAxis, LoopDomain, Parallel
from fuser.scheduling.nesting import per_chunk, points
from fuser.scheduling.schedule import JOINING, Held, Nest, Role, Schedule, reducer_of
from fuser.segmentation.groups import Kind, paired_by
from fuser.segmentation.segments import Segment
from fuser.segmentation.storage import Storage
from fuser.targets import Gpu

X, Y = THREADS
_OR_LOCKSTEP = ", unless they run in lockstep"
_ALIGNMENT = 64
_LARGEST_LOCAL = 1024


def held_bytes(nests: list[Nest]) -> int:
    """What shared memory holds for each element of a row, apart from inputs."""
    total = 0
    for sink in (sink for nest in nests for sink in nest.sinks):
        if sink.role is Role.KEEP:
            total += sink.tensor.dtype.compute.itemsize
        elif sink.role is Role.ACCUMULATE:
            total += sum(part.dtype.itemsize for part in _state(sink.tensor))
    return total


def threads_of(nest: Nest) -> list[Parallel]:
    return [kind for kind in THREADS if kind in nest.domain.parallel.values()]


def join_bytes(schedule: Schedule) -> int:
    """The start of shared memory, through which threads exchange their states."""
    needed = [0]
    for nest in filter(threads_of, schedule.nests):
        places = schedule.max_threads
        if threads_of(nest) == [X] and not schedule.lockstep:
            places = presets.WARP
        elif not set(VECTORS).isdisjoint(schedule.outer.parallel.values()):
            places *= schedule.lanes
        joined = (sink.tensor for sink in nest.sinks if sink.role in JOINING)
        needed += (8 * places * len(_state(tensor)) for tensor in joined)
    return max(needed)


def _state(tensor: TensorView) -> State:
    return reducer_of(tensor).identity(tensor.producers[0].dtype)


def _is_power_of_two(count: Scalar) -> Scalar:
    return compute("eq", compute("bitwise_and", count, compute("sub", count, 1)), 0)


class GpuSketch(Sketch):
    is_gpu = True

    def __init__(
        self, segment: Segment, storage: Storage, partials: dict[TensorView, Partials], gpu: Gpu
    ) -> None:
        super().__init__(segment, storage, partials)
        self._gpu, self._most_blocks = gpu, min(presets.MAX_BLOCKS, gpu.max_grid)

    def _planned(self) -> None:
        self.schedule.lanes = lanes_for(self.segment)

    def _check_lanes(self, axis: IterDomain, lanes: int) -> None:
        if lanes not in (2, 4, 8):
            self.refuse(axis, "can have 2, 4 or 8 lanes on a GPU")
        if self.nests[0].sinks[-1].role in (Role.SCATTER, Role.CLEAR, *_TALLYING):
            self.refuse(axis, "has the updates of a scatter, which a thread makes one by one")

    @property
    def passes(self) -> list[Nest]:
        return [nest for nest in self.nests if nest.domain.leaves]

    def _finish(self) -> None:
        for domain in self.domains:
            self._check_kinds(domain)
        self._find_threads()
        for nest in self.passes:
            self._check_nest(nest)
        if self.schedule.lockstep:
            self._check_lockstep()
        self._check_tile()
        self._hold()
        self._check_room()
        self._find_grid()
        schedule = self.schedule
        for sink in (s for nest in self.nests for s in nest.sinks if s.role is Role.ACCUMULATE):
            if not schedule.held and schedule.chunk:
                chunks = schedule.chunk.extent
                schedule.spilled[sink.tensor] = per_chunk(sink.tensor, chunks, self.storage, "acc")
        # The launcher does the divisions that every thread would.
        for domain in self.domains:
            for split in (t for t in domain.transforms if isinstance(t, Split)):
                label = domain.labels[split.outer]
                for axis, name in ((split.outer, f"{label}s"), (split.inner, f"{label}_size")):
                    if isinstance(axis.extent, ScalarOp):
                        schedule.passed.setdefault(axis.extent, name)

    def _check_kinds(self, domain: LoopDomain) -> None:
        for leaf in self.leaves_of(domain, Parallel.TASK):
            if leaf is not domain.leaves[0]:
                self.refuse(leaf, "is of kind task, so it must be the outermost loop")
        for leaf in self.leaves_of(domain, *VECTORS):
            if leaf is not domain.leaves[-1]:
                self.refuse(leaf, f"has lanes, so {as_data(domain.leaves[-1])} must lie outside it")
            split = self._made[leaf]
            assert isinstance(split, Split)
            is_cut = split.outer in self.schedule.shifts or domain.parallel[leaf] is Parallel.PEELED
            if is_cut and isinstance(self._made.get(split.source), Split):
                self.refuse(leaf, "is shifted or peeled, so it must cut a whole axis into vectors")
            if is_cut and self.summed_roots():
                self.refuse(leaf, "is shifted or peeled, so columns would not stay with a thread")
            if domain is self.outer and self.schedule.shifted:
                self.refuse(leaf, "has lanes across rows, whose sums cannot be online")
            if domain is self.outer and self.summed_roots():
                self.refuse(leaf, "has lanes across rows that are added up")
            if domain is self.outer and is_cut and self.passes:
                self.refuse(leaf, "has nests inside it, so it cannot be shifted or peeled")
            is_tile = (
                domain.leaves[-2:-1] == (split.outer,) and domain.parallel.get(split.outer) is X
            )
            if is_tile and domain is self.outer and not is_cut:
                domain.parallel[leaf] = Parallel.VECTOR
            elif domain.parallel[leaf] is Parallel.PEELED:
                loop = domain.loops()[-2] if len(domain.leaves) > 2 else None
                is_line = loop and split.outer in self.lineage(loop.axis) and len(domain.root) > 0
                nest = self.nest_of(leaf)
                if not nest or not loop or loop.threads is not X or not loop.steps or not is_line:
                    self.refuse(leaf, "is peeled, so the threads of a row must step along it")
                if nest.has(Role.SCAN) or self.order_of(nest) is None:
                    self.refuse(leaf, "is peeled, so its nest must be in order, and no scan")
                if any(not self.origins(each) <= self.origins(leaf) for each in domain.leaves):
                    self.refuse(leaf, "is peeled, so its nest must be one line")

    def _find_threads(self) -> None:
        """Every nest with loops must share its turns among the same threads."""
        leaves: dict[Parallel, IterDomain] = {}
        for domain in self.domains:
            for leaf in self.leaves_of(domain, X, Y, Parallel.TILE):
                kind = X if domain.parallel[leaf] is X else Y
                first = leaves.setdefault(kind, leaf)
                if first.extent is not leaf.extent or (
                    first is not leaf and first in domain.leaves
                ):
                    self.refuse(leaf, f"must have the same threads as {as_data(first)}")
        for kind, leaf in leaves.items():
            for nest in self.passes if leaf not in self.outer.leaves else ():
                if not self.leaves_of(nest.domain, kind):
                    self.refuse(leaf, f"has threads that would each repeat nest {nest.number}")
        x, y = (leaves[kind].extent if kind in leaves else ONE for kind in THREADS)
        self.schedule.block, self._threads = (x, y), leaves
        count, blamed = times(x, y), next(iter(leaves.values()), None)
        most = self._most_threads or known(count) or self._gpu.max_block
        self.schedule.max_threads = most = min(most, self._gpu.max_block)
        self.need(compute("le", count, most), blamed, f"gives a block more than {most} threads")
        self.need(compute("le", 1, count), blamed, "gives a block no threads")

    def _check_nest(self, nest: Nest) -> None:
        domain, (x, y) = nest.domain, self.schedule.block
        threads = self.leaves_of(domain, *THREADS)
        if self.leaves_of(domain, Parallel.TILE):
            self.refuse(self._threads[Y], "is a tile's loop, so it must be an outer one")
        if not threads or self.schedule.lockstep or not nest.has(*JOINING):
            return
        leaf = threads[-1]
        if len(threads) > 1:
            self.refuse(leaf, f"is a second kind of thread in one reduction{_OR_LOCKSTEP}")
        if domain.parallel[leaf] is Y:
            self._check_columns(nest, leaf)
            return
        if self.leaves_of(self.outer, *VECTORS):
            self.refuse(leaf, "has threads along x inside a vector loop" + _OR_LOCKSTEP)
        is_part = all_of(compute("le", x, presets.WARP), _is_power_of_two(x))
        is_warps = all_of(is_multiple(x, presets.WARP), equal(y, ONE))
        self.need(
            any_of(is_part, is_warps),
            leaf,
            "has a row's threads, which must be a power of two up to 32, or else whole warps "
            f"with the block to themselves{_OR_LOCKSTEP}",
        )
        if nest.has(Role.SCAN):
            kinds = [(loop.threads, loop.steps, loop.parallel) for loop in domain.loops()]
            if kinds != [(X, Parallel.SERIAL, X), (None, None, Parallel.SHIFTED)]:
                self.refuse(leaf, "has the threads of a scan, which must step along its vectors")
            domain.lockstep = True

    def _check_columns(self, nest: Nest, leaf: IterDomain) -> None:
        """Threads along y leave their result with the first, and all must reach the barrier."""
        kinds = [self.outer.parallel.get(each) for each in self.outer.leaves]
        if kinds[-2:] != [X, Parallel.VECTOR] or nest.has(Role.SCAN) or self.passes != [nest]:
            self.refuse(
                leaf,
                "has threads along y, so its nest must be the only reduction, inside a vector of "
                f"columns for each thread along x{_OR_LOCKSTEP}",
            )
        self.need(_is_power_of_two(leaf.extent), leaf, "must have a power of two of threads")
        self.outer.lockstep = True

    def _check_lockstep(self) -> None:
        """No outer loop's turns may depend on the thread."""
        schedule, loops = self.schedule, self.outer.loops()
        if schedule.shifted or self._held_inputs is not None or self.summed_roots():
            self.refuse(None, "cannot run in lockstep with online sums, hold, or sums in memory")
        for nest in self.passes:
            for leaf in self.leaves_of(nest.domain, *THREADS) if nest.has(Role.SCAN) else ():
                self.refuse(leaf, "has the threads of a scan, which cannot run in lockstep")
        for leaf in self.leaves_of(self.outer, Parallel.TILE):
            self.refuse(leaf, "is a tile's loop, which cannot run in lockstep")
        first = next((n for n, loop in enumerate(loops) if loop.threads), len(loops))
        for loop in loops[first + 1 :]:
            split = self._made.get(loop.axis)
            is_piece = isinstance(split, Split) and loop.axis is split.inner
            if (loop.steps and is_piece) or not (loop.threads or loop.lanes > 1):
                self.refuse(loop.axis, "must lie outside the threads, as they run in lockstep")
        self.outer.lockstep = True

    def _check_kept(self) -> None:
        """Each thread must read only the elements of a kept row that it wrote."""
        kept = [nest for nest in self.passes if nest.has(Role.KEEP)]
        if not kept:
            return
        leaf, group = kept[0].domain.leaves[0], self.group
        if group.kind is Kind.POINTWISE:
            is_shared = bool(threads_of(kept[0]))
            if self.schedule.if_aligned:
                self.refuse(leaf, "is of a tile, so the launch has no aligned form")
            if is_shared and (self.leaves_of(self.outer, *THREADS) or self.schedule.lockstep):
                self.refuse(leaf, "is of a tile that threads share, so no outer loop has threads")
            if not is_shared and not at_most(points(kept[0].domain), _LARGEST_LOCAL):
                self.refuse(
                    leaf, f"is of one thread's tile, which has at most {_LARGEST_LOCAL} values"
                )
            return
        if self.schedule.if_aligned or self.leaves_of(self.outer, *VECTORS) or self.schedule.chunk:
            self.refuse(leaf, "is of a kept row, so it cannot be aligned, in chunks or in lanes")
        if not self.leaves_of(kept[0].domain, *THREADS):
            return
        for nest in self.passes:
            ours, theirs = (
                [(self.recipe(each), d.parallel.get(each)) for each in d.leaves]
                for d in (nest.domain, kept[0].domain)
            )
            if ours != theirs:
                self.refuse(nest.domain.leaves[0], "must be cut as the kept row's other passes are")
        rows = {a.tensor: a for a in group.outer if group.inner(a) and not a.reduced}
        for reader, read in ((a, r) for a in group.outer for r in a.reads if r.tensor in rows):
            pairs = paired_by(read, rows[read.tensor])
            if tuple(map(pairs.get, group.inner(rows[read.tensor]))) != group.inner(reader):
                self.refuse(leaf, f"is of a kept row, but {reader.tensor} reads across threads")

    def _check_room(self) -> None:
        threads = product(leaf.extent for leaf in self.leaves_of(self.outer, *THREADS))
        total = integer(join_bytes(self.schedule))
        for nest in self.passes if not self.schedule.held else ():
            for sink in (s for s in nest.sinks if s.role is Role.KEEP):
                if sink.tile and not threads_of(nest):
                    continue
                each = integer(sink.tensor.dtype.compute.itemsize)
                size = times(times(points(nest.domain), threads), each)
                total = compute("add", total, compute("add", size, 2 * _ALIGNMENT))
        blamed = next((n.domain.leaves[0] for n in self.passes if n.has(Role.KEEP)), None)
        fits = compute("le", total, self._gpu.shared_bytes)
        self.need(fits, blamed, "needs more shared memory than a block has")

    def _check_tile(self) -> None:
        for leaf in self.leaves_of(self.outer, Parallel.TILE):
            kinds = [self.outer.parallel.get(each) for each in self.outer.leaves]
            x, y = map(known, self.schedule.block)
            is_square = x and x * self.schedule.lanes == y == presets.TILE
            splits = [
                self.pieces_around(a, self.outer.leaves[:-1]) for a in (leaf, self.outer.leaves[-1])
            ]
            if (
                kinds != [Parallel.TASK, Parallel.TILE, X, Parallel.VECTOR]
                or self.passes
                or not is_square
                or [len(each or ()) for each in splits] != [1, 2]
                or not self.origins(leaf).isdisjoint(self.origins(self.outer.leaves[-1]))
            ):
                self.refuse(
                    leaf,
                    f"is a tile's loop, so the loops must be tasks, {presets.TILE} rows, and as "
                    "many columns in a vector for each thread along x",
                )
            self.schedule.tiles = self._gpu.shared_bytes // (8 * (presets.TILE + 2) ** 2)

    def _hold(self) -> None:
        schedule, passes = self.schedule, self.passes
        parts = [leaf for n in passes for leaf in self.leaves_of(n.domain, Parallel.CLUSTER)]
        if self._held_inputs is None:
            if parts or schedule.cluster:
                self.refuse(next(iter(parts), None), "needs hold, as a cluster does")
            self._check_kept()
            return
        form = [Parallel.CLUSTER] * bool(parts) + [X, Parallel.SHIFTED]
        recipes = set()
        for nest in passes:
            domain = nest.domain
            loops = domain.loops()
            kinds = [Parallel.SHIFTED if each.lanes > 1 else each.parallel for each in loops]
            if kinds != form or not loops[-2].steps or self.order_of(nest) is None:
                self.refuse(domain.leaves[0], "is of a held row, whose threads step along vectors")
            if domain.copies > 1 or nest.has(Role.COMBINE, Role.PARTIAL) or self.hoisted(nest):
                self.refuse(
                    domain.leaves[0], "is of a held row, which is not unrolled or in chunks"
                )
            recipes.add((*map(self.recipe, domain.leaves), domain.parallel[domain.leaves[-1]]))
            if len(recipes) > 1:
                self.refuse(domain.leaves[0], "must be cut as the held row's other passes are")
        if not passes or bool(parts) != bool(schedule.cluster):
            self.refuse(next(iter(parts), None), "needs both a loop of kind cluster and its size")
        room, (x, y) = passes[0].domain.loops()[-2].axis.extent, schedule.block
        length = times(times(room, y), integer(schedule.lanes))
        each = self._held_inputs + held_bytes(passes)
        schedule.held = Held(room, length, self._held_inputs)
        schedule.passed |= {room: "part_size", length: "held_size"}
        most = self._gpu.shared_bytes - presets.SPARE_SHARED_BYTES
        fits = compute("le", times(length, integer(each)), most)
        self.need(fits, passes[0].domain.leaves[0], "is of a row too long for shared memory")
        if cluster := schedule.cluster:
            is_alone = all_of(compute("le", presets.WARP, x), equal(y, ONE))
            suits = all_of(
                compute("le", parts[0].extent, cluster),
                compute("le", cluster, min(self._gpu.max_cluster, self._most_blocks)),
                _is_power_of_two(cluster),
                any_of(equal(cluster, ONE), is_alone),
            )
            self.need(
                suits,
                parts[0],
                f"needs a cluster with a block for each turn: a power of two up to "
                f"{self._gpu.max_cluster}, of blocks that have whole warps on one row",
            )

    def _find_grid(self) -> None:
        schedule, gpu = self.schedule, self._gpu
        if self._task_turns:
            blocks = presets.WAVES * gpu.multiprocessors * presets.RESIDENT_THREADS // presets.BLOCK
            filling = apply("minimum", schedule.tasks, blocks)
            taken = ceil_div(schedule.tasks, self._task_turns)
            schedule.grid = settled(apply("maximum", filling, taken))
        cluster = schedule.cluster or ONE
        most = compute("div", self._most_blocks, cluster)
        schedule.grid = times(compute("minimum", schedule.tasks, most), cluster)

    def _check_copies(self, domain: LoopDomain, axis: IterDomain, loop: LoopAxis) -> None:
        if not loop.steps and loop.parallel is not Parallel.SERIAL:
            self.refuse(axis, f"is a loop of kind {as_data(loop.parallel)}, which takes one turn")
        if domain is self.outer and self.passes:
            self.refuse(axis, "has nests inside it. Split it, and unroll the inner part")
        if not self.schedule.streams:
            self.refuse(axis, "takes several turns to load ahead, so it needs a prefetch")


_TALLYING = (Role.WEIGH, Role.TALLY, Role.SETTLE)
