"""Moves a worker's arrays to a GPU, through whichever of CuPy and torch can reach one."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

from fuser.arguments import TensorInfo
from fuser.errors import InputError, ToolchainError
from fuser.runtime.arrays.torch_tensors import as_tensor
from fuser.runtime.cuda import device
from fuser.targets import Gpu
from fuser.tools.common.arrays import Array, first_byte


class Accelerator(NamedTuple):
    target: Gpu
    # Takes the bytes that an array spans.
    upload: Callable[[Array, TensorInfo], Any]
    wait: Callable[[], None]


@functools.cache
def accelerator(prefers_torch: bool) -> Accelerator:
    """Raises `ToolchainError` if there is none."""
    target = device.device(0).target
    for name in ("torch", "cupy") if prefers_torch else ("cupy", "torch"):
        try:
            library = importlib.import_module(name)
        except ImportError:
            continue
        if name == "cupy":
            wait = library.cuda.runtime.deviceSynchronize
            return Accelerator(target, functools.partial(_to_cupy, library), wait)
        if library.cuda.is_available():
            return Accelerator(target, _to_torch, library.cuda.synchronize)
    raise ToolchainError("Running on a GPU needs CuPy, or a build of torch for CUDA.")


def _to_cupy(cupy: Any, memory: Array, info: TensorInfo) -> Any:
    if 0 in info.shape:
        return cupy.empty(info.shape, info.dtype.numpy)
    strides = tuple(stride * info.dtype.itemsize for stride in info.strides)
    start = cupy.asarray(memory).data + first_byte(info)
    return cupy.ndarray(info.shape, info.dtype.numpy, start, strides)


def _to_torch(memory: Array, info: TensorInfo) -> Any:
    if min(info.strides, default=0) < 0:
        raise InputError("torch has no negative strides. Install CuPy to run this call on a GPU.")
    return as_tensor(memory.view(info.dtype.numpy)).cuda().as_strided(info.shape, info.strides)
