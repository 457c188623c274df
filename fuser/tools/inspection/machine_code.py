"""What the C compiler or NVRTC makes of a kernel."""

from __future__ import annotations

import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from typing import NamedTuple

from fuser.arguments import Argument
from fuser.errors import ToolchainError
from fuser.plan import Launch, Plan, Register, Source
from fuser.runtime.building import kernels, nvrtc
from fuser.runtime.building.toolchain import find_toolchain
from fuser.runtime.loading import loader
from fuser.runtime.loading.renumbering import Renumbering
from fuser.scheduling.loops import LoopSchedule
from fuser.targets import Gpu
from fuser.tools.inspection.contents import Resources
from fuser.tools.inspection.estimates import Compiled, estimate, sass

_INSTRUCTION = re.compile(r"^ +[0-9a-f]+:\t(.*)", re.MULTILINE)
_PTX_INSTRUCTION = re.compile(r"^\s+[@a-z].*;", re.MULTILINE)
# The assembler pads loops and functions with these.
_PADDING = re.compile(r"\bnop|xchg +%ax,%ax")


class MachineCode(NamedTuple):
    text: str
    instructions: int
    resources: tuple[Resources, ...] = ()


def compile_to_ptx(
    source: str, gpu: Gpu, plan: Plan, launches: Sequence[Launch], arguments: Sequence[Argument]
) -> MachineCode:
    """`launches` are those of the plan that have their functions in this source."""
    compiled, functions = _compiled(source, gpu.architecture)
    values = loader.evaluate(plan, arguments)
    varying = Renumbering(plan).varying
    running = {s.function: s for s in launches if values[s.when] or s.when in varying}
    resources = []
    for name, needs in sorted(compiled.functions.items()):
        launch, found = running.get(name), None
        shared = needs.shared_bytes + (int(values[launch.scratch]) if launch else 0)
        if launch and name in functions and _is_predictable(launch, varying):
            code = Compiled(functions[name], compiled.ptx, needs.registers, shared)
            found = estimate(code, launch, plan, values, arguments)
        resources.append(Resources(name, needs.registers, shared, needs.spill_stores, found))
    return MachineCode(compiled.ptx, len(_PTX_INSTRUCTION.findall(compiled.ptx)), tuple(resources))


def _is_predictable(launch: Launch, varying: set[Register]) -> bool:
    """Whether the arguments' sizes tell what each thread does."""
    read = [number for kind, number in launch.operands if kind == "register"]
    return launch.function != LoopSchedule.name and varying.isdisjoint(
        (launch.when, launch.tasks, *read)
    )


@functools.lru_cache(maxsize=16)
def _compiled(source: str, architecture: int) -> tuple[nvrtc.Compiled, dict[str, sass.Function]]:
    """With the machine code of each function, if nvdisasm is there to list it."""
    compiled = nvrtc.compile(source, architecture)
    wheels = [os.path.join(folder, "nvidia", "cu13", "bin") for folder in sys.path if folder]
    tool = shutil.which("nvdisasm", path=os.pathsep.join(wheels)) or shutil.which("nvdisasm")
    if tool is None:
        return compiled, {}
    with tempfile.NamedTemporaryFile(prefix="fuser-") as cubin:
        cubin.write(compiled.cubin)
        cubin.flush()
        listed = subprocess.run([tool, "-c", cubin.name], capture_output=True, text=True)
    # One that is older than NVRTC may refuse the file.
    return compiled, sass.parse(listed.stdout) if listed.returncode == 0 else {}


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
