"""`fuser.grad` and its kin. They interpret the function, and add a pullback to the fusion."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fuser.dtypes import DataType
from fuser.errors import SourceLine
from fuser.executable import Executable
from fuser.frontends import gradients
from fuser.frontends.jit import arrays, devices, numbers
from fuser.frontends.jit.arrays import Array, as_array
from fuser.frontends.jit.models.containers import entries, items_of, operand
from fuser.frontends.jit.models.objects import get_attribute, known, type_of
from fuser.frontends.jit.numbers import Traced, is_number
from fuser.frontends.jit.registry import models
from fuser.frontends.jit.rules.selections import Selection
from fuser.frontends.jit.rules.ufuncs import convert
from fuser.frontends.jit.trace import current, data_type, refuse
from fuser.frontends.jit.values import Box, Callee, Instance, LastResult, Outer, Virtual
from fuser.frontends.trees import Trees
from fuser.ir import library, sizes
from fuser.ir.lines import PACKAGE
from fuser.ir.nodes import Fusion, TensorView

_FLOAT_RESULT = "the function must return one real floating-point number"


class _Trees(Trees):
    def kind(self, value: Any) -> type:
        value = known(value)
        is_opaque = isinstance(value, Traced | Virtual) and type(value) is not Instance
        return type(value) if is_opaque else type_of(value)

    def _items(self, value: Any) -> Iterable[Any]:
        items = items_of(known(value))
        return (
            refuse(f"a `{self.kind(value).__name__}` runs code of its own")
            if items is None
            else items
        )

    def _entries(self, value: Any) -> dict[Any, Any]:
        return entries(value)

    def _field(self, value: Any, name: str) -> Any:
        return get_attribute(value, name)

    def _instance(self, kind: type, parts: dict[Any, Any]) -> Any:
        if issubclass(kind, tuple):
            return Instance(kind, tuple(parts.values()))
        return Instance(kind, None, {name: Box(part) for name, part in parts.items()})

    def _container(self, value: Any) -> Any:
        return current().outside.made(value)


_TREES = _Trees()


def _words(leaf: Any) -> str:
    if type(leaf) is Array and not leaf.is_scalar:
        return f"an array of {leaf.dtype} and rank {leaf.ndim}"
    if arrays.is_scalar(leaf):
        return f"a number of type {max(arrays.types_of(leaf), key=arrays.type_code).__name__}"
    return f"a `{_TREES.kind(leaf).__name__}`"


def _array(leaf: Any) -> Array | None:
    leaf = known(leaf)
    if type(leaf) is Selection:
        leaf.refuse()
    if not is_number(leaf):
        return leaf if type(leaf) is Array else None
    return arrays.scalar(as_array(leaf).read(), arrays.types_of(leaf))


def _copy(x: Array, op: str = "set") -> Array:
    """Like `x`, but with a tensor and memory of its own."""
    copy = Array(current().b.pointwise(op, x.read()), x.order)
    copy.is_scalar, copy.python_types, copy.tag, copy.bound = (
        x.is_scalar,
        x.python_types,
        x.tag,
        x.bound,
    )
    return copy


class _Pass:
    """One call of a function, some of whose arguments are variables."""

    def __init__(self, function: Any) -> None:
        self._function = function
        # Each variable as it was given, and the tensor that only the function reads.
        self.sources: list[Array] = []
        self.wrt: list[TensorView] = []
        self.outputs: list[TensorView] = []
        b, real = current().b, function.value if type(function) is Outer else None
        if b.where().path.startswith(PACKAGE) and (code := getattr(real, "__code__", None)):
            self._line = SourceLine(code.co_filename, code.co_firstlineno)
        else:
            self._line = b.where()

    def variables(self, number: int, argument: Any) -> Any:
        def variable(leaf: Any) -> Array:
            x = _array(leaf)
            if x is None or not x.read().dtype.is_float:
                refuse(f"argument {number} holds {_words(known(leaf))}, and only real floats vary")
            self.sources.append(x)
            self.wrt.append((copy := _copy(x)).read())
            return copy

        return _TREES.map(variable, argument)

    def call(self, args: Sequence[Any], keywords: dict[str, Any], has_aux: bool) -> tuple[Any, Any]:
        trace = current()
        was_whole, trace.is_whole, trace.b.line = trace.is_whole, True, self._line
        try:
            result = known(trace.call(self._function, args, keywords))
        finally:
            trace.is_whole = was_whole
        if not has_aux:
            return result, None
        pair = items_of(result)
        if pair is None or len(pair) != 2:
            refuse(f"with `has_aux` the function must return a pair, and it gave {_words(result)}")
        return pair[0], pair[1]

    def output(self, leaf: Any) -> Array:
        if (x := _array(leaf)) is None:
            refuse(f"the function must return arrays or numbers, and it gave {_words(known(leaf))}")
        self.outputs.append((copy := _copy(x)).read())
        return copy

    def pull(self, given: Sequence[Any]) -> list[Array]:
        """`given` has a cotangent for each output, or None."""
        b = current().b
        pairs = [
            (output, self._cotangent(each, output))
            for output, each in zip(self.outputs, map(known, given), strict=True)
            if each is not None and output.dtype.category >= DataType.Float.category
        ]
        found = library.pullback(b, [y for y, _ in pairs], [g for _, g in pairs], self.wrt)
        results = []
        for x, gradient in zip(self.sources, found, strict=True):
            results.append(Array(b.cast(gradient, data_type(x.dtype)), x.order))
            results[-1].is_scalar = x.is_scalar
        return results

    @staticmethod
    def _cotangent(given: Any, output: TensorView) -> TensorView:
        b, array = current().b, as_array(operand(given))
        if array.ndim != output.ndim or (array.dtype.kind == "c" and not output.dtype.is_complex):
            refuse(f"a cotangent is {_words(array)}, and its output has rank {output.ndim}")
        for ours, theirs in zip(array.extents, output.shape, strict=True):
            message = "a cotangent has size {0} where its output has {1}."
            b.check(sizes.equal(ours, theirs), message, ours, theirs)
        cotangent: TensorView = convert(array, output.dtype.numpy)
        return cotangent


def call_gradient(
    function: Any, argnums: Any, has_aux: Any, with_value: Any, /, *args: Any, **keywords: Any
) -> Any:
    given = numbers.fixed(operand(argnums))
    is_many, forward, values = type(given) in (tuple, list, range), _Pass(function), list(args)
    chosen = []
    for number in given if is_many else [given]:
        if not -len(args) <= number < len(args):
            refuse(f"`argnums` has {number}, and the call {len(args)} positional arguments")
        chosen.append(number % len(args))
    if len(set(chosen)) < len(chosen):
        refuse("`argnums` names one argument twice")
    for number in chosen:
        values[number] = forward.variables(number, args[number])
    # The function may change a container that it is given.
    form = [_TREES.map(lambda leaf: 0, values[number]) for number in chosen]
    value, aux = forward.call(values, keywords, has_aux := bool(known(has_aux)))
    x = _array(value)
    if x is None or x.ndim or not x.read().dtype.is_float:
        refuse(f"{_FLOAT_RESULT}, and it gave {_words(known(value))}. For any other, use fuser.vjp")
    value = forward.output(x)
    found = _TREES.like(tuple(form), forward.pull([1.0]))
    gradient = found if is_many else found[0]
    if known(with_value):
        return (value, aux) if has_aux else value, gradient
    return (gradient, aux) if has_aux else gradient


def call_object(gradient: Outer, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    names = ("__wrapped__", "argnums", "has_aux", "with_value")
    fields = (current().outside.attribute(gradient, name) for name in names)
    return call_gradient(*fields, *args, **keywords)


def _maker(with_value: bool) -> Callable[..., Callee]:
    def make(function: Any, argnums: Any = 0, has_aux: Any = False) -> Callee:
        return Callee(functools.partial(call_gradient, function, argnums, has_aux, with_value))

    return make


models(gradients.grad)(_maker(False))
models(gradients.value_and_grad)(_maker(True))


@models(gradients.stop_gradient)
def _stop_gradient(x: Any) -> Any:
    def stopped(leaf: Any) -> Any:
        leaf = known(leaf)
        if type(leaf) is Selection:
            return leaf.like(stopped(leaf.values))
        if type(leaf) is not Array and not is_number(leaf):
            refuse(f"`stop_gradient` is given {_words(leaf)}")
        return _copy(leaf, "stop_gradient") if type(leaf) is Array else leaf

    return _TREES.map(stopped, x)


def _forward(function: Any, primals: Sequence[Any], has_aux: Any) -> tuple[_Pass, Any, Any]:
    forward = _Pass(function)
    own = [forward.variables(*each) for each in enumerate(primals)]
    value, aux = forward.call(own, {}, bool(known(has_aux)))
    return forward, _TREES.map(forward.output, value), aux


@models(gradients.vjp)
def _vjp(function: Any, *primals: Any, has_aux: Any = False) -> tuple[Any, ...]:
    inputs = _TREES.map(lambda leaf: 0, primals)
    forward, value, aux = _forward(function, primals, has_aux)
    outputs = _TREES.map(lambda leaf: 0, value)

    def pullback(cotangent: Any) -> Any:
        return _TREES.like(inputs, forward.pull(_TREES.matched(outputs, cotangent)))

    return (value, Callee(pullback), aux) if known(has_aux) else (value, Callee(pullback))


@models(gradients.record)
def _record(function: Any, has_aux: Any, /, *primals: Any) -> tuple[Any, ...]:
    forward, value, aux = _forward(function, primals, has_aux)
    return value, aux, _recorded(forward, None)


def _for_torch(function: Any, roles: str, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Gives the pass, the values that the function is called with, and what it returns."""
    forward, values = _Pass(function), [*map(known, (*args, *keywords.values()))]
    for number in (n for n, role in enumerate(roles) if role == "g"):
        values[number] = forward.variables(number, values[number])
        values[number].is_writable = False
    named = dict(zip(keywords, values[len(args) :], strict=True))
    return forward, values, forward.call(values[: len(args)], named, False)[0]


