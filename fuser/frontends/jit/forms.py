"""The form that a variable keeps through a loop, or has after a branch.

A form splits a value into parts that the IR can pass on, and makes a value of such parts again.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fuser.dtypes import DataType
from fuser.frontends.jit import arrays
from fuser.frontends.jit.arrays import Array, Order, is_scalar, types_of
from fuser.frontends.jit.cpython.instructions import NULL
from fuser.frontends.jit.memory import Memory
from fuser.frontends.jit.models.containers import items_of
from fuser.frontends.jit.models.objects import type_of
from fuser.frontends.jit.numbers import from_size
from fuser.frontends.jit.rules import scalars
from fuser.frontends.jit.rules.ufuncs import as_tensor
from fuser.frontends.jit.trace import current
from fuser.frontends.jit.values import (
    Cursor,
    Instance,
    Method,
    Outer,
    Unknown,
    Virtual,
    is_data,
    is_real,
)
from fuser.ir import control, views
from fuser.ir.nodes import TensorView, Value
from fuser.ir.scalars import ONE, ZERO, Scalar, variables_of

# In the place of a value that nothing will read.
ANY: Any = object()


class Form:
    def parts(self, value: Any) -> list[Value]:
        return []

    def build(self, parts: Iterator[Value], made: list[Memory]) -> Any:
        """Adds the memory of each array that it makes to `made`."""
        raise NotImplementedError

    def memories(self, value: Any) -> list[Memory | None]:
        """For each array that `build` makes, that of this value."""
        return []

    def leaves(self) -> list[Form]:
        return [self]


@dataclass(frozen=True, eq=False)
class Fixed(Form):
    value: Any

    def build(self, parts: Iterator[Value], made: list[Memory]) -> Any:
        return self.value


@dataclass(frozen=True)
class Mixed(Form):
    """None will do. `what` says of which things."""

    what: str = field(compare=False)

    def build(self, parts: Iterator[Value], made: list[Memory]) -> Any:
        return Unknown(
            f"a variable is {self.what}, depending on data or on the turn of a loop. "
            "Give it one type, and keep numbers and arrays in variables or tuples"
        )


@dataclass(frozen=True)
class Numeric(Form):
    types: frozenset[type]
    dtype: DataType
    bound: int = field(compare=False)

    def parts(self, value: Any) -> list[Value]:
        b = current().b
        held = b.constant(0, self.dtype) if value is ANY else scalars.held_as(value, self.dtype)
        tag = [ZERO if value is ANY else scalars.tag_of(value)] * (len(self.types) > 1)
        return [held if control.fits_scalar(self.dtype) else as_tensor(held), *tag]

    def build(self, parts: Iterator[Value], made: list[Memory]) -> Any:
        held, tag = next(parts), next(parts) if len(self.types) > 1 else None
        assert not isinstance(tag, TensorView)
        return arrays.scalar(held, self.types, tag, self.bound)


@dataclass(frozen=True)
class Shaped(Form):
    dtype: DataType
    # None where the size is not the same throughout.
    shape: tuple[Scalar | None, ...]
    order: Order
    is_dense: bool
    is_writable: bool

    def parts(self, value: Any) -> list[Value]:
        b = current().b
        if value is ANY:
            return [views.full(b, [size or ZERO for size in self.shape], 0, self.dtype)]
        return [views.expand(b, value.read(), self.shape)]

    def build(self, parts: Iterator[Value], made: list[Memory]) -> Any:
        array = Array(as_tensor(next(parts)), self.order)
        array.is_dense, array.is_writable = self.is_dense, self.is_writable
        made.append(array.memory)
        return array

    def memories(self, value: Any) -> list[Memory | None]:
        return [None if value is ANY else value.memory]


@dataclass(frozen=True)
class Tupled(Form):
    items: tuple[Form, ...]
    kind: type = tuple

    def pairs(self, value: Any) -> Iterator[tuple[Form, Any]]:
        values = [ANY] * len(self.items) if value is ANY else map(resolved, _items(value))
        return zip(self.items, values, strict=True)

    def parts(self, value: Any) -> list[Value]:
        return [part for form, item in self.pairs(value) for part in form.parts(item)]

    def build(self, parts: Iterator[Value], made: list[Memory]) -> Any:
        items = tuple(form.build(parts, made) for form in self.items)
        return items if self.kind is tuple else Instance(self.kind, items)

    def memories(self, value: Any) -> list[Memory | None]:
        return [memory for form, item in self.pairs(value) for memory in form.memories(item)]

    def leaves(self) -> list[Form]:
        return [leaf for form in self.items for leaf in form.leaves()]


def _items(value: Any) -> Any:
    """Those of a tuple or a named tuple. None for anything else."""
    if type(value) not in (tuple, Instance, Outer) or type(getattr(value, "value", ())) in (
        str,
        bytes,
    ):
        return None
    kind = type_of(value)
    return items_of(value) if issubclass(kind, tuple) and not kind.__dictoffset__ else None


def resolved(value: Any) -> Any:
    """Like `known`, but it assumes no more of an object than a form needs."""
    is_candidate = type(value) is Outer and not isinstance(value.value, str | bytes)
    return current().outside.known(value) if is_candidate else value


def resolved_array(value: Any) -> Array | None:
    """The array that it is, if that has been used."""
    held = current().outside.used(value) if type(value) is Outer else value
    return held if type(held) is Array and not held.is_scalar else None


def form_of(value: Any, start: int | None = None) -> Form:
    """With the `start` of the region that it comes from, the form holds outside of that."""
    if type(value) is Unknown:
        return Mixed("of several kinds")
    if is_scalar(value):
        types = types_of(value)
        dtype = scalars.holder(types)
        assert dtype is not None
        return Numeric(types, dtype, scalars.bound_of(value) if int in types else 0)
    if type(value) is Array:
        shape = tuple(None if start and variables_of(n) else n for n in value.extents)
        return Shaped(value.read().dtype, shape, value.order, value.is_dense, value.is_writable)
    if (items := _items(value)) is not None:
        return Tupled(tuple(form_of(resolved(item), start) for item in items), type_of(value))
    return (
        Fixed(value)
        if start is None or is_older(value, start)
        else Mixed(f"a new {_words(Fixed(value))}")
    )


def is_older(value: Any, start: int) -> bool:
    """Whether it holds nothing that was computed from this moment on."""
    if type(value) is Cursor:
        return value.items.born < start
    if type(value) is Method and type(value.function) is str and not isinstance(value.owner, Array):
        return isinstance(value.owner, Virtual) or is_older(value.owner, start)
    if isinstance(value, Virtual):
        return value.born < start
    if type(value) in (list, dict):
        return current().outside.birth(value) < start
    return type(value) is Outer or is_real(value)


def are_one(ours: Any, theirs: Any) -> bool:
    if type(ours) is Outer and type(theirs) is Outer:
        return ours.slot == theirs.slot
    return ours is theirs or (
        is_data(ours) and type(ours) is type(theirs) and repr(ours) == repr(theirs)
    )


def join(ours: Form, theirs: Form) -> Form:
    """A form that serves for both. It is `ours` itself if that does."""
    if isinstance(ours, Fixed) and isinstance(theirs, Fixed):
        x, y = ours.value, theirs.value
        if type(x) is Cursor and type(y) is Cursor and x.items is y.items:
            # Only the one that has come further can go on.
            return ours if x.position >= y.position else theirs
        if are_one(x, y):
            return ours
    if isinstance(ours, Numeric) and isinstance(theirs, Numeric):
        types = ours.types | theirs.types
        if dtype := scalars.holder(types):
            return Numeric(types, dtype, max(ours.bound, theirs.bound))
    if (
        isinstance(ours, Tupled)
        and isinstance(theirs, Tupled)
        and _words(ours) == _words(theirs)
        and ours.kind is theirs.kind
    ):
        return Tupled(tuple(map(join, ours.items, theirs.items)), ours.kind)
    if isinstance(ours, Shaped) and isinstance(theirs, Shaped) and _words(ours) == _words(theirs):
        return replace(
            ours,
            shape=tuple(map(_common_size, ours.shape, theirs.shape)),
            is_dense=ours.is_dense and theirs.is_dense and ours.order == theirs.order,
            is_writable=ours.is_writable and theirs.is_writable,
        )
    if isinstance(ours, Mixed) or isinstance(theirs, Mixed):
        return ours if isinstance(ours, Mixed) else theirs
    return Mixed(f"{_words(ours)} or {_words(theirs)}")


def _common_size(ours: Scalar | None, theirs: Scalar | None) -> Scalar | None:
    """Sizes that are equal in this call are taken to be in all, under a guard."""
    if ours is theirs or ours is None or theirs is None:
        return ours and theirs
    if variables_of(ours) or variables_of(theirs):
        return None
    is_equal = from_size(ours) == from_size(theirs)
    return (theirs if theirs is ONE else ours) if is_equal else None


def _words(form: Form) -> str:
    if isinstance(form, Numeric):
        return f"a number of type {max(form.types, key=arrays.type_code).__name__}"
    if isinstance(form, Shaped):
        # Whether a reshape is a view depends on the order.
        order = [dim for dim in form.order if form.shape[dim] is not ONE]
        is_plain = order == sorted(order) or current().is_whole
        layout = "" if is_plain else f", with its axes in the order {order}"
        return f"an array of {form.dtype.value} and rank {len(form.shape)}{layout}"
    if isinstance(form, Tupled):
        return f"a {form.kind.__qualname__} of {len(form.items)} items"
    assert isinstance(form, Fixed)
    if type(form.value) is Instance:
        return f"one {form.value.kind.__name__}"
    held = form.value.value if type(form.value) is Outer else form.value
    return "unbound" if held is NULL else "None" if held is None else f"one {type(held).__name__}"


def sharing(sources: Sequence[Memory | None]) -> set[tuple[int, int | Memory]]:
    """For each of these by number: the memories that it may be, and the others that may be it."""
    pairs: set[tuple[int, int | Memory]] = set()
    present = [(number, source) for number, source in enumerate(sources) if source]
    for number, source in present:
        pairs.update((number, alias) for alias in source.aliases)
    for (first, ours), (second, theirs) in itertools.combinations(present, 2):
        if ours is theirs or theirs in ours.twins:
            pairs.add((first, second))
    return pairs


def link(made: Sequence[Memory], pairs: set[tuple[int, int | Memory]]) -> None:
    for number, other in pairs:
        made[number].link(made[other] if isinstance(other, int) else other)
