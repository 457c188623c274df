"""Anchors: the tensors that may need memory. Every other op is recomputed wherever it is read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field
from typing import NamedTuple

from fuser.analysis.algebra import ZERO, Algebra, Index, Var
from fuser.analysis.indexing import Access, Position, Trace, aligned, is_unit, step_back, trace
from fuser.analysis.layout import is_view, view_chain
from fuser.graphs import postorder
from fuser.ir.domains import IterDomain
from fuser.ir.nodes import Call, Gather, Input, Pointwise, Reduce, Scan, Scatter, TensorView, View
from fuser.ops.table import OPS
from fuser.segmentation.storage import Storage

# In the op table's units: up to here, computing a value again beats storing it.
RECOMPUTE_COST = 8
# From here, a value is not computed again for each row that it is broadcast over.
BROADCAST_COST = 14
MAX_INLINED_OPS = 64
# Each reshape of a permute nests divisions in the index. Past this many, memory is cheaper.
MAX_SHUFFLES = 2


def cost_of(tensor: TensorView) -> int:
    if isinstance(tensor.op, Pointwise):
        return OPS[tensor.op.name].cost * (4 if tensor.dtype.is_complex else 1)
    if isinstance(tensor.op, Gather):
        return 4
    return 0 if is_view(tensor) else 1


def space_of(tensor: TensorView) -> tuple[IterDomain, ...]:
    """The axes to loop over to compute an anchor."""
    return tensor.root if isinstance(tensor.op, Reduce) else tensor.logical


def first_accesses(
    algebra: Algebra, tensor: TensorView, position: Position, found: Trace
) -> list[Access]:
    """What an anchor needs at one point of its space."""
    if isinstance(tensor.op, Reduce | Scan | Scatter | Call):
        found.computed.append(tensor)
        return [Access(tensor.producers[0], aligned(tensor.producers[0], position))]
    return step_back(algebra, Access(tensor, position), found)


class Read(NamedTuple):
    """An anchor's read of an input or another anchor."""

    tensor: TensorView
    # For each axis of the tensor, the axis of the reader's space that indexes it one to one.
    axes: tuple[int | None, ...]
    # Whether that accounts for every axis, with no pad or cat in between.
    plain: bool


@dataclass(eq=False)
class Anchor:
    tensor: TensorView
    # The axes of its space, less those of size 1, from outermost to innermost in memory.
    order: tuple[int, ...] = ()
    reads: list[Read] = field(default_factory=list)
    # What it computes that no other anchor does.
    ops: list[TensorView] = field(default_factory=list)

    @property
    def space(self) -> tuple[IterDomain, ...]:
        return space_of(self.tensor)

    @property
    def reduced(self) -> tuple[int, ...]:
        return tuple(axis for axis in self.order if self.space[axis].is_reduction)

    def axis_of(self, logical: int) -> int:
        """The axis of its space that is this axis of its tensor."""
        return self.space.index(self.tensor.logical[logical])


class _Inlined(NamedTuple):
    """The price of computing a tensor from the anchors and inputs behind it."""

    cost: int
    loads: int
    ops: int
    # Whether it only finishes reductions, so that it can ride in their kernel for free.
    epilogue: bool


def find_anchors(storage: Storage) -> dict[TensorView, Anchor]:
    """The anchors, each after those that it reads. Gives each a location, in case it needs one."""
    tensors = postorder(storage.outputs, lambda tensor: tensor.producers)
    chosen = _choose(tensors, _required(tensors, storage))
    anchors = {}
    for tensor in tensors:
        if tensor in chosen:
            anchors[tensor] = _describe(tensor, chosen, storage)
    return anchors


def _required(tensors: list[TensorView], storage: Storage) -> set[TensorView]:
    required = set(storage.outputs)
    for tensor in tensors:
        if isinstance(tensor.op, Reduce | Scan | Scatter | Call) or is_barrier(tensor):
            required.add(tensor)
        if isinstance(tensor.op, Call):
            if tensor not in storage.locations:
                storage.temporary(tensor)
            for operand in tensor.producers:
                required.add(_store_for_call(operand, storage))
    return {tensor for tensor in required if not isinstance(tensor.op, Input)}


def _store_for_call(operand: TensorView, storage: Storage) -> TensorView:
    """Store the operand's base if the operand is a strided view of it, else the operand."""
    base, views = view_chain(operand)
    stored = [tensor for tensor in (base, *views) if tensor in storage.locations]
    if not stored:
        storage.temporary(base)
    if storage.find(operand) is not None:
        return stored[-1] if stored else base
    if not stored:
        del storage.locations[base]
    storage.temporary(operand)
    return operand


def is_barrier(tensor: TensorView) -> bool:
    return tensor.op == Pointwise("segment_set")


