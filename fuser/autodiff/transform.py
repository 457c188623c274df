"""The transform as a whole: a fusion's backward, and the gradients that it asks for itself."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fuser.analysis.ranges import Ranges
from fuser.autodiff.activity import active_values
from fuser.autodiff.costs import NEVER, Prices
from fuser.autodiff.draft import Draft
from fuser.autodiff.emission import emit
from fuser.autodiff.rules import refuse_complex
from fuser.autodiff.steps import Bind, Step, as_flow, bodies, leaves, prune, steps_of
from fuser.autodiff.sweep import Sweep
from fuser.dtypes import DataType
from fuser.errors import NoDerivativeError, SourceLine
from fuser.ir import flow, library, nodes, sizes
from fuser.ir.builder import Builder
from fuser.ir.domains import AxisKind
from fuser.ir.nodes import Fusion, Result, TensorView, Value
from fuser.ir.rewrite import unused_scalar_name
from fuser.ir.scalars import Size, variables_of


class _Derived(NamedTuple):
    # What is to run in the place of some of the steps, and what is to follow them all.
    replaced: Mapping[Step, list[Step]]
    backward: list[Step]
    gradients: list[TensorView]


def _derive(
    b: Draft,
    fusion: Fusion,
    steps: Sequence[Step],
    wrt: Sequence[Value],
    seeds: Sequence[tuple[Value, Value]],
) -> _Derived:
    """`seeds` pairs each output with its gradient."""
    active = active_values(steps, wrt, [output for output, _ in seeds])
    sweep, line = Sweep(b, active, Ranges(fusion.flow), Prices()), b.line
    with b.listing() as backward:
        for output, gradient in seeds:
            b.line = output.where if isinstance(output, TensorView) else line
            refuse_complex(sweep, [output])
            sweep.add(output, b.fit(gradient, output))
        b.line = line
        sweep.run(steps)
        distinct = dict.fromkeys(wrt)
        found = dict(zip(distinct, sweep.take_last(distinct), strict=True))
        # Each is an array of its own, even where two are equal.
        gradients = [b.fresh(b.cast(found[value], value.dtype)) for value in wrt]
    return _Derived(sweep.replaced, prune(backward, gradients).steps, gradients)


def _spliced(steps: Sequence[Step], replaced: Mapping[Step, list[Step]]) -> list[Step]:
    found: list[Step] = []
    for step in steps:
        inside = [as_flow(_spliced(body, replaced)) for body in bodies(step)]
        if step in replaced:
            found += replaced[step]
        elif isinstance(step, flow.Loop):
            found.append(replace(step, body=inside[0]))
        elif isinstance(step, flow.Branch):
            found.append(replace(step, then=inside[0], otherwise=inside[1]))
        else:
            found.append(step)
    return found


def _requests(
    steps: Sequence[Step], earlier: list[Step]
) -> Iterator[tuple[TensorView, list[Step]]]:
    """Each result of a pullback, with the steps that are sure to have run before it."""
    for number, step in enumerate(steps):
        if isinstance(step, TensorView) and library.is_pullback(step):
            yield step, [*earlier, *steps[:number]]
        for body in bodies(step):
            yield from _requests(body, [*earlier, *steps[:number]])


def expand(fusion: Fusion) -> Fusion:
    """Put the ops that compute it in the place of each `library.pullback`, the earliest first."""
    while found := next(_requests(steps := steps_of(fusion), []), None):
        (first, earlier), b = found, Draft()
        results = [t for t in fusion.tensors() if library.is_pullback(t) and t.site == first.site]
        outputs, given, wrt = library.pullback_parts(first)
        numbers = [result.op.index for result in results if isinstance(result.op, nodes.Call)]
        b.line = first.where
        seeds = [*zip(outputs, given, strict=True)]
        derived = _derive(b, fusion, earlier, [wrt[number] for number in numbers], seeds)
        binds = map(Bind, results, derived.gradients)
        replaced: dict[Step, list[Step]] = {**derived.replaced, **{each: [] for each in results}}
        replaced[first] = [*derived.backward, *binds]
        fusion = emit(fusion, _spliced(steps, replaced))
    return fusion


def choose_saved(
    fusion: Fusion, wrt: Sequence[Value], outputs: Sequence[TensorView], hidden: int = 0
) -> list[TensorView]:
    """The tensors that are better kept for `backward` than computed again.

    That is not given the last `hidden` inputs.
    """
    b, steps, prices = Draft(), steps_of(fusion), Prices()
    b.line = SourceLine("<fuser>", 0)
    seeds = [(each, b.given(each.dtype, b.like(each.logical))) for each in outputs]
    derived = _derive(b, fusion, steps, wrt, seeds)
    returned = {result.tensor for result in fusion.results if result.stride_order is None}
    written, own = {write.tensor for write in fusion.writes}, set(fusion.tensors())
    missing = set(fusion.inputs[len(fusion.inputs) - hidden :])

    def storing(value: Value) -> float:
        if not isinstance(value, TensorView) or value not in own or value in written:
            return NEVER
        if isinstance(value.op, nodes.Input) or any(map(variables_of, value.shape)):
            return NEVER
        # A result is there anyway, but must be read.
        return prices.storing(value) // (8 if value in returned else 1)

    needs = prune(derived.backward, derived.gradients).needs
    forward = _spliced(steps, derived.replaced)
    saved = prices.cheapest(forward, needs, storing, lambda v: NEVER if v in missing else 0)
    if saved is None:
        raise NoDerivativeError(
            f"{outputs[0].where}: the gradient needs random numbers that cannot be drawn again. "
            "Give the random op an `rng_seed` and an `rng_offset`."
        )
    return sorted((v for v in saved if isinstance(v, TensorView)), key=lambda tensor: tensor.name)


def with_saved(fusion: Fusion, saved: Sequence[TensorView]) -> Fusion:
    """The same fusion, with these as its last results."""
    longer = replace(fusion, results=(*fusion.results, *map(Result, saved)), unused=())
    used = set(longer.tensors())
    return replace(longer, unused=tuple(tensor for tensor in fusion.unused if tensor not in used))


def backward(
    fusion: Fusion,
    wrt: Sequence[Value],
    outputs: Sequence[TensorView],
    saved: Sequence[TensorView] | None = None,
    hidden: int = 0,
    builder: Builder | None = None,
) -> Fusion:
    """From the inputs, the saved tensors and the outputs' gradients to the gradients of `wrt`.

    With no `saved` it runs the whole program, and fails wherever that does. It writes to no input.
    """
    b, steps, count = Draft(), steps_of(fusion), len(fusion.inputs) - hidden
    inputs = _Inputs(b, fusion, count)
    with b.listing() as reading:
        held = {each: inputs.add(each, "a saved tensor") for each in saved or ()}
        seeds = [(each, inputs.add(each, "the gradient of an output")) for each in outputs]
    derived = _derive(b, fusion, steps, wrt, seeds)
    forward = _spliced(steps, derived.replaced)
    if saved is not None:
        with b.listing() as again:
            b.add_and_visit(forward, held, lambda v: b.add(Bind(v, b.fit(held[v], v))))  # type: ignore[index]
        needed = prune([*again, *derived.backward], derived.gradients).steps
    else:
        needed = [*forward, *derived.backward]
    missing = set(fusion.inputs[count:])
    checks = tuple(c for c in fusion.checks if missing.isdisjoint(leaves([c.condition])))
    results = tuple(map(Result, derived.gradients))
    outline = Fusion(tuple(inputs.values), results, (), checks, input_lines=tuple(inputs.lines))
    return emit(outline, [*reading, *needed], builder)


class _Inputs:
    """A fusion's own, and more after them."""

    def __init__(self, b: Draft, fusion: Fusion, count: int) -> None:
        self._b = b
        self.values, self.lines = list(fusion.inputs[:count]), list(fusion.input_lines[:count])
        self._size_names = itertools.count(unused_scalar_name(fusion))

    def add(self, model: TensorView, role: str) -> TensorView:
        b, position, axes = self._b, len(self.values), []
        b.line = model.where
        for dim, axis in enumerate(model.logical):
            size = Size(DataType.Int, next(self._size_names), position, dim, None)
            is_fixed = sizes.known(axis.extent) is not None
            extent, kind = (axis.extent, axis.kind) if is_fixed else (size, AxisKind.ITERATION)
            axes.append(b.axis(extent, kind))
            if not variables_of(axis.extent):
                message = f"argument {position}, {role}, has size {{0}} on axis {dim}, not {{1}}."
                b.require(sizes.equal(size, axis.extent), message, size, axis.extent)
        self.values.append(tensor := replace(b.given(model.dtype, axes), op=nodes.Input(position)))
        self.lines.append(model.where)
        return tensor
