"""In a kernel, an element that one turn writes and the next reads is carried as a scalar.

Before:  for i in range(1, n):  x[i] = f(x[i - 1])
After:   last = x[0] if 1 < n else 0
         for i in range(1, n):  x[i] = last = f(last)

The turns wait for one another, and the way through memory can double that wait.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from fuser.analysis.algebra import Fixed, Index
from fuser.analysis.ranges import Ranges, as_scalar
from fuser.dtypes import DataType
from fuser.ir.flow import Exit, Require
from fuser.ir.scalars import ZERO, Scalar, ScalarOp, apply, variables_of
from fuser.segmentation.storage import Allocation, Storage
from fuser.sequencing import steps as st
from fuser.sequencing.steps import Carried, Choose, Chosen, Fetch, Put, Repeat, Step


def forward_elements(
    loop: Repeat, storage: Storage, variable: Callable[[DataType], Scalar]
) -> tuple[list[Step], Repeat]:
    """Gives the steps that read the first values, and the new loop."""
    if loop.counter is None or loop.obstacle is None:
        return [], loop
    offsets = _Offsets(loop)
    reads, chosen, carried, body = list[Step](), [], list(loop.carried), list(loop.body)
    for fetch, put in _pairs(loop, storage):
        dtype = fetch.variable.dtype
        first = offsets.first_if_following(fetch, put)
        if first is None or not put.value.dtype is dtype is dtype.compute:
            continue
        place = replace(fetch.location, layout=replace(fetch.location.layout, offset=first))
        reads.append(Fetch(found := variable(dtype), place, fetch.tensor))
        chosen.append(Chosen(initial := variable(dtype), found, ScalarOp(dtype, "cast", (ZERO,))))
        carried.append(Carried(fetch.variable, initial, put.value, variable(dtype)))
        body.remove(fetch)
    if not reads:
        return [], loop
    if_any_turn = Choose(apply("lt", loop.start, loop.stop), tuple(chosen), tuple(reads), ())
    names = {**loop.names, **{each.final: "first" for each in chosen}}
    return [if_any_turn], replace(loop, carried=tuple(carried), body=tuple(body), names=names)


def _pairs(loop: Repeat, storage: Storage) -> Iterator[tuple[Fetch, Put]]:
    """Each read that a turn makes before any check or write, with its last write to that array."""
    last = {each: step for step in loop.body for each in st.written_by([step], storage)}
    written = set[Allocation]()
    for step in loop.body:
        if isinstance(step, Require | Exit):
            return
        if isinstance(step, Fetch) and step.location.allocation not in written:
            put = last.get(step.location.allocation)
            yield from [(step, put)] if isinstance(put, Put) else ()
        written |= st.written_by([step], storage)


class _Offsets:
    def __init__(self, loop: Repeat) -> None:
        self._loop, self._polynomial = loop, Ranges(()).polynomial
        self._changing = {name for step in st.walk([loop]) for name in st.given_by(step)}

    def first_if_following(self, fetch: Fetch, put: Put) -> Scalar | None:
        """Where the first turn reads, if each later one reads what the one before it wrote."""
        assert self._loop.counter is not None
        counter = self._polynomial(self._loop.counter).atom
        assert counter is not None
        read, written = (self._polynomial(step.location.layout.offset) for step in (fetch, put))
        slope, rest = read.divided((counter,))
        if self._changes(slope) or self._changes(rest) or read + slope != written:
            return None
        return as_scalar(rest + slope * self._polynomial(self._loop.start))

    def _changes(self, index: Index) -> bool:
        leaves = (atom.scalar for atom in index.nested_atoms() if isinstance(atom, Fixed))
        return any(not self._changing.isdisjoint(variables_of(leaf)) for leaf in leaves)
