"""Rebuilding a fusion with some of its nodes changed. Names survive."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from fuser.graphs import postorder
from fuser.ir.domains import Domain, IterDomain, Merge, Resize, Split, Transform
from fuser.ir.flow import map_values
from fuser.ir.nodes import Call, Expand, Fusion, Input, Result, TensorView, Value, View, Write
from fuser.ir.scalars import Scalar, ScalarInput, Size, walk

ScalarRule = Callable[[Scalar], Scalar]


def consumed(step: Transform) -> tuple[IterDomain, ...]:
    return (step.outer, step.inner) if isinstance(step, Merge) else (step.source,)


def produced(step: Transform) -> tuple[IterDomain, ...]:
    return (step.outer, step.inner) if isinstance(step, Split) else (step.result,)


def axes_of(tensor: TensorView) -> list[IterDomain]:
    """Each axis of the tensor's domain, once, from root to logical."""
    domain = tensor.domain
    if not domain.transforms and domain.logical == domain.root:
        return list(domain.root)
    made = [axis for step in domain.transforms for axis in produced(step)]
    return list(dict.fromkeys([*domain.root, *made, *domain.logical]))


def structure(tensor: TensorView) -> object:
    """All of a tensor but its operands, its names and its line."""
    number = {axis: place for place, axis in enumerate(axes_of(tensor))}
    transforms = tuple(
        (
            tuple(number[axis] for axis in consumed(step)),
            tuple(number[axis] for axis in produced(step)),
            (step.start, step.step) if isinstance(step, Resize) else None,
        )
        for step in tensor.domain.transforms
    )
    return (
        tensor.op,
        # Attributes such as 0.0 and -0.0, or 1 and True, compare equal.
        repr(tensor.op.attributes) if isinstance(tensor.op, Call) else None,
        tensor.dtype,
        tuple((axis.kind, axis.extent) for axis in number),
        transforms,
        tuple(number[axis] for axis in tensor.logical),
    )


def are_alike(first: TensorView, second: TensorView) -> bool:
    """Whether the two are computed in the same way from the same values."""

    def operands(pair: tuple[Value, Value]) -> Iterable[tuple[Value, Value]]:
        a, b = pair
        if a is b or not isinstance(a, TensorView) or not isinstance(b, TensorView):
            return ()
        return zip(a.operands, b.operands, strict=False)

    start: tuple[Value, Value] = first, second
    return all(
        a is b
        or (
            isinstance(a, TensorView)
            and isinstance(b, TensorView)
            and (structure(a), len(a.operands)) == (structure(b), len(b.operands))
        )
        for a, b in postorder([start], operands)
    )


def unused_names(fusion: Fusion) -> tuple[Iterator[int], Iterator[int]]:
    """Names for new tensors, and for new axes."""
    tensors = fusion.tensors()
    last_tensor = max([len(fusion.sections) - 1, *(tensor.name for tensor in tensors)])
    last_axis = max((axis.name for tensor in tensors for axis in axes_of(tensor)), default=-1)
    return itertools.count(last_tensor + 1), itertools.count(last_axis + 1)


def unused_scalar_name(fusion: Fusion) -> int:
    """The least name above those of the inputs' sizes and the scalar inputs."""
    sizes = (n for x in fusion.inputs for n in (x.shape if isinstance(x, TensorView) else [x]))
    scalars = walk([*sizes, *(check.condition for check in fusion.checks)])
    return max((s.name + 1 for s in scalars if isinstance(s, Size | ScalarInput)), default=0)


def _same(scalar: Scalar) -> Scalar:
    return scalar


def map_domain(
    domain: Domain, axis: Callable[[IterDomain], IterDomain], scalar: ScalarRule = _same
) -> Domain:
    """Replace each axis, and each bound of a `Resize`."""
    if not domain.transforms and domain.logical == domain.root:
        axes = tuple(map(axis, domain.root))
        return domain if axes == domain.root else Domain(axes, (), axes)
    done: dict[IterDomain, IterDomain] = {}

    def new(old: IterDomain) -> IterDomain:
        return done.get(old) or done.setdefault(old, axis(old))

    def transform(step: Transform) -> Transform:
        if isinstance(step, Split):
            return Split(new(step.source), new(step.outer), new(step.inner))
        if isinstance(step, Merge):
            return Merge(new(step.outer), new(step.inner), new(step.result))
        return Resize(new(step.source), new(step.result), scalar(step.start), scalar(step.step))

    return Domain(
        tuple(map(new, domain.root)),
        tuple(map(transform, domain.transforms)),
        tuple(map(new, domain.logical)),
    )


def rewrite(
    fusion: Fusion,
    rule: Callable[[TensorView], TensorView] = lambda tensor: tensor,
    scalar: ScalarRule = _same,
) -> Fusion:
    """Apply `scalar` to each scalar of a tensor, then `rule` to the tensor, operands first.

    The flow follows, but checks and guards stay as they are. `rule` may return another tensor of
    equal value: outputs that shared no memory before still share none.
    """

    def resize(axis: IterDomain) -> IterDomain:
        extent = scalar(axis.extent)
        return axis if extent is axis.extent else IterDomain(axis.name, extent, axis.kind)

    rebuilt: dict[TensorView, TensorView] = {}
    image: dict[TensorView, TensorView] = {}
    for old in fusion.tensors():
        operands = tuple(image[v] if isinstance(v, TensorView) else scalar(v) for v in old.operands)
        domain = old.domain if scalar is _same else map_domain(old.domain, resize, scalar)
        op = old.op
        if isinstance(op, Call):
            op = replace(op, results=tuple((t, tuple(map(scalar, s))) for t, s in op.results))
        same = (operands, domain, op) == (old.operands, old.domain, old.op)
        rebuilt[old] = (
            old if same else TensorView(old.name, old.dtype, domain, op, operands, old.where)
        )
        image[old] = rule(rebuilt[old])

    outputs = _distinct_outputs(fusion, rebuilt, image)
    return replace(
        fusion,
        inputs=tuple(image[v] if isinstance(v, TensorView) else v for v in fusion.inputs),
        results=tuple(_result(result, outputs[result.tensor]) for result in fusion.results),
        writes=tuple(Write(outputs[write.tensor], image[write.target]) for write in fusion.writes),
        unused=tuple(dict.fromkeys(image[tensor] for tensor in fusion.unused)),
        flow=map_values(
            fusion.flow, lambda v: image[v] if isinstance(v, TensorView) else scalar(v)
        ),
    )


def _distinct_outputs(
    fusion: Fusion, rebuilt: dict[TensorView, TensorView], image: dict[TensorView, TensorView]
) -> dict[TensorView, TensorView]:
    """A call returns one array for one tensor, so outputs that have become one need copies."""
    olds = [*(r.tensor for r in fusion.results), *(w.tensor for w in fusion.writes)]
    outputs = {old: image[old] for old in olds if image[old].name == old.name}
    taken = set(outputs.values())
    for old in olds:
        if old not in outputs:
            new = image[old]
            if new in taken:
                axes = rebuilt[old].logical
                domain = Domain(axes, (), axes)
                new = TensorView(old.name, old.dtype, domain, View("copy"), (new,), old.where)
            outputs[old] = new
            taken.add(new)
    return outputs


def _result(old: Result, tensor: TensorView) -> Result:
    """Only what was a view of an input may be one now."""
    source = old.tensor
    while isinstance(source.op, View | Expand) and source.producers:
        (source,) = source.producers
    return replace(old, tensor=tensor, may_view=old.may_view and isinstance(source.op, Input))
