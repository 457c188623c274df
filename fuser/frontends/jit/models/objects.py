"""Attributes, classes and identity."""

from __future__ import annotations

import abc
import collections
import dataclasses
import enum
import functools
import inspect
import operator
import sys
import types
from numbers import Number as Numeric
from typing import Any

import numpy as np

from fuser.frontends.jit.arrays import Array
from fuser.frontends.jit.cpython import operations
from fuser.frontends.jit.cpython.instructions import NULL
from fuser.frontends.jit.numbers import Number, Traced, is_number
from fuser.frontends.jit.registry import models
from fuser.frontends.jit.rules import judging, scalars
from fuser.frontends.jit.rules.selections import Selection
from fuser.frontends.jit.script import Test
from fuser.frontends.jit.trace import current, refuse
from fuser.frontends.jit.values import (
    Box,
    Closure,
    Device,
    Instance,
    Method,
    Namespace,
    Outer,
    Quiet,
    Range,
    Super,
    Virtual,
    is_data,
    is_real,
)

_FIELD = type(collections.namedtuple("Pair", "first").first)  # type: ignore[attr-defined]
# Descriptors whose `__get__` runs none of the user's code.
_STORED = (types.MemberDescriptorType, _FIELD)
_BINDING = (
    *(types.FunctionType, staticmethod, classmethod, types.MethodDescriptorType),
    *(types.WrapperDescriptorType, types.ClassMethodDescriptorType),
)
_METACLASSES = (type, abc.ABCMeta, enum.EnumType)
_OWN_METHODS = (list, dict, tuple)
# Their own code makes them, and nothing is gained by following it.
_LIBRARIES = frozenset(
    {"numpy", "scipy", "pandas", "xarray", "torch", "cupy", "numba", "jax", "dask", "sklearn"}
    | {"matplotlib", "fuser", "tqdm", "h5py", "numexpr", *sys.stdlib_module_names}
)


def known(value: Any) -> Any:
    return current().outside.known(value)


def is_library(module: object) -> bool:
    return type(module) is str and module.partition(".")[0] in _LIBRARIES and module != "__main__"


def types_of(value: Any) -> frozenset[type]:
    """Those that a known value may have."""
    if type(value) is Array:
        origin = value.memory.origin
        is_mapped = origin and type(origin.given) is not np.ndarray
        if is_mapped or (current().b.is_on_device and not value.weak_type):
            refuse("Python needs the type of an array that is not NumPy's own")
        return value.types
    kinds: dict[type, type] = {Selection: np.ndarray, Range: range, Closure: types.FunctionType}
    if type(value) in (Outer, Number):
        return frozenset([type(value.value)])
    if isinstance(value, Virtual) and type(value) not in (*kinds, Instance):
        value.refuse()
    return frozenset(
        [value.kind if type(value) is Instance else kinds.get(type(value), type(value))]
    )


def _agreed(answers: set[Any]) -> Any:
    if len(answers) > 1:
        refuse("Python needs the type of a variable that has several. Start it as a NumPy scalar")
    return answers.pop()


def type_of(value: Any) -> type:
    kind: type = _agreed(set(types_of(known(value))))
    return kind


@models(type)
def _type(value: Any) -> type:
    return type_of(value)


@models(isinstance)
def _isinstance(value: Any, classes: Any) -> bool:
    classes, value = known(classes), known(value)
    if type(classes) is tuple:
        return any(_isinstance(value, each) for each in classes)
    if type(classes) is types.UnionType:
        return _isinstance(value, classes.__args__)
    kinds = types_of(value)
    if type(classes) not in _METACLASSES or any(
        "__class__" in vars(b) for k in kinds for b in k.__mro__[:-1]
    ):
        refuse("`isinstance` would run a class's own code")
    outside = current().outside
    if type(value) in (Outer, Instance) and not is_library(type_of(value).__module__):
        order = outside.attribute(outside.constant(type_of(value)), "__mro__")
        outside.script.require(order.slot, Test.IS, order.value)
    answer = _agreed({issubclass(kind, classes) for kind in kinds})
    if type(classes) is abc.ABCMeta and not answer:
        # It may be registered later.
        script = current().script
        slots = map(script.constant, (next(iter(kinds)), classes))
        script.require(script.call(issubclass, *slots), Test.IS, False)
    return bool(answer)


@models(np.isscalar)
def _isscalar(element: Any) -> bool:
    return _isinstance(element, np.ScalarType) or _isinstance(element, (np.generic, Numeric))


