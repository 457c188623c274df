"""Turns the ops of one fusion into the IR."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from fuser.dtypes import DataType
from fuser.frontends.torch_backend import fakes
from fuser.frontends.torch_backend.fakes import DTYPES, SYMBOL_DTYPES, expression, fake
from fuser.frontends.torch_backend.rules import RULES, Kind, Site
from fuser.frontends.torch_backend.rules.formulas import Formula
from fuser.frontends.torch_backend.subgraphs import (
    build_control,
    build_inner,
    graph_of,
    has_inner_rule,
    is_control,
)
from fuser.ir import views
from fuser.ir.builder import Builder
from fuser.ir.nodes import Fusion
from fuser.ir.scalars import Scalar

# Arguments that only describe the result, as its fake tensor does.
_DESCRIPTIVE = {"dtype", "input_dtype", "layout", "device", "pin_memory", "memory_format"}
_DESCRIPTIVE |= {"non_blocking", "requires_grad"}


@dataclass(eq=False)
class FusedPart:
    """The part of a graph that becomes one fusion."""

    # Operands come before their readers.
    nodes: list[Node]
    outputs: list[Node] = field(default_factory=list)
    # Each is a `copy_` of one of the nodes into an input of the graph.
    writes: list[Node] = field(default_factory=list)
    # The fusion's arguments: tensors, and then the numbers that are not the size of one.
    inputs: list[Node] = field(init=False)
    implied: list[Node] = field(init=False)

    def __post_init__(self) -> None:
        inside = set(self.nodes)
        read = [each for node in (*self.nodes, *self.writes) for each in node.all_input_nodes]
        outside = [
            node for node in dict.fromkeys(read) if node not in inside and not graph_of(node)
        ]
        self.inputs = [node for node in outside if isinstance(fake(node), torch.Tensor)]
        self.implied = []
        sizes = {expression(size) for node in self.inputs for size in fake(node).shape}
        for node in outside:
            if not isinstance(fake(node), torch.Tensor):
                number = expression(fake(node))
                is_known = isinstance(number, int | float) or number in sizes
                (self.implied if is_known else self.inputs).append(node)

    @property
    def reads_tensors(self) -> bool:
        return any(isinstance(fake(node), torch.Tensor) for node in self.inputs)

    @property
    def device(self) -> torch.device:
        return fakes.tensors_of(fake(self.nodes[-1]))[0].device


def translate(region: FusedPart) -> Fusion:
    b = Builder()
    b.line = fakes.user_line(region.nodes[-1])
    values: dict[Node, Any] = {}
    sizes: dict[Any, Scalar] = {}
    for node in region.inputs:
        value = fake(node)
        if isinstance(value, torch.Tensor):
            shape = [*map(expression, value.shape)]
            fixed = [size if isinstance(size, int) else None for size in shape]
            values[node] = b.tensor_input(DTYPES[value.dtype], fixed)
            sizes = dict(zip(shape, values[node].shape, strict=True)) | sizes
        else:
            values[node] = b.scalar_input(SYMBOL_DTYPES[type(value)])
    for node in region.implied:
        number = expression(fake(node))
        values[node] = number if isinstance(number, int | float) else sizes[number]

    _build_each(b, region.nodes, values)
    for node in region.outputs:
        b.output(values[node], stride_ranks(fake(node)))
    for node in region.writes:
        target, value = node.all_input_nodes
        views.write(b, values[value], values[target])
    return b.finish()


def _build_each(b: Builder, nodes: Iterable[Node], values: dict[Node, Any]) -> None:
    def value_of(operand: Node) -> Any:
        return graph_of(operand) or values[operand]

    for node in nodes:
        b.line = fakes.user_line(node)
        values[node] = _build(b, node, map_arg(_arguments(node), value_of))


def _inline(b: Builder, graph: Graph, arguments: Sequence[Any]) -> list[Any]:
    line = b.line
    values = dict(zip(graph.find_nodes(op="placeholder"), arguments, strict=True))
    _build_each(b, (node for node in graph.nodes if node.op == "call_function"), values)
    b.line = line
    (results,) = map_arg(graph.output_node().args, values.__getitem__)
    return list(results) if isinstance(results, list | tuple) else [results]


def stride_ranks(tensor: torch.Tensor) -> list[int]:
    """For each axis, how many lie inside it in memory."""
    order = fakes.memory_order(tensor)
    return [order.index(axis) for axis in range(tensor.ndim)]


def _arguments(node: Node) -> list[Any]:
    if not isinstance(node.target, torch._ops.OpOverload):
        return list(node.args)
    return [
        node.args[number] if number < len(node.args) else node.kwargs.get(a.name, a.default_value)
        for number, a in enumerate(node.target._schema.arguments)
        if a.name not in _DESCRIPTIVE
    ]


def _build(b: Builder, node: Node, arguments: Sequence[Any]) -> Any:
    if fakes.is_getitem(node):
        return operator.getitem(*arguments)
    if is_control(node):
        return build_control(b, node, arguments, functools.partial(_inline, b))
    if has_inner_rule(node):
        return build_inner(node, arguments)
    result, wanted = RULES[str(node.target)].build(Site(b, node), *arguments), fake(node)
    if isinstance(wanted, torch.Tensor):
        return _converted(b, result, wanted)
    return [_converted(b, *pair) for pair in zip(result, wanted, strict=True)]


def _converted(b: Builder, value: Any, wanted: torch.Tensor | None) -> Any:
    if wanted is None:
        return None
    value, dtype = value.value if isinstance(value, Formula) else value, DTYPES[wanted.dtype]
    if dtype.is_float8 and value.dtype is not dtype:
        # Eager goes through float32.
        value = b.cast(value, DataType.Float)
        if largest := _saturation(wanted.dtype):
            value = b.pointwise("minimum", b.pointwise("maximum", value, -largest), largest)
    return b.cast(value, dtype)


@functools.cache
def _saturation(dtype: torch.dtype) -> float | None:
    """What eager makes of too large a value, if that is finite. It depends on PyTorch's version."""
    with unset_fake_temporarily():
        largest = torch.tensor(1e9, device="cpu").to(dtype).item()
    return largest if math.isfinite(largest) else None


