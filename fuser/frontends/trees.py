"""Nested tuples, lists, dicts, named tuples and dataclasses. What they hold are their *leaves*."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any


class Trees:
    """Of real objects. The tracer has a subclass for its own."""

    def kind(self, value: Any) -> type:
        return type(value)

    def parts(self, value: Any) -> dict[Any, Any] | None:
        """None for a leaf."""
        kind = self.kind(value)
        if kind is type(None):
            return {}
        if kind in (tuple, list) or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
            return dict(enumerate(self._items(value)))
        if kind is dict:
            return self._entries(value)
        if dataclasses.is_dataclass(kind):
            return {each.name: self._field(value, each.name) for each in dataclasses.fields(kind)}
        return None

    def _items(self, value: Any) -> Iterable[Any]:
        return value  # type: ignore[no-any-return]

    def _entries(self, value: Any) -> dict[Any, Any]:
        return dict(value)

    def _field(self, value: Any, name: str) -> Any:
        return getattr(value, name)

    def _instance(self, kind: type, parts: dict[Any, Any]) -> Any:
        """No code of the class runs, since it may refuse a gradient as a value."""
        if issubclass(kind, tuple):
            return tuple.__new__(kind, parts.values())
        made: Any = object.__new__(kind)
        for name, part in parts.items():
            object.__setattr__(made, name, part)
        return made

    def _container(self, value: Any) -> Any:
        return value

    def map(self, change: Callable[[Any], Any], value: Any) -> Any:
        if (parts := self.parts(value)) is None:
            return change(value)
        kind, parts = self.kind(value), {key: self.map(change, p) for key, p in parts.items()}
        if kind in (tuple, list, dict):
            return self._container(parts if kind is dict else kind(parts.values()))
        return None if kind is type(None) else self._instance(kind, parts)

    def leaves(self, value: Any) -> list[Any]:
        parts = self.parts(value)
        return [value] if parts is None else [x for p in parts.values() for x in self.leaves(p)]

    def like(self, model: Any, leaves: Iterable[Any]) -> Any:
        rest = iter(leaves)
        return self.map(lambda _: next(rest), model)

    def matched(self, model: Any, value: Any) -> list[Any]:
        """What `value` has in the place of each leaf of `model`. None stands for many Nones."""
        if (ours := self.parts(model)) is None:
            return [value]
        theirs = dict.fromkeys(ours) if self.kind(value) is type(None) else self.parts(value)
        if theirs is None or theirs.keys() != ours.keys():
            raise TypeError(
                f"the cotangent has a {self.kind(value).__name__} where the function gave a "
                f"{self.kind(model).__name__} with the parts {[*ours]}"
            )
        return [leaf for key, part in ours.items() for leaf in self.matched(part, theirs[key])]


TREES = Trees()
