"""Tensors, the operations that define them, and the fusion that holds them.

Nodes are immutable and compare by identity. Casts and broadcasts are explicit: unless an
operation says otherwise, each tensor operand has one logical axis for each root axis of the
result, and the two have equal extents, or the operand's is a broadcast axis, read at index 0.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from fuser.dtypes import DataType
from fuser.errors import SourceLine
from fuser.graphs import postorder
from fuser.ir.directions import Directions
from fuser.ir.domains import Domain, IterDomain
from fuser.ir.flow import Compute, Flow, bodies, statements, values_of
from fuser.ir.scalars import Number, Scalar


@dataclass(frozen=True)
class Input:
    """The argument at `position`. Fixed sizes and promised strides are checks of the fusion."""

    position: int


@dataclass(frozen=True)
class Given:
    """A tensor that a statement of the flow gives. `name` tells it from the others."""

    name: int


@dataclass(frozen=True)
class Pointwise:
    """A row of the op table, on tensors and scalars. `cast` converts to the result's dtype."""

    name: str


@dataclass(frozen=True)
class Expand:
    """Its operand, a tensor or a scalar, stretched to the root domain."""


@dataclass(frozen=True)
class Blank(Expand):
    """Zeros that nothing reads before it has written them, so that no kernel need store them."""


@dataclass(frozen=True)
class Collapse:
    """Undoes a stretch: sums along each axis whose logical extent is 1, where the root's is not.

    Only a call tells which those are, and `concretize` puts a plain sum in its place.
    """


@dataclass(frozen=True)
class View:
    """Its operand seen through the domain's transforms.

    `name` is for people: permute, broadcast, squeeze, reshape or slice.
    """

    name: str


@dataclass(frozen=True)
class Pad:
    """A view whose `Resize`s may reach outside operand 0, where it is the scalar operand 1."""


@dataclass(frozen=True)
class Cat:
    """Its operands end to end along `dim`."""

    dim: int


@dataclass(frozen=True)
class Iota:
    """0, 1, 2, ... as `Int`, along its one axis."""


@dataclass(frozen=True)
class Gather:
    """Operands (source, index): the source, at `index` along `dim`. `name` goes into errors.

    A kernel checks the indices that it reads. With `strict`, the others fail the call too.
    """

    dim: int
    name: str
    strict: bool = False
    # Makes it a requirement, which runs though nothing reads it, and fails with this message.
    fault: str = ""
    # The index is the sum of the positions along `dim` and the next axis, and is in range.
    slides: bool = False


@dataclass(frozen=True)
class Scatter:
    """Operands (base, index, values): the base, with `values` put at `index` along `dim`.

    Index and values have one shape, with no axis left to stretch. Off `dim` it is no larger than
    the base's. Of repeated indices the last wins, unless `accumulate` adds them all.
    """

    dim: int
    accumulate: bool
    name: str


@dataclass(frozen=True)
class Reduce:
    """sum, prod, max, min, argmax or argmin over the root's reduction axes, which it drops.

    The first four keep the dtype. The others give the row-major position as `Int`.
    """

    name: str


@dataclass(frozen=True)
class Scan:
    """The inclusive running sum, prod, max or min along `dim`, in the operand's dtype."""

    name: str
    dim: int


Attribute = Number | str | tuple[Number, ...]


@dataclass(frozen=True)
class Call:
    """Result number `index` of a library or custom call.

    The results of one call share their operands and all fields but `index`. Operand axes pair
    with no root axis; a result axis joins the exact map by sharing an operand's extent.
    """

    name: str
    attributes: tuple[tuple[str, Attribute], ...]
    results: tuple[tuple[DataType, tuple[Scalar, ...]], ...]
    index: int
    # What a custom kernel's source calls each operand, and then each result.
    names: tuple[str, ...] = ()
    # (result, operand) where the kernel makes the result by changing the operand in place.
    # Every other reader still sees the operand as it was.
    aliases: tuple[tuple[int, int], ...] = ()


Source = Input | Given
_Moving = Expand | View | Pad | Cat | Gather | Scatter
Operation = Source | Pointwise | _Moving | Iota | Reduce | Collapse | Scan | Call

RESHAPE = View("reshape")
# A copy that no kernel reaches past.
BARRIER = Pointwise("segment_set")


