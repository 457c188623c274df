"""Helpers for scripts and tests that use PyTorch. Importing this module does not import torch."""

from __future__ import annotations

import functools
import gc
import unittest
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from fuser.dtypes import DataType
from fuser.errors import DefinitionError

__all__ = [
    "python_scalar_to_nvfuser_dtype",
    "retry_on_oom_or_skip_test",
    "torch_dtype_to_nvfuser_dtype",
]

P = ParamSpec("P")
R = TypeVar("R")

_NUMBERS = {
    bool: DataType.Bool,
    int: DataType.Int,
    float: DataType.Double,
    complex: DataType.ComplexDouble,
}
_TORCH_NAMES = {f"torch.{dtype.value}": dtype for dtype in DataType}


def torch_dtype_to_nvfuser_dtype(dtype: Any) -> DataType:
    """The `DataType` of a `torch.dtype`, or of `bool`, `int`, `float` or `complex`."""
    found = _NUMBERS.get(dtype) or _TORCH_NAMES.get(repr(dtype))
    if found is None:
        raise DefinitionError(f"fuser has no DataType for {dtype!r}.")
    return found


def python_scalar_to_nvfuser_dtype(value: complex) -> DataType:
    return torch_dtype_to_nvfuser_dtype(type(value))


def retry_on_oom_or_skip_test(test: Callable[P, R]) -> Callable[P, R]:
    """If a test runs out of memory, collect garbage and run it again. Skip it if it does twice."""

    @functools.wraps(test)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        import torch

        for _ in range(2):
            try:
                return test(*args, **kwargs)
            except (MemoryError, torch.OutOfMemoryError) as error:
                reason = str(error)
            gc.collect()
        raise unittest.SkipTest(f"Out of memory: {reason}")

    return wrapper
