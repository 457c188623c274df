"""Views of weights last from one call to the next, for as long as the weights stay where they are.

A view that lasts must not keep a dropped model's memory alive, so it only borrows that memory.
Each call compares addresses first, so a borrowed view is read only where the true one would lie.
It then holds the storages, since another thread may give a weight new data at any time.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence

import torch

from fuser.frontends.torch_backend.fakes import expression

# Borrowing is slow, so weights that keep moving get new views on each call instead.
_MOST_LOANS = 4


class WeightViews:
    def __init__(self) -> None:
        # The shape and strides of each view, and its offset from its weight.
        self._layouts: list[tuple[list[int], list[int], int]] = []
        self._loan: tuple[list[int], list[torch.Tensor]] | None = None
        self._lenders: list[object] = []
        self._loans = 0

    def add(self, view: torch.Tensor, weight: torch.Tensor) -> None:
        """Takes fake tensors with static layouts."""
        offset = expression(view.storage_offset()) - expression(weight.storage_offset())
        shape, strides = [*map(expression, view.shape)], [*map(expression, view.stride())]
        self._layouts.append((shape, strides, offset))

    def of(self, *weights: torch.Tensor) -> tuple[list[torch.Tensor], list[torch.UntypedStorage]]:
        """The views, and the storages that the caller must hold while it reads them."""
        storages = [*map(torch.Tensor.untyped_storage, weights)]
        addresses, loan = [*map(torch.Tensor.data_ptr, weights)], self._loan
        if loan and loan[0] == addresses:
            return loan[1], storages
        views = [reinterpret(w, *layout) for w, layout in zip(weights, self._layouts, strict=True)]
        # Layers that share a graph take turns with their weights. The first keeps the loan.
        if not loan and self._loans < _MOST_LOANS:
            self._start_loan(addresses, views)
        return views, storages

    def _start_loan(self, addresses: list[int], views: Sequence[torch.Tensor]) -> None:
        self._loans += 1
        self._lenders = [weakref.ref(view.untyped_storage(), self._end_loan) for view in views]
        self._loan = addresses, [*map(_borrowed, views)]

    def _end_loan(self, _: object) -> None:
        self._loan = None


# (base, sizes, strides, further offset) gives a tensor on the base's memory, with no dispatch.
reinterpret = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]


def _borrowed(view: torch.Tensor) -> torch.Tensor:
    last = sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
    memory = (ctypes.c_char * ((last + 1) * view.itemsize)).from_address(view.data_ptr())
    return torch.frombuffer(memory, dtype=view.dtype).as_strided(view.shape, view.stride())
