"""Builds the kernels of many programs in one run of the compiler."""

import contextlib
import ctypes
import re
import subprocess
import tempfile
from unittest import mock

from fuser.runtime.building import kernels, toolchain
from fuser.runtime.building.compiler import GENERATED_FLAGS, GENERATED_PREFIX

_FIRST_ROUTINE = re.compile(r"^static int32_t \w+\(", re.MULTILINE)
_DEFINITION = re.compile(
    r"^#if.*?^#endif$|^(?:INLINE|static) [^;]*?\{$.*?^\};?$|^[^\n]+", re.M | re.S
)
_ROUTINE = re.compile(r"^(?:static )?int32_t (\w+)\(", re.MULTILINE)
_HELPER = re.compile(r"(?:INLINE|static) .*?(\w+)\((?!\()")
_CALLED = re.compile(r"\b\w+(?=\()")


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

    def _command(self, text):
        """The compiler with its flags, and what to give it."""
        usual = toolchain.find_toolchain().command
        return [*usual, *GENERATED_FLAGS, "-pipe", "-fPIC", "-shared"], GENERATED_PREFIX + text

    def _build(self, sources):
        prefixes = {source: f"kernel{n}_" for n, source in enumerate(sources)}
        if not prefixes:
            return
        text = _merged({prefix: source.text for source, prefix in prefixes.items()})
        compiler, text = self._command(text)
        # Kept, as a report takes the names of functions from the file.
        with tempfile.NamedTemporaryFile(suffix=".so", dir=self._folder, delete=False) as file:
            command = [*compiler, "-x", "c", "-", "-o", file.name, "-lm", "-lgcc"]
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
    return "\n".join([*definitions.values(), *routines])


def _prefixed(text, functions, prefix):
    return _CALLED.sub(lambda name: prefix * (name[0] in functions) + name[0], text)
