"""Elementwise functions. NumPy itself picks each one's dtypes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fuser.dtypes import DataType
from fuser.frontends.jit import arrays, numbers
from fuser.frontends.jit.arrays import Array, as_array
from fuser.frontends.jit.numbers import example, is_number
from fuser.frontends.jit.registry import IMPLEMENTATIONS, implements, is_special
from fuser.frontends.jit.rules import selections
from fuser.frontends.jit.trace import current, data_type, refuse
from fuser.ir import control, views
from fuser.ir.nodes import TensorView, Value
from fuser.ir.scalars import Constant
from fuser.ops.table import OPS, TypeRule


def op(name: str, *operands: Any) -> Any:
    return current().b.pointwise(name, *operands)


def _row(name: str) -> Callable[..., Any]:
    def build(*operands: Value) -> Any:
        if OPS[name].rule is TypeRule.LOGICAL:
            operands = tuple(map(truth, operands))
        return op(name, *operands)

    return build


def truth(x: Any) -> Any:
    return x if x.dtype is DataType.Bool else op("ne", x, 0)


def _power(base: Any, exponent: Any) -> Any:
    fixed = exponent.value if isinstance(exponent, Constant) else None
    if fixed == 2:
        return op("mul", base, base)
    if base.dtype.is_float and fixed in (0.5, -1):
        return op("sqrt" if fixed == 0.5 else "reciprocal", base)
    if fixed in (3, 4) and base.dtype.itemsize > 2:
        square = op("mul", base, base)
        return op("mul", square, base if fixed == 3 else square)
    return op("pow", base, exponent)


def _sign(x: Any) -> Any:
    return op("where", op("isnan", x), x, op("sign", x)) if x.dtype.is_float else op("sign", x)


def _heaviside(x: Any, at_zero: Any) -> Any:
    return op("where", op("eq", x, 0), at_zero, op("maximum", _sign(x), 0))


def _lcm(x: Any, y: Any) -> Any:
    return op("mul", op("floor_divide", op("abs", x), op("gcd", x, y)), op("abs", y))


def _times_logarithm(name: str) -> Callable[..., Any]:
    def formula(x: Any, y: Any) -> Any:
        vanishes = op("logical_and", op("eq", x, 0), op("eq", y, y))
        return op("where", vanishes, 0, op("mul", x, op(name, y)))

    return formula


_SAME_NAME = (
    "add floor_divide remainder fmod sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan "
    "sinh cosh tanh hypot logaddexp maximum minimum fmax fmin floor ceil trunc copysign nextafter "
    "signbit isnan isinf isfinite logical_and logical_or logical_xor logical_not bitwise_and "
    "bitwise_or bitwise_xor gcd"
)
_OTHER_NAME = {
    "subtract": "sub",
    "multiply": "mul",
    "divide": "truediv",
    "negative": "neg",
    "positive": "set",
    "absolute": "abs",
    "fabs": "abs",
    "rint": "round",
    "conjugate": "conj",
    "invert": "bitwise_not",
    "left_shift": "bitwise_left_shift",
    "right_shift": "bitwise_right_shift",
    "arctan2": "atan2",
} | {f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")}
_COMPARISONS = {
    np.equal: "eq",
    np.not_equal: "ne",
    np.less: "lt",
    np.less_equal: "le",
    np.greater: "gt",
    np.greater_equal: "ge",
}
_FORMULAS: dict[object, Callable[..., Any]] = {
    **{getattr(np, name): _row(name) for name in _SAME_NAME.split()},
    **{getattr(np, name): _row(row) for name, row in _OTHER_NAME.items()},
    **{ufunc: _row(row) for ufunc, row in _COMPARISONS.items()},
    np.power: _power,
    np.float_power: _row("pow"),
    **dict.fromkeys((np.deg2rad, np.radians), lambda x: op("mul", x, math.pi / 180)),
    **dict.fromkeys((np.rad2deg, np.degrees), lambda x: op("mul", x, 180 / math.pi)),
    np.square: lambda x: op("mul", x, x),
    np.reciprocal: lambda x: op("div", 1, x) if x.dtype.is_integer else op("reciprocal", x),
    np.sign: _sign,
    np.heaviside: _heaviside,
    np.lcm: _lcm,
}
_SCIPY: dict[str, Callable[..., Any]] = {
    **{name: _row(name) for name in ("erf", "erfc", "erfinv", "erfcinv")},
    "expit": _row("sigmoid"),
    "gammaln": _row("lgamma"),
    "xlogy": _times_logarithm("log"),
    "xlog1py": _times_logarithm("log1p"),
    "ndtr": lambda x: op("mul", op("erfc", op("mul", x, -math.sqrt(0.5))), 0.5),
}


def formula_of(ufunc: np.ufunc) -> Callable[..., Any]:
    found = _SCIPY.get(ufunc.__name__) if is_special(ufunc) else _FORMULAS.get(ufunc)
    return found or refuse(f"`{ufunc.__name__}` has no rule")


def operand(value: Any) -> Any:
    return value if is_number(value) else as_array(value)


def _kind(value: Any) -> Any:
    """A dtype, or the type of a Python number, which gives way to the other operand's."""
    kind = value.weak_type if type(value) is Array else type(example(value))
    if kind in (int, float, complex):
        return kind
    return value.dtype if type(value) is Array else np.dtype(kind)


