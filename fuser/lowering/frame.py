"""What one routine takes from its caller: arrays, leaf scalars and scratch memory."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from fuser.analysis.algebra import Atom, Index
from fuser.dtypes import DataType
from fuser.graphs import postorder
from fuser.ir import scalars
from fuser.ir.scalars import (
    Constant,
    Opaque,
    Scalar,
    ScalarInput,
    ScalarOp,
    Size,
    Stride,
    Variable,
    variables_of,
)
from fuser.ir.sizes import known, times
from fuser.kernel.expressions import Const, Expr, Memory, Prim, Space, Symbol
from fuser.kernel.primitives import const, convert, prim
from fuser.kernel.statements import Failure
from fuser.ops.lower import lower_op
from fuser.ops.values import Complex, Value, constant
from fuser.segmentation.storage import Allocation

INDEX = DataType.Index
SCRATCH_ALIGNMENT = 64
MAX_EXTENT_OPS = 6

_INDEX_OPS = {"add": "add", "sub": "sub", "mul": "mul", "minimum": "min", "maximum": "max"}


class ImaginaryPart(NamedTuple):
    of: ScalarInput


class Watch(NamedTuple):
    """Stands for the call's watch."""


Source = Allocation | Scalar | ImaginaryPart | Watch


def recast(value: Expr, dtype: DataType) -> Expr:
    """Convert between Int and Index, which hold the same numbers."""
    if isinstance(value, Const):
        return const(value.value, dtype)
    if isinstance(value, Prim) and value.op == "convert" and value.operands[0].dtype is dtype:
        return value.operands[0]
    return convert(value, dtype)


def since(index: Expr, start: Expr) -> Expr:
    return index if start is const(0, INDEX) else prim("sub", index, start)


