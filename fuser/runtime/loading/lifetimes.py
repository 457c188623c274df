"""From which step to which each of a plan's buffers needs its memory."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from fuser.graphs import UnionFind
from fuser.plan import Fetch, Jump, Launch, LibraryCall, Plan, Register, Step, Swap
from fuser.runtime.loading.renumbering import require


def buffers_of(step: Step) -> list[int]:
    if isinstance(step, Launch | LibraryCall):
        operands = [number for kind, number in step.operands if kind == "buffer"]
        return [*operands, *(step.results if isinstance(step, LibraryCall) else ())]
    if isinstance(step, Swap):
        return [step.first, step.second]
    return [step.buffer] if isinstance(step, Fetch) else []


class Lifetimes:
    """A buffer that a loop uses keeps its memory from turn to turn, unless its size may change.

    Buffers that are swapped hold each other's memory, and so are alike in all of this.
    """

    def __init__(self, plan: Plan, varying: Collection[Register]) -> None:
        self._plan = plan
        jumps = [(n, s.step) for n, s in enumerate(plan.steps) if isinstance(s, Jump)]
        require(all(0 <= target <= len(plan.steps) for _, target in jumps), "a jump")
        self._loops = [range(target, n + 1) for n, target in jumps if target <= n]
        # For each step, the outermost loop or branch that it is in, or else the step alone.
        self._spans = [range(n, n + 1) for n in range(len(plan.steps))]
        span = range(0)
        for start, stop in sorted((min(n, to), max(n + 1, to)) for n, to in jumps):
            start = span.start if start in span else start
            if stop > span.stop:
                span = range(start, stop)
                self._spans[start:stop] = [span] * len(span)

        self._uses: dict[int, list[int]] = {}
        self._traded: UnionFind[int] = UnionFind()
        self._swapped: set[int] = set()
        returned = set(self.with_sources(plan.results))
        seen = set(returned)
        for index, step in enumerate(plan.steps):
            used = self.with_sources(buffers_of(step))
            for number in used:
                self._uses.setdefault(number, []).append(index)
            if isinstance(step, LibraryCall):
                seen.update(used)
            elif isinstance(step, Swap):
                kinds = {plan.buffers[number].kind for number in used}
                require(kinds == {"temporary"} and returned.isdisjoint(used), step)
                self._traded.union(step.first, step.second)
                self._swapped.update(used)
        # What the caller or a library sees, and what may change its size during a run.
        self.seen = self._with_partners(seen)
        self.varying = self._with_partners(
            [n for n, each in enumerate(plan.buffers) if any(r in varying for r in each.shape)]
        )
        self._own = [
            n for n in self._uses if n not in returned and plan.buffers[n].kind != "argument"
        ]

    def with_sources(self, numbers: Sequence[int]) -> list[int]:
        buffers = self._plan.buffers
        require(all(0 <= number < len(buffers) for number in numbers), f"buffers {numbers}")
        return [*numbers, *(buffers[n].source for n in numbers if buffers[n].kind == "view")]

    def _with_partners(self, numbers: Collection[int]) -> set[int]:
        leaders = {self._traded[number] for number in numbers}
        return {n for n in range(len(self._plan.buffers)) if self._traded[n] in leaders}

    def releases(self) -> list[list[int]]:
        """For each step, and then for the end: the buffers to release on the way to it."""
        released: list[list[int]] = [[] for _ in range(len(self._plan.steps) + 1)]
        for number in self._own:
            uses = self._uses[number]
            if self._plan.buffers[number].kind == "view":
                steps = [n + 1 for n in uses if isinstance(self._plan.steps[n], LibraryCall)]
            else:
                steps = [self._spans[uses[-1]].stop]
                if number in self.varying and (loop := self._loop_around(uses)):
                    steps.append(loop.start)
            for index in dict.fromkeys(steps):
                released[index].append(number)
        return released

    def _loop_around(self, steps: Sequence[int]) -> range | None:
        around = (loop for loop in self._loops if steps[0] in loop and steps[-1] in loop)
        return min(around, key=len, default=None)

    def within_turns(self) -> Iterator[tuple[int, range, range]]:
        """Each temporary that only one turn of a loop needs, with the loop and the steps."""
        for number in self._own if self._loops else ():
            uses, is_own = self._uses[number], self._plan.buffers[number].kind == "temporary"
            if is_own and number not in self._swapped and (loop := self._loop_around(uses)):
                inner = [each for each in self._loops if each.start in loop[1:]]
                start = min(
                    each.start for each in (*inner, range(uses[0], uses[0] + 1)) if uses[0] in each
                )
                stop = max(
                    each.stop
                    for each in (*inner, range(uses[-1], uses[-1] + 1))
                    if uses[-1] in each
                )
                yield number, loop, range(start, stop)

    def spans(self) -> dict[int, range]:
        """The steps during which the memory that each buffer starts with may be in use."""
        ends: dict[int, list[int]] = {}
        for number, uses in self._uses.items():
            own = self._spans[uses[0]].start, self._spans[uses[-1]].stop
            ends.setdefault(self._traded[number], []).extend(own)
        found = {number: ends[self._traded[number]] for number in self._uses}
        return {number: range(min(steps), max(steps)) for number, steps in found.items()}
