"""Small intermediates keep their tensors, and the views of them, from one call to the next.

A matrix product empties the caches, after which making or freeing a tensor takes microseconds.
"""

from __future__ import annotations

import collections
import itertools
import math
import mmap
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.fx import Node

from fuser import settings
from fuser.frontends.torch_backend import fakes
from fuser.frontends.torch_backend.fakes import expression, fake
from fuser.frontends.torch_backend.partition import Step
from fuser.frontends.torch_backend.support import Support, only_reads
from fuser.frontends.torch_backend.translation import FusedPart
from fuser.graphs import postorder
from fuser.runtime import pool
from fuser.runtime.process.container import usable_cpus

aten = torch.ops.aten

# These take `out`.
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.bmm.default)
# Beside the work on a larger tensor, making it costs nothing.
_LARGEST = 1 << 21
_MOST_BYTES = 1 << 24


class Slab(NamedTuple):
    dtype: torch.dtype
    length: int

    @property
    def size(self) -> int:
        """In bytes, up to a whole cache line."""
        return -(-self.length * self.dtype.itemsize // 64) * 64


class _Place(NamedTuple):
    block: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class Arena:
    """Memory that all graphs share, so that one which no longer runs holds none of its own."""

    def __init__(self, size: int) -> None:
        self.size = size
        # Unlike malloc's memory, this goes back to the system when it is freed.
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        self.storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
        self.tensors: dict[Workspace, list[torch.Tensor]] = {}


# A call takes an arena and gives it back. One that finds none idle makes another.
_idle: collections.deque[Arena] = collections.deque(maxlen=usable_cpus())


def free_arenas() -> None:
    _idle.clear()


pool.keepers.append(free_arenas)


def free_arenas_with(inputs: Sequence[object]) -> None:
    """Dynamo keeps a graph after its model is gone, so watch one of the model's parameters."""
    for value in inputs:
        if type(value) is torch.nn.Parameter and value.is_cpu and value.layout == torch.strided:
            weakref.finalize(value.untyped_storage(), free_arenas)
            return


class Workspace:
    """Where a graph's intermediates lie in an arena."""

    give_back = _idle.append

    def __init__(self) -> None:
        self.blocks: list[Slab] = []
        self.places: dict[_Place, int] = {}

    def number(self, block: int, tensor: torch.Tensor) -> int:
        """Which of the tensors lies in this block with the layout of a fake one."""
        shape, strides = (tuple(map(expression, each)) for each in (tensor.shape, tensor.stride()))
        place = _Place(block, shape, strides, expression(tensor.storage_offset()))
        return self.places.setdefault(place, len(self.places))

    def take(self) -> tuple[list[torch.Tensor], Arena]:
        try:
            arena = _idle.pop()
        except IndexError:
            return self._move_into(None)
        tensors = arena.tensors.get(self)
        return (tensors, arena) if tensors else self._move_into(arena)

    def _move_into(self, arena: Arena | None) -> tuple[list[torch.Tensor], Arena]:
        starts = [0, *itertools.accumulate(block.size for block in self.blocks)]
        if arena is None or arena.size < starts[-1]:
            arena = Arena(starts[-1])
        # Tensors made in inference mode could not be written outside it.
        with torch.inference_mode(False):
            # A storage for each, since PyTorch refuses some operands that share one with `out`.
            blocks = [
                torch.empty(0, dtype=block.dtype, device="cpu").set_(arena.storage[start:stop])
                for block, start, stop in zip(self.blocks, starts, starts[1:], strict=False)
            ]
            tensors = [
                blocks[at.block].as_strided(at.shape, at.strides, at.offset) for at in self.places
            ]
        arena.tensors[self] = tensors
        return tensors, arena


def plan_workspace(steps: Sequence[Step], support: Support) -> tuple[Workspace, dict[Node, int]]:
    """Gives the block of each node that has one. Nodes whose lives do not meet share a block."""
    times = {node: time for time, step in enumerate(steps) for node in _nodes(step)}
    workspace, homes = Workspace(), {}
    room = min(_MOST_BYTES, settings.pool_bytes(default=_MOST_BYTES))
    free: dict[Slab, list[int]] = collections.defaultdict(list)
    ending: dict[int, list[int]] = collections.defaultdict(list)
    for time, step in enumerate(steps):
        for node in _results(step):
            if not (block := _block(fake(node))) or not (readers := _sole_readers(node, support)):
                continue
            if not free[block]:
                if block.size > room:
                    continue
                room -= block.size
                free[block].append(len(workspace.blocks))
                workspace.blocks.append(block)
            homes[node] = free[block].pop()  # the last to be freed may still be in a cache
            ending[max(times.get(reader, time) for reader in readers)].append(homes[node])
        for home in ending.pop(time, ()):
            free[workspace.blocks[home]].append(home)
    return workspace, homes


def is_static(tensor: torch.Tensor) -> bool:
    return all(isinstance(number, int) for number in fakes.layout(tensor))


def _nodes(step: Step) -> list[Node]:
    return step.nodes if isinstance(step, FusedPart) else [step]


def _results(step: Step) -> list[Node]:
    """Those that the step can store where it is told to."""
    if isinstance(step, FusedPart):
        return step.outputs if step.reads_tensors else []
    if step.target not in _PRODUCTS:
        return []
    return [step] if all(fake(n).layout == torch.strided for n in _tensors(step)) else []


def _tensors(product: Node) -> list[Node]:
    return [node for node in product.all_input_nodes if isinstance(fake(node), torch.Tensor)]


def _block(tensor: torch.Tensor) -> Slab | None:
    if tensor.device.type != "cpu" or not is_static(tensor) or not fakes.is_dense(tensor):
        return None
    length = math.prod(map(expression, tensor.shape))
    return Slab(tensor.dtype, length) if 0 < length * tensor.dtype.itemsize <= _LARGEST else None


def _sole_readers(node: Node, support: Support) -> list[Node]:
    """Of the node or its views. Empty if one of them could return, change or hold its memory."""
    views = postorder([node], lambda each: [*filter(support.is_repeated, each.users)])
    readers = [user for each in views for user in each.users if not support.is_repeated(user)]
    return readers if all(support.is_computed(r) or only_reads(r) for r in readers) else []
