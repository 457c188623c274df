"""Reductions and scans, as a state of one or more values and a way to join two states.

`dtype` is always the operand's. `combine` is associative and commutative up to rounding, so lanes
and threads may take their elements in any order.
"""

from __future__ import annotations

import abc
from dataclasses import dataclass
from typing import ClassVar

from fuser.dtypes import DataType
from fuser.kernel.expressions import Expr
from fuser.ops.arithmetic import maximum, minimum
from fuser.ops.formats import limits
from fuser.ops.lower import lower_op
from fuser.ops.terms import Term, helper, narrow, primitive, select
from fuser.ops.values import Value, constant, from_parts, parts, real_constant

State = tuple[Expr, ...]


class Reducer(abc.ABC):
    # Whether `start` needs the element's position.
    positional: ClassVar[bool] = False

    @abc.abstractmethod
    def identity(self, dtype: DataType) -> State:
        """The state of no elements, as scalars."""

    def start(self, value: Value, position: Expr | None, dtype: DataType) -> State:
        """The state of one element."""
        return parts(value)

    @abc.abstractmethod
    def combine(self, a: State, b: State, dtype: DataType) -> State:
        """Join two states. The latency from `a` is the shorter, so it suits an accumulator."""

    def append(self, a: State, b: State, dtype: DataType) -> State:
        """`combine`, where the elements of `b` come after those of `a`."""
        return self.combine(a, b, dtype)

    def finish(self, state: State, dtype: DataType) -> Value:
        return from_parts(state)


@dataclass(frozen=True)
class _Fold(Reducer):
    op: str
    neutral: int

    def identity(self, dtype: DataType) -> State:
        return parts(constant(self.neutral, dtype))

    def combine(self, a: State, b: State, dtype: DataType) -> State:
        wide = dtype.compute
        return parts(lower_op(self.op, (from_parts(a), from_parts(b)), (wide, wide), wide))

    def finish(self, state: State, dtype: DataType) -> Value:
        return from_parts([narrow(Term(part), dtype).expr for part in state])


def _or_nan(result: Term, x: Term) -> Term:
    """`result`, or NaN where `x` is. A comparison's mask is a NaN, so no blend is needed."""
    return (result.bits | select(x.ne(x), -1, x.bits.like(0))).view(x.dtype)


@helper
def _running_max(best: Term, x: Term) -> Term:
    """The larger, or NaN if either is."""
    return _or_nan(primitive("max", x, best), x)


@helper
def _running_min(best: Term, x: Term) -> Term:
    """The smaller, or NaN if either is."""
    return _or_nan(primitive("min", x, best), x)


@dataclass(frozen=True)
class _Extreme(Reducer):
    """Complex numbers are ordered by their real parts first, as in NumPy."""

    largest: bool

    def identity(self, dtype: DataType) -> State:
        low, high = limits(dtype.real)
        worst = real_constant(low if self.largest else high, dtype.real)
        return (worst, worst) if dtype.is_complex else (worst,)

    def combine(self, a: State, b: State, dtype: DataType) -> State:
        if dtype.is_complex:
            return _choose(self._rank(a, b)[0], a, b)
        floats, others = (_running_max, maximum) if self.largest else (_running_min, minimum)
        return ((floats if dtype.is_float else others)(Term(a[0]), Term(b[0])).expr,)

    def _rank(self, a: State, b: State) -> tuple[Term, Term]:
        """Whether the number `b` beats `a`, and whether they tie. NaN beats all but NaN."""
        x, y = Term(a[-1]), Term(b[-1])
        beats, ties = y > x if self.largest else y < x, y.eq(x)
        if not x.dtype.is_float:
            return beats, ties
        a_nan, b_nan = x.ne(x), y.ne(y)
        if len(a) == 1:
            return beats | (b_nan & ~a_nan), ties | (a_nan & b_nan)
        x, y = Term(a[0]), Term(b[0])
        a_nan, b_nan = a_nan | x.ne(x), b_nan | y.ne(y)
        beats = (y > x if self.largest else y < x) | (y.eq(x) & beats)
        return (beats | b_nan) & ~a_nan, (y.eq(x) & ties) | (a_nan & b_nan)


class _Position(_Extreme):
    """The state is the best value, then its position. The first of equals wins."""

    positional = True

    def identity(self, dtype: DataType) -> State:
        # If no element beats the worst value, all tie with it, and the first is the answer.
        return (*super().identity(dtype), real_constant(0, DataType.Int))

    def start(self, value: Value, position: Expr | None, dtype: DataType) -> State:
        assert position is not None
        return (*parts(value), position)

    def combine(self, a: State, b: State, dtype: DataType) -> State:
        beats, ties = self._rank(a[:-1], b[:-1])
        return _choose(beats | (ties & (Term(b[-1]) < Term(a[-1]))), a, b)

    def append(self, a: State, b: State, dtype: DataType) -> State:
        if not dtype.is_float:
            return _choose(self._rank(a[:-1], b[:-1])[0], a, b)
        best, x = Term(a[0]), Term(b[0])
        return _choose(~(x <= best if self.largest else x >= best) & best.eq(best), a, b)

    def finish(self, state: State, dtype: DataType) -> Value:
        return state[-1]


def _choose(take_b: Term, a: State, b: State) -> State:
    return tuple(select(take_b, Term(y), Term(x)).expr for x, y in zip(a, b, strict=True))


REDUCERS: dict[str, Reducer] = {
    "sum": _Fold("add", 0),
    "prod": _Fold("mul", 1),
    "max": _Extreme(largest=True),
    "min": _Extreme(largest=False),
    "argmax": _Position(largest=True),
    "argmin": _Position(largest=False),
}
