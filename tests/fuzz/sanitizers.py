"""Builds kernels with the sanitizers, many in one run of the compiler, and fences their inputs."""

import contextlib
import ctypes
import re
import subprocess
import tempfile
from unittest import mock

import numpy as np

from fuser import FusionDefinition
from fuser.runtime import _native, kernels, toolchain
from tests.fuzz import compare
from tests.fuzz.preload import COMPILER, HERE

_FLAGS = (
    *("-O0", "-nostdlib", "-fno-asynchronous-unwind-tables", "-include", HERE / "builtins.h"),
    *("--param=asan-stack=0", "-fno-sanitize-address-use-after-scope"),
)
_FIRST_ROUTINE = re.compile(r"^static int32_t \w+\(", re.MULTILINE)
_DEFINITION = re.compile(
    r"^#if.*?^#endif$|^(?:INLINE|static) [^;]*?\{$.*?^\};?$|^[^\n]+", re.M | re.S
)
_ROUTINE = re.compile(r"^(?:static )?int32_t (\w+)\(", re.MULTILINE)
_HELPER = re.compile(r"(?:INLINE|static) .*?(\w+)\((?!\()")
_CALLED = re.compile(r"\b\w+(?=\()")
# A builtin that takes a pointer, and so needs a macro in builtins.h.
_TOUCHES_MEMORY = re.compile(r"__builtin_ia32_\w*(?:load|store|gather|scatter|movnt)\w*")


class BuildError(Exception):
    pass


class _Postponed(BaseException):
    pass


def _loading_by(load):
    # With no compilers to spare, none gets a head start.
    return mock.patch.multiple(kernels, load=load, most_compilers=lambda: 0)


class _Library:
    def __init__(self, shared, prefix):
        self._shared, self._prefix = shared, prefix

    def function(self, name):
        return ctypes.cast(self._shared[self._prefix + name], ctypes.c_void_p).value, self


class Builder:
    """Stands in for the kernel cache and the compiler's driver."""

    def __init__(self, folder):
        self._folder = folder
        self._waiting, self._libraries = {}, {}

    def order(self, fd, inputs):
        """Plan a call, so that its kernels are built along with the next that are needed."""

        def postpone(sources, *_):
            self._waiting |= {source.key: source for source in sources}
            raise _Postponed

        with _loading_by(postpone), contextlib.suppress(_Postponed):
            fd.execute(inputs)

    def build_ordered(self):
        # One source that does not compile must not take the others with it.
        with contextlib.suppress(BuildError):
            self._build(self._waiting.values())

    def building(self):
        def load(sources, *_):
            self._build([source for source in sources if source.key not in self._libraries])
            return [self._libraries[source.key] for source in sources]

        return _loading_by(load)

    def _build(self, sources):
        prefixes = {source: f"kernel{n}_" for n, source in enumerate(sources)}
        if not prefixes:
            return
        flags = [*toolchain.flags(toolchain.host_cpu()), *_FLAGS]
        text = _merged({prefix: source.text for source, prefix in prefixes.items()})
        # Kept, as a report takes the names of functions from the file.
        with tempfile.NamedTemporaryFile(suffix=".so", dir=self._folder, delete=False) as file:
            command = [*COMPILER, *flags, "-x", "c", "-", "-o", file.name, "-lm", "-lgcc"]
            done = subprocess.run(command, input=text, text=True, capture_output=True)
        if done.returncode:
            raise BuildError(" ".join(done.stderr.splitlines()[:4]))
        shared = ctypes.CDLL(file.name)
        self._libraries |= {source.key: _Library(shared, p) for source, p in prefixes.items()}


def _merged(texts):
    """One unit, in which each helper is compiled once and each routine's name has a prefix."""
    definitions, routines = {}, []
    for prefix, text in texts.items():
        text = re.sub(r" *//.*", "", text)
        start = _FIRST_ROUTINE.search(text).start()
        own = _ROUTINE.findall(text[start:])
        for definition in _DEFINITION.findall(text[:start]):
            helper = _HELPER.match(definition)
            if helper is None:
                definitions[definition] = definition
                continue
            # Two kernels may mean different things by one name.
            definition = _prefixed(definition, own, prefix)
            if definitions.setdefault(helper[1], definition) != definition:
                own.append(helper[1])
                definitions[prefix + helper[1]] = _prefixed(definition, own, prefix)
        routines.append(_prefixed(text[start:], own, prefix))
    head = "\n".join(definitions.values()).replace("inline __attribute__((always_inline))", "")
    known = (HERE / "builtins.h").read_text()
    if unseen := [name for name in _TOUCHES_MEMORY.findall(head) if f"{name}(" not in known]:
        raise NotImplementedError(f"builtins.h needs a macro for {unseen[0]}.")
    return "\n".join([head, *routines])


def _prefixed(text, functions, prefix):
    return _CALLED.sub(lambda name: prefix * (name[0] in functions) + name[0], text)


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
