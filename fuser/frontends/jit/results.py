"""The end of a trace: the fusion's outputs, and the lines that make real objects of its values."""

from __future__ import annotations

import collections
import functools
import operator
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fuser.frontends.jit import launching, windows
from fuser.frontends.jit.arrays import Array, Order, type_code
from fuser.frontends.jit.cpython.instructions import NULL
from fuser.frontends.jit.memory import Memory
from fuser.frontends.jit.numbers import PYTHON_DTYPES, Number
from fuser.frontends.jit.rules.selections import Selection
from fuser.frontends.jit.rules.ufuncs import as_tensor
from fuser.frontends.jit.script import Action, Slot
from fuser.frontends.jit.trace import Trace, refuse
from fuser.frontends.jit.values import (
    Box,
    Closure,
    Cursor,
    Instance,
    LastResult,
    Method,
    Outer,
    Range,
    Super,
    Virtual,
    is_real,
)
from fuser.ir import nodes
from fuser.ir.nodes import TensorView
from fuser.ir.scalars import Scalar, variables_of

_AMBIGUOUS = "Python needs an array that shares its memory with another in only some calls"


def parts_of(value: Any) -> Sequence[Any]:
    match value:
        case list() | tuple():
            return value
        case dict():
            return [*value.values()]
        case slice():
            return value.start, value.stop, value.step
        case Box():
            return [value.value]
        case Closure():
            return [*value.parts.values()]
        case Method():
            return value.owner, value.function
        case Instance():
            return [*(value.items or ()), *(box.value for box in value.fields.values())]
        case Range():
            return value.start, value.stop, value.stride
        case Super():
            return value.kind, value.owner
        case Cursor():
            value.items.refuse()
        case Virtual() | Selection():
            value.refuse()
    return ()


def _arrays(values: Sequence[Any]) -> Iterator[Array]:
    seen, pending = set(), [*reversed(values)]
    while pending:
        if id(value := pending.pop()) not in seen:
            seen.add(id(value))
            yield from [value] * (type(value) is Array)
            pending += reversed(parts_of(value))


