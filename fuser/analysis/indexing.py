"""The index rule of each op: which elements of its operands make one element of its result."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fuser.analysis.algebra import ZERO, Algebra, Index
from fuser.ir import scalars
from fuser.ir.domains import IterDomain, Merge, Resize, Split, Transform
from fuser.ir.nodes import Cat, Gather, Iota, Pad, TensorView

Position = tuple[Index, ...]
# Holds where each of these is at least 0.
Conditions = tuple[Index, ...]


class Access(NamedTuple):
    """One element of a tensor, which exists only where `conditions` hold."""

    tensor: TensorView
    position: Position
    conditions: Conditions = ()


def is_unit(axis: IterDomain) -> bool:
    return axis.extent is scalars.ONE


def replay(
    algebra: Algebra, transforms: Sequence[Transform], known: dict[IterDomain, Index]
) -> list[Split]:
    """Add to `known` each index that follows from it. Returns the splits that it went through."""
    splits = []
    for transform in reversed(transforms):
        match transform:
            case Split(source, outer, inner):
                if source not in known and outer in known and inner in known:
                    known[source] = known[outer] * algebra.extent(inner.extent) + known[inner]
                    splits.append(transform)
            case Merge(outer, inner, result) if result in known and inner not in known:
                extent = algebra.extent(inner.extent)
                known[outer] = algebra.divide(known[result], extent)
                known[inner] = known[result] - known[outer] * extent
            case Resize(source, result, start, step) if result in known:
                known[source] = algebra.scalar(start) + known[result] * algebra.scalar(step)
    return splits


def root_position(algebra: Algebra, tensor: TensorView, position: Position) -> Position:
    known = dict(zip(tensor.logical, position, strict=True))
    replay(algebra, tensor.domain.transforms, known)
    return tuple(algebra.sealed(known.get(axis, ZERO)) for axis in tensor.root)


def aligned(operand: TensorView, position: Position) -> Position:
    """`position`, with 0 on the axes that the operand stretches."""
    pairs = zip(operand.logical, position, strict=True)
    return tuple(ZERO if is_unit(axis) else index for axis, index in pairs)


def replaced(position: Position, dim: int, index: Index) -> Position:
    return (*position[:dim], index, *position[dim + 1 :])


def operand_accesses(algebra: Algebra, tensor: TensorView, position: Position) -> list[Access]:
    """One access for each tensor operand. A gather's source still needs its index along `dim`."""
    root = root_position(algebra, tensor, position)
    if isinstance(tensor.op, Pad):
        source = tensor.producers[0]
        inside: list[Index] = []
        for axis, index in zip(tensor.root, root, strict=True):
            if axis not in tensor.logical:
                inside += [index, algebra.extent(axis.extent) - 1 - index]
        return [Access(source, aligned(source, root), _undecided(inside))]
    if isinstance(tensor.op, Cat):
        dim, pieces = tensor.op.dim, tensor.producers
        accesses = []
        index = root[dim]
        for number, piece in enumerate(pieces):
            beyond = index - algebra.extent(piece.shape[dim])
            inside = [index] * (number > 0) + [-beyond - 1] * (number < len(pieces) - 1)
            there = aligned(piece, replaced(root, dim, index))
            accesses.append(Access(piece, there, _undecided(inside)))
            index = algebra.sealed(beyond)
        return accesses
    return [Access(operand, aligned(operand, root)) for operand in tensor.producers]


def slid(op: Gather, position: Position) -> Index | None:
    """The index of a sliding window, which needs no load and no check."""
    return position[op.dim] + position[op.dim + 1] if op.slides else None


def _undecided(conditions: Iterable[Index]) -> Conditions:
    return tuple(condition for condition in conditions if not condition.is_nonnegative())


def joined(outer: Conditions, inner: Conditions) -> Conditions:
    return tuple(dict.fromkeys(outer + inner)) if inner else outer


def row_major(algebra: Algebra, axes: Iterable[IterDomain], position: Iterable[Index]) -> Index:
    flat = ZERO
    for axis, index in zip(axes, position, strict=True):
        flat = flat * algebra.extent(axis.extent) + index
    return flat


@dataclass
class Footprint:
    """What computing some elements touches."""

    reads: list[Access] = field(default_factory=list)
    # The elements that are worked out on the way.
    computed: list[Access] = field(default_factory=list)
    # Indices that are used as values or in conditions.
    indices: list[Index] = field(default_factory=list)


def trace(
    algebra: Algebra, starts: Iterable[Access], stop: Callable[[TensorView], bool]
) -> Footprint:
    """Follow accesses back through the ops that define them, as far as the tensors at `stop`."""
    found = Footprint()
    pending = list(starts)[::-1]
    seen = set()
    while pending:
        access = pending.pop()
        if access in seen:
            continue
        seen.add(access)
        if stop(access.tensor):
            found.reads.append(access)
        else:
            pending += step_back(algebra, access, found)[::-1]
    return found


def step_back(algebra: Algebra, access: Access, found: Footprint) -> list[Access]:
    """Note one computed element in `found`, and return the accesses that it needs."""
    tensor, position, conditions = access
    found.computed.append(access)
    if isinstance(tensor.op, Iota):
        found.indices += position
    operands = operand_accesses(algebra, tensor, position)
    if isinstance(tensor.op, Gather):
        source, index = operands
        # Not the access's variables: the datum merges with no axis that its own load does not.
        at = slid(tensor.op, position)
        there = replaced(source.position, tensor.op.dim, at or algebra.datum(index, ()))
        operands = [source._replace(position=there), index]
    for operand in operands:
        found.indices += operand.conditions
    return [o._replace(conditions=joined(conditions, o.conditions)) for o in operands]
