"""What a block of statements uses."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fuser.graphs import postorder
from fuser.kernel import statements as st
from fuser.kernel.expressions import Address, Expr, Load, Memory
from fuser.kernel.statements import Statement

Used = Expr | Address | Memory


def used_by(body: Sequence[Statement]) -> set[Used]:
    """Every value, address and array, at any depth."""
    mentioned = set(_mentions(body))
    values = postorder((m for m in mentioned if isinstance(m, Expr)), lambda value: value.children)
    used = {*mentioned, *values, *(value.address for value in values if isinstance(value, Load))}
    return used | {each.memory for each in used if isinstance(each, Address)}


def _mentions(body: Sequence[Statement]) -> Iterator[Used]:
    for statement in body:
        match statement:
            case st.Let(value=Expr() as value) | st.Declare(value=Expr() as value):
                yield value
            case st.Assign():
                yield from statement.values
            case st.Store(address, value, _, stream):
                yield address
                yield from filter(None, (*address.children, value, stream))
            case st.Prefetch(memory, offset):
                yield from (memory, offset)
            case st.Transpose():
                yield from (statement.tile, statement.array)
                yield from statement.sizes
            case st.Effect(_, addresses, values):
                yield from addresses
                yield from values
                yield from (part for address in addresses for part in address.children)
            case st.Loop() | st.Runs():
                yield from filter(None, (statement.start, statement.stop))
                yield from _mentions(statement.body)
            case st.Forever():
                yield from _mentions(statement.body)
            case st.Fail():
                yield from statement.values
            case st.Poll():
                yield statement.steps
            case st.If(condition, then, otherwise):
                yield from (condition, *_mentions(then + otherwise))
