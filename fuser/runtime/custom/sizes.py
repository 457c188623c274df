"""Integers that are known only when a fusion is called."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NoReturn

from fuser.errors import DefinitionError

# Gives a node for an op on nodes and Python integers: an IR scalar, or a plan's register.
Apply = Callable[[str, Any, Any], Any]


def _operator(op: str, reflected: bool = False) -> Callable[[Size, Size | int], Size]:
    def method(self: Size, other: Size | int) -> Size:
        if not isinstance(other, Size) and not hasattr(other, "__index__"):
            raise DefinitionError(f"A size combines only with integers and sizes, not {other!r}.")
        theirs = other.node if isinstance(other, Size) else operator.index(other)
        operands = (theirs, self.node) if reflected else (self.node, theirs)
        return Size(self._apply(op, *operands), self._apply)

    return method


class Size:
    """It has `+`, `-`, `*`, `//`, `%` and the comparisons. A fixed size is a plain `int`."""

    def __init__(self, node: Any, apply: Apply) -> None:
        self.node = node
        self._apply = apply

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __floordiv__ = _operator("floor_divide")
    __rfloordiv__ = _operator("floor_divide", reflected=True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", reflected=True)
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]
    __lt__, __gt__ = _operator("lt"), _operator("lt", reflected=True)
    __le__, __ge__ = _operator("le"), _operator("le", reflected=True)

    def __neg__(self) -> Size:
        return 0 - self

    def __bool__(self) -> NoReturn:
        raise DefinitionError(
            "This size is known only when the fusion is called, so Python cannot branch on it or "
            "print it. A rule can `require` a condition, and a kernel can test it in its source."
        )

    def __index__(self) -> NoReturn:
        self.__bool__()

    def __format__(self, specification: str) -> NoReturn:
        self.__bool__()

    def __repr__(self) -> str:
        return "?"
