"""The launches of a segment whose anchors have loops from the user."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Mapping

from fuser.errors import ScheduleError
from fuser.ir.directions import BLOCK, GRID, Leaf, TensorLoops
from fuser.ir.domains import IterDomain
from fuser.ir.nodes import TensorView
from fuser.ir.scalars import Scalar
from fuser.ir.sizes import ceil_div, compute, known, product
from fuser.scheduling.choices import (
    adds_floats,
    at_least_one,
    at_most,
    first_stage,
    make_tasks,
    merged,
    put_first,
    reduce_in_blocks,
)
from fuser.scheduling.cpu import scheduler as cpu
from fuser.scheduling.cpu.presets import BLOCK_STEPS
from fuser.scheduling.directed.forms import AxisTerms, Loop, LoopForm, agreed, form_of, refusal
from fuser.scheduling.gpu import scheduler as gpu
from fuser.scheduling.gpu.presets import WARP
from fuser.scheduling.language.base import Partials
from fuser.scheduling.language.loops import MOST_UNROLLED
from fuser.scheduling.language.sketch import Sketch
from fuser.scheduling.loop_domain import THREADS, LoopDomain
from fuser.scheduling.nesting import read_again, scatters_in_place
from fuser.scheduling.replay import new_sketch
from fuser.scheduling.schedule import JOINING, Nest, Role
from fuser.segmentation.groups import Kind
from fuser.segmentation.segments import Segment
from fuser.segmentation.storage import Storage
from fuser.targets import Cpu, Gpu, Target

_NAME = "scheduled"

# The loops of one domain, each with its axis in the sketch.
Axes = dict[Loop, IterDomain]


def plain_sketches(segment: Segment, storage: Storage, target: Target) -> list[Sketch]:
    is_scatter = segment.group.kind is Kind.SCATTER
    steps: list[Role | None] = [Role.SCATTER] * is_scatter
    steps[:0] = [] if is_scatter and scatters_in_place(segment, storage) else [None]
    sketches = [new_sketch(segment, storage, target, {}) for _ in steps]
    for sketch, step in zip(sketches, steps, strict=True):
        sketch.plan("updates" if step else "plain", step=step)
        for nest in filter(adds_floats, sketch.nests):
            reduce_in_blocks(sketch, nest.domain.leaves[-1], BLOCK_STEPS)
    return sketches


class DirectedKernel:
    def __init__(
        self,
        segment: Segment,
        storage: Storage,
        target: Target,
        loops: Mapping[int, TensorLoops],
        terms: AxisTerms,
    ) -> None:
        self._segment, self._storage, self._target, self._terms = segment, storage, target, terms
        self._given = {a: loops[a.tensor.name] for a in segment.anchors if a.tensor.name in loops}
        self._forms = {
            anchor.tensor: form_of(each, anchor, segment.group, terms)
            for anchor, each in self._given.items()
            if each.leaves is not None
        }
        self._partials: dict[TensorView, Partials] = {}
        self._sketch = new_sketch(segment, storage, target, self._partials)
        self._sketch.explain = self._explain
        self._leaves: dict[IterDomain, Leaf] = {}
        # The two parts of each split that the user did not ask for.
        self._added: dict[IterDomain, IterDomain] = {}

    def _explain(self, axis: IterDomain | None, reason: str) -> str:
        def leaf_of(axis: IterDomain) -> Leaf | None:
            kin = (f for a, f in self._leaves.items() if self._sketch.related(a, axis))
            found = [self._leaves[axis]] if axis in self._leaves else list(kin)
            return max(found, key=lambda leaf: leaf.kind != "serial", default=None)

        labels = {f"i{axis.name}": leaf.label for axis, leaf in self._leaves.items()}
        labels |= {str(anchor.tensor): each.label for anchor, each in self._given.items()}
        reason = re.sub(r"\b[iT]\d+\b", lambda name: labels.get(name[0], "another loop"), reason)
        if leaf := axis and leaf_of(axis):
            return f"{leaf.call}: {leaf.label} {reason}."
        first = next(iter(self._given.values()))
        return f"{first.call}: the kernel of {first.label} {reason}."

    def sketches(self, is_trial: bool) -> list[Sketch]:
        """A kernel that is tried may yet gain more anchors."""
        sketch = self._sketch
        sketch.plan(_NAME, keep=self._kept(is_trial))
        if tiles := self._tiles():
            self._in_tiles(tiles)
            return [sketch]
        forms = list(self._forms.values())
        outer = self._agreed(forms, in_nest=False)
        nests = {nest: self._form_of(nest) for nest in sketch.nests if nest.domain.root}
        inside = {loop.term for form in forms for loop in form.inside}
        in_grid = [loop for form in nests.values() for loop in form.nest if loop.kind in GRID]
        culprit = next((loop for loop in outer if loop.term in inside), next(iter(in_grid), None))
        if culprit:
            if len(nests) > 1 or not next(iter(nests)).has(Role.REDUCE):
                where = "lies inside the loops along a row" if inside else "gives a row to the grid"
                raise refusal(culprit.leaf, f"{where}, which suits only one pass that reduces")
            first_stage(sketch, in_memory=bool(inside))
        roots = sorted(sketch.outer.root, key=lambda axis: axis.name)
        axes = {sketch.outer: self._make(outer, roots, {})}
        for nest, form in nests.items():
            axes[nest.domain] = self._make(form.nest, list(nest.domain.root), {})
        self._limit_block(axes.values())
        if inside:
            self._accumulate(axes, inside)
        else:
            self._spread(axes, {nest.domain: form.block for nest, form in nests.items()})
        return [sketch, *self._second_stage()] if culprit else [sketch]

    def _kept(self, is_trial: bool) -> list[TensorView]:
        rows, kept = read_again(self._segment), []
        for anchor, each in self._given.items():
            if each.place in ("kept", "shared") and anchor.tensor in rows:
                kept.append(anchor.tensor)
            elif each.place == "shared" and not is_trial and anchor.tensor not in self._tiles():
                raise ScheduleError(
                    f"{each.call}: {each.label} cannot be in shared memory, which holds a tile of "
                    "a pointwise kernel, or a row that is read again after a reduction."
                )
        return kept

    def _tiles(self) -> dict[TensorView, TensorLoops]:
        group = self._segment.group
        read = {each.tensor for anchor in group.outer for each in anchor.reads}
        return {
            anchor.tensor: each
            for anchor, each in self._given.items()
            if group.kind is Kind.POINTWISE and group.rank and anchor.tensor in read
            if each.place in ("tile", "shared") and self._forms
        }

    def _in_tiles(self, tiles: Mapping[TensorView, TensorLoops]) -> None:
        """The loops that are shared stay outside. Each tile, and then the rest, has a nest."""
        sketch, (last,) = self._sketch, self._sketch.nests
        others = [form for tensor, form in self._forms.items() if tensor not in tiles]
        loops = self._agreed(others or [*self._forms.values()][-1:], in_nest=False)
        is_shared = any(each.place == "shared" for each in tiles.values())
        given = {term for t in tiles if t in self._forms for term in self._forms[t].shared}

        def cut(own: list[Loop]) -> tuple[list[Loop], list[Loop]]:
            serial = (loop for loop in own if not loop.is_spread and loop.kind != "vectorize")
            outer = [*itertools.takewhile(lambda loop: loop.term in given, serial)]
            outer += (a for a in own if a.kind in GRID or (a.kind in BLOCK and not is_shared))
            return [a for a in own if a in outer], [a for a in own if a not in outer]

        outer, inner = cut(loops)
        rests = {
            t: cut(self._forms[t].outer) if t in self._forms else (outer, inner) for t in tiles
        }
        for tensor, (own, _) in rests.items():
            outer = agreed(outer, own, ("its readers", tiles[tensor].label))
        roots, made = sorted(sketch.outer.root, key=lambda axis: axis.name), dict[int, IterDomain]()
        axes = self._make(outer, roots, made)
        placed = self._order(sketch.outer, axes)
        moved = [leaf for leaf in sketch.outer.leaves if leaf not in placed]
        for tensor in tiles if not moved else ():
            if tiles[tensor].place == "shared":
                reason = f"{tiles[tensor].label} has no loop of its own, and no threads to share it"
                raise ScheduleError(f"{tiles[tensor].call}: {reason}.", reason=reason)
        for leaf in reversed(moved):
            sketch.move(leaf, last)
        nests = {None: inner} | {tensor: rest for tensor, (_, rest) in rests.items()}
        for tile, own in nests.items() if moved else ():
            if tile:
                sketch.compute_at(tile)
            domain = sketch.nests[-2 if tile else -1].domain
            nested = self._make(own, roots, dict(made))
            self._limit_block([axes, nested])
            self._arrange(domain, nested)
            self._threads({domain: nested})
        self._spread({sketch.outer: axes}, {})

    def _agreed(self, forms: list[LoopForm], in_nest: bool) -> list[Loop]:
        loops: list[Loop] | None = None
        for form in forms:
            own = form.nest if in_nest else form.outer
            loops = own if loops is None else agreed(loops, own, (forms[0].label, form.label))
        return loops or []

    def _form_of(self, nest: Nest) -> LoopForm:
        """That of its own tensors or else of others with the same shape."""
        group, shape = self._segment.group, [axis.extent for axis in nest.domain.root]
        alike = [
            anchor.tensor
            for anchor in self._given
            if anchor.tensor in self._forms
            and [anchor.space[axis].extent for axis in group.inner(anchor)] == shape
        ]
        sinks = {sink.tensor for sink in nest.sinks}
        inlined = (t for sink in nest.sinks for t in self._sketch.behind(sink.tensor, True))
        sinks.update(tensor for tensor in inlined if not self._sketch.is_result(tensor))
        forms = [self._forms[t] for t in [t for t in alike if t in sinks] or alike[:1]]
        blocks = {form.block for form in forms} - {None}
        if (self._forms and not forms) or len(blocks) > 1:
            reason = f"it has no one set of loops for {nest.sinks[0].tensor}"
            raise ScheduleError(self._explain(None, reason), reason=reason)
        return LoopForm(
            "", [], self._agreed(forms, in_nest=True), next(iter(blocks), None), [], set()
        )

    def _make(
        self, loops: list[Loop], roots: list[IterDomain], made: dict[int, IterDomain]
    ) -> Axes:
        """Split and merge until these loops are leaves. `made` has the terms that exist."""
        sketch, terms = self._sketch, self._terms
        vector = next((loop for loop in loops if loop.kind == "vectorize"), None)
        any_extent = {loop.term for loop in loops if loop.kind in (*GRID, "serial")}

        def make(number: int) -> IterDomain:
            kind, first, second, _, is_counted = term = terms[number]
            if number in made:
                return made[number]
            if kind == "root":
                return roots[first]
            if isinstance(second, int):
                made[number] = sketch.merge(make(first), make(second))
                return made[number]
            assert isinstance(second, Scalar)
            outer, inner = (terms.number(term._replace(kind=each)) for each in ("outer", "inner"))
            source = make(first)
            if is_counted:
                size = at_least_one(ceil_div(source.extent, second))
                made[outer], made[inner] = sketch.split(source, size)
                if outer not in any_extent:
                    once, made[outer] = sketch.split(made[outer], second, "step")
                    self._added[once] = made[outer]
            elif vector and vector.term == inner:
                made[outer], made[inner] = self._vectorize(vector, source, second)
            else:
                made[outer], made[inner] = sketch.split(
                    source, known(second) or at_least_one(second)
                )
            return made[number]

        axes = {loop: make(loop.term) for loop in loops}
        if vector and axes[vector] not in sketch.domain_of(axes[vector]).parallel:
            whole = axes[vector]
            once, axes[vector] = self._vectorize(vector, whole, whole.extent)
            self._added[once] = axes[vector]
        self._leaves |= {axis: loop.leaf for loop, axis in axes.items()}
        return axes

    def _vectorize(
        self, loop: Loop, axis: IterDomain, lanes: Scalar
    ) -> tuple[IterDomain, IterDomain]:
        if known(lanes) is None:
            raise refusal(loop.leaf, "is vectorized, so it needs a fixed extent")
        self._leaves[axis] = loop.leaf
        parts = self._sketch.vectorize(axis, known(lanes))
        del self._leaves[axis]
        domain = self._sketch.domain_of(parts[1])
        if (steps := domain.leaves[domain.leaves.index(parts[1]) - 1]) is not parts[0]:
            self._added[steps] = parts[1]
        return parts

    def _limit_block(self, domains: Iterable[Axes]) -> None:
        """On a CPU too, where a schedule is tried out."""
        threads = {
            loop.kind: a for axes in domains for loop, a in axes.items() if loop.kind in BLOCK
        }
        most = (self._target if isinstance(self._target, Gpu) else Gpu()).max_block
        fits = compute("le", product(axis.extent for axis in threads.values()), most)
        for axis in [*threads.values()][-1:]:
            self._sketch.need(fits, axis, f"gives a block more than {most} threads")

    def _order(self, domain: LoopDomain, axes: Axes) -> list[IterDomain]:
        """A split that was added on the way leaves its outer part just outside the inner."""
        sketch, order = self._sketch, list(axes.values())
        for outer, inner in self._added.items():
            if outer in domain.leaves:
                places = [n for n, axis in enumerate(order) if inner in sketch.lineage(axis)]
                order = [*order[: places[0]], outer, *order[places[0] :]] if places else order
        return order

    def _arrange(self, domain: LoopDomain, axes: Axes, threads_last: bool = False) -> None:
        """Put the loops in the user's order, with the lanes last, and unroll."""
        sketch = self._sketch
        ranks = {"vectorize": 2} | dict.fromkeys(BLOCK, int(threads_last))
        loops = sorted(axes, key=lambda loop: ranks.get(loop.kind, 0))
        put_first(sketch, *self._order(domain, {loop: axes[loop] for loop in loops}))
        for loop in (loop for loop in loops if loop.kind in ("unroll", "unswitch")):
            sketch.unroll(axes[loop])

    def _threads(self, domains: Mapping[LoopDomain, Axes]) -> None:
        """A block has two dimensions, so two of three that are in the same loops become one."""
        sketch, (z, y, x) = self._sketch, BLOCK
        is_outer = {loop.kind: d is sketch.outer for d, axes in domains.items() for loop in axes}
        shape = [z, y], [x]
        if z in is_outer and is_outer.get(y, is_outer[z]) != is_outer[z]:
            shape = ([y], [z, x]) if is_outer.get(x, is_outer[z]) == is_outer[z] else ([z], [y, x])
        for axes in domains.values() if sketch.is_gpu else ():
            for parallel, names in zip(THREADS[::-1], shape, strict=True):
                if own := _of_kinds(axes, names):
                    axis = merged(sketch, *own)
                    if not known(axis.extent):
                        # A block has a thread even if the axis is empty.
                        axis = sketch.split(axis, at_least_one(axis.extent), "step")[1]
                    sketch.parallelize(axis, parallel)

    def _spread(
        self, domains: dict[LoopDomain, Axes], blocks: Mapping[LoopDomain, int | None]
    ) -> None:
        sketch = self._sketch
        lockstep = sketch.is_gpu and self._needs_lockstep(domains)
        tasks = _of_kinds(domains[sketch.outer], GRID)
        for domain, axes in domains.items():
            self._arrange(domain, axes, lockstep and domain is sketch.outer)
        for domain in blocks:
            if chunks := _of_kinds(domains[domain], GRID):
                chunk = merged(sketch, *chunks)
                sketch.rfactor(chunk := chunk if domain.leaves[1:] else sketch.split(chunk, 1)[0])
                tasks.append(chunk)
        nests = [nest for nest in sketch.nests if nest.domain in blocks and not nest.has(Role.SCAN)]
        # A GPU's passes over a kept row must all have the same loops.
        are_alike = sketch.is_gpu and any(nest.has(Role.KEEP) for nest in nests)
        for nest in nests:
            term = blocks[nest.domain]
            if are_alike:
                term = next((each for each in blocks.values() if each is not None), None)
            sums = any(map(adds_floats, nests)) if are_alike else adds_floats(nest)
            self._in_blocks(nest, domains[nest.domain], term, sums)
        make_tasks(sketch, *tasks)
        self._threads(domains)
        if lockstep:
            sketch.launch(lockstep=True)

    def _in_blocks(self, nest: Nest, axes: Axes, term: int | None, sums: bool) -> None:
        """Blocks start at the loop of that term, or farther in if a float sum would be too long."""
        sketch, domain = self._sketch, nest.domain
        threads = _of_kinds(axes, BLOCK) if sketch.is_gpu else []
        serial = [a for a in domain.leaves if a not in threads + _of_kinds(axes, ["vectorize"])]
        start = asked = next((serial.index(a) for loop, a in axes.items() if loop.term == term), 0)
        while sums and not at_most(product(a.extent for a in serial[start:]), MOST_UNROLLED):
            start += 1
        if start == asked and term is None:
            return
        inside = known(product(axis.extent for axis in serial[start:])) or 1
        is_cut = start > asked and inside < BLOCK_STEPS // 2
        if is_cut and serial[start - 1] not in domain.parallel:
            serial[start - 1 : start] = sketch.split(serial[start - 1], BLOCK_STEPS // inside)
        if any(leaf in threads for leaf in domain.leaves[: domain.leaves.index(serial[start])]):
            put_first(sketch, *serial[: start + 1])
        if nest.has(*JOINING):
            sketch.in_blocks(serial[start])

    def _needs_lockstep(self, domains: Mapping[LoopDomain, Axes]) -> bool:
        """Warps join quicker, if the threads on a row are known to fill them or a part of one."""
        sketch = self._sketch
        outer = domains[sketch.outer]
        for nest in sketch.nests:
            axes = domains.get(nest.domain, {})
            if nest.has(*JOINING) and not nest.has(Role.SCAN) and (own := _of_kinds(axes, BLOCK)):
                count = known(own[0].extent) or 0
                is_part = 0 < count <= WARP and not count & count - 1
                is_warps = count and not count % WARP and not _of_kinds(outer, BLOCK)
                is_row = own == _of_kinds(axes, ["block_x"]) and not _of_kinds(outer, ["vectorize"])
                if not is_row or not (is_part or is_warps):
                    return True
        return False

    def _accumulate(self, domains: dict[LoopDomain, Axes], inside: set[int]) -> None:
        """Loops over the result lie inside the reduction's, so it adds up in an array."""
        sketch = self._sketch
        (nest,) = sketch.nests
        columns, rows = domains[sketch.outer], domains[nest.domain]
        ordered = (loop for loop in columns if not loop.is_spread and loop.kind != "vectorize")
        before = [loop for loop in ordered if loop.term not in inside]
        is_plain = all(loop.kind == "serial" or loop.kind in GRID for loop in rows)
        if before or not is_plain:
            loop = next(loop for loop in columns if loop.term in inside)
            raise refusal(
                loop.leaf,
                "is kept, but lies inside a loop that reduces. Move it outside, or else give the "
                "other kept axes to the grid and leave the reduced ones serial",
            )
        moved = {loop: axis for loop, axis in columns.items() if loop.kind not in GRID}
        self._arrange(nest.domain, rows)
        summed, tasks = list(nest.domain.leaves), _of_kinds(columns, GRID)
        for axis in reversed(summed):
            sketch.move(axis)
        for axis in reversed([a for a in sketch.outer.leaves if a not in summed + tasks]):
            sketch.move(axis, nest)
        chunks, serial = _of_kinds(rows, GRID), _of_kinds(rows, ["serial"])
        may_be_empty = bool(chunks)
        if not chunks:
            whole, serial[0] = sketch.split(serial[0], at_least_one(serial[0].extent), "chunk")
            chunks = [whole]
        if len(serial) == 1 or (may_be_empty and not known(serial[0].extent)):
            sketch.split(serial[0], 1 if serial[1:] else BLOCK_STEPS, nonempty=may_be_empty)
        sketch.rfactor(chunk := merged(sketch, *chunks))
        make_tasks(sketch, *tasks, chunk)
        self._arrange(nest.domain, moved)
        self._threads({nest.domain: moved})

    def _second_stage(self) -> list[Sketch]:
        """The compiler's own, as it has only a few partial results to join."""
        segment, storage, target = self._segment, self._storage, self._target
        if isinstance(target, Cpu):
            return [*cpu.second_stage(segment, storage, target, self._partials)]
        return [gpu.second_stage(segment, storage, target, self._partials)]


def _of_kinds(axes: Axes, kinds: Iterable[str]) -> list[IterDomain]:
    return [axis for kind in kinds for loop, axis in axes.items() if loop.kind == kind]
