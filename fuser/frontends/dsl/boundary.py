"""The calls that define a fusion's inputs, constants and outputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, overload

from fuser.arguments import TensorInfo
from fuser.dtypes import DataType
from fuser.executable import describe
from fuser.frontends.dsl.layouts import compute_tensor_descriptor
from fuser.frontends.dsl.ops import Ops
from fuser.frontends.dsl.recording import Recording, recorded
from fuser.frontends.dsl.values import Scalar, Size, TensorView, Vector
from fuser.ir import nodes, sizes, views
from fuser.ir.domains import AxisKind
from fuser.ir.nodes import Fusion, Result
from fuser.ir.scalars import Constant, Number

Contiguity = Sequence[bool | None] | bool

_call = recorded("")


class Boundary:
    def __init__(self) -> None:
        self._recording = Recording()
        self.ops = Ops(self._recording)
        self._results: list[nodes.TensorView] = []
        # For the tensor at each position: each axis and its contiguity, outermost in memory first.
        self._promises: dict[int, list[tuple[int, bool | None]]] = {}
        # For a tensor that goes into an input unchanged, the node that the IR writes.
        self._stored: dict[nodes.TensorView, nodes.TensorView] = {}

    @overload
    def define_tensor(
        self,
        shape: Sequence[int],
        contiguity: Contiguity = False,
        dtype: DataType = DataType.Float,
        is_cpu: bool = False,
        stride_order: Sequence[int] = (),
    ) -> TensorView: ...

    @overload
    def define_tensor(
        self,
        sizes: Sequence[int],
        strides: Sequence[int],
        dtype: DataType = DataType.Float,
        static_sizes: bool = False,
        is_cpu: bool = False,
    ) -> TensorView: ...

    @_call
    def define_tensor(self, *args: Any, **kwargs: Any) -> TensorView:
        """A tensor input. In `shape`, -1 is known at run time and 1 is a broadcast axis."""
        second = args[1] if len(args) > 1 else None
        has_strides = isinstance(second, list) and any(type(item) is int for item in second)
        if has_strides or not kwargs.keys().isdisjoint(("sizes", "strides", "static_sizes")):
            return self._tensor_from_strides(*args, **kwargs)
        return self._tensor_from_shape(*args, **kwargs)

    def _tensor_from_shape(
        self,
        shape: Sequence[int],
        contiguity: Contiguity = False,
        dtype: DataType = DataType.Float,
        is_cpu: bool = False,
        stride_order: Sequence[int] | None = None,
    ) -> TensorView:
        name, ops, b = "define_tensor", self.ops, self._recording.builder
        declared = [None if size == -1 else size for size in ops._ints(name, shape)]
        x = b.tensor_input(ops._dtype(name, dtype), declared)
        if isinstance(contiguity, bool):
            contiguity = [contiguity] * x.ndim
        promises = [None if p is None else ops._flag(name, p) for p in ops._list(name, contiguity)]
        if len(promises) != x.ndim:
            b.fail(f"{name}: contiguity has {len(promises)} entries for {x.ndim} axes.")
        order = ops._order(name, [] if stride_order is None else stride_order, x.ndim)
        layout = list(zip(sorted(range(x.ndim), key=lambda d: -order[d]), promises, strict=True))
        b.promise_strides(x, layout)
        self._promises[len(b.inputs) - 1] = layout
        ops._expanded_inputs.update(x.logical[dim] for dim, promise in layout if promise is None)
        return ops._new_tensor(x)

    def _tensor_from_strides(
        self,
        sizes: Sequence[int],
        strides: Sequence[int],
        dtype: DataType = DataType.Float,
        static_sizes: bool = False,
        is_cpu: bool = False,
    ) -> TensorView:
        sizes, strides = (self.ops._ints("define_tensor", arg) for arg in (sizes, strides))
        contiguity, order = compute_tensor_descriptor(sizes, strides)
        shape = _declared(sizes, static_sizes)
        return self._tensor_from_shape(shape, contiguity, dtype, is_cpu, order)

    def from_pytorch(self, tensor: Any, static_sizes: bool = False) -> TensorView:
        """An input with the dtype, rank and layout of a torch tensor or a NumPy array."""
        (info,) = describe([[tensor]])
        if not isinstance(info, TensorInfo):
            self.ops._expected("from_pytorch", "a torch tensor or a NumPy array", tensor)
        shape = _declared(info.shape, static_sizes)
        if 0 in info.shape:
            # The strides of an empty array say nothing of its layout.
            return self.define_tensor(shape=shape, contiguity=False, dtype=info.dtype)
        contiguity, order = compute_tensor_descriptor(info.shape, info.strides)
        return self.define_tensor(
            shape=shape, contiguity=contiguity, dtype=info.dtype, stride_order=order
        )

    @_call
    def define_scalar(
        self, value: Number | DataType | None = None, dtype: DataType | None = None
    ) -> Scalar:
        """A scalar input, Double by default; or, with a value, a constant."""
        if isinstance(value, DataType):
            value, dtype = None, value
        if value is not None:
            return self._constant("define_scalar", value, dtype)
        dtype = DataType.Double if dtype is None else self.ops._dtype("define_scalar", dtype)
        return self.ops._new_scalar(self._recording.builder.scalar_input(dtype))

    @_call
    def define_constant(self, value: Number, dtype: DataType | None = None) -> Scalar:
        """A number that is fixed in the program. It adds no input."""
        return self._constant("define_constant", value, dtype)

    def _constant(self, name: str, value: Number, dtype: DataType | None) -> Scalar:
        constant = self.ops._scalar(name, value)
        if not isinstance(constant, Constant):
            self.ops._expected(name, "a number", value)
        if dtype is not None and dtype is not DataType.Null:
            constant = self._recording.builder.constant(
                constant.value, self.ops._dtype(name, dtype)
            )
        return self.ops._new_scalar(constant)

    @recorded("", size="values")
    def define_vector(self, values: int | Sequence[Size], dtype: DataType = DataType.Int) -> Vector:
        """Given a size, that many `Int` inputs. Given a list, its entries as scalars."""
        name, ops, b = "define_vector", self.ops, self._recording.builder
        if ops._dtype(name, dtype) is not DataType.Int:
            b.fail(f"{name}: a vector holds DataType.Int, not {dtype!r}.")
        if isinstance(values, list):
            entries = [sizes.as_scalar(entry) for entry in ops._shape(name, values)]
        else:
            count = ops._int(name, values)
            if count < 0:
                b.fail(f"{name}: a size cannot be {count}.")
            entries = [b.scalar_input(DataType.Int) for _ in range(count)]
        return Vector(map(ops._new_scalar, entries))

    @_call
    def add_output(
        self,
        output: TensorView,
        alias_input: TensorView | Sequence[int] | None = None,
        stride_order: Sequence[int] | None = None,
    ) -> None:
        """Return a tensor from each call; or, with `alias_input`, store it into that input."""
        name, ops, b = "add_output", self.ops, self._recording.builder
        x = ops._tensor(name, output)
        if isinstance(alias_input, list):
            alias_input, stride_order = None, alias_input
        if alias_input is not None:
            if stride_order is not None:
                b.fail(f"{name}: an output that goes into an input has that input's strides.")
            self._write(x, ops._tensor(name, alias_input))
            return
        if stride_order is not None:
            order = ops._order(name, stride_order, x.ndim)
            x = b.pointwise("set", x)
            ops._stride_orders[x] = order
        self._results.append(x)

    def _write(self, x: nodes.TensorView, target: nodes.TensorView) -> None:
        b = self._recording.builder
        if not isinstance(target.op, nodes.Input):
            b.fail("add_output: alias_input must be an input of the fusion.")
        if any(write.target is target for write in b.writes):
            b.fail(f"add_output: argument {target.op.position} is written to already.")
        stored = views.write(b, x, target)
        if x.ndim != target.ndim or x.dtype is not target.dtype:
            return
        pairs = list(zip(x.logical, target.logical, strict=True))
        if any(ours.is_broadcast and not theirs.is_broadcast for ours, theirs in pairs):
            return
        # The input stands for `x` among the results, so `x` must not stretch at run time.
        for dim, (ours, theirs) in enumerate(pairs):
            if ours.kind is AxisKind.SYMBOLIC:
                message = f"add_output: on axis {dim} the output has size {{0}}, the input {{1}}."
                b.check(
                    sizes.equal(ours.extent, theirs.extent), message, ours.extent, theirs.extent
                )
        self._stored.setdefault(x, stored)

    def _finish(self) -> Fusion:
        builder, orders = self._recording.builder, self.ops._stride_orders
        builder.results = [
            Result(self._stored[x])
            if x in self._stored
            else Result(x, tuple(orders[x]) if x in orders else None, may_view=True)
            for x in self._results
        ]
        return builder.finish()


def _declared(sizes: Sequence[int], static: bool) -> list[int]:
    return [size if static or size == 1 or size < 0 else -1 for size in sizes]
