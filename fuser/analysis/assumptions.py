"""Choices that depend on sizes which only a call tells. That call decides, under a guard."""

from __future__ import annotations

from fuser.ir.evaluate_scalars import Evaluate
from fuser.ir.nodes import Guard
from fuser.ir.scalars import FALSE, TRUE, Scalar, apply, integer, variables_of
from fuser.ir.sizes import equal, value_of


class Assumptions:
    """With no `evaluate`, only what holds at every size does."""

    def __init__(self, evaluate: Evaluate = None) -> None:
        self._evaluate = evaluate
        self._guards: dict[Scalar, Guard] = {}

    @property
    def guards(self) -> list[Guard]:
        return list(self._guards.values())

    def holds(self, condition: Scalar, subject: str, quality: str) -> bool:
        """Whether the subject has that quality, which from now on a call must agree with."""
        if condition in (TRUE, FALSE) or not self._evaluate or variables_of(condition):
            return condition is TRUE
        if holds := bool(self._evaluate(condition)):
            guard = Guard(condition, f"{subject} is {quality}", subject)
        else:
            guard = Guard(apply("logical_not", condition), f"{subject} is not {quality}", subject)
        self._guards.setdefault(guard.condition, guard)
        return holds

    def value(self, size: Scalar, subject: str) -> Scalar:
        """The size as a constant, where this call tells it."""
        if not self._evaluate or variables_of(size):
            return size
        fixed = integer(int(self._evaluate(size).real))
        self.holds(equal(size, fixed), subject, f"{value_of(fixed)} long on an axis")
        return fixed
