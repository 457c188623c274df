"""The calls that made a definition, kept so that they can be printed as Python and replayed."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from fuser.dtypes import DataType
from fuser.errors import SourceLine
from fuser.frontends.dsl.errors import ArgumentTypeError
from fuser.frontends.dsl.values import Val, Vector
from fuser.ir.builder import Builder, user_line

Method = TypeVar("Method", bound=Callable[..., Any])

SUBSCRIPT = "ops._subscript"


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

    def __repr__(self) -> str:
        arguments = [source(arg) for arg in self.args]
        arguments += [f"{key}={source(arg)}" for key, arg in self.kwargs.items()]
        if self.name == SUBSCRIPT:
            call = f"{arguments[0]}[{', '.join(arguments[1:]) or '()'}]"
        else:
            call = f"fd.{self.name}({', '.join(arguments)})"
        names = [value._name for value in self.outputs()]
        if not names:
            return call
        alone = len(names) == 1 and not isinstance(self.result, Val)
        return f"({names[0]},) = {call}" if alone else f"{', '.join(names)} = {call}"


class Reference(NamedTuple):
    """Stands for a value in a pickle."""

    name: str


@dataclass(eq=False)
class Recording:
    builder: Builder = field(default_factory=Builder)
    steps: list[Step] = field(default_factory=list)
    is_open: bool = False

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
            plain = [self._plain(name, arg) for arg in args]
            named = {key: self._plain(name, arg) for key, arg in kwargs.items()}
            step = Step(name, plain, named, call(*plain, **named), where)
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

    def _plain(self, name: str, arg: Any) -> Any:
        """A private copy of an argument, in types that `source` can print."""
        if isinstance(arg, Val):
            if arg._ops._recording is not self:
                self.builder.fail(f"{name}: an argument belongs to another FusionDefinition.")
            return arg
        if isinstance(arg, np.generic):
            arg = arg.item()
        if arg is None or arg is Ellipsis or isinstance(arg, bool | DataType):
            return arg
        if isinstance(arg, str) and name == "ops.custom":
            return str(arg)
        for kind in (int, float, complex):
            if isinstance(arg, kind):
                return kind(arg)  # type: ignore[arg-type]
        if isinstance(arg, list | tuple | range):
            return [self._plain(name, item) for item in arg]
        if isinstance(arg, slice):
            return slice(*self._plain(name, [arg.start, arg.stop, arg.step]))
        advice = " Define an input, and pass the array to `execute`." * hasattr(arg, "shape")
        if type(arg).__name__.lower().endswith("dtype"):
            advice = " Use a member of fuser.DataType."
        raise ArgumentTypeError(
            f"{self.builder.where()}: {name} cannot take a {type(arg).__name__}.{advice}"
        )

    def source(self) -> str:
        """A Python function that makes the same calls."""
        body = "\n".join(f"    {step!r}" for step in self.steps) or "    pass"
        return f"def nvfuser_fusion(fd: FusionDefinition) -> None:\n{body}\n"

    def to_data(self) -> list[tuple[Any, ...]]:
        """The steps with no handle in them, which `replay` takes."""
        return [
            (s.name, detached(s.args), detached(s.kwargs), [v._name for v in s.outputs()], s.where)
            for s in self.steps
        ]

    def replay(self, definition: object, data: list[tuple[Any, ...]]) -> dict[str, Val]:
        """Make the calls again. Returns the new handles by their old names."""
        values: dict[str, Val] = {}
        for name, args, kwargs, names, where in data:
            self.builder.line = where
            method: Any = functools.reduce(getattr, name.split("."), definition)
            result = method(*attached(args, values), **attached(kwargs, values))
            values.update(zip(names, _values_in(result), strict=True))
        self.builder.line = None
        return values


def detached(arg: Any) -> Any:
    """`arg` with a `Reference` for each handle."""
    return _mapped(arg, lambda v: Reference(v._name) if isinstance(v, Val) else v)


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