class Results:
    """Make this before the launch has its line, and ask for slots after."""

    def __init__(self, trace: Trace, values: Sequence[Any], is_last: bool) -> None:
        self._trace, self._script = trace, trace.script
        self.launched: Slot = -1
        self._slots: dict[int, tuple[Slot, Any]] = {}
        self._outputs: dict[int, tuple[int, windows.Window]] = {}
        self._sizes: dict[Scalar, Slot] = {}
        self._given: set[Slot] = set()
        self._taken = {memory.value for memory in launching.written(trace)}
        sharing = collections.defaultdict[Memory, list[Array]](list)
        for array in _arrays(values):
            sharing[array.memory].append(array)
        for memory, (first, *others) in sharing.items():
            if memory.origin:
                continue
            for twin, step in () if trace.is_whole else memory.twins.items():
                if twin.origin or twin in sharing or not first.is_writable:
                    refuse(_AMBIGUOUS, step)
            # A caller can be given a dense view without the rest of its array.
            is_plain = first.is_writable and (not first.window or (first.is_dense and is_last))
            if not others and (is_plain or trace.is_whole):
                self._outputs[id(first)] = self._output(first.read(), first.order), ()
                continue
            # Views of one array must still share its memory when they are returned.
            whole = self._output(memory.read(()), memory.order)
            self._outputs |= {id(array): (whole, array.window) for array in (first, *others)}

    def _output(self, tensor: TensorView, order: Order | None = None) -> int:
        b = self._trace.b
        if tensor in self._taken or isinstance(tensor.op, nodes.Input):
            tensor = b.pointwise("set", tensor)
        self._taken.add(tensor)
        ranks = order and [tensor.ndim - 1 - order.index(dim) for dim in range(tensor.ndim)]
        b.output(tensor, ranks if order and list(order) != sorted(order) else None)
        return len(b.results) - 1

    def size(self, size: Scalar) -> Slot:
        """An integer or a condition, which the launch gives if the script cannot."""
        if not variables_of(size):
            return self._trace.host_slot(size)
        if size not in self._sizes:
            slot = self._script.fetch(Action.ITEM, self._output(as_tensor(size)), self.launched)
            self._sizes[size] = self._script.call(int, slot)
        return self._sizes[size]

    def tuple_of(self, values: Sequence[Any]) -> Slot:
        return self._script.emit(Action.TUPLE, None, *map(self.slot, values))

    def slot(self, value: Any) -> Slot:
        value = self._trace.outside.original(value)
        if type(value) in (Outer, Number):
            return int(value.slot)
        if id(value) not in self._slots:
            self._build(value)
        return self._slots[id(value)][0]

    def _build(self, value: Any) -> None:
        """What can change is made empty and then filled, since it may hold itself."""
        script = self._script

        def make(function: Any, *operands: Slot) -> Slot:
            self._slots[id(value)] = script.emit(Action.CALL, function, *operands), value
            return self._slots[id(value)][0]

        def fill(function: Any, made: Slot, items: Any) -> None:
            for key, item in items:
                if item is not NULL:
                    script.emit(Action.CALL, function, made, script.constant(key), self.slot(item))

        match value:
            case Array():
                self._slots[id(value)] = self._array(value), value
            case tuple() if not is_real(value):
                slot = self.tuple_of(value)
                self._slots.setdefault(id(value), (slot, value))
            case list():
                script.emit(Action.CALL, list.extend, make(list), self.tuple_of(value))
            case dict():
                fill(operator.setitem, make(dict), value.items())
            case LastResult():
                self._slots[id(value)] = script.emit(Action.ITEM, -1, self.launched), value
            case Box():
                fill(setattr, make(types.CellType), [("cell_contents", value.value)])
            case Instance():
                kind = script.constant(value.kind)
                new = (
                    (object.__new__, kind)
                    if value.items is None
                    else (tuple.__new__, kind, self.tuple_of(value.items))
                )
                fill(
                    object.__setattr__,
                    make(*new),
                    [(k, box.value) for k, box in value.fields.items()],
                )
            case Closure():
                parts = dict(value.parts)
                cells = self.slot(parts.pop("__closure__", None))
                if id(value) not in self._slots:
                    made = make(
                        functools.partial(
                            types.FunctionType, value.code, value.globals, None, None
                        ),
                        cells,
                    )
                    fill(_equip, made, parts.items())
            case Method() if type(value.function) is str:
                make(getattr, self.slot(value.owner), script.constant(value.function))
            case Method():
                make(types.MethodType, self.slot(value.function), self.slot(value.owner))
            case Range() | Super() | slice() if not is_real(value):
                kinds = {Range: range, Super: super, slice: slice}
                make(kinds[type(value)], *map(self.slot, parts_of(value)))
            case _:
                self._slots[id(value)] = script.constant(value), value

    def _array(self, array: Array) -> Slot:
        script, origin = self._script, array.memory.origin
        if array.slot is not None:
            return array.slot
        if origin:
            slot, window = origin.given_slot, array.window
        else:
            number, window = self._outputs[id(array)]
            slot = script.fetch(Action.RESULT, number, self.launched)
        if not window and not array.is_scalar and (origin or slot in self._given):
            slot = script.emit(Action.ITEM, ..., slot)
        self._given.add(slot)
        for step in window:
            slot = step.replay(script, self.size, slot)
        if len(array.types) > 1:
            assert array.tag is not None
            return script.emit(
                Action.CALL,
                functools.partial(_as_tagged, array.dtype.type),
                slot,
                self.size(array.tag),
            )
        if array.python_types:
            return script.emit(Action.CALL, next(iter(array.types)), slot)
        is_element = array.is_scalar and not self._trace.b.is_on_device
        return script.emit(Action.ITEM, (), slot) if is_element else slot


def _as_tagged(numpys: type, array: Any, tag: int) -> Any:
    kind = next((kind for kind in PYTHON_DTYPES if type_code(kind) == tag), numpys)
    return kind(
        array.item() if issubclass(kind, complex | np.complexfloating) else array.item().real
    )


def _equip(function: types.FunctionType, name: str, value: Any) -> None:
    is_flat = name == "__annotations__" and type(value) is tuple
    setattr(function, name, dict(zip(value[::2], value[1::2], strict=True)) if is_flat else value)
