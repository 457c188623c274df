"""Chooses sizes at which to compare a fusion: enough for every routine, and every way through it.

Many are drawn, and the schedules say what each would do. A few that do it all are kept.
"""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from fuser import settings
from fuser.analysis.exact_map import exact_map
from fuser.arguments import Argument, TensorInfo
from fuser.ir.domains import IterDomain, Split
from fuser.ir.evaluate_scalars import evaluator
from fuser.ir.nodes import Call, Fusion, Input
from fuser.ir.scalars import Constant, Number, Scalar, ScalarInput, variables_of, walk
from fuser.pipeline import Compilation, compile_fusion
from fuser.runtime.custom.library import BUILT_IN
from fuser.scheduling.loop_domain import VECTORS
from fuser.scheduling.schedule import Schedule
from fuser.targets import Target
from fuser.tools.diffbench.resampling import KINDS, PLAIN

_DRAWS = 400
# The elements of a draw's largest tensor are near one of these. The last has streaming stores.
_SCALES = (*(2**n for n in (2, 4, 5, 6, 7, 9, 11, 12, 13, 15, 17, 19, 21)), 5 << 20, 9 << 20)
_LARGE, _MOST_ELEMENTS = 1 << 18, 12 << 20
# So many elements cost as much as a call does.
_CALL_ELEMENTS = 20_000

# An argument's position, and its axis unless it is a number.
Place = tuple[int, int | None]
Evaluate = Callable[[Scalar], Number]


class SizeChoice(NamedTuple):
    # Arguments, and the kind of values that they get.
    calls: list[tuple[Sequence[Argument], str]]
    # The routines that neither these nor the given arguments run.
    unreached: list[str]


class _Major(NamedTuple):
    """A path that is worth a large call."""

    what: Hashable


class _Draw(NamedTuple):
    arguments: tuple[Argument, ...]
    elements: int
    is_ragged: bool
    routines: frozenset[str]
    paths: frozenset[tuple[str, Hashable]]


def choose_sizes(fusion: Fusion, given: Sequence[Argument], target: Target) -> SizeChoice:
    given = [replace(a, address=None) if isinstance(a, TensorInfo) else a for a in given]
    stages: dict[str, Fusion] = {}
    made = compile_fusion(
        fusion, given, target, settings.options(), stages.__setitem__, share=False
    )
    groupings = _groupings(stages["concretize"], given)
    judge, rng = _Judge(made), random.Random(0)
    drawn = {}
    for number in range(_DRAWS * any(groupings)):
        groups = groupings[number % 5 == 0]
        sizes = _draw_sizes(rng, [_size_at(given, group[0]) for group in groups])
        new = {place: size for group, size in zip(groups, sizes, strict=True) for place in group}
        drawn[tuple(new.items())] = new
    draws = [d for new in drawn.values() if (d := judge(_resized(given, new), [*new.values()]))]
    own = judge(given, [])
    calls: list[tuple[Sequence[Argument], str]] = [(d.arguments, PLAIN) for d in _cover(draws)]
    # A lane that should be off, or a wrong first value, shows only for values of some kind.
    samples = {}
    for name in judge.routines:
        if running := [d for d in (*draws, own) if d and name in d.routines]:
            best = min(running, key=lambda d: abs(d.elements - 4000) + _LARGE * (not d.is_ragged))
            samples[name] = best
    for draw in {id(each): each for each in samples.values()}.values():
        kinds = KINDS[1:] if _may_vary(fusion) and draw.elements <= _MOST_ELEMENTS else ()
        calls += [(draw.arguments, kind) for kind in kinds]
    missed = [name for name in judge.routines if name not in samples] if own or draws else []
    return SizeChoice(calls, missed)


def _may_vary(fusion: Fusion) -> bool:
    """A custom op may rest on facts about its operands that nothing here can know."""
    return all(t.op.name in BUILT_IN for t in fusion.tensors() if isinstance(t.op, Call))


def _groupings(fusion: Fusion, given: Sequence[Argument]) -> list[list[list[Place]]]:
    """The sizes that change together: by the exact map, and by being equal in this call."""
    groups: list[list[Place]] = []
    for group in exact_map(fusion).groups if _may_vary(fusion) else ():
        places: list[Place] = [
            (tensor.op.position, tensor.logical.index(axis))
            for tensor, axis in group.members
            if isinstance(tensor.op, Input)
        ]
        if places and not isinstance(group.representative.axis.extent, Constant):
            groups.append(places)
    extents = [size for tensor in fusion.tensors() for size in tensor.shape] * _may_vary(fusion)
    for position in sorted({s.position for s in walk(extents) if isinstance(s, ScalarInput)}):
        if type(number := given[position]) is int and number > 0:
            equal = (group for group in groups if _size_at(given, group[0]) == number)
            if group_of_number := next(equal, None):
                group_of_number.append((position, None))
            else:
                groups.append([(position, None)])
    by_value: dict[int, list[Place]] = {}
    for each in groups:
        by_value.setdefault(_size_at(given, each[0]), []).extend(each)
    return [groups, list(by_value.values())]


def _size_at(arguments: Sequence[Argument], place: Place) -> int:
    argument, axis = arguments[place[0]], place[1]
    return argument.shape[axis or 0] if isinstance(argument, TensorInfo) else int(argument.real)


