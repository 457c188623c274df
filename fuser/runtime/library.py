"""Runs the Python functions of the registry, and registers fuser's own.

Those fill their results with NumPy, or with torch if they are tensors.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fuser.plan import Array, LibraryCall
from fuser.runtime import registry
from fuser.runtime.custom.context import Attributes, Context, describe_device
from fuser.targets import Target

Function = Callable[[Sequence[Any], Sequence[Any]], None]


def tensor_operands(step: LibraryCall) -> list[Array]:
    pairs = zip(step.operands, step.arrays, strict=False)
    return [array for operand, array in pairs if operand.kind == "buffer"]


def find(step: LibraryCall, targets: Sequence[str]) -> registry.Entry | None:
    """The kernel for the layouts that the plan gives the operands."""
    tensors = tensor_operands(step)

    def fits(key: registry.Key) -> bool:
        return len(key) == len(tensors) and all(map(_fits, tensors, key))

    return registry.find(step.name, targets, fits)


def _fits(array: Array, dense: registry.Dense) -> bool:
    if array.order is None or (array.dtype, len(array.order)) != (dense.dtype, len(dense.order)):
        return False
    ours, theirs = (
        [a for a in each.order or () if a not in array.units] for each in (array, dense)
    )
    return ours == theirs


def no_kernel(step: LibraryCall, target: str) -> registry.NoKernelError:
    wanted = registry.spell((array.dtype, array.order) for array in tensor_operands(step))
    return registry.no_kernel(step.where, step.name, target, wanted)


def function_of(step: LibraryCall, target: Target) -> Function:
    """What runs a call that has been bound: `function(operands, results)`."""
    chosen = None if step.key is None else registry.parse_key(step.key)
    entry = registry.find(step.name, ["python"], lambda key: key == chosen)
    if entry is None:
        raise no_kernel(step, "python")
    handler, device = entry.handler, describe_device(target)
    attrs = Attributes(step.attributes, f"{step.where}: {step.name}")

    def call(operands: Sequence[Any], results: Sequence[Any]) -> None:
        handler(Context(device, operands, results, attrs))

    return call


def _matmul(context: Context) -> None:
    operands, (out,) = context.operands, context.results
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


def _linear(context: Context) -> None:
    operands, (out,) = context.operands, context.results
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


def _argsort(context: Context) -> None:
    (x,), (out,) = context.operands, context.results
    dim, descending = context.attrs.get("dim", int), context.attrs.get("descending", bool)
    if not isinstance(out, np.ndarray):
        out.copy_(x.argsort(dim=dim, descending=descending, stable=True))
    elif descending:
        # Reversing twice keeps equal elements in their order.
        order = np.argsort(np.flip(_widened(x), dim), axis=dim, stable=True)
        np.subtract(x.shape[dim] - 1, np.flip(order, dim), out=out)
    else:
        out[...] = np.argsort(_widened(x), axis=dim, stable=True)


def _sort(context: Context) -> None:
    """Only `fuser.jit` makes this call. It is several times quicker than a stable argsort."""
    (x,), (out,) = context.operands, context.results
    out[...] = x
    out.sort(context.attrs.get("dim", int))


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


# A dot keeps a name clear of those that users give to custom ops.
_OWN = {"matmul": _matmul, "linear": _linear, "argsort": _argsort, "numpy.sort": _sort}
for _name, _function in _OWN.items():
    registry.declare(_name)
    registry.register(_name, registry.Entry("python", None, _function))
