"""A fusion that can be called: a launcher, fed by the disk cache and the compiler."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fuser import settings
from fuser.arguments import Argument, TensorInfo
from fuser.dtypes import Category, DataType
from fuser.errors import FuserError, InputError, InternalError, SourceLine
from fuser.graphs import postorder
from fuser.ir.fingerprint import fingerprint
from fuser.ir.nodes import Fusion, Input, TensorView, View
from fuser.ir.printer import op_name
from fuser.plan import Plan
from fuser.runtime import profiling
from fuser.runtime._native import Launcher, Variant
from fuser.runtime.arrays import autograd, torch_tensors
from fuser.runtime.arrays.inputs import as_plain, describe, describe_each, flatten, wrong_count
from fuser.runtime.building import plan_json
from fuser.runtime.building.cache import Cache, make_key
from fuser.runtime.building.head_starts import HeadStarts
from fuser.runtime.building.toolchain import Toolchain, find_toolchain
from fuser.runtime.cuda.frameworks import Place, find_place
from fuser.runtime.loading import loader
from fuser.runtime.loading.binding import bind
from fuser.runtime.process import collector, locks
from fuser.runtime.process.interruptions import is_users
from fuser.targets import Target
from fuser.tuning.job import Job
from fuser.tuning.records import Tuning, Winner
from fuser.tuning.tuner import Tuner

__all__ = ["Executable", "LoadedPlan", "check_arguments", "describe", "observers"]

_NAMED_OPS = 8

# Each is called with every new `Executable`, and may wrap its `launch`.
observers: list[Callable[[Executable], None]] = []


@dataclass(frozen=True)
class LoadedPlan:
    plan: Plan
    # The arguments of the call that it was first needed for.
    arguments: tuple[Argument, ...]
    variant: Variant
    # What runs it.
    machine: Toolchain | Place
    # The search that found it, unless it is the automatic plan.
    winner: Winner | None = None

    @property
    def target(self) -> Target:
        return _target_of(self.machine)


class TraceableLauncher(Launcher):
    """Calls go straight to the extension. `__call__` is for Dynamo, which cannot trace that."""

    under_dynamo: Callable[[Sequence[object], object], list[Any]] | None = None

    def __call__(self, inputs: Sequence[object], /, device: object = None) -> list[Any]:
        return super().__call__(inputs, device)

    def _traced(self, inputs: Sequence[object], /, device: object = None) -> list[Any]:
        if self.under_dynamo is None:
            return self.directly(inputs, device, None)  # which breaks the graph
        return self.under_dynamo(inputs, device)

    __call__._torchdynamo_inline = _traced  # type: ignore[attr-defined]


class Executable:
    """`launch(inputs, device=None)` runs the fusion and gives a list of its results.

    `repro` writes a script that makes a call, for the message of an `InternalError`. A caller that
    deals with autograd and tracing itself passes `is_watched=False`. With a `tuner`, each size
    class has variants of its own.
    """

    def __init__(
        self,
        fusion: Fusion,
        repro: Callable[[Sequence[Argument]], str] | None = None,
        is_watched: bool = True,
        tuner: Tuner | None = None,
    ) -> None:
        self.fusion, self._is_watched, self.tuner = fusion, is_watched, tuner
        self.launcher = TraceableLauncher(
            self._add_variant, self._explain, self._detour, is_watched
        )
        # Makes the call as an op of torch's, for tensors that are being traced.
        self.as_op: Callable[[list[Any], object], list[Any]] | None = None
        self.launch: Callable[..., list[Any]] = self.launcher
        self.variants: list[LoadedPlan] = []
        self._repro = repro
        self._fingerprint: str | None = None
        self._derivatives: dict[tuple[int, ...], tuple[autograd.Pullable, Executable | None]] = {}
        for observer in observers:
            observer(self)

    def prepare(self, inputs: Sequence[object]) -> None:
        """Compile for arguments like these, without running or reading them."""
        self._add_variant(tuple(inputs))

    def serving(self, inputs: Sequence[object], place: Place | None = None) -> LoadedPlan | None:
        """The variant that a call on these inputs would run, if it is loaded."""
        place = place or find_place(flatten(inputs))
        for each in self.variants:
            is_here = each.machine is place if place else isinstance(each.machine, Toolchain)
            if is_here and each.variant.serves(inputs):
                return each
        return None

    def tune(self, inputs: Sequence[object], device: object, seconds: float | None) -> Tuning:
        """Have its tuner search for flat inputs. Variants that are loaded stay as they are."""
        assert self.tuner
        arguments, place = self._arguments(inputs), find_place(inputs, device)
        machine, load = place or find_toolchain(), functools.partial(_load, inputs, place)
        with self._reporting_bugs(arguments):
            plan, _ = self._find_plan(_target_of(machine), arguments, load, None)
            try:
                tuning = self.tuner.search(self._job(inputs, arguments, machine, plan), seconds)
            except InputError as error:
                self._explain(error, inputs)
                raise
        self._add_variant(tuple(inputs), place)
        return tuning

    def _job(
        self,
        inputs: Sequence[object],
        arguments: tuple[Argument, ...],
        machine: Toolchain | Place,
        default: Plan,
    ) -> Job:
        target, title = _target_of(machine), self.title.removeprefix("fuser: ")
        return Job(self.fusion, tuple(inputs), arguments, machine, target, default, title)

    def _arguments(self, inputs: Sequence[object]) -> tuple[Argument, ...]:
        # The inputs are flat already, so any list that is left is a mistake.
        arguments = check_arguments(self.fusion, [[value] for value in inputs])
        if any(isinstance(value, TensorInfo) for value in inputs):
            raise InputError("A call needs arrays. A description of one can only be inspected.")
        return arguments

    def _add_variant(self, inputs: tuple[object, ...], place: Place | None = None) -> None:
        place = place or find_place(inputs)
        arguments, load = self._arguments(inputs), functools.partial(_load, inputs, place)
        with locks.exclusive(self), self._reporting_bugs(arguments):
            # Another thread got here first, or these sizes pick routines that are not built yet.
            if known := self.serving(inputs, place):
                if isinstance(known.machine, Toolchain):
                    loader.link(known.variant, known.plan, known.machine, inputs)
                return
            machine = place or find_toolchain()
            target, winner = _target_of(machine), None
            with contextlib.ExitStack() as stack:
                ahead = None
                if isinstance(machine, Toolchain) and not self.tuner:
                    ahead = stack.enter_context(HeadStarts(machine))
                plan, variant = self._find_plan(target, arguments, load, ahead)
                if self.tuner:
                    plan, winner = self.tuner.plan_for(self._job(inputs, arguments, machine, plan))
                    variant = loader.load(plan, place)
                if (bound := bind(plan, target, arguments)) != plan:
                    plan, variant = bound, loader.load(bound, place)
                if isinstance(machine, Toolchain):
                    loader.link(variant, plan, machine, inputs, ahead.take if ahead else None)
                else:
                    machine.link(variant, plan)
            self.variants.append(LoadedPlan(plan, arguments, variant, machine, winner))
            self.launcher.add(variant)

    @functools.cached_property
    def written(self) -> list[int]:
        """The positions of the arguments that a call writes to."""
        bases = postorder((write.target for write in self.fusion.writes), lambda t: t.producers)
        return sorted(tensor.op.position for tensor in bases if isinstance(tensor.op, Input))

    @functools.cached_property
    def where(self) -> SourceLine:
        """The user's line of its last op."""
        tensors = self.fusion.tensors()
        return max(tensors, key=lambda tensor: tensor.name).where

    @functools.cached_property
    def op_names(self) -> str:
        tensors = sorted(self.fusion.tensors(), key=lambda tensor: tensor.name)
        ops = dict.fromkeys(op_name(t) for t in tensors if not isinstance(t.op, Input | View))
        names = [
            name for name in ops if name not in ("cast", "set", "stop_gradient", "expand")
        ] or ["copy"]
        return ", ".join(names[:_NAMED_OPS] + ["..."] * (len(names) > _NAMED_OPS))

    @functools.cached_property
    def title(self) -> str:
        """What profilers call it."""
        return f"fuser: {self.op_names} ({os.path.basename(self.where.path)}:{self.where.line})"

    def _detour(self, inputs: Sequence[object], device: object, targets: Any) -> list[Any]:
        flat = flatten(inputs)
        if self.as_op and torch_tensors.is_traced(flat):
            return self.as_op(flat, device)
        run = functools.partial(self.launcher.directly, inputs, device, targets)
        with profiling.named(lambda: self.title):
            if not self._is_watched or not (wanted := autograd.wanted(flat, self.where)):
                return run()
            targets_of = [write.target for write in self.fusion.writes]
            if (
                targets
                or len(targets_of) > len(self.written)
                or any(t.operands for t in targets_of)
            ):
                cause = f"{self.where}: the call writes to a part of an argument."
                return autograd.run_without(run, flat, self.written, cause)
            check_arguments(self.fusion, [[value] for value in flat])
            derivative, forward = self._derivative(wanted)

            def launch(values: list[Any]) -> list[Any]:
                return forward.launcher.directly(values, device, None)

            count = len(self.fusion.results)
            return autograd.run_with(derivative, launch, flat, wanted, self.written, count)

    def _derivative(self, wanted: tuple[int, ...]) -> tuple[autograd.Pullable, Executable]:
        """By the inputs at these positions, and what runs its forward pass."""
        if wanted not in self._derivatives:
            fusion, make = self.fusion, functools.partial(Executable, tuner=self.tuner)
            stored = {write.target: write.tensor for write in fusion.writes}
            outputs = [result.tensor for result in fusion.results]
            outputs += [
                stored[x] for x in fusion.inputs if isinstance(x, TensorView) and x in stored
            ]
            with locks.no_fork, collector.paused():
                from fuser.autodiff.derivative import Derivative

                wrt = [fusion.inputs[position] for position in wanted]
                derivative = Derivative(fusion, wrt, outputs, lambda each: make(each).launch)
            is_same = len(derivative.forward.results) == len(fusion.results)
            self._derivatives[wanted] = (
                derivative,
                None if is_same else make(derivative.forward),
            )
        found, forward = self._derivatives[wanted]
        return found, forward or self

    def _explain(self, error: Exception, inputs: Sequence[object]) -> None:
        if self.fusion.lookups:
            with locks.no_fork:
                from fuser.ir.bad_indices import explain
            error.args = (explain(str(error), self.fusion, [*map(as_plain, flatten(inputs))]),)

    def _find_plan(
        self,
        target: Target,
        arguments: tuple[Argument, ...],
        load: Callable[[Plan], Variant | None],
        ahead: HeadStarts | None,
    ) -> tuple[Plan, Variant]:
        """From the cache or the compiler. `load` gives None for a plan that does not serve."""
        cache, options = Cache.current(), settings.options()
        if self._fingerprint is None:
            with locks.no_fork, collector.paused():
                self._fingerprint = make_key(fingerprint(self.fusion))
        switches = dataclasses.asdict(options) | {
            "disabled_passes": sorted(options.disabled_passes)
        }
        key = make_key(self._fingerprint, dataclasses.astuple(target), switches)
        folder = f"plans/{key}"
        if found := _find_cached(cache, folder, load):
            return found
        with cache.locked(key):
            if found := _find_cached(cache, folder, load):
                return found
            # The pipeline imports as it goes, and its interned nodes are shared by all threads.
            with locks.no_fork, collector.paused():
                from fuser.pipeline import compile_fusion

                plan = compile_fusion(self.fusion, arguments, target, options, compiler=ahead).plan
            loaded = load(plan)
            if loaded is None:
                raise InternalError("A new plan does not serve the call that it was compiled for.")
            text = plan_json.dumps(plan)
            cache.write(f"{folder}/{make_key(text.decode())}", text)
        return plan, loaded

    @contextlib.contextmanager
    def _reporting_bugs(self, arguments: tuple[Argument, ...]) -> Iterator[None]:
        try:
            yield
        except InternalError as error:
            raise self._bug(str(error), arguments) from error
        except (FuserError, MemoryError):
            raise
        except Exception as error:
            if is_users(error):
                raise
            raise self._bug(f"{type(error).__name__}: {error}", arguments) from error

    def _bug(self, cause: str, arguments: tuple[Argument, ...]) -> InternalError:
        message = f"{cause}\nThis is a bug in fuser."
        if self._repro:
            message += f" This script reproduces it:\n\n{self._repro(arguments)}"
        return InternalError(message)


