"""Kernel expressions with Python's operators, so that a formula reads as one."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence

from fuser.dtypes import DataType
from fuser.graphs import postorder
from fuser.kernel.expressions import Apply, Const, Expr, Function, Prim, Symbol
from fuser.kernel.primitives import splat
from fuser.ops.values import real_constant


class Term:
    """An expression, and the names given to the values that it was made from.

    Each operator is one primitive. A Python number takes the type of the term beside it.
    """

    def __init__(self, expr: Expr, sources: Sequence[Term] = (), name: str | None = None) -> None:
        self.expr = expr
        self.sources = sources
        self.name = name

    @property
    def dtype(self) -> DataType:
        return self.expr.dtype

    @property
    def known(self) -> float | None:
        """The value, if it is a constant."""
        return self.expr.value if isinstance(self.expr, Const) else None

    def named(self, name: str) -> Term:
        """The same value, which a helper's source will call `name`."""
        return Term(self.expr, (self,), name)

    def like(self, number: float) -> Term:
        return Term(real_constant(number, self.dtype))

    def to(self, dtype: DataType) -> Term:
        return self if dtype is self.dtype else primitive("convert", self, dtype=dtype)

    def view(self, dtype: DataType) -> Term:
        return primitive("bitcast", self, dtype=dtype)

    @property
    def bits(self) -> Term:
        """A float's encoding, as a signed integer."""
        return self.view(DataType.Int32 if self.dtype is DataType.Float else DataType.Int)

    @property
    def unsigned(self) -> Term:
        return self.to(DataType.UInt32 if self.dtype.itemsize == 4 else DataType.UInt64)

    def eq(self, other: Operand) -> Term:
        return primitive("eq", self, other, dtype=DataType.Bool)

    def ne(self, other: Operand) -> Term:
        return primitive("ne", self, other, dtype=DataType.Bool)

    def __lt__(self, other: Operand) -> Term:
        return primitive("lt", self, other, dtype=DataType.Bool)

    def __le__(self, other: Operand) -> Term:
        return primitive("le", self, other, dtype=DataType.Bool)

    def __gt__(self, other: Operand) -> Term:
        return primitive("lt", other, self, dtype=DataType.Bool)

    def __ge__(self, other: Operand) -> Term:
        return primitive("le", other, self, dtype=DataType.Bool)

    def __add__(self, other: Operand) -> Term:
        return primitive("add", self, other)

    def __radd__(self, other: float) -> Term:
        return primitive("add", other, self)

    def __sub__(self, other: Operand) -> Term:
        return primitive("sub", self, other)

    def __rsub__(self, other: float) -> Term:
        return primitive("sub", other, self)

    def __mul__(self, other: Operand) -> Term:
        return primitive("mul", self, other)

    def __rmul__(self, other: float) -> Term:
        return primitive("mul", other, self)

    def __truediv__(self, other: Operand) -> Term:
        return primitive("div", self, other)

    def __rtruediv__(self, other: float) -> Term:
        return primitive("div", other, self)

    def __and__(self, other: Operand) -> Term:
        return primitive("and", self, other)

    def __or__(self, other: Operand) -> Term:
        return primitive("or", self, other)

    def __xor__(self, other: Operand) -> Term:
        return primitive("xor", self, other)

    def __lshift__(self, other: Operand) -> Term:
        return primitive("shl", self, other)

    def __rshift__(self, other: Operand) -> Term:
        return primitive("shr", self, other)

    def __neg__(self) -> Term:
        return primitive("neg", self)

    def __invert__(self) -> Term:
        return primitive("not", self)

    def __abs__(self) -> Term:
        return primitive("abs", self)


Operand = Term | float


def primitive(
    op: str,
    *operands: Operand,
    dtype: DataType | None = None,
    detail: DataType | str | None = None,
) -> Term:
    """A lane-by-lane primitive. Numbers, and by default the result, have the last term's type."""
    last = [operand for operand in operands if isinstance(operand, Term)][-1]
    terms = [o if isinstance(o, Term) else last.like(o) for o in operands]
    exprs = tuple(term.expr for term in terms)
    return Term(Prim(dtype or last.dtype, max(e.lanes for e in exprs), op, exprs, detail), terms)


def fma(a: Operand, b: Operand, c: Operand) -> Term:
    """a * b + c. Some targets round twice, so no formula may rely on an exact product."""
    return primitive("fma", a, b, c)


def select(condition: Term, a: Operand, b: Operand) -> Term:
    return primitive("select", condition, a, b)


def sqrt(x: Term) -> Term:
    return primitive("sqrt", x)


def at_least(x: Term, low: Operand) -> Term:
    """Keeps a NaN in `x`."""
    return primitive("max", low, x)


def at_most(x: Term, high: Operand) -> Term:
    """Keeps a NaN in `x`."""
    return primitive("min", high, x)


def clamp(x: Term, low: float, high: float) -> Term:
    return at_most(at_least(x, low), high)


def libm(name: str, *operands: Term) -> Term:
    return primitive("libm", *operands, detail=name)


def narrow(x: Term, dtype: DataType) -> Term:
    return x if dtype.compute is dtype else primitive("narrow", x, detail=dtype)


def branch(unusual: Term, general: Term, usual: Term) -> Term:
    """A helper's result: `general` if any lane is `unusual`, else the cheaper `usual`.

    The two must agree to the bit on the other lanes, or a result would depend on its neighbours.
    """
    if unusual.expr.lanes > 1:
        unusual = Term(Prim(DataType.Bool, 1, "any", (unusual.expr,), None), (unusual,))
    return select(unusual, general, usual)


def polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    """Horner's rule, with the lowest power first. A long one is two chains, of half the latency."""
    if len(coefficients) < 8:
        return _horner(x, coefficients)
    square = x * x
    even, odd = (_horner(square, coefficients[k::2]) for k in (0, 1))
    return fma(odd, x, even)


def _horner(x: Term, coefficients: Sequence[float]) -> Term:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def odd_series(x: Term, table: Mapping[DataType, Sequence[float]]) -> Term:
    """x + x^3 P(x^2)"""
    square = (x * x).named("square")
    return fma(x * square, polynomial(square, table[x.dtype]).named("series"), x)


def helper(formula: Callable[..., Term]) -> Callable[..., Term]:
    """Make a formula a function of the generated source.

    It keeps its name and its parameters' names, and its docstring's first line is its comment.
    """

    @functools.cache
    def define(dtypes: tuple[DataType, ...], lanes: int) -> Function:
        names = inspect.signature(formula).parameters
        symbols = tuple(Symbol(d, lanes, name) for d, name in zip(dtypes, names, strict=True))
        result = formula(*map(Term, symbols))
        terms = postorder([result], lambda term: term.sources)
        named = {t.expr: t.name for t in terms if t.name and t.expr.children}
        comment = (formula.__doc__ or "").partition("\n")[0]
        name = formula.__name__.strip("_")
        return Function(name, symbols, result.expr, comment, tuple(named.items()))

    @functools.wraps(formula)
    def call(*operands: Term) -> Term:
        lanes = max(operand.expr.lanes for operand in operands)
        function = define(tuple(operand.dtype for operand in operands), lanes)
        exprs = tuple(splat(operand.expr, lanes) for operand in operands)
        return Term(Apply(function.body.dtype, lanes, function, exprs), operands)

    return call
