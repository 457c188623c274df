"""Fusions have no backward pass. Autograd must know, or it takes their results for constants."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from fuser.errors import FuserError, InputError
from fuser.runtime import torch_tensors


def refuse(where: object, gradients: Sequence[Any]) -> None:
    """Zeros need no backward pass, and a compiled graph passes them for results that are unused."""
    if any(gradient is not None and gradient.any() for gradient in gradients):
        raise FuserError(
            f"{where}: backward() reached the result of a fusion, which has no gradient. Detach "
            "its inputs or results, give it a backward pass with torch.autograd.Function, or "
            'write it in PyTorch for torch.compile(backend="fuser").'
        )


def is_parameter(tensor: Any) -> bool:
    """Whether it is a leaf that needs gradients, or a view of one. A write there is an update."""
    base = tensor if tensor._base is None else tensor._base
    return bool(base.requires_grad and base.is_leaf)


def watched(
    run: Callable[[], list[Any]], inputs: Sequence[Any], written: Sequence[int], where: object
) -> list[Any]:
    """Run a call. If an input needs gradients, its floats get a `grad_fn` that raises."""
    tensors = [*filter(torch_tensors.is_tensor, inputs)]
    if not tensors:
        return run()
    torch = torch_tensors.bind()
    duals = torch.autograd.forward_ad
    if duals._current_level >= 0 and any(duals.unpack_dual(t).tangent is not None for t in tensors):
        raise InputError(f"{where}: an input is a dual tensor, and a fusion has no derivative.")
    sources = [each for each in tensors if each.requires_grad]
    if not sources or not torch.is_grad_enabled():
        return run()
    with torch.no_grad():
        results = run()

    def is_float(value: Any) -> bool:
        return torch_tensors.is_tensor(value) and (value.is_floating_point() or value.is_complex())

    apply = _function(torch).apply
    marked = {id(each): each for each in tensors}
    for result in filter(is_float, results):
        if id(result) not in marked:
            marked[id(result)] = apply(where, False, result, *sources)
    changed = [inputs[n] for n in written if is_float(inputs[n]) and not is_parameter(inputs[n])]
    # State that every call writes, such as a running mean, must not hold on to all earlier calls.
    stale = [each for each in changed if isinstance(each.grad_fn, _function(torch)._backward_cls)]
    fresh = [each for each in sources if not any(each is other for other in stale)]
    for tensor in changed if fresh else ():
        if any(tensor is other for other in stale):
            tensor.detach_()
        apply(where, True, tensor, *(each for each in fresh if each is not tensor))
    return [marked.get(id(result), result) for result in results]


@functools.cache
def _function(torch: Any) -> Any:
    class Fusion(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, where: object, in_place: bool, result: Any, *_: Any) -> Any:
            context.where = where
            if not in_place:
                return result.detach()
            context.mark_dirty(result)
            return result

        @staticmethod
        def backward(context: Any, gradient: Any) -> tuple[None, ...]:
            refuse(context.where, [gradient])
            return (None,) * len(context.needs_input_grad)

    return Fusion
