"""The state of one trace: the fusion so far, and the script that will feed and guard it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from fuser.arguments import Argument, TensorInfo
from fuser.dtypes import DataType
from fuser.errors import DefinitionError, SourceLine
from fuser.frontends.jit.script import Action, Slot, Test, Writer
from fuser.graphs import postorder
from fuser.ir import builder, evaluate_scalars, nodes, reference, scalars
from fuser.ir.builder import Builder
from fuser.ir.nodes import Fusion, Result, TensorView
from fuser.ir.scalars import Constant, Scalar, ScalarInput, ScalarOp, Size

if TYPE_CHECKING:
    from fuser.frontends.jit.memory import Memory
    from fuser.frontends.jit.windows import Step

# Loops are unrolled, so these bound the time to trace and to compile.
MAX_OPS = 100_000
MAX_SCRIPT_LINES = 200_000
# Iterations with fewer ops fuse in groups.
MIN_OPS_BETWEEN_CUTS = 24
# A `while` loop or a loop over a list goes unseen. A trace this long is taken to be in one, and a
# line that is reached this much later to be in another iteration.
MAX_OPS_WITHOUT_LOOP = 512
MAX_OPS_ON_A_LINE = 64

NumPyArray = np.ndarray[Any, np.dtype[Any]]

_SITE = os.path.dirname(os.path.dirname(np.__file__))
_LIBRARIES = (builder.PACKAGE, *(os.path.join(_SITE, name, "") for name in ("numpy", "scipy")))
_DTYPES = {dtype.value: dtype for dtype in DataType}
_HOST_ARITHMETIC: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "minimum": min,
    "maximum": max,
}


def user_line() -> SourceLine:
    return builder.user_line(_LIBRARIES)


def refuse(message: str, where: SourceLine | None = None) -> NoReturn:
    error = DefinitionError(f"{where or user_line()}: {message}")
    if is_tracing():
        current().refusal = current().refusal or error
    raise error


@functools.cache
def _lookup_dtype(dtype: np.dtype[Any]) -> DataType | None:
    return _DTYPES.get(dtype.name)


def data_type(dtype: Any) -> DataType:
    dtype = np.dtype(dtype)
    return _lookup_dtype(dtype) or refuse(
        f"fuser.jit has no arrays of dtype {dtype}. Convert to a boolean, integer, float or "
        "complex dtype outside the function."
    )


class _Builder(Builder):
    @property
    def tensor_count(self) -> int:
        return len(self._tensors)

    def where(self) -> SourceLine:
        return user_line()

    def fail(self, message: str) -> NoReturn:
        refuse(message)

    def _count_op(self) -> None:
        self._ops += 1
        if self._ops > MAX_OPS:
            _refuse_length()


def _refuse_length() -> NoReturn:
    refuse(
        f"the function unrolls to more than {MAX_OPS:,} ops. Decorate the loop's body with "
        "fuser.jit, and call that from a plain Python loop."
    )


class Trace:
    def __init__(self, script: Writer) -> None:
        self.b = _Builder()
        self.script = script
        # For each input of the fusion: its slot, and what it is in the call being traced.
        self.slots: list[Slot] = []
        self.values: list[Any] = []
        self._arguments: list[Argument] = []
        self.evaluate = evaluate_scalars.evaluator(self._arguments)
        # The arrays that came from outside, and so may be written to or overlap.
        self.outer: list[Memory] = []
        # What was made or written since a long loop last began its body.
        self.changed: weakref.WeakKeyDictionary[Memory, None] = weakref.WeakKeyDictionary()
        # Kept so that an `except` in the traced code cannot turn it into another answer.
        self.refusal: DefinitionError | None = None
        self.clock = self._last_cut = 0
        # How many long loops are running.
        self.loops = 0
        # Whether `x[mask]` works out a constant mask's positions, as any use of the result allows.
        self.finds_positions = False
        self._fixed: set[int] = set()
        self._varying: set[TensorView] = set()
        self._inputs: dict[tuple[Slot, DataType], Scalar] = {}
        self._host: dict[Scalar, Slot] = {}
        self._views: dict[tuple[TensorView, Step], TensorView] = {}
        # Counts the iterations of long loops. For each line in them: the iteration and the count of
        # tensors when it was first reached, and the numbers that it used then.
        self._iteration = 0
        self._numbers: dict[SourceLine, tuple[int, int, set[float]]] = {}

    def fusion(self) -> Fusion:
        fusion = self.b.finish()
        # Most of these only gave an array its shape, and a view has no sizes that must agree.
        unused = (tensor for tensor in fusion.unused if not isinstance(tensor.op, nodes.View))
        return dataclasses.replace(fusion, unused=tuple(unused))

    def view(self, x: TensorView, step: Step) -> TensorView:
        if (x, step) not in self._views:
            self._views[x, step] = step.read(self.b, x)
        return self._views[x, step]

    def may_vary(self, number: float) -> bool:
        """Whether a long loop may have another number here in each iteration.

        Whole numbers and halves may be exponents, which fold, so they count only once they change.
        """
        count = self.b.tensor_count
        if not self.loops and count < MAX_OPS_WITHOUT_LOOP:
            return False
        if self.loops and number * 2 % 1:
            return True
        fresh: tuple[int, int, set[float]] = (self._iteration, count, set())
        first, then, numbers = self._numbers.setdefault(user_line(), fresh)
        if first == self._iteration and (self.loops or count < then + MAX_OPS_ON_A_LINE):
            numbers.add(number)
        return number not in numbers

    def tick(self) -> int:
        """The next moment. It orders reads and writes."""
        self.clock += 1
        if len(self.script) > MAX_SCRIPT_LINES:
            _refuse_length()
        return self.clock

    def cut(self) -> None:
        """Keep the kernels of what follows apart from those of what came before."""
        self.tick()
        self._iteration += 1
        if self.b.tensor_count - self._last_cut < MIN_OPS_BETWEEN_CUTS:
            return
        changed, since = list(self.changed), self._last_cut
        self.changed.clear()
        for memory in changed:
            memory.cut(since)
        self._last_cut = self.b.tensor_count

    def tensor_input(self, slot: Slot, value: NumPyArray, fixed: bool = False) -> TensorView:
        """A `fixed` array is a constant of the trace."""
        dtype = data_type(value.dtype)
        if fixed:
            self._fixed.add(len(self.slots))
        self._add(slot, value, TensorInfo(dtype, value.shape, (0,) * value.ndim))
        shape = value.shape if fixed else [None] * value.ndim
        return self.b.tensor_input(dtype, shape, symbolic=True)

    def scalar_input(self, slot: Slot, value: Any, dtype: DataType) -> Scalar:
        if (slot, dtype) not in self._inputs:
            self._add(slot, value, value.item() if isinstance(value, np.generic) else value)
            self._inputs[slot, dtype] = self.b.scalar_input(dtype)
        return self._inputs[slot, dtype]

    def _add(self, slot: Slot, value: Any, argument: Argument) -> None:
        self.slots.append(slot)
        self.values.append(value)
        self._arguments.append(argument)

    def host_slot(self, size: Scalar) -> Slot:
        """Have the script work out a size."""
        done = self._host
        for node in postorder([size], lambda s: () if s in done else scalars.operands_of(s)):
            if node not in done:
                done[node] = self._host_line(node)
        return done[size]

    def _host_line(self, node: Scalar) -> Slot:
        script = self.script
        if isinstance(node, Constant):
            return script.constant(node.value)
        if isinstance(node, ScalarInput):
            slot, is_python = self.slots[node.position], type(self.values[node.position]) is int
            return slot if is_python else script.call(int, slot)
        if isinstance(node, Size):
            shape = script.fetch(Action.ATTRIBUTE, "shape", self.slots[node.position])
            return script.fetch(Action.ITEM, node.axis, shape)
        assert isinstance(node, ScalarOp)
        operands = [self._host[operand] for operand in node.operands]
        if node.op in _HOST_ARITHMETIC:
            return script.call(_HOST_ARITHMETIC[node.op], *operands)
        compute = functools.partial(evaluate_scalars.compute, node)
        return script.call(compute, script.fetch(Action.TUPLE, None, *operands))

    def is_constant(self, tensor: TensorView) -> bool:
        """Whether no outer array's contents go into it."""
        varying = self._varying
        for each in postorder([tensor], lambda t: () if t in varying else t.producers):
            is_outer = isinstance(each.op, nodes.Input) and each.op.position not in self._fixed
            if is_outer or not varying.isdisjoint(each.producers):
                varying.add(each)
        return tensor not in varying

    def concrete(self, tensor: TensorView) -> NumPyArray | None:
        """The contents, if they come from no outer array. Guards the numbers that they need."""
        if not self.is_constant(tensor):
            return None
        tensors = postorder([tensor], lambda t: t.producers)
        needed = [v for t in tensors for v in (*t.operands, *t.shape) if isinstance(v, Scalar)]
        for step in (step for t in tensors for step in t.domain.transforms):
            needed += [field for field in vars(step).values() if isinstance(field, Scalar)]
        for leaf in scalars.walk(needed):
            if isinstance(leaf, Size):
                self.script.require(self.host_slot(leaf), Test.EQUALS, self.evaluate(leaf))
            elif isinstance(leaf, ScalarInput):
                slot, value = self.slots[leaf.position], self.values[leaf.position]
                self.script.require(slot, Test.EQUALS, value)

        fusion = Fusion(tuple(self.b.inputs), (Result(tensor),), checks=self.b.finish().checks)
        return reference.evaluate(fusion, self.values)[0]


class _Thread(threading.local):
    trace: Trace | None = None


_thread = _Thread()


def is_tracing() -> bool:
    return _thread.trace is not None


def current() -> Trace:
    return _thread.trace or refuse_leak()


def refuse_leak() -> NoReturn:
    refuse(
        "this value belongs to a jitted function that has returned, or to another thread. "
        "Return it from that function instead of keeping it."
    )


@contextlib.contextmanager
def tracing(trace: Trace) -> Iterator[None]:
    outer, _thread.trace = _thread.trace, trace
    try:
        yield
    finally:
        _thread.trace = outer
