"""Element types."""

from __future__ import annotations

import enum
from typing import Any

import numpy as np


class Category(enum.IntEnum):
    """Kinds of number, in the order that promotion ranks them."""

    BOOL = 0
    INTEGER = 1
    FLOAT = 2
    COMPLEX = 3


class DataType(enum.Enum):
    """An element type. The value is its NumPy name."""

    Bool = "bool"
    Int8 = "int8"
    Int16 = "int16"
    Int32 = "int32"
    Int = "int64"
    UInt8 = "uint8"
    UInt16 = "uint16"
    UInt32 = "uint32"
    UInt64 = "uint64"
    Half = "float16"
    BFloat16 = "bfloat16"
    Float = "float32"
    Double = "float64"
    ComplexFloat = "complex64"
    ComplexDouble = "complex128"
    Float8_e4m3fn = "float8_e4m3fn"
    Float8_e5m2 = "float8_e5m2"
    # Address arithmetic in the kernel IR. The tensor IR spells it Int.
    Index = "index"
    Null = "null"

    # Members are singletons, and Enum's own hash runs in Python.
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"DataType.{self.name}"

    @property
    def category(self) -> Category:
        """Bool, integer, float or complex, in the order that promotion ranks them."""
        return _FACTS[self][0]

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return _FACTS[self][1]

    @property
    def compute(self) -> DataType:
        """The type that holds a value of this type inside a kernel. For a float8, its bits."""
        return _WIDENED.get(self, self)

    @property
    def widened(self) -> DataType:
        """The type to do arithmetic in: Float for a narrower float, and otherwise itself."""
        return DataType.Float if self.is_float and self.itemsize < 4 else self

    @property
    def is_float8(self) -> bool:
        """These can be cast and moved about, and nothing else."""
        return self.is_float and self.itemsize == 1

    @property
    def is_in_numpy(self) -> bool:
        """The others come from ml_dtypes."""
        return self is not DataType.BFloat16 and not self.is_float8

    @property
    def real(self) -> DataType:
        """The type of a complex number's parts; any other type is its own."""
        return _PARTS.get(self, self)

    @property
    def is_float(self) -> bool:
        """Whether it is a real floating type."""
        return self.category is Category.FLOAT

    @property
    def is_integer(self) -> bool:
        """Whether it is a signed or unsigned integer. `Bool` is not."""
        return self.category is Category.INTEGER

    @property
    def is_complex(self) -> bool:
        """Whether it is `ComplexFloat` or `ComplexDouble`."""
        return self.category is Category.COMPLEX

    @property
    def is_unsigned(self) -> bool:
        """Whether it is an unsigned integer."""
        return self.value.startswith("uint")

    @property
    def numpy(self) -> np.dtype[Any]:
        """NumPy's dtype, or that of `ml_dtypes` where NumPy has none."""
        if not self.is_in_numpy:
            import ml_dtypes  # slow to import

            added: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self.value))
            return added
        return np.dtype("int64" if self is DataType.Index else self.value)


_FACTS = {
    DataType.Bool: (Category.BOOL, 1),
    DataType.Int8: (Category.INTEGER, 1),
    DataType.Int16: (Category.INTEGER, 2),
    DataType.Int32: (Category.INTEGER, 4),
    DataType.Int: (Category.INTEGER, 8),
    DataType.UInt8: (Category.INTEGER, 1),
    DataType.UInt16: (Category.INTEGER, 2),
    DataType.UInt32: (Category.INTEGER, 4),
    DataType.UInt64: (Category.INTEGER, 8),
    DataType.Half: (Category.FLOAT, 2),
    DataType.BFloat16: (Category.FLOAT, 2),
    DataType.Float: (Category.FLOAT, 4),
    DataType.Double: (Category.FLOAT, 8),
    DataType.ComplexFloat: (Category.COMPLEX, 8),
    DataType.ComplexDouble: (Category.COMPLEX, 16),
    DataType.Float8_e4m3fn: (Category.FLOAT, 1),
    DataType.Float8_e5m2: (Category.FLOAT, 1),
    DataType.Index: (Category.INTEGER, 8),
}
_WIDENED = {
    DataType.Half: DataType.Float,
    DataType.BFloat16: DataType.Float,
    DataType.Int8: DataType.Int32,
    DataType.Int16: DataType.Int32,
    DataType.UInt8: DataType.Int32,
    DataType.UInt16: DataType.Int32,
    DataType.Float8_e4m3fn: DataType.Int32,
    DataType.Float8_e5m2: DataType.Int32,
}
_PARTS = {DataType.ComplexFloat: DataType.Float, DataType.ComplexDouble: DataType.Double}
