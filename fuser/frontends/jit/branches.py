"""Interprets both arms of a branch on data, and merges what they leave."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from fuser.frontends.jit import forms
from fuser.frontends.jit.cpython.instructions import NULL
from fuser.frontends.jit.forms import ANY, Fixed, Form
from fuser.frontends.jit.frames import Frame, State, Target
from fuser.frontends.jit.memory import Memory
from fuser.frontends.jit.numbers import is_number
from fuser.frontends.jit.trace import Cell, Region, current
from fuser.ir import control, flow
from fuser.ir.nodes import Value
from fuser.ir.scalars import FALSE, TRUE, Scalar, ScalarOp, apply


@dataclass(eq=False)
class _Arm:
    state: State
    region: Region
    flow: list[flow.Statement]
    section: int

    def content(self, cell: Cell) -> Any:
        return self.region.after.get(cell, cell.value)

    @contextlib.contextmanager
    def reopened(self) -> Iterator[None]:
        trace = current()
        with trace.b.reopened(self.section), trace.inside(Region(trace.tick(), False)):
            for cell, value in self.region.after.items():
                cell.set(value)
            yield


def negated(condition: Scalar) -> Scalar:
    if isinstance(condition, ScalarOp) and condition.op == "logical_not":
        return condition.operands[0]
    return {TRUE: FALSE, FALSE: TRUE}.get(condition) or apply("logical_not", condition)


def fork(frame: Frame, condition: Scalar, *arms: Callable[[], None]) -> None:
    """Each of the two arms starts from the frame's state, and takes it further."""
    trace, entry = current(), frame.state
    trace.settle()
    where, done = trace.b.where(), []
    for arm in arms:
        frame.state, region = entry.copy(), Region(trace.tick(), repeats=False)
        with trace.b.region("a branch") as statements, trace.inside(region):
            arm()
            done.append(_Arm(frame.state, region, statements, trace.b.order.section))
    merger = _Merger(done)
    lives = [frame.live(arm.state.targets) for arm in done]
    variables = [
        merger.add(
            [
                a.state.variables[n] if live >> n & 1 else ANY
                for a, live in zip(done, lives, strict=True)
            ],
            old,
        )
        for n, old in enumerate(entry.variables)
    ]
    stacks = [arm.state.stack for arm in done]
    stack = [
        merger.add([each[n] if n < len(each) else ANY for each in stacks], NULL)
        for n in range(max(map(len, stacks)))
    ]
    cells = dict.fromkeys(cell for arm in done for cell in arm.region.after)
    boxes = {
        c: merger.add([a.content(c) for a in done], NULL) for c in cells if type(c) is not Memory
    }
    memories = [cell for cell in cells if type(cell) is Memory]
    heights = {place: t.height for arm in done for place, t in arm.state.targets.items()}
    conditions = {
        place: tuple(a.state.targets.get(place, Target(FALSE, 0)).condition for a in done)
        for place in heights
    }
    plain: dict[Any, Scalar] = {(TRUE, FALSE): condition, (FALSE, TRUE): negated(condition)}
    chosen = {p: pair for p, pair in conditions.items() if len(heights) > 1 and pair not in plain}

    contents = [tuple(arm.content(memory) for arm in done) for memory in memories]
    pairs: list[Any] = [*contents, *chosen.values(), *merger.pairs()]
    finals = iter(control.join(trace.b, condition, [arm.flow for arm in done], pairs, where))
    for memory in memories:
        memory.set(next(finals))
    decided: dict[int, Any] = {place: next(finals) for place in chosen}
    values = merger.build(finals)
    for box, number in boxes.items():
        box.set(values[number])
    targets = {
        p: Target(decided.get(p) or plain.get(conditions[p], TRUE), h) for p, h in heights.items()
    }
    frame.state = State([values[n] for n in variables], [values[n] for n in stack], targets)
    frame.state.keep([*targets])


class _Merger:
    def __init__(self, arms: list[_Arm]) -> None:
        self._arms = arms
        self._merged: list[tuple[Form, list[Any]]] = []
        self._numbers: dict[tuple[int, ...], int] = {}

    def add(self, values: list[Any], old: Any) -> int:
        """Gives the place of the merged value. Names for one object keep sharing it."""
        given = [value for value in values if value is not ANY] or [old]
        key = (*map(id, values), id(given[0]))
        if key not in self._numbers:
            self._numbers[key] = len(self._merged)
            self._merged.append(self._merge(values, given, old))
        return self._numbers[key]

    def _merge(self, values: list[Any], given: list[Any], old: Any) -> tuple[Form, list[Any]]:
        first = given[0]
        is_old = first is old or len(given) == 2
        if forms.are_one(first, given[-1]) and (is_old or is_number(first)):
            return Fixed(first), values
        values, found = [*map(forms.resolved, values)], []
        if values[0] is values[1]:
            return Fixed(values[0]), values
        for arm, value in zip(self._arms, values, strict=True):
            if value is not ANY:
                with arm.reopened():
                    found.append(forms.form_of(value, arm.region.start))
        return forms.join(found[0], found[-1]), values

    def pairs(self) -> list[tuple[Value, ...]]:
        sides = []
        for number, arm in enumerate(self._arms):
            with arm.reopened():
                sides.append(
                    [p for form, values in self._merged for p in form.parts(values[number])]
                )
        return [*zip(*sides, strict=True)]

    def build(self, finals: Iterator[Value]) -> list[Any]:
        made: list[Memory] = []
        built = [form.build(finals, made) for form, _ in self._merged]
        sides = (
            [m for form, values in self._merged for m in form.memories(values[n])] for n in (0, 1)
        )
        forms.link(made, set().union(*map(forms.sharing, sides)))
        return built