def _draw_sizes(rng: random.Random, old: Sequence[int]) -> list[int]:
    """Some keep their size or are round, as a program may need them to."""
    left, sizes = float(rng.choice(_SCALES)), list(old)
    order = rng.sample(range(len(old)), len(old))
    for axis in order:
        if axis == order[-1]:
            size = round(left * rng.uniform(1, 2 if left < 2**20 else 1.25))
        else:
            size = round(min(left, rng.choice((8, 40, 300, left))) ** rng.uniform(0.2, 1))
        forms = (max(size, 1), size | 1, max(size // 64, 1) * 64, old[axis], 1, 0)
        (sizes[axis],) = rng.choices(forms, (48, 24, 12, 12, 3, 1))
        left = max(left / max(sizes[axis], 1), 1)
    return sizes


def _resized(given: Sequence[Argument], new: dict[Place, int]) -> list[Argument]:
    return [
        _reshaped(a, tuple(new.get((position, axis), n) for axis, n in enumerate(a.shape)))
        if isinstance(a, TensorInfo)
        else new.get((position, None), a)
        for position, a in enumerate(given)
    ]


def _reshaped(old: TensorInfo, shape: tuple[int, ...]) -> TensorInfo:
    """With the same order of axes, and gaps, repeats and reversals in the same places."""
    strides, old_span, span = list(old.strides), 1, 1
    for axis in sorted(range(len(shape)), key=lambda axis: (abs(old.strides[axis]), -axis)):
        if step := abs(old.strides[axis]):
            gap = min(abs(step - old_span), 3) * (old.shape[axis] > 1)
            strides[axis] = int(math.copysign(span + gap, old.strides[axis]))
            old_span, span = step * old.shape[axis], (span + gap) * max(shape[axis], 1)
    return TensorInfo(old.dtype, shape, tuple(strides))


class _Judge:
    """Says what a call would run, or None if it is too large or this plan does not serve it."""

    def __init__(self, made: Compilation) -> None:
        fusion = made.fusion
        tests = [*(c.condition for c in fusion.checks), *(g.condition for g in fusion.guards)]
        self._tests = [test for test in dict.fromkeys(tests) if not variables_of(test)]
        shapes = {tensor.shape for tensor in fusion.tensors()}
        self._shapes = [[size for size in shape if not variables_of(size)] for shape in shapes]
        self.routines = {
            f"{schedule.name} of kernel {number}": schedule
            for number, kernel in enumerate(made.kernels)
            for schedule in kernel.schedules
        }

    def __call__(self, arguments: Sequence[Argument], sizes: Sequence[int]) -> _Draw | None:
        evaluate = evaluator(arguments)
        if not all(map(evaluate, self._tests)):
            return None
        elements = max(math.prod(int(evaluate(n).real) for n in shape) for shape in self._shapes)
        if elements > _MOST_ELEMENTS and sizes:
            return None
        running = [n for n, s in self.routines.items() if variables_of(s.when) or evaluate(s.when)]
        paths: set[tuple[str, Hashable]] = {("empty", 0 in sizes)}
        for name in [] if 0 in sizes else running:
            if isinstance(schedule := self.routines[name], Schedule):
                paths.update((name, path) for path in _paths(schedule, evaluate))
            else:
                paths.update(
                    (name, (n, p)) for n, size in enumerate(sizes) for p in _turns(size, 8)
                )
        is_ragged = bool(sizes) and all(size > 1 and size % 2 for size in sizes)
        return _Draw(tuple(arguments), elements, is_ragged, frozenset(running), frozenset(paths))


def _paths(schedule: Schedule, evaluate: Evaluate) -> Iterator[Hashable]:
    """What decides which of a routine's lines run."""

    def value(scalar: Scalar) -> int:
        return 1 if variables_of(scalar) else int(evaluate(scalar).real)

    yield _Major("runs")
    if value(schedule.streaming):
        yield _Major("streams")
    for domain in (schedule.outer, *(nest.domain for nest in schedule.nests)):
        for axis in domain.root:
            yield from ((axis, min(value(axis.extent), 8)), (axis, "over", value(axis.extent) % 4))
        # The turns of a split's inner loop, in its last block.
        last: dict[IterDomain, int] = {}
        for split in (each for each in domain.transforms if isinstance(each, Split)):
            whole, step = value(split.source.extent), max(value(split.inner.extent), 1)
            size = last.get(split.source, whole)
            last[split.inner] = size % step or step
            if whole > step:
                yield _Major(split.inner)
            if domain.parallel.get(split.inner) in VECTORS:
                yield from ((split.inner, path) for path in _turns(size, step))
            else:
                yield split.inner, min(size // step, 2), size % step > 0


def _turns(size: int, lanes: int) -> Iterator[Hashable]:
    """A vector loop takes several vectors a turn, then single ones, and then part of one."""
    whole, rest = divmod(size, lanes)
    yield from (("lanes", rest % 8), ("half", rest // 8), ("turns", min(whole // 4, 2), whole % 4))


def _cover(draws: Sequence[_Draw]) -> Iterator[_Draw]:
    wanted = {
        (name, path)
        for draw in draws
        for name, path in draw.paths
        if draw.elements < _LARGE or isinstance(path, _Major)
    }
    while wanted:
        best = max(draws, key=lambda d: len(d.paths & wanted) / (_CALL_ELEMENTS + d.elements))
        wanted -= best.paths
        yield best
