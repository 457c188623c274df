"""All that the runtime knows of torch tensors. Nothing here imports torch before the user does."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence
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
        storage_address=vars(torch._C)["_storage_address"],
        storage_fields=_storage_fields(torch),
        is_grad_enabled=torch.is_grad_enabled,
        count_modes=torch._C._len_torch_dispatch_stack,
        requires_grad=vars(torch._C.TensorBase)["requires_grad"],
        profiler=(vars(torch.autograd.profiler), sys.intern("_is_profiler_enabled")),
        forward_ad=(vars(torch.autograd.forward_ad), sys.intern("_current_level")),
        is_tracing=torch._C._is_tracing,
    )
    return torch


def _storage_fields(torch: Any) -> tuple[int, int, int]:
    """The offsets of `resizable_` and `allocator_` in a `c10::StorageImpl`, and the allocator.

    torch has no call that gives a resizable storage memory of ours. Unless its own storages and a
    borrowed one differ exactly as expected, this gives zeros, and results do not use the pool.
    """

    def words(storage: Any) -> list[int]:
        return list((ctypes.c_int64 * 10).from_address(storage._cdata))

    with torch.utils._python_dispatch._disable_current_modes(), torch._C._DisableFuncTorch():
        borrowed = torch.from_numpy(np.empty(300, np.uint8)).untyped_storage()
    storages = (
        torch.UntypedStorage(100, device="cpu"),
        torch.UntypedStorage(200, device="cpu"),
        borrowed,
    )
    # A vtable, the counts, four words of a DataPtr, the size, and then flags, a byte each.
    first, second, third = found = [*map(words, storages)]
    seen = [(each[2], each[6], each[7] & 0xFFFF) for each in found]
    if seen == [(s.data_ptr(), s.nbytes(), 0x100 * s.resizable()) for s in storages]:
        for word in (8, 9):
            if first[word] == second[word] != 0 == third[word]:
                return 7 * 8 + 1, word * 8, first[word]
    return 0, 0, 0


def is_traced(inputs: Sequence[object]) -> bool:
    """Whether a call has to be an op of torch's: a mode or a tracer is on, or it has no data."""
    torch = sys.modules.get("torch")
    tensors: list[Any] = [*filter(is_tensor, inputs)]
    if torch is None or any(isinstance(value, np.ndarray) for value in inputs):
        return False
    has_no_data = torch._subclasses.fake_tensor.is_fake
    is_watched = bool(torch._C._len_torch_dispatch_stack() or torch._C._is_tracing())
    return is_watched or any(t.is_meta or has_no_data(t) for t in tensors)


def unseen_by_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """After a graph break, Dynamo would compile each of our own frames that has an array in it."""
    dynamo = sys.modules.get("torch._dynamo")
    return dynamo.disable(function) if dynamo and hasattr(dynamo, "disable") else function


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
    if torch._C._functorch.is_functorch_wrapped_tensor(value):
        raise InputError("A fusion cannot run under vmap or torch.func. Use torch.autograd.")
    tensor = value.detach().cpu().resolve_conj().resolve_neg()
    dtype = DataType(str(tensor.dtype).removeprefix("torch."))
    if not dtype.is_in_numpy:
        tensor = tensor.view(getattr(torch, f"int{8 * dtype.itemsize}"))
    # `numpy()` forbids a storage to be resized ever after, so it gets one that only borrows.
    return torch._C._from_dlpack(torch._C._to_dlpack(tensor)).numpy().view(dtype.numpy)


def as_tensor(value: Any) -> Any:
    """An array as a tensor in the same memory. Anything else stays as it is."""
    if not isinstance(value, np.ndarray):
        return value
    torch = bind()
    if value.dtype.name.startswith(("bfloat16", "float8")):
        bits = torch.from_numpy(value.view(f"i{value.itemsize}"))
        return bits.view(getattr(torch, value.dtype.name))
    return torch.from_numpy(value)


def as_result(value: Any) -> Any:
    """`as_tensor` for a new array, which the tensor leaves behind if it is resized."""
    return _native.make_resizable(as_tensor(value)) if isinstance(value, np.ndarray) else value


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
