"""The gradients that a sweep has gathered so far, for each value that it has yet to pass."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fuser.autodiff import factored, windows
from fuser.autodiff.draft import Draft
from fuser.autodiff.factored import Factored
from fuser.errors import InternalError
from fuser.ir.nodes import Given, TensorView, Value


class Patch(NamedTuple):
    """A change to the part of a gradient that these views see. It only ever adds."""

    views: tuple[TensorView, ...]
    change: windows.Change

    @staticmethod
    def adding(view: TensorView, g: Factored) -> Patch:
        value = g.b.fit(g.value, view)
        return Patch((view,), lambda old: g.b.pointwise("add", old, value))


def spread(view: TensorView, g: Factored) -> Factored:
    """The gradient of the view's operand. A constant stays outside, where terms can share it."""
    bare = g.b.fit(replace(g, coefficient=1.0).value, view)
    return factored.of(g.b, windows.transposed(g.b, view, bare)) * g.coefficient


@dataclass(eq=False)
class Gathered:
    terms: list[Factored] = field(default_factory=list)
    patches: list[Patch] = field(default_factory=list)
    # The gradients of large slices.
    windows: list[tuple[TensorView, Factored]] = field(default_factory=list)


class Gradients:
    def __init__(self, b: Draft, active: set[Value]) -> None:
        self.b, self.active = b, active
        self._parts: dict[Value, Gathered] = {}

    def __contains__(self, value: Value) -> bool:
        return value in self._parts

    def pending(self) -> Iterable[Value]:
        return self._parts

    def add(self, value: Value, gradient: Factored | Value) -> None:
        """It must stretch to the value's shape."""
        if value in self.active:
            term = gradient if isinstance(gradient, Factored) else factored.of(self.b, gradient)
            self._parts.setdefault(value, Gathered()).terms.append(term)

    def patch(self, value: Value, patch: Patch) -> None:
        if value in self.active:
            self._parts.setdefault(value, Gathered()).patches.append(patch)

    def add_window(self, value: Value, view: TensorView, gradient: Factored) -> None:
        if value in self.active:
            self._parts.setdefault(value, Gathered()).windows.append((view, gradient))

    def take_parts(self, value: Value) -> Gathered:
        """One window is added in place to what is in memory. Several are summed in one pass."""
        parts = self._parts.pop(value, Gathered())
        factors = [factor.value for term in parts.terms for factor in term.factors]
        is_stored = len(factors) == 1 and isinstance(getattr(factors[0], "op", None), Given)
        if is_stored and len(parts.windows) == 1:
            return Gathered(parts.terms, [*parts.patches, Patch.adding(*parts.windows[0])])
        return Gathered([*parts.terms, *(spread(*each) for each in parts.windows)], parts.patches)

    def take_product(self, value: Value) -> Factored:
        parts = self.take_parts(value)
        if parts.terms and not parts.patches:
            return factored.total(parts.terms)
        return factored.of(self.b, self._joined(value, parts))

    def take_last(self, values: Iterable[Value]) -> list[TensorView]:
        """The gradients of these, which must be all that are left."""
        found = [*map(self.take, values)]
        if self._parts:
            raise InternalError(f"{self.b.where()}: a gradient was lost. This is a bug in fuser.")
        return found

    def take(self, value: Value) -> TensorView:
        """The whole gradient, in the value's shape. A scalar's has rank 0."""
        return self._joined(value, self.take_parts(value))

    def _joined(self, value: Value, parts: Gathered) -> TensorView:
        b = self.b
        zero = b.constant(0, value.dtype.widened)
        gradient = b.fit(factored.total(parts.terms).value if parts.terms else zero, value)
        if not parts.terms:
            b.masked.add(gradient)
        for views, change in parts.patches:
            gradient = windows.changed(b, gradient, views, change)
        return gradient
