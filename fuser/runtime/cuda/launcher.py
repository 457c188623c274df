"""Finds the plan that serves a call on a GPU, and remembers the call for others like it."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from fuser.arguments import Argument, TensorInfo
from fuser.errors import InputError
from fuser.plan import Plan
from fuser.runtime import locks
from fuser.runtime.cuda import frameworks
from fuser.runtime.cuda.calls import Call
from fuser.runtime.cuda.frameworks import Framework
from fuser.runtime.inputs import flatten
from fuser.runtime.registers import NUMBER_LEAVES, Program, is_leaf
from fuser.targets import Gpu

_REMEMBERED_CALLS = 1024
_NUMBERS = (bool, int, float, complex)


def serves(
    plan: Plan, arguments: Sequence[Argument], program: Program | None = None
) -> list[Any] | None:
    """The registers, if the guards hold for arguments that fit the fusion."""
    registers = (program or Program(plan.program))(arguments)
    return registers if all(registers[guard] for guard in plan.guards) else None


class GpuLauncher:
    """`check` refuses inputs that do not fit the fusion, and `find_plan` compiles it."""

    def __init__(
        self,
        check: Callable[[Sequence[object]], tuple[Argument, ...]],
        find_plan: Callable[[Gpu, tuple[Argument, ...]], Plan],
        framework_of: Callable[[type], Framework | None] = frameworks.framework_of,
        without_arrays: Callable[[], Framework] = frameworks.framework_without_arrays,
    ) -> None:
        self._check, self._find_plan = check, find_plan
        self._framework_of, self._without_arrays = framework_of, without_arrays
        self._frameworks: dict[type, Framework | None] = {}
        self._plans: list[tuple[Gpu, Plan, Program]] = []
        self._calls: dict[Hashable, Call] = {}
        # The numbers that every plan only passes on, with the range that each must lie in.
        self._passed_on: dict[int, tuple[float, float]] = {}
        self._compares_addresses = False

    def __call__(self, inputs: Sequence[Any], device: object = None) -> list[Any]:
        flat = flatten(inputs)
        key = self._key(flat, device)
        call = self._calls.get(key)
        if call is None:
            with locks.exclusive(self):
                call = self._prepare(flat, device)
        if call.framework.current_index() == call.index:
            return call.run(flat)
        with call.framework.on(call.index):
            return call.run(flat)

    def _key(self, inputs: list[Any], device: object) -> Hashable:
        """None for a call that cannot be remembered."""
        key: list[object] = [device]
        for position, value in enumerate(inputs):
            if isinstance(value, np.generic) and value.dtype.kind in "biufc":
                value = inputs[position] = value.item()
            kind = type(value)
            if kind in _NUMBERS:
                low, high = self._passed_on.get(position, (1, 0))
                # The text tells 0.0 from -0.0, and 1 from True.
                key.append(kind if low <= value.real <= high else repr(value))
                continue
            if kind not in self._frameworks:
                self._frameworks[kind] = self._framework_of(kind)
            framework = self._frameworks[kind]
            if framework is None or (signature := framework.signature(value)) is None:
                return None
            key.append(signature)
            if self._compares_addresses:
                key.append(framework.address(value))
        return tuple(key)

    def _prepare(self, inputs: list[Any], device: object) -> Call:
        """Replaces each input that kernels cannot read with a copy."""
        framework, index = self._place(inputs, device)
        given, described = list(inputs), list(inputs)
        for position, value in enumerate(given):
            if isinstance(value, TensorInfo):
                raise InputError("A call needs arrays. A description of one can only be inspected.")
            if self._framework_of(type(value)):
                inputs[position] = framework.plain(value, position)
                described[position] = framework.describe(inputs[position])
                if described[position] is None:
                    raise frameworks.unknown_dtype(value, position)
        arguments = self._check([[value] for value in described])
        plan, registers = self._plan(framework.device(index).target, arguments)
        tensors = {n: a for n, a in enumerate(arguments) if isinstance(a, TensorInfo)}
        for position, info in tensors.items():
            if plan.parameters[position].written:
                _check_writable(position, info, is_copy=inputs[position] is not given[position])
        empty = {position for position, info in tensors.items() if 0 in info.shape}
        with framework.on(index):
            call = Call(plan, registers, framework, index, empty)
        if len(self._calls) >= _REMEMBERED_CALLS:
            self._calls.clear()
        is_plain = all(ours is theirs for ours, theirs in zip(inputs, given, strict=True))
        # With no arrays, the device may be whichever is current.
        if is_plain and tensors and (key := self._key(inputs, device)):
            self._calls[key] = call
        return call

    def _place(self, inputs: list[Any], device: object) -> tuple[Framework, int]:
        """The library and the GPU that all the arrays share."""
        first: tuple[Framework, int] | None = None
        places: dict[str, str] = {}
        for position, value in enumerate(inputs):
            if framework := self._framework_of(type(value)):
                index = framework.index_of(value)
                first = first or (framework, index)
                place = f"a {framework.name} on {f'cuda:{index}' if index >= 0 else value.device}"
                places.setdefault(place, f"argument {position} is {place}")
            elif isinstance(value, np.ndarray):
                places.setdefault("NumPy", f"argument {position} is a NumPy array")
        if len(places) > 1:
            raise InputError(
                f"A call's arrays must be of one kind and on one device, but "
                f"{' and '.join(places.values())}."
            )
        named = re.fullmatch(r"(?:cuda|cuda:(\d+)|(\d+))", str(device))
        number = named and (named[1] or named[2])
        if first is None and not places and named:
            framework = self._without_arrays()
            return framework, int(number) if number else framework.current_index()
        agrees = device is None or (named and first and number in (None, str(first[1])))
        if first is None or first[1] < 0 or not agrees:
            raise InputError(f"The device is {device!r}, but {', '.join(places.values())}.")
        return first

    def _plan(self, target: Gpu, arguments: tuple[Argument, ...]) -> tuple[Plan, list[Any]]:
        for known, plan, program in self._plans:
            if known == target and (registers := serves(plan, arguments, program)) is not None:
                return plan, registers
        plan = self._find_plan(target, arguments)
        ranges = _passed_on(plan)
        kept = ranges.keys() & self._passed_on.keys() if self._plans else ranges.keys()
        self._calls.clear()
        self._passed_on = {position: ranges[position] for position in kept}
        self._compares_addresses |= any(op in ("overlap", "misalignment") for op, _ in plan.program)
        program = Program(plan.program)
        self._plans.append((target, plan, program))
        return plan, program(arguments)


def _passed_on(plan: Plan) -> dict[int, tuple[float, float]]:
    """The numbers that decide nothing: they are at most the operands of steps."""
    used = {int(o) for op, operands in plan.program if not is_leaf(op) for o in operands}
    used.update(plan.guards, *((check.condition, *check.values) for check in plan.checks))
    used.update(*((*buffer.shape, *buffer.strides, buffer.offset) for buffer in plan.buffers))
    used.update(getattr(step, name, -1) for step in plan.steps for name in ("when", "tasks"))
    leaves = (plan.program[register] for register in used if register >= 0)
    deciding = {operands[0] for op, operands in leaves if op in NUMBER_LEAVES}
    ranges: dict[int, tuple[float, float]] = {}
    for position, parameter in enumerate(plan.parameters):
        if parameter.rank is None and position not in deciding:
            limits = np.iinfo(parameter.dtype.numpy) if parameter.dtype.is_integer else None
            ranges[position] = (limits.min, limits.max) if limits else (-np.inf, np.inf)
    return ranges


def _check_writable(position: int, info: TensorInfo, is_copy: bool) -> None:
    axes = sorted(
        (abs(stride), size) for size, stride in zip(info.shape, info.strides, strict=True)
    )
    reach, overlaps = 0, False
    for stride, size in axes:
        overlaps |= size > 1 and stride <= reach
        reach += (size - 1) * stride
    if is_copy or (overlaps and 0 not in info.shape):
        problem = "it cannot be used in place" if is_copy else "its strides let elements overlap"
        raise InputError(
            f"The fusion writes to argument {position}, but {problem}. Pass a plain copy."
        )
