"""A tensor's scheduling methods. Each is the call of `fd.sched` that takes the tensor first."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from fuser.frontends.dsl.loops.axes import IterDomain, format_axis
from fuser.frontends.dsl.loops.kinds import MemoryType
from fuser.frontends.dsl.loops.tensors import Loops
from fuser.ir import domains

if TYPE_CHECKING:
    from fuser.frontends.dsl.ops import Ops
    from fuser.frontends.dsl.values import TensorView


class Schedulable:
    _ops: Ops
    # Set for a partial result, which is no value of the fusion.
    _partial: Loops | None = None

    @property
    def _self(self) -> TensorView:
        return cast("TensorView", self)

    @property
    def _loops(self) -> Loops:
        return self._partial or self._ops._recording.tensors.of(self._self._node)

    def _axes(self, axes: Sequence[domains.IterDomain]) -> list[IterDomain]:
        return [IterDomain(axis, self._self, self._loops) for axis in axes]

    def _loop_text(self) -> str:
        return f"[{', '.join(format_axis(self._loops, leaf) for leaf in self._loops.leaves)}]"

    def split(self, axis: int, factor: int, inner_split: bool = True) -> TensorView:
        """Make one axis two, of which the inner, or else the outer, has `factor` turns."""
        self._ops._sched.split(self._self, axis, factor, *[False] * (not inner_split))
        return self._self

    def inner_split(self, axis: int, factor: int) -> TensorView:
        """Make one axis two, of which the inner has `factor` turns."""
        return self.split(axis, factor)

    def outer_split(self, axis: int, factor: int) -> TensorView:
        """Make one axis two, of which the outer has `factor` turns."""
        return self.split(axis, factor, inner_split=False)

    def merge(self, axis_o: int, axis_i: int | None = None) -> TensorView:
        """Make an axis one with another, by default the next."""
        self._ops._sched.merge(self._self, axis_o, *([] if axis_i is None else [axis_i]))
        return self._self

    def reorder(self, old2new: Mapping[int, int]) -> TensorView:
        """Move axes from old places to new ones. The others keep their order."""
        self._ops._sched.reorder(self._self, old2new)
        return self._self

    def rfactor(self, axes: Sequence[int]) -> TensorView:
        """A partial result that reduces these axes. This tensor reduces the rest."""
        return self._ops._sched.rfactor(self._self, axes)

    def cache_after(self, *args: Any, **kwargs: Any) -> TensorView:
        """A copy, which this tensor's readers take in its place."""
        return self._ops._sched.cache_after(self._self, *args, **kwargs)

    def cache_before(self, *args: Any, **kwargs: Any) -> TensorView:
        """A new tensor that is computed as this one was. This one becomes a copy of it."""
        return self._ops._sched.cache_before(self._self, *args, **kwargs)

    def set_memory_type(self, memory_type: MemoryType) -> None:
        """Keep the tensor in `local`, `shared` or `global_` memory."""
        self._ops._sched.set_memory_type(self._self, memory_type)

    def set_allocation_domain(
        self, new_allocation_domain: Sequence[IterDomain], new_contiguity: object = True
    ) -> None:
        """For an output: its logical axes, from outermost to innermost in memory."""
        logical = [axis for axis in self.get_logical_domain() if not axis.is_reduction()]
        axes = [
            a for a in new_allocation_domain if not (isinstance(a, IterDomain) and a.is_reduction())
        ]
        order = [logical.index(axis) if axis in logical else None for axis in axes]
        self._ops._sched.set_allocation_domain(self._self, order)

    def swizzle(self, *axes: object) -> None:
        """Not supported: it raises a `ScheduleError`."""
        self._ops._sched._missing("swizzle")

    def swizzle1d(self, *axes: object) -> None:
        """Not supported: it raises a `ScheduleError`."""
        self._ops._sched._missing("swizzle1d")

    def axis(self, index: int) -> IterDomain:
        """One axis of `get_loop_domain()`."""
        return self._axes([self._ops._sched._looked_up(self._self, index)])[0]

    def get_loop_domain(self) -> list[IterDomain]:
        """Its axes as loops, after splits, merges and reordering."""
        return self._axes(self._loops.leaves)

    def domain(self) -> list[IterDomain]:
        """Another name for `get_loop_domain`."""
        return self.get_loop_domain()

    def get_logical_domain(self) -> list[IterDomain]:
        """Its axes as its readers see them, and those that it reduces."""
        return self._axes(self._loops.base)

    def get_root_domain(self) -> list[IterDomain]:
        """Its axes as they pair with its operands'."""
        return self._axes(self._loops.root)

    def has_root(self) -> bool:
        """Whether its root axes differ from its logical ones, as after a reshape."""
        return self._loops.root != self._loops.base
