"""The reverse of a branch is a branch, so the arm that was not taken has no part in a gradient."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from fuser.autodiff.costs import NEVER
from fuser.autodiff.draft import Draft, axes_like
from fuser.autodiff.steps import (
    Bind,
    Step,
    as_flow,
    bodies,
    gives,
    leaves,
    prune,
    takes,
)
from fuser.ir import flow
from fuser.ir.nodes import TensorView, Value
from fuser.ir.scalars import ZERO, Constant, Scalar, ScalarOp, Size

if TYPE_CHECKING:
    from fuser.autodiff.sweep import Sweep


def reverse_branch(outer: Sweep, branch: flow.Branch) -> None:
    b = outer.b
    b.line = branch.where
    reached, views = outer.reached(takes(branch))
    given = {choice: outer.take(choice.final) for choice in branch.choices if choice.final in outer}
    so_far = {value: outer.take(value) for value in reached if value in outer}
    choices: list[flow.Choice] = []
    fillers: list[list[Step]] = [[], []]
    forward, backward, gradients = [], [], []
    for side, body in enumerate(bodies(branch)):
        sweep = outer.inner(body)
        with b.listing() as steps:
            for value, gradient in so_far.items():
                sweep.add(value, gradient)
            for choice, gradient in given.items():
                sweep.add(choice[1 + side], b.fit(gradient, choice[1 + side]))
            sweep.run([*views, *body])
            gradients.append(sweep.take_last(reached))
        b.line = branch.where
        steps, needs = prune(steps, gradients[-1])
        whole = sweep.forward(body)
        own = {value for step in whole for value in gives(step)}
        stored = outer.prices.cheapest(
            whole,
            needs,
            lambda value: outer.price_of_storing(value) if value in own else NEVER,  # noqa: B023
            outer.price_of_having,
        )
        assert stored is not None
        with b.listing() as fillers[1 - side]:
            finals = {value: _export(b, value, side, own, choices) for value in stored}

        def read(value: Value, finals: dict[Value, Value] = finals) -> None:
            final = finals[value]
            b.add(Bind(value, b.fit(final, value) if isinstance(value, TensorView) else final))

        with b.listing() as again:
            b.add_and_visit(whole, finals, read)
        forward.append(sweep.forward(body, stored))
        backward.append(as_flow([*again, *steps]))

    if choices:
        then, otherwise = (
            as_flow([*arm, *more]) for arm, more in zip(forward, fillers, strict=True)
        )
        longer = replace(
            branch, choices=(*branch.choices, *choices), then=then, otherwise=otherwise
        )
        outer.replaced[branch] = [longer]
    results = [b.given(value.dtype.widened, b.like(axes_like(value))) for value in reached]
    b.masked.update(results)
    joined = tuple(map(flow.Choice, results, *gradients))
    b.add(flow.Branch(branch.condition, joined, backward[0], backward[1], branch.where))
    for value, result in zip(reached, results, strict=True):
        outer.add(value, result)


def _export(
    b: Draft, value: Value, side: int, own: set[Value], choices: list[flow.Choice]
) -> Value:
    """Make a value of one arm a result of the branch. The other arm gives a filler."""

    def chosen(final: Value, ours: Value, theirs: Value) -> None:
        choices.append(flow.Choice(final, *((theirs, ours) if side else (ours, theirs))))

    if isinstance(value, Scalar):
        chosen(variable := b.variable(value.dtype), value, b.constant(0, value.dtype))
        return variable
    axes, empty = b.like(value.logical), b.like(value.logical)
    for dim, size in enumerate(value.shape):
        if not _is_always_valid(size) or not own.isdisjoint(leaves([size])):
            axes[dim], empty[dim] = b.axis(b.variable(size.dtype)), b.axis(ZERO)
            chosen(axes[dim].extent, size, ZERO)
    chosen(final := b.given(value.dtype, axes), value, b.blank(value.dtype, empty))
    return final


def _is_always_valid(size: Scalar) -> bool:
    """Whether an axis may have this size in the arm that did not check it."""
    if not isinstance(size, ScalarOp):
        return isinstance(size, Size | Constant)
    if size.op == "maximum" and size.operands[1] is ZERO:
        return True
    return size.op in ("minimum", "broadcast_size") and all(map(_is_always_valid, size.operands))
