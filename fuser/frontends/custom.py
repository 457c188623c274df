"""`fuser.custom_op`: an op with the user's own kernels."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from fuser.arguments import TensorInfo
from fuser.dtypes import DataType
from fuser.errors import DefinitionError
from fuser.executable import Executable, describe
from fuser.ir import library, sizes
from fuser.ir.builder import Builder, user_line
from fuser.ir.nodes import Attribute, TensorView, Value
from fuser.ir.scalars import FALSE, TRUE, Number, Scalar
from fuser.runtime.custom import registry
from fuser.runtime.custom.context import Attributes, Context, blaming
from fuser.runtime.custom.sizes import Size
from fuser.runtime.custom.source import forget_if_edited
from fuser.runtime.process import locks

Handler = TypeVar("Handler", bound=Callable[..., Any])

_ops: dict[str, CustomOp] = {}


def custom_op(rule: Callable[..., Mapping[str, Any]]) -> CustomOp:
    """Define an op, named after the function that gives its results.

    `rule(ctx, *operands)` returns a dict with a name for each result, and as its value either
    `(dtype, shape)` or the operand whose memory the kernel updates in place.
    """
    return CustomOp(rule)


def find_op(b: Builder, name: object) -> CustomOp:
    if not isinstance(name, str) or name not in _ops:
        b.fail(f"there is no custom op named {name!r}. There are: {', '.join(_ops) or 'none'}.")
    return _ops[name]


@dataclass(frozen=True, eq=False)
class Tensor:
    """An operand, as a rule sees it."""

    dtype: DataType
    shape: tuple[Size | int, ...]


class RuleContext:
    def __init__(self, b: Builder, name: str, attrs: Attributes) -> None:
        self._builder, self._name, self.attrs = b, name, attrs

    def require(self, condition: Size | bool, message: str, *values: Size | int) -> None:
        """Refuse a call unless `condition` holds. `message` has a `{}` for each value."""
        message.format(*(0 for _ in values))  # a wrong field must not wait for a failing call
        if isinstance(condition, Size):
            holds = self._builder.cast(condition.node, DataType.Bool)
        else:
            holds = TRUE if condition else FALSE
        self._builder.check(holds, f"{self._name}: {message}", *map(_scalar, values))


class CustomOp:
    """Call it on a fusion's values, inside a jitted function, or on arrays."""

    # How the interpreter of `jit`, which this file imports, knows one.
    is_custom_op = True

    def __init__(self, rule: Callable[..., Mapping[str, Any]]) -> None:
        self.name: str = getattr(rule, "__name__", repr(rule))
        if not (self.name.isascii() and self.name.isidentifier()):
            raise DefinitionError(
                f"{user_line()}: an op is named after its rule, and {self.name} is no name in C."
            )
        self.__doc__ = rule.__doc__
        self._rule, self._signature = rule, inspect.signature(rule)
        self._has_derivative = False
        self._alone = functools.lru_cache(maxsize=64)(self._executable)
        with blaming(str(user_line())):
            registry.declare(self.name)
        _ops[self.name] = self

    def __repr__(self) -> str:
        return f"<custom op {self.name}>"

    def register(self, target: str, key: str | None = None) -> Callable[[Handler], Handler]:
        """Add a handler for "c", "cuda" or "python". One with no key is the fallback."""
        where = str(user_line())
        if target not in registry.TARGETS:
            choices = ", ".join(map(repr, registry.TARGETS))
            raise DefinitionError(f"{where}: the target is {target!r}. Choose from {choices}.")
        with blaming(where):
            parsed = None if key is None else registry.parse_key(key)

        def decorate(handler: Handler) -> Handler:
            self._check_present()
            function = _guarded(self.name, handler) if target == "python" else handler
            with blaming(where):
                registry.register(self.name, registry.Entry(target, parsed, function))
            self._alone.cache_clear()
            return handler

        return decorate

    def derivative(self, rule: Handler) -> Handler:
        """`rule(gradient, result, *operands, **attributes)` gives the gradient of each operand.

        It is NumPy code, and may call custom ops. Of several results it gets two tuples.
        """
        self._check_present()
        if self._has_derivative:
            # Gradients that are compiled already would go on with the old one.
            raise DefinitionError(
                f"{user_line()}: {self.name} has a derivative already. To change it, remove() the "
                "op and define it again."
            )
        with locks.no_fork:
            from fuser.autodiff.calls import SUPPLIED
            from fuser.frontends.jit.supplied import trace_derivative

        SUPPLIED[self.name] = functools.partial(trace_derivative, rule)
        self._has_derivative = True
        self._alone.cache_clear()
        return rule

    def remove(self) -> None:
        """Forget the op and its handlers, so that its name can be defined again."""
        self._check_present()
        del _ops[self.name]
        registry.remove(self.name)
        if self._has_derivative:
            from fuser.autodiff.calls import SUPPLIED

            del SUPPLIED[self.name]

    def __call__(self, *operands: Any, **attributes: Any) -> Any:
        """Gives the result, or a tuple if there are several."""
        self._check_present()
        symbolic = next((each for each in operands if hasattr(each, "_custom_call")), None)
        if symbolic is not None:
            results = symbolic._custom_call(self, operands, attributes)
        else:
            kinds: tuple[Any, ...] = tuple(
                (each.dtype, len(each.shape)) if isinstance(each, TensorInfo) else type(each)
                for each in describe([[operand] for operand in operands])
            )
            plain = tuple(self._attributes(attributes, str(user_line())).items())
            if forget_if_edited(self.name):
                self._alone.cache_clear()
            # The text tells 1 from True, and 0.0 from -0.0.
            results = self._alone(kinds, plain, repr(plain), user_line()).launch(operands)
        return results[0] if len(results) == 1 else tuple(results)

    def build(
        self, b: Builder, operands: Sequence[Value | Number], attributes: Mapping[str, Any]
    ) -> list[TensorView]:
        """For front ends: add a call to their IR."""
        subject = f"{b.where()}: {self.name}"
        plain = self._attributes(attributes, str(b.where()))
        values = [self._operand(b, operand) for operand in operands]
        if not any(isinstance(value, TensorView) for value in values):
            b.fail(f"{self.name} needs a tensor among its operands.")
        seen = [_as_seen(value) for value in values]
        context = RuleContext(b, self.name, Attributes(plain.items(), b.where(), self.name))
        try:
            bound = self._signature.bind(context, *seen)
        except TypeError as error:
            b.fail(f"{self.name} cannot take {len(seen)} operands: {error}.")
        names = [
            f"{name}{number}" if isinstance(given, tuple) else name
            for name, given in bound.arguments.items()
            for number in range(len(given) if isinstance(given, tuple) else 1)
        ]
        with blaming(subject):
            declared = self._rule(context, *seen)
            results, aliases = _results(declared, seen)
        names = [*names[1:], *declared]
        return library.call(b, self.name, values, results, plain, names, aliases)

    def _check_present(self) -> None:
        if _ops.get(self.name) is not self:
            raise DefinitionError(f"{user_line()}: this op, {self.name}, has been removed.")

    def _operand(self, b: Builder, operand: Value | Number) -> Value:
        if isinstance(operand, TensorView):
            return operand
        if isinstance(operand, int) and not -(2**63) <= operand < 2**63:
            b.fail(f"{self.name}: {operand} does not fit in 64 bits.")
        if not isinstance(operand, Scalar):
            kind = (
                DataType.Int if isinstance(operand, int) else DataType(np.dtype(type(operand)).name)
            )
            operand = b.constant(operand, kind)
        if operand.dtype.is_complex:
            b.fail(f"{self.name}: a complex number cannot be an operand. Pass its parts.")
        number = b.cast(operand, DataType.Double if operand.dtype.is_float else DataType.Int)
        b.size(self.name, number)  # the launcher must be able to work it out
        return number

    def _attributes(self, attributes: Mapping[str, Any], where: str) -> dict[str, Attribute]:
        def plain(name: str, value: Any, kinds: tuple[type, ...]) -> Any:
            value = value.item() if isinstance(value, np.generic) else value
            for kind in kinds:
                if isinstance(value, kind):
                    return kind(value)
            raise DefinitionError(
                f"{where}: the attribute {name!r} of {self.name} must be a fixed number, a string "
                f"or a tuple of numbers, not {value!r}. What varies goes among the operands."
            )

        numbers = (bool, int, float, complex)
        return {
            name: tuple(plain(name, item, numbers) for item in value)
            if isinstance(value, list | tuple)
            else plain(name, value, (*numbers, str))
            for name, value in sorted(attributes.items())
        }

    def _executable(
        self, kinds: tuple[Any, ...], attributes: tuple[tuple[str, Attribute], ...], *_: object
    ) -> Executable:
        b = Builder()
        operands = [
            b.tensor_input(kind[0], [None] * kind[1])
            if isinstance(kind, tuple)
            else b.scalar_input(DataType(np.dtype(kind).name))
            for kind in kinds
        ]
        for result in self.build(b, operands, dict(attributes)):
            b.output(result)
        return Executable(b.finish())


