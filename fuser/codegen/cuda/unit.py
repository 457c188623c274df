"""The types and helpers of one CUDA translation unit, each declared when it is first needed."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Hashable, Mapping

from fuser.codegen.definitions import Definitions, fill
from fuser.codegen.syntax import COLUMNS, comment, listed, suffix
from fuser.dtypes import DataType
from fuser.kernel.expressions import Expr

_SCALARS = {
    DataType.Bool: "bool",
    DataType.Float: "float",
    DataType.Double: "double",
    DataType.Index: "index_t",
}
# As in Linux's <stdint.h>, which nvcc includes and NVRTC lacks.
_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long"}


def is_narrow(dtype: DataType) -> bool:
    """Whether memory holds the type in less than a register."""
    return dtype.itemsize < 4


class Unit:
    def __init__(self, index_bits: int) -> None:
        self.definitions = Definitions()
        for dtype in (DataType.Int32, DataType.UInt32, DataType.Int, DataType.UInt64):
            self.name(dtype)
        self.definitions.declare(f"typedef int{index_bits}_t index_t;")

    def name(self, dtype: DataType, lanes: int = 1) -> str:
        """A vector of a type that exists only in memory is words, which hold several lanes each."""
        if lanes > 1:
            element, count = self.name(dtype), lanes
            if dtype.compute is not dtype:
                word = min(4, lanes * dtype.itemsize)
                element = self.name(DataType(f"uint{8 * word}"))
                count = lanes * dtype.itemsize // word
            self.definitions.declare(fill("cuda/vector.j2"))
            self.definitions.declare(f"typedef Vec<{element}, {count}> {suffix(dtype, lanes)};")
            return suffix(dtype, lanes)
        if dtype in _SCALARS:
            return _SCALARS[dtype]
        if dtype.is_float:
            self.definitions.declare(f"typedef {self.name(DataType.UInt16)} {dtype.value}_t;")
        else:
            sign = "unsigned " if dtype.is_unsigned else "signed " * (dtype.itemsize == 1)
            self.definitions.declare(f"typedef {sign}{_INTEGERS[dtype.itemsize]} {dtype.value}_t;")
        return f"{dtype.value}_t"

    def of(self, value: Expr) -> str:
        return self.name(value.dtype, value.lanes)

    def stored(self, dtype: DataType) -> str:
        """The type of an element in memory, where a Bool is any byte."""
        return self.name(DataType.UInt8 if dtype is DataType.Bool else dtype)

    def use_scratch(self) -> None:
        self.definitions.declare("extern __shared__ __align__(16) char scratch[];")

    def define(
        self,
        name: str,
        result: str,
        parameters: Mapping[str, str],
        body: str | Callable[[], str],
        note: str = "",
        key: Hashable = None,
    ) -> str:
        """Gives the name to call. Helpers of one name are overloads, unless their `key`s differ."""
        signature = f"({listed(parameters.values())})"

        def write(unique: str) -> str:
            declared = (f"{t}{'' if t[-1] in '*&' else ' '}{n}" for n, t in parameters.items())
            head = f"{result} {unique.replace(signature, '')}({listed(declared)})"
            text = body if isinstance(body, str) else body()
            laid_out = fill(
                "cuda/helper.j2",
                comments=[comment(line) for line in textwrap.wrap(note, COLUMNS - 4)],
                head=head,
                body=text,
                fits="\n" not in text and len(head + text) <= COLUMNS - 12,
            )
            return laid_out.rstrip()

        return self.definitions.helper(name + signature, write, key).replace(signature, "")
