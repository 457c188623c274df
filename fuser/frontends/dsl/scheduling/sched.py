"""`fd.sched`: the calls that shape tensors' loops. They are recorded like any other."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import StrEnum
from typing import Any, NoReturn, TypeVar, cast

from fuser.errors import ScheduleError
from fuser.frontends.dsl.base import OpsBase
from fuser.frontends.dsl.errors import ArgumentTypeError
from fuser.frontends.dsl.loops import axes
from fuser.frontends.dsl.loops.kinds import CacheOp, LoadStoreOpType, MemoryType, ParallelType
from fuser.frontends.dsl.loops.spreading import (
    Likeness,
    carry,
    likeness_of,
    match,
    read_twice,
    spread,
)
from fuser.frontends.dsl.loops.tensors import (
    MOST_TRANSFORMS,
    Loops,
    Read,
    applied,
    has_no_loops,
)
from fuser.frontends.dsl.recording import source
from fuser.frontends.dsl.scheduling.automatic import Automatic
from fuser.frontends.dsl.values import TensorView
from fuser.graphs import postorder
from fuser.ir.builder import user_line
from fuser.ir.directions import BLOCK, GRID
from fuser.ir.domains import IterDomain, Merge, Split
from fuser.ir.printer import op_name
from fuser.ir.rewrite import consumed
from fuser.ir.scalars import integer
from fuser.ir.sizes import known

Method = TypeVar("Method", bound=Callable[..., Any])
Selected = Sequence[TensorView]

_LARGEST_FACTOR = 2**31


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return list(value.items())
    return sorted(value, key=str) if isinstance(value, set | frozenset) else value


def _call(method: Method) -> Method:
    """It may also be made after the `with` block."""

    @functools.wraps(method)
    def wrapper(self: Sched, /, *args: Any, **kwargs: Any) -> Any:
        def make(*args: Any, **kwargs: Any) -> Any:
            words = [*map(source, args), *(f"{k}={source(v)}" for k, v in kwargs.items())]
            self._tensors.call = f"{self._ops._builder.line}: {method.__name__}({', '.join(words)})"
            return method(self, *args, **kwargs)

        named = {name: _plain(value) for name, value in kwargs.items()}
        with self._recording.reopened():
            name = f"sched.{method.__name__}"
            return self._recording.record(name, make, tuple(map(_plain, args)), named)

    return cast(Method, wrapper)


class Sched(Automatic):
    def __init__(self, ops: OpsBase) -> None:
        self._ops, self._recording, self._tensors = ops, ops._recording, ops._recording.tensors

    def _refuse(self, reason: str) -> NoReturn:
        self._tensors.refuse(reason)

    def _missing(self, name: str) -> NoReturn:
        raise ScheduleError(f"{user_line()}: {name} is not supported.")

    def _of(self, tensor: TensorView) -> Loops:
        if not isinstance(tensor, TensorView):
            raise ArgumentTypeError(f"{self._tensors.call}: it needs a tensor, not {tensor!r}.")
        if self._recording.blocks:
            self._refuse("a schedule comes after the loops and branches")
        return tensor._loops

    def _shaped(self, tensor: TensorView) -> Loops:
        if has_no_loops((loops := self._of(tensor)).node):
            self._refuse(f"{loops.label} comes from {op_name(loops.node)}, whose loops are fixed")
        return loops

    def _index(self, loops: Loops, index: int, ends: bool = False) -> int:
        """With `ends`, a place between loops."""
        count = len(loops.leaves) + ends
        if type(index) is not int:
            raise ArgumentTypeError(f"{self._tensors.call}: an axis is an integer, not {index!r}.")
        if not -count <= index < count:
            self._refuse(f"{loops.label} has {len(loops.leaves)} axes, so none is number {index}")
        return index % count

    def _looked_up(self, tensor: TensorView, index: int) -> IterDomain:
        self._tensors.call = f"{user_line()}: {tensor._name}.axis({index!r})"
        return tensor._loops.leaves[self._index(tensor._loops, index)]

    def _position(self, tensor: TensorView, axis: axes.IterDomain) -> int:
        if axis._axis not in tensor._loops.leaves:
            raise ScheduleError(
                f"{user_line()}: parallelize: {axis} is not a loop of {tensor._name}. It has been "
                "split or merged."
            )
        return tensor._loops.leaves.index(axis._axis)

    def _member(self, kind: type[StrEnum], value: object) -> str:
        if value not in list(kind):
            self._refuse(f"{value!r} is not a {kind.__name__}. Choose from {', '.join(kind)}")
        return str(value)

    def _selected(self, tensors: Selected) -> list[Loops] | None:
        return [*map(self._of, self._ops._list("a selection", tensors))] if tensors else None

    def _touch(self, loops: Loops) -> None:
        loops.call = loops.unspread = self._tensors.call
        loops.is_named = True

    def _check_free(self, loops: Loops, leaves: Iterable[IterDomain]) -> None:
        for leaf in leaves:
            if loops.leaves.index(leaf) < loops.inlined and not loops.is_most_inlined:
                self._refuse(f"{loops.name(leaf)} is shared with its readers. Inline afterwards")

    def _apply(self, loops: Loops, step: Split | Merge) -> None:
        self._check_free(loops, consumed(step))
        for leaf in (leaf for leaf in consumed(step) if leaf in loops.kinds):
            self._refuse(f"{loops.name(leaf)} is already of type {loops.kinds[leaf]}")
        if len(loops.transforms) >= MOST_TRANSFORMS:
            self._refuse(f"a tensor has at most {MOST_TRANSFORMS} splits and merges")
        loops.leaves = applied(loops.leaves, step)
        loops.transforms.append(step)
        self._touch(loops)

    @_call
    def split(self, arg: TensorView, dim: int, factor: int, inner_split: bool = True) -> None:
        """Make one axis two, of which the inner, or else the outer, has `factor` turns."""
        loops = self._shaped(arg)
        leaf = loops.leaves[self._index(loops, dim)]
        if type(factor) is not int or not 1 <= factor <= _LARGEST_FACTOR:
            self._refuse(f"{loops.name(leaf)} needs a factor that is an integer from 1 to 2**31")
        self._apply(loops, self._tensors.split(leaf, integer(factor), not inner_split))

    @_call
    def merge(self, arg: TensorView, dim: int, inner: int | None = None) -> None:
        """Make an axis one with another, by default the next."""
        loops = self._shaped(arg)
        at = self._index(loops, dim)
        pair = [
            loops.leaves[n] for n in (at, self._index(loops, at + 1 if inner is None else inner))
        ]
        if pair[0] is pair[1]:
            self._refuse(f"{loops.name(pair[0])} cannot be merged with itself")
        if len({loops.reduces(leaf) for leaf in pair if not leaf.is_broadcast}) > 1:
            reduced, kept = map(loops.name, sorted(pair, key=loops.reduces, reverse=True))
            self._refuse(f"{reduced} is reduced, and {kept} is not")
        self._apply(loops, self._tensors.merge(*pair))

    @_call
    def reorder(self, arg: TensorView, old2new: Mapping[int, int]) -> None:
        """Move axes from old places to new ones. The others keep their order."""
        loops, pairs = self._shaped(arg), self._ops._list("reorder", old2new)
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
            raise ArgumentTypeError(f"{self._tensors.call}: it needs a dict of old to new places.")
        moved = {
            self._index(loops, new): loops.leaves[self._index(loops, old)] for old, new in pairs
        }
        if len(set(moved.values())) < len(pairs):
            self._refuse(f"an axis or a place of {loops.label} is named twice")
        rest = (leaf for leaf in loops.leaves if leaf not in moved.values())
        leaves = [moved.get(place) or next(rest) for place in range(len(loops.leaves))]
        self._check_free(
            loops, (a for a, b in zip(loops.leaves, leaves, strict=True) if a is not b)
        )
        loops.leaves = leaves
        self._touch(loops)

    @_call
    def parallelize(self, tensor: TensorView, axis: int, parallel_type: ParallelType) -> None:
        loops, kind = self._shaped(tensor), self._member(ParallelType, parallel_type)
        leaf = loops.leaves[self._index(loops, axis)]
        self._check_kind(loops, leaf, kind, loops.kinds)
        self._set_kind(loops, leaf, kind)
        self._touch(loops)

    def _check_kind(
        self, loops: Loops, leaf: IterDomain, kind: str, others: Mapping[IterDomain, str]
    ) -> None:
        if kind in ("mma", "stream"):
            self._refuse(f"{loops.name(leaf)} cannot be of type {kind}, which is not supported")
        if kind in ("unroll", "unswitch", "vectorize") and known(leaf.extent) is None:
            self._refuse(f"{loops.name(leaf)} needs a fixed extent for {kind}. Split it first")
        for other in others if kind in (*GRID, *BLOCK, "vectorize") else ():
            if other is not leaf and others[other] == kind:
                self._refuse(f"{loops.name(leaf)} and {loops.name(other)} cannot both be {kind}")

    def _set_kind(self, loops: Loops, leaf: IterDomain, kind: str) -> None:
        loops.kinds.pop(leaf, None)
        if kind != "serial":
            loops.kinds[leaf], loops.calls[leaf] = kind, self._tensors.call

    def _handle(self, loops: Loops) -> TensorView:
        handle = self._ops._new_tensor(loops.node)
        handle._partial = None if self._tensors.of(loops.node) is loops else loops
        loops.label = handle._name
        return handle

    @_call
    def rfactor(self, arg: TensorView, dims: Sequence[int]) -> TensorView:
        """A new producer reduces these axes, and this tensor reduces the rest."""
        loops = self._shaped(arg)
        chosen = [loops.leaves[self._index(loops, dim)] for dim in self._ops._list("rfactor", dims)]
        reduced = [leaf for leaf in loops.leaves if loops.reduces(leaf)]
        for leaf in (leaf for leaf in chosen if leaf not in reduced):
            self._refuse(f"{loops.name(leaf)} is not reduced")
        if not chosen or set(chosen) == set(reduced) or len(set(chosen)) < len(chosen):
            self._refuse(f"it must name some of the reduced axes of {loops.label}, but not all")
        if arg._partial or loops.inlined:
            self._refuse(f"{loops.label} is a partial result, or is inlined already")
        theirs = [step for step in loops.transforms if any(map(loops.reduces, consumed(step)))]
        shared = [step for step in loops.transforms if step not in theirs]
        used = {axis for step in theirs for axis in consumed(step)} | loops.reduced
        kept = [axis for axis in loops.base if axis not in used]
        partial = Loops(
            *(loops.node, "", loops.root, [*loops.fixed, *theirs], kept + reduced, set(chosen)),
            *(loops.leaves, shared, dict(loops.kinds), self._tensors.call, dict(loops.calls)),
            partial=loops.partial,
        )
        rest = [leaf for leaf in reduced if leaf not in chosen]
        loops.root, loops.fixed, loops.base, loops.reduced = kept + rest, [], kept + rest, set(rest)
        loops.leaves = [leaf for leaf in loops.leaves if leaf not in chosen]
        loops.kinds = {leaf: kind for leaf, kind in loops.kinds.items() if leaf not in chosen}
        loops.transforms, loops.partial = list(shared), partial
        self._touch(loops)
        return self._handle(partial)

    reduction_factor = rfactor

    def _check_copy(self, arg: TensorView, op_type: object, cache_op: object) -> Loops:
        kinds = self._member(LoadStoreOpType, op_type), self._member(CacheOp, cache_op)
        if kinds != ("set", "unspecified"):
            self._refuse("only plain loads and stores are supported")
        if (loops := self._of(arg)) is arg._partial:
            self._refuse(f"{loops.label} is a partial result, which stays in registers")
        return loops

    def _reading(self, loops: Loops) -> list[int]:
        return [edge.reader.node.name for edge in self._tensors.edges() if edge.producer is loops]

    @_call
    def cache_after(
        self,
        arg: TensorView,
        op_type: LoadStoreOpType = LoadStoreOpType.set,
        cache_op: CacheOp = CacheOp.unspecified,
        propagate_allocation_domain: bool = True,
        cached_uses: Selected = (),
    ) -> TensorView:
        """A copy, which its readers take in its place. `cached_uses` may name just some readers."""
        loops = self._check_copy(arg, op_type, cache_op)
        readers = self._reading(loops)
        for each in self._selected(cached_uses) or ():
            if each.node.name not in readers:
                self._refuse(f"{each.label} does not read {loops.label}")
        if not readers:
            self._refuse(f"nothing reads {loops.label}")
        copy = self._tensors.insert_copy(loops.node, [t._node.name for t in cached_uses] or readers)
        copy.is_cache = True
        return self._handle(copy)

    @_call
    def cache_before(
        self, arg: TensorView, op_type: LoadStoreOpType = LoadStoreOpType.set
    ) -> TensorView:
        """A new tensor is computed as this one was, and this one becomes a copy of it."""
        loops = self._check_copy(arg, op_type, "unspecified")
        if loops.is_input:
            self._refuse(f"{loops.label} is an input")
        copy = self._copy_of(loops, [None, *self._reading(loops)])
        copy.label, arg._node = loops.label, copy.node
        copy.memory, loops.memory, loops.is_cache = loops.memory, "local", True
        copy.placed_by = loops.placed_by
        if order := self._tensors.stride_orders.pop(loops.node.name, None):
            self._tensors.stride_orders[copy.node.name] = order
        return self._handle(loops)

    @_call
    def cache_fork(self, arg: TensorView) -> TensorView:
        """A copy, which is the output in its place."""
        loops = self._check_copy(arg, "set", "unspecified")
        if not self._is_output(loops):
            self._refuse(f"{loops.label} is not an output")
        return self._handle(self._copy_of(loops, [None]))

    def _copy_of(self, loops: Loops, readers: list[int | None]) -> Loops:
        """With the same loops."""
        copy = self._tensors.insert_copy(loops.node, readers)
        pairs = dict(zip(loops.node.logical, copy.root, strict=True))
        like = carry(self._tensors, loops, likeness_of(loops), pairs, copy)
        copy.transforms, copy.leaves, copy.call = like.transforms, like.leaves, loops.call
        for ours, theirs in like.origins.items():
            self._set_kind(copy, ours, loops.kind(theirs))
        return copy

    def _is_output(self, loops: Loops) -> bool:
        added = (step.inputs()[0] for step in self._recording.steps if step.name == "add_output")
        outputs = (self._tensors.source(None, cast(TensorView, t)._node.name) for t in added)
        return loops.node.name in outputs and self._tensors.of(loops.node) is loops

    @_call
    def set_memory_type(self, arg: TensorView, memory_type: MemoryType) -> None:
        loops, memory = self._of(arg), self._member(MemoryType, memory_type)
        if loops.is_input or self._is_output(loops) or has_no_loops(loops.node):
            if memory != "global":
                self._refuse(f"{loops.label} is in global memory. Cache it, and place the cache")
        elif (loops.reduced and memory == "shared") or (arg._partial and memory != "local"):
            self._refuse(f"{loops.label} is a reduction, which is added up in registers")
        else:
            loops.memory, loops.placed_by = memory, self._tensors.call

    @_call
    def set_allocation_domain(self, arg: TensorView, order: Sequence[int | None]) -> None:
        loops, count = self._of(arg), arg.ndim
        if not self._is_output(loops) or loops.is_input:
            self._refuse(f"{loops.label} is not an output. Only those can be given a layout")
        if len(order) != count or set(order) != set(range(count)):
            self._refuse(f"the axes must be the logical ones of {loops.label}, in any order")
        ranks = tuple(count - 1 - order.index(axis) for axis in range(count))
        self._tensors.stride_orders[loops.node.name] = ranks

    @_call
    def transform_like(self, reference_tv: TensorView, selected_tensors: Selected = ()) -> None:
        """Give other tensors the reference's splits, merges and order, as far as they fit."""
        self._follow(self._spread(reference_tv, selected_tensors))

    def _spread(
        self, reference: TensorView, selected: Selected, position: int | None = None
    ) -> dict[Loops, Likeness]:
        loops, chosen = self._shaped(reference), self._selected(selected)
        found = spread(self._tensors, loops, position)
        for each in chosen or ():
            if each not in found and each is not loops and each.base:
                self._refuse(f"no axis leads from {loops.label} to {each.label}")
        loops.unspread = ""
        return {each: like for each, like in found.items() if not chosen or each in chosen}

    def _follow(self, likenesses: Mapping[Loops, Likeness]) -> None:
        changes = {each: like for each, like in likenesses.items() if like.origins}
        for loops, like in changes.items():
            pairs = zip(loops.leaves, [*like.leaves, *loops.leaves], strict=False)
            self._check_free(loops, (old for old, new in pairs if old is not new))
        for loops, like in changes.items():
            loops.transforms, loops.leaves = like.transforms, like.leaves
            loops.kinds = {leaf: kind for leaf, kind in loops.kinds.items() if leaf in like.leaves}
            loops.call = self._tensors.call

    @_call
    def bounded_transform_backward(
        self,
        reference_tv: TensorView,
        pos: int,
        to: Selected,
        propagate_parallel_type: bool = False,
    ) -> None:
        """Give its first `pos` loops to the tensors between it and those in `to`."""
        reference, ends = self._shaped(reference_tv), self._selected(to) or []
        readers = self._tensors.readers()
        after = postorder(ends, lambda loops: [edge.reader for edge in readers[loops]])
        between = {reference}
        for loops in reversed(readers):
            if loops not in ends and any(edge.reader in between for edge in readers[loops]):
                between |= {loops}.intersection(after)
        found = spread(self._tensors, reference, self._index(reference, pos, ends=True), between)
        self._follow(found)
        if propagate_parallel_type:
            self._copy_kinds(reference, found, list(ParallelType))

    @_call
    def parallelize_like(
        self,
        reference_tv: TensorView,
        pos: int = -1,
        selected_tensors: Selected = (),
        selected_parallel_types: Iterable[ParallelType] = (),
        propagate_padding: bool = True,
    ) -> None:
        """Give the types of its first `pos` axes to the axes of other tensors that match them."""
        reference = self._shaped(reference_tv)
        kinds = [self._member(ParallelType, kind) for kind in selected_parallel_types]
        found = self._spread(reference_tv, selected_tensors, self._index(reference, pos, ends=True))
        self._copy_kinds(reference, found, kinds or list(ParallelType))

    def _copy_kinds(
        self, reference: Loops, found: Mapping[Loops, Likeness], kinds: Sequence[str]
    ) -> None:
        changes = {
            loops: {
                leaf: reference.kinds[theirs]
                for leaf, theirs in like.origins.items()
                if leaf in loops.leaves and reference.kinds.get(theirs) in kinds
            }
            for loops, like in found.items()
        }
        for loops, given in changes.items():
            for leaf, kind in given.items():
                self._check_kind(loops, leaf, kind, loops.kinds | given)
        for loops, given in changes.items():
            for leaf, kind in given.items():
                self._set_kind(loops, leaf, kind)
                loops.call = loops.call or self._tensors.call

    @_call
    def inline_most(self, selected_tensors: Selected = ()) -> None:
        """Compute each tensor in as many of its readers' loops as it can be."""
        readers = self._tensors.readers()
        for loops in self._selected(selected_tensors) or readers:
            loops.inlined, loops.is_most_inlined = self._deepest(loops, readers)[0], True
            loops.placed_by = loops.placed_by or self._tensors.call

    @_call
    def inline_at(
        self,
        reference_tv: TensorView,
        pos: int = -1,
        best_effort: bool = False,
        selected_tensors: Selected = (),
    ) -> None:
        """Compute each tensor in its readers' loops that match the reference's first `pos`."""
        reference, readers = self._shaped(reference_tv), self._tensors.readers()
        position = self._index(reference, pos, ends=True)
        found = self._spread(reference_tv, selected_tensors, position)
        if not selected_tensors or reference in (self._selected(selected_tensors) or ()):
            found[reference] = likeness_of(reference, position)
        positions = {}
        for loops, like in found.items():
            if loops.call and readers[loops] and not loops.is_input:
                places = (n for n, leaf in enumerate(loops.leaves, 1) if leaf in like.origins)
                wanted, (most, why) = max(places, default=0), self._deepest(loops, readers)
                if wanted > most and not best_effort:
                    self._refuse(f"{loops.name(loops.leaves[most])} {why}, so it cannot be shared")
                positions[loops] = min(wanted, most), wanted > most
        for loops, (count, is_most) in positions.items():
            loops.inlined, loops.is_most_inlined = count, is_most
            loops.placed_by = self._tensors.call if loops.memory == "local" else loops.placed_by

    def _deepest(self, loops: Loops, readers: Mapping[Loops, list[Read]]) -> tuple[int, str]:
        """How many loops it can share, and why no more."""
        limits = [(len(loops.leaves), "")]
        twice = read_twice(readers, loops)
        for number, leaf in enumerate(loops.leaves):
            if loops.reduces(leaf):
                limits.append((number, "is reduced"))
            elif not twice.isdisjoint(loops.lineage(leaf)):
                limits.append((number, "is read again after a reduction along it"))
        for edge in (edge for edge in readers[loops] if edge.reader.call):
            limits.append((match(self._tensors, edge).common, f"is no loop of {edge.reader.label}"))
        return min(limits, key=lambda limit: limit[0])

    def is_reduction(self, arg: TensorView) -> bool:
        return bool(self._of(arg).reduced)

    @_call
    def tensors(self) -> list[TensorView]:
        """Every tensor, those inside composite ops too, with producers first."""
        values = self._recording.values()
        handles = {value._loops: value for value in values if isinstance(value, TensorView)}
        return [
            handles[loops] if loops in handles else self._handle(loops)
            for loops in self._tensors.readers()
        ]

    def to_string(self, arg: TensorView) -> str:
        return repr(arg)