def _apply(op: str, *operands: Scalar | int) -> Scalar:
    return sizes.compute(op, *map(_as_integer, operands))


def _as_integer(size: Scalar | int) -> Scalar | int:
    is_condition = isinstance(size, Scalar) and size.dtype is DataType.Bool
    return sizes.compute("where", size, 1, 0) if is_condition else size


def _size(extent: Scalar) -> Size | int:
    return Size(extent, _apply) if (fixed := sizes.known(extent)) is None else fixed


def _scalar(size: object) -> Scalar:
    if isinstance(size, Size):
        node: Scalar = size.node
        return node
    if not isinstance(size, int | np.integer) or not -(2**63) <= size < 2**63:
        raise DefinitionError(f"{size!r} is neither a size nor a 64-bit integer.")
    return sizes.as_scalar(int(size))


def _as_seen(value: Value) -> Tensor | Size | int | None:
    if isinstance(value, TensorView):
        return Tensor(value.dtype, tuple(map(_size, value.shape)))
    return None if value.dtype.is_float else _size(value)


def _results(
    declared: object, seen: Sequence[object]
) -> tuple[list[tuple[DataType, list[Scalar]]], dict[int, int]]:
    """The dtype and shape of each result, and the operand of each that is updated in place."""
    if not isinstance(declared, dict) or not declared:
        raise DefinitionError(
            f"the rule must return a dict such as {{'y': (x.dtype, x.shape)}}, not {declared!r}."
        )
    results: list[tuple[DataType, list[Scalar]]] = []
    aliases: dict[int, int] = {}
    for index, (name, value) in enumerate(declared.items()):
        if isinstance(value, Tensor):
            operand = next(number for number, each in enumerate(seen) if each is value)
            if operand in aliases.values():
                raise DefinitionError(f"the result {name} is in the memory of another.")
            aliases[index] = operand
            value = value.dtype, value.shape
        match value:
            case (DataType() as dtype, [*shape]) if dtype not in (DataType.Index, DataType.Null):
                results.append((dtype, [_scalar(size) for size in shape]))
            case _:
                raise DefinitionError(
                    f"the result {name} must be (DataType, shape) or an operand, not {value!r}."
                )
    return results, aliases


def _guarded(name: str, function: Callable[[Context], object]) -> Callable[[Context], None]:
    """Catches the two mistakes that would otherwise give wrong numbers."""

    def call(context: Context) -> None:
        operands = list(context.operands)
        for place, operand in enumerate(operands):
            if isinstance(operand, np.ndarray) and not any(operand is r for r in context.results):
                operands[place] = operand.view()
                operands[place].flags.writeable = False
        returned = function(context._replace(operands=tuple(operands)))
        context.attrs.check_spelling()
        if returned is not None and not any(returned is result for result in context.results):
            raise DefinitionError(
                f"The Python function of {name} returned a value. It must fill ctx.results."
            )

    return call