@dataclass(frozen=True, eq=False, repr=False)
class TensorView:
    name: int
    dtype: DataType
    domain: Domain
    op: Operation
    operands: tuple[TensorView | Scalar, ...]
    where: SourceLine

    def __repr__(self) -> str:
        return f"T{self.name}"

    @property
    def root(self) -> tuple[IterDomain, ...]:
        return self.domain.root

    @property
    def logical(self) -> tuple[IterDomain, ...]:
        return self.domain.logical

    @cached_property
    def shape(self) -> tuple[Scalar, ...]:
        return tuple(axis.extent for axis in self.logical)

    @property
    def ndim(self) -> int:
        return len(self.logical)

    @cached_property
    def producers(self) -> list[TensorView]:
        return [operand for operand in self.operands if isinstance(operand, TensorView)]

    @property
    def is_requirement(self) -> bool:
        return isinstance(self.op, Gather) and bool(self.op.fault)

    @property
    def site(self) -> object:
        """What the results of one call have in common. Any other tensor is its own."""
        op = self.op
        if not isinstance(op, Call):
            return self
        # The text tells 1 from True, and 0.0 from -0.0.
        return op.name, repr(op.attributes), op.results, self.operands

    def paired_axes(self) -> Iterator[tuple[int, IterDomain, IterDomain]]:
        """Yield (operand number, its axis, root axis) wherever the op lines the two up."""
        op = self.op
        if isinstance(op, Call):
            return
        for number, operand in enumerate(self.operands):
            if isinstance(operand, Scalar) or (isinstance(op, Scatter) and number > 0):
                continue
            skipped = None
            if isinstance(op, Cat) or (isinstance(op, Gather) and number == 0):
                skipped = self.root[op.dim]
            for theirs, ours in zip(operand.domain.logical, self.domain.root, strict=True):
                if ours is not skipped:
                    yield number, theirs, ours


Value = TensorView | Scalar


@dataclass(frozen=True)
class Result:
    """A tensor that a call returns: a new array, dense in `stride_order` (default row-major).

    With `may_view` and no `stride_order`, a view of an input shares that input's memory where
    strides can express it. A tensor that a `Write` puts into a whole input returns that input.
    """

    tensor: TensorView
    stride_order: tuple[int, ...] | None = None
    may_view: bool = False


@dataclass(frozen=True)
class Write:
    """Store `tensor` into `target`: an input, or a chain of views of one, of equal shape and dtype.

    Every reader sees the old contents. Writes land in order.
    """

    tensor: TensorView
    target: TensorView


@dataclass(frozen=True)
class Check:
    """A call fails unless `condition` holds. `message.format(*values)` says why."""

    condition: Scalar
    message: str
    values: tuple[Scalar, ...] = ()


@dataclass(frozen=True)
class Guard:
    """A compiled variant serves a call only if `condition` holds. `reason` is for people."""

    condition: Scalar
    reason: str
    # What would become other kernels at sizes that fail it, if anything.
    subject: str = ""


class Lookup(NamedTuple):
    """Indices as the user gave them. With `wraps`, negative ones count from the end."""

    indices: TensorView
    size: Scalar
    dim: int
    wraps: bool
    op: str
    where: SourceLine


@dataclass(frozen=True, eq=False)
class Fusion:
    inputs: tuple[Value, ...]
    results: tuple[Result, ...]
    writes: tuple[Write, ...] = ()
    checks: tuple[Check, ...] = ()
    guards: tuple[Guard, ...] = ()
    # Ops that no output needs, until dead-code removal. Their sizes must agree all the same.
    # Requirements stay here, and are run.
    unused: tuple[TensorView, ...] = ()
    # Only for messages, about the fusion as it was built: passes leave these as they are.
    input_lines: tuple[SourceLine, ...] = ()
    lookups: tuple[Lookup, ...] = ()
    # Empty for straight-line code that writes nothing in place.
    flow: Flow = ()
    # By name, the section of each tensor that the user wrote.
    sections: Sequence[int] = ()
    # The user's schedule.
    directions: Directions | None = None

    def without_dead_code(self) -> Fusion:
        """A fusion holds only what its outputs, its flow and `unused` reach."""
        return replace(self, unused=tuple(t for t in self.unused if t.is_requirement))

    def tensors(self) -> list[TensorView]:
        """Every tensor, inputs first, and each after its operands."""
        return list(self._tensors)

    @cached_property
    def _tensors(self) -> list[TensorView]:
        roots = [value for value in self.inputs if isinstance(value, TensorView)]
        roots += [result.tensor for result in self.results]
        roots += [tensor for write in self.writes for tensor in (write.tensor, write.target)]
        values = (value for each in statements(self.flow) for value in values_of(each))
        roots += [value for value in values if isinstance(value, TensorView)]
        return postorder([*roots, *self.unused], lambda tensor: tensor.producers)

    @cached_property
    def section_of(self) -> dict[TensorView, int]:
        """A tensor that a pass added is as early as its operands allow."""
        found: dict[TensorView, int] = {}
        for tensor in self._tensors:
            own = self.sections[tensor.name] if tensor.name < len(self.sections) else 0
            found[tensor] = max([own, *(found[operand] for operand in tensor.producers)])
        return found

    @cached_property
    def nested_sections(self) -> frozenset[int]:
        """Those that a call may never reach."""
        inside = (each for s in self.flow for body in bodies(s) for each in statements(body))
        return frozenset(each.section for each in inside if isinstance(each, Compute))
