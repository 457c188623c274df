"""What NVRTC makes of the kernels. `pytest --target=cuda --nvrtc` compiles every one."""

import re
import subprocess
import sys

import pytest

from fuser import settings
from fuser.executable import describe
from fuser.frontends.dsl.definition import fusion_of
from fuser.pipeline import compile_fusion
from fuser.runtime.building import nvrtc
from fuser.targets import Gpu
from fuser.tools.workloads import WORKLOADS
from tests.cuda.emulator import build

pytest.importorskip("cuda.bindings")
ARCHITECTURES = (80, 90)
WIDE_LOAD = re.compile(r"ld\.global(\.nc)?\.(v4\.[bfu]32|v2\.[bfu]64)|cp\.async\.cg")
WIDE_STORE = re.compile(r"st\.global\.(v4\.[bfu]32|v2\.[bfu]64)")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_has_no_spills_and_128_bit_accesses(name, architecture):
    workload = WORKLOADS[name]
    arguments = describe(workload.make_inputs(workload.medium))
    fusion = fusion_of(workload.define())
    kernels = compile_fusion(fusion, arguments, Gpu(architecture), settings.options()).kernels
    for kernel in kernels:
        compiled = nvrtc.compile(kernel.source, architecture)
        assert compiled.cubin.startswith(b"\x7fELF") and "warning" not in compiled.log
        assert compiled.functions.keys() == {routine.name for routine in kernel.kernel.routines}
        for used in compiled.functions.values():
            assert (used.stack_bytes, used.spill_stores, used.spill_loads) == (0, 0, 0)
        for function in compiled.ptx.split(".entry ")[1:]:
            # A second stage moves little, and the untiled form of a transpose is for thin arrays.
            is_untiled = function.startswith("elements(") and "elements_tiled" in compiled.functions
            if not function.startswith("combine") and not is_untiled:
                assert WIDE_LOAD.search(function), function.partition("(")[0]
                # The last kernel, in its last pass, is the one that writes any large result.
                is_early = function.startswith("pass") and "rows_held" in compiled.functions
                is_early = is_early and not function.startswith(kernel.kernel.routines[-1].name)
                is_early |= function.startswith("chunks(") and "scan_chunks" in compiled.functions
                if kernel is kernels[-1] and len(workload.outputs[0].axes) > 1 and not is_early:
                    assert WIDE_STORE.search(function), function.partition("(")[0]


def test_compiling_does_not_start_the_driver():
    source = '#include <cstdlib>\nextern "C" int cuInit(unsigned) { _Exit(7); }'
    driver = build(source, "-Wl,-soname,libcuda.so.1")
    script = (
        "import ctypes, sys; ctypes.CDLL(sys.argv[1]); from fuser.runtime.building import nvrtc;"
        "nvrtc.compile('__global__ void nothing() {}', 90)"
    )
    assert subprocess.run([sys.executable, "-c", script, driver]).returncode == 0


def test_spills_are_reported():
    source = """
    extern "C" __global__ void __launch_bounds__(1024, 2) crowded(volatile float *x) {
        float held[64];
        #pragma unroll
        for (int k = 0; k < 64; k++) held[k] = x[k];
        #pragma unroll
        for (int k = 0; k < 64; k++) x[k] = held[63 - k];
    }
    """
    used = nvrtc.compile(source, 90).functions["crowded"]
    assert used.registers == 32 and used.spill_stores > 0 and used.spill_loads > 0
