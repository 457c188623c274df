"""Several turns of a loop at once, in a form that lets a compiler mix their work."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeGuard

from fuser.kernel.expressions import Element, Expr, Symbol, Variable
from fuser.kernel.primitives import TRUE, const
from fuser.kernel.statements import Assign, Declare, If, Loop, Prefetch, Statement, Store
from fuser.lowering.frame import INDEX

ONE = const(1, INDEX)


def unrolled(
    turn: Symbol, turns: int, body: Sequence[Statement], head: Sequence[Statement] = ()
) -> list[Statement]:
    """`head` defines the indices of a turn. Turns run abreast through any loops in the body.

    No branch may part the turns, so results wait in registers for one test of whether to stream.
    """

    def loop(statements: Sequence[Statement]) -> Loop:
        abreast = any(isinstance(statement, Loop) for statement in statements)
        start, stop = const(0, INDEX), const(turns, INDEX)
        return Loop(turn, start, stop, ONE, (*head, *statements), unroll=True, abreast=abreast)

    stores = list(filter(_streams, body))
    if not stores:
        return [loop(body)]
    arrays = [
        Variable(s.value.dtype, s.value.lanes, f"{s.address.memory.name.lower()}_out", turns)
        for s in stores
    ]
    results = {s: Element(a.dtype, a.lanes, a, turn) for s, a in zip(stores, arrays, strict=True)}
    prefetches = [s for s in body if isinstance(s, Prefetch)]
    work = [s for s in body if not _streams(s) and not isinstance(s, Prefetch)]
    work += [Assign((result,), (s.value,), s.origin) for s, result in results.items()]

    def stored(stream: Expr | None) -> list[Statement]:
        return [replace(s, value=result, stream=stream) for s, result in results.items()]

    stream, streamed = stores[0].stream, loop([*prefetches, *stored(TRUE)])
    assert stream is not None
    choice = streamed if stream is TRUE else If(stream, (streamed,), (loop(stored(None)),))
    return [*map(Declare, arrays), loop(work), choice]


def _streams(statement: Statement) -> TypeGuard[Store]:
    if not isinstance(statement, Store):
        return False
    return statement.stream is not None and statement.address.stride is ONE
