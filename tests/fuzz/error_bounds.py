"""How far a correct kernel may stray from the reference, element by element.

One tolerance cannot serve random programs: `floor` turns an error of one ULP into 1, and a
subtraction can cancel all the digits that were right. So each value carries a radius through the
program. A radius of 0 demands the very bits, as IEEE arithmetic on exact operands does. An infinite
radius says that the contract allows any value, as after a comparison that is too close to call.
"""

import itertools
import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

from fuser.graphs import postorder
from fuser.ir import nodes
from fuser.ir.reference import Evaluator
from fuser.ir.scalars import ScalarOp, operands_of
from fuser.ops.table import OPS, TypeRule

# Four for the kernel and four for NumPy, doubled for the ops that are composed of others.
ULPS = 16
# "About as accurate as a pairwise sum", in units of epsilon times the sum of magnitudes.
SUM_EPSILONS = 24
# The radius of a zero whose sign is free.
UNSIGNED = 5e-324

_ROUNDED_ONCE = {"add", "sub", "mul", "div", "truediv", "reciprocal", "sqrt", "neg", "abs"}
_ROUNDED_ONCE |= {"remainder", "floor_divide", "nextafter", "random_uniform"}
_EXACT_ON_COMPLEX = {"set", "segment_set", "cast", "neg", "add", "sub", "real", "imag", "conj"}
_FREE_ZERO = {"maximum", "minimum", "fmax", "fmin", "relu", "sign", "frac"}
# Their extremes over a box of operands lie at its corners, or else do not exceed those.
_TAME = {"set", "segment_set", "cast", "add", "sub", "mul", "neg", "abs", "relu", "sign", "real"}
_TAME |= {"maximum", "minimum", "fmax", "fmin", "floor", "ceil", "round", "trunc", "imag", "conj"}
_TAME |= {"lt", "le", "gt", "ge", "isnan", "isinf", "isfinite", "isposinf", "isneginf", "complex"}
_TAME_IF_REAL = {"exp", "exp2", "expm1", "tanh", "sigmoid", "erf", "erfc", "atan", "asinh", "sinh"}
_TAME_IF_REAL |= {"sqrt", "cbrt", "log", "log2", "log10", "log1p", "logaddexp", "signbit", "hypot"}
_PERIODIC = {"sin", "cos", "tan", "frac", "lgamma"}


class Ball(NamedTuple):
    value: np.ndarray
    radius: np.ndarray


def bounded(fusion, inputs):
    """A `Ball` for each tensor that an output needs. The inputs are left as they are."""
    interpreter = Evaluator(fusion, inputs)
    outputs = [output.tensor for output in (*fusion.results, *fusion.writes)]
    balls = {}

    def parts(value):
        return value.operands if isinstance(value, nodes.TensorView) else operands_of(value)

    with np.errstate(all="ignore"):
        for node in postorder(outputs, parts):
            operands = [balls[part] for part in parts(node)]
            if isinstance(node, nodes.TensorView):
                value = interpreter.compute(node, [ball.value for ball in operands])
                radius = _tensor_radius(interpreter, node, operands, value)
            else:
                value, radius = interpreter.scalar(node), 0.0
                if isinstance(node, ScalarOp):
                    radius = _pointwise(node.op, node.dtype, operands, value)
            radius = np.broadcast_to(radius, value.shape)
            balls[node] = Ball(value, _settled(node.dtype, value, radius))
    return balls


def mismatches(actual, ball):
    """Where `actual` is outside the ball."""
    if actual.dtype.kind in "biu":
        return (actual != ball.value) & (ball.radius == 0)
    got, want = wide(actual), wide(ball.value)
    with np.errstate(all="ignore"):
        close = (ball.radius > 0) & (np.abs(got - want) <= ball.radius)
    same = _identical(got.real, want.real) & _identical(got.imag, want.imag)
    return ~(same | close | np.isinf(ball.radius))


def wide(array):
    return np.asarray(array).astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _identical(a, b):
    return ((a == b) & (np.signbit(a) == np.signbit(b))) | (np.isnan(a) & np.isnan(b))


def _limits(dtype):
    return ml_dtypes.finfo(dtype.real.numpy)


def _is_inexact(dtype):
    return dtype.is_float or dtype.is_complex


def _unknown_where(mask, radius=0.0):
    return np.where(mask, np.inf, radius)


def _settled(dtype, value, radius):
    """An integer is either right or unknown, and so is a float that may have overflowed."""
    radius = _unknown_where(np.isnan(radius), radius)
    if not _is_inexact(dtype):
        return _unknown_where(radius > 0)
    fits = np.abs(wide(value)) + radius < float(_limits(dtype).max)
    return _unknown_where((radius > 0) & ~fits, radius)


