"""C's types for scalars and vectors on one instruction set.

A vector is one of GCC's, unless it is wider than a register. Compilers take those apart lane by
lane, so such a vector is a struct of two halves, `lo` and `hi`. A Bool vector is a mask that fills
a register: each lane is all ones or all zeros.
"""

from __future__ import annotations

from fuser.codegen.definitions import Definitions
from fuser.codegen.syntax import suffix
from fuser.dtypes import DataType
from fuser.errors import InternalError
from fuser.kernel.expressions import Expr, Prim
from fuser.targets import Cpu

_SCALARS = {DataType.Bool: "bool", DataType.Float: "float", DataType.Double: "double"}
_STORAGE = {
    DataType.Bool: DataType.UInt8,
    DataType.Half: DataType.UInt16,
    DataType.BFloat16: DataType.UInt16,
    DataType.Index: DataType.Int,
}


def storage(dtype: DataType) -> DataType:
    """The type whose bits memory holds."""
    return _STORAGE.get(dtype, dtype)


def integer(size: int, *, signed: bool) -> DataType:
    return DataType(f"{'' if signed else 'u'}int{8 * size}")


class Types:
    """Names types, and declares each vector type when it is first named."""

    def __init__(self, cpu: Cpu, definitions: Definitions) -> None:
        self.isa = cpu.isa
        self.register = cpu.vector_bytes
        self._definitions = definitions

    def name(self, dtype: DataType, lanes: int = 1) -> str:
        if lanes == 1:
            return _SCALARS.get(dtype) or f"{storage(dtype).value}_t"
        if dtype is DataType.Bool:
            return self._vector(f"mask{lanes}", self.mask_lane(lanes), lanes)
        name = suffix(dtype, lanes)
        if not self.is_pair(dtype, lanes):
            return self._vector(name, dtype, lanes)
        half = self.name(dtype, lanes // 2)
        self._definitions.declare(f"typedef struct {{ {half} lo, hi; }} {name};")
        return name

    def of(self, value: Expr) -> str:
        return self.name(value.dtype, value.lanes)

    def builtin(self, lane_size: int, size: int) -> str:
        """The integer vector of `size` bytes, as x86's builtins spell it."""
        lanes = size // lane_size
        if lane_size in (2, 4):
            return self.name(integer(lane_size, signed=True), lanes)
        name, element = (
            (f"charx{lanes}", "char") if lane_size == 1 else (f"llongx{lanes}", "long long")
        )
        self._definitions.declare(f"typedef {element} {name} __attribute__((vector_size({size})));")
        return name

    def _vector(self, name: str, dtype: DataType, lanes: int) -> str:
        """It is aligned as one element is, so a pointer to it may point anywhere in an array."""
        attributes = f"vector_size({dtype.itemsize * lanes}), aligned({dtype.itemsize})"
        self._definitions.declare(
            f"typedef {self.name(dtype)} {name} __attribute__(({attributes}));"
        )
        return name

    def mask_lane(self, lanes: int) -> DataType:
        if self.register not in (lanes, 2 * lanes, 4 * lanes, 8 * lanes):
            raise InternalError(f"{self.isa} has no vectors of {lanes} lanes")
        return integer(self.register // lanes, signed=True)

    def compute(self, dtype: DataType, lanes: int) -> DataType:
        """The type of a lane that holds an element of memory. Very many lanes are narrow."""
        if 4 * lanes <= self.register or dtype is DataType.Bool:
            return dtype.compute
        return integer(self.register // lanes, signed=not dtype.is_unsigned)

    def size(self, dtype: DataType, lanes: int) -> int:
        is_mask = dtype is DataType.Bool and lanes > 1
        return self.register if is_mask else dtype.itemsize * lanes

    def has_pair(self, value: Prim) -> bool:
        """Whether a primitive takes or gives a pair of registers."""
        return any(self.is_pair(part.dtype, part.lanes) for part in (value, *value.operands))

    def is_pair(self, dtype: DataType, lanes: int) -> bool:
        return self.size(dtype, lanes) > self.register
