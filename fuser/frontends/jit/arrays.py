"""The stand-in for an array, or for a NumPy scalar that a kernel computes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from fuser.frontends.jit import numbers
from fuser.frontends.jit.memory import Memory
from fuser.frontends.jit.numbers import Number, Traced
from fuser.frontends.jit.registry import IMPLEMENTATIONS, implements
from fuser.frontends.jit.trace import NumPyArray, current, data_type, refuse
from fuser.frontends.jit.windows import Step, Window
from fuser.ir import views
from fuser.ir.nodes import TensorView

# The axes, from outermost in memory to innermost.
Order = tuple[int, ...]

_PYTHON_TYPES: dict[np.dtype[Any], type] = {np.dtype(kind): kind for kind in (bool, int, float)}
_PRINTING = (
    "an array has no values while it is traced. Return it, or set FUSER_DISABLE_JIT=1 to print "
    "and debug in plain NumPy."
)


class Array(Traced):
    """A window on some memory. `is_dense` says that NumPy's would have no gaps, in `order`."""

    __slots__ = (
        "_model",
        "is_dense",
        "is_python",
        "is_scalar",
        "is_writable",
        "memory",
        "order",
        "window",
    )

    def __init__(
        self, tensor: TensorView, order: Order | None = None, memory: Memory | None = None
    ) -> None:
        self.owner, self._model = current(), tensor
        self.memory = memory or Memory(tensor, order)
        self.window: Window = ()
        self.order = order or tuple(range(tensor.ndim))
        self.is_dense, self.is_writable, self.is_scalar = True, True, False
        # A scalar that stands for a Python number, whose dtype gives way to another operand's.
        self.is_python = False

    def through(self, step: Step, order: Order | None, is_dense: bool) -> Array:
        self.check_alive()
        window = (*self.window, step)
        view = Array(self.owner.view(self._model, step), order, self.memory)
        view.window, view.is_dense, view.is_writable = window, is_dense, self.is_writable
        return view

    def read(self) -> TensorView:
        self.check_alive()
        return self.memory.read(self.window)

    def write(self, value: TensorView) -> None:
        self.check_alive()
        if not self.is_writable:
            refuse("this array is read-only. Write to a copy of it.")
        b = self.owner.b
        if value.ndim > self.ndim:
            value = views.squeeze(b, value, range(value.ndim - self.ndim), "assignment")
        fitted = views.expand(b, b.cast(value, self._model.dtype), self.extents, "assignment")
        self.memory.write(self.window, fitted)

    def is_dense_in(self, order: Order) -> bool:
        """Axes of size 1 may stand anywhere, so the answer may need a guard on the sizes."""
        wide = self.wide_order
        if not self.is_dense or wide == [dim for dim in order if dim in wide]:
            return self.is_dense
        same = functools.partial(_are_same_order, self.order, order)
        return bool(numbers.on_host(same, *self.shape))

    def concrete(self, otherwise: str) -> Any:
        """The values, if no argument's contents go into them."""
        values = self.owner.concrete(self.read())
        if values is None:
            refuse(otherwise)
        values.flags.writeable = False
        return values[()] if self.is_scalar else values

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if self.is_python:
            return _PYTHON_TYPES[self.dtype]
        return self.dtype.type if self.is_scalar else np.ndarray

    @property
    def extents(self) -> tuple[Any, ...]:
        return self._model.shape

    @property
    def is_row_major(self) -> bool:
        return self.is_dense and self.wide_order == sorted(self.wide_order)

    @property
    def wide_order(self) -> list[int]:
        return [dim for dim in self.order if not self._model.logical[dim].is_broadcast]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._model.dtype.numpy

    @property
    def ndim(self) -> int:
        return self._model.ndim

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(numbers.from_size, self.extents))

    @property
    def size(self) -> Any:
        return numbers.product(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> Any:
        return self.size * self.itemsize

    @property
    def T(self) -> Any:
        return np.transpose(self)

    @property
    def mT(self) -> Any:
        return np.swapaxes(self, -1, -2)

    @property
    def real(self) -> Any:
        return np.real(self)

    @property
    def imag(self) -> Any:
        return np.imag(self)

    def astype(self, dtype: Any, order: str = "K", casting: Any = "unsafe", **options: Any) -> Any:
        if not np.can_cast(self.dtype, dtype, casting):
            raise TypeError(f"Cannot cast {self.dtype} to {np.dtype(dtype)} by rule {casting!r}")
        copy = options.get("copy", True) or None
        result = IMPLEMENTATIONS[np.array](self, dtype, copy=copy, order=order)
        result.is_scalar = self.is_scalar
        return result

    def copy(self, order: str = "C") -> Any:
        return self.astype(self.dtype, order)

    def __copy__(self) -> Any:
        return self.copy("K")

    def __deepcopy__(self, memo: object) -> Any:
        return self.copy("K")

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, (axes[0] if len(axes) == 1 else axes) if axes else None)

    def flatten(self, order: Any = "C") -> Any:
        return np.ravel(self, order).copy()

    def clip(self, min: Any = None, max: Any = None, out: Any = None) -> Any:
        return np.clip(self, min, max, out=out)

    def fill(self, value: Any) -> None:
        self[...] = value

    def item(self) -> Any:
        if self.dtype.kind == "f" and not self.ndim:
            return as_float(self)
        return self.concrete(_python_number(".item()")).item()

    def tolist(self) -> Any:
        return self.concrete(_python_number(".tolist()")).tolist()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'numpy.ndarray' object has no attribute {name!r}")
        refuse(f"fuser.jit does not support an array's `{name}`. Use it outside the function.")

    def __getitem__(self, key: Any) -> Any:
        return IMPLEMENTATIONS[operator.getitem](self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        IMPLEMENTATIONS[operator.setitem](self, key, value)

    def __len__(self) -> int:
        return operator.index(self.length())

    def length(self) -> Any:
        if not self.ndim:
            raise TypeError("len() of unsized object")
        return numbers.from_size(self.extents[0])

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, IMPLEMENTATIONS[range](len(self)))

    def __bool__(self) -> bool:
        return bool(
            self.concrete(
                "this branch depends on the contents of an array. Write np.where(condition, a, b), "
                "or return the condition and branch outside the function."
            )
        )

    def __index__(self) -> int:
        return operator.index(
            self.concrete(
                "this size or index depends on the contents of an array. Compute it outside the "
                "function and pass it in, or mask with np.where."
            )
        )

    def __int__(self) -> int:
        return int(self.concrete(_python_number("int()")))

    def __float__(self) -> float:
        return float(self.concrete(_python_number("float()")))

    def __complex__(self) -> complex:
        return complex(self.concrete(_python_number("complex()")))

    def __round__(self, digits: int | None = None) -> Any:
        return np.rint(self).astype(np.int64) if digits is None else np.round(self, digits)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        values = self.concrete(
            "this hands a traced array to code that needs its values, which fuser.jit cannot "
            "follow. Write the step with NumPy functions, or do it outside the function."
        )
        return np.array(values, dtype, copy=copy)

    def __repr__(self) -> str:
        return f"<traced {self.dtype} array of rank {self.ndim}>"

    def __str__(self) -> NoReturn:
        refuse(_PRINTING)

    def __format__(self, spec: str) -> NoReturn:
        refuse(_PRINTING)


