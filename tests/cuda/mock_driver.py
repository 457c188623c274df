"""A stand-in for libcuda and for CuPy, under the real cuda-core, with the emulator as its GPUs.

The driver has no function that waits, so a call that synchronises fails. Install it in a process
of its own, before cuda-core looks for a driver.
"""

import contextlib
import ctypes
import sys
import types
import weakref
from ctypes import c_char_p, c_int, c_uint, c_void_p

import numpy as np

from fuser.runtime import nvrtc
from tests.cuda.emulator import Module, build

LIBRARY = """
extern "C" {
void *(*find)(const char *);
int cuGetProcAddress_v2(const char *name, void **function, int, unsigned long long, int *status) {
    *function = find(name);
    if (status) *status = 0;
    return 0;
}
}
"""
NOT_SUPPORTED = 801
# CUdevice_attribute: threads in a block, blocks in a grid, shared memory, multiprocessors, and the
# compute capability.
ATTRIBUTES = {1: 1024, 5: 2**31 - 1, 8: 48 << 10, 16: 108, 75: 8, 76: 0}
CONTEXTS = (0x1000, 0x1001)


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared", c_uint),
        ("stream", c_void_p),
    )


def put(pointer, value, kind=c_void_p):
    kind.from_address(pointer).value = value


class Driver:
    def __init__(self):
        self.context = 0
        # (function, stream, context) for each launch, and the names of the other calls.
        self.launches, self.calls = [], []
        self.memory = weakref.WeakValueDictionary()
        self._sources, self._objects, self._callbacks = {}, [None], []

    def allocate(self, size):
        block = np.full(size, 0xFF, np.uint8)
        self.memory[block.ctypes.data] = block
        return block

    def find(self, name):
        name = name.decode()
        function = getattr(self, name, None)

        def call(*arguments):
            self.calls.append(name)
            if function is None:
                return NOT_SUPPORTED
            return function(*arguments[: function.__code__.co_argcount - 1]) or 0

        self._callbacks.append(ctypes.CFUNCTYPE(c_int, *[ctypes.c_size_t] * 6)(call))
        return ctypes.cast(self._callbacks[-1], c_void_p).value

    def _handle(self, pointer, value):
        self._objects.append(value)
        put(pointer, len(self._objects) - 1)

    def cuInit(self):
        pass

    def cuGetErrorName(self, code, text):
        put(text, b"CUDA_ERROR_MOCK", c_char_p)

    cuGetErrorString = cuGetErrorName

    def cuDriverGetVersion(self, version):
        put(version, 13050, c_int)

    def cuDeviceGetCount(self, count):
        put(count, len(CONTEXTS), c_int)

    def cuDeviceGet(self, device, number):
        put(device, number, c_int)

    def cuDeviceGetAttribute(self, value, attribute):
        put(value, ATTRIBUTES[c_int(attribute).value], c_int)

    def cuDevicePrimaryCtxRetain(self, context, device):
        put(context, CONTEXTS[c_int(device).value])

    def cuCtxSetCurrent(self, context):
        self.context = context

    def cuCtxGetCurrent(self, context):
        put(context, self.context)

    def cuCtxGetDevice(self, device):
        put(device, CONTEXTS.index(self.context), c_int)

    def cuMemAllocHost(self, pointer, size):
        self._objects.append(self.allocate(size))
        put(pointer, self._objects[-1].ctypes.data)

    def cuMemFreeHost(self):
        pass

    def cuLibraryLoadData(self, library, code):
        # An ELF header holds the file's size, so reading on is safe once that matches.
        alike = (c for c in self._sources if ctypes.string_at(code, 64) == c[:64])
        cubin = next(c for c in alike if ctypes.string_at(code, len(c)) == c)
        self._handle(library, self._sources[cubin])

    def cuLibraryGetKernel(self, kernel, library, name):
        self._handle(kernel, (self._objects[library], ctypes.string_at(name).decode()))

    def cuLaunchKernelEx(self, configuration, kernel, parameters):
        source, name = self._objects[kernel]
        shape = LaunchConfig.from_address(configuration)
        count = source.split(f") {name}(")[1].split(")")[0].count(",") + 1
        pointers = (c_void_p * count).from_address(parameters)
        arguments = [ctypes.c_int64.from_address(pointer).value for pointer in pointers]
        regions = [range(start, start + block.size) for start, block in self.memory.items()]
        Module(source).launch(
            name, shape.grid[0], shape.block[:2], shape.shared, arguments, regions
        )
        self.launches.append((name, shape.stream, self.context))


def install():
    """Gives the driver, and the module that `import cupy` now finds."""
    driver, compile_source = Driver(), nvrtc.compile

    def remembering(source, *options):
        compiled = compile_source(source, *options)
        driver._sources[compiled.cubin] = source
        return compiled

    nvrtc.compile = remembering
    library = ctypes.CDLL(build(LIBRARY, "-Wl,-soname,libcuda.so.1"))
    driver._callbacks.append(ctypes.CFUNCTYPE(c_void_p, c_char_p)(driver.find))
    c_void_p.in_dll(library, "find").value = ctypes.cast(driver._callbacks[-1], c_void_p).value
    sys.modules["cupy"] = cupy = mock_cupy(driver)
    return driver, cupy


def mock_cupy(driver):
    cupy = types.ModuleType("cupy")
    cupy.current_stream = 0

    def current():
        return CONTEXTS.index(driver.context) if driver.context else 0

    class Pointer:
        def __init__(self, block, offset, device_id):
            self.block, self.offset, self.device_id = block, offset, device_id
            self.ptr = block.ctypes.data + offset

        def __add__(self, offset):
            return Pointer(self.block, self.offset + offset, self.device_id)

    class Array:
        def __init__(self, shape, dtype, memptr, strides):
            self.data = memptr
            self._host = np.ndarray(shape, dtype, memptr.block, memptr.offset, strides)
            for name in ("shape", "dtype", "strides", "itemsize"):
                setattr(self, name, getattr(self._host, name))

        def get(self):
            return self._host.copy()

    def alloc(size):
        return Pointer(driver.allocate(size), 0, current())

    def asarray(values):
        array = Array(values.shape, values.dtype, alloc(values.nbytes), None)
        array._host[...] = values
        return array

    @contextlib.contextmanager
    def device(number):
        before, driver.context = driver.context, CONTEXTS[number]
        yield
        driver.context = before

    cupy.ndarray, cupy.asarray = Array, asarray
    cupy.cuda = types.SimpleNamespace(
        alloc=alloc,
        Device=device,
        runtime=types.SimpleNamespace(getDevice=current),
        get_current_stream=lambda number: types.SimpleNamespace(ptr=cupy.current_stream),
    )
    return cupy
