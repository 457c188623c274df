"""What Python does between two pieces: one instruction, or all that is left."""

from __future__ import annotations

import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from fuser.errors import SourceLine
from fuser.frontends.jit import graph, raising
from fuser.frontends.jit.cpython import instructions, resuming
from fuser.frontends.jit.cpython.instructions import ITERATOR_WIDTH, NULL, Kind
from fuser.frontends.jit.models import objects
from fuser.frontends.jit.tracing import Piece, Start

if TYPE_CHECKING:
    from fuser.frontends.jit.running import Point, Program, Tracer

# The function, its variables and its stack.
State = tuple[Any, ...]

# What going from one piece to the next costs, in microseconds.
TRANSIT = 2.0


def resumer_at(
    code: types.CodeType, place: int, layout: Sequence[Any], raises: bool = False
) -> Callable[..., Any]:
    instruction = graph.read(code).instructions[place]
    assert instruction.offset is not None
    is_null = [kind is NULL for kind in layout]
    return resuming.resumer(code, instruction.offset, instruction.line, is_null, raises)


class Rest:
    """A way on which Python runs all that is left."""

    gain = TRANSIT

    def __init__(self, run: Callable[..., Any]) -> None:
        self._run = run

    def follow(self, state: State) -> tuple[None, State]:
        return None, (self._run(*state),)


class Way:
    def __init__(
        self,
        tracer: Tracer,
        program: Program,
        code: types.CodeType,
        start: Start | None,
        piece: Piece,
    ) -> None:
        self._program, self._code, self._start, self._gain = program, code, start, piece.gain
        self.gain, self._refusal = piece.gain, piece.refusal
        self._points: dict[int, Point] = {}
        self._resumers: dict[bool, Callable[..., Any]] = {}
        self.follow: Callable[[State], tuple[Point | None, State]] = _return
        if start is None:
            return
        read = graph.read(code)
        self._instruction = instruction = read.instructions[start.place]
        self._successors, self._where = (
            read.successors(start.place),
            SourceLine(code.co_filename, instruction.line),
        )
        loops = read.graph().loops
        head = next((p for p in (start.place, *self._successors[:1]) if p in loops), None)
        begins_for = (
            instruction.kind is Kind.CALL and instruction.pushes is instructions.as_iterator
        )
        is_new_loop = (
            piece.is_refused
            and not start.is_turn
            and (start.place in loops or (begins_for and head))
        )
        refusal = piece.refusal
        if is_new_loop and head and refusal:
            refusal = tracer.cause if refusal.is_secondary and tracer.cause else refusal
            line = SourceLine(code.co_filename, read.instructions[head].line)
            program.notes.add_loop(line, refusal.cause, refusal.where)
        elif refusal and not (instruction.kind is Kind.NEXT and piece.is_refused):
            program.notes.add(refusal.where, refusal.cause)
        self._caller = resuming.caller_at(code, instruction.line)
        is_head = start.place in loops and instruction.kind is not Kind.NEXT
        if instruction.kind is Kind.NEXT and (piece.is_refused or start.is_turn):
            self.follow = self._take_item
        elif not piece.is_refused or (is_head and not start.is_turn):
            self._start = start._replace(is_turn=start.is_turn or (is_head and piece.is_refused))
            self.follow = self._go_on
        elif instruction.kind is Kind.CALL:
            self.follow = self._perform
        elif instruction.kind is Kind.BRANCH:
            self.follow = self._branch
        else:
            self.follow = self._give_up
            if refusal:
                program.notes.add_rest(code, start.place, refusal.where, refusal.cause)

    def _point(self, place: int, kept: int, state: State) -> Point:
        """`kept` items of the state are as they were."""
        if place not in self._points:
            assert self._start is not None
            layout = (
                *self._start.layout[: kept - 1],
                *(v if v is NULL else False for v in state[kept:]),
            )
            read = graph.read(self._code)
            body = read.graph().loops.get(place, ())
            is_turn = self._start.place in body and (
                place != self._start.place or self._start.is_turn
            )
            if is_turn or self._instruction.kind is Kind.NEXT:
                # What the loop assigns is no constant.
                varying = read.bound_in(read.graph().loops.get(self._start.place, body))
                layout = tuple(
                    k if k is NULL or not varying >> n & 1 else False for n, k in enumerate(layout)
                )
            self._points[place] = self._program.point(self._code, Start(place, layout, is_turn))
            self._points[place].tracer.cause = self._refusal
        return self._points[place]

    def _go_on(self, state: State) -> tuple[Point, State]:
        assert self._start is not None
        return self._point(self._start.place, len(state), state), state

    def _give_up(self, state: State, *error: BaseException) -> tuple[None, State]:
        assert self._start is not None
        if (raises := bool(error)) not in self._resumers:
            self._resumers[raises] = resumer_at(
                self._code, self._start.place, self._start.layout, raises
            )
        return None, (self._resumers[raises](*state, *error),)

    def _call(self, state: State) -> tuple[Any, BaseException | None]:
        """Gives the result, or an exception that the function may catch."""
        function, args, keywords = self._instruction.call(state)
        function, args, point = self._jitted(function, args)
        try:
            result = types.FunctionType(self._caller, state[0].__globals__)(
                function, args, keywords
            )
        except BaseException as error:
            ours = raising.as_ours(error) if not self._refusal or self._refusal.error else error
            if self._instruction.handler is not None:
                return None, ours
            if ours is error:
                raise
            raise ours from error.__cause__
        self.gain = self._gain + (point.tracer.gain if point else 0.0)
        return result, None

    def _jitted(
        self, function: Any, args: Sequence[Any]
    ) -> tuple[Any, Sequence[Any], Point | None]:
        """A user's function may have parts that compile, though the whole of it does not."""
        plain, bound = (
            (function.__func__, (function.__self__,))
            if type(function) is types.MethodType
            else (function, ())
        )
        if (
            type(plain) is not types.FunctionType
            or not self._refusal
            or not _is_worth_tracing(plain, self._code)
        ):
            return function, args, None
        point = self._program.point(plain.__code__, None)
        return point, (plain, *bound, *args), point

    def _perform(self, state: State) -> tuple[Point | None, State]:
        result, error = self._call(state)
        if error:
            return self._give_up(state, error)
        kept = len(state) - self._instruction.pops
        state = (*state[:kept], *self._instruction.pushes(result))
        return self._point(self._successors[0], kept, state), state

    def _branch(self, state: State) -> tuple[Point | None, State]:
        holds, error = self._call(state)
        if error:
            return self._give_up(state, error)
        jumps = holds == self._instruction.argument
        state = state[: len(state) - 1 + (jumps and self._instruction.keeps)]
        return self._point(self._successors[not jumps], len(state), state), state

    def _take_item(self, state: State) -> tuple[Point | None, State]:
        item, error = self._call(state)
        if error:
            return self._give_up(state, error)
        kept = len(state) - ITERATOR_WIDTH * (item is NULL)
        state = state[:kept] if item is NULL else (*state, item)
        return self._point(self._successors[item is not NULL], kept, state), state


def _return(state: State) -> tuple[None, State]:
    return None, state


def _is_worth_tracing(function: types.FunctionType, caller: types.CodeType) -> bool:
    """Not a library's, nor a comprehension's, nor one that may call itself."""
    code = function.__code__
    is_recursive = code is caller or code.co_name in (*code.co_names, *code.co_freevars)
    is_ours = not objects.is_library(function.__globals__.get("__name__"))
    return is_ours and not is_recursive and not code.co_name.endswith(("comp>", "expr>"))
