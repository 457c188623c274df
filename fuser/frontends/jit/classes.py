"""Guards for a class that traced code uses.

Its methods run as they are, on real globals, so all that their code names is guarded by value.
"""

from __future__ import annotations

import types
from collections.abc import Hashable
from typing import Any

import numpy as np

from fuser.frontends.jit import bytecode, libraries
from fuser.frontends.jit.numbers import is_number
from fuser.frontends.jit.script import ABSENT, Action, Slot, Test, Writer
from fuser.runtime._native import Dispatcher


def _contents(array: Any) -> Hashable:
    return array.dtype, array.shape, array.tobytes()


class Freezer:
    def __init__(self, script: Writer) -> None:
        self._script = script
        self._done: set[Hashable] = set()
        self._may_run = False

    def freeze_class(self, kind: type, may_run: bool) -> None:
        """If its methods `may_run`, one that names a random draw or the like is refused."""
        self._may_run = may_run
        if (id(kind), (), may_run) not in self._done:
            self._freeze(kind, self._script.constant(kind), ())

    def _is_new(self, *key: Hashable) -> bool:
        count = len(self._done)
        self._done.add((*key, self._may_run))
        return len(self._done) > count

    def _freeze(self, value: Any, slot: Slot, names: tuple[str, ...]) -> None:
        """`names` are those in the code that reads `value`, and so the attributes it may use."""
        script = self._script
        if isinstance(value, np.ndarray):
            script.require(script.call(_contents, slot), Test.EQUALS, _contents(value))
        elif isinstance(value, set):
            script.require(slot, Test.EQUALS, value.copy())
        elif isinstance(value, list | tuple | dict):
            keys = list(value) if isinstance(value, dict) else range(len(value))
            script.require(slot, Test.HAS_LENGTH, len(value))
            for key in keys if self._is_new(id(value), names) else ():
                self._freeze(value[key], script.fetch(Action.ITEM, key, slot), names)
        else:
            script.require(slot, Test.EQUALS, value)
            is_plain = is_number(value) or isinstance(value, libraries.VALUES)
            if not is_plain and self._is_new(id(value), names):
                self._freeze_object(value, slot, names)

    def _freeze_object(self, value: Any, slot: Slot, names: tuple[str, ...]) -> None:
        if callable(value) and libraries.is_library(value) and not isinstance(value, Dispatcher):
            if self._may_run and (refusing := libraries.checked(value)) is not value:
                refusing()
            return
        if isinstance(value, type):
            bases = [base for base in value.__mro__ if not libraries.is_library(base)]
            names = tuple(name for base in bases for name in vars(base))
        elif not libraries.is_library(value) and not isinstance(value, types.ModuleType):
            names = (*names, *getattr(value, "__dict__", ()))
        # Of a library's objects, only a generator of random numbers is worth looking into.
        is_opaque = libraries.is_library(value) and not isinstance(
            value, types.ModuleType | types.SimpleNamespace
        )
        for name in () if is_opaque and not libraries.is_random(value) else names:
            if not name.startswith("__") and (found := getattr(value, name, ABSENT)) is not ABSENT:
                self._freeze(found, self._script.fetch(Action.ATTRIBUTE, name, slot), names)
        for function in bytecode.functions_of(value):
            if not libraries.is_library(function) and self._is_new(id(function)):
                self._freeze_reads(function)

    def _freeze_reads(self, function: types.FunctionType) -> None:
        names, variables = bytecode.names_in(function.__code__), function.__globals__
        for name in names:
            if name in variables:
                slot = self._script.emit(Action.GLOBAL, (variables, name))
                self._freeze(variables[name], slot, names)
        for cell in function.__closure__ or ():
            self._freeze(bytecode.contents(cell), self._script.fetch(Action.CELL, cell), names)
