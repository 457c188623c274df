"""The rare paths of a call, which the extension leaves to Python."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import numpy as np

from fuser import settings
from fuser.dtypes import DataType
from fuser.errors import InputError
from fuser.runtime import _native
from fuser.runtime.arrays import torch_tensors
from fuser.runtime.cuda import frameworks
from fuser.runtime.process import container

_POOL_BYTES = 2**30


def bind() -> None:
    _native.bind_hooks(adapt, _numpy_dtype, _select_device, _limits)
    settings.observers.append(_native.forget_limits)


def adapt(value: object, position: int) -> tuple[object, bool]:
    """Give a stand-in that the extension can read, or None, and whether it is a copy."""
    if isinstance(value, np.generic):
        return (value.item() if value.dtype.name in _native.DTYPES else None), False
    if isinstance(value, np.ndarray):
        if "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray):
            raise InputError(
                f"Argument {position} is a masked array, and a fusion would ignore its mask. "
                "Pass the result of its filled() method."
            )
        array = np.asarray(value)
        if array.dtype.name not in _native.DTYPES:
            return None, False
        axes = zip(array.shape, array.strides, strict=True)
        splits = any(size > 1 and stride % array.itemsize for size, stride in axes)
        if array.flags.aligned and array.dtype.isnative and not splits:
            return array, False
        return array.astype(array.dtype.newbyteorder("="), order="K"), True
    if torch_tensors.is_tensor(value):
        return torch_tensors.adapt(value, position)
    if isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ())):
        return frameworks.cupy_framework(sys.modules["cupy"]).readable(value)
    return None, False


def _numpy_dtype(name: str) -> object:
    return DataType(name).numpy


def _select_device(device: object, inputs: Sequence[object]) -> frameworks.Place | None:
    """A call with no arrays that names a device gives torch tensors."""
    if not any(isinstance(value, np.ndarray) for value in inputs) and str(device).startswith("cpu"):
        torch_tensors.bind()
    return frameworks.find_place(inputs, device)


def _limits() -> tuple[int, ...]:
    """The three counts of `set_thread_limits` in threads.h, and the pool's two limits."""
    threads = settings.num_threads(), settings.openmp_threads(), container.cpu_quota()
    quarter = container.memory_bytes() // 4
    pool = map(settings.pool_bytes, (min(_POOL_BYTES, quarter), quarter))
    return *(min(count, 2**31 - 1) for count in threads), *pool
