"""What every group of ops shares: turning arguments into IR nodes, and nodes into handles."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any, NoReturn, cast

from fuser.dtypes import DataType
from fuser.frontends.dsl import promotion
from fuser.frontends.dsl.errors import ArgumentTypeError
from fuser.frontends.dsl.recording import Recording, recorded
from fuser.frontends.dsl.values import Scalar, TensorView, Val
from fuser.ir import control, nodes, scalars
from fuser.ir.domains import IterDomain
from fuser.ir.scalars import Number
from fuser.ir.sizes import SizeLike

if TYPE_CHECKING:
    from fuser.frontends.dsl.ops import Ops

op = recorded("ops.")


class OpsBase:
    """In each conversion, `name` is the op to blame."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._builder = recording.builder
        self._stride_orders: dict[nodes.TensorView, list[int]] = {}
        self._expanded_inputs: set[IterDomain] = set()
        self._tensor_names = itertools.count()
        self._scalar_names = itertools.count()

    def _new_tensor(self, node: nodes.TensorView) -> TensorView:
        tensor = TensorView(cast("Ops", self), node, f"tv{next(self._tensor_names)}")
        self._recording.tensors.labels.setdefault(node.name, tensor._name)
        return tensor

    def _new_scalar(self, node: scalars.Scalar) -> Scalar:
        return Scalar(cast("Ops", self), node, f"c{next(self._scalar_names)}")

    def _unnamed_scalar(self, node: scalars.Scalar) -> Scalar:
        return Scalar(cast("Ops", self), node, "")

    def _new(self, node: nodes.Value) -> Any:
        if isinstance(node, nodes.TensorView):
            return self._new_tensor(node)
        return self._new_scalar(node)

    def _new_copy(self, node: nodes.TensorView, source: nodes.TensorView) -> TensorView:
        """The result of an op that is no view, and so never shares its operand's memory."""
        return self._new_tensor(self._builder.pointwise("set", node) if node is source else node)

    def _expected(self, name: str, wanted: str, arg: object) -> NoReturn:
        found = repr(arg)
        if isinstance(arg, Val):
            found = "a tensor" if arg.is_tensor() else f"a scalar of {arg.dtype()!r}"
        raise ArgumentTypeError(f"{self._builder.where()}: {name} needs {wanted}, not {found}.")

    def _value(self, name: str, arg: object) -> nodes.Value:
        if isinstance(arg, Val):
            return arg._node
        if not isinstance(arg, Number):
            self._expected(name, "a tensor, a scalar or a number", arg)
        if isinstance(arg, int) and not -(2**63) <= arg < 2**64:
            self._expected(name, "an integer of at most 64 bits", arg)
        return self._builder.constant(arg, promotion.dtype_of(arg))

    def _tensor(self, name: str, arg: object) -> nodes.TensorView:
        if not isinstance(arg, TensorView):
            self._expected(name, "a tensor", arg)
        return arg._node

    def _scalar(self, name: str, arg: object) -> scalars.Scalar:
        if not isinstance(arg, Scalar | Number):
            self._expected(name, "a scalar or a number", arg)
        return cast(scalars.Scalar, self._value(name, arg))

    def _int(self, name: str, arg: object) -> int:
        if not isinstance(arg, int) or isinstance(arg, bool) or not -(2**63) <= arg < 2**63:
            self._expected(name, "a 64-bit integer", arg)
        return arg

    def _flag(self, name: str, arg: object) -> bool:
        if not isinstance(arg, int):
            self._expected(name, "True or False", arg)
        return bool(arg)

    def _list(self, name: str, arg: object) -> list[Any]:
        if not isinstance(arg, list):
            self._expected(name, "a list", arg)
        return arg

    def _ints(self, name: str, arg: object) -> list[int]:
        return [self._int(name, item) for item in self._list(name, arg)]

    def _size(self, name: str, arg: object) -> SizeLike:
        """A float scalar converts to an integer. An integer tensor of rank 0 is read."""
        if isinstance(arg, TensorView) and not arg.ndim and arg.dtype().is_integer:
            return self._builder.size(name, control.item(self._builder, arg._node, name))
        if isinstance(arg, Scalar):
            return self._builder.size(name, arg._node)
        return self._int(name, arg)

    def _whole(self, name: str, arg: object) -> SizeLike:
        if isinstance(arg, Scalar) and not arg.dtype().is_integer:
            self._expected(name, "an integer", arg)
        return self._size(name, arg)

    def _shape(self, name: str, arg: object) -> list[SizeLike]:
        return [self._size(name, item) for item in self._list(name, arg)]

    def _dtype(self, name: str, arg: object) -> DataType:
        if not isinstance(arg, DataType) or arg is DataType.Null:
            self._expected(name, "a DataType", arg)
        return DataType.Int if arg is DataType.Index else arg

    def _order(self, name: str, arg: object, rank: int) -> list[int]:
        """A stride order. The empty list means row-major."""
        order = self._ints(name, arg) or list(reversed(range(rank)))
        wrapped = [place + rank if place < 0 else place for place in order]
        if sorted(wrapped) != list(range(rank)):
            self._builder.fail(f"{name}: the stride order {order} does not rank {rank} axes.")
        return wrapped
