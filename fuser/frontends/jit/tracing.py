"""Traces one piece of a function: from some place, as far as kernels can go.

Where the interpreter refuses, the piece is traced again, and stops just before. Stopping is always
right, whatever the cause, since Python then does the next thing itself.
"""

from __future__ import annotations

import dataclasses
import functools
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fuser.errors import SourceLine
from fuser.executable import Executable
from fuser.frontends.jit import calls, devices, launching, rules  # noqa: F401
from fuser.frontends.jit.control_flow import RETURNED
from fuser.frontends.jit.cpython import instructions
from fuser.frontends.jit.cpython.instructions import NULL
from fuser.frontends.jit.frames import Frame
from fuser.frontends.jit.interpreter import FAILURES, Interpreter
from fuser.frontends.jit.numbers import Number, is_number
from fuser.frontends.jit.outside import History, Outside
from fuser.frontends.jit.results import Results
from fuser.frontends.jit.script import Action, Slot, Test, Writer
from fuser.frontends.jit.trace import Refusal, Trace, refuse, tracing
from fuser.frontends.jit.values import Outer
from fuser.ir.scalars import apply, integer

# What a compiled loop is taken to save at the least, in microseconds.
_LOOP = 20.0
_ERROR_STATE = vars(np._core.umath)["_extobj_contextvar"]  # type: ignore[attr-defined]


class Start(NamedTuple):
    """A place inside a function. A piece there takes the function, its variables and its stack."""

    place: int
    # For each variable and each item of the stack: NULL, or whether it was a constant.
    layout: tuple[Any, ...]
    # Whether a loop that begins here has been left to Python.
    is_turn: bool = False


class Cause(NamedTuple):
    """What is kept of a `Refusal`, whose traceback would keep the call's arguments alive."""

    where: SourceLine
    text: str
    is_error: bool
    is_secondary: bool


@dataclass(eq=False)
class Piece:
    script: Writer
    where: SourceLine
    # None if the piece needs no launch.
    executable: Executable | None = None
    inputs: list[Any] = dataclasses.field(default_factory=list)
    # If the function returns: the slot of its result, and the result with stand-ins for arrays.
    result: Slot = -1
    returned: Any = None
    # Or else the ways on, of which `choice` picks one. Each has the slot of its state.
    ways: list[tuple[Start | None, Slot]] = dataclasses.field(default_factory=list)
    choice: Slot = -1
    # Whether Python is to run the instruction there, and why the piece stops, if not by choice.
    is_refused: bool = False
    cause: Cause | None = None
    gain: float = 0.0
    has_loop: bool = False
    has_effects: bool = False


class Plain(NamedTuple):
    """Python is to run all the rest. The script's guards hold for calls that are like this one."""

    script: Writer
    cause: Cause


@functools.lru_cache(maxsize=8)
def _is_quiet(state: object) -> bool:
    return set(np.geterr().values()) <= {"ignore", "warn"}


def trace_piece(
    function: types.FunctionType | None,
    start: Start | None,
    values: Sequence[Any],
    names: tuple[str, ...],
    history: History,
    is_whole: bool = False,
) -> Piece | Plain:
    """With no `start`, this is a call. With no `function`, that is the first of the values.

    One that `is_whole` is `Plain` if anything would stop it.
    """
    script, real = Writer(len(values), names), function or values[0]
    is_quiet = is_whole or _is_quiet(_ERROR_STATE.get())
    if not is_whole:
        script.require(script.emit(Action.CONTEXT, (_ERROR_STATE, _is_quiet)), Test.IS, is_quiet)
    stop, merges = None, False
    cause: Cause | None = None
    while True:
        trace = Trace(script, is_whole)
        trace.outside = Outside(trace, history, merges)
        with tracing(trace, SourceLine(real.__code__.co_filename, real.__code__.co_firstlineno)):
            try:
                interpreter = Interpreter(trace, stop)
                frame = _frame(trace, function, start, values, names)
                if not is_quiet:
                    refuse("under `np.errstate`, only NumPy can tell when to raise", 0)
                interpreter.run(frame)
                is_part = start is not None or [*frame.state.targets] != [RETURNED]
                if is_part and trace.work and trace.ops <= 1 and not trace.has_loop:
                    # With nothing to fuse, NumPy is as quick, and needs no compiling.
                    stop, cause = interpreter.first_work or trace.step, None
                else:
                    owner = trace.outside.constant(function) if function else Outer(0, real)
                    return _finish(trace, frame, owner, stop == trace.step + 1, cause)
            except Refusal as refusal:
                step = trace.step if refusal.step is None else refusal.step
                new = Cause(refusal.where, refusal.cause, refusal.is_error, refusal.is_secondary)
                if type(refusal) is launching.SharedMemory and not merges:
                    merges = True
                else:
                    cause = cause if cause and stop and refusal.is_secondary else new
                    stop = 0 if is_whole or (stop is not None and step >= stop) else step
                refusal.__traceback__ = refusal.__cause__ = refusal.__context__ = None
        script.start_again()
        if stop == 0 and cause:
            return Plain(script, cause)


