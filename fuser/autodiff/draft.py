"""The builder of steps. What it builds is valid wherever the program that it follows is."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

from fuser.autodiff.steps import Step, gives, scalars_first
from fuser.dtypes import DataType
from fuser.ir import flow, nodes, views
from fuser.ir.builder import Builder
from fuser.ir.domains import Domain, IterDomain, Transform
from fuser.ir.nodes import Operation, TensorView, Value
from fuser.ir.order import Order, Scope
from fuser.ir.rewrite import structure
from fuser.ir.scalars import Scalar, Variable

# Above any name in a fusion. `emit` renames them all.
_FIRST_NAME = 10**9
_KEEP_ZEROS = (nodes.View, nodes.Expand, nodes.Collapse)


class _Listing(Order):
    """There are no sections, and a value is shared only within one list."""

    def __init__(self) -> None:
        super().__init__()
        self.known: list[dict[object, TensorView]] = [{}]

    def add(self, statement: Step) -> None:
        if not isinstance(statement, flow.Scattered):
            self.open[-1].flow.append(statement)  # type: ignore[arg-type]

    def end_section(self) -> None:
        pass

    def enter(self, scope: Scope) -> None:
        self.open.append(scope)
        self.known.append({})

    def leave(self) -> None:
        self.open.pop()
        self.known.pop()


class Draft(Builder):
    order: _Listing

    def __init__(self) -> None:
        super().__init__()
        self.order, self._names = _Listing(), itertools.count(_FIRST_NAME)
        # Gradients whose zeros may stand for no gradient at all. No NaN may spoil those.
        self.masked: set[Value] = set()
        # Sums that may have no terms.
        self.sums: set[Value] = set()
        # What a loop around its own must never store, for its size.
        self.bulky: set[Value] = set()

    @contextlib.contextmanager
    def listing(self) -> Iterator[list[Step]]:
        scope = Scope()
        self.order.enter(scope)
        try:
            yield scope.flow  # type: ignore[misc]
        finally:
            self.order.leave()

    def add(self, *steps: Step) -> None:
        for step in steps:
            self.order.add(step)

    def add_and_visit(
        self, steps: Sequence[Step], values: Collection[Value], visit: Callable[[Value], None]
    ) -> None:
        """Add the steps, and visit each value as soon as it is defined.

        A visit may define it anew. `prune` then drops the old definition.
        """
        own = {value for step in steps for value in gives(step)}
        for value in scalars_first(value for value in values if value not in own):
            visit(value)
        for step in steps:
            self.add(step)
            for value in gives(step):
                if value in values:
                    visit(value)

    def offer(self, steps: Iterable[Step]) -> None:
        """Let what follows use these, where it would build the same again."""
        known = self.order.known[-1]
        for step in steps:
            if isinstance(step, TensorView):
                known[structure(step), step.operands] = known[step.op, step.operands] = step

    def offered(self, name: str, *operands: Value) -> TensorView | None:
        return self.order.known[-1].get((nodes.Pointwise(name), operands))

    def check(self, condition: Scalar, message: str, *values: Scalar) -> None:
        pass

    def require(self, condition: Scalar, message: str, *values: Scalar) -> None:
        check = nodes.Check(condition, f"{self.where().as_format()}: {message}", values)
        self.add(flow.Require(check, self.where()))

    def variable(self, dtype: DataType) -> Scalar:
        return Variable(dtype, next(self._names))

    def given(self, dtype: DataType, axes: Sequence[IterDomain]) -> TensorView:
        name, domain = next(self._names), Domain(tuple(axes), (), tuple(axes))
        return TensorView(name, dtype, domain, nodes.Given(name), (), self.where())

    def tensor(
        self,
        op: Operation,
        dtype: DataType,
        operands: Sequence[Value],
        root: Sequence[IterDomain],
        transforms: Sequence[Transform] = (),
        logical: Sequence[IterDomain] | None = None,
    ) -> TensorView:
        domain = Domain(tuple(root), tuple(transforms), tuple(root if logical is None else logical))
        new = TensorView(next(self._names), dtype, domain, op, tuple(operands), self.where())
        tensor = self.order.known[-1].setdefault((structure(new), new.operands), new)
        if tensor is new:
            self.add(tensor)
        keeps = isinstance(op, _KEEP_ZEROS) or op in (nodes.Reduce("sum"), nodes.Pointwise("cast"))
        if isinstance(op, nodes.Pad | nodes.Scatter) or (keeps and operands[0] in self.masked):
            self.masked.add(tensor)
        return tensor

    def _count_op(self) -> None:
        """The limit is on what the user writes."""

    def replay(self, view: TensorView, x: TensorView) -> TensorView:
        """The same view of another tensor."""
        domain = view.domain
        return self.tensor(view.op, x.dtype, [x], domain.root, domain.transforms, domain.logical)

    def stretch(self, value: Value, rank: int, axes: Mapping[int, IterDomain]) -> TensorView:
        """A tensor of this rank, whose axes at these places are like these."""
        x = value if isinstance(value, TensorView) else views.full(self, [], value, value.dtype)
        x = self.with_rank(x, rank)
        x = views.as_broadcast(self, x, [d for d, axis in axes.items() if axis.is_broadcast], "")
        wanted = [axes.get(dim, axis) for dim, axis in enumerate(x.logical)]
        pairs = zip(wanted, x.logical, strict=True)
        if all((ours.extent, ours.kind) == (theirs.extent, theirs.kind) for ours, theirs in pairs):
            return x
        return self.tensor(nodes.Expand(), x.dtype, [x], self.like(wanted))

    def fit(self, value: Value, model: Value) -> TensorView:
        """A tensor of the model's shape."""
        axes = axes_like(model)
        if isinstance(value, Scalar):
            return self.tensor(nodes.Expand(), value.dtype, [value], self.like(axes))
        return self.stretch(value, len(axes), dict(enumerate(axes)))

    def fresh(self, x: TensorView) -> TensorView:
        """A copy that no other step is."""
        self.order.known[-1].pop((structure(copy := self.pointwise("set", x)), copy.operands))
        return copy

    def blank(self, dtype: DataType, axes: Sequence[IterDomain]) -> TensorView:
        return self.tensor(nodes.Blank(), dtype, [self.constant(0, dtype)], axes)


def axes_like(value: Value) -> tuple[IterDomain, ...]:
    return value.logical if isinstance(value, TensorView) else ()
