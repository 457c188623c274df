"""A program as one list of steps, which is easier to cut and splice than sections are.

A step is a tensor, or a statement whose bodies are steps too. Unlike in a fusion, a value may be
defined in several places, as in a loop and again in its reverse. A use means the latest definition.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fuser.graphs import postorder
from fuser.ir import flow, nodes
from fuser.ir.domains import Resize
from fuser.ir.nodes import Fusion, TensorView, Value
from fuser.ir.rewrite import axes_of
from fuser.ir.scalars import Scalar, ScalarInput, Variable, walk


@dataclass(frozen=True, eq=False)
class Bind:
    """From here on, `target` stands for `source`."""

    target: Value
    source: Value


Step = TensorView | Bind | flow.Statement
# A set that keeps its order, so that a program always gives the same text.
Values = dict[Value, None]


def body_of(body: flow.Flow) -> list[Step]:
    return list(body)


def as_flow(steps: Iterable[Step]) -> flow.Flow:
    body: Any = tuple(steps)
    return body  # type: ignore[no-any-return]


def steps_of(fusion: Fusion) -> list[Step]:
    sections: dict[int, list[TensorView]] = {}
    by_name = sorted(fusion.tensors(), key=lambda tensor: tensor.name)
    for tensor in postorder(by_name, lambda tensor: tensor.producers):
        if not isinstance(tensor.op, nodes.Source):
            sections.setdefault(fusion.section_of[tensor], []).append(tensor)

    def spelled(s: flow.Statement) -> Any:
        if isinstance(s, flow.Compute):
            return sections.get(s.section, ())
        return () if isinstance(s, flow.Scattered) else (s,)

    return body_of(flow.map_statements(fusion.flow or (flow.Compute(0),), spelled))


def bodies(step: Step) -> list[list[Step]]:
    return [*map(body_of, flow.bodies(step))] if isinstance(step, flow.Loop | flow.Branch) else []


def nested(steps: Iterable[Step]) -> Iterator[Step]:
    """Each step at any depth."""
    for step in steps:
        yield step
        for body in bodies(step):
            yield from nested(body)


def views_between(base: TensorView, view: TensorView) -> list[TensorView]:
    return postorder([view], lambda tensor: () if tensor is base else tensor.producers)[1:]


def scalars_first(values: Iterable[Value]) -> list[Value]:
    """The order in which to define them, since a tensor's extents may be among them."""
    return sorted(values, key=lambda value: isinstance(value, TensorView))


def gives(step: Step) -> list[Value]:
    match step:
        case TensorView():
            return [step]
        case Bind():
            return [step.target]
        case flow.Item():
            return [step.variable]
        case flow.Update():
            return [step.result]
        case flow.Loop():
            return scalars_first(carry.final for carry in step.carries)
        case flow.Branch():
            return scalars_first(choice.final for choice in step.choices)
    return []


def leaves(values: Iterable[Value]) -> Values:
    """The tensors, and the variables and inputs that the scalars and the shapes are made of."""
    found: Values = {}
    scalars: list[Scalar] = []
    for value in values:
        if isinstance(value, TensorView):
            found[value] = None
        scalars += value.shape if isinstance(value, TensorView) else [value]
    return found | {s: None for s in walk(scalars) if isinstance(s, Variable | ScalarInput)}


def _sizes(tensor: TensorView) -> list[Scalar]:
    resizes = (step for step in tensor.domain.transforms if isinstance(step, Resize))
    results = tensor.op.results if isinstance(tensor.op, nodes.Call) else ()
    return [
        *(axis.extent for axis in axes_of(tensor)),
        *(bound for step in resizes for bound in (step.start, step.step)),
        *(size for _, shape in results for size in shape),
    ]


_taken: weakref.WeakKeyDictionary[Step, Values] = weakref.WeakKeyDictionary()


def takes(step: Step) -> Values:
    """What must be defined before it."""
    if step not in _taken:
        _taken[step] = _takes(step)
    return _taken[step]


def _takes(step: Step) -> Values:
    match step:
        case TensorView():
            return leaves([*step.operands, *_sizes(step)])
        case Bind():
            return leaves([step.source])
        case flow.Require(check):
            return leaves([check.condition, *check.values])
        case flow.Item():
            return leaves([step.tensor])
        case flow.Update():
            views = views_between(step.base, step.target)
            return leaves([step.base, step.values, *(n for view in views for n in _sizes(view))])
        case flow.Exit():
            return leaves([step.goes_on])
        case flow.Loop():
            inside = _free(body_of(step.body), (v for c in step.carries for v in (c.next, c.inner)))
            for own in (step.counter, *(carry.inner for carry in step.carries)):
                inside.pop(own, None)  # type: ignore[arg-type]
            return leaves([step.start, step.stop, *(c.initial for c in step.carries)]) | inside
        case flow.Branch():
            first = _free(body_of(step.then), (choice.then for choice in step.choices))
            second = _free(body_of(step.otherwise), (choice.otherwise for choice in step.choices))
            shared = leaves(
                size
                for final, *_ in step.choices
                if isinstance(final, TensorView)
                for size in final.shape
            )
            for own in gives(step):
                shared.pop(own, None)
            return leaves([step.condition]) | first | second | shared
    return {}


def _free(steps: Sequence[Step], results: Iterable[Value]) -> Values:
    needed = leaves(results)
    for step in reversed(steps):
        for value in gives(step):
            needed.pop(value, None)
        needed |= takes(step)
    return needed


class Pruned(NamedTuple):
    steps: list[Step]
    # What they take from outside.
    needs: Values


def prune(steps: Sequence[Step], results: Iterable[Value]) -> Pruned:
    """Only what the results need, with each check that speaks of nothing else."""
    needed, kept = leaves(results), []
    for step in reversed(steps):
        wanted = [value for value in gives(step) if value in needed]
        if isinstance(step, flow.Require):
            if not all(v in needed for v in takes(step) if isinstance(v, Variable)):
                continue
        elif not wanted and not isinstance(step, flow.Exit):
            continue
        step = _narrowed(step, set(wanted))
        for value in gives(step):
            needed.pop(value, None)
        needed |= takes(step)
        kept.append(step)
    return Pruned(kept[::-1], needed)


def live_carries(
    carries: Sequence[flow.Carry], body: Sequence[Step], roots: Iterable[Value]
) -> tuple[list[flow.Carry], list[Step]]:
    """The carries and the steps that each turn needs, to come by these values."""
    roots, live = list(roots), list[flow.Carry]()
    while True:
        steps, needs = prune(body, [*roots, *(v for c in live for v in (c.next, c.inner))])
        found = [carry for carry in carries if carry.inner in needs]
        if len(found) == len(live):
            return live, steps
        live = found


def _narrowed(step: Step, wanted: set[Value]) -> Step:
    if isinstance(step, flow.Loop):
        roots = [carry.inner for carry in step.carries if carry.final in wanted]
        carries, body = live_carries(step.carries, body_of(step.body), roots)
        counted = int(step.counter is not None)
        named = zip(step.names[counted:], step.carries, strict=False)
        names = (*step.names[:counted], *(name for name, carry in named if carry in carries))
        return replace(step, carries=tuple(carries), body=as_flow(body), names=names)
    if isinstance(step, flow.Branch):
        finals = leaves(choice.final for choice in step.choices if choice.final in wanted)
        choices = tuple(choice for choice in step.choices if choice.final in finals)
        then, otherwise = (
            as_flow(prune(body, (choice[side] for choice in choices)).steps)
            for side, body in enumerate(bodies(step), 1)
        )
        return replace(step, choices=choices, then=then, otherwise=otherwise)
    return step
