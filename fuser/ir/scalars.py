"""Scalars: extents, run-time numbers and expressions of them.

They are interned, so pass fields by position. Construction never folds: `simplify` does.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from fuser.dtypes import DataType
from fuser.graphs import Interned, postorder

Number = bool | int | float | complex


@dataclass(frozen=True, eq=False)
class Scalar(metaclass=Interned):
    dtype: DataType


@dataclass(frozen=True, eq=False)
class Constant(Scalar):
    """`value` is a Python number that `dtype` holds exactly."""

    value: Number


@dataclass(frozen=True, eq=False)
class ScalarInput(Scalar):
    """The argument at `position`. Prints as `i<name>` if it is an integer, else `s<name>`."""

    name: int
    position: int


@dataclass(frozen=True, eq=False)
class Size(Scalar):
    """The size of one axis of the argument at `position`.

    Prints as `i<name>`, or as `T<read_from>.size[axis]` once replace-sizes has made it a read.
    """

    name: int
    position: int
    axis: int
    read_from: int | None


@dataclass(frozen=True, eq=False)
class Stride(Scalar):
    """The stride, in elements, of one axis of the argument at `position`."""

    position: int
    axis: int


@dataclass(frozen=True, eq=False)
class Overlap(Scalar):
    """Whether the memory spans of two tensor arguments intersect."""

    first: int
    second: int


@dataclass(frozen=True, eq=False)
class Misalignment(Scalar):
    """The address of the tensor argument at `position`, modulo 16."""

    position: int


@dataclass(frozen=True, eq=False)
class Opaque(Scalar):
    """A size that a kernel takes as `name`. Only the launcher sees how it comes about."""

    name: str
    value: Scalar


@dataclass(frozen=True, eq=False)
class Variable(Scalar):
    """What the flow gives: a counter, a carried number or an element. Prints as `v<name>`."""

    name: int


@dataclass(frozen=True, eq=False)
class ScalarOp(Scalar):
    """An op of the op table on scalars. `cast` converts to `dtype`."""

    op: str
    operands: tuple[Scalar, ...]


def integer(value: int) -> Scalar:
    return Constant(DataType.Int, int(value))


ZERO = integer(0)
ONE = integer(1)
TRUE: Scalar = Constant(DataType.Bool, True)
FALSE: Scalar = Constant(DataType.Bool, False)

_PREDICATES = {"eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or", "logical_not"}


def apply(op: str, *operands: Scalar | int) -> Scalar:
    """Build size arithmetic or a condition on sizes, such as `apply("ceildiv", n, 4)`."""
    values = tuple(v if isinstance(v, Scalar) else integer(v) for v in operands)
    return ScalarOp(DataType.Bool if op in _PREDICATES else values[-1].dtype, op, values)


def fold(op: str, operands: Iterable[Scalar], empty: Scalar) -> Scalar:
    """Chain a binary op over `operands`: `fold("mul", shape, ONE)` counts elements."""
    result = None
    for operand in operands:
        result = operand if result is None else apply(op, result, operand)
    return empty if result is None else result


def operands_of(scalar: Scalar) -> tuple[Scalar, ...]:
    return scalar.operands if isinstance(scalar, ScalarOp) else ()


def walk(scalars: Iterable[Scalar]) -> list[Scalar]:
    """Every scalar that these depend on, operands first."""
    return postorder(scalars, operands_of)


_variables: weakref.WeakKeyDictionary[Scalar, frozenset[int]] = weakref.WeakKeyDictionary()


def variables_of(scalar: Scalar) -> frozenset[int]:
    """The names of the variables that it depends on. With none, a call's arguments settle it."""

    def parts(node: Scalar) -> tuple[Scalar, ...]:
        return (node.value,) if isinstance(node, Opaque) else operands_of(node)

    if scalar not in _variables:
        for node in postorder([scalar], lambda s: [p for p in parts(s) if p not in _variables]):
            own = [node.name] if isinstance(node, Variable) else []
            _variables[node] = frozenset(own).union(*(_variables[part] for part in parts(node)))
    return _variables[scalar]


def rewriter(rule: Callable[[Scalar], Scalar]) -> Callable[[Scalar], Scalar]:
    """Make a memoised function that applies `rule` to each node, operands first."""
    done: dict[Scalar, Scalar] = {}

    def rewrite(scalar: Scalar) -> Scalar:
        if scalar not in done:
            for node in postorder([scalar], lambda s: [o for o in operands_of(s) if o not in done]):
                rebuilt = node
                if isinstance(node, ScalarOp):
                    rebuilt = ScalarOp(node.dtype, node.op, tuple(done[o] for o in node.operands))
                done[node] = rule(rebuilt)
        return done[scalar]

    return rewrite