def result_type(*values: Any) -> np.dtype[Any]:
    def kind(value: Any) -> Any:
        if not isinstance(value, Array | selections.Selection):
            return example(value)
        return value.weak_type() if type(value) is Array and value.weak_type else value.dtype

    return np.result_type(*map(kind, values))


def convert(value: Any, dtype: Any) -> Any:
    """An array as a tensor of `dtype`, or a number as a scalar."""
    if is_number(value):
        return numbers.as_scalar(value, data_type(dtype))
    array = as_array(value)
    return _cast(array, array.read(), np.dtype(dtype))


def _loose(value: Any, dtype: np.dtype[Any]) -> Any:
    """The same, but what needs no tensor gets none."""
    if type(value) is Array and control.fits_scalar(data_type(dtype)):
        return _cast(value, value.loose(), dtype)
    return convert(value, dtype)


def _cast(array: Array, value: Any, dtype: np.dtype[Any]) -> Any:
    if dtype == np.bool_:
        return truth(value)
    if dtype.kind in "iu" and not array.python_types.isdisjoint((int, float)):
        require_within(array, dtype)
    return current().b.cast(value, data_type(dtype))


def require_within(x: Array, dtype: np.dtype[Any]) -> None:
    """NumPy raises an error for a single number that an integer dtype cannot hold."""
    held = x.read().dtype.numpy
    limits, is_integer = np.iinfo(dtype), held.kind in "biu"
    if np.can_cast(held, dtype) or (
        x.types <= {bool, int, dtype.type} and x.python_types and x.bound <= -limits.min
    ):
        return
    value = current().b.cast(x.loose(), DataType.Int if held.kind == "i" else DataType.Double)
    high = min(limits.max, 2**63 - 1 if is_integer else 2**62)
    inside = op("logical_and", op("ge", value, limits.min), op("le", value, high))
    current().b.require(inside, f"{dtype} cannot hold a number.")


def filler(value: Any, dtype: Any) -> Array:
    """One number, as NumPy stores it in an array of this dtype."""
    if as_array(value).ndim:
        raise ValueError("setting an array element with a sequence")
    if np.dtype(dtype).kind in "iu" and is_number(value):
        value = numbers.on_host(int, value)
    elif np.dtype(dtype).kind in "iu":
        require_within(as_array(value), np.dtype(dtype))
    return Array(as_tensor(convert(value, dtype)))


def as_tensor(value: Value) -> TensorView:
    if isinstance(value, TensorView):
        return value
    return views.full(current().b, (), value, value.dtype)


def combined(value: Value, operands: Sequence[Any]) -> Array:
    tensor = as_tensor(value)
    return arrays.result(tensor, arrays.common_order(operands, tensor.ndim))


def store(value: Array, out: Any, casting: Any = "same_kind", where: Any = True) -> Array:
    """Honour an `out=` argument."""
    if out is None:
        return value
    if type(out) is not Array or out.is_scalar:
        raise TypeError("`out` must be an array")
    if not np.can_cast(value.dtype, out.dtype, casting):
        raise TypeError(f"Cannot cast a result from {value.dtype} to {out.dtype} by {casting!r}")
    if value.ndim > out.ndim:
        raise ValueError(f"An output of rank {out.ndim} cannot hold one of rank {value.ndim}")
    stored = convert(value, out.dtype)
    if where is not True:
        if as_array(where).dtype != np.bool_:
            raise TypeError("`where` must be boolean")
        stored = op("where", convert(where, bool), stored, out.read())
    out.write(stored)
    return out


