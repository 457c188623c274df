"""A jitted function on a local cluster, over an array that no worker could hold."""

import os

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

import fuser

WORKERS, MEMORY_LIMIT = 2, 400 * 2**20
SHAPE, CHUNKS = (120_000, 1000), (2000, 1000)


@fuser.jit
def z_scores(x):
    return (x - x.mean(axis=1, keepdims=True)) / x.std(axis=1, keepdims=True)


def main():
    with (
        LocalCluster(
            n_workers=WORKERS,
            threads_per_worker=1,
            memory_limit=MEMORY_LIMIT,
            dashboard_address=None,
        ) as cluster,
        Client(cluster) as client,
    ):
        # Each worker keeps freed memory for its next results. Keep that well under its limit.
        client.run(fuser.configure, pool_bytes=MEMORY_LIMIT // 8)
        x = da.random.default_rng(0).random(SHAPE, chunks=CHUNKS)
        scores = x.map_blocks(z_scores, meta=np.empty((0, 0)))
        mean_square = (scores**2).mean().compute()
        counts = client.run(lambda: (os.getpid(), fuser.stats().compilations))

    limits = WORKERS * MEMORY_LIMIT
    print(f"{x.nbytes / 2**20:.0f} MiB of data; the workers' limits add up to {limits >> 20} MiB")
    print(f"mean square of the z-scores: {mean_square:.6f}")
    # They share a cache, so only one of them compiles the kernel.
    for process, compilations in counts.values():
        print(f"worker {process} compiled {compilations} kernels")
    np.testing.assert_allclose(mean_square, 1)


if __name__ == "__main__":
    main()
