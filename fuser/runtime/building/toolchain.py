"""Which C compiler builds kernels, for which CPU, and with what flags."""

from __future__ import annotations

import importlib.util
import os
import shutil
from dataclasses import dataclass

from fuser import settings
from fuser.errors import ToolchainError
from fuser.runtime import _native
from fuser.targets import Cpu

COMMON_FLAGS = (
    *("-O2", "-fwrapv", "-ffp-contract=off"),
    *("-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing"),
)
_AVX2 = "-mavx2 -mfma -mf16c -mbmi -mbmi2"
_ISA_FLAGS = {
    "avx512": f"{_AVX2} -mavx512f -mavx512vl -mavx512bw -mavx512dq",
    "avx2": _AVX2,
    "sse2": "",
    "neon": "",
}
_INSTALL = (
    "Install gcc or clang (`apt install gcc` on Debian and Ubuntu, `dnf install gcc` on Fedora), "
    "run `pip install 'fuser[zig]'`, or set CC to a compiler's command."
)


def host_cpu() -> Cpu:
    """The best instruction set of this CPU, unless the setting `isa` lowers it."""
    supported = _native.supported_isas()
    isa = settings.isa() or supported[0]
    if isa not in supported:
        raise ToolchainError(f"FUSER_ISA is {isa!r}, but this CPU runs {', '.join(supported)}.")
    return Cpu(isa)


def flags(cpu: Cpu) -> list[str]:
    """What generated C needs, with gcc or clang, to keep the numerical contract."""
    return [*COMMON_FLAGS, *isa_flags(cpu)]


def isa_flags(cpu: Cpu) -> list[str]:
    return _ISA_FLAGS[cpu.isa].split()


@dataclass(frozen=True)
class Toolchain:
    cpu: Cpu
    # The compiler and its flags.
    command: tuple[str, ...]
    # The path, size and date of each program in CC. Asking for a version would start a process.
    identity: tuple[tuple[str, int, int], ...]


def _default_compiler() -> list[str]:
    if found := next(filter(shutil.which, ("cc", "gcc", "clang")), None):
        return [found]
    spec = importlib.util.find_spec("ziglang")
    if not (spec and spec.origin):
        return []
    # It would use all of this CPU's instructions, and the cache may serve other machines.
    return [os.path.join(os.path.dirname(spec.origin), "zig"), "cc", "-mcpu=baseline"]


def find_toolchain() -> Toolchain:
    words = settings.cc() or _default_compiler()
    if not words:
        raise ToolchainError(f"fuser needs a C compiler, and found none on PATH. {_INSTALL}")
    # In `ccache cc` both words are programs, and in `zig cc` only the first.
    is_zig = any(os.path.basename(word) in ("zig", "ziglang") for word in words)
    programs = [shutil.which(word) for word in (words[:1] if is_zig else words)]
    if programs[0] is None:
        raise ToolchainError(f"The C compiler {words[0]!r} was not found. {_INSTALL}")
    paths = [os.path.realpath(program) for program in programs if program]
    identity = tuple((path, os.stat(path).st_size, os.stat(path).st_mtime_ns) for path in paths)
    cpu = host_cpu()
    # Linking is quicker without libc, which the process has already. The user's own flags, such
    # as -fsanitize, may need the libraries that the compiler adds by default.
    extra = settings.cflags() or ["-nostdlib"]
    # Routines are also built later, when the working folder or PATH may have changed.
    program = os.path.abspath(programs[0])
    return Toolchain(cpu, (program, *words[1:], *flags(cpu), *extra), identity)