@implements("ufunc")
def dispatch(ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: dict[str, Any]) -> Any:
    if method == "__call__" and all(map(is_number, inputs)) and not options and ufunc.nout == 1:
        return numbers.on_host(ufunc, *inputs)
    if "out" in options and ufunc.nout == 1:
        options = options | {"out": out[0] if type(out := options["out"]) is tuple else out}
    elif method == "__call__" and len(inputs) == ufunc.nin + 1 == ufunc.nargs:
        inputs, options = inputs[:-1], options | {"out": inputs[-1]}
    if (chosen := selections.find([*inputs, *options.values()])) is not None:
        return selections.call(ufunc, inputs, options) if method == "__call__" else chosen.refuse()
    if special := IMPLEMENTATIONS.get(ufunc if method == "__call__" else (ufunc, method)):
        return special(*inputs, **options)
    if method == "outer":
        x, y = map(as_array, inputs)
        return ufunc(x[(..., *[None] * y.ndim)], y, **options)
    if method != "__call__" or len(inputs) != ufunc.nin:
        refuse(f"`{ufunc.__name__}.{method}` has no rule")
    return _apply(ufunc, formula_of(ufunc), inputs, **options)


def _apply(
    ufunc: np.ufunc,
    formula: Callable[..., Any],
    inputs: Sequence[Any],
    out: Any = None,
    where: Any = True,
    dtype: Any = None,
    casting: Any = "same_kind",
) -> Array:
    operands = [operand(value) for value in inputs]
    kinds = tuple(map(_kind, operands))
    if ufunc in _COMPARISONS and all(np.dtype(kind).kind in "iu" for kind in kinds):
        # A Python integer is compared by value, and need not fit the other operand's dtype.
        kinds = tuple(
            x.dtype if type(x) is Array else k for x, k in zip(operands, kinds, strict=True)
        )
    signature: Any = (*[None] * ufunc.nin, None if dtype is None else np.dtype(dtype))
    *dtypes, _ = ufunc.resolve_dtypes((*kinds, None), signature=signature, casting=casting)
    is_integer_power = ufunc is np.power and dtypes[1].kind in "iu"
    if is_integer_power and is_number(operands[1]) and operands[1] < 0:
        raise ValueError("Integers to negative integer powers are not allowed.")
    if is_integer_power and type(operands[1]) is Array and operands[1].dtype.kind == "i":
        current().b.require(op("ge", operands[1].loose(), 0), "an integer has a negative exponent.")
    if ufunc in _COMPARISONS and all(each.kind in "iu" for each in dtypes):
        value = _compare_integers(formula, operands, dtypes)
    else:
        value = formula(*map(_loose, operands, dtypes))
    return store(combined(value, operands), out, casting, where)


def _compare_integers(
    compare: Callable[..., Any], operands: list[Any], dtypes: list[np.dtype[Any]]
) -> Any:
    """NumPy compares integers by value, even where no dtype holds both."""
    for side, value in enumerate(operands):
        limits = np.iinfo(dtypes[side])
        if type(example(value)) is int and not limits.min <= value <= limits.max:
            pair = [0, 0]
            pair[side] = 1 if value > 0 else -1
            answer = compare(*(convert(each, np.int64) for each in pair))
            return views.full_like(current().b, operands[1 - side].read(), answer, DataType.Bool)
    values = list(map(_loose, operands, dtypes))
    if dtypes[0] == dtypes[1]:
        return compare(*values)
    signed = [dtype.kind for dtype in dtypes].index("i")
    if_negative = compare(*(convert(int(side != signed), np.int64) for side in range(2)))
    otherwise = compare(*(current().b.cast(value, DataType.UInt64) for value in values))
    return op("where", op("lt", values[signed], 0), if_negative, otherwise)


@implements("function")
def call_function(function: Any, args: Any, options: dict[str, Any]) -> Any:
    """One of NumPy's functions."""
    if selections.find([*args, *options.values()]) is not None:
        return selections.call(function, args, options)
    ours = IMPLEMENTATIONS.get(function) or refuse(f"`{function.__name__}` has no rule")
    return ours(*args, **options)


@implements(np.divmod)
def _divmod(x: Any, y: Any) -> Any:
    return np.floor_divide(x, y), np.remainder(x, y)


@implements(np.where)
def _where(condition: Any, *choices: Any) -> Any:
    if not choices:
        refuse("the size of what `where` gives depends on data")
    condition, x, y = map(operand, (condition, *choices))
    dtype = result_type(x, y)
    value = op("where", convert(condition, bool), convert(x, dtype), convert(y, dtype))
    array = combined(value, [condition, x, y])
    array.is_scalar = False
    return array


