"""Builds kernels with the sanitizers, and fences their inputs."""

import ctypes
import re

import numpy as np

from fuser import FusionDefinition
from fuser.runtime import _native
from fuser.runtime.building import toolchain
from tests.fuzz import compare
from tests.fuzz.batches import Builder
from tests.fuzz.preload import COMPILER, HERE

_FLAGS = (
    *("-O0", "-nostdlib", "-fno-asynchronous-unwind-tables", "-include", HERE / "builtins.h"),
    *("--param=asan-stack=0", "-fno-sanitize-address-use-after-scope"),
)
# A builtin that takes a pointer, and so needs a macro in builtins.h.
_TOUCHES_MEMORY = re.compile(r"__builtin_ia32_\w*(?:load|store|gather|scatter|movnt)\w*")


class SanitizingBuilder(Builder):
    def _command(self, text):
        known = (HERE / "builtins.h").read_text()
        if unseen := [name for name in _TOUCHES_MEMORY.findall(text) if f"{name}(" not in known]:
            raise NotImplementedError(f"builtins.h needs a macro for {unseen[0]}.")
        flags = [*toolchain.flags(toolchain.host_cpu()), *_FLAGS]
        return [*COMPILER, *flags], text.replace("inline __attribute__((always_inline))", "")


def _poison(start, stop, verb="poison"):
    function = ctypes.CDLL(None)[f"__asan_{verb}_memory_region"]
    function(ctypes.c_void_p(start), ctypes.c_size_t(stop - start))


def fence_arguments():
    """From now on, a call may touch nothing in an input's allocation beyond the input itself."""
    with FusionDefinition() as fd:
        fd.add_output(fd.define_tensor([-1])[1:])
    # The runtime gives every empty buffer the address of one static array.
    nothing = fd.execute([np.empty(0, np.float32)])[0].ctypes.data
    _poison(nothing, nothing + 256)
    execute, bounds = FusionDefinition.execute, np.lib.array_utils.byte_bounds

    def fenced(fd, inputs):
        spans = {}
        for x in inputs:
            if isinstance(x, np.ndarray) and x.size and x.base is not None:
                spans.setdefault(bounds(x.base), []).extend(bounds(x))
        for (start, stop), ends in spans.items():
            _poison(start, min(ends))
            _poison(max(ends), stop)
        try:
            return execute(fd, inputs)
        finally:
            for start, stop in spans:
                _poison(start, stop, "unpoison")

    FusionDefinition.execute = fenced
    _watch_only_arguments()


def _watch_only_arguments():
    """Of NumPy's own arrays, kernels see only the clones. The rest need no red zones."""
    use_plain_arrays, clones = ctypes.PyDLL(_native.__file__).use_plain_arrays, compare.clones
    use_plain_arrays.restype = ctypes.py_object

    def watched_clones(*arguments, **keywords):
        use_plain_arrays(False)
        try:
            return clones(*arguments, **keywords)
        finally:
            use_plain_arrays(True)

    use_plain_arrays(True)
    compare.clones = watched_clones
