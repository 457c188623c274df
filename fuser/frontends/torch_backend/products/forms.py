"""The ways to have PyTorch compute `x @ w + bias`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fuser.frontends.torch_backend.fakes import fake

aten = torch.ops.aten

# Applies an op: to tensors when a form is timed, and to nodes when it is put in a graph.
Op = Callable[..., Any]


class Product(NamedTuple):
    """x is [rows, depth] and w is [depth, columns]. Dynamic sizes are those of the traced call."""

    dtype: torch.dtype
    rows: int
    depth: int
    columns: int
    x_transposed: bool
    w_transposed: bool
    has_bias: bool

    @property
    def weight_bytes(self) -> int:
        return self.depth * self.columns * self.dtype.itemsize


class ProductForm(NamedTuple):
    name: str
    # (op, x, w, bias). It ends with the op that PyTorch runs.
    multiply: Callable[[Op, Any, Any, Any], Any]
    # (op, what `multiply` gave, x). These ops are fused.
    finish: Callable[[Op, Any, Any], Any] | None = None

    def apply(self, op: Op, x: Any, w: Any, bias: Any) -> Any:
        y = self.multiply(op, x, w, bias)
        return self.finish(op, y, x) if self.finish else y


def _tensor(value: Any) -> Any:
    return fake(value) if isinstance(value, Node) else value


def _t(op: Op, x: Any) -> Any:
    return op(aten.t.default, x)


def _cast(op: Op, x: Any, dtype: torch.dtype) -> Any:
    return op(aten._to_copy.default, x, dtype=dtype)


def _eager(op: Op, x: Any, w: Any, bias: Any) -> Any:
    return op(aten.mm.default, x, w) if bias is None else op(aten.addmm.default, bias, x, w)


def _onednn(op: Op, x: Any, w: Any, bias: Any) -> Any:
    return op(torch.ops.mkldnn._linear_pointwise.default, x, _t(op, w), bias, "none", [], "")


def _widened(op: Op, *operands: Any) -> Any:
    return _eager(op, *(x if x is None else _cast(op, x, torch.float32) for x in operands))


EAGER = ProductForm("eager", _eager)
ONEDNN = ProductForm("oneDNN", _onednn)
# For a CPU with no 16-bit arithmetic. The sum is rounded once, as in eager.
WIDENED = ProductForm("widened", _widened, lambda op, y, x: _cast(op, y, _tensor(x).dtype))


def forms_for(product: Product) -> list[ProductForm]:
    """Eager's is first. The others are as accurate, and cost no more at other dynamic sizes."""
    if product.dtype in (torch.bfloat16, torch.float16):
        return [EAGER, WIDENED]
    mkldnn: Any = torch.backends.mkldnn
    has_onednn = product.dtype is torch.float32 and mkldnn.is_available() and mkldnn.enabled
    return [EAGER, ONEDNN] if has_onednn else [EAGER]
