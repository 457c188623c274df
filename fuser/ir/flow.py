"""The order of a program that has loops, branches or writes in place.

Tensors stay one graph of values. Each belongs to a *section* of straight-line code, and the flow
says when each section is computed and what happens in between. A statement gives its results as
`Variable`s, and as tensors whose op is `Given`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from fuser.errors import SourceLine
from fuser.ir.scalars import Scalar

if TYPE_CHECKING:
    from fuser.ir.nodes import Check, TensorView, Value


@dataclass(frozen=True, eq=False)
class Compute:
    """The tensors of this section. It follows the `Require`s that make them safe."""

    section: int


@dataclass(frozen=True, eq=False)
class Require:
    """A check that counts only if the program gets here."""

    check: Check
    where: SourceLine
    # It only keeps an allocation's size from wrapping.
    is_for_memory: bool = False


@dataclass(frozen=True, eq=False)
class Item:
    """Read a tensor of rank 0."""

    variable: Scalar
    tensor: TensorView


@dataclass(frozen=True, eq=False)
class Update:
    """`result` is `base` with `values` in the place of `target`, which is a view of `base`."""

    result: TensorView
    base: TensorView
    target: TensorView
    values: TensorView


@dataclass(frozen=True, eq=False)
class Scattered:
    """A scatter, which may take over the memory of its base."""

    result: TensorView


@dataclass(frozen=True, eq=False)
class Exit:
    """End the loop whose body holds this, unless `goes_on`. Its results are this turn's values."""

    goes_on: Scalar


class Carry(NamedTuple):
    """A value from turn to turn. An extent that may change is carried as a scalar of its own."""

    inner: Value
    initial: Value
    next: Value
    final: Value


@dataclass(frozen=True, eq=False)
class Loop:
    """`counter` goes from `start` up to `stop`. A loop that has none ends only by an `Exit`."""

    counter: Scalar | None
    start: Scalar
    stop: Scalar
    carries: tuple[Carry, ...]
    body: Flow
    where: SourceLine
    # What the user calls the counter, if there is one, and then the carried values.
    names: tuple[str, ...] = ()


class Choice(NamedTuple):
    """A result of a branch, and what each arm gives for it."""

    final: Value
    then: Value
    otherwise: Value


@dataclass(frozen=True, eq=False)
class Branch:
    condition: Scalar
    choices: tuple[Choice, ...]
    then: Flow
    otherwise: Flow
    where: SourceLine


Statement = Compute | Require | Item | Update | Scattered | Exit | Loop | Branch
Flow = tuple[Statement, ...]


def bodies(statement: Statement) -> tuple[Flow, ...]:
    if isinstance(statement, Loop):
        return (statement.body,)
    return (statement.then, statement.otherwise) if isinstance(statement, Branch) else ()


def statements(flow: Flow) -> Iterator[Statement]:
    """Each statement at any depth, before those inside it."""
    for statement in flow:
        yield statement
        for body in bodies(statement):
            yield from statements(body)


def values_of(statement: Statement) -> list[Value]:
    """All that a statement takes and gives, but for its bodies."""
    values: list[Value] = []

    def note(value: Any) -> Any:
        values.append(value)
        return value

    _mapped(statement, note, lambda body: body)
    return values


def map_values(flow: Flow, change: Callable[[Any], Any]) -> Flow:
    return tuple(_mapped(s, change, lambda body: map_values(body, change)) for s in flow)


def map_statements(flow: Flow, change: Callable[[Statement], Sequence[Statement]]) -> Flow:
    """Put what `change` gives in the place of each statement, innermost first."""
    inside = (_mapped(s, lambda v: v, lambda body: map_statements(body, change)) for s in flow)
    return tuple(new for statement in inside for new in change(statement))


def with_requirements(flow: Flow, by_section: Mapping[int, Sequence[Require]]) -> Flow:
    def add(statement: Statement) -> Sequence[Statement]:
        earlier = by_section.get(statement.section, ()) if isinstance(statement, Compute) else ()
        return (*earlier, statement)

    return map_statements(flow, add)


def _mapped(s: Statement, new: Callable[[Any], Any], body: Callable[[Flow], Flow]) -> Statement:
    match s:
        case Require(check):
            values = tuple(map(new, check.values))
            return replace(s, check=replace(check, condition=new(check.condition), values=values))
        case Item():
            return Item(new(s.variable), new(s.tensor))
        case Update():
            return Update(*map(new, (s.result, s.base, s.target, s.values)))
        case Scattered():
            return Scattered(new(s.result))
        case Exit():
            return Exit(new(s.goes_on))
        case Loop():
            bounds = s.counter and new(s.counter), new(s.start), new(s.stop)
            carries = tuple(Carry(*map(new, carry)) for carry in s.carries)
            return Loop(*bounds, carries, body(s.body), s.where, s.names)
        case Branch():
            choices = tuple(Choice(*map(new, choice)) for choice in s.choices)
            return Branch(new(s.condition), choices, body(s.then), body(s.otherwise), s.where)
    return s
