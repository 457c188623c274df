"""Ties the results of a call into PyTorch's autograd, which must never take them for constants."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from fuser.errors import InputError, NoDerivativeError
from fuser.runtime.arrays import torch_tensors


class Pullable(Protocol):
    varies: list[bool]

    def pull(
        self, inputs: Sequence[Any], saved: Sequence[Any] | None, given: Sequence[Any]
    ) -> list[Any]: ...


def is_parameter(tensor: Any) -> bool:
    """Whether it is a leaf that needs gradients, or a view of one. A write there is an update."""
    base = tensor if tensor._base is None else tensor._base
    return bool(base.requires_grad and base.is_leaf)


def is_float(value: Any) -> bool:
    return torch_tensors.is_tensor(value) and (value.is_floating_point() or value.is_complex())


def wanted(inputs: Sequence[Any], where: object) -> tuple[int, ...]:
    """The positions of the inputs that autograd follows."""
    tensors = {n: each for n, each in enumerate(inputs) if torch_tensors.is_tensor(each)}
    if not tensors:
        return ()
    torch = torch_tensors.bind()
    duals = torch.autograd.forward_ad
    if duals._current_level >= 0 and any(
        duals.unpack_dual(t).tangent is not None for t in tensors.values()
    ):
        raise InputError(f"{where}: an input is a dual tensor, and fusions have no forward mode.")
    return tuple(n for n, each in tensors.items() if each.requires_grad and torch.is_grad_enabled())


def attach(
    derivative: Pullable,
    inputs: Sequence[Any],
    sources: Sequence[Any],
    outputs: Sequence[Any],
    saved: Sequence[Any],
) -> list[Any]:
    """The outputs, of which those that vary now lead back to the `sources` among the inputs."""
    varying = [each for each, varies in zip(outputs, derivative.varies, strict=True) if varies]
    if not varying:
        return list(outputs)
    function = _function(torch_tensors.bind())
    tied = iter(function.apply((derivative, inputs, saved, varying), *sources))
    return [next(tied) if v else each for each, v in zip(outputs, derivative.varies, strict=True)]


def assign(tensor: Any, value: Any) -> None:
    """A parameter stays a leaf."""
    torch = torch_tensors.bind()
    with torch.set_grad_enabled(not is_parameter(tensor)):
        tensor.copy_(value)


def run_with(
    derivative: Pullable,
    forward: Callable[[list[Any]], list[Any]],
    inputs: Sequence[Any],
    positions: Sequence[int],
    written: Sequence[int],
    count: int,
) -> list[Any]:
    """`forward` gives `count` results, and then the saved tensors.

    The derivative's outputs are those results, and then the inputs that are written.
    """
    torch = torch_tensors.bind()
    # The backward pass reads what they held before.
    old = [_copy(x) if n in written else x for n, x in enumerate(inputs)]
    with torch.no_grad():
        new = [_copy(x) if n in written else x for n, x in enumerate(inputs)]
        results = forward(new)
    found = [*results[:count], *(new[position] for position in written)]
    kept, saved = ([*map(torch_tensors.as_tensor, each)] for each in (old, results[count:]))
    tied = attach(derivative, kept, [old[n] for n in positions], found, saved)
    for position, value in zip(written, tied[count:], strict=True):
        if torch_tensors.is_tensor(inputs[position]):
            assign(inputs[position], value)
        else:
            inputs[position][...] = value
    given = {id(ours): theirs for ours, theirs in zip(new, inputs, strict=True)}
    return [given.get(id(ours), result) for ours, result in zip(found, tied[:count], strict=False)]


def _copy(value: Any) -> Any:
    return value.clone() if torch_tensors.is_tensor(value) else value.copy("K")


def refuse(cause: str, gradients: Sequence[Any]) -> None:
    """Zeros need no backward pass, and a compiled graph passes them for results that are unused."""
    if any(gradient is not None and gradient.any() for gradient in gradients):
        raise NoDerivativeError(f"backward() reached a result that has no gradient. {cause}")


class _Refusal:
    def __init__(self, cause: str, outputs: Sequence[Any], sources: int) -> None:
        self._cause, self._sources, self.varies = cause, sources, [*map(is_float, outputs)]

    def pull(
        self, inputs: Sequence[Any], saved: Sequence[Any] | None, given: Sequence[Any]
    ) -> list[Any]:
        refuse(self._cause, given)
        return [None] * self._sources


def run_without(
    run: Callable[[], list[Any]], inputs: Sequence[Any], written: Sequence[int], cause: str
) -> list[Any]:
    """Run a call that has no derivative. Its floats get a `grad_fn` that raises, if any."""
    if not (sources := [inputs[position] for position in wanted(inputs, cause.rstrip("."))]):
        return run()
    with torch_tensors.bind().no_grad():
        results = run()
    changed = [inputs[n] for n in written if is_float(inputs[n]) and not is_parameter(inputs[n])]
    # State that every call writes, such as a running mean, must not hold on to all earlier calls.
    stale = [each for each in changed if _is_refused(each)]
    sources = [each for each in sources if not any(each is other for other in stale)] or sources
    outputs = [*results, *(each.detach().clone() for each in changed)]
    tied = attach(_Refusal(cause, outputs, len(sources)), (), sources, outputs, ())
    for tensor, value in zip(changed, tied[len(results) :], strict=True):
        if _is_refused(tensor):
            tensor.detach_()
        assign(tensor, value)
    given = {id(each) for each in inputs}
    return [ours if id(ours) in given else new for ours, new in zip(results, tied, strict=False)]


def _is_refused(tensor: Any) -> bool:
    """Whether `run_without` was the last to write to it."""
    sources = getattr(tensor.grad_fn, "next_functions", ()) if tensor._base is None else ()
    return any(isinstance(getattr(node, "derivative", None), _Refusal) for node, _ in sources) and (
        type(tensor.grad_fn).__name__ == "CopyBackwards"
    )


@functools.cache
def _function(torch: Any) -> Any:
    class Fusion(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, call: tuple[Any, ...], *sources: Any) -> Any:
            context.derivative, inputs, saved, outputs = call
            context.set_materialize_grads(False)
            context.numbers = {n: x for n, x in enumerate(inputs) if not torch_tensors.is_tensor(x)}
            context.count = len(inputs)
            tensors = (None if n in context.numbers else x for n, x in enumerate(inputs))
            context.save_for_backward(*tensors, *saved)
            return tuple(output.detach() for output in outputs)

        @staticmethod
        def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
            if all(gradient is None for gradient in gradients):
                return (None,) * len(context.needs_input_grad)
            kept = [context.numbers.get(n, x) for n, x in enumerate(context.saved_tensors)]
            rest, derivative = iter(gradients), context.derivative
            given = [next(rest) if varies else None for varies in derivative.varies]
            # What was saved has no history, so a gradient's own gradient cannot go through it.
            saved = None if torch.is_grad_enabled() else kept[context.count :]
            return None, *derivative.pull(kept[: context.count], saved, given)

    return Fusion
