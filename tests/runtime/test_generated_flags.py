"""What the flags that save gcc time must leave alone."""

import subprocess

import numpy as np
import pytest

import fuser
from fuser.runtime.building.compiler import GENERATED_FLAGS, GENERATED_PREFIX
from fuser.runtime.building.toolchain import find_toolchain


def test_a_kernel_clears_the_upper_halves_of_its_registers():
    """Otherwise SSE code in the rest of the process is slow on Intel's processors."""
    toolchain = find_toolchain()
    if "avx" not in toolchain.cpu.isa:
        pytest.skip("needs AVX")
    source = fuser.jit(lambda x: x + 1).inspect(np.zeros(99, "f4")).kernels[0].source
    command = [*toolchain.command, "-O2", *GENERATED_FLAGS, "-S", "-xc", "-", "-o-"]
    text = GENERATED_PREFIX + source
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=True)
    assert not done.stderr
    assert "vzeroupper" in done.stdout