def _are_same_order(ours: Order, theirs: Order, *shape: int) -> bool:
    return [d for d in ours if shape[d] != 1] == [d for d in theirs if shape[d] != 1]


def _python_number(how: str) -> str:
    return (
        f"{how} needs the contents of an array, which are not known while it is traced. Keep the "
        "value as a NumPy scalar, and use np functions on it."
    )


def result(tensor: TensorView, order: Order | None = None) -> Array:
    """A new array, or a NumPy scalar if it has no axes."""
    array = Array(tensor, order)
    array.is_scalar = not tensor.ndim
    return array


def as_float(x: Array) -> Any:
    """Python's `float` of a scalar."""
    if x.ndim or x.dtype.kind == "c" or x.owner.is_constant(x.read()):
        return float(x)
    return _as_python(x.astype(np.float64))


def _as_python(x: Array) -> Array:
    x.is_scalar = x.is_python = True
    return x


def of_python_numbers(value: Any, operands: Sequence[Any]) -> Any:
    """`value`, as a Python number if Python would have made one of these operands."""
    is_python = type(value) is Array and _are_python_numbers(operands)
    return _as_python(value) if is_python else value


def _are_python_numbers(operands: Sequence[Any]) -> bool:
    return all(numbers.example(each).__class__ in _PYTHON_TYPES.values() for each in operands)


def constant(values: NumPyArray) -> Array:
    """A copy of an array that traced code made without us."""
    trace = current()
    values = np.array(values, data_type(values.dtype).numpy)
    if values.size == 1:
        filler = numbers.as_scalar(values.flat[0], data_type(values.dtype))
        return Array(views.full(trace.b, values.shape, filler, filler.dtype))
    tensor = trace.tensor_input(trace.script.constant(values), values, fixed=True)
    return Array(tensor, order_of(values))


