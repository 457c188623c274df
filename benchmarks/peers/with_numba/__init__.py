"""Numba: parallel loops, with fast math so that sums vectorize."""

import numpy as np

from benchmarks.peers import Call
from benchmarks.peers.with_numba import images, numpy_set, rows


def bind(case, inputs):
    function = (vars(rows) | vars(images) | vars(numpy_set))[case.name]
    dtype = inputs[0].dtype
    if dtype.name == "bfloat16":  # which Numba lacks: the loops work on the bits
        return Call(function, [x.view(np.uint16) for x in inputs], lambda y: y.view(dtype))
    return Call(function, inputs)
