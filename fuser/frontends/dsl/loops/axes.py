"""The handles for axes, and for the transforms between them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from fuser.frontends.dsl.loops.kinds import ParallelType
from fuser.frontends.dsl.loops.tensors import Loops
from fuser.ir import domains, printer
from fuser.ir.rewrite import consumed, produced

if TYPE_CHECKING:
    from fuser.frontends.dsl.values import Scalar, TensorView


def format_axis(loops: Loops, axis: domains.IterDomain) -> str:
    kind = "r" if loops.reduces(axis) else "b" if axis.is_broadcast else "i"
    parallel = f" {loops.kinds[axis]}" if axis in loops.kinds else ""
    return f"{kind}{axis.name}{{{printer.format_scalar(axis.extent)}}}{parallel}"


@dataclass(frozen=True, repr=False)
class IterDomain:
    """An axis of a tensor."""

    _axis: domains.IterDomain
    _tensor: TensorView = field(compare=False)
    _loops: Loops = field(compare=False)

    def __repr__(self) -> str:
        return format_axis(self._loops, self._axis)

    def extent(self) -> Scalar:
        """To look at. For arithmetic, take `size` of the tensor."""
        return self._tensor._ops._unnamed_scalar(self._axis.extent)

    def is_reduction(self) -> bool:
        """Whether its tensor reduces this axis."""
        return self._loops.reduces(self._axis)

    def is_broadcast(self) -> bool:
        """Whether it is an axis of size 1 that stretches."""
        return self._axis.is_broadcast

    def get_parallel_type(self) -> ParallelType:
        """What `parallelize` gave it, or else `serial`."""
        return ParallelType(self._loops.kind(self._axis))

    def parallelize(self, parallel_type: ParallelType) -> None:
        """Say who takes this loop's turns."""
        sched = self._tensor._ops._sched
        sched.parallelize(self._tensor, sched._position(self._tensor, self), parallel_type)

    def definition(self) -> Transform | None:
        """The transform of its tensor that made this axis, if any."""
        return next((step for step in self._steps() if self in step.outputs()), None)

    def uses(self) -> list[Transform]:
        """The transforms of its tensor that take this axis."""
        return [step for step in self._steps() if self in step.inputs()]

    def _steps(self) -> list[Transform]:
        kinds = {domains.Split: Split, domains.Merge: Merge, domains.Resize: Resize}
        steps = [*self._loops.fixed, *self._loops.transforms]
        return [kinds[type(step)](step, self._tensor, self._loops) for step in steps]


@dataclass(frozen=True, repr=False)
class Transform:
    _step: domains.Transform
    _tensor: TensorView = field(compare=False)
    _loops: Loops = field(compare=False)

    def inputs(self) -> list[IterDomain]:
        return [IterDomain(axis, self._tensor, self._loops) for axis in consumed(self._step)]

    def outputs(self) -> list[IterDomain]:
        return [IterDomain(axis, self._tensor, self._loops) for axis in produced(self._step)]

    def input(self, index: int) -> IterDomain:
        return self.inputs()[index]

    def output(self, index: int) -> IterDomain:
        return self.outputs()[index]

    def __repr__(self) -> str:
        sides = (", ".join(map(repr, side)) for side in (self.inputs(), self.outputs()))
        return f"{type(self).__name__}: {' -> '.join(sides)}"


class Split(Transform):
    """One axis made into two."""

    def outer(self) -> IterDomain:
        """The outer of the two new axes."""
        return self.output(0)

    def inner(self) -> IterDomain:
        """The inner of the two new axes."""
        return self.output(1)


class Merge(Transform):
    """Two axes made into one."""

    def outer(self) -> IterDomain:
        """The outer of the two old axes."""
        return self.input(0)

    def inner(self) -> IterDomain:
        """The inner of the two old axes."""
        return self.input(1)


class Resize(Transform):
    pass