@models(dataclasses.is_dataclass)
def _is_dataclass(value: Any) -> bool:
    kind = known(value) if isinstance(known(value), type) else type_of(value)
    return current().outside.inherited(kind, "__dataclass_fields__") is not NULL


@models(callable)
def _callable(value: Any) -> bool:
    return (
        type(value) is Method or current().outside.inherited(type_of(value), "__call__") is not NULL
    )


@models(operator.is_)
def is_same(ours: Any, theirs: Any) -> bool:
    outside = current().outside
    pair = [_as_outer(each) for each in (ours, theirs)]
    if ours is theirs and not is_number(ours):
        return True
    if all(type(each) is Outer or is_real(each) for each in pair):
        if Outer not in map(type, pair):
            is_singleton = any(
                each is None or type(each) is bool or not is_data(each) for each in pair
            )
            if not is_singleton and type(ours) is type(theirs):
                refuse("Python may or may not share equal constants")
            return ours is theirs
        first, second = (each if type(each) is Outer else outside.constant(each) for each in pair)
        return outside.are_one(first.slot, second.slot, first.value is second.value)
    pair = [known(each) for each in pair]
    if Array in map(type, pair) and any(each is None for each in pair):
        return False
    if any(type(each) is Array and each.memory.twins for each in pair) and not any(
        each is None for each in pair
    ):
        refuse("an array may be another one, or a copy of it")
    if types_of(pair[0]).isdisjoint(types_of(pair[1])):
        return False
    if any(
        isinstance(each, Number | tuple) or (type(each) is Array and each.is_scalar)
        for each in pair
    ):
        refuse("Python needs to know whether two numbers or tuples are one object")
    return False


def _as_outer(value: Any) -> Any:
    if type(value) is Array and value.slot is not None and value.memory.origin:
        return Outer(value.slot, value.memory.origin.given)
    return current().outside.original(value)


models(operator.is_not)(lambda ours, theirs: not is_same(ours, theirs))


@models(getattr)
def get_attribute(owner: Any, name: Any, *default: Any) -> Any:
    found = _lookup(known(owner), _name(name))
    if found is NULL and not default:
        raise AttributeError(f"there is no attribute {name!r}")
    return default[0] if found is NULL else found


def _name(name: Any) -> Any:
    return known(name) if type(known(name)) is str else refuse("an attribute's name is no string")


@models(hasattr)
def _hasattr(owner: Any, name: Any) -> bool:
    owner, name = known(owner), _name(name)
    if isinstance(owner, Traced) and name not in ("mT", "__array_interface__"):
        return bool(_agreed({hasattr(kind, name) for kind in types_of(owner)}))
    return _lookup(owner, name) is not NULL


def _lookup(owner: Any, name: str) -> Any:
    """NULL if there is no such attribute."""
    if name == "__class__":
        return type_of(owner)
    if isinstance(owner, Traced):
        return _of_stand_in(owner, name)
    if type(owner) in _OWN_METHODS or (type(owner) is Outer and type(owner.value) in _OWN_METHODS):
        return Method(owner, name) if hasattr(type_of(owner), name) else NULL
    if type(owner) is Range and name in ("start", "stop", "step"):
        return getattr(owner, "stride" if name == "step" else name)
    if type(owner) is Namespace:
        return _of_module(np, name)
    if type(owner) is Super:
        return _of_base(owner, name)
    if type(owner) in (Outer, Instance):
        return _of_instance(owner, name)
    if isinstance(owner, Virtual):
        owner.refuse()
    if isinstance(owner, types.ModuleType):
        return _of_module(owner, name)
    if isinstance(owner, type):
        return _of_class(owner, name)
    if is_data(owner) or type(owner) in (np.ufunc, slice):
        found = getattr(owner, name, NULL)
        if isinstance(found, types.BuiltinMethodType | types.MethodWrapperType):
            return Method(owner, name)
        if found is NULL or type(owner) is slice or is_data(found) or isinstance(found, type):
            return found
    refuse(f"`{name}` is an attribute that only Python can look up")


def _of_stand_in(owner: Any, name: str) -> Any:
    is_array = type(owner) is Array
    kinds = owner.types if is_array else types_of(owner)
    if not _agreed({hasattr(kind, name) for kind in kinds}):
        return NULL
    if name == "resize":
        refuse("`resize` needs the only reference to an array that owns its memory", 0)
    if name == "__array_namespace__" or callable(getattr(next(iter(kinds)), name)):
        return Method(owner, name)
    if is_array and owner.python_types and name in ("real", "imag"):
        return scalars.part(owner, name)
    if is_array and name == "device":
        return Device() if current().b.is_on_device else "cpu"
    if is_array and not isinstance(getattr(Array, name, None), property):
        refuse(f"an array's `{name}` has no rule")
    read = operator.attrgetter(name)
    return judging.apply(read, None, [owner], {})


