"""Descriptions of arrays from shapes and dtypes, and arrays from descriptions."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import mmap
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuser.arguments import TensorInfo
from fuser.dtypes import DataType
from fuser.errors import InputError
from fuser.runtime.arrays.inputs import flatten
from fuser.runtime.arrays.torch_tensors import as_numpy

Array = NDArray[Any]

# As NumPy has it.
_HUGE_PAGES_FROM = 4 << 20
DTYPES = {d.value: d for d in DataType if d not in (DataType.Index, DataType.Null)}


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def describe_shapes(inputs: Sequence[Any]) -> list[Any]:
    """The inputs of a call, flattened, with a `TensorInfo` for each that is only described."""
    # A description is a tuple too, so it must be known before the flattening.
    is_sequence = isinstance(inputs, list | tuple)
    return flatten([describe_one(value) for value in inputs] if is_sequence else inputs)


def describe_one(value: Any) -> Any:
    """A `TensorInfo` for `(shape, dtype)`, `(shape, dtype, strides)` or a torch tensor.

    Anything else stays as it is. A tensor on the CPU does too, as its address matters.
    """
    if hasattr(value, "is_cpu") and not value.is_cpu:
        value = value.shape, value.dtype, value.stride()
    if not isinstance(value, tuple) or len(value) not in (2, 3):
        return value
    if not isinstance(value[0], tuple | list):
        return value
    try:
        shape = tuple(map(operator.index, value[0]))
        strides = tuple(map(operator.index, value[2])) if value[2:] else row_major(shape)
    except TypeError:
        raise InputError(f"The sizes and strides in {value!r} must be integers.") from None
    if min(shape, default=0) < 0 or len(strides) != len(shape) or math.prod(shape) >= 2**63:
        raise InputError(f"No array has the shape {list(shape)} and the strides {list(strides)}.")
    return TensorInfo(_dtype(value[1]), shape, strides)


def _dtype(given: Any) -> DataType:
    name = given.value if isinstance(given, DataType) else str(given).removeprefix("torch.")
    if isinstance(given, type):
        name = np.dtype(given).name
    if name not in DTYPES:
        raise InputError(f"{given!r} is not a dtype. Choose from {', '.join(DTYPES)}.")
    return DTYPES[name]


def span_bytes(info: TensorInfo) -> int:
    """From the array's lowest byte to its highest."""
    span = dataclasses.replace(info, address=0).span()
    return span.stop - span.start


def first_byte(info: TensorInfo) -> int:
    """Where the first element lies in that span."""
    return -dataclasses.replace(info, address=0).span().start


def fresh_memory(size: int) -> Array:
    """Zero bytes in pages of their own, so that their alignment is no accident of the heap."""
    pages = mmap.mmap(-1, size + 1, flags=mmap.MAP_PRIVATE)
    if size >= _HUGE_PAGES_FROM:
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8, size)


def view_of(memory: Array, info: TensorInfo) -> Array:
    """The array that spans these bytes."""
    if 0 in info.shape:
        return np.empty(info.shape, info.dtype.numpy)
    strides = [stride * info.dtype.itemsize for stride in info.strides]
    return np.ndarray(info.shape, info.dtype.numpy, memory.data, first_byte(info), strides)


def memory_for(value: Any, info: TensorInfo) -> Array:
    """The bytes of a copy of `value` that is laid out as `info` says.

    For a value that is only described, floats are random, and the rest are 0 to serve as indices.
    """
    memory = fresh_memory(span_bytes(info))
    if not isinstance(value, TensorInfo):
        is_cupy = hasattr(value, "get")
        view_of(memory, info)[...] = value.get() if is_cupy else as_numpy(value)
    elif info.dtype.real.is_float:
        numbers = memory.view(info.dtype.real.numpy)
        numbers[:] = np.random.default_rng(0).random(numbers.size, np.float32) + 0.5
    return memory
