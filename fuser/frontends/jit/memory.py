"""The memory that an array and its views share. A write gives it a new tensor as its contents."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

from fuser.frontends.jit import windows
from fuser.frontends.jit.script import Slot
from fuser.frontends.jit.trace import Cell, current, refuse
from fuser.frontends.jit.windows import WHOLE, Position, Subscript, Window
from fuser.ir import control, nodes, sizes, views
from fuser.ir.builder import Builder
from fuser.ir.nodes import TensorView
from fuser.ir.scalars import integer
from fuser.ir.views import Range

_AMBIGUOUS = (
    "an array is written to that shares its memory with another in only some calls or turns. "
    "Give each name an array of its own, with .copy()"
)


class OuterArray(NamedTuple):
    """An array that the function did not make."""

    slot: Slot
    value: Any
    tensor: TensorView
    # The same, or a `memmap` of which `value` is a plain view.
    given: Any
    given_slot: Slot


class Memory(Cell):
    """In straight-line code, writes to parts wait in `_patches`, so that they fuse with readers.

    Once there is a loop or a branch, each write is a statement of the flow.
    """

    value: TensorView

    def __init__(
        self,
        tensor: TensorView,
        order: tuple[int, ...] | None = None,
        origin: OuterArray | None = None,
    ) -> None:
        super().__init__(tensor, 0 if origin else None)
        self._trace, self.order, self.origin = current(), order, origin
        self._patches: dict[Window, TensorView] = {}
        # For each axis on which every patch has a constant position, those positions.
        self._patched: dict[int, set[int]] = {}
        # Every write that is still visible, oldest first, unless it `is_updated`.
        self.written: dict[Window, TensorView] = {}
        self.is_updated = False
        # Moments. A write in a loop counts from the loop's start.
        self.first_write: int | None = None
        self.last_use = self.write_step = 0
        # Memories that may or may not be this one, each with the step that made it so.
        self.twins: weakref.WeakKeyDictionary[Memory, int] = weakref.WeakKeyDictionary()

    def read(self, window: Window) -> TensorView:
        self._use()
        patched, constants = self._patched, _constants(window)
        is_clear = any(dim in patched and at not in patched[dim] for dim, at in constants.items())
        for patch, value in () if is_clear else reversed(self._patches.items()):
            if window[: len(patch)] == patch:
                return windows.read(self._trace, value, window[len(patch) :])
            if not windows.are_apart(window, patch):
                self._apply_patches()
                break
        return windows.read(self._trace, self.value, window)

    def _use(self) -> None:
        if self in self._trace.spoiled:
            refuse(_AMBIGUOUS, self._trace.spoiled[self])
        self.last_use = self._trace.tick()
        for twin in self.twins:
            self._count_for(twin)

    def _count_for(self, twin: Memory) -> None:
        """An outer array keeps the uses of what may be it, which can be gone by the trace's end."""
        if twin.origin:
            twin.last_use = max(twin.last_use, self.last_use)

    def _apply_patches(self) -> None:
        for run in _runs(self._patches):
            self.value = windows.put(self._trace.b, self.value, *_joined(self._trace.b, run))
        self._patches.clear()

    def settle(self) -> None:
        patches, self._patches = self._patches, {}
        self._trace.patched.pop(self, None)
        for window, value in patches.items():
            self._update(window, value)

    def _update(self, window: Window, value: TensorView) -> None:
        b, base, self.is_updated = self._trace.b, self.value, True
        if not window and (not self.origin or scattered_into(value) is base):
            self.set(value)
        elif windows.is_strided(window, self.order):
            self.set(control.update(b, base, windows.read(self._trace, base, window), value))
        else:
            self.set(windows.put(b, base, window, value))

    def write(self, window: Window, value: TensorView) -> None:
        """`value` has the window's shape and dtype."""
        self._use()
        trace = self._trace
        starts = [region.start for region in trace.regions if region.repeats]
        for twin, step in self.twins.items():
            # What an earlier part of a loop's body used, the next turn uses after this write.
            if twin.origin or any(twin.born < start < twin.last_use for start in starts):
                refuse(_AMBIGUOUS, step)
            trace.spoiled.setdefault(twin, step)
        if self.first_write is None:
            self.first_write, self.write_step = min([self.last_use, *starts]), trace.step
        if trace.b.has_flow:
            self.settle()
            self._update(window, value)
        elif not window:
            self.value, self._patches, self.written = value, {}, {(): value}
        else:
            self._patch(window, value)

    def _patch(self, window: Window, value: TensorView) -> None:
        constants = _constants(window)
        patched = self._patched if self._patches else {dim: set() for dim in constants}
        self._patched = {dim: rows for dim, rows in patched.items() if dim in constants}
        for dim, rows in self._patched.items():
            rows.add(constants[dim])
        for log in (self._patches, self.written):
            log.pop(window, None)
            log[window] = value
        self._trace.patched[self] = None

    @property
    def aliases(self) -> list[Memory]:
        return [self, *self.twins]

    def link(self, other: Memory) -> None:
        if other is not self and other not in self.twins:
            self.twins[other] = other.twins[self] = self._trace.step
            self._trace.links.append((weakref.ref(self), weakref.ref(other)))
            self._count_for(other)

    def twin(self, tensor: TensorView) -> Memory:
        """The memory of what may be a view of this one, or a copy."""
        other = Memory(tensor)
        for each in self.aliases:
            other.link(each)
        return other


