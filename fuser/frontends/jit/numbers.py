"""Numbers that are known before any kernel runs: sizes, scalar arguments and what they give.

The script does their arithmetic with Python's own functions, so it has Python's results.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fuser.dtypes import DataType
from fuser.frontends.jit.registry import IMPLEMENTATIONS, MODELS
from fuser.frontends.jit.script import Slot, Test
from fuser.frontends.jit.trace import current, data_type, refuse
from fuser.graphs import postorder
from fuser.ir import sizes
from fuser.ir.scalars import Scalar, Size, variables_of

PYTHON_DTYPES: dict[type, DataType] = {
    bool: DataType.Bool,
    int: DataType.Int,
    float: DataType.Double,
    complex: DataType.ComplexDouble,
}
# A Python integer below this is safe in 64 bits, and so is the sum of two.
LARGEST = 2**62
# The product of two that are below this needs no check.
_MODEST = 2**31
# What shapes keep as expressions, so that the compiler can tell which sizes are equal.
_SIZE_OPS: dict[object, str] = {
    operator.add: "add",
    operator.sub: "sub",
    operator.mul: "mul",
    operator.floordiv: "floor_divide",
    operator.mod: "remainder",
    min: "minimum",
    max: "maximum",
}
ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
BITWISE = ("and", "or", "xor", "lshift", "rshift")
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


class Traced:
    """A stand-in. Only our rules see one, and NumPy's protocols lead from one rule to the next."""

    __slots__ = ()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return IMPLEMENTATIONS["ufunc"](ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return IMPLEMENTATIONS["function"](function, args, options)


class Number(Traced):
    """A Python or NumPy scalar. `value` is what it is in the call being traced."""

    __slots__ = ("_operands", "_size", "_size_op", "_slot", "value")

    def __init__(self, value: Any, slot: Slot | None, size: Scalar | None = None) -> None:
        self.value, self._slot, self._size = value, slot, size
        self._size_op = ""
        self._operands: tuple[Any, ...] = ()
        if slot is not None and type(value) is int and abs(value) < LARGEST:
            current().script.require(slot, Test.IS_BELOW, LARGEST)
        elif slot is not None:
            current().script.require(slot, Test.HAS_TYPE, type(value))

    @property
    def slot(self) -> Slot:
        if self._slot is None:
            assert self._size is not None
            self._slot = current().host_slot(self._size)
        return self._slot

    def fixed(self) -> Any:
        """The value, to which the trace is now specialised."""
        if current().is_standalone:
            assert self._size is not None
            holds = sizes.equal(self._size, sizes.constant(self.value, self._size.dtype))
            current().b.check(holds, "the code that was exported is for sizes like the example's.")
        else:
            current().script.require(self.slot, Test.EQUALS, self.value)
        return self.value

    def __bool__(self) -> bool:
        truth = self if type(self.value) is bool else on_host(operator.truth, self)
        return bool(truth.fixed())

    def __index__(self) -> int:
        return operator.index(self.fixed())

    def __int__(self) -> int:
        return int(self.fixed())

    def __float__(self) -> float:
        return float(self.fixed())

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self.fixed(), dtype)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        found = getattr(self.value, name)
        if name in ("dtype", "shape", "ndim", "size", "itemsize"):
            return found
        if not callable(found):
            return on_host(getattr, self, name)
        return functools.partial(on_host, getattr(type(self.value), name), self)


def is_number(value: object) -> bool:
    """Whether this is a scalar that no kernel computes."""
    kind: Any = type(value)
    is_numpy = issubclass(kind, np.number | np.bool_) and not isinstance(value, np.timedelta64)
    return kind is Number or kind in PYTHON_DTYPES or is_numpy


def example(value: Any) -> Any:
    """What a number is in the call being traced. Only its type may be relied on."""
    return value.value if type(value) is Number else value


def fixed(value: Any) -> Any:
    """`value` with each number in it specialised."""
    if type(value) in (tuple, list):
        return type(value)(map(fixed, value))
    if type(value) is slice:
        return slice(*fixed((value.start, value.stop, value.step)))
    if type(value) is not Number and isinstance(value, Traced):
        refuse(NEEDS_VALUE)
    return value.fixed() if type(value) is Number else value


NEEDS_VALUE = (
    "Python needs a value that only a kernel has. Keep such numbers in arrays, and index those"
)


def slot_of(value: Any) -> Slot:
    return value.slot if type(value) is Number else current().script.constant(value)


def on_host(function: Callable[..., Any], *operands: Any, **options: Any) -> Any:
    """Call a pure function of numbers, now and in each later call."""
    trace = current()
    if any(isinstance(v, Traced) and type(v) is not Number for v in operands):
        return trace.call(function, operands, options)
    if options:
        function = functools.partial(function, **{k: fixed(v) for k, v in options.items()})
    if not any(type(operand) is Number for operand in operands):
        return function(*operands)
    if trace.is_standalone:
        return _without_script(function, operands)
    slots = [*map(slot_of, operands)]
    try:
        value = function(*map(example, operands))
    except (ArithmeticError, ValueError):
        raises = trace.script.call(_raises, trace.script.constant(function), *slots)
        trace.script.require(raises, Test.IS, True)
        raise
    if not is_number(value):
        refuse(f"`{getattr(function, '__name__', function)}` gives no number")
    number = Number(value, trace.script.call(function, *slots))
    if function in _SIZE_OPS and all(_is_safe(example(v)) for v in (value, *operands)):
        number._size_op, number._operands = _SIZE_OPS[function], operands
    return number


