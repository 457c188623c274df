"""`torch.cond` and `torch.while_loop`, whose bodies are graphs of their own.

A body goes into a fusion whole or not at all. So its arithmetic on sizes, which stays with PyTorch
elsewhere, has rules here.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from fuser.dtypes import DataType
from fuser.frontends.torch_backend.rules import UnsupportedError
from fuser.ir import control, sizes
from fuser.ir.builder import Builder
from fuser.ir.nodes import TensorView, Value
from fuser.ir.reshape import reshape

aten = torch.ops.aten
# Builds a graph's results from its arguments.
Inline = Callable[[Graph, Sequence[Any]], list[Any]]

_ON_SIZES = {operator.floordiv: "floor_divide", operator.mod: "remainder"} | {
    getattr(operator, name): name
    for name in ("add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge")
}


def is_control(node: Node) -> bool:
    is_higher_order = isinstance(node.target, torch._ops.HigherOrderOperator)
    return is_higher_order and str(node.target) in ("cond", "while_loop")


def graph_of(node: Node) -> Graph | None:
    """The body that this operand of a higher-order op stands for."""
    found = (
        operator.attrgetter(str(node.target))(node.graph.owning_module)
        if node.op == "get_attr"
        else None
    )
    return found.graph if isinstance(found, torch.fx.GraphModule) else None


def bodies(node: Node) -> list[Graph]:
    return [*filter(None, map(graph_of, node.all_input_nodes))] if is_control(node) else []


def has_inner_rule(node: Node) -> bool:
    if node.target in _ON_SIZES:
        numbers = (each.meta.get("val") if isinstance(each, Node) else each for each in node.args)
        return all(isinstance(number, int | torch.SymInt) for number in numbers)
    return node.target is aten.sym_size.int


def build_inner(node: Node, arguments: Sequence[Any]) -> Any:
    if node.target in _ON_SIZES:
        return sizes.compute(_ON_SIZES[node.target], *arguments)
    return arguments[0].shape[arguments[1]]


def build_control(b: Builder, node: Node, arguments: Sequence[Any], inline: Inline) -> list[Value]:
    def results(graph: Graph, operands: Sequence[Any]) -> list[Value]:
        values = inline(graph, operands)
        if not all(isinstance(value, TensorView) for value in values):
            raise UnsupportedError("a body gives something other than tensors")
        return values

    if str(node.target) == "cond":
        test, then, otherwise, operands = arguments
        arms = (lambda: results(then, operands)), (lambda: results(otherwise, operands))
        return control.branch(b, _truth(b, test), *arms)
    test, body, carried, others = arguments
    if not all(isinstance(value, TensorView) for value in carried):
        raise UnsupportedError("it carries a number")

    def goes_on(values: list[Value]) -> Value:
        return _truth(b, *inline(test, [*values, *others]))

    return control.while_loop(b, goes_on, lambda values: results(body, [*values, *others]), carried)


def _truth(b: Builder, value: Any) -> Value:
    return b.cast(reshape(b, value, []) if isinstance(value, TensorView) else value, DataType.Bool)
