"""Arguments and results as JSON. An array's bytes are in a file that is named by their hash.

An array:  {"dtype": "float32", "shape": [2, 3], "strides": [3, 1], "sha256": "9f86..."}
A number:  {"number": 1.5}, with "imag" too if it is complex

In a snapshot, a large result of a trial has no file, and its "sample" is an array that has one.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fuser.arguments import Argument, TensorInfo
from fuser.tools.common.arrays import (
    DTYPES,
    Array,
    fresh_memory,
    memory_for,
    span_bytes,
    view_of,
)

Value = dict[str, Any]

_LARGE_BYTES = 64 << 10
_SAMPLED = 1024


class ValueFolder:
    """A folder of such files, which both sides share."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # An empty file here for each large array, since the folder itself is slow to list.
        self._large = folder / "large"
        self._large.mkdir(parents=True, exist_ok=True)

    def save(self, value: Any, argument: Argument) -> Value:
        if not isinstance(argument, TensorInfo):
            return spelled(argument)
        return spelled(argument) | {"sha256": self.add(memory_for(value, argument).data)}

    @contextlib.contextmanager
    def scratch(self) -> Iterator[None]:
        """Removes the large arrays that anyone adds meanwhile, or they would fill the disk."""
        before = set(os.listdir(self._large))
        try:
            yield
        finally:
            for name in set(os.listdir(self._large)) - before:
                (self._large / name).unlink()
                (self.folder / name).unlink(missing_ok=True)

    def keep(self, value: Value) -> Value:
        """What a snapshot holds of a result that was made in `scratch`."""
        array = self.load(value)
        if array.nbytes <= _LARGE_BYTES:
            return value
        sample = sample_of(array)
        info = TensorInfo(DTYPES[value["dtype"]], sample.shape, (1,))
        return value | {"sample": self.save(sample, info)}

    def add(self, contents: bytes | memoryview) -> str:
        digest = hashlib.sha256(contents).hexdigest()
        if not (self.folder / digest).exists():
            # The other side may be writing the same bytes.
            partial = self.folder / f"partial-{os.getpid()}"
            partial.write_bytes(contents)
            partial.replace(self.folder / digest)
            if len(contents) > _LARGE_BYTES:
                (self._large / digest).touch()
        return digest

    def has(self, value: Value) -> bool:
        return "number" in value or (self.folder / value["sha256"]).exists()

    def load(self, value: Value, place: Callable[[Array, TensorInfo], Any] = view_of) -> Any:
        """An array comes in memory that is freshly mapped."""
        argument = argument_of(value)
        if not isinstance(argument, TensorInfo):
            return argument
        memory = fresh_memory(span_bytes(argument))
        with open(self.folder / value["sha256"], "rb") as file:
            file.readinto(memory.data)
        return place(memory, argument)


def sample_of(array: Array) -> Array:
    """Its ends, and elements from all over it. Snapshots hold these, so they must never change."""
    flat = array.reshape(-1)
    step = flat.size // _SAMPLED // 210 * 210 + 11  # no short row divides it
    return np.concatenate([flat[:_SAMPLED], flat[::step][:_SAMPLED], flat[-_SAMPLED:]])


def spelled(argument: Argument) -> Value:
    """Without an array's hash."""
    if isinstance(argument, complex):
        return {"number": argument.real, "imag": argument.imag}
    if not isinstance(argument, TensorInfo):
        return {"number": argument}
    shape, strides = list(argument.shape), list(argument.strides)
    return {"dtype": argument.dtype.value, "shape": shape, "strides": strides}


def argument_of(value: Value) -> Argument:
    if "number" in value:
        number: Argument = value["number"]
        return complex(value["number"], value["imag"]) if "imag" in value else number
    return TensorInfo(DTYPES[value["dtype"]], tuple(value["shape"]), tuple(value["strides"]))


def check_value(value: Value) -> Value:
    """Raise a `ValueError`, `KeyError` or `TypeError` unless it has one of the two forms."""
    argument = argument_of(value)
    if isinstance(argument, TensorInfo):
        numbers = (*argument.shape, *argument.strides)
        is_valid = all(type(n) is int for n in numbers) and min(argument.shape, default=0) >= 0
        is_valid &= len(argument.shape) == len(argument.strides)
        is_valid &= bool(re.fullmatch("[0-9a-f]{64}", value["sha256"]))
        if "sample" in value:
            is_valid &= check_value(value["sample"])["dtype"] == value["dtype"]
    else:
        is_valid = isinstance(argument, int | float | complex)
    if not is_valid:
        raise ValueError(f"found {value!r:.60} where an array or a number belongs")
    return value
