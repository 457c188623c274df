"""One GPU: its limits and its kernels. Nothing here waits for it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

from fuser.errors import ToolchainError
from fuser.plan import Source
from fuser.runtime import _native, statistics
from fuser.runtime.building import nvrtc
from fuser.runtime.building.cache import Cache, make_key
from fuser.runtime.process import locks
from fuser.runtime.process.interruptions import is_users
from fuser.targets import Gpu

DRIVER = "libcuda.so.1"
# Values of the driver's CUdevice_attribute: the compute capability, and then the rest of a `Gpu`.
_CAPABILITY = (75, 76)
_LIMITS = (16, 97, 1, 5)
# The width of the memory's bus, and the size of the L2 cache.
_MEMORY = (37, 38)


class Device:
    def __init__(self, number: int, driver: str) -> None:
        self.number = number
        with self.reporting("Is there a GPU with a driver for CUDA 12 or later?"):
            self.handle = _native.open_gpu(driver, number)
            major, minor, *limits = (
                _native.gpu_attribute(self.handle, each) for each in (*_CAPABILITY, *_LIMITS)
            )
            self.bus_bits, self.cache_bytes = (
                _native.gpu_attribute(self.handle, each) for each in _MEMORY
            )
        self.target = Gpu(10 * major + minor, *limits)
        self._libraries: dict[str, int] = {}
        self._kernels: dict[tuple[str, str, bool], int] = {}

    def kernel(self, source: Source, function: str, clustered: bool) -> int:
        key = source.key, function, clustered
        advice = "Is the driver older than NVRTC? For one of CUDA 12, install 'fuser[cuda12]'."
        with locks.exclusive((self, source.key)):
            if source.key not in self._libraries:
                code = cubin(source, self.target.architecture)
                with self.reporting(advice):
                    self._libraries[source.key] = _native.load_cubin(self.handle, code)
            if key not in self._kernels:
                library = self._libraries[source.key]
                with self.reporting(advice):
                    self._kernels[key] = _native.find_kernel(self.handle, library, *key[1:])
        return self._kernels[key]

    @contextlib.contextmanager
    def reporting(self, advice: str = "") -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if is_users(error):
                raise
            raise ToolchainError(f"Cannot use cuda:{self.number}: {error}. {advice}") from None


@functools.cache
def device(number: int) -> Device:
    """Raises `ToolchainError` unless fuser can compile for this GPU and launch on it."""
    opened = Device(number, DRIVER)
    nvrtc.require(opened.target.architecture)
    return opened


def cubin(source: Source, architecture: int) -> bytes:
    cache = Cache.current()
    key = make_key(source.key, architecture, nvrtc.version())
    with cache.locked(key):
        code = cache.read(f"kernels/{key}")
        if code is None:
            code = nvrtc.compile(source.text, architecture, source.custom_op).cubin
            statistics.count_compilation()
            cache.write(f"kernels/{key}", code)
    return code
