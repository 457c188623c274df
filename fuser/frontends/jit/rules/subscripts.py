"""Reading and assigning by index: slices give views, and integer arrays gather or scatter."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fuser.frontends.jit import arrays
from fuser.frontends.jit.arrays import Array, as_array
from fuser.frontends.jit.numbers import Number, as_size, example, is_number, on_host
from fuser.frontends.jit.registry import implements
from fuser.frontends.jit.rules.selections import CAUSE, Selection
from fuser.frontends.jit.rules.ufuncs import (
    as_tensor,
    convert,
    op,
    operand,
    require_within,
    result_type,
)
from fuser.frontends.jit.trace import current, refuse
from fuser.frontends.jit.windows import WHOLE, NewAxes, Position, Subscript
from fuser.ir import lookups, sizes, views
from fuser.ir.nodes import TensorView
from fuser.ir.reshape import reshape
from fuser.ir.scalars import ONE, ZERO, Scalar
from fuser.ir.views import Range

_INVALID = (
    "only integers, slices (`:`), ellipsis (`...`), numpy.newaxis (`None`) and integer or "
    "boolean arrays are valid indices"
)


def _is_mask(entry: Any) -> bool:
    return type(entry) is Array and entry.dtype == np.bool_


def _entry(given: Any) -> Any:
    if given is None or given is ... or type(given) is slice:
        return given
    if is_number(given) and isinstance(example(given), int | np.integer):
        return as_array(given) if type(example(given)) is bool else given
    if type(given) is Array and given.is_scalar and not given.types.isdisjoint((bool, float)):
        refuse("an index may be a `bool` or a `float`")
    if type(given) in (list, tuple) and not given:
        return as_array(np.zeros(0, np.int64))
    array = as_array(given)
    if array.dtype.kind not in "biu":
        raise IndexError(_INVALID)
    return array


def _entries(x: Array, key: Any, is_read: bool = False) -> list[Any]:
    """The key's entries, with slices for the axes that it leaves out after any ellipsis."""
    entries = [_entry(each) for each in (key if isinstance(key, tuple) else (key,))]
    used = sum(e.ndim if _is_mask(e) else e is not None and e is not ... for e in entries)
    if used > x.ndim:
        raise IndexError(f"too many indices: the array has {x.ndim} axes, but {used} were indexed")
    ellipses = [number + 1 for number, entry in enumerate(entries) if entry is ...]
    if len(ellipses) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    at = ellipses[0] if ellipses else len(entries)
    entries = entries[:at] + [slice(None)] * (x.ndim - used) + entries[at:]
    computed = [entry for entry in entries if type(entry) is Array]
    if not all(entry.is_scalar and entry.dtype.kind in "iu" for entry in computed):
        return entries
    # One element, outside any loop, is looked up by the kernel that needs it.
    if (
        is_read
        and not current().b.has_flow
        and len(entries) == x.ndim == len(computed) + sum(map(is_number, entries))
    ):
        return entries
    return [Position(as_size(e), None) if type(e) is Array else e for e in entries]


def _range(bounds: slice) -> Range:
    start, stop = (None if v is None else as_size(v) for v in (bounds.start, bounds.stop))
    step: Any = 1 if bounds.step is None else bounds.step
    if type(step) is not Array and (step <= 0 or type(step) is not Number):
        step = int(operator.index(step))
    step = as_size(step)
    return Range(None if start is ZERO and step is ONE else start, stop, step)


def _position(index: Any) -> Position:
    if type(index) is Position:
        return index
    return Position(as_size(index), None if type(index) is Number else int(index))


def _basic(x: Array, entries: list[Any]) -> Array:
    entries = [entry for entry in entries if entry is not ...]
    step = Subscript(
        tuple(_range(e) if type(e) is slice else _position(e) for e in entries if e is not None)
    )
    kept = [dim for dim, entry in enumerate(step.entries) if isinstance(entry, Range)]
    if step.ranges or step.positions:
        # Dense still if memory is cut only along its outermost axes.
        inner = [step.entries[dim] for dim in x.wide_order]
        while inner and isinstance(inner[0], Position):
            del inner[0]
        is_dense = all(e == WHOLE for e in inner[1:]) and all(e[-1] is ONE for e in inner[:1])
        order = tuple(kept.index(dim) for dim in x.order if dim in kept)
        x = x.through(step, order, x.is_dense and is_dense)
    else:
        x = x.alias()
    remaining = [entry for entry in entries if entry is None or type(entry) is slice]
    return with_new_axes(x, [dim for dim, entry in enumerate(remaining) if entry is None])


