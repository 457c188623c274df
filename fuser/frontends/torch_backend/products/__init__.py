"""Hands each large product that stays with PyTorch to the fastest of its routines on this CPU.

Before:  y = addmm(b, x, w)
After:   y = mkldnn._linear_pointwise(x, w.t(), b)      one of `forms`, chosen by `timing`

The ops around the new product are ours, and are fused. Weights are read where they lie on each
call: a packed copy could not tell that they had changed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from fuser.frontends.torch_backend.fakes import add_part, fake, hint, is_dense
from fuser.frontends.torch_backend.products.forms import EAGER, Product
from fuser.frontends.torch_backend.products.timing import Timer
from fuser.frontends.torch_backend.rules import RULES
from fuser.frontends.torch_backend.support import Support, is_product

aten = torch.ops.aten

_PLAIN_PRODUCTS = (aten.mm.default, aten.addmm.default)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# Below this many multiply-adds the call costs about as much as the work.
_SMALL = 1 << 21
# A few rows take about as long as this many, since they wait for the weights.
_FREE_ROWS = 8


def choose_products(graph: Graph, support: Support) -> None:
    if torch.are_deterministic_algorithms_enabled():
        return
    products = {node: product for node in support.reasons if (product := _describe(node))}
    timer = Timer(sum(product.weight_bytes for product in products.values()))
    for node, product in products.items():
        if (form := timer.fastest(product)) is not EAGER:
            with graph.inserting_before(node):
                op = functools.partial(_add_part, node, support)
                node.replace_all_uses_with(form.apply(op, *_operands(node)))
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
        x_transposed=_is_transposed(x),
        w_transposed=_is_transposed(w),
        has_bias=bias is not None,
    )


def _is_transposed(matrix: torch.Tensor) -> bool:
    return bool(hint(matrix.shape[0]) > 1 and hint(matrix.stride(0)) < hint(matrix.stride(1)))


def _add_part(
    whole: Node, support: Support, target: Callable[..., Any], *arguments: Any, **keywords: Any
) -> Node:
    part = add_part(whole, target, *arguments, **keywords)
    support.parts[part] = whole
    if (rule := RULES.get(str(target))) and not is_product(part):
        support.kinds[part] = rule.kind
    else:
        support.reasons[part] = support.reasons[whole]
    return part
