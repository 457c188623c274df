"""Runs a function piece by piece, with Python in between.

A piece that does not end the function gives a `Way`, which leads to the `Point` of the next piece.
"""

from __future__ import annotations

import collections
import functools
import types
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fuser.errors import DefinitionError, InputError, InternalError, SourceLine
from fuser.executable import Executable
from fuser.frontends.jit import raising
from fuser.frontends.jit.notes import Notes
from fuser.frontends.jit.outside import History
from fuser.frontends.jit.script import Action, Test, Writer
from fuser.frontends.jit.trace import Refusal
from fuser.frontends.jit.tracing import Plain, Start, trace_piece
from fuser.frontends.jit.ways import TRANSIT, Rest, State, Way, resumer_at
from fuser.runtime import collector, locks, torch_tensors
from fuser.runtime._native import Dispatcher, Script

_REMEMBERED_TRACES = 64
# A point is traced this often, and once more for each `_CALLS_A_TRACE` calls.
_FIRST_TRACES, _CALLS_A_TRACE = 24, 10_000
# How many microseconds a call may lose against plain NumPy before Python runs the rest.
_PATIENCE = 1000.0
# A call that lost time stands for those whose arrays and integers are up to this much larger.
_MARGIN = 4


@dataclass(eq=False)
class Program:
    """All that is known of one jitted function, and of those that it calls between pieces."""

    notes: Notes
    history: History = field(default_factory=History)
    executables: collections.deque[Executable] = field(
        default_factory=lambda: collections.deque(maxlen=_REMEMBERED_TRACES)
    )
    # By code, which each point keeps alive.
    _points: dict[tuple[int, Start | None], Point] = field(default_factory=dict)
    # Whether any call so far can have written to an argument.
    may_write: bool = False

    def point(self, code: types.CodeType, start: Start | None) -> Point:
        key = id(code), start
        return self._points.get(key) or self._points.setdefault(key, Point(self, code, start))


