"""A stand-in for NVIDIA's driver, with the emulator as its GPUs.

A kernel is over when its launch returns.
"""

import ctypes
import functools
import re
import weakref
from ctypes import c_char_p, c_int, c_uint, c_uint64, c_void_p
from pathlib import Path

import numpy as np

import fuser.runtime
from fuser.runtime.building import nvrtc
from fuser.targets import Gpu
from tests.cuda.emulator import FailedAssertion, Module, build

HEADER = Path(fuser.runtime.__file__).parent / "executor" / "cuda.h"
FUNCTIONS = re.findall(r"X\((cu\w+)", HEADER.read_text())
# While `idle` is set, the functions of a warm call stay in C and launch nothing. Streams then
# seem busy, and the user presses Ctrl-C, until the flag that is `awaited` is set.
LIBRARY = """
typedef unsigned long word;
extern "C" {
int idle, (*handle)(int, word *), PyGILState_Ensure();
volatile int *awaited;
int raise(int);
void PyGILState_Release(int), PyErr_Fetch(void **, void **, void **);
void PyErr_Restore(void *, void *, void *);
// Unlike the real driver, Python would trip over an exception that the caller has set.
static int answer(int number, word *arguments) {
    void *type, *value, *traceback;
    const int state = PyGILState_Ensure();
    PyErr_Fetch(&type, &value, &traceback);
    const int result = handle(number, arguments);
    PyErr_Restore(type, value, traceback);
    PyGILState_Release(state);
    return result;
}
#define FUNCTION(number, name, when_idle) \\
    int name(word a, word b, word c, word d, word e, word f) { \\
        if (idle) when_idle; \\
        word arguments[] = {a, b, c, d, e, f}; \\
        return answer(number, arguments); \\
    }
%s
}
"""
WHEN_IDLE = {
    "cuCtxGetDevice": "return *(int *)a = 0",
    "cuStreamIsCapturing": "return *(int *)b = 0",
    "cuStreamGetId": "return (*(word *)b = a, 0)",
    "cuLaunchKernelEx": "return 0",
    "cuStreamQuery": "return awaited && !*awaited ? (raise(2), 600) : 0",
}
INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONTEXT, ASSERT, FAILED = 1, 2, 201, 710, 719
CAPTURING = 900
MOST_DYNAMIC_SHARED, CLUSTER_DIMENSION = 8, 4
PRIMARY_CONTEXTS = (0x1000, 0x1001)

module_of = functools.cache(Module)


class Attribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("padding", c_int), ("value", c_uint * 16))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(Attribute)),
        ("attribute_count", c_uint),
    )


def put(pointer, value, kind=c_void_p):
    kind.from_address(pointer).value = value


class Graph:
    def __init__(self):
        self.launches, self.destructors = [], []

    def replay(self):
        for launch in self.launches:
            launch()

    def destroy(self):
        for function, data in self.destructors:
            ctypes.CFUNCTYPE(None, c_void_p)(function)(data)