def _rounding(dtype, value, error):
    """`error`, made in the type that kernels compute in, plus the rounding to `dtype`."""
    limits = _limits(dtype)
    size = np.abs(wide(value))
    radius = error + float(limits.eps) * size + ULPS * float(limits.smallest_subnormal)
    return np.where(np.isfinite(size), radius, np.inf if dtype.is_complex else 0)


def _epsilon(dtype):
    return float(_limits(dtype.compute).eps)


def _tensor_radius(interpreter, tensor, operands, value):
    op = tensor.op
    radii = [ball.radius for ball in operands]
    match op:
        case nodes.Input() | nodes.Iota():
            return 0.0
        case nodes.Pointwise():
            return _pointwise(op.name, tensor.dtype, operands, value)
        case nodes.Gather():
            picked = interpreter.apply(tensor, [radii[0], operands[1].value])
            return picked + radii[1]
        case nodes.Scatter():
            return _scatter(interpreter, tensor, operands, value)
        case nodes.Reduce() | nodes.Scan():
            return _reduction(tensor, operands[0], value)
        case nodes.Call() if op.name == "argsort":
            return _unknown_where((radii[0] > 0).any(dict(op.attributes)["dim"], keepdims=True))
        case nodes.Call():
            return _product(interpreter, tensor, operands, value)
    return interpreter.apply(tensor, radii)


def _pointwise(name, dtype, operands, value):
    if name == "where":
        condition, a, b = operands
        return condition.radius + np.where(condition.value, a.radius, b.radius)
    row = OPS[name]
    is_complex = any(ball.value.dtype.kind == "c" for ball in operands)
    radius = _propagated(row, dtype, operands, value, is_complex)
    values = [wide(ball.value) for ball in operands]
    if name in ("signbit", "copysign"):
        radius = _unknown_where(np.isnan(values[-1]), radius)
    if not _is_inexact(dtype):
        if name == "cast" and dtype.is_integer and operands[0].value.dtype.kind not in "biu":
            limits, whole = np.iinfo(dtype.numpy), np.trunc(values[0].real)
            radius = _unknown_where(~((whole >= limits.min) & (whole < limits.max)), radius)
        return radius
    if (
        name in _EXACT_ON_COMPLEX
        if is_complex
        else row.exact or name in _ROUNDED_ONCE | {"complex"}
    ):
        return radius + (UNSIGNED * (wide(value) == 0) if name in _FREE_ZERO else 0)
    size = np.abs(wide(value))
    if is_complex:
        # The contract leaves out infinite parts, and complex functions are good only by modulus.
        radius = _unknown_where(~np.isfinite(sum(np.abs(v) ** 2 for v in values)), radius)
        if name not in ("mul", "div", "truediv", "reciprocal", "abs"):
            size = (size + 1) * (1 + sum(np.abs(v) for v in values))
    if name in ("random_normal", "lgamma"):
        size = size + 1
    if name == "logaddexp":
        # Its last addition cancels near 0, where its stated bound is absolute.
        radius = radius + 4 * _epsilon(dtype)
    return radius + _rounding(dtype, value, ULPS * _epsilon(dtype) * size)


def _propagated(row, dtype, operands, value, is_complex):
    """The effect of the operands' errors, found by trying the corners of their box."""
    radii = [ball.radius for ball in operands]
    if not any(radius.any() for radius in radii):
        return np.zeros(value.shape)
    centre, radius = wide(value), np.zeros(value.shape)
    for corner in itertools.product(*map(_corners, operands)):
        moved = wide(row.evaluate(*corner, dtype=dtype))
        same = _identical(moved.real, centre.real) & _identical(moved.imag, centre.imag)
        radius = np.maximum(radius, np.where(same, 0, np.abs(moved - centre) + UNSIGNED))

    blurred = sum(radii) > 0
    values = [wide(ball.value) for ball in operands]
    unknown = np.isinf(sum(radii))
    if row.name in ("eq", "ne"):
        unknown = unknown | (blurred & (np.abs(values[0] - values[1]) <= sum(radii)))
    elif row.name == "isreal" or (row.name == "cast" and dtype.value == "bool"):
        part = values[0].imag if row.name == "isreal" else values[0].real
        unknown = unknown | (blurred & (np.abs(part) <= radii[0]))
    elif is_complex and row.name == "sign":
        unknown = unknown | blurred
    elif row.name not in _TAME and (is_complex or row.name not in _TAME_IF_REAL):
        # A pole, a jump or a peak may lie between the corners unless the box is small and flat.
        unknown = unknown | (radius > np.abs(centre) / 8) | (blurred & ~np.isfinite(centre))
        for operand, error in zip(values, radii, strict=True):
            unknown = unknown | (error > np.abs(operand) / 16)
        if row.name in _PERIODIC or (is_complex and row.rule is TypeRule.FLOAT):
            unknown = unknown | (radii[0] > 1 / 16)
        if row.name in ("mod", "fmod", "remainder"):
            quotient = np.abs(values[0] / values[1])
            unknown = unknown | (radii[0] + quotient * radii[1] > np.abs(values[1]) / 16)
        if row.name == "pow" and not is_complex:
            unknown = unknown | ((radii[1] > 0) & (values[0] < 0))
        radius = 2 * radius
    return _unknown_where(unknown, radius)