def with_new_axes(x: Array, dims: list[int]) -> Array:
    if not dims:
        return x
    old = [dim for dim in range(x.ndim + len(dims)) if dim not in dims]
    places = iter(old[dim] for dim in x.order)
    order = tuple(dim if dim in dims else next(places) for dim in range(x.ndim + len(dims)))
    return x.through(NewAxes(tuple(dims)), order, x.is_dense)


def _without_masks(x: Array, entries: list[Any]) -> list[Any]:
    if any(map(_is_mask, entries)):
        refuse(CAUSE)
    return entries


def _check_mask(x: Array, first: int, mask: Array) -> None:
    for dim, theirs in enumerate(mask.extents, first):
        message = f"the mask has size {{0}} on axis {dim}, but the array has {{1}}."
        current().b.check(sizes.equal(theirs, x.extents[dim]), message, theirs, x.extents[dim])


class _Lookup(NamedTuple):
    """Integer-array indexing as a lookup along one axis."""

    # The indexed axes are `dim` and the `width - 1` after it.
    source: Array
    dim: int
    width: int
    positions: TensorView

    def merged(self) -> TensorView:
        shape, end = self.source.extents, self.dim + self.width
        whole = sizes.product(shape[self.dim : end])
        return reshape(current().b, self.source.read(), [*shape[: self.dim], whole, *shape[end:]])

    def taken(self) -> TensorView:
        return lookups.take(current().b, self.merged(), self.positions, self.dim, "indexing", True)


def _wrapped(index: Any, size: Scalar) -> Any:
    position = convert(index, np.int64)
    if as_array(index).dtype.kind == "u":
        return position
    return op("where", op("lt", position, 0), op("add", position, size), position)


def _lookup(x: Array, entries: list[Any]) -> _Lookup:
    places = [n for n, e in enumerate(entries) if type(e) is Array or is_number(e)]
    view = _basic(x, [slice(None) if n in places else e for n, e in enumerate(entries)])
    dims = [n - sum(e is ... for e in entries[:n]) for n in places]
    first = dims[0]
    if places[-1] - places[0] >= len(places):
        first = 0
        view = as_array(np.transpose(view, dims + [d for d in range(view.ndim) if d not in dims]))
    extents = view.extents[first : first + len(dims)]
    index, *others = (_wrapped(entries[n], size) for n, size in zip(places, extents, strict=True))
    for position, size in zip(others, extents[1:], strict=True):
        # An index that is out of range on one axis must not land on another row.
        valid = op("logical_and", op("ge", position, 0), op("lt", position, size))
        index = op("where", valid, op("add", op("mul", index, size), position), -1)
    return _Lookup(view, first, len(dims), as_tensor(index))


def _under_mask(x: Array, entries: list[Any]) -> tuple[Array, TensorView] | None:
    """The view that a mask picks from and the mask, if that leads the key and is its one array."""
    mask, *rest = entries or [None]
    if not _is_mask(mask) or not mask.ndim or Array in map(type, rest):
        return None
    _check_mask(x, 0, mask)
    return _basic(x, [slice(None)] * mask.ndim + rest), mask.read()


@implements(operator.getitem)
def _getitem(x: Array, key: Any) -> Any:
    if not x.types.isdisjoint((bool, int, float, complex)):
        raise TypeError("a number is not subscriptable")
    entries = _entries(x, key, is_read=True)
    if masked := _under_mask(x, entries):
        view, mask = masked
        return Selection(Array(view.read(), view.order), mask)
    entries = _without_masks(x, entries)
    if any(type(entry) is Array for entry in entries):
        found = _lookup(x, entries)
        array = arrays.result(found.taken())
        array.is_dense = found.dim == 0 and found.source.is_row_major
        return array
    view = _basic(arrays.Array(x.read()) if x.is_scalar else x, entries)
    if view.ndim or any(entry is ... for entry in entries):
        return view
    return arrays.result(view.read())


def _is_complex(value: Any) -> bool:
    held = example(value if type(value) is Selection else operand(value))
    return isinstance(held, complex) or getattr(held, "dtype", np.dtype(int)).kind == "c"


