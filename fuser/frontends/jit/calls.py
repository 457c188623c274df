"""What a call in the traced code comes to: a rule, a model, or more code to interpret."""

from __future__ import annotations

import functools
import inspect
import operator
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from fuser.frontends.gradients import Gradient
from fuser.frontends.jit import arrays, numbers
from fuser.frontends.jit.arrays import Array
from fuser.frontends.jit.cpython import operations
from fuser.frontends.jit.cpython.instructions import NULL, variable_names
from fuser.frontends.jit.models import consumers, containers, gradients, objects
from fuser.frontends.jit.models.containers import entries, operand
from fuser.frontends.jit.models.objects import is_library, known
from fuser.frontends.jit.numbers import Number, Traced, is_number
from fuser.frontends.jit.registry import IMPLEMENTATIONS, MODELS, models, special_rule
from fuser.frontends.jit.rules import judging, scalars, ufuncs
from fuser.frontends.jit.script import Action, Test
from fuser.frontends.jit.trace import current, refuse
from fuser.frontends.jit.values import (
    Callee,
    Closure,
    Device,
    Instance,
    Method,
    Namespace,
    Outer,
    Quiet,
    is_data,
    is_real,
)

# These give the same constant for the same constants.
_PURE = frozenset(
    {np.dtype, np.finfo, np.iinfo, np.issubdtype, np.promote_types, np.can_cast, issubclass}
    | {str, repr, format, ord, chr, operations.make_string, operations.format_value}
)
_IMPURE = ("load", "save", "from", "gen", "set", "get", "info", "show", "print", "test")
_FORMATTING = (str, repr, format, operations.make_string, operations.format_value)

# Runs code on its variables: takes the code, its globals and the variables.
Run = Callable[[types.CodeType, dict[str, Any], list[Any]], Any]


