"""Definitions and jitted functions as a torch op, for tracing and for tensors with no data.

The op names its program by a string, which holds the program's pickle. A process that loads an
exported model needs only to import this module.
"""

from __future__ import annotations

import base64
import contextlib
import itertools
import pickle
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils._pytree import tree_map

from fuser.dtypes import DataType
from fuser.errors import DefinitionError, FuserError, InputError
from fuser.graphs import postorder
from fuser.ir import evaluate_scalars
from fuser.ir.scalars import Constant, Scalar, ScalarInput, ScalarOp, Size, Stride, operands_of
from fuser.ir.sizes import INTEGER_ARITHMETIC
from fuser.runtime.arrays import autograd

F = TypeVar("F", bound=Callable[..., Any])

# `kinds` has a letter for each input. torch.export stores no empty or mixed list of scalars.
_SCHEMA = (
    "(str name, Tensor[] tensors, SymInt[] integers, Scalar[]? reals, str kinds, Device? device) "
    "-> Tensor[]"
)


class Output(NamedTuple):
    dtype: DataType
    shape: Sequence[Any]
    # For each axis, how many lie inside it in memory. None is row-major.
    stride_order: Sequence[int] | None = None


class Program(Protocol):
    @property
    def where(self) -> object: ...

    def outputs(self, inputs: list[Any]) -> list[Output]:
        """From inputs that have no data, and whose sizes may be symbols."""

    def run(self, inputs: list[Any], device: torch.device | None) -> list[torch.Tensor]:
        """It changes no input, and lays out its results as `outputs` says."""

    def saved(self) -> range:
        """Which of its results are there only for `backward`."""

    def backward(
        self, inputs: list[Any], wanted: tuple[int, ...], saved: list[Any], given: list[Any]
    ) -> list[Any]:
        """The gradients of the inputs at `wanted`, from those of the other results, as an op."""


# Graphs name these for as long as the process lasts.
_programs: dict[str, Any] = {}


def constant(function: F) -> F:
    """Dynamo calls it while it traces, and takes its result as a constant."""
    torch.compiler.assume_constant_result(function)  # type: ignore[no-untyped-call]
    return function


def name_of(program: Program, label: str = "") -> str:
    """With a `label` that is its own, it need not pickle, and then runs only in this process."""
    name = f"{label}:"
    tolerated = (pickle.PicklingError, AttributeError, TypeError) if label else ()
    with contextlib.suppress(*tolerated):
        name += base64.b64encode(zlib.compress(pickle.dumps(program))).decode()
    _programs.setdefault(name, program)
    return name


def program_named(name: str) -> Any:
    if name not in _programs:
        if not (text := name.partition(":")[2]):
            raise FuserError(
                "This graph calls a jitted function of another process that could not be pickled. "
                "Define the function at the top level of a module, and export again."
            )
        _programs[name] = pickle.loads(zlib.decompress(base64.b64decode(text)))
    return _programs[name]


def call(name: str, inputs: Sequence[Any], device: Any = None, is_random: bool = False) -> Any:
    """Dynamo traces this."""
    tensors: list[Any] = []
    integers: list[Any] = []
    reals: list[Any] = []
    kinds = ""
    for value in inputs:
        if isinstance(value, torch.Tensor):
            tensors, kinds = [*tensors, value], kinds + "t"
        elif isinstance(value, (bool, torch.SymBool)):
            kinds += "1" if value else "0"
        elif isinstance(value, (int, torch.SymInt)):
            integers, kinds = [*integers, value], kinds + "i"
        elif isinstance(value, (float, torch.SymFloat)):
            reals, kinds = [*reals, value], kinds + "f"
        elif isinstance(value, complex):
            reals, kinds = [*reals, value.real, value.imag], kinds + "c"
        else:
            raise InputError("A call that PyTorch traces takes only torch tensors and numbers.")
    op = torch.ops.fuser.run_random if is_random else torch.ops.fuser.run
    place = None if device is None else torch.device(device)
    return op(name, tensors, integers, reals or None, kinds, place)


@constant
def _must_not_break() -> bool:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return bool(InstructionTranslator.current_tx().one_graph)


def on_tensors(run: Callable[[list[Any]], Any], inputs: list[Any]) -> Any:
    """Dynamo traces this. A call on NumPy arrays breaks the graph if it may, and runs as usual."""
    if any([isinstance(each, torch.Tensor) for each in inputs]):  # noqa: C419
        return run(inputs)
    if not _must_not_break():
        torch._dynamo.graph_break()
    tensors = [torch.from_numpy(each) if isinstance(each, np.ndarray) else each for each in inputs]
    return tree_map(lambda result: result.numpy(), run(tensors))


def _inputs(
    tensors: list[Any], integers: list[Any], reals: list[Any] | None, kinds: str
) -> list[Any]:
    take: dict[str, Callable[[], Any]] = {
        "t": iter(tensors).__next__,
        "i": iter(integers).__next__,
        "f": iter(reals or ()).__next__,
        "c": lambda: complex(take["f"](), take["f"]()),
        "0": lambda: False,
        "1": lambda: True,
    }
    return [take[kind]() for kind in kinds]


