"""The running state of a thread along a row, which is one scalar for each part."""

from __future__ import annotations

import functools
import math

from fuser.analysis.shifts import ShiftedSum
from fuser.dtypes import DataType
from fuser.ir.nodes import Reduce, Scan, TensorView
from fuser.kernel.expressions import Apply, Expr, Function, Symbol, Variable
from fuser.kernel.primitives import const, extract, select, splat
from fuser.kernel.statements import Declare, Statement
from fuser.lowering.accumulators import Accumulator, Reduction, join_functions
from fuser.lowering.points import Point
from fuser.ops import terms
from fuser.ops.coarse import ex2
from fuser.ops.exponentials import LOG2_E, exp
from fuser.ops.formats import FORMATS
from fuser.ops.reducers import REDUCERS, State
from fuser.ops.terms import Term


class RowAccumulator(Accumulator):
    """Folds each vector's lanes first, so that single elements can go into the same state."""

    def __init__(self, tensor: TensorView, blocked: bool) -> None:
        super().__init__(tensor, 1, 1, blocked)

    def update(self, point: Point, state: State, across_lanes: bool) -> Statement:
        folded = _fold(self.reduction, self.reduction.masked(point, state), point.lanes)
        return super().update(point, folded, across_lanes=False)

    def result(self, across_lanes: bool) -> State:
        return super().result(across_lanes=False)


class ShiftedAccumulator(RowAccumulator):
    """A sum of exp(rate * (x - reference)), whose reference follows the largest x so far.

    It moves only when a term would exceed e. So each move shrinks the sum by more than that, and
    with it the errors of the earlier moves. It stays finite, so that no infinity meets itself.
    """

    def __init__(self, tensor: TensorView, form: ShiftedSum, blocked: bool) -> None:
        super().__init__(tensor, blocked)
        self.maximum, self._rate = Reduction(form.maximum), form.rate
        self.reference = Variable(tensor.dtype, 1, f"t{tensor.name}_reference")
        fraction_bits, bias = FORMATS[tensor.dtype]
        self._largest = math.ldexp(2 - 2.0**-fraction_bits, bias)

    def declare(self) -> list[Statement]:
        lowest = const(-self._largest, self.reference.dtype)
        return [Declare(self.reference, lowest), *super().declare()]

    def update(self, point: Point, state: State, across_lanes: bool) -> Statement:
        """The state is x, or else a chunk's sum and its reference."""
        x = splat(select(point.active, state[-1], -math.inf), point.lanes)
        old, top = Term(self.reference), Term(_fold(self.maximum, (x,), point.lanes)[0])
        new = terms.select(top - old > 1 / self._rate, terms.at_most(top, self._largest), old)
        added, factor = self._term(Term(x) - new), self._term(old - new)
        if len(state) > 1:
            added *= Term(state[0])
        (total,) = _fold(self.reduction, (added.expr,), point.lanes)
        point.frame.name(top.expr, "top")
        point.frame.name(new.expr, "reference")
        sums = [Term(each) * factor for each in self._totals]
        sums.append(terms.fma(Term(self._parts[0]), factor, Term(total)))
        targets = (*self._totals, *self._parts, self.reference)
        return self._assign(targets, [each.expr for each in (*sums, new)])

    def shifted_by(self, shift: Expr) -> State:
        """The sum of exp(rate * (x - shift))."""
        factor = self._exp(Term(self.reference) - Term(shift))
        return ((Term(self.result(across_lanes=False)[0]) * factor).expr,)

    def _term(self, distance: Term) -> Term:
        """The sum is at least 1. A term that is far below that needs few digits, and may be 0."""
        if distance.dtype is DataType.Float:
            return ex2(distance * (self._rate * LOG2_E))
        return self._exp(distance)

    def _exp(self, distance: Term) -> Term:
        return exp(distance if self._rate == 1 else distance * self._rate)


def _fold(reduction: Reduction, state: State, lanes: int) -> State:
    if lanes == 1:
        return state
    assert isinstance(reduction.tensor.op, Reduce | Scan)
    name, dtype = reduction.tensor.op.name, reduction.dtype
    vectors = tuple(splat(part, lanes) for part in state)
    if len(state) > 1:
        joins = join_functions(name, dtype)
        states = [tuple(extract(vector, k) for vector in vectors) for k in range(lanes)]
        while len(states) > 1:
            both = states[0] + states[1]
            states = [*states[2:], tuple(Apply(f.body.dtype, 1, f, both) for f in joins)]
        return states[0]
    function = _of_lanes(name, dtype.compute, lanes)
    return (Apply(function.body.dtype, 1, function, vectors),)


@functools.cache
def _of_lanes(name: str, dtype: DataType, lanes: int) -> Function:
    vector = Symbol(dtype, lanes, "x")
    states: list[State] = [(extract(vector, k),) for k in range(lanes)]
    while len(states) > 1:
        states = [*states[2:], REDUCERS[name].combine(states[0], states[1], dtype)]
    note = f"The {name} of the lanes, taken in pairs."
    return Function(f"{name}_of_lanes", (vector,), states[0][0], note)
