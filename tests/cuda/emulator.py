"""Runs CUDA source on the CPU, with its real launch shapes. See fibers.cpp."""

import ctypes
import functools
import hashlib
import os
import re
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

import pytest

from fuser import settings
from fuser.runtime import statistics
from fuser.targets import Gpu

HERE = Path(__file__).parent
CHECKS = "thread,alignment,signed-integer-overflow,integer-divide-by-zero,shift-exponent,bounds"
KERNEL = re.compile(r"__launch_bounds__\((\d+)(?:, \d+)?\) (\w+)\(")
ASM = re.compile(r'\basm(?: volatile)?\("([\w.]+) ?([^";]*);"(.*)\);')
ASM_OPERAND = re.compile(r'"[=+]?\w"\(((?:[^()]|\([^()]*\))*)\)')


class Fault(AssertionError):
    """A kernel did what is undefined on a GPU."""


class FailedAssertion(Exception):
    """A kernel stopped the device. The text is `file:line: message`."""


class Launch(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("kernel", "arguments", "regions")),
        *(
            (name, ctypes.c_int64)
            for name in ("argument_count", "region_count", "blocks", "x", "y")
        ),
        *((name, ctypes.c_int64) for name in ("shared_bytes", "cluster")),
        *((name, ctypes.c_int64) for name in ("bank_conflicts", "asserted")),
    )


def build(text, *flags):
    """A shared library's path. Processes that share a cache folder build each one once."""
    if not shutil.which("g++"):
        pytest.skip("the emulator needs g++")
    folder = Path(settings.cache_dir(), "emulated")
    folder.mkdir(parents=True, exist_ok=True)
    key = repr((text, flags, (HERE / "device.h").read_text()))
    path = folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.so"
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            command = ["g++", "-std=c++17", "-shared", "-fPIC", "-o", f"{scratch}/new"]
            command += ["-x", "c++", "-", "-x", "none", *flags]
            done = subprocess.run(command, input=text, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            os.replace(f"{scratch}/new", path)
    return str(path)


@functools.cache
def fibers():
    # The checked longjmp refuses to change stacks. PyDLL keeps other Python threads out.
    flags = ("-O2", "-U_FORTIFY_SOURCE", "-fcf-protection=none")
    library = ctypes.PyDLL(build((HERE / "fibers.cpp").read_text(), *flags), ctypes.RTLD_GLOBAL)
    library.emulate.restype = ctypes.c_char_p
    return library


def call_for(asm):
    """The function of device.h that stands for an instruction. One that it lacks is an error."""
    name, operands, constraints = asm.groups()
    values = ASM_OPERAND.findall(constraints)
    arguments = re.sub(r"\[?%(\d+)\]?", lambda found: values[int(found[1])], operands)
    return f"ptx::{name.replace('.', '_')}({arguments});"


class Module:
    def __init__(self, source, architecture=90):
        source = ASM.sub(call_for, source)
        self.bounds = {name: int(threads) for threads, name in KERNEL.findall(source)}
        entries = "".join(f"ENTRY({name})\n" for name in self.bounds)
        flags = ["-Og", "-ffp-contract=off", "-frounding-math", "-fno-strict-aliasing"]
        flags += ["-fno-exceptions", "-w", f"-D__CUDA_ARCH__={10 * architecture}"]
        flags += [f"-fsanitize={CHECKS}", "-include", str(HERE / "device.h")]
        fibers()
        path = build(f"{source}\n{entries}", *flags, "-nostdlib", "-Wl,-Bsymbolic", "-lm", "-lc")
        self._library = ctypes.CDLL(path)
        statistics.count_compilation()

    def launch(self, name, blocks, block, shared_bytes, arguments, regions, gpu=Gpu(), cluster=1):  # noqa: B008
        """It may touch the addresses in `regions`. Gives the worst bank conflict."""
        x, y = block
        if not (0 < blocks <= gpu.max_grid and 0 < x * y <= min(self.bounds[name], gpu.max_block)):
            raise Fault(f"{name} cannot be launched as {blocks} blocks of {block}")
        if not 0 < cluster <= gpu.max_cluster or blocks % cluster:
            raise Fault(f"{name} cannot be launched in clusters of {cluster}")
        if shared_bytes > gpu.shared_bytes:
            raise Fault(f"{name} cannot have {shared_bytes} bytes of shared memory")
        packed = b"".join(struct.pack("d" if isinstance(a, float) else "q", a) for a in arguments)
        spans = b"".join(struct.pack("2Q", region.start, len(region)) for region in regions)
        pointers = (getattr(self._library, f"enter_{name}"), packed, spans)
        launch = Launch(
            *(ctypes.cast(pointer, ctypes.c_void_p) for pointer in pointers),
            *(len(arguments), len(regions), blocks, x, y, shared_bytes, cluster),
        )
        if fault := fibers().emulate(ctypes.byref(launch)):
            if launch.asserted:
                raise FailedAssertion(fault.decode())
            raise Fault(f"{name}: {fault.decode()}")
        return launch.bank_conflicts
