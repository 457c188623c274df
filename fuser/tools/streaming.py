"""The streaming limit: how quickly this machine can move a kernel's bytes, computing nothing."""

from __future__ import annotations

import ctypes
import functools
import itertools
import mmap
import os
import statistics
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from fuser import settings
from fuser.errors import ToolchainError
from fuser.runtime.toolchain import find_toolchain

_SOURCE = r"""
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <time.h>

#if defined __AVX512F__
#include <immintrin.h>
typedef __m512i vector;
#define store_past_caches _mm512_stream_si512
#elif defined __AVX__
#include <immintrin.h>
typedef __m256i vector;
#define store_past_caches _mm256_stream_si256
#else
typedef uint64_t vector __attribute__((vector_size(16)));
#define store_past_caches(address, value) (*(address) = (value))
#endif

enum { BLOCK = 256, VECTORS = BLOCK / sizeof(vector) };
typedef struct { vector v[VECTORS]; } block;

typedef struct {
  const block *in;
  block *out;
  int64_t reads, writes, threads, ways, bypass, passes, repeats;
  double *seconds;
  atomic_long arrived;
} job;

typedef struct { job *job; int64_t thread; vector sink; } share;

/* Each step reads a block from each of `fan` streams and, given `out`, writes one. Several
   distant places (`ways`) advance together, to keep more prefetchers busy. */
static vector move(const block *in, block *out, int64_t steps, int64_t fan, const job *j) {
  const int64_t ways = j->ways, bypass = j->bypass, span = (steps + ways - 1) / ways;
  block mix = {0};
  for (int64_t first = 0; first < span; first++)
    for (int64_t i = first; i < steps; i += span) {
      for (int64_t k = 0; k < fan; k++)
        for (int v = 0; v < VECTORS; v++) mix.v[v] ^= in[k * steps + i].v[v];
      if (out && bypass)
        for (int v = 0; v < VECTORS; v++) store_past_caches(&out[i].v[v], mix.v[v]);
      else if (out)
        for (int v = 0; v < VECTORS; v++) out[i].v[v] = mix.v[v];
    }
  for (int v = 1; v < VECTORS; v++) mix.v[0] ^= mix.v[v];
  return mix.v[0];
}

static double now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec + 1e-9 * t.tv_nsec;
}

static void meet(job *j, int64_t meeting) {
  atomic_fetch_add(&j->arrived, 1);
  for (int64_t spins = 0; atomic_load(&j->arrived) < meeting * j->threads; spins++)
    if (spins > 100000) sched_yield();
}

static void *work(void *argument) {
  share *s = argument;
  job *j = s->job;
  const int64_t reads = j->reads / j->threads, writes = j->writes / j->threads;
  const block *in = j->in + s->thread * reads;
  block *out = j->out + s->thread * writes;
  /* Reads and writes are interleaved as far as they pair up; the rest of either follows. */
  const int64_t fan = writes && reads / writes > 1 ? (reads / writes < 4 ? reads / writes : 4) : 1;
  const int64_t paired = reads < writes ? reads : writes;
  int64_t meeting = 0;
  meet(j, ++meeting);
  for (int64_t pass = 0; pass < j->passes; pass++) {
    const double start = now();
    for (int64_t repeat = 0; repeat < j->repeats; repeat++) {
      s->sink ^= move(in, out, paired, fan, j);
      s->sink ^= move(in + fan * paired, 0, reads - fan * paired, 1, j);
      s->sink ^= move(in, out + paired, writes - paired, 0, j);
      meet(j, ++meeting);
    }
    if (s->thread == 0) j->seconds[pass] = (now() - start) / j->repeats;
  }
  return 0;
}

void stream(const block *in, block *out, double *seconds, int64_t read, int64_t written,
            int64_t threads, int64_t ways, int64_t bypass, int64_t passes, int64_t repeats) {
  job j = {in, out, read / BLOCK, written / BLOCK, threads, ways, bypass, passes, repeats, seconds};
  share shares[threads];
  pthread_t ids[threads];
  for (int64_t t = 0; t < threads; t++) shares[t] = (share){&j, t};
  for (int64_t t = 1; t < threads; t++) pthread_create(&ids[t], 0, work, &shares[t]);
  work(&shares[0]);
  for (int64_t t = 1; t < threads; t++) pthread_join(ids[t], 0);
}
"""

_HUGE_PAGE = 2 << 20
# Bytes moved between two readings of the clock, and in one trial of a way to move them.
_PASS_BYTES = 1 << 20
_TRIAL_BYTES = 1 << 28


class Stream:
    """A threaded loop that reads and writes these many bytes of memory that is already mapped.

    It tries one thread and all, ordinary and non-temporal stores, and one to four places at a
    time, and keeps the quickest.
    """

    def __init__(self, read: int, written: int, threads: int | None = None) -> None:
        self._source, self._target = _mapped(read), _mapped(written)
        self._repeats = max(1, _PASS_BYTES // max(read + written, 1 << 16))
        self._passes = max(2, _TRIAL_BYTES // max(read + written, _PASS_BYTES))
        most = threads or settings.num_threads() or len(os.sched_getaffinity(0))
        methods = itertools.product(sorted({1, most}), (1, 2, 4), (0, 1) if written else (0,))
        self._method = min(methods, key=self._time)

    def time(self) -> float:
        """The median seconds for one pass over the bytes, from a fresh trial."""
        return self._time(self._method)

    def _time(self, method: tuple[int, int, int]) -> float:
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
        flags = ["-O3", "-pthread", "-shared", "-fPIC", "-o", path, "-xc", "-"]
        result = subprocess.run([*compiler, *flags], input=_SOURCE, text=True, capture_output=True)
        if result.returncode:
            raise ToolchainError(f"cannot build the streaming loop:\n{result.stderr}")
        return ctypes.CDLL(path)
