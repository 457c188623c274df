"""One call that is to be tuned, and the device that it runs on."""

from __future__ import annotations

import dataclasses
import functools
import re
from dataclasses import dataclass
from pathlib import Path

from fuser.arguments import Argument
from fuser.ir.nodes import Fusion
from fuser.plan import Plan
from fuser.runtime.arrays import torch_tensors
from fuser.runtime.building.toolchain import Toolchain
from fuser.runtime.cuda.frameworks import Place
from fuser.targets import Target

# The lines of /proc/cpuinfo that name a processor, on x86 and on ARM.
_CPU_FACTS = r"^(?:model name|cpu family|model|cache size|CPU implementer|CPU part)\s*:.*"


@dataclass(frozen=True)
class Job:
    fusion: Fusion
    inputs: tuple[object, ...]
    arguments: tuple[Argument, ...]
    machine: Toolchain | Place
    target: Target
    # The automatic plan.
    default: Plan
    title: str

    @property
    def place(self) -> Place | None:
        return None if isinstance(self.machine, Toolchain) else self.machine

    @property
    def uses_torch(self) -> bool:
        return any(map(torch_tensors.is_tensor, self.inputs))

    def device(self) -> object:
        """What a winner is good for. The number of threads is left out, so that bits ignore it."""
        target, machine = dataclasses.astuple(self.target), self.machine
        if isinstance(machine, Toolchain):
            # The arrays' library is the one that multiplies matrices.
            return target, _processor(), machine.command, self.uses_torch
        return target, machine.device.cache_bytes, machine.device.bus_bits, machine.framework.name


@functools.cache
def _processor() -> list[str]:
    return sorted(set(re.findall(_CPU_FACTS, Path("/proc/cpuinfo").read_text(), re.MULTILINE)))
