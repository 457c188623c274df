"""Fold scalars, such as `ceilDiv(i0, 1)` to `i0` and `min(max(0, 0), i1)` to `0`."""

from __future__ import annotations

from collections.abc import Iterable

from fuser.analysis.algebra import Index
from fuser.analysis.prover import DIVISIONS, REMAINDERS, Prover, is_op
from fuser.dtypes import DataType
from fuser.ir.evaluate_scalars import compute
from fuser.ir.rewrite import ScalarRule
from fuser.ir.scalars import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Constant,
    Scalar,
    ScalarOp,
    apply,
    fold,
    integer,
    operands_of,
    rewriter,
    variables_of,
)

_MOST_FACTORS = 32


def folder(facts: Iterable[Scalar] = ()) -> ScalarRule:
    """Make a function that keeps a scalar's value wherever `facts` hold."""
    return rewriter(_Folder(Prover(facts)).fold)


class _Folder:
    def __init__(self, prover: Prover) -> None:
        self._prover = prover
        self._simplest: dict[tuple[Index, frozenset[int]], Scalar] = {}
        self._depth: dict[Scalar, int] = {}

    def fold(self, scalar: Scalar) -> Scalar:
        """Its operands are folded already."""
        if isinstance(scalar, ScalarOp):
            scalar = self._fold_op(scalar)
        if scalar.dtype is not DataType.Int:
            return scalar
        if (value := self._prover.constant(scalar)) is not None:
            return integer(value)
        # Such as (a + b) - b, or x * 1: the value has been met before, in a simpler form.
        depth = self._depth
        depth[scalar] = 1 + max((depth.get(o, 0) for o in operands_of(scalar)), default=0)
        form = self._prover.form(scalar)
        # The simpler form must not need a variable that is out of scope here.
        key = form, variables_of(scalar)
        if key not in self._simplest or depth[scalar] < depth[self._simplest[key]]:
            self._simplest[key] = scalar
        return self._simplest.get((form, frozenset()), self._simplest[key])

    def _fold_op(self, node: ScalarOp) -> Scalar:
        operands = node.operands
        values = [operand.value for operand in operands if isinstance(operand, Constant)]
        if len(values) == len(operands):
            return Constant(node.dtype, compute(node, values))
        if node.op in ("cast", "set") and operands[0].dtype is node.dtype:
            return operands[0]
        if node.op == "where":
            condition, a, b = operands
            return a if condition is TRUE or a is b else b if condition is FALSE else node
        if node.op in ("logical_and", "logical_or"):
            a, b = operands
            neutral, decisive = (TRUE, FALSE) if node.op == "logical_and" else (FALSE, TRUE)
            if decisive in operands:
                return decisive
            return b if a is neutral else a if b is neutral or a is b else node
        if len(operands) == 2 and all(operand.dtype is DataType.Int for operand in operands):
            return self._fold_integers(node, *operands)
        return node

    def _fold_integers(self, node: ScalarOp, a: Scalar, b: Scalar) -> Scalar:
        prover = self._prover
        if node.op in ("minimum", "maximum"):
            for low, high in ((a, b), (b, a)):
                if prover.at_most(low, high):
                    return low if node.op == "minimum" else high
        elif node.op in ("eq", "ne"):
            if (same := prover.equal(a, b)) or prover.differ(a, b):
                return TRUE if same == (node.op == "eq") else FALSE
        elif node.op in ("lt", "le", "gt", "ge"):
            low, high = (a, b) if node.op in ("le", "gt") else (b, a)
            if (ordered := prover.at_most(low, high)) or prover.less(high, low):
                return TRUE if ordered == (node.op in ("le", "ge")) else FALSE
        elif node.op in REMAINDERS and prover.divides(b, a):
            return ZERO
        elif node.op in DIVISIONS and prover.differ(b, ZERO) and prover.bounds(a).cannot_wrap:
            return _cancel(a, b) or node
        return node


def _factors(product: Scalar) -> tuple[list[Scalar], int]:
    """The factors that are not constant, and the product of the others."""
    factors, coefficient, pending = [], 1, [product]
    for _ in range(_MOST_FACTORS):
        if not pending:
            break
        factor = pending.pop()
        if is_op(factor, "mul"):
            pending += reversed(operands_of(factor))
        elif isinstance(factor, Constant) and isinstance(factor.value, int):
            coefficient *= factor.value
        else:
            factors.append(factor)
    return factors + pending, coefficient


def _cancel(dividend: Scalar, divisor: Scalar) -> Scalar | None:
    """The quotient, if each factor of the divisor is one of the dividend."""
    (factors, top), (others, bottom) = _factors(dividend), _factors(divisor)
    for factor in others:
        if factor not in factors:
            return None
        factors.remove(factor)
    if bottom == 0 or top % bottom or abs(top) >= 2**63:
        return None
    quotient = fold("mul", factors, ONE)
    return quotient if top == bottom else apply("mul", quotient, top // bottom)
