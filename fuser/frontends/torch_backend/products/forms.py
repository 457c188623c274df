"""The ways to have PyTorch compute `x @ w + bias`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fuser.frontends.torch_backend.fakes import expression, fake

aten = torch.ops.aten

# Applies an op: to tensors when a form is timed, and to nodes when it is put in a graph.
Op = Callable[..., Any]

# Up to this many rows, one result for each thread is little to store.
_FEW_ROWS = 16


class Product(NamedTuple):
    """x is [rows, depth] and w is [depth, columns]. Dynamic sizes are those of the traced call."""

    dtype: torch.dtype
    rows: int
    depth: int
    columns: int
    is_static: bool
    x_transposed: bool
    w_transposed: bool
    has_bias: bool

    @property
    def weight_bytes(self) -> int:
        return self.depth * self.columns * self.dtype.itemsize


class Form(NamedTuple):
    name: str
    # (op, x, w, bias). It ends with the op that PyTorch runs.
    multiply: Callable[[Op, Any, Any, Any], Any]
    # (op, what `multiply` gave, x, bias). These ops are fused.
    finish: Callable[[Op, Any, Any, Any], Any] | None = None

    def apply(self, op: Op, x: Any, w: Any, bias: Any) -> Any:
        y = self.multiply(op, x, w, bias)
        return self.finish(op, y, x, bias) if self.finish else y


def _tensor(value: Any) -> Any:
    return fake(value) if isinstance(value, Node) else value


def _t(op: Op, x: Any) -> Any:
    return op(aten.t.default, x)


def _cast(op: Op, x: Any, dtype: torch.dtype) -> Any:
    return op(aten._to_copy.default, x, dtype=dtype)


def row_major(op: Op, x: Any) -> Any:
    return op(aten.clone.default, x, memory_format=torch.contiguous_format)


def _as_rows(op: Op, x: Any, rows: int) -> Any:
    """Autograd takes this for a new tensor, as a product's result is, and not for a view."""
    return op(aten._unsafe_view.default, x, [rows, -1])


def _plus(op: Op, y: Any, bias: Any) -> Any:
    return y if bias is None else op(aten.add.Tensor, y, bias)


def _eager(op: Op, x: Any, w: Any, bias: Any) -> Any:
    return op(aten.mm.default, x, w) if bias is None else op(aten.addmm.default, bias, x, w)


def _onednn(op: Op, x: Any, w: Any, bias: Any) -> Any:
    return op(torch.ops.mkldnn._linear_pointwise.default, x, _t(op, w), bias, "none", [], "")


def _swapped(form: Form) -> Form:
    """(wᵀ xᵀ)ᵀ. A library packs its two operands differently, and divides them among threads so."""
    return Form(
        f"{form.name}, swapped",
        lambda op, x, w, _: form.multiply(op, _t(op, w), _t(op, x), None),
        _swap_back,
    )


def _swap_back(op: Op, y: Any, x: Any, bias: Any) -> Any:
    one_row = expression(_tensor(x).shape[0]) == 1
    return _plus(op, _as_rows(op, y, 1) if one_row else _t(op, y), bias)


def _parts(size: int) -> int:
    return math.gcd(size, torch.get_num_threads())


def _slabs(op: Op, x: Any, axis: int) -> Any:
    """A batch of matrices, one for each thread: `x` cut across an axis."""
    shape = list(_tensor(x).shape)
    shape[axis : axis + 1] = _parts(shape[axis]), -1
    cut = op(aten.view.default, x, shape)
    return op(aten.transpose.int, cut, 0, 1) if axis else cut


def _split_depth(op: Op, x: Any, w: Any, _: Any) -> Any:
    return op(aten.bmm.default, _slabs(op, x, 1), _slabs(op, w, 0))


def _sum_parts(op: Op, y: Any, _: Any, bias: Any) -> Any:
    return _plus(op, op(aten.sum.dim_IntList, y, [0]), bias)


def _split_columns(op: Op, x: Any, w: Any, _: Any) -> Any:
    slabs = _slabs(op, w, 1)
    copies = op(aten.expand.default, x, [len(_tensor(slabs)), -1, -1])
    return op(aten.bmm.default, copies, slabs)


def _join_columns(op: Op, y: Any, x: Any, bias: Any) -> Any:
    rows = len(_tensor(x))
    y = row_major(op, op(aten.transpose.int, y, 0, 1)) if rows > 1 else y
    return _plus(op, _as_rows(op, y, rows), bias)


def _widened(op: Op, *operands: Any) -> Any:
    return _eager(op, *(x if x is None else _cast(op, x, torch.float32) for x in operands))


EAGER = Form("eager", _eager)
ONEDNN = Form("oneDNN", _onednn)
# A BLAS may give a product of few rows to one thread, but it shares out a batch.
SPLIT_DEPTH = Form("split depth", _split_depth, _sum_parts)
SPLIT_COLUMNS = Form("split columns", _split_columns, _join_columns)
# For a CPU with no 16-bit arithmetic. The sum is rounded once, as in eager.
WIDENED = Form("widened", _widened, lambda op, y, x, _: _cast(op, y, _tensor(x).dtype))


def forms_for(product: Product) -> list[Form]:
    """Eager's is first. The others are as accurate, and cost no more at other dynamic sizes."""
    if product.dtype in (torch.bfloat16, torch.float16):
        return [EAGER, WIDENED]
    forms = [EAGER, _swapped(EAGER)]
    mkldnn: Any = torch.backends.mkldnn
    if product.dtype is torch.float32 and mkldnn.is_available() and mkldnn.enabled:
        # oneDNN copies a left operand that is not row-major.
        forms += [ONEDNN, _swapped(ONEDNN)] if product.w_transposed else [ONEDNN]
    if product.is_static and product.rows <= _FEW_ROWS:
        # Each thread then reads one stretch of the weights' memory.
        if product.w_transposed and _parts(product.columns) > 1:
            forms.append(SPLIT_COLUMNS)
        elif _parts(product.depth) > 1:
            forms.append(SPLIT_DEPTH)
    return forms
