"""Arrays on a GPU: CuPy's, and torch's tensors. A launch takes them as they are."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fuser.arguments import TensorInfo
from fuser.runtime.arrays import inputs, torch_tensors


def is_on_device(value: Any) -> bool:
    if torch_tensors.is_tensor(value):
        return bool(value.is_cuda)
    return type(value) is getattr(sys.modules.get("cupy"), "ndarray", None)


def _info(array: Any) -> TensorInfo:
    (info,) = inputs.describe([array])
    assert isinstance(info, TensorInfo)
    return info


def host_model(array: Any) -> np.ndarray[Any, Any]:
    """A NumPy array with the same shape and strides. It must never be read."""
    info = _info(array)
    strides = [stride * info.dtype.itemsize for stride in info.strides]
    return as_strided(np.empty(0, info.dtype.numpy), info.shape, strides, writeable=False)


def describe(value: Any) -> tuple[Any, ...] | None:
    """What a trace assumes of one."""
    if not is_on_device(value):
        return None
    if torch_tensors.is_tensor(value):
        return type(value), value.dtype, value.ndim, value.is_contiguous()
    return type(value), value.dtype, value.ndim, value.flags.c_contiguous, value.flags.f_contiguous


def overlaps(ours: Any, theirs: Any) -> bool:
    if not is_on_device(ours) and not is_on_device(theirs):
        return bool(np.may_share_memory(ours, theirs) and np.shares_memory(ours, theirs))
    return _info(ours).overlaps(_info(theirs))


def copy(array: Any) -> Any:
    return array.clone() if torch_tensors.is_tensor(array) else array.copy()


def beside(model: int, launch: Callable[[Any], list[Any]]) -> Callable[[Any], list[Any]]:
    """A launch that first sends NumPy's arrays to the GPU of the input at this position."""

    def launch_there(values: Sequence[Any]) -> list[Any]:
        return launch([_sent(v, values[model]) if type(v) is np.ndarray else v for v in values])

    return launch_there


def _sent(array: np.ndarray[Any, Any], model: Any) -> Any:
    if torch_tensors.is_tensor(model):
        return torch_tensors.as_result(np.array(array)).to(model.device)
    with model.device:
        return sys.modules["cupy"].asarray(array)
