"""Arithmetic, comparisons, casts and activations."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes
from torch.fx import Node

from fuser.dtypes import DataType
from fuser.frontends.torch_backend.fakes import DTYPES, expression, fake
from fuser.frontends.torch_backend.rules.formulas import Formula
from fuser.frontends.torch_backend.rules.registry import Kind, Site, formula, rule
from fuser.ir import lookups, views
from fuser.ir.nodes import TensorView
from fuser.ir.scalars import ONE

# ATen's ops that are one row of our table, in the result's dtype.
_SAME_NAME = """
    abs acos acosh asin asinh atan atan2 atanh bitwise_not ceil cos cosh erf erfc erfinv exp exp2
    expm1 floor fmax fmin frac gcd hypot lgamma log log10 log1p log2 logaddexp maximum minimum neg
    reciprocal relu round rsqrt sigmoid sign silu sin sinh sqrt tan tanh trunc
"""
_WITH_NUMBERS = "copysign bitwise_and bitwise_or bitwise_xor"
_ROWS = {
    **{name: name for name in _SAME_NAME.split()},
    **{name: f"{name}.Tensor {name}.Scalar" for name in _WITH_NUMBERS.split()},
    "bitwise_left_shift": "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar",
    "bitwise_right_shift": "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar",
}


def _row(name: str, first: Formula, *rest: Formula) -> Formula:
    return first.apply(name, *rest)


def _comparison(name: str, site: Site, *operands: Any) -> Any:
    fakes = [fake(a) if isinstance(a, Node) else a for a in site.node.args]
    promotion = ELEMENTWISE_TYPE_PROMOTION_KIND.NO_OPMATH
    common = DTYPES[elementwise_dtypes(*fakes, type_promotion_kind=promotion)[1]]
    return _row(name, *(site.term(site.b.cast(value, common), common) for value in operands))


def _predicate(name: str, site: Site, x: TensorView) -> Formula:
    return site.own(x).apply(name)


for _name, _ops in _ROWS.items():
    formula(_ops)(functools.partial(_row, _name))
for _name in ("logical_not", "logical_and", "logical_or", "logical_xor"):
    formula(_name)(functools.partial(_row, _name))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    rule(f"{_name}.Tensor {_name}.Scalar")(functools.partial(_comparison, _name))
for _name in ("isinf", "isnan", "isneginf", "isposinf", "signbit"):
    rule(_name)(functools.partial(_predicate, _name))


@rule("clone lift_fresh_copy _to_copy prims::convert_element_type")
def clone(site: Site, x: TensorView) -> TensorView:
    return site.b.pointwise("set", x) if x.dtype is site.dtype else x


@rule("copy fill.Tensor")
def copy(site: Site, target: TensorView, x: TensorView) -> TensorView:
    return views.expand(site.b, x, target.shape)


@rule("where.self")
def where(site: Site, condition: TensorView, then: Any, otherwise: Any) -> TensorView:
    b, dtype = site.b, site.dtype
    mask = b.cast(condition, DataType.Bool)
    return b.pointwise("where", mask, b.cast(then, dtype), b.cast(otherwise, dtype))


@rule("masked_fill.Scalar masked_fill.Tensor")
def masked_fill(site: Site, x: TensorView, mask: TensorView, value: Any) -> TensorView:
    return where(site, mask, value, x)


def _scaled(x: Formula, factor: Formula) -> Formula:
    return x if factor.fixed == 1 else x * factor


@formula("add.Tensor add.Scalar")
def add(x: Formula, y: Formula, alpha: Formula) -> Formula:
    return x + _scaled(y, alpha)


@formula("sub.Tensor sub.Scalar")
def sub(x: Formula, y: Formula, alpha: Formula) -> Formula:
    return x - _scaled(y, alpha)


@formula("rsub.Tensor rsub.Scalar")
def rsub(x: Formula, y: Formula, alpha: Formula) -> Formula:
    return sub(y, x, alpha)


@formula("addcmul")
def addcmul(x: Formula, y: Formula, z: Formula, factor: Formula) -> Formula:
    return x + _scaled(y, factor) * z


@formula("prims::fma")
def multiply_add(x: Formula, y: Formula, z: Formula) -> Formula:
    """How Dynamo spells `lerp_` and `addcmul_`. The op table has no fused form."""
    return x * y + z


@formula("addcdiv")
def addcdiv(x: Formula, y: Formula, z: Formula, factor: Formula) -> Formula:
    return x + _scaled(y, factor) / z


@formula("lerp.Scalar lerp.Tensor")
def lerp(start: Formula, end: Formula, weight: Formula) -> Formula:
    # From the nearer end, so that weights of 0 and 1 are exact.
    step = end - start
    return (weight.apply("abs") < 0.5).choose(start + weight * step, end - step * (1 - weight))


def _factor(site: Site, value: Any) -> Formula:
    """The CPU's products and quotients do not round a second operand of one element to 16 bits."""
    if site.on_cpu and isinstance(value, TensorView) and set(value.shape) <= {ONE}:
        return site.term(value, site.dtype.widened)
    return site.term(value)


