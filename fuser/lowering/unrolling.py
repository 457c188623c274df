"""Several turns of a loop at once, in a form that lets a compiler mix their work."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import TypeGuard

from fuser.kernel.expressions import Address, Element, Expr, Prim, Symbol, Variable
from fuser.kernel.primitives import add, const, convert, mul, prim
from fuser.kernel.statements import Assign, Declare, If, Loop, Prefetch, Statement, Store
from fuser.lowering.frame import INDEX

ONE = const(1, INDEX)


def unrolled(
    turn: Symbol, turns: int, body: Sequence[Statement], head: Sequence[Statement] = ()
) -> list[Statement]:
    """`head` defines the indices of a turn. Turns run abreast through any loops in the body.

    No branch may part them, so results wait in registers until all are ready, and only then meet
    the test of whether to stream.
    """

    def loop(statements: Sequence[Statement]) -> Loop:
        abreast = any(isinstance(statement, Loop) for statement in statements)
        start, stop = const(0, INDEX), const(turns, INDEX)
        return Loop(turn, start, stop, ONE, (*head, *statements), unroll=True, abreast=abreast)

    stream = next((s.stream for s in body if _streams(s)), None)
    if stream is None:
        return [loop(body)]
    declarations: list[Statement] = []
    work: list[Statement] = []
    whole: list[Statement] = []
    by_turns: list[Statement] = []
    # A run of stores evaluates all its values first, since one may overwrite what another reads.
    for _, run in groupby(body, lambda statement: isinstance(statement, Store)):
        others = []
        for s in run:
            if not _streams(s):
                others.append(s)
                continue
            memory = s.address.memory
            dtype, lanes = memory.dtype.compute, s.value.lanes
            array = Variable(dtype, lanes, f"{memory.name}_out", turns)
            result = Element(dtype, lanes, array, turn)
            declarations.append(Declare(array))
            work.append(Assign((result,), (convert(s.value, dtype),), s.origin))
            if first := _first_of_neighbours(s.address.offset, turn):
                whole.append(
                    replace(s, address=Address(memory, first, ONE, None, None), value=array)
                )
            else:
                by_turns.append(replace(s, value=result))
        work += [s for s in others if not isinstance(s, Prefetch)]
    prefetches = [s for s in body if isinstance(s, Prefetch)]
    return [
        *declarations,
        loop(work),
        *([If(stream, (loop(prefetches),))] if prefetches else []),
        *whole,
        *([loop(by_turns)] if by_turns else []),
    ]


def turn_index(index: Expr, turn: Symbol, lanes: int) -> Expr:
    return add(index, mul(turn, lanes))


def _first_of_neighbours(offset: Expr, turn: Symbol) -> Expr | None:
    """The offset at turn 0, if it is a sum that has a `turn_index` as one of its terms."""
    match offset:
        case Prim(op="add", operands=(index, Prim(op="mul", operands=(step, _)))) if step is turn:
            return index
        case Prim(op="add" | "sub" as op, operands=(a, b)):
            if first := _first_of_neighbours(a, turn):
                return prim(op, first, b)
            if op == "add" and (first := _first_of_neighbours(b, turn)):
                return add(a, first)
    return None


def _streams(statement: Statement) -> TypeGuard[Store]:
    if not isinstance(statement, Store):
        return False
    return statement.stream is not None and statement.address.stride is ONE
