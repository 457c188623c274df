"""A CPython from conda-forge, of any version. One for another processor runs under `qemu-user`."""

import platform
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

# The oldest glibc that a wheel runs on. NumPy's wheels need about the same.
GLIBC = (2, 28)
CONDA_PLATFORMS = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}


@dataclass(frozen=True)
class Python:
    version: str  # such as "3.11", or "3.14t" for a free-threaded one
    machine: str
    prefix: Path

    @property
    def is_emulated(self) -> bool:
        return self.machine != platform.machine()

    @property
    def program(self) -> Path:
        return self.prefix / "bin" / ("emulated-python" if self.is_emulated else "python")

    @property
    def _number(self) -> str:
        return self.version.removesuffix("t")

    def create(self) -> None:
        package = "python-freethreading" if self.version.endswith("t") else "python"
        command = ["micromamba", "create", "-qy", "-p", self.prefix, "-c", "conda-forge"]
        command += ["--platform", CONDA_PLATFORMS[self.machine], f"{package}={self._number}", "pip"]
        subprocess.run(command, check=True)
        if self.is_emulated:
            # With -0, `sys.executable` is this script, so that Python can start another Python.
            words = [f"qemu-{self.machine}", "-L", f"/usr/{self.machine}-linux-gnu"]
            words += ["-0", str(self.program), str(self.prefix / "bin" / "python")]
            self.program.write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
            self.program.chmod(0o755)

    def install(self, *requirements: str) -> None:
        pip = [sys.executable if self.is_emulated else self.program, "-m", "pip", "install"]
        pip += ["--quiet", "--no-compile", "--root-user-action=ignore"]
        if self.is_emulated:  # its own pip would take minutes
            pip += [
                "--target",
                self.prefix / f"lib/python{self.version}/site-packages",
                "--upgrade",
            ]
            pip += ["--python-version", self._number, "--only-binary=:all:"]
            pip += ["--abi", f"cp{self.version.replace('.', '')}"]
            for minor in range(17, GLIBC[1] + 1):
                pip += ["--platform", f"manylinux_{GLIBC[0]}_{minor}_{self.machine}"]
        subprocess.run([*pip, *requirements], check=True)