class Tracer:
    """Fills a dispatcher with scripts, as calls miss."""

    def __init__(
        self,
        program: Program,
        dispatcher: Dispatcher,
        function: types.FunctionType | None,
        start: Start | None,
    ) -> None:
        self.program, self._function, self._start = program, function, start
        self._add, self._served = dispatcher._add, dispatcher._served
        self._traces = self._plain_calls = 0
        self._resumers: dict[int, Callable[..., Any]] = {}
        # What the last call saved against plain NumPy, in microseconds.
        self.gain = 0.0
        self.cause: Refusal | None = None

    def miss(self, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        calls = self._served() + self._plain_calls
        if self._traces >= _FIRST_TRACES + calls // _CALLS_A_TRACE:
            self._plain_calls, self.program.may_write = self._plain_calls + 1, True
            return self._plainly(*args, **keywords)
        self._traces += 1
        values = (*args, *keywords.values())
        script = torch_tensors.unseen_by_dynamo(self._trace)(values, tuple(keywords))
        self._add(script)
        for result in script.run(*values):
            return result
        return self._plainly(*args, **keywords)  # another thread has changed what the trace read

    def _trace(self, values: Sequence[Any], names: tuple[str, ...]) -> Script:
        program, code = self.program, (self._function or values[0]).__code__
        try:
            with locks.no_fork, collector.paused():
                piece = trace_piece(self._function, self._start, values, names, program.history)
        except Plain as plain:
            program.may_write = True
            program.notes.add_rest(
                code, self._start and self._start.place, plain.refusal.where, plain.refusal.cause
            )
            return self._calling(plain.script, len(values), names)
        if piece.executable:
            program.executables.append(piece.executable)
        program.may_write |= bool(piece.ways or (piece.executable and piece.executable.written))
        if program.notes.observe:
            program.notes.observe(piece)
        self.gain, script = piece.gain, piece.script
        rescue = functools.partial(self._rescue, piece.has_loop)
        if not piece.ways and not self._start:
            return script.finish(piece.result, rescue)
        ways = [Way(self, program, code, start, piece) for start, _ in piece.ways]
        states = [state for _, state in piece.ways]
        if not ways:
            ways, states = (
                [Way(self, program, code, None, piece)],
                [script.emit(Action.TUPLE, None, piece.result)],
            )
        pairs = [
            script.emit(Action.TUPLE, None, script.constant(w), s)
            for w, s in zip(ways, states, strict=True)
        ]
        result = pairs[0]
        if len(pairs) > 1:
            result = script.emit(Action.CALL, _pick, piece.choice, *pairs)
        if not self._start:
            given = script.emit(Action.TUPLE, None, *range(len(values)))
            result = script.emit(Action.CALL, functools.partial(self._drive, names), result, given)
        return script.finish(result, rescue)

    def _calling(self, script: Writer, count: int, names: tuple[str, ...]) -> Script:
        """End the script with a call of plain Python."""
        script.reserve_launch()
        function = (
            self._function
            if self._function and not names
            else functools.partial(self._by_position, names)
        )
        return script.finish(script.emit(Action.CALL, function, *range(count)))

    def _by_position(self, names: tuple[str, ...], /, *values: Any) -> Any:
        count = len(values) - len(names)
        return self._plainly(*values[:count], **dict(zip(names, values[count:], strict=True)))

    def _plainly(self, /, *args: Any, **keywords: Any) -> Any:
        """Python runs the rest. In mid-function, that is the next way."""
        if self._start:
            return Rest(self.resumer(args[0].__code__)), args
        return (
            self._function(*args, **keywords) if self._function else args[0](*args[1:], **keywords)
        )

    def resumer(self, code: types.CodeType) -> Callable[..., Any]:
        assert self._start is not None
        if id(code) not in self._resumers:
            self._resumers[id(code)] = resumer_at(code, self._start.place, self._start.layout)
        return self._resumers[id(code)]

    def _rescue(self, has_loop: bool, error: Exception, /, *args: Any, **keywords: Any) -> Any:
        """The launch has failed and changed nothing."""
        if not isinstance(error, InputError | DefinitionError | InternalError):
            raise error
        code = (self._function or args[0]).__code__
        if isinstance(error, InternalError):
            if self.program.notes.is_strict or raising.IS_DEBUGGING:
                raise error
            where = code.co_filename, code.co_firstlineno
            warnings.warn_explicit(
                f"{error}\nPython runs this code instead.", RuntimeWarning, *where
            )
            self._add(
                self._calling(
                    Writer(len(args) + len(keywords), tuple(keywords)),
                    len(args) + len(keywords),
                    tuple(keywords),
                )
            )

        def run(*state: Any) -> Any:
            try:
                result = (
                    self.resumer(code)(*state) if self._start else self._plainly(*state, **keywords)
                )
            except (ValueError, IndexError) as theirs:
                raise raising.as_ours(theirs) from theirs.__cause__
            where = SourceLine(code.co_filename, code.co_firstlineno)
            cause = f"a kernel gave up, at {error}".rstrip(".")
            self.program.notes.add(where, cause)
            if has_loop and not isinstance(error, InternalError):
                self.program.notes.add_rest(code, self._start and self._start.place, where, cause)
            return result

        return (Rest(run), args) if self._start else run(*args)

    def _drive(self, names: tuple[str, ...], pair: tuple[Way, State], given: State) -> Any:
        way, state = pair
        balance = 0.0
        while True:
            point, state = way.follow(state)
            balance += way.gain - TRANSIT
            if point is None:
                break
            if balance < -_PATIENCE:
                self._leave_to_python(given, names)
                return point.tracer.resumer(point.code)(*state)
            way, state = point(*state)
        self.gain = balance
        if balance < 0:
            self._leave_to_python(given, names)
        return state[-1]

    def _leave_to_python(self, given: State, names: tuple[str, ...]) -> None:
        """Calls that are no larger than this one would lose time too."""
        if self.program.notes.is_strict or self.program.notes.observe:
            return
        script, self.gain = Writer(len(given), names), 0.0
        for slot, value in enumerate(given):
            script.require(slot, Test.HAS_TYPE, type(value))
            if hasattr(type(value), "__array_interface__") and type(value.size) is int:
                slot, value = script.fetch(Action.ATTRIBUTE, "size", slot), value.size
            if type(value) is int and abs(value) < 2**40:
                script.require(slot, Test.IS_BELOW, _MARGIN * abs(value) + 1)
        self._add(self._calling(script, len(given), names))


def _pick(choice: int, *pairs: tuple[Way, State]) -> tuple[Way, State]:
    return pairs[choice]


class Point(Dispatcher):
    """A place in some code, or with no `start` a call of it. It takes the function first."""

    def __init__(self, program: Program, code: types.CodeType, start: Start | None) -> None:
        self.code, self.tracer = code, Tracer(program, self, None, start)

    def _miss(self, /, *args: Any, **keywords: Any) -> Any:
        return self.tracer.miss(args, keywords)
