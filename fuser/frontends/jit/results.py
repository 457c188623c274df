"""The end of a trace: the fusion's outputs, the launch, and the script that builds the result."""

from __future__ import annotations

import collections
import dataclasses
import functools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fuser.executable import Executable
from fuser.frontends.jit import bytecode, windows
from fuser.frontends.jit.arrays import Array, Order
from fuser.frontends.jit.memory import Memory
from fuser.frontends.jit.numbers import Counter, Number
from fuser.frontends.jit.outside import Outside
from fuser.frontends.jit.proxies import source_of
from fuser.frontends.jit.script import ABSENT, Action, Slot, Test
from fuser.frontends.jit.selections import Selection
from fuser.frontends.jit.trace import Trace, refuse
from fuser.ir import nodes, views
from fuser.ir.nodes import TensorView
from fuser.runtime._native import Script

_IMMUTABLE = (int, float, complex, str, bytes, type(None), np.generic, np.dtype, type, range)

# A function to call after the launch, the slot of its first argument, and the others.
Effect = tuple[Callable[..., Any], Slot, tuple[Any, ...]]


class SharedMemory(Exception):
    """One outer array is written to, and then another that overlaps it is used."""


def finish(trace: Trace, outside: Outside, returned: Any) -> tuple[Script, Executable]:
    script = trace.script
    effects = list(_effects(outside))
    _guard_overlaps(trace)
    for memory in trace.outer:
        _write_back(trace, memory)
    results = _Results(trace, outside, [returned, [effect[2] for effect in effects]])
    executable = Executable(trace.fusion())
    script.end_guards()
    inputs = script.emit(Action.TUPLE, None, *trace.slots)
    results.launched = script.emit(Action.CALL, executable.launch, inputs)
    for function, target, values in effects:
        script.emit(Action.CALL, function, target, *map(results.slot, values))
    return script.finish(results.slot(returned)), executable


def _effects(outside: Outside) -> Iterator[Effect]:
    """What traced code assigned to in stand-ins, which each call must do to the real things."""
    script = outside.script

    def require_alone(slot: Slot, others: list[Slot]) -> None:
        for other in others:
            if other != slot:
                script.require(script.call(operator.is_, slot, other), Test.IS, False)

    for slot, copy, keys, items in outside.containers:
        now = list(copy if type(copy) is list else copy.values())
        same_keys = len(now) == len(items) and (type(copy) is list or list(copy) == keys)
        if not same_keys or not all(map(operator.is_, now, items)):
            require_alone(slot, [c.slot for c in outside.containers if type(c.copy) is type(copy)])
            yield _refill, slot, (copy.copy(),)
    sources = [source_of(proxy) for proxy in outside.objects]
    for source in sources:
        for name, value in source.assigned.items():
            if value is not source.read.get(name, ABSENT):
                alike = [s.slot for s in sources if type(s.value) is type(source.value)]
                require_alone(source.slot, alike)
                yield setattr, source.slot, (name, value)
    for space in outside.namespaces.values():
        for name, value in space.items():
            if name not in space.initial and value is not space.read.get(name, ABSENT):
                yield operator.setitem, script.constant(space.real), (name, value)
    for cell, copy, first in outside.cells.values():
        if (value := bytecode.contents(copy)) is not first:
            yield setattr, script.constant(cell), ("cell_contents", value)


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    container.extend(contents) if type(container) is list else container.update(contents)


def _guard_overlaps(trace: Trace) -> None:
    """A fusion reads its inputs' old contents, which is right until one of them is written to."""
    script = trace.script
    for written in trace.outer:
        if written.first_write is None or written.origin is None:
            continue
        slot, value, _ = written.origin
        apart = []
        for other in trace.outer:
            if other is written or other.origin is None or other.last_use < written.first_write:
                continue
            if not np.may_share_memory(value, other.origin.value):
                apart.append(other.origin.slot)
            elif np.shares_memory(value, other.origin.value):
                raise SharedMemory
            else:
                shared = script.call(np.shares_memory, slot, other.origin.slot)
                script.require(shared, Test.IS, False)
        if apart:
            script.require(script.emit(Action.APART, None, slot, *apart), Test.IS, True)


def _write_back(trace: Trace, memory: Memory) -> None:
    assert memory.origin is not None
    target, written = memory.origin.tensor, memory.written
    if () in written:
        written = {(): memory.read(())}
    for window, value in written.items():
        # A fresh tensor, since a result that is also written would be the argument itself.
        stored = trace.b.pointwise("set", value)
        views.write(trace.b, stored, windows.read(trace, target, window))


