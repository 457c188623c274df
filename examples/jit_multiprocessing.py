"""A jitted function in pools of processes, started by fork and by spawn."""

import multiprocessing

import numpy as np

import fuser


@fuser.jit
def logsumexp(x):
    top = x.max(axis=1)
    return top + np.log(np.exp(x - top[:, None]).sum(axis=1))


def main():
    rng = np.random.default_rng(0)
    blocks = [rng.normal(size=(rows, 500)) for rows in range(200, 1000, 100)]
    expected = [np.log(np.exp(block).sum(axis=1)) for block in blocks]
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(2) as pool:
            results = pool.map(logsumexp, blocks)
        np.testing.assert_allclose(np.concatenate(results), np.concatenate(expected))
        print(f"{method}: {len(results)} blocks match NumPy")


if __name__ == "__main__":
    main()
