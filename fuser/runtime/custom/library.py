"""Runs the Python functions of the registry, and registers fuser's own.

Those fill their results with NumPy, or with torch if they are tensors.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fuser.errors import InputError
from fuser.plan import Array, LibraryCall
from fuser.runtime.arrays.torch_tensors import as_numpy, is_tensor
from fuser.runtime.custom import registry
from fuser.runtime.custom.context import Attributes, Context, describe_device
from fuser.targets import Target

Function = Callable[[Sequence[Any], Sequence[Any]], None]

# Selecting is quicker than sorting if a row is this many times longer than what is wanted of it.
_FEW = 8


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
    attrs = Attributes(step.attributes, step.where, step.name)

    def call(operands: Sequence[Any], results: Sequence[Any]) -> None:
        handler(Context(device, operands, results, attrs))

    return call


def _matmul(context: Context) -> None:
    operands, (out,) = context.operands, context.results
    if _needs_numpy(out):
        _numpy_product(as_numpy(out), *map(as_numpy, operands))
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
        x, weight, *bias = map(as_numpy, operands)
        _numpy_product(as_numpy(out), x, weight.T, *bias)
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
    """A result that is shorter than its operand holds the first positions, as for `topk`."""
    (x, *_), (out,) = context.operands, context.results
    dim, descending = context.attrs.get("dim", int), context.attrs.get("descending", bool)
    count, is_array = out.shape[dim], isinstance(out, np.ndarray)
    if 0 in out.shape:
        return
    if _FEW * count <= x.shape[dim] and (is_array or out.is_cpu):
        rows = np.moveaxis(_widened(as_numpy(x)), dim, -1)
        first = _first_positions(_as_rows(rows), count, descending)
        np.moveaxis(as_numpy(out), dim, -1)[...] = first.reshape(*rows.shape[:-1], count)
    elif not is_array:
        out.copy_(x.argsort(dim=dim, descending=descending, stable=True).narrow(dim, 0, count))
    else:
        np.moveaxis(out, dim, -1)[...] = _stable_order(
            np.moveaxis(_widened(x), dim, -1), descending
        )[..., :count]


def _stable_order(rows: Any, descending: bool) -> Any:
    if not descending:
        return np.argsort(rows, stable=True)
    # Reversing twice keeps equal elements in their order.
    return rows.shape[-1] - 1 - np.argsort(rows[..., ::-1], stable=True)[..., ::-1]


def _first_positions(rows: Any, count: int, descending: bool) -> Any:
    """Sorts only what is no worse than each row's last winner, so that ties keep their order."""
    length = rows.shape[1]
    place = length - count if descending else count - 1
    last = np.partition(rows, place)[:, place, None]
    found = np.flatnonzero(~(rows < last if descending else rows > last))
    numbers, positions = np.divmod(found, length)
    order = _stable_order(rows[numbers, positions], descending)
    by_row = order[np.argsort(numbers[order], stable=True)]
    starts = np.searchsorted(numbers, np.arange(len(rows)))
    return positions[by_row[starts[:, None] + np.arange(count)]]


def _sort(context: Context) -> None:
    """Only `fuser.jit` makes this call. It is several times quicker than a stable argsort."""
    (x,), (out,) = context.operands, context.results
    if is_tensor(out):
        out.copy_(_detached(x).sort(context.attrs.get("dim", int)).values)
        return
    out[...] = x
    out.sort(context.attrs.get("dim", int))


class SingularError(np.linalg.LinAlgError, InputError):
    """A matrix has no inverse, or no Cholesky factor."""


def _linalg(name: str) -> Callable[[Context], None]:
    def handler(context: Context) -> None:
        module = sys.modules["torch"] if is_tensor(context.results[0]) else np
        operands = context.operands if module is np else map(_detached, context.operands)
        try:
            found = getattr(module.linalg, name)(*operands)
        except module.linalg.LinAlgError as error:
            raise SingularError(f"{context.attrs.subject}: {error}") from None
        for out, values in zip(
            context.results, found if name == "slogdet" else [found], strict=True
        ):
            out[...] = values

    return handler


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
BUILT_IN = {"matmul": _matmul, "linear": _linear, "argsort": _argsort, "numpy.sort": _sort}
MAY_RAISE = {f"numpy.{name}": _linalg(name) for name in ("solve", "inv", "cholesky", "slogdet")}
BUILT_IN |= MAY_RAISE
for _name, _function in BUILT_IN.items():
    registry.declare(_name)
    registry.register(_name, registry.Entry("python", None, _function))
