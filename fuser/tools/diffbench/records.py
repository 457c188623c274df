"""What one side gives for one fusion. Workers send these as JSON, and snapshots store them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fuser.errors import FuserError
from fuser.tools.diffbench.values import Value, check_value

WORKLOADS = "workloads"
# What is unreached where only the largest call was made.
EVERY_OTHER = "any for other sizes"


class MisuseError(FuserError):
    """The command cannot be carried out as it was given."""


class Entry(NamedTuple):
    """A part of the suite, which gets processes of its own. `kind` is workloads, script or pytest.

    `items` are the names of workloads and of their sets, or one path from the repository's root.
    """

    kind: str
    items: tuple[str, ...]

    @property
    def name(self) -> str:
        return WORKLOADS if self.kind == WORKLOADS else self.items[0]


@dataclass(frozen=True)
class FunctionEstimate:
    """What `inspect` estimates for a CUDA function that the call runs."""

    function: str
    instructions_per_byte: float
    resident_threads: int
    bytes_in_flight: int
    limiter: str

    @staticmethod
    def from_json(data: dict[str, Any]) -> FunctionEstimate:
        return FunctionEstimate(
            expect(data["function"], str),
            expect(data["instructions_per_byte"], float),
            expect(data["resident_threads"], int),
            expect(data["bytes_in_flight"], int),
            expect(data["limiter"], str),
        )


@dataclass(frozen=True)
class KernelCode:
    source: str
    # None where there is no tool to count them.
    instructions: int | None
    # The rest is for CUDA. The figures are the largest of any of its functions.
    ptx: str | None
    registers: int | None
    shared_bytes: int | None
    spill_bytes: int | None
    # Older workers and snapshots have none.
    estimates: tuple[FunctionEstimate, ...] = ()

    @staticmethod
    def from_json(data: dict[str, Any]) -> KernelCode:
        counts = ("instructions", "registers", "shared_bytes", "spill_bytes")
        return KernelCode(
            source=expect(data["source"], str),
            ptx=expect(data["ptx"], str | None),
            estimates=tuple(map(FunctionEstimate.from_json, data.get("estimates", ()))),
            **{name: expect(data[name], int | None) for name in counts},
        )


@dataclass(frozen=True)
class Trial:
    """A further call of a fusion, and what it gave."""

    inputs: list[Value]
    # The kind of values that `resampling` draws for it. None if a script made the call.
    values: str | None = None
    has_indices: bool = False
    outputs: list[Value] | None = None
    error: str | None = None

    @staticmethod
    def from_json(data: dict[str, Any]) -> Trial:
        """Inputs that are yet to be drawn have no hash."""
        inputs, outputs = expect(data["inputs"], list), expect(data["outputs"], list | None)
        return Trial(
            [check_value(value) if "sha256" in value or outputs else value for value in inputs],
            expect(data["values"], str | None),
            expect(data["has_indices"], bool),
            None if outputs is None else [check_value(value) for value in outputs],
            expect(data["error"], str | None),
        )


@dataclass
class Record:
    name: str
    inputs: list[Value]
    error: str | None = None
    kernels: list[KernelCode] = field(default_factory=list)
    library_calls: list[str] = field(default_factory=list)
    # The results, and then the inputs that it writes. None if it was not run.
    outputs: list[Value] | None = None
    # One figure for each round.
    call_seconds: list[float] = field(default_factory=list)
    compile_seconds: list[float] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)
    # The routines that no trial runs.
    unreached: list[str] = field(default_factory=list)

    @staticmethod
    def from_json(data: dict[str, Any]) -> Record:
        outputs = expect(data["outputs"], list | None)
        return Record(
            expect(data["name"], str),
            [check_value(value) for value in data["inputs"]],
            expect(data["error"], str | None),
            [KernelCode.from_json(kernel) for kernel in data["kernels"]],
            [expect(name, str) for name in data["library_calls"]],
            None if outputs is None else [check_value(value) for value in outputs],
            [_duration(seconds) for seconds in data["call_seconds"]],
            [_duration(seconds) for seconds in data["compile_seconds"]],
            [Trial.from_json(trial) for trial in data["trials"]],
            [expect(name, str) for name in data["unreached"]],
        )


def expect(value: Any, kind: Any) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"found {value!r:.40} where a {getattr(kind, '__name__', kind)} belongs")
    return value


def _duration(seconds: float) -> float:
    if not 0 < seconds < float("inf"):
        raise ValueError(f"found a time of {seconds} seconds")
    return seconds
