"""Give the ops around a reduction its shape, so that a reshape between them cuts no kernel.

Before:  T2[n, g, m] = mul(T1, rstd);  T3[n, c, h] = reshape(T2);  T4 = add(T3, bias)
After:   T5[n, g, m] = add(T2, reshape(expand(bias)));  T4[n, c, h] = reshape(T5)

With no reduction on either side, the ops after a merge take the shape from before it, which spares
their indices a division. The reshapes end up at inputs, outputs and calls, as mere strides.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fuser.analysis.indexing import is_unit
from fuser.analysis.layout import is_view, reshape_chain
from fuser.graphs import UnionFind
from fuser.ir import views
from fuser.ir.builder import MAX_RANK
from fuser.ir.domains import Domain, IterDomain
from fuser.ir.editor import Editor
from fuser.ir.nodes import (
    BARRIER,
    RESHAPE,
    Call,
    Cat,
    Fusion,
    Input,
    Pad,
    Pointwise,
    Reduce,
    Scan,
    TensorView,
)
from fuser.ir.reshape import independent_parts, reshape, same_count
from fuser.ir.rewrite import consumed, map_domain, produced, rewrite
from fuser.ir.scalars import ONE, ZERO, Constant, Scalar

# Each round moves a reshape as far as the next one.
_ROUNDS = 3


class _Run(NamedTuple):
    """Neighbouring axes of a tensor, and the extents that take their place."""

    axes: tuple[IterDomain, ...]
    extents: tuple[Scalar, ...]


def move_reshapes(fusion: Fusion) -> Fusion:
    if fusion.flow:
        return fusion  # a reshape cannot move out of its section
    for _ in range(_ROUNDS):
        plan = _Plan(fusion.tensors())
        if not plan.moves:
            break
        fusion = _apply(fusion, plan)
    return fusion


class _Plan:
    """Which tensors change shape. Each does so for one reshape at most."""

    def __init__(self, tensors: Sequence[TensorView]) -> None:
        # By name, as are the reshapes that they undo.
        self.moves: dict[int, list[_Run]] = {}
        self.undone: set[int] = set()
        reshapes = [tensor for tensor in tensors if tensor.op == RESHAPE]
        if not reshapes:
            return
        self._readers: dict[TensorView, list[TensorView]] = defaultdict(list)
        self._computed: set[TensorView] = set()
        self._seen: set[TensorView] = set()
        regions: UnionFind[TensorView] = UnionFind()
        for tensor in tensors:
            # Views of arguments and of calls stay as they are: they may be returned or written to.
            works = isinstance(tensor.op, Pointwise | Reduce | Scan | Cat | Pad)
            of_work = is_view(tensor) and tensor.producers[0] in self._computed
            if (works and tensor.op != BARRIER) or of_work:
                self._computed.add(tensor)
            if (tensor in self._computed or is_view(tensor)) and tensor.op != RESHAPE:
                for producer in tensor.producers:
                    if producer in self._computed or is_view(producer):
                        regions.union(producer, tensor)
            for producer in dict.fromkeys(tensor.producers if tensor in self._computed else ()):
                self._readers[producer].append(tensor)

        reducing = {regions[tensor] for tensor in tensors if isinstance(tensor.op, Reduce)}
        for after in reshapes:
            before = reshape_chain(after)[0]
            if isinstance(before.op, Input | Call) or ZERO in before.shape + after.shape:
                continue
            early, late = regions[before] in reducing, regions[after] in reducing
            # Otherwise the finer shape wins, since splitting an axis costs nothing.
            if early == late:
                early, late = _splits(after, before), late and _splits(before, after)
            if early:
                self._spread(after, before)
            elif late and self._spread(before, after):
                self.undone.add(after.name)

    def _spread(self, start: TensorView, model: TensorView) -> bool:
        """Give the shape of `model` to `start`, and to whatever shares the axes that change."""
        ours = [dim for dim, size in enumerate(start.shape) if size is not ONE]
        old, new = _wide(start.shape), _wide(model.shape)
        runs, needed = [], set()
        for here, there in independent_parts(old, new):
            if not old[here] or not new[there]:
                return False
            if old[here] != new[there]:
                dims = ours[here]
                runs.append(_Run(start.logical[dims[0] : dims[-1] + 1], new[there]))
            # The parts need hold equally many elements only if no other axis is empty.
            if not same_count(old[here], new[there]):
                needed = {size for size in old if not isinstance(size, Constant)}

        found: dict[TensorView, list[_Run]] = {}
        pending = [(start, runs)]
        if start.op == RESHAPE:
            pending = self._neighbours(start, runs, [])
        while pending:
            tensor, runs = pending.pop()
            if tensor in self._seen or not runs:
                continue
            can_move = self._can_move(tensor, runs, needed)
            # The cut would only move, to this reduction. One of everything is cut in any shape.
            if isinstance(tensor.op, Reduce) and not (can_move and tensor.ndim):
                return False
            if can_move:
                self._seen.add(tensor)
                found[tensor] = runs
                pending += self._neighbours(tensor, runs, tensor.producers)
        if all(map(is_view, found)):
            return False
        self.moves.update((tensor.name, runs) for tensor, runs in found.items())
        return True

    def _neighbours(
        self, tensor: TensorView, runs: list[_Run], producers: list[TensorView]
    ) -> list[tuple[TensorView, list[_Run]]]:
        back = [(p, {a: b for b, a in _pairs(p, tensor).items()}) for p in producers]
        forth = [(reader, _pairs(tensor, reader)) for reader in self._readers[tensor]]
        return [(other, _carried(runs, pairs)) for other, pairs in back + forth]

    def _can_move(self, tensor: TensorView, runs: list[_Run], needed: set[Scalar]) -> bool:
        if tensor not in self._computed or tensor.op == RESHAPE:
            return False
        fixed = {a for step in tensor.domain.transforms for a in consumed(step) + produced(step)}
        if isinstance(tensor.op, Scan | Cat):
            fixed.add(tensor.root[tensor.op.dim])
        if any(axis in fixed for run in runs for axis in run.axes):
            return False
        for axes in (tensor.root, tensor.logical):
            held = [run for run in runs if not set(run.axes).isdisjoint(axes)]
            starts = [axes.index(run.axes[0]) if run.axes[0] in axes else 0 for run in held]
            if any(axes[n : n + len(r.axes)] != r.axes for n, r in zip(starts, held, strict=True)):
                return False
            if held and not needed <= {axis.extent for axis in axes}:
                return False
            if len(axes) + sum(len(run.extents) for run in held) > MAX_RANK:
                return False
        return True


def _wide(shape: Sequence[Scalar]) -> tuple[Scalar, ...]:
    return tuple(size for size in shape if size is not ONE)


def _splits(coarse: TensorView, fine: TensorView) -> bool:
    old, new = _wide(coarse.shape), _wide(fine.shape)
    parts = independent_parts(old, new)
    return len(old) < len(new) and all(len(old[here]) == 1 for here, _ in parts)


def _pairs(producer: TensorView, reader: TensorView) -> dict[IterDomain, IterDomain]:
    """Unlike `paired_axes`, this looks at one piece of a long cat and not at all of them."""
    pairs = dict(zip(producer.logical, reader.root, strict=True))
    if isinstance(reader.op, Cat):
        del pairs[producer.logical[reader.op.dim]]
    return pairs


def _carried(runs: list[_Run], pairs: Mapping[IterDomain, IterDomain]) -> list[_Run]:
    """The runs as a neighbour has them, or none if it has only a part of one."""
    carried = []
    for run in runs:
        axes = tuple(pairs[axis] for axis in run.axes if axis in pairs)
        if [axis.extent for axis in axes] == [axis.extent for axis in run.axes]:
            carried.append(_Run(axes, run.extents))
        elif not all(map(is_unit, axes)):
            return []
    return carried


def _apply(fusion: Fusion, plan: _Plan) -> Fusion:
    b = Editor(fusion)

    def move(tensor: TensorView) -> TensorView:
        b.line = tensor.where
        if tensor.name in plan.undone:
            return _in_shape(b, tensor, tensor.shape)
        if tensor.name not in plan.moves:
            return tensor
        twin = _twin(b, tensor, plan.moves[tensor.name])
        return replace(reshape(b, twin, tensor.shape), name=tensor.name)

    return rewrite(fusion, move)


def _twin(b: Editor, tensor: TensorView, runs: list[_Run]) -> TensorView:
    """The same op, with each run's axes replaced."""
    new = {axis: [b.axis(axis.extent, axis.kind)] for axis in tensor.root}
    for run in runs:
        new.update({axis: [] for axis in run.axes})
        kind = next(axis.kind for axis in run.axes if not is_unit(axis))
        new[run.axes[0]] = [b.axis(extent, kind) for extent in run.extents]
    old = tensor.domain
    rest = [axis for step in old.transforms for axis in produced(step)] + list(old.logical)
    new.update({axis: b.like([axis]) for axis in rest if axis not in new})
    root, logical = ([a for axis in axes for a in new[axis]] for axes in (old.root, old.logical))
    transforms = map_domain(Domain((), old.transforms, ()), lambda axis: new[axis][0]).transforms
    op = tensor.op
    if isinstance(op, Scan | Cat):
        op = replace(op, dim=root.index(new[old.root[op.dim]][0]))
    operands = [
        _operand(b, each, tensor, runs) if isinstance(each, TensorView) else each
        for each in tensor.operands
    ]
    return b.tensor(op, tensor.dtype, operands, root, transforms, logical)


def _operand(b: Editor, x: TensorView, reader: TensorView, runs: list[_Run]) -> TensorView:
    """`x` in the shape that the reader's twin takes."""

    def regrouped(shape: Sequence[Scalar]) -> list[Scalar]:
        parts = {axis: [size] for axis, size in zip(reader.root, shape, strict=True)}
        for run in runs:
            sizes = [size for axis in run.axes for size in parts.pop(axis)]
            parts[run.axes[0]] = [*run.extents] if _wide(sizes) else [ONE] * len(run.extents)
        return [size for axis in reader.root for size in parts.get(axis, ())]

    wanted = regrouped(x.shape)
    # Part of a run is stretched first. So is an operand whose reader may be empty when it is not.
    if all(_wide(each.shape) != _wide(wanted) for each in reshape_chain(x)):
        pairs = _pairs(x, reader)
        x = views.expand(b, x, [pairs.get(axis, axis).extent for axis in x.logical])
        wanted = regrouped(x.shape)
    return _in_shape(b, x, wanted)


def _in_shape(b: Editor, x: TensorView, shape: Sequence[Scalar]) -> TensorView:
    chain = reshape_chain(x)
    return reshape(b, next((t for t in chain if _wide(t.shape) == _wide(shape)), chain[0]), shape)