@rule("mul.Tensor mul.Scalar")
def multiply(site: Site, a: Any, b: Any) -> Formula:
    return site.term(a) * _factor(site, b)


def _divisor(site: Site, y: Formula) -> Formula:
    """On the CPU, eager refuses an integer of 0."""
    is_empty = 0 in map(expression, fake(site.node).shape)
    if site.on_cpu and not site.dtype.is_float and not y.fixed and not is_empty:
        fault = "ZeroDivisionError: an integer is divided by zero"
        if isinstance(y.value, TensorView):
            lookups.refuse(site.b, y.apply("eq", 0).value, fault)
        else:
            site.b.check(y.apply("ne", 0).value, f"{fault}.")
    return y


def _rest(name: str, site: Site, *operands: Any) -> Formula:
    """Numbers are rounded to 16 bits here, as in eager, for that can change the whole result."""
    x, y = (site.term(site.b.cast(value, site.dtype)) for value in operands)
    return x.apply(name, _divisor(site, y))


for _name in ("fmod", "remainder"):
    rule(f"{_name}.Tensor {_name}.Scalar", Kind.DIVISION)(functools.partial(_rest, _name))


@rule("floor_divide", Kind.DIVISION)
def floor_divide(site: Site, a: Any, b: Any) -> Formula:
    return divide(site, a, b, "floor")


@rule("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode", Kind.DIVISION)
def divide(site: Site, a: Any, b: Any, rounding: str | None = None) -> Formula:
    x, y = site.term(a), _divisor(site, _factor(site, b))
    if rounding is None:
        return x / y
    if rounding == "floor":
        return x.apply("floor_divide", y)
    if not site.dtype.is_float:
        return x.apply("div", y)
    return site.own(site.b.cast((x / y).value, site.dtype)).apply("trunc")


@formula("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar")
def power(x: Formula, exponent: Formula) -> Formula:
    # The exponents for which PyTorch's kernel does not call pow either.
    match exponent.fixed:
        case 1:
            return x.apply("set")
        case 2:
            return x * x
        case 3:
            return x * x * x
        case 0.5:
            return x.apply("sqrt")
        case -0.5:
            return x.apply("rsqrt")
        case -1:
            return 1 / x
        case -2:
            return 1 / (x * x)
    return x.apply("pow", exponent)


@formula("clamp clamp.Tensor clamp_min clamp_min.Tensor hardtanh")
def clamp(x: Formula, low: Formula | None, high: Formula | None = None) -> Formula:
    x = x if low is None else x.apply("maximum", low)
    return x if high is None else x.apply("minimum", high)


@formula("clamp_max clamp_max.Tensor")
def clamp_max(x: Formula, high: Formula) -> Formula:
    return x.apply("minimum", high)


@rule("nan_to_num")
def nan_to_num(site: Site, x: TensorView, *replacements: Any) -> Formula:
    y = values = site.own(clone(site, x))
    if x.dtype.is_float:
        largest = torch.finfo(fake(site.node).dtype).max
        defaults = {"isnan": 0, "isposinf": largest, "isneginf": -largest}
        for (test, default), given in zip(defaults.items(), replacements, strict=True):
            y = values.apply(test).choose(y.like(default if given is None else given), y)
    return y


@formula("xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other")
def xlogy(x: Formula, y: Formula) -> Formula:
    return (x.apply("eq", 0) & y.apply("eq", y)).choose(0, x * y.apply("log"))


@formula("sgn")
def sgn(x: Formula) -> Formula:
    return x.apply("sign")


@formula("threshold_backward")
def threshold_backward(grad: Formula, x: Formula, threshold: Formula) -> Formula:
    return (x <= threshold).choose(0, grad)


@formula("sigmoid_backward")
def sigmoid_backward(grad: Formula, y: Formula) -> Formula:
    return grad * (1 - y) * y


@formula("tanh_backward")
def tanh_backward(grad: Formula, y: Formula) -> Formula:
    return grad * (1 - y * y)


@formula("silu_backward")
def silu_backward(grad: Formula, x: Formula) -> Formula:
    gate = x.apply("sigmoid")
    return grad * gate * (1 + x * (1 - gate))


# (1 + tanh(u)) / 2 is sigmoid(2 u), which does not cancel where u is negative.
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def _gelu_gate(x: Formula, approximate: str) -> Formula:
    if approximate == "tanh":
        return (x * (_GELU_LINEAR + _GELU_CUBIC * (x * x))).apply("sigmoid")
    return 0.5 * (1 + (x * math.sqrt(0.5)).apply("erf"))


@formula("gelu")
def gelu(x: Formula, approximate: str) -> Formula:
    return x * _gelu_gate(x, approximate)


@formula("gelu_backward")
def gelu_backward(grad: Formula, x: Formula, approximate: str) -> Formula:
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        slope = gate * (1 - gate) * (_GELU_LINEAR + 3 * _GELU_CUBIC * (x * x))
    else:
        slope = (-0.5 * (x * x)).apply("exp") * (1 / math.sqrt(2 * math.pi))
    return grad * (gate + x * slope)


@formula("native_dropout_backward")
def dropout_backward(grad: Formula, mask: Formula, scale: Formula) -> Formula:
    return grad * mask * scale
