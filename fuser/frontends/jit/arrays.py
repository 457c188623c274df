"""The stand-in for an array, or for a scalar that a kernel computes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from fuser.dtypes import DataType
from fuser.frontends.jit import numbers
from fuser.frontends.jit.memory import Memory
from fuser.frontends.jit.numbers import LARGEST, NEEDS_VALUE, PYTHON_DTYPES, Number, Traced
from fuser.frontends.jit.registry import IMPLEMENTATIONS, implements
from fuser.frontends.jit.script import Slot
from fuser.frontends.jit.trace import NumPyArray, current, data_type, refuse
from fuser.frontends.jit.windows import Step, Window, read
from fuser.ir import control, nodes, views
from fuser.ir.nodes import TensorView, Value
from fuser.ir.reshape import reshape
from fuser.ir.scalars import Scalar

# The axes, from outermost in memory to innermost.
Order = tuple[int, ...]

# No array that a kernel's sizes describe is this long.
_LONGEST = 2**48
MOST_UNROLLED = 64
# A fusion with no script has to spell out a constant array, element by element.
_MOST_SPELLED = 256


class Array(Traced):
    """A window on some memory. `is_dense` says that NumPy's would have no gaps, in `order`."""

    __slots__ = (
        *("_model", "bound", "is_dense", "is_scalar", "is_writable", "memory", "order"),
        *("python_types", "slot", "tag", "window"),
    )

    def __init__(
        self, tensor: TensorView, order: Order | None = None, memory: Memory | None = None
    ) -> None:
        self._model, self.memory = tensor, memory or Memory(tensor, order)
        self.window: Window = ()
        self.order = order or tuple(range(tensor.ndim))
        self.is_dense, self.is_writable, self.is_scalar = True, True, False
        # Where the script has it, if it is the very array that came from outside.
        self.slot: Slot | None = None
        # The types that a scalar may have, if Python's are among them. A sum that starts at 0.0 is
        # a `float` until a NumPy scalar is added. `tag` tells which, as `type_code` does.
        self.python_types: frozenset[type] = frozenset()
        self.tag: Scalar | None = None
        # More than its magnitude, while it is a Python integer.
        self.bound = 2 * LARGEST

    @property
    def types(self) -> frozenset[type]:
        return self.python_types or frozenset([self.dtype.type if self.is_scalar else np.ndarray])

    @property
    def weak_type(self) -> type | None:
        """The type of Python's that it is promoted as, if none of NumPy's covers all it may be."""
        widest = max(self.python_types & PYTHON_DTYPES.keys(), key=type_code, default=None)
        if widest is None or self.python_types <= PYTHON_DTYPES.keys():
            return widest
        return widest if PYTHON_DTYPES[widest].category > data_type(self.dtype).category else None

    def alias(self) -> Array:
        """Another view of the same elements."""
        view = Array(self._model, self.order, self.memory)
        view.window, view.is_dense, view.is_writable = self.window, self.is_dense, self.is_writable
        return view

    def through(self, step: Step, order: Order | None, is_dense: bool) -> Array:
        view = Array(read(current(), self._model, (step,)), order, self.memory)
        view.window, view.is_dense = (*self.window, step), is_dense
        view.is_writable = self.is_writable
        return view

    def loose(self) -> Value:
        """A scalar of the IR where that is all it is: sizes and indices are made of those."""
        tensor = self.read()
        if self.is_scalar and isinstance(tensor.op, nodes.Expand):
            return tensor.operands[0] if control.fits_scalar(tensor.dtype) else tensor
        return tensor

    def as_size(self) -> Scalar:
        if self.ndim or self.dtype.kind not in "iu":
            raise TypeError("only integers can be sizes or indices")
        trace, value = current(), self.loose()
        if value.dtype is DataType.UInt64:
            trace.b.require(trace.b.pointwise("lt", value, LARGEST), "an index is too large")
        size: Scalar = trace.once(
            value, lambda: trace.b.as_scalar(trace.b.cast(value, DataType.Int))
        )
        return size

    def read(self) -> TensorView:
        return self.memory.read(self.window)

    def write(self, value: TensorView) -> None:
        if not self.is_writable:
            twins = self.memory.twins.values()
            refuse("this view cannot be written to", min(twins, default=None))
        b = current().b
        if value.ndim > self.ndim:
            value = views.squeeze(b, value, range(value.ndim - self.ndim), "assignment")
        fitted = views.expand(b, b.cast(value, self._model.dtype), self.extents, "assignment")
        self.memory.write(self.window, fitted)

    def is_dense_in(self, order: Order) -> bool:
        """Axes of size 1 may stand anywhere, so the answer may need a guard on the sizes."""
        wide = self.wide_order
        if not self.is_dense or wide == [dim for dim in order if dim in wide]:
            return self.is_dense
        if any(type(size) is Array for size in self.shape):
            refuse("the layout of an array depends on a size that only a kernel has")
        same = functools.partial(_are_same_order, self.order, order)
        return bool(numbers.on_host(same, *self.shape))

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
        """A scalar that may be Python's is held in 64 bits, and has that of its NumPy type."""
        kinds = self.python_types.difference(PYTHON_DTYPES)
        return np.dtype(next(iter(kinds))) if kinds else self._model.dtype.numpy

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

    def astype(
        self, dtype: Any, order: str = "K", casting: Any = "unsafe", *, copy: bool = True
    ) -> Any:
        if not np.can_cast(self.dtype, dtype, casting):
            raise TypeError(f"Cannot cast {self.dtype} to {np.dtype(dtype)} by rule {casting!r}")
        result = IMPLEMENTATIONS[np.array](self, dtype, copy=copy or None, order=order)
        result.is_scalar = self.is_scalar
        return result

    def copy(self, order: str = "C") -> Any:
        return self.astype(self.dtype, order)

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, **options)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, (axes[0] if len(axes) == 1 else axes) if axes else None)

    def flatten(self, order: Any = "C") -> Any:
        return np.ravel(self, order).copy()

    def clip(self, min: Any = None, max: Any = None, out: Any = None) -> Any:
        return np.clip(self, min, max, out=out)

    def fill(self, value: Any) -> None:
        if as_array(value).ndim:
            raise ValueError("an array can be filled only with one number")
        self[...] = value

    def conj(self) -> Any:
        return np.conj(self) if self.dtype.kind == "c" else self

    conjugate = conj

    def item(self) -> Any:
        if self.ndim or self.dtype.kind not in "biufc":
            refuse(NEEDS_VALUE)
        return current().call(type(self.dtype.type().item()), (self[()],), {})

    if TYPE_CHECKING:
        # `define_operators` adds these.
        def __getattr__(self, name: str) -> Any: ...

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
        if len(self) > MOST_UNROLLED:
            refuse(f"a function is given more than {MOST_UNROLLED} rows, one by one")
        return map(self.__getitem__, range(len(self)))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        refuse(NEEDS_VALUE)

    def _needs_value(self) -> NoReturn:
        refuse(NEEDS_VALUE)

    __bool__ = __index__ = __int__ = __float__ = __complex__ = _needs_value


