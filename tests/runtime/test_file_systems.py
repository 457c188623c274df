"""The cache and the temporary folder on file systems that really refuse, as an ordinary user."""

import os
import shutil
import subprocess

import pytest

pytestmark = pytest.mark.usefixtures("cold_cache")

SCRIPT = """
import contextlib, os, resource, subprocess, numpy as np, fuser
from pathlib import Path
from fuser.errors import ToolchainError
from fuser.runtime.building import kernels
from handmade_plans import launcher, scale_plan

CACHE = Path(os.environ["FUSER_CACHE_DIR"])

def compilations(note):
    kernels._loaded.clear()
    before = fuser.stats().compilations
    assert launcher(scale_plan(note=note))([np.ones(3, "f4"), 2])[0].tolist() == [2, 2, 2]
    return fuser.stats().compilations - before

def files():
    return {path for path in CACHE.rglob("*") if path.is_file()}

def mount(folder, options):
    os.makedirs(folder, exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "none", folder], check=True)

def fill(folder):
    with contextlib.suppress(OSError):
        Path(folder, "filler").write_bytes(bytes(2**21))
"""


@pytest.fixture(scope="module")
def with_own_mounts():
    """Runs a command with mounts that no other process sees."""
    command = ["unshare", "--map-root-user", "--mount"]
    probe = [*command, "mount", "-t", "tmpfs", "none", os.path.dirname(__file__)]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("needs user namespaces")
    return command


def test_cache_that_the_user_may_not_write(run_python):
    script = """
compilations("old")
before = files()
subprocess.run(["chmod", "-R", "a-w", CACHE], check=True)
print(compilations("old"), compilations("new"), compilations("new"), files() == before)
subprocess.run(["chmod", "-R", "u+w", CACHE], check=True)
"""
    # Without its capabilities, root is held to a file's mode like anybody else.
    ordinary = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] * (os.geteuid() == 0)
    assert run_python(SCRIPT + script, through=ordinary) == "0 1 1 True"


@pytest.mark.parametrize("fault", ['mount(CACHE, "remount,ro")', "fill(CACHE)"])
def test_cache_on_a_read_only_or_full_file_system(run_python, with_own_mounts, fault):
    script = f"""
mount(CACHE, "size=1m,noexec")
compilations("old")
{fault}
before = files()
print(compilations("old"), compilations("new"), compilations("new"), files() == before)
"""
    assert run_python(SCRIPT + script, through=with_own_mounts) == "0 1 1 True"


def test_temporary_folder_that_fills_up(run_python, with_own_mounts, tmp_path):
    script = """
folder = os.environ["TMPDIR"]
mount(folder, "size=1m,noexec")
compilations("old")
fill(folder)
try:
    compilations("new")
except ToolchainError as error:
    print("No space left" in str(error), os.listdir(folder), compilations("old"))
os.remove(f"{folder}/filler")
print(compilations("new"))
"""
    printed = run_python(SCRIPT + script, through=with_own_mounts, TMPDIR=str(tmp_path / "t é"))
    assert printed.splitlines() == ["True ['filler'] 0", "1"]


def test_no_limit_on_the_size_of_files_leaves_a_damaged_library(run_python):
    script = """
outcomes = set()
for limit in (0, 100, *range(1024, 22 * 1024, 3 * 1024), 2**20):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, -1))
    try:
        outcomes.add(compilations(f"{limit}"))
    except ToolchainError:
        outcomes.add("refused")
    resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
    compilations(f"{limit}")
print(sorted(map(str, outcomes)))
"""
    assert run_python(SCRIPT + script, PYTHONDONTWRITEBYTECODE="1") == "['1', 'refused']"
