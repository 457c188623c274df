"""The part of scheduling that every target shares: which nests a segment needs, in what order."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from fuser.ir.domains import AxisKind, IterDomain
from fuser.ir.nodes import Scan, Scatter, TensorView
from fuser.ir.scalars import ONE, Scalar, fold
from fuser.ir.sizes import product
from fuser.scheduling.loop_domain import LoopDomain
from fuser.scheduling.schedule import Nest, Role, Schedule, Sink, reducer_of
from fuser.segmentation.anchors import Anchor
from fuser.segmentation.groups import Group
from fuser.segmentation.recomputation import RECOMPUTE_COST, cost_of
from fuser.segmentation.segments import Segment
from fuser.segmentation.storage import Location, Storage, allocate

# What a second pass pays to read an operand again, in the op table's units.
_LOAD_COST = 3


def plan_nests(
    name: str,
    segment: Segment,
    group: Group,
    *,
    keep_rows: bool = True,
    early: Mapping[TensorView, TensorView] | None = None,
) -> Schedule:
    """An untransformed schedule for the segment's group or one of its finishers.

    A nest serves every anchor of one phase and one inner shape; a reduction ends a phase. A
    reduction in `early` runs in the phase of another, though it needs that one's result.
    """
    anchors = [a for a in segment.anchors if a in group.outer or a in group.beside]
    lead = next((a for a in anchors if a.reduced and a in group.outer), None) or next(
        a for a in anchors if a.tensor in segment.outputs
    )
    names = itertools.count()
    roots = [IterDomain(next(names), lead.space[axis].extent) for axis in group.outer[lead]]
    in_memory = sorted(range(len(roots)), key=lambda n: lead.order.index(group.outer[lead][n]))
    outer = LoopDomain([roots[n] for n in in_memory], names)

    phases = _phases(anchors, early or {})
    shapes = {a: tuple(a.space[axis].extent for axis in group.inner(a)) for a in anchors}
    kept = _worth_keeping(anchors, phases, shapes) if keep_rows else []
    nests: dict[tuple[int, tuple[Scalar, ...]], Nest] = {}

    def add(role: Role, anchor: Anchor, phase: int, shape: tuple[Scalar, ...]) -> None:
        if (phase, shape) not in nests:
            inner = [IterDomain(next(names), extent) for extent in shape]
            nests[phase, shape] = Nest(LoopDomain(inner, names))
        nest = nests[phase, shape]
        axes = dict(zip(group.beside.get(anchor) or group.outer[anchor], roots, strict=True))
        axes.update(zip(group.inner(anchor), nest.domain.root, strict=False))
        sink = Sink(role, anchor.tensor, tuple(axes.get(n) for n in range(len(anchor.space))))
        if role in (Role.STORE, Role.KEEP):
            logical = (sink.axes[anchor.axis_of(n)] for n in range(anchor.tensor.ndim))
            sink = replace(sink, axes=tuple(logical))
        nest.sinks.append(sink)

    for anchor in anchors:
        phase, shape = phases[anchor], shapes[anchor]
        if anchor in group.beside:
            add(Role.ACCUMULATE, anchor, phase, shape)
            continue
        if anchor.reduced:
            add(Role.REDUCE, anchor, phase, shape)
            phase, shape = phase + 1, ()
        elif isinstance(anchor.tensor.op, Scan) and anchor.tensor.op.dim in anchor.order:
            add(Role.SCAN, anchor, phase, shape)
        elif anchor in kept:
            add(Role.KEEP, anchor, phase, shape)
        if anchor.tensor in segment.outputs:
            add(Role.STORE, anchor, phase, shape)

    for nest in nests.values():
        nest.sinks.sort(key=lambda sink: list(Role).index(sink.role))
    return Schedule(name, outer, [nests[key] for key in sorted(nests, key=lambda key: key[0])])


def _phases(anchors: list[Anchor], early: Mapping[TensorView, TensorView]) -> dict[Anchor, int]:
    ready: dict[TensorView, int] = {}
    phases = {}
    for anchor in anchors:
        phases[anchor] = max((ready.get(read.tensor, 0) for read in anchor.reads), default=0)
        if anchor.tensor in early:
            phases[anchor] = ready[early[anchor.tensor]] - 1
        ready[anchor.tensor] = phases[anchor] + bool(anchor.reduced)
    return phases


def _worth_keeping(
    anchors: list[Anchor], phases: dict[Anchor, int], shapes: dict[Anchor, tuple[Scalar, ...]]
) -> list[Anchor]:
    """The costly rows that a later phase reads again."""
    last_read = {read.tensor: 0 for anchor in anchors for read in anchor.reads}
    for anchor in anchors:
        for read in anchor.reads:
            last_read[read.tensor] = max(last_read[read.tensor], phases[anchor])
    costs: dict[TensorView, int] = {}
    kept = []
    for anchor in anchors:
        if shapes[anchor] and not anchor.reduced:
            cost = sum(map(cost_of, anchor.ops)) + sum(costs.get(r.tensor, 0) for r in anchor.reads)
            loads = _LOAD_COST * len(anchor.reads)
            if cost + loads > RECOMPUTE_COST and last_read.get(anchor.tensor, 0) > phases[anchor]:
                kept.append(anchor)
            else:
                costs[anchor.tensor] = cost
    return kept


def plan_scatter(name: str, tensor: TensorView) -> Schedule:
    """Loops over the index. Those before `dim` are independent; the rest keep their order."""
    names = itertools.count()
    axes = [IterDomain(next(names), extent) for extent in tensor.producers[1].shape]
    assert isinstance(tensor.op, Scatter)
    dim = tensor.op.dim
    nest = Nest(LoopDomain(axes[dim:], names), [Sink(Role.SCATTER, tensor, tuple(axes))])
    return Schedule(name, LoopDomain(axes[:dim], names), [nest])


def scatters_in_place(segment: Segment, storage: Storage) -> bool:
    """Whether the base lies where the result does, and so needs no copy."""
    (tensor,) = segment.outputs
    base = storage.locations.get(tensor.producers[0])
    return base is not None and base.allocation is storage.locations[tensor].allocation


def reducing_nests(schedule: Schedule) -> Iterator[Nest]:
    return (nest for nest in schedule.nests if nest.has(Role.REDUCE))


def first_stage(schedule: Schedule, role: Role) -> Nest:
    """Cut a schedule of column reductions down to the nest that makes their partial results."""
    (nest,) = reducing_nests(schedule)
    nest.sinks = [replace(s, role=role) if s.role is Role.REDUCE else s for s in nest.sinks]
    schedule.nests = [nest]
    return nest


def allocate_partials(schedule: Schedule, chunk: IterDomain, storage: Storage) -> None:
    schedule.chunk = chunk
    for sink in (sink for nest in schedule.nests for sink in nest.sinks):
        if sink.role in (Role.PARTIAL, Role.ACCUMULATE):
            schedule.partials[sink.tensor] = per_chunk(sink.tensor, chunk.extent, storage)


def per_chunk(
    tensor: TensorView, chunks: Scalar, storage: Storage, name: str = "partial"
) -> tuple[Location, ...]:
    state = reducer_of(tensor).identity(tensor.producers[0].dtype)
    order = (0, *(axis + 1 for axis in storage.locations[tensor].layout.order))
    suffixes = [""] if len(state) == 1 else range(len(state))
    return tuple(
        allocate(
            f"{tensor}_{name}{suffix}", "temporary", part.dtype, (chunks, *tensor.shape), order
        )
        for suffix, part in zip(suffixes, state, strict=True)
    )


def second_stage(name: str, segment: Segment, group: Group, first: Schedule) -> Schedule:
    """Reduce the partial results of `first` over its chunks, and run what follows them."""
    assert first.chunk is not None
    schedule = plan_nests(name, segment, group)
    (nest,) = reducing_nests(schedule)
    schedule.chunk, schedule.partials = combine_chunks(nest, first.chunk.extent), first.partials
    schedule.passed[first.chunk.extent] = "chunks"
    return schedule


def combine_chunks(nest: Nest, chunks: Scalar, role: Role = Role.REDUCE) -> IterDomain:
    """Make a nest loop over the partial results of its sinks of this role. Gives its new axis."""
    dropped = set(nest.domain.root)
    nest.sinks = [
        Sink(Role.COMBINE, sink.tensor, tuple(None if a in dropped else a for a in sink.axes))
        for sink in nest.sinks
        if sink.role is role
    ]
    chunk = IterDomain(nest.domain.root[0].name, chunks, AxisKind.REDUCTION)
    nest.domain.root, nest.domain.leaves = [chunk], [chunk]
    return chunk


def points(domain: LoopDomain) -> Scalar:
    return product([axis.extent for axis in domain.root])


def row_width(schedule: Schedule) -> Scalar:
    """The most turns that a nest takes."""
    widths = {points(nest.domain): None for nest in schedule.nests if nest.domain.root}
    return fold("maximum", widths, ONE)