@models(gradients.record_for_torch)
def _record_for_torch(function: Any, roles: Any, /, *args: Any, **keywords: Any) -> Any:
    roles, given = known(roles), [*map(known, (*args, *keywords.values()))]
    tensors = {n: x for n, x in enumerate(given) if roles[n] in "gt" and type(x) is Array}
    before = {number: x.read() for number, x in tensors.items()}
    forward, values, value = _for_torch(function, roles, args, keywords)
    outputs = []

    def output(leaf: Any) -> Any:
        if type(leaf := known(leaf)) is not Array or leaf.weak_type:
            return leaf
        if (number := next((n for n in tensors if values[n] is leaf), None)) is not None:
            return given[number]
        outputs.append(copy := forward.output(leaf))
        copy.is_scalar = False
        return copy

    value = _TREES.map(output, value)
    written = [number for number, x in tensors.items() if x.read() is not before[number]]
    outputs += [forward.output(tensors[number]) for number in written]
    lent = [tensor for number, tensor in before.items() if number not in written]
    return value, tuple(outputs), tuple(written), _recorded(forward, lent)


@models(gradients.pull_for_torch)
def _pull_for_torch(function: Any, roles: Any, /, *values: Any, **keywords: Any) -> Any:
    count = len(values) + len(keywords) - len(known(roles))
    forward, _, value = _for_torch(function, known(roles), values[count:], keywords)
    for leaf in _TREES.leaves(value):
        if known(leaf).dtype.kind not in "biu":
            forward.output(leaf)
    return tuple(forward.pull(values[:count]))


