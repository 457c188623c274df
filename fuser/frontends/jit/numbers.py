"""Numbers that are known before any kernel runs: sizes, scalar arguments and what they give.

The script does their arithmetic with Python's own functions, so it has Python's results.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fuser.dtypes import DataType
from fuser.frontends.jit.registry import IMPLEMENTATIONS
from fuser.frontends.jit.script import Slot, Test
from fuser.frontends.jit.trace import Trace, current, data_type, refuse_leak
from fuser.graphs import postorder
from fuser.ir import sizes
from fuser.ir.scalars import Scalar, Size, integer

PYTHON_DTYPES: dict[type, DataType] = {
    bool: DataType.Bool,
    int: DataType.Int,
    float: DataType.Double,
    complex: DataType.ComplexDouble,
}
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
    """A stand-in. Its `__class__` is that of the real thing, so test for this class first."""

    __slots__ = ("owner",)
    owner: Trace

    def check_alive(self) -> None:
        if self.owner is not current():
            refuse_leak()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return IMPLEMENTATIONS[np.ufunc](ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return IMPLEMENTATIONS[Traced](function, args, options)

    def _custom_call(self, op: Any, operands: Any, attributes: dict[str, Any]) -> Any:
        return IMPLEMENTATIONS[type(op)](op, operands, attributes)


class Counter(int):
    """The variable of a long loop. Kernels take it at run time, so that iterations share them."""

    __slots__ = ()


class Number(Traced):
    """A Python or NumPy scalar. `value` is what it is in the call being traced."""

    __slots__ = ("_operands", "_size", "_size_op", "_slot", "value")

    def __init__(self, value: Any, slot: Slot | None, size: Scalar | None = None) -> None:
        self.owner, self.value, self._slot, self._size = current(), value, slot, size
        self._size_op = ""
        self._operands: tuple[Any, ...] = ()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)

    @property
    def slot(self) -> Slot:
        self.check_alive()
        if self._slot is None:
            assert self._size is not None
            self._slot = self.owner.host_slot(self._size)
        return self._slot

    def fixed(self) -> Any:
        """The value, to which the trace is now specialised."""
        self.owner.script.require(self.slot, Test.EQUALS, self.value)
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

    def __complex__(self) -> complex:
        return complex(self.fixed())

    def __hash__(self) -> int:
        return hash(self.fixed())

    def __repr__(self) -> str:
        return repr(self.fixed())

    def __str__(self) -> str:
        return str(self.fixed())

    def __format__(self, spec: str) -> str:
        return format(self.fixed(), spec)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self.fixed(), dtype)

    def __round__(self, digits: int | None = None) -> Any:
        return on_host(round, self, digits)

    def __divmod__(self, other: Any) -> Any:
        return divmod(self.fixed(), other) if _is_sequence(other) else _divmod(self, other)

    def __rdivmod__(self, other: Any) -> Any:
        return _divmod(other, self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        found = getattr(self.value, name)
        if name in ("dtype", "shape", "ndim", "size", "itemsize"):
            return found
        if not callable(found):
            return on_host(getattr, self, name)
        return functools.partial(on_host, getattr(type(self.value), name), self)


def _divmod(a: Any, b: Any) -> tuple[Any, Any]:
    return a // b, a % b


def _is_sequence(value: object) -> bool:
    return type(value) in (list, tuple, str)


def is_number(value: object) -> bool:
    """Whether this is a scalar that no kernel computes."""
    return issubclass(type(value), Number | int | float | complex | np.number | np.bool_)


def example(value: Any) -> Any:
    """What a number is in the call being traced. Only its type may be relied on."""
    if type(value) is Counter:
        return int(value)
    return value.value if type(value) is Number else value


def fixed(value: Any) -> Any:
    """`value` with each number in it specialised."""
    if type(value) in (tuple, list):
        return type(value)(map(fixed, value))
    return value.fixed() if type(value) is Number else example(value)


def slot_of(value: Any) -> Slot:
    return value.slot if type(value) is Number else current().script.constant(example(value))


def on_host(function: Callable[..., Any], *operands: Any, **options: Any) -> Any:
    """Call a pure function of numbers, now and in each later call."""
    if options:
        function = functools.partial(function, **{k: fixed(v) for k, v in options.items()})
    if not any(type(operand) is Number for operand in operands):
        result = function(*map(example, operands))
        return _counted(result) if Counter in map(type, operands) else result
    trace = current()
    trace.tick()
    try:
        value = function(*map(example, operands))
    except Exception:
        fixed(operands)  # the traced code may catch this, and other values may not raise it
        raise
    if not is_number(value):
        return function(*fixed(operands))
    number = Number(value, trace.script.call(function, *map(slot_of, operands)))
    trace.script.require(number.slot, Test.HAS_TYPE, type(value))
    if function in _SIZE_OPS and [type(example(v)) for v in operands] == [int, int]:
        number._size_op, number._operands = _SIZE_OPS[function], operands
    return number


def _counted(value: Any) -> Any:
    return Counter(value) if type(value) is int else value


def from_size(size: Scalar) -> Any:
    value = sizes.known(size)
    return Number(current().evaluate(size), None, size) if value is None else value


def product(factors: Iterable[Any]) -> Any:
    return from_size(sizes.product(map(as_size, factors)))


def as_size(value: Any) -> Scalar:
    """An integer as the launcher sees it, for a shape or a position."""
    if type(value) is Counter:
        return current().b.extent("a loop", _counter_input(value)) if value >= 0 else integer(value)
    if type(value) is not Number:
        return current().b.size("a size", operator.index(value))
    operator.index(value.value)
    value.check_alive()

    # Numbers are not hashable without being specialised.
    by_id = {id(value): value}

    def pending(key: int) -> list[int]:
        found = {id(v): v for v in by_id[key]._operands if type(v) is Number and v._size is None}
        by_id.update(found)
        return list(found)

    for number in map(by_id.__getitem__, postorder([id(value)], pending)):
        if number._size is not None:
            continue
        if number._size_op and all(abs(example(v)) < 2**62 for v in number._operands):
            number._size = sizes.compute(number._size_op, *map(as_size, number._operands))
        else:
            number._size = number.owner.scalar_input(number.slot, number.value, DataType.Int)
    assert value._size is not None
    return value._size


def _counter_input(value: Counter) -> Scalar:
    trace = current()
    return trace.scalar_input(trace.script.constant(int(value)), int(value), DataType.Int)


def as_scalar(value: Any, dtype: DataType) -> Scalar:
    """A number as a kernel's operand. A Python integer that `dtype` cannot hold is an error."""
    trace, held = current(), example(value)
    with np.errstate(all="ignore"):
        converted = np.array(held, dtype.numpy) if type(held) is int else np.array(held)
        if type(value) is Counter and abs(held) < 2**63:
            return trace.b.cast(_counter_input(value), dtype)
        if type(value) is not Number:
            is_whole = isinstance(held, int | np.integer) and abs(int(held)) < 2**63
            if (is_whole or isinstance(held, float | np.float32)) and trace.may_vary(float(held)):
                held = int(held) if is_whole else float(held)
                slot, given = trace.script.constant(held), PYTHON_DTYPES[type(held)]
                return trace.b.cast(trace.scalar_input(slot, held, given), dtype)
            return trace.b.constant(converted.astype(dtype.numpy).item(), dtype)
    if isinstance(value._size, Size) and not dtype.is_integer:
        return trace.b.cast(value._size, dtype)
    if type(held) is int:
        given = dtype if dtype.is_integer else DataType.Double
    else:
        given = PYTHON_DTYPES.get(type(held)) or data_type(converted.dtype)
    return trace.b.cast(trace.scalar_input(value.slot, held, given), dtype)


