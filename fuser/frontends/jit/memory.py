"""The memory that an array and its views share. A write gives it a new tensor as its contents."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from fuser.frontends.jit import windows
from fuser.frontends.jit.script import Slot
from fuser.frontends.jit.trace import NumPyArray, current, refuse
from fuser.frontends.jit.windows import WHOLE, Position, Subscript, Window
from fuser.ir import nodes, sizes, views
from fuser.ir.builder import Builder
from fuser.ir.nodes import TensorView
from fuser.ir.scalars import integer
from fuser.ir.views import Range

_AMBIGUOUS = (
    "this array shares memory with a reshape only for some strides, and one of the two is "
    "written to. Call .copy() on the reshape, or np.ascontiguousarray on its operand."
)


class Origin(NamedTuple):
    """An array that the function did not make."""

    slot: Slot
    value: NumPyArray
    tensor: TensorView


class Memory:
    """Writes to parts wait in `_patches`, so that filling rows does not copy the whole for each."""

    def __init__(
        self, tensor: TensorView, order: tuple[int, ...] | None = None, origin: Origin | None = None
    ) -> None:
        self.order = order
        self._trace = current()
        self._base, self.origin = tensor, origin
        self._patches: dict[Window, TensorView] = {}
        # For each axis on which every patch has a constant position, those positions.
        self._patched: dict[int, set[int]] = {}
        self._reads: dict[Window, TensorView] = {}
        # Every write that is still visible, oldest first.
        self.written: dict[Window, TensorView] = {}
        self.first_write: int | None = None
        self.last_use = 0
        # Memories that NumPy may or may not share with this one.
        self._twins: list[Memory] = []
        self._is_unknown = False
        # Whether a read has needed the patches applied, as it will again in the next iteration.
        self._is_read_whole = False
        self._trace.changed[self] = None

    def read(self, window: Window) -> TensorView:
        self._use()
        if window not in self._reads:
            self._reads[window] = self._find(window)
        return self._reads[window]

    def _use(self) -> None:
        if self._is_unknown:
            refuse(_AMBIGUOUS)
        self.last_use = self._trace.tick()

    def _find(self, window: Window) -> TensorView:
        patched, constants = self._patched, _constants(window)
        is_clear = any(dim in patched and at not in patched[dim] for dim, at in constants.items())
        for patch, value in () if is_clear else reversed(self._patches.items()):
            if window[: len(patch)] == patch:
                return windows.read(self._trace, value, window[len(patch) :])
            if not windows.are_apart(window, patch):
                self._apply_patches()
                break
        return windows.read(self._trace, self._base, window)

    def _apply_patches(self) -> None:
        b = self._trace.b
        for run in _runs(self._patches):
            window, value = _joined(b, run)
            self._base = windows.put(b, self._base, window, value)
        self._patches.clear()
        self._is_read_whole = True
        if self._trace.loops:
            self._base = b.pointwise("segment_set", self._base)

    def write(self, window: Window, value: TensorView) -> None:
        """`value` has the window's shape and dtype."""
        self._use()
        for twin in self._twins:
            if twin is not self:
                twin._is_unknown = True
                if twin.origin:
                    refuse(_AMBIGUOUS)
        self.first_write = self.first_write or self.last_use
        self._trace.changed[self] = None
        self._reads.clear()
        if not window:
            self._base, self._patches, self.written = value, {}, {(): value}
            return
        constants = _constants(window)
        patched = self._patched if self._patches else {dim: set() for dim in constants}
        self._patched = {dim: rows for dim, rows in patched.items() if dim in constants}
        for dim, rows in self._patched.items():
            rows.add(constants[dim])
        for log in (self._patches, self.written):
            log.pop(window, None)
            log[window] = value

    def twin(self, tensor: TensorView) -> Memory:
        """The memory of what may be a view of this one, or a copy."""
        other = Memory(tensor)
        self._twins = other._twins = self._twins or [self]
        self._twins.append(other)
        return other

    def cut(self, since: int) -> None:
        """Have the tensors numbered from `since` stored, so that no kernel reaches past them."""

        def stored(tensor: TensorView) -> TensorView:
            is_free = isinstance(tensor.op, nodes.Input | nodes.Call) or not tensor.producers
            if is_free or tensor.name < since or tensor.op == nodes.BARRIER:
                return tensor
            return self._trace.b.pointwise("segment_set", tensor)

        self._reads.clear()
        if self._patches and self._is_read_whole:
            self._apply_patches()
        self._base = stored(self._base)
        for window, value in reversed(self._patches.items()):
            if value.name < since:
                break
            self._patches[window] = self.written[window] = stored(value)


class Picked(Memory):
    """The part of an array at a position that a kernel computes, which NumPy gives as a view.

    No window can lead there, so it is looked up again whenever the array has changed.
    """

    def __init__(
        self,
        source: Callable[[], TensorView],
        pick: Callable[[], TensorView],
        put: Callable[[TensorView], None],
        subscript: tuple[object, object],
    ) -> None:
        super().__init__(pick())
        self._source, self._pick, self._put = source, pick, put
        self._seen, self._subscript = source(), subscript

    def is_at(self, array: object, key: object) -> bool:
        return self._subscript[0] is array and self._subscript[1] is key

    def _use(self) -> None:
        super()._use()
        if (contents := self._source()) is not self._seen:
            self._seen, self._base, self._patches, self._reads = contents, self._pick(), {}, {}

    def write(self, window: Window, value: TensorView) -> None:
        super().write(window, value)
        self._put(self.read(()))
        self._seen = self._source()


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
