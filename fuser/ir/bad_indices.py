"""Finds the index that a kernel refused. Kernels report only the op, which costs them nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fuser.errors import FuserError
from fuser.ir import reference
from fuser.ir.flow import Compute, Scattered
from fuser.ir.nodes import Fusion, Result
from fuser.ir.scalars import Number


def explain(message: str, fusion: Fusion, inputs: Sequence[reference.Array | Number]) -> str:
    """A kernel's message with the index and the size, if NumPy meets a bad one there too."""
    for index, size, dim, wraps, op, where in fusion.lookups:
        start = f"{where}: {op} got an index out of range for axis"
        if not message.startswith(start):
            continue
        alone = replace(
            fusion, results=(Result(index),), writes=(), unused=(), flow=(), sections=()
        )
        if not all(isinstance(each, Compute | Scattered) for each in fusion.flow):
            break  # its indices differ from turn to turn, or have been overwritten
        try:
            (values,) = reference.evaluate(alone, inputs)
        except FuserError:
            break  # a custom op with no reference, or an earlier bad index
        limit = reference.Evaluator(alone, inputs).scalar(size).item()
        bad = values[(values >= limit) | (values < (-limit if wraps else 0))]
        if bad.size:
            return f"{start} {dim}: the index is {bad[0]}, and the size is {limit}."
    return message