def _corners(ball):
    if ball.value.dtype.kind in "biu" or not ball.radius.any():
        return [ball.value]
    steps = (-1 - 1j, -1 + 1j, 1 - 1j, 1 + 1j) if ball.value.dtype.kind == "c" else (-1, 1)
    moved = [(wide(ball.value) + step * ball.radius).astype(ball.value.dtype) for step in steps]
    return [np.where(ball.radius > 0, corner, ball.value) for corner in moved]


def _reduction(tensor, ball, value):
    name, dtype = tensor.op.name, tensor.dtype
    if isinstance(tensor.op, nodes.Scan):
        dims = (tensor.op.dim,)

        def over(ufunc, array, **_):
            return ufunc.accumulate(array, dims[0])
    else:
        dims = tuple(dim for dim, axis in enumerate(tensor.root) if axis.is_reduction)

        def over(ufunc, array, **initial):
            return ufunc.reduce(array, dims, **initial)

    values, radius = wide(ball.value), ball.radius
    worst = over(np.maximum, radius, initial=0)
    if name in ("argmax", "argmin"):
        signed = values if name == "argmax" else -values
        contenders = ~(signed + radius < (signed - radius).max(dims, keepdims=True))
        return _unknown_where(np.isinf(worst) | ((worst > 0) & (contenders.sum(dims) > 1)))
    if not _is_inexact(dtype):
        return worst
    if name in ("max", "min"):
        finite = np.isfinite(wide(value))
        return np.where(
            finite, worst + UNSIGNED * (wide(value) == 0), _unknown_where(np.isinf(worst))
        )

    limits, count = _limits(dtype.compute), over(np.add, np.ones(values.shape))
    sizes = np.where(np.isfinite(values), np.abs(values), float(name == "prod"))
    if name == "sum":
        total = over(np.add, sizes + radius)
        # A running sum has to round at every step.
        steps = SUM_EPSILONS + (np.sqrt(count) if isinstance(tensor.op, nodes.Scan) else 0)
        error = over(np.add, radius) + steps * _epsilon(dtype) * total
        risky = ~(total < float(limits.max) / 2)
    else:
        top = over(np.multiply, sizes + radius)
        error = top - over(np.multiply, sizes) + 2 * count * _epsilon(dtype) * top
        # In some order of its factors, the product may leave the range of the type.
        risky = ~(over(np.multiply, np.maximum(sizes + radius, 1)) < float(limits.max) / 2)
        small = np.where(sizes + radius > 0, np.clip(sizes - radius, 0, 1), 1)
        risky |= over(np.multiply, small) < 2 * float(limits.smallest_normal)
    return _unknown_where(risky, _rounding(dtype, value, error))


def _scatter(interpreter, tensor, operands, value):
    base, index, values = operands
    if index.radius.any():
        return np.inf
    radius = interpreter.apply(tensor, [base.radius, index.value, values.radius])
    if not (tensor.op.accumulate and _is_inexact(tensor.dtype)):
        return radius
    total = interpreter.apply(tensor, [abs(wide(base.value)), index.value, abs(wide(values.value))])
    steps = index.value.shape[tensor.op.dim] + 1
    error = radius + steps * float(_limits(tensor.dtype).eps) * total
    return _unknown_where(~np.isfinite(error), _rounding(tensor.dtype, value, error))


def _product(interpreter, tensor, operands, value):
    if not _is_inexact(tensor.dtype):
        return math.inf if any(ball.radius.any() for ball in operands) else 0.0
    sizes = [np.abs(wide(ball.value)) for ball in operands]
    top = interpreter.apply(tensor, [s + b.radius for s, b in zip(sizes, operands, strict=True)])
    steps = operands[0].value.shape[-1] + 2
    error = top - interpreter.apply(tensor, sizes) + steps * _epsilon(tensor.dtype) * top
    risky = ~(top < float(_limits(tensor.dtype).max) / 2)
    return _unknown_where(risky, _rounding(tensor.dtype, value, error))