def _target_of(machine: Toolchain | Place) -> Target:
    return machine.cpu if isinstance(machine, Toolchain) else machine.device.target


def _load(inputs: Sequence[object], place: Place | None, plan: Plan) -> Variant | None:
    variant = loader.load(plan, place)
    return variant if variant.serves(inputs) else None


def _find_cached(
    cache: Cache, folder: str, load: Callable[[Plan], Variant | None]
) -> tuple[Plan, Variant] | None:
    for name in cache.names(folder):
        if text := cache.read(name):
            plan = plan_json.loads(text)
            if (loaded := load(plan)) is not None:
                return plan, loaded
    return None


def check_arguments(fusion: Fusion, inputs: Sequence[object]) -> tuple[Argument, ...]:
    """Describe the inputs, and raise unless their count, kinds, dtypes and ranks fit."""
    described = describe_each(inputs)
    if len(described) != len(fusion.inputs):
        raise InputError(_count_message(fusion, len(described)))
    arguments = []
    for position, (value, argument) in enumerate(zip(fusion.inputs, described, strict=True)):
        if isinstance(value, TensorView):
            wanted = _tensor_words(value.dtype, value.ndim)
            fits = isinstance(argument, TensorInfo) and (
                (argument.dtype, len(argument.shape)) == (value.dtype, value.ndim)
            )
        else:
            wanted = f"a number that {value.dtype.value} can hold"
            fits = not isinstance(argument, TensorInfo | str) and _holds(value.dtype, argument)
        if isinstance(argument, str) or not fits:
            where = fusion.input_lines[position]
            raise InputError(
                f"Argument {position} is {_words(argument)}, but {where} defines it as {wanted}."
            )
        arguments.append(argument)
    return tuple(arguments)


def _holds(dtype: DataType, number: complex) -> bool:
    if isinstance(number, bool):
        return True
    if isinstance(number, int) and dtype.is_integer:
        return np.iinfo(dtype.numpy).min <= number <= np.iinfo(dtype.numpy).max
    return dtype.category >= (Category.COMPLEX if isinstance(number, complex) else Category.FLOAT)


def _count_message(fusion: Fusion, given: int) -> str:
    count = len(fusion.inputs)
    message = wrong_count(count, given)
    if given < count:
        message += f" The first one missing is defined at {fusion.input_lines[given]}."
    return message


def _tensor_words(dtype: DataType, rank: int) -> str:
    return f"a tensor of dtype {dtype.value} and rank {rank}"


def _words(argument: Argument | str) -> str:
    if isinstance(argument, TensorInfo):
        return _tensor_words(argument.dtype, len(argument.shape))
    if isinstance(argument, str):
        return argument
    return f"the {type(argument).__name__} {argument}"
