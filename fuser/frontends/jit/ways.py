"""What Python does between two pieces: one instruction, or all that is left."""

from __future__ import annotations

import functools
import types
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from fuser.errors import SourceLine
from fuser.frontends.jit import control_flow, raising
from fuser.frontends.jit.cpython import instructions, resuming
from fuser.frontends.jit.cpython.instructions import ITERATOR_WIDTH, NULL, Kind
from fuser.frontends.jit.models.objects import is_library
from fuser.frontends.jit.notes import StrictError
from fuser.frontends.jit.tracing import Cause, Piece, Start

if TYPE_CHECKING:
    from fuser.frontends.jit.running import FunctionState, Resumption

# The function, its variables and its stack.
State = tuple[Any, ...]
# The next point and its state, or else None and what gives the function's result.
Next = tuple["Resumption | None", Any]

# What going from one piece to the next costs, in microseconds.
TRANSIT = 2.0


class Rest:
    """A way on which Python runs all that is left."""

    gain = TRANSIT

    def __init__(self, prepare: Callable[..., Callable[[], Any]]) -> None:
        self._prepare = prepare

    def follow(self, state: State) -> Next:
        return None, self._prepare(*state)


def resumer_at(code: types.CodeType, start: Start, raises: bool = False) -> Callable[..., Any]:
    instruction = control_flow.read(code).instructions[start.place]
    assert instruction.offset is not None
    is_null = [kind is NULL for kind in start.layout]
    return resuming.resumer(code, instruction.offset, instruction.line, is_null, raises)


class Return:
    def __init__(self, gain: float) -> None:
        self.gain = gain

    def follow(self, state: State) -> Next:
        return None, lambda: state[-1]


class Way:
    """`earlier` is why the piece before this one stopped."""

    def __init__(
        self,
        program: FunctionState,
        code: types.CodeType,
        start: Start,
        piece: Piece,
        earlier: Cause | None,
    ) -> None:
        self._program, self._code, self._start = program, code, start
        self._read = control_flow.read(code)
        self.gain = self._own_gain = piece.gain
        self._cause = piece.cause
        self._instruction = self._read.instructions[start.place]
        self._successors = self._read.successors(start.place)
        self._caller = resuming.caller_at(code, self._instruction.line)
        self._points: dict[int, Resumption] = {}
        self._resumer = functools.cache(functools.partial(resumer_at, code, start))
        self.follow = self._choose(piece.is_refused)
        self._take_note(piece.is_refused, earlier)

    def _choose(self, is_refused: bool) -> Callable[[State], Next]:
        start, kind = self._start, self._instruction.kind
        if kind is Kind.NEXT and (is_refused or start.is_turn):
            return self._take_item
        if is_refused and start.place in self._read.graph().loops and not start.is_turn:
            self._start = start._replace(is_turn=True)
            return self._go_on
        if not is_refused:
            return self._go_on
        return {Kind.CALL: self._perform, Kind.BRANCH: self._branch}.get(kind, self._give_up)

    def _take_note(self, is_refused: bool, earlier: Cause | None) -> None:
        cause, notes, place = self._cause, self._program.notes, self._start.place
        if cause is None:
            return
        begins_for = self._instruction.pushes is instructions.as_iterator
        head = self._successors[0] if begins_for else place
        if is_refused and head in self._read.graph().loops:
            cause = earlier if cause.is_secondary and earlier else cause
            line = self._read.instructions[head].line
            notes.add_loop(SourceLine(self._code.co_filename, line), cause.text, cause.where)
        elif self.follow == self._give_up:
            notes.add_rest(self._code, place, cause.where, cause.text)
        else:
            notes.add(cause.where, cause.text)

    def _point(self, place: int, kept: int, state: State) -> Resumption:
        """The first `kept` items of the state are as they were."""
        if place not in self._points:
            start, loops = self._start, self._read.graph().loops
            body = loops.get(place, frozenset())
            is_turn = start.place in body and (place != start.place or start.is_turn)
            # What a loop assigns is no constant.
            varying = self._read.bound_in(loops.get(start.place, body if is_turn else ()))
            old = (
                k if k is NULL else k and not varying >> n & 1 for n, k in enumerate(start.layout)
            )
            layout = (*[*old][: kept - 1], *(v if v is NULL else False for v in state[kept:]))
            self._points[place] = self._program.point(self._code, Start(place, layout, is_turn))
            self._points[place].tracer.earlier = self._cause
        return self._points[place]

    def _go_on(self, state: State) -> Next:
        return self._point(self._start.place, len(state), state), state

    def _give_up(self, state: State) -> Next:
        return None, self._resumer(False)(*state)

    def _attempt(self, state: State, then: Callable[[State, Any], Next]) -> Next:
        function, args, keywords = self._instruction.call(state)
        if self._read.has_formulas and instructions.reads_callers_frame(function):
            return self._give_up(state)
        point, function = None, raising.warn if function is warnings.warn else function
        if self._cause and type(function) in (types.FunctionType, types.MethodType):
            function, args, point = self._jitted(function, args)
        caller = types.FunctionType(self._caller, state[0].__globals__)
        try:
            result = caller(function, args, keywords)
        except BaseException as error:
            if self._instruction.handler is not None and not isinstance(error, StrictError):
                return None, self._resumer(True)(*state, error)
            if (self._cause and not self._cause.is_error) or not raising.is_about_sizes(error):
                raise
            raise raising.as_ours(error) from error.__cause__
        if point:
            self.gain = self._own_gain + point.tracer.gain
        return then(state, result)

    def _jitted(
        self, function: Any, args: Sequence[Any]
    ) -> tuple[Any, Sequence[Any], Resumption | None]:
        """A user's function may have parts that compile, though the whole of it does not."""
        is_bound = type(function) is types.MethodType
        plain = function.__func__ if is_bound else function
        if type(plain) is not types.FunctionType or is_library(plain.__globals__.get("__name__")):
            return function, args, None
        code = plain.__code__
        if code.co_name.endswith("comp>") and self._cause:
            where = SourceLine(code.co_filename, code.co_firstlineno)
            self._program.notes.add_loop(where, self._cause.text, self._cause.where)
        may_recur = code is self._code or code.co_name in (*code.co_names, *code.co_freevars)
        if may_recur or code.co_name.endswith(("comp>", "expr>")):
            return function, args, None
        point = self._program.point(code, None)
        return point, (plain, function.__self__, *args) if is_bound else (plain, *args), point

    def _perform(self, state: State) -> Next:
        return self._attempt(state, self._push)

    def _push(self, state: State, result: Any) -> Next:
        kept = len(state) - self._instruction.pops
        state = (*state[:kept], *self._instruction.pushes(result))
        return self._point(self._successors[0], kept, state), state

    def _branch(self, state: State) -> Next:
        return self._attempt(state, self._jump)

    def _jump(self, state: State, holds: bool) -> Next:
        jumps = holds == self._instruction.argument
        state = state[: len(state) - 1 + (jumps and self._instruction.keeps)]
        return self._point(self._successors[not jumps], len(state), state), state

    def _take_item(self, state: State) -> Next:
        return self._attempt(state, self._begin_turn)

    def _begin_turn(self, state: State, item: Any) -> Next:
        kept = len(state) - ITERATOR_WIDTH * (item is NULL)
        state = state[:kept] if item is NULL else (*state, item)
        return self._point(self._successors[item is not NULL], kept, state), state
