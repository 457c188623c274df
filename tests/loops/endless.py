"""Interrupts calls that would take hours, and prints how soon each one ends."""

import os
import signal
import threading
import time

import numpy as np

from fuser import DataType
from tests.loops.support import define

HUGE = 10**15


def scalar_while(ops, x, n):
    return ops.while_loop(lambda s: s < n, lambda s: ops.sqrt(s + x[0]) + 3, 0.0)


def counted(ops, x, n):
    return ops.for_loop(0, n, lambda _, s: ops.sin(s + x[0]), 0.0)


def arrays(ops, x, n):
    return ops.for_loop(0, n, lambda _, x: ops.sin(x), x)


def no_kernel(ops, x, n):
    return ops.for_loop(0, n, lambda _, x, y: (y, x), [x, -x])[0]


def last_thread(ops, x, n):
    """Only the last of many independent turns goes on for ever."""

    def body(i, y):
        limit = ops.where(i == x.size(0) - 1, n, 2)
        return y.at[i].set(ops.while_loop(lambda s: s < limit, lambda s: ops.sqrt(s) + 3, x[i]))

    return ops.for_loop(0, x.size(0), body, x)


def one_kernel(ops, x, n):
    count = ops.minimum(n, 10**8)
    return ops.sum(ops.sin(ops.cast(ops.iota(count)[:, None], DataType.Double) * x), [0])


def products(ops, x, n):
    square = ops.reshape(x, [50, 40])[:40] / 40
    return ops.for_loop(0, n, lambda _, p: p @ square, square)


def interrupt(program, x):
    fd = define(program, np.ones(1), 0)
    (wanted,) = fd.execute([x, 2])
    sent = []

    def send():
        sent.append(time.perf_counter())
        os.kill(os.getpid(), signal.SIGINT)

    # Once first, as these sizes may need other kernels.
    for delay in (2.0, 0.3) if program is one_kernel else (0.3,):
        threading.Timer(delay, send).start()
        try:
            fd.execute([x, HUGE])
        except KeyboardInterrupt:
            seconds = time.perf_counter() - sent[-1]
    assert (fd.execute([x, 2])[0] == wanted).all()
    print(f"{program.__name__} stopped after {seconds:.3f} s", flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for each in (scalar_while, counted, arrays, no_kernel, last_thread, one_kernel, products):
        interrupt(each, np.ones(2000))
    import torch

    for each in (last_thread, one_kernel):
        interrupt(each, torch.ones(2000, dtype=torch.float64))
