"""However the extension was built, it finds all that the CPU has."""

import platform
from pathlib import Path

from fuser.runtime import _native

AVX2 = {"avx2", "fma", "f16c", "bmi1", "bmi2"}
NEEDS = {
    "avx512": AVX2 | {"avx512f", "avx512vl", "avx512bw", "avx512dq"},
    "avx2": AVX2,
    "sse2": {"sse2"},
}


def test_the_extension_agrees_with_linux():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    on_x86 = tuple(isa for isa, needs in NEEDS.items() if needs <= flags)
    assert _native.supported_isas() == (on_x86 if platform.machine() == "x86_64" else ("neon",))
