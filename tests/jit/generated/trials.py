"""Runs a generated function with and without `jit`, changing the state between the calls."""

import contextlib
import itertools
import random
import re
import traceback
import warnings

import numpy as np

import fuser
from tests.jit.against_numpy import in_python, interpreted
from tests.jit.generated.writing import PRELUDE

_PRELUDE = compile(PRELUDE, "<prelude>", "exec")
_CHANGES = (
    *("GAIN = 3", "GAIN = 0.5", "TABLE[1] = 7", "TABLE = TABLE[::-1]", "OPTIONS['shift'] = 2"),
    *("settings()['scale'] = 2.5", "Base.rate = 1.5", "state.act = np.abs", "state = State()"),
    *("clamp.__defaults__ = (1,)", "def swapped(p, q): return p, q", "add = counter()"),
    *(
        "Point.norm = lambda self: self.x * 1",
        "state.u = TABLE",
        "State.double = 4",
        "pass",
        "pass",
    ),
)


def _arguments(choices, scope):
    def values(*shape):
        return np.array(choices.choices(range(-6, 8), k=np.prod(shape))).reshape(shape) / 2

    a, m, longer = values(4), values(3, 4), values(5)
    pairs = [(a, values(4))] * 8 + [
        (a, a),
        (a, m[1]),
        (longer[1:], longer[:-1]),
        (a, scope["TABLE"]),
    ]
    return (
        *choices.choice(pairs),
        m,
        np.array(choices.choices(range(4), k=4)),
        choices.choice([1.5, -2.0, 0.0, 1.0, 2]),
        choices.randrange(5),
        choices.choice([0, 1, 2, 3, 3]),
        scope["state"],
        choices.random() < 0.3,
        choices.choice([scope["MISSING"], None]),
        choices.choice(list(scope["Mode"])),
    )


def _seen(value, arrays):
    """All that a caller can tell of it. Arrays are listed too, to compare what they share."""
    if isinstance(value, np.ndarray):
        arrays.append(value)
        return str(value.dtype), (value + 0).tolist()
    if isinstance(value, dict):
        return {key: _seen(item, arrays) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value).__name__, [_seen(item, arrays) for item in value]
    if isinstance(value, int | float | np.generic):
        return type(value).__name__, np.asarray(value + 0).tolist()
    return type(value).__name__


def _history(source, seed, wrap):
    scope, choices = {"__name__": __name__}, random.Random(seed)
    exec(_PRELUDE, scope)
    exec(compile(source + "state = State()", "<generated>", "exec"), scope)
    function, history = wrap(scope["function"]), []
    for _ in range(4):
        args, arrays, detail = _arguments(choices, scope), [], ""
        try:
            outcome = function(*args)
        except fuser.errors.InternalError:
            raise
        except Exception as error:
            kind = next(k for k in type(error).__mro__ if not issubclass(k, fuser.FuserError))
            outcome, detail = {kind.__name__: None}, traceback.format_exc(-4)
        state = [scope[name] for name in ("CALLS", "TABLE", "LOG", "OPTIONS")]
        state += [vars(scope["state"]), scope["Base"].rate, scope["settings"](), scope["add"](0)]
        state += [next(scope["ticket"]), scope["rng"].integers(99)]
        seen = _seen({"outcome": outcome, "arguments": args[:4], "state": state}, arrays)
        pairs = itertools.combinations(arrays, 2)
        seen["sharing"] = [(x is y, bool(np.shares_memory(x, y))) for x, y in pairs]
        history.append((seen, detail))
        exec(choices.choice(_CHANGES), scope)
    return history, function


def trial(source, seed, compiled):
    """Raises if the two differ. Gives whether a loop compiled, and whether Python had any part."""
    with warnings.catch_warnings(action="ignore"):
        expected, _ = _history(source, seed, lambda function: function)
        with contextlib.nullcontext() if compiled else interpreted():
            actual, jitted = _history(source, seed, fuser.jit)
    for number, ((ours, detail), (theirs, _)) in enumerate(zip(actual, expected, strict=True)):
        for key in theirs:
            if repr(ours[key]) != repr(theirs[key]):
                raise AssertionError(f"call {number}, {key}:\n{ours[key]}\n{theirs[key]}\n{detail}")
    flows = (s for each in jitted.tracer.program.executables for s in each.fusion.flow)
    return any(type(s).__name__ in ("Loop", "Branch") for s in flows), bool(in_python(jitted))


def shrunk(source, seed, compiled):
    """A function with fewer statements that still fails, and what it raises."""

    def failure(lines):
        try:
            compile(text := "\n".join(lines) + "\n", "<generated>", "exec")
        except SyntaxError:
            return None
        try:
            trial(text, seed, compiled)
        except AssertionError as error:
            return str(error) or traceback.format_exc(-6)
        except Exception:
            return traceback.format_exc(-6)

    lines = source.splitlines()
    for start in reversed(range(3, len(lines))):
        indent = len(lines[start]) - len(lines[start].lstrip())
        block = [*itertools.takewhile(lambda line: line[indent:][:1] == " ", lines[start + 1 :])]  # noqa: B023
        shorter = lines[:start] + lines[start + 1 + len(block) :]
        # A `while` needs its counter to end.
        if not re.match(r" *(if )?w\d", lines[start]) and failure(shorter):
            lines = shorter
    return "\n".join(lines), failure(lines)
