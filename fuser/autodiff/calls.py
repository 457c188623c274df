"""The derivatives of library calls, and of custom ops, which bring their own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from fuser.autodiff import factored
from fuser.autodiff.draft import Draft, axes_like
from fuser.autodiff.gradients import Gradients, Patch
from fuser.autodiff.rules import refuse, summed_to
from fuser.autodiff.steps import Bind, steps_of
from fuser.ir import composites, flow, library, lookups, nodes, sizes, views
from fuser.ir.nodes import Fusion, TensorView, Value
from fuser.ir.reshape import reshape
from fuser.ir.rewrite import rewrite
from fuser.ir.scalars import Scalar, ScalarInput, Size, Variable, rewriter

# Takes a call, the values of its rule and the operands that need gradients. It gives a fusion from
# those values to the gradients. They are the results' gradients, the results and the operands.
Supplier = Callable[[nodes.Call, Sequence[Value], Sequence[int]], Fusion]
SUPPLIED: dict[str, Supplier] = {}


def call(gradients: Gradients, results: Mapping[int, TensorView]) -> None:
    """`results` are by number. One that nothing reads may be missing."""
    b, (first, *_) = gradients.b, results.values()
    op = first.op
    assert isinstance(op, nodes.Call)
    if op.name in SUPPLIED:
        _custom(gradients, op, first.operands, results)
    elif op.name in _LIBRARY:
        last = len(op.results) - 1
        if last in results and results[last] in gradients:
            g, y = gradients.take(results[last]), composites.widened(b, results[last])
            _LIBRARY[op.name](gradients, g, y, *first.producers, **dict(op.attributes))
    else:
        refuse(b, f"{op.name} has no derivative. Give it one with `@{op.name}.derivative`")
    for result in results.values():
        gradients.take_parts(result)


def _swapped(b: Draft, x: TensorView) -> TensorView:
    return views.permute(b, x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def _rows(b: Draft, x: TensorView) -> TensorView:
    return reshape(b, x, [sizes.product(x.shape[:-1]), x.shape[-1]])


def _product(b: Draft, x: TensorView, y: TensorView) -> TensorView:
    """Of matrices. Where a column meets a row, or two vectors meet, it fuses instead."""
    if x.logical[-1].is_broadcast and y.logical[-2].is_broadcast:
        return b.fit(
            value := (factored.of(b, x) * factored.of(b, b.with_rank(y, x.ndim))).value, value
        )
    return library.matmul(b, x, y)


def _matmul(
    gradients: Gradients, g: TensorView, _: TensorView, x: TensorView, y: TensorView
) -> None:
    b = gradients.b
    left, right = composites.widened(b, x), composites.widened(b, y)
    if y.ndim == 1:
        right, g = views.unsqueeze(b, right, [1]), views.unsqueeze(b, g, [g.ndim])
    if x.ndim == 1:
        left, g = views.unsqueeze(b, left, [0]), views.unsqueeze(b, g, [g.ndim - 1])
    batch = g.logical[:-2]
    if x in gradients.active:
        found = _product(
            b, g, b.with_rank(_swapped(b, right), g.ndim if y.ndim == 1 else right.ndim)
        )
        term = summed_to(b, found, [*batch, *left.logical[-2:]], left)
        gradients.add(x, term.without_axes([0] * (x.ndim == 1)))
    if y in gradients.active:
        if right.ndim == 2 and batch:
            left, g, batch = _rows(b, left), _rows(b, g), ()
        found = _product(b, b.with_rank(_swapped(b, left), g.ndim), g)
        term = summed_to(b, found, [*batch, *right.logical[-2:]], right)
        gradients.add(y, term.without_axes([1] * (y.ndim == 1)))


def _linear(
    gradients: Gradients,
    g: TensorView,
    _: TensorView,
    x: TensorView,
    weight: TensorView,
    *bias: TensorView,
) -> None:
    b = gradients.b
    gradients.add(x, b.fit(library.matmul(b, g, composites.widened(b, weight)), x))
    rows = _rows(b, composites.widened(b, x))
    gradients.add(weight, b.fit(_product(b, _swapped(b, _rows(b, g)), rows), weight))
    for each in bias:
        gradients.add(each, b.fit(b.reduce("sum", g, range(g.ndim - 1)), each))


def _sort(gradients: Gradients, g: TensorView, _: TensorView, x: TensorView, dim: int) -> None:
    b = gradients.b
    order = b.fit(library.argsort(b, x, dim), g)
    gradients.patch(x, Patch((), lambda old: lookups.scatter(b, old, order, g, dim, True, "sort")))


def _solve(
    gradients: Gradients, g: TensorView, x: TensorView, a: TensorView, y: TensorView
) -> None:
    """Its operands are matrices, with the same batch axes."""
    b = gradients.b
    of_y = library.solve(b, _swapped(b, a), g)
    gradients.add(y, b.fit(of_y, y))
    gradients.add(a, -factored.of(b, b.fit(_product(b, of_y, _swapped(b, x)), a)))


def _inv(gradients: Gradients, g: TensorView, inverse: TensorView, a: TensorView) -> None:
    b, turned = gradients.b, _swapped(gradients.b, inverse)
    found = library.matmul(b, library.matmul(b, turned, g), turned)
    gradients.add(a, -factored.of(b, b.fit(found, a)))


def _slogdet(gradients: Gradients, g: TensorView, _: TensorView, a: TensorView) -> None:
    b = gradients.b
    turned = b.fit(_swapped(b, library.of_matrix(b, "inv", a)), a)
    gradients.add(a, factored.of(b, g).with_axes([-2, -1]) * factored.of(b, turned))


def _cholesky(gradients: Gradients, g: TensorView, lower: TensorView, a: TensorView) -> None:
    """Only the lower triangle of `a` is read, so only that has a gradient."""
    b, upper = gradients.b, _swapped(gradients.b, lower)

    def halved(x: TensorView) -> TensorView:
        """The lower triangle, with half of the diagonal."""
        below = composites.tril(b, x, -1)
        return b.pointwise("mul", b.pointwise("add", composites.tril(b, x), below), 0.5)

    inner = halved(library.matmul(b, upper, composites.tril(b, g)))
    turned = library.solve(b, upper, _swapped(b, library.solve(b, upper, inner)))
    gradients.add(a, b.fit(halved(b.pointwise("add", turned, _swapped(b, turned))), a))


_LIBRARY: dict[str, Callable[..., None]] = {
    "matmul": _matmul,
    "linear": _linear,
    "numpy.sort": _sort,
    "numpy.solve": _solve,
    "numpy.inv": _inv,
    "numpy.slogdet": _slogdet,
    "numpy.cholesky": _cholesky,
}


def _custom(
    gradients: Gradients,
    op: nodes.Call,
    operands: Sequence[Value],
    known: Mapping[int, TensorView],
) -> None:
    b = gradients.b
    results = [
        known.get(n) or b.tensor(replace(op, index=n), dtype, operands, [*map(b.axis, shape)])
        for n, (dtype, shape) in enumerate(op.results)
    ]
    given = [b.cast(gradients.take(each), each.dtype) for each in results]
    wanted = [number for number, operand in enumerate(operands) if operand in gradients.active]
    values = [*given, *results, *operands]
    found = _inlined(b, SUPPLIED[op.name](op, values, wanted), values)
    for number, gradient in zip(wanted, found, strict=True):
        operand = operands[number]
        if gradient.ndim != len(axes_like(operand)) or not gradient.dtype.is_float:
            refuse(
                b,
                f"the derivative of {op.name} gives {gradient.dtype.value} of rank {gradient.ndim} "
                f"for operand {number}, which is a float of rank {len(axes_like(operand))}",
            )
        axes = dict(enumerate(axes_like(operand)))
        for dim, axis in axes.items():
            message = (
                f"the derivative of {op.name} has size {{0}} on axis {dim} of operand {number}"
            )
            ours, theirs = gradient.shape[dim], axis.extent
            b.require(sizes.equal(ours, theirs), f"{message}, which has {{1}}.", ours, theirs)
        gradients.add(operand, b.fit(b.cast(gradient, operand.dtype.widened), operand))


def _inlined(b: Draft, fusion: Fusion, values: Sequence[Value]) -> list[TensorView]:
    def renamed(scalar: Scalar) -> Scalar:
        if isinstance(scalar, Size):
            return axes_like(values[scalar.position])[scalar.axis].extent
        if isinstance(scalar, ScalarInput):
            number = values[scalar.position]
            assert isinstance(number, Scalar)
            return number
        return b.variable(scalar.dtype) if isinstance(scalar, Variable) else scalar

    rule = rewriter(renamed)
    fusion = rewrite(fusion, scalar=rule)
    for check in fusion.checks:
        moved = nodes.Check(rule(check.condition), check.message, tuple(map(rule, check.values)))
        b.add(flow.Require(moved, b.where()))
    for own, value in zip(fusion.inputs, values, strict=True):
        if isinstance(own, TensorView):
            b.add(Bind(own, b.tensor(nodes.Expand(), own.dtype, [value], b.like(own.logical))))
    b.add(*steps_of(fusion))
    return [result.tensor for result in fusion.results]