def _are_same_order(ours: Order, theirs: Order, *shape: int) -> bool:
    return [d for d in ours if shape[d] != 1] == [d for d in theirs if shape[d] != 1]


def result(tensor: TensorView, order: Order | None = None) -> Array:
    """A new array, or a NumPy scalar if it has no axes."""
    array = Array(tensor, order)
    array.is_scalar = not tensor.ndim
    return array


def type_code(kind: type) -> int:
    """In the order of promotion. A scalar has at most one of NumPy's types."""
    return [*PYTHON_DTYPES, kind].index(kind)


def scalar(value: Value, types: Iterable[type], tag: Scalar | None = None, bound: int = 0) -> Array:
    """A number that a kernel computes, and that has one of these types."""
    if isinstance(value, Scalar):
        value = views.full(current().b, (), value, value.dtype)
    array, types = result(value), frozenset(types)
    if not types.isdisjoint(PYTHON_DTYPES):
        array.python_types, array.tag, array.bound = types, tag, bound or array.bound
    return array


implements("size")(lambda size: scalar(size, [int], bound=_LONGEST))


def types_of(value: Any) -> frozenset[type]:
    return value.types if type(value) is Array else frozenset([type(numbers.example(value))])


def is_scalar(value: Any) -> bool:
    return value.is_scalar if type(value) is Array else numbers.is_number(value)


