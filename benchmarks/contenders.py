"""Who takes part, and the environment that each runs in."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

# Keeps freed memory mapped, so that a large output costs no page faults the second time.
_TUNED_MALLOC = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
    "MALLOC_ARENA_MAX": "1",
}
_TUNED_TORCH = {"THP_MEM_ALLOC_ENABLE": "1"}
_THREAD_SETTINGS = ("FUSER", "OMP", "NUMBA", "NUMEXPR")


@dataclass(frozen=True)
class Contender:
    name: str
    library: str
    """What `--peers` calls it."""
    module: str
    options: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)
    threads: int = len(os.sched_getaffinity(0))

    def tuned(self) -> "Contender":
        settings = _TUNED_TORCH if self.module == "with_torch" else _TUNED_MALLOC
        return replace(self, settings=settings)

    def environment(self, caches: Path) -> dict[str, str]:
        # Compilers build the thread count into their code, and not all of them into the key.
        folder = caches / f"{self.library}-{self.threads}"
        (folder / "tmp").mkdir(parents=True, exist_ok=True)
        return {
            **os.environ,
            **{f"{prefix}_NUM_THREADS": str(self.threads) for prefix in _THREAD_SETTINGS},
            "TMPDIR": str(folder / "tmp"),  # Inductor's precompiled headers go here
            "TORCHINDUCTOR_CACHE_DIR": str(folder),
            "JAX_COMPILATION_CACHE_DIR": str(folder),
            "JAX_PLATFORMS": "cpu",
            "NUMBA_CACHE_DIR": str(folder),
            "FUSER_CACHE_DIR": str(folder),
            **self.settings,
        }


FUSER = Contender("fuser", "fuser", "with_fuser")
FUSER_JIT = replace(FUSER, options={"jit": True})
LIMIT = Contender("limit", "limit", "limit")
NUMPY = Contender("NumPy", "numpy", "with_numpy")
EAGER = Contender("torch eager", "eager", "with_torch")
COMPILE = Contender("torch.compile", "compile", "with_torch", {"compiled": True})
STATIC = replace(COMPILE, name="compile static", options={"compiled": True, "dynamic": False})
DYNAMIC = replace(COMPILE, name="compile dynamic", options={"compiled": True, "dynamic": True})
JAX = Contender("JAX", "jax", "with_jax")
NUMBA = Contender("Numba", "numba", "with_numba")
NUMBA_SERIAL = replace(NUMBA, name="Numba serial", threads=1)
NUMEXPR = Contender("numexpr", "numexpr", "with_numexpr")

FUSER_MODEL = Contender("fuser", "fuser", "models", {"backend": "fuser"})
EAGER_MODEL = Contender("eager", "eager", "models", {"backend": None})
AOT_EAGER = Contender("aot_eager", "eager", "models", {"backend": "aot_eager"})
INDUCTOR = Contender("Inductor", "compile", "models", {"backend": "inductor"})

PEERS = (NUMPY, EAGER, STATIC, DYNAMIC, JAX, NUMBA)
LIBRARIES = tuple(dict.fromkeys(peer.library for peer in (*PEERS, NUMEXPR)))
