"""`fuser.grad` and its kin. Each has a model in `jit/models/gradients.py`, which does the work."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fuser.errors import InputError, NoDerivativeError
from fuser.frontends.jit.function import Jitted
from fuser.frontends.trees import TREES
from fuser.ir.lines import user_line
from fuser.runtime.arrays import torch_tensors

if TYPE_CHECKING:
    from fuser.autodiff.derivative import Derivative
    from fuser.frontends.inspecting import Report
    from fuser.frontends.jit.running import Tracer

_REMEMBERED_FUNCTIONS = 256


class _Whole(Jitted):
    """Calls its first argument, of which Python may run no part."""

    def __init__(self) -> None:
        super().__init__(operator.call, strict=True)

    def _first_call(self, /, *args: Any, **keywords: Any) -> Any:
        return self._traced_call(args, keywords)

    def _new_tracer(self) -> Tracer:
        from fuser.frontends.jit.whole import WholeTracer

        return WholeTracer(self, self.plain)


@functools.lru_cache(maxsize=_REMEMBERED_FUNCTIONS)
def _for_code(code: object) -> _Whole:
    return _Whole()


def _whole(function: Any) -> _Whole:
    """Functions that share their code share their traces, so `grad(f)(x)` may stand in a loop."""
    inner = function
    while isinstance(inner, Gradient | Jitted | functools.partial):
        inner = inner.func if isinstance(inner, functools.partial) else inner.__wrapped__
    kind: object = type(inner)
    return _for_code(getattr(inner, "__code__", kind))


class Gradient:
    """What `grad` and `value_and_grad` give."""

    __wrapped__: Callable[..., Any]

    def __init__(
        self,
        function: Callable[..., Any],
        argnums: int | Sequence[int],
        has_aux: bool,
        with_value: bool,
    ) -> None:
        if not callable(function):
            raise TypeError(f"Only a function has a gradient, not a {type(function).__name__}.")
        functools.update_wrapper(self, function, updated=())
        is_many = isinstance(argnums, Sequence)
        self.argnums = tuple(map(operator.index, argnums)) if is_many else operator.index(argnums)  # type: ignore[arg-type]
        self.has_aux, self.with_value = bool(has_aux), with_value
        self._run = _whole(function)

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        return self._run(self, *args, **keywords)

    def __repr__(self) -> str:
        return f"fuser.{'value_and_' * self.with_value}grad({self.__wrapped__!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        make = value_and_grad if self.with_value else grad
        return make, (self.__wrapped__, self.argnums, self.has_aux)

    def inspect(self, /, *args: Any, **keywords: Any) -> Report:
        """As for a jitted function."""
        return Jitted(self).inspect(*args, **keywords)


def grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Gradient:
    """The function that gives the gradient of one number by the arguments at `argnums`.

    With `has_aux`, `function` returns a pair of that number and anything else, and the new function
    returns the gradient and that.
    """
    return Gradient(function, argnums, has_aux, with_value=False)


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Gradient:
    """Like `grad`, but it gives a pair of what `function` returns and the gradient."""
    return Gradient(function, argnums, has_aux, with_value=True)


def stop_gradient(x: Any) -> Any:
    """A copy of an array, or of a container of arrays, through which no gradient flows."""

    def copied(leaf: Any) -> Any:
        if torch_tensors.is_tensor(leaf):
            return leaf.detach().clone()
        return leaf.copy("K") if isinstance(leaf, np.ndarray) else leaf

    return x._ops.stop_gradient(x) if hasattr(x, "_ops") else TREES.map(copied, x)


def vjp(function: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """What `function(*primals)` returns, and a function from its cotangent to those of `primals`.

    With `has_aux`, `function` returns a pair, whose second item comes third here.
    """
    if any(map(torch_tensors.is_tensor, TREES.leaves(primals))):
        raise NoDerivativeError(f"{user_line()}: for tensors, use fuser.jit and torch.autograd.")
    # Each leaf is a variable of its own, even if two are one array.
    own = TREES.map(lambda leaf: leaf.view() if type(leaf) is np.ndarray else leaf, primals)
    value, aux, kept = _whole(function)(record, function, bool(has_aux), *own)
    pullback = Pullback(kept, TREES.map(_Form.of, value), TREES.map(_Form.of, primals))
    return (value, pullback, aux) if has_aux else (value, pullback)


class Kept(NamedTuple):
    """What a call leaves for its backward pass."""

    derivative: Derivative
    # The fusion's inputs: as they were given, and with their contents as they were.
    given: Sequence[Any]
    inputs: list[Any]
    saved: list[Any]


class _Form:
    """All that a pullback keeps of a leaf."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], is_number: bool) -> None:
        self.shape, self.dtype, self.is_number = shape, dtype, is_number

    @staticmethod
    def of(leaf: Any) -> _Form:
        is_number = isinstance(leaf, np.generic) or not hasattr(leaf, "dtype")
        array = np.asarray(leaf) if is_number else leaf
        return _Form(array.shape, array.dtype, is_number)


class Pullback:
    """It has its own copies of what it needs, and may be called any number of times."""

    def __init__(self, kept: Kept, outputs: Any, primals: Any) -> None:
        self._kept, self._outputs, self._primals = kept, outputs, primals

    def __call__(self, cotangent: Any) -> tuple[Any, ...]:
        derivative, _, inputs, saved = self._kept
        try:
            leaves = TREES.matched(self._outputs, cotangent)
        except TypeError as error:
            raise NoDerivativeError(f"{user_line()}: {error}.") from None
        given = [
            _as_cotangent(leaf, form) if varies and leaf is not None else None
            for leaf, form, varies in zip(
                leaves, TREES.leaves(self._outputs), derivative.varies, strict=True
            )
        ]
        found = []
        for each, form in zip(
            derivative.pull(inputs, saved, given), TREES.leaves(self._primals), strict=True
        ):
            gradient = np.zeros(form.shape, form.dtype) if each is None else each
            found.append(gradient[()] if form.is_number else gradient)
        return tuple(TREES.like(self._primals, found))


def _as_cotangent(leaf: Any, form: _Form) -> Any:
    array = leaf if hasattr(leaf, "__cuda_array_interface__") else np.asarray(leaf)
    if array.shape != form.shape or not np.can_cast(array.dtype, np.result_type(form.dtype, float)):
        raise InputError(
            f"{user_line()}: a cotangent is {array.dtype} of shape {array.shape}, and its output "
            f"{form.dtype} of shape {form.shape}."
        )
    return array.astype(form.dtype, copy=False)


def record(function: Any, has_aux: bool, /, *primals: Any) -> Any:
    """Gives the value, the auxiliary one and a `Kept`."""
    return _whole(function)(record, function, has_aux, *primals)


def record_for_torch(function: Any, roles: str, /, *args: Any, **keywords: Any) -> Any:
    """Gives the value, the outputs that have gradients, the written arguments and a `Kept`.

    `roles` has a letter for each argument: `g` needs a gradient, and `t` is any other tensor.
    """
    return _whole(function)(record_for_torch, function, roles, *args, **keywords)


def pull_for_torch(function: Any, roles: str, /, *values: Any, **keywords: Any) -> Any:
    """The gradients of the arguments. It takes those of the results, and then the arguments."""
    return _whole(function)(pull_for_torch, function, roles, *values, **keywords)
