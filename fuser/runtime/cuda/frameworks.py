"""What a call needs from the library that owns its arrays: memory, the stream and products."""

from __future__ import annotations

import abc
import functools
import math
import sys
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from fuser.arguments import TensorInfo
from fuser.dtypes import DataType
from fuser.errors import InputError, ToolchainError
from fuser.plan import LibraryCall
from fuser.runtime import _native, library, torch_tensors
from fuser.runtime.cuda import device
from fuser.targets import Gpu

Sizes = tuple[int, ...]


class Framework(abc.ABC):
    name: str

    def device(self, index: int) -> device.Device:
        return device.device(index)

    @abc.abstractmethod
    def signature(self, array: Any) -> Hashable:
        """Quick to make, and equal for arrays that differ only in address and contents."""

    @abc.abstractmethod
    def address(self, array: Any) -> int: ...

    @abc.abstractmethod
    def index_of(self, array: Any) -> int:
        """The number of the array's GPU, or -1."""

    @abc.abstractmethod
    def plain(self, array: Any, position: int) -> Any:
        """The array, or a copy of it if kernels cannot read it as it is."""

    @abc.abstractmethod
    def describe(self, array: Any) -> TensorInfo | None:
        """None for a dtype that fuser lacks."""

    @abc.abstractmethod
    def current_index(self) -> int: ...

    @abc.abstractmethod
    def on(self, index: int) -> AbstractContextManager[Any]: ...

    @abc.abstractmethod
    def stream(self, index: int) -> int:
        """The handle of the current stream."""

    @abc.abstractmethod
    def allocator(
        self, dtype: DataType, shape: Sizes, strides: Sizes, index: int
    ) -> Callable[[], Any]:
        """Makes dense arrays on the current stream, which keeps their reuse in order."""

    @abc.abstractmethod
    def view(
        self, base: Any, dtype: DataType, shape: Sizes, strides: Sizes, offset: int
    ) -> Any: ...

    @abc.abstractmethod
    def mark_written(self, array: Any) -> None: ...

    def function(self, step: LibraryCall, target: Gpu) -> library.Function:
        return library.function_of(step, target)


class Torch(Framework):
    name = "torch tensor"

    def __init__(self) -> None:
        self._torch = torch_tensors.bind()

    def signature(self, array: Any) -> Hashable:
        try:
            lazy = array.is_neg() or array.is_conj() or not array.data_ptr()
            return array.__class__, array.dtype, array.shape, array.stride(), array.device, lazy
        except RuntimeError:
            return None  # it has no strides or no data, and `plain` refuses it

    def address(self, array: Any) -> int:
        address: int = array.data_ptr()
        return address

    def index_of(self, array: Any) -> int:
        return int(array.get_device()) if array.is_cuda else -1

    def plain(self, array: Any, position: int) -> Any:
        stand_in, is_copy = torch_tensors.readable(array, position)
        return stand_in if is_copy else array

    def describe(self, array: Any) -> TensorInfo | None:
        name = str(array.dtype).removeprefix("torch.")
        if name not in _native.DTYPES:
            return None
        return TensorInfo(DataType(name), tuple(array.shape), array.stride(), array.data_ptr())

    def current_index(self) -> int:
        return int(self._torch.cuda.current_device())

    def on(self, index: int) -> AbstractContextManager[Any]:
        guard: AbstractContextManager[Any] = self._torch.cuda.device(index)
        return guard

    def stream(self, index: int) -> int:
        return int(self._torch._C._cuda_getCurrentRawStream(index))

    def allocator(
        self, dtype: DataType, shape: Sizes, strides: Sizes, index: int
    ) -> Callable[[], Any]:
        torch = self._torch
        kind, place = getattr(torch, dtype.value), torch.device("cuda", index)
        return functools.partial(torch.empty_strided, shape, strides, dtype=kind, device=place)

    def view(self, base: Any, dtype: DataType, shape: Sizes, strides: Sizes, offset: int) -> Any:
        return torch_tensors.view(base, getattr(self._torch, dtype.value), shape, strides, offset)

    def mark_written(self, array: Any) -> None:
        self._torch.autograd.graph.increment_version(array)

    def function(self, step: LibraryCall, target: Gpu) -> library.Function:
        if step.name in ("matmul", "linear"):
            dtype = step.arrays[-1].dtype
            if not (dtype.is_float or dtype.is_complex):
                raise InputError(
                    f"{step.where}: {step.name}: torch has no product of {dtype.value} matrices "
                    "on a GPU. Cast them to a floating-point type."
                )
        return super().function(step, target)


