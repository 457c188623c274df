"""A schedule: outer loops, and the nests that run one after another inside them."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from fuser.analysis.shifts import ShiftedSum
from fuser.graphs import postorder
from fuser.ir.domains import IterDomain, Merge, Split
from fuser.ir.nodes import Reduce, Scan, TensorView
from fuser.ir.printer import axis_name, scalar_formatter
from fuser.ir.scalars import FALSE, ONE, TRUE, Number, Scalar, variables_of
from fuser.ops.reducers import REDUCERS, Reducer
from fuser.scheduling.language.calls import Script
from fuser.scheduling.loop_domain import LoopDomain, Parallel
from fuser.segmentation.segments import Segment
from fuser.segmentation.storage import Allocation, Location


class Role(enum.Enum):
    """What a nest does with a tensor. A nest's sinks act in this order."""

    SCAN = "scan"
    # Over the nest's loops. The nests that follow can use the result.
    REDUCE = "reduce"
    # Over the nest's first loop, for each turn of the others, into a tile.
    CONTRACT = "contract"
    # Over the nest's loops, into this chunk's partial result.
    PARTIAL = "reduce a chunk of"
    # Over the outer loops, element by element, into this chunk's partial result.
    ACCUMULATE = "accumulate"
    # The second stage: reduce the partial results over the nest's loop.
    COMBINE = "combine the chunks of"
    # An input: start to fetch its next row.
    PREFETCH = "prefetch"
    # Hold the row in scratch memory for later nests.
    KEEP = "keep"
    STORE = "store"
    SCATTER = "scatter into"
    # The steps of a scatter whose updates go at once: see lowering/gpu/scatters.py.
    CLEAR = "clear the tallies of"
    WEIGH = "find the greatest update of"
    TALLY = "add up the updates of"
    SETTLE = "add the tallies to"


# The roles that keep a running state.
JOINING = (Role.SCAN, Role.REDUCE, Role.PARTIAL, Role.COMBINE)


@dataclass(eq=False)
class Tile:
    """A part of a tensor in scratch memory."""

    # What indexes it, outermost first: a whole axis of the tensor, or the piece of a split loop.
    layout: tuple[int | IterDomain, ...]
    # An earlier tile of the same shape, whose memory it takes.
    over: Tile | None = None


@dataclass(frozen=True)
class Sink:
    role: Role
    tensor: TensorView
    # The root loop axis for each axis of the tensor's space or, to store or keep it, of the
    # tensor itself; None where the index is 0.
    axes: tuple[IterDomain | None, ...]
    # Where to keep it, if not as one row of the outer loops.
    tile: Tile | None = None

    @property
    def result(self) -> Sink:
        """The same sink, by the axes of its tensor."""
        if self.role in (Role.STORE, Role.KEEP):
            return self
        axes = dict(zip(self.tensor.root, self.axes, strict=True))
        return Sink(Role.KEEP, self.tensor, tuple(axes[a] for a in self.tensor.logical), self.tile)

    @property
    def rooms(self) -> list[Scalar]:
        """The shape of its tile."""
        layout = self.tile.layout if self.tile else ()
        return [
            self.tensor.shape[each] if isinstance(each, int) else each.extent for each in layout
        ]


class Shift(NamedTuple):
    """A line's vectors start where `lead` is aligned, up to `most` elements from their places."""

    lead: Sink
    most: Scalar


class Held(NamedTuple):
    """The rows that a GPU's block has in shared memory."""

    # The vectors of each row, and the elements of all.
    vectors: Scalar
    length: Scalar
    # For each element, the bytes that inputs may take.
    input_bytes: int


class Need(NamedTuple):
    """What a schedule assumes of sizes, and what to say if they differ."""

    condition: Scalar
    axis: int | None
    reason: str
    explain: Callable[[], str]


@dataclass(eq=False)
class Nest:
    domain: LoopDomain
    sinks: tuple[Sink, ...] = ()
    # Its place in the plan, by which calls know it.
    number: int = 0
    # The loop that `in_blocks` was given.
    block: IterDomain | None = None
    # Float sums and searches start afresh inside this many loops, and keep a total across them.
    block_loops: int = 0
    # Whether it walks one axis from its start. A search or a scan of floats then has short blocks,
    # or a short axis.
    in_order: bool = False
    # Whether its loops go through its roots in their order.
    is_row_major: bool = False
    # These run in order in each turn of its loops, before its own sinks.
    children: list[Nest] = field(default_factory=list)
    # In a tree, the tiles that it reads.
    tiles: tuple[Tile, ...] | None = None

    def has(self, *roles: Role) -> bool:
        return any(sink.role in roles for sink in self.sinks)


class Touch(NamedTuple):
    """Band n touches no byte of the allocation outside [start, stop) + n * step."""

    allocation: Allocation
    is_written: bool
    start: Scalar
    stop: Scalar
    step: Scalar


class Itinerary(NamedTuple):
    band_tasks: Scalar
    reaches: tuple[Touch, ...]


