"""Which of our functions stands for which of NumPy's or Python's."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

# Rules, which take stand-ins, constants, and lists and tuples of those. Those under a string are
# how the stand-ins reach the rules, which import them.
IMPLEMENTATIONS: dict[object, Callable[..., Any]] = {}
# Models of Python's own functions, which take whatever the traced code has.
MODELS: dict[object, Callable[..., Any]] = {}
# Rules for `scipy.special`, by name, since only traced code imports it.
_SPECIAL: dict[str, Callable[..., Any]] = {}


def _registrar(table: dict[object, Callable[..., Any]], originals: Any) -> Callable[[F], F]:
    def register(function: F) -> F:
        table.update(dict.fromkeys(originals, function))
        return function

    return register


def implements(*originals: object) -> Callable[[F], F]:
    return _registrar(IMPLEMENTATIONS, originals)


def models(*originals: object) -> Callable[[F], F]:
    return _registrar(MODELS, originals)


def implements_special(function: F) -> F:
    _SPECIAL[function.__name__] = function
    return function


def is_special(function: Any) -> bool:
    return getattr(sys.modules.get("scipy.special"), function.__name__, None) is function


def special_rule(function: Any) -> Callable[..., Any] | None:
    return _SPECIAL.get(function.__name__) if is_special(function) else None