def order_of(values: NumPyArray) -> Order:
    if values.flags.c_contiguous:
        return tuple(range(values.ndim))
    if values.flags.f_contiguous:
        return tuple(reversed(range(values.ndim)))
    strides = values.strides
    if 0 in strides:
        return tuple(range(values.ndim))
    return tuple(sorted(range(values.ndim), key=lambda dim: -abs(strides[dim])))


def refuse_subclass(kind: type) -> NoReturn:
    if kind.__name__ == "MaskedArray":
        refuse("fuser.jit takes no masked arrays. Pass x.data and x.mask, and use np.where.")
    refuse(f"fuser.jit takes NumPy arrays, and this is a {kind.__name__}. Pass np.asarray(x).")


def holds_traced(value: Any) -> bool:
    if type(value) in (list, tuple):
        return any(map(holds_traced, value))
    return isinstance(value, Traced)


@implements(np.asarray)
def as_array(value: Any) -> Array:
    """An operand as an array. Nothing written to the result reaches a real array."""
    if type(value) is Array:
        return value
    if type(value) in (Number, numbers.Counter):
        dtype = data_type(np.asarray(numbers.example(value)).dtype)
        return Array(views.full(current().b, (), numbers.as_scalar(value, dtype), dtype))
    if holds_traced(value):
        stacked: Array = IMPLEMENTATIONS[np.stack](value)
        return stacked
    if isinstance(value, np.ndarray) and type(value) is not np.ndarray:
        refuse_subclass(type(value))
    array = constant(np.asarray(value))
    array.is_writable = type(value) is not np.ndarray
    return array


def common_order(operands: Sequence[Any], rank: int) -> Order | None:
    """NumPy's order 'K': that of the operands if they agree, and else row-major."""
    orders = [[dim + rank - x.ndim for dim in x.wide_order] for x in operands if type(x) is Array]
    widest = max(orders, key=len, default=[])
    if any(order != [dim for dim in widest if dim in order] for order in orders):
        return None
    places = iter(widest)
    return tuple(next(places) if dim in widest else dim for dim in range(rank))


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args, **options: function(self, *args, **options)


def _operator(ufunc: np.ufunc) -> Callable[..., Any]:
    def operate(*operands: Any) -> Any:
        if not _are_python_numbers(operands):
            return ufunc(*operands)
        # Python's bools count as integers, where NumPy's would add as a logical or.
        if ufunc not in (np.bitwise_and, np.bitwise_or, np.bitwise_xor):
            operands = tuple(map(_counted, operands))
        return of_python_numbers(ufunc(*operands), operands)

    return operate


def _counted(value: Any) -> Any:
    is_bool = type(value) is Array and value.dtype == np.bool_
    return _as_python(value.astype(np.int64)) if is_bool else value


def _reflected(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda self, other: _operator(ufunc)(other, self)


def _in_place(ufunc: np.ufunc) -> Callable[..., Any]:
    def update(self: Any, other: Any) -> Any:
        is_scalar = type(self) is Array and self.is_scalar
        return _operator(ufunc)(self, other) if is_scalar else ufunc(self, other, out=self)

    return update


_BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "divmod": np.divmod,
    "pow": np.power,
    "matmul": np.matmul,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
}
_OTHERS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "neg": np.negative,
    "pos": np.positive,
    "abs": np.absolute,
    "invert": np.invert,
}
_METHODS = (
    *("sum", "prod", "mean", "var", "std", "max", "min", "argmax", "argmin", "any", "all"),
    *("cumsum", "cumprod", "dot", "ravel", "squeeze", "swapaxes", "round", "conj", "conjugate"),
    *("take", "repeat", "trace", "diagonal", "argsort", "nonzero", "searchsorted"),
)


def define_operators(kind: type) -> None:
    """Give a stand-in the operators of an array, and the methods that are also functions."""
    for name, ufunc in (_BINARY | _OTHERS).items():
        setattr(kind, f"__{name}__", _operator(ufunc))
        if name in _BINARY:
            setattr(kind, f"__r{name}__", _reflected(ufunc))
            setattr(kind, f"__i{name}__", _in_place(ufunc))
    for name in _METHODS:
        setattr(kind, name, _method(getattr(np, name)))
    kind.__hash__ = None  # type: ignore[assignment]


define_operators(Array)
