"""A stand-in for the part of CuPy that fuser uses, on the mock driver's memory."""

import contextlib
import functools
import types
import weakref

import numpy as np

from tests.cuda.mock_driver import PRIMARY_CONTEXTS


class Pointer:
    def __init__(self, block, offset, device_id, lease=None):
        self.block, self.offset, self.device_id, self.lease = block, offset, device_id, lease
        self.ptr = block.ctypes.data + offset

    def __add__(self, offset):
        return Pointer(self.block, self.offset + offset, self.device_id, self.lease)


class Lease:
    """A block goes back to its pool when this is gone."""


class Event:
    """Its time is the sum of what `driver.cost` says of each launch before it, in milliseconds."""

    def __init__(self, driver):
        self.time, self.is_done = sum(map(driver.cost, driver.launches)), False

    def synchronize(self):
        self.is_done = True


def elapsed(start, stop):
    assert stop.is_done
    return stop.time - start.time


class Array:
    def __init__(self, shape, dtype, memptr, strides=None):
        self.data = memptr
        self.host = np.ndarray(shape, dtype, memptr.block, memptr.offset, strides)
        for name in ("shape", "dtype", "strides", "itemsize", "ndim", "size", "flags"):
            setattr(self, name, getattr(self.host, name))

    def get(self):
        return self.host.copy()

    def argmax(self):
        return self.host.argmax()

    def __setitem__(self, key, value):
        self.host[key] = value if np.isscalar(value) else value.host

    def set(self, values):
        assert (values.shape, values.dtype) == (self.shape, self.dtype)
        self.host[...] = values

    @property
    def T(self):
        return type(self)(self.shape[::-1], self.dtype, self.data, self.strides[::-1])

    def __getitem__(self, key):
        part = self.host[key]
        moved = self.data + (part.ctypes.data - self.data.ptr)
        return type(self)(part.shape, self.dtype, moved, part.strides)


def make(driver):
    """Its `allocations` counts the requests for memory, and `stream` is the current one."""
    cupy = types.ModuleType("cupy")
    cupy.stream, cupy.allocations = types.SimpleNamespace(ptr=0), 0
    cupy.stream.record = lambda: Event(driver)

    def current():
        return driver.contexts[-1] % 2

    class MemoryPool:
        """As CuPy's, it reuses a freed block at once, even one that a graph still writes to."""

        def __init__(self):
            self._free = {}

        def malloc(self, size):
            cupy.allocations += 1
            free, lease = self._free.setdefault((size, current()), []), Lease()
            block = free.pop() if free else driver.allocate(size)
            weakref.finalize(lease, free.append, block)
            return Pointer(block, 0, current(), lease)

    allocators = [MemoryPool().malloc]

    @contextlib.contextmanager
    def pushed(stack, value):
        stack.append(value)
        yield
        stack.pop()

    def device(number):
        same = driver.contexts[-1] and current() == number
        return pushed(driver.contexts, driver.contexts[-1] if same else PRIMARY_CONTEXTS[number])

    class ndarray(Array):
        @property
        def device(self):
            return device(self.data.device_id)

        def copy(self):
            return asarray(self.host)

        def __add__(self, other):
            return asarray(self.host + other.host)

    def empty(shape, dtype):
        return ndarray(shape, dtype, allocators[-1](np.empty(shape, dtype).nbytes))

    def asarray(values):
        values = np.asarray(values)
        array = empty(values.shape, values.dtype)
        array.host[...] = values
        return array

    cupy.ndarray, cupy.asarray, cupy.empty, cupy.asnumpy = ndarray, asarray, empty, ndarray.get
    cupy.matmul = lambda a, b: asarray(a.host @ b.host)
    cupy.cuda = types.SimpleNamespace(
        alloc=lambda size: allocators[-1](size),
        Device=device,
        MemoryPool=MemoryPool,
        using_allocator=functools.partial(pushed, allocators),
        runtime=types.SimpleNamespace(getDevice=current, deviceSynchronize=lambda: None),
        get_current_stream=lambda number=None: cupy.stream,
        get_elapsed_time=elapsed,
    )
    return cupy
