"""What traced code reads from outside itself: arguments, globals, closures and attributes.

It runs as a copy whose globals and cells hold stand-ins, so nothing changes for other threads.
Each read adds a line to the script, and so every call sees the current value or traces again.
"""

from __future__ import annotations

import builtins
import collections
import enum
import functools
import operator
import sys
import types
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fuser.frontends.jit import arrays, bytecode, libraries
from fuser.frontends.jit.arrays import Array
from fuser.frontends.jit.classes import Freezer
from fuser.frontends.jit.memory import Memory, Origin
from fuser.frontends.jit.numbers import Number, Traced, is_number
from fuser.frontends.jit.proxies import Namespace, Proxy, proxy_of, source_of
from fuser.frontends.jit.registry import replaced
from fuser.frontends.jit.script import ABSENT, Action, Slot, Test
from fuser.frontends.jit.trace import Trace, refuse_leak
from fuser.runtime._native import Dispatcher

_SINGLETONS = (type(None), type(...), enum.Enum, type(NotImplemented))
_DICTIONARIES = (dict, collections.OrderedDict)

# How a global or closure variable was reached. None for what belongs to an argument.
Path = tuple[Hashable, ...] | None


@dataclass
class History:
    """What the traces of one function have learnt of the numbers in its globals."""

    seen: dict[Path, str] = field(default_factory=dict)
    # These have changed, so they are now run-time values.
    varying: set[Path] = field(default_factory=set)


class Container(NamedTuple):
    slot: Slot
    copy: Any
    # What the copy held when traced code got it.
    keys: list[Any]
    items: list[Any]


