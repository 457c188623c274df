"""Gives each call in a plan its kernel. A handler's source turns the call into a launch.

This happens after the cache of plans, so handlers run in every process, and the text that they
give is the only key of its compiled code.
"""

from __future__ import annotations

import dataclasses
import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fuser.arguments import Argument
from fuser.errors import DefinitionError
from fuser.plan import (
    Array,
    Instruction,
    Launch,
    LibraryCall,
    Operand,
    Plan,
    Register,
    Source,
    Step,
)
from fuser.runtime.custom import library, registry, source
from fuser.runtime.custom.context import Attributes, Buffer, Number, blaming, describe_device
from fuser.runtime.custom.sizes import Size
from fuser.runtime.loading import loader
from fuser.targets import Cpu, Target

# In picoseconds: a guess at the time that a kernel takes for each element that it is given.
_WORK_PER_ELEMENT = 500
_DEFAULT_BLOCK = 256


def bind(
    plan: Plan,
    target: Target,
    arguments: Sequence[Argument] | None = None,
    with_python: bool = True,
) -> Plan:
    """`arguments` are those of the call that needs the plan, if there is one."""
    if not any(isinstance(step, LibraryCall) for step in plan.steps):
        return plan
    language = "c" if isinstance(target, Cpu) else "cuda"
    targets = [language, "python"] if with_python else [language]
    program, guards, sources = _Program(plan.program), list(plan.guards), list(plan.sources)
    steps: list[Step] = []
    for step in plan.steps:
        if not isinstance(step, LibraryCall):
            steps.append(step)
            continue
        entry = library.find(step, targets)
        if entry is None and arguments is not None:
            entry = _find_by_sizes(plan, step, targets, program, arguments, guards)
        if entry is None:
            raise library.no_kernel(step, language)
        if entry.target == "python":
            key = None if entry.key is None else registry.spell(entry.key)
            steps.append(dataclasses.replace(step, key=key))
            continue
        with blaming(f"{step.where}: {step.name}"):
            context = SourceContext(plan, step, target, program, entry.handler)
            kernel = entry.handler(context)
            context.attrs.check_spelling()
            if not isinstance(kernel, _Kernel):
                raise DefinitionError(f"the handler must return ctx.kernel(...), not {kernel!r}.")
        if kernel.source not in sources:
            sources.append(kernel.source)
        steps.append(dataclasses.replace(kernel.launch, source=sources.index(kernel.source)))
    return dataclasses.replace(
        plan,
        program=tuple(program.instructions),
        guards=tuple(guards),
        steps=tuple(steps),
        sources=tuple(sources),
    )


def _find_by_sizes(
    plan: Plan,
    step: LibraryCall,
    targets: Sequence[str],
    program: _Program,
    arguments: Sequence[Argument],
    guards: list[Register],
) -> registry.Entry | None:
    """An axis of size 1 or an empty array fits more keys than the plan's layout says."""
    tensors = library.tensor_operands(step)
    for entry in registry.entries(step.name, targets):
        key = entry.key or ()
        if [(k.dtype, len(k.order)) for k in key] == [(t.dtype, len(t.shape)) for t in tensors]:
            fits = [program.is_dense(t, k.order) for t, k in zip(tensors, key, strict=True)]
            extended = dataclasses.replace(plan, program=tuple(program.instructions))
            values = loader.evaluate(extended, arguments)
            if all(values[register] for register in fits):
                guards += fits
                return entry
    return None


class _Held(NamedTuple):
    """Tells a register from a Python integer."""

    register: Register


class _Program:
    def __init__(self, instructions: Sequence[Instruction]) -> None:
        self.instructions = list(instructions)

    def emit(self, op: str, *operands: int | float) -> Register:
        self.instructions.append(Instruction(op, operands))
        return len(self.instructions) - 1

    def size(self, register: Register) -> Size | int:
        op, operands = self.instructions[register]
        return int(operands[0]) if op == "int" else Size(_Held(register), self._apply)

    def register(self, size: object, what: str = "a size") -> Register:
        size = size.node if isinstance(size, Size) else size
        if isinstance(size, _Held):
            return size.register
        if not isinstance(size, int | np.integer) or not -(2**63) <= int(size) < 2**63:
            raise DefinitionError(f"{what} must be a size or a 64-bit integer, not {size!r}.")
        return self.emit("int", int(size))

    def at_least_zero(self, size: object, what: str) -> Register:
        return self.emit("maximum", self.register(size, what), self.register(0))

    def is_dense(self, array: Array, order: Sequence[int]) -> Register:
        one = packed = fits = self.register(1)
        for axis in reversed(order):
            size, stride = array.shape[axis], array.strides[axis]
            follows = self.emit("or", self.emit("eq", size, one), self.emit("eq", stride, packed))
            fits, packed = self.emit("and", fits, follows), self.emit("mul", packed, size)
        return self.emit("or", fits, self.emit("lt", packed, one))

    def _apply(self, op: str, a: _Held | int, b: _Held | int) -> _Held:
        return _Held(self.emit(op, self.register(a), self.register(b)))


class _Kernel(NamedTuple):
    launch: Launch
    source: Source