class CuPy(Framework):
    name = "CuPy array"

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy

    def signature(self, array: Any) -> Hashable:
        return array.dtype, array.shape, array.strides, array.data.device_id

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def index_of(self, array: Any) -> int:
        return int(array.data.device_id)

    def plain(self, array: Any, position: int) -> Any:
        if any(stride % array.itemsize for stride in array.strides):
            raise InputError(f"Argument {position} has a stride that splits an element.")
        return array

    def describe(self, array: Any) -> TensorInfo | None:
        if array.dtype.name not in _native.DTYPES or not array.dtype.isnative:
            return None
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return TensorInfo(DataType(array.dtype.name), array.shape, strides, self.address(array))

    def current_index(self) -> int:
        return int(self._cupy.cuda.runtime.getDevice())

    def on(self, index: int) -> AbstractContextManager[Any]:
        guard: AbstractContextManager[Any] = self._cupy.cuda.Device(index)
        return guard

    def stream(self, index: int) -> int:
        return int(self._cupy.cuda.get_current_stream(index).ptr)

    def allocator(
        self, dtype: DataType, shape: Sizes, strides: Sizes, index: int
    ) -> Callable[[], Any]:
        cupy, kind, size = self._cupy, dtype.numpy, math.prod(shape) * dtype.itemsize
        steps = tuple(stride * dtype.itemsize for stride in strides)
        return lambda: cupy.ndarray(shape, kind, cupy.cuda.alloc(size), steps)

    def view(self, base: Any, dtype: DataType, shape: Sizes, strides: Sizes, offset: int) -> Any:
        if 0 in shape:
            return self._cupy.empty(shape, dtype.numpy)
        steps = tuple(stride * dtype.itemsize for stride in strides)
        return self._cupy.ndarray(shape, dtype.numpy, base.data + offset * dtype.itemsize, steps)

    def mark_written(self, array: Any) -> None:
        """CuPy keeps no versions."""

    def function(self, step: LibraryCall, target: Gpu) -> library.Function:
        functions: dict[str, Callable[..., None]] = {
            "matmul": self._matmul,
            "linear": self._linear,
            "argsort": self._argsort,
        }
        if step.name not in functions:
            return super().function(step, target)
        return functools.partial(functions[step.name], **dict(step.attributes))

    def _matmul(self, operands: Sequence[Any], results: Sequence[Any]) -> None:
        results[0][...] = self._cupy.matmul(*operands)

    def _linear(self, operands: Sequence[Any], results: Sequence[Any]) -> None:
        x, weight, *bias = operands
        results[0][...] = sum(bias, start=self._cupy.matmul(x, weight.T))

    def _argsort(
        self, operands: Sequence[Any], results: Sequence[Any], dim: int, descending: bool
    ) -> None:
        cupy, (x,) = self._cupy, operands
        if descending:
            # Reversing twice keeps equal elements in their order.
            order = cupy.flip(cupy.argsort(cupy.flip(x, dim), dim), dim)
            results[0][...] = x.shape[dim] - 1 - order
        else:
            results[0][...] = cupy.argsort(x, dim)


@functools.cache
def torch_framework() -> Framework:
    return Torch()


def framework_without_arrays() -> Framework:
    """Torch, of which no tensor has shown yet that it can reach a GPU."""
    if not torch_tensors.bind().cuda.is_available():
        raise ToolchainError(
            "This call returns torch tensors on a GPU, but torch finds none. "
            "It needs an NVIDIA driver, and a build of torch for CUDA."
        )
    return torch_framework()


_cupy_framework = functools.cache(CuPy)


def framework_of(kind: type) -> Framework | None:
    """The library whose arrays have this type. Neither is imported before the user does."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and issubclass(kind, torch.Tensor):
        return torch_framework()
    return _cupy_framework(cupy) if cupy and issubclass(kind, cupy.ndarray) else None


def describe_if_on_gpu(value: object, position: int) -> object:
    framework = framework_of(type(value))
    if framework is None or framework.index_of(value) < 0:
        return value
    info = framework.describe(framework.plain(value, position))
    if info is None:
        raise unknown_dtype(value, position)
    return info


def unknown_dtype(array: Any, position: int) -> InputError:
    return InputError(f"Argument {position} has dtype {array.dtype}, which fuser.DataType lacks.")
