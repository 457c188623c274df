"""Which values are *active*: they follow an argument smoothly, and an output follows them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence

from fuser.autodiff import shifts
from fuser.autodiff.steps import Step, nested
from fuser.graphs import postorder
from fuser.ir import flow, nodes
from fuser.ir.nodes import TensorView, Value
from fuser.ir.scalars import ScalarOp
from fuser.ops.table import OPS


def is_inexact(value: Value) -> bool:
    return value.dtype.is_float or value.dtype.is_complex


def _handed(step: Step) -> Iterator[tuple[Value, Sequence[Value]]]:
    match step:
        case flow.Item():
            yield step.variable, [step.tensor]
        case flow.Update():
            yield step.result, [step.base, step.values]
        case flow.Loop():
            for inner, initial, following, final in step.carries:
                yield from ((inner, [initial, following]), (final, [inner]))
        case flow.Branch():
            yield from ((final, arms) for final, *arms in step.choices)


def _operands(value: Value) -> Sequence[Value]:
    if not isinstance(value, TensorView | ScalarOp):
        return ()
    if isinstance(value.op, str | nodes.Pointwise):
        name = value.op if isinstance(value.op, str) else value.op.name
        # A complex value has no rule, and must be met so that it can be refused.
        is_complex = any(each.dtype.is_complex for each in (value, *value.operands))
        if name == "stop_gradient" or not (OPS[name].derivative or is_complex):
            return ()
    return value.operands


def active_values(
    steps: Sequence[Step], wrt: Collection[Value], outputs: Iterable[Value]
) -> set[Value]:
    handed = dict(pair for step in nested(steps) for pair in _handed(step))
    ends, starts = [*filter(is_inexact, outputs)], set(wrt)

    def reached(constants: Collection[Value]) -> dict[Value, list[Value]]:
        """Each active value, with those that follow it directly."""

        def sources(value: Value) -> list[Value]:
            if value in starts or value in constants:
                return []
            return [*filter(is_inexact, handed.get(value) or _operands(value))]

        followers: dict[Value, list[Value]] = {value: [] for value in postorder(ends, sources)}
        for value in followers:
            for source in sources(value):
                followers[source].append(value)
        found = postorder((value for value in wrt if value in followers), followers.__getitem__)
        return {value: followers[value] for value in found}

    active = reached(())
    tensors = [step for step in nested(steps) if isinstance(step, TensorView) and step in active]
    idle = shifts.idle_shifts(tensors, active, set(ends)) - starts
    return set(reached(idle) if idle else active)
