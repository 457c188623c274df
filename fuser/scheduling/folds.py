"""Loops that only add up integers, or keep the least or the greatest.

Any order of the turns gives the same bits, so each lane can keep a result of its own.
"""

from __future__ import annotations

from fuser.dtypes import DataType
from fuser.ir.flow import Exit
from fuser.ir.scalars import Scalar, ScalarOp, variables_of, walk
from fuser.sequencing import steps as st
from fuser.sequencing.steps import Alias, Carried, Choose, Fetch, Repeat

_REDUCERS = {"add": "sum", "sub": "sum", "minimum": "min", "maximum": "max"}


def folds_of(loop: Repeat) -> tuple[str, ...]:
    """The reducer of each carried value. Empty unless all have one, and the loop only reads."""
    reducers = [_Fold(carried).reducer(loop) for carried in loop.carried if loop.counter]
    return tuple(filter(None, reducers)) if all(reducers) else ()


class _Fold:
    def __init__(self, carried: Carried) -> None:
        # The values that are the carried one, with more folded into it or not.
        self._carried, self._partial, self._reducers = carried, {carried.inner}, set[str]()

    def reducer(self, loop: Repeat) -> str | None:
        carried = self._carried
        others = [each.next for each in loop.carried if each is not carried]
        is_fold = (
            carried.inner.dtype in (DataType.Int, DataType.Int32)
            and all(map(self._fits, loop.body))
            and self._is_partial(carried.next)
            and self._are_free(*others)
        )
        return min(self._reducers) if is_fold and len(self._reducers) == 1 else None

    def _fits(self, step: st.Step) -> bool:
        if not all(self._fits(inner) for body in st.bodies(step) for inner in body):
            return False
        match step:
            case Fetch():
                return self._are_free(step.location.layout.offset)
            case Exit():
                return self._are_free(step.goes_on)
            case Repeat():
                given = (value for each in step.carried for value in (each.initial, each.next))
                return self._are_free(step.start, step.stop, *given)
            case Alias():
                return self._gives(step.variable, step.value)
            case Choose():
                return self._are_free(step.condition) and all(self._gives(*c) for c in step.chosen)
        return False

    def _gives(self, variable: Scalar, *options: Scalar) -> bool:
        if self._are_free(*options):
            return True
        self._partial.add(variable)
        return all(map(self._is_partial, options))

    def _are_free(self, *values: Scalar) -> bool:
        names = frozenset[int]().union(*map(variables_of, values))
        return not any(variables_of(each) <= names for each in self._partial)

    def _is_partial(self, value: Scalar) -> bool:
        for node in walk([value]):
            if not isinstance(node, ScalarOp) or self._partial.isdisjoint(node.operands):
                continue
            pattern = [operand in self._partial for operand in node.operands]
            if node.op in _REDUCERS and pattern in ([True, False], [False, node.op != "sub"]):
                self._reducers.add(_REDUCERS[node.op])
            elif node.op != "where" or pattern != [False, True, True]:
                return False
            self._partial.add(node)
        return value in self._partial