@implements(np.select)
def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    if any(as_array(condition).dtype != np.bool_ for condition in condlist):
        raise TypeError("the conditions must be boolean")
    dtype = result_type(*map(operand, [*choicelist, default]))
    chosen = as_array(default).astype(dtype)
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        chosen = _where(condition, choice, chosen)
    return chosen


@implements(np.clip)
def _clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, **named: Any) -> Any:
    if (a_min is not None or a_max is not None) and ("min" in named or "max" in named):
        raise ValueError("the bounds are given twice")
    low, high = named.pop("min", a_min), named.pop("max", a_max)
    a = as_array(a)
    if a.dtype.kind in "iu":
        limits = np.iinfo(a.dtype)
        low = None if type(example(low)) is int and low <= limits.min else low
        high = None if type(example(high)) is int and high >= limits.max else high
    value = a.astype(result_type(a, *(operand(v) for v in (low, high) if v is not None)))
    for bound, ufunc, name in ((low, np.maximum, "clamp_min"), (high, np.minimum, "clamp_max")):
        if bound is not None:
            is_real = value.dtype.kind == "f"
            value = _apply(ufunc, _row(name), [value, bound]) if is_real else ufunc(value, bound)
    return store(value[()], out, **named)


@implements(np.round, np.around)
def _round(a: Any, decimals: int = 0, out: Any = None) -> Any:
    if is_number(a):
        return numbers.on_host(np.round, a, decimals)
    decimals = operator.index(decimals)
    scale = 10.0 ** abs(decimals)
    if a.dtype.kind in "iu":
        value = +a if decimals >= 0 else (np.rint(a / scale) * scale).astype(a.dtype)
    elif decimals:
        value = np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale
    else:
        value = np.rint(a)
    return store(value, out)


def _part(name: str) -> Callable[[Any], Any]:
    def part(val: Any) -> Any:
        if is_number(val):
            return getattr(val, name)
        if name == "real" and val.dtype.kind != "c":
            return val
        value = op(name, val.read()) if val.dtype.kind == "c" else np.zeros_like(val).read()
        array = combined(value, [val])
        if not array.is_scalar:
            # NumPy's is a view, which a write to either would have to reach.
            array.memory, array.is_dense = val.memory.twin(array.read()), False
            array.is_writable = val.is_writable and val.dtype.kind == "c"
        return array

    return part


implements(np.real)(_part("real"))
implements(np.imag)(_part("imag"))


@implements(np.angle)
def _angle(z: Any, deg: bool = False) -> Any:
    angle = np.arctan2(np.imag(z), np.real(z))
    return angle * (180 / math.pi) if deg else angle


@implements(np.nan_to_num)
def _nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    x = as_array(x)
    if x.dtype.kind == "c":
        refuse("`nan_to_num` has no rule for complex numbers")
    if x.dtype.kind != "f":
        return x.copy("K")
    limits = np.finfo(x.dtype)
    value = np.where(np.isnan(x), nan, x)
    value = np.where(x == math.inf, limits.max if posinf is None else posinf, value)
    return np.where(x == -math.inf, limits.min if neginf is None else neginf, value).astype(x.dtype)


@implements(np.isclose)
def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    a, b = operand(a), operand(b) * 1.0
    close = (np.abs(a - b) <= atol + rtol * np.abs(b)) & np.isfinite(b) | (a == b)
    return close | np.isnan(a) & np.isnan(b) if equal_nan else close


@implements(np.sinc)
def _sinc(x: Any) -> Any:
    y: Any = np.multiply(math.pi, as_array(x))
    y = np.where(y == 0, np.finfo(y.dtype).eps, y)
    return np.sin(y) / y


@implements(np.polyval)
def _polyval(p: Any, x: Any) -> Any:
    total = np.zeros_like(as_array(x))
    for coefficient in as_array(p):
        total = total * x + coefficient
    return total


@implements(np.copyto)
def _copyto(dst: Any, src: Any, casting: str = "same_kind", where: Any = True) -> None:
    value = as_array(src)
    if arrays.is_scalar(src):
        value = Array(as_tensor(convert(src, result_type(dst, src))))
    store(value, dst, casting, where)


implements(np.allclose)(lambda *args, **options: np.all(np.isclose(*args, **options)))
implements(np.fix)(np.trunc)
implements(np.isposinf)(lambda x: x == math.inf)
implements(np.isneginf)(lambda x: x == -math.inf)
implements(np.iscomplexobj)(lambda x: as_array(x).dtype.kind == "c")
implements(np.isrealobj)(lambda x: as_array(x).dtype.kind != "c")
implements(np.result_type)(result_type)
