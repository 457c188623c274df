"""A tensor's loops in terms of a kernel's axes, so that those of two tensors can be compared."""

from __future__ import annotations

from typing import Literal, NamedTuple

from fuser.errors import ScheduleError
from fuser.ir.directions import BLOCK, GRID, Leaf, TensorLoops
from fuser.ir.domains import IterDomain, Split
from fuser.ir.scalars import Scalar
from fuser.segmentation.anchors import Anchor
from fuser.segmentation.groups import Group


class AxisTerm(NamedTuple):
    """Root number `first` of the outer loops or a nest, a part of a split, or a merge."""

    kind: Literal["root", "outer", "inner", "merge"]
    # Unless it is a root, these are the numbers of terms, or a split's factor.
    first: int
    second: int | Scalar | None
    in_nest: bool
    # Whether a split's factor is the extent of its outer part.
    is_counted: bool = False


class AxisTerms(list[AxisTerm]):
    """Equal terms have one number."""

    def __init__(self) -> None:
        self._numbers: dict[AxisTerm, int] = {}

    def number(self, term: AxisTerm) -> int:
        if term not in self._numbers:
            self._numbers[term] = len(self)
            self.append(term)
        return self._numbers[term]


class Loop(NamedTuple):
    term: int
    kind: str
    leaf: Leaf

    @property
    def is_spread(self) -> bool:
        """Whether its turns run at the same time, so that its place among the loops is moot."""
        return self.kind in GRID or self.kind in BLOCK


class LoopForm(NamedTuple):
    label: str
    outer: list[Loop]
    nest: list[Loop]
    # The term of the first loop of a partial sum.
    block: int | None
    # The outer loops that lie inside a loop of the nest.
    inside: list[Loop]
    # The terms of the loops that it was told to share with its readers.
    shared: set[int]


def refusal(leaf: Leaf, reason: str) -> ScheduleError:
    return ScheduleError(f"{leaf.call}: {leaf.label} {reason}.", reason=f"{leaf.label} {reason}")


def form_of(loops: TensorLoops, anchor: Anchor, group: Group, terms: AxisTerms) -> LoopForm:
    """Axes of size 1 have no loops."""
    found: dict[IterDomain, int] = {}
    for in_nest, axes in ((False, group.outer[anchor]), (True, group.inner(anchor))):
        for number, axis in enumerate(axes):
            found[loops.root[axis]] = terms.number(AxisTerm("root", number, None, in_nest))
    for step in loops.transforms:
        if isinstance(step, Split):
            if (source := found.get(step.source)) is not None:
                is_counted = step.outer in loops.counted
                factor = (step.outer if is_counted else step.inner).extent
                rest = source, factor, terms[source].in_nest, is_counted
                found[step.outer] = terms.number(AxisTerm("outer", *rest))
                found[step.inner] = terms.number(AxisTerm("inner", *rest))
        elif step.outer in found and step.inner in found:
            first, second = found[step.outer], found[step.inner]
            if terms[first].in_nest != terms[second].in_nest:
                reason = f"{loops.label} merges an axis along the rows with one across them"
                raise ScheduleError(f"{loops.call}: {reason}.", reason=reason)
            found[step.result] = terms.number(
                AxisTerm("merge", first, second, terms[first].in_nest)
            )
        elif step.outer in found or step.inner in found:
            found[step.result] = found[step.outer if step.outer in found else step.inner]
    every = [Loop(found[f.axis], f.kind, f) for f in loops.leaves or () if f.axis in found]
    ordered = [loop for loop in every if not loop.is_spread]
    for loop in (loop for loop in ordered[:-1] if loop.kind == "vectorize"):
        later = ordered[ordered.index(loop) + 1 :]
        if terms[loop.term].in_nest or not all(terms[each.term].in_nest for each in later):
            raise refusal(loop.leaf, "is vectorized, so it must be the innermost loop")
    start = next((n for n, loop in enumerate(ordered) if terms[loop.term].in_nest), len(ordered))
    return LoopForm(
        loops.label,
        [loop for loop in every if not terms[loop.term].in_nest],
        [loop for loop in every if terms[loop.term].in_nest],
        found.get(loops.block) if loops.block else None,
        [a for a in ordered[start:] if not terms[a.term].in_nest and a.kind != "vectorize"],
        {found[f.axis] for f in (loops.leaves or ())[: loops.shares] if f.axis in found},
    )


def agreed(first: list[Loop], second: list[Loop], labels: tuple[str, str]) -> list[Loop]:
    """One list for both. A loop is vectorized or unrolled if either says so."""

    def key(loops: list[Loop]) -> object:
        spread = {loop.term: loop.kind for loop in loops if loop.is_spread}
        return spread, [loop.term for loop in loops if not loop.is_spread]

    if key(first) != key(second):
        reason = f"{labels[0]} and {labels[1]} have different loops"
        raise ScheduleError(f"{(first or second)[0].leaf.call}: {reason}.", reason=reason)
    others = {loop.term: loop for loop in second}
    rank = {"vectorize": 2, "serial": 0}
    return [max(a, others[a.term], key=lambda loop: rank.get(loop.kind, 1)) for a in first]