class Driver:
    """The latest one that is `install`ed answers for its library.

    A context's number is even on the first GPU, and odd on the second.
    """

    def __init__(self, target=Gpu(), soname="libmock.so"):  # noqa: B008
        self.target, self.contexts, self.has_memory = target, [0], True
        # (function, stream, context, shape, worst bank conflict) for each launch.
        self.launches = []
        # For events: the milliseconds that one of those is to take.
        self.cost = lambda launch: 1.0
        # The names of all calls, and what the emulator last raised.
        self.calls, self.error = [], None
        # By stream, the graph that it is capturing.
        self.captures = {}
        # The addresses that kernels may touch, and what keeps them valid.
        self.memory, self.lent = weakref.WeakValueDictionary(), []
        self.is_stopped = False
        self.host_memory = None
        self._sources, self._objects, self._allocated, self._limits = {}, [None], {}, {}
        stubs = (f"FUNCTION({n}, {f}, {WHEN_IDLE.get(f, '')})" for n, f in enumerate(FUNCTIONS))
        self.path = build(LIBRARY % "\n".join(stubs), "-O2", f"-Wl,-soname,{soname}")
        self._library = ctypes.CDLL(self.path)
        self.idle = c_int.in_dll(self._library, "idle")
        self.awaited = c_void_p.in_dll(self._library, "awaited")
        self._callback = ctypes.CFUNCTYPE(c_int, c_int, ctypes.POINTER(c_uint64))(self._handle)
        self.install()

    def install(self):
        c_void_p.in_dll(self._library, "handle").value = ctypes.cast(self._callback, c_void_p).value

    def learn_cubins(self, patch):
        """The emulator runs sources, so note which one each cubin comes from."""
        compile_source = nvrtc.compile

        def remembering(source, *options):
            compiled = compile_source(source, *options)
            self._sources[compiled.cubin] = source
            return compiled

        patch(nvrtc, "compile", remembering)

    def allocate(self, size):
        """Every float is NaN until a kernel writes it."""
        # Views of this keep it alive, which they would not do for a slice of another array.
        room = bytearray(b"\xff") * (size + 16)
        block = np.frombuffer(room, np.uint8, size, -np.frombuffer(room, "u1").ctypes.data % 16)
        self.memory[block.ctypes.data] = block
        return block

    def new_handle(self, value):
        self._objects.append(value)
        return len(self._objects) - 1

    def _handle(self, number, arguments):
        function = getattr(self, FUNCTIONS[number])
        self.calls.append(FUNCTIONS[number])
        try:
            return function(*arguments[: function.__code__.co_argcount - 1]) or 0
        except BaseException as error:  # it cannot pass through C
            self.error = error
            return FAILED

    def cuInit(self):
        pass

    def cuGetErrorString(self, code, text):
        put(text, b"the mock's error", c_char_p)

    def cuDeviceGet(self, device, number):
        put(device, number, c_int)
        return INVALID_VALUE * (c_int(number).value >= len(PRIMARY_CONTEXTS))

    def cuDeviceGetAttribute(self, value, attribute):
        gpu = self.target
        known = dict(zip((75, 76), divmod(gpu.architecture, 10), strict=True))
        known |= {16: gpu.multiprocessors, 97: gpu.shared_bytes, 1: gpu.max_block, 5: gpu.max_grid}
        known |= {37: 5120, 38: 1 << 12}
        put(value, known[c_int(attribute).value], c_int)

    def cuDevicePrimaryCtxRetain(self, context, device):
        put(context, PRIMARY_CONTEXTS[c_int(device).value])

    def cuCtxGetDevice(self, device):
        put(device, self.contexts[-1] % 2, c_int)
        return INVALID_CONTEXT * (not self.contexts[-1])

    def cuCtxPushCurrent_v2(self, context):
        self.contexts.append(context)

    def cuCtxPopCurrent_v2(self, context):
        put(context, self.contexts.pop())

    def cuPointerGetAttribute(self, value, attribute, address):
        put(value, 0, c_int)
        return INVALID_VALUE * (not self._regions([address]))

    def cuMemAlloc_v2(self, pointer, size):
        if not self.has_memory:
            return OUT_OF_MEMORY
        block = self.allocate(size)
        self._allocated[block.ctypes.data] = block
        put(pointer, block.ctypes.data)

    def cuMemFree_v2(self, address):
        del self._allocated[address]

    cuMemAllocAsync, cuMemFreeAsync = cuMemAlloc_v2, cuMemFree_v2

    def cuMemHostAlloc(self, pointer, size):
        self.host_memory = self.allocate(size)
        put(pointer, self.host_memory.ctypes.data)

    def cuStreamQuery(self, stream):
        return CAPTURING if stream in self.captures else ASSERT * self.is_stopped

    def cuMemcpyDtoHAsync_v2(self, target, source, size, stream):
        assert any(source + size - 1 in region for region in self._regions([source]))
        ctypes.memmove(target, source, size)
        return self.cuStreamQuery(stream)

    def cuThreadExchangeStreamCaptureMode(self):
        pass

    def cuStreamGetId(self, stream, number):
        put(number, stream)

    def cuStreamIsCapturing(self, stream, status):
        put(status, stream in self.captures, c_int)

    def cuStreamGetCaptureInfo_v2(self, stream, status, number, graph):
        self.cuStreamIsCapturing(stream, status)
        if stream in self.captures:
            put(number, id(self.captures[stream]))
            put(graph, self.new_handle(self.captures[stream]))

    def cuUserObjectCreate(self, user_object, data, destructor):
        put(user_object, self.new_handle((destructor, data)))

    def cuGraphRetainUserObject(self, graph, user_object):
        self._objects[graph].destructors.append(self._objects[user_object])

    def cuLibraryLoadData(self, library, code):
        # An ELF header holds the file's size, so reading on is safe once that matches.
        alike = (c for c in self._sources if ctypes.string_at(code, 64) == c[:64])
        cubin = next(c for c in alike if ctypes.string_at(code, len(c)) == c)
        put(library, self.new_handle(self._sources[cubin]))

    def cuLibraryGetKernel(self, kernel, library, name):
        put(kernel, self.new_handle((self._objects[library], ctypes.string_at(name).decode())))

    def cuKernelGetAttribute(self, value):
        put(value, 0, c_int)

    def cuKernelSetAttribute(self, attribute, value, kernel):
        self._limits[kernel, c_int(attribute).value] = c_int(value).value

    def cuLaunchKernelEx(self, configuration, kernel, parameters):
        (source, name), given = self._objects[kernel], LaunchConfig.from_address(configuration)
        if self.is_stopped or not self.contexts[-1]:
            return ASSERT if self.is_stopped else INVALID_CONTEXT
        if given.shared > self._limits.get((kernel, MOST_DYNAMIC_SHARED), 48 << 10):
            return INVALID_VALUE
        declared = re.search(rf"__global__[^{{;]* {name}\(([^{{]*)\)\s*{{", source)[1]
        pointers = (c_void_p * (declared.count(",") + bool(declared))).from_address(parameters)
        arguments = [ctypes.c_int64.from_address(pointer).value for pointer in pointers]
        clusters = {each.id: each.value[0] for each in given.attributes[: given.attribute_count]}
        shape = given.grid[0], tuple(given.block[:2]), given.shared
        stream, context = given.stream or 0, self.contexts[-1]

        def launch():
            cluster = clusters.get(CLUSTER_DIMENSION, 1)
            regions = self._regions(arguments)
            if max(map(len, regions), default=0) > 2**28:
                raise OverflowError("too large to emulate")
            try:
                worst = module_of(source).launch(
                    name, *shape, arguments, regions, self.target, cluster
                )
                self.launches.append((name, stream, context, shape, worst))
            except FailedAssertion as failure:
                self.error, self.is_stopped = failure, True

        if stream in self.captures:
            self.captures[stream].launches.append(launch)
        else:
            launch()

    def _regions(self, addresses):
        """The live arrays that these point into."""
        live = [range(start, start + block.size) for start, block in self.memory.items()]
        return [span for span in (*live, *self.lent) if any(a in span for a in addresses)]
