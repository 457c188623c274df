"""Hands each large matrix product on the CPU to whichever of PyTorch's routines is fastest here.

Before:  y = addmm(b, x, w)
After:   y = (mm(w.t(), x.t()).t() + b).contiguous()      one of `forms`, chosen by `timing`

The ops around the new product are ours, and are fused. Weights are read where they lie on each
call: a packed copy could not tell that they had changed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from fuser.frontends.torch_backend.fakes import add_part, expression, fake, hint, is_dense
from fuser.frontends.torch_backend.products.forms import EAGER, Form, Product, row_major
from fuser.frontends.torch_backend.products.timing import Timer
from fuser.frontends.torch_backend.rules import RULES
from fuser.frontends.torch_backend.support import Support
from fuser.graphs import postorder

aten = torch.ops.aten

_PLAIN_PRODUCTS = (aten.mm.default, aten.addmm.default)
_RESHAPES = (aten.view.default, aten._unsafe_view.default)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# Below this many multiply-adds the call costs about as much as the work.
_SMALL = 1 << 21
# A few rows take about as long as this many, since they wait for the weights.
_FREE_ROWS = 8


def choose_products(graph: Graph, support: Support) -> None:
    if torch.are_deterministic_algorithms_enabled():
        return
    products = {node: product for node in graph.nodes if (product := _describe(node))}
    timer = Timer(sum(product.weight_bytes for product in products.values()))
    for node in products:
        # Described anew, since rewriting an earlier one may have transposed its operand.
        if (product := _describe(node)) and (form := timer.fastest(product)) is not EAGER:
            with graph.inserting_before(node):
                node.replace_all_uses_with(_rewritten(node, form, support))
            graph.erase_node(node)
            del support.reasons[node]
    support.notes += timer.notes


def _operands(node: Node) -> tuple[Any, Any, Any]:
    *bias, x, w = node.args
    return x, w, bias[0] if bias else None


def _describe(node: Node) -> Product | None:
    """None unless this is a plain product that is worth timing."""
    if node.target not in _PLAIN_PRODUCTS or node.kwargs:
        return None
    x, w, bias = (each and fake(each) for each in _operands(node))
    sizes = (*x.shape, w.shape[1])
    if x.layout != torch.strided or w.layout != torch.strided or x.is_neg() or w.is_neg():
        return None
    numbers = (*sizes, *x.stride(), *w.stride())
    if x.device.type != "cpu" or x.dtype not in _FLOATS or None in map(hint, numbers):
        return None
    rows, depth, columns = map(hint, sizes)
    if not rows or max(rows, _FREE_ROWS) * depth * columns < _SMALL or not is_dense(w):
        return None
    if bias is not None and [*map(hint, (*bias.shape, *bias.stride()))] != [columns, 1]:
        return None
    return Product(
        x.dtype,
        rows,
        depth,
        columns,
        is_static=all(isinstance(expression(size), int) for size in sizes),
        x_transposed=_is_transposed(x),
        w_transposed=_is_transposed(w),
        has_bias=bias is not None,
    )


def _is_transposed(matrix: torch.Tensor) -> bool:
    return bool(hint(matrix.shape[0]) > 1 and hint(matrix.stride(0)) < hint(matrix.stride(1)))


def _rewritten(node: Node, form: Form, support: Support) -> Node:
    op = functools.partial(_add_part, node, support)
    y: Node = form.apply(op, *_operands(node))
    if expression(fake(y).stride(1)) != 1 and not _transpose_readers(node, support):
        y = row_major(op, y)
        support.stored.add(y)  # a transpose is quick in a kernel of its own, and slow under a norm
    return y


def _add_part(
    whole: Node, support: Support, target: Callable[..., Any], *arguments: Any, **keywords: Any
) -> Node:
    part = add_part(whole, target, *arguments, **keywords)
    support.parts[part] = whole
    if rule := RULES.get(str(target)):
        support.kinds[part] = rule.kind
    else:
        support.reasons[part] = support.reasons[whole]
    return part


def _transpose_readers(product: Node, support: Support) -> bool:
    """Lay out column by column all that follows a product, if only other products can tell.

    They read either layout, so the activation between two layers needs no transpose.
    """
    columns = expression(fake(product).shape[1])

    def follows(reader: Node, node: Node) -> bool:
        """Whether `reader` has the same rows and columns as `node`, and we choose its layout."""
        if reader not in support.kinds or not isinstance(value := fake(reader), torch.Tensor):
            return False
        if reader.target in _RESHAPES:
            return value.ndim > 1 and bool(expression(value.shape[-1]) == columns)
        shapes = [[*map(expression, each.shape)] for each in (value, fake(node))]
        return torch.Tag.pointwise in getattr(reader.target, "tags", ()) and shapes[0] == shapes[1]

    def multiplies(reader: Node, node: Node) -> bool:
        if reader.target not in _PLAIN_PRODUCTS:
            return False
        x, *others = _operands(reader)
        return x is node and node not in others

    nodes = postorder([product], lambda node: [r for r in node.users if follows(r, node)])
    if not all(follows(r, node) or multiplies(r, node) for node in nodes for r in node.users):
        return False
    for node in nodes:
        *rows, last = fake(node).shape
        with fake(node).fake_mode:
            node.meta["val"] = fake(node).new_empty((last, *rows)).movedim(0, -1)
    return True
