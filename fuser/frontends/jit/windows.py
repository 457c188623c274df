"""The steps from an array to a view of it.

Each can `read` the view, give the array as it is once a value is `put` into the view, and
`replay` itself in the script, for a view that the function returns.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fuser.analysis.ranges import Ranges
from fuser.frontends.jit.script import Action, Slot, Writer
from fuser.frontends.jit.trace import Trace
from fuser.ir import composites, lookups, views
from fuser.ir.builder import Builder
from fuser.ir.domains import Resize
from fuser.ir.nodes import TensorView
from fuser.ir.reshape import reshape
from fuser.ir.scalars import ONE, ZERO, Scalar, variables_of
from fuser.ir.sizes import compute, known
from fuser.ir.views import Range

WHOLE = Range(None, None, ONE)

# Has the script work out a size, or read it from the launch.
SizeSlot = Callable[[Scalar], Slot]


class Position(NamedTuple):
    at: Scalar
    # The index, if it is the same in every call.
    constant: int | None


@dataclass(frozen=True)
class Subscript:
    """One entry for each axis. A position drops its axis."""

    entries: tuple[Range | Position, ...]

    @property
    def ranges(self) -> dict[int, Range]:
        return {d: e for d, e in enumerate(self.entries) if isinstance(e, Range) and e != WHOLE}

    @property
    def positions(self) -> dict[int, Position]:
        return {d: e for d, e in enumerate(self.entries) if isinstance(e, Position)}

    def read(self, b: Builder, x: TensorView) -> TensorView:
        # An extent that varies never stretches, so `k : k + 1` must be seen to be one element.
        single = {dim: bounds.start for dim, bounds in self.ranges.items() if _is_single(bounds)}
        x = views.slice_axes(b, x, {d: r for d, r in self.ranges.items() if d not in single})
        for dim, start in single.items():
            x = views.unsqueeze(b, lookups.select(b, x, b.extent("slice", start or 0), dim), [dim])
        for dim, position in reversed(self.positions.items()):
            x = lookups.select(b, x, position.at, dim)
        return x

    def put(self, b: Builder, x: TensorView, value: TensorView) -> TensorView:
        regions = [x]
        for dim, bounds in self.ranges.items():
            regions.append(views.slice_axes(b, regions[-1], {dim: bounds}))
        value = views.unsqueeze(b, value, list(self.positions))
        for dim, (index, _) in self.positions.items():
            if not b.is_non_negative(index):
                wrapped = compute("add", index, x.shape[dim])
                is_negative = compute("lt", index, 0)
                index = wrapped if known(index) else compute("where", is_negative, wrapped, index)
            here = b.pointwise("eq", composites.positions(b, regions[-1], dim), index)
            value = b.pointwise("where", here, value, regions[-1])
        for dim in reversed(self.ranges):
            inner = regions.pop()
            if inner is not regions[-1]:
                (window,) = inner.domain.transforms
                assert isinstance(window, Resize)
                value = _embed(b, regions[-1], dim, window.start, window.step, value)
        return value

    def replay(self, script: Writer, size: SizeSlot, array: Slot) -> Slot:
        def slot(bound: Scalar | int | None) -> Slot:
            return size(bound) if isinstance(bound, Scalar) else script.constant(bound)

        entries = [
            script.call(slice, *map(slot, entry)) if isinstance(entry, Range) else slot(entry[0])
            for entry in self.entries
        ]
        key = script.fetch(Action.TUPLE, None, *entries, script.constant(...))
        return script.emit(Action.CALL, operator.getitem, array, key)

    def misses(self, other: Subscript) -> bool:
        """Whether the two share no element, in any call."""
        for ours, theirs in zip(self.entries, other.entries, strict=True):
            if isinstance(ours, Position) and isinstance(theirs, Position):
                a, z = ours.constant, theirs.constant
                if a is not None and z is not None and a != z and (a < 0) == (z < 0):
                    return True
        return False


def _is_single(bounds: Range) -> bool:
    start, stop, step = bounds
    if not isinstance(start, Scalar) or not isinstance(stop, Scalar) or step is not ONE:
        return False
    index = Ranges(()).polynomial
    return bool(variables_of(start)) and (index(stop) - index(start)).constant == 1


def _embed(
    b: Builder, x: TensorView, dim: int, start: Scalar, step: Scalar, value: TensorView
) -> TensorView:
    """`x` with `value` at `start`, `start + step`, and so on."""
    size, count = x.shape[dim], value.shape[dim]
    if (fixed := known(step)) is not None and fixed < 0:
        start, step = compute("sub", compute("sub", size, 1), start), compute("sub", 0, step)
        flipped = _embed(b, composites.flip(b, x, [dim]), dim, start, step, value)
        return composites.flip(b, flipped, [dim])
    if step is not ONE:
        return _interleave(b, x, dim, start, step, value)
    pieces = [value]
    if start is not ZERO:
        pieces.insert(0, views.slice_axes(b, x, {dim: Range(0, start)}))
    stop = b.extent("slice", compute("add", start, count))
    if stop is not size:
        pieces.append(views.slice_axes(b, x, {dim: Range(stop)}))
    return views.expand(b, views.cat(b, pieces, dim), x.shape)


def _interleave(
    b: Builder, x: TensorView, dim: int, start: Scalar, step: Scalar, value: TensorView
) -> TensorView:
    reach = compute("mul", value.shape[dim], step)
    offset = b.pointwise("sub", composites.positions(b, x, dim), start)
    inside = b.pointwise(
        "logical_and", b.pointwise("ge", offset, 0), b.pointwise("lt", offset, reach)
    )
    hit = b.pointwise("logical_and", inside, b.pointwise("eq", b.pointwise("mod", offset, step), 0))
    before, after = value.shape[:dim], value.shape[dim + 1 :]
    repeated = views.unsqueeze(b, value, [dim + 1])
    repeated = views.expand(b, repeated, [*before, value.shape[dim], step, *after])
    rest = compute("sub", compute("sub", x.shape[dim], start), reach)
    spread = views.pad(b, reshape(b, repeated, [*before, reach, *after]), {dim: (start, rest)})
    return b.pointwise("where", hit, views.expand(b, spread, x.shape), x)


@dataclass(frozen=True)
class Permute:
    dims: tuple[int, ...]

    def read(self, b: Builder, x: TensorView) -> TensorView:
        return views.permute(b, x, self.dims)

    def put(self, b: Builder, x: TensorView, value: TensorView) -> TensorView:
        return views.permute(b, value, [self.dims.index(dim) for dim in range(x.ndim)])

    def replay(self, script: Writer, size: SizeSlot, array: Slot) -> Slot:
        return script.call(_permuted, array, script.constant(self.dims))


@dataclass(frozen=True)
class NewAxes:
    dims: tuple[int, ...]

    def read(self, b: Builder, x: TensorView) -> TensorView:
        return views.unsqueeze(b, x, self.dims)

    def put(self, b: Builder, x: TensorView, value: TensorView) -> TensorView:
        return views.squeeze(b, value, self.dims)

    def replay(self, script: Writer, size: SizeSlot, array: Slot) -> Slot:
        key = [None if dim in self.dims else slice(None) for dim in range(max(self.dims) + 1)]
        return script.call(operator.getitem, array, script.constant((*key, ...)))


@dataclass(frozen=True)
class Reshape:
    shape: tuple[Scalar, ...]

    def read(self, b: Builder, x: TensorView) -> TensorView:
        return reshape(b, x, self.shape)

    def put(self, b: Builder, x: TensorView, value: TensorView) -> TensorView:
        return reshape(b, value, x.shape)

    def replay(self, script: Writer, size: SizeSlot, array: Slot) -> Slot:
        method = script.fetch(Action.ATTRIBUTE, "reshape", array)
        shape = script.fetch(Action.TUPLE, None, *map(size, self.shape))
        return script.call(operator.call, method, shape)


@dataclass(frozen=True)
class Broadcast:
    """Its views are read-only."""

    shape: tuple[Scalar, ...]

    def read(self, b: Builder, x: TensorView) -> TensorView:
        return views.expand(b, x, self.shape, "broadcast_to")

    def replay(self, script: Writer, size: SizeSlot, array: Slot) -> Slot:
        shape = script.fetch(Action.TUPLE, None, *map(size, self.shape))
        return script.call(np.broadcast_to, array, shape)


def _permuted(array: Any, dims: tuple[int, ...]) -> Any:
    return array.permute(dims) if hasattr(array, "permute") else array.transpose(dims)


Step = Subscript | Permute | NewAxes | Reshape | Broadcast
Window = tuple[Step, ...]


def read(trace: Trace, x: TensorView, window: Window) -> TensorView:
    for step in window:
        x = trace.once((x, step), functools.partial(step.read, trace.b, x))
    return x


def is_strided(window: Window, order: tuple[int, ...] | None) -> bool:
    """Whether strides can express it, in memory that a kernel lays out row by row."""
    is_row_major = not order or list(order) == sorted(order)
    for step in window:
        if isinstance(step, Reshape) and not is_row_major:
            return False
        is_row_major &= not isinstance(step, Permute)
    return True


def put(b: Builder, x: TensorView, window: Window, value: TensorView) -> TensorView:
    parents = [x]
    for step in window[:-1]:
        parents.append(step.read(b, parents[-1]))
    for step, parent in zip(reversed(window), reversed(parents), strict=False):
        assert not isinstance(step, Broadcast)
        value = step.put(b, parent, value)
    return value


def are_apart(ours: Window, theirs: Window) -> bool:
    for a, z in zip(ours, theirs, strict=False):
        if a != z:
            return isinstance(a, Subscript) and isinstance(z, Subscript) and a.misses(z)
    return False
