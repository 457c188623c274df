"""A fusion as the text of a cache key."""

from __future__ import annotations

from collections.abc import Iterable

from fuser.dtypes import DataType
from fuser.graphs import postorder
from fuser.ir import flow, nodes
from fuser.ir.domains import IterDomain, Resize, Split, Transform
from fuser.ir.nodes import Fusion, TensorView, Value
from fuser.ir.rewrite import consumed, produced
from fuser.ir.scalars import Scalar, ScalarOp, operands_of


def fingerprint(fusion: Fusion) -> str:
    """Text that differs between any two fusions whose plans could differ, messages included."""
    lines: list[str] = []
    numbers: dict[Scalar | TensorView, int] = {}

    def number(value: Value) -> int:
        if value not in numbers:
            assert isinstance(value, Scalar)
            for node in postorder(
                [value], lambda s: [o for o in operands_of(s) if o not in numbers]
            ):
                if isinstance(node, ScalarOp):
                    record(node, (node.dtype.value, node.op, [numbers[o] for o in node.operands]))
                else:
                    record(node, node)
        return numbers[value]

    def record(value: Value, description: object) -> None:
        numbers[value] = len(lines)
        lines.append(repr(description))

    def axes(*of: IterDomain) -> list[object]:
        return [(axis.name, axis.kind.value, number(axis.extent)) for axis in of]

    def transform(step: Transform) -> object:
        if isinstance(step, Resize):
            return "resize", axes(step.source, step.result), number(step.start), number(step.step)
        if isinstance(step, Split):
            return "split", axes(step.source, step.outer, step.inner)
        return "merge", axes(step.outer, step.inner, step.result)

    def shapes(results: Iterable[tuple[DataType, tuple[Scalar, ...]]]) -> list[object]:
        return [(dtype.value, [*map(number, shape)]) for dtype, shape in results]

    for tensor in fusion.tensors():
        op, domain = tensor.op, tensor.domain
        description = (
            tensor.name,
            tensor.dtype.value,
            (op.name, op.attributes, shapes(op.results), op.index, op.names, op.aliases)
            if isinstance(op, nodes.Call)
            else op,
            [*map(number, tensor.operands)],
            axes(*domain.root),
            [*map(transform, domain.transforms)],
            None if domain.logical == domain.root else axes(*domain.logical),
            *tensor.where,
        )
        record(tensor, description)
    interface = (
        [*map(number, fusion.inputs)],
        [(number(r.tensor), r.stride_order, r.may_view) for r in fusion.results],
        [(number(w.tensor), number(w.target)) for w in fusion.writes],
        [(number(c.condition), c.message, [*map(number, c.values)]) for c in fusion.checks],
        [(number(g.condition), g.reason) for g in fusion.guards],
        flow.map_values(fusion.flow, number),
        fusion.sections,
    )
    directed: list[object] = []
    if given := fusion.directions:
        directed += given.is_plain, given.scripts
        for each in given.tensors:
            made = [*each.root, *(axis for step in each.transforms for axis in produced(step))]
            steps = [
                ([*map(made.index, consumed(step))], axes(*produced(step)))
                for step in each.transforms
            ]
            leaves = each.leaves and [(made.index(leaf.axis), leaf.kind) for leaf in each.leaves]
            marks = [(axis in each.counted, axis is each.block) for axis in made]
            directed += each.tensor, steps, leaves, marks, each.place, each.shares
    return "\n".join([*lines, repr(interface), *map(repr, directed)])