class SourceContext:
    """For a handler that gives C or CUDA. `arguments` are the operands and then the results."""

    def __init__(
        self,
        plan: Plan,
        step: LibraryCall,
        target: Target,
        program: _Program,
        handler: Callable[..., Any],
    ) -> None:
        self._step, self._target, self._program, self._handler = step, target, program, handler
        self._given = [*step.operands, *(Operand("buffer", number) for number in step.results)]
        self.device = describe_device(target)
        self.attrs = Attributes(step.attributes, step.where, step.name)
        self.arguments = tuple(
            self._argument(plan, *each)
            for each in zip(step.names, self._given, step.arrays, strict=True)
        )
        self.operands = self.arguments[: len(step.operands)]
        self.results = self.arguments[len(step.operands) :]

    def _argument(self, plan: Plan, name: str, given: Operand, array: Array) -> Buffer | Number:
        size, ctype = self._program.size, source.C_TYPES[array.dtype]
        if given.kind == "register":
            return Number(name, ctype, None if array.dtype.is_float else size(given.number))
        is_ours = plan.buffers[given.number].kind == "temporary"
        written = given.number in self._step.results
        return Buffer(
            name,
            array.dtype,
            ctype,
            tuple(map(size, array.shape)),
            tuple(map(size, array.strides)),
            16 if is_ours else array.dtype.real.itemsize,
            written,
            aliased=written and self._given.count(given) > 1,
        )

    def kernel(
        self,
        body: source.Text,
        *,
        tasks: Size | int = 1,
        values: Mapping[str, Size | int | float] | None = None,
        prelude: source.Text = "",
        scratch: Size | int = 0,
        work: Size | int | None = None,
        block: int | tuple[int, int] = _DEFAULT_BLOCK,
    ) -> _Kernel:
        """`body` sees each argument and each of `values` by name. See docs/custom-calls.md."""
        step, program, target = self._step, self._program, self._target
        signature = _Signature(program, "restrict" if isinstance(target, Cpu) else "__restrict__")
        for argument, given, array in zip(self.arguments, self._given, step.arrays, strict=True):
            if isinstance(argument, Buffer):
                signature.add_buffer(argument, given, array)
            else:
                signature.add_number(argument.name, given.number, argument.value is None)
        for name, value in (values or {}).items():
            if isinstance(value, float | np.floating):
                signature.add_number(name, program.emit("float", float(value)), is_real=True)
            else:
                signature.add_number(name, program.register(value, f"the value {name}"), False)

        function = f"{step.name}_kernel"
        code = [source.located(part, self._handler, step.name) for part in (prelude, body)]
        parts = function, signature.parameters, signature.arrays, code[0], code[1]
        shape: tuple[int, ...] = ()
        if isinstance(target, Cpu):
            text = source.c_source(*parts)
        else:
            shape = _block_shape(block, target.max_block)
            if isinstance(scratch, int) and scratch > target.shared_bytes:
                raise DefinitionError(
                    f"scratch is {scratch} bytes, but this GPU's blocks have {target.shared_bytes}."
                )
            text = source.cuda_source(*parts, math.prod(shape))
        if work is None:
            buffers = (each for each in self.arguments if isinstance(each, Buffer))
            work = _WORK_PER_ELEMENT * sum(math.prod(buffer.shape) for buffer in buffers)
        launch = Launch(
            -1,
            function,
            tuple(signature.operands),
            when=program.register(1),
            tasks=program.at_least_zero(tasks, "tasks"),
            work=program.at_least_zero(work, "work"),
            scratch=program.at_least_zero(scratch, "scratch"),
            block=tuple(map(program.register, shape)),
        )
        key = hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()
        return _Kernel(launch, Source(key, text, custom_op=step.name))


def _block_shape(block: int | tuple[int, int], most: int) -> tuple[int, int]:
    x, y = block if isinstance(block, tuple) else (block, 1)
    if not (isinstance(x, int) and isinstance(y, int) and min(x, y) > 0 and x * y <= most):
        raise DefinitionError(f"a block has a fixed size of 1 to {most} threads, not {block!r}.")
    return x, y


class _Signature:
    """The kernel's parameters, with what a launch passes for each."""

    def __init__(self, program: _Program, restrict: str) -> None:
        self._program, self._restrict = program, restrict
        self.parameters: list[source.Parameter] = []
        self.operands: list[Operand] = []
        # The definitions of each buffer's shape and strides. What is fixed is a literal there.
        self.arrays: list[str] = []
        self._names = {"begin", "end", "scratch"}
        self._sizes: dict[Register, str] = {}

    def add_buffer(self, buffer: Buffer, given: Operand, array: Array) -> None:
        const, restrict = "const " * (not buffer.written), f"{self._restrict} "
        pointer = f"{const}{buffer.ctype} *{'' if buffer.aliased else restrict}"
        self._add(pointer, buffer.name, "pointer", given)
        for part, registers in (("shape", array.shape), ("strides", array.strides)):
            if registers:
                name = self._claim(f"{buffer.name}_{part}")
                sizes = [self._size(r, f"{name}{axis}") for axis, r in enumerate(registers)]
                self.arrays.append(f"{name}[] = {{{', '.join(sizes)}}}")

    def add_number(self, name: str, register: Register, is_real: bool) -> None:
        kind, field = ("const double ", "real") if is_real else ("const int64_t ", "integer")
        self._add(kind, name, field, Operand("register", register))

    def _size(self, register: Register, name: str) -> str:
        if isinstance(size := self._program.size(register), int):
            return str(size)
        if register not in self._sizes:
            self._sizes[register] = name
            self.add_number(name, register, is_real=False)
        return self._sizes[register]

    def _add(self, kind: str, name: str, field: str, operand: Operand) -> None:
        self.parameters.append(source.Parameter(kind + self._claim(name), field))
        self.operands.append(operand)

    def _claim(self, name: str) -> str:
        if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
            raise DefinitionError(f"{name!r} cannot name an argument in C.")
        if name in self._names:
            raise DefinitionError(f"the kernel has an argument named {name} already.")
        self._names.add(name)
        return name
