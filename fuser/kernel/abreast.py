"""Run the independent turns of a short loop side by side, inside the loops that they share.

Before:  for u: row = u * n; s = 0; (for j: s += T0[row + j]); T1[u] = s
After:   for u: row[u] = u * n; s[u] = 0
         for j: for u: s[u] += T0[row[u] + j]
         for u: T1[u] = s[u]

It follows placement, which has given a name to every value that an inner loop takes from outside.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fuser.kernel.expressions import Memory, Symbol, Variable
from fuser.kernel.statements import Declare, If, Let, Loop, PerTurn, Statement
from fuser.kernel.uses import Used, used_by


def run_abreast(loop: Loop) -> list[Statement]:
    """The statements to put in the place of a placed loop that is marked `abreast`."""
    return _distribute(replace(loop, abreast=False), loop.body, {loop.index})


def _distribute(turns: Loop, body: Sequence[Statement], own: set[Used]) -> list[Statement]:
    """`own` has the locals that differ from turn to turn, and gains those of this block."""

    def varies(statement: Statement) -> bool:
        return any(
            used in own or isinstance(used, Variable) or (isinstance(used, Memory) and used.written)
            for used in used_by([statement])
        )

    result: list[Statement] = []
    pending: list[Statement] = []
    # A loop that goes on from another stays with it.
    unshared: set[Symbol] = set()

    def flush(later: Sequence[Statement]) -> None:
        if pending:
            needed = used_by(later)
            for local in filter(None, map(_defined, pending)):
                if local in needed or (later and isinstance(local, Variable)):
                    result.append(PerTurn(local, turns.index, turns.stop))
            # `PerTurn` declares an array that starts with no value.
            rest = [s for s in pending if not (later and isinstance(s, Declare) and not s.value)]
            if rest:
                result.append(replace(turns, body=tuple(rest)))
            pending.clear()

    for position, statement in enumerate(body):
        if isinstance(statement, Loop):
            if statement.index in unshared or varies(replace(statement, body=())):
                unshared.add(statement.index)
            else:
                flush(body[position:])
                inner = _distribute(turns, statement.body, own)
                result.append(replace(statement, body=tuple(inner)))
                continue
        if isinstance(statement, If) and not varies(If(statement.condition, ())):
            flush(body[position:])
            branches = (statement.then, statement.otherwise)
            then, otherwise = (tuple(_distribute(turns, each, own)) for each in branches)
            result.append(If(statement.condition, then, otherwise))
            continue
        if isinstance(statement, Let) and not varies(statement):
            result.append(statement)
            continue
        pending.append(statement)
        if local := _defined(statement):
            own.add(local)
    flush(())
    return result


def _defined(statement: Statement) -> Symbol | Variable | None:
    if isinstance(statement, Let):
        return statement.symbol
    return statement.variable if isinstance(statement, Declare) else None
