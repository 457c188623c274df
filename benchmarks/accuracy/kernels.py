"""Compile lowered ops into a bare loop, with no scheduler or launcher between them and a check."""

from __future__ import annotations

import ctypes
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fuser.codegen.c import render_with_map
from fuser.dtypes import DataType
from fuser.kernel.expressions import Address, Load, Memory, Symbol
from fuser.kernel.primitives import const, splat
from fuser.kernel.statements import Kernel, Loop, Routine, Store
from fuser.ops.values import Value, from_parts, parts
from fuser.runtime.building import toolchain
from fuser.targets import Cpu

Array = np.ndarray[Any, np.dtype[Any]]
# From the inputs' values to each output's value and dtype.
Formula = Callable[..., Sequence[tuple[Value, DataType]]]


def build_library(source: str, cpu: Cpu) -> ctypes.CDLL:
    compiler = toolchain.find_toolchain().command[0]
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "loop.so")
        options = [*toolchain.flags(cpu), "-shared", "-fPIC", "-x", "c", "-", "-lm"]
        subprocess.run([compiler, *options, "-o", library], input=source, text=True, check=True)
        return ctypes.CDLL(str(library))


class ElementwiseLoop:
    """A formula over 1-d arrays, on whole vectors or else one element at a time."""

    def __init__(
        self, formula: Formula, dtypes: Sequence[DataType], cpu: Cpu, *, vector: bool = True
    ) -> None:
        self.lanes = lanes = cpu.vector_bytes // 4 if vector else 1
        index, begin, end = (Symbol(DataType.Index, 1, name) for name in ("i", "begin", "end"))
        stride = const(1, DataType.Index) if vector else None
        memories: list[Memory] = []

        def addresses(dtype: DataType, written: bool) -> list[Address]:
            """The parts of a complex number are separate arrays."""
            count = 2 if dtype.is_complex else 1
            for _ in range(count):
                memories.append(Memory(f"m{len(memories)}", dtype.real, written=written))
            return [Address(memory, index, stride, None, None) for memory in memories[-count:]]

        inputs = [
            from_parts([Load(d.real.compute, lanes, a, (index,)) for a in addresses(d, False)])
            for d in dtypes
        ]
        outputs = formula(*inputs)
        self.output_dtypes = [dtype for _, dtype in outputs]
        stores = tuple(
            Store(address, splat(part, lanes))
            for value, dtype in outputs
            for address, part in zip(addresses(dtype, True), parts(value), strict=True)
        )
        loop = Loop(index, begin, end, const(lanes, DataType.Index), stores)
        routine = Routine("elementwise", tuple(memories), begin, end, (), (loop,))
        self.source = render_with_map(Kernel((), (routine,)), cpu).text
        self.function = build_library(self.source, cpu).elementwise

    def __call__(self, *arrays: Array) -> list[Array]:
        count = len(arrays[0])
        padded = count + -count % self.lanes
        inputs = [np.resize(part, padded) for array in arrays for part in _parts(array)]
        results = [np.empty(count, dtype.numpy) for dtype in self.output_dtypes]
        targets = [part for result in results for part in _parts(result)]
        outputs = [np.empty(padded, target.dtype) for target in targets]
        pointers = np.array([array.ctypes.data for array in inputs + outputs], np.uintp)
        self.function(pointers.ctypes, ctypes.c_int64(0), ctypes.c_int64(padded), None)
        for target, output in zip(targets, outputs, strict=True):
            target[:] = output[:count]
        return results


def _parts(array: Array) -> list[Array]:
    return [array.real, array.imag] if array.dtype.kind == "c" else [array]
