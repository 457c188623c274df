"""Threads that make short calls of one function at once. They truly overlap only with no GIL."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import fuser

THREADS, CALLS = 4, 10_000
scale = np.ones(1)


def at_once(work):
    barrier = threading.Barrier(THREADS)

    def start(number):
        barrier.wait()
        work(number)

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(start, range(THREADS)))


def test_each_call_has_its_own_sizes_and_numbers():
    with fuser.FusionDefinition() as fd:
        x = fd.define_tensor(shape=[-1], contiguity=False, dtype=fuser.DataType.Double)
        fd.add_output(x * fd.define_scalar(dtype=fuser.DataType.Double))

    def work(number):
        # Two threads share each variant.
        x = np.arange(8.0 + 6 * number)[:: 1 + number % 2]
        expected = (x * number).tolist()
        for _ in range(CALLS):
            assert fd.execute([x, float(number)])[0].tolist() == expected

    at_once(work)


def test_a_jitted_function_takes_several_kinds_while_its_global_is_replaced():
    scaled = fuser.jit(lambda x: x * scale + x)

    def work(number):
        global scale
        x = np.arange(3 + number, dtype=("f4", "f8")[number % 2])
        expected = (2 * x).tolist()
        for _ in range(CALLS):
            scale = np.ones(1)
            assert scaled(x).tolist() == expected

    at_once(work)
