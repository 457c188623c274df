"""Inputs of other sizes, drawn from a real call's values so that they suit its program.

Snapshots hold how to make them again, so what is drawn for given arguments must never change.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fuser.arguments import Argument, TensorInfo
from fuser.dtypes import DataType
from fuser.tools.common.arrays import Array, span_bytes
from fuser.tools.diffbench.values import Value, ValueFolder, argument_of, spelled

PLAIN, NEGATIVE, POSITIVE, SPECIAL = KINDS = ("plain", "negative", "positive", "special")
# A larger array repeats. This is prime, so that the repeats never line up with rows.
_PERIOD = 100_003
_SPECIALS = (np.nan, np.inf, -np.inf, 0.0, -0.0)
_ONE_SPECIAL_IN = 61
_NUDGE_ULPS = 4


def _random(count: int, seed: int) -> Array:
    """NumPy promises this stream for ever, which it does not for `Generator`."""
    return np.random.PCG64(seed).random_raw(count) >> np.uint64(1)


class Resampler:
    def __init__(self, inputs: Sequence[Value], store: ValueFolder, has_indices: bool) -> None:
        self._store, self._has_indices = store, has_indices
        self._old = [argument_of(value) for value in inputs]
        self._pools = [np.ravel(store.load(value)) for value in inputs]

    def make(self, arguments: Sequence[Argument], kind: str) -> list[Value]:
        return [
            self._array(position, each, arguments, kind)
            if isinstance(each, TensorInfo)
            else spelled(each)
            for position, each in enumerate(arguments)
        ]

    def _array(self, n: int, info: TensorInfo, arguments: Sequence[Argument], kind: str) -> Value:
        count, pool = span_bytes(info) // info.dtype.itemsize, self._pools[n]
        picks = _random(min(count, _PERIOD), count * 64 + n).view(np.int64)
        block = pool[picks % pool.size] if pool.size else np.ones(picks.size, pool.dtype)
        if info.dtype.real.is_float:
            block = _of_kind(block, kind, picks >> 32)
        elif info.dtype.is_integer and self._has_indices and pool.size:
            # They may index any axis that is long enough for all of them.
            most = max(int(pool.max()), -int(pool.min()) - 1)
            limits = [new for old, new in self._sizes(arguments) if new <= most < old]
            block = np.fmod(block, max(min(limits), 1)) if limits else block
        return spelled(info) | {"sha256": self._store.add(np.resize(block, count).view("u1").data)}

    def _sizes(self, arguments: Sequence[Argument]) -> list[tuple[int, int]]:
        return [
            sizes
            for old, new in zip(self._old, arguments, strict=True)
            if isinstance(old, TensorInfo) and isinstance(new, TensorInfo)
            for sizes in zip(old.shape, new.shape, strict=True)
        ]


def _of_kind(block: Array, kind: str, dice: Array) -> Array:
    if kind == SPECIAL:
        chosen = dice % _ONE_SPECIAL_IN == 0
        block[chosen] = np.take(_SPECIALS, dice[chosen] % len(_SPECIALS)).astype(block.dtype)
    elif kind != PLAIN:
        block = np.where(np.signbit(block.real) == (kind == NEGATIVE), block, -block)
    return block


def nudged(inputs: Sequence[Value], store: ValueFolder, seed: int) -> list[Value]:
    """The same, but for the last bits of each float32 and float64."""

    def nudge(value: Value, info: Any, rng: np.random.Generator) -> Value:
        if not isinstance(info, TensorInfo) or info.dtype.real not in _WIDE:
            return value
        numbers = np.fromfile(store.folder / value["sha256"], info.dtype.real.numpy)
        steps = rng.integers(-_NUDGE_ULPS, _NUDGE_ULPS + 1, numbers.size, np.int8)
        with np.errstate(all="ignore"):
            numbers *= 1 + steps * np.finfo(numbers.dtype).eps
        return value | {"sha256": store.add(numbers.view("u1").data)}

    rng = np.random.default_rng(seed)
    return [nudge(value, argument_of(value), rng) for value in inputs]


_WIDE = (DataType.Float, DataType.Double)
