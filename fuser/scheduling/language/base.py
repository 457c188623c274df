"""What the primitives share: the schedule that they change, their record, and their errors."""

from __future__ import annotations

import enum
import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar, cast

from fuser.errors import ScheduleError
from fuser.ir.domains import IterDomain, Merge, Split
from fuser.ir.nodes import TensorView
from fuser.ir.scalars import TRUE, Constant, Scalar
from fuser.scheduling.language.calls import Axis, Call
from fuser.scheduling.loop_domain import LoopDomain, Parallel
from fuser.scheduling.schedule import Need, Nest, Schedule
from fuser.segmentation.groups import Group
from fuser.segmentation.segments import Segment
from fuser.segmentation.storage import Location, Storage

Method = TypeVar("Method", bound=Callable[..., Any])
Factor = Scalar | int

# Each primitive, without its recording.
PRIMITIVES: dict[str, Callable[..., Any]] = {}


class Partials(NamedTuple):
    """What a launch leaves of a reduction: an array for each part of its state."""

    chunks: Scalar
    arrays: tuple[Location, ...]
    # Equal where the chunks hold the same elements.
    recipe: Hashable = None
    is_online: bool = False


def as_data(value: object) -> Any:
    match value:
        case IterDomain():
            return Axis(value.name)
        case Nest():
            return value.number
        case TensorView():
            return str(value)
        case enum.Enum():
            return value.name.lower()
        case Constant():
            return value.value
        case list() | tuple():
            return tuple(map(as_data, value))
    return value


def primitive(method: Method) -> Method:
    """Record each call that succeeds. One that is refused must have changed nothing."""
    PRIMITIVES[method.__name__] = method
    parameters = inspect.signature(method).parameters
    names = list(parameters)[1:]

    @functools.wraps(method)
    def recorded(self: Base, *args: Any, **kwargs: Any) -> Any:
        given = {"axes": args} if names == ["axes"] else dict(zip(names, args, strict=False))
        data = ((name, as_data(value)) for name, value in (given | kwargs).items())
        arguments = {name: value for name, value in data if value != parameters[name].default}
        self._current = Call(method.__name__, arguments, where=self.where)
        try:
            if self.offered and method.__name__ not in self.offered:
                self.refuse(None, f"a kernel with a contraction has only {', '.join(self.offered)}")
            result = method(self, *args, **kwargs)
        finally:
            self._current = None
        made = as_data(result if isinstance(result, tuple) else [result] * bool(result))
        self.calls.append(Call(method.__name__, arguments, made, self.where))
        return result

    return cast(Method, recorded)