def _of_module(module: types.ModuleType, name: str) -> Any:
    if is_library(module.__name__) and module.__name__.startswith(("numpy", "scipy")):
        getattr(module, name, None)  # these import their parts on first use
    found = current().outside.variable(vars(module), name)
    if type(module) is not types.ModuleType or (found is NULL and "__getattr__" in vars(module)):
        refuse(f"the module {module.__name__} has its own way to find `{name}`")
    return found


def _of_class(kind: type, name: str) -> Any:
    outside = current().outside
    found = outside.inherited(kind, name)
    is_plain = (type(kind) in _METACLASSES and not hasattr(type(kind), name)) or name in (
        "__new__",
        "__init__",
        "__setattr__",
    )
    if name == "__name__" or (type(kind) is enum.EnumType and name in kind.__members__):
        return outside.attribute(outside.constant(kind), name)
    if not is_plain or type(kind) not in _METACLASSES:
        refuse(f"`{kind.__name__}.{name}` is an attribute that only Python can look up")
    return found if found is NULL else _bound(found, None, kind)


def _of_base(proxy: Super, name: str) -> Any:
    owner = known(proxy.owner)
    kind = owner if isinstance(owner, type) else type_of(owner)
    outside, order = current().outside, kind.__mro__
    outside.script.require(
        outside.attribute(outside.constant(kind), "__mro__").slot, Test.IS, order
    )
    for base in order[order.index(proxy.kind) + 1 :]:
        found = outside.inherited(base, name)
        owns = outside.script.call(_owns, *map(outside.script.constant, (base, name)))
        outside.script.require(owns, Test.IS, name in vars(base))
        if name in vars(base):
            return _bound(found, None if owner is kind else proxy.owner, kind)
    return NULL


def _owns(kind: type, name: str) -> bool:
    return name in vars(kind)


def _bound(found: Outer, owner: Any, kind: type) -> Any:
    """What a class's attribute gives for an instance, or with None for the class itself."""
    outside, descriptor = current().outside, type(found.value)
    outside.script.require(found.slot, Test.HAS_TYPE, descriptor)
    if not hasattr(descriptor, "__get__"):
        return found
    if descriptor in (staticmethod, classmethod):
        function = outside.attribute(found, "__func__")
        return function if descriptor is staticmethod else Method(kind, function)
    if descriptor is property and owner is not None:
        return current().call(outside.attribute(found, "fget"), [owner], {})
    if descriptor in _BINDING[:-1] or hasattr(descriptor, "is_jitted"):
        return found if owner is None else Method(owner, found)
    refuse(f"a `{descriptor.__name__}` is an attribute that only Python can look up")


def _require_default(kind: type, name: str, *defaults: Any) -> None:
    found = current().outside.inherited(kind, name)
    if not any(found is each or (found is not NULL and known(found) is each) for each in defaults):
        refuse(f"`{kind.__name__}` has a `{name}` of its own")


_GETTERS = [
    vars(k)["__getattribute__"]
    for k in (object, tuple, types.SimpleNamespace, types.FunctionType, functools.partial)
    if "__getattribute__" in vars(k)
]
_SETTERS = [
    vars(k)["__setattr__"] for k in (object, types.SimpleNamespace) if "__setattr__" in vars(k)
]


def _of_instance(owner: Any, name: str) -> Any:
    outside, kind = current().outside, type_of(owner)
    _require_default(kind, "__getattribute__", *_GETTERS)
    shared = outside.inherited(kind, name)
    descriptor = None if shared is NULL else type(shared.value)
    if shared is not NULL:
        outside.script.require(shared.slot, Test.HAS_TYPE, descriptor)
    if descriptor is _FIELD and type(owner) is Instance:
        return owner.items[shared.value.__reduce__()[1][0]]  # type: ignore[index]
    if not hasattr(descriptor, "__set__") or descriptor in _STORED:
        own = _own(owner, name, descriptor in _STORED)
        if own is not NULL or descriptor in _STORED:
            return own
    if shared is NULL:
        _require_default(kind, "__getattr__", NULL)
        return NULL
    return _bound(shared, owner, kind)


