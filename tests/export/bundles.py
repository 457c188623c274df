import shutil
import subprocess

import pytest

STRICT = "-Wall -Wextra -Werror"


def needs(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"needs {program}")


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[:4000]
    return done.stdout


def build(source, folder=None, *settings):
    needs("cmake")
    folder = folder or source / "build"
    run("cmake", "-S", source, "-B", folder, f"-DCMAKE_C_FLAGS={STRICT}", *settings)
    run("cmake", "--build", folder)
    return folder
