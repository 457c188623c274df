"""What a workload is: its operands, its definition in the DSL and its answer in NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import fuser

Array = NDArray[Any]
Shape = tuple[int, ...]

# Large inputs repeat one random block, which is many times quicker than drawing them whole.
# Its length is prime, so the repeats never line up with rows.
_PERIOD = 1_000_003


@dataclass(frozen=True)
class Operand:
    """A row-major array whose sizes are named by letters; "1" is a broadcast axis."""

    axes: str
    dtype: str = "float32"
    between: tuple[float, float] | None = None
    """The range of uniform values. Without it they are standard normal."""
    indexes: str = ""
    """The axis that the values are positions in."""

    def numpy_dtype(self) -> np.dtype[Any]:
        if self.dtype == "bfloat16":
            import ml_dtypes

            dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
            return dtype
        return np.dtype(self.dtype)

    def shape(self, sizes: dict[str, int]) -> Shape:
        return tuple(1 if axis == "1" else sizes[axis] for axis in self.axes)

    def nbytes(self, sizes: dict[str, int]) -> int:
        return math.prod(self.shape(sizes)) * self.numpy_dtype().itemsize

    def sample(self, sizes: dict[str, int], rng: np.random.Generator) -> Array:
        array = np.empty(self.shape(sizes), self.numpy_dtype())
        flat = array.reshape(-1)
        flat[:_PERIOD] = self._draw(min(flat.size, _PERIOD), sizes, rng)
        for start in range(_PERIOD, flat.size, _PERIOD):
            flat[start : start + _PERIOD] = flat[: min(_PERIOD, flat.size - start)]
        return array

    def _draw(self, count: int, sizes: dict[str, int], rng: np.random.Generator) -> Array:
        if self.indexes:
            return rng.integers(sizes[self.indexes], size=count)
        if self.dtype == "bool":
            return rng.random(count) < 0.9
        if self.between:
            return rng.uniform(*self.between, count)
        return rng.standard_normal(count, np.float32)


@dataclass(frozen=True, kw_only=True)
class Problem:
    """A computation at any shape. A shape gives one size to each letter of `axes`."""

    name: str
    title: str
    axes: str
    inputs: Sequence[Operand]
    outputs: Sequence[Operand]
    formula: Callable[..., Any]
    """The computation in plain NumPy."""
    medium: Shape
    """A shape at which the data stays in the caches."""
    large: Shape
    """A shape at which it does not."""

    def make_inputs(self, shape: Shape, seed: int = 0) -> list[Array]:
        rng = np.random.default_rng(seed)
        return [operand.sample(self._sizes(shape), rng) for operand in self.inputs]

    def reference(self, inputs: Sequence[Array]) -> list[Array]:
        """The outputs, computed in float64."""
        result = self.formula(*(x if x.dtype.kind in "biu" else x.astype(float) for x in inputs))
        return [np.asarray(x) for x in (result if isinstance(result, tuple) else [result])]

    def bytes_moved(self, shape: Shape) -> tuple[int, int]:
        """The bytes read and the bytes written, if each operand is touched once."""
        sizes = self._sizes(shape)
        return (
            sum(operand.nbytes(sizes) for operand in self.inputs),
            sum(operand.nbytes(sizes) for operand in self.outputs),
        )

    def _sizes(self, shape: Shape) -> dict[str, int]:
        return dict(zip(self.axes, shape, strict=True))


@dataclass(frozen=True, kw_only=True)
class Workload(Problem):
    """A problem with its definition in the DSL."""

    program: Callable[..., Any]
    """Takes `fd.ops` and the input tensors; returns the output, or a tuple of them."""

    def define(self) -> fuser.FusionDefinition:
        """A new definition, in which every size is dynamic."""
        with fuser.FusionDefinition() as fd:
            tensors = [
                fd.define_tensor(
                    shape=[1 if axis == "1" else -1 for axis in operand.axes],
                    contiguity=True,
                    dtype=fuser.DataType(operand.dtype),
                )
                for operand in self.inputs
            ]
            result = self.program(fd.ops, *tensors)
            for output in result if isinstance(result, tuple) else [result]:
                fd.add_output(output)
        return fd
