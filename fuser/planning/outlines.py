"""Tell which segments are the same but for their names, so that one kernel serves them all.

A loop or a stack of layers repeats its segments hundreds of times. An outline takes in every field
of everything that a segment leads to, so a field that is added to any of those classes counts
without a change here. What it leaves out is listed: names, and how the inputs were computed.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from fuser.analysis.signs import takes_nonpositive
from fuser.dtypes import DataType
from fuser.errors import InternalError
from fuser.graphs import postorder
from fuser.ir.domains import IterDomain
from fuser.ir.nodes import Call, Input, TensorView
from fuser.ir.scalars import (
    Constant,
    Misalignment,
    Opaque,
    Scalar,
    ScalarInput,
    ScalarOp,
    Size,
    Stride,
    Variable,
    operands_of,
)
from fuser.lowering.frame import ImaginaryPart, Source, Watch
from fuser.segmentation.segments import Segment
from fuser.segmentation.storage import Allocation, Storage

# These reach only a kernel's comments, local names and error messages, or only its launch.
_LEFT_OUT: dict[type, tuple[str, ...]] = {
    TensorView: ("name", "where"),
    IterDomain: ("name",),
    # A kernel sees an allocation only through locations.
    Allocation: ("name", "shape", "strides"),
    ScalarInput: ("name",),
    Size: ("name", "read_from"),
    Opaque: ("value",),
    Variable: ("name",),
}
# Which argument each of these stands for is the launch's business. All that a kernel can tell is
# whether two of them stand for the same one.
_OF_ARGUMENTS = (Allocation, ScalarInput, Size, Stride)


class Outline:
    """Segments with equal `key`s compute the same from their arrays and scalars.

    `nodes` lists the segment's tensors, axes, allocations and so on, in the order that the key
    numbers them.
    """

    def __init__(self, segment: Segment, storage: Storage) -> None:
        self.nodes: list[Any] = []
        self._references: dict[object, Hashable] = {}
        self._positions: dict[int, int] = {}
        inputs = set(segment.inputs)
        parts = [self._describe(segment)]
        # The list grows as it is walked, so chains of ops cost no stack.
        for node in self.nodes:
            kind = type(node)
            if kind is TensorView:
                parts.append(self._describe(storage.locations.get(node)))
                if node in inputs:
                    op = type(node.op) if isinstance(node.op, Input | Call) else node.op
                    parts.append(self._describe((node.dtype, node.logical, op)))
                    continue
                # All that a kernel takes from how its inputs were computed.
                parts.append(takes_nonpositive(node))
            elif kind in _OF_ARGUMENTS and node.position >= 0:
                parts.append(self._positions.setdefault(node.position, len(self._positions)))
            parts.append(self._fields(node))
        self.key = tuple(parts)

    @property
    def lines(self) -> Hashable:
        return tuple(node.where for node in self.nodes if type(node) is TensorView)

    def _describe(self, value: Any) -> Hashable:
        return _describer(value.__class__)(self, value)

    def _itself(self, value: Hashable) -> Hashable:
        return value

    def _text(self, value: object) -> Hashable:
        """For numbers that compare equal to others: True and 1, or 0.0 and -0.0."""
        return ..., repr(value)

    def _items(self, values: Sequence[Any]) -> Hashable:
        return tuple([_describer(value.__class__)(self, value) for value in values])

    def _entries(self, values: dict[Any, Any]) -> Hashable:
        return self._items(list(values.items()))

    def _fields(self, value: Any) -> Hashable:
        kind: type = type(value)
        return kind, self._items([getattr(value, name) for name in _field_names(kind)])

    def _reference(self, node: Hashable) -> Hashable:
        if node not in self._references:
            self._references[node] = (..., len(self.nodes))
            self.nodes.append(node)
        return self._references[node]


@functools.cache
def _describer(kind: type) -> Callable[[Outline, Any], Hashable]:
    if issubclass(kind, bool | float | complex):
        return Outline._text
    if issubclass(kind, int | str | enum.Enum | type | Constant | None):
        return Outline._itself
    if issubclass(kind, tuple | list):
        return Outline._items
    if issubclass(kind, dict):
        return Outline._entries
    if dataclasses.is_dataclass(kind):
        return Outline._fields if "__eq__" in vars(kind) else Outline._reference
    raise InternalError(f"A segment holds a {kind.__name__}, which has no outline.")


@functools.cache
def _field_names(kind: type) -> list[str]:
    skipped = (*_LEFT_OUT.get(kind, ()), *(["position"] if kind in _OF_ARGUMENTS else []))
    return [field.name for field in dataclasses.fields(kind) if field.name not in skipped]


class Counterparts:
    """What takes the place, in a repeat, of each thing that the first segment's launches use."""

    def __init__(self, first: Outline, repeat: Outline) -> None:
        pairs = zip(first.nodes, repeat.nodes, strict=True)
        self._found = {old: new for old, new in pairs if isinstance(old, Scalar | Allocation)}
        for old, new in list(self._found.items()):
            if isinstance(old, Allocation) and old.kind == "argument":
                ours, theirs = (Misalignment(DataType.Int, each.position) for each in (old, new))
                self._found[ours] = theirs

    def source(self, old: Source) -> Source:
        if isinstance(old, Watch):
            return old
        if isinstance(old, ImaginaryPart):
            return ImaginaryPart(self._found[old.of])
        return self._allocation(old) if isinstance(old, Allocation) else self.scalar(old)

    def scalar(self, scalar: Scalar) -> Scalar:
        found = self._found
        if scalar not in found:
            for node in postorder([scalar], lambda s: () if s in found else operands_of(s)):
                if node not in found:
                    found[node] = self._rebuilt(node)
        counterpart: Scalar = found[scalar]
        return counterpart

    def _rebuilt(self, node: Scalar) -> Scalar:
        if isinstance(node, Constant):
            return node
        if not isinstance(node, ScalarOp):
            raise InternalError(f"A kernel uses {node}, which is no part of its segment.")
        operands = tuple([self._found[operand] for operand in node.operands])
        return node if operands == node.operands else ScalarOp(node.dtype, node.op, operands)

    def _allocation(self, old: Allocation) -> Allocation:
        """One that the scheduler made, as for partial results, is made anew."""
        if old not in self._found:
            if old.kind != "temporary":
                raise InternalError(f"A kernel uses {old.name}, which is no part of its segment.")
            shape, strides = (tuple(map(self.scalar, each)) for each in (old.shape, old.strides))
            self._found[old] = dataclasses.replace(old, shape=shape, strides=strides)
        counterpart: Allocation = self._found[old]
        return counterpart
