"""A plan worked out for one set of sizes, so that a call only allocates and launches."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fuser.errors import InputError
from fuser.plan import Launch, LibraryCall, Plan
from fuser.runtime.cuda.frameworks import Framework
from fuser.runtime.registers import NUMBER_LEAVES


@dataclass
class _Step:
    # For a launch. A library call has a `function` and `results` instead.
    kernel: Any = None
    shape: Any = None
    function: Callable[..., None] | None = None
    results: Sequence[int] = ()
    operands: list[Any] = field(default_factory=list)
    # The operands that change from call to call: (place, buffer, offset in bytes), and
    # (place, argument, how to read it).
    arrays: list[tuple[int, int, int]] = field(default_factory=list)
    numbers: list[tuple[int, int, Callable[[Any], int | float]]] = field(default_factory=list)
    allocated: list[tuple[int, Callable[[], Any]]] = field(default_factory=list)
    released: list[int] = field(default_factory=list)


class Call:
    """`empty` holds the positions of the arguments that have no elements."""

    def __init__(
        self,
        plan: Plan,
        registers: Sequence[Any],
        framework: Framework,
        index: int,
        empty: set[int],
    ) -> None:
        self.framework, self.index, self._device = framework, index, framework.device(index)
        self._plan, self._registers, self._empty = plan, registers, empty
        for check in plan.checks:
            if not registers[check.condition]:
                raise InputError(check.message.format(*self._each(check.values)))
        self._written = [n for n, parameter in enumerate(plan.parameters) if parameter.written]
        self._given = [(n, b.source) for n, b in enumerate(plan.buffers) if b.kind == "argument"]
        self._steps: list[_Step] = []
        self._device.enter(framework.stream(index))
        last_use: dict[int, _Step] = {}
        for planned in plan.steps:
            if isinstance(planned, LibraryCall) or (
                registers[planned.when] and registers[planned.tasks] > 0
            ):
                step = self._step(planned)
                used = [number for kind, number in planned.operands if kind == "buffer"]
                self._use(step, [*used, *step.results], last_use)
        # A result that no step touches is empty.
        self._last = _Step()
        self._use(self._last, plan.results, last_use)
        for number, step in last_use.items():
            step.released.append(number)

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        framework, device = self.framework, self._device
        device.raise_earlier_failure()
        stream, address = device.enter(framework.stream(self.index)), framework.address
        for position in self._written:
            framework.mark_written(inputs[position])
        arrays = {number: inputs[position] for number, position in self._given}
        for step in self._steps:
            for number, allocate in step.allocated:
                arrays[number] = allocate()
            operands = step.operands.copy()
            for place, position, read in step.numbers:
                operands[place] = read(inputs[position])
            if step.function:
                for place, number, _ in step.arrays:
                    operands[place] = self._array(number, arrays)
                step.function(operands, [self._array(number, arrays) for number in step.results])
            else:
                for place, number, offset in step.arrays:
                    operands[place] = address(arrays[number]) + offset
                device.launch(stream, step.shape, step.kernel, operands)
            for number in step.released:
                del arrays[number]
        for number, allocate in self._last.allocated:
            arrays[number] = allocate()
        for number in self._plan.results:
            if number not in arrays:
                arrays[number] = self._array(number, arrays)
        return [arrays[number] for number in self._plan.results]

    def _each(self, registers: Sequence[int]) -> tuple[Any, ...]:
        return tuple(self._registers[register] for register in registers)

    def _memory(self, number: int) -> int:
        buffer = self._plan.buffers[number]
        return buffer.source if buffer.kind == "view" else number

    def _array(self, number: int, arrays: dict[int, Any]) -> Any:
        buffer = self._plan.buffers[number]
        if buffer.kind != "view":
            return arrays[number]
        layout = (
            self._each(buffer.shape),
            self._each(buffer.strides),
            self._registers[buffer.offset],
        )
        return self.framework.view(arrays[buffer.source], buffer.dtype, *layout)

    def _use(self, step: _Step, numbers: Sequence[int], last_use: dict[int, _Step]) -> None:
        for number in map(self._memory, numbers):
            buffer = self._plan.buffers[number]
            if buffer.kind == "argument":
                continue
            if number not in last_use:
                shape, strides = self._each(buffer.shape), self._each(buffer.strides)
                size = math.prod(shape) * buffer.dtype.itemsize
                if min(shape, default=0) < 0 or size >= 2**63:
                    raise MemoryError("The size of an array overflows 64 bits.")
                allocate = self.framework.allocator(buffer.dtype, shape, strides, self.index)
                step.allocated.append((number, allocate))
            last_use[number] = step

    def _step(self, planned: Launch | LibraryCall) -> _Step:
        plan, device = self._plan, self._device
        step = _Step(operands=[None] * len(planned.operands))
        self._steps.append(step)
        for place, (kind, number) in enumerate(planned.operands):
            if kind == "register":
                op, operands = plan.program[number]
                step.operands[place] = self._registers[number]
                if op in NUMBER_LEAVES:
                    step.numbers.append((place, int(operands[0]), NUMBER_LEAVES[op]))
            elif isinstance(planned, LibraryCall):
                step.arrays.append((place, number, 0))
            elif self._is_empty(self._memory(number)):
                step.operands[place] = device.nowhere()
            else:
                buffer = plan.buffers[number]
                offset = self._registers[buffer.offset] if buffer.kind == "view" else 0
                step.arrays.append((place, self._memory(number), offset * buffer.dtype.itemsize))
        if isinstance(planned, LibraryCall):
            step.function = self.framework.function(planned, device.target)
            step.results = planned.results
            return step
        if planned.failures:
            step.operands += [device.failures().address, device.failures().base(planned.failures)]
        step.kernel = device.kernel(plan.sources[planned.source], planned.function)
        blocks, shared_bytes = self._each((planned.tasks, planned.scratch))
        cluster = 1 if planned.cluster is None else self._registers[planned.cluster]
        step.shape = device.configuration(blocks, self._each(planned.block), shared_bytes, cluster)
        return step

    def _is_empty(self, number: int) -> bool:
        buffer = self._plan.buffers[number]
        if buffer.kind == "argument":
            return buffer.source in self._empty
        return 0 in self._each(buffer.shape)
