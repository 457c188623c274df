"""Run a fusion op by op in NumPy. It is the oracle for kernels, so it shares no code with them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fuser.arguments import Argument, TensorInfo
from fuser.dtypes import DataType
from fuser.errors import DefinitionError, InputError
from fuser.graphs import postorder
from fuser.ir import flow, nodes
from fuser.ir.domains import AxisKind, IterDomain, Merge, Split
from fuser.ir.evaluate_scalars import evaluator, run_checks
from fuser.ir.nodes import Fusion, TensorView
from fuser.ir.printer import op_name
from fuser.ir.scalars import Number, Scalar
from fuser.ops.table import OPS
from fuser.runtime.building.toolchain import host_cpu
from fuser.runtime.custom import registry
from fuser.runtime.custom.context import Attributes, Context, describe_device

Array = np.ndarray[Any, np.dtype[Any]]
_COMBINE: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def evaluate(fusion: Fusion, inputs: Sequence[Array | Number]) -> list[Array]:
    """Return the results, and store the writes into `inputs`. Sums accumulate in float64."""
    interpreter = Evaluator(fusion, inputs)
    values = Evaluation(fusion, interpreter).values
    for write in fusion.writes:
        interpreter.store(values[write.tensor], write.target)
    written = {
        write.tensor: np.asarray(inputs[write.target.op.position])
        for write in fusion.writes
        if isinstance(write.target.op, nodes.Input)
    }
    return [written.get(r.tensor, np.array(values[r.tensor], order="C")) for r in fusion.results]


class Evaluation:
    """Follows the flow. `values` then has each tensor that an output needs."""

    def __init__(self, fusion: Fusion, interpreter: Evaluator) -> None:
        self._interpreter = interpreter
        self.values: dict[TensorView, Any] = {}
        strict = (t for t in fusion.tensors() if isinstance(t.op, nodes.Gather) and t.op.strict)
        self._needed = set(postorder(strict, lambda tensor: tensor.producers))
        self._needed.update(fusion.without_dead_code().tensors())
        self._sections: dict[int, list[TensorView]] = {}
        for tensor, section in fusion.section_of.items():
            if not isinstance(tensor.op, nodes.Given):
                self._sections.setdefault(section, []).append(tensor)
        self._run(fusion.flow or (flow.Compute(0),))

    def _value(self, value: nodes.Value) -> Any:
        if isinstance(value, TensorView):
            return self.values[value]
        return self._interpreter.scalar(value)

    def _run(self, statements: flow.Flow) -> bool:
        """Gives False if it met an exit."""
        interpreter = self._interpreter
        for s in statements:
            match s:
                case flow.Compute():
                    self._compute(s.section)
                case flow.Require(check) if not self._value(check.condition):
                    values = (self._value(value).item() for value in check.values)
                    raise InputError(check.message.format(*values))
                case flow.Item():
                    interpreter.bind({s.variable: self.values[s.tensor].item()})
                case flow.Update():
                    self.values[s.result] = updated = self.values[s.base].copy()
                    interpreter.store_in(updated, self.values[s.values], s.base, s.target)
                case flow.Exit() if not self._value(s.goes_on):
                    return False
                case flow.Loop():
                    self._loop(s)
                case flow.Branch():
                    taken = bool(self._value(s.condition))
                    self._run(s.then if taken else s.otherwise)
                    self._give([(c.final, c.then if taken else c.otherwise) for c in s.choices], s)
        return True

    def _compute(self, section: int) -> None:
        interpreter = self._interpreter
        for tensor in self._sections.get(section, ()):
            if tensor in self._needed:
                operands = list(map(self._value, tensor.operands))
                self.values[tensor] = interpreter.compute(tensor, operands)
            else:
                # Sizes must agree in ops that no output needs, too.
                interpreter.check_sizes(tensor, [interpreter.shape(o) for o in tensor.operands])

    def _loop(self, loop: flow.Loop) -> None:
        start, stop = int(self._value(loop.start)), int(self._value(loop.stop))
        self._give([(carry.inner, carry.initial) for carry in loop.carries], loop)
        for index in range(start, stop) if loop.counter else itertools.count():
            self._interpreter.bind({loop.counter: index} if loop.counter else {})
            if not self._run(loop.body):
                break
            self._give([(carry.inner, carry.next) for carry in loop.carries], loop)
        self._give([(carry.final, carry.inner) for carry in loop.carries], loop)

    def _give(
        self, pairs: Sequence[tuple[nodes.Value, nodes.Value]], s: flow.Loop | flow.Branch
    ) -> None:
        given = {target: self._value(source) for target, source in pairs}
        self._interpreter.bind({t: v.item() for t, v in given.items() if isinstance(t, Scalar)})
        for target, value in given.items():
            if isinstance(target, TensorView):
                if value.shape != (shape := self._interpreter.shape(target)):
                    raise InputError(f"{s.where}: a carried shape {shape} becomes {value.shape}.")
                self.values[target] = value


def describe(fusion: Fusion, inputs: Sequence[Array | Number]) -> list[Argument]:
    if len(inputs) != len(fusion.inputs):
        raise InputError(f"The fusion takes {len(fusion.inputs)} arguments, not {len(inputs)}.")
    arguments: list[Argument] = []
    for position, (declared, given) in enumerate(zip(fusion.inputs, inputs, strict=True)):
        if isinstance(declared, Scalar):
            if isinstance(given, np.ndarray):
                raise InputError(f"Argument {position} must be a number, not a tensor.")
            arguments.append(given)
            continue
        wanted = (declared.dtype.numpy, declared.ndim)
        if not isinstance(given, np.ndarray) or (given.dtype, given.ndim) != wanted:
            raise InputError(
                f"{declared.where}: argument {position} must be a {declared.dtype.value} tensor "
                f"of rank {declared.ndim}."
            )
        strides = tuple(stride // given.itemsize for stride in given.strides)
        arguments.append(TensorInfo(declared.dtype, given.shape, strides, given.ctypes.data))
    return arguments


class Evaluator:
    """The meaning of each op, for one call whose arguments pass the fusion's checks."""

    def __init__(self, fusion: Fusion, inputs: Sequence[Array | Number]) -> None:
        arguments = describe(fusion, inputs)
        run_checks(fusion, arguments)
        self._inputs = inputs
        self._arguments = arguments
        self._variables: dict[Scalar, Number] = {}
        self._value = evaluator(arguments)

    def bind(self, variables: dict[Scalar, Number]) -> None:
        self._variables |= variables
        self._value = evaluator(self._arguments, self._variables)

    def scalar(self, scalar: Scalar) -> Array:
        return np.asarray(self._value(scalar), scalar.dtype.numpy)

    def shape(self, value: nodes.Value) -> tuple[int, ...]:
        return self._sizes(value.logical) if isinstance(value, TensorView) else ()

    def _integer(self, scalar: Scalar) -> int:
        value = self._value(scalar)
        assert isinstance(value, int)
        return value

    def _sizes(self, axes: Sequence[IterDomain]) -> tuple[int, ...]:
        return tuple(self._integer(axis.extent) for axis in axes)

    def check_sizes(self, tensor: TensorView, shapes: Sequence[tuple[int, ...]]) -> None:
        stretches = isinstance(tensor.op, nodes.Pointwise | nodes.Expand | nodes.Gather)
        for number, theirs, ours in tensor.paired_axes():
            dim = tensor.root.index(ours)
            have, want = shapes[number][dim], self._integer(ours.extent)
            may_stretch = theirs.is_broadcast or (stretches and theirs.kind is AxisKind.SYMBOLIC)
            if have != want and not (have == 1 and may_stretch):
                raise InputError(
                    f"{tensor.where}: axis {dim} of {tensor.operands[number]!r} has size {have}, "
                    f"but {op_name(tensor)} needs {want}."
                )

    def compute(self, tensor: TensorView, operands: Sequence[Array]) -> Array:
        """The value of `tensor`, given those of its operands."""
        self.check_sizes(tensor, [operand.shape for operand in operands])
        with np.errstate(all="ignore"):
            result = np.asarray(self.apply(tensor, operands)).astype(tensor.dtype.numpy)
        if result.shape != self.shape(tensor):
            raise InputError(
                f"{tensor.where}: {op_name(tensor)} gives shape {result.shape}, "
                f"but its sizes say {self.shape(tensor)}."
            )
        return result

    def apply(self, tensor: TensorView, operands: Sequence[Array]) -> Any:
        """The op itself, with no check of sizes and no rounding to the tensor's dtype."""
        op, root = tensor.op, self._sizes(tensor.root)

        def stretched(number: int, but: int | None = None) -> Array:
            have = operands[number].shape
            shape = [have[dim] if dim == but else size for dim, size in enumerate(root)]
            return np.broadcast_to(operands[number], shape)

        match op:
            case nodes.Input():
                return self._inputs[op.position]
            case nodes.Pointwise():
                return OPS[op.name].evaluate(
                    *map(stretched, range(len(operands))), dtype=tensor.dtype
                )
            case nodes.Expand():
                return stretched(0)
            case nodes.View() | nodes.Pad():
                return self._view(tensor, stretched(0), *operands[1:])
            case nodes.Cat():
                return np.concatenate([stretched(n, op.dim) for n in range(len(operands))], op.dim)
            case nodes.Iota():
                return np.arange(root[0])
            case nodes.Gather():
                source, index = stretched(0, op.dim), stretched(1)
                if op.fault and index.any():
                    raise InputError(f"{tensor.where}: {op.fault}")
                return source[_positions(tensor, index, op.dim, source.shape)]
            case nodes.Scatter():
                return _scatter(tensor, op, stretched(0), operands[1], operands[2])
            case nodes.Reduce():
                dims = [dim for dim, axis in enumerate(tensor.root) if axis.is_reduction]
                return _reduce(tensor, op.name, _widened(stretched(0), op.name), dims)
            case nodes.Collapse():
                summed = tuple(dim for dim, size in enumerate(self.shape(tensor)) if size == 1)
                return _widened(stretched(0)).sum(summed, keepdims=True)
            case nodes.Scan():
                values = _widened(stretched(0), op.name)
                return _COMBINE[op.name].accumulate(values, op.dim, values.dtype)
            case nodes.Call():
                if op.name not in _CALLS:
                    return self._custom_call(tensor, op, operands)
                return _CALLS[op.name](*operands, **dict(op.attributes))[op.index]

    def _custom_call(self, tensor: TensorView, op: nodes.Call, operands: Sequence[Array]) -> Array:
        """The op's Python function is its reference. It gets row-major copies."""
        key = tuple(registry.Dense(t.dtype, tuple(range(t.ndim))) for t in tensor.producers)
        entry = registry.find(op.name, ["python"], key.__eq__)
        if entry is None:
            raise DefinitionError(
                f"{tensor.where}: {op.name} has no NumPy reference. Register a Python function "
                "for it, or give the outputs to expect."
            )
        given = [
            np.array(value, order="C") if isinstance(operand, TensorView) else value.item()
            for operand, value in zip(tensor.operands, operands, strict=True)
        ]
        results = [np.empty(tuple(map(self._integer, shape)), t.numpy) for t, shape in op.results]
        for index, number in op.aliases:
            results[index] = given[number]
        attrs = Attributes(op.attributes, tensor.where, op.name)
        entry.handler(Context(describe_device(host_cpu()), given, results, attrs))
        return results[op.index]

    def _view(self, tensor: TensorView, source: Array, fill: Array | None = None) -> Array:
        shape = self.shape(tensor)
        index: dict[IterDomain, Any] = dict(
            zip(tensor.logical, np.indices(shape, sparse=True), strict=True)
        )
        inside = np.ones(shape, bool)
        for step in reversed(tensor.domain.transforms):
            if isinstance(step, Merge):
                inner = max(self._integer(step.inner.extent), 1)
                index[step.outer], index[step.inner] = divmod(index.get(step.result, 0), inner)
                continue
            if isinstance(step, Split):
                inner = self._integer(step.inner.extent)
                position = index.get(step.outer, 0) * inner + index.get(step.inner, 0)
            else:
                start, stride = self._integer(step.start), self._integer(step.step)
                position = start + stride * index.get(step.result, 0)
            index[step.source] = position
            inside &= (position >= 0) & (position < self._integer(step.source.extent))
        positions = [np.broadcast_to(index.get(axis, 0), shape) for axis in tensor.root]
        for position, size in zip(positions, source.shape, strict=True):
            inside &= position < size
        if fill is None and not inside.all():
            raise InputError(f"{tensor.where}: {op_name(tensor)} reaches outside its operand.")
        result = np.full(shape, 0 if fill is None else fill, source.dtype)
        result[inside] = source[tuple(position[inside] for position in positions)]
        return result

    def store(self, values: Array, target: TensorView) -> None:
        source = postorder([target], lambda tensor: tensor.producers)[0]
        assert isinstance(source.op, nodes.Input)
        self.store_in(np.asarray(self._inputs[source.op.position]), values, source, target)

    def store_in(self, array: Array, values: Array, base: TensorView, target: TensorView) -> None:
        """Write through a chain of views of `base`, by viewing the positions of its elements."""
        views = postorder([target], lambda tensor: () if tensor is base else tensor.producers)[1:]
        positions = np.arange(array.size).reshape(array.shape)
        for view in views:
            positions = np.asarray(self.apply(view, [positions]))
        if values.shape != positions.shape:
            raise InputError(
                f"{target.where}: cannot write shape {values.shape} into shape {positions.shape}."
            )
        array.flat[positions.ravel()] = values.ravel()


