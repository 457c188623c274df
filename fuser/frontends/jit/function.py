"""The decorator."""

from __future__ import annotations

import collections
import functools
import itertools
import os
import sys
import types
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fuser.errors import DefinitionError, FuserError
from fuser.frontends import inspecting
from fuser.runtime import collector, locks, torch_tensors
from fuser.runtime._native import Dispatcher

if TYPE_CHECKING:
    from fuser.executable import Executable
    from fuser.frontends.jit.outside import History
    from fuser.frontends.jit.tracing import TracedCall

_PICKLE_FORMAT = 1
_REMEMBERED_TRACES = 64

# Dynamo guards on a function's token.
by_token: weakref.WeakValueDictionary[str, Jitted] = weakref.WeakValueDictionary()
_tokens = itertools.count()


class Jitted(Dispatcher):
    """A function that `fuser.jit` has decorated."""

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._token = f"jit {next(_tokens)}"
        by_token[self._token] = self
        self._history: History | None = None
        self._executables: collections.deque[Executable] = collections.deque(
            maxlen=_REMEMBERED_TRACES
        )

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"fuser.jit({self.__wrapped__!r})"

    def _miss(self, /, *args: Any, **keywords: Any) -> Any:
        return torch_tensors.unseen_by_dynamo(self._first_call)(*args, **keywords)

    def _first_call(self, /, *args: Any, **keywords: Any) -> Any:
        trace = sys.modules.get("fuser.frontends.jit.trace")
        is_inlined = trace is not None and trace.is_tracing()
        if is_inlined or os.environ.get("FUSER_DISABLE_JIT", "") not in ("", "0"):
            return self.__wrapped__(*args, **keywords)
        if any(map(torch_tensors.is_tensor, (*args, *keywords.values()))):
            from fuser.frontends.jit import torch_program  # it imports torch

            return torch_program.call(self, args, keywords)
        script, executable, *_ = self._trace(args, keywords)
        self._executables.append(executable)
        self._add(script)
        for result in script.run(*args, *keywords.values()):
            return result
        raise DefinitionError(
            f"{self!r} reads a global or an attribute that changed while it was traced. "
            "Pass that value as an argument."
        )

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        """Calls go straight to the extension. This is for Dynamo, which cannot trace that."""
        return super().__call__(*args, **keywords)

    def _under_dynamo(self, /, *args: Any, **keywords: Any) -> Any:
        from fuser.frontends.jit import torch_program

        return torch_program.under_dynamo(self._token, args, keywords)

    __call__._torchdynamo_inline = _under_dynamo  # type: ignore[attr-defined]

    def _trace(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> TracedCall:
        # Not imported with `fuser`, for the sake of those who use only the DSL.
        with locks.no_fork:
            from fuser.frontends.jit.outside import History
            from fuser.frontends.jit.tracing import trace_call

        self._history = self._history or History()
        with collector.paused():
            return trace_call(self.__wrapped__, args, keywords, self._history)

    def inspect(
        self,
        /,
        *args: Any,
        target: str = "c",
        assembly: bool = False,
        timed: bool = False,
        **keywords: Any,
    ) -> inspecting.Report:
        """Report how a call with these arguments is compiled. The arguments stay as they are."""
        from fuser.ir.fingerprint import fingerprint

        _, executable, inputs, _ = self._trace(args, keywords)
        traces, text = list(self._executables), fingerprint(executable.fusion)
        executable = next((e for e in traces if fingerprint(e.fusion) == text), executable)
        name = getattr(self, "__name__", None)
        return inspecting.inspect(
            executable, inputs, target, assembly=assembly, timed=timed, name=name, traces=traces
        )

    def __reduce__(self) -> tuple[Any, ...]:
        function = self.__wrapped__
        if isinstance(function, types.FunctionType) and _owner(function) is self:
            # The function's name now leads to us, and `pickle` looks functions up by name.
            function.__qualname__ = f"{function.__qualname__.removesuffix(_INNER)}{_INNER}"
        return _unpickle, (_PICKLE_FORMAT, function)


_INNER = ".__wrapped__"


def _owner(function: Callable[..., Any]) -> Any:
    """What the function's name stands for in its module."""
    found: Any = sys.modules.get(function.__module__)
    for name in function.__qualname__.removesuffix(_INNER).split("."):
        found = getattr(found, name, None)
    return found


def _unpickle(version: int, function: Callable[..., Any]) -> Jitted:
    if version != _PICKLE_FORMAT:
        raise FuserError(
            f"This jitted function was pickled in format {version}, and this version of fuser "
            f"reads format {_PICKLE_FORMAT}."
        )
    # The module's own is warm after its first task.
    owner = _owner(function) if isinstance(function, types.FunctionType) else None
    return (
        owner if isinstance(owner, Jitted) and owner.__wrapped__ is function else Jitted(function)
    )


def jit(function: Callable[..., Any]) -> Jitted:
    """Fuse a NumPy function into compiled kernels, which serve arrays of every size.

    The first call with each dtype, rank and layout traces it. `FUSER_DISABLE_JIT=1` runs it as
    plain NumPy.
    """
    if not callable(function):
        raise TypeError(f"fuser.jit takes a function, and got a {type(function).__name__}.")
    return function if isinstance(function, Jitted) else Jitted(function)
