"""Makes a fusion of steps: one node for each definition, and sections between the statements."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace

from fuser.autodiff.steps import Bind, Step, body_of, scalars_first, views_between
from fuser.ir import flow, nodes
from fuser.ir.domains import IterDomain
from fuser.ir.nodes import Fusion, TensorView, Value, Write
from fuser.ir.order import needs_order
from fuser.ir.rewrite import map_domain, unused_names
from fuser.ir.scalars import Scalar, Variable, rewriter, variables_of


def emit(outline: Fusion, steps: Sequence[Step], original: Fusion) -> Fusion:
    """`outline` has the inputs, outputs and checks. Tensors of `original` keep their names."""
    emitter = _Emitter(outline, original)
    order = emitter.body(steps)
    results = tuple(replace(r, tensor=emitter.tensor(r.tensor)) for r in outline.results)
    writes = tuple(Write(*map(emitter.tensor, (w.tensor, w.target))) for w in outline.writes)
    checks = {check.condition: check for check in (*outline.checks, *emitter.checks)}
    fusion = Fusion(
        outline.inputs, results, writes, tuple(checks.values()), input_lines=outline.input_lines
    )
    if needs_order(order, writes):
        sections = emitter.sections
        listed = tuple(sections.get(name, 0) for name in range(max(sections, default=-1) + 1))
        fusion = replace(fusion, flow=order, sections=listed)
    used = set(fusion.tensors())
    return replace(fusion, unused=tuple(t for t in emitter.tensors if t not in used))


class _Emitter:
    def __init__(self, outline: Fusion, original: Fusion) -> None:
        self._names, self._axis_names = unused_names(
            replace(original, inputs=(*original.inputs, *outline.inputs))
        )
        self._variable_names = itertools.count()
        self._unnamed = set(original.tensors())
        self._values: dict[Value, Value] = {value: value for value in outline.inputs}
        self._scalar = rewriter(self._leaf)
        self._flows: list[list[flow.Statement]] = []
        self._section = 0
        self.sections: dict[int, int] = {}
        self.tensors: list[TensorView] = []
        self.checks: list[nodes.Check] = []

    def _leaf(self, scalar: Scalar) -> Scalar:
        found = self._values[scalar] if isinstance(scalar, Variable) else scalar
        assert isinstance(found, Scalar)
        return found

    def tensor(self, tensor: TensorView) -> TensorView:
        found = self._values[tensor]
        assert isinstance(found, TensorView)
        return found

    def _value(self, value: Value) -> Value:
        return self._values[value] if isinstance(value, TensorView) else self._scalar(value)

    def _bind(self, target: Value, source: Value) -> None:
        if isinstance(target, Scalar) and target in self._values:
            self._scalar = rewriter(self._leaf)
        self._values[target] = source

    def _copy(self, old: TensorView, operands: Iterable[Value], name: int) -> TensorView:
        def axis(each: IterDomain) -> IterDomain:
            return IterDomain(next(self._axis_names), self._scalar(each.extent), each.kind)

        op = nodes.Given(name) if isinstance(old.op, nodes.Given) else old.op
        if isinstance(op, nodes.Call):
            op = replace(op, results=tuple((t, (*map(self._scalar, s),)) for t, s in op.results))
        domain = map_domain(old.domain, axis, self._scalar)
        self.tensors.append(TensorView(name, old.dtype, domain, op, tuple(operands), old.where))
        self.sections[name] = self._section
        return self.tensors[-1]

    def _define(self, values: Sequence[Value]) -> list[Value]:
        for old in scalars_first(values):
            if isinstance(old, TensorView):
                name = old.name if old in self._unnamed else next(self._names)
                self._unnamed.discard(old)
                self._bind(old, self._copy(old, map(self._value, old.operands), name))
            else:
                self._bind(old, Variable(old.dtype, next(self._variable_names)))
        return [self._values[old] for old in values]

    def _end_section(self) -> None:
        self._flows[-1].append(flow.Compute(self._section))
        self._section += 1

    def body(self, steps: Iterable[Step]) -> flow.Flow:
        self._flows.append([])
        for step in steps:
            if statement := self._step(step):
                self._flows[-1].append(statement)
        self._end_section()
        return tuple(self._flows.pop())

    def _step(self, step: Step) -> flow.Statement | None:
        match step:
            case Bind():
                self._bind(step.target, self._value(step.source))
            case TensorView():
                self._define([step])
                if isinstance(step.op, nodes.Scatter):
                    self._end_section()
                    return flow.Scattered(self.tensor(step))
            case flow.Require():
                (new,) = flow.map_values((step,), self._value)
                assert isinstance(new, flow.Require)
                scalars = (new.check.condition, *new.check.values)
                if len(self._flows) > 1 or any(map(variables_of, scalars)):
                    return new
                self.checks.append(new.check)
            case flow.Item():
                tensor = self.tensor(step.tensor)
                self._end_section()
                self._define([step.variable])
                return flow.Item(self._scalar(step.variable), tensor)
            case flow.Update():
                return self._update(step)
            case flow.Exit():
                self._end_section()
                return flow.Exit(self._scalar(step.goes_on))
            case flow.Loop():
                return self._loop(step)
            case flow.Branch():
                return self._branch(step)
        return None

    def _update(self, s: flow.Update) -> flow.Update:
        base = target = self.tensor(s.base)
        for view in views_between(s.base, s.target):
            target = self._copy(view, [target], next(self._names))
        values = self.tensor(s.values)
        self._end_section()
        self._define([s.result])
        return flow.Update(self.tensor(s.result), base, target, values)

    def _loop(self, loop: flow.Loop) -> flow.Loop:
        start, stop = self._scalar(loop.start), self._scalar(loop.stop)
        initial = [self._value(carry.initial) for carry in loop.carries]
        self._end_section()
        self._define([loop.counter] if loop.counter else [])
        counter = loop.counter and self._scalar(loop.counter)
        inner = self._define([carry.inner for carry in loop.carries])
        body = self.body(body_of(loop.body))
        following = [self._value(carry.next) for carry in loop.carries]
        finals = self._define([carry.final for carry in loop.carries])
        carries = tuple(map(flow.Carry, inner, initial, following, finals))
        return flow.Loop(counter, start, stop, carries, body, loop.where, loop.names)

    def _branch(self, branch: flow.Branch) -> flow.Branch:
        condition = self._scalar(branch.condition)
        self._end_section()
        then = self.body(body_of(branch.then))
        ours = [self._value(choice.then) for choice in branch.choices]
        otherwise = self.body(body_of(branch.otherwise))
        theirs = [self._value(choice.otherwise) for choice in branch.choices]
        finals = self._define([choice.final for choice in branch.choices])
        choices = tuple(map(flow.Choice, finals, ours, theirs))
        return flow.Branch(condition, choices, then, otherwise, branch.where)