def _widened(values: Array, name: str = "sum") -> Array:
    dtype = DataType(values.dtype.name)
    if dtype.is_complex:
        return values.astype(np.complex128)
    if dtype.is_float:
        return values.astype(np.float64 if name in ("sum", "prod") else dtype.widened.numpy)
    return values


def _positions(
    tensor: TensorView, index: Array, dim: int, shape: tuple[int, ...]
) -> tuple[Array, ...]:
    """Each element's own position, but for `index` along `dim`."""
    positions: list[Array] = list(np.indices(index.shape, sparse=True))
    positions[dim] = index
    for position, size in zip(np.broadcast_arrays(*positions), shape, strict=True):
        if (outside := position[(position < 0) | (position >= size)]).size:
            raise InputError(
                f"{tensor.where}: index {outside[0]} of {op_name(tensor)} is out of range "
                f"for an axis of size {size}."
            )
    return tuple(positions)


def _scatter(
    tensor: TensorView, op: nodes.Scatter, base: Array, index: Array, values: Array
) -> Array:
    if values.ndim and values.shape != index.shape:
        raise InputError(
            f"{tensor.where}: {op.name} has indices of shape {index.shape} "
            f"for values of shape {values.shape}."
        )
    positions = np.broadcast_arrays(*_positions(tensor, index, op.dim, base.shape))
    values = np.broadcast_to(values, index.shape)
    if op.accumulate:
        result = np.array(_widened(base))
        np.add.at(result, tuple(positions), _widened(values))
        return result
    # NumPy does not promise which of repeated indices wins, so assign one slice at a time.
    result = np.array(base)
    for k in range(index.shape[op.dim]):
        result[tuple(np.take(p, k, op.dim) for p in positions)] = np.take(values, k, op.dim)
    return result


