import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from fuser import settings
from fuser.runtime.building import backlog


@pytest.fixture(autouse=True)
def restore_settings():
    yield
    settings.configure(**dict.fromkeys(settings._Changes.__optional_keys__))


@pytest.fixture(autouse=True)
def no_backlog():
    """These tests count files and compilers, which earlier tests' kernels must not add to."""
    backlog._jobs.clear()


@pytest.fixture
def cold_cache(tmp_path, monkeypatch):
    folder = tmp_path / "the caché"
    monkeypatch.setenv("FUSER_CACHE_DIR", str(folder))
    return folder


@pytest.fixture
def start_python():
    """Start a script that can import this folder's modules, perhaps `through` a command."""
    processes = []

    def start(script, through=(), **variables):
        path = os.pathsep.join([str(Path(__file__).parent), *filter(None, sys.path)])
        process = subprocess.Popen(
            [*through, sys.executable, "-c", textwrap.dedent(script)],
            env={**os.environ, "PYTHONPATH": path, **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        processes.append(process)
        return process

    yield start
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def run_python(start_python):
    def run(script, **variables):
        process = start_python(script, **variables)
        output, errors = process.communicate(timeout=120)
        assert process.returncode == 0, errors
        return output.strip()

    return run
