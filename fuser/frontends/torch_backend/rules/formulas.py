"""Values of the IR with Python's operators, so that a rule reads as its formula."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fuser.ir import composites
from fuser.ir.builder import Builder
from fuser.ir.scalars import Constant, Number


def _operator(name: str) -> Callable[[Formula, Formula | float], Formula]:
    return lambda self, other: self.apply(name, other)


def _reflected(name: str) -> Callable[[Formula, float], Formula]:
    return lambda self, other: self.like(other).apply(name, self)


class Formula:
    """The operands of an op have one dtype, which Python numbers take."""

    def __init__(self, b: Builder, value: Any) -> None:
        self.b, self.value = b, value

    @property
    def fixed(self) -> Number | None:
        """The number, if this is a constant."""
        return self.value.value if isinstance(self.value, Constant) else None

    def like(self, number: Any) -> Formula:
        return Formula(self.b, self.b.cast(number, self.value.dtype))

    def apply(self, name: str, *others: Formula | float) -> Formula:
        """A row of the op table."""
        operands = [other.value if isinstance(other, Formula) else other for other in others]
        return Formula(self.b, self.b.pointwise(name, self.value, *operands))

    def choose(self, then: Formula | float, otherwise: Formula | float) -> Formula:
        return self.apply("where", then, otherwise)

    def reduce(self, name: str, dims: Sequence[int], keepdim: bool = True) -> Formula:
        return Formula(self.b, self.b.reduce(name, self.value, dims, keepdim))

    def sum(self, dims: Sequence[int], keepdim: bool = True) -> Formula:
        return self.reduce("sum", dims, keepdim)

    def mean(self, dims: Sequence[int], keepdim: bool = True) -> Formula:
        return Formula(self.b, composites.mean(self.b, self.value, dims, keepdim))

    def __neg__(self) -> Formula:
        return self.apply("neg")

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("sub"), _reflected("sub")
    __mul__, __rmul__ = _operator("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _operator("truediv"), _reflected("truediv")
    __lt__, __le__ = _operator("lt"), _operator("le")
    __gt__, __ge__ = _operator("gt"), _operator("ge")
    __and__, __or__ = _operator("logical_and"), _operator("logical_or")
