"""Runs a call that takes a gradient. What Python would have to run of that is an error."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Sequence
from typing import Any, NoReturn

from fuser.errors import FuserError, InputError, NoDerivativeError, SourceLine
from fuser.frontends import gradients
from fuser.frontends.jit import raising
from fuser.frontends.jit.notes import Notes
from fuser.frontends.jit.running import FunctionState, Tracer
from fuser.frontends.jit.script import Action
from fuser.frontends.jit.tracing import Cause, Plain, trace_piece
from fuser.ir.lines import PACKAGE, user_line
from fuser.runtime._native import Dispatcher, Script
from fuser.runtime.process import collector, locks

_LOOP_ADVICE = ". Call it before or after any loop"


class WholeTracer(Tracer):
    """The first value of a call is what it calls."""

    def __init__(self, dispatcher: Dispatcher, function: types.FunctionType) -> None:
        super().__init__(FunctionState(Notes(is_strict=True)), dispatcher, function, None)

    def _trace(self, values: Sequence[Any], names: tuple[str, ...]) -> Script:
        with locks.no_fork, collector.paused():
            piece = trace_piece(self._function, None, values, names, self.program.history, True)
        if isinstance(piece, Plain):
            refuse = functools.partial(_refuse, piece.cause, names)
            # Only autograd goes on after this, and must not pay for a trace in each call.
            if values[0] is not gradients.record_for_torch:
                refuse(*values)
            piece.script.reserve_launch()
            return piece.script.finish(piece.script.emit(Action.CALL, refuse, *range(len(values))))
        if piece.executable:
            self.program.executables.append(piece.executable)
        self.program.may_write |= bool(piece.executable and piece.executable.written)
        return piece.script.finish(piece.result, _rescue)

    def _plainly(self, names: tuple[str, ...], /, *values: Any) -> NoReturn:
        raise InputError(f"{_callers_line()}: what the function reads changed while it was traced.")


def _callers_line() -> SourceLine:
    """A first call comes by way of Dynamo, if that is imported."""
    return user_line((PACKAGE, *getattr(sys.modules.get("torch"), "__path__", ())))


def _refuse(cause: Cause, names: tuple[str, ...], /, *values: Any) -> NoReturn:
    if cause.is_error or cause.text.startswith(("this raises", "NumPy may raise", "a name is")):
        count = len(values) - len(names)
        _raise_as_python(*values[:count], **dict(zip(names, values[count:], strict=True)))
    where = _callers_line() if cause.where.path.startswith(PACKAGE) else cause.where
    text = cause.text.replace(_LOOP_ADVICE, ". If its arguments need none, pass in what it gives")
    raise NoDerivativeError(f"{where}: no gradient can be taken, since {text}.")


def _rescue(error: Exception, /, *args: Any, **keywords: Any) -> NoReturn:
    """The launch has failed, and changed nothing."""
    if isinstance(error, InputError):
        _raise_as_python(*args, **keywords)
    raise error


def _raise_as_python(target: Any, /, *args: Any, **keywords: Any) -> None:
    """Run the function itself, since its own error is the one to raise, if it has one."""
    if isinstance(target, gradients.Gradient):
        function = target.__wrapped__
        numbers = target.argnums if isinstance(target.argnums, tuple) else [target.argnums]
        private = [n in numbers or n - len(args) in numbers for n in range(len(args))]
    elif target is gradients.record:
        function, args, private = args[0], args[2:], [True] * len(args[2:])
    else:
        return
    own = [
        gradients.stop_gradient(x) if is_own else x for x, is_own in zip(args, private, strict=True)
    ]
    try:
        function(*own, **keywords)
    except Exception as error:
        if raising.is_about_sizes(error) and not isinstance(error, FuserError):
            raise raising.as_ours(error) from None
        raise error from error.__cause__