class _Results:
    def __init__(self, trace: Trace, outside: Outside, values: Any) -> None:
        self._trace, self._script, self._outside = trace, trace.script, outside
        self.launched: Slot = -1
        self._slots: dict[int, tuple[Slot, Any]] = {}
        self._outputs: dict[int, tuple[int, windows.Window]] = {}
        self._taken: set[TensorView] = set()
        sharing = collections.defaultdict[Memory, dict[int, Array]](dict)
        for array in self._arrays(values):
            array.check_alive()
            if array.memory.origin is None:
                sharing[array.memory][id(array)] = array
        for memory, group in sharing.items():
            first, *others = group.values()
            if not others and first.is_writable:
                self._outputs[id(first)] = self._output(first.read(), first.order), ()
                continue
            # Views of one array must still share its memory when they are returned.
            whole = self._output(memory.read(()), memory.order)
            self._outputs |= {key: (whole, array.window) for key, array in group.items()}

    def _output(self, tensor: TensorView, order: Order | None) -> int:
        b = self._trace.b
        if tensor in self._taken or isinstance(tensor.op, nodes.Input):
            tensor = b.pointwise("set", tensor)
        self._taken.add(tensor)
        ranks = order and [tensor.ndim - 1 - order.index(dim) for dim in range(tensor.ndim)]
        b.output(tensor, ranks if order and list(order) != sorted(order) else None)
        return len(b.results) - 1

    def _arrays(self, value: Any) -> Iterator[Array]:
        if type(value) is Array:
            yield value
        elif type(value) is Selection:
            value.refuse()
        elif id(value) not in self._outside.slots:
            for part in _parts(value) or ():
                yield from self._arrays(part)

    def slot(self, value: Any) -> Slot:
        if id(value) in self._outside.slots:
            return self._outside.slots[id(value)]
        if id(value) not in self._slots:
            self._slots[id(value)] = self._build(value), value
        return self._slots[id(value)][0]

    def _build(self, value: Any) -> Slot:
        script, kind = self._script, type(value)
        if kind is Number:
            return int(value.slot)
        if kind is Array:
            return self._array(value)
        if kind is np.ndarray:
            return script.emit(Action.CALL, np.copy, script.constant(value.copy("K")))
        if issubclass(kind, _IMMUTABLE):
            return script.constant(int(value) if kind is Counter else value)
        parts = _parts(value)
        if parts is None:
            refuse(
                f"a jitted function cannot return or keep a {kind.__name__}. Use arrays, numbers, "
                "strings, and tuples, lists, dicts or dataclasses of those."
            )
        items = script.emit(Action.TUPLE, None, *map(self.slot, parts))
        if kind is tuple:
            return items
        return script.emit(Action.CALL, _maker(value), items)

    def _array(self, array: Array) -> Slot:
        script = self._script
        if array.memory.origin:
            slot, window = array.memory.origin.slot, array.window
        else:
            number, window = self._outputs[id(array)]
            slot = script.fetch(Action.ITEM, number, self.launched)
        for step in window:
            slot = step.replay(self._trace, slot)
        if array.is_python:
            return script.emit(Action.CALL, array.__class__, slot)
        return script.emit(Action.ITEM, (), slot) if array.is_scalar else slot


def _is_record(value: Any) -> bool:
    kind = type(value)
    return kind is types.SimpleNamespace or dataclasses.is_dataclass(kind)


def _fields(value: Any) -> dict[str, Any]:
    if hasattr(value, "__dict__"):
        return dict(vars(value))
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}


def _parts(value: Any) -> list[Any] | None:
    if type(value) is list or issubclass(type(value), tuple):
        return list(value)
    if type(value) in (dict, collections.OrderedDict):
        return [part for pair in value.items() for part in pair]
    return list(_fields(value).values()) if _is_record(value) else None


def _maker(value: Any) -> Callable[[tuple[Any, ...]], Any]:
    """A function from `_parts(value)` to a value like it."""
    kind: Any = type(value)
    if kind is list:
        return list
    if issubclass(kind, tuple):
        return functools.partial(tuple.__new__, kind)
    if issubclass(kind, dict):
        return lambda parts: kind(zip(parts[::2], parts[1::2], strict=True))
    names, new = list(_fields(value)), kind.__new__

    def record(parts: tuple[Any, ...]) -> Any:
        made = new(kind)
        for name, part in zip(names, parts, strict=True):
            object.__setattr__(made, name, part)
        return made

    return record