def _reduce(tensor: TensorView, name: str, values: Array, dims: list[int]) -> Any:
    kept = [dim for dim in range(values.ndim) if dim not in dims]
    length = math.prod(values.shape[dim] for dim in dims)
    rows = values.transpose(kept + dims).reshape([*(values.shape[d] for d in kept), length])
    if name in ("argmax", "argmin"):
        if length == 0:
            raise InputError(f"{tensor.where}: {name} of an empty axis has no answer.")
        return getattr(rows, name)(-1)
    if name in ("sum", "prod"):
        # NumPy sums pairwise only along the axis that is contiguous.
        return _COMBINE[name].reduce(np.ascontiguousarray(rows), -1, rows.dtype)
    lowest, highest = _limits(tensor.dtype)
    return _COMBINE[name].reduce(rows, -1, initial=lowest if name == "max" else highest)


def _limits(dtype: DataType) -> tuple[float, float]:
    if dtype.is_integer:
        return np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max
    return (-math.inf, math.inf) if dtype.is_float else (False, True)


def _matmul(a: Array, b: Array) -> list[Array]:
    return [np.matmul(_widened(a), _widened(b))]


def _linear(x: Array, weight: Array, bias: Array | None = None) -> list[Array]:
    (product,) = _matmul(x, weight.T)
    return [product if bias is None else product + _widened(bias)]


def _argsort(x: Array, count: Array | None = None, *, dim: int, descending: bool) -> list[Array]:
    if count is not None:
        return [_argsort(x, dim=dim, descending=descending)[0].take(np.arange(int(count)), dim)]
    if not descending:
        return [np.argsort(_widened(x), dim, kind="stable")]
    # Sort the reversed axis, so that equal elements keep their order once it is reversed again.
    backwards = np.argsort(np.flip(_widened(x), dim), dim, kind="stable")
    return [x.shape[dim] - 1 - np.flip(backwards, dim)]


_CALLS: dict[str, Callable[..., list[Array]]] = {
    "matmul": _matmul,
    "linear": _linear,
    "argsort": _argsort,
    "numpy.sort": lambda x, dim: [np.sort(x, dim)],
    "numpy.solve": lambda a, b: [np.linalg.solve(a, b)],
    "numpy.inv": lambda a: [np.linalg.inv(a)],
    "numpy.cholesky": lambda a: [np.linalg.cholesky(a)],
    "numpy.slogdet": lambda a: list(np.linalg.slogdet(a)),
}
