"""Runs a function piece by piece, with Python in between.

A piece that does not end the function gives a `Way`, which leads to the next piece's `Resumption`.
"""

from __future__ import annotations

import collections
import functools
import itertools
import types
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fuser.errors import DefinitionError, InputError, InternalError, SourceLine
from fuser.executable import Executable
from fuser.frontends.jit import raising
from fuser.frontends.jit.notes import Notes
from fuser.frontends.jit.outside import History
from fuser.frontends.jit.script import Action, Slot, Test, Writer
from fuser.frontends.jit.tracing import Cause, Piece, Plain, Start, trace_piece
from fuser.frontends.jit.ways import TRANSIT, Rest, Return, State, Way, resumer_at
from fuser.runtime._native import Dispatcher, Script
from fuser.runtime.arrays import torch_tensors
from fuser.runtime.process import collector, locks
from fuser.tuning.tuner import Tuner

_REMEMBERED_TRACES = 64
# A point is traced this often for one set of types, and once more for each `_CALLS_A_TRACE` calls.
_FIRST_TRACES, _CALLS_A_TRACE = 24, 10_000
# How many microseconds a call may lose against plain NumPy before Python runs the rest.
_PATIENCE = 1000.0
# A call that lost time stands for those whose arrays and integers have up to this many more bits.
# One in `_RETRIAL` tries the pieces again, since it may have found larger arrays elsewhere.
_MARGIN, _RETRIAL = 1, 64


@dataclass(eq=False)
class FunctionState:
    """All that is known of one jitted function, and of those that it calls between pieces."""

    notes: Notes
    history: History = field(default_factory=History)
    executables: collections.deque[Executable] = field(
        default_factory=lambda: collections.deque(maxlen=_REMEMBERED_TRACES)
    )
    # By code, which each point keeps alive.
    _points: dict[tuple[int, Start | None], Resumption] = field(default_factory=dict)
    # Whether any call so far can have written to an argument.
    may_write: bool = False
    tuner: Tuner | None = None

    def point(self, code: types.CodeType, start: Start | None) -> Resumption:
        key = id(code), start
        return self._points.get(key) or self._points.setdefault(key, Resumption(self, code, start))


class Resumption(Dispatcher):
    """A place in some code, or with no `start` a call of it. It takes the function first."""

    def __init__(self, program: FunctionState, code: types.CodeType, start: Start | None) -> None:
        self.tracer = Tracer(program, self, None, start)
        self._code = code

    def _miss(self, /, *args: Any, **keywords: Any) -> Any:
        return self.tracer.miss(args, keywords)


