"""Which memory holds each input, each result and each tensor that passes between kernels."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from fuser.analysis.layout import (
    Layout,
    dense,
    layout_behind_view,
    layout_of_view,
    reshape_chain,
    same_strides,
    view_chain,
)
from fuser.dtypes import DataType
from fuser.errors import DefinitionError
from fuser.ir.domains import Domain, IterDomain
from fuser.ir.nodes import Call, Fusion, Input, Pointwise, Result, TensorView
from fuser.ir.scalars import Scalar


@dataclass(frozen=True, eq=False)
class Allocation:
    """A block of memory: the argument at `position`, or a dense array of this shape."""

    name: str
    kind: Literal["argument", "result", "temporary"]
    dtype: DataType
    shape: tuple[Scalar, ...] = ()
    strides: tuple[Scalar, ...] = ()
    position: int = -1


@dataclass(frozen=True)
class Location:
    """An array of this shape, within an allocation."""

    allocation: Allocation
    shape: tuple[Scalar, ...]
    layout: Layout


def allocate(
    name: str,
    kind: Literal["result", "temporary"],
    dtype: DataType,
    shape: tuple[Scalar, ...],
    order: tuple[int, ...] | None = None,
) -> Location:
    layout = dense(shape, order)
    return Location(Allocation(name, kind, dtype, shape, layout.strides), shape, layout)


class Storage:
    """Gives outputs their memory, so that views of them and of inputs cost no kernel."""

    def __init__(self, fusion: Fusion, layouts: Mapping[TensorView, Layout]) -> None:
        self.locations: dict[TensorView, Location] = {}
        # The tensors that a call must compute, in order.
        self.outputs: list[TensorView] = []
        self.names = itertools.count(1 + max((t.name for t in fusion.tensors()), default=-1))
        for tensor, layout in layouts.items():
            assert isinstance(tensor.op, Input)
            memory = Allocation(str(tensor), "argument", tensor.dtype, position=tensor.op.position)
            self.locations[tensor] = Location(memory, tensor.shape, layout)
        self.results: list[Location] = []
        if not fusion.flow:  # which places its own, as it goes
            self._place_outputs(fusion)

    def _place_outputs(self, fusion: Fusion) -> None:
        self._overwritten = {view_chain(write.target)[0]: write for write in fusion.writes}
        self._written_whole = {w.tensor: t for t, w in self._overwritten.items() if w.target is t}

        places: dict[tuple[TensorView, tuple[int, ...] | None], Location] = {}
        for result in fusion.results:
            if (result.tensor, result.stride_order) not in places:
                places[result.tensor, result.stride_order] = self._place(result)
        self.results = [places[result.tensor, result.stride_order] for result in fusion.results]
        self.writes = [self._write(write.tensor, write.target) for write in fusion.writes]
        # First, so that a write after them can go straight into its input.
        self.outputs[:0] = requirements = [t for t in fusion.unused if t.is_requirement]
        for tensor in requirements:
            self.temporary(tensor)

    def copy(self, tensor: TensorView) -> TensorView:
        """A new tensor with the same values, which can have a location of its own."""
        axes = tuple(IterDomain(axis.name, axis.extent, axis.kind) for axis in tensor.logical)
        name, domain = next(self.names), Domain(axes, (), axes)
        return TensorView(name, tensor.dtype, domain, Pointwise("set"), (tensor,), tensor.where)

    def temporary(self, tensor: TensorView, order: tuple[int, ...] | None = None) -> None:
        self.locations[tensor] = allocate(
            str(tensor), "temporary", tensor.dtype, tensor.shape, order
        )

    def find(self, tensor: TensorView) -> Location | None:
        """Where `tensor` lies, either itself or as a strided view of something stored."""
        base, views = view_chain(tensor)
        chain = [base, *views]
        for number in reversed(range(len(chain))):
            if stored := self.locations.get(chain[number]):
                layout = layout_of_view(chain[number + 1 :], stored.layout)
                return Location(stored.allocation, tensor.shape, layout) if layout else None
        return None

    def _place(self, result: Result) -> Location:
        tensor, ranks = result.tensor, result.stride_order
        base, views = view_chain(tensor)
        if ranks is None and tensor in self._written_whole:
            return self.locations[self._written_whole[tensor]]
        may_view = result.may_view and ranks is None and base not in self._overwritten
        if may_view and isinstance(base.op, Input):
            stored = self.locations[base]
            if layout := layout_of_view(views, stored.layout):
                return Location(stored.allocation, tensor.shape, layout)

        order = ranks and tuple(sorted(range(tensor.ndim), key=lambda axis: -ranks[axis]))
        location = allocate(str(tensor), "result", tensor.dtype, tensor.shape, order)
        output, layout = base, layout_behind_view(views, location.layout)
        if not layout or not self._is_free(base, layout):
            output, layout = _before_reshapes(tensor, location.layout)
            output = output if self._is_free(output, layout) else self.copy(output)
        self.locations[output] = Location(location.allocation, output.shape, layout)
        self.outputs.append(output)
        return location

    def _is_free(self, tensor: TensorView, layout: Layout) -> bool:
        if tensor in self.locations:
            return False
        # Libraries write row-major results.
        return not isinstance(tensor.op, Call) or same_strides(tensor, layout, dense(tensor.shape))

    def _write(self, tensor: TensorView, target: TensorView) -> TensorView:
        output = self.copy(tensor)
        self.locations[output] = self.written_through(target)
        self.outputs.append(output)
        return output

    def written_through(self, target: TensorView) -> Location:
        base, views = view_chain(target)
        stored = self.locations[base]
        layout = layout_of_view(views, stored.layout)
        if layout is None:
            raise DefinitionError(
                f"{target.where}: cannot write through this reshape of {base}: "
                "the argument's strides make it a copy. Pass a contiguous array."
            )
        return Location(stored.allocation, target.shape, layout)


def _before_reshapes(tensor: TensorView, layout: Layout) -> tuple[TensorView, Layout]:
    """Storing through a reshape takes only strides, where reading through one takes divisions."""
    source, *reshapes = reshape_chain(tensor)
    behind = layout_behind_view(reshapes, layout)
    return (source, behind) if behind else (tensor, layout)
