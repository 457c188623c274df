"""What a call needs from the library that owns its arrays: memory, the stream and products."""

from __future__ import annotations

import abc
import contextlib
import functools
import math
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from fuser.dtypes import DataType
from fuser.errors import InputError, ToolchainError
from fuser.plan import Launch, LibraryCall, Plan, Step
from fuser.runtime import _native
from fuser.runtime._native import Launcher, Variant
from fuser.runtime.arrays import torch_tensors
from fuser.runtime.cuda import device
from fuser.runtime.cuda.device import Device
from fuser.runtime.custom import library
from fuser.runtime.process import locks
from fuser.targets import Gpu

Sizes = tuple[int, ...]


class Place(NamedTuple):
    """One library's arrays on one GPU. The extension reads the fields by position."""

    framework: Framework
    device: Device
    kind: int
    number: int
    handle: object
    # The library's own, for each code.
    dtypes: tuple[Any, ...]
    empty: Callable[[Sizes, Sizes, Any], Any]
    view: Callable[[Any, Any, Sizes, Sizes, int], Any]
    # These give the current stream's handle, and the current GPU's number.
    stream: Callable[[], int]
    current: Callable[[], int]
    # Makes a call for which this GPU is not current, or that CuPy is capturing.
    detour: Callable[[Launcher, Sequence[object], Any], list[Any]]

    @property
    def is_capturing(self) -> bool:
        return _native.capture_of(self.handle, self.stream()) is not None

    def link(
        self, variant: Variant, plan: Plan, functions: Mapping[int, library.Function] | None = None
    ) -> None:
        """`functions` serve the steps of their numbers."""
        gpu = self.device

        def code(number: int, s: Step) -> Any:
            if functions and number in functions:
                return functions[number]
            if isinstance(s, Launch):
                return gpu.kernel(plan.sources[s.source], s.function, s.cluster is not None), gpu
            return self.framework.function(s, gpu.target) if isinstance(s, LibraryCall) else None

        variant.link(tuple(code(*each) for each in enumerate(plan.steps)))


class Framework(abc.ABC):
    name: str
    kind: int
    dtypes: tuple[Any, ...]

    def __init__(self) -> None:
        # The extension takes places to last for ever, and tells them apart by identity.
        self._places: dict[Device, Place] = {}

    def place(self, gpu: Device) -> Place:
        def detour(launcher: Launcher, inputs: Sequence[object], targets: Any) -> list[Any]:
            with self.entered(gpu):
                return launcher.run_in(self._places[gpu], inputs, targets)

        if gpu not in self._places:
            parts = (self.kind, gpu.number, gpu.handle, self.dtypes, *self.functions(gpu.number))
            self._places.setdefault(gpu, Place(self, gpu, *parts, detour))
        return self._places[gpu]

    @abc.abstractmethod
    def functions(self, number: int) -> tuple[Any, Any, Any, Any]:
        """`empty`, `view`, `stream` and `current`. A warm call goes through these."""

    @abc.abstractmethod
    def entered(self, gpu: Device) -> AbstractContextManager[Any]:
        """Within this, the library's allocations are safe to launch on."""

    @abc.abstractmethod
    def number_of(self, array: Any) -> int:
        """The number of the array's GPU, or -1."""

    @abc.abstractmethod
    def new_event(self) -> Any:
        """One that is recorded on the current stream, and notes the time."""

    @abc.abstractmethod
    def seconds_between(self, start: Any, stop: Any) -> float:
        """Waits for the second event."""

    def function(self, step: LibraryCall, target: Gpu) -> library.Function:
        return library.function_of(step, target)


