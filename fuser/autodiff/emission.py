"""Makes a fusion of steps: one node for each definition, and sections between the statements."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from fuser.autodiff.steps import Bind, Step, body_of, scalars_first, views_between
from fuser.ir import flow, nodes
from fuser.ir.builder import Builder
from fuser.ir.domains import IterDomain
from fuser.ir.nodes import Fusion, TensorView, Value, Write
from fuser.ir.rewrite import map_domain
from fuser.ir.scalars import Scalar, Variable, rewriter


def emit(outline: Fusion, steps: Sequence[Step], b: Builder | None = None) -> Fusion:
    """`outline` has the inputs, outputs and checks. A builder that is given forgets what it had."""
    b = b or Builder()
    b.start_again(outline)
    emitter = _Emitter(b)
    b.inputs += [emitter.define([x])[0] if isinstance(x, TensorView) else x for x in outline.inputs]
    emitter.run(steps)
    b.results += [replace(r, tensor=emitter.tensor(r.tensor)) for r in outline.results]
    b.writes += [Write(*map(emitter.tensor, (w.tensor, w.target))) for w in outline.writes]
    return b.finish()


class _Emitter:
    def __init__(self, b: Builder) -> None:
        self._b, self._values, self._scalar = b, dict[Value, Value](), rewriter(self._leaf)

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

    def _copy(self, old: TensorView, operands: Iterable[Value]) -> TensorView:
        def axis(each: IterDomain) -> IterDomain:
            return b.axis(self._scalar(each.extent), each.kind)

        b, op = self._b, old.op
        b.line, domain = old.where, map_domain(old.domain, axis, self._scalar)
        if isinstance(op, nodes.Given):
            return b.given(old.dtype, domain.logical)
        if isinstance(op, nodes.Call):
            op = replace(op, results=tuple((t, (*map(self._scalar, s),)) for t, s in op.results))
        return b.tensor(op, old.dtype, [*operands], domain.root, domain.transforms, domain.logical)

    def define(self, values: Sequence[Value]) -> list[Value]:
        for old in scalars_first(values):
            if isinstance(old, TensorView):
                self._bind(old, self._copy(old, map(self._value, old.operands)))
            else:
                self._bind(old, self._b.variable(old.dtype))
        return [self._values[old] for old in values]

    def run(self, steps: Iterable[Step]) -> None:
        for step in steps:
            if statement := self._step(step):
                self._b.order.add(statement)

    def _step(self, step: Step) -> flow.Statement | None:
        end_section = self._b.order.end_section
        match step:
            case Bind():
                self._bind(step.target, self._value(step.source))
            case TensorView():
                self.define([step])
                if isinstance(step.op, nodes.Scatter):
                    end_section()
                    return flow.Scattered(self.tensor(step))
            case flow.Require(check):
                values = tuple(map(self._scalar, check.values))
                new = nodes.Check(self._scalar(check.condition), check.message, values)
                self._b.add_check(new, step.where)
            case flow.Item():
                tensor = self.tensor(step.tensor)
                end_section()
                self.define([step.variable])
                return flow.Item(self._scalar(step.variable), tensor)
            case flow.Update():
                base = target = self.tensor(step.base)
                for view in views_between(step.base, step.target):
                    target = self._copy(view, [target])
                stored = self.tensor(step.values)
                end_section()
                self.define([step.result])
                return flow.Update(self.tensor(step.result), base, target, stored)
            case flow.Exit():
                end_section()
                return flow.Exit(self._scalar(step.goes_on))
            case flow.Loop():
                return self._loop(step)
            case flow.Branch():
                return self._branch(step)
        return None

    def _loop(self, loop: flow.Loop) -> flow.Loop:
        start, stop = self._scalar(loop.start), self._scalar(loop.stop)
        initial = [self._value(carry.initial) for carry in loop.carries]
        self.define([loop.counter] if loop.counter else [])
        counter = loop.counter and self._scalar(loop.counter)
        with self._b.region("a gradient", repeats=True) as body:
            inner = self.define([carry.inner for carry in loop.carries])
            self.run(body_of(loop.body))
        following = [self._value(carry.next) for carry in loop.carries]
        finals = self.define([carry.final for carry in loop.carries])
        carries = tuple(map(flow.Carry, inner, initial, following, finals))
        return flow.Loop(counter, start, stop, carries, tuple(body), loop.where, loop.names)

    def _branch(self, branch: flow.Branch) -> flow.Branch:
        condition, arms, given = self._scalar(branch.condition), [], []
        for side, steps in enumerate((branch.then, branch.otherwise), 1):
            with self._b.region("a gradient") as arm:
                self.run(body_of(steps))
            arms.append(tuple(arm))
            given.append([self._value(choice[side]) for choice in branch.choices])
        finals = self.define([choice.final for choice in branch.choices])
        choices = tuple(map(flow.Choice, finals, *given))
        return flow.Branch(condition, choices, arms[0], arms[1], branch.where)
