"""What a launch must be like for all its vectors to be whole and aligned."""

from __future__ import annotations

from dataclasses import dataclass, field

from fuser.analysis.algebra import Fixed, Index
from fuser.dtypes import DataType
from fuser.ir.scalars import FALSE, TRUE, ZERO, Constant, Misalignment, Scalar, fold, integer
from fuser.ir.sizes import all_of, equal, product, times, value_of
from fuser.kernel import primitives
from fuser.kernel.expressions import Address, Expr, Memory
from fuser.lowering.frame import Frame
from fuser.lowering.points import Point, VectorTurn
from fuser.lowering.unrolling import ONE
from fuser.scheduling.choices import is_multiple
from fuser.segmentation.storage import Allocation


class Alignment:
    """Collects the scalars that a routine takes to be multiples of its lanes."""

    def __init__(self, lanes: int) -> None:
        self._lanes = lanes
        self._multiples: list[Scalar] = []
        # None for an array that some access is misaligned in whatever the launch.
        self._arrays: dict[Memory, list[Scalar] | None] = {}

    @property
    def memories(self) -> set[Memory]:
        return {memory for memory, needs in self._arrays.items() if needs is not None}

    def assume_whole(self, extent: Scalar) -> None:
        self._multiples.append(extent)

    def assume_uncut(self, vector: VectorTurn) -> bool:
        """Whether some launches have each cut of the loop between two vectors. Assumes one."""
        indices = [*vector.runs.thresholds, *(p for atom in vector.runs.steps for p in atom.parts)]
        slopes = {index.divided((vector.variable,))[0].constant for index in indices}
        needs = [self._needs(index, vector) for index in indices]
        if not slopes <= {0, 1} or None in needs:
            return False
        self._multiples += [scalar for each in needs for scalar in each or ()]
        return True

    def note(self, memory: Memory, offset: Index, vector: VectorTurn) -> None:
        is_run = vector.count is not None and vector.runs.allowed
        known, needs = self._arrays.get(memory, []), self._needs(offset, vector)
        self._arrays[memory] = None if is_run or known is None or needs is None else known + needs

    def condition(self, frame: Frame) -> Scalar:
        multiples, addresses = list(self._multiples), []
        for memory, needs in self._arrays.items():
            allocation = frame.sources[memory]
            assert isinstance(allocation, Allocation)
            multiples += needs or ()
            if needs is not None and allocation.kind == "argument":
                addresses.append(Misalignment(DataType.Int, allocation.position))
        constants = [scalar for scalar in multiples if isinstance(scalar, Constant)]
        if not self.memories or any(value_of(c) % self._lanes for c in constants):
            return FALSE
        sizes = dict.fromkeys(scalar for scalar in multiples if scalar not in constants)
        whole = is_multiple(fold("bitwise_or", sizes, ZERO), self._lanes) if sizes else TRUE
        return all_of(whole, equal(fold("bitwise_or", addresses, ZERO), ZERO))

    def _needs(self, index: Index, vector: VectorTurn) -> list[Scalar] | None:
        """The scalars that make each term a multiple, if scalars can."""
        needs = []
        for monomial, factor in index.terms.items():
            if factor % self._lanes and not {vector.variable, vector.runs.start} & {*monomial}:
                leaves = [atom.scalar for atom in monomial if isinstance(atom, Fixed)]
                if not leaves:
                    return None
                size = product(leaves)
                needs.append(size if factor % 2 else times(size, integer(factor)))
        return needs


@dataclass(frozen=True)
class ThreadPoint(Point):
    # If the routine is the one for aligned launches.
    alignment: Alignment | None = field(default=None, kw_only=True)

    @property
    def active(self) -> Expr:
        vector = self.vector
        if self.alignment and vector and vector.count and not vector.runs.allowed:
            return primitives.lt(0, vector.count)
        return super().active

    def _holds(self, condition: Index) -> Expr:
        """Where the loop is not cut, a threshold is one small number to compare each lane with."""
        vector = self.vector
        if vector is None or vector.runs.allowed or condition.is_nonnegative():
            return super()._holds(condition)
        linear = condition.linear_in(vector.variable)
        if linear is None or linear[0].constant not in (1, -1) or self._varies(linear[1]):
            return super()._holds(condition)
        rises = linear[0].constant == 1
        turn = self._sum(-condition if rises else condition + 1, first_lane=True)
        within = primitives.prim("min", primitives.prim("max", turn, 0), vector.lanes)
        threshold = primitives.convert(within, self.lane_type)
        lanes = primitives.lane(self.lane_type, vector.lanes)
        return primitives.le(threshold, lanes) if rises else primitives.lt(lanes, threshold)

    def address(self, memory: Memory, offset: Index, guard: Expr = primitives.TRUE) -> Address:
        address = super().address(memory, offset, guard)
        if self.alignment and self.vector and address.stride is ONE and guard.lanes == 1:
            self.alignment.note(memory, self._settle(offset), self.vector)
        return address
