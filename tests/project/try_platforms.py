"""Build a manylinux wheel, install it into a new Python, and run a sample of the tests on it.

`no-compiler` has nothing on PATH, `aarch64` runs under qemu-user, and `free-threaded` has no GIL.
It needs what `python -m release` needs, and `aarch64` also aarch64-linux-gnu-gcc.
"""

import argparse
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from release.checkout import ROOT
from release.pythons import Python
from release.wheels import build_wheel

SAMPLE = [
    "dsl/test_dsl_ops.py",
    "runtime/test_instruction_sets.py",
    "runtime/test_launcher.py",
    "runtime/test_odd_arrays.py",
    "formats",
]
THREADS = ["runtime/test_kernel_threads.py", "runtime/test_shared_calls.py"]
WITHOUT_OBJDUMP = "not comparison_keeps_its_fields"


class Platform(NamedTuple):
    version: str
    machine: str
    extras: str
    variables: dict[str, str]
    # What must hold once fuser is imported.
    fact: str
    tests: list[str]
    # For pytest's -k.
    selection: str


PLATFORMS = {
    "no-compiler": Platform(
        "3.11",
        "x86_64",
        "test,zig",
        {"PATH": "/nonexistent"},
        "toolchain.find_toolchain().command[0].endswith('ziglang/zig')",
        [*SAMPLE, "runtime/test_shared_calls.py"],
        WITHOUT_OBJDUMP,
    ),
    "aarch64": Platform(
        "3.11",
        "aarch64",
        "test",
        {"CC": "aarch64-linux-gnu-gcc"},
        "toolchain.host_cpu().isa == 'neon'",
        [*SAMPLE, *THREADS],
        # qemu 7.2 aborts when the child of any program with threads starts one.
        f"{WITHOUT_OBJDUMP} and not fork_while_another_thread",
    ),
    "free-threaded": Platform(
        "3.14t",
        "x86_64",
        "test",
        # An import that turns the GIL back on gives this warning.
        {"PYTHONWARNINGS": "error:The global interpreter lock:RuntimeWarning"},
        "not sys._is_gil_enabled()",
        [*SAMPLE, *THREADS, "runtime/test_executable.py", "jit/test_jit_guards.py"],
        # These count on the usual allocator and collector, and on NumPy's cache of small arrays.
        "not allocates_only_its_results and not short_lived_definitions",
    ),
}


def try_platform(platform, folder):
    python = Python(platform.version, platform.machine, folder / "python")
    python.create()
    python.install(f"{build_wheel(python, folder)}[{platform.extras}]")
    # Away from the checkout, whose package would hide the installed one.
    shutil.copytree(ROOT / "tests", folder / "tests", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", folder)
    left_out = ("PYTHONPATH", "PYTHON_GIL", "CC", "CI")
    environment = {name: value for name, value in os.environ.items() if name not in left_out}
    environment |= {"FUSER_CACHE_DIR": str(folder / "cache"), **platform.variables}

    def run(*words):
        subprocess.run([python.program, *words], cwd=folder, env=environment, check=True)

    run("-c", f"import sys; from fuser.runtime.building import toolchain; assert {platform.fact}")
    run(ROOT / "examples" / "quickstart.py")
    files = (f"tests/{name}" for name in platform.tests)
    run("-m", "pytest", "-qrfs", "-k", platform.selection, *files)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=PLATFORMS)
    for name in parser.parse_args().names:
        with tempfile.TemporaryDirectory() as path:
            try_platform(PLATFORMS[name], Path(path))
