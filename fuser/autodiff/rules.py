"""How each kind of op hands the gradient of its result on to its operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

from fuser.autodiff import factored, windows
from fuser.autodiff.draft import Draft
from fuser.autodiff.factored import Factored
from fuser.autodiff.gradients import Gradients, Patch, spread
from fuser.autodiff.steps import views_between
from fuser.dtypes import DataType
from fuser.errors import NoDerivativeError
from fuser.ir import composites, control, flow, lookups, nodes, sizes, views
from fuser.ir.domains import AxisKind, IterDomain
from fuser.ir.nodes import TensorView, Value
from fuser.ir.reshape import reshape
from fuser.ir.rewrite import structure
from fuser.ir.scalars import ONE, ZERO, Scalar, ScalarOp
from fuser.ir.sizes import compute
from fuser.ops.table import OPS


def refuse(b: Draft, cause: str) -> NoReturn:
    raise NoDerivativeError(f"{b.where()}: {cause}.")


def refuse_complex(gradients: Gradients, values: Sequence[Value]) -> None:
    if any(value.dtype.is_complex and value in gradients.active for value in values):
        refuse(gradients.b, "a complex value has no derivative. Work with its parts as real arrays")


def pointwise(gradients: Gradients, result: TensorView | ScalarOp) -> None:
    b, operands = gradients.b, result.operands
    name = result.op if isinstance(result, ScalarOp) else getattr(result.op, "name", "")
    rule, g = OPS[name].derivative, gradients.take_product(result)
    assert rule is not None
    if name == "masked_mul":
        b.masked.add(operands[0])
    found = rule(g, *(factored.of(b, value) for value in (result, *operands)))
    axes = result.root if isinstance(result, TensorView) else ()
    for operand, term in zip(operands, found if operands[1:] else [found], strict=True):
        if term is not None and operand in gradients.active:
            term = term.summed_to(axes, operand)
            if term.dtype is not operand.dtype.widened:
                term = b.cast(term.value, operand.dtype.widened)
            gradients.add(operand, term)


def view(gradients: Gradients, tensor: TensorView, in_loop: bool) -> None:
    """In a loop, what a view leaves out must cost nothing, so its gradient becomes a patch."""
    (source,) = tensor.producers
    if in_loop:
        parts = gradients.take_parts(tensor)
        for patch in parts.patches:
            gradients.patch(source, patch._replace(views=(tensor, *patch.views)))
        if not parts.terms:
            return
        g = factored.total(parts.terms)
    else:
        g = gradients.take_product(tensor)
    if tensor.op == nodes.View("broadcast"):
        new = [dim for dim, axis in enumerate(tensor.logical) if axis not in tensor.root]
        gradients.add(source, g.without_axes(new))
    elif in_loop and (windows.is_small(tensor) or _is_element(tensor)):
        gradients.patch(source, Patch.adding(tensor, g))
    elif in_loop and windows.is_window(tensor):
        gradients.add_window(source, tensor, g)
    else:
        gradients.add(source, spread(tensor, g))


def _is_element(view: TensorView) -> bool:
    """Written with rank 0, an element can pass from one turn to the next in a register."""
    (source,) = view.producers
    return not view.ndim and isinstance(source.op, nodes.View) and windows.is_small(source)


def update(gradients: Gradients, s: flow.Update) -> None:
    b, g, chain = gradients.b, gradients.take(s.result), views_between(s.base, s.target)
    g = b.fit(g, s.base)
    part = factored.of(b, windows.read(b, g, chain))
    if added := _added_to(s, chain):
        # The old values are still there, so their gradient stays as it is.
        sign, operand = added
        gradients.add(s.base, g)
        if operand in gradients.active:
            gradients.add(operand, (part * sign).summed_to(s.target.logical, operand))
        return
    gradients.add(s.values, part)
    if s.base not in gradients.active:
        return
    if any(map(windows.is_small, chain)):
        zero = b.constant(0, g.dtype)
        gradients.add(s.base, windows.changed(b, g, chain, lambda old: b.fit(zero, old)))
        return
    written = b.fit(b.constant(True, DataType.Bool), s.target)
    for each in reversed(chain):
        written = windows.transposed(b, each, written)
    kept = factored.of(b, b.pointwise("logical_not", written))
    gradients.add(s.base, factored.of(b, g).only(kept))


def _added_to(s: flow.Update, chain: Sequence[TensorView]) -> tuple[float, Value] | None:
    """The sign and the operand, if it is a `+=` or a `-=`."""
    values = s.values
    if isinstance(values.op, nodes.Expand) and values.producers:
        (values,) = values.producers
    sign = {nodes.Pointwise("add"): 1.0, nodes.Pointwise("sub"): -1.0}.get(values.op)  # type: ignore[arg-type]
    if sign is None:
        return None
    old, operand = values.operands
    for view in reversed(chain):
        if not isinstance(old, TensorView) or structure(old) != structure(view):
            return None
        old = old.operands[0]
    return (sign, operand) if old is s.base else None


def expand(gradients: Gradients, tensor: TensorView) -> None:
    (source,) = tensor.operands
    gradients.add(source, gradients.take_product(tensor).summed_to(tensor.root, source))


def collapse(gradients: Gradients, tensor: TensorView) -> None:
    gradients.add(tensor.operands[0], gradients.take(tensor))


def pad(gradients: Gradients, tensor: TensorView) -> None:
    b, g, (source, filler) = gradients.b, gradients.take(tensor), tensor.operands
    gradients.add(source, windows.transposed(b, tensor, g))
    if filler in gradients.active:
        domain, inside = tensor.domain, b.fit(b.constant(False, DataType.Bool), source)
        operands: list[Value] = [inside, b.constant(True, DataType.Bool)]
        is_filled = b.tensor(
            tensor.op, DataType.Bool, operands, domain.root, domain.transforms, domain.logical
        )
        filled = factored.of(b, g).only(factored.of(b, is_filled))
        gradients.add(filler, filled.summed_to(tensor.logical, filler))


def cat(gradients: Gradients, tensor: TensorView) -> None:
    assert isinstance(tensor.op, nodes.Cat)
    b, g, dim, start = gradients.b, gradients.take(tensor), tensor.op.dim, ZERO
    for piece in tensor.producers:
        length = piece.shape[dim]
        part = views.resized(b, nodes.View("slice"), [g], g, {dim: (start, ONE, length)})
        gradients.add(piece, b.fit(part, piece))
        start = length if start is ZERO else compute("add", start, length)


def _merged(b: Draft, x: TensorView, dims: Sequence[int], at: int) -> TensorView:
    """With these axes as one, which takes the place `at` among the others."""
    others = [dim for dim in range(x.ndim) if dim not in dims]
    moved = views.permute(b, x, [*others[:at], *dims, *others[at:]])
    shape = [x.shape[dim] for dim in others]
    return reshape(b, moved, [*shape[:at], sizes.product(x.shape[d] for d in dims), *shape[at:]])


def gather(gradients: Gradients, tensor: TensorView) -> None:
    assert isinstance(tensor.op, nodes.Gather)
    b, g, dim = gradients.b, gradients.take(tensor), tensor.op.dim
    source, index = tensor.producers
    index, name = b.fit(index, tensor), tensor.op.name
    others = [(d, axis) for d, axis in enumerate(source.logical) if d != dim]
    # All that was read along an axis that stretched goes to one place, as if by repeated indices.
    single = [d for d, axis in others if axis.is_broadcast and not tensor.root[d].is_broadcast]
    if single:
        at = dim - sum(d < dim for d in single)
        g, index = (
            views.unsqueeze(b, _merged(b, x, sorted([dim, *single]), at), single)
            for x in (g, index)
        )
    doubtful = {
        d: tensor.root[d]
        for d, axis in others
        if axis.kind is AxisKind.SYMBOLIC and axis.extent is not tensor.root[d].extent
    }

    def added(old: TensorView) -> TensorView:
        return lookups.scatter(b, old, index, g, dim, True, name)

    if not doubtful:
        gradients.patch(source, Patch((), added))
        return
    zeros = b.stretch(b.fit(b.constant(0, g.dtype), source), source.ndim, doubtful)
    gradients.add(source, factored.of(b, added(zeros)).summed_to(zeros.logical, source))


def scatter(gradients: Gradients, tensor: TensorView) -> None:
    op = tensor.op
    assert isinstance(op, nodes.Scatter)
    b, g, (base, index, values) = gradients.b, gradients.take(tensor), tensor.producers

    def picked(x: TensorView) -> TensorView:
        return b.fit(lookups.gather(b, x, index, op.dim), values)

    if values in gradients.active:
        own = factored.of(b, picked(g))
        if not op.accumulate:
            places = b.fit(composites.positions(b, index, op.dim), index)
            last = lookups.scatter(b, b.fit(ZERO, base), index, places, op.dim, False, op.name)
            own = own.only(factored.of(b, b.pointwise("eq", picked(last), places)))
        gradients.add(values, own)
    if base in gradients.active:
        zero = b.constant(0, g.dtype)
        cleared = g if op.accumulate else lookups.scatter(b, g, index, zero, op.dim, False, op.name)
        gradients.add(base, cleared)


def _is_chosen(b: Draft, x: TensorView, best: TensorView) -> TensorView:
    return b.pointwise("logical_or", b.pointwise("eq", x, best), b.pointwise("isnan", x))


def _before(b: Draft, x: TensorView, dim: int) -> TensorView:
    """The product of all earlier elements."""
    shifted = views.resized(
        b,
        nodes.Pad(),
        [x, b.constant(1, x.dtype)],
        x,
        {dim: (compute("sub", 0, 1), ONE, x.shape[dim])},
    )
    return b.scan("prod", shifted, dim)


def reduce(gradients: Gradients, tensor: TensorView) -> None:
    assert isinstance(tensor.op, nodes.Reduce)
    b, name, (source,) = gradients.b, tensor.op.name, tensor.producers
    dims = [dim for dim, axis in enumerate(tensor.root) if axis.is_reduction]
    g, x = gradients.take_product(tensor).with_axes(dims), composites.widened(b, source)
    if name == "prod":
        # A quotient would be wrong at 0, and so would its own gradient.
        order = [*(dim for dim in range(x.ndim) if dim not in dims), *dims]
        rows = _merged(b, x, dims, last := x.ndim - len(dims))
        after = composites.flip(b, _before(b, composites.flip(b, rows, [last]), last), [last])
        others = b.pointwise("mul", _before(b, rows, last), after)
        others = reshape(b, others, [x.shape[dim] for dim in order])
        g *= factored.of(b, views.permute(b, others, [*map(order.index, range(x.ndim))]))
    elif name != "sum":
        # Not the result itself: it may be stored, and `x` computed anew with other last bits.
        best = b.reduce(name, b.pointwise("stop_gradient", x), dims, keepdim=True)
        is_chosen = _is_chosen(b, x, best)
        count = b.reduce("sum", b.cast(is_chosen, x.dtype), dims, keepdim=True)
        g = (g / factored.of(b, count)).only(factored.of(b, is_chosen))
    gradients.add(source, g)


def scan(gradients: Gradients, tensor: TensorView) -> None:
    assert isinstance(tensor.op, nodes.Scan)
    b, g, (source,) = gradients.b, gradients.take(tensor), tensor.producers
    name, dim, x = tensor.op.name, tensor.op.dim, composites.widened(b, source)
    if name == "sum":
        later = composites.flip(b, b.scan("sum", composites.flip(b, g, [dim]), dim), [dim])
        b.masked.update([later] * (g in b.masked))
        gradients.add(source, later)
    elif name == "prod":
        later, before = _discounted(b, g, x, dim), _before(b, x, dim)
        # No result follows what comes after a zero, even where its own gradient is NaN.
        counts = b.pointwise("ne", before, 0), b.pointwise("isfinite", later)
        later = b.pointwise("where", b.pointwise("logical_or", *counts), later, 0)
        b.masked.update([later] * (g in b.masked))
        gradients.add(source, factored.of(b, later) * factored.of(b, before))
    else:
        is_chosen = _is_chosen(b, x, b.scan(name, b.pointwise("stop_gradient", x), dim))
        places = b.pointwise("where", is_chosen, composites.positions(b, x, dim), 0)
        index = b.scan("max", b.fit(places, x), dim)
        patch = Patch((), lambda old: lookups.scatter(b, old, index, g, dim, True, f"cum{name}"))
        gradients.patch(source, patch)


def _discounted(b: Draft, g: TensorView, x: TensorView, dim: int) -> TensorView:
    """`r[i] = g[i] + x[i + 1] * r[i + 1]`, which takes no division and so holds at 0."""
    size, times = x.shape[dim], "masked_mul" if g in b.masked else "mul"

    def turn(count: Scalar, carried: list[Value]) -> list[Value]:
        (r,) = carried
        assert isinstance(r, TensorView)
        later = compute("sub", size, count)
        part = views.element(b, r, dim, compute("sub", later, 1))
        handed = b.pointwise(times, *(views.element(b, each, dim, later) for each in (r, x)))
        return [control.update(b, r, part, b.pointwise("add", part, handed))]

    (result,) = control.counted_loop(b, (1, size, 1), turn, [g])
    assert isinstance(result, TensorView)
    return result


def summed_to(b: Draft, g: TensorView, axes: Sequence[IterDomain], x: TensorView) -> Factored:
    """The gradient of `x`, whose leading axes a call has added or stretched to these."""
    wide = b.with_rank(x, len(axes))
    g = b.stretch(g, len(axes), dict(enumerate(axes)))
    return factored.of(b, g).summed_to(axes, wide).without_axes(range(len(axes) - x.ndim))
