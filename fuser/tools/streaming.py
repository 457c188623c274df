"""The streaming limit: how quickly this machine can move a kernel's bytes, computing nothing."""

from __future__ import annotations

import ctypes
import functools
import itertools
import mmap
import statistics
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from fuser import settings
from fuser.errors import ToolchainError
from fuser.runtime.building.toolchain import find_toolchain
from fuser.runtime.process.container import usable_cpus

_HUGE_PAGE = 2 << 20
# Bytes moved between two readings of the clock, and in one trial of a way to move them.
_PASS_BYTES = 1 << 20
_TRIAL_BYTES = 1 << 28


class Stream:
    """A threaded loop that reads and writes these many bytes of memory that is already mapped.

    It tries one thread and all, ordinary and non-temporal stores, one to four places at a time,
    and passes in one direction or in both by turns, and keeps the quickest.
    """

    def __init__(self, read: int, written: int, threads: int | None = None) -> None:
        self._source, self._target = _mapped(read), _mapped(written)
        self._repeats = max(1, _PASS_BYTES // max(read + written, 1 << 16))
        self._passes = max(2, _TRIAL_BYTES // max(read + written, _PASS_BYTES))
        most = threads or settings.num_threads() or usable_cpus()
        bypass = (0, 1) if written else (0,)
        methods = itertools.product(sorted({1, most}), (1, 2, 4), bypass, (1, 16))
        self._method = min(methods, key=self._time)

    def time(self) -> float:
        """The median seconds for one pass over the bytes, from a fresh trial."""
        return self._time(self._method)

    def _time(self, method: tuple[int, ...]) -> float:
        seconds = np.zeros(self._passes)
        arrays = self._source, self._target, seconds
        counts = self._source.size, self._target.size, *method, self._passes, self._repeats
        _library().stream(
            *(ctypes.c_void_p(array.ctypes.data) for array in arrays), *map(ctypes.c_int64, counts)
        )
        return statistics.median_low(map(float, seconds))


def streaming_limit(read: int, written: int, threads: int | None = None) -> float:
    """The seconds that moving these bytes takes."""
    stream = Stream(read, written, threads)
    return statistics.median(stream.time() for _ in range(3))


def _mapped(size: int) -> np.ndarray[tuple[int], np.dtype[np.uint8]]:
    memory = mmap.mmap(-1, size + 2 * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    whole = np.frombuffer(memory, np.uint8)
    start = -whole.ctypes.data % _HUGE_PAGE
    array = whole[start : start + size]
    array.fill(1)
    return array


@functools.cache
def _library() -> ctypes.CDLL:
    compiler = find_toolchain().command
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "stream.so"))
        flags = ["-O3", "-pthread", "-shared", "-fPIC", "-o", path]
        source = Path(__file__).with_suffix(".c")
        result = subprocess.run([*compiler, *flags, source], text=True, capture_output=True)
        if result.returncode:
            raise ToolchainError(f"cannot build the streaming loop:\n{result.stderr}")
        return ctypes.CDLL(path)
