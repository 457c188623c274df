"""Anchors: the tensors that may need memory. Every other op is recomputed wherever it is read."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from fuser.analysis.algebra import ZERO, Algebra, Index, Var
from fuser.analysis.assumptions import Assumptions
from fuser.analysis.contractions import Factoring, find_contractions
from fuser.analysis.indexing import Access, Footprint, Position, aligned, is_unit, step_back, trace
from fuser.analysis.layout import reshape_chain, view_chain
from fuser.graphs import postorder
from fuser.ir.domains import IterDomain
from fuser.ir.nodes import Call, Input, Reduce, Scan, Scatter, TensorView
from fuser.segmentation.recomputation import (
    around_contractions,
    choose_stored,
    is_barrier,
    is_long_cat,
)
from fuser.segmentation.storage import Storage


def space_of(tensor: TensorView) -> tuple[IterDomain, ...]:
    """The axes to loop over to compute an anchor."""
    return tensor.root if isinstance(tensor.op, Reduce) else tensor.logical


def first_accesses(
    algebra: Algebra, tensor: TensorView, position: Position, found: Footprint
) -> list[Access]:
    """What an anchor needs at one point of its space."""
    if isinstance(tensor.op, Reduce | Scan | Scatter | Call):
        found.computed.append(Access(tensor, position))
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
    # Set for a contraction. Its `order` then lacks the axis that it sums over.
    terms: Factoring | None = None

    @property
    def is_product(self) -> bool:
        return self.terms is not None

    @property
    def space(self) -> tuple[IterDomain, ...]:
        return space_of(self.tensor)

    @property
    def reduced(self) -> tuple[int, ...]:
        return tuple(axis for axis in self.order if self.space[axis].is_reduction)

    def axis_of(self, logical: int) -> int:
        """The axis of its space that is this axis of its tensor."""
        return self.space.index(self.tensor.logical[logical])


def find_anchors(
    storage: Storage, assume: Assumptions | None = None, wanted: Mapping[int, bool] | None = None
) -> dict[TensorView, Anchor]:
    """The anchors, each after those that it reads. Gives each a location, in case it needs one.

    Without `assume`, none is a contraction. `wanted` says of some names whether they should be.
    """
    tensors = postorder(storage.outputs, lambda tensor: tensor.producers)
    products = find_contractions(tensors, assume) if assume else {}
    required = _required(tensors, storage) | around_contractions(tensors, products)
    wanted = wanted or {}
    required.update(tensor for tensor in tensors if wanted.get(tensor.name))
    chosen = choose_stored(tensors, required, inlined=wanted)
    anchors = {}
    for tensor in tensors:
        if tensor in chosen:
            terms = products.get(tensor)
            terms = terms if terms and chosen.isdisjoint(terms.joining) else None
            anchors[tensor] = describe_anchor(tensor, chosen, storage, terms)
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
    """Store the earliest tensor that the operand is a strided view of, or else the operand."""
    base, views = view_chain(operand)
    chain = [base, *views]
    stored = [tensor for tensor in chain if tensor in storage.locations]
    if stored and storage.find(operand) is not None:
        return stored[-1]
    later = chain[chain.index(stored[-1]) + 1 :] if stored else chain
    for source in (base, reshape_chain(operand)[0]):
        if source in later:
            storage.temporary(source)
            if storage.find(operand) is not None:
                return source
            del storage.locations[source]
    storage.temporary(operand)
    return operand


def describe_anchor(
    tensor: TensorView,
    chosen: Container[TensorView],
    storage: Storage,
    terms: Factoring | None = None,
) -> Anchor:
    def stop(other: TensorView) -> bool:
        return other in chosen or isinstance(other.op, Input)

    if isinstance(tensor.op, Call | Scatter) or is_long_cat(tensor):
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
    own = Footprint()
    found = trace(algebra, first_accesses(algebra, tensor, position, own), stop)

    anchor = Anchor(tensor, ops=[*(each.tensor for each in reversed(found.computed)), tensor])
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

    if terms:
        anchor.terms = terms
        if tensor not in storage.locations:
            storage.temporary(tensor)
        axes_in_memory = map(anchor.axis_of, storage.locations[tensor].layout.order)
        anchor.order = tuple(axis for axis in axes_in_memory if axis in indices)
    elif tensor in storage.locations and not isinstance(tensor.op, Reduce):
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
