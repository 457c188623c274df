"""Builds the nodes that a pass adds to a finished fusion."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fuser.dtypes import DataType
from fuser.ir.builder import Builder
from fuser.ir.domains import AxisKind, IterDomain, Transform
from fuser.ir.nodes import Fusion, Operation, TensorView, Value
from fuser.ir.rewrite import unused_names
from fuser.ir.scalars import ONE, Scalar


class Editor(Builder):
    """Its nodes have unused names, and no new symbolic axes. Set `line` before each edit."""

    def __init__(self, fusion: Fusion, tensor_names: Iterator[int] | None = None) -> None:
        super().__init__()
        unused, self._axis_names = unused_names(fusion)
        self._tensor_names = tensor_names or unused

    def check(self, condition: Scalar, message: str, *values: Scalar) -> None:
        """A pass builds only what the fusion's own checks and guards make valid."""

    def axis(self, extent: Scalar, kind: AxisKind | None = None) -> IterDomain:
        if kind is None:
            kind = AxisKind.BROADCAST if extent is ONE else AxisKind.ITERATION
        return IterDomain(next(self._axis_names), extent, kind)

    def tensor(
        self,
        op: Operation,
        dtype: DataType,
        operands: Sequence[Value],
        root: Sequence[IterDomain],
        transforms: Sequence[Transform] = (),
        logical: Sequence[IterDomain] | None = None,
    ) -> TensorView:
        built = super().tensor(op, dtype, operands, root, transforms, logical)
        return replace(built, name=next(self._tensor_names))

    def _count_op(self) -> None:
        """The limit is on what the user writes."""
