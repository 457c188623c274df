"""Builds a manylinux wheel with no container: zig links to an old glibc, and auditwheel checks."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from release.checkout import ROOT, copy_of_checkout
from release.pythons import GLIBC, Python

_BUILD = "from setuptools import build_meta; build_meta.build_wheel('dist')"


def build_wheel(python: Python, folder: Path) -> Path:
    """Installs the build's requirements into `python`, and gives the wheel's path in `folder`."""
    python.install(
        *tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"]
    )
    target = f"{python.machine}-linux-gnu.{GLIBC[0]}.{GLIBC[1]}"
    zig = shlex.join([sys.executable, "-m", "ziglang", "cc", "-target", target])
    # These replace the flags that conda built Python with, which name its own folders and CPU.
    flags = {"CC": zig, "CFLAGS": "-DNDEBUG", "LDSHARED": f"{zig} -shared -s"}
    # auditwheel looks for patchelf there.
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with tempfile.TemporaryDirectory() as name:
        source = copy_of_checkout(Path(name))

        def run(*words: str | Path) -> None:
            environment = os.environ | flags | path
            subprocess.run(
                words, cwd=source, env=environment, check=True, stdout=subprocess.DEVNULL
            )

        run(python.program, "-c", _BUILD)
        # With no --plat, which cannot name another processor, it picks the oldest tag that holds.
        run(sys.executable, "-m", "auditwheel", "repair", *source.glob("dist/*.whl"))
        (wheel,) = source.glob("wheelhouse/*.whl")
        if min(map(int, re.findall(r"manylinux_2_(\d+)", wheel.name))) > GLIBC[1]:
            raise SystemExit(f"{wheel.name} needs a newer glibc than it was linked for.")
        folder.mkdir(parents=True, exist_ok=True)
        return Path(shutil.copy(wheel, folder))