def _number_operator(function: Callable[..., Any], reflected: bool) -> Callable[..., Any]:
    def method(self: Any, other: Any) -> Any:
        if is_number(other):
            return on_host(function, other, self) if reflected else on_host(function, self, other)
        if type(self) is Number and type(other) is np.ndarray:
            other = IMPLEMENTATIONS[np.asarray](other)
            return function(other, self) if reflected else function(self, other)
        return NotImplemented

    return method


def _unary_operator(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self: on_host(function, self)


def _counter_operator(name: str) -> Callable[..., Any]:
    return lambda self, other: _counted(getattr(int, name)(self, other))


for _name in (*ARITHMETIC, *BITWISE, *COMPARISONS):
    _function = getattr(operator, f"__{_name}__")
    setattr(Number, f"__{_name}__", _number_operator(_function, reflected=False))
    if _name not in COMPARISONS:
        setattr(Number, f"__r{_name}__", _number_operator(_function, reflected=True))
for _function in (operator.neg, operator.pos, operator.abs, operator.invert):
    setattr(Number, f"__{_function.__name__}__", _unary_operator(_function))
for _function in (math.floor, math.ceil, math.trunc):
    setattr(Number, f"__{_function.__name__}__", _unary_operator(_function))
for _name in ("add", "radd", "sub", "rsub", "mul", "rmul", "floordiv", "mod"):
    setattr(Counter, f"__{_name}__", _counter_operator(f"__{_name}__"))
