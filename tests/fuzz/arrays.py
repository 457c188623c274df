"""Input arrays, made from a short description that a repro script can quote."""

import weakref

import numpy as np

from fuser import DataType

SPECIALS = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 0.5, 1e-30, 1e30]

_memories = weakref.WeakValueDictionary()


def array(dtype, shape, seed=0, values="normal", order=None, steps=None, offset=0):
    """`order` lists the axes from outermost in memory. Along each, `steps` skips or reverses.

    A step of 0 repeats one element. The array starts `offset` elements into its allocation.
    Arrays that need equally much memory, with equal contents, share it.
    """
    order = range(len(shape)) if order is None else order
    steps = steps or [1] * len(shape)
    strides, span = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = span * steps[dim]
        span *= max(shape[dim] * abs(steps[dim]), 1)
    contents = _values(DataType(dtype), offset + span, np.random.default_rng(seed), values)
    memory = _memories.setdefault((dtype, offset + span, seed, values), contents)
    start = offset - sum(s * (n - 1) for s, n in zip(strides, shape, strict=True) if s < 0 and n)
    size = memory.itemsize
    return np.ndarray(shape, memory.dtype, memory, start * size, [s * size for s in strides])


def _values(dtype, count, rng, style):
    if dtype.is_complex:
        parts = [_values(dtype.real, count, rng, style) for _ in range(2)]
        return np.stack(parts, 1).view(dtype.numpy).ravel().copy()
    if dtype is DataType.Bool:
        return rng.random(count) < 0.5
    if dtype.is_integer:
        limits = np.iinfo(dtype.numpy)
        values = rng.integers(max(limits.min, -9) * (style != "positive"), 10, count)
        values = values.astype(dtype.numpy)
        rare = np.array([limits.min, limits.max, limits.max - 1, 0, 64], dtype.numpy)
    else:
        values, rare = rng.standard_normal(count) * 2, np.array(SPECIALS)
        if style == "positive":
            values = np.abs(values) / 4 + 0.5
        elif style == "whole":
            values = np.rint(values * 2)
    if style == "special":
        values = np.where(rng.random(count) < 0.1, rng.choice(rare, count), values)
    with np.errstate(over="ignore"):
        return values.astype(dtype.numpy)


def clones(arguments, shift=0):
    """Arrays with the same contents, strides, overlaps and surroundings, in memory of their own.

    Each starts `shift` elements further into its allocation.
    """
    copies = {}

    def clone(x):
        memory = x.base
        if id(memory) not in copies:
            copies[id(memory)] = np.concatenate([np.zeros(shift, memory.dtype), memory])
        start = x.ctypes.data - memory.ctypes.data + shift * x.itemsize
        return np.ndarray(x.shape, x.dtype, copies[id(memory)], start, x.strides)

    return [clone(x) if isinstance(x, np.ndarray) else x for x in arguments]
