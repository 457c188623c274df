"""All that the runtime knows of torch tensors. Nothing here imports torch before the user does."""

from __future__ import annotations

import functools
import sys
from pathlib import Path
from typing import Any

import numpy as np

from fuser.dtypes import DataType
from fuser.errors import InputError, ToolchainError
from fuser.runtime import _native


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def bind() -> Any:
    """Teach the extension to read and make tensors, and give the module `torch`."""
    try:
        return _bind()
    except ImportError as error:
        raise ToolchainError("This call returns torch tensors. Install torch.") from error


@functools.cache
def _bind() -> Any:
    import torch

    def empty(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> object:
        return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")

    _native.bind_torch(
        tensor_type=torch.Tensor,
        parameter_type=torch.nn.Parameter,
        dtypes=tuple(getattr(torch, name) for name in _native.DTYPES),
        is_neg=torch.Tensor.is_neg,
        is_conj=torch.Tensor.is_conj,
        to_dlpack=torch._C._to_dlpack,
        from_dlpack=torch._C._from_dlpack,
        # Inductor's allocator skips the dispatcher.
        empty=getattr(torch._C._dynamo.guards, "_empty_strided_cpu", empty),
        view=view,
        written=torch.autograd.graph.increment_version,
        thread_count=torch.get_num_threads,
        exchange_api=getattr(torch.Tensor, "__dlpack_c_exchange_api__", None),
        share_threads=not _is_forked_child(),
    )
    return torch


def _is_forked_child() -> bool:
    """The extension notices a fork itself, but not one from before it was imported."""
    flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    return bool(flags & 0x40)  # PF_FORKNOEXEC


def adapt(tensor: Any, position: int) -> tuple[object, bool]:
    """A plain tensor with the same values, or None for its dtype, and whether it is a copy."""
    torch = bind()
    if tensor.device.type != "cpu" and not (tensor.is_cuda and torch.version.hip is None):
        place = "an AMD GPU" if tensor.is_cuda else tensor.device
        raise InputError(
            f"Argument {position} is on {place}, but must be on the CPU or a CUDA device."
        )
    if str(tensor.dtype).removeprefix("torch.") not in _native.DTYPES:
        return None, False
    if (
        tensor.layout != torch.strided
        or tensor.is_nested
        or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        or torch._is_functional_tensor(tensor)
        or not torch._C._has_storage(tensor)
    ):
        raise InputError(
            f"Argument {position} is a sparse, nested, traced or wrapped tensor. "
            "Pass a dense one that holds its own data."
        )
    plain = tensor.detach().as_subclass(torch.Tensor)
    is_unaligned = plain.data_ptr() % plain.dtype.to_real().itemsize != 0
    if is_unaligned and plain.is_cuda:
        plain = _copied_by_bytes(plain)
    if plain.is_neg() or plain.is_conj() or plain._is_zerotensor():
        return plain.clone(), True
    return (plain if plain.is_cuda or not is_unaligned else plain.clone()), is_unaligned


def _copied_by_bytes(tensor: Any) -> Any:
    """torch's own kernels would stop a GPU with a misaligned access."""
    torch, size = sys.modules["torch"], tensor.element_size()
    strides = [*(stride * size for stride in tensor.stride()), 1]
    layout = tensor.storage_offset() * size, (*tensor.shape, size), strides
    raw = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage(), *layout)
    copy = raw.clone(memory_format=torch.contiguous_format).view(tensor.dtype).squeeze(-1)
    copy = copy.conj() if tensor.is_conj() else copy
    return torch._neg_view(copy) if tensor.is_neg() else copy


def as_numpy(value: Any) -> Any:
    """A tensor as an array, in the same memory if that is the CPU's. Anything else stays."""
    if not is_tensor(value):
        return value
    torch = sys.modules["torch"]
    tensor = value.detach().cpu().resolve_conj().resolve_neg()
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(DataType.BFloat16.numpy)
    return tensor.numpy()


def as_tensor(value: Any) -> Any:
    """An array as a tensor in the same memory. Anything else stays as it is."""
    if not isinstance(value, np.ndarray):
        return value
    torch = bind()
    if value.dtype.name == "bfloat16":
        return torch.from_numpy(value.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(value)


def view(
    base: Any, dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...], offset: int
) -> object:
    if 0 in shape:
        return base.new_empty(shape, dtype=dtype)
    base = base.detach()
    if base.dtype != dtype:
        base = base.as_strided((1,), (1,)).view(dtype)
    # torch has no negative strides, so a reversed view is a copy.
    backwards = [axis for axis, stride in enumerate(strides) if stride < 0]
    offset += base.storage_offset() + sum((shape[axis] - 1) * strides[axis] for axis in backwards)
    forwards = base.as_strided(shape, [abs(stride) for stride in strides], offset)
    return forwards.flip(backwards) if backwards else forwards
