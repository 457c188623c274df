"""Which tensors each section must leave in memory, and until when each is needed.

A view, a constant or an iota is *free*: it gets no memory, and is worked out again wherever it is
read. Every other op is computed in its own section, and is stored if anything later needs it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from fuser.analysis.layout import is_view, view_chain
from fuser.graphs import postorder
from fuser.ir import flow
from fuser.ir.domains import Resize
from fuser.ir.nodes import Expand, Fusion, Given, Input, Iota, Scatter, TensorView, Value
from fuser.ir.scalars import Scalar, walk


def is_work(tensor: TensorView) -> bool:
    """Whether its section computes it. A scatter is a statement's to compute."""
    return not isinstance(tensor.op, Input | Given | Scatter | Expand | Iota) and not is_view(
        tensor
    )


def is_returned_in_place(fusion: Fusion, tensor: TensorView) -> TensorView | None:
    """The argument that stands for this result, since it is written there whole."""
    whole = (w.target for w in fusion.writes if w.tensor is tensor and not is_view(w.target))
    return next(whole, None)


def _scalars_in(fusion: Fusion) -> set[Scalar]:
    """All that anything reads."""
    values: list[Value] = []
    for tensor in fusion.tensors():
        values += (*tensor.operands, *tensor.shape)
        resizes = (step for step in tensor.domain.transforms if isinstance(step, Resize))
        values += (each for step in resizes for each in (step.start, step.step))
    for s in flow.statements(fusion.flow):
        finals = {carry.final for carry in s.carries} if isinstance(s, flow.Loop) else ()
        values += (value for value in flow.values_of(s) if value not in finals)
    return set(walk(value for value in values if isinstance(value, Scalar)))


class Liveness:
    """Time counts statements in the order that they are written. A body's end has a time too."""

    def __init__(self, fusion: Fusion) -> None:
        self._section_of = fusion.section_of
        self.sections: dict[int, list[TensorView]] = {}
        for tensor in fusion.without_dead_code().tensors():
            self.sections.setdefault(fusion.section_of[tensor], []).append(tensor)
        self.time: dict[flow.Statement, int] = {}
        self._now = 0
        # For the tensor that a chain of views starts from: each use of one of them, and its time.
        self._uses: dict[TensorView, list[tuple[TensorView, int]]] = {}
        # For each section, what the statement after it can compute straight into its place.
        self._deferred: dict[int, list[TensorView]] = {}
        self._scalars = _scalars_in(fusion)
        self._walk(fusion.flow, [])
        last = fusion.flow[-1]
        assert isinstance(last, flow.Compute)
        for result in fusion.results:
            if result.stride_order is not None or not is_returned_in_place(fusion, result.tensor):
                self._use([result.tensor])
        self._use(write.tensor for write in fusion.writes)
        if len(fusion.writes) == 1:
            self._deferred[last.section] = [fusion.writes[0].tensor]

    def _walk(self, program: flow.Flow, given: Iterable[Value]) -> None:
        for earlier, s in zip((None, *program), program, strict=False):
            self._now = self.time[s] = self._now + 1
            deferred = []
            match s:
                case flow.Compute():
                    self._use(self._taken_by(s.section))
                case flow.Item():
                    self._use([s.tensor])
                case flow.Update():
                    self._use([s.base, s.values])
                    deferred = [s.values]
                case flow.Scattered():
                    self._use(s.result.producers)
                    deferred = s.result.producers[1:]
                case flow.Loop():
                    self._use(carry.initial for carry in s.carries)
                    self._walk(s.body, (carry.next for carry in s.carries))
                case flow.Branch():
                    self._walk(s.then, (choice.then for choice in s.choices))
                    self._walk(s.otherwise, (choice.otherwise for choice in s.choices))
            if deferred and isinstance(earlier, flow.Compute):
                self._deferred[earlier.section] = deferred
            if isinstance(s, flow.Loop):
                for each in (each for each in s.body if isinstance(each, flow.Exit)):
                    self._use((carry.inner for carry in s.carries), self.time[each])
        self._now += 1
        self._use(given)

    def _taken_by(self, section: int) -> Iterator[TensorView]:
        for tensor in filter(is_work, self.sections.get(section, ())):
            for operand in tensor.producers:
                base = view_chain(operand)[0]
                if not is_work(base) or self._section_of[base] != section:
                    yield operand

    def _use(self, values: Iterable[Value], time: int | None = None) -> None:
        for value in values:
            if isinstance(value, TensorView):
                self._uses.setdefault(view_chain(value)[0], []).append((value, time or self._now))

    def is_used(self, value: Value) -> bool:
        """For what a loop gives."""
        return value in self._uses if isinstance(value, TensorView) else value in self._scalars

    def uses(self, base: TensorView) -> list[tuple[TensorView, int]]:
        return self._uses.get(base, [])

    def kept(self, section: int) -> list[TensorView]:
        """The tensors to store when the section is computed, operands first."""
        own = [tensor for tensor in self.sections.get(section, ()) if is_work(tensor)]
        deferred = [view_chain(tensor)[0] for tensor in self._deferred.get(section, ())]
        kept = {t for t in own if len(self.uses(t)) > deferred.count(t) or t.is_requirement}

        def behind(tensors: Iterable[TensorView], stops: set[TensorView]) -> set[TensorView]:
            def operands(t: TensorView) -> list[TensorView]:
                return [] if t in stops or self._section_of[t] != section else t.producers

            return set(postorder(tensors, operands))

        # What the two parts of the section have in common is computed once.
        first = set(filter(is_work, behind(kept, set()))) if deferred else set()
        kept |= behind(deferred, first) & first
        return [tensor for tensor in own if tensor in kept]
