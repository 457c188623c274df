"""Goes through steps from last to first, and builds those that compute their gradients."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from fuser.analysis.ranges import Ranges
from fuser.autodiff import calls, rules, windows
from fuser.autodiff.branches import reverse_branch
from fuser.autodiff.costs import NEVER, Prices
from fuser.autodiff.draft import Draft
from fuser.autodiff.gradients import Gradients
from fuser.autodiff.loops import reverse_loop
from fuser.autodiff.steps import Step, gives, views_between
from fuser.ir import flow, nodes
from fuser.ir.nodes import TensorView, Value
from fuser.ir.scalars import ScalarOp, walk

_RULES: dict[type, Callable[[Gradients, TensorView], None]] = {
    nodes.Pointwise: rules.pointwise,
    nodes.Expand: rules.expand,
    nodes.Collapse: rules.collapse,
    nodes.Pad: rules.pad,
    nodes.Cat: rules.cat,
    nodes.Gather: rules.gather,
    nodes.Scatter: rules.scatter,
    nodes.Reduce: rules.reduce,
    nodes.Scan: rules.scan,
}


class Sweep(Gradients):
    """Of one list of steps. `changing` has what the loops around it define, if there are any."""

    def __init__(
        self,
        b: Draft,
        active: set[Value],
        ranges: Ranges,
        prices: Prices,
        changing: set[Value] | None = None,
    ) -> None:
        super().__init__(b, active)
        self.ranges, self.prices, self._changing = ranges, prices, changing
        self._steps: set[Step] = set()
        # What runs in the place of a loop or a branch, and leaves what its reverse reads.
        self.replaced: dict[Step, list[Step]] = {}

    @property
    def is_in_loop(self) -> bool:
        return self._changing is not None

    def inner(self, steps: Iterable[Step], carried: Iterable[Value] | None = None) -> Sweep:
        """For an arm, or for the body of a loop that has `carried` values."""
        changing = self._changing
        if changing is not None or carried is not None:
            changing = {*(changing or ()), *(carried or ()), *(v for s in steps for v in gives(s))}
        return Sweep(self.b, self.active, self.ranges, self.prices, changing)

    def run(self, steps: Sequence[Step]) -> None:
        self.b.offer(steps)
        self._steps.update(steps)
        sites: dict[object, dict[int, TensorView]] = {}
        for step in steps:
            if isinstance(step, TensorView) and isinstance(step.op, nodes.Call):
                sites.setdefault(step.site, {}).setdefault(step.op.index, step)
        for step in reversed(steps):
            if isinstance(step, flow.Item | flow.Loop | flow.Branch):
                self._pass_scalars()
            if isinstance(step, TensorView) and step in self:
                self._tensor(step, sites)
            elif any(value in self for value in gives(step)):
                self._statement(step)
        self._pass_scalars()

    def _pass_scalars(self) -> None:
        """Expressions of scalars are no steps. They are passed before whatever they are made of."""
        for scalar in reversed(walk(v for v in self.pending() if isinstance(v, ScalarOp))):
            if isinstance(scalar, ScalarOp) and scalar in self:
                rules.refuse_complex(self, [scalar, *scalar.operands])
                rules.pointwise(self, scalar)

    def _tensor(self, tensor: TensorView, sites: dict[object, dict[int, TensorView]]) -> None:
        self.b.line = tensor.where
        rules.refuse_complex(self, [tensor, *tensor.operands])
        if not self.active.intersection(tensor.operands):
            return  # it is an argument, or it cancels out
        if isinstance(tensor.op, nodes.View):
            rules.view(self, tensor, self.is_in_loop)
        elif isinstance(tensor.op, nodes.Call):
            calls.call(self, {**sites[tensor.site], tensor.op.index: tensor})
        else:
            _RULES[type(tensor.op)](self, tensor)

    def _statement(self, step: Step) -> None:
        if isinstance(step, flow.Item):
            self.b.line = step.tensor.where
            self.add(step.tensor, self.take_product(step.variable))
        elif isinstance(step, flow.Update):
            self.b.line = step.result.where
            rules.update(self, step)
        elif isinstance(step, flow.Loop):
            reverse_loop(self, step)
        elif isinstance(step, flow.Branch):
            reverse_branch(self, step)

    def reached(self, taken: Iterable[Value]) -> tuple[list[Value], list[Step]]:
        """The values that gather gradients from a body that takes these, and the views between.

        In a loop, a large view is seen through, so that no turn pays for the whole of it.
        """
        found: dict[Value, None] = {}
        views: dict[Any, None] = {}
        for value in filter(self.active.__contains__, taken):
            base = value
            while isinstance(base, TensorView) and self._is_seen_through(base):
                base = base.operands[0]
            if isinstance(value, TensorView) and isinstance(base, TensorView):
                views |= dict.fromkeys(views_between(base, value))
            found[base] = None
        return list(found), list(views)

    def _is_seen_through(self, x: TensorView) -> bool:
        is_own_view = isinstance(x.op, nodes.View) and x in self._steps
        return self.is_in_loop and is_own_view and bool(x.ndim) and not windows.is_small(x)

    def forward(self, steps: Iterable[Step], stored: Collection[Value] | None = None) -> list[Step]:
        """The steps, of which loops and branches leave what is `stored`, or else all they can."""
        found: list[Step] = []
        for step in steps:
            longer = self.replaced.get(step, [step])
            more = {value for each in longer for value in gives(each)}.difference(gives(step))
            found += longer if stored is None or not more.isdisjoint(stored) else [step]
        return found

    def price_of_storing(self, value: Value) -> float:
        return NEVER if value in self.b.bulky else self.prices.storing(value)

    def price_of_having(self, value: Value, turns: int = 1) -> float:
        """Memory that a loop around these steps writes to must be stored whole to be read again."""
        base = value
        while isinstance(base, TensorView) and isinstance(base.op, nodes.View):
            base = base.operands[0]
        is_memory = isinstance(base, TensorView) and isinstance(
            base.op, nodes.Given | nodes.Scatter
        )
        return (
            self.prices.storing(value) // turns
            if is_memory and base in (self._changing or ())
            else 0
        )
