"""Walks a flow, and writes its steps."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fuser.analysis.layout import Layout, dense, layout_of_view, view_chain
from fuser.dtypes import DataType
from fuser.ir import flow, lookups, views
from fuser.ir.evaluate_scalars import Evaluate
from fuser.ir.nodes import (
    Expand,
    Fusion,
    Given,
    Guard,
    Input,
    Pointwise,
    Result,
    Scatter,
    TensorView,
    Value,
)
from fuser.ir.scalars import Scalar, ScalarOp, Variable, walk
from fuser.ir.sizes import is_size_op
from fuser.segmentation.overlaps import may_overlap
from fuser.segmentation.segments import Cut
from fuser.segmentation.storage import Allocation, Location, Storage
from fuser.sequencing.forwarding import forward_elements
from fuser.sequencing.liveness import is_returned_in_place
from fuser.sequencing.memory import Locator, OpenBody, is_same_place, is_whole
from fuser.sequencing.policy import Policy
from fuser.sequencing.steps import (
    Alias,
    Carried,
    Choose,
    Chosen,
    Fetch,
    KernelLoop,
    Put,
    Repeat,
    Steps,
)


@dataclass(frozen=True)
class Sequenced:
    steps: Steps
    storage: Storage
    guards: tuple[Guard, ...]
    cuts: tuple[Cut, ...]


class _Unfit(Exception):
    """The loop that is being written as a kernel cannot be one."""


def sequence(
    fusion: Fusion, layouts: Mapping[TensorView, Layout], evaluate: Evaluate, is_gpu: bool
) -> Sequenced:
    """Without `evaluate`, the steps are safe whichever arguments overlap."""
    policy = Policy(fusion, evaluate, is_gpu)
    written = [view_chain(write.target)[0] for write in fusion.writes]
    overlaps, guards = may_overlap(written, layouts, evaluate, "another")
    while True:
        storage = Storage(fusion, layouts)
        memory = Locator(fusion, storage, policy)
        sequencer = _Sequencer(fusion, storage, memory, policy)
        try:
            storage.results = sequencer.run(overlaps)
        except _Unfit as reason:
            assert sequencer.kernel is not None
            policy.refused[sequencer.kernel] = str(reason)
            continue
        guards += policy.assume.guards
        return Sequenced(tuple(memory.scopes[0].steps), storage, tuple(guards), tuple(memory.cuts))


class _Sequencer:
    def __init__(self, fusion: Fusion, storage: Storage, memory: Locator, policy: Policy) -> None:
        self._fusion, self._storage, self._memory, self._policy = fusion, storage, memory, policy
        self._liveness, self._versions, self._editor = (
            policy.liveness,
            policy.versions,
            memory.editor,
        )
        given = (v for s in flow.statements(fusion.flow) for v in flow.values_of(s))
        names = (v.name for v in given if isinstance(v, Variable))
        self._names = itertools.count(max(names, default=-1) + 1)
        # The loop that is being written as a kernel, and the scope of what comes before it there.
        self.kernel: flow.Loop | None = None
        self._before = OpenBody(set())

    def run(self, overlaps: bool) -> list[Location]:
        """Gives the results."""
        fusion, memory = self._fusion, self._memory
        for write in () if overlaps else fusion.writes:
            origin: Value = write.tensor
            while isinstance(origin, TensorView) and origin is not write.target:
                *_, earliest = self._versions.history(view_chain(origin)[0])
                if earliest is origin:
                    break
                origin = earliest
            others = [w for w in fusion.writes if view_chain(w.target)[0] is write.target]
            if origin is write.target and others == [write]:
                memory.scopes[0].owned.add(self._located(write.target).allocation)
        self._flow(fusion.flow)
        places: dict[tuple[TensorView, tuple[int, ...] | None], Location] = {}
        for result in fusion.results:
            if (key := (result.tensor, result.stride_order)) not in places:
                places[key] = self._result(result, list(places.values()))
        self._write_arguments(overlaps)
        return [places[result.tensor, result.stride_order] for result in fusion.results]

    def _located(self, tensor: TensorView) -> Location:
        location = self._memory.locate(tensor)
        assert location is not None
        return location

    def _result(self, result: Result, taken: Sequence[Location]) -> Location:
        fusion, memory, tensor, ranks = (
            self._fusion,
            self._memory,
            result.tensor,
            result.stride_order,
        )
        if ranks is None and (argument := is_returned_in_place(fusion, tensor)):
            return self._located(argument)
        base, found = view_chain(tensor)[0], memory.locate(tensor)
        is_written = any(view_chain(write.target)[0] is base for write in fusion.writes)
        is_view_of_input = result.may_view and isinstance(base.op, Input) and not is_written
        if found and ranks is None and is_view_of_input:
            return found
        order = tuple(sorted(range(tensor.ndim), key=lambda axis: -ranks[axis] if ranks else axis))
        # A bundle's caller owns the memory of a result, so that cannot be swapped.
        unfit = memory.swapped | {each.allocation for each in taken}
        if (
            found
            and is_whole(found)
            and found.allocation not in unfit
            and list(order) == sorted(order)
        ):
            return Location(found.allocation, found.shape, dense(found.shape))
        return memory.copy(tensor, order)

    def _write_arguments(self, overlaps: bool) -> None:
        memory, writes = self._memory, self._fusion.writes
        places = [self._storage.written_through(write.target) for write in writes]
        if overlaps or len(writes) > 1:
            pending = (
                write.tensor
                for write, place in zip(writes, places, strict=True)
                if not ((found := memory.locate(write.tensor)) and is_same_place(found, place))
                or overlaps
                or sum(other.allocation is place.allocation for other in places) > 1
            )
            reading = (t for t in pending if any(a.kind == "argument" for a in memory.reads([t])))
            memory.store(list(dict.fromkeys(reading)))
        for write, place in zip(writes, places, strict=True):
            memory.write(write.tensor, place)

    # Statements

    def _flow(self, program: flow.Flow) -> None:
        memory = self._memory
        for s in program:
            memory.time = self._liveness.time[s]
            match s:
                case flow.Compute():
                    memory.section = s.section
                    self._compute(s.section)
                case flow.Require():
                    if not (self.kernel and s.is_for_memory):
                        memory.add(s)
                case flow.Exit():
                    memory.add(flow.Exit(self._held(s.goes_on)))
                case flow.Item() if self.kernel:
                    memory.add(Alias(s.variable, self._scalar(s.tensor)))
                case flow.Item():
                    self._fetch(s.variable, s.tensor)
                case flow.Update():
                    self._update(s)
                case flow.Scattered():
                    self._scatter(s.result)
                case flow.Loop():
                    self._loop(s)
                case flow.Branch():
                    self._branch(s)

    def _compute(self, section: int) -> None:
        kept = self._liveness.kept(section)
        if not self.kernel:
            self._memory.store(kept)
            return
        tensors = self._liveness.sections.get(section, [])
        # An element is read at once, so that it need not be copied out before a write.
        read = {operand for tensor in tensors for operand in tensor.producers}
        read.update(used for t in tensors for used, _ in self._liveness.uses(view_chain(t)[0]))
        for tensor in tensors:
            if tensor.ndim == 0 and tensor in read and not isinstance(tensor.op, Given):
                self._scalar(tensor)
            elif tensor in kept and (tensor.ndim or tensor.is_requirement):
                self._memory.store([tensor])

    def _scalar(self, value: Value) -> Scalar:
        """In a kernel, a value of rank 0."""
        memory = self._memory
        if isinstance(value, Scalar):
            return value
        if value not in memory.scalars:
            is_outer = self._fusion.section_of[value] < self._before.first_section
            with memory.inside(self._before if is_outer else memory.scopes[-1]):
                if not is_outer and isinstance(value.op, Pointwise):
                    operands = tuple(map(self._scalar, value.operands))
                    scalar: Scalar = ScalarOp(value.dtype, value.op.name, operands)
                elif isinstance(value.op, Expand):
                    scalar = self._scalar(value.operands[0])
                else:
                    self._fetch(scalar := self._variable(value.dtype), value)
            memory.scalars[value] = scalar
        return memory.scalars[value]

    def _variable(self, dtype: DataType) -> Scalar:
        return Variable(dtype, next(self._names))

    def _fetch(self, variable: Scalar, tensor: TensorView) -> None:
        memory = self._memory
        memory.add(Fetch(variable, memory.locate(tensor) or memory.copy(tensor), tensor))

    def _held(self, scalar: Scalar) -> Scalar:
        """A scalar that the executor can work out. A kernel does so for one that it cannot."""
        nodes = [node for node in walk([scalar]) if isinstance(node, ScalarOp)]
        unsigned = any(o.dtype is DataType.UInt64 for node in nodes for o in node.operands)
        if self.kernel or (all(map(is_size_op, nodes)) and not unsigned):
            return scalar
        self._editor.line = self._fusion.input_lines[0] if self._fusion.inputs else None
        self._fetch(
            held := self._variable(scalar.dtype), views.full(self._editor, [], scalar, scalar.dtype)
        )
        return held

    def _update(self, s: flow.Update) -> None:
        memory = self._memory
        if self.kernel and s.base.ndim == 0:
            element = s.values
            if element.ndim:
                self._editor.line = s.result.where
                element = views.squeeze(self._editor, element, range(element.ndim))
                self._fetch(fetched := self._variable(element.dtype), element)
            memory.scalars[s.result] = self._scalar(element) if element is s.values else fetched
            return
        whole = memory.take(s.base)
        chain = [view_chain(s.target)[0], *view_chain(s.target)[1]]
        layout = layout_of_view(chain[chain.index(s.base) + 1 :], whole.layout)
        assert layout is not None
        place, found = Location(whole.allocation, s.target.shape, layout), memory.locate(s.target)
        if self.kernel and s.target.ndim == 0:
            memory.add(Put(place, self._scalar(s.values), s.result))
        else:
            memory.write(
                s.values, place, s.target if found and is_same_place(found, place) else None
            )
        memory.settle(s.result, whole)

    def _scatter(self, tensor: TensorView) -> None:
        assert isinstance(tensor.op, Scatter)
        memory, (base, index, values) = self._memory, tensor.producers
        place = memory.take(base)
        is_argument = place.allocation.kind == "argument"
        # The scatter must read nothing that it writes, and nothing that could be refused.
        early = [t for t in (index, values) if place.allocation in memory.reads([t])]
        early += [t for t in (index, values) if is_argument and memory.may_fail(t)]
        staged = {t: memory.stand_in(t, memory.copy(t)) for t in dict.fromkeys(early)}
        index, values = staged.get(index, index), staged.get(values, values)
        if is_argument and not self._policy.is_gpu:
            memory.copy(self._checked(tensor, index))
        operands = (memory.stand_in(base, place), index, values)
        in_place = TensorView(
            tensor.name, tensor.dtype, tensor.domain, tensor.op, operands, tensor.where
        )
        memory.fill({in_place: place})
        memory.settle(tensor, place)

    def _checked(self, scatter: TensorView, index: TensorView) -> TensorView:
        """A value that fails as the scatter would, so that the argument is left as it was."""
        assert isinstance(scatter.op, Scatter)
        b, dim = self._editor, scatter.op.dim
        b.line = scatter.where
        places = b.broadcast(b.iota(scatter.shape[dim]), [n != dim for n in range(index.ndim)])
        found = lookups.take_along_axis(b, places, index, dim, scatter.op.name)
        return b.reduce("max", found, range(index.ndim))

    # Loops

    def _loop(self, loop: flow.Loop) -> None:
        memory, policy = self._memory, self._policy
        objection = None if self.kernel else policy.objection(loop)
        in_kernel = objection is None
        places = self._enter(loop, in_kernel)
        if self.kernel or not in_kernel:
            memory.add(self._repeat(loop, places, objection))
            return

        first = loop.body[next(n for n, s in enumerate(loop.body) if isinstance(s, flow.Compute))]
        assert isinstance(first, flow.Compute)
        shared = set(memory.allocations)
        self.kernel, self._before = loop, OpenBody(set(), first_section=first.section)
        memory.in_kernel = True
        with memory.inside(self._before):
            repeat = self._repeat(loop, places, None)
        private = {a: self._most(a) for a in memory.allocations if a not in shared}
        tensors = {scalar: tensor for tensor, scalar in reversed(memory.scalars.items())}
        finals = {
            carry.final: self._scalar(carry.final) for carry in loop.carries if carry not in places
        }
        self.kernel, memory.in_kernel, memory.scalars = None, False, {}

        puts, fetches = [], []
        finals = {
            final: scalar for final, scalar in finals.items() if self._liveness.is_used(final)
        }
        self._editor.line = loop.where
        for final, scalar in finals.items():
            is_tensor = isinstance(final, TensorView)
            tensor = (
                final
                if isinstance(final, TensorView)
                else views.full(self._editor, [], 0, final.dtype)
            )
            puts.append(Put(place := memory.new(tensor), scalar, tensor))
            memory.settle(tensor, place)
            fetches += [] if is_tensor else [Fetch(scalar, place, tensor)]
        memory.add(
            KernelLoop(
                tuple(self._before.steps), repeat, tuple(puts), private, tensors, policy.ranges.most
            ),
            *fetches,
        )

    def _most(self, allocation: Allocation) -> Scalar:
        """The elements that each thread needs for an array of its own."""
        assert self.kernel is not None
        if length := self._policy.private_length(allocation.shape, self.kernel):
            return length
        raise _Unfit(f"each turn needs the array {allocation.name}, which may be large")

    def _enter(self, loop: flow.Loop, in_kernel: bool) -> dict[flow.Carry, Location]:
        """The memory of each carried tensor, with its first values."""
        memory, places = self._memory, {}
        owned, resized = memory.scopes[-1].owned, {carry.inner for carry in loop.carries}
        for carry in loop.carries:
            inner, initial = carry.inner, carry.initial
            if not isinstance(inner, TensorView) or (in_kernel and inner.ndim == 0):
                continue
            assert isinstance(initial, TensorView)
            if not resized.isdisjoint(inner.shape):
                places[carry] = memory.new(inner)
                memory.swap(places[carry].allocation, memory.copy(initial).allocation)
            else:
                is_swapped = not in_kernel and not self._versions.is_updated(carry)
                places[carry] = memory.take(initial, whole=is_swapped)
            owned.discard(places[carry].allocation)
        owned.update(place.allocation for place in places.values())
        return places

    def _repeat(
        self, loop: flow.Loop, places: Mapping[flow.Carry, Location], objection: str | None
    ) -> Repeat:
        memory, obstacle = self._memory, self._policy.obstacle(loop)
        scalars = [carry for carry in loop.carries if carry not in places]
        initial = [self._held(self._scalar(carry.initial)) for carry in scalars]
        inner = [self._named(carry.inner) for carry in scalars]
        for carry, place in places.items():
            memory.settle(_tensor(carry.inner), place)
        with memory.inside(OpenBody({place.allocation for place in places.values()})) as body:
            self._flow(loop.body)
            following = [self._held(self._scalar(carry.next)) for carry in scalars]
            count = len(body.steps)
            pairs = [(_tensor(carry.next), place) for carry, place in places.items()]
            memory.deliver(pairs, may_swap=not self.kernel)
            if len(body.steps) > count and obstacle is None:
                obstacle = "an update cannot be made in place"
                if self.kernel:
                    raise _Unfit(obstacle)
        for carry, place in places.items():
            final = _tensor(carry.final)
            is_resized = final.shape != _tensor(carry.inner).shape
            memory.settle(
                final,
                Location(place.allocation, final.shape, dense(final.shape))
                if is_resized
                else place,
            )
        finals = [self._named(carry.final) for carry in scalars]
        carried = tuple(map(Carried, inner, initial, following, finals))
        given = dict(
            zip(
                [*filter(None, [loop.counter]), *(c.inner for c in loop.carries)],
                loop.names,
                strict=False,
            )
        )
        names = {
            self._named(v): name
            for v, name in given.items()
            if isinstance(v, Scalar) or v in memory.scalars
        }
        repeat = Repeat(
            loop.counter,
            loop.start,
            loop.stop,
            carried,
            tuple(body.steps),
            loop.where,
            objection,
            obstacle,
            names,
        )
        if self.kernel:
            reads, repeat = forward_elements(repeat, self._storage, self._variable)
            memory.add(*reads)
        return repeat

    def _named(self, given: Value) -> Scalar:
        """The variable for a scalar that a statement gives or, in a kernel, a tensor of rank 0."""
        if isinstance(given, Scalar):
            return given
        return self._memory.scalars.setdefault(given, self._variable(given.dtype))

    # Branches

    def _branch(self, branch: flow.Branch) -> None:
        memory, time = self._memory, self._liveness.time
        condition = self._held(branch.condition)
        tensors = [
            choice
            for choice in branch.choices
            if isinstance(choice.final, TensorView) and (choice.final.ndim or not self.kernel)
        ]
        scalars = [choice for choice in branch.choices if choice not in tensors]
        second = range(time[branch.otherwise[0]], time[branch.otherwise[-1]] + 2)
        arms, given, found = [], [], []
        for side, (body, skipped) in enumerate(
            ((branch.then, second), (branch.otherwise, range(0))), 1
        ):
            first = next(s.section for s in body if isinstance(s, flow.Compute))
            arm = OpenBody(set(memory.scopes[-1].owned), first_section=first, skipped=skipped)
            with memory.inside(arm):
                self._flow(body)
                given.append([self._held(self._scalar(choice[side])) for choice in scalars])
                found.append([memory.locate_distinct(_tensor(choice[side])) for choice in tensors])
            arms.append(arm)

        apart = []
        for choice, ours, theirs in zip(tensors, *found, strict=True):
            if ours and theirs and is_same_place(ours, theirs):
                memory.settle(_tensor(choice.final), ours)
            else:
                apart.append((choice, memory.new(_tensor(choice.final))))
        for side, arm in enumerate(arms, 1):
            with memory.inside(arm):
                pairs = [(_tensor(choice[side]), place) for choice, place in apart]
                memory.deliver(pairs, may_swap=not self.kernel)
        for choice, place in apart:
            memory.settle(_tensor(choice.final), place)
        chosen = tuple(map(Chosen, [self._named(choice.final) for choice in scalars], *given))
        memory.add(Choose(condition, chosen, tuple(arms[0].steps), tuple(arms[1].steps)))


def _tensor(value: Value) -> TensorView:
    assert isinstance(value, TensorView)
    return value
