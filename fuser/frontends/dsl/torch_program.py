"""A definition as the program of a torch op."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from fuser.arguments import TensorInfo
from fuser.dtypes import DataType
from fuser.errors import DefinitionError, InputError
from fuser.executable import check_arguments
from fuser.frontends import torch_op
from fuser.frontends.tokens import by_token
from fuser.frontends.torch_op import Output
from fuser.ir.nodes import Input
from fuser.runtime.arrays import autograd
from fuser.runtime.arrays.inputs import flatten

if TYPE_CHECKING:
    from fuser.frontends.dsl.definition import FusionDefinition


class Program:
    """Its results are the definition's, and then the new values of the inputs that it writes.

    If `fd` is the forward half of `source.vjp(wanted)`, the saved tensors lie between the two.
    """

    _source: FusionDefinition | None = None
    _wanted: tuple[int, ...] = ()

    def __init__(
        self,
        fd: FusionDefinition,
        source: FusionDefinition | None = None,
        wanted: tuple[int, ...] = (),
    ) -> None:
        self._fd, self._source, self._wanted = fd, source, wanted

    def saved(self) -> range:
        counts = (len(fd._current().fusion.results) for fd in (self._source or self._fd, self._fd))
        return range(*counts)

    def backward(
        self, inputs: list[Any], wanted: tuple[int, ...], saved: list[Any], given: list[Any]
    ) -> list[Any]:
        source = self._source or self._fd
        # What was saved has no history, so a gradient's own gradient cannot go through it.
        has_saved = wanted == self._wanted and not torch.is_grad_enabled()
        name = _backward_name(source, wanted, has_saved)
        floats = [each for each in given if autograd.is_float(each)]
        return list(torch_op.call(name, [*inputs, *saved * has_saved, *floats]))

    @property
    def where(self) -> object:
        return self._fd._current().where

    def _outputs(self, shape_of: Any) -> list[Output]:
        executable = self._fd._current()
        fusion = executable.fusion
        outputs = [
            Output(r.tensor.dtype, shape_of(r.tensor), r.stride_order) for r in fusion.results
        ]
        written: list[Any] = [fusion.inputs[position] for position in executable.written]
        return outputs + [Output(each.dtype, shape_of(each)) for each in written]

    def outputs(self, inputs: list[Any]) -> list[Output]:
        fusion = self._fd._current().fusion
        inputs = inputs + [0, 0] * bool(self._fd._recording.builder.random_draws)
        check_arguments(fusion, [*map(_described, inputs)])
        evaluate = torch_op.evaluator(inputs)
        # With symbols, the checks wait for the call, where they cost no guard.
        if not any(
            isinstance(n, _SYMBOLS) for each in inputs for n in getattr(each, "shape", [each])
        ):
            for check in fusion.checks:
                if not evaluate(check.condition):
                    raise InputError(check.message.format(*map(evaluate, check.values)))
        return self._outputs(lambda tensor: [*map(evaluate, tensor.shape)])

    def run(self, inputs: list[Any], device: torch.device | None) -> list[torch.Tensor]:
        written = self._fd._current().written
        inputs = [each.clone() if n in written else each for n, each in enumerate(inputs)]
        has_tensors = any(isinstance(each, torch.Tensor) for each in inputs)
        results = (
            self._fd.execute(inputs)
            if has_tensors
            else self._fd.execute(inputs, device=device or "cpu")
        )
        results += [inputs[position] for position in written]
        orders = (each.stride_order for each in self._outputs(lambda tensor: ()))
        return [y if order else y.contiguous() for y, order in zip(results, orders, strict=True)]


_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def _described(value: Any) -> Any:
    """Only kinds, dtypes and ranks matter here."""
    if isinstance(value, _SYMBOLS):
        return value.node.pytype(0)
    name = str(getattr(value, "dtype", "")).removeprefix("torch.")
    if not isinstance(value, torch.Tensor) or name not in {each.value for each in DataType}:
        return value
    return TensorInfo(DataType(name), (1,) * value.ndim, (1,) * value.ndim)


@functools.lru_cache(maxsize=256)
def _backward_name(fd: FusionDefinition, wanted: tuple[int, ...], has_saved: bool) -> str:
    return torch_op.name_of(Program(fd.vjp(wanted)[1] if has_saved else fd.backward(wanted)))


_Description = tuple[str, tuple[int, ...], tuple[int, ...], bool]


@torch_op.constant
def _describe(token: str, wanted: tuple[int, ...]) -> _Description:
    """Its name, what it writes, the input that each result is or else -1, and if it is random."""
    return _description(token, wanted)


@functools.lru_cache(maxsize=256)
def _description(token: str, wanted: tuple[int, ...]) -> _Description:
    fd: FusionDefinition = by_token[token]
    executable, plain = fd._current(), fd._plain_copy()
    fusion = executable.fusion
    stored = {
        w.tensor: w.target.op.position for w in fusion.writes if isinstance(w.target.op, Input)
    }
    same = tuple(-1 if r.stride_order else stored.get(r.tensor, -1) for r in fusion.results)
    draws = bool(fd._recording.builder.random_draws)
    # A schedule is for the fusion as it is, with nothing saved.
    program, is_split = Program(plain), wanted and not fusion.directions
    # What has no derivative raises only if a backward pass comes to it.
    with contextlib.suppress(DefinitionError):
        program = Program(plain.vjp(wanted)[0], plain, wanted) if is_split else program
    return torch_op.name_of(program), tuple(executable.written), same, draws


def execute(token: str, inputs: Sequence[Any], device: object) -> list[Any]:
    """Dynamo traces this."""
    flat = flatten(inputs)
    followed = [n for n, x in enumerate(flat) if isinstance(x, torch.Tensor) and x.requires_grad]
    wanted = tuple(followed) if torch.is_grad_enabled() else ()
    name, written, same, draws = _describe(token, wanted)
    # The backward pass reads what they held before.
    old = [x.clone() if wanted and n in written else x for n, x in enumerate(flat)]
    results = torch_op.call(name, old, device, draws)
    for position, value in zip(written, results[len(results) - len(written) :], strict=True):
        with torch.set_grad_enabled(
            torch.is_grad_enabled() and not autograd.is_parameter(flat[position])
        ):
            flat[position].copy_(value)
    return [results[n] if position < 0 else flat[position] for n, position in enumerate(same)]


def under_dynamo(token: str, inputs: Sequence[Any], device: object) -> Any:
    if device is not None:
        return execute(token, inputs, device)
    return torch_op.on_tensors(lambda flat: execute(token, flat, None), flatten(inputs))
