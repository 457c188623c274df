"""The transposes of views and pads, and writes through a chain of views."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fuser.autodiff.draft import Draft
from fuser.ir import composites, control, nodes, views
from fuser.ir.domains import IterDomain, Merge, Resize, Split, Transform
from fuser.ir.nodes import TensorView
from fuser.ir.reshape import reshape
from fuser.ir.scalars import ONE, ZERO, Constant, Scalar, ScalarOp, walk
from fuser.ir.sizes import compute, known, times

Change = Callable[[TensorView], TensorView]
_OPPOSITES = {"squeeze": "broadcast", "broadcast": "squeeze"}


def _resizes(view: TensorView) -> list[Resize]:
    steps = () if view.op == nodes.RESHAPE else view.domain.transforms
    return [step for step in steps if isinstance(step, Resize)]


def is_window(view: TensorView) -> bool:
    return bool(_resizes(view))


def is_small(view: TensorView) -> bool:
    """Whether it may leave out most of its operand, so that work on all of that would be waste."""

    def unknowns(*sizes: Scalar) -> set[Scalar]:
        return {s for s in walk(sizes) if not isinstance(s, Constant | ScalarOp)}

    for step in _resizes(view):
        whole, part = known(step.source.extent), known(step.result.extent)
        if part is not None and (whole is None or part == 1 or 2 * part < whole):
            return True
        if step.start is ZERO and step.result.extent is not step.source.extent:
            # As in `x[:3]`.
            extent = step.result.extent
            if isinstance(extent, ScalarOp) and any(map(known, extent.operands)):
                return extent.op == "minimum"
        if known(step.step) not in (1, -1):
            return True
        if not unknowns(step.start, step.result.extent) <= unknowns(step.source.extent):
            return True
    return False


def transposed(b: Draft, view: TensorView, g: TensorView) -> TensorView:
    """What is `g` where the view or the pad sees its operand, and 0 elsewhere."""
    g = b.fit(g, view)
    if not (resizes := _resizes(view)):
        return b.fit(_rearranged(b, view, g), view.producers[0])
    windows = {}
    for step in resizes:
        dim, start, stride = view.root.index(step.source), step.start, step.step
        if (fixed := known(stride)) is not None and fixed < 0:
            g, stride = composites.flip(b, g, [dim]), compute("sub", 0, stride)
            start = compute("sub", start, times(compute("sub", step.result.extent, 1), stride))
        if stride is not ONE:
            g = _spaced(b, g, dim, stride, step.source.extent)
        if start is not ZERO or g.shape[dim] is not step.source.extent:
            windows[dim] = compute("sub", 0, start), ONE, step.source.extent
    padded = views.resized(b, nodes.Pad(), [g, b.constant(0, g.dtype)], g, windows)
    return b.fit(padded, view.producers[0])


def _spaced(b: Draft, g: TensorView, dim: int, stride: Scalar, most: Scalar) -> TensorView:
    """With zeros after each element, so that the next is `stride` further on."""
    if (known(stride) or 2**62) > 64:
        stride = compute("minimum", stride, compute("maximum", most, 1))
    column = views.unsqueeze(b, g, [dim + 1])
    padded = views.resized(
        b, nodes.Pad(), [column, b.constant(0, g.dtype)], column, {dim + 1: (ZERO, ONE, stride)}
    )
    return reshape(b, padded, [*g.shape[:dim], times(g.shape[dim], stride), *g.shape[dim + 1 :]])


def _rearranged(b: Draft, view: TensorView, g: TensorView) -> TensorView:
    """Undo a view that sees each element once."""
    assert isinstance(view.op, nodes.View | nodes.Pad)
    transforms: list[Transform] = []
    made: set[IterDomain] = set(view.logical)
    for step in reversed(view.domain.transforms):
        if isinstance(step, Merge):
            transforms.append(Split(step.result, step.outer, step.inner))
            made |= {step.outer, step.inner}
        elif isinstance(step, Split):
            transforms.append(Merge(step.outer, step.inner, step.source))
            made.add(step.source)
        else:
            transforms.append(Resize(step.result, step.source, ZERO, ONE))
            made.add(step.source)
    logical = [axis if axis in made else b.axis(ONE) for axis in view.root]
    name = view.op.name if isinstance(view.op, nodes.View) else "reshape"
    op = nodes.View(_OPPOSITES.get(name, name))
    return b.tensor(op, g.dtype, [g], view.logical, transforms, logical)


def read(b: Draft, x: TensorView, chain: Sequence[TensorView]) -> TensorView:
    for view in chain:
        x = b.replay(view, x)
    return x


def changed(b: Draft, x: TensorView, chain: Sequence[TensorView], change: Change) -> TensorView:
    """`x`, with what `change` makes of the part that these views see. It costs only that part."""
    if not chain:
        return change(x)
    # Strides may not express a reshape, so it cannot be written through.
    count = next((n for n, view in enumerate(chain) if view.op == nodes.RESHAPE), len(chain))
    if not any(map(_resizes, chain[:count])):
        return transposed(b, chain[0], changed(b, b.replay(chain[0], x), chain[1:], change))
    part = read(b, x, chain[:count])
    result = control.update(b, x, part, b.fit(changed(b, part, chain[count:], change), part))
    b.masked.add(result)
    return result