class Base:
    schedule: Schedule
    group: Group
    # The axes of the plan.
    roots: list[IterDomain]
    # The primitives that it has, if not all.
    offered: tuple[str, ...] = ()

    def __init__(self, segment: Segment, storage: Storage, partials: dict[TensorView, Partials]):
        self.segment, self.storage = segment, storage
        self.calls: list[Call] = []
        # The user's line, for the calls that follow.
        self.where = ""
        # Words a refusal, if the user wrote other calls than these.
        self.explain: Callable[[IterDomain | None, str], str] | None = None
        # Which sizes the launch is for. It is the schedulers' to set.
        self.when = TRUE
        # Shared by the segment's launches.
        self._partials = partials
        self._current: Call | None = None
        # In the order in which they were made.
        self._made: dict[IterDomain, Split | Merge] = {}
        self._has_loops = False

    @property
    def outer(self) -> LoopDomain:
        return self.schedule.outer

    @property
    def nests(self) -> list[Nest]:
        return self.schedule.nests

    @property
    def domains(self) -> list[LoopDomain]:
        return [self.outer, *(nest.domain for nest in self.nests)]

    def refuse(self, axis: IterDomain | None, reason: str) -> NoReturn:
        """Blame the call that is being made, or else the last one that named the axis."""
        raise ScheduleError(self._message(axis, reason), axis.name if axis else None, reason)

    def need(self, condition: Scalar, axis: IterDomain | None, reason: str) -> None:
        """The schedule is right only for sizes that meet the condition."""
        if condition is not TRUE:
            explain = functools.partial(self._message, axis, reason, self._current)
            self.schedule.needs.append(
                Need(condition, axis.name if axis else None, reason, explain)
            )

    def _message(self, axis: IterDomain | None, reason: str, call: Call | None = None) -> str:
        if self.explain:
            return self.explain(axis, reason)
        named = axis and Axis(axis.name)
        earlier = (c for c in reversed(self.calls) if named in (*c.axes(), *c.results))
        call = call or self._current or next(earlier, self.calls[0])
        return f"{call.place}{call}: {f'axis {named} ' if named else ''}{reason}."

    def _start_loops(self) -> None:
        """From here on, the nests and what they compute are fixed."""
        self._has_loops = True

    def domain_of(self, leaf: IterDomain) -> LoopDomain:
        """Of the nests of several tiles, the newest."""
        for nest in sorted(self.nests, key=lambda nest: -nest.number):
            if leaf in nest.domain.leaves:
                return nest.domain
        if leaf in self.outer.leaves:
            return self.outer
        self.refuse(leaf, "is no loop: it was split or merged, or its nest is gone")

    def nest_of(self, leaf: IterDomain) -> Nest | None:
        domain = self.domain_of(leaf)
        return next((nest for nest in self.nests if nest.domain is domain), None)

    def _serial(self, leaf: IterDomain) -> LoopDomain:
        """The domain of a leaf that no call has given a kind yet."""
        domain = self.domain_of(leaf)
        if leaf in domain.parallel:
            self.refuse(leaf, f"is already a loop of kind {as_data(domain.parallel[leaf])}")
        return domain

    def leaves_of(self, domain: LoopDomain, *kinds: Parallel) -> list[IterDomain]:
        return [leaf for leaf in domain.leaves if domain.parallel.get(leaf) in kinds]

    def lineage(self, axis: IterDomain) -> list[IterDomain]:
        """The axis, and all that it was made from."""
        found = [axis]
        for each in found:
            if made := self._made.get(each):
                sources = [made.source] if isinstance(made, Split) else [made.outer, made.inner]
                found += (source for source in sources if source not in found)
        return found

    def origins(self, axis: IterDomain) -> set[IterDomain]:
        return {each for each in self.lineage(axis) if each not in self._made}

    def walk_order(self, leaves: Sequence[IterDomain]) -> list[IterDomain] | None:
        """The root axes, if these loops go through them in row-major order."""
        axes = list(leaves)
        for axis, made in reversed(self._made.items()):
            if axis in axes:
                at = axes.index(axis)
                if isinstance(made, Merge):
                    axes[at : at + 1] = made.outer, made.inner
                elif axis is made.inner and at and axes[at - 1] is made.outer:
                    axes[at - 1 : at + 1] = [made.source]
                else:
                    return None
        return axes

    def pieces_around(self, leaf: IterDomain, before: Iterable[IterDomain]) -> list[Split] | None:
        """The splits that cut a whole axis down to the leaf, if it walks one piece of that axis.

        It does if it is the inner part of each, and the loops `before` it fix their outer parts.
        """
        known = set(before)
        for axis, made in reversed(self._made.items()):
            if isinstance(made, Merge):
                known.update((made.outer, made.inner) if axis in known else ())
            elif made.outer in known and made.inner in known:
                known.add(made.source)
        splits = []
        while isinstance(split := self._made.get(leaf), Split):
            if leaf is not split.inner or split.outer not in known:
                return None
            splits.append(split)
            leaf = split.source
        is_whole = not any(isinstance(self._made.get(each), Split) for each in self.lineage(leaf))
        return splits if is_whole else None

    def recipe(self, axis: IterDomain) -> Hashable:
        """Equal for axes that were cut in the same way from roots of the same extents."""
        match self._made.get(axis):
            case Split(source, outer, inner):
                shift = self.schedule.shifts.get(outer)
                lead = shift and (shift.most, shift.lead.tensor, self._places(shift.lead.axes))
                return self.recipe(source), outer.extent, inner.extent, axis is outer, lead
            case Merge(outer, inner):
                return self.recipe(outer), self.recipe(inner)
        return axis.extent, self._places([axis])

    def _places(self, roots: Iterable[IterDomain | None]) -> Hashable:
        """An outer root by its number, and a nest's by its place there."""
        places = {axis: -n for d in self.domains[1:] for n, axis in enumerate(d.root, 1)}
        return tuple(root and places.get(root, root.name) for root in roots)