@dataclass(eq=False)
class Schedule:
    """One launch. A segment has several when it has stages, or variants for different sizes."""

    name: str
    outer: LoopDomain
    nests: list[Nest]
    # For the axes that are yet to be made.
    names: Iterator[int]
    # The calls that made it. `when` implies the needs of an automatic schedule.
    calls: Script = ()
    needs: list[Need] = field(default_factory=list)
    lanes: int = 1
    # The width of a lane in bytes.
    lane_bytes: int = 4
    when: Scalar = TRUE
    # Picoseconds on one core.
    work: Scalar = ONE
    # Holds when the results are too large to stay in the caches.
    streaming: Scalar = FALSE
    # What its tasks touch, if the launch may go in waves.
    itinerary: Itinerary | None = None
    # The stage that it computes, if not the whole segment.
    stage: Segment | None = None
    # The axis that numbers the chunks of a two-stage reduction.
    chunk: IterDomain | None = None
    # For each such reduction, one array of [chunk, *shape] for each part of its state.
    partials: dict[TensorView, tuple[Location, ...]] = field(default_factory=dict)
    # On a GPU, arrays like those, for the accumulators that do not fit in registers.
    spilled: dict[TensorView, tuple[Location, ...]] = field(default_factory=dict)
    # On a GPU, the threads of a block along x and y, and the most that there can be.
    block: tuple[Scalar, ...] = ()
    max_threads: int = 1
    # On a GPU, the number of blocks if it is not that of the tasks, and those in a cluster.
    grid: Scalar | None = None
    cluster: Scalar | None = None
    # Whether all a block's threads go through the outer loops, so that any of them can be joined.
    lockstep: bool = False
    # What a block has in shared memory: rows, or this many tiles.
    held: Held | None = None
    tiles: int = 0
    # The inputs that a loop which takes several turns at once loads ahead.
    streams: set[TensorView] = field(default_factory=set)
    # By the axis that counts a line's vectors.
    shifts: dict[IterDomain, Shift] = field(default_factory=dict)
    # Whether launches in which every vector is whole and aligned get a function of their own.
    if_aligned: bool = False
    # The sums that run beside the maximum that their terms are shifted by.
    shifted: dict[TensorView, ShiftedSum] = field(default_factory=dict)
    # Sizes that the caller works out and passes by these names.
    passed: dict[Scalar, str] = field(default_factory=dict)

    @property
    def every_nest(self) -> list[Nest]:
        return postorder(self.nests, lambda nest: nest.children)

    @property
    def tasks(self) -> Scalar:
        """How many tasks to run or, on a GPU, how many blocks."""
        axes = (axis for axis, kind in self.outer.parallel.items() if kind is Parallel.TASK)
        return self.grid or next((axis.extent for axis in axes), ONE)


def reducer_of(tensor: TensorView) -> Reducer:
    assert isinstance(tensor.op, Reduce | Scan)
    return REDUCERS[tensor.op.name]


def is_float_sum(tensor: TensorView) -> bool:
    return reducer_of(tensor) is REDUCERS["sum"] and tensor.dtype.real.is_float


def format_schedule(schedule: Schedule, evaluate: Callable[[Scalar], Number]) -> str:
    """With one call's numbers, but for those that change as it runs."""
    spell, definitions = scalar_formatter()

    def show(scalar: Scalar) -> str:
        return spell(scalar) if variables_of(scalar) else str(evaluate(scalar))

    lines = [
        schedule.name,
        *["  in waves, if the arrays outgrow the cache"] * bool(schedule.itinerary),
    ]
    lines += _format_domain(schedule.outer, "  ", show)
    pending = [(nest, "  ") for nest in reversed(schedule.nests)]
    while pending:
        nest, indent = pending.pop()
        sinks = ", ".join(f"{sink.role.value} {sink.tensor}" for sink in nest.sinks)
        lines += [indent + (sinks or "loops"), *_format_domain(nest.domain, f"{indent}  ", show)]
        pending += [(child, f"{indent}  ") for child in reversed(nest.children)]
    return "\n".join([*lines, *(f"  with {line}" for line in definitions)])


def _format_domain(domain: LoopDomain, indent: str, show: Callable[[Scalar], str]) -> list[str]:
    def sized(axis: IterDomain) -> str:
        return f"{axis_name(axis)}{{{show(axis.extent)}}}"

    lines = ["root " + ", ".join(map(sized, domain.root))] if domain.transforms else []
    for transform in domain.transforms:
        match transform:
            case Split(source, outer, inner):
                lines.append(f"split {axis_name(source)} -> {axis_name(outer)}, {sized(inner)}")
            case Merge(outer, inner, result):
                lines.append(f"merge {axis_name(outer)}, {axis_name(inner)} -> {axis_name(result)}")
    for leaf in domain.leaves:
        lines.append(f"for {sized(leaf)}: {domain.parallel.get(leaf, Parallel.SERIAL).value}")
    return [indent + line for line in lines]
