"""Compile generated C for each instruction set and compiler, and run it in a child process."""

import functools
import os
import platform
import shutil
import struct
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from fuser.codegen.c import render_with_map
from fuser.dtypes import DataType
from fuser.kernel.expressions import Address, Load, Symbol
from fuser.kernel.primitives import const
from fuser.kernel.statements import Kernel, Routine
from fuser.targets import Cpu

HERE = Path(__file__).parent
FLAGS = [
    *("-fwrapv", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
    *("-fno-strict-aliasing", "-fPIC", "-Wall", "-Wextra", "-Werror"),
]
FEATURES = {
    "avx512": ("avx2", "fma", "f16c", "avx512f", "avx512vl", "avx512bw", "avx512dq"),
    "avx2": ("avx2", "fma", "f16c"),
    "sse2": (),
    "neon": (),
}
TRAPPING_UBSAN = ["-fsanitize=undefined,float-cast-overflow", "-fsanitize-undefined-trap-on-error"]
CROSS_GCC = "aarch64-linux-gnu-gcc"


class Call(NamedTuple):
    """An argument is a number, an array, or (array, offset in elements). Arrays are updated."""

    name: str
    arguments: list
    tasks: int = 1
    scratch: int = 0


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="fuser-codegen-")


def _has(isa):
    return set(FEATURES[isa]) <= set(Path("/proc/cpuinfo").read_text().split())


def _run(command, **keywords):
    done = subprocess.run(command, capture_output=True, **keywords)
    assert done.returncode == 0, f"{command} gave {done.returncode}:\n{done.stderr[:4000].decode()}"
    return done.stdout


@functools.cache
def _driver(compiler):
    path = f"{_folder().name}/driver-{compiler}"
    _run([compiler, "-O1", HERE / "driver.c", "-o", path, "-ldl"])
    return path


@dataclass(frozen=True)
class Machine:
    isa: str
    compiler: str

    def __str__(self):
        return f"{self.isa}-{self.compiler}"

    @property
    def cpu(self):
        return Cpu(self.isa)

    @property
    def widths(self):
        """The lane counts that a routine may have."""
        return (self.cpu.vector_bytes // 4, self.cpu.vector_bytes // 8)

    @property
    def _is_emulated(self):
        return self.isa == "neon" and platform.machine() != "aarch64"

    @property
    def _linker(self):
        return CROSS_GCC if self._is_emulated else "gcc"

    def require(self):
        tools = [self.compiler, self._linker, *["qemu-aarch64"] * self._is_emulated]
        if missing := [tool for tool in tools if not shutil.which(tool)]:
            pytest.skip(f"needs {missing[0]}")
        if self.isa != "neon" and not (platform.machine() == "x86_64" and _has("avx2")):
            pytest.skip("needs an x86 CPU with AVX2")

    def compile(self, source, *extra, isa=None, sanitized=False):
        """Gives the path of the object file, or of the assembly with -S."""
        self.require()
        command = [self.compiler]
        if self._is_emulated:
            is_gcc = self.compiler == "gcc"
            command = [CROSS_GCC] if is_gcc else [*command, "--target=aarch64-linux-gnu"]
        command += [*FLAGS, *(f"-m{feature}" for feature in FEATURES[isa or self.isa])]
        command += ["-O0", *TRAPPING_UBSAN] if sanitized else ["-O2"]
        handle, path = tempfile.mkstemp(".c", dir=_folder().name)
        os.close(handle)
        Path(path).write_text(source, "utf-8")
        _run([*command, *(extra if "-S" in extra else ("-c", *extra)), path, "-o", path + ".o"])
        return path + ".o"

    def build(self, source):
        """A shared library. For SSE2 with Clang, it runs under UBSan.

        A CPU that lacks AVX-512 runs that source with models in place of its builtins.
        """
        is_modelled = self.isa == "avx512" and not _has("avx512")
        sanitized = self.isa == "sse2" and self.compiler == "clang"
        if is_modelled:
            self.compile(source, "-S", *["-O0"] * (self.compiler == "clang"))
            model = ["-O0", "-Wno-psabi", "-include", HERE / "avx512_model.h"]
            # No register holds such a vector here.
            code = self.compile(source.replace('"+v"', '"+m"'), *model, isa="avx2")
        else:
            code = self.compile(source, sanitized=sanitized)
        _run([self._linker, "-shared", code, "-o", code + ".so", "-lm"])
        return code + ".so"

    def run(self, routines, calls):
        return self.execute(
            self.build(render_with_map(Kernel((), tuple(routines)), self.cpu).text), calls
        )

    def execute(self, library, calls):
        """Gives each call's return code."""
        request, arrays = bytearray(), []
        for call in calls:
            own, words = {}, b""
            for argument in call.arguments:
                value, offset = argument if isinstance(argument, tuple) else (argument, 0)
                if isinstance(value, np.ndarray):
                    own.setdefault(id(value), value)
                    words += struct.pack("qq", list(own).index(id(value)), offset * value.itemsize)
                else:
                    words += struct.pack("qd" if isinstance(value, float) else "qq", -1, value)
            counts = (len(own), len(call.arguments), call.tasks, call.scratch)
            request += struct.pack("96s4q", call.name.encode(), *counts)
            for array in own.values():
                request += struct.pack("q", array.nbytes) + array.tobytes()
            request += words
            arrays.append(own.values())
        emulator = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"] * self._is_emulated
        reply = _run([*emulator, _driver(self._linker), library], input=request)
        codes, position = [], 0
        for own in arrays:
            codes += struct.unpack_from("q", reply, position)
            position += 8
            for array in own:
                array.flat = np.frombuffer(reply, array.dtype, array.size, position)
                position += array.nbytes
        return codes


MACHINES = [Machine(isa, compiler) for isa in FEATURES for compiler in ("gcc", "clang")]
every_machine = pytest.mark.parametrize("machine", MACHINES, ids=str)
HOST = Machine("neon" if platform.machine() == "aarch64" else "avx2", "gcc")


def index(number):
    return const(number, DataType.Index)


def size(name):
    return Symbol(DataType.Index, 1, name)


def routine(name, parameters, body, **fields):
    fields = {"begin": size("begin"), "end": size("end"), "scratch": ()} | fields
    return Routine(name, tuple(parameters), body=tuple(body), **fields)


def at(memory, offset, lanes=1, count=None, guard=None):
    """The address of adjacent lanes."""
    return Address(memory, offset, index(1) if lanes > 1 else None, count, guard)


def load(memory, offset, lanes=1, count=None, guard=None, within=()):
    return Load(memory.dtype.compute, lanes, at(memory, offset, lanes, count, guard), within)