def _can_fail(node: Node) -> bool:
    rule = RULES.get(str(node.target))
    if rule and rule.kind is Kind.DIVISION:
        return not fake(node).is_floating_point()
    return bool(rule and rule.kind is Kind.LOOKUP)


def signature(region: FusedPart) -> Hashable:
    """Equal for regions that translate alike, such as those of a model's repeated layers."""
    symbols: dict[Any, str] = {}

    def number(value: Any) -> object:
        value = expression(value)
        if isinstance(value, int | float | None):
            return value
        return symbols.setdefault(value, f"s{len(symbols)}")

    def describe(value: Any) -> object:
        if isinstance(value, torch.Tensor):
            return value.dtype, [*map(number, value.shape)]
        if isinstance(value, list | tuple):
            return [*map(describe, value)]
        return type(value), number(value)

    everything = (*region.inputs, *region.implied, *region.nodes)
    names = {node: f"%{place}" for place, node in enumerate(everything)}
    parts: list[object] = [
        len(region.inputs),
        region.device,
        [describe(fake(node)) for node in everything],
    ]
    for node in (*region.nodes, *region.writes):
        operands = map_arg((node.args, node.kwargs), lambda n: names.get(n) or id(graph_of(n)))
        parts.append((str(node.target), operands))
        if _can_fail(node):
            parts.append(fakes.user_line(node))  # its error names the line
    parts += [(names[node], stride_ranks(fake(node))) for node in region.outputs]
    # As text, since 1, 1.0 and True are equal, and so are 0.0 and -0.0.
    return repr(parts)
