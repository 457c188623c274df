"""Python's operators, on any operands."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from fuser.frontends.jit.arrays import MOST_UNROLLED, UFUNCS, Array, as_array, is_scalar, types_of
from fuser.frontends.jit.cpython import operations
from fuser.frontends.jit.cpython.instructions import NULL
from fuser.frontends.jit.models.containers import (
    call,
    call_special,
    condition_now,
    entry_of,
    is_outer,
    items_of,
    operand,
    truth,
)
from fuser.frontends.jit.models.objects import is_same, known, type_of
from fuser.frontends.jit.numbers import Traced, is_number, on_host
from fuser.frontends.jit.registry import IMPLEMENTATIONS, MODELS, models
from fuser.frontends.jit.rules import judging
from fuser.frontends.jit.rules.selections import Selection
from fuser.frontends.jit.trace import current, refuse
from fuser.frontends.jit.values import (
    Instance,
    Outer,
    is_data,
)

_MOST_TEXT = 1 << 16
_PYTHONS = "only Python can apply this operator to these operands"


@models(operations.is_in)
def _is_in(item: Any, container: Any, wanted: bool) -> Any:
    container = known(container)
    if type(container) is dict or is_outer(container, dict):
        return (entry_of(container, item) is not NULL) == wanted
    if is_data(container) and is_data(known(item)):
        return (known(item) in container) == wanted
    found: Any = False
    items = container if type(container) is frozenset else items_of(container)
    for each in refuse("only Python can search this container") if items is None else items:
        # An object is in a list that holds it, even if it is not equal to itself.
        is_nan = is_number(known(each)) and known(each) != known(each)
        if (
            is_nan
            or type(known(each)) is Array
            or (type(known(item)) is Array and known(item).ndim)
        ):
            refuse("only Python can search this container")
        found = call(operator.or_, found, truth(call(operator.eq, item, each)))
    return call(operator.eq, found, wanted)


def _operator(function: Callable[..., Any], plain: Callable[..., Any]) -> Callable[..., Any]:
    """`plain` is the form that changes no operand."""
    name, plain_name = (f"__{each.__name__.strip('_')}__" for each in (function, plain))

    def operate(*given: Any) -> Any:
        # Text that is joined or formatted is apt to differ in each call.
        is_text = any(type(value) is Outer and type(value.value) is str for value in given)
        if is_text and plain in (operator.add, operator.mod):
            refuse("only Python can make this text")
        values = [known(value) for value in given]
        first = values[0]
        if all(map(is_number, values)):
            return on_host(plain, *values)
        if all(is_data(value) or type(value) is type for value in values):
            if plain is operator.mul and any(type(v) is int and v > _MOST_TEXT for v in values):
                refuse("a sequence is repeated many times")
            return plain(*values)
        if type(first) in (Outer, Instance) and type_of(first) not in (list, tuple):
            return _of_objects(plain, (name, plain_name), values)
        if any(isinstance(value, Array | Selection) for value in values):
            return _of_arrays(function, plain, [*map(operand, values)])
        if type(first) in (list, tuple) and len(values) == 2:
            return _of_sequences(function, plain, *values)
        refuse(_PYTHONS)

    return operate


def _of_arrays(function: Any, plain: Any, operands: list[Any]) -> Any:
    first = operands[0]
    # A scalar repeats a list, and `+=` extends one.
    has_list = any(type(value) in (list, tuple) for value in operands)
    if has_list and (
        any(map(is_scalar, operands)) or (type(first) is list and function is not plain)
    ):
        refuse(_PYTHONS)
    if not all(isinstance(value, Traced | list | tuple) or is_number(value) for value in operands):
        refuse(_PYTHONS)

    def rule(*values: Any) -> Any:
        if isinstance(first, Array | Selection):
            return function(*values)
        return IMPLEMENTATIONS["operator"](
            plain, [first if is_number(first) else as_array(first), values[1]]
        )

    # NumPy has shortcuts for some powers, and a scalar's type may not be certain.
    is_mixed = any(type(value) is Array and len(value.types) > 1 for value in operands)
    return judging.apply(
        rule, function if is_mixed or plain is operator.pow else None, operands, {}
    )


def _of_sequences(function: Any, plain: Any, first: Any, second: Any) -> Any:
    kind = type_of(first)
    if plain is operator.mul and is_number(second) and second <= MOST_UNROLLED:
        second = operator.index(second)
    elif type_of(second) is not kind or plain not in (operator.add, operator.eq, operator.ne):
        refuse(_PYTHONS)
    elif plain is operator.add:
        second = kind(items_of(second))
    else:
        return _are_equal(first, kind(items_of(second))) == (plain is operator.eq)
    if kind is list and function is not plain:
        current().outside.before_changing(first)
    return function(first, second)


def _are_equal(ours: Sequence[Any], theirs: Sequence[Any]) -> bool:
    """As shapes are compared."""
    pairs = [*zip(map(known, ours), map(known, theirs), strict=False)]
    if not all(
        (is_data(v) and v == v) or types_of(v) <= {int, bool} for pair in pairs for v in pair
    ):
        refuse(_PYTHONS)
    return len(ours) == len(theirs) and all(condition_now(call(operator.eq, *p)) for p in pairs)


def _of_objects(plain: Any, names: tuple[str, str], values: list[Any]) -> Any:
    """A user's class, if its method settles the matter."""
    outside, (first, *rest) = current().outside, values
    kinds = [type_of(value) for value in values]
    if plain in (operator.eq, operator.ne):
        methods = [outside.inherited(kind, name) for kind in kinds for name in ("__eq__", "__ne__")]
        if all(known(each) is object.__eq__ or known(each) is object.__ne__ for each in methods):
            return is_same(*values) == (plain is operator.eq)
    # A subclass on the right goes first.
    if kinds[-1] is kinds[0] or not issubclass(kinds[-1], kinds[0]):
        for name in names:
            if (result := call_special(first, name, *rest)) is not NULL:
                if not is_same(result, NotImplemented):
                    return result
                break
    refuse(f"only Python can apply this operator to a `{kinds[0].__name__}`")


for _function in UFUNCS:
    models(_function)(_operator(_function, _function))
    if _in_place := getattr(operator, f"i{_function.__name__.strip('_')}", None):
        models(_in_place)(_operator(_in_place, _function))
models(abs)(MODELS[operator.abs])
