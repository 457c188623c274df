"""Chooses and compiles the plans of one fusion, and sorts them under their keys."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fuser import settings
from fuser.analysis.layout import dense_order
from fuser.arguments import Argument, TensorInfo
from fuser.errors import DefinitionError, FuserError
from fuser.executable import check_arguments
from fuser.frontends.dsl.definition import FusionDefinition, fusion_of, with_random_state
from fuser.frontends.jit import standalone
from fuser.frontends.jit.function import Jitted
from fuser.ir import sizes
from fuser.ir.domains import Domain, IterDomain
from fuser.ir.nodes import Call, Fusion, Pointwise, Result, TensorView
from fuser.ir.rewrite import unused_names
from fuser.ir.scalars import variables_of
from fuser.pipeline import Compilation, compile_fusion
from fuser.plan import Plan, Register
from fuser.planning.planner import guard_reasons
from fuser.runtime.custom import registry
from fuser.runtime.loading.binding import bind
from fuser.runtime.process import locks
from fuser.segmentation.segments import Segment
from fuser.targets import Gpu, Target
from fuser.tools.common.arrays import describe_one, describe_shapes

# The sizes and numbers of a made-up call decide only which axes stretch.
_SIZE, _NUMBER = 12, 2

Promises = Sequence[tuple[int, bool | None]]


@dataclass(frozen=True)
class Variant:
    plan: Plan
    # What each guard stands for, in words.
    reasons: Mapping[Register, str]
    # The guards that say which axes stretch. The checks rely on these, and on no others.
    stretching: tuple[Register, ...]


@dataclass(frozen=True)
class Exported:
    """A fusion, compiled for one instruction set."""

    fusion: Fusion
    random_draws: int
    variants: tuple[Variant, ...]
    # For each key, or None for the fallback, the variants to try in turn.
    kernels: dict[str | None, list[int]]

    def without_folders(self, text: str) -> str:
        """A bundle names the user's lines, but not where on their machine the files are."""
        for path in sorted({tensor.where.path for tensor in self.fusion.tensors()}):
            text = text.replace(path, os.path.basename(path))
        return text


class _Program(NamedTuple):
    fusion: Fusion
    promises: Mapping[int, Promises]
    random_draws: int
    # The inputs of each example.
    calls: list[list[Any]]


def _of_definition(fd: FusionDefinition, examples: Sequence[Sequence[Any]]) -> _Program:
    calls = [with_random_state(fd, describe_shapes(inputs), draw=False) for inputs in examples]
    return _Program(fusion_of(fd), fd._promises, fd._recording.builder.random_draws, calls)


def _of_function(name: str, function: Jitted, examples: Sequence[Sequence[Any]]) -> _Program:
    if not examples:
        raise FuserError(
            f"Cannot export {name!r} without its dtypes and ranks. Give the arguments of a call, "
            f"as in examples={{{name!r}: [[x, 0.5]]}}."
        )
    calls = [[describe_one(value) for value in args] for args in examples]
    try:
        fusion = standalone.fusion_of(function.plain, calls[0])
    except DefinitionError as error:
        raise FuserError(f"Cannot export {name!r}, which does not compile whole: {error}") from None
    tensors = {n: x for n, x in enumerate(fusion.inputs) if isinstance(x, TensorView)}
    promises = {n: [(axis, False) for axis in range(x.ndim)] for n, x in tensors.items()}
    return _Program(fusion, promises, 0, [[*filter(standalone.is_input, args)] for args in calls])