def constant(values: NumPyArray) -> Array:
    """An array of numbers that are the same in every call."""
    trace = current()
    values = np.array(values, data_type(values.dtype).numpy)
    if values.size == 1:
        filler = numbers.as_scalar(values.flat[0], data_type(values.dtype))
        return Array(views.full(trace.b, values.shape, filler, filler.dtype))
    if trace.is_standalone and 0 < values.size <= _MOST_SPELLED:
        flat = [constant(np.array([value])).read() for value in values.flat]
        return Array(reshape(trace.b, views.cat(trace.b, flat, 0), values.shape))
    tensor = trace.tensor_input(trace.script.constant(values), values, fixed=True)
    return Array(tensor, order_of(values))


def order_of(values: Any) -> Order:
    if values.flags.c_contiguous:
        return tuple(range(values.ndim))
    if values.flags.f_contiguous:
        return tuple(reversed(range(values.ndim)))
    strides = values.strides
    if 0 in strides:
        return tuple(range(values.ndim))
    return tuple(sorted(range(values.ndim), key=lambda dim: -abs(strides[dim])))


def holds_traced(value: Any) -> bool:
    if type(value) in (list, tuple):
        return any(map(holds_traced, value))
    return isinstance(value, Traced)


def holds_array(value: Any) -> bool:
    """Whether only a kernel has some part of it."""
    return any(map(holds_array, value)) if type(value) in (list, tuple) else type(value) is Array


@implements("as_array")
def as_array(value: Any) -> Array:
    if type(value) is Array:
        return value
    if type(value) is Number:
        if type(value.value) is int and abs(value.value) >= LARGEST:
            refuse("the dtype of a large integer depends on its value")
        dtype = data_type(np.asarray(numbers.example(value)).dtype)
        return Array(views.full(current().b, (), numbers.as_scalar(value, dtype), dtype))
    if isinstance(value, Traced):
        value.refuse()  # type: ignore[attr-defined]
    if holds_traced(value):
        stacked: Array = IMPLEMENTATIONS[np.stack](value)
        return stacked
    return constant(np.asarray(value))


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


def _operator(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: IMPLEMENTATIONS["operator"](function, operands)


def _reflected(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, other: _operator(function)(other, self)


def _in_place(function: Callable[..., Any]) -> Callable[..., Any]:
    def update(self: Any, other: Any) -> Any:
        if is_scalar(self):
            return _operator(function)(self, other)
        return UFUNCS[function](self, other, out=self)

    return update


_BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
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
UFUNCS: dict[Any, np.ufunc] = {
    getattr(operator, f"__{name}__"): ufunc for name, ufunc in (_BINARY | _OTHERS).items()
}
_METHODS = (
    *("sum", "prod", "mean", "var", "std", "max", "min", "argmax", "argmin", "any", "all"),
    *("cumsum", "cumprod", "dot", "ravel", "squeeze", "swapaxes", "round", "conj", "conjugate"),
    *("take", "repeat", "trace", "diagonal", "argsort", "searchsorted"),
)


def define_operators(kind: type) -> None:
    """Give a stand-in the operators of an array, and the methods that are also functions."""
    for name in _BINARY | _OTHERS:
        function = getattr(operator, f"__{name}__")
        setattr(kind, f"__{name}__", _operator(function))
        if name in _BINARY:
            setattr(kind, f"__r{name}__", _reflected(function))
            setattr(kind, f"__i{name}__", _in_place(function))
    for name in _METHODS:
        if name not in vars(kind):
            setattr(kind, name, _method(getattr(np, name)))
    kind.__hash__ = None  # type: ignore[assignment]


define_operators(Array)