class Frame:
    def __init__(
        self, written: set[Allocation], volatile: set[Allocation], passed: Mapping[Scalar, str]
    ) -> None:
        # Where each parameter comes from.
        self.sources: dict[Memory | Symbol, Source] = {}
        self.scratch: list[tuple[Memory, Scalar]] = []
        self.scratch_bytes = scalars.ZERO
        self.failures: list[Failure] = []
        self.checks = 0
        self.names: dict[Expr, str] = {}
        # Whether a body may be put in narrow lanes, and what then stands for each of its vectors.
        self.has_narrow_lanes = False
        self.stand_ins: dict[Expr, Expr] = {}
        # The scalars and sums that the routine holds as an Index, and the size of the axis that
        # each index from a tensor is checked against.
        self.indices: dict[Scalar, None] = {}
        self.sums: dict[Index, None] = {}
        self.limits: dict[Atom | None, Scalar] = {}
        self._written, self._volatile, self._passed = written, volatile, dict(passed)
        self._memories: dict[Allocation, Memory] = {}
        self._leaves: dict[object, Symbol] = {}
        self._values: dict[Scalar, Value] = {}
        self._argument_names: dict[int, str] = {}
        # The names of the variables that the routine's own loops give.
        self._bound: set[int] = set()

    def memory(self, allocation: Allocation) -> Memory:
        if allocation not in self._memories:
            memory = self._memories[allocation] = Memory(
                allocation.name,
                DataType.UInt8 if allocation.dtype.is_float8 else allocation.dtype.real,
                written=allocation in self._written,
                volatile=allocation in self._volatile,
            )
            self.sources[memory] = allocation
            self._argument_names[allocation.position] = allocation.name
        return self._memories[allocation]

    def reserve(self, name: str, dtype: DataType, length: Scalar, volatile: bool = False) -> Memory:
        memory = Memory(name, dtype, Space.SCRATCH, written=True, volatile=volatile)
        self.scratch.append((memory, self.scratch_bytes))
        lines = scalars.apply("ceildiv", length, SCRATCH_ALIGNMENT // dtype.itemsize)
        size = times(lines, scalars.integer(SCRATCH_ALIGNMENT))
        first = self.scratch_bytes is scalars.ZERO
        self.scratch_bytes = size if first else scalars.apply("add", self.scratch_bytes, size)
        return memory

    def keep_private(self, allocation: Allocation, length: Scalar, most_local: float) -> None:
        """Give each thread an array of its own for this, in place of a parameter."""
        name, dtype = allocation.name, allocation.dtype.real
        length = times(length, scalars.integer(1 + allocation.dtype.is_complex))
        if (fixed := known(length)) is None or fixed > most_local:
            self._memories[allocation] = self.reserve(name, dtype, length, volatile=True)
            return
        self._memories[allocation] = self.local(name, dtype, fixed)

    def local(self, name: str, dtype: DataType, length: int) -> Memory:
        memory = Memory(name, dtype, Space.LOCAL, written=True, volatile=True)
        self.scratch.append((memory, scalars.integer(max(length, 1))))
        return memory

    def bind(self, variable: Scalar, value: Value) -> None:
        if isinstance(variable, Variable):
            self._bound.add(variable.name)
        self._values[variable] = value

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """What is bound in it holds only there."""
        outer = dict(self._values)
        yield
        self._values = outer

    def name(self, value: Expr | None, name: str) -> None:
        """Give a computed value a local of this name, unless it has a name already."""
        if isinstance(value, Prim) and value.op != "convert":
            self.names.setdefault(value, name)

    def failure(self, failure: Failure) -> int:
        self.checks += 1
        if failure not in self.failures:
            self.failures.append(failure)
        return self.failures.index(failure) + 1

    def extent(self, scalar: Scalar, name: str = "size") -> Expr:
        """A size, stride or offset. The launcher works out a long one, which keeps the source
        short, and lets kernels that differ only in how their sizes came about be one."""
        if scalar not in self._values and _is_long(scalar) and not self._is_own(scalar):
            self._passed.setdefault(scalar, name)
        return self.index(scalar)

    def _is_own(self, scalar: Scalar) -> bool:
        return bool(self._bound) and not self._bound.isdisjoint(variables_of(scalar))

    def index(self, scalar: Scalar) -> Expr:
        """An Index or, if it differs from lane to lane, a vector of Int."""
        self.indices[scalar] = None
        value = self.real(scalar)
        return value if value.lanes > 1 else recast(value, INDEX)

    def real(self, scalar: Scalar) -> Expr:
        value = self.value(scalar)
        assert isinstance(value, Expr)
        return value

    def value(self, scalar: Scalar) -> Value:
        """A scalar in its compute type, worked out from the leaves that the routine is passed."""
        if scalar not in self._values:

            def missing(node: Scalar) -> list[Scalar]:
                operands = () if node in self._passed else scalars.operands_of(node)
                return [operand for operand in operands if operand not in self._values]

            for node in postorder([scalar], missing):
                value = self._values[node] = self._lower(node)
                if isinstance(value, Expr) and _is_index(value):
                    self.indices[node] = None
        return self._values[scalar]

    def _lower(self, scalar: Scalar) -> Value:
        match scalar:
            case Constant():
                return constant(scalar.value, scalar.dtype)
            case Size():
                key = (Size, scalar.position, scalar.axis)
                return recast(self._leaf(key, f"i{scalar.name}", INDEX, scalar), scalar.dtype)
            case Stride():
                owner = self._argument_names.get(scalar.position, f"T{scalar.position}")
                name = f"{owner}_stride{scalar.axis}"
                return recast(self._leaf(scalar, name, INDEX, scalar), scalar.dtype)
            case Opaque() if self._is_own(scalar):
                return self.value(scalar.value)
            case Opaque():
                return recast(self._leaf(scalar, scalar.name, INDEX, scalar), scalar.dtype)
            case ScalarInput():
                return self._input(
                    scalar, f"{'i' if scalar.dtype.is_integer else 's'}{scalar.name}"
                )
            case Variable():
                return self._input(scalar, f"v{scalar.name}")
        assert isinstance(scalar, ScalarOp)
        if scalar in self._passed:
            return recast(self._leaf(scalar, self._passed[scalar], INDEX, scalar), scalar.dtype)
        return self._size_arithmetic(scalar) or lower_op(
            scalar.op,
            [self._values[operand] for operand in scalar.operands],
            [operand.dtype for operand in scalar.operands],
            scalar.dtype,
        )

    def _size_arithmetic(self, scalar: ScalarOp) -> Expr | None:
        if scalar.dtype is not DataType.Int or scalar.op not in (*_INDEX_OPS, "ceildiv"):
            return None
        operands = [self.index(operand) for operand in scalar.operands]
        if any(operand.lanes > 1 for operand in operands):
            return None
        # Sums of plain numbers are data, which must wrap at 64 bits on every target.
        if scalar.op != "ceildiv" and not any(map(_is_index, map(self.real, scalar.operands))):
            return None
        return recast(prim(_INDEX_OPS.get(scalar.op, "ceil_div"), *operands), DataType.Int)

    def _input(self, scalar: Scalar, name: str) -> Value:
        dtype = scalar.dtype
        if dtype.is_complex:
            assert isinstance(scalar, ScalarInput)
            imaginary = ImaginaryPart(scalar)
            return Complex(
                self._leaf(scalar, f"{name}_real", dtype.real, scalar),
                self._leaf(imaginary, f"{name}_imag", dtype.real, imaginary),
            )
        if dtype is dtype.compute:
            return self._leaf(scalar, name, dtype, scalar)
        passed = DataType.Double if dtype.is_float else DataType.Int
        return lower_op("cast", [self._leaf(scalar, name, passed, scalar)], [passed], dtype)

    def _leaf(self, key: object, name: str, dtype: DataType, source: Source) -> Symbol:
        if key not in self._leaves:
            self._leaves[key] = Symbol(dtype, 1, name)
            self.sources[self._leaves[key]] = source
        return self._leaves[key]


def _is_long(scalar: Scalar) -> bool:
    ops, pending = 0, [scalar]
    while pending and ops <= MAX_EXTENT_OPS:
        operands = scalars.operands_of(pending.pop())
        ops += bool(operands)
        pending += operands
    return ops > MAX_EXTENT_OPS


def _is_index(value: Expr) -> bool:
    return isinstance(value, Prim) and value.op == "convert" and value.operands[0].dtype is INDEX
