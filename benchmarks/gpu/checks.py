"""Tests on the device: its own, a sample of the DSL's and of the fuzzer, and compute-sanitizer."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[2]
SECONDS = 110

_PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
_OWN = [*_PYTEST, "-m", "gpu", "tests/cuda/test_on_gpu.py"]
# No test of these files has an index out of range, which would stop the device.
_DSL = [*_PYTEST, "--target=gpu", *(f"tests/dsl/test_dsl_{name}.py" for name in ("ops", "shapes"))]
_FUZZER = [sys.executable, "-m", "tests.fuzz", "--target=gpu", "--jobs=4", "--shrink-seconds=0"]
# The sanitizers are slow, so they see one workload of each kind of schedule.
_SANITIZED = (
    "test_workload and (layer_norm or column_sum or transpose or rope or entropy or cumsum)"
)
_SANITIZER_OPTIONS = (
    *("--error-exitcode", "1"),
    # Asking a thread with no context for its device is such an error. A failed launch still raises.
    *("--report-api-errors", "no"),
    # These are torch's own kernels.
    *("--kernel-name-exclude", "kernel_substring=2at6native"),
)


def passes(command, seconds, **environment):
    variables = os.environ | environment
    with subprocess.Popen(command, cwd=ROOT, env=variables, start_new_session=True) as run:
        try:
            return "passed" if run.wait(seconds) == 0 else "failed"
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            # Its children would share the GPU with what is timed next.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(run.pid, signal.SIGKILL)


def _sanitize(tool):
    if not shutil.which("compute-sanitizer"):
        return "compute-sanitizer is not on the PATH"
    command = ["compute-sanitizer", "--tool", tool, *_SANITIZER_OPTIONS, *_OWN, "-k", _SANITIZED]
    # Inside one of torch's large blocks, a stray access would go unseen.
    return passes(command, SECONDS, PYTORCH_NO_CUDA_MEMORY_CACHING="1")


def run_all():
    """The outcome of each, by name. Nothing is timed here, so they run side by side."""
    with ThreadPoolExecutor(6) as pool:
        running = {
            "GPU tests": pool.submit(passes, _OWN, SECONDS),
            "DSL tests": pool.submit(passes, _DSL, SECONDS),
            "fuzzer": pool.submit(passes, [*_FUZZER, f"--seconds={SECONDS // 2}"], SECONDS),
        }
        running |= {t: pool.submit(_sanitize, t) for t in ("memcheck", "racecheck", "synccheck")}
    return {name: future.result() for name, future in running.items()}
