"""What a graph's fake tensors say of the real ones. Nothing here adds a guard to the graph."""

from __future__ import annotations

import math
import operator
import os
import re
from collections.abc import Callable
from typing import Any, cast

import torch
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._sympy.functions import Max

from fuser.dtypes import DataType
from fuser.errors import SourceLine

DTYPES = {
    torch.bool: DataType.Bool,
    torch.uint8: DataType.UInt8,
    torch.int8: DataType.Int8,
    torch.int16: DataType.Int16,
    torch.int32: DataType.Int32,
    torch.int64: DataType.Int,
    torch.float16: DataType.Half,
    torch.bfloat16: DataType.BFloat16,
    torch.float8_e4m3fn: DataType.Float8_e4m3fn,
    torch.float8_e5m2: DataType.Float8_e5m2,
    torch.float32: DataType.Float,
    torch.float64: DataType.Double,
}
SYMBOL_DTYPES = {
    torch.SymBool: DataType.Bool,
    torch.SymInt: DataType.Int,
    torch.SymFloat: DataType.Double,
}

NO_LINE = SourceLine("<torch.compile>", 0)

_FRAME = re.compile(r'File "(?!<frozen )(.*)", line (\d+)')
_TORCH = os.path.dirname(torch.__file__) + os.sep


def fake(node: Node) -> Any:
    """A fake tensor, a number, a sequence of these, or None."""
    return node.meta.get("val")


def tensors_of(value: Any) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in tensors_of(each)]
    return [value] if isinstance(value, torch.Tensor) else []


def is_getitem(node: Node) -> bool:
    return node.target is operator.getitem


def source(node: Node) -> Node:
    """The operand that a view or an item comes from."""
    return node.all_input_nodes[0]


def expression(number: Any) -> Any:
    """A Python number if it is fixed, and otherwise its sympy expression."""
    if type(number) not in SYMBOL_DTYPES:
        return number
    symbolic = number.node.expr
    return int(symbolic) if getattr(symbolic, "is_Integer", False) else symbolic


def hint(number: Any) -> Any:
    """Its value in the call that was traced. None if it depends on a tensor's contents."""
    return number.node.hint if type(number) in SYMBOL_DTYPES else number


def layout(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Equal for tensors of one shape, strides and offset."""
    return tuple(map(expression, (*tensor.shape, *tensor.stride(), tensor.storage_offset())))


def memory_order(tensor: torch.Tensor) -> list[int]:
    """The axes, from the narrowest stride to the widest."""
    sizes, strides = [*map(hint, tensor.shape)], [*map(hint, tensor.stride())]
    return sorted(range(tensor.ndim), key=lambda axis: (strides[axis], sizes[axis] != 1, -axis))


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it starts its storage and leaves no gaps, whatever the dynamic sizes."""
    sizes = [*map(expression, tensor.shape)]
    if 0 in sizes:
        return True
    inner: list[Any] = []
    for axis in memory_order(tensor):
        if sizes[axis] != 1:
            if not _same_size(expression(tensor.stride(axis)), math.prod(inner)):
                return False
            inner.append(sizes[axis])
    return bool(expression(tensor.storage_offset()) == 0)


def _same_size(stride: Any, product: Any) -> bool:
    if stride == product or isinstance(stride, int):
        return bool(stride == product)
    # Dense strides count an empty axis as 1, which matters only where nothing is stored.
    for clamp in stride.atoms(Max):
        if len(clamp.args) == 2 and clamp.args[0] == 1 and not _is_size(clamp, product):
            stride = stride.subs(clamp, clamp.args[1])
    return bool((stride - product).expand() == 0)


def _is_size(clamp: Any, product: Any) -> bool:
    return not isinstance(product, int) and product.has(clamp)


def user_line(node: Node) -> SourceLine:
    """The innermost line that led to this op, outside PyTorch if any is."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    if not frames:
        return NO_LINE
    path, line = next((f for f in reversed(frames) if not f[0].startswith(_TORCH)), frames[-1])
    return SourceLine(path, int(line))


def add_part(whole: Node, target: Callable[..., Any], *arguments: Any, **keywords: Any) -> Node:
    """Insert a node that helps to compute `whole`, with a fake result and the same line."""
    part = whole.graph.call_function(target, arguments, keywords)
    with cast(Any, tensors_of(fake(whole))[0]).fake_mode:
        value = target(*map_arg(arguments, fake), **keywords)
    part.meta = {"val": value, "stack_trace": whole.stack_trace}
    return part
