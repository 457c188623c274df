"""Lower the nest at the heart of a contraction, whose accumulators are a tile of registers."""

from __future__ import annotations

from collections.abc import Callable

from fuser.ir.sizes import value_of
from fuser.kernel.expressions import Element, Expr, Prim, Symbol, Variable
from fuser.kernel.primitives import FALSE, fma, splat
from fuser.kernel.statements import Assign, Declare, If, Statement
from fuser.lowering.accumulators import Reduction
from fuser.lowering.frame import INDEX
from fuser.lowering.nests import NestLowering, position_of
from fuser.lowering.points import Point
from fuser.lowering.unrolling import unrolled
from fuser.lowering.values import Values, load, store
from fuser.scheduling.loop_domain import Parallel


class ContractionLowering(NestLowering):
    """Its loops walk one block of the depth and, inside that, a few rows abreast.

    Each block starts afresh, and then joins what earlier ones left in scratch.
    """

    def statements(self, point: Point) -> list[Statement]:
        self._take_tiles()
        (sink,) = self._nest.sinks
        tensor, reduction = sink.tensor, Reduction(sink.tensor)
        kept = self._rows[tensor]
        rows = [axis for axis in self._axes if axis.parallel is Parallel.ABREAST]
        length = value_of(rows[0].axis.extent) if rows else None
        (sums,) = reduction.variables("acc", point.lanes, length)

        def slot(turn: Expr | None) -> Variable | Element:
            return Element(sums.dtype, sums.lanes, sums, turn) if rows and turn else sums

        def assign(turn: Expr | None, value: Expr) -> list[Statement]:
            return [Assign((slot(turn),), (splat(value, sums.lanes),), reduction.origin)]

        def add_term(point: Point) -> list[Statement]:
            term = Values(point, self._sources).operand(tensor, position_of(sink, point))
            assert isinstance(term, Expr)
            if reduction.compensated and isinstance(term, Prim) and term.op == "mul":
                return assign(point.turn, fma(*term.operands, slot(point.turn)))
            return assign(point.turn, *reduction.combine([slot(point.turn)], [term]))

        def each_result(step: Callable[..., list[Statement]]) -> list[Statement]:
            def at(point: Point) -> list[Statement]:
                return step(point, *kept.addresses(point, position_of(sink.result, point)))

            return self._loops.open(rows, point, at)

        turn = Symbol(INDEX, 1, "u")
        (identity,) = reduction.identity
        body: list[Statement] = [Declare(sums, None if rows else identity)]
        body += unrolled(turn, length, assign(turn, identity)) if length else []
        body += self._loops.open(self._axes, point, add_term)
        start = point.starts.get(self._nest.domain.root[0])
        if start and (is_later := point.holds((start - 1,))) is not FALSE:
            # All are read before any is stored, since rows past the end repeat the last.
            joined = each_result(
                lambda p, at: assign(p.turn, *reduction.combine([load(p, at)], [slot(p.turn)]))
            )
            body.append(If(is_later, tuple(joined)))
        body += each_result(lambda p, at: [store(p, at, slot(p.turn), reduction.origin)])
        return body
