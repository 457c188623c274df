"""Sends calls on NumPy arrays to a real GPU, so that the tests and oracles of the CPU serve there.

The arrays lie in pinned host memory, which the GPU reads and writes where it is. So they keep any
strides and overlaps, which torch's tensors could not.
"""

import contextlib
import functools
import types
from unittest import mock

import numpy as np

from fuser import executable
from fuser.runtime.arrays.inputs import describe, flatten
from fuser.runtime.cuda import device
from tests.cuda.emulation import NumPy, Result, _View


class Pinned(NumPy):
    """`driver.allocate` gives bytes that the GPU can reach, and `wait` waits for its kernels."""

    def __init__(self, allocate, wait):
        super().__init__()
        self.driver, self._wait = types.SimpleNamespace(allocate=allocate), wait

    def function(self, step, target):
        on_host = super().function(step, target)
        return lambda *arrays: (self._wait(), on_host(*arrays))

    def call(self, launcher, inputs):
        given = flatten(inputs)
        arrays = {n: x for n, x in enumerate(given) if isinstance(x, np.ndarray) and x.size}
        spans = {n: describe([x])[0].span() for n, x in arrays.items()}
        moved, blocks = list(given), []
        for span in _merged(spans.values()):
            first = next(x for n, x in arrays.items() if spans[n].start == span.start)
            offset = span.start - first.ctypes.data
            host = np.asarray(_View(first, np.dtype("u1"), (len(span),), (1,), offset)).view("u1")
            pinned = self.driver.allocate(len(span) + 16)[span.start % 16 :][: len(span)]
            pinned[:] = host
            blocks.append((host, pinned))
            for n, x in arrays.items():
                if spans[n].start in span:
                    start = x.ctypes.data - span.start
                    moved[n] = np.ndarray(x.shape, x.dtype, pinned, start, x.strides)
                    moved[n].flags.writeable = x.flags.writeable
        results = launcher.run_in(self.place(device.device(0)), [[x] for x in moved])
        self._wait()
        for host, pinned in blocks:
            if (host != pinned).any():
                host[:] = pinned
        plain = {id(each): np.asarray(each) for each in results if isinstance(each, Result)}
        plain |= {id(ours): theirs for ours, theirs in zip(moved, given, strict=True)}
        return [plain.get(id(each), each) for each in results]


def _merged(spans):
    merged = []
    for span in sorted(spans, key=lambda span: span.start):
        if merged and span.start < merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, span.stop))
        else:
            merged.append(span)
    return merged


@functools.cache
def _through_torch():
    import torch

    def allocate(size):
        return torch.full((size,), 0xFF, dtype=torch.uint8, pin_memory=True).numpy()

    return Pinned(allocate, torch.cuda.synchronize)


@contextlib.contextmanager
def on_hardware(framework=_through_torch):
    """The GPU is first touched by a call, so a process may fork until then."""

    def route(owner):
        owner.launch = lambda inputs, named=None: framework().call(owner.launcher, inputs)

    with mock.patch.object(executable, "observers", [route, *executable.observers]):
        yield
