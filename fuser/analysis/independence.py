"""Whether a loop's turns could run in any order.

They can if all that it carries is tensors that it updates, and no turn touches an element that
another writes.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from fuser.analysis.algebra import Fixed, Index
from fuser.analysis.layout import is_view
from fuser.analysis.ranges import Ranges
from fuser.analysis.windows import Reach, Window, are_apart, window_of
from fuser.errors import SourceLine
from fuser.ir import flow
from fuser.ir.nodes import Fusion, Scatter, TensorView, Value
from fuser.ir.scalars import Scalar, Variable, variables_of


class _Access(NamedTuple):
    window: Window
    writes: bool
    where: SourceLine


class Versions:
    """Follows a tensor through the statements that update it, which may all share its memory."""

    def __init__(self, fusion: Fusion) -> None:
        self._earlier: dict[Value, Value] = {}
        self._note(fusion.flow)

    def _note(self, program: flow.Flow) -> None:
        for s in program:
            for body in flow.bodies(s):
                self._note(body)
            match s:
                case flow.Update():
                    self._earlier[s.result] = s.base
                case flow.Scattered():
                    self._earlier[s.result] = s.result.producers[0]
                case flow.Loop():
                    kept = (carry for carry in s.carries if self.is_updated(carry))
                    self._earlier |= {carry.final: carry.initial for carry in kept}
                case flow.Branch():
                    for final, then, otherwise in s.choices:
                        others = set(self.history(otherwise))
                        if common := next((v for v in self.history(then) if v in others), None):
                            self._earlier[final] = common

    def history(self, value: Value) -> Iterator[Value]:
        """The value, and each that it is an update of, back to the start of the loop's turn."""
        yield value
        while value in self._earlier:
            value = self._earlier[value]
            yield value

    def is_updated(self, carry: flow.Carry) -> bool:
        return isinstance(carry.inner, TensorView) and carry.inner in self.history(carry.next)


class Independence:
    def __init__(self, fusion: Fusion, ranges: Ranges, versions: Versions) -> None:
        self._ranges, self._versions = ranges, versions
        self._readers: dict[Value, list[TensorView]] = {}
        for tensor in fusion.tensors():
            for operand in dict.fromkeys(tensor.producers):
                self._readers.setdefault(operand, []).append(tensor)

    def obstacle(self, loop: flow.Loop) -> str | None:
        """Why the turns must keep their order, in plain words."""
        if not isinstance(loop.counter, Variable) or any(
            isinstance(s, flow.Exit) for s in loop.body
        ):
            return "each turn decides whether there is another"
        for number, carry in enumerate(loop.carries):
            # A kernel keeps a tensor of rank 0 as a scalar, which its threads could not share.
            is_array = isinstance(carry.inner, TensorView) and carry.inner.ndim
            if not is_array or not self._versions.is_updated(carry):
                return f"each turn computes carried value {number} for the next"
            accesses = list(self._accesses(loop, carry.inner))
            for write in (access for access in accesses if access.writes):
                for other in accesses:
                    if not self._keep_apart(loop.counter, write.window, other.window):
                        verb = "writes" if other.writes else "reads"
                        return f"{other.where} {verb} what another turn may write at {write.where}"
        return None

    def _accesses(self, loop: flow.Loop, inner: Value) -> Iterator[_Access]:
        inside = list(flow.statements(loop.body))
        versions = {inner: None}
        # The views that statements take, and whether they write through them.
        taken: dict[Value, bool] = {}
        for s in inside:
            if isinstance(s, flow.Loop):
                kept = (c for c in s.carries if self._versions.is_updated(c))
                for carry in (
                    c
                    for c in kept
                    if not versions.keys().isdisjoint(self._versions.history(c.initial))
                ):
                    versions[carry.inner] = None
        for s in inside:
            for value in flow.values_of(s):
                if not versions.keys().isdisjoint(self._versions.history(value)):
                    versions[value] = None
        for s in (loop, *inside):
            # Handing a version on as the next one touches nothing.
            handed: list[tuple[Value, Value | None]]
            match s:
                case flow.Update():
                    taken[s.target] = taken.get(s.target, False) or s.base in versions
                    handed = [(s.values, None), (s.base, s.result)]
                case flow.Loop():
                    handed = [(v, c.inner) for c in s.carries for v in (c.initial, c.next)]
                case flow.Branch():
                    handed = [(v, c.final) for c in s.choices for v in c[1:]]
                case _:
                    handed = [(value, None) for value in flow.values_of(s)]
            for value, successor in handed:
                if value not in versions or successor not in versions:
                    taken.setdefault(value, False)
        for version in versions:
            assert isinstance(version, TensorView)
            yield from self._through_views(version, [], taken)

    def _through_views(
        self, version: TensorView, views: list[TensorView], taken: dict[Value, bool]
    ) -> Iterator[_Access]:
        last = views[-1] if views else version
        others = [reader for reader in self._readers.get(last, ()) if not is_view(reader)]
        if others or last in taken:
            scatters = (r for r in others if isinstance(r.op, Scatter) and r.producers[0] is last)
            writes = taken.get(last, False) or any(scatters)
            where = others[0].where if others and not writes else last.where
            yield _Access(window_of(self._ranges, version, views), writes, where)
        for reader in filter(is_view, self._readers.get(last, ())):
            yield from self._through_views(version, [*views, reader], taken)

    def _keep_apart(self, counter: Variable, a: Window, b: Window) -> bool:
        """Whether the windows of two different turns never meet."""
        for pair in zip(a, b, strict=True):
            ours, theirs = (self._widened(reach, counter.name + 1) for reach in pair)
            if ours and theirs and self._move_together(counter, ours, theirs):
                return True
            ours, theirs = (self._widened(reach, counter.name) for reach in pair)
            if ours and theirs and are_apart((ours,), (theirs,)):
                return True
        return False

    def _widened(self, reach: Reach, since: int) -> Reach | None:
        first, last = (
            self._ranges.lowest(reach.first, since),
            self._ranges.highest(reach.last, since),
        )
        return Reach(first, last) if first and last else None

    def _move_together(self, counter: Scalar, a: Reach, b: Reach) -> bool:
        """Whether both move by one step a turn, and that step clears both."""
        turn = self._ranges.polynomial(counter)
        assert turn.atom is not None
        steps, rests = zip(*(end.divided((turn.atom,)) for end in (*a, *b)), strict=True)
        if len(set(steps)) > 1 or any(_mentions(each, counter) for each in (*steps, *rests)):
            return False
        a, b = Reach(*rests[:2]), Reach(*rests[2:])
        return any(
            (step + a.first - b.last - 1).is_nonnegative()
            and (step + b.first - a.last - 1).is_nonnegative()
            for step in (steps[0], -steps[0])
        )


def _mentions(index: Index, counter: Scalar) -> bool:
    (name,) = variables_of(counter)
    return any(isinstance(a, Fixed) and name in variables_of(a.scalar) for a in index.atoms)
