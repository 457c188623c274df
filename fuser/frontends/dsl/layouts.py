"""Reading a layout off example strides."""

from __future__ import annotations

from collections.abc import Sequence

from fuser.errors import DefinitionError
from fuser.ir.builder import user_line


def compute_tensor_descriptor(
    sizes: Sequence[int], strides: Sequence[int]
) -> tuple[list[bool | None], list[int]]:
    """The `contiguity` and `stride_order` of `define_tensor` for an array with these strides."""
    if len(sizes) != len(strides):
        raise DefinitionError(f"{user_line()}: {len(sizes)} sizes have {len(strides)} strides.")
    if any(stride < 0 for stride in strides):
        raise DefinitionError(
            f"{user_line()}: the strides {list(strides)} have no layout, as one is negative. "
            "define_tensor(shape, contiguity=False) takes any strides."
        )
    axes = range(len(sizes))
    memory = sorted((dim for dim in axes if strides[dim]), key=lambda dim: -strides[dim])
    for dim in axes:
        if not strides[dim]:
            memory.insert(dim, dim)
    contiguity: list[bool | None] = []
    expected = 1
    for dim in reversed(memory):
        if sizes[dim] == 1 or strides[dim] == 0:
            contiguity.append(None)
        else:
            contiguity.append(bool(strides[dim] == expected))
            expected = sizes[dim] * strides[dim]
    return contiguity[::-1], [len(sizes) - 1 - memory.index(dim) for dim in axes]
