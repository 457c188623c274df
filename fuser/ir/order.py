"""What a builder knows of a program's order: its flow so far, and the bodies that are open."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from fuser.ir import nodes
from fuser.ir.flow import Compute, Flow, Scattered, Statement
from fuser.ir.scalars import Scalar

MAX_DEPTH = 32


@dataclass(eq=False)
class Scope:
    """The whole program, a loop's body or an arm of a branch."""

    repeats: bool = False
    flow: list[Statement] = field(default_factory=list)


class Order:
    def __init__(self) -> None:
        self.open = [Scope()]
        self.section = 0
        # For each tensor by name, its section.
        self.sections: list[int] = []

    @property
    def is_nested(self) -> bool:
        return len(self.open) > 1

    @property
    def in_loop(self) -> bool:
        return any(scope.repeats for scope in self.open)

    def add(self, statement: Statement) -> None:
        self.open[-1].flow.append(statement)

    def end_section(self) -> None:
        self.add(Compute(self.section))
        self.section += 1

    def enter(self, scope: Scope) -> None:
        self.end_section()
        self.open.append(scope)

    def leave(self) -> None:
        self.end_section()
        self.open.pop()

    @contextlib.contextmanager
    def reopened(self, section: int) -> Iterator[None]:
        """New tensors go into a section that has ended."""
        latest, self.section = self.section, section
        try:
            yield
        finally:
            self.section = latest

    def mark(self) -> tuple[int, int]:
        return self.section, len(self.open[-1].flow)

    def roll_back(self, mark: tuple[int, ...]) -> None:
        self.section, length = mark
        del self.open[-1].flow[length:]


def shorten(logs: Iterable[list[Any] | dict[Scalar, Any]], lengths: Iterable[int]) -> None:
    for log, length in zip(logs, lengths, strict=True):
        while len(log) > length:
            log.popitem() if isinstance(log, dict) else log.pop()


def needs_order(order: Flow, writes: Iterable[nodes.Write]) -> bool:
    """Scatters alone need it only to write into an argument without copying all of that."""
    for write in writes:
        chain = [write.tensor]
        while isinstance(chain[-1].op, nodes.Scatter) or chain[-1].op == nodes.RESHAPE:
            chain.append(chain[-1].producers[0])
        if chain[-1] is write.target and any(isinstance(t.op, nodes.Scatter) for t in chain):
            return True
    return not all(isinstance(each, Compute | Scattered) for each in order)
