"""Forms of float32 ops for a GPU's approximate instructions, each within 2^-17 of the true value.

The instructions flush subnormal numbers to zero, so each formula keeps clear of those.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fuser.dtypes import DataType
from fuser.kernel.expressions import Expr
from fuser.ops.exponentials import LOG2_E
from fuser.ops.terms import Term, fma, helper, narrow, primitive, select
from fuser.ops.values import Value, parts


def ex2(x: Term) -> Term:
    return primitive("ex2", x)


@helper
def _coarse_exp(x: Term) -> Term:
    """The square of exp(x / 2), which is normal wherever exp(x) is not 0."""
    root = ex2(x * (LOG2_E / 2)).named("root")
    return root * root


@helper
def _coarse_exp2(x: Term) -> Term:
    """The square of 2^(x / 2), which is normal wherever 2^x is not 0."""
    root = ex2(x * 0.5).named("root")
    return root * root


@helper
def _coarse_sigmoid(x: Term) -> Term:
    """1 / (1 + exp(-x)), with both sides scaled by 2^-32 so that the result may be subnormal."""
    divisor = (ex2(fma(x, -LOG2_E, -32)) + 2.0**-32).named("divisor")
    return primitive("rcp", divisor) * 2.0**-32


def _divide(a: Term, b: Term) -> Term:
    """All but two products is the divisor's alone. The reciprocal of a tiny one would overflow."""
    scale = select(abs(b) < 2.0**-126, b.like(2.0**24), b.like(1))
    return a * (1 / (b * scale)) * scale


_FORMS: dict[str, Callable[..., Term]] = {
    "exp": _coarse_exp,
    "exp2": _coarse_exp2,
    "sigmoid": _coarse_sigmoid,
    "silu": lambda x: x * _coarse_sigmoid(x),
    "div": _divide,
    "truediv": _divide,
}


def lower_coarse(name: str, operands: Sequence[Value], dtype: DataType) -> Expr:
    terms = [Term(part) for operand in operands for part in parts(operand)]
    return narrow(_FORMS[name](*terms), dtype).expr
