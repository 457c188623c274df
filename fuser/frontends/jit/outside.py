"""What the traced code reads and assigns beyond its own variables. Each read leaves a guard."""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fuser.frontends.jit import devices
from fuser.frontends.jit.arrays import MOST_UNROLLED, Array, constant, order_of
from fuser.frontends.jit.cpython.instructions import NULL
from fuser.frontends.jit.memory import Memory, OuterArray
from fuser.frontends.jit.numbers import PYTHON_DTYPES, Number
from fuser.frontends.jit.registry import IMPLEMENTATIONS, MODELS, special_rule
from fuser.frontends.jit.script import ABSENT, Action, Slot, Test
from fuser.frontends.jit.trace import Trace, lookup_dtype, refuse
from fuser.frontends.jit.values import Box, Outer, Path, Range, Unknown

_BY_VALUE = (bool, np.bool_, str, bytes)
_BY_IDENTITY = (
    *(type(None), type(...), type, types.ModuleType, np.ufunc, type(np.sum), type(np.r_)),
    *(type(np.c_), types.WrapperDescriptorType, types.MethodDescriptorType, np.finfo),
)
_VARIES = object()


class History:
    """A number that is no argument is a constant, until it is seen to change."""

    def __init__(self) -> None:
        self._first: dict[Path, object] = {}

    def is_constant(self, path: Path, value: object) -> bool:
        text = repr(value) if type(value) is not int else value
        if path is not None and self._first.setdefault(path, text) != text:
            self._first[path] = _VARIES
        return path is not None and self._first[path] is not _VARIES


@dataclass(eq=False)
class Assignment:
    """An assignment that the call makes after its launch. `write` takes owner, key and value."""

    write: Any
    owner: Outer
    key: Hashable
    box: Box
    initial: Any
    moment: int


def _holder(owner: object) -> object:
    """An attribute is an item of this, so either may be assigned through the other."""
    return owner if isinstance(owner, dict) else getattr(owner, "__dict__", owner)


