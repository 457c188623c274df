"""What the C compiler or NVRTC makes of a kernel."""

from __future__ import annotations

import re
import subprocess
import tempfile
from collections.abc import Mapping
from typing import NamedTuple

from fuser.errors import ToolchainError
from fuser.plan import Source
from fuser.runtime import kernels, nvrtc
from fuser.runtime.toolchain import find_toolchain
from fuser.targets import Gpu
from fuser.tools.inspection.report import Resources

_INSTRUCTION = re.compile(r"^ +[0-9a-f]+:\t(.*)", re.MULTILINE)
_PTX_INSTRUCTION = re.compile(r"^\s+[@a-z].*;", re.MULTILINE)
# The assembler pads loops and functions with these.
_PADDING = re.compile(r"\bnop|xchg +%ax,%ax")


class MachineCode(NamedTuple):
    text: str
    instructions: int
    resources: tuple[Resources, ...] = ()


def compile_to_ptx(source: str, gpu: Gpu, launches: Mapping[str, int]) -> MachineCode:
    """`launches` has the shared memory that each function that runs is launched with."""
    compiled = nvrtc.compile(source, gpu.architecture)
    resources = tuple(
        Resources(
            name, needs.registers, needs.shared_bytes + launches.get(name, 0), needs.spill_stores
        )
        for name, needs in sorted(compiled.functions.items())
    )
    return MachineCode(compiled.ptx, len(_PTX_INSTRUCTION.findall(compiled.ptx)), resources)


def disassemble(source: Source) -> MachineCode:
    """Read the very library that a call loads."""
    with tempfile.NamedTemporaryFile(prefix="fuser-") as library:
        library.write(kernels.contents(source, find_toolchain()))
        library.flush()
        command = [
            "objdump",
            "--disassemble",
            "--section=.text",
            "--no-show-raw-insn",
            library.name,
        ]
        try:
            listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        except (OSError, subprocess.CalledProcessError) as error:
            raise ToolchainError(f"Assembly needs objdump, from binutils: {error}") from error
    text = listing[listing.index(".text") :].partition("\n")[2].lstrip("\n")
    count = sum(not _PADDING.search(line) for line in _INSTRUCTION.findall(text))
    return MachineCode(text.expandtabs(), count)
