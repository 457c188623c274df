"""A jitted function on torch's CPU tensors: directly, or as the program of a torch op."""

from __future__ import annotations

import contextlib
import functools
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from fuser.dtypes import DataType
from fuser.errors import DefinitionError, FuserError, InputError
from fuser.frontends import torch_op
from fuser.frontends.gradients import pull_for_torch, record_for_torch
from fuser.frontends.jit.arrays import Array
from fuser.frontends.jit.function import Jitted
from fuser.frontends.jit.tracing import Piece, trace_piece
from fuser.frontends.tokens import by_token
from fuser.frontends.torch_op import Output
from fuser.ir.builder import user_line
from fuser.ir.scalars import ScalarInput, variables_of, walk
from fuser.runtime.arrays import autograd, torch_tensors
from fuser.runtime.process import locks

_PROCESS = uuid.uuid4()
_INPUTS = (torch.Tensor, bool, int, float, complex, torch.SymInt, torch.SymFloat, torch.SymBool)


def call(function: Jitted, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    values = [*args, *keywords.values()]
    if torch_tensors.is_traced(values):
        return call_as_op(function._token, values, tuple(keywords))
    arrays = [_as_array(value, may_write=True) for value in values]
    given = {id(array): value for array, value in zip(arrays, values, strict=True)}
    cause, structure, written = "", [], list[int]()
    if wanted := autograd.wanted(values, user_line()):
        try:
            return _call_with_gradients(function, values, arrays, tuple(keywords), wanted)
        except FuserError as error:
            # Python may still give the results, or a better error.
            cause = str(error)

    def run() -> list[Any]:
        with _telling_autograd(function, arrays, values, written):
            leaves, spec = tree_flatten(_apply(function, arrays, tuple(keywords)))
        structure.append(spec)
        return [given[id(each)] if id(each) in given else _as_tensor(each) for each in leaves]

    return tree_unflatten(autograd.run_without(run, values, written, cause), structure[0])


def _roles(values: Sequence[Any], wanted: Sequence[int]) -> str:
    kinds = ("t" if isinstance(value, torch.Tensor) else "-" for value in values)
    return "".join("g" if number in wanted else kind for number, kind in enumerate(kinds))


def _call_with_gradients(
    function: Jitted,
    values: list[Any],
    arrays: list[Any],
    names: Sequence[str],
    wanted: Sequence[int],
) -> Any:
    record = functools.partial(record_for_torch, function, _roles(values, wanted))
    value, outputs, written, (derivative, given, inputs, saved) = _apply(record, arrays, names)
    # One tensor for each array, so that autograd sees a change to any that it has saved.
    tensors = {id(array): value for array, value in zip(arrays, values, strict=True)}
    for array in (*outputs, *saved):
        tensors.setdefault(id(array), _as_tensor(array))
    kept = [
        tensors[id(x)] if x is old and id(x) in tensors else torch_tensors.as_tensor(x)
        for x, old in zip(inputs, given, strict=True)
    ]
    found, held = ([tensors[id(array)] for array in each] for each in (outputs, saved))
    tied = autograd.attach(derivative, kept, [values[n] for n in wanted], found, held)
    for number, contents in zip(written, tied[len(tied) - len(written) :], strict=True):
        autograd.assign(values[number], contents)
    tensors |= zip(map(id, outputs), tied, strict=True)
    return tree_map(lambda x: tensors[id(x)] if id(x) in tensors else _as_tensor(x), value)


@contextlib.contextmanager
def _telling_autograd(
    function: Jitted, arrays: list[Any], values: list[Any], written: list[int]
) -> Iterator[None]:
    """Autograd must hear of a write to a tensor, and of nothing else. Adds those to `written`."""
    program = function.tracer.program
    numbers = [n for n, x in enumerate(arrays) if values[n] is not x and x.flags.writeable]
    is_reader = bool(program.executables) and not program.may_write
    before = [None if is_reader else arrays[n].tobytes() for n in numbers]
    try:
        yield
    finally:
        for number, contents in zip(numbers, before, strict=True):
            if program.may_write and contents != arrays[number].tobytes():
                torch.autograd.graph.increment_version(values[number])
                written.append(number)


def _apply(function: Any, values: Sequence[Any], names: Sequence[str]) -> Any:
    count = len(values) - len(names)
    return function(*values[:count], **dict(zip(names, values[count:], strict=True)))


def _as_array(value: Any, may_write: bool = False) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if not value.is_cpu:
        raise InputError(
            f"{user_line()}: fuser.jit has tensors on the CPU and on {value.device}. "
            "Move them to one device."
        )
    array = torch_tensors.as_numpy(value)
    array.flags.writeable = may_write and not value.requires_grad
    return array


def _as_tensor(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        return value
    return torch_tensors.as_result(value if _is_own(value) else np.array(value))


def _is_own(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.base is None


class Program:
    """One call in a graph. `fixed` has each argument that is neither a tensor nor a number."""

    def __init__(
        self, function: Jitted, names: tuple[str, ...], fixed: dict[int, Any], lasts: bool
    ) -> None:
        self._function, self._names, self._fixed, self._lasts = function, names, fixed, lasts
        self.where = repr(function)
        self.container: type | None = None
        # The dtypes and shapes that the graph counts on, given a call's inputs.
        self._promised: Callable[[list[Any]], list[Output]] | None = None

    def _values(self, inputs: list[Any]) -> list[Any]:
        rest = iter(inputs)
        count = len(inputs) + len(self._fixed)
        return [self._fixed[n] if n in self._fixed else next(rest) for n in range(count)]

    def saved(self) -> range:
        return range(0)

    def backward(
        self, inputs: list[Any], wanted: tuple[int, ...], saved: list[Any], given: list[Any]
    ) -> list[Any]:
        places = [n for n in range(len(inputs) + len(self._fixed)) if n not in self._fixed]
        roles = _roles(self._values(inputs), [places[number] for number in wanted])
        function = Jitted(functools.partial(pull_for_torch, self._function, roles))
        floats = [each for each in given if autograd.is_float(each)]
        fixed = {n + len(floats): value for n, value in self._fixed.items()}
        program = Program(function, self._names, fixed, self._lasts)
        program.outputs([*floats, *inputs])  # which raises if there is no gradient
        return list(torch_op.call(torch_op.name_of(program, uuid.uuid4().hex), [*floats, *inputs]))

    def _trace(self, values: list[Any]) -> Piece:
        plain, history = self._function.plain, self._function.tracer.program.history
        with locks.no_fork:
            piece = trace_piece(plain, None, values, self._names, history, is_whole=True)
        if not isinstance(piece, Piece):
            raise DefinitionError(
                f"To be traced by PyTorch, {self.where} must compile whole. "
                f"At {piece.cause.where}, {piece.cause.text}."
            )
        return piece

    def outputs(self, inputs: list[Any]) -> list[Output]:
        examples = [*map(_example, inputs)]
        traced = self._trace(self._values(examples))
        arrays = traced.returned
        self.container = type(arrays) if type(arrays) in (tuple, list) else None
        arrays = arrays if self.container else [arrays]
        is_pure = not traced.has_effects and not (traced.executable and traced.executable.written)
        if not is_pure or not all(type(each) is Array for each in arrays):
            raise DefinitionError(
                f"To be traced by PyTorch, {self.where} must write to no argument, and return an "
                "array, or a tuple or list of arrays."
            )
        # Each of the fusion's inputs is an argument, by its place, or else is as it was traced.
        places = {id(each): n for n, each in enumerate(examples) if isinstance(each, np.ndarray)}
        sources = [(places.get(id(each)), each) for each in traced.inputs]
        results = [(DataType(each.dtype.name), each.extents) for each in arrays]
        if any(variables_of(size) for _, extents in results for size in extents):
            raise DefinitionError(f"PyTorch cannot trace {self.where}: a shape depends on data.")
        # The trace works out its numbers in Python, so a shape that needs one is fixed as it is.
        if any(isinstance(s, ScalarInput) for _, extents in results for s in walk(extents)):
            for value in inputs:
                tree_map(guard_scalar, list(getattr(value, "shape", [value])))

        def promised(given: list[Any]) -> list[Output]:
            evaluate = torch_op.evaluator([v if n is None else given[n] for n, v in sources])
            return [Output(dtype, [*map(evaluate, extents)]) for dtype, extents in results]

        self._promised = promised if self._lasts else None
        return promised(inputs)

    def run(self, inputs: list[Any], device: torch.device | None) -> list[torch.Tensor]:
        is_on_gpu = any(getattr(each, "is_cuda", False) for each in inputs)
        arrays = inputs if is_on_gpu else [*map(_as_array, inputs)]
        returned = _apply(self._function, self._values(arrays), self._names)
        self.container = type(returned) if type(returned) in (tuple, list) else None
        results = returned if self.container else [returned]
        found = [Output(_dtype(each), list(each.shape)) for each in results]
        if self._promised and found != self._promised(inputs):
            raise InputError(
                f"{self.where} gives results of other shapes or dtypes than when PyTorch traced "
                "it. If it branches on a size, compile with dynamic=False."
            )
        return [_as_tensor(each).contiguous() for each in results]


def _example(value: Any) -> Any:
    """Like the argument in the call that is being traced, with one element behind it."""
    if not isinstance(value, torch.Tensor):
        return _hint(value)
    return np.broadcast_to(np.zeros((), _dtype(value).numpy), [*map(_hint, value.shape)])


def _dtype(value: Any) -> DataType:
    return DataType(str(value.dtype).removeprefix("torch."))


def _hint(number: Any) -> Any:
    return number.node.hint if hasattr(number, "node") else number


@torch_op.constant
def _name(
    token: str, names: tuple[str, ...], places: tuple[int, ...], fixed: tuple[Any, ...], lasts: bool
) -> str:
    """A call in a graph that `lasts` has a program of its own. Other calls that are alike share."""
    program = Program(by_token[token], names, dict(zip(places, fixed, strict=True)), lasts)
    label = uuid.uuid4() if lasts else uuid.uuid5(_PROCESS, repr((token, names, places, fixed)))
    return torch_op.name_of(program, label.hex)


@torch_op.constant
def _container(name: str) -> str:
    container = torch_op.program_named(name).container
    return container.__name__ if container else ""


def _is_fixed(value: Any) -> bool:
    if isinstance(value, tuple):
        return all([isinstance(each, int) or _is_fixed(each) for each in value])  # noqa: C419
    return value is None or isinstance(value, (str, type))


def under_dynamo(token: str, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Dynamo traces this."""
    names = tuple(keywords)
    return torch_op.on_tensors(
        lambda values: call_as_op(token, values, names), [*args, *keywords.values()]
    )


def call_as_op(token: str, values: Sequence[Any], names: tuple[str, ...]) -> Any:
    """Dynamo traces this."""
    places = tuple([n for n, each in enumerate(values) if not isinstance(each, _INPUTS)])
    fixed = tuple([values[n] for n in places])
    if not _is_fixed(fixed):
        raise InputError(
            "To be traced by PyTorch, a jitted function must be given only tensors, numbers, "
            "strings, None, types, and tuples of integers."
        )
    name = _name(token, names, places, fixed, torch.compiler.is_compiling())
    results = torch_op.call(name, [each for each in values if isinstance(each, _INPUTS)])
    container = _container(name)
    return tuple(results) if container == "tuple" else results if container else results[0]