class Torch(Framework):
    name, kind = "torch tensor", _native.TORCH

    def __init__(self) -> None:
        super().__init__()
        self._torch = torch = torch_tensors.bind()
        self.dtypes = tuple(getattr(torch, name) for name in _native.DTYPES)

    def functions(self, number: int) -> tuple[Any, Any, Any, Any]:
        native = self._torch._C
        self._torch.cuda.init()
        stream = functools.partial(native._cuda_getCurrentRawStream, number)
        # Inductor's allocator skips the dispatcher.
        empty = native._dynamo.guards._empty_strided_cuda
        return empty, torch_tensors.view, stream, native._cuda_getDevice

    def entered(self, gpu: Device) -> AbstractContextManager[Any]:
        guard: AbstractContextManager[Any] = self._torch.cuda.device(gpu.number)
        return guard

    def number_of(self, array: Any) -> int:
        return int(array.get_device()) if array.is_cuda else -1

    def new_event(self) -> Any:
        event = self._torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def seconds_between(self, start: Any, stop: Any) -> float:
        stop.synchronize()
        return float(start.elapsed_time(stop)) / 1000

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
    name, kind = "CuPy array", _native.CUPY

    def __init__(self, cupy: Any) -> None:
        super().__init__()
        self._cupy = cupy
        self.dtypes = tuple(DataType(name).numpy for name in _native.DTYPES)
        # For each capture: the pool that its graph uses, and a byte that is set when that is gone.
        self._pools: dict[int, tuple[Any, bytearray]] = {}
        _native.bind_cupy(cupy.ndarray)

    def functions(self, number: int) -> tuple[Any, Any, Any, Any]:
        cuda = self._cupy.cuda
        current_stream = cuda.get_current_stream
        return self._empty, self._view, lambda: current_stream(number).ptr, cuda.runtime.getDevice

    @contextlib.contextmanager
    def entered(self, gpu: Device) -> Iterator[None]:
        cuda = self._cupy.cuda
        with cuda.Device(gpu.number):
            capture = _native.capture_of(gpu.handle, cuda.get_current_stream(gpu.number).ptr)
            if capture is None:
                yield
            else:
                with cuda.using_allocator(self._pool_for(gpu, *capture).malloc):
                    yield

    def _pool_for(self, gpu: Device, capture: int, graph: int) -> Any:
        """CuPy's own pool would give a graph's temporaries to later arrays."""
        with locks.exclusive(self):
            if capture not in self._pools:
                ended = bytearray(1)
                with gpu.reporting():
                    _native.flag_end_of_graph(gpu.handle, graph, ended)
                # A pool whose graph is gone serves again, since freeing it would spoil the capture.
                spare = next((key for key, (_, flag) in self._pools.items() if flag[0]), None)
                pool = self._cupy.cuda.MemoryPool() if spare is None else self._pools.pop(spare)[0]
                self._pools[capture] = pool, ended
            return self._pools[capture][0]

    def number_of(self, array: Any) -> int:
        return int(array.data.device_id)

    def new_event(self) -> Any:
        return self._cupy.cuda.get_current_stream().record()

    def seconds_between(self, start: Any, stop: Any) -> float:
        stop.synchronize()
        return float(self._cupy.cuda.get_elapsed_time(start, stop)) / 1000

    def readable(self, array: Any) -> tuple[object, bool]:
        """As `hooks.adapt`. An unaligned array is copied by bytes, which need no alignment."""
        cupy, dtype = self._cupy, array.dtype
        if dtype.name not in _native.DTYPES or not dtype.isnative:
            return None, False
        steps = (
            stride for size, stride in zip(array.shape, array.strides, strict=True) if size > 1
        )
        is_even = not any(step % dtype.itemsize for step in steps)
        if is_even and array.data.ptr % DataType(dtype.name).real.itemsize == 0:
            return cupy.ndarray(array.shape, dtype, array.data, array.strides), False
        with self.entered(device.device(self.number_of(array))):
            shape, strides = (*array.shape, dtype.itemsize), (*array.strides, 1)
            copy = cupy.ndarray(shape, np.uint8, array.data, strides).copy()
            return cupy.ndarray(array.shape, dtype, copy.data, copy.strides[:-1]), True

    def _empty(self, shape: Sizes, strides: Sizes, dtype: Any) -> Any:
        cupy, size = self._cupy, dtype.itemsize
        memory = cupy.cuda.alloc(math.prod(shape) * size)
        return cupy.ndarray(shape, dtype, memory, [stride * size for stride in strides])

    def _view(self, base: Any, dtype: Any, shape: Sizes, strides: Sizes, offset: int) -> Any:
        if 0 in shape:
            return self._cupy.empty(shape, dtype)
        steps = tuple(stride * dtype.itemsize for stride in strides)
        return self._cupy.ndarray(shape, dtype, base.data + offset * dtype.itemsize, steps)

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
        cupy, (x, *_), (out,) = self._cupy, operands, results
        if descending:
            # Reversing twice keeps equal elements in their order.
            order = cupy.flip(cupy.argsort(cupy.flip(x, dim), dim), dim)
            order = x.shape[dim] - 1 - order
        else:
            order = cupy.argsort(x, dim)
        out[...] = order[(slice(None),) * dim + (slice(out.shape[dim]),)]


_torch_framework = functools.cache(Torch)
cupy_framework = functools.cache(CuPy)


def find_place(inputs: Sequence[Any], named: object = None) -> Place | None:
    """Where a call on these flat inputs runs, given the device that it names. None is the CPU."""
    first: tuple[Framework, int] | None = None
    places: dict[str, str] = {}
    for position, value in enumerate(inputs):
        if framework := _framework_of(value):
            number = framework.number_of(value)
            first = first or (framework, number)
            place = f"a {framework.name} on {f'cuda:{number}' if number >= 0 else value.device}"
            places.setdefault(place, f"argument {position} is {place}")
        elif isinstance(value, np.ndarray):
            places.setdefault("NumPy", f"argument {position} is a NumPy array")
    if len(places) > 1:
        raise InputError(
            f"A call's arrays must be of one kind and on one device, but "
            f"{' and '.join(places.values())}."
        )
    gpu = re.fullmatch(r"cuda|cuda:(\d+)|(\d+)", str(named))
    wanted = gpu and (gpu[1] or gpu[2])
    if gpu and not places:
        torch = _torch_with_gpu()
        first = _torch_framework(), int(wanted or torch.cuda.current_device())
    if first is None or first[1] < 0:
        if named is None or str(named).partition(":")[0] == "cpu":
            return None
        raise InputError(f"The device is {named!r}, but this call can run only on 'cpu'.")
    if named is not None and not (gpu and wanted in (None, str(first[1]))):
        raise InputError(f"The device is {named!r}, but {', '.join(places.values())}.")
    return first[0].place(device.device(first[1]))


def _torch_with_gpu() -> Any:
    torch = torch_tensors.bind()
    if not torch.cuda.is_available():
        raise ToolchainError(
            "This call returns torch tensors on a GPU, but torch finds none. "
            "It needs an NVIDIA driver, and a build of torch for CUDA."
        )
    return torch


def _framework_of(value: object) -> Framework | None:
    """Neither library is imported before the user does."""
    cupy = sys.modules.get("cupy")
    if torch_tensors.is_tensor(value):
        return _torch_framework()
    return cupy_framework(cupy) if cupy and isinstance(value, cupy.ndarray) else None
