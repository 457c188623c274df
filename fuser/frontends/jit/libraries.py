"""Which library functions traced code may call. One that runs once must give one answer."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from fuser.errors import DefinitionError
from fuser.frontends.jit import arrays, numbers, selections
from fuser.frontends.jit.registry import IMPLEMENTATIONS, implements, replaced
from fuser.frontends.jit.trace import current, refuse
from fuser.frontends.jit.ufuncs import on_constants

RANDOM = (
    "a random draw in a jitted function would be made once, and be the same in every call. Draw "
    "outside the function, and pass the numbers in."
)

# Compared by value.
VALUES = (str, bytes, bool, np.bool_, np.dtype, range, slice, frozenset)

_PURE = {
    *("numpy", "scipy", "ml_dtypes", "fuser", "builtins", "math", "cmath", "operator", "_operator"),
    *("itertools", "functools", "_functools", "collections", "typing", "dataclasses", "types"),
    *("contextlib", "copy", "warnings", "_warnings", "numbers", "enum", "abc", "fractions"),
}
_MAY_DRAW = ("scipy.stats", "scipy.sparse", "numpy.matlib")
_READ_THE_WORLD = {
    *("open", "input", "eval", "exec", "globals", "breakpoint", "load", "loadtxt", "genfromtxt"),
    *("fromfile", "memmap", "save", "savez", "savetxt", "loadmat"),
}


def _module_of(value: Any) -> str:
    if isinstance(value, types.ModuleType):
        return value.__name__
    owner = getattr(value, "__self__", None)
    if isinstance(value, types.BuiltinFunctionType) and owner is not None:
        return _module_of(owner)
    return getattr(value, "__module__", None) or type(value).__module__


def is_library(value: Any) -> bool:
    """Whether this is code that runs as it is, and not as a copy whose reads are noted."""
    if isinstance(value, types.FunctionType):
        module = value.__globals__.get("__name__") or ""
    elif isinstance(value, types.BuiltinFunctionType | np.ufunc):
        return True
    elif hasattr(type(value), "cache_info") or isinstance(value, np.vectorize):
        return False
    else:
        module = _module_of(value)
    package = module.partition(".")[0]
    return package in _PURE or package in sys.stdlib_module_names


def is_random(value: Any) -> bool:
    module = _module_of(value)
    return module in ("random", "_random", "secrets") or module.startswith("numpy.random")


def checked(value: Any, module: str = "") -> Any:
    """A library's function or class, or else something that refuses to be called."""
    if not callable(value) or not is_library(value):
        return value
    if isinstance(value, type) and issubclass(value, BaseException):
        return value
    if is_random(value) or module.startswith("numpy.random"):
        return _Refusing(RANDOM)
    name, owner = getattr(value, "__name__", type(value).__name__), getattr(value, "__self__", None)
    is_method = isinstance(value, types.BuiltinMethodType) and not isinstance(
        owner, types.ModuleType | np.ufunc | type | None
    )
    home = module or _module_of(value)
    is_pure = isinstance(value, np.ufunc) or (
        _module_of(value).partition(".")[0] in _PURE and not home.startswith(_MAY_DRAW)
    )
    if is_pure and not is_method and name not in _READ_THE_WORLD:
        return value
    return _Refusing(
        f"fuser.jit would call `{name}` only once, while it traces. Call it outside the function "
        "and pass in the result, or set FUSER_DISABLE_JIT=1 to debug."
    )


class _Refusing:
    """Stands for a function, or for an object and its methods."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __call__(self, *args: Any, **options: Any) -> NoReturn:
        refuse(self._message)

    def __getattr__(self, name: str) -> _Refusing:
        if name.startswith("_"):
            raise AttributeError(name)
        return self


def check_object(value: Any) -> None:
    if any(hasattr(type(value), name) for name in ("__dlpack__", "__array_ufunc__")):
        arrays.refuse_subclass(type(value))


def replacement(value: Any) -> Any:
    """Our version of a library function, if NumPy's protocols might not reach it."""
    if (ours := replaced(value)) is not value:
        return ours
    # The protocol does not look inside lists, nor at sizes.
    if type(value) is type(np.sum):
        return _looking_inside(value)
    return value


@functools.cache
def _looking_inside(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        if arrays.holds_traced([*args, *options.values()]):
            return call_function(function, args, options)
        return on_constants(function, function.__name__, args, options)

    return call


@implements(numbers.Traced)
def call_function(function: Any, args: Any, options: dict[str, Any]) -> Any:
    if selections.find([*args, *options.values()]) is not None:
        return selections.call(function, args, options)
    ours = IMPLEMENTATIONS.get(function)
    if function is np.prod and not options and _is_shape(*args):
        return numbers.on_host(np.int64, numbers.product(args[0]))
    if ours is None:
        return on_constants(function, function.__name__, args, options)
    trace = current()
    earlier = trace.refusal
    try:
        return _call_ours(ours, function.__name__, args, options)
    except DefinitionError:
        # NumPy can still do for constants what ours refuses, but for writing to them.
        writes = function in (np.copyto, np.fill_diagonal) or options.get("out") is not None
        if trace.refusal is earlier or writes or not _is_constant([*args, *options.values()]):
            raise
    trace.refusal = earlier
    return on_constants(function, function.__name__, args, options)


def _is_constant(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_is_constant, value))
    return type(value) is not arrays.Array or current().is_constant(value.read())


def _call_ours(ours: Callable[..., Any], name: str, args: Any, options: dict[str, Any]) -> Any:
    try:
        return ours(*args, **options)
    except TypeError as error:
        if error.__traceback__ is None or error.__traceback__.tb_next is not None:
            raise
        cause = str(error).partition("() ")[2]
    refuse(
        f"fuser.jit does not support these arguments of `{name}`, which {cause}. "
        "Leave it out, or make the call outside the function."
    )


def _is_shape(value: Any, *others: Any) -> bool:
    is_flat = not others and type(value) is tuple
    return is_flat and all(type(numbers.example(size)) is int for size in value)