def call(run: Run, function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    trace = current()
    function = known(function)
    if type(function) is Method:
        return trace.outside.made(_method(function, args, keywords))
    if type(function) is Callee:
        return function.call(*args, **keywords)
    if type(function) is Closure:
        return run(*enter(function, args, keywords))
    if type(function) in (Outer, Instance):
        return _object(run, function, args, keywords)
    if not is_real(function):
        raise TypeError("this object is not callable")
    if function is getattr(sys.modules.get("numba"), "prange", NULL):
        function = range  # as it is outside Numba's own functions
    if type(function) is not type and isinstance(function, type):
        return objects.construct(function, args, keywords)
    if function in MODELS:
        return trace.outside.made(MODELS[function](*args, **keywords))
    if rule := _rule(function):
        return _apply(rule, function, args, keywords)
    if trace.is_whole and _is_numpys(function) and function not in _PURE:
        return _apply(functools.partial(_folded, function), None, args, keywords)
    if function in _PURE:
        # A string that varies would cost a trace each time.
        values = tuple(args) if function in _FORMATTING else tuple(map(known, args))
        if not keywords and all(is_data(v) or type(v) is type or v is repr for v in values):
            return function(*values)
    elif isinstance(function, type):
        return objects.construct(function, args, keywords)
    _refuse_call(function)


@models(operator.call)
def _call_first(function: Any, /, *args: Any, **keywords: Any) -> Any:
    return current().call(function, args, keywords)


def _is_numpys(function: Any) -> bool:
    """Whether it is one of NumPy's functions that only compute."""
    is_public = getattr(function, "__module__", None) in ("numpy", "numpy.linalg", "numpy.fft")
    return (
        is_public and not isinstance(function, type) and not function.__name__.startswith(_IMPURE)
    )


def _folded(function: Any, /, *args: Any, **options: Any) -> Any:
    """With no Python to call it later, it can still be applied to constants and sizes."""
    if arrays.holds_array((*args, *options.values())):
        _refuse_call(function)
    return function(*numbers.fixed(args), **{k: numbers.fixed(v) for k, v in options.items()})


def _refuse_call(function: Any) -> NoReturn:
    name = getattr(function, "__name__", None) if not isinstance(function, Outer) else None
    if getattr(function, "__module__", None) == operations.__name__ or function in _FORMATTING:
        refuse(
            "only Python can format this text"
            if function in _FORMATTING
            else "only Python can do this"
        )
    refuse(f"`{name}` runs in Python. Call it before or after any loop")


def _rule(function: Any) -> Callable[..., Any] | None:
    if type(function) is np.ufunc:
        if function not in IMPLEMENTATIONS and function.signature:
            return None
        return lambda *args, **options: ufuncs.dispatch(function, "__call__", args, options)
    if type(function) is type(np.sum) and function in IMPLEMENTATIONS:
        return lambda *args, **options: ufuncs.call_function(function, args, options)
    is_python = type(function) is types.FunctionType
    return IMPLEMENTATIONS.get(function) or (special_rule(function) if is_python else None)


def _apply(rule: Any, original: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    options = {name: operand(v) for name, v in keywords.items() if type(v) is not Device}
    if options.get("device") not in (None, "cpu"):
        refuse("only NumPy can place an array on another device")
    result = judging.apply(rule, original, [*map(operand, args)], options)
    return current().outside.made(result)


def _method(method: Method, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    name = method.function
    if type(name) is not str:
        return current().call(name, [method.owner, *args], keywords)
    owner = known(method.owner)
    if type(owner) is Quiet:
        return owner.enter() if name == "__enter__" else None
    if type(owner) is np.ufunc:
        rule = lambda *a, **options: ufuncs.dispatch(owner, name, a, options)  # noqa: E731
        return _apply(rule, getattr(owner, name), args, keywords)
    if isinstance(owner, Traced) or is_number(owner):
        return _of_stand_in(owner, name, args, keywords)
    if is_data(owner) and type(owner) is not tuple:
        values = tuple(map(known, args))
        if keywords or not is_data(values) or type(owner) not in (str, bytes):
            refuse(f"only Python can call `{name}` here")
        return getattr(owner, name)(*values)
    return consumers.call_method(owner, name, args, keywords)


def _of_stand_in(owner: Any, name: str, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    if name == "__array_namespace__":
        np.empty(0).__array_namespace__(*args, **{k: known(v) for k, v in keywords.items()})
        return Namespace() if current().b.is_on_device else np
    if name.startswith("_") or (type(owner) is Array and not callable(getattr(Array, name, None))):
        refuse(f"an array's `{name}` runs in Python")
    if is_number(owner):
        method = getattr(type(numbers.example(owner)), name)
        values = [*map(operand, args)]
        if any(isinstance(value, Traced) and type(value) is not Number for value in values):
            refuse(f"a number's `{name}` runs in Python")
        return numbers.on_host(
            method, owner, *values, **{k: operand(v) for k, v in keywords.items()}
        )
    if type(owner) is Array and owner.python_types and name == "conjugate":
        return scalars.part(owner, name)

    def bound(owner: Any, /, *args: Any, **options: Any) -> Any:
        return getattr(owner, name)(*args, **options)

    bound.__name__ = name
    return _apply(bound, bound, [owner, *args], keywords)


def _object(run: Run, callee: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    trace, kind = current(), objects.type_of(callee)
    part = functools.partial(trace.outside.attribute, callee)
    if kind is types.FunctionType:
        if trace.is_whole and _is_numpys(callee.value):
            return _apply(functools.partial(_folded, callee.value), None, args, keywords)
        if is_library(callee.value.__globals__.get("__name__")) and not _is_generated(callee.value):
            trace.script.require(part("__code__").slot, Test.IS, callee.value.__code__)
            _refuse_call(callee.value)
        return run(*enter(callee, args, keywords))
    if kind is types.MethodType:
        return trace.call(part("__func__"), [part("__self__"), *args], keywords)
    if kind is functools.partial:
        given = [*consumers.to_list(part("args")), *args]
        return trace.call(part("func"), given, entries(part("keywords")) | keywords)
    if hasattr(kind, "is_jitted"):
        return trace.call(part("__wrapped__"), args, keywords)
    if kind is Gradient:
        return gradients.call_object(callee, args, keywords)
    if hasattr(kind, "is_custom_op"):
        trace.script.require(callee.slot, Test.IS, callee.value)
        return _apply(
            functools.partial(IMPLEMENTATIONS["custom op"], callee.value), None, args, keywords
        )
    if kind is types.BuiltinMethodType and type(callee.value.__self__) is np.ufunc:
        return _method(Method(part("__self__"), known(part("__name__"))), args, keywords)
    method = trace.outside.inherited(kind, "__call__")
    if method is NULL or type(method.value) is not types.FunctionType:
        name = callee.value.__name__ if "function_or_method" in kind.__name__ else kind.__name__
        refuse(f"`{name}` runs in Python. Call it before or after any loop")
    return trace.call(method, [callee, *args], keywords)


def _is_generated(function: types.FunctionType) -> bool:
    """As the methods of a dataclass are, in the name of whatever module holds it."""
    return function.__code__.co_filename == "<string>"


def enter(
    function: Outer | Closure, args: Sequence[Any], keywords: dict[str, Any]
) -> tuple[types.CodeType, dict[str, Any], list[Any]]:
    """The function's code, its globals, and its variables at the start of this call."""
    outside = current().outside
    code, space = identify(function)

    def part(name: str) -> Any:
        if type(function) is Closure:
            return function.parts.get(name)
        return outside.attribute(function, name)  # type: ignore[arg-type]

    names = variable_names(code)
    count, named = code.co_argcount, code.co_argcount + code.co_kwonlyargcount
    variables = [*args[:count], *[NULL] * (len(names) - len(args[:count]))]
    others: dict[str, Any] = outside.made({})
    for name, value in keywords.items():
        if name not in names[code.co_posonlyargcount : named]:
            others[name] = value
        elif variables[names.index(name)] is NULL:
            variables[names.index(name)] = value
        else:
            raise TypeError(f"got multiple values for argument {name!r}")
    rest = iter(range(named, len(names)))
    for flag, extra in (inspect.CO_VARARGS, tuple(args[count:])), (inspect.CO_VARKEYWORDS, others):
        if code.co_flags & flag:
            variables[next(rest)] = extra
        elif extra:
            raise TypeError(f"{code.co_name}() got too many arguments")
    for number in (n for n in range(named) if variables[n] is NULL):
        where, key = (
            ("__defaults__", number - count)
            if number < count
            else ("__kwdefaults__", names[number])
        )
        variables[number] = containers.call(operator.getitem, part(where), key)
    for number in range(-len(code.co_freevars), 0):
        cells = part("__closure__")
        variables[number] = outside.item(cells, number) if type(cells) is Outer else cells[number]
    return code, space, variables


def identify(function: Outer | Closure) -> tuple[types.CodeType, dict[str, Any]]:
    """Its code and its globals. Closures that share those share their traces."""
    if isinstance(function, Closure):
        return function.code, function.globals
    outside, real = current().outside, function.value
    outside.script.require(
        outside.script.fetch(Action.CODE, None, function.slot), Test.IS, real.__code__
    )
    if not outside.script.is_constant(function.slot):
        slot = outside.attribute(function, "__globals__").slot
        outside.script.require(slot, Test.IS, real.__globals__)
    return real.__code__, real.__globals__
