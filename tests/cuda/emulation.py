"""Sends calls on host arrays through the native executor's GPU path, to the mock driver."""

import contextlib
import functools
import math
import time
import types
from unittest import mock

import numpy as np
import pytest

from fuser import DataType, executable
from fuser.arguments import TensorInfo
from fuser.errors import FuserError, InputError
from fuser.runtime import _native, hooks
from fuser.runtime.arrays import torch_tensors
from fuser.runtime.arrays.inputs import describe_each, flatten
from fuser.runtime.building import nvrtc
from fuser.runtime.cuda import device, frameworks
from fuser.targets import Gpu
from tests.cuda.emulator import FailedAssertion
from tests.cuda.mock_driver import Driver, module_of


class EmulatedDevice(device.Device):
    # Those that NVRTC must also compile each source for.
    architectures = ()

    def __init__(self, target):
        self.driver = Driver(target)
        # So each temporary is new and has its exact size, and the emulator sees a stray access.
        self.driver.has_memory = False
        super().__init__(0, self.driver.path)
        self.sources = {}

    @property
    def launches(self):
        """Each launch's function, shape and worst bank conflict."""
        return [(name, shape, worst) for name, _, _, shape, worst in self.driver.launches]

    def kernel(self, source, function, clustered):
        if source.key not in self.sources:
            for architecture in self.architectures:
                nvrtc.compile(source.text, architecture)
            module_of(source.text)
            self.sources[source.key] = source.text
            self._libraries[source.key] = self.driver.new_handle(source.text)
        return super().kernel(source, function, clustered)


class OnHost:
    """Makes a library's host arrays stand for arrays on the emulated device."""

    def functions(self, number):
        return self.empty, self.view, lambda: 0, lambda: 0

    def entered(self, gpu):
        return contextlib.nullcontext()

    def number_of(self, array):
        return 0

    def new_event(self):
        return time.perf_counter()

    def seconds_between(self, start, stop):
        return stop - start


class Result(np.ndarray):
    """It tells its address as CuPy's arrays do."""

    @property
    def data(self):
        return types.SimpleNamespace(ptr=self.ctypes.data, device_id=0)


class NumPy(OnHost, frameworks.Framework):
    name, kind = "NumPy array", _native.CUPY
    dtypes = tuple(DataType(name).numpy for name in _native.DTYPES)

    def empty(self, shape, strides, dtype):
        memory = self.driver.allocate(math.prod(shape) * dtype.itemsize)
        return self.view(memory, dtype, shape, strides, 0).view(Result)

    def view(self, base, dtype, shape, strides, offset):
        if 0 in shape:
            return np.empty(shape, dtype)
        return np.asarray(_View(base, dtype, shape, strides, offset)).view(dtype)


class _View:
    def __init__(self, base, dtype, shape, strides, offset):
        self.base = base
        self.__array_interface__ = {
            "version": 3,
            "typestr": f"|V{dtype.itemsize}",
            "shape": shape,
            "strides": tuple(stride * dtype.itemsize for stride in strides),
            "data": (base.ctypes.data + offset * dtype.itemsize, not base.flags.writeable),
        }


class Torch(OnHost, frameworks.Torch):
    view = staticmethod(torch_tensors.view)

    def empty(self, shape, strides, dtype):
        tensor = self._torch.empty_strided(shape, strides, dtype=dtype)
        self.driver.lent.append(range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes))
        return tensor


def emulated_place(kind=NumPy, gpu=None):
    framework, gpu = kind(), gpu or EmulatedDevice(Gpu())
    framework.driver = gpu.driver
    return framework.place(gpu)


def run_emulated(launcher, place, inputs):
    """Unlike on a GPU, an index out of range is reported by the call that it is in."""
    driver = place.device.driver
    driver.install()
    flat = flatten(inputs)
    # A copy that the launcher made itself would be no memory of the device's.
    adapted = [hooks.adapt(value, position) for position, value in enumerate(flat)]
    read = [
        copy if is_copy else value for value, (copy, is_copy) in zip(flat, adapted, strict=True)
    ]
    described = describe_each([[value] for value in read])
    driver.lent = [info.span() for info in described if isinstance(info, TensorInfo)]
    driver.error, driver.is_stopped = None, False
    try:
        results = launcher.run_in(place, [[value] for value in read])
    except FuserError:
        if driver.error is None:
            raise
    if isinstance(driver.error, FailedAssertion):
        raise InputError(str(driver.error))
    if isinstance(driver.error, OverflowError):
        pytest.skip(str(driver.error))
    if driver.error:
        raise driver.error
    plain = {id(each): np.asarray(each) for each in results if isinstance(each, Result)}
    return [plain.get(id(each), each) for each in results]


@contextlib.contextmanager
def emulated(target=Gpu()):  # noqa: B008
    """Fusions that are first run inside this take the CUDA path for good. Gives the device."""
    gpu = EmulatedDevice(target)

    place_for = functools.cache(lambda kind: emulated_place(kind, gpu))

    def route(owner):
        def launch(inputs, named=None):
            uses_torch = named or any(map(torch_tensors.is_tensor, flatten(inputs)))
            return run_emulated(owner.launcher, place_for(Torch if uses_torch else NumPy), inputs)

        owner.launch = launch

    # An enclosing emulation gives way.
    others = [each for each in executable.observers if each.__module__ != __name__]
    with mock.patch.object(executable, "observers", [route, *others]):
        yield gpu
