"""Sends calls on host arrays through the GPU launcher, with the emulator as its device."""

import contextlib
import ctypes
import functools
import math
import sys
from unittest import mock

import numpy as np
import pytest

from fuser import executable
from fuser.errors import InputError
from fuser.runtime import hooks, nvrtc
from fuser.runtime.cuda import frameworks
from fuser.runtime.cuda.device import Failures
from fuser.runtime.cuda.launcher import GpuLauncher
from fuser.runtime.inputs import describe_each
from fuser.targets import Gpu
from tests.cuda.emulator import FailedAssertion, Module

_modules = {}


class EmulatedDevice:
    # Those that NVRTC must also compile each source for.
    architectures = ()

    def __init__(self, target):
        self.target = target
        # Each source that was used, and each launch's function, shape and worst bank conflict.
        self.sources, self.launches = {}, []
        # The arrays of the next launch.
        self.regions = []
        self._pinned = ctypes.create_string_buffer(512)
        self._failures = Failures(ctypes.addressof(self._pinned))

    def enter(self, stream):
        return stream

    def kernel(self, source, function):
        self.sources[source.key] = source.text
        if source.key not in _modules:
            for architecture in self.architectures:
                nvrtc.compile(source.text, architecture)
            _modules[source.key] = Module(source.text)
        return _modules[source.key], function

    def configuration(self, *shape):
        return shape

    def launch(self, stream, shape, kernel, arguments):
        module, function = kernel
        start = self._failures.address
        regions, self.regions = [*self.regions, range(start, start + len(self._pinned))], []
        if max(map(len, regions)) > 2**28:
            pytest.skip("too large to emulate")
        *shape, cluster = shape
        try:
            conflicts = module.launch(function, *shape, arguments, regions, self.target, cluster)
        except FailedAssertion as failure:
            raise InputError(str(failure)) from None
        self.launches.append((function, tuple(shape), conflicts))

    def failures(self):
        return self._failures

    def nowhere(self):
        return self._failures.address + 256

    def raise_earlier_failure(self):
        if message := self._failures.take():
            raise InputError(message)


class OnHost:
    """Makes a framework's host arrays stand for arrays on the emulated device."""

    def device(self, index):
        return self.emulated

    def address(self, array):
        info = self.describe(array)
        self.emulated.regions.append(info.span())
        return info.address

    def index_of(self, array):
        return 0

    def current_index(self):
        return 0

    def on(self, index):
        return contextlib.nullcontext()

    def stream(self, index):
        return 0


class NumPy(OnHost, frameworks.Framework):
    name = "NumPy array"

    def signature(self, array):
        return type(array), array.dtype, array.shape, array.strides, array.flags.num

    def plain(self, array, position):
        stand_in, is_copy = hooks.adapt(array, position)
        return stand_in if is_copy else array

    def describe(self, array):
        (info,) = describe_each([array])
        return None if isinstance(info, str) else info

    def allocator(self, dtype, shape, strides, index):
        def allocate():
            # Every float is NaN until a kernel writes it.
            memory = np.full(math.prod(shape) * dtype.itemsize, 0xFF, np.uint8)
            return self.view(memory.view(dtype.numpy), dtype, shape, strides, 0)

        return allocate

    def view(self, base, dtype, shape, strides, offset):
        if 0 in shape:
            return np.empty(shape, dtype.numpy)
        return np.asarray(_View(base, dtype, shape, strides, offset)).view(dtype.numpy)

    def mark_written(self, array):
        if not array.flags.writeable:
            raise InputError("The fusion writes to an argument, but it is read-only.")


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
    def allocator(self, dtype, shape, strides, index):
        kind = getattr(self._torch, dtype.value)
        return functools.partial(self._torch.empty_strided, shape, strides, dtype=kind)


@contextlib.contextmanager
def emulated(target=Gpu()):  # noqa: B008
    """Fusions that are first run inside this take the CUDA path for good. Gives the device.

    Unlike on a GPU, an index out of range is reported by the call that it is in.
    """
    device = EmulatedDevice(target)

    @functools.cache
    def make(kind):
        framework = kind()
        framework.emulated = device
        return framework

    def framework_of(kind):
        if "torch" in sys.modules and issubclass(kind, sys.modules["torch"].Tensor):
            return make(Torch)
        return make(NumPy) if issubclass(kind, np.ndarray) else None

    def route(owner):
        def launcher(kind):
            check = functools.partial(executable.check_arguments, owner.fusion)
            return GpuLauncher(check, owner.find_gpu_plan, framework_of, lambda: make(kind))

        for_arrays, for_tensors = launcher(NumPy), launcher(Torch)

        def launch(inputs, named=None):
            describe_each(inputs)
            results = (for_tensors if named else for_arrays)(inputs, "cuda")
            device.raise_earlier_failure()
            return results

        owner.launch = launch

    # An enclosing emulation gives way.
    others = [each for each in executable.observers if each.__module__ != __name__]
    with mock.patch.object(executable, "observers", [route, *others]):
        yield device