def _without_script(function: Callable[..., Any], operands: tuple[Any, ...]) -> Any:
    """The only numbers are sizes, and what the fusion can make of them."""
    if function in (bool, operator.truth):
        function, operands = operator.ne, (*operands, 0)
    name = _SIZE_OPS.get(function) or next(
        (n for n in COMPARISONS if function is getattr(operator, n)), None
    )
    values = [*map(example, operands)]
    if name and all(type(value) in (int, bool) for value in values):
        return Number(function(*values), None, sizes.compute(name, *map(as_size, operands)))
    if (
        function not in IMPLEMENTATIONS
        and function not in MODELS
        and type(function) is not np.ufunc
    ):
        return function(*fixed(operands))
    lifted = [IMPLEMENTATIONS["size"](as_size(v)) if type(v) is Number else v for v in operands]
    return current().call(function, lifted, {})


def _raises(function: Callable[..., Any], *operands: Any) -> bool:
    try:
        function(*operands)
    except (ArithmeticError, ValueError):
        return True
    return False


def _is_safe(value: Any) -> bool:
    return type(value) is int and abs(value) < LARGEST


def bound_of(number: Any) -> int:
    """More than the magnitude of a Python integer, in every call that the trace serves."""
    held = abs(example(number))
    if held >= LARGEST:
        refuse("an integer does not fit in 64 bits")
    if type(number) is not Number or type(example(number)) is bool:
        return int(held + 1) if type(number) is not Number else 2
    if current().is_standalone:
        return LARGEST
    bound = _MODEST if held < _MODEST else LARGEST
    current().script.require(number.slot, Test.IS_BELOW, bound)
    return bound


def from_size(size: Scalar) -> Any:
    if variables_of(size):
        return IMPLEMENTATIONS["size"](size)
    value = sizes.known(size)
    return Number(current().evaluate(size), None, size) if value is None else value


def product(factors: Iterable[Any]) -> Any:
    return from_size(sizes.product(map(as_size, factors)))


def as_size(value: Any) -> Scalar:
    """An integer as the launcher sees it, for a shape or a position."""
    trace = current()
    if type(value) is not Number:
        if isinstance(value, Traced):
            computed: Scalar = value.as_size()  # type: ignore[attr-defined]
            return computed
        return trace.b.size("a size", operator.index(value))
    if abs(operator.index(value.value)) >= LARGEST:
        refuse("an integer does not fit in 64 bits")

    # Numbers cannot be hashed, since comparing two gives a third.
    by_id = {id(value): value}

    def pending(key: int) -> list[int]:
        found = {id(v): v for v in by_id[key]._operands if type(v) is Number and v._size is None}
        by_id.update(found)
        return list(found)

    for number in map(by_id.__getitem__, postorder([id(value)], pending)):
        if number._size is None and len(number._operands) == 2:
            number._size = sizes.compute(number._size_op, *map(as_size, number._operands))
        elif number._size is None:
            number._size = trace.scalar_input(number.slot, number.value, DataType.Int)
    assert value._size is not None
    return trace.b.cast(value._size, DataType.Int)


def as_scalar(value: Any, dtype: DataType) -> Scalar:
    """A number as a kernel's operand. A Python integer that `dtype` cannot hold is an error."""
    trace, held = current(), example(value)
    converted = np.array(held, dtype.numpy) if type(held) is int else np.array(held)
    if type(value) is not Number:
        return trace.b.constant(converted.astype(dtype.numpy).item(), dtype)
    is_size = trace.is_standalone or (isinstance(value._size, Size) and not dtype.is_integer)
    # In a loop it may be part of an index, which the compiler can bound only as a size.
    if is_size or (dtype is DataType.Int and _is_safe(held) and trace.b.has_flow):
        return trace.b.cast(as_size(value), dtype)
    if type(held) is int:
        given = dtype if dtype.is_integer else DataType.Double
    else:
        given = PYTHON_DTYPES.get(type(held)) or data_type(converted.dtype)
    return trace.b.cast(trace.scalar_input(value.slot, held, given), dtype)


def _number_operator(function: Callable[..., Any], reflected: bool) -> Callable[..., Any]:
    def method(self: Any, other: Any) -> Any:
        if is_number(other):
            return on_host(function, other, self) if reflected else on_host(function, self, other)
        if type(other) is np.ndarray:
            other = IMPLEMENTATIONS["as_array"](other)
            return function(other, self) if reflected else function(self, other)
        return NotImplemented

    return method


def _unary_operator(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self: on_host(function, self)


for _name in (*ARITHMETIC, *BITWISE, *COMPARISONS):
    _function = getattr(operator, f"__{_name}__")
    setattr(Number, f"__{_name}__", _number_operator(_function, reflected=False))
    if _name not in COMPARISONS:
        setattr(Number, f"__r{_name}__", _number_operator(_function, reflected=True))
for _function in (operator.neg, operator.pos, operator.abs, operator.invert):
    setattr(Number, f"__{_function.__name__}__", _unary_operator(_function))
Number.__hash__ = None  # type: ignore[assignment]
