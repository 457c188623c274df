"""A loop's body in lanes of 8 or 16 bits, of which a register holds four or two times as many.

Sums, products and bitwise ops need only the low bits of their operands. Comparisons, quotients and
shifts to the right need whole values, so each value carries bounds that say whether it fits.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import replace

from fuser.dtypes import DataType
from fuser.graphs import postorder
from fuser.kernel.expressions import Address, Const, Expr, Load, Prim
from fuser.kernel.primitives import (
    COMPARISONS,
    FALSE,
    TRUE,
    const,
    convert,
    ne,
    prim,
    select,
    splat,
)
from fuser.kernel.statements import Prefetch, Statement, Store
from fuser.lowering.unrolling import ONE
from fuser.ops.formats import held, limits

Bounds = tuple[int, int]

# By a lane's bytes: its unsigned and its signed type.
_TYPES = {1: (DataType.UInt8, DataType.Int8), 2: (DataType.UInt16, DataType.Int16)}
_MODULAR = ("add", "sub", "mul", "neg", "and", "or", "xor", "not")


class _TooWide(Exception):
    pass


class NarrowBody:
    """Raises `_TooWide` if a value or an access does not suit lanes of `size` bytes."""

    def __init__(self, stores: Sequence[Store], size: int, register: int) -> None:
        self.lanes, self._size = register // size, size
        self._bounds: dict[Expr, Bounds] = {}
        # For each vector, its low bits. A mask may have become a constant.
        self.vectors: dict[Expr, Expr] = {}
        for value in postorder([store.value for store in stores], _operands):
            if value.dtype.is_float and value.lanes > 1:
                raise _TooWide
            if value.dtype.is_integer:
                self._bounds[value] = _within(self._find_bounds(value), value.dtype)
            if value.lanes > 1:
                self.vectors[value] = self._narrow(value)
        self.stores = tuple(map(self._store, stores))

    def _store(self, store: Store) -> Store:
        dtype = self._held_as(store.address)
        value = self._mask(store.value) if dtype is DataType.Bool else self._low(store.value, dtype)
        return replace(store, value=splat(value, self.lanes))

    def _held_as(self, address: Address) -> DataType:
        dtype, guard = address.memory.dtype, address.guard
        is_whole = address.stride is ONE and not address.count and (not guard or guard.lanes == 1)
        if not is_whole or dtype.is_float or dtype.itemsize > self._size:
            raise _TooWide
        return dtype if dtype is DataType.Bool else _TYPES[self._size][not dtype.is_unsigned]

    def _mask(self, value: Expr) -> Expr:
        return self.vectors.get(value, value)

    def _low(self, value: Expr, dtype: DataType) -> Expr:
        """Never a scalar but for a constant, since C would widen it again."""
        found = self.vectors.get(value, value)
        if isinstance(found, Prim) and found.op in ("splat", "bitcast") and value.lanes > 1:
            found = found.operands[0]
        if isinstance(found, Const):
            return const(held(found.value, dtype), dtype)
        if found.lanes == 1:
            return splat(convert(found, dtype), self.lanes)
        return found if found.dtype is dtype else prim("bitcast", found, dtype=dtype)

    def _type_of(self, *values: Expr) -> DataType:
        """For low bits, any type will do."""
        return next((self.vectors[v].dtype for v in values if v.lanes > 1), _TYPES[self._size][0])

    def _whole(self, *values: Expr) -> list[Expr]:
        """The values themselves, in one type."""
        for dtype in (self._type_of(*values), *_TYPES[self._size]):
            if all(_fits(self._bounds[value], dtype) for value in values):
                return [self._low(value, dtype) for value in values]
        raise _TooWide

    def _narrow(self, value: Expr) -> Expr:
        if isinstance(value, Load):
            return Load(self._held_as(value.address), self.lanes, value.address, value.within)
        if not isinstance(value, Prim) or not value.operands:
            raise _TooWide
        if value.operands[-1].dtype is DataType.Bool:
            return self._on_masks(value)
        if not value.operands[-1].dtype.is_integer:
            raise _TooWide
        if value.dtype is DataType.Bool:
            return self._compare(value)
        return splat(self._on_integers(value), self.lanes)

    def _on_masks(self, value: Prim) -> Expr:
        masks = [*map(self._mask, value.operands)]
        if value.op == "splat":
            return masks[0]
        if value.op == "convert":
            return splat(convert(masks[0], _TYPES[self._size][0]), self.lanes)
        if value.op not in ("select", "min", "max", *_MODULAR, *COMPARISONS):
            raise _TooWide
        return prim(value.op, *masks)

    def _compare(self, value: Prim) -> Expr:
        if value.op == "convert":
            return ne(self._whole(*value.operands)[0], 0)
        if value.op not in COMPARISONS:
            raise _TooWide
        a, b = value.operands
        if (outcome := _foregone(value.op, self._bounds[a], self._bounds[b])) is not None:
            return TRUE if outcome else FALSE
        operands = self._whole(self._beside(a, b), self._beside(b, a))
        return prim(value.op, splat(operands[0], self.lanes), operands[1], dtype=DataType.Bool)

    def _beside(self, value: Expr, other: Expr) -> Expr:
        """To be compared with `other`, a scalar need reach no further than just past its bounds."""
        (low, high), (lowest, highest) = self._bounds[value], self._bounds[other]
        if value.lanes > 1 or isinstance(value, Const) or (lowest <= low and high <= highest):
            return value
        bounds = max(low, lowest - 1), min(high, highest + 1)
        near = prim("min", prim("max", value, bounds[0]), bounds[1])
        self._bounds[near] = bounds
        return near

    def _on_integers(self, value: Prim) -> Expr:
        op, operands, bits = value.op, value.operands, 8 * self._size
        x, known = operands[0], operands[-1].value if isinstance(operands[-1], Const) else None
        if op == "select":
            dtype = self._type_of(*operands[1:])
            arms = (splat(self._low(arm, dtype), self.lanes) for arm in operands[1:])
            return select(self._mask(x), *arms)
        dtype = self._type_of(*operands)
        if op in _MODULAR:
            first, *rest = (self._low(operand, dtype) for operand in operands)
            return prim(op, splat(first, self.lanes), *rest)
        if op == "narrow" and isinstance(value.detail, DataType) and value.detail.is_integer:
            return self._wrapped(x, value.detail)
        if op in ("convert", "splat") or (op == "bitcast" and value.dtype.is_integer):
            return self._low(x, dtype)
        if op in ("min", "max"):
            return prim(op, *(splat(each, self.lanes) for each in self._whole(*operands)))
        if op == "shl" and known is not None:
            low = splat(self._low(x, dtype), self.lanes)
            return prim(op, low, known) if known < bits else const(0, dtype)
        if op == "shr" and known is not None and known < bits:
            return prim(op, splat(self._whole(x)[0], self.lanes), known)
        # x86 has no high half of a product of bytes.
        if op in ("div", "mod") and known is not None and known > 0 and self._size > 1:
            dividend, divisor = self._whole(*operands)
            return prim(op, splat(dividend, self.lanes), divisor)
        raise _TooWide

    def _wrapped(self, x: Expr, memory: DataType) -> Expr:
        if memory.itemsize >= self._size or _fits(self._bounds[x], memory):
            return self._low(x, self._type_of(x))
        if memory.is_unsigned:
            return prim("and", splat(self._low(x, self._type_of(x)), self.lanes), 0xFF)
        return prim("shr", prim("shl", splat(self._low(x, DataType.Int16), self.lanes), 8), 8)

    def _find_bounds(self, value: Expr) -> Bounds | None:
        if isinstance(value, Const):
            number = int(held(value.value, value.dtype))
            return number, number
        if isinstance(value, Load):
            return _limits(value.address.memory.dtype)
        if not isinstance(value, Prim) or not value.operands:
            return None
        if value.op == "convert" and value.operands[0].dtype is DataType.Bool:
            return 0, 1
        known = [self._bounds.get(operand) for operand in value.operands[value.op == "select" :]]
        if value.op == "narrow" and isinstance(value.detail, DataType) and value.detail.is_integer:
            return _within(known[0], value.detail)
        return None if None in known else _bounds_of(value.op, *filter(None, known))


def narrow_sizes(body: Sequence[Statement]) -> list[int]:
    """The bytes that a lane might have, going by what the body stores."""
    dtypes = [each.address.memory.dtype for each in body if isinstance(each, Store)]
    if not dtypes or not all(isinstance(statement, Store | Prefetch) for statement in body):
        return []
    return [size for size in _TYPES if all(d.itemsize <= size and not d.is_float for d in dtypes)]


def in_narrow_lanes(body: Sequence[Statement], register: int) -> NarrowBody | None:
    """The narrowest form of a body of whole vectors, for registers of that many bytes."""
    for size in narrow_sizes(body):
        with contextlib.suppress(_TooWide):
            return NarrowBody([each for each in body if isinstance(each, Store)], size, register)
    return None


def _operands(value: Expr) -> tuple[Expr, ...]:
    return value.operands if isinstance(value, Prim) else ()


def _limits(dtype: DataType) -> Bounds:
    low, high = limits(dtype)
    return int(low), int(high)


def _fits(bounds: Bounds, dtype: DataType) -> bool:
    lowest, highest = _limits(dtype)
    return lowest <= bounds[0] and bounds[1] <= highest


def _within(bounds: Bounds | None, dtype: DataType) -> Bounds:
    """A value that may wrap may be anything."""
    return bounds if bounds and _fits(bounds, dtype) else _limits(dtype)


def _foregone(op: str, a: Bounds, b: Bounds) -> bool | None:
    if op in ("eq", "ne"):
        return op == "ne" if a[1] < b[0] or b[1] < a[0] else None
    strict = op == "lt"
    return True if a[1] + strict <= b[0] else False if a[0] + strict > b[1] else None


def _bounds_of(op: str, a: Bounds, b: Bounds = (0, 0), *_: Bounds) -> Bounds | None:
    """Before any wrapping."""
    corners = list(itertools.product(a, b))
    is_positive = a[0] >= 0 and b[0] >= 0
    match op:
        case "convert" | "bitcast" | "splat":
            found = [*a]
        case "select":
            found = [*a, *b]
        case "neg" | "not":
            found = [-x - (op == "not") for x in a]
        case "add" | "sub" | "mul":
            found = [x * y if op == "mul" else x + y if op == "add" else x - y for x, y in corners]
        case "min" | "max":
            found = [min(pair) if op == "min" else max(pair) for pair in corners]
        case "shl" | "shr" if b[0] >= 0 and b[1] < 64:
            found = [x << y if op == "shl" else x >> y for x, y in corners]
        case "div" | "mod" if is_positive:
            found = [0, a[1] // max(b[0], 1) if op == "div" else min(a[1], max(b[1] - 1, 0))]
        case "and" if a[0] >= 0 or b[0] >= 0:
            found = [0, min(high for low, high in (a, b) if low >= 0)]
        case "and" | "or" | "xor":
            power = 1 << max((~x if x < 0 else x).bit_length() for x in (*a, *b))
            found = [0 if is_positive else -power, power - 1]
        case _:
            return None
    return min(found), max(found)