class Outside:
    def __init__(self, trace: Trace, history: History, merged: bool) -> None:
        """With `merged`, an array that is passed twice is one array."""
        self.script, self._trace = trace.script, trace
        self._history, self._merged = history, merged
        # The slot of each stand-in, by `id`, for one that is returned or stored.
        self.slots: dict[int, Slot] = {}
        self.containers: list[Container] = []
        self.objects: list[Proxy] = []
        self.namespaces: dict[int, Namespace] = {}
        # For each real cell, by `id`: it, its copy and the copy's first contents.
        self.cells: dict[int, tuple[types.CellType, types.CellType, object]] = {}
        self._made: dict[Hashable, tuple[Slot, Any, Any]] = {}
        self._freezer = Freezer(self.script)

    def stand_in(self, value: Any, slot: Slot, path: Path) -> Any:
        """What traced code gets for `value`, which the script has in `slot`."""
        kind, require = type(value), self.script.require
        if isinstance(value, Traced):
            refuse_leak()
        if issubclass(kind, _SINGLETONS):
            require(slot, Test.IS, value)
            self.note_class(kind)
            return value
        if issubclass(kind, libraries.VALUES) or (
            is_number(value) and self._is_constant(value, path)
        ):
            require(slot, Test.EQUALS, value)
            return value
        if is_number(value):
            require(slot, Test.HAS_TYPE, kind)
            return Number(value, slot)
        key: Hashable = id(value)
        if issubclass(kind, np.ndarray) and self._merged:
            key = value.ctypes.data, value.shape, value.strides, value.dtype
        elif issubclass(kind, np.ndarray | tuple):
            key = (slot,)
        if key in self._made:
            first, _, made = self._made[key]
            same = _is_same_view if issubclass(kind, np.ndarray) else operator.is_
            if first != slot:
                require(self.script.call(same, first, slot), Test.IS, True)
            return made

        def keep(made: Any) -> Any:
            self._made[key] = slot, value, made
            self.slots.setdefault(id(made), slot)
            return made

        return keep(self._make(value, slot, path, keep))

    def _is_constant(self, value: Any, path: Path) -> bool:
        if path is None:
            return False
        if self._history.seen.setdefault(path, repr(value)) != repr(value):
            self._history.varying.add(path)
        return path not in self._history.varying

    def _make(self, value: Any, slot: Slot, path: Path, keep: Callable[[Any], Any]) -> Any:
        """`keep` takes a stand-in before it is filled, for values that contain themselves."""
        kind, script = type(value), self.script
        if issubclass(kind, np.ndarray):
            return self._array(value, slot)
        if kind in (list, tuple, *_DICTIONARIES) or (
            issubclass(kind, tuple) and hasattr(kind, "_fields")
        ):
            return self._container(value, slot, path, keep)
        if kind in (types.MethodType, functools.partial):
            return self._bound(value, slot, path)
        # Whoever caches a function takes it to be pure.
        if issubclass(kind, Dispatcher) or hasattr(kind, "cache_info"):
            script.require(slot, Test.IS, value)
            return self.part(Action.ATTRIBUTE, "__wrapped__", value.__wrapped__, slot, path)
        if isinstance(value, type) or (callable(value) and libraries.is_library(value)):
            script.require(slot, Test.IS, value)
            if isinstance(value, type) and not libraries.is_library(value):
                self._freezer.freeze_class(value, may_run=True)
            return libraries.checked(value)
        if kind is types.FunctionType:
            return self._function(value, slot, path, keep)
        if kind is types.ModuleType:
            script.require(slot, Test.IS, value)
            path = (value.__name__,)
        else:
            libraries.check_object(value)
            script.require(slot, Test.HAS_TYPE, kind)
        self.objects.append(proxy_of(self, value, slot, path))
        return self.objects[-1]

    def part(self, action: Action, key: Any, value: Any, slot: Slot, path: Path) -> Any:
        """The stand-in for an attribute or item of what is in `slot`."""
        inner = self.script.fetch(action, key, slot)
        return self.stand_in(value, inner, path and (*path, key))

    def _array(self, value: Any, slot: Slot) -> Array:
        script = self.script
        if type(value) is np.memmap:
            script.require(slot, Test.HAS_TYPE, np.memmap)
            value, slot = np.asarray(value), script.call(np.asarray, slot)
        elif type(value) is not np.ndarray:
            arrays.refuse_subclass(type(value))
        tensor = self._trace.tensor_input(slot, value)
        order, is_dense = arrays.order_of(value), value.flags.forc
        script.require(slot, Test.IS_LIKE, _model_of(value))
        if not is_dense and value.ndim > 1:
            script.require(script.call(arrays.order_of, slot), Test.EQUALS, order)
        array = Array(tensor, order, Memory(tensor, order, Origin(slot, value, tensor)))
        array.is_dense = is_dense
        self._trace.outer.append(array.memory)
        return array

    def _container(self, value: Any, slot: Slot, path: Path, keep: Callable[[Any], Any]) -> Any:
        kind, script = type(value), self.script
        script.require(slot, Test.HAS_TYPE, kind)
        if kind in _DICTIONARIES:
            keys = list(value)
            script.require(script.call(list, slot), Test.EQUALS, keys)
        else:
            keys = list(range(len(value)))
            script.require(slot, Test.HAS_LENGTH, len(value))
        copy = None if issubclass(kind, tuple) else keep(kind())
        items = [self.part(Action.ITEM, key, value[key], slot, path) for key in keys]
        if copy is None:
            self.note_class(kind)
            return tuple.__new__(kind, items)
        copy.extend(items) if kind is list else copy.update(zip(keys, items, strict=True))
        self.containers.append(Container(slot, copy, keys, items))
        return copy

    def _bound(self, value: Any, slot: Slot, path: Path) -> Any:
        def part(name: str) -> Any:
            return self.part(Action.ATTRIBUTE, name, getattr(value, name), slot, path)

        self.script.require(slot, Test.HAS_TYPE, type(value))
        if type(value) is functools.partial:
            return functools.partial(replaced(part("func")), *part("args"), **part("keywords"))
        owner = part("__self__")
        return types.MethodType(part("__func__"), owner)

    def _function(self, value: Any, slot: Slot, path: Path, keep: Callable[[Any], Any]) -> Any:
        """A lambda made afresh for each call is the same function if its code is."""
        script, code = self.script, value.__code__
        script.require(script.fetch(Action.ATTRIBUTE, "__code__", slot), Test.IS, code)
        if path is None:
            names = script.fetch(Action.ATTRIBUTE, "__globals__", slot)
            script.require(names, Test.IS, value.__globals__)
        else:
            script.require(slot, Test.IS, value)
        cells = value.__closure__ or ()
        new = [n for n, cell in enumerate(cells) if id(cell) not in self.cells]
        for number in new:
            self.cells[id(cells[number])] = cells[number], types.CellType(), ABSENT
        closure = tuple(self.cells[id(cell)][1] for cell in cells)
        namespace = self.namespace(value.__globals__)
        copy = keep(types.FunctionType(code, namespace, value.__name__, None, closure))
        for number, cell in enumerate(cells):
            if path is None:
                own = script.fetch(Action.ATTRIBUTE, "__closure__", slot)
                own = script.fetch(Action.ITEM, number, own)
                if number not in new or bytecode.assigns_cell(code, code.co_freevars[number]):
                    script.require(own, Test.IS, cell)
                inner = script.call(bytecode.contents, own)
            else:
                inner = script.fetch(Action.CELL, cell)
            if code.co_freevars[number] == "__class__":  # for `super`
                closure[number].cell_contents = cell.cell_contents
                self.cells[id(cell)] = cell, closure[number], cell.cell_contents
            elif number in new:
                self._fill(cell, inner, path if path is None else (id(cell),))
        for name in ("__defaults__", "__kwdefaults__"):
            if defaults := getattr(value, name):
                setattr(copy, name, self.part(Action.ATTRIBUTE, name, defaults, slot, (id(code),)))
        return copy

    def _fill(self, cell: types.CellType, slot: Slot, path: Path) -> None:
        copy, value = self.cells[id(cell)][1], bytecode.contents(cell)
        if value is ABSENT:
            self.script.require(slot, Test.IS, ABSENT)
            return
        made = self.stand_in(value, slot, path)
        copy.cell_contents = made if isinstance(made, type) else replaced(made)
        self.cells[id(cell)] = cell, copy, copy.cell_contents

    def namespace(self, names: dict[str, Any]) -> Namespace:
        if id(names) not in self.namespaces:
            self.namespaces[id(names)] = Namespace(self, names)
        return self.namespaces[id(names)]

    def global_slot(self, names: dict[str, Any], name: str) -> Slot:
        return self.script.emit(Action.GLOBAL, (names, name))

    def for_use(self, value: Any, frame: types.FrameType) -> Any:
        """What `frame` gets for a value that it has just looked up by name."""
        if not issubclass(type(value), type):
            return libraries.replacement(value)
        is_calling = bytecode.is_calling(frame)
        if not libraries.is_library(value):
            self._freezer.freeze_class(value, may_run=is_calling)
        # A type stays itself as a dtype, or for `isinstance`.
        return libraries.replacement(value) if is_calling else value

    def note_class(self, kind: type) -> None:
        if not libraries.is_library(kind):
            self._freezer.freeze_class(kind, may_run=False)

    def import_module(self, *args: Any, **options: Any) -> Any:
        module = builtins.__import__(*args, **options)
        return self.stand_in(module, self.script.constant(module), ())

    def super(self, *args: Any) -> Any:
        frame = sys._getframe(1)
        kind, instance = args or (
            frame.f_locals["__class__"],
            frame.f_locals[frame.f_code.co_varnames[0]],
        )
        if not isinstance(instance, Proxy):
            return super(kind, instance)
        return source_of(instance).after(kind, instance)


def _is_same_view(a: Any, b: Any) -> bool:
    return type(b) is type(a) and a.__array_interface__ == b.__array_interface__


def _model_of(value: Any) -> Any:
    """A small array of the same dtype, rank and contiguity."""
    if value.flags.c_contiguous:
        return np.empty((0,) * value.ndim, value.dtype)
    model = np.empty((3, 2, *[1] * value.ndim)[: value.ndim], value.dtype, order="F")
    return model if value.flags.f_contiguous else model[::2]