def _own(owner: Any, name: str, is_slot: bool) -> Any:
    outside = current().outside
    box = owner.fields.get(name) if type(owner) is Instance else outside.assigned(owner, name)
    if box or type(owner) is Instance:
        return box.value if box else NULL
    if is_slot:
        _require_default(type(owner.value), "__getattr__", NULL)
        return outside.attribute(owner, name)
    if not type(owner.value).__dictoffset__:
        return NULL
    return outside.entry(outside.attribute(owner, "__dict__"), name, owner)


@models(setattr)
def _setattr(owner: Any, name: Any, value: Any) -> None:
    _require_default(type_of(owner), "__setattr__", *_SETTERS)
    _set_plainly(owner, name, value)


models(operations.set_attribute)(lambda owner, value, name: _setattr(owner, name, value))


@models(object.__setattr__)
def _set_plainly(owner: Any, name: Any, value: Any) -> None:
    outside, owner, name = current().outside, known(owner), _name(name)
    if type(owner) not in (Outer, Instance):
        refuse(f"`{name}` is an attribute that only Python can assign")
    kind = type_of(owner)
    shared = outside.inherited(kind, name)
    descriptor = None if shared is NULL else type(shared.value)
    if shared is not NULL:
        outside.script.require(shared.slot, Test.HAS_TYPE, descriptor)
    if descriptor is property:
        current().call(outside.attribute(shared, "fset"), [owner, value], {})
        return
    is_slot = descriptor is types.MemberDescriptorType and hasattr(
        shared.value.__objclass__, "__slots__"
    )
    if not is_slot and (hasattr(descriptor, "__set__") or not kind.__dictoffset__):
        refuse(f"`{name}` is an attribute that only Python can assign")
    if type(owner) is Instance:
        owner.fields.setdefault(name, Box(NULL, owner.born)).set(value)
    else:
        outside.assign(object.__setattr__, owner, name, value, lambda: _own(owner, name, is_slot))


def construct(kind: type, args: Any, keywords: dict[str, Any]) -> Any:
    outside = current().outside
    is_ours = (
        not is_library(kind.__module__) or dataclasses.is_dataclass(kind) or issubclass(kind, tuple)
    )
    if type(kind) not in _METACLASSES[:2] or not is_ours or inspect.isabstract(kind):
        refuse(f"`{kind.__name__}` is a class that only Python can make")
    new, initialize = (
        _bound(outside.inherited(kind, n), None, kind) for n in ("__new__", "__init__")
    )
    if known(new) is object.__new__ and known(initialize) is not object.__init__:
        made = _new(kind)
    else:
        made = current().call(new, [kind, *args], keywords)
    if type(made) is not Instance or made.kind is not kind:
        refuse(f"`{kind.__name__}` gives an object of another class")
    is_plain = known(initialize) is object.__init__
    if not is_plain and current().call(initialize, [made, *args], keywords) is not None:
        raise TypeError("__init__() should return None")
    return made


@models(object.__new__)
def _new(kind: Any) -> Instance:
    _require_default(known(kind), "__del__", NULL)
    object.__new__(known(kind))  # which raises for a class that has a C part
    return Instance(known(kind))


@models(tuple.__new__)
def _new_tuple(kind: Any, items: Any) -> Any:
    _require_default(known(kind), "__del__", NULL)
    items = current().call(tuple, [items], {})
    return items if known(kind) is tuple else Instance(known(kind), items)


models(object.__init__)(lambda owner: None)
models(super)(lambda kind, owner: Super(known(kind), owner))
models(operations.get_inherited)(
    lambda function, kind, owner, name: get_attribute(
        current().call(function, [kind, owner], {}), name
    )
)


@models(np.errstate)
def _errstate(**modes: Any) -> Quiet:
    np.errstate(**{name: known(mode) for name, mode in modes.items()})
    if not all(known(mode) in ("ignore", "warn") for mode in modes.values()):
        refuse("under `np.errstate`, only NumPy can tell when to raise")
    return Quiet(list(current().regions))


@models(operations.get_special)
def _get_special(manager: Any, name: str) -> Method:
    if type(manager) is not Quiet:
        refuse("`with` runs a manager's code")
    return Method(manager, name)


@models(operations.enter)
def _enter(manager: Any) -> tuple[Method, None]:
    end = _get_special(manager, "__exit__")
    manager.enter()
    return end, None


@models(operations.load_module)
def _load_module(level: int, names: Any, name: str) -> Any:
    outside = current().outside
    found = [outside.variable(sys.modules, each) for each in (name, name.partition(".")[0])]
    if level or any(each is NULL or each.value is None for each in found):
        refuse(f"`{name}` must be imported")
    return found[0 if names else 1]


models(operations.import_from)(get_attribute)
