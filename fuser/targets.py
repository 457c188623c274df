"""Descriptions of the machines that kernels are compiled for."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Cpu:
    """`isa` is avx512, avx2, sse2 or neon."""

    isa: str

    @property
    def vector_bytes(self) -> int:
        return {"avx512": 64, "avx2": 32, "sse2": 16, "neon": 16}[self.isa]

    @property
    def registers(self) -> int:
        return 32 if self.isa in ("avx512", "neon") else 16


@dataclass(frozen=True)
class Gpu:
    """A CUDA device. The defaults are an H100's."""

    architecture: int = 90
    multiprocessors: int = 132
    # The most shared memory that a block can ask for.
    shared_bytes: int = 227 * 1024
    max_block: int = 1024
    max_grid: int = 2**31 - 1

    @property
    def max_cluster(self) -> int:
        """The most blocks that can read each other's shared memory.

        8 is portable. A whole H100 or H200 has processing clusters of 16 multiprocessors or more.
        """
        if self.architecture == 90 and self.multiprocessors >= 114:
            return 16
        return 8 if self.architecture >= 90 else 1


Target = Cpu | Gpu
