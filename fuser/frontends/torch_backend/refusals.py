"""Asks eager PyTorch whether it takes an op's arguments, by running the op on small tensors.

Fake tensors skip many of its checks, such as that a number fits the dtype. An op that eager refuses
stays with PyTorch, which then raises its own error when the graph gets there.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from fuser.frontends.torch_backend.fakes import SYMBOL_DTYPES, expression, hint
from fuser.runtime.process.interruptions import is_interruption

aten = torch.ops.aten

_SHAPES = ("size", "normalized_shape", "input_sizes")
# Their numbers decide a size, which fake tensors check.
_RANGES = (aten.arange, torch.ops.prims.iota)
# The integer is odd, so that no narrower one makes 0 of it.
_EXTREMES: dict[type, float] = {torch.SymInt: 2**62 + 1, torch.SymFloat: 1e300}


def eager_refusal(op: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> str | None:
    """Why eager might raise, whatever the tensors hold. The arguments are fake."""
    names = [each.name for each in op._schema.arguments]
    given = dict(zip(names, arguments, strict=False)) | dict(keywords)
    leaves = tree_leaves(given)
    tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
    sizes = [size for tensor in tensors for size in tensor.shape]
    symbols = [each for each in (*leaves, *sizes) if type(each) in SYMBOL_DTYPES]
    if op.overloadpacket in _RANGES or any(hint(each) is None for each in symbols):
        return None
    numbers = {each.name for each in op._schema.arguments if "number" in str(each.type)}
    devices = [tensor.device for tensor in tensors] or [given.get("device") or torch.device("cpu")]
    # A GPU's kernels take other dtypes and shapes than the CPU's, but check numbers alike.
    if devices[0].type != "cpu" and not (numbers or torch.Tag.pointwise in op.tags):
        return None

    sizes += [size for name in _SHAPES for size in given.get(name) or ()]
    # Equal sizes stay equal, and others keep their order.
    small = {n: rank for rank, n in enumerate(sorted({0, 1, *map(hint, sizes)}))}
    resize: Callable[[int], int] = lambda size: small.get(size, size)  # noqa: E731
    if _error(op, given, resize):
        resize = int  # other arguments may have been made for the true sizes
        if error := _error(op, given, resize):
            return f"eager raises: {error}"

    for name, value in given.items():
        for extreme in _extremes(value, name in numbers, name == "value"):
            if _error(op, given, resize, {name: extreme}):
                return f"eager checks its `{name}`, which is known only at run time"
    return None


def _extremes(value: Any, is_number: bool, is_filler: bool) -> list[Any]:
    """What a later call could pass for a number that is dynamic, or lies in a tensor."""
    if isinstance(value, torch.Tensor):
        if not is_filler or value.ndim or value.dtype is torch.bool or value.is_complex():
            return []
        info = (torch.finfo if value.is_floating_point() else torch.iinfo)(value.dtype)
        with _disable_current_modes():
            return [torch.tensor(n, dtype=value.dtype, device="cpu") for n in (info.min, info.max)]
    is_dynamic = is_number and type(value) in _EXTREMES and not isinstance(expression(value), int)
    return [-_EXTREMES[type(value)], _EXTREMES[type(value)]] if is_dynamic else []


def _error(
    op: Any,
    given: Mapping[str, Any],
    resize: Callable[[int], int],
    changed: Mapping[str, Any] | None = None,
) -> str | None:
    def real(name: str, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            # 0 is in range as an index, and 1 is safe as a divisor.
            fill = not name.startswith(("ind", "target"))
            shape = [resize(hint(size)) for size in value.shape]
            return torch.full(shape, fill, dtype=value.dtype, device="cpu")
        if name == "device":
            return torch.device("cpu")
        return resize(hint(value)) if name in _SHAPES else hint(value)

    with (
        _disable_current_modes(),
        no_python_dispatcher(),
        torch.no_grad(),
        torch._C._DisableAutocast(),
        warnings.catch_warnings(action="ignore"),
    ):
        keywords = {name: tree_map(lambda v, n=name: real(n, v), v) for name, v in given.items()}
        try:
            op(**keywords | dict(changed or {}))
        except (RuntimeError, ValueError, IndexError, TypeError, OverflowError) as error:
            if is_interruption(error):
                raise
            return str(error).partition("\n")[0] or type(error).__name__
    return None