def _recorded(forward: _Pass, lent: Sequence[TensorView] | None) -> LastResult:
    """Have the launch give a `Record`. The caller watches `lent` inputs, so they need no copy."""
    b = current().b
    # A number is a tensor of rank 0 that is filled with its input.
    sources = (tensor.producers[0] for tensor in forward.wrt)
    positions = [b.inputs.index(x.operands[0] if x.operands else x) for x in sources]

    def extend(fusion: Fusion) -> tuple[Fusion, Callable[..., Any]]:
        from fuser.autodiff.derivative import Derivative

        results = {r.tensor: new.tensor for r, new in zip(b.results, fusion.results, strict=True)}
        outputs, count = [results[output] for output in forward.outputs], len(fusion.results)
        wrt = [fusion.inputs[position] for position in positions]
        derivative = Derivative(fusion, wrt, outputs, lambda each: Executable(each).launch)
        copied = [isinstance(x, TensorView) and x not in (lent or ()) for x in b.inputs]

        def launch_and_record(launch: Callable[..., Any], given: Any, *rest: Any) -> list[Any]:
            inputs = [devices.copy(x) if c else x for x, c in zip(given, copied, strict=True)]
            found: list[Any] = launch(given, *rest)
            shared = {id(each) for each in found[:count] if lent is None}
            saved = [devices.copy(x) if id(x) in shared else x for x in found[count:]]
            return [*found, gradients.Kept(derivative, given, inputs, saved)]

        return derivative.forward, launch_and_record

    current().extend = extend
    return LastResult()