def _run(name: str, tensors: list[Any], *rest: Any) -> Any:
    *numbers, device = rest
    with torch.no_grad():
        results = program_named(name).run(_inputs(tensors, *numbers), device)
    # An op's results share memory with nothing.
    taken = {each.untyped_storage().data_ptr() for each in tensors}
    for number, result in enumerate(results):
        if result.untyped_storage().data_ptr() in taken:
            results[number] = result.clone()
        taken.add(results[number].untyped_storage().data_ptr())
    return results


def _fake(name: str, tensors: list[Any], *rest: Any) -> Any:
    *numbers, device = rest
    device = tensors[0].device if tensors else device or torch.device("cpu")
    return [
        _empty(each, device) for each in program_named(name).outputs(_inputs(tensors, *numbers))
    ]


def _empty(output: Output, device: torch.device) -> torch.Tensor:
    ranks = output.stride_order or range(len(output.shape), 0, -1)
    order = sorted(range(len(ranks)), key=lambda axis: -ranks[axis])
    dtype = getattr(torch, output.dtype.value)
    return torch.empty_permuted(list(output.shape), order, dtype=dtype, device=device)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    name, tensors, *ctx.numbers, _ = inputs
    ctx.program = program_named(name)
    ctx.wanted = [tensor.requires_grad for tensor in tensors]
    ctx.save_for_backward(*tensors, *(output[number] for number in ctx.program.saved()))
    ctx.others = [
        [None] * len(each) if isinstance(each, list) and not each else None for each in inputs[2:]
    ]


def _backward(ctx: Any, given: list[Any]) -> tuple[Any, ...]:
    kept, count = list(ctx.saved_tensors), len(ctx.wanted)
    given = [each for number, each in enumerate(given) if number not in ctx.program.saved()]
    places = [number for number, kind in enumerate(ctx.numbers[-1]) if kind == "t"]
    wanted = tuple(itertools.compress(places, ctx.wanted))
    try:
        found = ctx.program.backward(
            _inputs(kept[:count], *ctx.numbers), wanted, kept[count:], given
        )
    except DefinitionError as error:
        # The error waits for a backward pass that runs, since compiling traces one that may not.
        zero = torch.ops.fuser.refuse_gradients(str(error), [g for g in given if g is not None])
        found = [zero.to(t.dtype).expand(t.shape) for t in itertools.compress(kept, ctx.wanted)]
    rest = iter(found)
    return None, [next(rest) if is_wanted else None for is_wanted in ctx.wanted], *ctx.others


def _refuse(cause: str, given: list[torch.Tensor]) -> torch.Tensor:
    autograd.refuse(cause, given)
    return _zero(cause, given)


def _zero(_: str, given: list[torch.Tensor]) -> torch.Tensor:
    return given[0].new_zeros((), dtype=torch.float32)


for _name, _tags in (
    ("fuser::run", []),
    ("fuser::run_random", [torch.Tag.nondeterministic_seeded]),
):
    torch.library.define(_name, _SCHEMA, tags=[*_tags, torch.Tag.needs_exact_strides])
    torch.library.impl(_name, "default", _run)
    torch.library.register_fake(_name, _fake)
    torch.library.register_autograd(_name, _backward, setup_context=_remember)
torch.library.define(
    "fuser::refuse_gradients",
    "(str where, Tensor[] gradients) -> Tensor",
    tags=[torch.Tag.cudagraph_unsafe],
)
torch.library.impl("fuser::refuse_gradients", "default", _refuse)
torch.library.register_fake("fuser::refuse_gradients", _zero)


_SYMBOLIC: dict[str, Callable[..., Any]] = {
    **INTEGER_ARITHMETIC,
    "minimum": torch.sym_min,
    "maximum": torch.sym_max,
    "logical_not": torch.sym_not,
}


def evaluator(inputs: Sequence[Any]) -> Callable[[Scalar], Any]:
    """Gives a function from a scalar of the IR to its value. Integers stay symbolic if they are."""
    values: dict[Scalar, Any] = {}

    def value_of(scalar: Scalar) -> Any:
        match scalar:
            case Constant():
                return scalar.value
            case Size():
                return inputs[scalar.position].shape[scalar.axis]
            case Stride():
                return inputs[scalar.position].stride(scalar.axis)
            case ScalarInput():
                return inputs[scalar.position]
        assert isinstance(scalar, ScalarOp)
        operands = [values[each] for each in scalar.operands]
        is_whole = all(each.dtype in (DataType.Int, DataType.Bool) for each in scalar.operands)
        if is_whole and scalar.op in _SYMBOLIC:
            return _SYMBOLIC[scalar.op](*operands)
        return evaluate_scalars.compute(scalar, [*map(guard_scalar, operands)])

    def evaluate(scalar: Scalar) -> Any:
        for node in postorder([scalar], lambda s: [o for o in operands_of(s) if o not in values]):
            values[node] = value_of(node)
        return values[scalar]

    return evaluate
