"""The part of scheduling that every target shares: which nests a segment needs, in what order."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import replace

from fuser.dtypes import DataType
from fuser.ir.domains import IterDomain
from fuser.ir.nodes import Scan, Scatter, TensorView
from fuser.ir.scalars import ONE, Scalar, fold
from fuser.ir.sizes import product
from fuser.scheduling.loop_domain import LoopDomain
from fuser.scheduling.schedule import Nest, Role, Schedule, Sink, reducer_of
from fuser.segmentation.anchors import Anchor
from fuser.segmentation.groups import Group, Kind
from fuser.segmentation.recomputation import RECOMPUTE_COST, cost_of
from fuser.segmentation.segments import Segment
from fuser.segmentation.storage import Location, Storage, allocate

# What a second pass pays to read an operand again, in the op table's units.
_LOAD_COST = 3


def plan_nests(
    name: str,
    segment: Segment,
    group: Group,
    keep: Container[TensorView],
    early: Mapping[TensorView, TensorView],
) -> Schedule:
    """An untransformed schedule for the segment's group or one of its finishers.

    A nest serves every anchor of one phase and one inner shape; a reduction ends a phase. A
    reduction in `early` runs in the phase of another, though it needs that one's result.
    """
    anchors = _members(segment, group)
    lead = next((a for a in anchors if a.reduced and a in group.outer), None) or next(
        a for a in anchors if a.tensor in segment.outputs
    )
    names = itertools.count()
    roots = [IterDomain(next(names), lead.space[axis].extent) for axis in group.outer[lead]]
    in_memory = sorted(range(len(roots)), key=lambda n: lead.order.index(group.outer[lead][n]))
    outer = LoopDomain([roots[n] for n in in_memory])

    phases = _phases(anchors, early)
    shapes = {a: tuple(a.space[axis].extent for axis in group.inner(a)) for a in anchors}
    nests: dict[tuple[int, tuple[Scalar, ...]], Nest] = {}

    def add(role: Role, anchor: Anchor, phase: int, shape: tuple[Scalar, ...]) -> None:
        if (phase, shape) not in nests:
            inner = [IterDomain(next(names), extent) for extent in shape]
            nests[phase, shape] = Nest(LoopDomain(inner))
        nest = nests[phase, shape]
        axes = dict(zip(group.beside.get(anchor) or group.outer[anchor], roots, strict=True))
        axes.update(zip(group.inner(anchor), nest.domain.root, strict=False))
        sink = Sink(role, anchor.tensor, tuple(axes.get(n) for n in range(len(anchor.space))))
        if role in (Role.STORE, Role.KEEP):
            logical = (sink.axes[anchor.axis_of(n)] for n in range(anchor.tensor.ndim))
            sink = replace(sink, axes=tuple(logical))
        nest.sinks += (sink,)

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
        elif anchor.tensor in keep:
            add(Role.KEEP, anchor, phase, shape)
        if anchor.tensor in segment.outputs:
            add(Role.STORE, anchor, phase, shape)

    ordered = [nests[key] for key in sorted(nests, key=lambda key: key[0])]
    for number, nest in enumerate(ordered):
        nest.number = number
        nest.sinks = tuple(sorted(nest.sinks, key=lambda sink: list(Role).index(sink.role)))
    return Schedule(name, outer, ordered, names)


def _members(segment: Segment, group: Group) -> list[Anchor]:
    return [a for a in segment.anchors if a in group.outer or a in group.beside]


def _phases(anchors: list[Anchor], early: Mapping[TensorView, TensorView]) -> dict[Anchor, int]:
    ready: dict[TensorView, int] = {}
    phases = {}
    for anchor in anchors:
        phases[anchor] = max((ready.get(read.tensor, 0) for read in anchor.reads), default=0)
        if anchor.tensor in early:
            phases[anchor] = ready[early[anchor.tensor]] - 1
        ready[anchor.tensor] = phases[anchor] + bool(anchor.reduced)
    return phases


def can_be_kept(anchor: Anchor, group: Group) -> bool:
    return bool(group.inner(anchor)) and not anchor.reduced and group.kind is not Kind.SCAN


def read_again(segment: Segment) -> set[TensorView]:
    """The rows that a later phase reads."""
    anchors = _members(segment, segment.group)
    phases = _phases(anchors, {})
    rows = {a.tensor: phases[a] for a in anchors if can_be_kept(a, segment.group)}
    return {r.tensor for a in anchors for r in a.reads if rows.get(r.tensor, phases[a]) < phases[a]}


def worth_keeping(segment: Segment, early: Mapping[TensorView, TensorView]) -> list[TensorView]:
    """The costly rows that a later phase reads again."""
    anchors = _members(segment, segment.group)
    phases = _phases(anchors, early)
    last_read = {read.tensor: 0 for anchor in anchors for read in anchor.reads}
    for anchor in anchors:
        for read in anchor.reads:
            last_read[read.tensor] = max(last_read[read.tensor], phases[anchor])
    costs: dict[TensorView, int] = {}
    kept = []
    for anchor in anchors:
        if can_be_kept(anchor, segment.group):
            cost = sum(map(cost_of, anchor.ops)) + sum(costs.get(r.tensor, 0) for r in anchor.reads)
            loads = _LOAD_COST * len(anchor.reads)
            if cost + loads > RECOMPUTE_COST and last_read.get(anchor.tensor, 0) > phases[anchor]:
                kept.append(anchor.tensor)
            else:
                costs[anchor.tensor] = cost
    return kept


def plan_scatter(name: str, tensor: TensorView, by_lines: bool, owners: Scalar | None) -> Schedule:
    """Loops over the index. Those before `dim` are independent, as are those after it `by_lines`.

    Each of several `owners` walks a whole line, and makes the updates of some of its targets.
    """
    names = itertools.count()
    axes = [IterDomain(next(names), extent) for extent in tensor.producers[1].shape]
    assert isinstance(tensor.op, Scatter)
    dim = tensor.op.dim
    inner = axes[dim : dim + 1] if by_lines else axes[dim:]
    owner = [IterDomain(next(names), owners)] if owners else []
    outer = LoopDomain([*owner, *(axis for axis in axes if axis not in inner)])
    nest = Nest(LoopDomain(inner), (Sink(Role.SCATTER, tensor, tuple(axes)),))
    schedule = Schedule(name, outer, [nest], names)
    for axis in owner:
        schedule.chunk, outer.labels[axis], schedule.passed[axis.extent] = axis, "owner", "owners"
    return schedule


def scatter_steps(tensor: TensorView) -> list[Role]:
    """The launches of a scatter whose updates go at once."""
    assert isinstance(tensor.op, Scatter)
    if not tensor.op.accumulate:
        return [Role.CLEAR, Role.WEIGH, Role.SCATTER]
    return [Role.CLEAR, *[Role.WEIGH] * tensor.dtype.real.is_float, Role.TALLY, Role.SETTLE]


def plan_tallies(name: str, tensor: TensorView, step: Role, storage: Storage) -> Schedule:
    """Loops over every update, or over every element of the result."""
    on_result, names = step in (Role.CLEAR, Role.SETTLE), itertools.count()
    shape = tensor.shape if on_result else tensor.producers[1].shape
    axes = tuple(IterDomain(next(names), extent) for extent in shape)
    order = storage.locations[tensor].layout.order
    outer = LoopDomain([axes[n] for n in order] if on_result else axes)
    return Schedule(name, outer, [Nest(LoopDomain([]), (Sink(step, tensor, axes),))], names)


def tallies_of(tensor: TensorView, storage: Storage) -> tuple[Location, ...]:
    assert isinstance(tensor.op, Scatter)
    dtype, order = tensor.dtype, storage.locations[tensor].layout.order
    names = ["total"] if tensor.op.accumulate else ["last"]
    if tensor.op.accumulate and dtype.real.is_float:
        names = ["peak", "total", *["rest"] * (dtype.real is DataType.Double)]
        names += [f"imag_{name}" for name in names if dtype.is_complex]
    return tuple(
        allocate(f"{tensor}_{name}", "temporary", DataType.UInt64, tensor.shape, order)
        for name in names
    )


def scatters_in_place(segment: Segment, storage: Storage) -> bool:
    """Whether the base lies where the result does, and so needs no copy."""
    (tensor,) = segment.outputs
    base = storage.locations.get(tensor.producers[0])
    return base is not None and base.allocation is storage.locations[tensor].allocation


def reducing_nests(nests: Iterable[Nest]) -> Iterator[Nest]:
    return (nest for nest in nests if nest.has(Role.REDUCE))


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


def points(domain: LoopDomain) -> Scalar:
    return product([axis.extent for axis in domain.root])


def row_width(nests: Iterable[Nest]) -> Scalar:
    """The most turns that a nest takes."""
    widths = {points(nest.domain): None for nest in nests if nest.domain.root}
    return fold("maximum", widths, ONE)
