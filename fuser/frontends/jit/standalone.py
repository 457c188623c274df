"""A jitted function as one fusion that needs no script, for a bundle."""

from __future__ import annotations

import types
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fuser.arguments import TensorInfo
from fuser.dtypes import DataType
from fuser.errors import DefinitionError, SourceLine
from fuser.frontends.jit import arrays, calls, launching
from fuser.frontends.jit.arrays import Array
from fuser.frontends.jit.frames import Frame
from fuser.frontends.jit.interpreter import FAILURES, Interpreter
from fuser.frontends.jit.numbers import LARGEST, PYTHON_DTYPES, is_number
from fuser.frontends.jit.outside import History, Outside
from fuser.frontends.jit.rules.ufuncs import op
from fuser.frontends.jit.script import Writer
from fuser.frontends.jit.trace import Refusal, Trace, data_type, refuse, tracing
from fuser.frontends.jit.values import Outer
from fuser.ir.nodes import Fusion
from fuser.ir.scalars import Overlap, apply
from fuser.runtime.process import locks


def is_input(example: Any) -> bool:
    return isinstance(example, np.ndarray | TensorInfo) or is_number(example)


def fusion_of(function: types.FunctionType, examples: Sequence[Any]) -> Fusion:
    """Its inputs are the arrays and numbers among the arguments. All else is fixed as it is now."""
    trace = Trace(Writer(len(examples), ()), is_whole=True, is_standalone=True)
    trace.outside = Outside(trace, History(), merges=False)
    code = function.__code__
    with locks.no_fork, tracing(trace, SourceLine(code.co_filename, code.co_firstlineno)):
        try:
            interpreter = Interpreter(trace, None)
            args = [_argument(trace, *each) for each in enumerate(examples)]
            count = len(trace.values)
            frame = Frame(*calls.enter(trace.outside.constant(function), args, {}))
            interpreter.run(frame)
            _finish(trace, frame.state.variables[-1], count)
        except Refusal as refusal:
            raise DefinitionError(f"{refusal.where}: {refusal.cause}.") from None
        except FAILURES as error:
            raise DefinitionError(f"{trace.b.where()}: {error}") from None
        return trace.b.finish()


def _argument(trace: Trace, slot: int, example: Any) -> Any:
    if isinstance(example, TensorInfo):
        strides = [stride * example.dtype.itemsize for stride in example.strides]
        example = as_strided(np.empty(0, example.dtype.numpy), example.shape, strides)
    if not is_number(example):
        return trace.outside.known(Outer(slot, example, (slot,)))
    kind = type(example)
    value = trace.scalar_input(slot, example, PYTHON_DTYPES.get(kind) or data_type(kind))
    if kind is int:
        trace.b.require(op("lt", op("abs", value), LARGEST), "an integer is too large.")
    return arrays.scalar(value, [kind], bound=LARGEST)


def _finish(trace: Trace, returned: Any, count: int) -> None:
    b = trace.b
    if len(trace.values) > count or trace.outside.stores:
        refuse("the function uses a large array, or assigns to a name, that is no argument")
    written = launching.written(trace)
    for memory in written:
        launching.write_back(trace, memory)
    positions = {m: b.inputs.index(m.origin.tensor) for m in trace.outer if m.origin}
    for ours, theirs in ((positions[m], n) for m in written for n in positions.values()):
        if ours != theirs:
            meets = Overlap(DataType.Bool, *sorted((ours, theirs)))
            b.check(apply("logical_not", meets), f"arguments {ours} and {theirs} overlap.")
    results = returned if type(returned) in (tuple, list) else [returned] * (returned is not None)
    for result in map(trace.outside.known, results):
        if type(result) is not Array and not is_number(result):
            refuse("the function must return an array or a number, or a tuple or list of those")
        b.output(b.pointwise("set", arrays.as_array(result).read()))