def unlink(since: int) -> None:
    """Forget the twins that a discarded body made."""
    links = current().links
    while len(links) > since:
        ours, theirs = (each() for each in links.pop())
        if ours and theirs:
            del ours.twins[theirs], theirs.twins[ours]


def scattered_into(tensor: TensorView) -> TensorView | None:
    """The base, if this is that after one scatter."""
    scatters = 0
    while tensor.op == nodes.RESHAPE or (isinstance(tensor.op, nodes.Scatter) and not scatters):
        scatters += isinstance(tensor.op, nodes.Scatter)
        tensor = tensor.producers[0]
    return tensor if scatters else None


Patch = tuple[Window, TensorView]


def _constants(window: Window) -> dict[int, int]:
    """The axes at which the window has a constant position, counted from the start."""
    if not window or not isinstance(step := window[0], Subscript):
        return {}
    return {dim: at for dim, (_, at) in step.positions.items() if at is not None and at >= 0}


def _row_of(window: Window) -> tuple[int, int] | None:
    """(axis, index), if the window is one constant position and all of the other axes."""
    if len(window) != 1 or not isinstance(step := window[0], Subscript) or step.ranges:
        return None
    (dim, position), *others = step.positions.items()
    if others or position.constant is None or position.constant < 0:
        return None
    return dim, position.constant


def _runs(patches: dict[Window, TensorView]) -> list[list[Patch]]:
    """Group the patches that fill neighbouring rows, one after another."""
    runs: list[list[Patch]] = []
    last = None
    for window, value in patches.items():
        row = _row_of(window)
        if row and last and row[0] == last[0] and abs(row[1] - last[1]) == 1:
            runs[-1].append((window, value))
        else:
            runs.append([(window, value)])
        last = row
    return runs


def _joined(b: Builder, run: list[Patch]) -> Patch:
    if len(run) == 1:
        return run[0]
    rows = {row: value for window, value in run if (row := _row_of(window))}
    (dim, first), (_, last) = min(rows), max(rows)
    value = views.cat(b, [views.unsqueeze(b, rows[row], [dim]) for row in sorted(rows)], dim)
    entries: list[Range | Position] = [WHOLE] * value.ndim
    entries[dim] = Range(integer(first), integer(last + 1), sizes.as_scalar(1))
    return (Subscript(tuple(entries)),), value
