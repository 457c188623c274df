"""Trace one call of a function."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from fuser.errors import DefinitionError
from fuser.executable import Executable

# Importing these registers their functions.
from fuser.frontends.jit import (  # noqa: F401
    creation,
    libraries,
    products,
    python,
    searching,
    special,
    statistics,
    stencils,
)
from fuser.frontends.jit.outside import History, Outside
from fuser.frontends.jit.results import SharedMemory, finish
from fuser.frontends.jit.script import Writer
from fuser.frontends.jit.selections import NeedsPositions
from fuser.frontends.jit.trace import Trace, refuse, tracing
from fuser.runtime._native import Script


class TracedCall(NamedTuple):
    script: Script
    executable: Executable
    # The fusion's inputs in the call that was traced.
    inputs: list[Any]
    # What the function gave, with stand-ins for its arrays.
    returned: Any


def trace_call(
    function: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any], history: History
) -> TracedCall:
    for merged in (False, True):
        with contextlib.suppress(SharedMemory):
            with contextlib.suppress(NeedsPositions):
                return _trace(function, args, keywords, history, merged, finds_positions=False)
            return _trace(function, args, keywords, history, merged, finds_positions=True)
    refuse(
        "the function writes to an array, and then uses another that overlaps it. Pass a copy of "
        "one, or pass the whole array and take the views inside the function."
    )


def _trace(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    keywords: dict[str, Any],
    history: History,
    merged: bool,
    finds_positions: bool,
) -> TracedCall:
    values = [*args, *keywords.values()]
    trace = Trace(Writer(len(values), tuple(keywords)))
    trace.finds_positions = finds_positions
    outside = Outside(trace, history, merged)
    with tracing(trace):
        given = [outside.stand_in(value, slot, None) for slot, value in enumerate(values)]
        copy = outside.stand_in(function, trace.script.constant(function), (id(function),))
        named = dict(zip(keywords, given[len(args) :], strict=True))
        try:
            returned = libraries.replacement(copy)(*given[: len(args)], **named)
        except Exception as error:
            # NumPy and Python put errors of their own in place of some of ours.
            if trace.refusal is None or isinstance(error, DefinitionError):
                raise
            raise trace.refusal from None
        if trace.refusal:
            raise trace.refusal
        script, executable = finish(trace, outside, returned)
    return TracedCall(script, executable, trace.values, returned)