class Outside:
    def __init__(self, trace: Trace, history: History, merges: bool) -> None:
        self._trace, self.script, self._history = trace, trace.script, history
        # Whether an array that is met twice is one stand-in, at the cost of a guard.
        self._merges = merges
        self._known: dict[Slot, Any] = {}
        self._tuples: dict[int, tuple[tuple[Any, ...], Outer]] = {}
        self._arrays: dict[int, Array] = {}
        self.stores: dict[Hashable, list[Assignment]] = {}
        # When each list and dict was made.
        self._births: dict[int, tuple[int, object]] = {}

    def constant(self, value: object) -> Outer:
        return Outer(self.script.constant(value), value, (id(value),))

    def known(self, value: Any) -> Any:
        """A stand-in or a constant, if it can be one. Otherwise only its type is settled."""
        if type(value) is Unknown:
            value.refuse()
        if type(value) is not Outer:
            return value
        if value.slot not in self._known:
            self._known[value.slot] = self._resolve(value)
        return self._known[value.slot]

    def original(self, value: Any) -> Any:
        """The outer tuple that a known one stands for, as `t[:]` does. Anything else stays."""
        return self._tuples[id(value)][1] if id(value) in self._tuples and value else value

    def used(self, outer: Outer) -> Any:
        return self._known.get(outer.slot)

    def _resolve(self, outer: Outer) -> Any:
        slot, value, kind = outer.slot, outer.value, type(outer.value)
        require = functools.partial(self.script.require, slot)
        if kind is np.ndarray or kind is np.memmap or devices.is_on_device(value):
            return self._array(outer)
        is_numpy = issubclass(kind, np.number) and kind.__module__ == "numpy"
        is_number = kind in PYTHON_DTYPES or (is_numpy and lookup_dtype(value.dtype))
        if kind in _BY_VALUE or issubclass(kind, np.dtype):
            require(Test.EQUALS, value)
        elif is_number:
            # Only a `float` is compared by its bits.
            is_exact = (
                kind is int
                or issubclass(kind, float)
                or (value == value and value.real and kind is not complex)
            )
            is_fixed = is_exact and self._history.is_constant(outer.path, value)
            if not is_fixed and not self._trace.is_standalone:
                return Number(value, slot)
            require(Test.EQUALS, value)
        elif issubclass(kind, _BY_IDENTITY) or _is_plain_function(value):
            require(Test.IS, value)
        else:
            require(Test.HAS_TYPE, kind)
            if kind in (slice, range):
                parts = [self.attribute(outer, name) for name in ("start", "stop", "step")]
                return slice(*parts) if kind is slice else Range(*map(self.known, parts))
            if kind is not tuple or len(value) > MOST_UNROLLED:
                return outer
            value = tuple(self.items(outer))
            self._tuples[id(value)] = value, outer
        return value

    def _array(self, outer: Outer) -> Any:
        script, slot, value = self.script, outer.slot, outer.value
        if type(value) is np.memmap:
            script.require(slot, Test.HAS_TYPE, np.memmap)
            slot, value = script.call(np.asarray, slot), np.asarray(value)
        is_here = type(value) is np.ndarray
        if self._trace.is_standalone and not script.is_argument(slot):
            fixed = constant(value)
            fixed.is_writable = False
            return fixed
        if is_here:
            script.require(slot, Test.IS_LIKE, _model(value))
            if value.ndim > 1 and not value.flags.forc:
                script.require(script.call(order_of, slot), Test.EQUALS, order_of(value))
        else:
            script.require(
                script.call(devices.describe, slot), Test.EQUALS, devices.describe(value)
            )
        self._trace.b.is_on_device |= not is_here
        if is_here and not lookup_dtype(value.dtype):
            return outer
        first = self._arrays.get(id(outer.value)) if self._merges else None
        if first is not None and first.slot is not None:
            self.are_one(first.slot, outer.slot, True)
            return first
        tensor = self._trace.tensor_input(slot, value)
        host = value if is_here else devices.host_model(value)
        array = Array(
            tensor,
            order_of(host),
            Memory(
                tensor, order_of(host), OuterArray(slot, value, tensor, outer.value, outer.slot)
            ),
        )
        array.is_dense, array.slot = host.flags.c_contiguous or host.flags.f_contiguous, outer.slot
        self._trace.outer.append(array.memory)
        return self._arrays.setdefault(id(outer.value), array) if self._merges else array

    def are_one(self, ours: Slot, theirs: Slot, answer: bool) -> bool:
        if ours != theirs:
            self.script.require(self.script.call(operator.is_, ours, theirs), Test.IS, answer)
        return answer

    def items(self, sequence: Outer) -> list[Outer]:
        if len(sequence.value) > MOST_UNROLLED:
            is_long = self.script.call(_is_long, sequence.slot)
            self.script.require(is_long, Test.IS, True)
            kind = type(sequence.value).__name__
            refuse(f"a {kind} has more than {MOST_UNROLLED} items. Pass an array")
        self.script.require(sequence.slot, Test.HAS_LENGTH, len(sequence.value))
        return [self.item(sequence, number) for number in range(len(sequence.value))]

    def item(self, container: Outer, key: Any) -> Outer:
        value = container.value[key]
        return container.part(self.script.fetch(Action.ITEM, key, container.slot), value, key)

    def attribute(self, owner: Outer, name: str) -> Outer:
        """One whose lookup runs no code."""
        slot = self.script.fetch(Action.ATTRIBUTE, name, owner.slot)
        return owner.part(slot, getattr(owner.value, name), name)

    def inherited(self, kind: type, name: str) -> Any:
        """What the class has under this name, as it is before any binding. NULL if nothing."""
        found = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), ABSENT)
        slot = self.script.fetch(Action.INHERITED, name, self.script.constant(kind))
        return self._present(Outer(slot, found, (id(kind), name)))

    def _present(self, found: Outer) -> Any:
        self.script.require(found.slot, Test.IS if found.value is ABSENT else Test.IS_NOT, ABSENT)
        return NULL if found.value is ABSENT else found

    def variable(self, space: dict[str, Any], name: str) -> Any:
        """One of a module's. NULL if there is none."""
        if name in self.stores and (box := self.assigned(self.constant(space), name)):
            return box.value
        slot = self.script.fetch(Action.GLOBAL, (space, name))
        return self._present(Outer(slot, dict.get(space, name, ABSENT), (id(space), name)))

    def entry(self, space: Outer, key: Hashable, owner: Outer) -> Any:
        """A dict's, whatever has been assigned. NULL if there is none."""
        slot = self.script.call(dict.get, space.slot, *map(self.script.constant, (key, ABSENT)))
        return self._present(owner.part(slot, dict.get(space.value, key, ABSENT), key))

    def contents(self, cell: Outer) -> Any:
        if box := self.assigned(cell, "cell_contents"):
            return box.value
        return self.attribute(cell, "cell_contents")

    def assigned(self, owner: Outer, key: Hashable) -> Box | None:
        """What the traced code has put there."""
        for store in self.stores.get(key, ()):
            if store.owner.slot == owner.slot:
                return store.box
            ours, theirs = (self.script.call(_holder, each.slot) for each in (store.owner, owner))
            if self.are_one(ours, theirs, _holder(store.owner.value) is _holder(owner.value)):
                return store.box
        return None

    def assign(self, write: Any, owner: Outer, key: Hashable, value: Any, read: Any) -> None:
        """`read` gives what is there now, which a region needs for the calls that skip it."""
        box = self.assigned(owner, key)
        if box is None:
            box = Box(read() if self._trace.regions else NULL, born=0)
            if self._trace.regions and box.value is NULL:
                refuse(f"{key!r} is first assigned in a loop or a branch. Assign it before")
            self.stores.setdefault(key, []).append(
                Assignment(write, owner, key, box, box.value, self._trace.tick())
            )
        box.set(value)

    def made(self, value: Any) -> Any:
        if type(value) in (list, dict):
            self._births.setdefault(id(value), (self._trace.tick(), value))
        return value

    def birth(self, container: Any) -> int:
        return self._births.get(id(container), (0,))[0]

    def before_changing(self, container: Any) -> None:
        regions = self._trace.regions
        if regions and self.birth(container) < regions[-1].start:
            refuse(
                f"a {type(container).__name__} changes in a loop or a branch. Fill an array instead"
            )


def _is_long(sequence: Any) -> bool:
    return len(sequence) > MOST_UNROLLED


def _is_plain_function(value: Any) -> bool:
    """Whether it is known by name, rather than read."""
    if type(value) is types.BuiltinFunctionType:
        # Any other method is a new object at each lookup.
        return isinstance(value.__self__, types.ModuleType | None) or value.__name__ == "__new__"
    return type(value) is types.FunctionType and bool(
        value in IMPLEMENTATIONS or value in MODELS or special_rule(value)
    )


def _model(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """A small array of the same dtype, rank and contiguity."""
    if array.flags.c_contiguous:
        return np.empty((1,) * array.ndim, array.dtype)
    if array.flags.f_contiguous:
        return np.empty((2, 2, *[1] * (array.ndim - 2)), array.dtype, "F")
    return np.empty((4, *[1] * (array.ndim - 1)), array.dtype)[::2]
