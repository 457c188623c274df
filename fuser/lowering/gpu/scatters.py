"""The updates of a scatter on a GPU, whose result does not depend on the order of its threads.

Many updates go at once through atomics on integers, which give the same in any order. Of updates
that replace an element, the one with the greatest position stays. Floats add up in fixed point,
whose unit is set by the largest update that the element gets.
"""

from __future__ import annotations

import math

from fuser.analysis.indexing import Position
from fuser.dtypes import DataType
from fuser.ir.nodes import Scatter, TensorView
from fuser.ir.sizes import compute
from fuser.kernel.expressions import Address, Expr
from fuser.kernel.primitives import const, convert, eq, prim
from fuser.kernel.statements import Effect, If, Statement
from fuser.lowering.nests import NestLowering, position_of
from fuser.lowering.points import Point
from fuser.lowering.values import Values, load, origin_of, store
from fuser.ops.lower import lower_op
from fuser.ops.terms import Term, at_least, at_most, helper, primitive, select
from fuser.ops.values import parts
from fuser.scheduling.schedule import Nest, Role, Sink

DOUBLE, INT, WORD = DataType.Double, DataType.Int, DataType.UInt64
_INFINITY_BITS = 0x7FF << 52


def is_scatter(nest: Nest) -> bool:
    return nest.has(Role.SCATTER, Role.CLEAR, Role.WEIGH, Role.TALLY, Role.SETTLE)


class ScatterLowering(NestLowering):
    def _write(self, sink: Sink, point: Point, values: Values) -> list[Statement]:
        tensor, position = sink.tensor, position_of(sink, point)
        assert isinstance(tensor.op, Scatter)
        count = tensor.producers[1].shape[tensor.op.dim]
        if sink.role is Role.CLEAR:
            tallies = self._tallies(tensor, position, point)
            return [store(point, each, const(0, WORD), origin_of(tensor)) for each in tallies]
        if sink.role is Role.SETTLE:
            return self._settle(tensor, position, point, Term(point.frame.real(count)))
        target = self._target(tensor, position, values)
        if owner := self._schedule.chunk:
            index, own = map(point.expression, (target[tensor.op.dim], point.known[owner]))
            mask = point.frame.index(compute("sub", owner.extent, 1))
            is_own = eq(prim("and", index, mask), own)
            return [If(is_own, tuple(super()._write(sink, point, values)))]
        if tensor not in self._schedule.partials:
            return super()._write(sink, point, values)

        tallies = self._tallies(tensor, target, point)
        if not tensor.op.accumulate:
            number = convert(point.expression(position[tensor.op.dim] + 1), WORD)
            if sink.role is Role.WEIGH:
                return [Effect("atomic_max", (tallies[0],), (number,))]
            is_last = eq(load(point, tallies[0]), number)
            return [If(is_last, tuple(super()._write(sink, point, values)))]
        update = parts(values.operand(tensor, position, 2))
        if not tensor.dtype.real.is_float:
            return [Effect("atomic_add", (tallies[0],), (convert(update[0], WORD),))]
        statements: list[Statement] = []
        for part, (peak, *limbs) in zip(update, _by_part(tallies, tensor), strict=True):
            x = Term(part).to(DOUBLE)
            if sink.role is Role.WEIGH:
                statements.append(Effect("atomic_max", (peak,), (_weight(x).expr,)))
                continue
            given = (x, Term(load(point, peak)), Term(point.frame.real(count)))
            for limb, digits in zip(limbs, (_in_units, _below_a_unit), strict=False):
                statements.append(Effect("atomic_add", (limb,), (digits(*given).to(WORD).expr,)))
        return statements

    def _tallies(self, tensor: TensorView, position: Position, point: Point) -> list[Address]:
        arrays = self._schedule.partials[tensor]
        return [point.address(*point.element(array, position)) for array in arrays]

    def _settle(
        self, tensor: TensorView, position: Position, point: Point, count: Term
    ) -> list[Statement]:
        dtype = tensor.dtype.real
        stores: list[Statement] = []
        tallies = _by_part(self._tallies(tensor, position, point), tensor)
        for address, own in zip(self._addresses(tensor, position, point), tallies, strict=True):
            old, (first, *limbs) = Term(load(point, address)), [Term(load(point, a)) for a in own]
            new: Expr
            if dtype.is_float:
                whole, rest = (*(limb.to(INT) for limb in limbs), count.like(0))[:2]
                total = old.to(DOUBLE) + _from_units(whole, rest, first, count)
                (new,) = parts(lower_op("cast", [total.expr], [DOUBLE], dtype))
            else:
                added = first.to(old.dtype)
                new = (old | added if dtype is DataType.Bool else old + added).expr
            stores.append(store(point, address, new, origin_of(tensor)))
        return stores


def _by_part(tallies: list[Address], tensor: TensorView) -> list[list[Address]]:
    half = len(tallies) // 2
    return [tallies[:half], tallies[half:]] if tensor.dtype.is_complex else [tallies]


@helper
def _weight(x: Term) -> Term:
    """Grows with the size of x, up to infinity and then NaN. Only that of -0 is 0."""
    return select(x.bits.eq(-(2**63)), 0, at_least(abs(x).bits, 1)).to(WORD)


def _exponent(peak: Term) -> Term:
    """The exponent field of a power of two that is over a quarter of the peak, and invertible."""
    return at_most(at_least(peak.to(INT) >> 52, 1), 2045).named("exponent")


def _units(count: Term) -> Term:
    """How many make that power of two, so that `count` updates stay below 2^63."""
    return ((2 * 1023 + 60 - (count.to(DOUBLE).bits >> 52)) << 52).view(DOUBLE).named("units")


def _scaled(x: Term, peak: Term, count: Term) -> Term:
    return (x * ((2046 - _exponent(peak)) << 52).view(DOUBLE) * _units(count)).named("scaled")


@helper
def _in_units(x: Term, peak: Term, count: Term) -> Term:
    """x in fixed point. Beside an infinity, the two halves of the word count those of each sign."""
    infinities = x.eq(math.inf).to(INT) + (x.eq(-math.inf).to(INT) << 32)
    whole = primitive("rint", _scaled(x, peak, count)).to(INT)
    return select(peak < _INFINITY_BITS, whole, infinities)


@helper
def _below_a_unit(x: Term, peak: Term, count: Term) -> Term:
    """What rounding to a unit takes from x, in units that are as much smaller again."""
    scaled = _scaled(x, peak, count)
    return primitive("rint", (scaled - primitive("rint", scaled)) * _units(count)).to(INT)


@helper
def _from_units(whole: Term, rest: Term, peak: Term, count: Term) -> Term:
    """The sum of the updates of one element; -0, which changes nothing, if they were all that."""
    units = _units(count)
    high = whole.to(DOUBLE).named("high")
    low = ((whole - high.to(INT)).to(DOUBLE) + rest.to(DOUBLE) / units).named("low")
    finite = ((high + low) / units * (_exponent(peak) << 52).view(DOUBLE)).named("finite")
    above = select((whole & 0xFFFFFFFF).ne(0), units.like(math.inf), units.like(0)).named("above")
    below = select((whole >> 32).ne(0), units.like(math.inf), units.like(0)).named("below")
    special = select(peak.eq(_INFINITY_BITS), above - below, math.nan).named("special")
    return select(peak.eq(0), -0.0, select(peak < _INFINITY_BITS, finite, special))
