"""Which of our functions stands for which of NumPy's or Python's."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

# Reached through NumPy's protocols, or through a stand-in's operators.
IMPLEMENTATIONS: dict[object, Callable[..., Any]] = {}
# No protocol reaches these, so traced code gets ours when it looks up the name. Keyed by `id`,
# since what it looks up may not be hashable.
_REPLACEMENTS: dict[int, Any] = {}
# The same for `scipy.special`, by name, since only traced code imports it.
_SPECIAL: dict[str, Callable[..., Any]] = {}


def implements(*originals: object) -> Callable[[F], F]:
    def register(function: F) -> F:
        IMPLEMENTATIONS.update(dict.fromkeys(originals, function))
        return function

    return register


def replaces(*originals: object) -> Callable[[T], T]:
    def register(function: T) -> T:
        _REPLACEMENTS.update(dict.fromkeys(map(id, originals), function))
        return function

    return register


def replaces_special(function: F) -> F:
    _SPECIAL[function.__name__] = function
    return function


def is_special(function: Any) -> bool:
    return getattr(sys.modules.get("scipy.special"), function.__name__, None) is function


def replaced(value: Any) -> Any:
    """Our function in place of this one, or else the value itself."""
    if type(value) is types.FunctionType and is_special(value):
        return _SPECIAL.get(value.__name__, value)
    return _REPLACEMENTS.get(id(value), value)
