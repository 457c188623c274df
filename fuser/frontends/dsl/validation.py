"""Compares a call's results with references, by default those of the op-by-op evaluator."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fuser.dtypes import DataType
from fuser.executable import check_arguments
from fuser.frontends.dsl.errors import ValidationError
from fuser.ir import nodes, reference
from fuser.ir.evaluate_scalars import evaluator
from fuser.ir.nodes import Fusion, Result, TensorView
from fuser.ir.scalars import Scalar
from fuser.runtime.arrays.inputs import as_plain
from fuser.runtime.arrays.torch_tensors import as_numpy

# The tolerance where nothing is reduced, and the absolute one for two million reduced elements.
_TOLERANCES = {
    DataType.Double: (2e-6, 7e-3),
    DataType.Float: (2e-6, 7e-3),
    DataType.Half: (4e-3, 8.0),
    DataType.BFloat16: (3.2e-2, 64.0),
    DataType.Float8_e4m3fn: (0.125, 250.0),
    DataType.Float8_e5m2: (0.25, 500.0),
}
_MANY = 2_000_000
# Relative errors add up along a chain of ops.
_MIN_RELATIVE = 1e-5


def validate(
    fusion: Fusion,
    inputs: list[Any],
    references: Sequence[Any] | None,
    run: Callable[[list[Any]], list[Any]],
) -> list[Any]:
    """`inputs` are flat. Without `references`, the inputs that are written are compared too."""
    size = evaluator(check_arguments(fusion, inputs))
    tensors = [result.tensor for result in fusion.results]
    names = [f"Output {number}" for number in range(len(tensors))]
    written = []
    if references is None:
        for write in fusion.writes:
            assert isinstance(write.target.op, nodes.Input)
            written.append(inputs[write.target.op.position])
            tensors.append(write.tensor)
            names.append(f"Argument {write.target.op.position}, which is written,")
        pure = dataclasses.replace(fusion, results=tuple(map(Result, tensors)), writes=())
        references = reference.evaluate(pure, [*map(as_plain, inputs)])
    elif len(references) != len(tensors):
        raise ValidationError(f"There are {len(references)} references for {len(tensors)} outputs.")
    outputs = run(inputs)
    histories = _histories(fusion, lambda extent: int(size(extent).real))
    for name, tensor, got, want in zip(names, tensors, outputs + written, references, strict=True):
        _compare(name, as_numpy(got), np.asarray(as_numpy(want)), tensor, *histories[tensor])
    return outputs


def _histories(
    fusion: Fusion, size: Callable[[Scalar], int]
) -> dict[TensorView, tuple[int, tuple[float, float]]]:
    """For each tensor: the longest sum behind it, and the tolerances of its coarsest rounding."""
    histories: dict[TensorView, tuple[int, tuple[float, float]]] = {}
    for tensor in fusion.tensors():
        summed = [axis.extent for axis in tensor.root if axis.is_reduction]
        if isinstance(tensor.op, nodes.Scan):
            summed = [tensor.shape[tensor.op.dim]]
        elif isinstance(tensor.op, nodes.Call):
            summed = list(tensor.producers[0].shape[-1:])
        count, tolerances = max(math.prod(map(size, summed)), 1), _TOLERANCES[DataType.Double]
        if isinstance(tensor.op, nodes.Pointwise | nodes.Reduce | nodes.Scan | nodes.Call):
            tolerances = _TOLERANCES.get(tensor.dtype.real, tolerances)
        before = [histories[producer] for producer in tensor.producers]
        counts, limits = zip((count, tolerances), *before, strict=True)
        histories[tensor] = max(counts), max(limits)
    return histories


def _compare(
    name: str, got: Any, want: Any, tensor: TensorView, count: int, tolerances: tuple[float, float]
) -> None:
    start = f"{name} (from {tensor.where})"
    if got.shape != want.shape:
        raise ValidationError(f"{start} has shape {got.shape}, and its reference {want.shape}.")
    limits = ""
    if tensor.dtype.is_float or tensor.dtype.is_complex:
        alone, many = tolerances
        absolute = alone * (many / alone) ** math.log(count, _MANY)
        relative = max(alone, _MIN_RELATIVE)
        wide = np.complex128 if tensor.dtype.is_complex or want.dtype.kind == "c" else np.float64
        got, want = got.astype(wide), want.astype(wide)
        wrong = ~np.isclose(got, want, relative, absolute, equal_nan=True)
        limits = f" The tolerance is {absolute:.2g} plus {relative:.2g} of the reference."
    else:
        wrong = got != want
    if wrong.any():
        first = tuple(map(int, np.argwhere(wrong)[0]))
        raise ValidationError(
            f"{start} differs from its reference in {wrong.sum()} of {wrong.size} elements. "
            f"At {first} it is {got[first]}, not {want[first]}.{limits}"
        )
