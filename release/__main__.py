"""Build manylinux wheels. It needs micromamba, and the extra `release`."""

import argparse
import itertools
import platform
import tempfile
from pathlib import Path

from release.checkout import ROOT
from release.pythons import CONDA_PLATFORMS, Python
from release.wheels import build_wheel

VERSIONS = ["3.11", "3.12", "3.13", "3.14", "3.14t", "3.15"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m release", description=__doc__)
    add = parser.add_argument
    add("--python", nargs="+", default=VERSIONS, metavar="VERSION", help="default: %(default)s")
    add(
        "--machine",
        nargs="+",
        default=[platform.machine()],
        choices=CONDA_PLATFORMS,
        help="another than this one needs qemu-user, and Debian's cross libc",
    )
    add("--out", type=Path, default=ROOT / "dist", help="default: dist/")
    options = parser.parse_args()
    for version, machine in itertools.product(options.python, options.machine):
        with tempfile.TemporaryDirectory() as folder:
            python = Python(version, machine, Path(folder) / "python")
            python.create()
            print(build_wheel(python, options.out), flush=True)


if __name__ == "__main__":
    main()
