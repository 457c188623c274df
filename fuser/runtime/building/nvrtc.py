"""Compiles CUDA source with NVRTC, which needs neither a GPU nor a driver."""

from __future__ import annotations

import functools
import importlib
import re
from dataclasses import dataclass
from typing import Any

from fuser.errors import DefinitionError, InternalError, ToolchainError

# Contraction would change results; division and square roots are IEEE's by default.
_OPTIONS = ("--std=c++17", "--fmad=false", "--ptxas-options=--verbose")
# From this version NVRTC has a cache, which would start the driver. A forked child could then no
# longer use it.
_FIRST_WITH_CACHE = (12, 9)
_REPORT = re.compile(
    r"Compiling entry function '(?P<name>\w+)'.*?"
    r"(?P<stack>\d+) bytes stack frame, (?P<stores>\d+) bytes spill stores, "
    r"(?P<loads>\d+) bytes spill loads.*?"
    r"Used (?P<registers>\d+) registers(?:[^\n]*?(?P<shared>\d+) bytes smem)?",
    re.DOTALL,
)


@dataclass(frozen=True)
class Resources:
    """What one kernel function needs. All but `registers` count bytes."""

    registers: int
    # Fixed at compile time. A launch adds its `scratch`.
    shared_bytes: int
    stack_bytes: int
    spill_stores: int
    spill_loads: int


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    ptx: str
    functions: dict[str, Resources]
    log: str


@functools.cache
def _nvrtc() -> Any:
    try:
        nvrtc = importlib.import_module("cuda.bindings.nvrtc")
        nvrtc.nvrtcVersion()  # loads the library
    except (ImportError, RuntimeError) as error:
        raise ToolchainError(
            f"Compiling CUDA needs NVRTC ({error}). Install it with: pip install 'fuser[cuda]'"
        ) from error
    return nvrtc


def version() -> tuple[int, int]:
    """Raises `ToolchainError` if NVRTC is not installed."""
    _, major, minor = _nvrtc().nvrtcVersion()
    return major, minor


def require(architecture: int) -> None:
    """Raises `ToolchainError` unless NVRTC is there, and can compile for such a GPU."""
    _, known = _nvrtc().nvrtcGetSupportedArchs()
    if architecture not in known:
        names = ", ".join(f"sm_{number}" for number in known)
        raise ToolchainError(f"This NVRTC cannot compile for sm_{architecture}, only for {names}.")


def compile(source: str, architecture: int, custom_op: str = "") -> Compiled:
    """`architecture` is a compute capability, such as 90 for sm_90.

    `custom_op` names the user's op that `source` is for.
    """
    nvrtc = _nvrtc()
    require(architecture)
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"fusion.cu", 0, [], [])

    def fetch(part: str) -> bytes:
        _, size = getattr(nvrtc, f"nvrtcGet{part}Size")(program)
        contents = bytearray(size)
        getattr(nvrtc, f"nvrtcGet{part}")(program, contents)
        return bytes(contents)

    try:
        options = [o.encode() for o in (f"--gpu-architecture=sm_{architecture}", *_OPTIONS)]
        options += [b"--no-cache"] * (version() >= _FIRST_WITH_CACHE)
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = fetch("ProgramLog").rstrip(b"\0").decode()
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            kind = InternalError if status.name == "NVRTC_ERROR_COMPILATION" else ToolchainError
            if kind is InternalError and custom_op:
                raise DefinitionError(f"The CUDA source of {custom_op} does not compile:\n{log}")
            raise kind(f"NVRTC failed with {status.name}:\n{log}")
        return Compiled(fetch("CUBIN"), fetch("PTX").rstrip(b"\0").decode(), _resources(log), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _resources(log: str) -> dict[str, Resources]:
    fields = ("registers", "shared", "stack", "stores", "loads")
    return {
        report["name"]: Resources(*(int(report[field] or 0) for field in fields))
        for report in _REPORT.finditer(log)
    }
