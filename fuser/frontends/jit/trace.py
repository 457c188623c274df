"""The state of one trace: the fusion so far, and the script that will feed and guard it.

Tracing runs none of the user's code and changes nothing, so a trace can always be thrown away.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from fuser.arguments import Argument, TensorInfo
from fuser.dtypes import DataType
from fuser.errors import SourceLine
from fuser.frontends.jit.builder import JitBuilder
from fuser.frontends.jit.script import Action, Slot, Writer
from fuser.graphs import postorder
from fuser.ir import evaluate_scalars, scalars
from fuser.ir.nodes import Fusion, TensorView
from fuser.ir.order import shorten
from fuser.ir.scalars import Constant, Scalar, ScalarInput, ScalarOp, Size

if TYPE_CHECKING:
    from fuser.frontends.jit.memory import Memory
    from fuser.frontends.jit.outside import Outside

NumPyArray = np.ndarray[Any, np.dtype[Any]]

_DTYPES = {dtype.value: dtype for dtype in DataType}
_HOST_ARITHMETIC: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "minimum": min,
    "maximum": max,
}


class Refusal(Exception):
    """Python must do this. `step` is where, if that is earlier than the instruction at hand."""

    def __init__(
        self,
        cause: str,
        step: int | None = None,
        is_error: bool = False,
        is_secondary: bool = False,
    ) -> None:
        super().__init__(cause)
        self.cause, self.step, self.where = cause, step, current().b.where()
        # Whether a rule raised, as NumPy then may, and whether it only follows from an earlier one.
        self.is_error, self.is_secondary = is_error, is_secondary


def refuse(cause: str, step: int | None = None) -> NoReturn:
    raise Refusal(cause, step)


def prefer_numpy(what: str, step: int | None = None) -> None:
    """Refuse, unless Python would cost a whole loop its compiling, or cannot be had."""
    trace = current()
    if not (trace.is_whole or trace.in_loop or trace.b.is_on_device):
        refuse(f"NumPy's own routine is quicker for {what}", step)


@functools.cache
def lookup_dtype(dtype: np.dtype[Any]) -> DataType | None:
    return _DTYPES.get(dtype.name) if dtype.isnative and dtype.metadata is None else None


def data_type(dtype: Any) -> DataType:
    dtype = np.dtype(dtype)
    return lookup_dtype(dtype) or refuse(f"kernels have no arrays of dtype {dtype}")


class Cell:
    """What the traced code can change. A region notes the change, to carry or merge it."""

    def __init__(self, value: Any, born: int | None = None) -> None:
        self.value, self.born = value, current().tick() if born is None else born

    def set(self, value: Any) -> None:
        regions = current().regions
        if regions and self.born < regions[-1].start:
            regions[-1].before.setdefault(self, self.value)
        self.value = value


@dataclass(eq=False)
class Region:
    """A loop's body or an arm of a branch, which a call may run any number of times."""

    start: int
    repeats: bool
    # The cells that it changes: what each held before, and then what it left there.
    before: dict[Cell, Any] = field(default_factory=dict)
    after: dict[Cell, Any] = field(default_factory=dict)


class Trace:
    def __init__(self, script: Writer, is_whole: bool, is_standalone: bool = False) -> None:
        # Python can run no part of one that `is_whole`. One that `is_standalone` has no script.
        self.is_standalone = is_standalone
        self.b, self.script, self.is_whole = JitBuilder(), script, is_whole
        # For each input of the fusion: its slot, and what it is in the call being traced.
        self.slots: list[Slot] = []
        self.values: list[Any] = []
        self._arguments: list[Argument] = []
        self.evaluate = evaluate_scalars.evaluator(self._arguments)
        # The arrays that came from outside, and so may be written to or overlap.
        self.outer: list[Memory] = []
        # Those with writes that wait, and those that a write may or may not have reached.
        self.patched: weakref.WeakKeyDictionary[Memory, None] = weakref.WeakKeyDictionary()
        self.spoiled: dict[Memory, int] = {}
        self.regions: list[Region] = []
        # Counts the places at which Python could take over: none in a region or a callee.
        self.step = self._clock = 0
        # What NumPy would have spent, in microseconds, and on how many ops on arrays.
        self.work, self.ops = 0.0, 0
        self.has_loop = False
        # Calls a value as the traced code would.
        self.call: Callable[..., Any]
        self.outside: Outside
        # Gives a longer fusion to launch in the place of the trace's, and what wraps that launch.
        self.extend: Callable[[Fusion], tuple[Fusion, Callable[..., Any]]] | None = None
        # Which memories were made twins, in order, and what is known of each loop so far.
        self.links: list[tuple[weakref.ref[Memory], weakref.ref[Memory]]] = []
        self.loops: dict[Hashable, Any] = {}
        self._inputs: dict[tuple[Slot, DataType], Scalar] = {}
        self._host: dict[Scalar, Slot] = {}
        self._built: dict[Any, Any] = {}

    @property
    def in_loop(self) -> bool:
        return any(region.repeats for region in self.regions)

    def tick(self) -> int:
        """The next moment. It orders reads and writes."""
        self._clock += 1
        return self._clock

    def once(self, key: Hashable, build: Callable[[], Any]) -> Any:
        """What `build` gives, as long as the region that it was built in lasts."""
        if key not in self._built:
            self._built[key] = build()
        return self._built[key]

    def settle(self) -> None:
        """Make the writes that wait, which must not end up inside the region that follows."""
        for memory in list(self.patched):
            memory.settle()

    @contextlib.contextmanager
    def inside(self, region: Region) -> Iterator[None]:
        """Afterwards, cells are as they were."""
        built = len(self._built)
        self.regions.append(region)
        try:
            yield
        finally:
            self.regions.pop()
            shorten([self._built], [built])
            for cell, value in region.before.items():
                region.after[cell], cell.value = cell.value, value

    def tensor_input(self, slot: Slot, value: Any, fixed: bool = False) -> TensorView:
        """A `fixed` array is a constant of the trace."""
        dtype = data_type(str(value.dtype).removeprefix("torch."))
        self._add(slot, value, TensorInfo(dtype, tuple(value.shape), (0,) * value.ndim))
        return self.b.outer_tensor(dtype, value.shape if fixed else [None] * value.ndim)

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
        """Have the script work out a size that depends on no variable."""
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
        if node.op == "broadcast_size":
            return script.call(_broadcast_size, *operands)
        compute = functools.partial(evaluate_scalars.compute, node)
        return script.call(compute, script.fetch(Action.TUPLE, None, *operands))


def _broadcast_size(ours: int, theirs: int) -> int:
    return theirs if ours == 1 else ours


class _Thread(threading.local):
    trace: Trace


_thread = _Thread()


def current() -> Trace:
    return _thread.trace


@contextlib.contextmanager
def tracing(trace: Trace, line: SourceLine) -> Iterator[None]:
    # A signal handler or a finalizer may call a jitted function in the middle of a trace.
    outer, _thread.trace, trace.b.line = getattr(_thread, "trace", None), trace, line
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        _thread.trace = outer  # type: ignore[assignment]
        # The user's objects must not wait for the collector, which alone could free these cycles.
        vars(trace.outside).clear()
        vars(trace).clear()
