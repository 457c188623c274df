"""One GPU, through `cuda.core`. Nothing here waits for the device."""

from __future__ import annotations

import ctypes
import functools
import importlib
from collections.abc import Sequence
from typing import Any

from fuser.errors import InputError, ToolchainError
from fuser.plan import Source
from fuser.runtime import locks, nvrtc, statistics
from fuser.runtime.cache import Cache, make_key
from fuser.targets import Gpu

_SPARE_BYTES = 256


class Failures:
    """A word of host memory into which a kernel writes the code of an index that it refused."""

    def __init__(self, address: int) -> None:
        self.address = address
        self._word = ctypes.c_int32.from_address(address)
        self._word.value = 0
        self._messages: list[str] = []
        self._bases: dict[tuple[str, ...], int] = {}

    def base(self, messages: tuple[str, ...]) -> int:
        """What a launch with these messages adds to its codes."""
        with locks.exclusive(self):
            if messages not in self._bases:
                self._bases[messages] = len(self._messages)
                self._messages += messages
            return self._bases[messages]

    def take(self) -> str | None:
        if code := self._word.value:
            self._word.value = 0
            return self._messages[code - 1]
        return None


class Device:
    def __init__(self, index: int) -> None:
        try:
            self._core: Any = importlib.import_module("cuda.core")
        except ImportError as error:
            raise ToolchainError(
                f"Running on a GPU needs cuda-core ({error}). "
                "Install it with: pip install 'fuser[cuda]'"
            ) from error
        try:
            self._device = self._core.Device(index)
        except Exception as error:  # its CUDAError is private, and derives from Exception
            raise ToolchainError(
                f"Cannot use cuda:{index}. Is there a GPU with a driver for CUDA 13? {error}"
            ) from error
        major, minor = self._device.compute_capability
        limits = self._device.properties
        self.target = Gpu(
            10 * major + minor,
            limits.multiprocessor_count,
            limits.max_shared_memory_per_block,
            limits.max_threads_per_block,
            limits.max_grid_dim_x,
        )
        self._modules: dict[str, Any] = {}
        self._streams: dict[int, Any] = {}
        self._failures: Failures | None = None

    def enter(self, stream: int) -> Any:
        """Make the device current in this thread, and give the stream in the form to launch on."""
        self._device.set_current()
        if stream not in self._streams:
            self._streams[stream] = self._core.Stream.from_handle(stream)
        return self._streams[stream]

    def kernel(self, source: Source, function: str) -> Any:
        with locks.exclusive((self, source.key)):
            if source.key not in self._modules:
                cubin = _cubin(source, self.target.architecture)
                self._modules[source.key] = self._core.ObjectCode.from_cubin(cubin)
        return self._modules[source.key].get_kernel(function)

    def configuration(self, blocks: int, block: tuple[int, ...], shared: int, cluster: int) -> Any:
        clustered = {"cluster": cluster} if cluster > 1 else {}
        return self._core.LaunchConfig(
            grid=blocks // cluster, block=block, shmem_size=shared, **clustered
        )

    def launch(
        self, stream: Any, shape: Any, kernel: Any, arguments: Sequence[int | float]
    ) -> None:
        """An int is passed in 8 bytes, and a float as a double."""
        self._core.launch(stream, shape, kernel, *arguments)

    def failures(self) -> Failures:
        with locks.exclusive(self):
            if self._failures is None:
                self._pinned = self._core.LegacyPinnedMemoryResource().allocate(2 * _SPARE_BYTES)
                self._failures = Failures(int(self._pinned.handle))
            return self._failures

    def nowhere(self) -> int:
        """An address for an empty array, which a refused index may still reach."""
        return self.failures().address + _SPARE_BYTES

    def raise_earlier_failure(self) -> None:
        if self._failures and (message := self._failures.take()):
            raise InputError(
                f"{message}. That was in an earlier call on this GPU, whose results are wrong."
            )


@functools.cache
def device(index: int) -> Device:
    return Device(index)


def _cubin(source: Source, architecture: int) -> bytes:
    cache = Cache.current()
    key = make_key(source.key, architecture, nvrtc.version())
    with cache.locked(key):
        cubin = cache.read(f"kernels/{key}")
        if cubin is None:
            cubin = nvrtc.compile(source.text, architecture, source.custom_op).cubin
            statistics.count_compilation()
            cache.write(f"kernels/{key}", cubin)
    return cubin