@implements(operator.setitem)
def _setitem(x: Array, key: Any, value: Any) -> None:
    if x.is_scalar:
        raise TypeError(f"'numpy.{x.dtype}' object does not support item assignment")
    if type(value) is Array and value.is_scalar and x.dtype.kind in "iu":
        require_within(value, x.dtype)
    elif is_number(value) and x.dtype.kind in "iu":
        value = on_host(int, value)
    if x.dtype.kind != "c" and _is_complex(value):
        refuse("complex numbers are stored in an array that is not complex")
    entries = _entries(x, key)
    if type(value) is Selection:
        view, chosen = _under_mask(x, entries) or value.refuse()
        if not value.lines_up(chosen, view.ndim - chosen.ndim + 1):
            value.refuse()
        view.write(op("where", value.chosen(), convert(value.values, x.dtype), view.read()))
        return
    special = [n for n, entry in enumerate(entries) if type(entry) is Array]
    if not special:
        view = _basic(x, entries)
        if not view.ndim and not any(e is ... for e in entries) and np.ndim(example(value)):
            refuse("one element is assigned an array")
        # `x[i] += y` ends by assigning the view to itself. A first write finds what is read-only.
        is_same = type(value) is Array and (value.memory, value.window) == (x.memory, view.window)
        if not (is_same and view.is_writable and x.memory.first_write is not None):
            view.write(as_tensor(convert(value, x.dtype)))
        return
    stored = as_tensor(convert(value, x.dtype))
    if len(special) == 1 and _is_mask(mask := entries[special[0]]):
        before, after = entries[: special[0]], entries[special[0] + 1 :]
        later = sum(entry is None or type(entry) is slice for entry in after)
        if stored.ndim <= (0 if any(map(is_number, entries)) else later):
            view = _basic(x, before + [slice(None)] * mask.ndim + after)
            _check_mask(view, view.ndim - later - mask.ndim, mask)
            chosen = views.unsqueeze(current().b, mask.read(), range(-later, 0))
            view.write(op("where", chosen, stored, view.read()))
            return
    _scatter(x, entries, stored, accumulate=False)


def _scatter(x: Array, entries: list[Any], values: TensorView, accumulate: bool) -> None:
    b = current().b
    found = _lookup(x, _without_masks(x, entries))
    base, index, dim = found.merged(), found.positions, found.dim
    before, after = base.shape[:dim], base.shape[dim + 1 :]
    shape = [*before, *index.shape, *after]
    flat = [*before, sizes.product(index.shape), *after]
    if values.ndim > len(shape):
        values = views.squeeze(b, values, range(values.ndim - len(shape)), "assignment")
    index = views.unsqueeze(b, index, [*range(dim), *range(-len(after), 0)])
    index, values = (
        reshape(b, views.expand(b, t, shape, "assignment"), flat) for t in (index, values)
    )
    new = lookups.scatter(b, base, index, values, dim, accumulate, "assignment")
    found.source.write(reshape(b, new, found.source.extents))


@implements((np.add, "at"))
def _add_at(a: Any, indices: Any, values: Any) -> None:
    if type(a) is not Array or result_type(a, as_array(values)) != a.dtype:
        refuse("`add.at` has no rule for values of a wider dtype")
    entries = _entries(a, indices)
    if any(type(entry) is Array for entry in entries):
        _scatter(a, entries, as_tensor(convert(values, a.dtype)), accumulate=True)
    else:
        a[indices] += values


@implements(np.take)
def _take(a: Any, indices: Any, axis: Any = None) -> Array:
    x, axis = (as_array(np.ravel(as_array(a))), 0) if axis is None else (as_array(a), axis)
    dim = normalize_axis_index(operator.index(axis), x.ndim)
    index = Array(as_array(indices).astype(np.int64, casting="same_kind").read())
    return as_array(_getitem(x, (*[slice(None)] * dim, index)))


@implements(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Array:
    x, axis = (as_array(np.ravel(arr)), 0) if axis is None else (as_array(arr), axis)
    if as_array(indices).dtype.kind not in "iu":
        raise IndexError("`indices` must be an integer array")
    dim = normalize_axis_index(operator.index(axis), x.ndim)
    index = _wrapped(as_array(indices), x.extents[dim])
    return Array(lookups.take_along_axis(current().b, x.read(), index, dim, strict=True))


@implements(np.unravel_index)
def _unravel_index(indices: Any, shape: Any) -> tuple[Any, ...]:
    """Looking up each position in a range refuses one that is too large."""
    b, flat = current().b, as_array(indices).astype(np.int64, casting="same_kind")
    every = b.iota(sizes.product(map(as_size, shape)))
    rest: Any = arrays.result(lookups.take(b, every, flat.read(), 0, "unravel_index", True))
    parts = []
    for size in reversed(shape):
        rest, part = np.divmod(rest, size)
        parts.append(part)
    return tuple(reversed(parts))
