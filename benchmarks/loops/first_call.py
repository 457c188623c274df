"""What a new process runs to time a compilation."""

import tempfile
import timeit

import numpy as np

import fuser
from benchmarks.loops.programs import PROGRAMS
from fuser.runtime.building import backlog


def first_call(steps):
    """In a new process with an empty cache: a first call, less a second one."""
    with tempfile.TemporaryDirectory() as cache:
        fuser.configure(cache_dir=cache)
        inputs = [np.ones((16, 16)), steps]
        fd = PROGRAMS["Jacobi steps"].define(inputs)
        first, second = timeit.repeat(lambda: fd.execute(inputs), number=1, repeat=2)
        backlog.finish()
    return first - second
