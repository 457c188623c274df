"""The calls that made a definition, kept so that they can be printed as Python and replayed."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from fuser.dtypes import DataType
from fuser.errors import SourceLine
from fuser.frontends.dsl.errors import ArgumentTypeError
from fuser.frontends.dsl.loops.tensors import Tensors
from fuser.frontends.dsl.values import TensorView, Val, Vector
from fuser.ir.builder import Builder, user_line
from fuser.scheduling.language.calls import Call, format_script

Method = TypeVar("Method", bound=Callable[..., Any])

SUBSCRIPT = "ops._subscript"
_UPDATES = {"ops._set": "set", "ops._add": "add"}
_TAKE_FUNCTIONS = ("ops.for_loop", "ops.while_loop", "ops.cond")


@dataclass(frozen=True, eq=False, repr=False)
class Step:
    """One call. `name` is the method's path from the definition, such as `ops.add`."""

    name: str
    args: list[Any]
    kwargs: dict[str, Any]
    result: Any
    where: SourceLine

    def inputs(self) -> list[Val]:
        return list(_values_in([self.args, list(self.kwargs.values())]))

    def outputs(self) -> list[Val]:
        return list(_values_in(self.result))

    def input(self, index: int) -> Val:
        return self.inputs()[index]

    def output(self, index: int) -> Val:
        return self.outputs()[index]

    def __repr__(self) -> str:
        arguments = [source(arg) for arg in self.args]
        arguments += [f"{key}={source(arg)}" for key, arg in self.kwargs.items()]
        if self.name == SUBSCRIPT:
            call = f"{arguments[0]}[{', '.join(arguments[1:]) or '()'}]"
        elif self.name in _UPDATES:
            key = ", ".join(arguments[2:]) or "()"
            call = f"{arguments[0]}.at[{key}].{_UPDATES[self.name]}({arguments[1]})"
        else:
            call = f"fd.{self.name}({', '.join(arguments)})"
        names = [value._name for value in self.outputs()]
        if names:
            alone = len(names) == 1 and not isinstance(self.result, Val)
            call = f"({names[0]},) = {call}" if alone else f"{', '.join(names)} = {call}"
        blocks = (arg for arg in (*self.args, *self.kwargs.values()) if isinstance(arg, Block))
        return "\n".join([*(block.source() for block in blocks), call])


class ReshapeOp(Step):
    pass


class SqueezeOp(Step):
    pass


class BroadcastOp(Step):
    pass


_STEPS = {"ops.reshape": ReshapeOp, "ops.squeeze": SqueezeOp, "ops.broadcast": BroadcastOp}


class Block:
    """A function that an op was given, and the calls that it made when the op called it."""

    def __init__(self, recording: Recording, function: Callable[..., Any], op: str) -> None:
        self._recording, self._function, self._op = recording, function, op
        self.name = ""
        self._signature = inspect.signature(function)
        plain = (p for p in self._signature.parameters.values() if p.kind < p.VAR_POSITIONAL)
        self.parameter_names = getattr(function, "parameter_names", [p.name for p in plain])
        self.parameters: list[Val] = []
        self.steps: list[Step] = []
        self.result: Any = None

    def run(self, role: str, parameters: Callable[[], list[Val]]) -> Any:
        """Call the function on new handles. All that it makes is valid only until it returns."""
        recording, builder = self._recording, self._recording.builder
        self.name = f"{role}{next(recording.block_names)}"
        outer = recording.steps, builder.line
        recording.blocks.append(self)
        try:
            self.parameters = parameters()
            self._check_signature(role)
            recording.steps, builder.line = self.steps, None
            result = self._function(*self.parameters)
            builder.line = outer[1]
            self.result = recording.plain(self._op, result)
        finally:
            recording.steps, builder.line = outer
            recording.blocks.pop()
            del self._function
        return self.result

    def _check_signature(self, role: str) -> None:
        try:
            self._signature.bind(*self.parameters)
        except TypeError as error:
            self._recording.builder.fail(
                f"{self._op}: the {role} is called with {len(self.parameters)} arguments: {error}."
            )

    def source(self) -> str:
        lines = "\n".join([*map(repr, self.steps), f"return {source(self.result)}"])
        return f"def {self.name}({', '.join(map(source, self.parameters))}):\n{_indented(lines)}"


class StoredBlock(NamedTuple):
    """Stands for a `Block` in a pickle."""

    parameters: list[str]
    parameter_names: list[str]
    steps: list[tuple[Any, ...]]
    result: Any


