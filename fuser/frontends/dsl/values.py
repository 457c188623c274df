"""The handles that DSL calls return. Their operators build ops, which IR nodes cannot do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from fuser.dtypes import Category, DataType
from fuser.frontends.dsl.loops.methods import Schedulable
from fuser.ir import nodes, printer, scalars
from fuser.ir.scalars import Number

if TYPE_CHECKING:
    from fuser.frontends.custom import CustomOp
    from fuser.frontends.dsl.ops import Ops
    from fuser.frontends.dsl.recording import Step

_AMBIGUOUS = {
    "truediv": "`/` on two integers is ambiguous. Use fd.ops.div, which truncates, "
    "or fd.ops.truediv, which gives a float.",
    "remainder": "`%` on two integers is ambiguous. Use fd.ops.mod, which takes the dividend's "
    "sign, or fd.ops.remainder, which takes the divisor's.",
}


def _is_whole(operand: object) -> bool:
    if isinstance(operand, Val):
        return operand.dtype().category <= Category.INTEGER
    return isinstance(operand, int | np.integer | np.bool_)


def _unary(op: str) -> Callable[[Val], Any]:
    return lambda self: getattr(self._ops, op)(self)


def _binary(op: str, reflected: bool = False) -> Callable[[Val, object], Any]:
    def operator(self: Val, other: object) -> Any:
        if not isinstance(other, Val | Number | np.generic | np.ndarray):
            return NotImplemented
        if op in _AMBIGUOUS and _is_whole(self) and _is_whole(other):
            self._ops._builder.fail(_AMBIGUOUS[op])
        return getattr(self._ops, op)(*((other, self) if reflected else (self, other)))

    return operator


def _both_ways(op: str) -> tuple[Callable[[Val, object], Any], Callable[[Val, object], Any]]:
    return _binary(op), _binary(op, reflected=True)


class Val:
    """A value of a definition: a `Scalar` or a `TensorView`."""

    # Makes NumPy's scalars leave the operator to us.
    __array_ufunc__ = None

    def __init__(self, ops: Ops, node: nodes.Value, name: str) -> None:
        self._ops = ops
        self._node = node
        self._name = name
        # The body or the arm outside which it means nothing.
        self._block = next(reversed(ops._recording.blocks), None)
        self._definition: Step | None = None
        self._uses: list[Step] = []

    def _custom_call(
        self, op: CustomOp, operands: Sequence[Any], attributes: dict[str, Any]
    ) -> tuple[TensorView, ...]:
        return self._ops.custom(op.name, *operands, **attributes)

    def dtype(self) -> DataType:
        """The type of the scalar, or of the tensor's elements."""
        return self._node.dtype

    def is_tensor(self) -> bool:
        """Whether it is a `TensorView`, and not a `Scalar`."""
        return isinstance(self, TensorView)

    def is_symbolic(self) -> bool:
        """Whether the value is known only at run time."""
        return not isinstance(self._node, scalars.Constant)

    def definition(self) -> Step | None:
        """The op that made this value; None for an input or a constant."""
        return self._definition

    def uses(self) -> list[Step]:
        """The ops recorded so far that read this value."""
        return list(self._uses)

    def __bool__(self) -> bool:
        self._ops._builder.fail(
            "a value has no truth until the fusion runs. Use fd.ops.where or fd.ops.cond."
        )

    def __reduce__(self) -> NoReturn:
        raise TypeError("A value cannot be pickled or copied apart from its FusionDefinition.")

    def __divmod__(self, other: Val | Number) -> tuple[Any, Any]:
        return self._ops.floor_divide(self, other), self._ops.remainder(self, other)

    def __rdivmod__(self, other: Number) -> tuple[Any, Any]:
        return self._ops.floor_divide(other, self), self._ops.remainder(other, self)

    __neg__ = _unary("neg")
    __pos__ = _unary("set")
    __abs__ = _unary("abs")
    __invert__ = _unary("bitwise_not")
    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("sub")
    __mul__, __rmul__ = _both_ways("mul")
    __truediv__, __rtruediv__ = _both_ways("truediv")
    __floordiv__, __rfloordiv__ = _both_ways("floor_divide")
    __mod__, __rmod__ = _both_ways("remainder")
    __pow__, __rpow__ = _both_ways("pow")
    __and__, __rand__ = _both_ways("bitwise_and")
    __or__, __ror__ = _both_ways("bitwise_or")
    __xor__, __rxor__ = _both_ways("bitwise_xor")
    __lshift__, __rlshift__ = _both_ways("bitwise_left_shift")
    __rshift__, __rrshift__ = _both_ways("bitwise_right_shift")
    __eq__ = _binary("eq")
    __ne__ = _binary("ne")
    __lt__ = _binary("lt")
    __le__ = _binary("le")
    __gt__ = _binary("gt")
    __ge__ = _binary("ge")
    __hash__ = object.__hash__


class Scalar(Val):
    """A number: a constant, an input, a size, or an expression of those."""

    _node: scalars.Scalar

    def __repr__(self) -> str:
        return printer.format_scalar(self._node)


class TensorView(Val, Schedulable):
    """A tensor of a definition. It has Python's operators and NumPy's basic indexing."""

    _node: nodes.TensorView

    # Python would otherwise iterate by indexing, which never ends for a run-time size.
    __iter__ = None

    def __repr__(self) -> str:
        text = printer.format_tensor(self._node)
        return f"{text} in loops {self._loop_text()}" if self._loops.call else text

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._node.ndim

    def size(self, dim: int) -> Scalar:
        """The size of axis `dim`."""
        return self._ops.size(self, dim)

    def shape(self) -> Vector:
        """The size of each axis."""
        return self._ops.shape(self)

    def __getitem__(self, key: Any) -> TensorView:
        """NumPy's basic indexing: integers, scalars, slices, None and `...`."""
        return self._ops._subscript(self, *(key if isinstance(key, tuple) else (key,)))

    def __setitem__(self, key: Any, values: object) -> NoReturn:
        self._ops._builder.fail("a tensor never changes. Write `x = x.at[key].set(values)`.")

    @property
    def at(self) -> At:
        """`x.at[key].set(v)` and `x.at[key].add(v)` give `x` with that part changed."""
        return At(self)

    __matmul__ = _binary("matmul")


class At:
    def __init__(self, tensor: TensorView) -> None:
        self._tensor = tensor

    def __getitem__(self, key: Any) -> AtKey:
        return AtKey(self._tensor, key if isinstance(key, tuple) else (key,))


class AtKey:
    def __init__(self, tensor: TensorView, key: tuple[Any, ...]) -> None:
        self._tensor, self._key = tensor, key

    def set(self, values: Operand) -> TensorView:
        return self._tensor._ops._set(self._tensor, values, *self._key)

    def add(self, values: Operand) -> TensorView:
        return self._tensor._ops._add(self._tensor, values, *self._key)


class Vector(list[Scalar]):
    """A list of `Int` scalars, such as a shape."""

    @property
    def size(self) -> int:
        """The number of scalars."""
        return len(self)

    def at(self, index: int) -> Scalar:
        """The scalar at `index`."""
        return self[index]


Operand = Val | Number
Size = Scalar | int
