"""Settle the checks and clamps of a loop's indices once, for all its turns.

Before:  for v0 in range(0, i1):  check 0 <= where(v0 < 0, i0 + v0, v0) < i0
After:   for v0 in range(0, i1):  ...;  guard i1 <= i0

A check that fails in some turn stays where it is, so the turns before it still run.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fuser.analysis.algebra import Index
from fuser.analysis.assumptions import Assumptions
from fuser.analysis.prover import is_op
from fuser.analysis.ranges import Ranges, as_scalar
from fuser.dtypes import DataType
from fuser.ir import flow
from fuser.ir.evaluate_scalars import Evaluate
from fuser.ir.nodes import Fusion
from fuser.ir.rewrite import rewrite
from fuser.ir.scalars import (
    FALSE,
    TRUE,
    ZERO,
    Scalar,
    ScalarOp,
    apply,
    operands_of,
    rewriter,
    variables_of,
)
from fuser.ir.sizes import all_of


def hoist_checks(fusion: Fusion, evaluate: Evaluate) -> Fusion:
    """Without `evaluate`, only what holds in every call is settled."""
    hoister = _Hoister(fusion.flow, evaluate)
    fusion = rewrite(fusion, scalar=hoister.rule)
    program = flow.map_statements(fusion.flow, hoister.statement)
    # A check is part of a kernel, and decides none.
    guards = [replace(guard, subject="") for guard in hoister.assume.guards]
    return replace(fusion, flow=program, guards=(*fusion.guards, *guards))


class _Hoister:
    def __init__(self, program: flow.Flow, evaluate: Evaluate) -> None:
        self.rule = rewriter(self._settled)
        self.assume, self._ranges = Assumptions(evaluate), Ranges(program, self.rule)
        self._arms = {
            final: (then, otherwise)
            for s in flow.statements(program)
            for final, then, otherwise in (s.choices if isinstance(s, flow.Branch) else ())
            if isinstance(then, Scalar) and isinstance(otherwise, Scalar)
        }

    def statement(self, s: flow.Statement) -> Sequence[flow.Statement]:
        if isinstance(s, flow.Branch):
            kept = (
                c for c in s.choices if not isinstance(c.final, Scalar) or c.then is not c.otherwise
            )
            return (replace(s, choices=tuple(kept)),)
        if not isinstance(s, flow.Require):
            return (s,)
        rest = self._unproved(s.check.condition)
        return () if rest is TRUE else (replace(s, check=replace(s.check, condition=rest)),)

    def _settled(self, scalar: Scalar) -> Scalar:
        """An index seldom counts from the end, and a slice seldom passes one."""
        if scalar in self._arms:
            then, otherwise = map(self.rule, self._arms[scalar])
            return then if then is otherwise else scalar
        if not isinstance(scalar, ScalarOp) or not variables_of(scalar):
            return scalar
        op, a, b = scalar.op, scalar.operands[0], scalar.operands[-1]
        if op == "where" and a in (TRUE, FALSE):
            return scalar.operands[1 if a is TRUE else 2]
        if a.dtype is not DataType.Int:
            return scalar
        if op == "lt" and b is ZERO and self._at_most(ZERO, a):
            return FALSE
        if op == "maximum" and b is ZERO and self._at_most(ZERO, a):
            return a
        if op == "minimum" and not variables_of(b) and self._at_most(a, b):
            return a
        return scalar

    def _unproved(self, condition: Scalar) -> Scalar:
        if not variables_of(condition):
            holds = self.assume.holds(condition, "a check in a loop or a branch", "in order")
            return TRUE if holds else condition
        if is_op(condition, "logical_and"):
            return all_of(*map(self._unproved, operands_of(condition)))
        if is_op(condition, "logical_or"):
            holds = any(self._unproved(side) is TRUE for side in operands_of(condition))
        elif is_op(condition, "le", "lt", "ge", "gt", "eq", "ne"):
            assert isinstance(condition, ScalarOp)
            op, (a, b) = condition.op, condition.operands
            low, high = (a, b) if op in ("le", "lt") else (b, a)
            holds = a.dtype is DataType.Int and self._at_most(low, high, op in ("lt", "gt", "ne"))
            holds = holds and (op != "eq" or self._at_most(high, low))
        else:
            holds = False
        return TRUE if holds else condition

    def _at_most(self, low: Scalar, high: Scalar, strictly: bool = False) -> bool:
        """Whether it is so in every turn."""
        ranges = self._ranges
        ranges.unwrapped()
        sides = [ranges.polynomial(side) for side in (low, high)]
        gap = ranges.lowest(sides[1] - sides[0] - strictly)
        if gap is None or (-gap - 1).is_nonnegative():
            return False
        # The two must not wrap either, unless they are one.
        ends = (end(side) for side in sides for end in (ranges.lowest, ranges.highest))
        if sides[0] != sides[1] and not all(ends):
            return False
        in_range = all_of(_nonnegative(gap), ranges.unwrapped())
        return self.assume.holds(in_range, "a loop's range of indices", "in order")


def _nonnegative(index: Index) -> Scalar:
    return TRUE if index.is_nonnegative() else apply("le", ZERO, as_scalar(index))
