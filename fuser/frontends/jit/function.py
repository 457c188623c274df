"""The decorator."""

from __future__ import annotations

import functools
import os
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, overload

from fuser.errors import FuserError
from fuser.frontends import inspecting
from fuser.frontends.tokens import new_token
from fuser.runtime._native import Dispatcher
from fuser.runtime.arrays import torch_tensors
from fuser.runtime.process import locks
from fuser.tuning.records import Tuning
from fuser.tuning.tuner import Tuner

if TYPE_CHECKING:
    from fuser.frontends.jit.running import Tracer

# Format 2 adds `strict`, and format 3 `tune`.
_PICKLE_FORMAT = 3
_OF_FUNCTIONS = ("__code__", "__defaults__", "__kwdefaults__")


class Jitted(Dispatcher):
    """A function that `fuser.jit` has decorated."""

    __wrapped__: Callable[..., Any]
    is_jitted = True

    def __init__(
        self, function: Callable[..., Any], strict: bool = False, tune: bool = False
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._token, self._is_strict = new_token("jit", self), strict
        self._tracer: Tracer | None = None
        self._tuner = Tuner() if tune else None

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        is_bound = instance is not None and not isinstance(self.__wrapped__, staticmethod)
        return types.MethodType(self, instance) if is_bound else self

    def __getattr__(self, name: str) -> Any:
        """`inspect` then takes it for the function, which may have attributes of its own too."""
        if name in _OF_FUNCTIONS or not name.startswith("_"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(f"a jitted function has no attribute {name!r}")

    def __repr__(self) -> str:
        return f"fuser.jit({self.__wrapped__!r})"

    def _miss(self, /, *args: Any, **keywords: Any) -> Any:
        return torch_tensors.unseen_by_dynamo(self._first_call)(*args, **keywords)

    def _first_call(self, /, *args: Any, **keywords: Any) -> Any:
        if os.environ.get("FUSER_DISABLE_JIT", "") not in ("", "0"):
            return self.__wrapped__(*args, **keywords)
        return self._traced_call(args, keywords)

    def _traced_call(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        tensors = [*filter(torch_tensors.is_tensor, (*args, *keywords.values()))]
        if tensors and not all(tensor.is_cuda for tensor in tensors):
            with locks.no_fork:
                from fuser.frontends.jit import torch_program  # it imports torch

            return torch_program.call(self, args, keywords)
        return self.tracer.miss(args, keywords)

    @property
    def tracer(self) -> Tracer:
        if self._tracer is None:
            with locks.no_fork:
                self._tracer = self._tracer or self._new_tracer()
        return self._tracer

    def _new_tracer(self) -> Tracer:
        # Not imported with `fuser`, for the sake of those who use only the DSL.
        from fuser.frontends.jit.notes import Notes
        from fuser.frontends.jit.running import FunctionState, Tracer

        return Tracer(
            FunctionState(Notes(self._is_strict), tuner=self._tuner), self, self.plain, None
        )

    @property
    def tunings(self) -> list[Tuning]:
        """With `tune=True`, the outcome for each piece and size class that has been called."""
        return list(self._tuner.tunings) if self._tuner else []

    @property
    def _options(self) -> tuple[bool, bool]:
        return self._is_strict, self._tuner is not None

    @property
    def plain(self) -> Any:
        """A Python function that does what the decorated object does."""
        function = self.__wrapped__
        if isinstance(function, types.FunctionType):
            return function
        return lambda *args, **keywords: function(*args, **keywords)

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        """Calls go straight to the extension. This is for Dynamo, which cannot trace that."""
        return super().__call__(*args, **keywords)

    def _under_dynamo(self, /, *args: Any, **keywords: Any) -> Any:
        from fuser.frontends.jit import torch_program

        return torch_program.under_dynamo(self._token, args, keywords)

    __call__._torchdynamo_inline = _under_dynamo  # type: ignore[attr-defined]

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
        with locks.no_fork:
            from fuser.frontends.jit.reporting import report

        return report(self, args, keywords, target, assembly=assembly, timed=timed)

    def __reduce__(self) -> tuple[Any, ...]:
        function = self.__wrapped__
        if isinstance(function, types.FunctionType) and _owner(function) is self:
            # The function's name now leads to us, and `pickle` looks functions up by name.
            function.__qualname__ = f"{function.__qualname__.removesuffix(_INNER)}{_INNER}"
        return _unpickle, (_PICKLE_FORMAT, function, *self._options)


_INNER = ".__wrapped__"


def _owner(function: Callable[..., Any]) -> Any:
    """What the function's name stands for in its module."""
    found: Any = sys.modules.get(function.__module__)
    for name in function.__qualname__.removesuffix(_INNER).split("."):
        found = getattr(found, name, None)
    return found


def _unpickle(
    version: int, function: Callable[..., Any], strict: bool = False, tune: bool = False
) -> Jitted:
    if version not in range(1, _PICKLE_FORMAT + 1):
        raise FuserError(
            f"This jitted function was pickled in format {version}, and this version of fuser "
            f"reads formats up to {_PICKLE_FORMAT}."
        )
    # The module's own is warm after its first task.
    owner = _owner(function) if isinstance(function, types.FunctionType) else None
    if isinstance(owner, Jitted) and owner.__wrapped__ is function:
        return owner if owner._options == (strict, tune) else Jitted(function, strict, tune)
    return Jitted(function, strict, tune)


@overload
def jit(function: Callable[..., Any], *, strict: bool = False, tune: bool = False) -> Jitted: ...


@overload
def jit(*, strict: bool = False, tune: bool = False) -> Callable[[Callable[..., Any]], Jitted]: ...


def jit(function: Any = ..., *, strict: bool = False, tune: bool = False) -> Any:
    """Compile what can be of a NumPy function into fused kernels, and leave the rest to Python.

    A loop that has to stay in Python gives a warning, or with `strict` an error.
    With `tune`, the first call in each size class searches for quicker schedules.
    `FUSER_DISABLE_JIT=1` runs the function as plain NumPy.
    """
    if not isinstance(tune, bool):
        raise TypeError(
            f"tune is {tune!r}, but must be True or False. "
            "fuser.configure(tune_seconds=...) sets the time of a search."
        )
    if function is ...:
        return functools.partial(jit, strict=strict, tune=tune)
    if not callable(function):
        raise TypeError(f"fuser.jit takes a function, and got a {type(function).__name__}.")
    if isinstance(function, Jitted):
        options = function._is_strict or strict, function._tuner is not None or tune
        return function if options == function._options else Jitted(function.__wrapped__, *options)
    return Jitted(function, strict, tune)
