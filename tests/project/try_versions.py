"""Install a build of fuser into a clean environment, as a user would, and test it there.

Usage: python -m tests.project.try_versions [--oldest PYTHON] [--newest PYTHON]

`--oldest` installs a wheel beside the oldest dependencies that pyproject.toml allows. `--newest`
installs the sdist beside the newest ones. Each then runs the README's first example, and the tests
that lean most on Python's and NumPy's own behaviour. Packages come from pip's index.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from release.checkout import ROOT, copy_of_checkout

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
TESTS = [
    "formats",
    "jit/test_jit_guards.py",
    "jit/test_jit_numpy.py",
    "jit/test_jit_processes.py",
    "runtime/test_launcher.py",
    "runtime/test_buffer_pool.py",
    "runtime/test_executable.py",
    "runtime/test_kernel_threads.py",
    "passes/test_prover.py",
    "passes/test_replace_sizes.py",
    "inspect/test_inspect_command.py",
]
VERSIONS = "import sys, numpy; print('Python', sys.version.split()[0], 'NumPy', numpy.__version__)"


def try_version(python, is_oldest, folder):
    source = copy_of_checkout(folder / "source")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {"FUSER_CACHE_DIR": str(folder / "cache"), "CI": ""}

    def run(*words):
        subprocess.run(words, cwd=folder, env=environment, check=True)

    run(python, "-m", "venv", "venv")
    python = folder / "venv/bin/python"
    install = [python, "-m", "pip", "install", "--quiet", "--no-compile"]
    run(*install, "build")
    kind = "--wheel" if is_oldest else "--sdist"
    run(python, "-m", "build", "--quiet", kind, "--outdir", "dist", source)
    floors = [need.replace(">=", "==") for need in PROJECT["dependencies"]] if is_oldest else []
    run(*install, *(folder / "dist").iterdir(), *floors)

    example = re.search(r"```python\n(.*?)```", (source / "README.md").read_text(), re.DOTALL)[1]
    (source / "tests").rename(folder / "tests")
    shutil.rmtree(source)
    printed = subprocess.check_output([python, "-c", example], cwd=folder, env=environment)
    assert b"int32_t" in printed, printed
    run(*install, *PROJECT["optional-dependencies"]["test"], *floors)
    run(python, "-c", VERSIONS)
    run(python, "-m", "pytest", "-q", *(f"tests/{name}" for name in TESTS))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--oldest", metavar="PYTHON")
    parser.add_argument("--newest", metavar="PYTHON")
    chosen = {name: python for name, python in vars(parser.parse_args()).items() if python}
    for name, python in (chosen or {"oldest": sys.executable}).items():
        with tempfile.TemporaryDirectory() as path:
            try_version(python, name == "oldest", Path(path))
