"""Python's own numbers, where a kernel computes them.

They are held in 64 bits. Where Python would raise, or turn to a longer integer or a complex number,
the launch fails, and Python runs the code.
"""

from __future__ import annotations

import cmath
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from fuser.dtypes import DataType
from fuser.frontends.jit import arrays, numbers
from fuser.frontends.jit.arrays import UFUNCS, Array, is_scalar, scalar, type_code, types_of
from fuser.frontends.jit.numbers import LARGEST, PYTHON_DTYPES, as_size, example, is_number, on_host
from fuser.frontends.jit.registry import implements
from fuser.frontends.jit.rules.ufuncs import as_tensor, formula_of, op
from fuser.frontends.jit.trace import current, data_type, refuse
from fuser.ir import sizes
from fuser.ir.nodes import Value
from fuser.ir.scalars import Scalar, apply, integer

_TOO_LARGE = "a Python integer does not fit in 64 bits."
_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)
_COMPARISONS = [getattr(operator, name) for name in numbers.COMPARISONS]


def holder(types: Iterable[type]) -> DataType | None:
    """The dtype for a number that may have any of these types."""
    kinds = sorted(types, key=type_code)
    dtypes = [PYTHON_DTYPES.get(kind) or data_type(kind) for kind in kinds]
    if len(kinds) == 1:
        return dtypes[0]
    widest = max(dtype.category for dtype in dtypes)
    wide = next(dtype for dtype in PYTHON_DTYPES.values() if dtype.category is widest)
    is_long = kinds[-1] not in PYTHON_DTYPES and dtypes[-1].is_integer and dtypes[-1].itemsize == 8
    return None if kinds[-2] not in PYTHON_DTYPES or (is_long and dtypes[-1] is not wide) else wide


def tag_of(value: Any) -> Scalar:
    kind, *others = types_of(value)
    return value.tag if others else integer(type_code(kind))


def bound_of(value: Any) -> int:
    """More than its magnitude, if it is an integer."""
    if types_of(value) <= {bool, np.bool_}:
        return 2
    if type(value) is Array and value.types <= PYTHON_DTYPES.keys():
        return value.bound
    if type(example(value)) is int:
        return numbers.bound_of(value)
    dtype = np.dtype(value.dtype if type(value) is Array else type(example(value)))
    own = int(np.iinfo(dtype).max) + 2 if dtype.kind in "iu" else 0
    return max(own, value.bound) if int in types_of(value) else own or 2 * LARGEST


def held_as(value: Any, dtype: DataType) -> Value:
    """A number in a dtype that must lose nothing of it."""
    # A counter is taken to stay far below its bound, as it would take years to get there.
    if int in types_of(value) and not dtype.is_integer and bound_of(value) > _exact_below(value):
        refuse("a variable is a large integer or a float. Give it one type")
    return _as(value, dtype)


def _exact_below(value: Any) -> int:
    return 2**57 if type(value) is Array else 2**53


def _as(value: Any, dtype: DataType) -> Value:
    if type(value) is Array:
        return current().b.cast(value.loose(), dtype)
    return numbers.as_scalar(value, dtype)


def _require(holds: Value, fault: str, unless: Scalar | None = None) -> None:
    current().b.require(op("logical_or", holds, unless) if unless else holds, fault)


