"""Axes, and the transforms that make new axes of them."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from fuser.ir.scalars import Scalar


class AxisKind(enum.Enum):
    ITERATION = "i"
    REDUCTION = "r"
    # Has extent 1, and stretches to meet any other axis.
    BROADCAST = "b"
    # Stretches if its extent turns out to be 1. `concretize` removes this kind.
    SYMBOLIC = "?"


@dataclass(frozen=True, eq=False)
class IterDomain:
    """One axis. No two tensors share one."""

    name: int
    extent: Scalar
    kind: AxisKind = AxisKind.ITERATION

    @property
    def is_broadcast(self) -> bool:
        return self.kind is AxisKind.BROADCAST

    @property
    def is_reduction(self) -> bool:
        return self.kind is AxisKind.REDUCTION


@dataclass(frozen=True)
class Split:
    """source = outer * inner.extent + inner"""

    source: IterDomain
    outer: IterDomain
    inner: IterDomain


@dataclass(frozen=True)
class Merge:
    """result = outer * inner.extent + inner"""

    outer: IterDomain
    inner: IterDomain
    result: IterDomain


@dataclass(frozen=True)
class Resize:
    """source = start + step * result. A pad starts below zero; a flip steps by -1."""

    source: IterDomain
    result: IterDomain
    start: Scalar
    step: Scalar


Transform = Split | Merge | Resize


@dataclass(frozen=True)
class Domain:
    """Root axes, the transforms applied to them in order, and the logical axes that result.

    An axis that neither feeds a transform nor is logical has been reduced, or else is read at
    index 0 (a squeeze). A logical axis that comes from nowhere is a new broadcast axis.
    """

    root: tuple[IterDomain, ...]
    transforms: tuple[Transform, ...]
    logical: tuple[IterDomain, ...]
