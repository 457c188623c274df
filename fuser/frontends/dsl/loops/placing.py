"""Decide where each scheduled tensor is computed, and give the fusion that as its directions."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NoReturn

from fuser.errors import ScheduleError
from fuser.frontends.dsl.loops.spreading import Match, match, read_twice
from fuser.frontends.dsl.loops.tensors import Loops, Read, Tensors
from fuser.graphs import postorder
from fuser.ir import nodes
from fuser.ir.directions import BLOCK, GRID, Directions, Leaf, Place, TensorLoops
from fuser.ir.domains import IterDomain, Merge, Split
from fuser.ir.editor import Editor
from fuser.ir.nodes import Fusion, TensorView, Write

_SPREAD = GRID + BLOCK


def _refuse(call: str, reason: str) -> NoReturn:
    raise ScheduleError(f"{call}: {reason}.", reason=reason)


def _is_view(node: TensorView) -> bool:
    return isinstance(node.op, nodes.View | nodes.Expand)


def directed(fusion: Fusion, tensors: Tensors) -> Fusion:
    if fusion.flow:
        calls = (each.call or each.placed_by for each in tensors.loops.values())
        reason = "tensors cannot be scheduled beside loops, branches or indexed writes"
        _refuse(next(filter(None, calls), tensors.call), reason)
    fusion = _with_caches(fusion, tensors)
    loops = {each.tensor: each for each in _Placer(fusion, tensors).every()}
    fusion = _with_stored_views(fusion, loops)
    return replace(fusion, directions=Directions(tuple(loops.values()))) if loops else fusion


def _with_caches(fusion: Fusion, tensors: Tensors) -> Fusion:
    old = {tensor.name: tensor for tensor in fusion.tensors()}

    def operands(name: int) -> list[int]:
        return [tensors.source(name, operand.name) for operand in old[name].producers]

    new: dict[int, TensorView] = {}
    for name in postorder(old, operands):
        changed = tuple(
            new[tensors.source(name, each.name)] if isinstance(each, TensorView) else each
            for each in old[name].operands
        )
        new[name] = (
            old[name] if changed == old[name].operands else replace(old[name], operands=changed)
        )
    results = []
    for result in fusion.results:
        tensor = new[tensors.source(None, result.tensor.name)]
        order = tensors.stride_orders.get(tensor.name, result.stride_order)
        results.append(replace(result, tensor=tensor, stride_order=order))
    writes = tuple(Write(new[tensors.source(None, w.tensor.name)], w.target) for w in fusion.writes)
    fusion = replace(fusion, results=tuple(results), writes=writes, unused=())
    used = set(fusion.tensors())
    return replace(fusion, unused=tuple(tensor for tensor in new.values() if tensor not in used))


def _with_stored_views(fusion: Fusion, loops: dict[int, TensorLoops]) -> Fusion:
    """A result that is a view has no loops, so a copy of it gets them."""
    editor, copies = Editor(fusion), dict[TensorView, TensorView]()
    for tensor in dict.fromkeys(result.tensor for result in fusion.results):
        chain = postorder([tensor], lambda each: each.producers if _is_view(each) else ())
        views = [loops[each.name] for each in chain if _is_view(each) and each.name in loops]
        if views and all(write.tensor is not tensor for write in fusion.writes):
            editor.line = tensor.where
            copy = copies[tensor] = editor.pointwise("set", tensor)
            if own := loops.pop(tensor.name, None):
                loops[copy.name] = replace(own, tensor=copy.name)
    results = (
        replace(each, tensor=copies.get(each.tensor, each.tensor)) for each in fusion.results
    )
    return replace(fusion, results=tuple(results)) if copies else fusion


class _Placer:
    def __init__(self, fusion: Fusion, tensors: Tensors) -> None:
        self._tensors = tensors
        self._live = {tensor.name for tensor in fusion.without_dead_code().tensors()}
        self._outputs = {each.tensor.name for each in fusion.results}
        self._outputs.update(each.tensor.name for each in fusion.writes)
        self._readers = {
            loops: [edge for edge in edges if edge.reader.node.name in self._live]
            for loops, edges in tensors.readers().items()
        }
        self._matches: dict[Loops, list[tuple[Read, Match]]] = {
            loops: [(edge, match(tensors, edge)) for edge in edges if edge.reader.call]
            for loops, edges in self._readers.items()
            if loops.call
        }
        # Each leaf's kind, with the call that gave it.
        self._kinds = {
            loops: {axis: (kind, loops.calls[axis]) for axis, kind in loops.kinds.items()}
            for loops in self._matches
        }
        self._joined = {loops for loops in self._matches if self._joins_readers(loops)}
        for loops in [*reversed(self._matches), *self._matches]:
            for edge, found in self._matches[loops] if loops in self._joined else ():
                self._share_kinds(edge, found.leaves)

    def _is_followed(self, loops: Loops) -> bool:
        """Whether its readers have its loops, and so all that the user asked of it."""
        shaped = (leaf for leaf in loops.leaves if leaf in loops.kinds or leaf not in loops.base)
        asked = [leaf for leaf in shaped if not leaf.is_broadcast and not loops.reduces(leaf)]
        return all(
            found.is_whole and (not loops.is_named or found.leaves.keys() >= {*asked})
            for _, found in self._matches[loops]
        )

    def _joins_readers(self, loops: Loops) -> bool:
        matches = self._matches[loops]
        if loops.is_input or loops.memory == "global":
            return False
        if any(edge.reader.partial is loops for edge, _ in matches):
            return True
        if not self._is_followed(loops):
            return False
        if (
            loops.inlined
            or loops.is_most_inlined
            or self._is_free(loops)
            or loops.memory == "shared"
        ):
            return True
        # With no loop of its own to run, it is computed by the thread that reads it.
        own = [leaf for leaf in loops.leaves if not leaf.is_broadcast and not loops.reduces(leaf)]
        return all(
            loops.kind(leaf) != "serial"
            and (loops.kind(leaf) not in _SPREAD or loops.kind(leaf) == edge.reader.kind(theirs))
            for leaf in own
            for edge, found in matches
            for theirs in [found.leaves.get(leaf, leaf)]
        )

    def _share_kinds(self, edge: Read, leaves: Mapping[IterDomain, IterDomain]) -> None:
        """A loop that two tensors share has the kind that either gave it."""
        ours, theirs = self._kinds[edge.producer], self._kinds[edge.reader]
        for a, b in leaves.items():
            given = [kinds[leaf] for kinds, leaf in ((ours, a), (theirs, b)) if leaf in kinds]
            if given and not a.is_broadcast:
                ours[a] = theirs[b] = max(given, key=lambda each: each[0] == "vectorize")

    def every(self) -> list[TensorLoops]:
        found = []
        for loops in self._readers:
            is_last = self._tensors.of(loops.node) is loops
            if loops.unspread and loops.node.name not in self._live:
                _refuse(loops.unspread, f"no output needs {loops.label}")
            if loops.unspread and loops.is_input:
                matches = self._matches[loops]
                has_kinds = all(
                    edge.reader.kind(found.leaves.get(leaf, leaf)) == kind
                    for leaf, kind in loops.kinds.items()
                    for edge, found in matches
                )
                if not matches or not self._is_followed(loops) or not has_kinds:
                    reason = "is an input, and has no loops. Schedule its readers, or a cache_after"
                    _refuse(loops.unspread, f"{loops.label} {reason}")
            is_live = loops.node.name in self._live and not loops.is_input
            is_touched = any(each.call for each in loops.chain()) or loops.memory != "local"
            if is_last and is_live and is_touched:
                found.append(self._loops_of(loops))
        return found

    def _place(self, loops: Loops) -> Place:
        readers, matches = self._readers[loops], self._matches.get(loops, [])
        if loops.memory == "global" and readers:
            return "apart"
        is_fixed = bool(loops.inlined) and not loops.is_most_inlined
        for edge, found in matches if is_fixed else ():
            if found.common < loops.inlined:
                leaf = loops.name(loops.leaves[found.common])
                _refuse(loops.placed_by, f"{leaf} is no longer a loop of {edge.reader.label}")
        if loops.memory == "shared":
            return "shared"
        if loops.is_cache and loops in self._joined and read_twice(self._readers, loops):
            return "kept"
        if is_fixed and self._has_tile(loops):
            return "tile"
        if matches and loops not in self._joined:
            if is_fixed:
                reason = f"{loops.label} can have no tile, so it needs all its readers' loops"
                _refuse(loops.placed_by, reason)
            return "apart"
        is_read_alike = len(matches) == len(readers) and loops.node.name not in self._outputs
        return "inlined" if is_read_alike else "free"

    def _has_tile(self, loops: Loops) -> bool:
        """Whether it has loops of its own, and each element is needed at one place only."""
        own = (leaf for leaf in loops.leaves[loops.inlined :] if not leaf.is_broadcast)
        is_plain = loops not in self._joined or not self._is_free(loops)
        after = postorder([loops], lambda each: [edge.reader for edge in self._readers[each]])
        return (
            is_plain
            and any(loops.kind(leaf) not in _SPREAD for leaf in own)
            and not any(each.reduced or each.fixed for each in after)
            and all(
                len(edge.pairs) == len(edge.reader.root) == len(each.base)
                and all(b.is_broadcast or not a.is_broadcast for a, b in edge.pairs.items())
                for each in after
                for edge in self._readers[each]
            )
        )

    def _is_free(self, loops: Loops) -> bool:
        """Whether the user can hardly have meant it to have memory."""
        return _is_view(loops.node) or loops.node.name not in self._tensors.labels

    def _loops_of(self, loops: Loops) -> TensorLoops:
        first, *later = chain = loops.chain()
        # The later a stage reduces an axis, the farther out its loop is.
        stage = dict.fromkeys(first.leaves, 0)
        for number, each in enumerate(later, 1):
            ((edge, found),) = self._matches[chain[number - 1]]
            if not found.is_whole:
                reason = f"{edge.producer.label} and {each.label} must cut their common axes alike"
                _refuse(each.call, reason)
            stage |= {leaf: number for leaf in stage if self._reduces(chain[: number + 1], leaf)}
        kinds = self._kinds.get(first, {})
        serial = [a for a in first.leaves if a not in kinds and (stage[a] or first.reduces(a))]
        ordered = iter(sorted(serial, key=lambda leaf: -stage[leaf]))
        leaves = [next(ordered) if leaf in serial else leaf for leaf in first.leaves]
        sums = [leaf for leaf in leaves if leaf in serial]
        block = next((a for a in sums if not stage[a]), None) if sums and stage[sums[0]] else None
        call = first.call or loops.placed_by
        described = [
            Leaf(leaf, *kinds.get(leaf, ("serial", call)), first.name(leaf)) for leaf in leaves
        ]
        steps = [*(first.fixed if later else ()), *first.transforms]
        return TensorLoops(
            loops.node.name,
            tuple(first.root if later else first.base),
            tuple(step for step in steps if isinstance(step, Split | Merge)),
            frozenset(self._tensors.counted),
            tuple(described) if first.call else None,
            block,
            self._place(loops),
            0 if loops.is_most_inlined and loops.memory != "shared" else loops.inlined,
            loops.label,
            loops.placed_by or call,
        )

    def _reduces(self, chain: list[Loops], leaf: IterDomain) -> bool:
        """Whether the last stage reduces this leaf of the first."""
        for loops in chain[:-1]:
            ((_, found),) = self._matches[loops]
            if leaf not in found.leaves:
                return False
            leaf = found.leaves[leaf]
        return chain[-1].reduces(leaf)
