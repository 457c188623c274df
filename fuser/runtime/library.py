"""The functions behind library calls. Each fills its results, with torch if they are tensors."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fuser.errors import InternalError


def lookup(name: str) -> Callable[..., None]:
    """Give `function(operands, results, **attributes)`."""
    if name not in _FUNCTIONS:
        raise InternalError(f"There is no library function {name!r}, only {', '.join(_FUNCTIONS)}.")
    return _FUNCTIONS[name]


def _matmul(operands: Sequence[Any], results: Sequence[Any]) -> None:
    (out,) = results
    if _needs_numpy(out):
        _numpy_product(_as_array(out), *map(_as_array, operands))
        return
    a, b = map(_detached, operands)
    # Given `out`, torch resizes it unless a vector is spelled as a matrix.
    if b.ndim == 1:
        b, out = b.unsqueeze(-1), out.unsqueeze(-1)
    if a.ndim == 1:
        a, out = a.unsqueeze(0), out.unsqueeze(-2)
    if out.is_contiguous():
        sys.modules["torch"].matmul(a, b, out=out)
    else:
        out.copy_(a @ b)


def _linear(operands: Sequence[Any], results: Sequence[Any]) -> None:
    (out,) = results
    if _needs_numpy(out):
        x, weight, *bias = map(_as_array, operands)
        _numpy_product(_as_array(out), x, weight.T, *bias)
        return
    torch = sys.modules["torch"]
    x, weight, *bias = map(_detached, operands)
    if not out.is_contiguous():
        out.copy_(torch.nn.functional.linear(x, weight, *bias))
    elif bias:
        torch.addmm(*bias, _as_rows(x), weight.T, out=_as_rows(out))
    else:
        torch.mm(_as_rows(x), weight.T, out=_as_rows(out))


def _argsort(operands: Sequence[Any], results: Sequence[Any], dim: int, descending: bool) -> None:
    (x,), (out,) = operands, results
    if not isinstance(out, np.ndarray):
        out.copy_(x.argsort(dim=dim, descending=bool(descending), stable=True))
    elif descending:
        # Reversing twice keeps equal elements in their order.
        order = np.argsort(np.flip(_widened(x), dim), axis=dim, stable=True)
        np.subtract(x.shape[dim] - 1, np.flip(order, dim), out=out)
    else:
        out[...] = np.argsort(_widened(x), axis=dim, stable=True)


def _numpy_product(out: Any, a: Any, b: Any, bias: Any = None) -> None:
    a, b = _widened(a), _widened(b)
    total = rows = out if out.dtype == a.dtype else np.empty(out.shape, a.dtype)
    if a.ndim > 2 and b.ndim == 2 and total.flags.c_contiguous:
        a, rows = _as_rows(a), _as_rows(total)  # one product, not one for each batch
    # Kernels report no floating-point faults, so neither do these.
    with np.errstate(all="ignore"):
        np.matmul(a, b, out=rows)
        if bias is not None:
            total += _widened(bias)
        if total is not out:
            out[...] = total


def _needs_numpy(out: Any) -> bool:
    """torch multiplies neither booleans nor most unsigned integers."""
    return isinstance(out, np.ndarray) or not out.dtype.is_signed


def _as_array(value: Any) -> Any:
    return value if isinstance(value, np.ndarray) else value.numpy()


def _as_rows(value: Any) -> Any:
    if value.ndim == 2:
        return value
    return value.reshape(math.prod(value.shape[:-1]), value.shape[-1])


def _widened(array: Any) -> Any:
    is_half = array.itemsize == 2 and array.dtype.kind not in "iu"
    return array.astype(np.float32) if is_half else array


def _detached(tensor: Any) -> Any:
    return tensor.detach() if tensor.requires_grad else tensor


_FUNCTIONS: dict[str, Callable[..., None]] = {
    "matmul": _matmul,
    "linear": _linear,
    "argsort": _argsort,
}