def compile_variants(
    name: str, source: FusionDefinition | Jitted, examples: Sequence[Sequence[Any]], target: Target
) -> Exported:
    original, promises, random_draws, given = (
        _of_function(name, source, examples)
        if isinstance(source, Jitted)
        else _of_definition(source, examples)
    )
    if not original.results and not original.writes:
        raise FuserError(f"Cannot export {name!r}: it has no output.")
    fusion = _with_own_outputs(original)
    calls = [_made_up(fusion, promises), *(check_arguments(fusion, each) for each in given)]
    is_gpu = isinstance(target, Gpu)
    variants: list[Variant] = []
    stages: dict[str, Fusion] = {}

    def compiled(arguments: Sequence[Argument], general: bool) -> Compilation:
        made_up = arguments is calls[0]
        with locks.no_fork:
            options, observe = settings.options(), stages.__setitem__
            return compile_fusion(
                fusion,
                arguments,
                target,
                options,
                observe,
                made_up=made_up,
                general=general,
                waves=False,
            )

    def add(made: Compilation, arguments: Sequence[Argument] | None) -> int:
        _refuse_open_shapes(name, made.fusion)
        _refuse_python(name, made, "cuda" if is_gpu else "c")
        plan = bind(made.plan, target, arguments, with_python=False)
        *_, optimized = stages.values()
        variant = Variant(plan, guard_reasons(made.fusion), tuple(guard_reasons(optimized)))
        if variant not in variants:
            variants.append(variant)
        return variants.index(variant)

    own: dict[str | None, list[int]] = {}
    for arguments in calls:
        made = compiled(arguments, general=False)
        own.setdefault(_key(made), []).append(add(made, arguments))

    # If the checks admit one layout only, a plan for any strides serves only a GPU's long indices.
    promised = all(promise is not False for each in promises.values() for _, promise in each)
    general: dict[object, int] = {}
    for arguments in calls if fusion.writes or fusion.flow or is_gpu or not promised else ():
        made = compiled(arguments, general=True)
        if (guards := tuple(guard.condition for guard in made.fusion.guards)) not in general:
            try:
                general[guards] = add(made, None)
            except registry.NoKernelError:
                break  # a custom op has no fallback, and so neither has the fusion
    if general:
        own.setdefault(None, [])
    # An example's variant may be for some of the sizes that the made-up call's serves.
    for each in own.values():
        each.sort(key=lambda number: -len(variants[number].reasons))
    rest = list(general.values() or range(len(variants)))
    kernels = {key: list(dict.fromkeys(first + rest)) for key, first in own.items()}
    return Exported(original, random_draws, tuple(variants), kernels)


def _refuse_open_shapes(name: str, fusion: Fusion) -> None:
    for number, result in enumerate(fusion.results):
        if any(map(variables_of, result.tensor.shape)):
            raise FuserError(
                f"Cannot export {name!r}: output {number}, from {result.tensor.where}, has a shape "
                "that is known only after the run, but a bundle's caller allocates it before. "
                "Write it into a tensor of the largest size, and return its length too."
            )


def _refuse_python(name: str, made: Compilation, language: str) -> None:
    for tensor in (step.anchors[0].tensor for step in made.steps if isinstance(step, Segment)):
        if isinstance(tensor.op, Call) and not registry.entries(tensor.op.name, [language]):
            raise FuserError(
                f"Cannot export {name!r}: it calls {tensor.op.name} at {tensor.where}, which has "
                f"no {language.upper()} source for a bundle to hold. Keep that call outside the "
                f"fusion, or use a custom op with a handler for {language!r}."
            )


def _key(made: Compilation) -> str | None:
    tensors = [
        (value.dtype, dense_order(value.shape, made.storage.locations[value].layout))
        for value in made.fusion.inputs
        if isinstance(value, TensorView)
    ]
    has_key = tensors and all(order is not None for _, order in tensors)
    return registry.spell(tensors) if has_key else None


def _made_up(fusion: Fusion, promises: Mapping[int, Promises]) -> tuple[Argument, ...]:
    """Arguments that are laid out as the definition declares them."""
    arguments: list[Argument] = []
    for position, value in enumerate(fusion.inputs):
        if not isinstance(value, TensorView):
            arguments.append(value.dtype.numpy.type(_NUMBER).item())
            continue
        shape = [_SIZE if (fixed := sizes.known(size)) is None else fixed for size in value.shape]
        strides, packed = [0] * value.ndim, 1
        for axis, promise in reversed(promises[position]):
            if promise is not None:
                strides[axis], packed = packed, packed * shape[axis]
        arguments.append(TensorInfo(value.dtype, tuple(shape), tuple(strides)))
    return tuple(arguments)


def _with_own_outputs(fusion: Fusion) -> Fusion:
    """The caller gives each output memory, so none can be a view, an input or another output."""
    tensor_names, axis_names = unused_names(fusion)
    results: dict[TensorView, Result] = {}
    for result in fusion.results:
        x = result.tensor
        if x in results:
            axes = tuple(IterDomain(next(axis_names), a.extent, a.kind) for a in x.logical)
            domain, name = Domain(axes, (), axes), next(tensor_names)
            x = TensorView(name, x.dtype, domain, Pointwise("set"), (x,), x.where)
        results[x] = Result(x, result.stride_order or tuple(reversed(range(x.ndim))))
    return dataclasses.replace(fusion, results=tuple(results.values()))
