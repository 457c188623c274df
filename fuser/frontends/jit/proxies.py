"""Stand-ins for a module's globals, and for modules and objects. Each notes what is read of it."""

from __future__ import annotations

import builtins
import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fuser.frontends.jit import libraries
from fuser.frontends.jit.script import ABSENT, Action, Slot, Test
from fuser.frontends.jit.trace import refuse
from fuser.runtime._native import Dispatcher

if TYPE_CHECKING:
    from fuser.frontends.jit.outside import Outside, Path


class Namespace(dict[str, Any]):
    """Globals. A `global` statement's assignments land in the dictionary itself."""

    def __init__(self, outside: Outside, real: dict[str, Any]) -> None:
        self.real, self._outside = real, outside
        self.read: dict[str, Any] = {}
        own = vars(builtins) | {"__import__": outside.import_module}
        names = ("__name__", "__package__", "__spec__")
        super().__init__({name: real.get(name) for name in names}, __builtins__=own)
        self.initial = set(self)

    def __missing__(self, name: str) -> Any:
        value = self.lookup(name)
        if value is ABSENT:
            value = libraries.checked(vars(builtins)[name])
        if value is super:
            return self._outside.super
        return self._outside.for_use(value, sys._getframe(1))

    def lookup(self, name: str) -> Any:
        if name in self:
            return self[name]
        if name not in self.read:
            slot = self._outside.global_slot(self.real, name)
            value = self.real.get(name, ABSENT)
            if isinstance(value, type) and not libraries.is_library(value):
                self._outside.script.require(slot, Test.IS, value)  # `for_use` guards the rest
                self.read[name] = value
            else:
                self.read[name] = self._outside.stand_in(value, slot, (id(self.real), name))
        return self.read[name]


class Source:
    """The object behind a proxy."""

    def __init__(self, outside: Outside, value: Any, slot: Slot, path: Path) -> None:
        self.outside, self.value, self.slot, self.path = outside, value, slot, path
        self.read: dict[str, Any] = {}
        self.assigned: dict[str, Any] = {}

    def attribute(self, proxy: Proxy, name: str) -> Any:
        outside, value = self.outside, self.value
        if name in self.assigned:
            return self.assigned[name]
        if isinstance(value, types.ModuleType):
            return self._of_module(name)
        declared = inspect.getattr_static(value, name, None)
        if name not in getattr(value, "__dict__", ()) and isinstance(declared, _METHODS):
            return self.method(proxy, type(value), name, declared)
        if name == "__dict__":
            refuse("fuser.jit cannot follow an object's __dict__. Name the attributes.")
        if name not in self.read:
            if not hasattr(value, name):
                script = outside.script
                script.require(
                    script.call(hasattr, self.slot, script.constant(name)), Test.IS, False
                )
            found = getattr(value, name)
            self.read[name] = outside.part(Action.ATTRIBUTE, name, found, self.slot, self.path)
        return self.read[name]

    def _of_module(self, name: str) -> Any:
        found = getattr(self.value, name)  # may import it
        if libraries.is_library(self.value) and (
            callable(found)
            or type(found) is float
            or type(found).__module__.startswith("numpy.lib")
        ):
            return libraries.checked(found, self.value.__name__)
        if name in vars(self.value):
            return self.outside.namespace(vars(self.value)).lookup(name)
        return self.outside.part(Action.ATTRIBUTE, name, found, self.slot, self.path)

    def method(self, proxy: Proxy, kind: type, name: str, declared: Any) -> Any:
        outside = self.outside
        if isinstance(declared, types.FunctionType | Dispatcher):
            function = outside.part(Action.ATTRIBUTE, name, declared, self._kind(kind), (id(kind),))
            return types.MethodType(function, proxy)
        getter = declared.fget if isinstance(declared, property) else declared.func
        return outside.stand_in(getter, outside.script.constant(getter), ())(proxy)

    def _kind(self, kind: type) -> Slot:
        return self.outside.script.constant(kind)

    def after(self, kind: type, proxy: Proxy) -> Any:
        """What `super(kind, proxy)` is."""
        bases = type(self.value).__mro__
        source = self

        class Super:
            def __getattribute__(self, name: str) -> Any:
                for base in bases[bases.index(kind) + 1 :]:
                    if isinstance(declared := vars(base).get(name), _METHODS):
                        return source.method(proxy, base, name, declared)
                refuse(f"fuser.jit cannot follow super().{name}. Read it from the class.")

        return Super()

    def assign(self, proxy: Proxy, name: str, value: Any) -> None:
        declared = inspect.getattr_static(type(self.value), name, None)
        if isinstance(self.value, types.ModuleType):
            self.outside.namespace(vars(self.value))[name] = value
        elif isinstance(declared, property) and declared.fset:
            slot = self.outside.script.constant(declared.fset)
            self.outside.stand_in(declared.fset, slot, ())(proxy, value)
        else:
            self.assigned[name] = value

    def special(self, proxy: Proxy, name: str, *args: Any, **options: Any) -> Any:
        declared = inspect.getattr_static(type(self.value), name, None)
        if isinstance(declared, _METHODS) and not libraries.is_library(declared):
            return self.method(proxy, type(self.value), name, declared)(*args, **options)
        if name == "__bool__" and declared is None:
            return not hasattr(type(self.value), "__len__") or self.special(proxy, "__len__") > 0
        if declared is vars(object).get(name, ABSENT) and name in ("__eq__", "__hash__"):
            self.outside.script.require(self.slot, Test.IS, self.value)
            return declared(proxy, *args)
        refuse(
            f"fuser.jit cannot follow `{name}` of a {type(self.value).__name__}. Pass arrays, "
            "numbers, tuples, lists, dicts, or objects that have those as attributes."
        )


_METHODS = (types.FunctionType, Dispatcher, property, functools.cached_property)
_SPECIAL = (
    "call getitem setitem len iter contains bool eq hash enter exit neg array add radd sub rsub "
    "mul rmul truediv rtruediv matmul rmatmul"
)


class Proxy:
    __slots__ = ("source",)

    def __getattribute__(self, name: str) -> Any:
        source = source_of(self)
        if name == "__class__":
            source.outside.note_class(type(source.value))
            return type(source.value)
        return source.outside.for_use(source.attribute(self, name), sys._getframe(1))

    def __setattr__(self, name: str, value: Any) -> None:
        source_of(self).assign(self, name, value)


def source_of(proxy: Proxy) -> Source:
    source: Source = object.__getattribute__(proxy, "source")
    return source


def proxy_of(outside: Outside, value: Any, slot: Slot, path: Path) -> Proxy:
    proxy = Proxy()
    object.__setattr__(proxy, "source", Source(outside, value, slot, path))
    return proxy


def _special(name: str) -> Callable[..., Any]:
    return lambda self, *args, **options: source_of(self).special(self, name, *args, **options)


for _name in _SPECIAL.split():
    setattr(Proxy, f"__{_name}__", _special(f"__{_name}__"))
