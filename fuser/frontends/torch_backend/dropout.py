"""Has PyTorch draw dropout's mask alone, so that the arithmetic around it stays in one fusion.

Before:  y, mask = native_dropout(x, p)
After:   mask = dropout_mask(x.shape, p);  y = x * mask * scale

The draw uses PyTorch's generator exactly as eager does, so a seed gives eager's numbers.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, Node

from fuser.frontends.torch_backend import fakes
from fuser.frontends.torch_backend.fakes import expression, fake, hint

aten = torch.ops.aten


def _draw(
    shape: list[int], order: list[int], p: float, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """The mask that eager draws for a tensor of this layout."""
    if device.type == "cpu":
        return torch.empty_permuted(shape, order, dtype=torch.bool, device=device).bernoulli_(1 - p)
    # Only a GPU's own dropout kernel draws the same numbers.
    operand = torch.empty_permuted(shape, order, dtype=dtype, device=device)
    return torch.native_dropout(operand, p, True)[1]


torch.library.define(
    "fuser::dropout_mask",
    "(SymInt[] shape, int[] order, float p, ScalarType dtype, Device device) -> Tensor",
    tags=[torch.Tag.nondeterministic_seeded],
)
torch.library.impl("fuser::dropout_mask", "CompositeImplicitAutograd", _draw)


def split_dropouts(graph: Graph) -> None:
    """This follows the split into forward and backward, which must never repeat a draw."""
    for node in graph.find_nodes(op="call_function", target=aten.native_dropout_backward.default):
        if isinstance(scale := node.args[2], float) and scale:
            node.update_arg(2, _scale(fake(node), 1 / scale))
    for node in graph.find_nodes(op="call_function", target=aten.native_dropout.default):
        x, p, train = node.args
        if train is not False and isinstance(p, float) and 0 < p < 1 and _is_plain(x):
            with graph.inserting_before(node):
                parts = _split(functools.partial(fakes.add_part, node), x, p)
            for item in list(node.users):
                item.replace_all_uses_with(parts[item.args[1]])
                graph.erase_node(item)
            graph.erase_node(node)


def _is_plain(x: Node) -> bool:
    value = fake(x)
    if not value.is_floating_point() or value.layout != torch.strided or not fakes.is_dense(value):
        return False
    # A GPU's draw depends on the operand's alignment, which is certain only for a new tensor.
    base = x
    while getattr(base.target, "is_view", False) or fakes.is_getitem(base):
        base = fakes.source(base)
    is_aligned = value.is_cpu or (value.is_cuda and base.op == "call_function")
    return is_aligned and None not in map(hint, value.shape)


def _split(op: Callable[..., Node], x: Node, p: float) -> list[Node]:
    value = fake(x)
    shape = [n if isinstance(n := expression(size), int) else None for size in value.shape]
    sizes = [_size(op, x, axis) if size is None else size for axis, size in enumerate(shape)]
    order = fakes.memory_order(value)[::-1]
    mask = op(torch.ops.fuser.dropout_mask.default, sizes, order, p, value.dtype, value.device)
    return [op(aten.native_dropout_backward.default, x, mask, _scale(value, 1 - p)), mask]


def _size(op: Callable[..., Node], x: Node, axis: int) -> Node:
    """From the earliest node that has it, so that the draw does not wait for `x`."""
    wanted = expression(fake(x).shape[axis])
    nodes: list[Node] = list(x.graph.nodes)
    for node in nodes:
        value = fake(node)
        if isinstance(value, torch.SymInt) and expression(value) == wanted:
            return node
        if isinstance(value, torch.Tensor) and wanted in (sizes := [*map(expression, value.shape)]):
            return op(aten.sym_size.int, node, sizes.index(wanted))
    raise AssertionError("`x` itself has it")


def _scale(like: torch.Tensor, kept: float) -> float:
    """On the CPU, eager multiplies by a factor that it has rounded to the tensor's dtype."""
    if not like.is_cpu or not like.is_floating_point():
        return 1 / kept
    with unset_fake_temporarily():
        return float(torch.ones((), dtype=like.dtype, device="cpu").div_(kept))
