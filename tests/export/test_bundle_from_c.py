import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from bundles import STRICT, build, needs, run

from fuser.runtime.building import toolchain

HERE = Path(__file__).parent
EXAMPLE = HERE.parents[1] / "examples" / "export"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("with space")
    for name in ("fusions.py", "main.c", "CMakeLists.txt"):
        shutil.copy(EXAMPLE / name, folder)
    isas = ["--isa", toolchain.host_cpu().isa, "--isa", "neon"]
    said = run(sys.executable, "-m", "fuser", "export", "fusions.py", "bundle", *isas, cwd=folder)
    assert said == "Wrote softmax, center to bundle\n"
    return folder


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_c_program_gets_the_same_bits_as_python(project, compiler):
    needs(compiler)
    folder = build(project, project / compiler, f"-DCMAKE_C_COMPILER={compiler}")
    assert run(folder / "main") == run(sys.executable, EXAMPLE / "fusions.py")
    wanted = run("nm", "--undefined-only", folder / "bundle" / "libfused.so")
    assert "alloc" not in wanted and "mmap" not in wanted and "pthread" not in wanted


def test_same_bundle_on_aarch64(project):
    needs("aarch64-linux-gnu-gcc", "qemu-aarch64")
    folder = build(
        project,
        project / "aarch64",
        *("-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"),
        "-DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc",
    )
    run("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", folder / "main", folder / "results")
    x = runpy.run_path(EXAMPLE / "fusions.py")["make_input"]().astype(float)
    softmax, centered = np.fromfile(folder / "results", np.float32).reshape(2, *x.shape)
    np.testing.assert_allclose(softmax, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=2e-6)
    np.testing.assert_allclose(centered, (x - x.mean(0)) * 0.1, atol=2e-7)


@pytest.fixture(scope="module")
def contract(project):
    """contract.c, with the bundle's checks and launches under the sanitizers."""
    needs("gcc")
    cpu, program = toolchain.host_cpu(), project / "contract"
    flags = [*STRICT.split(), *toolchain.flags(cpu), "-O0", "-fsanitize=address,undefined"]
    flags += ["-fno-sanitize-recover=all", "-DFUSED_CAPACITY=5", f"-I{project / 'bundle'}"]
    sources = (project / "bundle" / cpu.isa).glob("*.c")
    run("gcc", *flags, HERE / "contract.c", *sources, "-lm", "-o", program)
    return program


@pytest.mark.parametrize("part", ["registry", "refusals", "workspace"])
def test_contract_of_the_c_interface(contract, part):
    assert run(contract, part) == "passed\n"


def test_table_too_small_for_the_bundle_does_not_compile(project):
    with pytest.raises(AssertionError, match="must hold the bundle's own kernels"):
        build(project / "bundle", project / "small", "-DFUSED_CAPACITY=2")


def test_older_cpu_gets_an_error_code(project):
    needs("gcc", "qemu-x86_64")
    if toolchain.host_cpu().isa not in ("avx2", "avx512"):
        pytest.skip("needs a bundle for AVX2")
    folder = build(project, project / "gcc", "-DCMAKE_C_COMPILER=gcc")
    with pytest.raises(AssertionError, match=r"softmax: The bundle needs avx\d+, and this CPU"):
        run("qemu-x86_64", "-cpu", "Nehalem", folder / "main")