class Reference(NamedTuple):
    """Stands for a value in a pickle."""

    name: str


@dataclass(eq=False)
class Recording:
    builder: Builder = field(default_factory=Builder)
    steps: list[Step] = field(default_factory=list)
    is_open: bool = False
    # The values that a backward has replaced.
    gone: set[Val] = field(default_factory=set)
    # Those that are running, outermost first.
    blocks: list[Block] = field(default_factory=list)
    block_names: Iterator[int] = field(default_factory=itertools.count)
    # For each kernel, the launches that the user wrote in primitives.
    scripts: dict[int, list[list[Call]]] = field(default_factory=dict)
    # The definition, which is not kept alive by what it holds.
    owner: Callable[[], AbstractContextManager[object] | None] = lambda: None

    @functools.cached_property
    def tensors(self) -> Tensors:
        return Tensors(self.builder)

    @property
    def has_schedule(self) -> bool:
        return bool(self.scripts) or any(step.name.startswith("sched.") for step in self.steps)

    def values(self) -> list[Val]:
        made = dict.fromkeys(value for step in self.steps for value in step.outputs())
        return [value for value in made if value not in self.gone]

    def reopened(self) -> AbstractContextManager[object]:
        return (None if self.is_open else self.owner()) or nullcontext()

    def record(
        self, name: str, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Make one call of the DSL. One that fails leaves no trace."""
        builder, outer = self.builder, self.builder.line
        builder.line = where = outer or user_line()
        mark = builder.mark()
        try:
            if not self.is_open:
                builder.fail(f"{name} must be called inside `with FusionDefinition() as fd:`.")
            if self.blocks and name.startswith(("define_tensor", "add_", "become_")):
                builder.fail(f"{name} must be called outside loops and branches.")
            plain = [self.plain(name, arg) for arg in args]
            named = {key: self.plain(name, arg) for key, arg in kwargs.items()}
            step = _STEPS.get(name, Step)(name, plain, named, call(*plain, **named), where)
        except BaseException:
            builder.roll_back(mark)
            raise
        finally:
            builder.line = outer
        self.steps.append(step)
        if name.startswith("ops."):
            for value in dict.fromkeys(step.inputs()):
                value._uses.append(step)
            for value in step.outputs():
                value._definition = step
        # The caller may edit a list that it gets, such as a shape.
        return type(step.result)(step.result) if isinstance(step.result, list) else step.result

    def plain(self, name: str, arg: Any) -> Any:
        """A private copy of an argument, in types that `source` can print."""
        if isinstance(arg, Val):
            if arg._ops._recording is not self:
                self.builder.fail(f"{name}: an argument belongs to another FusionDefinition.")
            is_partial = isinstance(arg, TensorView) and arg._partial
            if not arg._name or (is_partial and not name.startswith("sched.")):
                self.builder.fail(f"{name}: an argument is a part of a schedule, and has no value.")
            if arg in self.gone:
                self.builder.fail(f"{name}: an argument belongs to the forward, which is gone.")
            if arg._block and arg._block not in self.blocks:
                self.builder.fail(
                    f"{name}: an argument was made inside a loop or a branch, and is used outside "
                    "it. Return it from there."
                )
            return arg
        if callable(arg) and name in _TAKE_FUNCTIONS:
            return Block(self, arg, name.removeprefix("ops."))
        if isinstance(arg, np.generic):
            arg = arg.item()
        if arg is None or arg is Ellipsis or isinstance(arg, bool | DataType):
            return arg
        if isinstance(arg, str) and name.startswith(("ops.custom", "sched.")):
            return str(arg)
        for kind in (int, float, complex):
            if isinstance(arg, kind):
                return kind(arg)  # type: ignore[arg-type]
        if isinstance(arg, list | tuple | range):
            return [self.plain(name, item) for item in arg]
        if isinstance(arg, slice):
            return slice(*self.plain(name, [arg.start, arg.stop, arg.step]))
        advice = " Define an input, and pass the array to `execute`." * hasattr(arg, "shape")
        if isinstance(arg, type) or type(arg).__name__.lower().endswith("dtype"):
            advice = " Use a member of fuser.DataType."
        raise ArgumentTypeError(
            f"{self.builder.where()}: {name} cannot take a {type(arg).__name__}.{advice}"
        )

    def source(self) -> str:
        """A Python function that makes the same calls."""
        lines = [*map(repr, self.steps)]
        lines += (format_script(itertools.chain(*own), n) for n, own in self.scripts.items())
        body = _indented("\n".join(lines) or "pass")
        return f"def nvfuser_fusion(fd: FusionDefinition) -> None:\n{body}\n"

    def to_data(self) -> list[tuple[Any, ...]]:
        """The steps with no handle in them, which `replay` takes."""
        return _to_data(self.steps)

    def replay(self, definition: object, data: list[tuple[Any, ...]]) -> dict[str, Val]:
        """Make the calls again. Returns the new handles by their old names."""
        values: dict[str, Val] = {}

        def function(block: StoredBlock, *parameters: Val) -> Any:
            values.update(zip(block.parameters, parameters, strict=True))
            run(block.steps)
            return attached(block.result, values)

        def revived(arg: Any) -> Any:
            if not isinstance(arg, StoredBlock):
                return arg
            again = functools.partial(function, arg)
            vars(again)["parameter_names"] = arg.parameter_names
            return again

        def run(steps: list[tuple[Any, ...]]) -> None:
            for name, *arguments, names, where in steps:
                self.builder.line = where
                method: Any = functools.reduce(getattr, name.split("."), definition)
                args, kwargs = _mapped(attached(arguments, values), revived)
                values.update(zip(names, _values_in(method(*args, **kwargs)), strict=True))
            self.builder.line = None

        run(data)
        return values


def _indented(lines: str) -> str:
    return "    " + lines.replace("\n", "\n    ")


def _to_data(steps: list[Step]) -> list[tuple[Any, ...]]:
    return [
        (s.name, detached(s.args), detached(s.kwargs), [v._name for v in s.outputs()], s.where)
        for s in steps
    ]


def detached(arg: Any) -> Any:
    """`arg` with a `Reference` for each handle."""

    def stored(value: Any) -> Any:
        if isinstance(value, Block):
            names = [parameter._name for parameter in value.parameters]
            return StoredBlock(
                names, value.parameter_names, _to_data(value.steps), detached(value.result)
            )
        return Reference(value._name) if isinstance(value, Val) else value

    return _mapped(arg, stored)


def attached(arg: Any, values: dict[str, Val]) -> Any:
    return _mapped(arg, lambda v: values[v.name] if isinstance(v, Reference) else v)


def recorded(prefix: str, **aliases: str) -> Callable[[Method], Method]:
    """Record each call of a method, whose object has a `_recording`. `aliases` renames keywords."""

    def decorate(method: Method) -> Method:
        name = prefix + method.__name__

        @functools.wraps(method)
        def wrapper(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            named = {aliases.get(key, key): arg for key, arg in kwargs.items()}
            if len(named) != len(kwargs):
                raise ArgumentTypeError(f"{user_line()}: {name} got one argument by two names.")
            return self._recording.record(name, functools.partial(method, self), args, named)

        return cast(Method, wrapper)

    return decorate


def source(arg: Any) -> str:
    """A Python expression that needs no import."""
    if isinstance(arg, Val):
        return arg._name
    if isinstance(arg, Block):
        return arg.name
    if isinstance(arg, list):
        return f"[{', '.join(map(source, arg))}]"
    if isinstance(arg, slice):
        parts = [arg.start, arg.stop] if arg.step is None else [arg.start, arg.stop, arg.step]
        return ":".join("" if part is None else source(part) for part in parts)
    if isinstance(arg, complex):
        return f"complex({source(arg.real)}, {source(arg.imag)})"
    if isinstance(arg, float) and not math.isfinite(arg):
        return f'float("{arg}")'
    return "..." if arg is Ellipsis else repr(arg)


def _values_in(arg: Any) -> Iterator[Val]:
    if isinstance(arg, Val):
        yield arg
    elif isinstance(arg, slice):
        yield from _values_in([arg.start, arg.stop, arg.step])
    elif isinstance(arg, list | tuple):
        for item in arg:
            yield from _values_in(item)


def _mapped(arg: Any, change: Callable[[Any], Any]) -> Any:
    if type(arg) is dict:
        return {key: _mapped(item, change) for key, item in arg.items()}
    if type(arg) in (list, tuple, Vector):
        return type(arg)(_mapped(item, change) for item in arg)
    if isinstance(arg, slice):
        return slice(*_mapped([arg.start, arg.stop, arg.step], change))
    return change(arg)