def _frame(
    trace: Trace,
    function: types.FunctionType | None,
    start: Start | None,
    values: Sequence[Any],
    names: tuple[str, ...],
) -> Frame:
    given = [Outer(slot, value) for slot, value in enumerate(values)]
    owner = trace.outside.constant(function) if function else given.pop(0)
    code, space = calls.identify(owner)
    if start:
        state = [
            NULL
            if kind is NULL
            else Outer(each.slot, each.value, (id(code), start.place, each.slot) if kind else None)
            for each, kind in zip(given, start.layout, strict=True)
        ]
        return Frame(code, space, state, start.place, start.is_turn)
    if obstacle := instructions.obstacle(code) or (
        instructions.is_generator(code) and "it is a generator"
    ):
        refuse(f"the function runs in Python, since {obstacle}", 0)
    # A fusion's inputs are then in the order of the arguments, as reports and diff-bench expect.
    for each in given:
        if type(each.value) is np.ndarray:
            trace.outside.known(each)
    count = len(given) - len(names)
    try:
        return Frame(
            *calls.enter(owner, given[:count], dict(zip(names, given[count:], strict=True)))
        )
    except FAILURES:
        refuse("the arguments do not fit the function", 0)


def _state(frame: Frame, place: int) -> list[Any]:
    """An object stays alive as long as its variable does. What a kernel computes need not."""
    live, state = frame.live([place]), frame.state
    variables = [
        value if live >> number & 1 or type(value) is Outer else None
        for number, value in enumerate(state.variables[:-1])
    ]
    return variables + state.stack[: state.targets[place].height]


def _finish(
    trace: Trace, frame: Frame, function: Outer, is_stopped: bool, cause: Cause | None
) -> Piece:
    script, targets = trace.script, frame.state.targets
    states = {
        p: [frame.state.variables[-1]] if p == RETURNED else _state(frame, p) for p in targets
    }
    if trace.is_whole:
        (returned,) = states[RETURNED]
        is_flat = type(returned) in (tuple, list)
        known = trace.outside.known
        states[RETURNED] = [type(returned)(map(known, returned)) if is_flat else known(returned)]
    stores = [
        s for each in trace.outside.stores.values() for s in each if s.box.value is not s.initial
    ]
    stores.sort(key=lambda store: store.moment)
    for memory in launching.written(trace):
        launching.write_back(trace, memory)
    results = Results(
        trace, [*states.values(), [store.box.value for store in stores]], [*targets] == [RETURNED]
    )
    launching.guard_overlaps(trace)
    at_risk = launching.parts_at_risk(trace)
    inputs = script.emit(Action.TUPLE, None, *trace.slots)
    results.launched = script.reserve_launch()

    piece = Piece(
        script,
        frame.line(frame.start),
        inputs=trace.values,
        has_effects=bool(stores),
    )
    piece.gain, piece.has_loop = trace.work + _LOOP * trace.has_loop, trace.has_loop
    for store in stores:
        key, value = script.constant(store.key), results.slot(store.box.value)
        script.emit(Action.CALL, store.write, store.owner.slot, key, value)
    if [*targets] == [RETURNED]:
        (piece.returned,) = states[RETURNED]
        piece.result = results.slot(piece.returned)
    else:
        piece.is_refused, piece.cause = is_stopped and len(targets) == 1, cause
        choice = integer(0)
        for number, (place, state) in enumerate(states.items()):
            layout = tuple(map(_layout_of, state))
            way = None if place == RETURNED else Start(place, layout, place in frame.graph.ends)
            piece.ways.append((way, results.tuple_of([function, *state])))
            choice = apply("where", targets[place].condition, number, choice) if number else choice
        piece.choice = results.size(choice)

    fusion, wrap = trace.b.finish(), None
    if trace.extend:
        fusion, wrap = trace.extend(fusion)
    if wrap or fusion.results or fusion.writes or fusion.checks or fusion.unused or fusion.flow:
        piece.executable = Executable(fusion)
        launch: Callable[..., Any] = piece.executable.launch
        models = [n for n, value in enumerate(trace.values) if devices.is_on_device(value)]
        if models and any(type(value) is np.ndarray for value in trace.values):
            launch = devices.beside(models[0], launch)
        if at_risk:
            launch = launching.all_or_nothing(piece.executable, launch)
        script.set_launch(functools.partial(wrap, launch) if wrap else launch, inputs, *at_risk)
    return piece


def _layout_of(value: Any) -> Any:
    held = value.value if type(value) is Outer and value.path else value
    return value if value is NULL else type(held) is not Number and is_number(held)
