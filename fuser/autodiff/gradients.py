"""The gradients that a sweep has gathered so far, for each value that it has yet to pass."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from fuser.autodiff import products, windows
from fuser.autodiff.draft import Draft
from fuser.autodiff.products import Product
from fuser.errors import InternalError
from fuser.ir.nodes import TensorView, Value


class Patch(NamedTuple):
    """A change to the part of a gradient that these views see. It only ever adds."""

    views: tuple[TensorView, ...]
    change: windows.Change


@dataclass(eq=False)
class Parts:
    terms: list[Product] = field(default_factory=list)
    patches: list[Patch] = field(default_factory=list)


class Gradients:
    def __init__(self, b: Draft, active: set[Value]) -> None:
        self.b, self.active = b, active
        self._parts: dict[Value, Parts] = {}

    def __contains__(self, value: Value) -> bool:
        return value in self._parts

    def pending(self) -> Iterable[Value]:
        return self._parts

    def add(self, value: Value, gradient: Product | Value) -> None:
        """It must stretch to the value's shape."""
        if value in self.active:
            term = gradient if isinstance(gradient, Product) else products.of(self.b, gradient)
            self._parts.setdefault(value, Parts()).terms.append(term)

    def patch(self, value: Value, patch: Patch) -> None:
        if value in self.active:
            self._parts.setdefault(value, Parts()).patches.append(patch)

    def take_parts(self, value: Value) -> Parts:
        return self._parts.pop(value, Parts())

    def take_product(self, value: Value) -> Product:
        if value in self._parts and not self._parts[value].patches:
            return products.total(self._parts.pop(value).terms)
        return products.of(self.b, self.take(value))

    def take_last(self, values: Iterable[Value]) -> list[TensorView]:
        """The gradients of these, which must be all that are left."""
        found = [*map(self.take, values)]
        if self._parts:
            raise InternalError(f"{self.b.where()}: a gradient was lost. This is a bug in fuser.")
        return found

    def take(self, value: Value) -> TensorView:
        """The whole gradient, in the value's shape. A scalar's has rank 0."""
        b, parts = self.b, self.take_parts(value)
        zero = b.constant(0, value.dtype.widened)
        gradient = b.fit(products.total(parts.terms).value if parts.terms else zero, value)
        if not parts.terms:
            b.masked.add(gradient)
        for views, change in parts.patches:
            gradient = windows.changed(b, gradient, views, change)
        return gradient
