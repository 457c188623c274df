"""Describes the inputs of a call, exactly as the launcher reads them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fuser.arguments import Argument, TensorInfo
from fuser.dtypes import DataType
from fuser.errors import InputError
from fuser.runtime import _native
from fuser.runtime.arrays.torch_tensors import as_numpy


def flatten(inputs: Sequence[Any]) -> list[Any]:
    """Spread out the lists and tuples among the inputs, as arguments.c does."""
    if not isinstance(inputs, list | tuple):
        raise InputError(f"The inputs must be a list or a tuple, but got {type(inputs).__name__}.")
    flat: list[Any] = []
    for value in inputs:
        if isinstance(value, list | tuple):
            flat += value
        else:
            flat.append(value)
    return flat


def as_plain(value: Any) -> Any:
    """An input as a NumPy array or a Python number."""
    return value.item() if isinstance(value, np.generic) else as_numpy(value)


def wrong_count(wanted: int, given: int) -> str:
    return f"The fusion takes {wanted} argument{'s' * (wanted != 1)}, but got {given}."


def describe_each(inputs: Sequence[object]) -> list[Argument | str]:
    """Flatten the inputs one level. One that no fusion takes becomes words that say what it is."""
    described: list[Argument | str] = []
    for value, description in _native.describe(inputs):
        if isinstance(description, tuple):
            name, shape, strides, address = description
            described.append(TensorInfo(DataType(name), shape, strides, address))
        elif description is not None:
            described.append(description)
        elif isinstance(value, TensorInfo):
            described.append(value)
        else:
            dtype = f" and dtype {value.dtype}" if hasattr(value, "dtype") else ""
            described.append(f"of type {type(value).__name__}{dtype}")
    return described


def describe(inputs: Sequence[object]) -> tuple[Argument, ...]:
    """Flatten the inputs one level and drop the tensors' contents. A `TensorInfo` stays as is."""
    arguments = []
    for position, argument in enumerate(describe_each(inputs)):
        if isinstance(argument, str):
            raise InputError(
                f"Argument {position} is {argument}, but must be a number, or a NumPy array or "
                "torch tensor with one of the dtypes of fuser.DataType."
            )
        arguments.append(argument)
    return tuple(arguments)
