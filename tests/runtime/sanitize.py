"""Run the runtime's tests with the extension and its kernels built under gcc's sanitizers.

Usage: python tests/runtime/sanitize.py [address] [thread]

`address` includes the undefined-behaviour sanitizer. The installed extension is left alone.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
TESTS = ["launcher", "register_program", "buffer_pool", "kernel_threads", "library_calls"]
# These reach the rest of the extension, from one thread.
ONLY_FOR_ADDRESS = ["torch_tensors", "odd_arrays", "jit_guards"]

# The flags, the run-time library, and pytest's choice of tests. The sanitizers' own memory
# faults, and the thread sanitizer cannot see the synchronisation inside torch's OpenMP.
SANITIZERS = {
    "address": ("-fsanitize=address,undefined", "libasan.so", "not stop_faulting"),
    "thread": ("-fsanitize=thread", "libtsan.so", "not stop_faulting and not torch"),
}


def library_path(name):
    return subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()


def build(folder, flags):
    ignore = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "fuser", folder / "fuser", ignore=ignore)
    shutil.copytree(ROOT / "codegen_templates", folder / "fuser/codegen_templates", ignore=ignore)
    shutil.copytree(ROOT / "tests", folder / "tests", ignore=ignore)
    runtime = folder / "fuser/runtime"
    includes = [f"-I{sysconfig.get_path('include')}", f"-I{np.get_include()}"]
    command = ["gcc", "-O1", "-g", "-fwrapv", "-fvisibility=hidden", "-fPIC", "-shared", *flags]
    sources = sorted(runtime.glob("native/*.c"))
    subprocess.run([*command, *includes, *sources, "-o", runtime / "_native.so", "-lm"], check=True)


def run(name):
    flag, library, selection = SANITIZERS[name]
    flags = [flag, "-fno-sanitize-recover=all"]
    with tempfile.TemporaryDirectory() as path:
        folder = Path(path)
        build(folder, flags)
        options = "allocator_may_return_null=1:halt_on_error=1"
        variables = {
            # The C++ library must be there from the start for torch's exceptions to work.
            "LD_PRELOAD": f"{library_path(library)} {library_path('libstdc++.so')}",
            "ASAN_OPTIONS": f"{options}:detect_leaks=0",
            "TSAN_OPTIONS": f"{options}:die_after_fork=0",
            "PYTHONMALLOC": "malloc",
            "PYTHONPATH": path,
            "OPENBLAS_NUM_THREADS": "1",
            "CC": "env -u LD_PRELOAD gcc",
            "FUSER_CFLAGS": " ".join(flags),
        }
        environment = os.environ | variables
        check = f"import fuser.runtime._native as n; assert n.__file__.startswith({path!r})"
        subprocess.run([sys.executable, "-c", check], cwd=folder, env=environment, check=True)
        names = TESTS + ONLY_FOR_ADDRESS if name == "address" else TESTS
        files = [next(folder.glob(f"tests/*/test_{each}.py")) for each in names]
        # A report ends the process at once, so it must not be captured.
        command = [sys.executable, "-m", "pytest", "-qx", "--capture=sys", "-k", selection, *files]
        return subprocess.run(command, cwd=folder, env=environment).returncode


if __name__ == "__main__":
    failed = [name for name in sys.argv[1:] or SANITIZERS if run(name)]
    sys.exit(f"Failed under: {', '.join(failed)}" if failed else 0)