def _choose(tensors: list[TensorView], chosen: set[TensorView]) -> set[TensorView]:
    uses: Counter[TensorView] = Counter()
    for tensor in reversed(tensors):
        for operand in dict.fromkeys(tensor.producers):
            uses[operand] += uses[tensor] if is_view(tensor) and tensor not in chosen else 1

    bases: dict[TensorView, TensorView] = {}
    prices: dict[TensorView, _Inlined] = {}
    # The ops of the views between each tensor and its base.
    depths: Counter[TensorView] = Counter()

    shuffles: Counter[TensorView] = Counter()

    def price(tensor: TensorView) -> _Inlined:
        base = bases[tensor]
        if base in chosen or isinstance(base.op, Input):
            return _Inlined(0, 1, depths[tensor], isinstance(base.op, Reduce) or _finishes(base))
        return prices[base]._replace(ops=prices[base].ops + depths[tensor])

    def _finishes(tensor: TensorView) -> bool:
        return isinstance(tensor.op, Pointwise) and prices[tensor].epilogue

    for tensor in tensors:
        stretched = _stretched_operands(tensor)
        for operand, innermost in stretched.items():
            cost, loads, _, epilogue = price(operand)
            if (cost and loads and epilogue) or (cost >= BROADCAST_COST and not innermost):
                chosen.add(bases[operand])
        operands = {operand: price(operand) for operand in tensor.producers}
        whole = [p for operand, p in operands.items() if operand not in stretched]
        own = prices[tensor] = _Inlined(
            cost_of(tensor) + sum(p.cost for p in whole),
            sum(p.loads for p in whole),
            1 + sum(p.ops for p in operands.values()),
            all(p.epilogue for p in whole) and bool(whole),
        )
        bases[tensor] = tensor
        if isinstance(tensor.op, Input) or tensor in chosen:
            continue
        deepest = max(
            (shuffles[o] for o in operands if bases[o] not in chosen or is_view(o)), default=0
        )
        shuffles[tensor] = deepest + _is_shuffle(tensor)
        if shuffles[tensor] > MAX_SHUFFLES:
            chosen.add(tensor)
            shuffles[tensor] = 0
            continue
        shared = uses[tensor] > 1 and (own.cost > RECOMPUTE_COST or own.loads > 1)
        if own.ops > MAX_INLINED_OPS or (shared and not is_view(tensor)):
            chosen.add(tensor)
        elif is_view(tensor):
            bases[tensor] = bases[tensor.producers[0]]
            depths[tensor] = depths[tensor.producers[0]] + 1
    return chosen


def _is_shuffle(tensor: TensorView) -> bool:
    return tensor.op == View("reshape") and tensor.producers[0].op == View("permute")


def _stretched_operands(tensor: TensorView) -> dict[TensorView, bool]:
    """The operands that are broadcast here, and whether along the innermost axis."""
    wide = [axis for axis in tensor.root if not is_unit(axis)]
    stretched: dict[TensorView, bool] = {}
    for number, theirs, ours in tensor.paired_axes():
        operand = tensor.operands[number]
        if is_unit(theirs) and not is_unit(ours) and isinstance(operand, TensorView):
            stretched[operand] = ours is wide[-1]
    return stretched


def _describe(tensor: TensorView, chosen: Container[TensorView], storage: Storage) -> Anchor:
    def stop(other: TensorView) -> bool:
        return other in chosen or isinstance(other.op, Input)

    if isinstance(tensor.op, Call | Scatter):
        behind = postorder(tensor.producers, lambda t: () if stop(t) else t.producers)
        if tensor not in storage.locations:
            storage.temporary(tensor)
        order = tuple(a for a in storage.locations[tensor].layout.order if _loops(tensor, a))
        reads = [Read(t, (None,) * t.ndim, False) for t in behind if stop(t)]
        return Anchor(tensor, order, reads, [*(t for t in behind if not stop(t)), tensor])

    algebra = Algebra()
    space = space_of(tensor)
    variables = {
        Var(algebra.extent(axis.extent)): number
        for number, axis in enumerate(space)
        if not is_unit(axis)
    }
    indices = {number: Index.of(variable) for variable, number in variables.items()}
    position = tuple(indices.get(number, ZERO) for number in range(len(space)))
    own = Trace()
    found = trace(algebra, first_accesses(algebra, tensor, position, own), stop)

    anchor = Anchor(tensor, ops=[*reversed(found.computed), tensor])
    numbers = {index: number for number, index in indices.items()}
    for source, there, conditions in found.reads:
        axes = tuple(
            numbers[index]
            if index in numbers and axis.extent is space[numbers[index]].extent
            else None
            for axis, index in zip(source.logical, there, strict=True)
        )
        wide = [a for axis, a in zip(source.logical, axes, strict=True) if not is_unit(axis)]
        plain = not conditions and None not in wide and len(set(wide)) == len(wide)
        anchor.reads.append(Read(source, axes, plain))
    anchor.reads = list(dict.fromkeys(anchor.reads))

    if tensor in storage.locations and not isinstance(tensor.op, Reduce):
        anchor.order = tuple(a for a in storage.locations[tensor].layout.order if a in indices)
    else:
        anchor.order = _reading_order(algebra, variables, found.reads, storage)
    if tensor not in storage.locations:
        rank = {space[axis]: number for number, axis in enumerate(anchor.order)}
        ordered = sorted(range(tensor.ndim), key=lambda axis: rank.get(tensor.logical[axis], -1))
        storage.temporary(tensor, tuple(ordered))
    return anchor


def _loops(tensor: TensorView, axis: int) -> bool:
    return not is_unit(tensor.logical[axis])


def _reading_order(
    algebra: Algebra, variables: dict[Var, int], reads: list[Access], storage: Storage
) -> tuple[int, ...]:
    """Follow the memory order of the first read that spans the whole space; else row-major."""
    for source, position, _ in reads:
        layout = storage.locations[source].layout
        if len(layout.address(algebra, position).variables) == len(variables):
            ranks = {
                variables[variable]: rank
                for rank, axis in enumerate(layout.order)
                for variable in position[axis].variables
            }
            return tuple(sorted(variables.values(), key=lambda axis: ranks[axis]))
    return tuple(variables.values())
