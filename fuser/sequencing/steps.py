"""The steps of a program with a flow. The executor runs them, but for those in a `KernelLoop`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fuser.errors import SourceLine
from fuser.ir.flow import Exit, Require
from fuser.ir.nodes import TensorView
from fuser.ir.scalars import Scalar, variables_of
from fuser.segmentation.segments import Segment
from fuser.segmentation.storage import Allocation, Location, Storage


@dataclass(frozen=True, eq=False)
class Fetch:
    """Read the one element at `location`, which is that of `tensor`."""

    variable: Scalar
    location: Location
    tensor: TensorView


@dataclass(frozen=True, eq=False)
class Put:
    """In a kernel, write one element."""

    location: Location
    value: Scalar
    tensor: TensorView


@dataclass(frozen=True, eq=False)
class Alias:
    """In a kernel, let a variable stand for a value."""

    variable: Scalar
    value: Scalar


@dataclass(frozen=True, eq=False)
class Swap:
    """Two temporaries trade their memory."""

    first: Allocation
    second: Allocation


class Carried(NamedTuple):
    inner: Scalar
    initial: Scalar
    next: Scalar
    final: Scalar


@dataclass(frozen=True, eq=False)
class Repeat:
    """As `flow.Loop`. What it carries in memory is the business of its body's steps."""

    counter: Scalar | None
    start: Scalar
    stop: Scalar
    carried: tuple[Carried, ...]
    body: Steps
    where: SourceLine
    # Why the executor repeats it. None if it is in a kernel.
    objection: str | None
    # Why its turns keep their order. None if they need not.
    obstacle: str | None
    # What the user calls its variables.
    names: Mapping[Scalar, str]


class Chosen(NamedTuple):
    final: Scalar
    then: Scalar
    otherwise: Scalar


@dataclass(frozen=True, eq=False)
class Choose:
    condition: Scalar
    chosen: tuple[Chosen, ...]
    then: Steps
    otherwise: Steps


@dataclass(frozen=True, eq=False)
class KernelLoop:
    """A loop that one kernel runs, with the steps that lead into it and out of it."""

    before: Steps
    loop: Repeat
    after: Steps
    # The arrays that each thread has to itself, with the most elements that each needs.
    private: Mapping[Allocation, Scalar]
    # The tensor that each scalar stands for.
    tensors: Mapping[Scalar, TensorView]
    # Gives a bound on a size over all turns, if one is known.
    most: Callable[[Scalar], Scalar | None]

    @property
    def steps(self) -> Steps:
        return (*self.before, self.loop, *self.after)


Step = Segment | Fetch | Put | Alias | Swap | Require | Exit | Repeat | Choose | KernelLoop
Steps = tuple[Step, ...]


def bodies(step: Step) -> tuple[Steps, ...]:
    """Those of the steps that run in the same place as this one."""
    if isinstance(step, Repeat):
        return (step.body,)
    return (step.then, step.otherwise) if isinstance(step, Choose) else ()


def loops_in(steps: Sequence[Step]) -> Iterator[Repeat]:
    """Those inside kernels too."""
    for step in walk(steps):
        if isinstance(step, KernelLoop):
            yield from loops_in(step.steps)
        elif isinstance(step, Repeat):
            yield step


def given_by(step: Step) -> set[int]:
    """The names of the variables that it sets, less those of its bodies."""
    given: list[Scalar] = []
    if isinstance(step, Fetch | Alias):
        given = [step.variable]
    elif isinstance(step, Repeat):
        given = [
            *filter(None, [step.counter]),
            *(v for c in step.carried for v in (c.inner, c.final)),
        ]
    elif isinstance(step, Choose):
        given = [each.final for each in step.chosen]
    return {name for variable in given for name in variables_of(variable)}


def written_by(steps: Sequence[Step], storage: Storage) -> set[Allocation]:
    places = [step.location for step in walk(steps) if isinstance(step, Put)]
    segments = (step for step in walk(steps) if isinstance(step, Segment))
    places += [storage.locations[tensor] for each in segments for tensor in each.outputs]
    return {place.allocation for place in places}


def walk(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for body in bodies(step):
            yield from walk(body)
