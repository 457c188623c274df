"""Which of our functions stands for which of NumPy's or Python's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

# Reached through NumPy's protocols, or through a stand-in's operators.
IMPLEMENTATIONS: dict[object, Callable[..., Any]] = {}
# No protocol reaches these, so traced code gets ours when it looks up the name. Keyed by `id`,
# since what it looks up may not be hashable.
REPLACEMENTS: dict[int, Callable[..., Any]] = {}


def implements(*originals: object) -> Callable[[F], F]:
    def register(function: F) -> F:
        IMPLEMENTATIONS.update(dict.fromkeys(originals, function))
        return function

    return register


def replaces(*originals: object) -> Callable[[F], F]:
    def register(function: F) -> F:
        REPLACEMENTS.update(dict.fromkeys(map(id, originals), function))
        return function

    return register
