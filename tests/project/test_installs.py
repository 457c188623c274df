"""A wheel, an sdist and a git URL each install a package that works away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from release.checkout import ROOT, copy_of_checkout

# A folder named `build` would pass for the package itself.
pytest.importorskip("build.env")

SCRIPT = """
import sys
from pathlib import Path

import numpy as np
import fuser
from fuser.tools.workloads import CORE

softmax = CORE["softmax"]
inputs = softmax.make_inputs((3, 37))
np.testing.assert_allclose(softmax.define().execute(inputs), softmax.reference(inputs), rtol=1e-5)
assert fuser.stats().compilations == 1
for name, module in list(sys.modules.items()):
    if name.partition(".")[0] == "fuser":
        assert Path(module.__file__).is_relative_to(sys.argv[1]), module
"""


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def data_files(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder) for path in paths if path.suffix not in (".pyc", ".so")}


@pytest.fixture
def repository(tmp_path):
    """The working tree as a commit of it would be, with nothing built."""
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("needs a git checkout")
    copy = copy_of_checkout(tmp_path / "repository")
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in ["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Copy"]:
        run("git", *command, cwd=copy)
    return copy


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_install_works_outside_the_checkout(kind, repository, tmp_path, monkeypatch):
    monkeypatch.setenv("CFLAGS", "-g0")  # which builds sooner
    if kind == "git":
        source = f"git+{repository.as_uri()}"
    else:
        built = tmp_path / "dist"
        run(sys.executable, "-m", "build", "--no-isolation", f"--{kind}", "-o", built, repository)
        (source,) = built.iterdir()
    # Dependencies and build tools are this environment's, so that nothing is downloaded.
    target = tmp_path / "site"
    options = ["--no-deps", "--no-build-isolation", "--no-cache-dir", "--no-compile"]
    options += ["--target", target]
    run(sys.executable, "-m", "pip", "install", *options, source)

    templates = data_files(repository / "codegen_templates")
    assert data_files(target / "fuser" / "codegen_templates") == templates
    wanted = {path for path in data_files(repository / "fuser") if "native" not in path.parts}
    shipped = data_files(target / "fuser") - {"codegen_templates" / path for path in templates}
    assert Path("py.typed") in shipped and shipped == wanted
    shutil.rmtree(repository)
    environment = {**os.environ, "PYTHONPATH": str(target), "FUSER_CACHE_DIR": str(tmp_path / "c")}
    run(sys.executable, "-c", SCRIPT, target, cwd=tmp_path, env=environment)


def test_a_tree_that_is_not_built_says_what_to_run(repository):
    done = subprocess.run(
        [sys.executable, "-c", "import fuser"], cwd=repository, capture_output=True, text=True
    )
    assert done.stderr.splitlines()[-1].startswith("ImportError: ")
    assert f"pip install -e {repository}" in done.stderr