@implements("operator")
def operate(function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    if not all(is_scalar(x) and not types_of(x).isdisjoint(PYTHON_DTYPES) for x in operands):
        return UFUNCS[function](*operands)
    cases = {
        kinds: type(function(*(kind(1) for kind in kinds)))
        for kinds in itertools.product(*(sorted(types_of(x), key=type_code) for x in operands))
    }
    types, tag = frozenset(cases.values()), _tag(operands, cases)
    given = {kind for kinds in cases for kind in kinds}
    # Python's cases are worked out in 64 bits, and so are those of NumPy's that have as many.
    inputs = given if function in (*_COMPARISONS, operator.abs) else given | types
    kept, dtype = holder(types), holder(_as_pythons(inputs, function is operator.abs))
    if kept is None or dtype is None:
        refuse("a variable has several of NumPy's types. Convert it to one")
    values = [_as(x, dtype) for x in operands]
    if function in _COMPARISONS and dtype is not DataType.Int:
        for x, held in zip(operands, values, strict=True):
            if int in types_of(x) and bound_of(x) > _exact_below(x):
                _require(
                    op("lt", op("abs", held), 2.0**53), "a large integer is compared to a float."
                )
    value = formula_of(UFUNCS[function])(*values)
    # NumPy's scalars neither raise nor grow.
    is_numpy = None if types <= PYTHON_DTYPES.keys() else apply("eq", tag, len(PYTHON_DTYPES))
    if function in _DIVISIONS and not (is_number(operands[1]) and operands[1] != 0):
        _require(op("ne", values[1], 0), "a Python number is divided by zero.", is_numpy)
    bound = _check_growth(function, operands, values, is_numpy) if int in types else 0
    if int in types and not dtype.is_integer and bound > 2**53:
        is_exact = op("lt", op("abs", value), 2.0**53)
        _require(is_exact, _TOO_LARGE, apply("ne", tag, type_code(int)))
    may_overflow = function is operator.pow or (function is operator.abs and complex in given)
    if may_overflow and not dtype.is_integer:
        _require(_is_defined(value, values), "a power of Python numbers has no value.", is_numpy)
    b = current().b
    for kinds in cases:
        narrow = [np.dtype(kind) for kind in kinds if kind not in PYTHON_DTYPES]
        if any(each != dtype.numpy for each in narrow):
            own = UFUNCS[function](*map(_as_kind, operands, kinds)).loose()
            value = op("where", _is_case(operands, kinds), b.cast(own, kept), b.cast(value, kept))
    return scalar(b.cast(value, kept), types, tag, bound)


def _as_pythons(types: Iterable[type], counts: bool) -> set[type]:
    kinds = {type(np.dtype(kind).type().item()) for kind in types}
    return kinds | {int} if counts else kinds


def _as_kind(value: Any, kind: type) -> Any:
    if len(types_of(value)) == 1:
        return value
    return scalar(_as(value, PYTHON_DTYPES.get(kind) or data_type(kind)), [kind], bound=value.bound)


def _is_case(operands: Sequence[Any], kinds: Sequence[type]) -> Scalar:
    pairs = zip(operands, kinds, strict=True)
    return sizes.all_of(*(sizes.equal(tag_of(x), integer(type_code(kind))) for x, kind in pairs))


def _tag(operands: Sequence[Any], cases: dict[tuple[type, ...], type]) -> Scalar:
    *others, (_, last) = cases.items()
    tag = integer(type_code(last))
    for kinds, kind in others:
        if kind is not last:
            tag = apply("where", _is_case(operands, kinds), type_code(kind), tag)
    return tag


def _check_growth(
    function: Any, operands: Sequence[Any], values: list[Value], is_numpy: Scalar | None
) -> int:
    """Make sure that an integer is below what this gives."""
    first, *others = map(bound_of, operands)
    second = others[0] if others else 1
    has_exponent = function in (operator.pow, operator.lshift, operator.rshift)
    if has_exponent and not (is_number(operands[1]) and operands[1] >= 0):
        _require(op("ge", values[1], 0), "an integer has a negative exponent.", is_numpy)
    rounded = [1 << (bound - 1).bit_length() for bound in (first, second)]
    masks = [x + 1 for x in operands if type(x) is int and x >= 0]
    bounds: dict[Any, Any] = {
        operator.mul: (first - 1) * (second - 1) + 1,
        operator.pow: first ** min(second - 1, 64),
        operator.lshift: first << min(second - 1, 64),
        operator.mod: second,
        operator.and_: min(masks, default=max(rounded)),
        operator.or_: max(rounded),
        operator.xor: max(rounded),
        operator.add: first + second - 1,
        operator.sub: first + second - 1,
    }
    bound: int = bounds.get(function, first + (function is operator.invert))
    if bound <= LARGEST + LARGEST // 2 or function not in _GROWING:
        return bound + (function is operator.pow)
    x, *rest = (current().b.cast(value, DataType.Double) for value in values)
    if function is operator.lshift:
        rest = [op("pow", current().b.constant(2, DataType.Double), *rest)]
    estimate = op(_GROWING[function], x, *rest)
    _require(op("lt", op("abs", estimate), 0.999 * LARGEST), _TOO_LARGE, is_numpy)
    return LARGEST


_GROWING: dict[Any, str] = {
    getattr(operator, name): {"lshift": "mul", "floordiv": "truediv"}.get(name, name)
    for name in ("add", "sub", "mul", "pow", "lshift", "neg", "abs", "floordiv")
}


def _is_defined(value: Value, operands: Sequence[Value]) -> Value:
    """Python raises for most other results that are not finite."""
    defined: Value = op("isfinite", value)
    for operand in operands:
        defined = op("logical_or", defined, op("ne", operand, operand))
    return defined


def as_condition(value: Array) -> Scalar:
    """Whether a number, or an array of one element, is true."""
    element = value.reshape(())[()] if value.ndim else value
    held = element.loose()
    held = held if held.dtype is DataType.Bool else op("ne", held, 0)
    b = current().b
    condition: Scalar = (
        held if isinstance(held, Scalar) else current().once(held, lambda: b.as_scalar(held))
    )
    return condition


def _of_scalars(original: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register a rule for scalars of which a kernel computes at least one."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        def rule(*args: Any) -> Any:
            if not arrays.holds_traced(args) or all(map(is_number, args)):
                return on_host(original, *args)
            if not all(is_number(x) or (type(x) is Array and not x.ndim) for x in args):
                refuse(f"`{original.__name__}` is given an array")
            return function(*args)

        implements(original)(rule)
        return function

    return register


def _real(x: Any) -> Any:
    if any(issubclass(kind, complex | np.complexfloating) for kind in types_of(x)) or (
        type(x) is Array and x.dtype.kind == "c"
    ):
        raise TypeError("a complex number is not real")
    return _as(x, DataType.Double)


def _whole(rounding: str, method: str) -> Callable[[Array], Array]:
    def whole(x: Array) -> Array:
        # Most of NumPy's types lack the method. `floor` and `ceil` then go by way of a float.
        is_missing = not all(hasattr(kind, method) for kind in types_of(x))
        if is_missing and rounding not in ("floor", "ceil"):
            refuse(f"a number may have no `{method}`")
        if x.read().dtype.category <= DataType.Int.category:
            if is_missing and x.dtype.itemsize == 8:
                _require(op("lt", op("abs", _real(x)), 2.0**53), _TOO_LARGE)
            if x.dtype == np.uint64:
                _require(op("lt", x.loose(), LARGEST), _TOO_LARGE)
            return scalar(_as(x, DataType.Int), [int], bound=min(bound_of(x), 2 * LARGEST))
        value = op(rounding, _real(x))
        _require(op("lt", op("abs", value), float(LARGEST)), _TOO_LARGE)
        return scalar(current().b.cast(value, DataType.Int), [int], bound=LARGEST)

    return whole


_of_scalars(int)(_whole("trunc", "__int__"))
for _name in "trunc", "floor", "ceil":
    _of_scalars(getattr(math, _name))(_whole(_name, f"__{_name}__"))
_of_scalars(operator.index)(lambda x: scalar(x.as_size(), [int], bound=bound_of(x)))
_of_scalars(float)(lambda x: scalar(_real(x), [float]))
implements(divmod)(lambda x, y: (x // y, x % y))
implements(pow)(lambda x, y: x**y)


@_of_scalars(round)
def _round(x: Any, digits: Any = None) -> Any:
    if digits is None:
        return _whole("round", "__round__")(x)
    if type(x) is not Array or x.python_types:
        refuse("Python rounds to a number of digits in decimal. Use np.round")
    return np.round(x, digits)


@_of_scalars(complex)
def _complex(real: Any, imag: Any = None) -> Array:
    if imag is None:
        return scalar(as_tensor(_as(real, DataType.ComplexDouble)), [complex])
    return scalar(op("complex", as_tensor(_real(real)), _real(imag)), [complex])


def part(x: Any, name: str) -> Any:
    """`real`, `imag` or `conjugate()`, of what may be one of Python's numbers."""
    if not x.types <= {complex, np.complex128}:
        refuse(f"`{name}` has no rule for a number that may not be complex")
    if name == "conjugate":
        return scalar(op("conj", x.read()), x.types, x.tag)
    cases: Any = {(kind,): type(kind().real) for kind in sorted(x.types, key=type_code)}
    return scalar(op(name, x.read()), cases.values(), _tag([x], cases))


def _mathematical(name: str, kind: type, can_fail: bool) -> Callable[..., Array]:
    def function(*args: Any) -> Array:
        values = [
            as_tensor(_as(x, DataType.ComplexDouble)) if kind is complex else _real(x) for x in args
        ]
        if name == "log" and len(args) == 2:
            return function(args[0]) / function(args[1])  # type: ignore[operator,no-any-return]
        if len(args) != 1 + (name in _BINARY):
            refuse(f"`{name}` has no rule for {len(args)} arguments")
        value = op(name, *values)
        if name == "sqrt" and kind is float:
            _require(op("logical_not", op("lt", values[0], 0)), "math.sqrt of a negative number.")
        elif can_fail:
            _require(_is_defined(value, values), f"{name} has no value.")
        return scalar(value, [bool if value.dtype is DataType.Bool else kind])

    return function


_BINARY = ("atan2", "copysign", "hypot", "pow", "fmod")
_TOTAL = [
    "atan",
    "tanh",
    "asinh",
    "erf",
    "erfc",
    "cbrt",
    "atan2",
    "copysign",
    "isnan",
    "isinf",
    "isfinite",
]
_COMPLEX = ["sqrt", "exp", "log", "sin", "cos", "tan", "sinh", "cosh", "tanh"]
_PARTIAL = [
    *_COMPLEX,
    "exp2",
    "expm1",
    "log2",
    "log10",
    "log1p",
    "asin",
    "acos",
    "acosh",
    "atanh",
    "lgamma",
    *_BINARY,
]
for _module in (math, cmath):
    for _name, _function in vars(_module).items():
        if (
            callable(_function)
            and _name[0] != "_"
            and _function not in (math.floor, math.ceil, math.trunc)
        ):
            _of_scalars(_function)(
                functools.partial(lambda name, *args: refuse(f"`{name}` has no rule"), _name)
            )
for _name in dict.fromkeys(_TOTAL + _PARTIAL):
    _of_scalars(getattr(math, _name))(_mathematical(_name, float, _name not in _TOTAL))
for _name in _COMPLEX:
    _of_scalars(getattr(cmath, _name))(_mathematical(_name, complex, True))
_of_scalars(math.gcd)(
    lambda x, y: scalar(
        op("gcd", as_size(x), as_size(y)), [int], bound=max(bound_of(x), bound_of(y))
    )
)
_of_scalars(cmath.phase)(
    lambda z: _mathematical("atan2", float, False)(part(z, "imag"), part(z, "real"))
)
_of_scalars(math.fabs)(_mathematical("abs", float, False))
_of_scalars(math.radians)(lambda x: scalar(op("mul", _real(x), math.pi / 180), [float]))
_of_scalars(math.degrees)(lambda x: scalar(op("mul", _real(x), 180 / math.pi), [float]))


def extreme(best: Any, other: Any, builtin: Any) -> Any:
    """Python's `min` or `max` of two, which is one of them."""
    if is_number(best) and is_number(other):
        return on_host(builtin, best, other)
    types = types_of(best) | types_of(other)
    if not is_scalar(best) or not is_scalar(other) or (dtype := holder(types)) is None:
        refuse(
            f"`{builtin.__name__}` is given values of several types. Use np.{builtin.__name__}imum"
        )
    beats = other > best if builtin is max else other < best
    ours, theirs = held_as(best, dtype), held_as(other, dtype)
    if dtype.is_integer:
        value = op("maximum" if builtin is max else "minimum", ours, theirs)
    else:
        value = op("where", beats.loose(), theirs, ours)
    tag = None
    if len(types) > 1:
        tag = _choice(beats, tag_of(other), tag_of(best))
    bound = max(bound_of(best), bound_of(other)) if int in types else 0
    return scalar(value, types, tag, bound)


def _choice(condition: Array, then: Scalar, otherwise: Scalar) -> Scalar:
    return apply("where", as_condition(condition), then, otherwise)


def pick(items: list[Any], index: Array) -> Array:
    """An item of a short list of numbers, at a position that a kernel computes."""
    types = frozenset().union(*map(types_of, items))
    if len(types) > 1 or not all(map(is_scalar, (*items, index))):
        refuse(numbers.NEEDS_VALUE)
    bound = max(map(bound_of, items)) if int in types else 0
    return scalar(arrays.as_array(items)[index].read(), types, bound=bound)
