"""What a sanitized run does before it imports fuser."""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
# Checks as calls and traps, with no reports of their own, compile several times faster.
COMPILER = (
    *("gcc", "-pipe", "-fPIC", "-shared", "-fsanitize=address,undefined"),
    *("-fsanitize-undefined-trap-on-error", "--param=asan-instrumentation-with-call-threshold=0"),
)
ASAN_OPTIONS = (
    "detect_leaks=0:handle_sigill=1:print_legend=0:redzone=128"
    ":malloc_context_size=0:quarantine_size_mb=16:allocator_release_to_os_interval_ms=-1"
)
RUNTIME = "fuser.runtime._native"


def restart_with_asan():
    """The address sanitizer has to be loaded before Python itself."""
    if "libasan" in os.environ.get("LD_PRELOAD", ""):
        del os.environ["LD_PRELOAD"]  # or the C compiler would run under it too
        return
    query = [COMPILER[0], "-print-file-name=libasan.so"]
    library = subprocess.run(query, check=True, capture_output=True, text=True).stdout.strip()
    changes = {"LD_PRELOAD": library, "ASAN_OPTIONS": ASAN_OPTIONS, "OPENBLAS_NUM_THREADS": "1"}
    # glibc then keeps freed memory, which it would otherwise have to fault in again.
    changes |= {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**30)}
    os.execve(sys.executable, sys.orig_argv, os.environ | changes)


def install_runtime(folder):
    """Make fuser use a sanitized build of its extension, with `blocks.c` as its allocator."""
    package = Path(importlib.util.find_spec("fuser").origin).parent
    sources = shutil.copytree(package / "runtime/native", folder / "native")
    shutil.copytree(package / "runtime/executor", folder / "executor")
    for source in HERE.glob("*.c"):
        shutil.copy(source, sources)
    with open(sources / "blocks.h", "a") as header:
        header.write("#undef POOLED_BYTES\n#define POOLED_BYTES 1\n")
    library = folder / "_native.so"
    flags = ["-std=gnu11", "-fwrapv", "-ffp-contract=off", "-fvisibility=hidden", "-DNDEBUG"]
    flags += [f"-I{sysconfig.get_path('include')}", f"-I{np.get_include()}"]
    subprocess.run([*COMPILER, *flags, *sources.glob("*.c"), "-lm", "-o", library], check=True)

    class Finder:
        @staticmethod
        def find_spec(name, *_):
            if name == RUNTIME:
                return importlib.util.spec_from_file_location(name, library)

    sys.meta_path.insert(0, Finder)
