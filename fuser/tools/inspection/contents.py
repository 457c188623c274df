"""What a report holds. It is all text and numbers, and its JSON has the same fields."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, Self


@dataclass(frozen=True)
class Stage:
    """The IR after a pass. The first stage, `definition`, is the IR as it was recorded."""

    name: str
    ir: str
    summary: str
    # The lines of the IR that went and came, each after "- " or "+ ".
    changes: tuple[str, ...]


@dataclass(frozen=True)
class Member:
    tensor: str
    axis: str
    extent: str


@dataclass(frozen=True)
class Edge:
    """`op` needs the two axes to have one extent."""

    first: str
    second: str
    op: str


@dataclass(frozen=True)
class Group:
    members: tuple[Member, ...]
    edges: tuple[Edge, ...]
    representative: Member
    # constant, input, simplest or name.
    rule: str
    reason: str

    @property
    def extents(self) -> list[str]:
        """Each distinct extent, the representative's first."""
        return list(dict.fromkeys(m.extent for m in (self.representative, *self.members)))


@dataclass(frozen=True)
class ExactMap:
    groups: tuple[Group, ...]


@dataclass(frozen=True)
class Op:
    """A tensor of the IR after the last pass."""

    tensor: str
    name: str
    dtype: str
    # A size that changes as the program runs is -1.
    shape: tuple[int, ...]
    operands: tuple[str, ...]
    is_output: bool
    path: str
    line: int


@dataclass(frozen=True)
class Segment:
    kind: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    # The tensors that it computes.
    tensors: tuple[str, ...]
    # Its place among the report's kernels. A library call has none.
    kernel: int | None
    # If it was timed: for one time that it runs.
    seconds: float | None = None


@dataclass(frozen=True)
class Cut:
    """`consumer` reads `producer` from memory."""

    producer: str
    consumer: str
    reason: str


@dataclass(frozen=True)
class Estimate:
    """Of one launch on an H100, worked out from its machine code. Nothing here is measured."""

    instructions_per_byte: float
    # These two are for each multiprocessor.
    resident_threads: int
    bytes_in_flight: int
    # memory, instructions, resident threads or bytes in flight.
    limiter: str
    bytes_moved: int
    # Of the bytes of its large arrays, the share that goes by 128-bit accesses.
    wide_share: float


@dataclass(frozen=True)
class Loop:
    """A loop of the program. Outer ones come first."""

    path: str
    line: int
    # The kernel that it is part of. With none, it repeats its kernels, for this reason.
    kernel: int | None
    repeats_because: str | None
    # "threads" and "lanes", if its turns have them. If they have neither, why not.
    parallel: tuple[str, ...]
    serial_because: str | None


@dataclass(frozen=True)
class Resources:
    """What one function of a CUDA kernel needs."""

    function: str
    registers: int
    # For the arguments of the report. A function that they do not run has none.
    shared_bytes: int
    spill_bytes: int
    # If the arguments run it, and nvdisasm is installed.
    estimate: Estimate | None = None


@dataclass(frozen=True)
class Timing:
    seconds: float
    bytes_per_second: float
    # The time to move the same bytes and compute nothing, over `seconds`.
    share_of_limit: float


@dataclass(frozen=True)
class Routine:
    """Where one lies in its kernel's source. Lines count from 1."""

    name: str
    first_line: int
    last_line: int


class Part(NamedTuple):
    """Lines of a kernel's source. Those that these arguments do not run have a title, to fold."""

    lines: range
    title: str | None


@dataclass(frozen=True)
class Kernel:
    kind: str
    # Of the routines that these arguments run, with their numbers.
    schedule: str
    source: str
    # The routines of the source that these arguments run.
    launches: tuple[str, ...]
    bytes_read: int
    bytes_written: int
    # For each tensor, the lines of the source that compute it, counted from 1.
    lines: dict[str, tuple[int, ...]]
    # A custom op's source has none that we know of.
    routines: tuple[Routine, ...] = ()
    # The disassembly, or the PTX. This and the rest are filled in on request.
    assembly: str | None = None
    instructions: int | None = None
    resources: tuple[Resources, ...] = ()
    timing: Timing | None = None
    # The schedule as calls that a definition can make. Empty for a loop or a custom op.
    code: str = ""

    @property
    def parts(self) -> list[Part]:
        """The routines that run, and then the rest."""
        if not self.routines:
            return [Part(range(1, len(self.source.splitlines()) + 1), None)]
        parts = [Part(range(1, self.routines[0].first_line - 1), "types and helpers")]
        for each in self.routines:
            title = None if each.name in self.launches else f"{each.name}, for other sizes"
            parts.append(Part(range(each.first_line, each.last_line + 1), title))
        return sorted(parts, key=lambda part: part.title is not None)

    @property
    def excerpt(self) -> str:
        """The source of the routines that run, and a comment for each part that is left out."""
        lines = self.source.splitlines()
        return "\n".join(
            f"// Folded: {title} ({len(span)} lines)"
            if title
            else "\n".join(lines[span[0] - 1 : span[-1]]) + "\n"
            for span, title in self.parts
        )


@dataclass(frozen=True)
class Variant:
    # Those of the call that first needed it.
    arguments: tuple[str, ...]
    cause: str
    guards: tuple[str, ...]
    # Whether it serves the arguments that the report is about.
    serves: bool


@dataclass(frozen=True)
class GraphStep:
    """A fusion, with the name of its report, or an op that stayed with PyTorch for this reason."""

    name: str
    fusion: str | None
    reason: str | None
    # The earlier steps whose results it reads.
    operands: tuple[int, ...]
    results: tuple[str, ...]
    # Line 0 if only PyTorch's own code led there.
    path: str
    line: int
    seconds: float | None
    share: float | None


@dataclass(frozen=True)
class Graph:
    """One of `torch.compile`'s. Its steps are in the order that they run."""

    name: str
    # inference, forward or backward.
    kind: str
    summary: str
    calls: int
    # The tensors of the call that was timed.
    arguments: tuple[str, ...]
    seconds: float | None
    steps: tuple[GraphStep, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Stretch:
    """A part of a jitted function: a piece that compiled, or what ran in Python and why."""

    path: str
    line: int
    # 0 is the report itself, and 1 the first of its `pieces`.
    piece: int | None
    cause: str | None
    is_loop: bool


@dataclass(frozen=True, repr=False)
class Contents:
    name: str
    target: str
    # The instruction set or the GPU architecture.
    machine: str
    arguments: tuple[str, ...]
    stages: tuple[Stage, ...]
    exact_map: ExactMap
    ops: tuple[Op, ...]
    segments: tuple[Segment, ...]
    cuts: tuple[Cut, ...]
    kernels: tuple[Kernel, ...]
    variants: tuple[Variant, ...]
    loops: tuple[Loop, ...] = ()
    # For a jitted function that does not compile whole: all of it in order, and its later pieces.
    stretches: tuple[Stretch, ...] = ()
    pieces: tuple[Self, ...] = ()