class Tracer:
    """Fills a dispatcher with scripts, as calls miss."""

    def __init__(
        self,
        program: FunctionState,
        dispatcher: Dispatcher,
        function: types.FunctionType | None,
        start: Start | None,
    ) -> None:
        self.program, self._function, self._start = program, function, start
        self._add, self._served = dispatcher._add, dispatcher._served
        self._traces, self._plain_calls = collections.Counter[Hashable](), 0
        self._shortcuts: dict[Hashable, Script] = {}
        self._resumer: Callable[..., Any] | None = None
        # What the last call saved against plain NumPy, in microseconds.
        self.gain = 0.0
        # Why the piece that leads here stopped.
        self.earlier: Cause | None = None

    def miss(self, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        values, names = (*args, *keywords.values()), tuple(keywords)
        kinds = tuple(
            [(v.dtype, v.ndim) if type(v) is np.ndarray else type(v).__name__ for v in values]
        )
        allowed = _FIRST_TRACES + (self._served() + self._plain_calls) // _CALLS_A_TRACE
        if self._traces[kinds] >= allowed and not self.program.notes.is_strict:
            self._plain_calls, self.program.may_write = self._plain_calls + 1, True
            return self._plainly(names, *values)
        self._traces[kinds] += 1
        script = torch_tensors.unseen_by_dynamo(self._trace)(values, names)
        self._add(script)
        for result in script.run(*values):
            return result
        return self._plainly(names, *values)  # another thread has changed what the trace read

    def _trace(self, values: Sequence[Any], names: tuple[str, ...]) -> Script:
        program, code = self.program, (self._function or values[0]).__code__
        with locks.no_fork, collector.paused():
            piece = trace_piece(self._function, self._start, values, names, program.history)
        if isinstance(piece, Plain):
            program.may_write = True
            place = self._start and self._start.place
            program.notes.add_rest(code, place, piece.cause.where, piece.cause.text)
            return self._calling(piece.script, len(values), names)
        if piece.executable:
            piece.executable.tuner = program.tuner
            program.executables.append(piece.executable)
        program.may_write |= bool(piece.ways or (piece.executable and piece.executable.written))
        if program.notes.observe:
            program.notes.observe(piece)
        self.gain, script, result = piece.gain, piece.script, piece.result
        if piece.ways or self._start:
            result = self._way_on(piece, code)
        if piece.ways and not self._start:
            given = script.emit(Action.TUPLE, None, *range(len(values)))
            result = script.emit(Action.CALL, functools.partial(self._drive, names), result, given)
        return script.finish(result, functools.partial(self._rescue, piece.has_loop))

    def _way_on(self, piece: Piece, code: types.CodeType) -> Slot:
        """The slot of a way and its state."""
        script, pairs = piece.script, []
        for start, state in piece.ways or [(None, script.emit(Action.TUPLE, None, piece.result))]:
            way = (
                Way(self.program, code, start, piece, self.earlier) if start else Return(piece.gain)
            )
            pairs.append(script.emit(Action.TUPLE, None, script.constant(way), state))
        return script.emit(Action.CALL, _pick, piece.choice, *pairs) if pairs[1:] else pairs[0]

    def _calling(self, script: Writer, count: int, names: tuple[str, ...]) -> Script:
        """End the script with a call of plain Python."""
        script.reserve_launch()
        function = (not names and self._function) or functools.partial(self._plainly, names)
        return script.finish(script.emit(Action.CALL, function, *range(count)))

    def _plainly(self, names: tuple[str, ...], /, *values: Any) -> Any:
        """Python runs the rest. In mid-function, that is the next way."""
        if self._start:
            return Rest(self.prepare), values
        function, *values_ = (self._function, *values) if self._function else values
        count = len(values_) - len(names)
        return function(*values_[:count], **dict(zip(names, values_[count:], strict=True)))

    def prepare(self, function: types.FunctionType, *state: Any) -> Callable[[], Any]:
        """Gives what has CPython run the function from here on."""
        assert self._start is not None
        self._resumer = self._resumer or resumer_at(function.__code__, self._start)
        rest: Callable[[], Any] = self._resumer(function, *state)
        return rest

    def _rescue(self, has_loop: bool, error: Exception, /, *args: Any, **keywords: Any) -> Any:
        """The launch has failed, and changed nothing."""
        notes, code = self.program.notes, (self._function or args[0]).__code__
        values, names = (*args, *keywords.values()), tuple(keywords)
        where, is_bug = (
            SourceLine(code.co_filename, code.co_firstlineno),
            type(error) is InternalError,
        )
        if not isinstance(error, InputError | DefinitionError | InternalError | MemoryError):
            raise error
        if is_bug and (notes.is_strict or raising.IS_DEBUGGING):
            raise error
        if is_bug:
            warnings.warn_explicit(f"{error}\nPython runs this instead.", RuntimeWarning, *where)
            self._add(self._calling(Writer(len(values), names), len(values), names))
        self.program.may_write, cause = True, f"a kernel gave up ({str(error).rstrip('.')})"
        error.__traceback__ = None

        def run(rest: Callable[[], Any]) -> Any:
            try:
                result = rest()
            except (ValueError, IndexError) as theirs:
                if raising.is_about_sizes(theirs):
                    raise raising.as_ours(theirs) from theirs.__cause__
                raise
            notes.add(where, cause)
            if has_loop and not is_bug:
                notes.add_rest(code, self._start and self._start.place, where, cause)
            return result

        if self._start:
            return Rest(lambda *state: functools.partial(run, self.prepare(*state))), values
        return run(functools.partial(self._plainly, names, *values))

    def _drive(self, names: tuple[str, ...], pair: tuple[Way, State], given: State) -> Any:
        way, state = pair
        balance = 0.0
        while True:
            point, state = way.follow(state)
            balance += way.gain - TRANSIT
            if point is None:
                break
            if balance < -_PATIENCE:
                state = point.tracer.prepare(*state)  # type: ignore[assignment]
                break
            way, state = point(*state)
        self.gain = max(balance, 0.0)
        try:
            # The old state is gone, so that an object dies when the function lets go of it.
            return state()
        finally:
            if balance < 0 and not self.program.notes.is_strict and not self.program.notes.observe:
                self._add(self._shortcut(given, names))

    def _shortcut(self, given: State, names: tuple[str, ...]) -> Script:
        """A script that leaves calls which are no larger than this one to Python."""
        key: Any = (names, *((type(v), _magnitude(v), type(v) is bool and v) for v in given))
        if key not in self._shortcuts:
            script = Writer(len(given), names)
            for slot, value in enumerate(given):
                script.require(slot, Test.HAS_TYPE, type(value))
                if type(value) is bool:
                    script.require(slot, Test.IS, value)
                if bits := _magnitude(value):
                    size = (
                        slot if type(value) is int else script.fetch(Action.ATTRIBUTE, "size", slot)
                    )
                    script.require(size, Test.IS_BELOW, 2 ** min(bits + _MARGIN, 62))
            turns = itertools.cycle([True] * (_RETRIAL - 1) + [False])
            script.require(script.emit(Action.CALL, turns.__next__), Test.IS, True)
            self._shortcuts[key] = self._calling(script, len(given), names)
        return self._shortcuts[key]


def _magnitude(value: Any) -> int:
    """The bits of an integer or of an array's size. It is 0 only for anything else."""
    size = value.size if type(value) is np.ndarray else value
    return max(size.bit_length(), 1) if type(size) is int else 0


def _pick(choice: int, *pairs: tuple[Way, State]) -> tuple[Way, State]:
    return pairs[choice]
