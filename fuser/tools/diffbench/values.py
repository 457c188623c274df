"""Arguments and results as JSON. An array's bytes are in a file that is named by their hash.

An array:  {"dtype": "float32", "shape": [2, 3], "strides": [3, 1], "sha256": "9f86..."}
A number:  {"number": 1.5}, with "imag" too if it is complex
"""

from __future__ import annotations

import hashlib
import os
import re
from pathlib import Path
from typing import Any

from fuser.arguments import Argument, TensorInfo
from fuser.tools.common.arrays import (
    DTYPES,
    fresh_memory,
    memory_for,
    span_bytes,
    view_of,
)

Value = dict[str, Any]


class Store:
    """A folder of such files, which both sides share."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def save(self, value: Any, argument: Argument) -> Value:
        if isinstance(argument, complex):
            return {"number": argument.real, "imag": argument.imag}
        if not isinstance(argument, TensorInfo):
            return {"number": argument}
        digest = self.add(memory_for(value, argument).data)
        shape, strides = list(argument.shape), list(argument.strides)
        return {"dtype": argument.dtype.value, "shape": shape, "strides": strides, "sha256": digest}

    def add(self, contents: bytes | memoryview) -> str:
        digest = hashlib.sha256(contents).hexdigest()
        if not (self.folder / digest).exists():
            # The other side may be writing the same bytes.
            partial = self.folder / f"partial-{os.getpid()}"
            partial.write_bytes(contents)
            partial.replace(self.folder / digest)
        return digest

    def has(self, value: Value) -> bool:
        return "number" in value or (self.folder / value["sha256"]).exists()

    def load(self, value: Value) -> Any:
        """An array comes in memory that is freshly mapped."""
        argument = argument_of(value)
        if not isinstance(argument, TensorInfo):
            return argument
        memory = fresh_memory(span_bytes(argument))
        with open(self.folder / value["sha256"], "rb") as file:
            file.readinto(memory.data)
        return view_of(memory, argument)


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
    else:
        is_valid = isinstance(argument, int | float | complex)
    if not is_valid:
        raise ValueError(f"found {value!r:.60} where an array or a number belongs")
    return value
