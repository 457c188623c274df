"""Arrays of the same library and on the same device as a call's, and copies of its arguments."""

from __future__ import annotations

import math
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from fuser.arguments import TensorInfo
from fuser.dtypes import DataType
from fuser.runtime import _native
from fuser.runtime.arrays import torch_tensors
from fuser.runtime.arrays.inputs import describe
from fuser.tuning.job import Job

# A copy starts at the same place in a cache line as its original.
_LINE = 64
# The widest dtype, as torch can view memory only as narrower ones.
_BLOCK = DataType.ComplexDouble


class Arrays:
    def __init__(self, job: Job) -> None:
        self._empty: Callable[[Any, Any, Any], Any]
        self._view: Callable[[Any, Any, Any, Any, int], Any]
        if place := job.place:
            self._empty, self._view, dtypes = place.empty, place.view, place.dtypes
        elif job.uses_torch:
            torch = torch_tensors.bind()
            self._empty = lambda shape, _, dtype: torch.empty(shape, dtype=dtype, device="cpu")
            self._view = torch_tensors.view
            dtypes = tuple(getattr(torch, name) for name in _native.DTYPES)
        else:
            self._empty, self._view = lambda shape, _, dtype: np.empty(shape, dtype), _numpy_view
            dtypes = tuple(DataType(name).numpy for name in _native.DTYPES)
        self._dtypes = dict(zip(_native.DTYPES, dtypes, strict=True))

    def memory(self, size: int) -> Any:
        return self._empty((size // _BLOCK.itemsize + 1,), (1,), self._dtypes[_BLOCK.value])

    def view(self, memory: Any, info: TensorInfo, offset: int = 0) -> Any:
        return self._view(memory, self._dtypes[info.dtype.value], info.shape, info.strides, offset)

    def bytes_of(self, array: Any, size: int, offset: int = 0) -> Any:
        """`offset` counts from the array's first element."""
        return self._view(array, self._dtypes["uint8"], (size,), (1,), offset)

    def from_host(self, values: Any) -> Any:
        """A copy of a row-major NumPy array."""
        memory, shape = self.memory(values.nbytes), values.shape
        upload(self.bytes_of(memory, values.nbytes), values.reshape(-1).view(np.uint8))
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return self.view(memory, TensorInfo(DataType(values.dtype.name), shape, strides))


def _numpy_view(base: Any, dtype: Any, shape: Any, strides: Any, offset: int) -> Any:
    size = dtype.itemsize
    interface = {
        "version": 3,
        "typestr": f"|V{size}",
        "shape": shape,
        "strides": tuple(stride * size for stride in strides),
        "data": (base.ctypes.data + offset * size, False),
    }
    return np.asarray(types.SimpleNamespace(base=base, __array_interface__=interface)).view(dtype)


def to_host(array: Any) -> Any:
    """A NumPy array, which shares the memory if that is the CPU's."""
    return array.get() if hasattr(array, "get") else np.asarray(torch_tensors.as_numpy(array))


def upload(array: Any, values: Any) -> None:
    if hasattr(array, "set"):
        array.set(values)
    else:
        array[...] = torch_tensors.as_tensor(values) if torch_tensors.is_tensor(array) else values


class Copies:
    """`inputs` has copies for the arguments at `positions`, and for all that overlap them."""

    def __init__(self, arrays: Arrays, job: Job, positions: Collection[int]) -> None:
        # As the launcher reads them, which may be copies already.
        originals = [value for value, _ in _native.describe(job.inputs)]
        self.inputs: list[Any] = list(originals)
        # The bytes of each copy and of its original, and the layout of both.
        self._parts: list[tuple[Any, Any, TensorInfo]] = []
        infos = {n: a for n, a in enumerate(describe(originals)) if isinstance(a, TensorInfo)}
        for group in _overlapping(infos):
            if not any(n in positions for n in group):
                continue
            start = infos[group[0]].span().start // _LINE * _LINE
            memory = arrays.memory(max(infos[n].span().stop for n in group) - start + _LINE)
            start -= -(describe([memory])[0].address or 0) % _LINE  # type: ignore[union-attr]
            for n in group:
                info, span, address = infos[n], infos[n].span(), infos[n].address or 0
                copy = arrays.view(memory, info, (address - start) // info.dtype.itemsize)
                ours, theirs = (
                    arrays.bytes_of(each, len(span), span.start - address)
                    for each in (copy, originals[n])
                )
                self.inputs[n] = copy
                self._parts.append((ours, theirs, info))

    def restore(self) -> None:
        for ours, theirs, _ in self._parts:
            ours[...] = theirs

    def change(self, function: Callable[[Any, DataType], None]) -> None:
        """Let a function change each copy, which it sees as a NumPy array."""
        for ours, _, info in self._parts:
            host = np.array(to_host(ours))
            first = host[(info.address or 0) - info.span().start :]
            function(_numpy_view(first, info.dtype.numpy, info.shape, info.strides, 0), info.dtype)
            upload(ours, host)


def _overlapping(infos: dict[int, TensorInfo]) -> Sequence[list[int]]:
    """Groups of positions, each from its lowest address. Empty arrays are in none."""
    groups: list[list[int]] = []
    stop = 0
    for n in sorted((n for n in infos if infos[n].span()), key=lambda n: infos[n].span().start):
        if infos[n].span().start >= stop:
            groups.append([])
        groups[-1].append(n)
        stop = max(stop, infos[n].span().stop)
    return groups
